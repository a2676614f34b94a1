"""What one unit of copies brings to its rows' candidates: the values themselves, or the cells that formulas read."""

import numpy as np
import pyarrow as pa

from fill_assets.engine.cells import Mask, decoded, pick
from fill_assets.engine.prepare import candidates as c
from fill_assets.engine.prepare.evaluator import DOUBT, RENAMED
from fill_assets.engine.prepare.matcher import replaceable_digests
from fill_assets.engine.sources.lossless import typed
from fill_assets.engine.sources.values import SOURCE_PREFIX, Unit, Values
from fill_assets.errors import Refused
from fill_assets.iceberg.positions import Indices
from fill_assets.request import OnNull


class OfValues:
    def __init__(self, values: Values, unit: Unit, cells: pa.Table, schema: pa.Schema) -> None:
        self._values, self._unit, self._cells, self._schema = values, unit, cells, schema
        self.stated = c.not_null_bits(cells, values.spec.columns)
        replacing = [values.typed(n, cells[n], schema.field(n).type, unit.typing) for n in values.replaceable]
        self._digests = replaceable_digests([result.values for result in replacing], unit.rows)
        self._digests[[at for result in replacing for at in result.reasons]] = 1

    def may_differ(self, at: Indices, held: c.Bits) -> Mask:
        acts = (self._digests[at] != 0) | (self._values.on_null == OnNull.BLANK)
        return np.asarray((held != 0) & acts & (held != self._digests[at]))

    def columns(self, at: Indices, bits: c.Bits) -> dict[str, pa.Array]:
        values = self._values
        picked = {name: pick(self._cells[name], at, c.looked_at(values, name, bits)) for name in values.spec.columns}
        return c.typed_columns(values, picked, self._schema, self._unit.typing)


class ForFormulas:
    """A formula may give a value, or blank a cell, whatever the copy states."""

    def __init__(self, values: Values, unit: Unit, cells: pa.Table, schema: pa.Schema) -> None:
        self.stated = np.full(unit.rows, ~np.uint64(0))
        renamed = {name: decoded(cells[own]) for name, own in values.renames.items()}
        self._cells = {RENAMED + n: found for n, found in c.typed_columns(values, renamed, schema, unit.typing).items()}
        computed = (formula for name, formula in values.formulas.items() if name not in values.renames)
        for name in {name for formula in computed for name in formula.source_reads}:
            kind = values.source_types[name]
            self._cells[SOURCE_PREFIX + name] = stated = _as_type(name, decoded(cells[name]), kind)
            if pa.types.is_large_string(kind) and (doubts := unit.typing(stated, kind)).reasons:
                self._cells[DOUBT + name] = c.columns_of(name, stated, doubts)[c.REASON + name]

    def may_differ(self, at: Indices, held: c.Bits) -> Mask:
        return np.asarray(held != 0)

    def columns(self, at: Indices, bits: c.Bits) -> dict[str, pa.Array]:
        return {name: cells.take(at) for name, cells in self._cells.items()}


def _as_type(name: str, cells: pa.Array, kind: pa.DataType) -> pa.Array:
    """The files of a folder may differ in a column's type, and an expression sees one."""
    if cells.type == kind:
        return cells
    result = typed(cells, kind)
    for reason in result.reasons.values():
        raise Refused(f"The source's files differ in the type of {name}: {reason}. Save them with one type.")
    return result.values
