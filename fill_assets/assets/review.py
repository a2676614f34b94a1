"""The audit, as a check of `batch_commits` and as a step over every committed batch."""

from typing import Any

import dagster as dg

from fill_assets.assets.graph import BATCHES, Graph
from fill_assets.assets.partitions import batch_keys, parse_batch_key
from fill_assets.assets.step import Checked, Results, Step, run, with_totals
from fill_assets.assets.view import COMMITS
from fill_assets.request import AuditOptions
from fill_assets.state.journal import all_batches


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


def _checked(step: Step) -> Results:
    named = set(map(parse_batch_key, step.partitions))
    chosen = [(j, batch) for j, batch in all_batches(step.work) if not named or (j.prepare_id, batch.number) in named]
    if not any(batch.commit and batch.state != "undone" for _, batch in chosen):
        return
    try:
        step.service.audit(AuditOptions(), chosen)
    finally:
        keys = batch_keys(step)
        for journal, batch in chosen:
            for verdict in step.service.verdicts.get((journal.prepare_id, batch.number), ()):
                yield Checked(COMMITS, keys.shown(journal, batch), verdict)
