"""The sensors that any table needs. Neither starts a write."""

import dagster as dg

from fill_assets.assets.graph import Graph
from fill_assets.assets.instance import fail_dead_runs
from fill_assets.assets.jobs import jobs
from fill_assets.assets.partitions import wanted
from fill_assets.assets.step import Step
from fill_assets.assets.view import OUTDATED
from fill_assets.engine.report.status import standing
from fill_assets.errors import FillError
from fill_assets.state import receipt
from fill_assets.state.outcome import PREPARE_PROPERTY, summary_property


def partitions_on_disk(graph: Graph) -> dg.SensorDefinition:
    @dg.sensor(
        name=graph.named("partitions_on_disk"),
        minimum_interval_seconds=15,
        default_status=dg.DefaultSensorStatus.RUNNING,
        required_resource_keys=graph.resources,
    )
    def sensor(context: dg.SensorEvaluationContext) -> dg.SensorResult:
        """Adds the chunks, profiles, scopes and batches found in the work directory."""
        step = Step(graph, context.instance, context.resources)
        fail_dead_runs(context.instance, step.work.dagster_home)
        requests = []
        for partitions, keys in wanted(step, step.service.table_if_possible()).items():
            known = set(context.instance.get_dynamic_partitions(graph.named(partitions)))
            if new := [key for key in keys if key not in known]:
                requests.append(graph.by(partitions).build_add_request(new))
        return dg.SensorResult(dynamic_partitions_requests=requests)

    return sensor


def table_snapshots(graph: Graph) -> dg.SensorDefinition:
    @dg.sensor(
        name=graph.named("table_snapshots"),
        job=jobs(graph)["refresh"],
        minimum_interval_seconds=60,
        default_status=dg.DefaultSensorStatus.RUNNING,
        required_resource_keys=graph.resources,
    )
    def sensor(context: dg.SensorEvaluationContext) -> dg.SensorResult | dg.SkipReason:
        """Observes the table, and starts the job refresh when the prepare is outdated. Dagster can store only one
        result of a check outside a run, so the sensor records none itself.
        """
        step = Step(graph, context.instance, context.resources)
        try:
            state = step.service.table()
            now = standing(step.work, state) if receipt.whole_current(step.work) else None
        except FillError as error:
            return dg.SkipReason(str(error))
        cursor = f"{state.uuid} {state.schema.schema_id} {state.snapshot_id}"
        if cursor == context.cursor or state.snapshot is None:
            return dg.SkipReason("The table has no new snapshot.")
        facts: dict[str, str | int] = {
            "snapshot": str(state.snapshot_id),
            "operation": state.snapshot.summary.operation.value if state.snapshot.summary else "unknown",
            "committed by": "the fill" if summary_property(state.snapshot, PREPARE_PROPERTY) else "another writer",
            **({"prepare": f"{now.prepare_id} is {now.outcome}"} if now else {}),
        }
        if not state.deletes.has_upserts:  # Counting would then read the keys of the whole table, at each tick.
            facts["dagster/row_count"] = state.row_count
        outdated = now and now.outcome in OUTDATED
        return dg.SensorResult(
            run_requests=[dg.RunRequest()] if outdated else [],
            asset_events=[dg.AssetObservation(graph.key(graph.table), metadata=facts)],
            cursor=cursor,
        )

    return sensor
