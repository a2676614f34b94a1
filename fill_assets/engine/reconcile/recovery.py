"""Reconciles the journals with the table's history, and refuses what they forbid. Nothing here commits or deletes."""

from dataclasses import dataclass

from pyiceberg.table.snapshots import Snapshot

from fill_assets.advice import SEE_STATUS, Advice, Command, Option
from fill_assets.engine.reconcile import confirm
from fill_assets.engine.verdict import Verdict
from fill_assets.errors import Refused
from fill_assets.iceberg.entry_format import first_row_id
from fill_assets.iceberg.positions import to_text
from fill_assets.iceberg.store import UNREADABLE
from fill_assets.iceberg.table_state import TableState
from fill_assets.reporter import Reporter
from fill_assets.state import outcome
from fill_assets.state.build import Build, PreimageAbsent, load_build
from fill_assets.state.journal import Journal, all_batches, following, journals
from fill_assets.state.states import Batch, Line
from fill_assets.state.workdir import WorkDir
from fill_assets.storage.formats import Damaged

Verdicts = dict[tuple[str, int], list[Verdict]]
"""By prepare and batch."""


@dataclass(frozen=True)
class Clear:
    """The operator's request to close failures: all the harmless ones, or the one batch that is named."""

    batch: int | None = None
    prepare_id: str | None = None


def record_landed(
    journal: Journal, line: Line, state: TableState, snapshot: Snapshot, *, intact: Verdict | None = None
) -> list[Verdict]:
    """Check a commit that is in the table, and journal the result.

    `intact` is the verdict on its files just before this process sent it and saw it accepted. With that, the
    commit's metadata is enough; any other commit has its rows read.
    """
    verdicts, counts = check_landed(journal, line, state, snapshot, intact)
    facts = _landing(line, snapshot) | counts
    if failure := next((verdict for verdict in verdicts if not verdict.passed), None):
        journal.append(following(line, "failed", reason=str(failure), **facts))
    else:
        journal.append(following(line, "undone" if line.undo else "verified", **facts))
    return verdicts


def check_landed(
    journal: Journal, line: Line, state: TableState, snapshot: Snapshot, intact: Verdict | None = None
) -> tuple[list[Verdict], dict[str, object]]:
    """The verdicts on a commit, and its counts for the journal."""
    state = state.in_schema(snapshot.schema_id)
    before, after = state.at(snapshot.parent_snapshot_id), state.at(snapshot.snapshot_id)
    assert after is not None
    attempt = line.attempt_at(snapshot.snapshot_id)
    build = None if line.undo else load_build(journal, line.build, outcome.dropped_by(snapshot, line))
    verdicts = []
    counts = build.facts(line.files) if build and outcome.dropped_by(snapshot, line) != line.dropped else {}
    try:
        counts |= _counts(after, build) if build else _counts_of_undo(snapshot)
        if before and attempt:
            verdicts.append(confirm.files_as_sent(before, after, attempt))
        if before:
            verdicts.append(confirm.rows_balance(before, after, outcome.Net.of(snapshot).rows))
        if intact and attempt:
            verdicts.append(intact)
        elif build:
            verdicts.append(confirm.rows_as_built(before, after, build))
        elif before:
            verdicts.append(confirm.rows_as_summarized(before, after, snapshot))
    except UNREADABLE as error:
        verdicts.append(confirm.rows_found(str(error)))
    return verdicts, counts


def check_again(journal: Journal, batch: Batch, state: TableState) -> list[Verdict]:
    """The verdicts on a committed batch, made anew. There are none once its snapshot has expired."""
    if not (batch.commit and (snapshot := outcome.landed(state, batch.commit.build))):
        return []
    sent = (line for line in journal.lines() if line.attempt_at(snapshot.snapshot_id))
    return check_landed(journal, next(sent, batch.commit), state, snapshot)[0]


def _landing(line: Line, snapshot: Snapshot) -> dict[str, object]:
    return {
        "committed": True,
        "snapshot_before": snapshot.parent_snapshot_id or line.snapshot_before,
        "snapshot_after": snapshot.snapshot_id,
        "sequence_after": snapshot.sequence_number,
        "dropped": outcome.dropped_by(snapshot, line),
    }


