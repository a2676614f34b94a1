"""Finds the rows that a commit wrote, by three proofs: position, a unique key, and likeness in every column.

Equal filled values prove nothing, and neither do equal counts. A row that no proof covers is not found.
Rows are joined as digests. The cells themselves are compared before a row is changed.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property, partial

import numpy as np
import polars as pl
import pyarrow as pa
from pyroaring import BitMap

from fill_assets.engine.cells import Mask, not_null, single
from fill_assets.engine.digest import Digests, digest_cells, digest_rows, digest_together
from fill_assets.engine.prepare.fill_file import existing_values, is_changed
from fill_assets.engine.prepare.table_rows import TableRows
from fill_assets.engine.reconcile.difference import only_in
from fill_assets.engine.undo.siblings import sibling_spans
from fill_assets.executor import in_order
from fill_assets.iceberg.positions import Indices, from_indices, to_indices
from fill_assets.iceberg.rows import read_rows
from fill_assets.iceberg.table_state import TableState
from fill_assets.state.spec import FILE, POSITION, FillSpec
from fill_assets.state.states import Line

Places = Mapping[str, BitMap]
"""Rows of one snapshot, by data file."""
UNIQUE = "\x1funique"
"""A column of the rows that are sought: prepare found the row's key on no other row in its scope."""
_PLACE = ["file", "pos"]
FOUND = pl.Schema({"row": pl.UInt32, "file": pl.String, "pos": pl.Int64})
"""What a proof gives: the number of a row among those sought, and where it is now."""


def by_position(state: TableState, path: str, positions: Indices) -> Mask:
    """A row that is live where the commit put it is that row, since files never change."""
    return np.isin(positions, to_indices(state.live(path)), kind="table")


def not_found(sought: pa.Table, found: pl.DataFrame) -> pa.Table:
    return sought.filter(~np.isin(np.arange(sought.num_rows), found["row"].to_numpy()))


@dataclass(frozen=True)
class Refilled:
    """The columns that later commits of this tool have changed. They may have made a stranger look like our row."""

    anywhere: Collection[str] = ()
    here: Collection[str] = ()
    """Those that may have changed in the rows that are sought, which must be as they were in all others."""
    standing: Collection[str] = ()
    """Those whose change has not been wholly undone."""


