"""Gets the journals off this machine when a run fails."""

import dagster as dg

from fill_assets.comments.runner.exchange import push
from fill_assets.comments.stage.transfer import fetched_prefix, prefix_of
from resources.bucket import Bucket
from resources.settings import variable
from resources.workdir import WorkDir


@dg.run_failure_sensor(monitor_all_code_locations=True, default_status=dg.DefaultSensorStatus.RUNNING)
def push_journals_on_failure(
    context: dg.RunFailureSensorContext, work: dg.ResourceParam[WorkDir], bucket: dg.ResourceParam[Bucket]
) -> None:
    """Pushes to FILL_STAGING_PREFIX, or else to the prefix that `fetch` read from. A sandbox pushes nothing."""
    prefix = variable("FILL_STAGING_PREFIX") or fetched_prefix(work)
    if prefix and not work.sandbox():
        context.log.info(f"Pushed {push(bucket, work, prefix_of(prefix))} journals.")
