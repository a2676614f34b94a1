"""Plans a new manifest, then reads the keys that it added, for as many runs as that takes."""

from pathlib import Path

import dagster as dg

from fill_assets.assets.archive import PARTS, PLAN
from fill_assets.assets.graph import CHUNKS, Graph
from fill_assets.assets.jobs import jobs
from fill_assets.assets.step import Step
from fill_assets.assets.ui_terms import sentences
from fill_assets.comments.read.chunks import chunks_of, last_shape, unchosen
from fill_assets.comments.read.plan import plan_path
from fill_assets.comments.record.scope import PlanScope
from fill_assets.comments.record.shapes import CURRENT_SHAPE
from fill_assets.environment import variable

_READ_OF = "fill-comment-fields/plan"


def new_manifest(graph: Graph) -> dg.SensorDefinition:
    @dg.sensor(
        name=graph.named("new_manifest"),
        jobs=[jobs(graph)[name] for name in ("plan", "read")],
        minimum_interval_seconds=60,
        required_resource_keys=graph.resources,
    )
    def sensor(context: dg.SensorEvaluationContext) -> dg.RunRequest | dg.SkipReason:
        """Watches FILL_MANIFEST, or W/manifest.parquet. It starts stopped, since a first read is 76 GB."""
        work = Step(graph, context.instance, context.resources).work
        manifest = Path(variable("FILL_MANIFEST") or work.manifest).expanduser().resolve()
        if not manifest.is_file():
            return dg.SkipReason(f"There is no {manifest}.")
        if question := unchosen(work):
            return dg.SkipReason(sentences(question, graph))
        shape = last_shape(work) or CURRENT_SHAPE
        plan = plan_path(work, manifest, shape, PlanScope())
        if not plan.exists():
            config = {"ops": {graph.named(PLAN): {"config": {"manifest": str(manifest)}}}}
            return dg.RunRequest(f"plan {plan.stem}", config, job_name=graph.named("plan"), partition_key=shape)
        unread = [chunk.name for chunk in chunks_of(work, shape) if chunk.plan == plan.stem and not chunk.part.exists()]
        earlier = context.instance.get_runs(dg.RunsFilter(tags={_READ_OF: plan.stem}))
        if not unread or not all(run.is_finished for run in earlier):
            return dg.SkipReason("A read is at work." if unread else "The manifest is planned and read.")
        tags = graph.covering(context.instance, CHUNKS, unread) | {_READ_OF: plan.stem}
        config = {"ops": {graph.named(PARTS): {"config": {"shape": shape}}}}
        return dg.RunRequest(f"read {plan.stem}, run {len(earlier) + 1}", config, tags, job_name=graph.named("read"))

    return sensor
