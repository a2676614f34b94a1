"""What a function returns, or is declared to return, in Arrow's terms. No I/O."""

import reprlib
import types
import typing
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from datetime import date
from typing import Any, TypeAlias
from uuid import UUID

import numpy as np
import pyarrow as pa

from fill_assets.engine.cells import decoded
from fill_assets.engine.spec import matching_name
from fill_assets.lake.catalog.projection import children, is_list

Column: TypeAlias = pa.Array | list[Any]
"""One result for each row."""

_OF_PYTHON = {
    str: pa.string(),
    int: pa.int64(),
    float: pa.float64(),
    bool: pa.bool_(),
    bytes: pa.binary(),
    date: pa.date32(),
    UUID: pa.uuid(),
}
_UNCONVERTIBLE = (pa.ArrowException, ValueError, TypeError, OverflowError)


def declared_type(declared: object) -> pa.DataType | None:
    """None where it does not settle the type, as `datetime` leaves the zone open."""
    if isinstance(declared, pa.DataType):
        return declared
    origin = typing.get_origin(declared)
    inner = [declared_type(part) for part in typing.get_args(declared) if part is not type(None)]
    if any(kind is None for kind in inner):
        return None
    if origin in (typing.Union, types.UnionType) and len(inner) == 1:
        return inner[0]
    if origin in (list, Sequence) and len(inner) == 1:
        return pa.list_(inner[0])
    if origin in (dict, Mapping) and len(inner) == 2:
        return pa.map_(*inner)
    return _OF_PYTHON.get(declared) if isinstance(declared, type) else None


def as_column(returned: Any) -> Column | None:
    """The answer to a batch, or None if it is no sequence. An array is copied, since its owner may use it again."""
    if hasattr(returned, "to_arrow"):
        returned = returned.to_arrow()
    if isinstance(returned, pa.Array | pa.ChunkedArray):
        return decoded(returned)
    if isinstance(returned, list | tuple | range | Iterator):
        return list(returned)
    if not getattr(returned, "ndim", 0):
        return None
    if returned.ndim == 1 and hasattr(returned, "isna"):  # In pandas, NaN stands for no value.
        return [None if absent else value for value, absent in zip(returned, returned.isna(), strict=True)]
    if isinstance(returned, np.ma.MaskedArray) or (cells := np.asarray(returned)).dtype.kind not in "biuf":
        return list(returned.tolist())
    column = pa.array(cells.flatten())
    for depth in range(cells.ndim - 1, 0, -1):
        offsets = np.arange(np.prod(cells.shape[:depth]) + 1) * cells.shape[depth]
        column = pa.LargeListArray.from_arrays(offsets, column)
    return column


def as_arrays(
    results: list[Any], kind: pa.DataType | None, reasons: dict[int, str]
) -> Iterator[tuple[list[int], pa.Array]]:
    """The results as they are, each with its index, adding to `reasons` those that Arrow cannot hold.

    Each Python type has an array of its own, since Arrow would bend one value to the type of its neighbour.
    """
    places = defaultdict[object, list[int]](list)
    cells = [_plain(result, kind) for result in results]
    for index, cell in enumerate(cells):
        places[type(cell), getattr(cell, "tzinfo", None) is None].append(index)
    waiting = list(places.values())
    while waiting:
        at = waiting.pop()
        try:
            yield at, pa.array([cells[index] for index in at])
        except _UNCONVERTIBLE:
            if len(at) == 1:
                reasons[at[0]] = f"it returned {reprlib.repr(results[at[0]])}, which no column can hold"
            else:
                waiting += [at[: len(at) // 2], at[len(at) // 2 :]]


def _plain(result: Any, kind: pa.DataType | None) -> Any:
    """A dict is a struct to Arrow, so one that is meant for a map becomes a list of pairs."""
    if isinstance(result, str | int | float | None):
        return result
    if isinstance(result, pa.Scalar):
        result = result.as_py()
    if isinstance(result, UUID):
        return str(result)
    if kind is None or not _has_map(kind):
        return result
    if pa.types.is_map(kind) and (isinstance(result, Mapping) or _is_pairs(result)):
        pairs = result.items() if isinstance(result, Mapping) else result
        return [{"key": _plain(key, None), "value": _plain(value, kind.item_type)} for key, value in pairs]
    if isinstance(result, Mapping) and pa.types.is_struct(kind):
        own = {field.name: field.type for field in kind}
        return {name: _plain(value, own.get(matching_name(str(name), own))) for name, value in result.items()}
    if isinstance(result, list | tuple) and is_list(kind):
        return [_plain(member, kind.value_type) for member in result]
    return result


def _is_pairs(result: Any) -> bool:
    """As pyarrow gives a map to Python."""
    return isinstance(result, list) and all(isinstance(pair, tuple) and len(pair) == 2 for pair in result)


def _has_map(kind: pa.DataType) -> bool:
    return pa.types.is_map(kind) or any(_has_map(child.type) for child in children(kind))
