"""Undo: restores one batch as a new commit, through the same sink and commit as the fill."""

import json
import secrets
from collections.abc import Callable
from functools import partial

from msgspec.structs import replace

from fill_assets.advice import Advice, Command, Option
from fill_assets.engine.build.file_changes import FileChanges, is_copy_on_write
from fill_assets.engine.build.sink import Sink
from fill_assets.engine.build.staleness import Stale
from fill_assets.engine.commit.committer import Committer, files_intact
from fill_assets.engine.commit.proposal import Change, propose
from fill_assets.engine.context import Context
from fill_assets.engine.reconcile import recovery
from fill_assets.engine.reconcile.confirm import rows_as_built
from fill_assets.engine.sources.function import checkpoint
from fill_assets.engine.undo import by_rows, release_0_1, unproven
from fill_assets.engine.undo.built_undo import BuiltUndo, Summary
from fill_assets.engine.undo.by_cells import Inverter
from fill_assets.engine.undo.by_rows import restore
from fill_assets.engine.undo.rewriter import Rewriter
from fill_assets.engine.verdict import Verdict
from fill_assets.errors import Refused
from fill_assets.iceberg.store import UNREADABLE
from fill_assets.iceberg.table_state import TableState
from fill_assets.reporter import counted
from fill_assets.request import UndoOptions
from fill_assets.state import applied, outcome
from fill_assets.state.audits import is_condemned
from fill_assets.state.build import IN_STORE, Build, DigestKind, load_build
from fill_assets.state.fills import name_of
from fill_assets.state.journal import Journal, following
from fill_assets.state.receipt import FILL, all_prepared
from fill_assets.state.states import Batch, Line
from fill_assets.state.workdir import WorkDir, scratch_folder
from fill_assets.storage.files import now
from fill_assets.storage.formats import Damaged

_MOST_ATTEMPTS = 10

Proposer = Callable[[TableState], tuple[Change, Summary]]
"""Gives what an undo, whose files are written, commits on a snapshot. Raises Stale for one that it does not fit."""


class Overtaken(Refused):
    """The table is no longer as it was when the undo was made."""


def undo_batch(context: Context, number: int, expected: int, options: UndoOptions) -> tuple[Journal, Batch]:
    """Undo one batch as a new commit. The table's ref is never moved back: DuckDB would then fail its next write."""
    work = context.work
    with work.exclusive(work.fill):
        state = context.catalog.load()
        recovery.reconcile_all(work, state, context.reporter)
        journal, batch = _find(work, state, number, expected, options.prepare)
        if batch.state != "undone":
            require_at(state, expected)
        return journal, take_back(context, state, journal, batch, options)


def take_back(context: Context, state: TableState, journal: Journal, batch: Batch, options: UndoOptions) -> Batch:
    """Within the work directory's mutex, with the journals reconciled as of `state`."""
    committer = Committer(context.catalog, context.policy.require_lock, context.reporter)
    committer.require_lock()
    if batch.state == "undone":
        return batch
    if prepared := all_prepared(journal.work).get(journal.prepare_id):
        checkpoint.discard(journal.work, state.uuid, prepared.receipt.request_digest)
    if batch.pending_undo:
        verdicts = committer.resend(journal, batch.pending_undo, state)
    else:
        verdicts = _build_and_commit(committer, state, journal, batch, options)
    if verdicts is None:
        require_at(context.catalog.load(), state.snapshot_id or 0)
        raise Overtaken("The table's schema or another branch changed meanwhile. The batch was not undone; rerun.")
    for verdict in verdicts:
        verdict.require()
    return journal.batch(batch.number)


