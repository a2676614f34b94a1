"""Pairs each row of the table with the source rows of its version, and accounts for the rows that find no partner.

Only hashes and a bitmask of NULLs are joined, a bucket of keys at a time. A version has 128 bits of them, they are
never stored, and write compares the key and the version themselves before it changes a row.
"""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa
from pyroaring import BitMap64

from fill_assets.advice import Advice, Option
from fill_assets.engine.cells import Mask, decoded, not_null, row_names, single, spelled
from fill_assets.engine.digest import digest_cells, digest_together, joined
from fill_assets.engine.prepare.candidates import Bits, row_bits
from fill_assets.engine.prepare.outputs import ROW_GROUP_ROWS, listing_schema
from fill_assets.engine.prepare.repeats import VERSION, Repeats, few_and_many, pair
from fill_assets.engine.prepare.table_rows import TableRows
from fill_assets.engine.sources.values import Unit, Values
from fill_assets.engine.spool import Scratch, Spool
from fill_assets.errors import Refused
from fill_assets.executor import in_order, reader_threads
from fill_assets.iceberg.positions import Indices, from_numbers
from fill_assets.iceberg.rows import StoredFile
from fill_assets.parquet import stored
from fill_assets.reporter import Reporter
from fill_assets.state import receipt
from fill_assets.state.spec import FillSpec

BUCKET_ROWS = 1_000_000
_FEW_ROWS = 200_000
"""With no more rows in scope, source rows of other keys are skipped before the join."""
_NO_ROWS: Indices = np.empty(0, np.int64)
_SOURCE_SIDE = pl.Schema({"id": pl.UInt64(), "version": pl.UInt64(), "unit": pl.UInt32(), "at": pl.UInt32()})
MOST_UNMATCHED_TABLE_ROWS = 1_000_000
"""No more are listed, so that a small source does not cost a copy of a huge table's keys."""


