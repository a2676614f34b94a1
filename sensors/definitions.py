"""What the Dagster UI loads: the asset graph with its sensors."""

from fill_assets.definitions import build_definitions
from sensors.failures import push_journals_on_failure
from sensors.manifest import new_manifest
from sensors.partitions import partitions_on_disk
from sensors.snapshots import table_snapshots

defs = build_definitions(sensors=[new_manifest, partitions_on_disk, table_snapshots, push_journals_on_failure])
