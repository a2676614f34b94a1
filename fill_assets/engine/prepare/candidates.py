"""A candidate is a table row beside one copy of its version. It is all that the rules look at.

Beside the key and the source's typed values it has the columns below, whose names no table is likely to have. A
column that would be all NULL is left out.
"""

from collections.abc import Mapping, Sequence

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from fill_assets.engine.cells import Mask, not_null, only, spelled
from fill_assets.engine.sources.lossless import Typed, typed
from fill_assets.engine.sources.values import Typing, Values
from fill_assets.iceberg.positions import Indices
from fill_assets.iceberg.rows import Rows

Bits = npt.NDArray[np.uint64]

ROW, BITS, ORIGIN = "\x1frow", "\x1fbits", "\x1forigin"
UNFIT, REASON = "\x1funfit ", "\x1freason "
"""Before a column's name: the source's value as text where it cannot take the column's type, and why."""

SAMPLED = np.uint64(1 << 63)
"""In `BITS`, above one bit for each NULL column: the row's held values are to be compared with the source's."""
SEVERAL_SOURCE_ROWS = np.uint64(1 << 62)
MAY_DIFFER = np.uint64(1 << 61)
"""The row holds a value that could be replaced, and the source may state another."""
_SAMPLED_PER_FILE, _SAMPLED_WITHIN = 1_000, 1 << 14
"""The sample is a file's first rows in scope, and is kept close together so that little is decoded for it."""


def column_bit(index: int) -> np.uint64:
    return np.uint64(1 << index)


def not_null_bits(rows: pa.Table, columns: Sequence[str]) -> Bits:
    """Bit n is set where the nth column has a value. A column that `rows` lacks is taken to have one."""
    bits, always = np.zeros(rows.num_rows, np.uint64), np.uint64(0)
    for index, name in enumerate(columns):
        if name not in rows.column_names or rows[name].null_count == 0:
            always |= column_bit(index)
        elif rows[name].null_count < rows.num_rows:
            bits |= not_null(rows[name]) * column_bit(index)
    return bits | always


def null_bits(rows: pa.Table, columns: Sequence[str]) -> Bits:
    return not_null_bits(rows, columns) ^ (column_bit(len(columns)) - np.uint64(1))


def row_bits(rows: Rows, columns: Sequence[str], in_scope: Indices) -> Bits:
    """The NULLs of some of a file's rows in scope, and which of them are sampled."""
    bits = null_bits(rows.batch, columns)
    last = min(in_scope[:_SAMPLED_PER_FILE][-1], in_scope[0] + _SAMPLED_WITHIN)
    bits[: np.searchsorted(rows.positions, last, side="right")] |= SAMPLED
    return bits


def looked_at(values: Values, name: str, bits: Bits) -> Mask:
    """Where a rule will look at the source's value for a column."""
    reasons = column_bit(values.spec.columns.index(name)) | SAMPLED | SEVERAL_SOURCE_ROWS
    return np.asarray(bits & (reasons | MAY_DIFFER if name in values.replaceable else reasons) != 0)


def could_change(values: Values, name: str, bits: Bits) -> Mask:
    """Where a column's cell is NULL, or may be replaced."""
    return np.asarray((bits & column_bit(values.spec.columns.index(name)) != 0) | (name in values.replaceable))


def typed_columns(
    values: Values, stated: Mapping[str, pa.Array], schema: pa.Schema, typing: Typing = typed
) -> dict[str, pa.Array]:
    columns: dict[str, pa.Array] = {}
    for name, cells in stated.items():
        if cells.null_count < len(cells):
            columns |= columns_of(name, cells, values.typed(name, cells, schema.field(name).type, typing))
    return columns


def columns_of(name: str, stated: pa.Array, result: Typed, failures: Mapping[int, str] = {}) -> dict[str, pa.Array]:
    """The typed values of one column, beside the stated ones that were refused and why.

    Where a formula has `failures`, there may be no stated value, and the cell is refused all the same.
    """
    columns = {name: result.values}
    if reasons := {**result.reasons, **failures}:
        places = np.full(len(stated), -1)
        places[list(reasons)] = np.arange(len(reasons))
        spread = pa.array(places, mask=places < 0)
        columns[name] = only(result.values, places < 0)
        columns[UNFIT + name] = spelled(stated.take(list(reasons))).fill_null("").take(spread)
        columns[REASON + name] = pa.array(reasons.values(), pa.large_string()).take(spread)
    return columns