class Matcher:
    def __init__(self, table: TableRows, values: Values, scratch: Scratch, reporter: Reporter) -> None:
        self.table, self.values, self.scratch, self.reporter = table, values, scratch, reporter
        self.spec, self.schema, self.units = values.spec, table.state.arrow_schema, values.source_rows or ()
        self.pairs = Spool(scratch)
        """By unit: the source row's index there (`at`), `row`, `bits`, and the digest of the `existing` values."""
        self.repeats = Repeats(values, self.schema, scratch)
        """The matches that are not yet in `pairs`, because their version is on many source rows."""
        self._unit_starts = np.cumsum([0, *(unit.rows for unit in self.units)])
        self._source_size = int(self._unit_starts[-1])
        self.counts = Counter(values_unmatched=self._source_size)
        self.duplicate_keys = BitMap64()
        self._buckets = np.uint64(1 + max(table.rows_in_reach, self._source_size) // BUCKET_ROWS)
        self._table_side, self._source_side = Spool(scratch), Spool(scratch)
        self._few: list[tuple[pa.Array, Bits]] | None = [] if table.where or table.filter else None
        """The key's first column and the key's hashes, for as long as the rows in scope are few."""
        self._rows_seen = 0
        self._lists_unmatched = False
        self._unmatched_source_rows, self._unmatched_table_rows = BitMap64(), _NO_ROWS

    def run(self) -> None:
        """Hash both sides into buckets, and join each bucket into `pairs` and `repeats`."""
        table = self.table
        progress = self.reporter.progress("match", table.rows_in_reach + self._source_size, "rows")
        with progress as advance, reader_threads() as pool:
            for index, counts in zip(table.in_reach, in_order(self._scan_file, table.in_reach, pool), strict=True):
                self.counts.update(counts)
                advance(table.files[index].record_count)
            # Under a narrowed scope, source rows are left over by design.
            covers_table = self.counts["catalog_rows"] == table.state.row_count
            self._lists_unmatched = self.values.is_meant_to_match and covers_table
            chosen, ids = list(range(len(self.units))), None
            if self._few is not None and not self._lists_unmatched:
                keys = sorted({key for column, _ in self._few for key in column.drop_null().to_pylist()})
                chosen = [index for index in chosen if may_have(self.units[index], keys)]
                ids = pl.Series(joined(hashes for _, hashes in self._few))
            for index, without_key in zip(chosen, in_order(partial(self._scan_unit, ids), chosen), strict=True):
                self._unmatched_source_rows |= without_key
                advance(self.units[index].rows)
            buckets = sorted({*self._source_side.finish(), *self._table_side.finish()})
            for counts, duplicate_keys, source_rows, table_rows in in_order(self._join, buckets):
                self.counts.update(counts)
                self.duplicate_keys |= duplicate_keys
                self._unmatched_source_rows |= source_rows
                so_far = np.append(self._unmatched_table_rows, table_rows)
                self._unmatched_table_rows = np.sort(so_far)[:MOST_UNMATCHED_TABLE_ROWS]

    def _scan_file(self, index: int) -> Counter[str]:
        counts, read = Counter[str](), partial(_hash_rows, self.spec, self.values.replaceable)
        number = np.uint32 if self.table.starts[-1] <= 2**32 else np.int64
        for columns, keyed, first_keys in self.table.scan(index, read, ()):
            self._rows_seen += len(keyed)
            if first_keys is None or self._rows_seen > _FEW_ROWS:
                self._few = None
            elif (few := self._few) is not None:
                few.append((first_keys, columns["id"]))
            columns["row"] = (columns["row"] + self.table.starts[index]).astype(number)
            self._scatter(self._table_side, columns, keyed)
            unkeyed = len(keyed) - int(keyed.sum())
            counts.update(catalog_rows=len(keyed), null_keys=unkeyed, unread=unkeyed)
        return counts

    def _scan_unit(self, ids: pl.Series | None, index: int) -> BitMap64:
        """Spool a unit's hashes, or only those among `ids`. Return the source rows to list for their NULL key."""
        unit = self.units[index]
        columns, wanted = _hashes(self.spec, self._identities(unit), unit.rows)
        if ids is not None:
            wanted &= pl.Series(columns["id"]).is_in(ids.implode()).to_numpy()
        columns |= {"unit": np.full(unit.rows, index, np.uint32), "at": np.arange(unit.rows, dtype=np.uint32)}
        self._scatter(self._source_side, columns, wanted)
        return from_numbers(self._unit_starts[index] + np.flatnonzero(~wanted)) if self._lists_unmatched else BitMap64()

    def _identities(self, unit: Unit) -> dict[str, pa.Array]:
        return identities(unit, unit.load(self.spec.identity), self.spec, self.schema)

    def _scatter(self, side: Spool, columns: dict[str, Any], wanted: Mask) -> None:
        columns = columns if wanted.all() else {name: cells[wanted] for name, cells in columns.items()}
        side.scatter(columns, columns["id"] % self._buckets)

    def _join(self, bucket: int) -> tuple[Counter[str], BitMap64, BitMap64, Indices]:
        """Return a bucket's counts, its rows with duplicate keys, and its unmatched source rows and table rows.

        One key may be on millions of rows, as when a small file is looked up, so the table's rows pass in slices.
        """
        spooled = self._source_side.take(bucket)
        source = (pl.DataFrame(spooled) if spooled else pl.DataFrame(schema=_SOURCE_SIDE)).with_row_index("source_row")
        few, many = few_and_many(source)
        repeated = many.select(VERSION).unique()
        counts, used, met = Counter[str](), np.zeros(source.height, bool), [repeated.clear()]
        ids, numbers, table_rows = list[Bits](), [_NO_ROWS], [_NO_ROWS]
        for piece in self._table_side.slices(bucket, 2 * BUCKET_ROWS):
            rows = pl.DataFrame(piece).with_row_index("n")
            paired, matched = pair(rows, few, self.pairs), np.zeros(rows.height, bool)
            matched[paired["n"].to_numpy()] = True
            used[paired["source_row"].to_numpy()] = True
            if repeated.height:
                waiting = rows.join(repeated, on=VERSION, how="semi")
                self.repeats.add_table_rows(bucket, waiting)
                matched[waiting["n"].to_numpy()] = True
                met.append(waiting.select(VERSION).unique())
            alone = rows.filter(~matched)
            keyed = alone.join(source, on="id", how="semi").height if self.spec.version and alone.height else 0
            counts.update(unread=alone.height - keyed, other_version_only=keyed)
            ids.append(rows["id"].to_numpy())
            numbers.append(rows["row"].to_numpy())
            if self._lists_unmatched:
                table_rows.append(alone["row"].to_numpy())
        many = many.join(pl.concat(met), on=VERSION, how="semi")
        self.repeats.add_source_rows(bucket, many)
        used[many["source_row"].to_numpy()] = True
        unused = source.filter(~used) if self._lists_unmatched else source.clear()
        source_rows = from_numbers(self._unit_starts[unused["unit"].to_numpy()] + unused["at"].to_numpy())
        keys, duplicate_keys = duplicates(joined(ids), np.concatenate(numbers))
        counts.update(values_unmatched=-int(used.sum()), duplicate_ids=keys)
        return counts, duplicate_keys, source_rows, np.concatenate(table_rows)

    def account_for_unmatched(self) -> None:
        """Refuse a source of which no row matches, and otherwise list the rows that do not and warn of them."""
        if not self.values.is_meant_to_match or not self.counts["catalog_rows"]:
            return
        if not self._source_size:
            self.reporter.warn("The query returns no row, so it fills nothing.")
            return
        spec, name, unmatched = self.spec, self.table.state.name, self.counts["values_unmatched"]
        must_match = not self.values.may_match_nothing
        if must_match and (not self._any_key_matches() or (spec.added and unmatched == self._source_size)):
            first = row_names(pa.table(self._identities(self.units[0])).slice(0, 3), spec.identity)
            raise Refused(
                f"No row of the source matches a {'row in scope' if spec.where or spec.filter else 'row'} of {name} "
                f"by {', '.join(spec.identity)}. The source begins with {', '.join(map(repr, first))}.",
                Advice("Check {}, and that both sides spell the keys alike.", Option("key")),
            )
        if self._unmatched_source_rows:
            schema = listing_schema(self.schema, spec, receipt.UNMATCHED)
            with stored.writer(self.scratch.folder / receipt.UNMATCHED, schema, receipt.UNMATCHED_FORMAT) as out:
                for columns in self._unmatched_row_groups():
                    out.write_table(pa.table(columns, schema.names).cast(schema))
            self.reporter.warn(
                f"{unmatched:,} of the source's {self._source_size:,} rows match "
                f"no row of {name} by {', '.join(spec.identity)}, so they fill nothing. "
                f"The prepare's {receipt.UNMATCHED} lists the unmatched keys of both sides."
            )

    def _any_key_matches(self) -> bool:
        """A match outside the scope counts, as when a filter for NULLs is run again once they are filled."""
        if self.counts["unread"] < self.counts["catalog_rows"]:
            return True
        if self.table == (whole := TableRows(self.table.state)):
            return False
        unscoped = Matcher(whole, self.values, self.scratch, self.reporter)
        unscoped.run()
        return unscoped._any_key_matches()

    def _unmatched_row_groups(self) -> Iterator[list[pa.Array]]:
        for unit, start in zip(self.units, self._unit_starts.tolist(), strict=False):
            if numbers := self._unmatched_source_rows & BitMap64(range(start, start + unit.rows)):
                at = np.array(numbers.to_array(), np.int64) - start
                keys = [decoded(key.take(at)) for key in self._identities(unit).values()]
                yield [*keys, pa.repeat("source", len(at)), unit.origins(at)]
        for start in range(0, len(self._unmatched_table_rows), ROW_GROUP_ROWS):
            rows = self.table.existing(self._unmatched_table_rows[start : start + ROW_GROUP_ROWS], self.spec.identity)
            yield [*rows.columns, pa.repeat("table", rows.num_rows), pa.nulls(rows.num_rows)]


def identities(unit: Unit, cells: pa.Table, spec: FillSpec, schema: pa.Schema) -> dict[str, pa.Array]:
    """The key and the version of a unit's rows, in the table's types."""
    found = {}
    for name in spec.identity:
        found[name], reasons = unit.typing(cells[name], schema.field(name).type)
        for index, reason in reasons.items():
            raise Refused(
                f"The {name} {spelled(cells[name][index : index + 1])[0].as_py()[:80]!r} at "
                f"{unit.origins(np.array([index]))[0]} cannot take its column's type: {reason}. Correct it."
            )
    return found


def may_have(unit: Unit, keys: Sequence[Any]) -> bool:
    """Whether a unit's bounds leave room for any of these ascending values of the key's first column."""
    if not (keys and unit.bounds and type(unit.bounds[0]) is type(keys[0]) and type(keys[0]) in (str, int)):
        return bool(keys)
    return (at := bisect_left(keys, unit.bounds[0])) < len(keys) and keys[at] <= unit.bounds[1]


def duplicates(ids: Bits, rows: Indices) -> tuple[int, BitMap64]:
    """How many of the distinct values occur more than once, and the rows that have those."""
    ordered = np.sort(ids)
    again = np.unique(ordered[1:][ordered[1:] == ordered[:-1]])
    return len(again), from_numbers(rows[np.isin(ids, again)]) if len(again) else BitMap64()


def _hashes(spec: FillSpec, cells: pa.RecordBatch | dict[str, pa.Array], rows: int) -> tuple[dict[str, Any], Mask]:
    """Hash the key and the whole version, and tell where the key has no NULL."""
    key, version = ([single(cells[name]) for name in names] for names in (spec.key, spec.identity))
    hashes = {"id": digest_together(key, rows, 1), "version": digest_together(version, rows, 2)}
    return hashes, np.logical_and.reduce(list(map(not_null, key)))


def _hash_rows(
    spec: FillSpec, replaceable: Sequence[str], file: StoredFile, positions: Indices
) -> Iterator[tuple[dict[str, Any], Mask, pa.Array | None]]:
    """Yield each slice's columns for the join, where it has a key, and the key's first column if the rows are few."""
    maybe_null = set(spec.columns) - file.never_null()
    few = (spec.where or spec.filter) and len(positions) <= _FEW_ROWS
    for rows in file.rows(positions, {*spec.identity, *maybe_null, *replaceable}):
        at, batch = rows
        columns, keyed = _hashes(spec, batch, batch.num_rows)
        columns |= {"row": at, "bits": row_bits(rows, spec.columns, positions)}
        if replaceable:
            columns["existing"] = digest_cells(enumerate(batch[name] for name in replaceable), batch.num_rows)
        yield columns, keyed, batch[spec.key[0]] if few else None
