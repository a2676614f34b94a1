"""Takes back every batch of a fill, newest first. Each is an undo of its own, so the same command resumes."""

from collections.abc import Iterator
from datetime import datetime

from fill_assets.advice import Advice, Command, Option
from fill_assets.engine.context import Context
from fill_assets.engine.reconcile import recovery
from fill_assets.engine.undo.batch_undo import Overtaken, require_at, take_back
from fill_assets.errors import Refused, Unfinished, UsageError
from fill_assets.iceberg.table_state import TableState
from fill_assets.request import UndoOptions
from fill_assets.state import fills
from fill_assets.state.fills import Fill
from fill_assets.state.journal import Journal
from fill_assets.state.outcome import PREPARE_PROPERTY, UNDO_PROPERTY, summary_property
from fill_assets.state.states import Batch

_MOST_LOST_RACES = 3


def undo_fill(context: Context, name: str, options: UndoOptions) -> Iterator[tuple[Journal, Batch]]:
    """Yield each batch once it is undone. No commit but these undos may follow the expected snapshot."""
    work = context.work
    expected = options.expected_snapshot
    fill = fills.named(work, name)
    lost_races = 0
    if expected is None and context.policy.needs_lock:
        raise UsageError(
            "This table has other writers that share a lock, so an undo must name the snapshot that was reviewed.",
            Advice("Give {}, which {} shows.", Option("expected-snapshot"), Command("status")),
        )
    while True:
        with work.exclusive(work.fill):
            state = context.catalog.load()
            recovery.reconcile_all(work, state, context.reporter)
        if state.uuid != fill.last.receipt.table_uuid:
            raise Refused(f"{state.name} has been rebuilt since the fill {name}, so none of its rows can be found.")
        batches = fill.batches(work, state)
        to_undo = [pair for pair in batches if pair[1].can_be_undone]
        if options.since:
            to_undo = _of_runs_since(options.since, fill.runs(work), to_undo)
        if not to_undo:
            break
        if expected is not None:
            require_at(_before_the_undos(state, fill, expected), expected)
        to_undo.sort(key=lambda pair: (bool(pair[1].pending_undo), pair[1].sequence))
        try:
            at = state.snapshot_id
            for journal, batch in reversed(to_undo):
                with work.exclusive(work.fill):
                    state = context.catalog.recent()
                    now = journal.batch(batch.number)
                    if state.snapshot_id != at or now.last != batch.last or now.pending_undo != batch.pending_undo:
                        break  # Someone else was at work, so all is reconciled and judged again.
                    undone = take_back(context, state, journal, batch, options)
                at, lost_races = undone.last.snapshot_after, 0
                yield journal, undone
                if batch.pending_undo:
                    break  # Any other pending undo has just lost its place, and must be reconciled.
        except Overtaken:
            lost_races += 1
            if expected is not None:
                raise
            if lost_races > _MOST_LOST_RACES:
                cause = f"Other writers came first {lost_races} times in a row, so {name} is not yet undone."
                raise Unfinished(cause, "Run the same command again.") from None
    if any(batch.pending for _, batch in batches):
        raise Refused(
            f"A batch of {name} is pending, and may yet land.", Advice("Run {}, then undo.", Command("write"))
        )


def _of_runs_since(
    since: datetime, runs: list[list[str]], batches: list[tuple[Journal, Batch]]
) -> list[tuple[Journal, Batch]]:
    """The batches that were committed at that time or later. A run goes or stays as a whole."""
    chosen = []
    for prepare_ids in runs:
        of_run = [(journal, batch) for journal, batch in batches if journal.prepare_id in prepare_ids]
        times = sorted(journal.sent_at(batch.commit) for journal, batch in of_run if batch.commit)
        are_later = [datetime.fromisoformat(time) >= since for time in times]
        if all(are_later):
            chosen += of_run
        elif any(are_later):
            raise Refused(
                f"{since.isoformat()} is within a run that committed from {times[0]} to {times[-1]}.",
                Advice("To take that run back too, give {}.", Option("since", times[0])),
                "To keep it, give a time after its end.",
            )
    return chosen


def _before_the_undos(state: TableState, fill: Fill, expected: int) -> TableState:
    """The table at `expected`, if all that followed it are undos of this fill. Otherwise as it is."""
    for snapshot in state.history():
        if snapshot.snapshot_id == expected:
            return state.at(expected) or state
        is_undo = summary_property(snapshot, UNDO_PROPERTY)
        if not is_undo or summary_property(snapshot, PREPARE_PROPERTY) not in fill.prepare_ids:
            break
    return state
