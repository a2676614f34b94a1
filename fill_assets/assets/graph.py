"""The names of one fill's assets, partitions, ops and resources, which a prefix keeps apart from another fill's."""

import re
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import dagster as dg

from fill_assets.errors import UsageError
from fill_assets.request import Shape

warnings.filterwarnings("ignore", category=dg.PreviewWarning)
warnings.filterwarnings("ignore", category=dg.BetaWarning)

CHUNKS, PROFILES, SCOPES, BATCHES = "chunks", "profiles", "scopes", "batches"
BY_SHAPE = dg.StaticPartitionsDefinition([shape.value for shape in Shape])
JOBS = {
    "plan": ("plan", "manifest_chunks"),
    "read": ("read", "read_parts"),
    "stage": ("stage", "staged_reads"),
    "attributes": ("attributes", "comment_attributes"),
    "prepare": ("prepare_for_review", "prepare_fill"),
    "write": ("commit_every_batch", "commit_batches"),
    "run": ("prepare_and_commit", "fill_table"),
    "preview": ("preview", "preview_fill"),
    "undo": ("undo", "undo_batch"),
    "audit": ("audit", "audit_batches"),
    "settle": ("settle", "settle_batches"),
    "status": ("refresh", "refresh_view"),
}
"""For each command: its job, and the op or asset that takes its config."""
_RESOURCES = ("work", "archive", "catalog", "lock", "bucket", "second_engine", "reporter")
_UPSTREAM = {
    "read_parts": ["manifest_chunks"],
    "staged_reads": ["read_parts"],
    "comment_attributes": ["read_parts"],
    "batch_commits": ["fill", "fill_files"],
}


@dataclass(frozen=True)
class Graph:
    name: str | None = None
    archive: bool = True
    """It has the assets that read the regulations.gov archive."""

    def __post_init__(self) -> None:
        if self.name is not None and not re.fullmatch(r"[A-Za-z]\w*", self.name, re.ASCII):
            raise UsageError(f"{self.name!r} cannot name Dagster definitions. Use letters, digits and _.")

    def named(self, word: str) -> str:
        return f"{self.name}_{word}" if self.name else word

    def key(self, asset: str) -> dg.AssetKey:
        return dg.AssetKey([self.name, asset] if self.name else asset)

    @property
    def table(self) -> str:
        return "comments_table" if self.archive else "table"

    @property
    def resources(self) -> set[str]:
        return set(map(self.named, _RESOURCES))

    @property
    def commits(self) -> str:
        """The concurrency pool of every step that commits."""
        return self.named("fill_commits")

    def by(self, partitions: str) -> dg.DynamicPartitionsDefinition:
        return dg.DynamicPartitionsDefinition(name=self.named(partitions))

    def add_partitions(self, instance: dg.DagsterInstance, partitions: str, keys: Iterable[str]) -> None:
        instance.add_dynamic_partitions(self.named(partitions), list(keys))

    def covering(self, instance: dg.DagsterInstance, partitions: str, keys: Sequence[str]) -> dict[str, str]:
        """The tags of one run over the smallest range of partitions that covers `keys`."""
        self.add_partitions(instance, partitions, keys)
        if len(chosen := set(keys)) == 1:
            return {"dagster/partition": keys[0]}
        ordered = [key for key in instance.get_dynamic_partitions(self.named(partitions)) if key in chosen]
        return {"dagster/asset_partition_range_start": ordered[0], "dagster/asset_partition_range_end": ordered[-1]}

    def upstream(self, asset: str) -> list[str]:
        if asset.startswith("fill"):
            return [self.table, "staged_reads"] if self.archive else [self.table]
        return _UPSTREAM.get(asset, [])

    def spec(
        self, asset: str, description: str, group: str, by: Any, columns: dict[str, str], kind: str = "parquet"
    ) -> dg.AssetSpec:
        """Each step is partitioned in its own way.

        Without the mapping, Dagster would look upstream for the same key.
        """
        return dg.AssetSpec(
            self.key(asset),
            description=description,
            group_name=self.named(group),
            kinds={"python", kind} if by else {kind},
            partitions_def=by,
            deps=[
                dg.AssetDep(self.key(a), partition_mapping=None if a == self.table else dg.AllPartitionMapping())
                for a in self.upstream(asset)
            ],
            metadata={"dagster/column_schema": dg.TableSchema.from_name_type_dict(columns)},
            skippable=True,
        )

    def checks(self, asset: str, by: Any, **checks: str) -> list[dg.AssetCheckSpec]:
        return [
            dg.AssetCheckSpec(name, asset=self.key(asset), description=description, partitions_def=by)
            for name, description in checks.items()
        ]
