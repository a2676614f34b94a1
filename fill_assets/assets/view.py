"""Derives Dagster's partitions, materializations and check results from the work directory and the table."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import dagster as dg
import pyarrow.parquet as pq

from fill_assets.advice import Advice, Command
from fill_assets.assets import partitions
from fill_assets.assets.graph import BATCHES
from fill_assets.assets.layout import as_metadata, column_schema, shortened
from fill_assets.assets.recorded import Recorded
from fill_assets.assets.step import Checked, Made, Results, Step
from fill_assets.assets.ui_terms import in_the_ui
from fill_assets.engine.build.staleness import Stale
from fill_assets.engine.commit.branches import previews
from fill_assets.engine.commit.fill_writer import MoreBatches
from fill_assets.engine.prepare import checks
from fill_assets.engine.reconcile.recovery import check_again
from fill_assets.engine.report import review
from fill_assets.engine.report.result import Audit, FillResult, Undo, as_data
from fill_assets.engine.report.status import Standing, standing
from fill_assets.engine.verdict import Verdict
from fill_assets.errors import FillError
from fill_assets.iceberg.table_state import TableState
from fill_assets.request import BuildOptions
from fill_assets.state import fills, receipt
from fill_assets.state.audits import audited
from fill_assets.state.build import COPIED, IN_STORE
from fill_assets.state.journal import Journal, journals
from fill_assets.state.receipt import Prepared
from fill_assets.state.states import Batch

FILL, COMMITS = "fill", "batch_commits"
FILL_ASSETS = (FILL, "fill_files", "fill_conflicts", "fill_refusals")
CURRENT, AUDIT = "current", "audit"
OUTDATED = ("stale", "undone", "rolled back")
_OF_A_PREPARE = ("digest", "counts_add_up", "no_drift", "snapshot_usable", "fillable")
_OF_A_COMMIT = ("snapshot", "count", "digest")
_NOTHING_FILLABLE = "nothing can be filled"
_WARN = dg.AssetCheckSeverity.WARN
_text = dg.MetadataValue.text


def after(step: Step, command: Callable[[], FillResult | Audit | Undo | None]) -> Results:
    """Run a command of the service, and then bring the view up to date, however the command ended."""
    try:
        result = command()
    except (Exception, KeyboardInterrupt, dg.DagsterExecutionInterruptedError) as error:
        if isinstance(error, MoreBatches | Stale):  # Some batches may have been committed.
            step.reporter.result(lambda: as_data(step.service.result()))
        yield from _derived_if_possible(step, rehash=True)
        raise
    if result:
        step.reporter.result(lambda: as_data(result))
    yield from _derived_if_possible(step, rehash=False)


def _derived_if_possible(step: Step, rehash: bool) -> Results:
    """A view that cannot be derived must not change how the command ended."""
    try:
        yield from derive(step, rehash)
    except FillError as error:
        step.events.warn(Advice("The UI may be out of date. Launch {}. {}", Command("status"), error.advice))


def derive(step: Step, rehash: bool = False) -> Results:
    """Record whatever Dagster lacks or has wrong. With `rehash`, the current prepare's file is checked again."""
    has_a_fill = bool(receipt.whole_current(step.work) or journals(step.work))
    state = step.service.table() if has_a_fill else None
    wanted, batches = partitions.wanted(step, state), step.graph.named(BATCHES)
    for key in set(step.instance.get_dynamic_partitions(batches)) - set(wanted[BATCHES]):
        step.instance.delete_dynamic_partition(batches, key)
    for name, keys in wanted.items():
        step.graph.add_partitions(step.instance, name, keys)
    if step.graph.archive:
        from fill_assets.assets import archive

        yield from archive.derive(step)
    if state:
        yield from _scopes(step, state, rehash)
        yield from _batches(step, state, set(wanted[BATCHES]))


def _scopes(step: Step, state: TableState, rehash: bool) -> Results:
    """A scope shows its latest prepare. The current one comes last, since the Overview shows the latest event."""
    recorded, current = Recorded(step, FILL), receipt.whole_current(step.work)
    is_displaced = False
    for key, prepared in latest_by_scope(step).items():
        now, is_current = standing_of(step, prepared, state), prepared == current
        can_be_read = is_current and (rehash or (prepared.folder / receipt.FILL).exists())  # Or it must be downloaded.
        is_outdated = (is_current and is_displaced) or (can_be_read and recorded.fact(key, "path") is None)
        if is_outdated or recorded.fact(key, "prepare") != prepared.receipt.prepare_id:
            is_displaced = True
            yield from map(recorded.adding, _prepare_made(step, key, prepared, state if can_be_read else None))
        facts = _outcome(prepared, now, state)
        if recorded.observed(key) != facts:
            yield Made(FILL, key, {name: _text(fact) for name, fact in facts.items()}, whole=False)
        if is_current:
            reads_the_file = can_be_read and (rehash or recorded.lacks(key, "digest", "counts_add_up"))
            yield from recorded.changed(checks_of_current(step, now, state, reads_the_file))
            _announce(step, now)
        else:
            shown = {name: recorded.result(key, name) for name in _OF_A_PREPARE}
            moot = [name for name, result in shown.items() if result is None or not result.passed]
            yield from recorded.changed(checks_of_earlier(key, now, moot))


