"""Makes the candidates, in table order: from matched copies, or by computing values from the rows."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from pyroaring import BitMap64

from fill_assets import executor
from fill_assets.engine.cells import not_null, pick, single
from fill_assets.engine.digest import Digests, digest_together
from fill_assets.engine.prepare import candidates as c
from fill_assets.engine.prepare.evaluator import Computing, Piece, may_feed_on_itself
from fill_assets.engine.prepare.matcher import identities, repeated
from fill_assets.engine.prepare.spill import Scratch, Spill
from fill_assets.engine.prepare.statements import ForFormulas, OfValues
from fill_assets.engine.prepare.table_rows import TableRows
from fill_assets.engine.prepare.unmatched import checked_match
from fill_assets.engine.sources.values import Unit, Values
from fill_assets.executor import in_order
from fill_assets.iceberg.positions import Indices
from fill_assets.iceberg.projection import is_list
from fill_assets.iceberg.rows import Rows, StoredFile
from fill_assets.reporter import Reporter

BUCKET_ROWS = 1 << 18
_BUCKET_BYTES = 64 << 20


@dataclass(frozen=True)
class Gathered:
    ranges: list[Callable[[], pa.Table]]
    """Each loads the candidates of one range of rows, in any order within it."""
    counts: Counter[str]
    sharing: BitMap64
    """The rows whose key another row in scope has too."""
    repeatable: bool = True
    """A second fill would change nothing more."""


def gather(table: TableRows, values: Values, scratch: Scratch, reporter: Reporter) -> Gathered:
    if values.copies is None:
        return _compute(table, Computing.of(values, table.state.arrow_schema), scratch, reporter)
    gathered = _carry(table, values, values.copies, scratch, reporter)
    if not values.formulas:
        return gathered
    computing = Computing.of(values, table.state.arrow_schema)
    spill = _for_results(scratch, computing)
    runner = executor.current().local if computing.calls_a_function else executor.current()

    def compute(load: Callable[[], pa.Table]) -> None:
        for piece in runner.stream(_beside_copies, table, computing, load().sort_by(c.ROW)):
            _keep(piece, computing, spill)

    with (
        reporter.progress("compute", len(gathered.ranges), "ranges of rows") as advance,
        executor.reader_threads() as pool,
        computing.running(reporter),
    ):
        for _ in in_order(compute, gathered.ranges, pool):
            advance(1)
    return replace(gathered, ranges=_ranges(spill), repeatable=computing.is_repeatable)


def _for_results(scratch: Scratch, computing: Computing) -> Spill:
    """Lists of floats, such as embeddings, hardly compress."""
    kinds = (computing.schema.field(name).type for name in computing.values.spec.columns)
    return Spill(scratch, None if any(is_list(k) and pa.types.is_floating(k.value_type) for k in kinds) else "lz4")


def _beside_copies(table: TableRows, computing: Computing, carried: pa.Table) -> Iterator[Piece]:
    """The formulas see each copy beside its row. Copies that give different results are then a conflict."""
    numbers, owners = np.unique(carried[c.ROW].to_numpy(), return_inverse=True)
    names = computing.names if may_feed_on_itself(computing.values) else computing.values.reads
    own = table.held(numbers, sorted(names - set(carried.column_names)))
    cells = {name: single(carried[name]) for name in carried.column_names}
    cells |= {name: single(own[name]).take(owners) for name in own.column_names}
    return computing.pieces(numbers[owners], pa.record_batch(cells), carried[c.BITS].to_numpy())


def _keep(piece: Piece, computing: Computing, spill: Spill) -> None:
    """As a range of its own. What a worker found out of repetition comes home with it."""
    if piece.changes_twice:
        computing.changes_twice = True
    spill.add(piece.candidates, np.full(piece.candidates.num_rows, piece.candidates[c.ROW][0].as_py()))


def _ranges(spill: Spill) -> list[Callable[[], pa.Table]]:
    return [partial(spill.take, bucket) for bucket in spill.finish()]


def _carry(table: TableRows, values: Values, units: Sequence[Unit], scratch: Scratch, reporter: Reporter) -> Gathered:
    """Carry the values of the matched copies from the source's order into the table's."""
    spec, schema, spill = values.spec, table.state.arrow_schema, Spill(scratch, "lz4")
    matches = checked_match(table, values, units, scratch, reporter)
    chosen = matches.pairs.finish()
    carried = list(values.source_types) if values.formulas else list(spec.columns)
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
            useful = np.flatnonzero(bits & (statement.stated[at] | c.SAMPLED | c.SEVERAL_SOURCE_ROWS | c.MAY_DIFFER))
            useful = useful[np.argsort(row[useful])]
            at, row, bits = at[useful].astype(np.int64), row[useful].astype(np.int64), bits[useful]
            columns = {name: key.take(at) for name, key in keys.items()} | statement.columns(at, bits)
            if (several := bits & c.SEVERAL_SOURCE_ROWS != 0).any():
                columns[c.ORIGIN] = pick(unit.origins(at[several]), np.cumsum(several) - 1, several)
            spill.add(pa.table({c.ROW: row, c.BITS: bits, **columns}), row // range_rows)

    with reporter.progress("gather", len(chosen), "runs of copies") as advance:
        for _ in in_order(carry_unit, chosen):
            advance(1)
    return Gathered(_ranges(spill), matches.counts, matches.sharing)


class _Keys(NamedTuple):
    """Of a slice of rows, once its pieces have come."""

    digests: Digests
    numbers: Indices
    rows: int
    passed_over: int


def _compute(table: TableRows, computing: Computing, scratch: Scratch, reporter: Reporter) -> Gathered:
    """Each row is its own one copy."""
    spec, spill, ids = computing.values.spec, _for_results(scratch, computing), Spill(scratch)
    buckets = np.uint64(1 + table.rows_in_reach // (16 * BUCKET_ROWS))

    def results(index: int) -> Iterator[Piece | _Keys]:
        start, names = int(table.starts[index]), computing.names
        if computing.calls_a_function:
            return _computed(computing, start, table.scan(index, partial(_with_bits, spec.columns, names), names))
        return table.scan(index, partial(_read_and_computed, computing, start), names)

    def compute_file(index: int) -> Counter[str]:
        counts = Counter[str]()
        for found in results(index):
            if isinstance(found, Piece):
                _keep(found, computing, spill)
                advance(found.candidates.num_rows)
            else:
                ids.scatter({"id": found.digests, "row": found.numbers}, found.digests % buckets)
                counts.update(catalog_rows=found.rows, null_keys=found.rows - len(found.digests) if spec.key else 0)
                advance(found.passed_over)
        return counts

    total = Counter[str]()
    with (
        reporter.progress("compute", table.rows_in_reach, "rows") as advance,
        executor.reader_threads() as pool,
        computing.running(reporter),
    ):
        for index, found in zip(table.in_reach, in_order(compute_file, table.in_reach, pool), strict=True):
            total += found
            advance(table.files[index].record_count - found["catalog_rows"])
    sharing = BitMap64()
    for piece in (piece for bucket in ids.finish() if (piece := ids.take(bucket))):
        keys, numbers = repeated(piece["id"].to_numpy(), piece["row"].to_numpy())
        total["duplicate_ids"] += keys
        sharing |= numbers
    return Gathered(_ranges(spill), total, sharing, computing.is_repeatable)


def _with_bits(
    columns: Sequence[str], names: Collection[str], stored: StoredFile, positions: Indices
) -> Iterator[tuple[Rows, c.Bits]]:
    return ((rows, c.row_bits(rows, columns, positions)) for rows in stored.rows(positions, names))


def _read_and_computed(
    computing: Computing, start: int, stored: StoredFile, positions: Indices
) -> Iterator[Piece | _Keys]:
    return _computed(computing, start, _with_bits(computing.values.spec.columns, computing.names, stored, positions))


def _computed(computing: Computing, start: int, slices: Iterable[tuple[Rows, c.Bits]]) -> Iterator[Piece | _Keys]:
    for (positions, batch), nulls in slices:
        bits, key = computing.with_replaceable(nulls, batch), [batch[name] for name in computing.values.spec.key]
        useful = bits != 0
        kept = batch if useful.all() else batch.filter(useful)
        yield from computing.pieces(positions[useful] + start, kept, bits[useful])
        keyed = np.logical_and.reduce([np.full(batch.num_rows, bool(key)), *map(not_null, key)])
        digests = digest_together(key, batch.num_rows)[keyed]
        yield _Keys(digests, positions[keyed] + start, batch.num_rows, batch.num_rows - kept.num_rows)
