"""A table as of one snapshot: its live files, and which of their rows are deleted."""

import pickle
from collections.abc import Collection, Iterable, Iterator
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, reduce
from typing import Any, Protocol

import pyarrow as pa
from pyiceberg.manifest import FileFormat
from pyiceberg.partitioning import PartitionSpec
from pyiceberg.schema import Schema, index_by_id
from pyiceberg.table import Table
from pyiceberg.table.name_mapping import MappedField
from pyiceberg.table.snapshots import Snapshot
from pyiceberg.transforms import VoidTransform
from pyroaring import BitMap

from fill_assets.advice import Option
from fill_assets.errors import Refused
from fill_assets.iceberg.delete_index import DeleteIndex, is_deletion_vector, why_unsupported
from fill_assets.iceberg.file_index import DataFiles, FileIndex
from fill_assets.iceberg.metadata_cache import MetadataCache
from fill_assets.iceberg.store import Store

FieldPaths = tuple[tuple[str, ...], ...]


class Origin(Protocol):
    """The catalog that loaded a state."""

    def load(self) -> "TableState": ...

    def beside(self, table: str, named_by: Option) -> "Origin": ...


@dataclass(frozen=True)
class TableState:
    """A table at one snapshot. Its rows are read in the current schema, unless `in_schema` chose another."""

    table: Table
    snapshot: Snapshot | None
    store: Store
    cache: MetadataCache
    schema_id: int | None = None
    planned: Schema | None = None
    """A schema that the table does not have yet."""
    shown_fields: FieldPaths = ()
    """Fields of structs that can be read as columns of their own, by their names with dots."""
    catalog: Origin | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        """A worker loads the table itself, with its own secrets, and looks at the same snapshot in the same schema."""
        snapshot, planned = (part and part.model_dump_json() for part in (self.snapshot, self.planned))
        schema_id = self.schema_id if self.schema_id in self.table.schemas() else self.table.schema().schema_id
        return _on_a_worker, (pickle.dumps(self.catalog), self.uuid, snapshot, schema_id, planned, self.shown_fields)

    @property
    def name(self) -> str:
        return ".".join(self.table.name())

    @property
    def uuid(self) -> str:
        return str(self.table.metadata.table_uuid)

    @cached_property
    def schema(self) -> Schema:
        if self.planned is not None:
            return self.planned
        return self.table.schemas().get(self.schema_id, self.table.schema())  # type: ignore[arg-type]

    @cached_property
    def arrow_schema(self) -> pa.Schema:
        """Each field, nested ones too, carries its id."""
        schema = self.schema.as_arrow()
        for path in self.shown_fields:
            inner = reduce(lambda outer, name: outer.type.field(name), path[1:], schema.field(path[0]))
            schema = schema.append(inner.with_name(".".join(path)))
        return schema

    @cached_property
    def name_mapping(self) -> list[MappedField] | None:
        mapping = self.table.name_mapping()
        return mapping.root if mapping else None

    @cached_property
    def specs(self) -> dict[int, PartitionSpec]:
        return self.table.specs()

    @cached_property
    def defaults(self) -> dict[int | None, object]:
        """By field id, nested ones too, what the rows hold that were written before the field was added."""
        fields = index_by_id(self.schema).items()
        return {key: column.initial_default for key, column in fields if column.initial_default is not None}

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

    def with_property(self, name: str, value: str | None = None) -> list[Snapshot]:
        """The kept snapshots, on any branch, whose summaries have this property, with this value or with any."""
        return self.cache.summaries.find(self.snapshots, name, value)

    @cached_property
    def files(self) -> FileIndex:
        return FileIndex(self.snapshot, self.store, self.cache)

    @cached_property
    def deletes(self) -> DeleteIndex:
        return DeleteIndex(self.files, self.store, self.cache.deletes)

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
            for path in state.files.not_in(counterpart.files):
                paths.update([path] if path in state.data_files else state.deletes.referenced_by(path))
        return paths

    @cached_property
    def row_count(self) -> int:
        """Counted from the manifests: DuckDB leaves wrong totals in its snapshot summaries."""
        return sum(len(self.live(path)) for path in self.data_files.unordered)

    def referenced(self) -> frozenset[str]:
        """Every file that any kept snapshot needs, on any branch."""
        kept = {snapshot.manifest_list: snapshot for snapshot in self.table.snapshots()}
        covered, needed = self.cache.referenced
        paths = set(needed if covered <= kept.keys() else ())
        for manifest_list in kept.keys() - paths:
            paths.add(manifest_list)
            for manifest in FileIndex(kept[manifest_list], self.store, self.cache).manifests:
                if manifest.manifest_path not in paths:
                    paths.update([manifest.manifest_path], self.files.listing(manifest).by_path)
        needed = frozenset(paths)
        self.cache.referenced = (frozenset(kept), needed)
        return needed

    def require_readable(self) -> None:
        if reason := _obstacle_to_reading(self.table, self.files):
            raise Refused(f"{self.name} cannot be read: {reason}.")

    def require_writable(self, changed_columns: Collection[str] = ()) -> None:
        """Refuse a table whose rows cannot safely be addressed, or rewritten, by position."""
        if reason := _obstacle_to_writing(self.table, self.files, self.schema, changed_columns):
            raise Refused(f"{self.name} cannot be written safely: {reason}.")

    def schema_for_spec(self, spec_id: int) -> Schema:
        """The newest schema that has every source column of a partition spec; one may have been dropped since."""
        sources = {partition.source_id for partition in self.table.specs()[spec_id].fields}
        schemas = [self.schema, *sorted(self.table.schemas().values(), key=lambda schema: -schema.schema_id)]
        return next((schema for schema in schemas if sources <= index_by_id(schema).keys()), self.schema)


