"""Plans a new manifest, then reads the keys that it added."""

from pathlib import Path

import dagster as dg

from fill_assets.assets import graph
from fill_assets.comments.read.chunks import chunks_of, last_shape
from fill_assets.comments.read.plan import plan_path
from fill_assets.comments.record.scope import Scope
from fill_assets.comments.record.shapes import CURRENT_SHAPE
from fill_assets.definitions import JOBS
from resources.settings import variable
from resources.workdir import WorkDir


@dg.sensor(jobs=[JOBS["plan"], JOBS["read"]], minimum_interval_seconds=60)
def new_manifest(context: dg.SensorEvaluationContext, work: dg.ResourceParam[WorkDir]) -> dg.RunRequest | dg.SkipReason:
    """Watches FILL_MANIFEST, or W/manifest.parquet. It starts stopped, since a first read is 76 GB."""
    manifest = Path(variable("FILL_MANIFEST") or work.manifest).expanduser().resolve()
    if not manifest.is_file():
        return dg.SkipReason(f"There is no {manifest}.")
    shape = last_shape(work) or CURRENT_SHAPE
    plan = plan_path(work, manifest, shape, Scope())
    if not plan.exists():
        config = {"ops": {"manifest_chunks": {"config": {"manifest": str(manifest)}}}}
        return dg.RunRequest(f"plan {plan.stem}", config, job_name="plan", partition_key=shape)
    unread = [chunk.name for chunk in chunks_of(work, shape) if chunk.plan == plan.stem and not chunk.part.exists()]
    if not unread:
        return dg.SkipReason("The manifest is planned and read.")
    tags = graph.covering(context.instance, graph.BY_CHUNK, unread)
    return dg.RunRequest(
        f"read {plan.stem}", {"ops": {"read_parts": {"config": {"shape": shape}}}}, tags, job_name="read"
    )
