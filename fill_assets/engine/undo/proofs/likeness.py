"""The third proof. A moved row equals the row in the commit's own file, in every column that no later fill changed.

Rows that are equal in those columns are alike. Alike rows count only if none of them has been deleted or changed, and
if it makes no difference which is taken for which. Below, `removed` are the rows that have left their place since the
baseline, and `added` are those that have been written since. A row that has moved is among both.
"""

from collections.abc import Sequence
from functools import cache, partial

import polars as pl

from fill_assets.engine.reconcile.difference import only_in
from fill_assets.engine.undo.proofs.later_commits import sibling_spans
from fill_assets.engine.undo.proofs.moved import ANY_OF_SEVERAL, FOUND, MovedRows
from fill_assets.iceberg.table_state import TableState

_PLACE = ["file", "pos"]


def find(moved: MovedRows, found_by_key: pl.DataFrame) -> pl.DataFrame:
    """The moved rows that likeness identifies, among those that their key did not."""
    ours = moved.ours.filter("in_baseline").join(found_by_key, on="row", how="anti")
    if ours.is_empty():
        return FOUND.to_frame()
    removed = _rows_only_in(moved, moved.baseline, moved.state, ours)
    added = _rows_only_in(moved, moved.state, moved.baseline, ours)
    ours = ours.join(removed.select(*_PLACE, "likeness", "untouched", "whole"), on=_PLACE)
    unclaimed = added.join(ours, on="likeness", how="semi").join(found_by_key, on=_PLACE, how="anti")

    # Where rows were alike and one of them is gone, nothing tells whether that one was ours.
    none_lost = _none_lost(removed, added, "likeness")
    explained_by_siblings = cache(partial(_none_lost_but_to_siblings, moved, ours, removed, added))

    found = [FOUND.to_frame()]
    for group, columns in _by_changed_columns(ours, len(moved.spec.columns)):
        cells = [f"cell{n}" for n in columns]
        if any(moved.spec.columns[n] in moved.later.not_undone for n in columns):
            in_doubt = _perhaps_swapped(added, cells)
        else:
            in_doubt = _perhaps_overwritten(group, removed, added, cells)
        proven = group.join(none_lost, on="likeness", how="semi").join(in_doubt, on="likeness", how="anti")
        unproven = group.join(proven, on="row", how="anti")
        if unproven.height:
            proven = pl.concat([proven, unproven.join(explained_by_siblings(), on="whole", how="semi")])
        pairs = _pair_if_interchangeable(proven, unclaimed, ["likeness", "untouched", "identity", *cells])
        unclaimed = unclaimed.join(pairs, on=_PLACE, how="anti")
        found.append(pairs)
    return pl.concat(found, how="diagonal")


def _rows_only_in(moved: MovedRows, state: TableState, other: TableState, ours: pl.DataFrame) -> pl.DataFrame:
    return moved.candidates(state, only_in(state, other), ours, whole=True)


def _by_changed_columns(ours: pl.DataFrame, count: int) -> list[tuple[pl.DataFrame, list[int]]]:
    """Group rows by the numbers of the columns that the commit changed. Those with most come first, and claim first."""
    flags = [f"changed{n}" for n in range(count)]
    groups = ours.partition_by(flags) if flags else [ours]
    with_columns = [(group, [n for n in range(count) if group[flags[n]].any()]) for group in groups]
    return sorted(with_columns, key=lambda pair: -len(pair[1]))


def _none_lost(removed: pl.DataFrame, added: pl.DataFrame, digest: str) -> pl.DataFrame:
    """The values of a digest that were added at least as often as they were removed."""
    then = removed.group_by(digest).len("then")
    now = added.group_by(digest).len("now")
    return then.join(now, on=digest).filter(pl.col("now") >= pl.col("then"))


def _none_lost_but_to_siblings(
    moved: MovedRows, ours: pl.DataFrame, removed: pl.DataFrame, added: pl.DataFrame
) -> pl.DataFrame:
    """The whole rows of which none is lost, once the work of the prepare's other batches and undos is allowed for."""
    spans = sibling_spans(moved.state, moved.prepare_id, moved.baseline)
    if not spans:
        return added.clear()
    siblings_removed = [_rows_only_in(moved, before, after, ours) for before, after in spans]
    siblings_added = [_rows_only_in(moved, after, before, ours) for before, after in spans]
    expected = pl.concat([removed, *siblings_added])
    accounted_for = pl.concat([added, *siblings_removed])
    return _none_lost(expected, accounted_for, "whole").join(added, on="whole", how="semi")


def _perhaps_swapped(added: pl.DataFrame, cells: list[str]) -> pl.DataFrame:
    """The likenesses whose rows differ in these cells. A later fill may have given our values to another of them."""
    return added.select("likeness", *cells).unique().filter(pl.col("likeness").is_duplicated())


def _perhaps_overwritten(
    ours: pl.DataFrame, removed: pl.DataFrame, added: pl.DataFrame, cells: list[str]
) -> pl.DataFrame:
    """The likenesses that now have more rows with other cells than ours. One may be our row, since overwritten."""
    then = removed.join(ours, on=["likeness", *cells], how="anti").group_by("likeness").len("then")
    now = added.join(ours, on=["likeness", *cells], how="anti").group_by("likeness").len("now")
    return now.join(then, on="likeness", how="left").filter(pl.col("now") > pl.col("then").fill_null(0))


def _pair_if_interchangeable(ours: pl.DataFrame, offered: pl.DataFrame, on: Sequence[str]) -> pl.DataFrame:
    """Pair rows that agree `on` these digests, where every way of pairing them would give the same table."""
    demand = ours.group_by(on).agg(sought=pl.len(), distinct_undos=pl.col("restored").n_unique())
    supply = offered.group_by(on).agg(offered=pl.len(), distinct_rows=pl.col("whole").n_unique())
    all_the_same_row = (pl.col("distinct_rows") == 1) & (pl.col("offered") >= pl.col("sought"))
    all_undone_alike = (pl.col("distinct_undos") == 1) & (pl.col("offered") == pl.col("sought"))
    interchangeable = demand.join(supply, on=on).filter(all_the_same_row | all_undone_alike)

    rank = pl.int_range(pl.len()).over(on).alias("rank")
    has_a_twin = (pl.col("offered") > pl.col("sought")).alias(ANY_OF_SEVERAL)
    ranked = ours.join(interchangeable, on=on).select("row", *on, rank, has_a_twin)
    return ranked.join(offered.with_columns(rank), on=[*on, "rank"]).select(*FOUND.names(), ANY_OF_SEVERAL)