def _counts(after: TableState, build: Build) -> dict[str, object]:
    superseded = confirm.superseded_rows(after, build)
    count = sum(map(len, superseded.values()))
    without_ids = (edit for edit in build.edits if edit.lineage and edit.lineage.first_row_id is None)
    given_ids = after.data_files.among(output.path for edit in without_ids for output in edit.outputs)
    return {
        "first_row_ids": {path: first_row_id(after.data_files[path]) for path in given_ids},
        "superseded": count,
        "superseded_positions": {path: to_text(positions) for path, positions in superseded.items()},
        "rows_changed": sum(len(edit.planned_positions()) for edit in build.edits) - count,
    }


def _counts_of_undo(snapshot: Snapshot) -> dict[str, object]:
    taken_back = outcome.summary_property(snapshot, outcome.TAKEN_BACK_PROPERTY)
    skipped = outcome.summary_property(snapshot, outcome.SKIPPED_PROPERTY)
    counts = {"rows_changed": taken_back, "skipped": skipped}
    return {name: None if count is None else int(count) for name, count in counts.items()}


def batches_now(work: WorkDir, state: TableState) -> list[tuple[Journal, Batch]]:
    """The batches of this table's journals, with any rollback taken into account."""
    return [(journal, outcome.as_of(state, batch)) for journal, batch in all_batches(work, state.uuid)]


def reconcile_all(work: WorkDir, state: TableState, reporter: Reporter, *, clear: Clear | None = None) -> Verdicts:
    """Journal what the history shows of every open batch. One that may yet land stays `pending`."""
    foreign = {journal.prepare_id for journal, batch in all_batches(work) if batch.last.table_uuid != state.uuid}
    for prepare_id in sorted(foreign):
        reporter.say(f"The journal of prepare {prepare_id} is of an earlier or other table; it blocks nothing.")
    closing = _to_close(work, state, clear) if clear else set()
    verdicts = Verdicts()
    for journal, first in all_batches(work, state.uuid):
        key, batch = (journal.prepare_id, first.number), first
        if key in closing and batch.state == "failed":
            batch = journal.append(following(batch.last, "cleared", undo=False))
        verdicts[key] = []
        # It may take two steps: a commit, and then its undo.
        while (found := _reconcile_next(journal, batch, state, key in closing)) is not None:
            verdicts[key] += found
            batch = journal.batch(batch.number)
        if batch != first:
            reporter.say(f"Batch {batch.number} of prepare {journal.prepare_id} is now {batch.standing}.")
    return verdicts


def _to_close(work: WorkDir, state: TableState, clear: Clear) -> set[tuple[str, int]]:
    """A failure that may be in the table is closed only when it is named, or when there is no other to mean."""
    batches = {(journal.prepare_id, batch.number): batch for journal, batch in batches_now(work, state)}
    stuck = {key: b for key, b in batches.items() if (b.state == "failed" and not b.pending_undo) or b.pending}
    if clear.batch is not None:
        named = {key for key in stuck if key[1] == clear.batch and clear.prepare_id in (None, key[0])}
        if not named:
            raise Refused(f"Batch {clear.batch} has a failure to clear in no journal.", SEE_STATUS)
        if len(named) > 1:
            ids = ", ".join(sorted(prepare_id for prepare_id, _ in named))
            remedy = Advice("Name one with {}.", Option("prepare"))
            raise Refused(f"Batch {clear.batch} has a failure to clear in several prepares ({ids}).", remedy)
        return named
    harmless = {key for key, batch in stuck.items() if batch.state == "failed" and not batch.can_be_undone}
    if len(stuck) > 1:
        return harmless
    last_cleared = max((b.last.at for b in batches.values() if b.state == "cleared"), default="")
    return harmless | {key for key, batch in stuck.items() if batch.last.at > last_cleared}


