"""The audit, as a check of `batch_commits` and as a step over every committed batch."""

from typing import Any

import dagster as dg

from fill_assets.advice import SEE_STATUS, Advice, Command
from fill_assets.assets.graph import BATCHES, Graph
from fill_assets.assets.partitions import batch_key, parse_batch_key
from fill_assets.assets.step import Checked, Results, Step, run, with_totals
from fill_assets.assets.view import COMMITS
from fill_assets.engine.journal.journal import Journal, all_batches
from fill_assets.engine.prepare import fills
from fill_assets.engine.prepare.receipt import all_prepared
from fill_assets.engine.review.audit import audit
from fill_assets.errors import Refused


def audit_check(graph: Graph) -> dg.AssetsDefinition:
    about = "By the table's own history, read in DuckDB, only the planned cells changed."

    @dg.multi_asset_check(
        name=graph.named("batch_audit"),
        specs=graph.checks(COMMITS, graph.by(BATCHES), audit=about),
        can_subset=True,
        required_resource_keys=graph.resources,
    )
    def check(context: dg.AssetCheckExecutionContext) -> Any:
        yield from run(graph, context, lambda step: with_totals(step, audited(step)))

    return check


def audited(step: Step) -> Results:
    work, named = step.work, step.config.get("prepare")
    if named and not Journal(work, named).path.exists():
        raise Refused(f"There is no journal of a prepare {named} here.", SEE_STATUS)
    batches = fills.named(work, name).batches(work, None) if (name := step.config.get("fill")) else all_batches(work)
    every = {(journal.prepare_id, b.number) for journal, b in batches if named in (None, journal.prepare_id)}
    state, verdicts, latest = step.catalog().load(), [], list(all_prepared(work))[-1:]
    for journal, batch, verdict in audit(
        work, state, set(map(parse_batch_key, step.partitions)) or every, step.second_engine
    ):
        step.reporter.say(f"Batch {batch.number} of {fills.name_of(journal)}: {verdict}")
        yield Checked(COMMITS, batch_key(journal.prepare_id, batch.number), verdict)
        if batch.rolled_back != "commit" or journal.prepare_id in latest:  # A later prepare has taken its place.
            verdicts.append(verdict)
    if not verdicts:
        raise Refused(
            f"The audit proved nothing: no batch of this work directory stands committed in {state.name}.",
            Advice("Check the work directory and the table, or run {} first.", Command("write")),
        )
    wrong, unproven = (sum(not v.passed and v.conclusive == sure for v in verdicts) for sure in (True, False))
    if wrong or unproven:
        raise Refused(f"Of {len(verdicts)} batches, {wrong} are wrong and {unproven} could not be checked. See above.")
    step.reporter.say(f"Audited {len(verdicts)} committed batches.")
