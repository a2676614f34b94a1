"""The rows that are no longer where a commit put them, as digests that the second and third proofs can join.

A proof only finds a row. Its cells themselves are compared before it is changed.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import polars as pl
import pyarrow as pa
from pyroaring import BitMap

from fill_assets.engine.cells import not_null, single
from fill_assets.engine.digest import Digests, digest_cells, digest_rows, digest_together, joined
from fill_assets.engine.prepare.fill_file import existing_values, is_changed
from fill_assets.engine.undo.proofs.later_commits import LaterChanges, snapshots_since
from fill_assets.engine.undo.proofs.position import is_in_place
from fill_assets.executor import in_order
from fill_assets.iceberg.lineage import has_row_ids, read_lineage
from fill_assets.iceberg.positions import Indices, from_indices, to_indices
from fill_assets.iceberg.rows import read_rows
from fill_assets.iceberg.table_state import TableState
from fill_assets.state.spec import FILE, POSITION, FillSpec
from fill_assets.state.states import Line

UNIQUE = "\x1funique"
"""A column of the moved rows: no other row in the fill's scope had the row's key when it was filled."""
FOUND = pl.Schema({"row": pl.UInt32, "file": pl.String, "pos": pl.Int64})
"""What a proof returns: the number of a moved row, and where that row is now."""
ANY_OF_SEVERAL = "any_of_several"
"""A column that likeness adds: the table has more rows just like this one than the commit wrote."""
Cells = Mapping[tuple[str, str], BitMap]
"""Positions, by column and data file."""


def places_of(rows: pl.DataFrame) -> dict[str, BitMap]:
    """The `pos` of these rows, by their `file`."""
    files = rows.group_by("file", maintain_order=True)
    return {str(path): from_indices(of_file["pos"].to_numpy()) for (path,), of_file in files}


@dataclass(frozen=True)
class MovedRows:
    state: TableState
    prepare_id: str
    commit: Line
    spec: FillSpec
    rows: pa.Table
    """The changes to make, by the commit's positions: the value to restore, and as existing value the filled one."""
    later: LaterChanges = field(default_factory=LaterChanges)

    def other_than(self, found: pl.DataFrame) -> pa.Table:
        return self.rows.filter(~np.isin(np.arange(self.rows.num_rows), found["row"].to_numpy()))

    def outside(self, found: pl.DataFrame, cells: Cells) -> pl.DataFrame:
        """The found rows in which the commit changed none of these cells, or for which another row would do."""
        has_a_twin = pl.col(ANY_OF_SEVERAL).fill_null(False) if ANY_OF_SEVERAL in found else pl.lit(False)
        for (name, path), positions in cells.items():
            is_changed_by_us = self.written[f"changed{self.spec.columns.index(name)}"].gather(found["row"])
            is_there = pl.col("pos").is_in(pl.Series(to_indices(positions), dtype=pl.Int64).implode())
            found = found.filter(has_a_twin | ~((pl.col("file") == path) & is_there & is_changed_by_us))
        return found

    def unchanged(self, pairs: pl.DataFrame) -> pl.DataFrame:
        """Of `ours` joined to candidates, whose columns end in `_now`, those with the version and cells as written."""

        def is_same(digest: str) -> pl.Expr:
            return pl.col(digest) == pl.col(f"{digest}_now")

        same_cells = [~pl.col(f"changed{n}") | is_same(f"cell{n}") for n in range(len(self.spec.columns))]
        return pairs.filter(is_same("identity"), *same_cells)

    @cached_property
    def files_since_the_commit(self) -> list[str]:
        """A row that has moved is in one of these. A compaction may give its files the commit's own sequence number."""
        sequences = self.state.sequence_numbers
        committed_at = self.commit.sequence_after or 0
        own_files = set(self.commit.new_files)
        return [path for path in self.state.data_files if sequences[path] >= committed_at and path not in own_files]

    @cached_property
    def baseline(self) -> TableState:
        """The best view of the table as the commit left it: its own snapshot, or else the oldest kept one after it."""
        later = snapshots_since(self.state, self.commit)
        oldest = self.state.at(later[-1].snapshot_id) if later else None
        return self.state.at(self.commit.snapshot_after) or oldest or self.state

    @cached_property
    def written(self) -> pl.DataFrame:
        """The moved rows as the commit wrote them."""
        return pl.concat(map(self._as_written, self.rows.to_batches())).with_row_index("row")

    @cached_property
    def ours(self) -> pl.DataFrame:
        """The same, where `in_baseline` marks those that the baseline shows in place."""
        return pl.concat(
            of_file.with_columns(in_baseline=is_in_place(self.baseline, str(path), of_file["pos"].to_numpy()))
            for (path,), of_file in self.written.group_by("file")
        )

    def _as_written(self, rows: pa.RecordBatch) -> pl.DataFrame:
        """`changed<n>` says whether the commit changed the nth column, and `restored` digests what the undo writes."""
        spec, count = self.spec, rows.num_rows
        identity = {name: single(rows[name]) for name in spec.identity}
        written = {name: existing_values(rows, name) for name in spec.columns}
        return pl.DataFrame(
            {
                "file": pl.Series(rows[FILE]).cast(pl.String),
                "pos": rows[POSITION].to_numpy(),
                "has_key": np.logical_and.reduce([np.ones(count, bool), *(not_null(rows[n]) for n in spec.key)]),
                "unique_in_scope": np.asarray(rows[UNIQUE]),
                "restored": digest_cells(enumerate(single(rows[name]) for name in spec.columns), count),
                **self._digests(identity | written, count),
                **{f"changed{n}": is_changed(rows, name) for n, name in enumerate(spec.columns)},
            }
        )

    def _digests(self, cells: Mapping[str, pa.Array], count: int) -> dict[str, Digests]:
        """Of the key, of the key with the version, and as `cell<n>` of the nth filled column."""
        return {
            "key": digest_together([cells[name] for name in self.spec.key], count),
            "identity": digest_together([cells[name] for name in self.spec.identity], count),
            **{f"cell{n}": digest_cells([(n, cells[name])], count) for n, name in enumerate(self.spec.columns)},
        }

    def candidates(
        self, state: TableState, places: Mapping[str, BitMap], ours: pl.DataFrame, whole: bool = False
    ) -> pl.DataFrame:
        """Digest the rows at `places` that have the key of one of `ours`. With no key, that is all of them.

        With `whole` there are three more digests: `whole` of every column, `likeness` of those that later fills
        changed in no row, and `untouched` of those that they did not change in the moved rows. Rows with
        different row ids differ in all three.
        """
        keys = np.unique(ours["key"].to_numpy())
        schema = state.arrow_schema
        names = schema.names if whole else [*self.spec.identity, *self.spec.columns]
        never_changed = [name for name in schema.names if name not in self.later.in_any_row]
        untouched = [name for name in schema.names if name not in self.later.in_moved_rows]

        def digested(path: str, positions: Indices, batch: pa.RecordBatch, of_ids: Digests) -> pl.DataFrame:
            digests = self._digests({name: batch[name] for name in names}, len(positions))
            if whole:
                digests["whole"] = digest_rows(batch) + of_ids
                digests["likeness"] = digest_rows(batch.select(never_changed)) + of_ids
                digests["untouched"] = digest_rows(batch.select(untouched)) + of_ids
            return pl.DataFrame({"pos": positions, **digests}).with_columns(file=pl.lit(path))

        def with_our_keys(path: str) -> BitMap:
            found = BitMap()
            for positions, batch in read_rows(state, state.data_files[path], places[path], self.spec.key):
                digests = digest_together([batch[name] for name in self.spec.key], len(positions))
                nearest = keys[np.searchsorted(keys[:-1], digests)]
                found |= from_indices(positions[nearest == digests])
            return found

        def of_file(path: str) -> list[pl.DataFrame]:
            positions = with_our_keys(path) if self.spec.key else places[path]
            file = state.data_files[path]
            of_ids = np.zeros(file.record_count, np.uint64)
            if whole and positions and has_row_ids(self.baseline):
                of_ids = digest_together([pa.array(read_lineage(state, path).row_ids)], file.record_count)
            return [digested(path, at, batch, of_ids[at]) for at, batch in read_rows(state, file, positions, names)]

        empty = digested("", np.empty(0, np.int64), pa.RecordBatch.from_pylist([], schema), joined([]))
        return pl.concat([empty, *(frame for frames in in_order(of_file, places) for frame in frames)])
