"""What the Dagster UI loads: the asset graph with its sensors. `defs` and `build_sensors` are public."""

import dagster as dg

from fill_assets.assets.graph import Graph
from fill_assets.definitions import build_definitions
from sensors.failures import push_journals_on_failure
from sensors.manifest import new_manifest
from sensors.partitions import partitions_on_disk
from sensors.snapshots import table_snapshots


def build_sensors(*, name: str | None = None, archive: bool = True) -> list[dg.SensorDefinition]:
    """For `build_definitions` with the same arguments."""
    makers = [partitions_on_disk, table_snapshots]
    if archive:
        makers += [new_manifest, push_journals_on_failure]
    return [make(Graph(name, archive)) for make in makers]


defs = build_definitions(sensors=build_sensors())
