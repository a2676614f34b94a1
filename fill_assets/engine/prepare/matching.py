"""Pairs each row of the table with the copies of its version, a bucket of ids at a time.

Only hashes and a bitmask of NULLs are joined. A version has 128 bits of them, they are never stored, and write
compares the id and date themselves before it changes a row.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import numpy.typing as npt
import polars as pl
import pyarrow as pa

from fill_assets.comments.record.columns import ATTACHMENTS, DATE, ID
from fill_assets.comments.record.scope import Scope
from fill_assets.comments.stage.copies import Copies
from fill_assets.engine.prepare.spill import Spill
from fill_assets.engine.prepare.table_rows import TableRows
from resources.catalog.rows import opened
from resources.reporter import Reporter
from resources.workers import in_order

Bits = npt.NDArray[np.uint64]

SAMPLED = np.uint64(1 << 63)
"""In a pair's `bits`, above one bit per NULL column: the row's held values are to be compared with the read."""
SEVERAL_COPIES = np.uint64(1 << 62)
_SAMPLED_PER_FILE = 1_000
BUCKET_ROWS = 1_000_000


@dataclass(frozen=True)
class Matches:
    pairs: Spill
    """By unit of copies: the copy's index there (`at`), `row`, `bits`, and the hash of the `held` attachments."""
    counts: Counter[str]


def column_bit(index: int) -> np.uint64:
    return np.uint64(1 << index)


def is_stated(values: pa.Array) -> npt.NDArray[np.bool_]:
    return np.asarray(values.is_valid())


def stated_bits(rows: pa.Table, columns: Sequence[str]) -> Bits:
    """Bit n is set where the nth column has a value. A column that `rows` lacks is taken to have one."""
    bits, always = np.zeros(rows.num_rows, np.uint64), np.uint64(0)
    for index, name in enumerate(columns):
        if name not in rows.column_names or rows[name].null_count == 0:
            always |= column_bit(index)
        elif rows[name].null_count < rows.num_rows:
            bits |= is_stated(rows[name]) * column_bit(index)
    return bits | always


def list_hashes(rows: pa.Table) -> Bits:
    """A hash of each row's attachments; 0 for none."""
    if ATTACHMENTS not in rows.column_names or rows[ATTACHMENTS].null_count == rows.num_rows:
        return np.zeros(rows.num_rows, np.uint64)
    return _hashed(rows[ATTACHMENTS], 0)


def match(
    table: TableRows, copies: Copies, columns: Sequence[str], scope: Scope, scratch: Path, reporter: Reporter
) -> Matches:
    buckets = np.uint64(1 + max(table.state.row_count, copies.count) // BUCKET_ROWS)
    of_rows, of_copies, pairs = (Spill(scratch / name) for name in ("rows", "copies", "pairs"))
    every_column = column_bit(len(columns)) - np.uint64(1)

    def scan_file(index: int) -> int:
        with opened(table.state, table.files[index]) as file:
            full = file.never_null() - {ATTACHMENTS}
        seen = 0
        for positions, batch in table.in_scope(index, scope, [ID, DATE, *(set(columns) - full)]):
            bits = stated_bits(batch, columns) ^ every_column
            bits[: max(0, _SAMPLED_PER_FILE - seen)] |= SAMPLED
            seen += batch.num_rows
            keys = _keys(batch)
            row = (positions + table.starts[index]).astype(np.uint32)
            of_rows.scatter({**keys, "row": row, "bits": bits, "held": list_hashes(batch)}, keys["id"] % buckets)
        return table.files[index].record_count

    def scan_unit(index: int) -> int:
        keys = _keys(copies.units[index]([ID, DATE]))
        at = np.arange(len(keys["id"]), dtype=np.uint32)
        of_copies.scatter({**keys, "unit": np.full(len(at), index, np.uint16), "at": at}, keys["id"] % buckets)
        return len(at)

    def join(bucket: int) -> Counter[str]:
        rows, read = pl.DataFrame(of_rows.take(bucket)), of_copies.take(bucket)
        counts = Counter(catalog_rows=rows.height, duplicate_ids=int((rows["id"].unique_counts() > 1).sum()))
        if read is None:
            return counts + Counter(unread=rows.height)
        of_same_id = rows.join(pl.DataFrame(read), on="id")
        paired = of_same_id.filter(pl.col("version") == pl.col("version_right"))
        with_id, with_version = of_same_id["row"].n_unique(), paired["row"].n_unique()
        found = {name: paired[name].to_numpy() for name in ("at", "row", "bits", "held")}
        if with_version < paired.height:
            found["bits"] = found["bits"] | paired["row"].is_duplicated().to_numpy() * SEVERAL_COPIES
        pairs.scatter(found, paired["unit"].to_numpy())
        return counts + Counter(unread=rows.height - with_id, other_version_only=with_id - with_version)

    with reporter.progress("match", int(table.starts[-1]) + copies.count, "rows") as advance:
        for scan, items in ((scan_file, table.files), (scan_unit, copies.units)):
            for done in in_order(scan, range(len(items))):
                advance(done)
        return Matches(pairs, sum(in_order(join, of_rows.buckets()), Counter()))


def _keys(rows: pa.Table) -> dict[str, Bits]:
    ids = pl.Series(rows[ID])
    return {"id": ids.hash(1).to_numpy(), "version": ids.hash(2).to_numpy() + _hashed(rows[DATE], 3)}


def _hashed(values: pa.Array, seed: int) -> Bits:
    """NULL is 0, and no text is."""
    return np.asarray((pl.Series(values).hash(seed).to_numpy() | np.uint64(1)) * is_stated(values))
