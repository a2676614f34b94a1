"""The audit, as a check of `batch_commits` and as a job over every committed batch."""

from collections.abc import Collection

import dagster as dg

from fill_assets.assets import graph
from fill_assets.assets.partitions import batch_key, parse_batch_key
from fill_assets.assets.write import ASSET
from fill_assets.engine.journal.journal import Journal, all_batches
from fill_assets.engine.prepare.receipt import all_prepared
from fill_assets.engine.review.audit import audit
from resources.catalog.client import Catalog
from resources.errors import Refused
from resources.reporter import Reporter
from resources.workdir import WorkDir


@dg.multi_asset_check(
    specs=graph.check_specs(
        ASSET, graph.BY_BATCH, audit="By the table's own history, read in DuckDB, only the planned cells changed."
    ),
    can_subset=True,
)
@graph.reported
def batch_audit(
    context: dg.AssetCheckExecutionContext,
    work: dg.ResourceParam[WorkDir],
    catalog: dg.ResourceParam[Catalog],
    reporter: dg.ResourceParam[Reporter],
) -> graph.Events:
    yield from _audited(work, catalog, reporter, set(map(parse_batch_key, context.op_execution_context.partition_keys)))


class AuditConfig(dg.Config):
    prepare: str | None = None


@dg.op(out={})
@graph.reported
def audit_batches(
    config: AuditConfig,
    work: dg.ResourceParam[WorkDir],
    catalog: dg.ResourceParam[Catalog],
    reporter: dg.ResourceParam[Reporter],
) -> graph.Events:
    """Audits every batch that is committed and not undone."""
    chosen = [(journal.prepare_id, batch.number) for journal, batch in all_batches(work)]
    if config.prepare and not Journal(work, config.prepare).path.exists():
        raise Refused(f"There is no journal of a prepare {config.prepare} here. See `fill-comment-fields status`.")
    yield from _audited(work, catalog, reporter, [batch for batch in chosen if config.prepare in (None, batch[0])])


def _audited(work: WorkDir, catalog: Catalog, reporter: Reporter, only: Collection[tuple[str, int]]) -> graph.Events:
    state, verdicts, latest = catalog.load(), [], list(all_prepared(work))[-1:]
    for journal, batch, verdict in audit(work, state, only):
        reporter.say(f"Batch {batch.number} of {journal.prepare_id}: {verdict}")
        yield graph.check_event(ASSET, batch_key(journal.prepare_id, batch.number), verdict)
        if batch.rolled_back != "commit" or journal.prepare_id in latest:  # A later prepare has taken its place.
            verdicts.append(verdict)
    if not verdicts:
        raise Refused(
            f"The audit proved nothing: no batch of this work directory stands committed in {state.name}. "
            "Check --workdir and --table, or run `write` first."
        )
    wrong, unproven = (sum(not v.passed and v.conclusive == sure for v in verdicts) for sure in (True, False))
    if wrong or unproven:
        raise Refused(f"Of {len(verdicts)} batches, {wrong} are wrong and {unproven} could not be checked. See above.")
    reporter.say(f"Audited {len(verdicts)} committed batches.")
