"""Makes the candidates, in table order: from matched source rows, or by computing values from the table's rows."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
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
from fill_assets.engine.prepare.evaluator import Evaluator, Piece
from fill_assets.engine.prepare.matcher import Matcher, duplicates, identities
from fill_assets.engine.prepare.table_rows import TableRows
from fill_assets.engine.sources.values import Values
from fill_assets.engine.spool import Scratch, Spool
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
    duplicate_keys: BitMap64
    """The rows whose key another row in scope has too."""
    idempotent: bool = True


def gather(table: TableRows, values: Values, scratch: Scratch, reporter: Reporter) -> Gathered:
    matched = None if values.source_rows is None else _from_source(table, values, scratch, reporter)
    if matched and not values.formulas:
        return matched
    evaluator = Evaluator(values, table.state.arrow_schema)
    kinds = (evaluator.schema.field(name).type for name in values.spec.columns)
    has_float_lists = any(is_list(kind) and pa.types.is_floating(kind.value_type) for kind in kinds)
    results = Spool(scratch, None if has_float_lists else "lz4")  # Embeddings hardly compress.
    computation = _Computation(table, evaluator, results, reporter)
    gathered = computation.over_matches(matched) if matched else computation.over_table(Spool(scratch))
    return replace(gathered, ranges=results.loaders(), idempotent=evaluator.is_idempotent)


def _from_source(table: TableRows, values: Values, scratch: Scratch, reporter: Reporter) -> Gathered:
    """Match the source rows, and carry their cells from the source's order into the table's."""
    matcher = Matcher(table, values, scratch, reporter)
    matcher.run()
    matcher.account_for_unmatched()
    spec, schema, units = values.spec, table.state.arrow_schema, matcher.units
    pairs_of_a_row = max(1, matcher.repeats.pair_into(matcher.pairs) // max(1, table.rows_in_reach))
    matched_units = matcher.pairs.finish()
    sampled = (units[index] for index in matched_units[:: 1 + len(matched_units) // 3])
    row_bytes = max([1, *(c.load_carried(values, unit).nbytes // unit.rows for unit in sampled)])
    range_pairs = max(1, min(BUCKET_ROWS, _BUCKET_BYTES // row_bytes))
    range_rows = max(1, range_pairs // pairs_of_a_row)
    spool = Spool(scratch, "lz4")

    def carry(index: int) -> None:
        unit = units[index]
        cells = c.load_carried(values, unit)
        keys = identities(unit, cells, spec, schema)
        offer = c.offer(values, unit, cells, schema)
        for pairs in matcher.pairs.slices(index, 2 * range_pairs):
            at, row, bits = (pairs[name].to_numpy() for name in ("at", "row", "bits"))
            if values.replaceable:
                bits = bits | offer.may_differ(at, pairs["existing"].to_numpy()) * c.MAY_DIFFER
            useful = np.flatnonzero(bits & (offer.given[at] | c.SAMPLED | c.SEVERAL_SOURCE_ROWS | c.MAY_DIFFER))
            useful = useful[np.argsort(row[useful])]
            at, row, bits = at[useful].astype(np.int64), row[useful].astype(np.int64), bits[useful]
            columns = {name: key.take(at) for name, key in keys.items()} | offer.columns(at, bits)
            if (several := bits & c.SEVERAL_SOURCE_ROWS != 0).any():
                rivals = np.unique(at[several])
                columns[c.ORIGIN] = pick(unit.origins(rivals), np.searchsorted(rivals, at), several)
            spool.add(pa.table({c.ROW: row, c.BITS: bits, **columns}), row // range_rows)

    with reporter.progress("gather", len(matched_units), "runs of source rows") as advance:
        for _ in in_order(carry, matched_units):
            advance(1)
    return Gathered(spool.loaders(), matcher.counts, matcher.duplicate_keys)


class _Keys(NamedTuple):
    """Follows the pieces of a slice of rows: the keys that have no NULL, and what to count."""

    digests: Digests
    numbers: Indices
    rows: int
    skipped: int


@dataclass(frozen=True)
class _Computation:
    """Runs the formulas, and spools each piece of their results as a range of its own."""

    table: TableRows
    evaluator: Evaluator
    results: Spool
    reporter: Reporter

    def over_matches(self, matched: Gathered) -> Gathered:
        runner = executor.current().local if self.evaluator.functions else executor.current()

        def compute(load: Callable[[], pa.Table]) -> None:
            for piece in runner.stream(_evaluate_matches, self.table, self.evaluator, load().sort_by(c.ROW)):
                self._keep(piece)

        progress = self.reporter.progress("compute", len(matched.ranges), "ranges of rows")
        with progress as advance, executor.reader_threads() as pool, self.evaluator.running(self.reporter):
            for _ in in_order(compute, matched.ranges, pool):
                advance(1)
        return matched

    def over_table(self, keys: Spool) -> Gathered:
        """Compute from the rows in scope alone. Their keys are spooled on the way, to find the duplicates."""
        table, has_key = self.table, bool(self.evaluator.values.spec.key)
        buckets = np.uint64(1 + table.rows_in_reach // (16 * BUCKET_ROWS))

        def compute(index: int) -> Counter[str]:
            counts = Counter[str]()
            for found in self._evaluate_file(index):
                if isinstance(found, Piece):
                    self._keep(found)
                    advance(found.candidates.num_rows)
                else:
                    keys.scatter({"id": found.digests, "row": found.numbers}, found.digests % buckets)
                    counts.update(catalog_rows=found.rows, null_keys=found.rows - len(found.digests) if has_key else 0)
                    advance(found.skipped)
            advance(table.files[index].record_count - counts["catalog_rows"])
            return counts

        progress = self.reporter.progress("compute", table.rows_in_reach, "rows")
        with progress as advance, executor.reader_threads() as pool, self.evaluator.running(self.reporter):
            total = sum(in_order(compute, table.in_reach, pool), Counter[str]())
        duplicate_keys = BitMap64()
        for load in keys.loaders():
            bucket = load()
            count, rows = duplicates(bucket["id"].to_numpy(), bucket["row"].to_numpy())
            total["duplicate_ids"] += count
            duplicate_keys |= rows
        return Gathered([], total, duplicate_keys)

    def _evaluate_file(self, index: int) -> Iterator[Piece | _Keys]:
        """A cluster's workers read the rows, and evaluate them too unless a function is called."""
        evaluator, names = self.evaluator, self.evaluator.reads
        filled = evaluator.values.spec.columns

        def read(file: StoredFile, positions: Indices) -> Iterator[tuple[Rows, c.Bits]]:
            return ((rows, c.row_bits(rows, filled, positions)) for rows in file.rows(positions, names))

        evaluate = partial(_evaluate_rows, evaluator, int(self.table.starts[index]))
        if evaluator.functions:
            return evaluate(self.table.scan(index, read, names))
        return self.table.scan(index, lambda stored, positions: evaluate(read(stored, positions)), names)

    def _keep(self, piece: Piece) -> None:
        if not piece.is_idempotent:  # A worker has its own evaluator, whose finding would otherwise be lost.
            self.evaluator.is_idempotent = False
        first_row = piece.candidates[c.ROW][0].as_py()
        self.results.add(piece.candidates, np.full(piece.candidates.num_rows, first_row))


