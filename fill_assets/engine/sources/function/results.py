"""Turns what a function returns, for a row or a batch, into Arrow arrays with no value changed. No I/O."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, fields, is_dataclass
from datetime import UTC, date, datetime, time
from decimal import Decimal
from typing import Any, TypeAlias
from uuid import UUID

import numpy as np
import pyarrow as pa
from pydantic import BaseModel

from fill_assets.engine.cells import decoded
from fill_assets.errors import Refused
from fill_assets.iceberg.projection import is_list
from fill_assets.names import matching_name
from fill_assets.reporter import counted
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
Column: TypeAlias = pa.Array | list[Any]
"""An array, or a list of what `as_cell` gives."""

_ONE_EACH = "Return a list or an array with one result for each."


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


def named_fields(value: Any) -> Mapping[Any, Any] | None:
    """Take apart a dict, a NamedTuple, a dataclass or a pydantic model, one level deep."""
    if isinstance(value, Mapping):
        return value
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return dict(zip(value._fields, value, strict=True))
    if is_dataclass(type(value)):
        return {field.name: getattr(value, field.name) for field in fields(value)}
    return dict(value) if isinstance(value, BaseModel) else None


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
    """Copy a value of any depth. A dict is a struct to Arrow, so one for a map becomes a list of entries."""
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
    is_for_a_list = kind is not None and is_list(kind)
    named = None if is_for_a_list and isinstance(value, tuple) else named_fields(value)
    if kind is not None and pa.types.is_map(kind) and (named is not None or _is_pairs(value)):
        pairs = value if named is None else named.items()
        return [{"key": _copied(key, None), "value": _copied(item, kind.item_type)} for key, item in pairs]
    kinds = {field.name: field.type for field in kind} if kind is not None and pa.types.is_struct(kind) else {}
    if kinds and type(value) is tuple:
        if len(value) != len(kinds):
            raise ValueError(f"the struct has the fields {', '.join(kinds)}")
        named = dict(zip(kinds, value, strict=True))
    if named is not None:
        return {name: _copied(item, kinds.get(matching_name(str(name), kinds) or "")) for name, item in named.items()}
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
    """Recognise a map as pyarrow gives it to Python."""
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


def as_column(name: str, returned: Any, rows: int, kind: pa.DataType | None) -> Column:
    """Copy a batch's results, one for each row, since the function may use their container again."""
    if hasattr(returned, "to_arrow"):
        returned = returned.to_arrow()
    is_sequence = isinstance(returned, pa.Array | pa.ChunkedArray | pa.Table | pa.RecordBatch | list | tuple | range)
    if not is_sequence and getattr(returned, "ndim", 0) == 0:
        raise Refused(f"{name} returned a {type(returned).__name__} for {counted(rows, 'row')}. {_ONE_EACH}")
    if len(returned) != rows:
        raise Refused(f"{name} returned {counted(len(returned), 'result')} for {counted(rows, 'row')}. {_ONE_EACH}")
    if isinstance(returned, pa.Array | pa.ChunkedArray):
        column = decoded(returned)
        return _cells(column, kind) if isinstance(column.type, pa.ExtensionType) else pa.concat_arrays([column])
    if isinstance(returned, pa.Table | pa.RecordBatch):
        return _of_frame(name, returned.column_names, returned.columns, kind)
    if hasattr(returned, "iloc"):
        return _of_pandas(name, returned, kind)
    if is_sequence or isinstance(returned, np.ma.MaskedArray):
        return _cells(returned, kind)
    array = np.asarray(returned)
    return _of_numbers(array) if array.dtype.kind in "biuf" else _cells(array, kind)


def _cells(results: Iterable[Any], kind: pa.DataType | None) -> list[Any]:
    return [as_cell(result, kind) for result in results]


def _of_pandas(name: str, returned: Any, kind: pa.DataType | None) -> Column:
    """Refuse an index that is out of order: after a sort it should be followed, and after a lookup ignored."""
    if list(returned.index) != list(range(len(returned))):
        raise Refused(
            f"{name} returned a {type(returned).__name__} whose index is not 0, 1, 2 and so on, so its rows may be in "
            "another order. End with .sort_index() if the index numbers the rows, or with .reset_index(drop=True) if "
            "they are in order."
        )
    if returned.ndim > 1:
        return _of_frame(name, list(returned.columns), [_of_series(series) for _, series in returned.items()], kind)
    if isinstance(returned.dtype, np.dtype) and returned.dtype.kind in "biuf":
        return pa.array(returned.to_numpy(copy=True), from_pandas=True)
    return _cells(_of_series(returned), kind)


def _of_series(series: Any) -> list[Any]:
    """In pandas, NaN stands for no value."""
    return [None if absent else value for value, absent in zip(series.array, series.isna(), strict=True)]


def _of_frame(name: str, headers: list[Any], columns: list[Any], kind: pa.DataType | None) -> list[Any]:
    """Make each row a struct, unless the column takes a list of its cells, or its only cell."""
    if not headers or len(set(headers)) < len(headers):
        raise Refused(
            f"{name} returned a data frame with the columns {headers}. Give it at least one, and no two of one name."
        )
    has_names = kind is not None and (pa.types.is_struct(kind) or pa.types.is_map(kind))
    if len(columns) == 1 and not has_names:
        return _cells(columns[0], kind)
    rows = zip(*columns, strict=True)
    if kind is not None and is_list(kind):
        return _cells(rows, kind)
    return _cells((dict(zip(headers, row, strict=True)) for row in rows), kind)


def _of_numbers(cells: np.ndarray[Any, Any]) -> pa.Array:
    column = pa.array(cells.flatten())
    for depth in range(cells.ndim - 1, 0, -1):
        offsets = np.arange(np.prod(cells.shape[:depth]) + 1) * cells.shape[depth]
        column = pa.LargeListArray.from_arrays(offsets, column)
    return column
