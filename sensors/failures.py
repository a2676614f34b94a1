"""Gets the journals off this machine when a run fails."""

import dagster as dg

from fill_assets.assets.graph import Graph
from fill_assets.assets.step import Step
from fill_assets.comments.stage.transfer import fetched_prefix, prefix_of
from fill_assets.environment import variable
from fill_assets.state.journal_sync import push


def push_journals_on_failure(graph: Graph) -> dg.SensorDefinition:
    def evaluate(context: dg.RunStatusSensorContext) -> None:
        step = Step(graph, context.instance, context.resources)
        prefix = variable("FILL_STAGING_PREFIX") or fetched_prefix(step.work)
        if prefix and not step.work.sandbox():
            context.log.info(f"Pushed {push(step.resource('bucket').get(), step.work, prefix_of(prefix))} journals.")

    return dg.RunStatusSensorDefinition(
        graph.named("push_journals_on_failure"),
        dg.DagsterRunStatus.FAILURE,
        evaluate,
        description=(
            "Pushes to FILL_STAGING_PREFIX, or else to the prefix that `fetch` read from. A sandbox pushes nothing."
        ),
        monitor_all_code_locations=True,
        default_status=dg.DefaultSensorStatus.RUNNING,
        required_resource_keys=graph.resources,
    )
