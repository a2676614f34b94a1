"""Pairs each row of the table with the copies of its version, a bucket of keys at a time.

Only hashes and a bitmask of NULLs are joined. A version has 128 bits of them, they are never stored, and write
compares the key and the version themselves before it changes a row.
"""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import polars as pl
import pyarrow as pa
from pyroaring import BitMap64

from fill_assets.engine.cells import Mask, not_null, single, spelled
from fill_assets.engine.digest import digest_cells, digest_together
from fill_assets.engine.prepare.candidates import SEVERAL_SOURCE_ROWS, Bits, row_bits
from fill_assets.engine.prepare.spill import Scratch, Spill
from fill_assets.engine.prepare.table_rows import TableRows
from fill_assets.engine.sources.values import Unit, Values
from fill_assets.errors import Refused
from fill_assets.executor import in_order, reader_threads
from fill_assets.iceberg.positions import Indices, from_numbers
from fill_assets.iceberg.rows import StoredFile
from fill_assets.reporter import Reporter
from fill_assets.state.spec import FillSpec

BUCKET_ROWS = 1_000_000
_FEW_ROWS = 200_000
"""With no more rows in scope, copies of other keys are passed over before the join."""
_MOST_PAIRS_OF_A_KEY = 100_000_000
_NO_ROWS: Indices = np.empty(0, np.int64)
MOST_UNMATCHED_TABLE_ROWS = 1_000_000
"""No more are listed, so that a small source does not cost a copy of a huge table's keys."""


class Unmatched(NamedTuple):
    """By their numbers. Those of the source run through all its units."""

    source_rows: BitMap64
    table_rows: Indices


@dataclass(frozen=True)
class Matches:
    pairs: Spill
    """By unit of copies: the copy's index there (`at`), `row`, `bits`, and the digest of the `held` values."""
    counts: Counter[str]
    sharing: BitMap64
    """The rows whose key another row in scope has too."""
    unmatched: Unmatched | None
    """None if every source row matches, or if some are left by design, as under a narrowed scope."""


def match(table: TableRows, values: Values, units: Sequence[Unit], scratch: Scratch, reporter: Reporter) -> Matches:
    return _Match(table, values, units, scratch).run(reporter)


def identities(unit: Unit, cells: pa.Table, spec: FillSpec, schema: pa.Schema) -> dict[str, pa.Array]:
    """The key and the version of a unit's copies, in the table's types."""
    found = {}
    for name in spec.identity:
        found[name], reasons = unit.typing(cells[name], schema.field(name).type)
        for index, reason in reasons.items():
            raise Refused(
                f"The {name} {spelled(cells[name][index : index + 1])[0].as_py()[:80]!r} at "
                f"{unit.origins(np.array([index]))[0]} cannot take its column's type: {reason}. Correct it."
            )
    return found


def replaceable_digests(columns: Sequence[pa.Array], rows: int) -> Bits:
    """0 where the columns that could be replaced are all NULL."""
    return digest_cells(enumerate(columns), rows)


def may_have(unit: Unit, keys: Sequence[Any]) -> bool:
    """Whether a unit's bounds leave room for any of these ascending values of the key's first column."""
    if not (keys and unit.bounds and type(unit.bounds[0]) is type(keys[0]) and type(keys[0]) in (str, int)):
        return bool(keys)
    return (at := bisect_left(keys, unit.bounds[0])) < len(keys) and keys[at] <= unit.bounds[1]


def _hashes(spec: FillSpec, cells: pa.RecordBatch | dict[str, pa.Array], rows: int) -> tuple[dict[str, Bits], Mask]:
    """Those of the key and of the whole version, and where the key has no NULL."""
    key, version = ([single(cells[name]) for name in names] for names in (spec.key, spec.identity))
    hashes = {"id": digest_together(key, rows, 1), "version": digest_together(version, rows, 2)}
    return hashes, np.logical_and.reduce(list(map(not_null, key)))


class _Hashed(NamedTuple):
    """All that the join needs of a slice of the table's rows."""

    positions: Indices
    columns: dict[str, Any]
    keyed: Mask
    first_keys: pa.Array | None
    """The key's first column, where the rows in scope may be few."""


