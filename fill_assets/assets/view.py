"""Brings what the UI shows up to date with the work directory and the table. Each outcome is FillProgress's."""

from collections.abc import Iterator

import dagster as dg

from fill_assets.advice import Advice, Command
from fill_assets.assets.graph import BATCHES
from fill_assets.assets.partitions import batch_keys, on_disk
from fill_assets.assets.step import Checked, Made, Results, Step
from fill_assets.assets.ui_terms import in_the_ui
from fill_assets.engine.reconcile.recovery import batches_now
from fill_assets.engine.report.status import FillProgress, Judgement
from fill_assets.engine.verdict import Verdict
from fill_assets.iceberg.table_state import TableState
from fill_assets.request import BATCH_BYTES
from fill_assets.state import fills
from fill_assets.state.audits import audited
from fill_assets.state.build import COPIED, IN_STORE
from fill_assets.state.journal import Journal
from fill_assets.state.states import Batch

FILL, COMMITS = "fill", "batch_commits"
CURRENT, FILLABLE, AUDIT = "current", "fillable", "audit"
_WARN = dg.AssetCheckSeverity.WARN
_OUTDATED = ("never written", "stale", "undone", "rolled back", "failed")
_HISTORY = 10_000


def refresh(step: Step, state: TableState, budget: int | None = BATCH_BYTES) -> Results:
    """Record each verdict that differs from the one that Dagster has."""
    wanted, name = on_disk(step, budget), step.graph.named(BATCHES)
    for key in set(step.instance.get_dynamic_partitions(name)) - set(wanted[BATCHES]):
        step.instance.delete_dynamic_partition(name, key)
    for partitions, keys in wanted.items():
        step.graph.add_partitions(step.instance, partitions, keys)
    recorded = {asset: _recorded(step, asset, CURRENT) for asset in (FILL, COMMITS)}
    yield from _newly_undone(step, state, set(recorded[COMMITS]))
    for checked in (*of_fills(step, state), *of_batches(step, state)):
        last = recorded[checked.asset].get(checked.partition)
        if last is None or last.metadata["found"].value != checked.verdict.found:
            yield checked
    yield from _audits(step, state)


def judged(step: Step, fill: fills.Fill, state: TableState) -> Judgement:
    """A state of another table says nothing of this fill."""
    return FillProgress(step.work, fill, state if state.name == fill.last.receipt.table else None).judgement()


def of_fills(step: Step, state: TableState) -> Iterator[Checked]:
    """A scope stands for its latest fill."""
    every = sorted(fills.all_fills(step.work), key=lambda fill: (fill.last.is_current, fill.last.receipt.prepared_at))
    for scope, fill in {fill.last.receipt.scope: fill for fill in every}.items():
        outcome, summary, next_step = judged(step, fill, state)
        expected, found = "a fill that is in the table, or can still be written", f"{fill.name}. {summary}"
        remedy = Advice("To go on, launch {}.", next_step) if next_step else ""
        yield Checked(FILL, scope, Verdict(CURRENT, outcome not in _OUTDATED, expected, found, remedy), _WARN)


def of_batches(step: Step, state: TableState) -> Iterator[Checked]:
    """A batch holds for as long as it is in the table, whatever is prepared after it."""
    keys, expected = batch_keys(step), "that it is in the table"
    for journal, batch in batches_now(step.work, state):
        if batch.commit or batch.state == "stale":
            found = expected if batch.can_be_undone else f"that it is {batch.standing}, so the table lacks its values"
            remedy = Advice("To see what is left to fill, launch {}.", Command("status"))
            yield Checked(COMMITS, keys.shown(journal, batch), Verdict.compare(CURRENT, expected, found, remedy), _WARN)


def fillable(now: Judgement) -> Verdict:
    expected, remedy = "values that can be filled, or none that are left", "See fill_conflicts and fill_refusals."
    return Verdict(FILLABLE, now.outcome != "nothing can be filled", expected, now.summary, remedy)


