"""`batch_commits` and its checks, and the steps that write, settle and undo batches."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import fields
from typing import Any

import dagster as dg

from fill_assets.advice import SEE_STATUS, Advice, Command, Option
from fill_assets.assets import config, prepare, review, view
from fill_assets.assets.graph import BATCHES, Graph
from fill_assets.assets.partitions import batch_keys, parse_batch_key
from fill_assets.assets.step import Checked, Made, Results, Step, made_or_checked
from fill_assets.assets.view import COMMITS
from fill_assets.engine import filling
from fill_assets.engine.commit import previewer
from fill_assets.engine.commit.fill_writer import MoreBatches, Options, write
from fill_assets.engine.reconcile.recovery import Verdicts, batches_now, check_again
from fill_assets.engine.undo import batch_undo
from fill_assets.engine.undo.fill_undo import undo_fill
from fill_assets.engine.verdict import CheckFailed
from fill_assets.errors import FillError, Refused, UsageError
from fill_assets.iceberg.catalog import Catalog
from fill_assets.state import fills
from fill_assets.state.journal import Journal
from fill_assets.state.journal_sync import kept_in
from fill_assets.state.receipt import remembered, require_current

CHECKS = {
    "snapshot": "The commit is the one child of the checked snapshot, with exactly the batch's files.",
    "count": "The commit adds as many live rows as it removes, and changes as many as were planned.",
    "digest": "The new rows equal the old ones with the changes applied, on every column.",
    view.CURRENT: "The batch is in the table: it has been neither undone nor rolled back.",
}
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
        config_schema=config.WRITE,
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
    yield from written(step, None if step.config["every_batch"] else numbers)
    if unknown := [n for n in numbers if n not in journal.batches() and not step.config["every_batch"]]:
        raise Refused(f"With this batch_bytes the prepare has no batch {unknown[0]}. Its files are in the others.")


def _checked_again(step: Step) -> Results:
    """The chosen batches, or else all that are in the table."""
    state, chosen, keys = step.catalog().load(), set(map(parse_batch_key, step.partitions)), batch_keys(step)
    current = {checked.partition: checked for checked in view.of_batches(step, state)}
    for journal, batch in batches_now(step.work, state):
        key = keys.shown(journal, batch)
        if key in current and ((journal.prepare_id, batch.number) in chosen if chosen else batch.can_be_undone):
            yield from (Checked(COMMITS, key, verdict) for verdict in check_again(journal, batch, state))
            yield current[key]


def options_of(step: Step) -> Options:
    stated = {field.name: step.config[field.name] for field in fields(Options) if field.name in step.config}
    if prefix := step.config.get("staging_prefix"):
        stated["kept_elsewhere"] = kept_in(step.resource("bucket").get(), step.work, prefix)
    return Options(**(stated if step.config["by_file"] else stated | {"batch_bytes": None}))


def written(step: Step, only: Collection[int] | None = None) -> Results:
    options, catalog = options_of(step), step.resource("catalog").get(remembered(step.settings))
    try:
        yield from _committed(step, catalog, options, only)
        yield from _audited(step)
    except MoreBatches:
        yield from _audited(step)
        raise
    except CheckFailed:
        with suppress(FillError):
            yield from prepare.checked_again(step, catalog.load())
        raise
    finally:
        with suppress(FillError):  # What stopped the write may stop this too, and is the error to report.
            yield from view.refresh(step, state := catalog.load(), options.batch_bytes)
            view.say_outcome(step, state)
    if not options.build_only:
        filling.finish(step.work, step.reporter)


def _committed(step: Step, catalog: Catalog, options: Options, only: Collection[int] | None) -> Results:
    """Results are slow to store, so they wait until the commits, and the need for the lock, are over."""
    verdicts = Verdicts()
    try:
        write(step.work, catalog, step.policy(catalog), options, step.reporter, verdicts, only)
        if not any(verdicts.values()) and not options.build_only:
            step.reporter.say("No batch is left to write.")
    finally:
        with suppress(FillError):
            if only:
                prepare_id = require_current(step.work).receipt.prepare_id
                verdicts = {(prepare_id, number): [] for number in only} | verdicts
            yield from _recorded(step, verdicts, every=bool(only))


def _audited(step: Step) -> Results:
    if step.config.get("audit") and not step.config["build_only"]:
        yield from review.newly_audited(step)


def previewed(step: Step) -> Results:
    catalog, branch = step.catalog(), step.config["branch"]
    if step.config["drop"]:
        previewer.drop(step.work, catalog, step.policy(catalog), branch, step.reporter)
        return
    made = previewer.preview(step.work, catalog, step.policy(catalog), branch, options_of(step), step.reporter)
    facts = {name: dg.MetadataValue.text(text) for name, text in {"branch": branch, **made.queries}.items()}
    yield Made(view.FILL, require_current(step.work).receipt.scope, facts, whole=False)
    yield from view.refresh(step, catalog.load(), options_of(step).batch_bytes)


def settled(step: Step) -> Results:
    catalog = step.catalog()
    yield from _recorded(step, filling.settle(step.work, catalog, step.reporter, options_of(step).clear))
    yield from view.refresh(step, catalog.load())


def undone(step: Step) -> Results:
    name, number, expected = step.config.get("fill") or None, *map(step.config.get, ("batch", "expected_snapshot"))
    if (name is None) == (number is None):
        names = [fill.name for fill in fills.all_fills(step.work)]
        raise UsageError(
            Advice("Name what to undo with either {} or {}.", Option("fill"), Option("batch")),
            f"The latest fill is {names[-1]}." if names else "",
            Advice("{} lists the fills.", Command("history")),
        )
    if (expected is None and name is None) or (expected is not None and not expected.strip().isdecimal()):
        raise UsageError(Advice("Give the table's current snapshot id as {}.", Option("expected-snapshot")), SEE_STATUS)
    catalog, how = step.catalog(), batch_undo.How(step.config["skip_changed"], step.config.get("mode"))
    common, count = (step.work, catalog, step.policy(catalog)), 0
    try:
        for journal, batch in (
            undo_fill(*common, name, expected and int(expected), step.reporter, how)
            if name
            else [
                batch_undo.undo(
                    *common, number or 0, int(expected or 0), step.config.get("prepare"), step.reporter, how
                )
            ]
        ):
            step.reporter.say(batch_undo.describe(journal, batch))
            count += 1
    finally:
        with suppress(FillError):
            yield from view.refresh(step, catalog.load())
    if not count:
        step.reporter.say(f"No batch of {name} is in the table, so there is nothing to undo.")


def _recorded(step: Step, verdicts: Verdicts, every: bool = False) -> Results:
    journals = {prepare_id: Journal(step.work, prepare_id).batches() for prepare_id, _ in verdicts}
    chosen = set(map(parse_batch_key, step.partitions)) if every else set()
    for (prepare_id, number), of_batch in verdicts.items():
        if (batch := journals[prepare_id].get(number)) and (of_batch or (prepare_id, number) in chosen):
            made = view.made(step, Journal(step.work, prepare_id), batch)
            step.graph.add_partitions(step.instance, BATCHES, [key := made.partition])
            yield made
            yield from (Checked(COMMITS, key, v if v.name in CHECKS else v.named("digest")) for v in of_batch)