@lru_cache(4)
def _on_a_worker(
    catalog: bytes, uuid: str, snapshot: str | None, schema_id: int, planned: str | None, fields: FieldPaths
) -> TableState:
    now: TableState = pickle.loads(catalog).load()
    if now.uuid != uuid or schema_id not in now.table.schemas():
        raise Refused(f"A worker finds another table under the name {now.name}. Give each the same catalog.")
    then = replace(now, snapshot=Snapshot.model_validate_json(snapshot) if snapshot else None, schema_id=schema_id)
    return then.as_planned(planned, fields)


def _obstacle_to_reading(table: Table, files: FileIndex) -> str | None:
    """The reason, which ends with the next step."""
    for file in (file for listing in files.listings for file in listing.unusual):
        if reason := why_unsupported(file):
            return reason
        is_vector = is_deletion_vector(file) and table.format_version > 2
        if file.file_format != FileFormat.PARQUET and not is_vector:
            return f"{file.file_path} is {file.file_format.name}, expected Parquet. Rewrite it as Parquet first"
        if (file.file_size_in_bytes or 0) <= 0:
            return f"the size of {file.file_path} is unknown. Compact the table first"
    return None


def _obstacle_to_writing(
    table: Table, files: FileIndex, schema: Schema, changed_columns: Collection[str]
) -> str | None:
    if table.format_version != 2:
        return f"it is Iceberg format v{table.format_version}, expected v2. Use a v2 table"
    if reason := _obstacle_to_reading(table, files):
        return reason
    if files.lists_a_file_twice:
        return "its manifests list a file twice. Rebuild the table first"
    specs = table.specs()
    changed = {i: f.name for f in schema.fields if f.name in changed_columns for i in index_by_id(Schema(f))}
    used = {manifest.partition_spec_id for manifest, listing in files.by_manifest() if listing.entries}
    for spec_id in {table.metadata.default_spec_id, *used}:
        for partition in specs[spec_id].fields:
            if partition.source_id in changed and not isinstance(partition.transform, VoidTransform):
                column = changed[partition.source_id]
                return f"it is partitioned on {column}, a fill column. Leave that column out of the fill"
    return None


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
