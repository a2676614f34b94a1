"""One result of a function as a cell, and cells as Arrow arrays, with no value changed on the way. No I/O."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from datetime import UTC, date, datetime, time
from decimal import Decimal
from typing import Any, TypeAlias
from uuid import UUID

import numpy as np
import pyarrow as pa

from fill_assets.iceberg.projection import is_list
from fill_assets.names import matching_name
from fill_assets.secrecy import redact_foreign

_Leaf: TypeAlias = tuple[tuple[object, ...], object]
"""The way to a flat value through dicts and lists, and its type."""

_SIMPLE = frozenset({str, int, float, bool, bytes, type(None)})
_NO_VALUE = ("NAType", "NaTType", "MaskedConstant")
"""By name, since pandas may not be installed."""
_NUMBERS = ({int, float}, {int, Decimal})
"""Arrow joins these exactly, or fails."""
_UNCONVERTIBLE = (pa.ArrowException, ValueError, TypeError, OverflowError)
_LONGEST_SHOWN = 80


@dataclass(frozen=True)
class Unfit:
    """In place of a result that no column can hold."""

    reason: str


def shown(value: object) -> str:
    """Spell a value for a message. It is redacted before it is cut short, which would hide a secret's shape."""
    text = redact_foreign(repr(value))
    return text if len(text) <= _LONGEST_SHOWN else f"{text[:_LONGEST_SHOWN]}..."


def as_cell(result: Any, kind: pa.DataType | None) -> Any:
    """Copy a result into types that Arrow takes exactly, since the function may change it in its next call."""
    if type(result) in _SIMPLE:
        return result
    try:
        return _copied(result, kind)
    except (*_UNCONVERTIBLE, RecursionError) as error:
        return Unfit(f"it returned {shown(result)}, but {error}")


def as_arrays(cells: list[Any], reasons: dict[int, str]) -> Iterator[tuple[list[int], pa.Array]]:
    """Yield arrays of the cells, each with their indices, and add to `reasons` those that Arrow cannot hold.

    Only cells with the same types at every depth share an array, since Arrow bends a value to its neighbour's type.
    """
    places = defaultdict[object, list[int]](list)
    for index, cell in enumerate(cells):
        if type(cell) in _SIMPLE:
            places[type(cell)].append(index)
        elif isinstance(cell, Unfit):
            reasons[index] = cell.reason
        elif _is_mixed(leaves := frozenset(_leaves(cell, ()))):
            reasons[index] = f"it returned {shown(cell)}, whose members are of different types"
        else:
            places[leaves].append(index)
    waiting = list(places.values())
    while waiting:
        at = waiting.pop()
        try:
            yield at, pa.array([cells[index] for index in at])
        except _UNCONVERTIBLE:
            if len(at) == 1:
                reasons[at[0]] = f"it returned {shown(cells[at[0]])}, which no column can hold"
            else:
                waiting += [at[: len(at) // 2], at[len(at) // 2 :]]


def _copied(value: Any, kind: pa.DataType | None) -> Any:
    """A dict is a struct to Arrow, so one that is meant for a map becomes a list of entries."""
    if type(value) in _SIMPLE:
        return value
    if type(value).__name__ in _NO_VALUE:
        return None
    if isinstance(value, pa.FloatScalar) and value.is_valid:
        return np.float32(value.as_py())
    if isinstance(value, pa.Scalar):
        if value.is_valid and isinstance(value.type, pa.ExtensionType):
            raise ValueError(f"no column can hold a {value.type.extension_name}")
        return _copied(value.as_py(), kind)
    if isinstance(value, pa.Array):
        return _copied(list(value), kind)
    if kind is not None and pa.types.is_map(kind) and (isinstance(value, Mapping) or _is_pairs(value)):
        pairs = value.items() if isinstance(value, Mapping) else value
        return [{"key": _copied(key, None), "value": _copied(item, kind.item_type)} for key, item in pairs]
    if isinstance(value, Mapping):
        fields = {field.name: field.type for field in kind} if kind is not None and pa.types.is_struct(kind) else {}
        return {name: _copied(item, fields.get(matching_name(str(name), fields) or "")) for name, item in value.items()}
    if type(value) is np.ndarray and value.ndim == 1 and value.dtype.kind in "biuf":
        return value.copy()
    if isinstance(value, list | tuple | np.ndarray):
        if _SIMPLE.issuperset(map(type, value)):
            return list(value)
        member_type = kind.value_type if kind is not None and is_list(kind) else None
        return [_copied(member, member_type) for member in value]
    return _flat(value)


def _flat(value: Any) -> Any:
    """Raise ValueError for any type that is not named here."""
    if isinstance(value, np.datetime64):
        return _of_datetime64(value)
    if isinstance(value, datetime):
        if getattr(value, "nanosecond", 0):
            raise ValueError("a column holds no nanoseconds")
        exact = datetime.combine(value.date(), value.timetz())
        return exact if exact.utcoffset() is None else exact.astimezone(UTC)
    if isinstance(value, time) and value.tzinfo is not None:
        raise ValueError("a column holds no time of day with a zone")
    if isinstance(value, UUID):
        return str(value)
    if isinstance(value, bytearray):
        return bytes(value)
    if isinstance(value, np.generic) and value.dtype.kind in "biuU":
        return value.item()
    if isinstance(value, float):
        return float(value)
    if isinstance(value, str | bytes | int | Decimal | date | time | np.float32 | np.float16):
        return value
    raise ValueError(f"no column can hold a {type(value).__name__}")


def _of_datetime64(value: np.datetime64) -> date | None:
    if np.isnat(value):
        return None
    unit, _ = np.datetime_data(value.dtype)
    if unit in ("Y", "M", "W"):
        raise ValueError("no column can hold a period")
    coarse = value if unit == "D" else value.astype("datetime64[us]")
    if coarse != value:
        raise ValueError("a column holds no nanoseconds")
    if not isinstance(exact := coarse.item(), date):
        raise ValueError("it is outside the calendar")
    return exact


def _is_pairs(value: Any) -> bool:
    """As pyarrow gives a map to Python."""
    return isinstance(value, list) and all(isinstance(pair, tuple) and len(pair) == 2 for pair in value)


def _leaves(cell: Any, path: tuple[object, ...]) -> Iterator[_Leaf]:
    if isinstance(cell, dict):
        for name, member in cell.items():
            yield from _leaves(member, (*path, name))
    elif isinstance(cell, np.ndarray):
        yield (*path, list), cell.dtype
    elif isinstance(cell, list) and _SIMPLE.issuperset(kinds := set(map(type, cell))):
        yield from (((*path, list), kind) for kind in kinds - {type(None)})
    elif isinstance(cell, list):
        for member in cell:
            yield from _leaves(member, (*path, list))
    elif isinstance(cell, datetime):
        yield path, (datetime, cell.tzinfo)
    elif cell is not None:
        yield path, type(cell)


def _is_mixed(leaves: frozenset[_Leaf]) -> bool:
    by_path = defaultdict[object, set[object]](set)
    for path, kind in leaves:
        by_path[path].add(kind)
    return any(len(kinds) > 1 and kinds not in _NUMBERS for kinds in by_path.values())
