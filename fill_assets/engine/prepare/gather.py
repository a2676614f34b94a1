"""Makes the candidates, in table order: from matched copies, or by computing values from the rows."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyroaring import BitMap

from fill_assets.engine.cells import is_stated, pick, single
from fill_assets.engine.digest import digest_together
from fill_assets.engine.prepare import candidates as c
from fill_assets.engine.prepare.computing import Computing, may_feed_on_itself
from fill_assets.engine.prepare.matching import identities, match, repeated
from fill_assets.engine.prepare.spill import Spill
from fill_assets.engine.prepare.statements import ForFormulas, OfValues
from fill_assets.engine.prepare.table_rows import TableRows
from fill_assets.engine.sources.values import Unit, Values
from fill_assets.lake.catalog.positions import Indices
from fill_assets.lake.catalog.rows import Rows
from fill_assets.lake.reporter import Reporter
from fill_assets.lake.workers import busy_threads, in_order, threads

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
    """A second fill would change nothing more."""


def gather(table: TableRows, values: Values, scratch: Path, reporter: Reporter) -> Gathered:
    spill = Spill(scratch / "candidates", "lz4")
    computing = Computing(values, table.state.arrow_schema) if values.formulas else None
    if values.copies is None:
        assert computing is not None
        return _compute(table, computing, spill, scratch, reporter)
    gathered = _carry(table, values, values.copies, spill, scratch, reporter)
    if computing is None:
        return gathered
    computed = Spill(scratch / "computed", "lz4")
    with (
        reporter.progress("compute", len(gathered.ranges), "ranges of rows") as advance,
        threads(busy_threads()) as pool,
        computing.running(reporter),
    ):
        for _ in in_order(partial(_beside_copies, table, computing, computed), gathered.ranges, pool):
            advance(1)
    return replace(gathered, ranges=_ranges(computed), repeatable=computing.is_repeatable)


def _beside_copies(table: TableRows, computing: Computing, spill: Spill, load: Callable[[], pa.Table]) -> None:
    """The formulas see each copy beside its row. Copies that give different results are then a conflict."""
    carried = load().sort_by(c.ROW)
    numbers, owners = np.unique(carried[c.ROW].to_numpy(), return_inverse=True)
    names = computing.names if may_feed_on_itself(computing.values) else computing.values.reads
    own = table.held(numbers, sorted(names - set(carried.column_names)))
    cells = {name: single(carried[name]) for name in carried.column_names}
    cells |= {name: single(own[name]).take(owners) for name in own.column_names}
    for piece in computing.pieces(numbers[owners], pa.record_batch(cells), carried[c.BITS].to_numpy()):
        _add_as_range(spill, piece)


def _add_as_range(spill: Spill, piece: pa.Table) -> None:
    spill.add(piece, np.full(piece.num_rows, piece[c.ROW][0].as_py()))


def _ranges(spill: Spill) -> list[Callable[[], pa.Table]]:
    return [partial(spill.take, bucket) for bucket in spill.buckets()]


def _carry(
    table: TableRows, values: Values, units: Sequence[Unit], spill: Spill, scratch: Path, reporter: Reporter
) -> Gathered:
    """Carry the values of the matched copies from the source's order into the table's."""
    spec, schema = values.spec, table.state.arrow_schema
    matches = match(table, values, units, scratch, reporter)
    chosen = matches.pairs.buckets()
    carried = list(values.copy_types) if values.formulas else list(spec.columns)
    sampled = (units[i].load([*spec.key, *carried]).nbytes // units[i].rows for i in chosen[:: 1 + len(chosen) // 3])
    range_rows = max(1, min(BUCKET_ROWS, _BUCKET_BYTES // max(1, max(sampled, default=1))))

    def carry_unit(index: int) -> None:
        unit = units[index]
        cells = unit.load(list(dict.fromkeys([*spec.identity, *carried])))
        keys = identities(unit, cells, spec, schema)
        statement = (ForFormulas if values.formulas else OfValues)(values, unit, cells, schema)
        for paired in matches.pairs.slices(index, 2 * range_rows):
            at, row, bits = (paired[name].to_numpy() for name in ("at", "row", "bits"))
            if values.replaceable:
                bits = bits | statement.may_differ(at, paired["held"].to_numpy()) * c.MAY_DIFFER
            useful = np.flatnonzero(bits & (statement.stated[at] | c.SAMPLED | c.SEVERAL_COPIES | c.MAY_DIFFER))
            useful = useful[np.argsort(row[useful])]
            at, row, bits = at[useful].astype(np.int64), row[useful].astype(np.int64), bits[useful]
            columns = {name: key.take(at) for name, key in keys.items()} | statement.columns(at, bits)
            if (several := bits & c.SEVERAL_COPIES != 0).any():
                columns[c.ORIGIN] = pick(unit.origins(at[several]), np.cumsum(several) - 1, several)
            spill.add(pa.table({c.ROW: row, c.BITS: bits, **columns}), row // range_rows)

    with reporter.progress("gather", len(chosen), "runs of copies") as advance:
        for _ in in_order(carry_unit, chosen):
            advance(1)
    return Gathered(_ranges(spill), matches.counts, matches.sharing)


def _compute(table: TableRows, computing: Computing, spill: Spill, scratch: Path, reporter: Reporter) -> Gathered:
    """Each row is its own one copy."""
    spec, ids = computing.values.spec, Spill(scratch / "ids")
    buckets = np.uint64(1 + table.state.row_count // (16 * BUCKET_ROWS))

    def compute(start: int, rows: Rows, in_scope: Indices) -> int:
        batch = rows.batch
        bits = computing.with_replaceable(c.row_bits(rows, spec.columns, in_scope), batch)
        useful = bits != 0
        kept = batch if useful.all() else batch.filter(useful)
        for piece in computing.pieces(rows.positions[useful] + start, kept, bits[useful]):
            _add_as_range(spill, piece)
            advance(piece.num_rows)
        advance(batch.num_rows - kept.num_rows)
        if not spec.key:
            return 0
        keyed = np.logical_and.reduce([is_stated(batch[name]) for name in spec.key])
        digests = digest_together([batch[name] for name in spec.key], batch.num_rows)[keyed]
        ids.scatter({"id": digests, "row": rows.positions[keyed] + start}, digests % buckets)
        return len(keyed) - len(digests)

    def compute_file(index: int) -> Counter[str]:
        counts = Counter[str]()
        for stored, positions in table.in_scope(index):
            for rows in stored.rows(positions, computing.names):
                counts["null_keys"] += compute(int(table.starts[index]), rows, positions)
                counts["catalog_rows"] += rows.batch.num_rows
        return counts

    total = Counter[str]()
    with (
        reporter.progress("compute", sum(table.files[i].record_count for i in table.in_reach), "rows") as advance,
        threads(busy_threads()) as pool,
        computing.running(reporter),
    ):
        for index, found in zip(table.in_reach, in_order(compute_file, table.in_reach, pool), strict=True):
            total += found
            advance(table.files[index].record_count - found["catalog_rows"])
    sharing = BitMap()
    for piece in (piece for bucket in ids.buckets() if (piece := ids.take(bucket))):
        keys, numbers = repeated(piece["id"].to_numpy(), piece["row"].to_numpy())
        total["duplicate_ids"] += keys
        sharing |= numbers
    return Gathered(_ranges(spill), total, sharing, computing.is_repeatable)
