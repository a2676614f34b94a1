"""Records each new snapshot of the table, and whether the prepare has survived it."""

import dagster as dg

from fill_assets.assets import graph
from fill_assets.assets.prepare import comments_table
from fill_assets.engine.journal.journal import Journal
from fill_assets.engine.journal.outcome import PREPARE_NOTE, note
from fill_assets.engine.prepare import checks, receipt
from resources.catalog.client import Catalog
from resources.errors import FillError
from resources.workdir import WorkDir


@dg.sensor(minimum_interval_seconds=120, default_status=dg.DefaultSensorStatus.RUNNING)
def table_snapshots(
    context: dg.SensorEvaluationContext, work: dg.ResourceParam[WorkDir], catalog: dg.ResourceParam[Catalog]
) -> dg.SensorResult | dg.SkipReason:
    """Observes the table, and fails the check snapshot_usable when the current prepare has gone stale."""
    try:
        state, prepared = catalog.load(), receipt.current(work)
        cursor = f"{state.uuid} {state.schema.schema_id} {state.snapshot_id}"
        if cursor == context.cursor or state.snapshot is None:
            return dg.SkipReason("The table has no new snapshot.")
        facts: dict[str, str | int] = {
            "snapshot": str(state.snapshot_id),
            "operation": state.snapshot.summary.operation.value if state.snapshot.summary else "unknown",
            "committed by": "the fill" if note(state.snapshot, PREPARE_NOTE) else "another writer",
            "dagster/row_count": state.row_count,
        }
        events: list[dg.AssetObservation | dg.AssetCheckEvaluation] = []
        if prepared:
            verdict = checks.snapshot_usable(prepared, Journal(work, prepared.receipt.prepare_id).batches(), state)
            facts["prepare"] = f"{prepared.receipt.prepare_id} is {'usable' if verdict.passed else 'stale'}"
            events.append(graph.check_event("fill", prepared.receipt.scope, verdict))
    except FillError as error:
        return dg.SkipReason(str(error))
    return dg.SensorResult(
        asset_events=[dg.AssetObservation(comments_table.key, metadata=facts), *events], cursor=cursor
    )
