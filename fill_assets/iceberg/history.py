"""Catalogs that show less of a table's history than they keep. No I/O."""

from collections.abc import Iterable
from copy import copy
from dataclasses import replace

from pyiceberg.table.snapshots import Snapshot

from fill_assets.iceberg.table_state import TableState


def why_hidden(state: TableState) -> str | None:
    """The setting under which the catalog may keep snapshots that it does not show, as Nessie does."""
    if state.table.properties.get("gc.enabled", "").lower() == "false":
        return "gc.enabled=false"
    if state.table.catalog.properties.get("snapshot-loading-mode") == "refs":
        return "snapshot-loading-mode: refs"
    return None


def showing(state: TableState, snapshots: Iterable[Snapshot]) -> TableState:
    """The same table with these snapshots in its history, each in the place of any that has its id."""
    by_id = {snapshot.snapshot_id: snapshot for snapshot in (*state.table.snapshots(), *snapshots)}
    table = copy(state.table)
    table.metadata = table.metadata.model_copy(update={"snapshots": list(by_id.values())})
    return replace(state, table=table, snapshot=table.current_snapshot())
