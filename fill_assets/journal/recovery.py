"""Settles batches from the catalog, and says what the journals forbid. Nothing here commits or deletes."""

import json

from pyiceberg.table.snapshots import Snapshot

from fill_assets.journal import confirm
from fill_assets.journal.build import Build, load_build
from fill_assets.journal.journal import Journal, all_batches, following
from fill_assets.journal.outcome import NET_NOTE, UNDO_NOTE, UNREAD_NOTE, NotLanded, landed, note, outcome
from fill_assets.journal.states import Batch, Line
from fill_assets.verdict import Verdict
from resources.catalog.positions import to_text
from resources.catalog.state import TableState
from resources.catalog.store import UNREADABLE
from resources.errors import Refused
from resources.reporter import Reporter
from resources.workdir import WorkDir

Verdicts = dict[tuple[str, int], list[Verdict]]
"""By prepare and batch."""


def record_landed(
    journal: Journal, line: Line, state: TableState, snapshot: Snapshot, *, watched: bool = False
) -> list[Verdict]:
    """Check a commit that is in the table, and journal the result.

    A `watched` commit is one that this process sent and saw accepted. Its files were read back when they were
    built, so its metadata is enough; any other commit has its rows read.
    """
    before, after = state.at(snapshot.parent_snapshot_id), state.at(snapshot.snapshot_id)
    assert after is not None
    attempt = line.attempt if line.attempt and line.attempt.snapshot["snapshot-id"] == snapshot.snapshot_id else None
    build = None if line.undo else load_build(journal, line.build)
    net_rows, net_fingerprint = map(int, (note(snapshot, NET_NOTE) or "0 0").split())
    verdicts = []
    facts: dict[str, object] = {"committed": True, "snapshot_after": snapshot.snapshot_id}
    facts["snapshot_before"] = snapshot.parent_snapshot_id or line.snapshot_before
    try:
        facts |= _counts(after, build) if build else {}
        if before:
            verdicts += [confirm.files_as_sent(before, after, attempt)] if attempt else []
            verdicts.append(confirm.rows_balance(before, after, net_rows))
            if not (watched and attempt):
                expected = confirm.planned_fingerprint(journal, build, before) if build else net_fingerprint
                unread = json.loads(note(snapshot, UNREAD_NOTE) or "[]")
                verdicts.append(confirm.rows_as_planned(before, after, expected, unread))
        elif build:
            verdicts.append(confirm.rows_as_built(after, build))
    except UNREADABLE as error:
        verdicts.append(confirm.rows_found(str(error)))
    if failure := next((verdict for verdict in verdicts if not verdict.passed), None):
        journal.append(following(line, "failed", reason=str(failure), **facts))
    else:
        journal.append(following(line, "undone" if line.undo else "verified", **facts))
    return verdicts


def _counts(after: TableState, build: Build) -> dict[str, object]:
    superseded = confirm.superseded_rows(after, build)
    count = sum(map(len, superseded.values()))
    return {
        "superseded": count,
        "superseded_positions": {path: to_text(positions) for path, positions in superseded.items()},
        "rows_changed": sum(len(edit.planned_positions()) for edit in build.edits) - count,
    }


def settle_all(work: WorkDir, state: TableState, reporter: Reporter, *, clear: bool = False) -> Verdicts:
    """Journal what the history shows of every open batch. One that may yet land stays `pending`."""
    foreign = {journal.prepare_id for journal, batch in all_batches(work) if batch.last.table_uuid != state.uuid}
    for prepare_id in sorted(foreign):
        reporter.say(f"The journal of prepare {prepare_id} is of an earlier or other table; it blocks nothing.")
    verdicts = {}
    for journal, batch in all_batches(work, state.uuid):
        if clear and batch.state == "failed" and not batch.pending_undo:
            journal.append(following(batch.last, "cleared", undo=False))
        found: list[Verdict] = []
        settled = None
        while settled != (settled := journal.batches()[batch.number]):  # The history may hold a commit and its undo.
            found += _settle(journal, settled, state, clear)
        verdicts[journal.prepare_id, batch.number] = found
        if settled != batch:
            reporter.say(f"Batch {batch.number} of prepare {journal.prepare_id} is now {settled.state}.")
    return verdicts


def _settle(journal: Journal, batch: Batch, state: TableState, clear: bool) -> list[Verdict]:
    line = batch.unsettled
    if line is None or line.attempt is None:
        return _settle_another_copys_commit(journal, batch, state)
    result = outcome(state, line.attempt)
    if isinstance(result, Snapshot):
        return record_landed(journal, line, state, result)
    if result is NotLanded.LOST:
        abandon(journal, line, "another commit came first")
    elif result is NotLanded.UNTOLD:
        if not clear:
            raise cannot_tell(journal, line)
        closed = {"committed": not line.undo, "snapshot_after": line.attempt.snapshot["snapshot-id"]}
        journal.append(following(line, "cleared", reason="closed by the operator, outcome unknown", **closed))
    return []


def _settle_another_copys_commit(journal: Journal, batch: Batch, state: TableState) -> list[Verdict]:
    """A copy of the journal, on a runner that has vanished perhaps, may have committed or undone the batch."""
    if batch.commit is None and (snapshot := landed(state, batch.last.build)):
        return record_landed(journal, batch.last, state, snapshot)
    undo = landed(state, batch.last.build, UNDO_NOTE) if batch.can_be_undone else None
    if undo and all(line.snapshot_after != undo.snapshot_id for line in journal.lines()):
        return record_landed(journal, following(batch.last, "pending", undo=True), state, undo)
    return []


def abandon(journal: Journal, line: Line, reason: str) -> None:
    """Give up an attempt that cannot land. The batch's files are still good, so it is `built` again."""
    journal.append(following(line, "abandoned", reason=reason))
    if not line.undo:
        journal.append(following(line, "built"))


def abandon_built(work: WorkDir, table_uuid: str) -> None:
    """The files are left to `sweep`: a copy of the journal may be committing them this moment."""
    for journal, batch in all_batches(work, table_uuid):
        if batch.state == "built":
            journal.append(following(batch.last, "abandoned", reason="a later prepare took its place"))


def cannot_tell(journal: Journal, line: Line) -> Refused:
    assert line.attempt is not None
    return Refused(
        f"The table's history no longer shows whether {'the undo of ' * line.undo}batch {line.batch} of prepare "
        f"{journal.prepare_id} landed as snapshot {line.attempt.snapshot['snapshot-id']}: it expired or was rolled "
        f"back. Inspect the rows listed in fill/preimage/{journal.prepare_id}/{line.build}, then run "
        "`write --clear-failure` to close the batch."
    )


def require_no_committed_failure(work: WorkDir, state: TableState) -> None:
    for journal, batch in all_batches(work, state.uuid):
        if batch.blocks_everything:
            raise Refused(
                f"Batch {batch.number} of prepare {journal.prepare_id} is committed and failed its checks. "
                f"{batch.last.reason} Run `undo --batch {batch.number} --prepare {journal.prepare_id} "
                f"--expected-snapshot {state.snapshot_id}`, or repair it by hand and run `write --clear-failure`."
            )
