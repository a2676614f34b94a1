"""The archive's part of the view: the plans, parts and staged reads that the work directory holds."""

from fill_assets.assets.comments import attributes, read, stage
from fill_assets.assets.graph import CHUNKS, PROFILES
from fill_assets.assets.step import Results, Step
from fill_assets.comments.read.chunks import chunks_of
from fill_assets.comments.record.profile import BUILT_IN
from fill_assets.comments.stage.staging import staged_in
from fill_assets.scope import as_segment
from fill_assets.state.workdir import WorkDir


def partitions(work: WorkDir) -> dict[str, list[str]]:
    profiles = sorted(as_segment(path.stem) for path in work.profiles.glob("*.toml"))
    return {CHUNKS: [chunk.name for chunk in chunks_of(work)], PROFILES: [*BUILT_IN, *profiles, *staged_in(work)]}


def derive(step: Step) -> Results:
    for of_asset in (read.derive_plans, read.derive_parts, stage.derive, attributes.derive):
        yield from of_asset(step)
