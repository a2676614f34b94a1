"""A table as of one snapshot: its live files, and which of their rows are deleted."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from pyiceberg.manifest import DataFile, DataFileContent, FileFormat, ManifestEntry, ManifestFile
from pyiceberg.partitioning import PartitionSpec
from pyiceberg.schema import Schema, index_by_id
from pyiceberg.table import Table
from pyiceberg.table.deletion_vector import deletion_vectors_from_puffin_file
from pyiceberg.table.name_mapping import MappedField
from pyiceberg.table.puffin import PuffinFile
from pyiceberg.table.snapshots import Snapshot, ancestors_of
from pyiceberg.transforms import VoidTransform
from pyroaring import BitMap

from fill_assets.errors import Refused
from fill_assets.lake.catalog.entry_format import read_live_entries
from fill_assets.lake.catalog.positions import every, from_indices
from fill_assets.lake.catalog.store import Store, blamed_on
from fill_assets.lake.workers import in_order, threads

_READERS = 8


@dataclass
class Immutables:
    """What has been read of manifests and delete files, which never change."""

    entries: dict[str, list[ManifestEntry]] = field(default_factory=dict)
    deletes: dict[str, dict[str, BitMap]] = field(default_factory=dict)


@dataclass(frozen=True)
class TableState:
    """Rows are read in the table's current schema, whichever the snapshot, unless `in_schema` chose another."""

    table: Table
    snapshot: Snapshot | None
    store: Store
    known: Immutables
    schema_id: int | None = None
    planned: Schema | None = None
    """A schema that the table does not have yet."""
    shown_fields: tuple[tuple[str, ...], ...] = ()
    """Fields of structs that can be read as columns of their own, by their names with dots."""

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

    def as_planned(self, schema: str | None, fields: tuple[tuple[str, ...], ...] = ()) -> "TableState":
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

    def history(self) -> Iterator[Snapshot]:
        """This snapshot and its ancestors, newest first, as far back as they are kept."""
        return iter(ancestors_of(self.snapshot, self.table.metadata))

    @cached_property
    def manifests(self) -> list[ManifestFile]:
        if (snapshot := self.snapshot) is None:
            return []
        return self.store.retrying(lambda: snapshot.manifests(self.store.io), f"read {snapshot.manifest_list}")

    def entries(self, manifest: ManifestFile) -> list[ManifestEntry]:
        """The live entries of a manifest."""
        path = manifest.manifest_path
        if path not in self.known.entries:
            self.known.entries[path] = self.store.retrying(
                lambda: read_live_entries(self.store.io, manifest), f"read {path}"
            )
        return self.known.entries[path]

    @cached_property
    def live_entries(self) -> list[ManifestEntry]:
        with threads(_READERS) as pool:
            return [entry for entries in in_order(self.entries, self.manifests, pool) for entry in entries]

    @cached_property
    def data_files(self) -> dict[str, DataFile]:
        """Live data files by path, oldest first."""
        entries = sorted(self.live_entries, key=lambda entry: (entry.sequence_number or 0, entry.data_file.file_path))
        return {e.data_file.file_path: e.data_file for e in entries if e.data_file.content == DataFileContent.DATA}

    @cached_property
    def position_deletes(self) -> dict[str, dict[str, BitMap]]:
        """For each live delete file, the positions it names in each data file.

        A delete file is judged by its content: some writers record no bounds for it.
        """
        files = [e.data_file for e in self.live_entries if e.data_file.content == DataFileContent.POSITION_DELETES]
        unread = [file for file in files if file.file_path not in self.known.deletes]
        with threads(_READERS) as pool:
            read = in_order(self._read_deletes, unread, pool)
            self.known.deletes.update(zip((file.file_path for file in unread), read, strict=True))
        return {file.file_path: self.known.deletes[file.file_path] for file in files}

    def _read_deletes(self, file: DataFile) -> dict[str, BitMap]:
        read = _read_vectors if file.file_format == FileFormat.PUFFIN else read_deletes
        return read(self.store, file.file_path, file.file_size_in_bytes)

    @cached_property
    def sequence_numbers(self) -> dict[str, int]:
        return {entry.data_file.file_path: entry.sequence_number or 0 for entry in self.live_entries}

    @cached_property
    def _deleted(self) -> dict[str, BitMap]:
        sequence = self.sequence_numbers
        deleted: dict[str, BitMap] = {}
        for delete_file, targets in self.position_deletes.items():
            for target, positions in targets.items():
                if target in sequence and sequence[target] <= sequence[delete_file]:
                    deleted.setdefault(target, BitMap()).update(positions)
        return deleted

    def live(self, path: str) -> BitMap:
        """The positions of a data file that this snapshot shows: none, if the file is not in it."""
        file = self.data_files.get(path)
        return every(file.record_count) - self._deleted.get(path, BitMap()) if file else BitMap()

    @cached_property
    def row_count(self) -> int:
        """Counted from the manifests: DuckDB leaves wrong totals in its snapshot summaries."""
        return sum(len(self.live(path)) for path in self.data_files)

    def referenced(self) -> set[str]:
        """Every file that any kept snapshot needs, on any branch."""
        paths: set[str] = set()
        for snapshot in self.table.snapshots():
            paths.add(snapshot.manifest_list)
            for manifest in replace(self, snapshot=snapshot).manifests:
                if manifest.manifest_path not in paths:
                    paths.add(manifest.manifest_path)
                    paths.update(entry.data_file.file_path for entry in self.entries(manifest))
        return paths

    def require_readable(self) -> None:
        if reason := self._unreadable():
            raise Refused(f"{self.name} cannot be read: {reason}.")

    def _unreadable(self) -> str | None:
        for file in (entry.data_file for entry in self.live_entries):
            if file.content == DataFileContent.EQUALITY_DELETES:
                return f"it has equality deletes ({file.file_path}). Compact the table first"
            is_vector = file.file_format == FileFormat.PUFFIN and self.table.format_version > 2
            if file.file_format != FileFormat.PARQUET and not is_vector:
                return f"{file.file_path} is {file.file_format.name}, expected Parquet. Rewrite it as Parquet first"
            if (file.file_size_in_bytes or 0) <= 0:
                return f"the size of {file.file_path} is unknown. Compact the table first"
        return None

    def require_writable(self, changed_columns: Collection[str] = ()) -> None:
        """Refuse a table whose rows cannot safely be addressed, or rewritten, by position."""
        if reason := self._obstacle(changed_columns):
            raise Refused(f"{self.name} cannot be written safely: {reason}.")

    def _obstacle(self, changed_columns: Collection[str]) -> str | None:
        if self.table.format_version != 2:
            return f"it is Iceberg format v{self.table.format_version}, expected v2. Use a v2 table"
        if reason := self._unreadable():
            return reason
        files = [entry.data_file for entry in self.live_entries]
        if len({file.file_path for file in files}) != len(files):
            return "its manifests list a file twice. Rebuild the table first"
        specs = self.table.specs()
        changed = {i: f.name for f in self.schema.fields if f.name in changed_columns for i in index_by_id(Schema(f))}
        for spec_id in {self.table.metadata.default_spec_id, *(file.spec_id for file in files)}:
            for partition in specs[spec_id].fields:
                if partition.source_id in changed and not isinstance(partition.transform, VoidTransform):
                    column = changed[partition.source_id]
                    return f"it is partitioned on {column}, a fill column. Leave that column out of the fill"
        return None

    def schema_for_spec(self, spec_id: int) -> Schema:
        """The newest schema that has every content column of a partition spec; one may have been dropped since."""
        sources = {partition.source_id for partition in self.table.specs()[spec_id].fields}
        schemas = [self.schema, *sorted(self.table.schemas().values(), key=lambda schema: -schema.schema_id)]
        return next((schema for schema in schemas if sources <= index_by_id(schema).keys()), self.schema)


def _read_vectors(store: Store, path: str, size: int) -> dict[str, BitMap]:
    """The deletion vectors of format v3. One that has been superseded names no row that its successor does not."""
    with store.local(path, size) as local, blamed_on(path):
        vectors = deletion_vectors_from_puffin_file(PuffinFile(local.read_bytes()))
        return {vector.referenced_data_file: from_indices(vector.to_vector().to_numpy()) for vector in vectors}


def read_deletes(store: Store, path: str, size: int) -> dict[str, BitMap]:
    with store.decoding(path, size) as (mirror, content):
        mirror.fetch([range(size)])
        file = pq.ParquetFile(content, read_dictionary=["file_path"], pre_buffer=False, page_checksum_verification=True)
        deletes: dict[str, BitMap] = {}
        for batch in file.iter_batches(columns=["file_path", "pos"], use_threads=False):
            targets = batch["file_path"]
            for index in pc.unique(targets.indices):
                positions = batch["pos"].filter(pc.equal(targets.indices, index)).to_numpy()
                deletes.setdefault(targets.dictionary[index.as_py()].as_py(), BitMap()).update(from_indices(positions))
        return deletes
