"""Shows what the work directory holds as partitions, in an instance that has never seen it."""

import dagster as dg

from fill_assets.assets.graph import Graph
from fill_assets.assets.instance import fail_dead_runs
from fill_assets.assets.partitions import on_disk
from fill_assets.assets.step import Step


def partitions_on_disk(graph: Graph) -> dg.SensorDefinition:
    @dg.sensor(
        name=graph.named("partitions_on_disk"),
        minimum_interval_seconds=15,
        default_status=dg.DefaultSensorStatus.RUNNING,
        required_resource_keys=graph.resources,
    )
    def sensor(context: dg.SensorEvaluationContext) -> dg.SensorResult:
        """Adds the chunks, profiles, scopes and batches found in the work directory."""
        fail_dead_runs(context.instance)
        requests = []
        for partitions, keys in on_disk(Step(graph, context.instance, context.resources).work).items():
            known = set(context.instance.get_dynamic_partitions(graph.named(partitions)))
            if new := [key for key in keys if key not in known]:
                requests.append(graph.by(partitions).build_add_request(new))
        return dg.SensorResult(dynamic_partitions_requests=requests)

    return sensor
