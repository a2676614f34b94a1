"""`manifest_chunks` and `read_parts`."""

from pathlib import Path

import dagster as dg

from fill_assets.assets import graph
from fill_assets.comments.read import reader
from fill_assets.comments.read.chunks import Chunk, chunks_of
from fill_assets.comments.read.plan import PLAN_SCHEMA, plan
from fill_assets.comments.record.copy import PART_SCHEMA
from fill_assets.comments.record.profile import BUILT_IN
from fill_assets.comments.record.scope import Scope
from fill_assets.engine import options
from fill_assets.engine.sections import SAMPLE_ROWS, Section
from resources.archive import Archive
from resources.errors import Refused
from resources.reporter import Reporter
from resources.workdir import WorkDir


class PlanConfig(dg.Config):
    manifest: str | None = None
    docket: str | None = None
    agency: str | None = None


class ReadConfig(dg.Config):
    shard: int = 0
    shards: int = 1
    shape: str | None = None
    max_rss_mb: int = options.MAX_RSS_MB
    min_free_gb: float = options.MIN_FREE_GB
    scheduler: str | None = None


@dg.asset(
    partitions_def=graph.BY_SHAPE,
    metadata=graph.column_schema(PLAN_SCHEMA),
    check_specs=graph.check_specs(
        "manifest_chunks", graph.BY_SHAPE, planned_once="Each comment key of the manifest is in exactly one chunk."
    ),
)
@graph.reported
def manifest_chunks(
    context: dg.AssetExecutionContext,
    config: PlanConfig,
    work: dg.ResourceParam[WorkDir],
    archive: dg.ResourceParam[Archive],
    reporter: dg.ResourceParam[Reporter],
) -> graph.Events:
    """The manifest's comment keys, cut into chunks per agency. A newer manifest adds only its new keys."""
    manifest = Path(config.manifest).expanduser() if config.manifest else None
    planned = plan(work, archive, manifest, context.partition_key, Scope.of(config.docket, config.agency))
    chunks = chunks_of(work, context.partition_key)
    graph.add_partitions(context.instance, graph.BY_CHUNK, (chunk.name for chunk in chunks))
    graph.add_partitions(context.instance, graph.BY_PROFILE, BUILT_IN)
    graph.add_partitions(context.instance, graph.BY_SCOPE, [Scope().key])
    reporter.say(f"Planned {planned.new_keys:,} new keys; shape {context.partition_key} has {len(chunks):,} chunks.")
    if planned.markers:
        reporter.say(f"{planned.markers:,} _UNAVAILABLE markers stand for comments that the archive does not have.")
    yield dg.MaterializeResult(
        metadata={
            "plan": dg.MetadataValue.path(planned.path),
            "comment keys in the manifest": planned.manifest_keys,
            "_UNAVAILABLE markers": planned.markers,
            "newly planned": planned.new_keys,
            "chunks": len(chunks),
        }
    )
    yield from graph.results_then_refusal("manifest_chunks", [planned.planned_once])


@dg.asset(
    deps=graph.after("manifest_chunks"),
    partitions_def=graph.BY_CHUNK,
    backfill_policy=dg.BackfillPolicy.single_run(),
    metadata=graph.column_schema(PART_SCHEMA),
    output_required=False,
    check_specs=graph.check_specs(
        "read_parts", None, keys_accounted="In every part of the shape, rows + unreadable objects = planned keys."
    ),
)
@graph.reported
def read_parts(
    context: dg.AssetExecutionContext,
    config: ReadConfig,
    work: dg.ResourceParam[WorkDir],
    archive: dg.ResourceParam[Archive],
    reporter: dg.ResourceParam[Reporter],
) -> graph.Events:
    """What the archive states for each key of a chunk. A chunk that is already read is not read again."""
    planned = {chunk.name: chunk for chunk in chunks_of(work)}
    if not planned.keys() & set(context.partition_keys):
        raise Refused(f"No plan in {work.root} has these chunks. Materialize manifest_chunks first.")
    chosen = [planned[key] for key in context.partition_keys if key in planned]
    shapes = {config.shape} if config.shape else {chunk.shape for chunk in chosen}
    chunks = reader.shard_of([chunk for chunk in chosen if chunk.shape in shapes], config.shard, config.shards)
    recorded = context.instance.get_materialized_partitions(context.asset_key)
    yield from (_materialized(chunk, 0) for chunk in chunks if chunk.part.exists() and chunk.name not in recorded)

    limits, fetched = reader.Limits(config.max_rss_mb, config.min_free_gb), 0
    for chunk, made in reader.read_missing(work, archive, chunks, limits, config.scheduler, reporter):
        fetched += made.fetched
        yield _materialized(chunk, made.fetched)
    of_shapes = [chunk for chunk in planned.values() if chunk.shape in shapes]
    unreadable = sum(len(chunk.unreadable()) for chunk in of_shapes)
    reporter.say(
        f"Fetched {fetched:,} objects; {sum(chunk.part.exists() for chunk in of_shapes):,} of {len(of_shapes):,} "
        "chunks are read." + (f" {unreadable:,} objects are unreadable: see {work.unreadable}." if unreadable else "")
    )
    yield from graph.results_then_refusal("read_parts", [reader.keys_accounted(of_shapes)])


def _materialized(chunk: Chunk, fetched: int) -> dg.AssetMaterialization:
    unreadable = chunk.unreadable()
    sample = Section.of("unreadable objects", map(vars, unreadable[:SAMPLE_ROWS]))
    counts = {"keys": chunk.size, "fetched": fetched, "rows": chunk.rows(), "unreadable": len(unreadable)}
    return dg.AssetMaterialization("read_parts", partition=chunk.name, metadata=counts | graph.as_metadata([sample]))