@dataclass(frozen=True)
class Search:
    """For rows that are no longer where the commit put them.

    They are given as changes turned round, each with the file and the position that the commit gave it. So what such
    a change calls held is what the commit wrote.
    """

    state: TableState
    prepare_id: str
    commit: Line
    spec: FillSpec
    rows: pa.Table
    refilled: Refilled = field(default_factory=Refilled)

    def run(self) -> pl.DataFrame:
        keyed = self.by_key()
        return pl.concat([keyed, self.by_likeness(keyed)])

    def by_key(self) -> pl.DataFrame:
        """Its key was on no other row then, and is on one row now, which holds the version and the cells as written."""
        ours = self._ours.filter("has_key")
        if not self.spec.key or set(self.spec.key) & set(self.refilled.anywhere) or ours.is_empty():
            return FOUND.to_frame()
        now = self._read(self.state, _everywhere(self.state), ours).filter(pl.col("key").is_unique())
        pairs = ours.join(now.filter(pl.col("file").is_in(self._later_files)), on="key", suffix="_now")
        as_written = (~pl.col(f"changed{n}") | _same(f"cell{n}") for n in range(len(self.spec.columns)))
        pairs = pairs.filter(_same("identity"), *as_written)

        unique_then = pl.concat([self._unique_in_witness(pairs), self._unique_at_prepare(pairs)])
        return unique_then.select("row", file="file_now", pos="pos_now")

    def by_likeness(self, taken: pl.DataFrame | None = None) -> pl.DataFrame:
        """It equals the row in the commit's own file, on every column that no later commit of ours has changed."""
        taken = FOUND.to_frame() if taken is None else taken
        ours = self._ours.filter("witnessed").join(taken, on="row", how="anti")
        if ours.is_empty():
            return FOUND.to_frame()
        went = self._read(self._witness, only_in(self._witness, self.state), ours, whole=True)
        came = self._read(self.state, only_in(self.state, self._witness), ours, whole=True)
        ours = ours.join(went.select(*_PLACE, "likeness", "kept", "whole"), on=_PLACE)
        accounted_for = cache(partial(self._accounted_for, ours, went, came))

        # Where rows were alike and one of them is gone, nothing tells whether that one was ours.
        counts = went.group_by("likeness").len("then").join(came.group_by("likeness").len("now"), on="likeness")
        none_gone = counts.filter(pl.col("now") >= pl.col("then"))
        free = came.join(ours, on="likeness", how="semi").join(taken, on=_PLACE, how="anti")

        found, changed = [FOUND.to_frame()], [f"changed{n}" for n in range(len(self.spec.columns))]
        groups = ours.partition_by(changed) if changed else [ours]
        for group in sorted(groups, key=lambda group: -sum(group[name].any() for name in changed)):
            numbers = [n for n, name in enumerate(changed) if group[name].any()]
            written = [f"cell{n}" for n in numbers]
            # Where a later change of these cells stands, our row and any other like it may have changed places.
            may_have_swapped = any(self.spec.columns[n] in self.refilled.standing for n in numbers)
            doubtful = _mixed(came, written) if may_have_swapped else _perhaps_refilled(group, went, came, written)
            sure = group.join(none_gone, on="likeness", how="semi").join(doubtful, on="likeness", how="anti")
            if (unsure := group.join(sure, on="row", how="anti")).height:
                sure = pl.concat([sure, unsure.join(accounted_for(), on="whole", how="semi")])
            found.append(_paired_if_interchangeable(sure, free, ["likeness", "kept", "identity", *written]))
            free = free.join(found[-1], on=_PLACE, how="anti")
        return pl.concat(found)

    def _accounted_for(self, ours: pl.DataFrame, went: pl.DataFrame, came: pl.DataFrame) -> pl.DataFrame:
        """The rows of which no copy is gone, once those that the prepare's other batches made or took are counted."""
        spans = sibling_spans(self.state, self.prepare_id, self._witness)
        if not spans:
            return came.clear()
        present, expected = [came], [went]
        for before, after in spans:
            present.append(self._read(before, only_in(before, after), ours, whole=True))
            expected.append(self._read(after, only_in(after, before), ours, whole=True))
        now, then = (
            pl.concat(rows).group_by("whole").len(name) for rows, name in ((present, "now"), (expected, "then"))
        )
        still_there = now.join(came, on="whole", how="semi")
        return still_there.join(then, on="whole").filter(pl.col("now") >= pl.col("then"))

    def _unique_in_witness(self, pairs: pl.DataFrame) -> pl.DataFrame:
        if (witnessed := pairs.filter("witnessed")).is_empty():
            return witnessed
        then = self._read(self._witness, _everywhere(self._witness), witnessed)
        return witnessed.join(then.filter(pl.col("key").is_unique()), on="key", how="semi")

    def _unique_at_prepare(self, pairs: pl.DataFrame) -> pl.DataFrame:
        """Prepare saw only its scope, so a row outside the scope may be one that had the same key all along."""
        pairs = pairs.filter(~pl.col("witnessed"), "unique")
        if pairs.is_empty() or not (self.spec.where or self.spec.filter):
            return pairs
        table, files = TableRows(self.state, self.spec.where, self.spec.filter), set(pairs["file_now"].unique())
        in_scope = (
            pl.DataFrame({"pos_now": positions}).with_columns(file_now=pl.lit(file.file_path))
            for index, file in enumerate(table.files)
            if file.file_path in files
            for _, positions in table.in_scope(index)
        )
        return pl.concat([pairs[:0], *(pairs.join(rows, on=["file_now", "pos_now"], how="semi") for rows in in_scope)])

    @cached_property
    def _witness(self) -> TableState:
        """The commit's own snapshot, or else the oldest later one that is kept. It may show the rows in their place."""
        later = [s for s in self.state.history() if (s.sequence_number or 0) > (self.commit.sequence_after or 0)]
        oldest = self.state.at(later[-1].snapshot_id) if later else None
        return self.state.at(self.commit.snapshot_after) or oldest or self.state

    @cached_property
    def _later_files(self) -> list[str]:
        """A row that has moved is in one of these. A compaction may give its files the commit's own sequence number."""
        sequences, own = self.state.sequence_numbers, set(self.commit.new_files)
        return [p for p in self.state.data_files if sequences[p] >= (self.commit.sequence_after or 0) and p not in own]

    @cached_property
    def _ours(self) -> pl.DataFrame:
        ours = pl.concat(map(self._described, self.rows.to_batches())).with_row_index("row")
        return pl.concat(
            of_file.with_columns(witnessed=by_position(self._witness, str(path), of_file["pos"].to_numpy()))
            for (path,), of_file in ours.group_by("file")
        )

    def _described(self, rows: pa.RecordBatch) -> pl.DataFrame:
        spec, count = self.spec, rows.num_rows
        cells = {name: single(rows[name]) for name in spec.identity} | {
            n: existing_values(rows, n) for n in spec.columns
        }
        return pl.DataFrame(
            {
                "file": pl.Series(rows[FILE]).cast(pl.String),
                "pos": rows[POSITION].to_numpy(),
                "has_key": np.logical_and.reduce([np.ones(count, bool), *(not_null(rows[n]) for n in spec.key)]),
                "unique": np.asarray(rows[UNIQUE]),
                "restored": digest_cells(enumerate(single(rows[name]) for name in spec.columns), count),
                **self._digests(cells, count),
                **{f"changed{n}": is_changed(rows, name) for n, name in enumerate(spec.columns)},
            }
        )

    def _digests(self, cells: Mapping[str, pa.Array], count: int) -> dict[str, Digests]:
        return {
            "key": digest_together([cells[name] for name in self.spec.key], count),
            "identity": digest_together([cells[name] for name in self.spec.identity], count),
            **{f"cell{n}": digest_cells([(n, cells[name])], count) for n, name in enumerate(self.spec.columns)},
        }

    def _read(self, state: TableState, places: Places, ours: pl.DataFrame, whole: bool = False) -> pl.DataFrame:
        """The digests of those rows at `places` that have the key of one of `ours`. With no key, that is all rows."""
        keys, schema = np.unique(ours["key"].to_numpy()), state.arrow_schema
        names = schema.names if whole else [*self.spec.identity, *self.spec.columns]
        compared, kept = (
            [name for name in schema.names if name not in left] for left in (self.refilled.anywhere, self.refilled.here)
        )

        def digested(path: str, positions: Indices, batch: pa.RecordBatch) -> pl.DataFrame:
            digests = self._digests({name: batch[name] for name in names}, len(positions))
            if whole:
                digests |= {"likeness": digest_rows(batch.select(compared)), "whole": digest_rows(batch)}
                digests["kept"] = digest_rows(batch.select(kept))
            return pl.DataFrame({"pos": positions, **digests}).with_columns(file=pl.lit(path))

        def of_file(path: str) -> list[pl.DataFrame]:
            file, positions = state.data_files[path], places[path]
            if self.spec.key:
                positions = BitMap().union(
                    *(
                        from_indices(at[_among(digest_together([batch[n] for n in self.spec.key], len(at)), keys)])
                        for at, batch in read_rows(state, file, positions, self.spec.key)
                    )
                )
            return [digested(path, *rows) for rows in read_rows(state, file, positions, names)]

        none = digested("", np.empty(0, np.int64), pa.RecordBatch.from_pylist([], schema))
        return pl.concat([none, *(frame for frames in in_order(of_file, places) for frame in frames)])


