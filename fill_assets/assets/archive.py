"""The assets that read the regulations.gov archive, and their part of the view."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from urllib.parse import unquote

import dagster as dg
import pyarrow.parquet as pq

from fill_assets import executor
from fill_assets.advice import Advice, Command
from fill_assets.assets import config, view
from fill_assets.assets.graph import BY_SHAPE, CHUNKS, PROFILES, Graph
from fill_assets.assets.layout import as_metadata, column_schema, columns_of
from fill_assets.assets.partitions import wanted
from fill_assets.assets.recorded import Recorded
from fill_assets.assets.step import Checked, Made, Results, Step, checked_asset, checked_or_refused
from fill_assets.comments.attributes.exclusions import load_exclusions
from fill_assets.comments.attributes.row import SCHEMA
from fill_assets.comments.attributes.table import FILE, check_attributes, write_attributes
from fill_assets.comments.read import chunks as plans
from fill_assets.comments.read import reader
from fill_assets.comments.read.chunks import Chunk, chunks_of
from fill_assets.comments.read.plan import PLAN_SCHEMA, never_planned_twice, plan
from fill_assets.comments.record.copy import PART_SCHEMA
from fill_assets.comments.record.profile import BUILT_IN, load_profile
from fill_assets.comments.record.scope import PlanScope
from fill_assets.comments.record.shapes import CURRENT_SHAPE
from fill_assets.comments.stage.copies import staged_schema
from fill_assets.comments.stage.staging import READS, Staging, check_staged, stage, staged_in
from fill_assets.engine.sections import SAMPLE_ROWS, Section
from fill_assets.engine.verdict import CheckFailed, Verdict
from fill_assets.errors import Refused
from fill_assets.reporter import counted
from fill_assets.request import AttributesOptions, PlanOptions, ReadOptions, StageOptions
from fill_assets.scope import as_segment
from fill_assets.state.workdir import WorkDir

PLAN, PARTS, STAGED, ATTRIBUTES = "manifest_chunks", "read_parts", "staged_reads", "comment_attributes"
_STAGED_CHECKS = {
    "digest": "The file has the SHA-256 recorded beside it.",
    "agrees_with_parts": "Arrow and DuckDB each find the same copies in the file as in the parts.",
    "no_private_column": "The file has the key, the version and the profile's columns, and nothing else.",
}
_BACKFILL_TAG = "dagster/backfill"


def plan_asset(graph: Graph) -> dg.AssetsDefinition:
    about = "The manifest's comment keys, cut into chunks per agency. A newer manifest adds only its new keys."
    spec = graph.spec(PLAN, about, "archive", BY_SHAPE, columns_of(PLAN_SCHEMA))
    checks = graph.checks(PLAN, BY_SHAPE, planned_once="Each comment key of the manifest is in exactly one chunk.")
    schema = config.schema_of(PlanOptions)
    return checked_asset(graph, spec, _plan, _plans_checked, check_specs=checks, config_schema=schema)


def read_asset(graph: Graph) -> dg.AssetsDefinition:
    about = "What the archive states for each key of a chunk. A chunk that is already read is not read again."
    spec = graph.spec(PARTS, about, "archive", graph.by(CHUNKS), columns_of(PART_SCHEMA))
    checks = graph.checks(PARTS, None, keys_accounted="In every part, rows + unreadable objects = planned keys.")
    options = {"config_schema": config.schema_of(ReadOptions), "backfill_policy": dg.BackfillPolicy.single_run()}
    return checked_asset(graph, spec, _read, _parts_checked, check_specs=checks, **options)


def _plans_checked(step: Step) -> Results:
    for shape in step.partitions or BY_SHAPE.get_partition_keys():
        if plans.plan_files(step.work, shape):
            yield Checked(PLAN, shape, never_planned_twice(step.work, shape))


def _parts_checked(step: Step) -> Results:
    yield Checked(PARTS, None, reader.keys_accounted(chunks_of(step.work)))


def _shape_to_go_on_in(step: Step, shape: str) -> str | None:
    """The choice once a partition is materialized. The order of several materializations must not make it."""
    assert step.context is not None
    chosen = plans.last_shape(step.work)
    if len(step.partitions) > 1 or _BACKFILL_TAG in step.context.run.tags:
        return chosen or (shape if shape == CURRENT_SHAPE else None)
    is_asked_for = step.context.job_name == step.graph.named("plan")
    return shape if is_asked_for or shape == chosen or plans.planned_shapes(step.work) == [shape] else None


def _plan(step: Step) -> Results:
    for shape in step.partitions:
        yield from _planned(step, shape)


def _planned(step: Step, shape: str) -> Results:
    options = step.options(PlanOptions)
    scope = PlanScope.of(options.docket, options.agency)
    made = plan(step.work, step.archive, options.manifest, shape, scope, choose=False)
    made.tell(step.reporter)
    plans.set_last_shape(step.work, _shape_to_go_on_in(step, shape))
    for name, keys in wanted(step, None).items():
        step.graph.add_partitions(step.instance, name, keys)
    facts = {
        "plan": dg.MetadataValue.path(made.path),
        "comment keys in the manifest": made.manifest_keys,
        "_UNAVAILABLE markers": made.markers,
        "newly planned": made.new_keys,
        "chunks": made.chunks,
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
        for chunk, fetched in reader.read(work, step.archive, chunks, limits, step.reporter):
            yield _part_made(chunk, fetched)
    of_shapes = [chunk for chunk in known.values() if chunk.shape in shapes]
    yield from checked_or_refused(PARTS, None, [reader.keys_accounted(of_shapes)])


def _part_made(chunk: Chunk, fetched: int = 0) -> Made:
    unreadable = chunk.unreadable()
    sample = Section.of("unreadable objects", map(vars, unreadable[:SAMPLE_ROWS]))
    counts = {"keys": chunk.size, "fetched": fetched, "rows": chunk.rows(), "unreadable": len(unreadable)}
    return Made(PARTS, chunk.name, counts | as_metadata([sample]))


def _derive_plans(step: Step) -> Results:
    recorded = Recorded(step, PLAN)
    for shape in plans.planned_shapes(step.work):
        chunks = len(chunks_of(step.work, shape))
        if recorded.fact(shape, "chunks") != chunks:
            yield Made(PLAN, shape, {"chunks": chunks})
            yield Checked(PLAN, shape, never_planned_twice(step.work, shape))


def _derive_parts(step: Step) -> Results:
    chunks, recorded = chunks_of(step.work), Recorded(step, PARTS)
    if new := [chunk for chunk in chunks if chunk.part.exists() and chunk.name not in recorded.materialized]:
        yield from (_part_made(chunk) for chunk in new)
        yield Checked(PARTS, None, reader.keys_accounted(chunks))


def stage_asset(graph: Graph) -> dg.AssetsDefinition:
    about = "One row per copy with only a profile's columns: all that a runner needs, and safe in a public bucket."
    spec = graph.spec(STAGED, about, "archive", graph.by(PROFILES), columns_of(staged_schema(BUILT_IN["all"])))
    checks, schema = graph.checks(STAGED, graph.by(PROFILES), **_STAGED_CHECKS), config.schema_of(StageOptions)
    return checked_asset(graph, spec, _staged, _staged_checked, check_specs=checks, config_schema=schema)


def _staged(step: Step) -> Results:
    partition = step.partitions[0]
    named = step.config.get("profile") or unquote(partition)
    profile = load_profile(named, step.work.profiles)
    out = Path(step.config["out"]).expanduser() if "out" in step.config else step.work.staged(partition)
    try:
        staging, verdicts = stage(step.work, out, profile, step.reporter, step.service.second_engine)
    except CheckFailed as error:
        if error.verdict.name in _STAGED_CHECKS:
            yield Checked(STAGED, partition, error.verdict)
        raise
    yield _staged_made(partition, staging, out / READS)
    yield from checked_or_refused(STAGED, partition, verdicts)


def _staged_made(partition: str, staging: Staging, path: Path) -> Made:
    facts = asdict(staging) | {"columns": ", ".join(staging.columns), "path": dg.MetadataValue.path(path.resolve())}
    return Made(STAGED, partition, facts | column_schema(pq.read_schema(path)), version=staging.sha256)


def _staged_checked(step: Step) -> Results:
    key = step.graph.key(STAGED)
    for partition in step.partitions or sorted(step.instance.get_materialized_partitions(key)):
        for record in step.instance.fetch_materializations(dg.AssetRecordsFilter(key, [partition]), 1).records:
            assert record.asset_materialization is not None
            path = Path(str(record.asset_materialization.metadata["path"].value))
            verdicts = check_staged(step.work, path, step.reporter, step.service.second_engine)
            yield from (Checked(STAGED, partition, verdict) for verdict in verdicts)


def _derive_staged(step: Step) -> Results:
    """A staged read has a record only once it has passed every check, so it is not read again."""
    recorded = Recorded(step, STAGED)
    found = "that it passed when the file was staged"
    for partition, staging in staged_in(step.work).items():
        path = step.work.staged(partition) / READS
        is_elsewhere = recorded.fact(partition, "path") not in (None, str(path))
        if not is_elsewhere and recorded.fact(partition, "sha256") != staging.sha256:
            yield _staged_made(partition, staging, path)
            for name in _STAGED_CHECKS:
                yield Checked(STAGED, partition, Verdict(name, True, "a checked file", found, ""))


def attributes_asset(graph: Graph) -> dg.AssetsDefinition:
    about = "One row per comment with the attributes that the table has no column for, from its newest copy."
    spec = graph.spec(ATTRIBUTES, about, "archive", BY_SHAPE, columns_of(SCHEMA))
    checks = graph.checks(
        ATTRIBUTES,
        BY_SHAPE,
        one_row_per_comment="Each comment that is neither excluded nor refused has exactly one row.",
        no_refusals="No comment was left out for an attribute of the wrong type.",
    )
    schema = config.schema_of(AttributesOptions)
    return checked_asset(graph, spec, _attributes, _attributes_checked, check_specs=checks, config_schema=schema)


def _attributes_checked(step: Step, shapes: Sequence[str] = ()) -> Results:
    """Every shape is written to the same file, so only the latest can be checked."""
    shapes = shapes or step.partitions
    for record in step.instance.fetch_materializations(step.graph.key(ATTRIBUTES), 1).records:
        if (made := record.asset_materialization) and (not shapes or made.partition in shapes):
            one_each, no_refusals = check_attributes(step.work, int(str(made.metadata["dagster/row_count"].value)))
            yield Checked(ATTRIBUTES, made.partition, one_each)
            yield Checked(ATTRIBUTES, made.partition, no_refusals, dg.AssetCheckSeverity.WARN)


def _attributes(step: Step) -> Results:
    shape = step.partitions[0]
    if shape != (chosen := plans.require_shape(step.work)):
        raise Refused(f"The chosen record shape is {chosen}, and all shapes share one file. Materialize {chosen}.")
    reviewed = load_exclusions(Path(step.config["exclusions"]).expanduser() if "exclusions" in step.config else None)
    try:
        written = write_attributes(step.work, step.archive, shape, reviewed, step.reporter)
    except CheckFailed as error:
        yield Checked(ATTRIBUTES, shape, error.verdict)
        raise
    one_each, no_refusals = written.verdicts
    step.reporter.say(f"Wrote {counted(written.rows, 'comment')} to {written.path}; {written.excluded} excluded.")
    step.reporter.say(str(no_refusals))
    facts = {
        "dagster/row_count": written.rows,
        "excluded": written.excluded,
        "path": dg.MetadataValue.path(written.path),
    }
    sample = Section.of("Refusals", map(vars, written.refused[:SAMPLE_ROWS]))
    yield Made(ATTRIBUTES, shape, facts | as_metadata([sample]))
    yield Checked(ATTRIBUTES, shape, one_each)
    yield Checked(ATTRIBUTES, shape, no_refusals, dg.AssetCheckSeverity.WARN)


def _derive_attributes(step: Step) -> Results:
    """The file does not name its shape, so it can be placed only if one shape is planned."""
    path, shapes = step.work.root / FILE, plans.planned_shapes(step.work)
    if path.exists() and len(shapes) == 1 and not Recorded(step, ATTRIBUTES).materialized:
        yield Made(ATTRIBUTES, shapes[0], {"dagster/row_count": pq.read_metadata(path).num_rows})
        yield from _attributes_checked(step, shapes)


def partitions(work: WorkDir) -> dict[str, list[str]]:
    profiles = sorted(as_segment(path.stem) for path in work.profiles.glob("*.toml"))
    return {CHUNKS: [chunk.name for chunk in chunks_of(work)], PROFILES: [*BUILT_IN, *profiles, *staged_in(work)]}


def derive(step: Step) -> Results:
    for of_asset in (_derive_plans, _derive_parts, _derive_staged, _derive_attributes):
        yield from of_asset(step)
