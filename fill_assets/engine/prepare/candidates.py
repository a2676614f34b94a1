"""A candidate is a table row beside one source row of its version. It is all that the rules look at.

Beside the key and the source's typed values it has the columns below, whose names no table is likely to have. A
column that would be all NULL is left out.
"""

from collections.abc import Mapping, Sequence

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from fill_assets.engine.cells import Mask, decoded, not_null, only, pick, spelled
from fill_assets.engine.digest import digest_cells
from fill_assets.engine.sources.lossless import Typed, typed
from fill_assets.engine.sources.values import SOURCE_PREFIX, Unit, Values
from fill_assets.errors import Refused
from fill_assets.iceberg.positions import Indices
from fill_assets.iceberg.rows import Rows
from fill_assets.request import OnNull

Bits = npt.NDArray[np.uint64]

ROW, BITS, ORIGIN = "\x1frow", "\x1fbits", "\x1forigin"
UNFIT, REASON = "\x1funfit ", "\x1freason "
"""Before a column's name: the source's value as text where it cannot take the column's type, and why."""
DOUBT = "\x1fdoubt "
"""Before the name of a source's column: why that cell of its file could mean two things."""
RENAMED = "\x1frenamed "
"""Before a column's name: its cells come from the source row as they are, typed by their own file."""

SAMPLED = np.uint64(1 << 63)
"""In `BITS`, above one bit for each NULL column: the row's existing values are to be compared with the source's."""
SEVERAL_SOURCE_ROWS = np.uint64(1 << 62)
MAY_DIFFER = np.uint64(1 << 61)
"""The row has a value that could be replaced, and the source may give another."""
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


def columns_of(name: str, given: pa.Array, result: Typed, failures: Mapping[int, str] = {}) -> dict[str, pa.Array]:
    """The typed values of one column, beside the given ones that were refused and why.

    Where a formula has `failures`, there may be no given value, and the cell is refused all the same.
    """
    columns = {name: result.values}
    if reasons := {**result.reasons, **failures}:
        places = np.full(len(given), -1)
        places[list(reasons)] = np.arange(len(reasons))
        spread = pa.array(places, mask=places < 0)
        columns[name] = only(result.values, places < 0)
        columns[UNFIT + name] = spelled(given.take(list(reasons))).fill_null("").take(spread)
        columns[REASON + name] = pa.array(reasons.values(), pa.large_string()).take(spread)
    return columns


class GivenValues:
    """What a unit of source rows brings to the candidates, where it gives the values themselves."""

    def __init__(self, values: Values, unit: Unit, cells: pa.Table, schema: pa.Schema) -> None:
        self._values, self._unit, self._cells, self._schema = values, unit, cells, schema
        self.given = not_null_bits(cells, values.spec.columns)
        replacing = [values.typed(n, cells[n], schema.field(n).type, unit.typing) for n in values.replaceable]
        self._digests = digest_cells(enumerate(result.values for result in replacing), unit.rows)
        self._digests[[at for result in replacing for at in result.reasons]] = 1

    def may_differ(self, at: Indices, existing: Bits) -> Mask:
        """Compare digests of the replaceable columns. A digest is 0 where they are all NULL."""
        acts = (self._digests[at] != 0) | (self._values.on_null == OnNull.BLANK)
        return np.asarray((existing != 0) & acts & (existing != self._digests[at]))

    def columns(self, at: Indices, bits: Bits) -> dict[str, pa.Array]:
        values = self._values
        picked = {name: pick(self._cells[name], at, looked_at(values, name, bits)) for name in values.spec.columns}
        return _typed_columns(values, picked, self._schema, self._unit)


class FormulaInputs:
    """The cells of a unit that formulas read. A formula may give a value, or blank a cell, whatever they are."""

    def __init__(self, values: Values, unit: Unit, cells: pa.Table, schema: pa.Schema) -> None:
        self.given = np.full(unit.rows, ~np.uint64(0))
        renamed = {name: decoded(cells[own]) for name, own in values.renames.items()}
        self._cells = {RENAMED + n: found for n, found in _typed_columns(values, renamed, schema, unit).items()}
        computed = (formula for name, formula in values.formulas.items() if name not in values.renames)
        for name in {name for formula in computed for name in formula.source_reads}:
            kind = values.source_types[name]
            given = decoded(cells[name])
            if given.type != kind:  # The files of a folder may differ in a column's type, and an expression sees one.
                given, reasons = typed(given, kind)
                for reason in reasons.values():
                    raise Refused(
                        f"The source's files differ in the type of {name}: {reason}. Save them with one type."
                    )
            self._cells[SOURCE_PREFIX + name] = given
            if pa.types.is_large_string(kind) and (doubts := unit.typing(given, kind)).reasons:
                self._cells[DOUBT + name] = columns_of(name, given, doubts)[REASON + name]

    def may_differ(self, at: Indices, existing: Bits) -> Mask:
        return np.asarray(existing != 0)

    def columns(self, at: Indices, bits: Bits) -> dict[str, pa.Array]:
        return {name: cells.take(at) for name, cells in self._cells.items()}


def load_carried(values: Values, unit: Unit) -> pa.Table:
    """A unit's key and version, and the columns that its candidates are made from."""
    carried = values.source_types if values.formulas else values.spec.columns
    return unit.load(list(dict.fromkeys([*values.spec.identity, *carried])))


def offer(values: Values, unit: Unit, cells: pa.Table, schema: pa.Schema) -> GivenValues | FormulaInputs:
    return (FormulaInputs if values.formulas else GivenValues)(values, unit, cells, schema)


def _typed_columns(values: Values, given: Mapping[str, pa.Array], schema: pa.Schema, unit: Unit) -> dict[str, pa.Array]:
    columns: dict[str, pa.Array] = {}
    for name, cells in given.items():
        if cells.null_count < len(cells):
            columns |= columns_of(name, cells, values.typed(name, cells, schema.field(name).type, unit.typing))
    return columns
