"""What this tool has committed since a batch. A later fill can make another row look like one of the batch's."""

from collections import Counter
from dataclasses import dataclass, field, replace
from itertools import groupby, takewhile

import polars as pl
import pyarrow as pa
from pyiceberg.table.snapshots import Snapshot

from fill_assets.engine.undo.proofs.position import is_in_place
from fill_assets.iceberg.table_state import TableState
from fill_assets.state import outcome
from fill_assets.state.journal import Journal
from fill_assets.state.outcome import summary_property
from fill_assets.state.receipt import Prepared, all_prepared
from fill_assets.state.spec import FILE, POSITION
from fill_assets.state.states import Line


@dataclass
class LaterChanges:
    """The columns that later fills and undos have changed."""

    in_any_row: set[str] = field(default_factory=set)
    in_moved_rows: set[str] = field(default_factory=set)
    """Those that may have changed in the very rows that are sought."""
    not_undone: set[str] = field(default_factory=set)
    """Those with a change that no undo has wholly cancelled."""


def snapshots_since(state: TableState, commit: Line) -> list[Snapshot]:
    """The kept snapshots that follow a commit, newest first."""
    return list(takewhile(lambda later: (later.sequence_number or 0) > (commit.sequence_after or 0), state.history()))


def later_changes(state: TableState, journal: Journal, commit: Line, moved: pa.Table) -> LaterChanges:
    prepares = all_prepared(journal.work)
    places = pl.DataFrame(moved.select([FILE, POSITION])).partition_by(FILE)
    changes = LaterChanges()
    unmatched_undos: dict[tuple[str | None, str | None], set[str]] = {}
    before_the_move = False
    for snapshot in filter(_prepare_of, snapshots_since(state, commit)):
        columns = _columns_changed(state, snapshot, prepares)
        changes.in_any_row |= columns

        # The newest comes first, so an undo is met before the batch that it cancels.
        if _is_undo(snapshot) and not _skipped_rows(snapshot):
            unmatched_undos[_batch_of(snapshot)] = columns
        elif _batch_of(snapshot) in unmatched_undos:
            del unmatched_undos[_batch_of(snapshot)]
        else:
            changes.not_undone |= columns

        # A commit of the same prepare has not changed these rows, and nor has one that left them all in place.
        if _prepare_of(snapshot) == journal.prepare_id or before_the_move:
            continue
        then = replace(state, snapshot=snapshot)
        before_the_move = all(is_in_place(then, rows[FILE][0], rows[POSITION].to_numpy()).all() for rows in places)
        if not before_the_move:
            changes.in_moved_rows |= columns
    changes.not_undone.update(*unmatched_undos.values())
    return changes


def _columns_changed(state: TableState, snapshot: Snapshot, prepares: dict[str, Prepared]) -> set[str]:
    """The columns that a snapshot's summary names, or else those in the receipt of its prepare."""
    if (ids := summary_property(snapshot, outcome.COLUMNS_PROPERTY)) is not None:
        return {column.name for column in state.schema.fields if str(column.field_id) in ids.split(",")}
    prepared = prepares.get(str(_prepare_of(snapshot)))
    return set(prepared.receipt.columns) if prepared else set()


def sibling_spans(state: TableState, prepare_id: str, since: TableState) -> list[tuple[TableState, TableState]]:
    """The table before and after each unbroken run of a prepare's commits, from `since` on.

    There are none if the history has a gap, or if a change by another prepare has not been undone.
    """
    if since.snapshot_id not in state.ancestors:
        return []
    later = list(takewhile(lambda snapshot: snapshot.snapshot_id != since.snapshot_id, state.history()))
    of_other_prepares = [snapshot for snapshot in later if _prepare_of(snapshot) not in (None, prepare_id)]
    if not _cancel_out(of_other_prepares):
        return []
    runs = [list(run) for owner, run in groupby(later, _prepare_of) if owner == prepare_id]
    spans = [(state.at(run[-1].parent_snapshot_id), state.at(run[0].snapshot_id)) for run in runs]
    return [(before, after) for before, after in spans if before and after]


def _cancel_out(commits: list[Snapshot]) -> bool:
    """Each batch among them has its undo among them, which skipped no row, and each undo has its batch."""
    batches = Counter(_batch_of(snapshot) for snapshot in commits if not _is_undo(snapshot))
    undos = Counter(_batch_of(snapshot) for snapshot in commits if _is_undo(snapshot))
    return batches == undos and not any(map(_skipped_rows, commits))


def _prepare_of(snapshot: Snapshot) -> str | None:
    return summary_property(snapshot, outcome.PREPARE_PROPERTY)


def _batch_of(snapshot: Snapshot) -> tuple[str | None, str | None]:
    return _prepare_of(snapshot), summary_property(snapshot, outcome.BATCH_PROPERTY)


def _is_undo(snapshot: Snapshot) -> bool:
    return bool(summary_property(snapshot, outcome.UNDO_PROPERTY))


def _skipped_rows(snapshot: Snapshot) -> bool:
    return bool(summary_property(snapshot, outcome.SKIPPED_PROPERTY))
