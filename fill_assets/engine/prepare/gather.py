"""Makes the candidates, in table order: from matched copies, or by computing values from the rows."""

import threading
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyroaring import BitMap

from fill_assets.engine.cells import is_stated, pick
from fill_assets.engine.digest import digest_together
from fill_assets.engine.prepare import candidates as c
from fill_assets.engine.prepare.computing import changes_twice, computed_columns, may_feed_on_itself, with_replaceable
from fill_assets.engine.prepare.matching import identities, match, repeated, replaceable_digests
from fill_assets.engine.prepare.spill import Spill
from fill_assets.engine.prepare.table_rows import TableRows
from fill_assets.engine.sources.values import Computed, Unit, Values
from fill_assets.lake.catalog.positions import Indices
from fill_assets.lake.catalog.rows import Rows
from fill_assets.lake.reporter import Reporter
from fill_assets.lake.workers import in_order

BUCKET_ROWS = 1 << 18
_BUCKET_BYTES = 64 << 20


@dataclass(frozen=True)
class Gathered:
    ranges: list[Callable[[], pa.Table]]
    """Each loads the candidates of one range of rows, in any order within it."""
    counts: Counter[str]
    sharing: BitMap
    """The rows whose key another row in scope has too."""
    repeatable: bool = True
    """Applied to their own results, the values would change nothing more."""


def gather(table: TableRows, values: Values, scratch: Path, reporter: Reporter) -> Gathered:
    spill = Spill(scratch / "candidates", "lz4")
    if isinstance(values.copies, Computed):
        return _compute(table, values, values.copies, spill, scratch, reporter)
    return _carry(table, values, values.copies, spill, scratch, reporter)


def _ranges(spill: Spill) -> list[Callable[[], pa.Table]]:
    return [partial(spill.take, bucket) for bucket in spill.buckets()]


def _carry(
    table: TableRows, values: Values, units: Sequence[Unit], spill: Spill, scratch: Path, reporter: Reporter
) -> Gathered:
    """Carry the values of the matched copies from the source's order into the table's."""
    spec, schema = values.spec, table.state.arrow_schema
    matches = match(table, values, units, scratch, reporter)
    chosen = matches.pairs.buckets()
    width = max(
        (units[i].load(spec.columns).nbytes // units[i].rows for i in chosen[:: 1 + len(chosen) // 3]), default=1
    )
    range_rows = max(1, min(BUCKET_ROWS, _BUCKET_BYTES // max(1, width)))

    def carry_unit(index: int) -> None:
        unit = units[index]
        cells = unit.load([*spec.identity, *spec.columns])
        keys, stated = identities(unit, cells, spec, schema), c.stated_bits(cells, spec.columns)
        replacing = [
            values.typed(name, cells[name], schema.field(name).type, unit.typing) for name in values.replaceable
        ]
        digests = replaceable_digests([result.values for result in replacing], unit.rows)
        digests[[at for result in replacing for at in result.reasons]] = 1
        for paired in matches.pairs.slices(index, 2 * range_rows):
            at, row, bits = (paired[name].to_numpy() for name in ("at", "row", "bits"))
            if replacing:
                held = paired["held"].to_numpy()
                bits = bits | ((held != 0) & (digests[at] != 0) & (held != digests[at])) * c.MAY_DIFFER
            useful = np.flatnonzero(bits & (stated[at] | c.SAMPLED | c.SEVERAL_COPIES | c.MAY_DIFFER))
            useful = useful[np.argsort(row[useful])]
            at, row, bits = at[useful].astype(np.int64), row[useful].astype(np.int64), bits[useful]
            picked = {name: pick(cells[name], at, c.looked_at(values, name, bits)) for name in spec.columns}
            columns = {name: key.take(at) for name, key in keys.items()}
            columns |= c.typed_columns(values, picked, schema, unit.typing)
            if (several := bits & c.SEVERAL_COPIES != 0).any():
                columns[c.ORIGIN] = pick(unit.origins(at[several]), np.cumsum(several) - 1, several)
            spill.add(pa.table({c.ROW: row, c.BITS: bits, **columns}), row // range_rows)

    with reporter.progress("gather", len(chosen), "runs of copies") as advance:
        for _ in in_order(carry_unit, chosen):
            advance(1)
    return Gathered(_ranges(spill), matches.counts, matches.sharing)


def _compute(
    table: TableRows, values: Values, computed: Computed, spill: Spill, scratch: Path, reporter: Reporter
) -> Gathered:
    """Each row is its own one copy."""
    spec, schema, ids = values.spec, table.state.arrow_schema, Spill(scratch / "ids")
    buckets = np.uint64(1 + table.state.row_count // (16 * BUCKET_ROWS))
    suspect, unrepeatable = may_feed_on_itself(values, computed), threading.Event()

    def compute(start: int, rows: Rows, in_scope: Indices) -> int:
        batch = rows.batch
        bits = with_replaceable(c.row_bits(rows, spec.columns, in_scope), batch, values)
        if (useful := bits != 0).any():
            kept, bits, row = batch.filter(useful), bits[useful], rows.positions[useful] + start
            columns = computed_columns(kept, bits, computed.evaluate(kept.select(computed.reads)), values, schema)
            spill.add(pa.table({c.ROW: row, **columns}), np.full(len(row), row[0]))
            if suspect and not unrepeatable.is_set() and changes_twice(kept, columns, values, computed, schema):
                unrepeatable.set()
        if not spec.key:
            return 0
        keyed = np.logical_and.reduce([is_stated(batch[name]) for name in spec.key])
        digests = digest_together([batch[name] for name in spec.key], batch.num_rows)[keyed]
        ids.scatter({"id": digests, "row": rows.positions[keyed] + start}, digests % buckets)
        return len(keyed) - len(digests)

    def compute_file(index: int) -> Counter[str]:
        counts = Counter[str]()
        for stored, positions in table.in_scope(index):
            for rows in stored.rows(positions, {*spec.identity, *spec.columns, *computed.reads}):
                counts["null_keys"] += compute(int(table.starts[index]), rows, positions)
                counts["catalog_rows"] += rows.batch.num_rows
        return counts

    total = Counter[str]()
    with reporter.progress("compute", len(table.in_reach), "files") as advance:
        for found in in_order(compute_file, table.in_reach):
            total += found
            advance(1)
    sharing = BitMap()
    for piece in (piece for bucket in ids.buckets() if (piece := ids.take(bucket))):
        keys, numbers = repeated(piece["id"].to_numpy(), piece["row"].to_numpy())
        total["duplicate_ids"] += keys
        sharing |= numbers
    return Gathered(_ranges(spill), total, sharing, not unrepeatable.is_set())
