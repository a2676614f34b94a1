"""A table as of one snapshot: its live files, and which of their rows are deleted."""

import pickle
from collections.abc import Collection, Iterable, Iterator, Mapping
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any, Protocol

import pyarrow as pa
from pyiceberg.schema import Schema
from pyiceberg.table.snapshots import Snapshot
from pyroaring import BitMap

from fill_assets import executor
from fill_assets.advice import Option
from fill_assets.errors import Refused
from fill_assets.iceberg import obstacles
from fill_assets.iceberg.delete_index import DeleteIndex
from fill_assets.iceberg.file_index import DataFiles, FileIndex
from fill_assets.iceberg.metadata_cache import MetadataCache
from fill_assets.iceberg.rows import read_rows
from fill_assets.iceberg.table_view import FieldPaths, TableView


class Origin(Protocol):
    """The catalog that loaded a state."""

    def load(self) -> "TableState": ...

    def beside(self, table: str, named_by: Option) -> "Origin": ...


@dataclass(frozen=True)
class TableState(TableView):
    """A table at one snapshot."""

    snapshot: Snapshot | None
    cache: MetadataCache
    catalog: Origin | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        """A worker loads the table itself, with its own secrets, and looks at the same snapshot in the same schema."""
        snapshot, planned = (part and part.model_dump_json() for part in (self.snapshot, self.planned))
        schema_id = self.schema_id if self.schema_id in self.table.schemas() else self.table.schema().schema_id
        return _on_a_worker, (pickle.dumps(self.catalog), self.uuid, snapshot, schema_id, planned, self.shown_fields)

    def in_schema(self, schema_id: int | None) -> "TableState":
        return replace(self, schema_id=schema_id)

    def as_planned(self, schema: str | None, fields: FieldPaths = ()) -> "TableState":
        if not (schema or fields):
            return self
        return replace(self, planned=Schema.model_validate_json(schema) if schema else None, shown_fields=fields)

    @property
    def snapshot_id(self) -> int | None:
        return self.snapshot.snapshot_id if self.snapshot else None

    def at(self, snapshot_id: int | None) -> "TableState | None":
        """The same table at another snapshot, unless that one has expired."""
        snapshot = None if snapshot_id is None else self.table.snapshot_by_id(snapshot_id)
        return replace(self, snapshot=snapshot) if snapshot else None

    @cached_property
    def snapshots(self) -> dict[int, Snapshot]:
        return {snapshot.snapshot_id: snapshot for snapshot in self.table.snapshots()}

    def history(self) -> Iterator[Snapshot]:
        """This snapshot and its ancestors, newest first, as far back as they are kept."""
        snapshot = self.snapshot
        while snapshot:
            yield snapshot
            parent = snapshot.parent_snapshot_id
            snapshot = None if parent is None else self.snapshots.get(parent)

    @cached_property
    def ancestors(self) -> dict[int | None, Snapshot]:
        """The `history` by id."""
        return {snapshot.snapshot_id: snapshot for snapshot in self.history()}

    @property
    def has_had_upserts(self) -> bool:
        """Whether a kept snapshot has equality deletes. Right after a compaction, a stream's table has no live ones."""
        summaries = (snapshot.summary for snapshot in self.history() if snapshot.summary)
        return any(summary.additional_properties.get("total-equality-deletes", "0") != "0" for summary in summaries)

    def with_property(self, name: str, value: str | None = None) -> list[Snapshot]:
        """The kept snapshots, on any branch, whose summaries have this property, with this value or with any."""
        return self.cache.summaries.find(self.snapshots, name, value)

    @cached_property
    def files(self) -> FileIndex:
        return FileIndex(self.snapshot, self.store, self.cache)

    @cached_property
    def deletes(self) -> DeleteIndex:
        return DeleteIndex(self, self.files, self.cache)

    @cached_property
    def data_files(self) -> DataFiles:
        return self.files.data

    def sequence_number(self, path: str) -> int:
        return self.files.sequence_number(path)

    @cached_property
    def sequence_numbers(self) -> dict[str, int]:
        return {path: self.sequence_number(path) for path in self.files.entries}

    def live(self, path: str) -> BitMap:
        """The positions of a data file that this snapshot shows: none, if the file is not in it."""
        return self.deletes.live(path)

    def touched(self, other: "TableState") -> set[str]:
        """The data files of which two snapshots may show different rows."""
        paths: set[str] = set()
        for state, counterpart in ((self, other), (other, self)):
            for key in state.files.not_in(counterpart.files):
                paths.update([key] if key in state.data_files else state.deletes.in_reach_of(key))
        return paths

    @cached_property
    def row_count(self) -> int:
        """Counted from the manifests: DuckDB leaves wrong totals in its snapshot summaries."""
        with executor.reader_threads() as pool:
            return sum(map(len, executor.in_order(self.live, self.data_files.unordered, pool)))

    def referenced(self) -> frozenset[str]:
        """Every file that any kept snapshot needs, on any branch."""
        kept = {snapshot.manifest_list: snapshot for snapshot in self.table.snapshots()}
        covered, needed = self.cache.referenced
        paths = set(needed if covered <= kept.keys() else ())
        for manifest_list in kept.keys() - paths:
            paths.add(manifest_list)
            for manifest in FileIndex(kept[manifest_list], self.store, self.cache).manifests:
                if manifest.manifest_path not in paths:
                    paths.update([manifest.manifest_path], self.files.listing(manifest).paths)
        needed = frozenset(paths)
        self.cache.referenced = (frozenset(kept), needed)
        return needed

    def require_readable(self) -> None:
        if reason := next(obstacles.to_reading(self, self.files), None):
            raise Refused(f"{self.name} cannot be read: {reason}.")

    def require_writable(self, changed_columns: Collection[str] = ()) -> None:
        """Refuse a table whose rows cannot safely be addressed, or rewritten, by position."""
        if reason := next(obstacles.to_writing(self, self.files, changed_columns), None):
            raise Refused(f"{self.name} cannot be written safely: {reason}.")


@lru_cache(4)
def _on_a_worker(
    catalog: bytes, uuid: str, snapshot: str | None, schema_id: int, planned: str | None, fields: FieldPaths
) -> TableState:
    now: TableState = pickle.loads(catalog).load()
    if now.uuid != uuid or schema_id not in now.table.schemas():
        raise Refused(f"A worker finds another table under the name {now.name}. Give each the same catalog.")
    then = replace(now, snapshot=Snapshot.model_validate_json(snapshot) if snapshot else None, schema_id=schema_id)
    return then.as_planned(planned, fields)


@executor.task
def cells_at(state: TableState, places: Mapping[str, BitMap], columns: Collection[str]) -> list[pa.RecordBatch]:
    """Read some columns at the given positions of each data file. The result must fit in memory."""
    return [batch for path, at in places.items() for _, batch in read_rows(state, state.data_files[path], at, columns)]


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
