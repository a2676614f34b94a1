"""What a function returns for a batch, as one result for each row. No I/O."""

from collections.abc import Iterable
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa

from fill_assets.engine.cells import decoded
from fill_assets.engine.sources.function.results import as_cell
from fill_assets.iceberg.projection import is_list

Column: TypeAlias = pa.Array | list[Any]
"""An array, or a list of what `as_cell` gives."""

_ONE_EACH = "Return a list or an array with one result for each."


class NoColumn(ValueError):
    """Its message says what was returned, and what to return."""


def as_column(returned: Any, rows: int, kind: pa.DataType | None) -> Column:
    """Copy the results, since the function may use their container again."""
    if hasattr(returned, "to_arrow"):
        returned = returned.to_arrow()
    is_sequence = isinstance(returned, pa.Array | pa.ChunkedArray | pa.Table | pa.RecordBatch | list | tuple | range)
    if not is_sequence and getattr(returned, "ndim", 0) == 0:
        raise NoColumn(f"a {type(returned).__name__} for {rows:,} rows. {_ONE_EACH}")
    if len(returned) != rows:
        raise NoColumn(f"{len(returned):,} results for {rows:,} rows. {_ONE_EACH}")
    if isinstance(returned, pa.Array | pa.ChunkedArray):
        column = decoded(returned)
        return _cells(column, kind) if isinstance(column.type, pa.ExtensionType) else pa.concat_arrays([column])
    if isinstance(returned, pa.Table | pa.RecordBatch):
        return _of_frame(returned.column_names, returned.columns, kind)
    if hasattr(returned, "iloc"):
        return _of_pandas(returned, kind)
    if is_sequence or isinstance(returned, np.ma.MaskedArray):
        return _cells(returned, kind)
    array = np.asarray(returned)
    return _of_numbers(array) if array.dtype.kind in "biuf" else _cells(array, kind)


def _cells(results: Iterable[Any], kind: pa.DataType | None) -> list[Any]:
    return [as_cell(result, kind) for result in results]


def _of_pandas(returned: Any, kind: pa.DataType | None) -> Column:
    """An index out of order may come from sorting or from a lookup, so it is neither followed nor passed over."""
    if list(returned.index) != list(range(len(returned))):
        raise NoColumn(
            f"a {type(returned).__name__} whose index is not 0, 1, 2 and so on, so its rows may be in another order. "
            "End with .sort_index() if the index numbers the rows, or with .reset_index(drop=True) if they are in "
            "order."
        )
    if returned.ndim > 1:
        return _of_frame(list(returned.columns), [_of_series(series) for _, series in returned.items()], kind)
    if isinstance(returned.dtype, np.dtype) and returned.dtype.kind in "biuf":
        return pa.array(returned.to_numpy(copy=True), from_pandas=True)
    return _cells(_of_series(returned), kind)


def _of_series(series: Any) -> list[Any]:
    """In pandas, NaN stands for no value."""
    return [None if absent else value for value, absent in zip(series.array, series.isna(), strict=True)]


def _of_frame(names: list[Any], columns: list[Any], kind: pa.DataType | None) -> list[Any]:
    """Each row is a struct, unless the column takes a list of its cells, or its only cell."""
    if not names or len(set(names)) < len(names):
        raise NoColumn(f"a data frame with the columns {names}. Give it at least one, and no two of one name.")
    has_names = kind is not None and (pa.types.is_struct(kind) or pa.types.is_map(kind))
    if len(columns) == 1 and not has_names:
        return _cells(columns[0], kind)
    rows = zip(*columns, strict=True)
    if kind is not None and is_list(kind):
        return _cells(rows, kind)
    return _cells((dict(zip(names, row, strict=True)) for row in rows), kind)


def _of_numbers(cells: np.ndarray[Any, Any]) -> pa.Array:
    column = pa.array(cells.flatten())
    for depth in range(cells.ndim - 1, 0, -1):
        offsets = np.arange(np.prod(cells.shape[:depth]) + 1) * cells.shape[depth]
        column = pa.LargeListArray.from_arrays(offsets, column)
    return column
