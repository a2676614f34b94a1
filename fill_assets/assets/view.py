"""Brings what the UI shows up to date with the work directory and the table, by the check `current`."""

from collections.abc import Iterator
from dataclasses import replace

import dagster as dg

from fill_assets.advice import Advice, Text
from fill_assets.assets.graph import BATCHES
from fill_assets.assets.partitions import batch_key, batch_keys, on_disk, shown_key
from fill_assets.assets.step import Checked, Results, Step
from fill_assets.assets.ui_terms import in_the_ui
from fill_assets.comments.review import status
from fill_assets.engine.journal.recovery import batches_now
from fill_assets.engine.journal.states import Batch
from fill_assets.engine.options import BATCH_BYTES
from fill_assets.engine.prepare import receipt
from fill_assets.engine.review.status import Standing, standing
from fill_assets.engine.verdict import Verdict
from fill_assets.lake.catalog.state import TableState

FILL, COMMITS = "fill", "batch_commits"
CURRENT = "current"
_WARN, _ERROR = dg.AssetCheckSeverity.WARN, dg.AssetCheckSeverity.ERROR
_HISTORY = 10_000


def refresh(step: Step, state: TableState, budget: int | None = BATCH_BYTES) -> Results:
    """Record each verdict that differs from the one that Dagster has."""
    wanted, name = batch_keys(step.work, budget), step.graph.named(BATCHES)
    for key in set(step.instance.get_dynamic_partitions(name)) - set(wanted):
        step.instance.delete_dynamic_partition(name, key)
    for partitions, keys in (on_disk(step.work) | {BATCHES: wanted}).items():
        step.graph.add_partitions(step.instance, partitions, keys)
    recorded = {asset: _recorded(step, asset) for asset in (FILL, COMMITS)}
    for checked in currency(step, state):
        if recorded[checked.asset].get(checked.partition) != checked.verdict.found:
            yield checked


def currency(step: Step, state: TableState) -> Iterator[Checked]:
    if (prepared := receipt.whole_current(step.work)) is None:
        return
    now, way_on = standing(step.work, state), prepared.receipt.way_on
    scopes = step.instance.get_materialized_partitions(step.graph.key(FILL)) | {prepared.receipt.scope}
    for scope in sorted(scopes):
        fault = _outdated(now, now.prepare_id if scope == now.scope else None)
        yield Checked(FILL, scope, _verdict(f"the current prepare, {now.prepare_id}", fault, way_on), _WARN)
    for journal, batch in batches_now(step.work, state):
        gone = _out_of_the_table(batch)
        verdict = _verdict("a batch of the current prepare", gone or _outdated(now, journal.prepare_id), way_on)
        for key in {batch_key(journal.prepare_id, batch.number), shown_key(journal, batch)}:
            if batch.commit or not verdict.passed:
                yield Checked(COMMITS, key, verdict, _ERROR if gone else _WARN)


def say_what_is_left(step: Step) -> str:
    """For a run that ends well with the table not yet filled."""
    found = status(step.work)
    if not found.step:
        return found.summary
    launch = in_the_ui(step.graph)(found.step)
    step.warn(left := f"The table is not filled yet. {found.summary} Launch {launch}, or run: {found.step}")
    return left


def _outdated(now: Standing, prepare_id: str | None) -> str | None:
    if prepare_id != now.prepare_id:
        return "that it is outdated: a later prepare has taken its place"
    return (
        f"that it is outdated: its prepare is {now.outcome}"
        if now.outcome in ("stale", "undone", "rolled back")
        else None
    )


def _out_of_the_table(batch: Batch) -> str | None:
    gone = batch.standing in ("undone", "rolled back", "stale")
    return f"that it is {batch.standing}, so its values are not in the table" if gone else None


def _verdict(expected: str, fault: str | None, way_on: Text) -> Verdict:
    return replace(
        Verdict.compare(CURRENT, expected, fault or expected, ""), remedy=Advice("To fill what is left: {}", way_on)
    )


def _recorded(step: Step, asset: str) -> dict[str | None, object]:
    check = dg.AssetCheckKey(step.graph.key(asset), CURRENT)
    history = step.instance.event_log_storage.get_asset_check_execution_history(check, _HISTORY)
    made = (record for record in reversed(history) if isinstance(record.evaluation, dg.AssetCheckEvaluation))
    return {record.partition: record.evaluation and record.evaluation.metadata["found"].value for record in made}