def latest_by_scope(step: Step) -> dict[str, Prepared]:
    current = receipt.whole_current(step.work)
    latest = {partitions.scope_key(made.receipt): made for made in receipt.all_prepared(step.work).values()}
    if current:
        latest.pop(key := partitions.scope_key(current.receipt), None)
        latest[key] = current
    return latest


def standing_of(step: Step, prepared: Prepared, state: TableState) -> Standing:
    """A state of another table says nothing of this fill."""
    name = None if prepared.is_current else prepared.receipt.fill_name
    return standing(step.work, state if state.name == prepared.receipt.table else None, name)


def _prepare_made(step: Step, key: str, prepared: Prepared, state: TableState | None) -> list[Made]:
    """Given the table, it has the review too. The files of an earlier prepare may be gone."""
    made, reviews = prepared.receipt, {}
    if state and checks.digest_matches(prepared, recall=True).passed:
        reviews = _reviews(step, prepared, state)
    results = []
    for asset in FILL_ASSETS:
        facts = {
            "prepare": made.prepare_id,
            "snapshot": str(made.snapshot),
            "source": _text(made.reads if asset == "fill_files" else shortened(made.reads)),
            **({"profile": made.profile} if made.profile else {}),
        }
        metadata = {"fill": _text(made.fill_name)} | reviews.get(asset, {}) | facts
        results.append(Made(asset, key, metadata, version=made.prepare_id))
    return results


def _reviews(step: Step, prepared: Prepared, state: TableState) -> dict[str, dict[str, Any]]:
    shown = review.of_prepare(prepared, state, step.options(BuildOptions))
    sections = shown.changes, [shown.batches], [shown.conflicts], [shown.refusals]
    reviews = {}
    for asset, of_asset in zip(FILL_ASSETS, sections, strict=True):
        path = prepared.file(f"{asset.removeprefix('fill_')}.parquet")
        file = pq.ParquetFile(path)
        facts = {
            "dagster/row_count": file.metadata.num_rows,
            "path": dg.MetadataValue.path(path.relative_to(step.work.root)),
        }
        reviews[asset] = as_metadata(of_asset) | facts | column_schema(file.schema_arrow)
    return reviews


def _outcome(prepared: Prepared, now: Standing, state: TableState) -> dict[str, str]:
    """What changes after a prepare is made. It is an observation, which the next one replaces."""
    facts = {"outcome": now.summary}
    for preview in previews(state, prepared.receipt.prepare_id):
        facts |= {"branch": preview.branch, **preview.queries}
    return facts


def _announce(step: Step, now: Standing) -> None:
    step.events.tag("fill", str(now.fill))
    if now.outcome == _NOTHING_FILLABLE:
        step.events.tag("warning", now.outcome)
        step.events.warn(now.summary)
    else:
        step.events.say(now.summary)


def checks_of_current(step: Step, now: Standing, state: TableState, reads_the_file: bool) -> list[Checked]:
    prepared = receipt.require_current(step.work)
    key, verdicts = partitions.scope_key(prepared.receipt), []
    if reads_the_file:
        verdicts.append(checks.digest_matches(prepared))
        if verdicts[0].passed:
            verdicts.append(checks.counts_add_up(prepared))
    if all(verdict.passed for verdict in verdicts[:1]):
        batches = Journal(step.work, prepared.receipt.prepare_id).batches()
        verdicts.append(checks.snapshot_usable(prepared, batches, state))
    verdicts.append(checks.no_drift(prepared))
    fillable = Verdict(
        "fillable",
        now.outcome != _NOTHING_FILLABLE,
        "values that can be filled, or none that are left",
        now.summary if now.outcome == _NOTHING_FILLABLE else "that conflicts and refusals do not stop the fill",
        "See fill_conflicts and fill_refusals.",
    )
    current = _current(now, now.outcome not in (*OUTDATED, "failed"))
    warnings = [Checked(FILL, key, verdict, _WARN) for verdict in (fillable, current)]
    return [Checked(FILL, key, verdict) for verdict in verdicts] + warnings


def checks_of_earlier(key: str, now: Standing, names: list[str]) -> list[Checked]:
    """A prepare that another has replaced will not be written. It matters only if it left a faulty batch."""
    moot = "nothing to check, since a later prepare has taken its place"
    results = [Checked(FILL, key, Verdict.compare(name, moot, moot, "")) for name in names]
    return [*results, Checked(FILL, key, _current(now, now.outcome != "failed"), _WARN)]


