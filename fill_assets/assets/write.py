"""`batch_commits` and its checks, and the steps that write, settle and undo batches."""

from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Any

import dagster as dg

from fill_assets.assets import config, prepare, view
from fill_assets.assets.graph import BATCHES, Graph
from fill_assets.assets.partitions import batch_keys, parse_batch_key
from fill_assets.assets.step import Checked, Made, Results, Step, made_or_checked
from fill_assets.assets.view import COMMITS
from fill_assets.engine.commit.fill_writer import Selection
from fill_assets.engine.reconcile.recovery import Verdicts, batches_now, check_again
from fill_assets.engine.report.result import Audit, FillResult, Undo, as_data
from fill_assets.errors import FillError, Refused
from fill_assets.request import (
    AuditOptions,
    BuildOptions,
    PreviewOptions,
    RepairOptions,
    RunOptions,
    UndoOptions,
    WriteOptions,
)
from fill_assets.state.journal import Journal
from fill_assets.state.journal_sync import kept_in
from fill_assets.state.receipt import require_current, whole_current

CHECKS = {
    "snapshot": "The commit is the one child of the checked snapshot, with exactly the batch's files.",
    "count": "The commit adds as many live rows as it removes, and changes as many as were planned.",
    "digest": "The new rows equal the old ones with the changes applied, on every column.",
    view.CURRENT: "The batch is in the table: it has been neither undone nor rolled back.",
}
STAGING_PREFIX = {
    "staging_prefix": dg.Field(
        str,
        is_required=False,
        description="Pre-images that are not here are confirmed under this prefix of the bucket.",
    )
}
WRITE_CONFIG = config.schema_of(WriteOptions) | STAGING_PREFIX
_JOURNAL_COLUMNS = {
    "batch": "int",
    "state": "string",
    "files": "list<string>",
    **dict.fromkeys(("snapshot_before", "snapshot_after", "rows_changed", "superseded"), "long"),
}


def commits_asset(graph: Graph) -> dg.AssetsDefinition:
    about = "Commits to the table: one batch of a prepare, built, verified and committed as one snapshot."

    @dg.multi_asset(
        name=graph.named(COMMITS),
        specs=[graph.spec(COMMITS, about, "commits", graph.by(BATCHES), _JOURNAL_COLUMNS, kind="iceberg")],
        check_specs=graph.checks(COMMITS, graph.by(BATCHES), **CHECKS),
        can_subset=True,
        backfill_policy=dg.BackfillPolicy.single_run(),
        config_schema=WRITE_CONFIG,
        required_resource_keys=graph.resources,
        pool=graph.commits,
    )
    def asset(context: dg.AssetExecutionContext) -> Any:
        yield from made_or_checked(graph, context, _materialized, _checked_again)

    return asset


def _materialized(step: Step) -> Results:
    journal = Journal(step.work, require_current(step.work).receipt.prepare_id)
    numbers = [n for prepare_id, n in map(parse_batch_key, step.partitions) if prepare_id == journal.prepare_id]
    if not numbers:
        raise Refused(f"These batches are of an earlier prepare. Choose those of {journal.prepare_id}.")
    yield from written(step, numbers)
    if unknown := [n for n in numbers if n not in journal.batches()]:
        raise Refused(f"With this batch_bytes the prepare has no batch {unknown[0]}. Its files are in the others.")


def _checked_again(step: Step) -> Results:
    """The chosen batches, or else all that are in the table."""
    state, chosen, keys = step.service.table(), set(map(parse_batch_key, step.partitions)), batch_keys(step)
    current = {checked.partition: checked for checked in view.of_batches(step, state)}
    for journal, batch in batches_now(step.work, state):
        key = keys.shown(journal, batch)
        if key in current and ((journal.prepare_id, batch.number) in chosen if chosen else batch.can_be_undone):
            yield from (Checked(COMMITS, key, verdict) for verdict in check_again(journal, batch, state))
            yield current[key]


def written(step: Step, only: Collection[int] | None = None) -> Results:
    prefix = step.config.get("staging_prefix")
    kept_elsewhere = kept_in(step.resource("bucket").get(), step.work, prefix) if prefix else None
    selection = Selection(None, only, kept_elsewhere)
    yield from after(step, lambda: step.service.write(step.options(WriteOptions), selection))


def whole_fill(step: Step) -> Results:
    options = step.options(RunOptions)
    if options.dry_run:
        result = step.service.run(step.request, options)
        step.reporter.result(lambda: as_data(result))
        return
    earlier = whole_current(step.work)
    try:
        yield from after(step, lambda: step.service.run(step.request, options))
    finally:
        with suppress(FillError):
            if whole_current(step.work) != earlier:
                yield from prepare.recorded(step)
                yield from prepare.checked(step)


def previewed(step: Step) -> Results:
    if result := step.service.preview(options := step.options(PreviewOptions)):
        step.reporter.result(lambda: as_data(result))
        queries = result.preview.queries if result.preview else {}
        facts = {name: dg.MetadataValue.text(text) for name, text in {"branch": options.branch, **queries}.items()}
        yield Made(view.FILL, require_current(step.work).receipt.scope, facts, whole=False)
        yield from view.refresh(step, step.service.table(), options.batch_limit)


def settled(step: Step) -> Results:
    yield from after(step, lambda: step.service.reconcile(step.options(RepairOptions)))


def undone(step: Step) -> Results:
    yield from after(step, lambda: step.service.undo(step.options(UndoOptions)))


def audited(step: Step) -> Results:
    yield from after(step, lambda: step.service.audit(step.options(AuditOptions)))


def after(step: Step, command: Callable[[], FillResult | Audit | Undo | None]) -> Results:
    """Run a command, and then record what it has done. That is slow, so it waits until the commits are over."""
    try:
        if result := command():
            step.reporter.result(lambda: as_data(result))
    finally:
        with suppress(FillError):  # What stopped the command may stop this too, and is the error to report.
            yield from _recorded(step, step.service.verdicts)
            state = step.service.table()
            yield from view.refresh(step, state, step.options(BuildOptions).batch_limit)
            yield from prepare.checked_again(step, state)
            view.say_outcome(step, state)


def _recorded(step: Step, verdicts: Verdicts) -> Results:
    journals = {prepare_id: Journal(step.work, prepare_id).batches() for prepare_id, _ in verdicts}
    for (prepare_id, number), of_batch in verdicts.items():
        if (batch := journals[prepare_id].get(number)) and of_batch:
            made = view.made(step, Journal(step.work, prepare_id), batch)
            step.graph.add_partitions(step.instance, BATCHES, [key := made.partition])
            if any(verdict.name != view.AUDIT for verdict in of_batch):
                yield made
            yield from (
                Checked(COMMITS, key, v if v.name in (*CHECKS, view.AUDIT) else v.named("digest")) for v in of_batch
            )