def _find(
    work: WorkDir, state: TableState, number: int, expected: int, prepare_id: str | None
) -> tuple[Journal, Batch]:
    named = [
        (journal, batch)
        for journal, batch in recovery.batches_now(work, state)
        if batch.number == number and batch.commit and prepare_id in (None, journal.prepare_id)
    ]
    undone = [pair for pair in named if pair[1].standing == "undone"]
    this_very_undo = [pair for pair in undone if pair[1].last.snapshot_before == expected]
    found = this_very_undo or [pair for pair in named if pair[1].can_be_undone]
    if len(found) > 1:
        ids = ", ".join(journal.prepare_id for journal, _ in found)
        raise Refused(
            f"Several prepares have committed a batch {number}: {ids}.", Advice("Name one with {}.", Option("prepare"))
        )
    if not found:
        why = "is already undone" if named else "is not committed in any journal here"
        if any(batch.rolled_back for _, batch in named):
            why = "was rolled back out of the table's history, so there is nothing to undo"
        of = f" of prepare {prepare_id}" if prepare_id else ""
        raise Refused(f"Batch {number}{of} {why}.", Advice("See {}, or pull the journals.", Command("status")))
    return found[0]


def require_at(state: TableState, expected: int) -> None:
    if state.snapshot_id != expected:
        raise Overtaken(
            f"{state.name} is at snapshot {state.snapshot_id}, expected {expected}. The batch was not undone. "
            "Review what was committed since, then give the current snapshot."
        )


def _build_and_commit(
    committer: Committer, state: TableState, journal: Journal, batch: Batch, options: UndoOptions
) -> list[Verdict] | None:
    """Return None if another commit came first. With no expected snapshot, the undo follows those that it can."""
    assert batch.commit is not None
    state.require_writable()
    line = Line(batch.number, "pending", batch.last.files, state.snapshot_id, state.uuid, now())
    line = replace(line, undo=True, build=batch.commit.build, undo_options=_to_go_on(options))
    with scratch_folder(journal.work.fill / "work") as scratch:
        with Sink(state, options.writers) as sink:
            proposer = _taken_back(Rewriter(sink, scratch, committer.reporter), state, journal, batch.commit, options)
            pending, intact = _pending(sink, state, journal, line, proposer)
        verdicts = committer.commit(journal, pending, state, intact)
        for _ in range(_MOST_ATTEMPTS if options.expected_snapshot is None else 0):
            if verdicts is not None:
                break
            state = committer.catalog.recent()
            try:
                with Sink(state, options.writers) as sink:
                    pending, intact = _pending(sink, state, journal, line, proposer)
            except Stale:
                return None
            verdicts = committer.commit(journal, pending, state, intact)
    return verdicts


def _to_go_on(options: UndoOptions) -> dict[str, object]:
    """Those options of a fill's undo that bear on its result."""
    names = {"fill", "since", "skip_changed", "mode", "expected_snapshot"} if options.fill else set()
    return options.model_dump(mode="json", include=names, exclude_defaults=True)


def _pending(sink: Sink, state: TableState, journal: Journal, line: Line, proposer: Proposer) -> tuple[Line, Verdict]:
    change, of_change = proposer(state)
    summary = {
        outcome.PREPARE_PROPERTY: journal.prepare_id,
        outcome.BATCH_PROPERTY: str(line.batch),
        outcome.UNDO_PROPERTY: str(line.build),
    }
    if prepared := all_prepared(journal.work).get(journal.prepare_id):
        summary[outcome.FILL_PROPERTY] = prepared.receipt.fill_name
    summary |= applied.after_undo(state, journal.prepare_id, skips_rows=outcome.SKIPPED_PROPERTY in of_change)
    attempt = propose(sink, state, change, secrets.token_hex(8), summary | of_change)
    intact = files_intact(state, attempt)
    intact.require()
    return following(line, "pending", snapshot_before=state.snapshot_id, attempt=attempt), intact