def _current(now: Standing, passed: bool) -> Verdict:
    remedy = Advice("To go on, launch {}.", now.step) if now.step else ""
    return Verdict(CURRENT, passed, "a fill that needs no repair", f"{now.fill}. {now.summary}", remedy)


def _batches(step: Step, state: TableState, listed: set[str]) -> Results:
    recorded = Recorded(step, COMMITS)
    for key, (journal, batch) in partitions.journaled(step.work, state).items():
        if key in listed:
            yield from _listed_batch(step, recorded, state, key, (journal, batch))
        elif batch.commit and (news := list(recorded.changed([in_the_table(key, batch)]))):
            # Dagster cannot take a materialization back. This one replaces it on the Overview.
            yield _batch_made(key, journal, batch)
            yield from news


def _listed_batch(step: Step, recorded: Recorded, state: TableState, key: str, pair: tuple[Journal, Batch]) -> Results:
    journal, batch = pair
    fresh = step.service.verdicts.get((journal.prepare_id, batch.number), [])
    is_sound = batch.can_be_undone and batch.state != "failed"
    was_taken_back = (last := recorded.result(key, CURRENT)) is not None and not last.passed
    if is_sound and (key not in recorded.materialized or was_taken_back):
        yield recorded.adding(_batch_made(key, journal, batch))
    verdicts = [v if v.name in _OF_A_COMMIT else replace(v, name="digest") for v in fresh if v.name != AUDIT]
    if not verdicts and recorded.lacks(key, "digest"):
        verdicts = _as_journaled(journal, batch, state)
    yield from (Checked(COMMITS, key, verdict) for verdict in verdicts)
    if batch.commit:
        yield from recorded.changed([in_the_table(key, batch)])
    if audits := [verdict for verdict in fresh if verdict.name == AUDIT]:
        yield Checked(COMMITS, key, audits[-1])
    elif is_sound:
        verdict, last = _audit_on_record(journal, batch), recorded.result(key, AUDIT)
        if last is None or (verdict.conclusive and last.passed != verdict.passed):
            yield Checked(COMMITS, key, verdict)


def _as_journaled(journal: Journal, batch: Batch, state: TableState) -> list[Verdict]:
    """The verdicts on a batch that this run did not write. A verified one is not read again."""
    if batch.state == "verified":
        found = "that it passed when the batch was committed, as the journal records"
        return [Verdict(name, True, "a verified commit", found, "") for name in _OF_A_COMMIT]
    if batch.commit:
        return check_again(journal, batch, state)
    if batch.state == "failed":
        remedy = Advice("Launch {}.", Command.of("write", clear_failure=True))
        return [Verdict("digest", False, "a verified build", str(batch.last.reason), remedy)]
    return []


def _audit_on_record(journal: Journal, batch: Batch) -> Verdict:
    """Without a result of its own, a new batch would seem to have passed the audit of the one before it."""
    assert batch.commit is not None
    passed = audited(journal.work, journal.prepare_id).get(batch.commit.snapshot_after or 0)
    found = {None: "that it is not audited", True: "that it passed", False: "that it failed"}[passed]
    remedy = Advice("Launch {}.", Command("audit"))
    return Verdict(AUDIT, bool(passed), "an audit that passed", found, remedy, conclusive=passed is not None)


def in_the_table(key: str, batch: Batch) -> Checked:
    expected = "that it is in the table"
    found = expected if batch.can_be_undone else f"that it is {batch.standing}, so the table lacks its values"
    remedy = Advice("To see what is left to fill, launch {}.", Command("status"))
    return Checked(COMMITS, key, Verdict.compare(CURRENT, expected, found, remedy), _WARN)


def _batch_made(key: str, journal: Journal, batch: Batch) -> Made:
    line = batch.last
    facts = {
        "fill": _text(fills.name_of(journal)),
        "state": batch.standing,
        "reason": line.reason and _text(line.reason),
        "rows taken back" if line.undo else "rows changed": line.rows_changed,
        "rows skipped": line.skipped,
        "rows superseded": line.superseded,
        "snapshot": line.snapshot_after and str(line.snapshot_after),
        "parent snapshot": str(line.snapshot_before),
        "old files": len(line.files_kept),
        "old files whose chunks were copied": sum(way in (COPIED, IN_STORE) for way in line.ways.values()),
        "new files": len(line.new_files),
    }
    return Made(COMMITS, key, {name: value for name, value in facts.items() if value is not None})


def say_what_is_left(step: Step) -> str:
    """For a run that ends well with the table not yet filled."""
    found = step.service.status()
    if not found.step:
        return found.summary
    launch = in_the_ui(step.graph)(Command("prepare") if found.step.name in ("plan", "read") else found.step)
    left = f"The table is not filled yet. {found.summary} Launch {launch}, or run: {found.step}"
    step.events.warn(left)
    return left