def _evaluate_matches(table: TableRows, evaluator: Evaluator, carried: pa.Table) -> Iterator[Piece]:
    """Show the formulas each source row beside its table row. Those that give different results are a conflict."""
    numbers, owners = np.unique(carried[c.ROW].to_numpy(), return_inverse=True)
    names = evaluator.reads if evaluator.may_feed_on_itself else evaluator.values.reads
    existing = table.existing(numbers, sorted(names - set(carried.column_names)))
    cells = {name: single(carried[name]) for name in carried.column_names}
    cells |= {name: single(existing[name]).take(owners) for name in existing.column_names}
    return evaluator.pieces(numbers[owners], pa.record_batch(cells), carried[c.BITS].to_numpy())


def _evaluate_rows(evaluator: Evaluator, start: int, slices: Iterable[tuple[Rows, c.Bits]]) -> Iterator[Piece | _Keys]:
    for (positions, batch), nulls in slices:
        bits = evaluator.with_replaceable(nulls, batch)
        useful = bits != 0
        kept = batch if useful.all() else batch.filter(useful)
        yield from evaluator.pieces(positions[useful] + start, kept, bits[useful])
        key = [batch[name] for name in evaluator.values.spec.key]
        keyed = np.logical_and.reduce([np.full(batch.num_rows, bool(key)), *map(not_null, key)])
        digests = digest_together(key, batch.num_rows)[keyed]
        yield _Keys(digests, positions[keyed] + start, batch.num_rows, batch.num_rows - kept.num_rows)
