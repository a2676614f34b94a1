"""Shows what the work directory holds as partitions, in an instance that has never seen it."""

import dagster as dg

from fill_assets.assets.partitions import on_disk
from resources.workdir import WorkDir


@dg.sensor(minimum_interval_seconds=15, default_status=dg.DefaultSensorStatus.RUNNING)
def partitions_on_disk(context: dg.SensorEvaluationContext, work: dg.ResourceParam[WorkDir]) -> dg.SensorResult:
    """Adds the chunks, profiles, scopes and batches found in the work directory."""
    requests = []
    for partitions, keys in on_disk(work).items():
        known = set(context.instance.get_dynamic_partitions(str(partitions.name)))
        if new := [key for key in keys if key not in known]:
            requests.append(partitions.build_add_request(new))
    return dg.SensorResult(dynamic_partitions_requests=requests)
