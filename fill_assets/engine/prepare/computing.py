"""Candidates whose values are computed from the row, and whether computing them again would change it again. No I/O."""

import numpy as np
import pyarrow as pa

from fill_assets.engine.cells import is_stated, merged, only, single
from fill_assets.engine.prepare import candidates as c
from fill_assets.engine.prepare.rules import decide
from fill_assets.engine.sources.values import Computed, Values
from fill_assets.engine.spec import HELD
from fill_assets.errors import Refused


def with_replaceable(bits: c.Bits, rows: pa.RecordBatch, values: Values) -> c.Bits:
    for name in values.replaceable:
        bits = bits | is_stated(rows[name]) * c.MAY_DIFFER
    return bits


def computed_columns(
    rows: pa.RecordBatch, bits: c.Bits, results: pa.Table, values: Values, schema: pa.Schema
) -> dict[str, pa.Array]:
    """All of the rows' candidates but their numbers."""
    picked = {name: only(single(results[name]), c.looked_at(values, name, bits)) for name in values.spec.columns}
    identity = {name: rows[name] for name in values.spec.identity}
    return {c.BITS: bits, **identity, **c.typed_columns(values, picked, schema)}


def may_feed_on_itself(values: Values, computed: Computed) -> bool:
    return bool(values.replaceable or set(computed.reads) & set(values.spec.columns))


def changes_twice(
    rows: pa.RecordBatch, columns: dict[str, pa.Array], values: Values, computed: Computed, schema: pa.Schema
) -> bool:
    """Whether a second fill would change any of these rows, once they are filled from their candidates' `columns`."""
    if not len((changes := _changes(rows, columns, values, schema))[c.ROW]):
        return False
    filled = _applied(rows, changes, values.spec.columns)
    bits = with_replaceable(c.null_bits(filled, values.spec.columns), filled, values)
    try:
        results = computed.evaluate_again(filled.select(computed.reads))
    except Refused:  # The expressions cannot take their own results, as when a number overflows.
        return True
    return len(_changes(filled, computed_columns(filled, bits, results, values, schema), values, schema)[c.ROW]) > 0


def _changes(
    rows: pa.RecordBatch, columns: dict[str, pa.Array], values: Values, schema: pa.Schema
) -> dict[str, pa.Array]:
    """What the rules make of the candidates, with each row numbered by its index."""
    candidates = pa.table({c.ROW: np.arange(rows.num_rows), **columns})
    changes = decide(candidates, values, schema, lambda at, names: pa.table(rows.select(names).take(at))).changes
    return {c.ROW: pa.array([], pa.int64())} | changes


def _applied(rows: pa.RecordBatch, changes: dict[str, pa.Array], names: tuple[str, ...]) -> pa.RecordBatch:
    at, cells = changes[c.ROW].to_numpy(), {name: rows[name] for name in rows.column_names}
    for name in names:
        new, old = (changes.get(column, pa.nulls(len(at), rows[name].type)) for column in (name, HELD + name))
        cells[name] = merged(rows[name], at, new, is_stated(new) | is_stated(old))
    return pa.record_batch(cells)