def _mixed(rows: pl.DataFrame, written: list[str]) -> pl.DataFrame:
    """The likenesses whose rows differ in these cells."""
    return rows.select("likeness", *written).unique().filter(pl.col("likeness").is_duplicated())


def _perhaps_refilled(ours: pl.DataFrame, went: pl.DataFrame, came: pl.DataFrame, written: list[str]) -> pl.DataFrame:
    """The likenesses that have more rows with other cells than they had. Ours may be one, changed by a later fill."""
    then, now = (
        rows.join(ours, on=["likeness", *written], how="anti").group_by("likeness").len(name)
        for rows, name in ((went, "then"), (came, "now"))
    )
    return now.join(then, on="likeness", how="left").filter(pl.col("now") > pl.col("then").fill_null(0))


def _paired_if_interchangeable(ours: pl.DataFrame, offered: pl.DataFrame, on: Sequence[str]) -> pl.DataFrame:
    """Pair rows that agree `on` these columns, where every way of pairing them would give the same table."""
    wanted = ours.group_by(on).agg(sought=pl.len(), restored=pl.col("restored").n_unique())
    there = offered.group_by(on).agg(offered=pl.len(), kinds=pl.col("whole").n_unique())
    all_the_same_row = (pl.col("kinds") == 1) & (pl.col("offered") >= pl.col("sought"))
    all_undone_alike = (pl.col("restored") == 1) & (pl.col("offered") == pl.col("sought"))
    sure = wanted.join(there, on=on).filter(all_the_same_row | all_undone_alike)

    turn = pl.int_range(pl.len()).over(on).alias("turn")
    in_turn = ours.join(sure, on=on, how="semi").select("row", *on, turn)
    return in_turn.join(offered.with_columns(turn), on=[*on, "turn"]).select(FOUND.names())


def _same(digest: str) -> pl.Expr:
    return pl.col(digest) == pl.col(f"{digest}_now")


def _among(digests: Digests, ascending: Digests) -> Mask:
    return np.asarray(ascending[np.searchsorted(ascending[:-1], digests)] == digests)


def _everywhere(state: TableState) -> Places:
    return {path: state.live(path) for path in state.data_files}