def _taken_back(
    rewriter: Rewriter, state: TableState, journal: Journal, commit: Line, options: UndoOptions
) -> Proposer:
    """A sound batch is undone by its cells, and any other by whole rows."""
    key: tuple[str, ...] = ()
    try:
        build = load_build(journal, commit.build)
        options = _as_built(options, build)
        key = build.spec.key
        if not build.undo_by_rows:
            inverter = Inverter(state, journal, commit, build)
            key = inverter.spec.key
            if not is_condemned(journal, commit) and _is_sound(state, commit, build):
                return _by_cells(rewriter, inverter, options).on
    except Damaged:
        if not _has_both_snapshots(state, commit):
            raise
    copy_on_write = _is_copy_on_write(state, journal, options)
    reversal = _reversal(state, journal, commit, key, copy_on_write)
    summary = {
        outcome.NET_PROPERTY: f"{reversal.net_rows} {reversal.net_fingerprint} {DigestKind.CURRENT.value}",
        outcome.TAKEN_BACK_PROPERTY: str(commit.rows_changed or len(reversal.returning_digests)),
    }
    if reversal.unread:
        summary[outcome.UNREAD_PROPERTY] = json.dumps(reversal.unread)
    change = restore(rewriter.sink, state, reversal, copy_on_write)

    def only_on_this_snapshot(now: TableState) -> tuple[Change, Summary]:
        if now is not state:
            raise Stale("an undo by whole rows follows no other commit")
        return change, summary

    return only_on_this_snapshot


def _as_built(options: UndoOptions, build: Build) -> UndoOptions:
    """What the options leave open is done as the batch was written."""
    was_in_store = any(edit.way == IN_STORE for edit in build.edits)
    in_store = was_in_store if options.copy_in_store is None else options.copy_in_store
    return options.model_copy(update={"mode": options.mode or build.mode, "copy_in_store": in_store})


def _reversal(
    state: TableState, journal: Journal, commit: Line, key: tuple[str, ...], copy_on_write: bool
) -> by_rows.Reversal:
    if _has_both_snapshots(state, commit):
        key_columns = [name for name in key if name in state.arrow_schema.names]
        return by_rows.reverse(state, journal, commit, key_columns, copy_on_write)
    if commit.state != "verified" or is_condemned(journal, commit):
        raise Refused(
            f"Batch {commit.batch} is damaged or was never verified, and snapshot {commit.snapshot_before}, "
            "which holds its rows as they were, has expired.",
            Advice("Repair the rows by hand, then run {}.", Command.of("write", clear_failure=True)),
        )
    return release_0_1.reverse(state, journal, commit)


def _has_both_snapshots(state: TableState, commit: Line) -> bool:
    return bool(state.at(commit.snapshot_before) and state.at(commit.snapshot_after))


def _by_cells(rewriter: Rewriter, inverter: Inverter, options: UndoOptions) -> BuiltUndo:
    state, journal, number = inverter.state, inverter.journal, inverter.commit.batch
    inverse = inverter.write(rewriter.scratch / FILL)
    unproven.require_skippable(number, inverse.unproven, inverse.spec.key, options.skip_changed)
    copy_on_write = _is_copy_on_write(state, journal, options)
    in_store = bool(options.copy_in_store)
    changes_in = partial(FileChanges, state, inverse.spec, copy_on_write=copy_on_write, copy_in_store=in_store)
    edits = rewriter.edits(number, changes_in, inverse.fill)
    return BuiltUndo(inverter, inverse, edits, options.skip_changed, copy_on_write)


def _is_copy_on_write(state: TableState, journal: Journal, options: UndoOptions) -> bool:
    prepared = all_prepared(journal.work).get(journal.prepare_id)
    return is_copy_on_write(state, options.mode, prepared.receipt if prepared else None)


def _is_sound(state: TableState, commit: Line, build: Build) -> bool:
    """While its snapshots are kept, the commit is checked again, whatever the journal says of it."""
    snapshot = state.table.snapshot_by_id(commit.snapshot_after or 0)
    as_it_was = state.in_schema(snapshot.schema_id if snapshot else None)
    before, after = as_it_was.at(commit.snapshot_before), as_it_was.at(commit.snapshot_after)
    if not (before and after):
        return commit.state == "verified"
    try:
        return rows_as_built(before, after, build).passed
    except UNREADABLE:
        return False


def describe(journal: Journal, batch: Batch) -> str:
    line = batch.last
    taken = "" if line.rows_changed is None else f" It took back {counted(line.rows_changed, 'row')}."
    text = f"Batch {batch.number} of {name_of(journal)} is undone, as snapshot {line.snapshot_after}.{taken}"
    if line.skipped:
        text += f" It skipped {counted(line.skipped, 'row')}, listed in {unproven.list_path(journal, batch.number)}."
    return text