def made(step: Step, journal: Journal, batch: Batch) -> Made:
    line = batch.last
    facts = {
        "fill": dg.MetadataValue.text(fills.name_of(journal)),
        "state": batch.state,
        "reason": line.reason and dg.MetadataValue.text(line.reason),
        "rows taken back" if line.undo else "rows changed": line.rows_changed,
        "rows skipped": line.skipped,
        "rows superseded": line.superseded,
        "snapshot": line.snapshot_after and str(line.snapshot_after),
        "parent snapshot": str(line.snapshot_before),
        "old files": len(line.files),
        "old files whose chunks were copied": sum(way in (COPIED, IN_STORE) for way in line.ways.values()),
        "new files": len(line.new_files),
    }
    stated = {name: value for name, value in facts.items() if value is not None}
    return Made(COMMITS, batch_keys(step).of(journal.prepare_id, batch.number), stated, batch.state == "verified")


def say_outcome(step: Step, state: TableState) -> None:
    """Of the current fill, as a run's last word."""
    outcome, summary, _ = judged(step, fills.named(step.work, None), state)
    if outcome == "nothing can be filled":
        step.events.flag(outcome)
        step.events.warn(summary)
    else:
        step.events.say(summary)


def say_what_is_left(step: Step) -> str:
    """For a run that ends well with the table not yet filled."""
    found = step.service.status()
    if not found.step:
        return found.summary
    launch = in_the_ui(step.graph)(Command("prepare") if found.step.name in ("plan", "read") else found.step)
    step.events.warn(left := f"The table is not filled yet. {found.summary} Launch {launch}, or run: {found.step}")
    return left


def _newly_undone(step: Step, state: TableState, known: set[str | None]) -> Results:
    """An asset's Overview shows its latest materialization, so an undo is one, of the key that is no longer listed."""
    keys = batch_keys(step)
    undone = [(j, b) for j, b in batches_now(step.work, state) if b.state == "undone" and keys.shown(j, b) not in known]
    fill_of = {prepare_id: fill for fill in fills.all_fills(step.work) for prepare_id in fill.prepare_ids}
    for journal, batch in sorted(undone, key=lambda pair: pair[1].last.sequence_after or 0):
        undo, fill = made(step, journal, batch), fill_of.get(journal.prepare_id)
        outcome = {"outcome": dg.MetadataValue.text(judged(step, fill, state).summary)} if fill else {}
        yield Made(COMMITS, keys.shown(journal, batch), outcome | undo.metadata, whole=False)
        yield Made(COMMITS, undo.partition, outcome | undo.metadata)


def _audits(step: Step, state: TableState) -> Results:
    """Without a result of its own, a new batch would seem to have passed the audit of the one before it."""
    keys, recorded = batch_keys(step), _recorded(step, COMMITS, AUDIT)
    for journal, batch in batches_now(step.work, state):
        if batch.commit and batch.standing == "verified":
            key = keys.shown(journal, batch)
            passed = audited(step.work, journal.prepare_id).get(batch.commit.snapshot_after or 0)
            if key not in recorded or recorded[key].passed != bool(passed):
                found = {None: "that it is not audited", True: "that it passed", False: "that it failed"}[passed]
                remedy = Advice("Launch {}.", Command("audit"))
                verdict = Verdict(AUDIT, bool(passed), "an audit that passed", found, remedy, passed is not None)
                yield Checked(COMMITS, key, verdict)


def _recorded(step: Step, asset: str, name: str) -> dict[str | None, dg.AssetCheckEvaluation]:
    """A check's latest result for each partition."""
    check = dg.AssetCheckKey(step.graph.key(asset), name)
    history = step.instance.event_log_storage.get_asset_check_execution_history(check, _HISTORY)
    return {r.partition: r.evaluation for r in reversed(history) if isinstance(r.evaluation, dg.AssetCheckEvaluation)}
