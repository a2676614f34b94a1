"""The audit, as a check of `batch_commits` and as a job over every committed batch."""

from collections.abc import Collection

import dagster as dg

from fill_assets import graph
from fill_assets.journal.journal import Journal, all_batches
from fill_assets.partitions import batch_key, parse_batch_key
from fill_assets.review.audit import audit
from fill_assets.write.assets import ASSET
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
    passed = []
    for journal, number, verdict in audit(work, catalog.load(), only):
        passed.append(verdict.passed)
        reporter.say(f"Batch {number} of {journal.prepare_id}: {verdict}")
        yield graph.check_event(ASSET, batch_key(journal.prepare_id, number), verdict)
    if not all(passed):
        raise Refused(f"{passed.count(False)} of {len(passed)} batches are not proven. Each one's result says why.")
    reporter.say(f"Audited {len(passed)} committed batches.")
