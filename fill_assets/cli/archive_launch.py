"""Launches the steps of the archive, each on the partitions that its command means."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from fill_assets.assets.graph import CHUNKS, PROFILES, Graph
from fill_assets.comments.read.chunks import chunks_of, require_shape, shape_to_plan
from fill_assets.comments.read.reader import shard_of
from fill_assets.comments.record.profile import load_profile
from fill_assets.comments.record.shapes import require_known
from fill_assets.request import DEFAULT_PROFILE, AttributesOptions, PlanOptions, ReadOptions, Shape, StageOptions
from fill_assets.scope import as_segment

if TYPE_CHECKING:
    from fill_assets.cli.launch import Launcher

_GRAPH = Graph()


@dataclass(frozen=True)
class ArchiveLauncher:
    launcher: "Launcher"

    def plan(self, shape: str | None, options: PlanOptions) -> None:
        shape = shape_to_plan(self.launcher.work) if shape is None else require_known(shape)
        self.launcher.launch("plan", "manifest_chunks", options.as_config(), {"dagster/partition": shape}, archive=True)

    def read(self, options: ReadOptions) -> None:
        work, instance = self.launcher.work, self.launcher.instance
        shape = options.shape or Shape(require_shape(work))
        chunks = chunks_of(work, shape)
        _GRAPH.add_partitions(instance, CHUNKS, (chunk.name for chunk in chunks))
        own = shard_of(chunks, options.shard, options.shards)
        unread = [chunk for chunk in own if not chunk.part.exists()]
        tags = _GRAPH.covering(instance, CHUNKS, [chunk.name for chunk in unread or own or chunks])
        self.launcher.launch("read", "read_parts", options.as_config() | {"shape": shape.value}, tags, archive=True)

    def stage(self, options: StageOptions) -> None:
        profile = load_profile(options.profile or DEFAULT_PROFILE, self.launcher.work.profiles)
        tags = _GRAPH.covering(self.launcher.instance, PROFILES, [as_segment(profile.name)])
        self.launcher.launch("stage", "staged_reads", options.as_config(), tags, archive=True)

    def attributes(self, options: AttributesOptions) -> None:
        tags = {"dagster/partition": require_shape(self.launcher.work)}
        self.launcher.launch("attributes", "comment_attributes", options.as_config(), tags, archive=True)