def _reconcile_next(journal: Journal, batch: Batch, state: TableState, close: bool) -> list[Verdict] | None:
    """Journal the next thing that the history shows of a batch, and return its checks; None if there is none."""
    if rollback := outcome.rollback_of_undo(state, batch):
        journal.append(rollback)
        return []
    line = batch.pending
    if line is None or line.attempt is None:
        return _reconcile_commit_from_elsewhere(journal, batch, state)
    result = outcome.outcome(state, line.attempt)
    if isinstance(result, Snapshot):
        return _record_or_fail(journal, line, state, result)
    if result is outcome.NotLanded.OPEN:
        return None
    if result is outcome.NotLanded.LOST:
        abandon(journal, line, "another commit came first")
    elif close:
        closed = _landing(line, Snapshot.model_validate(line.attempt.snapshot)) | {"committed": not line.undo}
        journal.append(following(line, "cleared", reason="closed by the operator, outcome unknown", **closed))
    else:
        raise cannot_tell(journal, line)
    return []


def _reconcile_commit_from_elsewhere(journal: Journal, batch: Batch, state: TableState) -> list[Verdict] | None:
    """A copy of the journal, on a runner that has vanished perhaps, may have committed or undone the batch."""
    if batch.commit is None and (snapshot := outcome.landed(state, batch.last.build)):
        return _record_or_fail(journal, batch.last, state, snapshot)
    undo = outcome.landed(state, batch.last.build, outcome.UNDO_PROPERTY) if batch.can_be_undone else None
    if undo is None:
        return None
    lines = journal.lines() if batch.number in journal.ledger().ever_failed else []
    if any(line.snapshot_after == undo.snapshot_id and line.state == "failed" for line in lines):
        return None  # That undo is in the journal already, as one that failed its checks.
    return record_landed(journal, following(batch.last, "pending", undo=True), state, undo)


def _record_or_fail(journal: Journal, line: Line, state: TableState, snapshot: Snapshot) -> list[Verdict]:
    """A commit that can no longer be checked counts as failed: undo and --clear-failure both lead on from there."""
    try:
        return record_landed(journal, line, state, snapshot)
    except PreimageAbsent as error:
        raise PreimageAbsent(f"{error} If it is lost for good, move {journal.path} aside.") from None
    except Damaged as error:
        reason = f"It could not be checked: {error}"
        journal.append(following(line, "failed", reason=reason, **_landing(line, snapshot)))
        return []


def abandon(journal: Journal, line: Line, reason: str) -> None:
    """Give up an attempt that cannot land. The batch's files are still good, so it is `built` again."""
    journal.append(following(line, "abandoned", reason=reason))
    if not line.undo:
        journal.append(following(line, "built", left=None))


def abandon_built(work: WorkDir, table_uuid: str) -> None:
    """The files are left to `sweep`: a copy of the journal may be committing them this moment."""
    for journal, batch in all_batches(work, table_uuid):
        if batch.state == "built":
            journal.append(following(batch.last, "abandoned", reason="a later prepare took its place"))


def cannot_tell(journal: Journal, line: Line) -> Refused:
    assert line.attempt is not None
    what = f"the undo of batch {line.batch}" if line.undo else f"batch {line.batch}"
    preimages = f"fill/preimage/{journal.prepare_id}/{line.build}"
    clear = Command.of("write", clear_failure=True, batch=line.batch, prepare=journal.prepare_id)
    return Refused(
        f"The table's history no longer shows whether {what} of prepare {journal.prepare_id} landed as snapshot "
        f"{line.attempt.snapshot['snapshot-id']}: it expired or was rolled back.",
        Advice("Inspect the rows listed in {}, then run {} to close the batch.", preimages, clear),
    )


def require_no_committed_failure(work: WorkDir, state: TableState) -> None:
    ever_failed = ((j, j.batch(number)) for j in journals(work) for number in sorted(j.ledger().ever_failed))
    for journal, batch in ever_failed:
        if batch.last.table_uuid != state.uuid:
            continue
        # Only a failed batch can block, or one whose undo may have been rolled back. The others need no history.
        if "failed" in (batch.state, batch.commit and batch.commit.state):
            batch = outcome.as_of(state, batch)
        if batch.blocks_everything:
            named = {"batch": batch.number, "prepare": journal.prepare_id}
            undo = Command.of("undo", **named, expected_snapshot=str(state.snapshot_id))
            clear = Command.of("write", clear_failure=True, **named)
            cause = f"Batch {batch.number} of prepare {journal.prepare_id} is committed and failed its checks."
            remedy = Advice("Run {}, or repair it by hand and run {}.", undo, clear)
            raise Refused(cause, batch.last.reason or "", remedy)
