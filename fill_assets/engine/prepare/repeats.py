"""Reduces a version that is on many source rows to the few that decide its cells, before they meet the table's rows.

Where the source gives the values, the first rows with different values are witnesses of a column's conflict. A formula
may make one result of different cells, so beside one, only source rows that are equal in every cell count once.
"""

from functools import partial

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc

from fill_assets.engine.cells import decoded
from fill_assets.engine.digest import wide_digests
from fill_assets.engine.prepare import candidates as c
from fill_assets.engine.sources.values import SOURCE_PREFIX, Values
from fill_assets.engine.spool import Scratch, Spool
from fill_assets.errors import Refused
from fill_assets.executor import in_order
from fill_assets.iceberg.projection import plain

FEW_SOURCE_ROWS = 4
"""A version with no more is not reduced. Of one with more, so many values of each column are kept."""
VERSION = ("id", "version")
_MOST_PAIRS_OF_A_BUCKET = 100_000_000
_SLICE_PAIRS, _SLICE_BYTES = 1_000_000, 128 << 20


def pair(rows: pl.DataFrame, source: pl.DataFrame, pairs: Spool) -> pl.DataFrame:
    """Add each table row beside each source row of its version to `pairs`, and return them. `n` numbers the rows."""
    paired = rows.join(source, on="version").filter(pl.col("id") == pl.col("id_right"))
    found = {name: paired[name].to_numpy() for name in ("at", "row", "bits", "existing") if name in paired}
    numbers = paired["n"].to_numpy()
    found["bits"] = found["bits"] | (np.bincount(numbers)[numbers] > 1) * c.SEVERAL_SOURCE_ROWS
    pairs.scatter(found, paired["unit"].to_numpy())
    return paired


def few_and_many(source: pl.DataFrame) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Split source rows by how many of them their version has."""
    ordered = np.sort(source["version"].to_numpy())
    later = ordered[FEW_SOURCE_ROWS:]
    if not len(repeated := np.unique(later[later == ordered[: len(later)]])):
        return source, source.clear()
    is_repeated = source["version"].is_in(pl.Series(repeated).implode())
    return source.filter(~is_repeated), source.filter(is_repeated)


class Repeats:
    """Holds the rows of both sides whose version is on many source rows, until those are reduced."""

    def __init__(self, values: Values, schema: pa.Schema, scratch: Scratch) -> None:
        self._values, self._schema = values, schema
        self._is_computed = bool(values.formulas.keys() - values.renames.keys())
        self._compared = self._compared_columns()
        self._table_rows, self._source_rows, self._digests = Spool(scratch), Spool(scratch), Spool(scratch)

    def add_table_rows(self, bucket: int, rows: pl.DataFrame) -> None:
        self._table_rows.add(rows.drop("n").to_arrow(), np.full(rows.height, bucket))

    def add_source_rows(self, bucket: int, rows: pl.DataFrame) -> None:
        columns = {name: rows[name].to_numpy() for name in (*VERSION, "unit", "at")}
        self._source_rows.scatter(columns | {"bucket": np.full(rows.height, bucket)}, columns["unit"])

    def pair_into(self, pairs: Spool) -> int:
        """Reduce the source rows, and pair those that are kept. Return the number of pairs."""
        list(in_order(self._digest_unit, self._source_rows.finish()))
        self._table_rows.finish()
        return sum(in_order(partial(self._pair_bucket, pairs), self._digests.finish()))

    def _compared_columns(self) -> list[list[str]]:
        """The columns of the candidates, in groups that are each compared as one value."""
        prefix = c.RENAMED if self._values.formulas else ""
        given = [[prefix + name, prefix + c.UNFIT + name] for name in self._values.spec.columns]
        if not self._is_computed:
            return given
        read = [kind + name for name in self._values.source_types for kind in (SOURCE_PREFIX, c.DOUBT)]
        return [[*read, *(name for names in given for name in names)]]

    def _digest_unit(self, index: int) -> None:
        values, rows = self._values, pl.DataFrame(self._source_rows.take(index))
        unit = (values.source_rows or ())[index]
        offer = c.offer(values, unit, c.load_carried(values, unit), self._schema)
        cells = offer.columns(rows["at"].to_numpy().astype(np.int64), np.full(rows.height, c.SEVERAL_SOURCE_ROWS))
        for number, names in enumerate(self._compared):
            columns = [cells.get(name, pa.nulls(rows.height)) for name in names]
            halves = wide_digests(columns, _as_read if self._is_computed else _as_compared)
            rows = rows.with_columns(map(pl.Series, _digest_names(number), halves.T))
        kept = self._reduced(rows)
        self._digests.scatter({name: kept[name].to_numpy() for name in kept.columns}, kept["bucket"].to_numpy())

    def _reduced(self, rows: pl.DataFrame) -> pl.DataFrame:
        """Reducing some of a version's rows beforehand does not change the result."""
        rows = rows.sort("unit", "at")
        numbered, kept = rows.with_row_index("n"), np.zeros(rows.height, bool)
        for number in range(len(self._compared)):
            firsts = numbered.select("n", *VERSION, *_digest_names(number))
            firsts = firsts.unique([*VERSION, *_digest_names(number)], keep="first", maintain_order=True)
            witnesses = firsts if self._is_computed else firsts.group_by(VERSION).head(FEW_SOURCE_ROWS)
            kept[witnesses["n"].to_numpy()] = True
        if self._is_computed:  # Under a formula such as random(), even two equal rows disagree.
            kept[numbered.group_by(VERSION).head(2)["n"].to_numpy()] = True
        return rows.filter(kept)

    def _pair_bucket(self, pairs: Spool, bucket: int) -> int:
        source = pl.DataFrame()
        for piece in self._digests.slices(bucket, most_bytes=_SLICE_BYTES):
            source = self._reduced(pl.concat([source, pl.DataFrame(piece)], how="diagonal"))
        source = source.select(*VERSION, "unit", "at")
        sizes, total = source.group_by(VERSION).agg(partners=pl.len().cast(pl.Int64)), 0
        for piece in self._table_rows.slices(bucket, _SLICE_PAIRS):
            rows = pl.DataFrame(piece).join(sizes, on=VERSION)
            partners = rows["partners"].to_numpy()
            total += int(partners.sum())
            if self._is_computed and total > _MOST_PAIRS_OF_A_BUCKET and partners.max() > FEW_SOURCE_ROWS:
                raise Refused(
                    f"A key is on very many rows and on {partners.max():,} source rows that differ, and each pair "
                    "would have to be computed. Keep one source row for each key."
                )
            for some in rows.with_columns(slice=np.cumsum(partners) // _SLICE_PAIRS).partition_by("slice"):
                pair(some.drop("partners", "slice").with_row_index("n"), source, pairs)
        return total


def _digest_names(number: int) -> tuple[str, str]:
    return f"high {number}", f"low {number}"


def _as_compared(cells: pa.Array) -> pa.Array:
    """The rules take all NaNs for one value, so another NaN must not pass for the witness of a conflict."""
    if not pa.types.is_floating(cells.type):
        return cells
    return pc.if_else(pc.is_nan(cells), pa.scalar(np.nan, cells.type), cells)


def _as_read(cells: pa.Array) -> pa.Array:
    """A formula may read types that no table has, and so no digest knows. Their bytes stand for them."""
    cells = plain(decoded(cells))
    if not pa.types.is_primitive(cells.type) or pa.types.is_boolean(cells.type):
        return cells
    return cells if cells.null_count == len(cells) else cells.view(pa.binary(cells.type.byte_width))
