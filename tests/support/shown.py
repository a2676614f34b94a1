"""What the Dagster UI would show, from the same queries that it makes."""

import logging

import dagster as dg
from dagster._core.definitions.data_version import CachingStaleStatusResolver
from dagster._core.definitions.partitions.context import partition_loading_context
from dagster._core.loader import LoadingContextForTest

from fill_assets.definitions import build_definitions

_GRAPH = build_definitions().resolve_asset_graph()


def ending(key):
    """Of a batch's key: `<prepare id>:<number>`, and whether it is undone."""
    return key.rpartition(" · ")[2]


def told(instance, result, level=logging.INFO):
    """The lines that a run logged at that level."""
    entries = instance.all_logs(result.run_id)
    return [entry.user_message for entry in entries if not entry.is_dagster_event and entry.level == level]


def overview(instance, asset):
    """The metadata of its latest materialization."""
    made = instance.get_latest_materialization_event(dg.AssetKey(asset)).asset_materialization
    return {name: value.value for name, value in made.metadata.items()}


def checks(instance, asset, partition):
    """Each check that has a result under a partition: True, False, or whatever else it shows as."""
    node, shown = _GRAPH.get(dg.AssetKey(asset)), {}
    with partition_loading_context(dynamic_partitions_store=instance):
        states = instance.event_log_storage.get_asset_check_state(
            [(key, node.partitions_def) for key in node.check_keys]
        )
        for key, state in states.items():
            for status, subset in state.subsets.items():
                if ending(partition) in map(ending, subset.value.get_partition_keys()):
                    shown[key.name] = {"SUCCEEDED": True, "FAILED": False}.get(status.value, status.value)
    return shown


def batches(instance):
    """Each batch partition, and whether it shows as materialized."""
    made = instance.get_materialized_partitions(dg.AssetKey("batch_commits"))
    return {ending(key): key in made for key in instance.get_dynamic_partitions("batches")}


def unsynced(instance):
    """The assets of which a materialized partition is marked as older than its input."""
    resolver = CachingStaleStatusResolver(instance, _GRAPH, LoadingContextForTest(instance))
    with partition_loading_context(dynamic_partitions_store=instance):
        return {
            key.to_user_string()
            for key in _GRAPH.materializable_asset_keys
            for partition in instance.get_materialized_partitions(key)
            if resolver.get_stale_causes(key, partition)
        }
