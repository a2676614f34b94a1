"""`manifest_chunks` and `read_parts`."""

import dagster as dg

from fill_assets import executor
from fill_assets.advice import Advice, Command
from fill_assets.assets import config, view
from fill_assets.assets.graph import BY_SHAPE, CHUNKS, Graph
from fill_assets.assets.partitions import wanted
from fill_assets.assets.recorded import Recorded
from fill_assets.assets.step import (
    Checked,
    Made,
    Results,
    Step,
    as_metadata,
    checked_asset,
    checked_or_refused,
    columns_of,
)
from fill_assets.comments.read import reader
from fill_assets.comments.read.chunks import Chunk, chunks_of, last_shape, plan_files, planned_shapes, set_last_shape
from fill_assets.comments.read.plan import PLAN_SCHEMA, never_planned_twice
from fill_assets.comments.record.copy import PART_SCHEMA
from fill_assets.comments.record.scope import PlanScope
from fill_assets.comments.record.shapes import CURRENT_SHAPE
from fill_assets.comments.steps import Steps
from fill_assets.engine.sections import SAMPLE_ROWS, Section
from fill_assets.errors import Refused
from fill_assets.request import PlanOptions, ReadOptions

PLAN, PARTS = "manifest_chunks", "read_parts"
_BACKFILL_TAG = "dagster/backfill"


def plan_asset(graph: Graph) -> dg.AssetsDefinition:
    about = "The manifest's comment keys, cut into chunks per agency. A newer manifest adds only its new keys."
    spec = graph.spec(PLAN, about, "archive", BY_SHAPE, columns_of(PLAN_SCHEMA))
    checks = graph.checks(PLAN, BY_SHAPE, planned_once="Each comment key of the manifest is in exactly one chunk.")
    schema = config.schema_of(PlanOptions)
    return checked_asset(graph, spec, _materialized, _plans_checked, check_specs=checks, config_schema=schema)


def read_asset(graph: Graph) -> dg.AssetsDefinition:
    about = "What the archive states for each key of a chunk. A chunk that is already read is not read again."
    spec = graph.spec(PARTS, about, "archive", graph.by(CHUNKS), columns_of(PART_SCHEMA))
    checks = graph.checks(PARTS, None, keys_accounted="In every part, rows + unreadable objects = planned keys.")
    options = {"config_schema": config.schema_of(ReadOptions), "backfill_policy": dg.BackfillPolicy.single_run()}
    return checked_asset(graph, spec, _read, _parts_checked, check_specs=checks, **options)


def _plans_checked(step: Step) -> Results:
    for shape in step.partitions or BY_SHAPE.get_partition_keys():
        if plan_files(step.work, shape):
            yield Checked(PLAN, shape, never_planned_twice(step.work, shape))


def _parts_checked(step: Step) -> Results:
    yield Checked(PARTS, None, reader.keys_accounted(chunks_of(step.work)))


def _materialized(step: Step) -> Results:
    for shape in step.partitions:
        yield from _planned(step, shape)


def _shape_to_go_on_in(step: Step, shape: str) -> str | None:
    """The choice once a partition is materialized. The order of several materializations must not make it."""
    assert step.context is not None
    chosen = last_shape(step.work)
    if len(step.partitions) > 1 or _BACKFILL_TAG in step.context.run.tags:
        return chosen or (shape if shape == CURRENT_SHAPE else None)
    is_asked_for = step.context.job_name == step.graph.named("plan")
    return shape if is_asked_for or shape == chosen or planned_shapes(step.work) == [shape] else None


def _planned(step: Step, shape: str) -> Results:
    options = step.options(PlanOptions)
    scope = PlanScope.of(options.docket, options.agency)
    made = Steps(step.work, step.reporter).plan(step.archive, options.manifest, shape, scope, choose=False)
    set_last_shape(step.work, _shape_to_go_on_in(step, shape))
    chunks = len(chunks_of(step.work, shape))
    for partitions, keys in wanted(step, None).items():
        step.graph.add_partitions(step.instance, partitions, keys)
    facts = {
        "plan": dg.MetadataValue.path(made.path),
        "comment keys in the manifest": made.manifest_keys,
        "_UNAVAILABLE markers": made.markers,
        "newly planned": made.new_keys,
        "chunks": chunks,
    }
    yield Made(PLAN, shape, facts | {"what is left": view.say_what_is_left(step)})
    yield from checked_or_refused(PLAN, shape, [made.planned_once])


def _read(step: Step) -> Results:
    work, options = step.work, step.options(ReadOptions)
    known = {chunk.name: chunk for chunk in chunks_of(work)}
    if not (chosen := [known[key] for key in step.partitions if key in known]):
        raise Refused(f"No plan in {work.root} has these chunks.", Advice("Run {} first.", Command("plan")))
    shapes = {options.shape.value} if options.shape else {chunk.shape for chunk in chosen}
    chunks = reader.shard_of([c for c in chosen if c.shape in shapes], options.shard, options.shards)
    recorded = step.instance.get_materialized_partitions(step.graph.key(PARTS))
    yield from (_part_made(chunk) for chunk in chunks if chunk.part.exists() and chunk.name not in recorded)

    limits = reader.Limits(options.max_rss_mb, options.min_free_gb)
    with executor.running(scheduler=options.scheduler):
        for chunk, fetched in Steps(work, step.reporter).read(step.archive, chunks, limits):
            yield _part_made(chunk, fetched)
    of_shapes = [chunk for chunk in known.values() if chunk.shape in shapes]
    yield from checked_or_refused(PARTS, None, [reader.keys_accounted(of_shapes)])


def _part_made(chunk: Chunk, fetched: int = 0) -> Made:
    unreadable = chunk.unreadable()
    sample = Section.of("unreadable objects", map(vars, unreadable[:SAMPLE_ROWS]))
    counts = {"keys": chunk.size, "fetched": fetched, "rows": chunk.rows(), "unreadable": len(unreadable)}
    return Made(PARTS, chunk.name, counts | as_metadata([sample]))


def derive_plans(step: Step) -> Results:
    recorded = Recorded(step, PLAN)
    for shape in planned_shapes(step.work):
        chunks = len(chunks_of(step.work, shape))
        if recorded.fact(shape, "chunks") != chunks:
            yield Made(PLAN, shape, {"chunks": chunks})
            yield Checked(PLAN, shape, never_planned_twice(step.work, shape))


def derive_parts(step: Step) -> Results:
    chunks, recorded = chunks_of(step.work), Recorded(step, PARTS)
    if new := [chunk for chunk in chunks if chunk.part.exists() and chunk.name not in recorded.materialized]:
        yield from (_part_made(chunk) for chunk in new)
        yield Checked(PARTS, None, reader.keys_accounted(chunks))
