"""The audit, as a check of `batch_commits` and as a step over every committed batch."""

from collections import defaultdict
from collections.abc import Collection, Generator, Iterable
from dataclasses import replace
from typing import Any

import dagster as dg

from fill_assets.advice import SEE_STATUS, Advice, Command
from fill_assets.assets.graph import BATCHES, Graph
from fill_assets.assets.partitions import batch_keys, parse_batch_key
from fill_assets.assets.step import Checked, Results, Step, run, with_totals
from fill_assets.assets.view import COMMITS
from fill_assets.engine.audit.auditor import audit, unproven
from fill_assets.engine.verdict import Verdict
from fill_assets.errors import Refused
from fill_assets.iceberg.table_state import TableState
from fill_assets.state import fills
from fill_assets.state.audits import audited as audits_of
from fill_assets.state.journal import Journal, all_batches
from fill_assets.state.receipt import all_prepared
from fill_assets.state.states import Batch


def audit_check(graph: Graph) -> dg.AssetsDefinition:
    about = "By the table's own history, read in DuckDB, only the planned cells changed."

    @dg.multi_asset_check(
        name=graph.named("batch_audit"),
        specs=graph.checks(COMMITS, graph.by(BATCHES), audit=about),
        can_subset=True,
        required_resource_keys=graph.resources,
    )
    def check(context: dg.AssetCheckExecutionContext) -> Any:
        yield from run(graph, context, lambda step: with_totals(step, _checked(step)))

    return check


def audited(step: Step) -> Results:
    work, named = step.work, step.config.get("prepare")
    if named and not Journal(work, named).path.exists():
        raise Refused(f"There is no journal of a prepare {named} here.", SEE_STATUS)
    batches = fills.named(work, name).batches(work, None) if (name := step.config.get("fill")) else all_batches(work)
    chosen = [(journal, batch) for journal, batch in batches if named in (None, journal.prepare_id)]
    if not (verdicts := (yield from _audit_each_table(step, chosen))):
        raise Refused(
            "The audit proved nothing: no batch of this work directory stands committed in "
            f"{step.catalog().load().name}.",
            Advice("Check the work directory and the table, or run {} first.", Command("write")),
        )
    _require_passed(verdicts)
    step.reporter.say(f"Audited {len(verdicts)} committed batches.")


def newly_audited(step: Step) -> Results:
    """The current fill's batches that no audit has covered. One that cannot be audited is only a warning."""
    state = step.catalog().load()
    chosen = {
        (journal.prepare_id, batch.number)
        for journal, batch in fills.named(step.work, None).batches(step.work, state)
        if batch.can_be_undone and batch.last.snapshot_after not in audits_of(step.work, journal.prepare_id)
    }
    verdicts = yield from _audit(step, state, chosen)
    _require_passed([verdict for verdict in verdicts if verdict.conclusive])


def _checked(step: Step) -> Results:
    named = set(map(parse_batch_key, step.partitions))
    chosen = [(j, batch) for j, batch in all_batches(step.work) if not named or (j.prepare_id, batch.number) in named]
    _require_passed((yield from _audit_each_table(step, chosen)))


def _audit_each_table(step: Step, batches: list[tuple[Journal, Batch]]) -> Generator[Checked, None, list[Verdict]]:
    """Each batch is held against the table of its own prepare. A table that cannot be loaded proves nothing."""
    verdicts = []
    for of_table in _by_table(step, batches):
        prepare_id, _ = of_table[0]
        try:
            state = replace(step, config=step.config | {"prepare": prepare_id}).catalog().load()
        except Refused as error:
            step.reporter.say(error.advice)
            verdicts += [unproven("its table cannot be loaded", error.advice)] * len(of_table)
        else:
            verdicts += yield from _audit(step, state, set(of_table))
    return verdicts


def _by_table(step: Step, batches: list[tuple[Journal, Batch]]) -> Iterable[list[tuple[str, int]]]:
    """The committed batches of each table, or of the one that the settings name."""
    stated, tables = step.settings, defaultdict(list)
    places = {key: (made.receipt.catalog, made.receipt.table) for key, made in all_prepared(step.work).items()}
    for journal, batch in batches:
        catalog, table = places.get(journal.prepare_id, (None, None))
        is_meant = all(not a or not b or a == b for a, b in ((stated.catalog, catalog), (stated.table, table)))
        if batch.commit and is_meant:
            tables[catalog, table, batch.last.table_uuid].append((journal.prepare_id, batch.number))
    return tables.values()


def _audit(step: Step, state: TableState, only: Collection[tuple[str, int]]) -> Generator[Checked, None, list[Verdict]]:
    """Return the verdicts that count."""
    verdicts, keys = [], batch_keys(step)
    latest = [key for key, made in all_prepared(step.work).items() if made.receipt.table_uuid == state.uuid][-1:]
    for journal, batch, verdict in audit(step.work, state, only, step.second_engine, step.config.get("scheduler")):
        step.reporter.say(Advice("Batch {} of {}: {}", batch.number, fills.name_of(journal), verdict.advice))
        step.graph.add_partitions(step.instance, BATCHES, [key := keys.shown(journal, batch)])
        yield Checked(COMMITS, key, verdict)
        if batch.rolled_back != "commit" or journal.prepare_id in latest:  # A later prepare has taken its place.
            verdicts.append(verdict)
    return verdicts


def _require_passed(verdicts: list[Verdict]) -> None:
    wrong, unchecked = (sum(not v.passed and v.conclusive == sure for v in verdicts) for sure in (True, False))
    if wrong or unchecked:
        raise Refused(f"Of {len(verdicts)} batches, {wrong} are wrong and {unchecked} could not be checked. See above.")
