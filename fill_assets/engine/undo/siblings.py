"""The later commits of a batch's own prepare: its other batches and their undos. None has changed the batch's rows."""

from collections import Counter
from itertools import groupby, takewhile

from pyiceberg.table.snapshots import Snapshot

from fill_assets.iceberg.table_state import TableState
from fill_assets.state.outcome import (
    BATCH_PROPERTY,
    PREPARE_PROPERTY,
    SKIPPED_PROPERTY,
    UNDO_PROPERTY,
    summary_property,
)


def sibling_spans(state: TableState, own: str, since: TableState) -> list[tuple[TableState, TableState]]:
    """The table before and after each unbroken run of the commits of the prepare `own`, from `since` on.

    There are none if the history has a gap, or if a change of another prepare stands.
    """
    if since.snapshot_id not in state.ancestors:
        return []
    later = list(takewhile(lambda snapshot: snapshot.snapshot_id != since.snapshot_id, state.history()))
    if not _cancel_out(
        [snapshot for snapshot in later if summary_property(snapshot, PREPARE_PROPERTY) not in (None, own)]
    ):
        return []
    runs = (
        list(run)
        for prepare_id, run in groupby(later, lambda s: summary_property(s, PREPARE_PROPERTY))
        if prepare_id == own
    )
    spans = ((state.at(run[-1].parent_snapshot_id), state.at(run[0].snapshot_id)) for run in runs)
    return [(before, after) for before, after in spans if before and after]


def _cancel_out(commits: list[Snapshot]) -> bool:
    """Each batch among them has its undo among them, which skipped no row, and each undo has its batch."""
    standing = Counter[tuple[str | None, str | None]]()
    for snapshot in commits:
        standing[summary_property(snapshot, PREPARE_PROPERTY), summary_property(snapshot, BATCH_PROPERTY)] += (
            -1 if summary_property(snapshot, UNDO_PROPERTY) else 1
        )
    return not any(standing.values()) and not any(summary_property(snapshot, SKIPPED_PROPERTY) for snapshot in commits)