def _hashed(spec: FillSpec, replaceable: Sequence[str], stored: StoredFile, positions: Indices) -> Iterator[_Hashed]:
    unsure = set(spec.columns) - stored.never_null()
    few = (spec.where or spec.filter) and len(positions) <= _FEW_ROWS
    for rows in stored.rows(positions, {*spec.identity, *unsure, *replaceable}):
        at, batch = rows
        columns, keyed = _hashes(spec, batch, batch.num_rows)
        columns["bits"] = row_bits(rows, spec.columns, positions)
        if replaceable:
            columns["held"] = replaceable_digests([batch[name] for name in replaceable], batch.num_rows)
        yield _Hashed(at, columns, keyed, batch[spec.key[0]] if few else None)


class _Joined(NamedTuple):
    """What the join of one bucket found."""

    counts: Counter[str]
    sharing: BitMap64
    unmatched: Unmatched


class _Match:
    def __init__(self, table: TableRows, values: Values, units: Sequence[Unit], scratch: Scratch) -> None:
        self.table, self.values, self.spec, self.units = table, values, values.spec, units
        self.copies = sum(unit.rows for unit in units)
        self.buckets = np.uint64(1 + max(table.rows_in_reach, self.copies) // BUCKET_ROWS)
        self.of_rows, self.of_copies, self.pairs = Spill(scratch), Spill(scratch), Spill(scratch)
        self.few: list[tuple[pa.Array, Bits]] | None = [] if table.where or table.filter else None
        self.few_rows = 0
        self.lists_unmatched = False
        self.unit_starts = np.cumsum([0, *(unit.rows for unit in units)])

    def run(self, reporter: Reporter) -> Matches:
        counts, files = Counter(values_unmatched=self.copies), self.table.in_reach
        with (
            reporter.progress("match", self.table.rows_in_reach + self.copies, "rows") as advance,
            reader_threads() as pool,
        ):
            for index, found in zip(files, in_order(self._scan_file, files, pool), strict=True):
                counts.update(found)
                advance(self.table.files[index].record_count)
            if self.values.is_meant_to_match and counts["catalog_rows"] == self.table.state.row_count:
                self.lists_unmatched, self.few = True, None
            firsts = sorted({key for keys, _ in self.few or () for key in keys.drop_null().to_pylist()})
            ids = (
                None
                if self.few is None
                else pl.Series(np.concatenate([np.empty(0, np.uint64), *(h for _, h in self.few)]))
            )
            chosen = [index for index, unit in enumerate(self.units) if ids is None or may_have(unit, firsts)]
            sharing, source_rows, table_rows = BitMap64(), BitMap64(), _NO_ROWS
            for done, without_key in in_order(lambda index: self._scan_unit(index, ids), chosen):
                source_rows |= without_key
                advance(done)
            for joined in in_order(self._join, sorted({*self.of_copies.finish(), *self.of_rows.finish()})):
                counts.update(joined.counts)
                sharing |= joined.sharing
                source_rows |= joined.unmatched.source_rows
                table_rows = np.sort(np.append(table_rows, joined.unmatched.table_rows))[:MOST_UNMATCHED_TABLE_ROWS]
        return Matches(self.pairs, counts, sharing, Unmatched(source_rows, table_rows) if source_rows else None)

    def _scan_file(self, index: int) -> Counter[str]:
        counts, read = Counter[str](), partial(_hashed, self.spec, self.values.replaceable)
        number = np.uint32 if self.table.starts[-1] <= 2**32 else np.int64
        for at, columns, keyed, first_keys in self.table.scan(index, read, ()):
            self._note_few(first_keys, columns["id"])
            self._scatter(self.of_rows, columns | {"row": (at + self.table.starts[index]).astype(number)}, keyed)
            unkeyed = len(at) - int(keyed.sum())
            counts.update(catalog_rows=len(at), null_keys=unkeyed, unread=unkeyed)
        return counts

    def _note_few(self, keys: pa.Array | None, ids: Bits) -> None:
        self.few_rows += len(ids)
        if keys is None or self.few_rows > _FEW_ROWS:
            self.few = None
        elif (few := self.few) is not None:
            few.append((keys, ids))

    def _scan_unit(self, index: int, ids: pl.Series | None) -> tuple[int, BitMap64]:
        """Return how many rows it has, and those to list for their NULL key."""
        unit = self.units[index]
        cells = identities(unit, unit.load(self.spec.identity), self.spec, self.table.state.arrow_schema)
        columns, wanted = _hashes(self.spec, cells, unit.rows)
        if ids is not None:
            wanted &= pl.Series(columns["id"]).is_in(ids.implode()).to_numpy()
        columns |= {"unit": np.full(unit.rows, index, np.uint32), "at": np.arange(unit.rows, dtype=np.uint32)}
        self._scatter(self.of_copies, columns, wanted)
        without_key = np.flatnonzero(~wanted) if self.lists_unmatched else _NO_ROWS
        return unit.rows, from_numbers(self.unit_starts[index] + without_key)

    def _scatter(self, spill: Spill, columns: dict[str, Any], wanted: Mask) -> None:
        columns = columns if wanted.all() else {name: cells[wanted] for name, cells in columns.items()}
        spill.scatter(columns, columns["id"] % self.buckets)

    def _join(self, bucket: int) -> _Joined:
        """One key may be on millions of rows, as when a small file is looked up, so the rows pass in slices."""
        no_copies = dict.fromkeys(("id", "version"), pl.UInt64) | dict.fromkeys(("unit", "at"), pl.UInt32)
        read = self.of_copies.take(bucket)
        copies = pl.DataFrame(schema=no_copies) if read is None else pl.DataFrame(read)
        copies = copies.with_row_index("copy")
        most = int(np.unique(copies["id"].to_numpy(), return_counts=True)[1].max(initial=1))
        counts, used, pairs = Counter[str](), np.zeros(copies.height, bool), 0
        ids, numbers, table_rows = [np.empty(0, np.uint64)], [_NO_ROWS], [_NO_ROWS]
        for piece in self.of_rows.slices(bucket, max(1, 4 * BUCKET_ROWS // most)):
            rows = pl.DataFrame(piece).with_row_index("n")
            of_same_key = rows.join(copies, on="id")
            if (pairs := pairs + of_same_key.height) > _MOST_PAIRS_OF_A_KEY and most > 4:
                raise Refused(
                    f"A key is on very many rows and has {most:,} copies. Keep one row of values for each key."
                )
            paired = of_same_key.filter(pl.col("version") == pl.col("version_right"))
            found = {name: paired[name].to_numpy() for name in ("at", "row", "bits", "held") if name in paired}
            with_key, with_version = (np.bincount(frame["n"].to_numpy()) for frame in (of_same_key, paired))
            found["bits"] = found["bits"] | (with_version[paired["n"].to_numpy()] > 1) * SEVERAL_SOURCE_ROWS
            self.pairs.scatter(found, paired["unit"].to_numpy())
            used[paired["copy"].to_numpy()] = True
            keyed, matched = int(np.count_nonzero(with_key)), int(np.count_nonzero(with_version))
            counts.update(unread=rows.height - keyed, other_version_only=keyed - matched)
            ids.append(rows["id"].to_numpy())
            numbers.append(rows["row"].to_numpy())
            if self.lists_unmatched:
                table_rows.append(np.delete(numbers[-1], np.flatnonzero(with_version)))
        unused = copies.filter(~used) if self.lists_unmatched else copies.clear()
        source_rows = from_numbers(self.unit_starts[unused["unit"].to_numpy()] + unused["at"].to_numpy())
        keys, sharing = repeated(np.concatenate(ids), np.concatenate(numbers))
        counts.update(values_unmatched=-int(used.sum()), duplicate_ids=keys)
        return _Joined(counts, sharing, Unmatched(source_rows, np.concatenate(table_rows)))


def repeated(ids: Bits, rows: Indices) -> tuple[int, BitMap64]:
    """How many of the distinct values occur more than once, and the rows that have those."""
    ordered = np.sort(ids)
    again = np.unique(ordered[1:][ordered[1:] == ordered[:-1]])
    return len(again), from_numbers(rows[np.isin(ids, again)]) if len(again) else BitMap64()
