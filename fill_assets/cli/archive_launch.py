"""The config and the tags of a run for each command of the archive. The tags choose its partitions."""

from typing import Any

import dagster as dg

from fill_assets.assets.graph import CHUNKS, PROFILES, Graph
from fill_assets.comments.read.chunks import chunks_of, require_shape, shape_to_plan
from fill_assets.comments.read.reader import shard_of
from fill_assets.comments.record.profile import load_profile
from fill_assets.comments.record.shapes import require_known
from fill_assets.request import AttributesOptions, PlanOptions, ReadOptions, Shape, StageOptions
from fill_assets.scope import as_segment
from fill_assets.state.workdir import WorkDir

_GRAPH = Graph()
Run = tuple[dict[str, Any], dict[str, str]]


def run_of(command: str, given: dict[str, Any], work: WorkDir, instance: dg.DagsterInstance) -> Run:
    if command == "plan":
        shape = given.pop("shape", None)
        config = PlanOptions.of(given).as_config()
        return config, {"dagster/partition": shape_to_plan(work) if shape is None else require_known(shape)}
    if command == "stage":
        options = StageOptions.of(given)
        profile = load_profile(options.profile, work.profiles)
        return options.as_config(), _GRAPH.covering(instance, PROFILES, [as_segment(profile.name)])
    if command == "attributes":
        return AttributesOptions.of(given).as_config(), {"dagster/partition": require_shape(work)}
    return _run_of_read(ReadOptions.of(given), work, instance)


def _run_of_read(options: ReadOptions, work: WorkDir, instance: dg.DagsterInstance) -> Run:
    shape = options.shape or Shape(require_shape(work))
    chunks = chunks_of(work, shape)
    _GRAPH.add_partitions(instance, CHUNKS, (chunk.name for chunk in chunks))
    own = shard_of(chunks, options.shard, options.shards)
    unread = [chunk for chunk in own if not chunk.part.exists()]
    tags = _GRAPH.covering(instance, CHUNKS, [chunk.name for chunk in unread or own or chunks])
    return options.as_config() | {"shape": shape.value}, tags
