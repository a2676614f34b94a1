"""The archive's part of the view: the plans, parts and staged reads that the work directory holds."""

import pyarrow.parquet as pq

from fill_assets.assets.comments import read, stage
from fill_assets.assets.comments.attributes import ATTRIBUTES, checked
from fill_assets.assets.graph import CHUNKS, PROFILES
from fill_assets.assets.recorded import Recorded
from fill_assets.assets.step import Checked, Made, Results, Step
from fill_assets.comments.attributes.table import FILE
from fill_assets.comments.read.chunks import chunks_of, planned_shapes
from fill_assets.comments.read.plan import never_planned_twice
from fill_assets.comments.read.reader import keys_accounted
from fill_assets.comments.record.profile import BUILT_IN
from fill_assets.comments.stage.staging import READS, staged_in
from fill_assets.engine.verdict import Verdict
from fill_assets.scope import as_segment
from fill_assets.state.workdir import WorkDir


def partitions(work: WorkDir) -> dict[str, list[str]]:
    profiles = sorted(as_segment(path.stem) for path in work.profiles.glob("*.toml"))
    return {CHUNKS: [chunk.name for chunk in chunks_of(work)], PROFILES: [*BUILT_IN, *profiles, *staged_in(work)]}


def derive(step: Step) -> Results:
    yield from _plans(step)
    yield from _parts(step)
    yield from _staged_reads(step)
    yield from _attributes(step)


def _plans(step: Step) -> Results:
    recorded = Recorded(step, read.PLAN)
    for shape in planned_shapes(step.work):
        chunks = len(chunks_of(step.work, shape))
        if recorded.fact(shape, "chunks") != chunks:
            yield Made(read.PLAN, shape, {"chunks": chunks})
            yield Checked(read.PLAN, shape, never_planned_twice(step.work, shape))


def _parts(step: Step) -> Results:
    chunks, recorded = chunks_of(step.work), Recorded(step, read.PARTS)
    if new := [chunk for chunk in chunks if chunk.part.exists() and chunk.name not in recorded.materialized]:
        yield from (read.part_made(chunk) for chunk in new)
        yield Checked(read.PARTS, None, keys_accounted(chunks))


def _staged_reads(step: Step) -> Results:
    """A staged read has a record only once it has passed every check, so it is not read again."""
    recorded = Recorded(step, stage.STAGED)
    found = "that it passed when the file was staged"
    for partition, staging in staged_in(step.work).items():
        path = step.work.staged(partition) / READS
        is_elsewhere = recorded.fact(partition, "path") not in (None, str(path))
        if not is_elsewhere and recorded.fact(partition, "sha256") != staging.sha256:
            yield stage.staged_made(partition, staging, path)
            for name in stage.CHECKS:
                yield Checked(stage.STAGED, partition, Verdict(name, True, "a checked file", found, ""))


def _attributes(step: Step) -> Results:
    """The file does not name its shape, so it can be placed only if one shape is planned."""
    path, shapes = step.work.root / FILE, planned_shapes(step.work)
    if path.exists() and len(shapes) == 1 and not Recorded(step, ATTRIBUTES).materialized:
        yield Made(ATTRIBUTES, shapes[0], {"dagster/row_count": pq.read_metadata(path).num_rows})
        yield from checked(step, shapes)
