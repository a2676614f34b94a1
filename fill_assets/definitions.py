"""The one factory of the Dagster definitions, for the UI, the CLI and tests. The names in `__all__` are public."""

from collections.abc import Sequence
from typing import Any

import dagster as dg

from fill_assets.assets import jobs, resources
from fill_assets.assets.graph import Graph
from fill_assets.assets.job_asset import build_job_asset
from fill_assets.assets.sensors import partitions_on_disk, table_snapshots
from fill_assets.settings import Settings

__all__ = ["ASSETS", "Settings", "build_definitions", "build_job_asset", "build_resources", "build_sensors"]

ASSETS: list[dg.AssetsDefinition | dg.AssetSpec]
"""Every asset and check, as `dagster.materialize` takes them."""


def __getattr__(name: str) -> Any:
    """ASSETS is made on first use, since it loads the comments plug-in."""
    if name == "ASSETS":
        return jobs.assets(Graph())
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def build_resources(settings: Settings, name: str | None = None) -> dict[str, Any]:
    """A secret is only ever named, as an EnvVar, so none can reach a run's record."""
    return {Graph(name).named(key): resource for key, resource in resources.configured(settings).items()}


def build_sensors(*, name: str | None = None, archive: bool = True) -> list[dg.SensorDefinition]:
    """Those that any table needs, for `build_definitions` with the same arguments."""
    return [make(Graph(name, archive)) for make in (partitions_on_disk, table_snapshots)]


def build_definitions(
    settings: Settings | None = None,
    sensors: Sequence[dg.SensorDefinition] = (),
    *,
    name: str | None = None,
    archive: bool = True,
) -> dg.Definitions:
    """With a `name`, every key begins with it, so that several fills can be merged into one deployment.

    Without `archive`, the assets that read regulations.gov are left out.
    """
    graph = Graph(name, archive)
    return dg.Definitions(
        assets=jobs.assets(graph),
        jobs=jobs.jobs(graph).values(),
        sensors=sensors,
        resources=build_resources(settings or Settings(), name),
        executor=None if name else dg.in_process_executor,  # Steps spread over the cores themselves.
    )
