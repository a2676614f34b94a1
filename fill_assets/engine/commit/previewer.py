"""Preview: builds every batch, and commits them all as one snapshot on a branch. Main does not move."""

import re
import secrets

from pyiceberg.table.snapshots import Snapshot

from fill_assets.advice import Advice, Command, Option, Text
from fill_assets.engine.build import staleness
from fill_assets.engine.build.sink import Sink
from fill_assets.engine.commit import branches
from fill_assets.engine.commit.branches import Preview
from fill_assets.engine.commit.committer import checked_build, files_intact
from fill_assets.engine.commit.fill_writer import Selection, write
from fill_assets.engine.commit.proposal import propose, rebased
from fill_assets.engine.context import Context
from fill_assets.engine.prepare import checks, repetition
from fill_assets.engine.prepare.batches import batches_left, originals_of
from fill_assets.errors import Outage, Refused, UsageError
from fill_assets.iceberg.answer import Answer, Kind
from fill_assets.iceberg.table_state import TableState, why_hidden
from fill_assets.request import WriteOptions
from fill_assets.state import applied
from fill_assets.state.journal import Journal, all_batches
from fill_assets.state.outcome import PREVIEW_PROPERTY
from fill_assets.state.receipt import Prepared, require_current
from fill_assets.state.states import Attempt
from fill_assets.state.workdir import WorkDir
from fill_assets.storage.retry import attempts

DAYS = 7
"""The age at which an expiry of snapshots may remove the branch. Not every catalog's does."""


def preview(context: Context, branch: str, options: WriteOptions, selection: Selection) -> Preview:
    """An earlier preview on that branch is replaced. The journal still says `built`, so a crash needs no recovery."""
    if branch == "main" or not re.fullmatch(r"[A-Za-z_][\w.-]{0,99}", branch, re.ASCII):
        raise UsageError(
            Advice("{} cannot name a preview.", Option("branch", branch)),
            "Use letters, digits, _, . and -, starting with a letter, and not main.",
        )
    work, catalog, reporter = context.work, context.catalog, context.reporter
    context.policy.require_lock()
    _require_branches(state := catalog.load())
    _preview_on(state, branch)
    write(context, options.model_copy(update={"build_only": True, "max_batches": None}), selection, {})
    with work.exclusive(work.fill):
        prepared = require_current(work)
        answer = Answer(Kind.UNSURE)
        for _ in attempts(lambda: answer.wait):  # noqa: B023
            if earlier := _preview_on(catalog.load(), branch):
                branches.drop(catalog, earlier)
            state = catalog.load()
            snapshot = Snapshot.model_validate(_proposed(work, state, prepared, options).snapshot)
            context.policy.require_lock()
            answer, now = catalog.commit(state, snapshot, branch, DAYS), catalog.load()
            if (made := _preview_on(now, branch)) and made.snapshot_id == snapshot.snapshot_id:
                reporter.say(describe(made))
                return made
            unmoved = now.table.metadata.next_sequence_number() == snapshot.sequence_number
            if unmoved and answer.kind in (Kind.REJECTED, Kind.FAULT, Kind.ACCEPTED):
                cause = answer.cause or "it shows none"
                raise Refused(f"The catalog made no branch of {state.name} ({cause}).", "It may not support them.")
    raise Outage.of("commit the preview", answer.cause or answer.kind.value)


def drop(context: Context, branch: str) -> None:
    """Remove the preview on that branch. Its batches stay built."""
    context.policy.require_lock()
    if found := _preview_on(context.catalog.load(), branch):
        branches.drop(context.catalog, found)
        context.reporter.say(f"Dropped the branch {branch}.")
    else:
        context.reporter.say(f"{context.catalog.table} has no branch {branch}.")


def describe(made: Preview) -> Text:
    queries = "\n".join(f"  {engine + ':':8}{query}" for engine, query in made.queries.items())
    opening = f"The branch {made.branch} shows {made.table} as it will be, until it is published or dropped."
    return Advice("{} Main has not moved.\n{}\n{} publishes the same files.", opening, queries, Command("write"))


def _require_branches(state: TableState) -> None:
    if why_hidden(state) == "gc.enabled=false" and len(state.table.snapshots()) == 1:
        raise Refused(
            f"{state.name} has gc.enabled=false and shows one snapshot, as on Nessie, which allows a table no branch.",
            "Nothing was built.",
            Advice("Review the fill with {} instead.", Command("diff")),
        )


def _preview_on(state: TableState, branch: str) -> Preview | None:
    found = next((preview for preview in branches.previews(state) if preview.branch == branch), None)
    if found is None and branch in state.table.refs():
        remedy = Advice("Give another {}.", Option("branch"))
        raise Refused(f"{state.name} has a branch or a tag {branch} that is no preview.", remedy)
    return found


def _proposed(work: WorkDir, state: TableState, prepared: Prepared, options: WriteOptions) -> Attempt:
    receipt, journal = prepared.receipt, Journal(work, prepared.receipt.prepare_id)
    checks.same_table(receipt, state).require()
    state.require_writable(receipt.spec.whole.columns)
    if any(batch.pending for _, batch in all_batches(work, state.uuid)):
        raise Refused(
            "A commit is pending, and may yet land.", Advice("{} says how to reconcile it.", Command("status"))
        )
    batches = journal.batches()
    if not (plans := batches_left(originals_of(prepared, state), batches, options.batch_limit)):
        raise Refused(f"No batch of {receipt.fill_name} is left to write, so there is nothing to preview.")
    if any(plan.number not in batches or batches[plan.number].state != "built" for plan in plans):
        raise Refused(f"Another command has changed {work.location} meanwhile. Run the same command again.")
    builds = [checked_build(state, journal, batches[plan.number].last.build, None) for plan in plans]
    try:
        staleness.require_present(state, (file for plan in plans for file in plan.files))
        change = rebased(state, [edit for build in builds for edit in build.edits])
    except staleness.Stale as error:
        raise staleness.Stale(
            f"The fill cannot be previewed: {error}.", receipt.way_past_rivals(batches.values())
        ) from None
    properties = {PREVIEW_PROPERTY: receipt.prepare_id}
    if not receipt.is_idempotent:  # Another engine may move main to the preview.
        properties |= applied.after_commit(state, repetition.entry_of(state, receipt, len(plans), finished=True))
    with Sink(state, options.writers) as sink:
        attempt = propose(sink, state, change, secrets.token_hex(8), properties)
        files_intact(state, attempt).require()
    return attempt
