"""`batch_commits` and its checks."""

from collections.abc import Collection

import dagster as dg

from fill_assets.assets import config, view
from fill_assets.assets.graph import BATCHES, Graph
from fill_assets.assets.partitions import journaled, parse_batch_key
from fill_assets.assets.step import Checked, Results, Step, checked_asset
from fill_assets.assets.view import COMMITS
from fill_assets.engine.commit.fill_writer import Selection
from fill_assets.engine.reconcile.recovery import check_again
from fill_assets.engine.report.result import FillResult
from fill_assets.errors import Refused
from fill_assets.request import AuditOptions, WriteOptions
from fill_assets.state.journal import Journal
from fill_assets.state.journal_sync import kept_in
from fill_assets.state.receipt import require_current

CHECKS = {
    "snapshot": "The commit is the one child of the checked snapshot, with exactly the batch's files.",
    "count": "The commit adds as many live rows as it removes, and changes as many as were planned.",
    "digest": "The new rows equal the old ones with the changes applied, on every column.",
    view.CURRENT: "The batch is in the table: it has been neither undone nor rolled back.",
    view.AUDIT: "By the table's own history, read in DuckDB, only the planned cells changed.",
}
_PREFIX = "Pre-images that are not here are confirmed under this prefix of the bucket."
WRITE_CONFIG = config.schema_of(WriteOptions, audit=True) | {
    "staging_prefix": dg.Field(str, is_required=False, description=_PREFIX)
}
_JOURNAL_COLUMNS = {
    "batch": "int",
    "state": "string",
    "files": "list<string>",
    **dict.fromkeys(("snapshot_before", "snapshot_after", "rows_changed", "superseded"), "long"),
}


def commits_asset(graph: Graph) -> dg.AssetsDefinition:
    about = "Commits to the table: one batch of a prepare, built, verified and committed as one snapshot."
    spec = graph.spec(COMMITS, about, "commits", graph.by(BATCHES), _JOURNAL_COLUMNS, kind="iceberg")
    checks = graph.checks(COMMITS, graph.by(BATCHES), **CHECKS)
    options = {"config_schema": WRITE_CONFIG, "backfill_policy": dg.BackfillPolicy.single_run(), "pool": graph.commits}
    return checked_asset(graph, spec, _materialized, _checked_again, check_specs=checks, **options)


def _materialized(step: Step) -> Results:
    return view.after(step, lambda: _write_chosen(step))


def _write_chosen(step: Step) -> FillResult:
    journal = Journal(step.work, require_current(step.work).receipt.prepare_id)
    numbers = [n for prepare_id, n in map(parse_batch_key, step.partitions) if prepare_id == journal.prepare_id]
    if not numbers:
        raise Refused(f"These batches are of an earlier prepare. Choose those of {journal.prepare_id}.")
    result = write(step, numbers)
    if unknown := [n for n in numbers if n not in journal.batches()]:
        raise Refused(f"With this batch_bytes the prepare has no batch {unknown[0]}. Its files are in the others.")
    return result


def write(step: Step, only: Collection[int] | None = None) -> FillResult:
    prefix = step.config.get("staging_prefix")
    kept_elsewhere = kept_in(step.resource("bucket").get(), step.work, prefix) if prefix else None
    return step.service.write(step.options(WriteOptions), Selection(None, only, kept_elsewhere))


def _checked_again(step: Step) -> Results:
    """Read the chosen batches again, or else all that are in the table."""
    assert step.context is not None
    state, selected = step.service.table(), {key.name for key in step.context.selected_asset_check_keys}
    chosen = {
        key: (journal, batch)
        for key, (journal, batch) in journaled(step.work, state).items()
        if batch.can_be_undone and (not step.partitions or key in step.partitions)
    }
    for key, (journal, batch) in chosen.items():
        if selected - {view.AUDIT, view.CURRENT}:
            yield from (Checked(COMMITS, key, verdict) for verdict in check_again(journal, batch, state))
        yield view.in_the_table(key, batch)
    if not (chosen and view.AUDIT in selected):
        return
    try:
        step.service.audit(AuditOptions(), list(chosen.values()))
    finally:
        for key, (journal, batch) in chosen.items():
            verdicts = step.service.verdicts.get((journal.prepare_id, batch.number), [])
            yield from (Checked(COMMITS, key, verdict) for verdict in verdicts)
