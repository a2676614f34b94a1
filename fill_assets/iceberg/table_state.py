"""A table as of one snapshot: its live files, and which of their rows are deleted."""

import pickle
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, reduce
from itertools import filterfalse
from typing import Any, Protocol, TypeVar, cast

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
from pyiceberg.table.snapshots import Snapshot
from pyiceberg.transforms import VoidTransform
from pyroaring import BitMap

from fill_assets.advice import Option
from fill_assets.errors import Refused
from fill_assets.executor import in_order, threads
from fill_assets.iceberg.entry_format import read_live_entries
from fill_assets.iceberg.metadata_cache import Listing, MetadataCache
from fill_assets.iceberg.positions import every, from_indices
from fill_assets.iceberg.store import Store, blamed_on

T = TypeVar("T")

_READERS = 8


class Origin(Protocol):
    """The catalog that loaded a state."""

    def load(self) -> "TableState": ...

    def beside(self, table: str, named_by: Option) -> "Origin": ...


class DataFiles(Mapping[str, DataFile]):
    """Live data files by path, oldest first. They are put in order only for a caller that goes through them all."""

    def __init__(self, listings: list[Listing], entries: dict[str, ManifestEntry]) -> None:
        self._entries = entries
        self.unordered = _merged(listing.data for listing in listings)

    def __getitem__(self, path: str) -> DataFile:
        return self.unordered[path]

    def __len__(self) -> int:
        return len(self.unordered)

    def __iter__(self) -> Iterator[str]:
        return iter(self._oldest_first)

    @cached_property
    def _oldest_first(self) -> list[str]:
        return self.among(self.unordered)

    def among(self, paths: Iterable[str]) -> list[str]:
        """Those of the paths that are live data files, oldest first."""
        live = filter(self.unordered.__contains__, paths)
        return sorted(live, key=lambda path: (self._entries[path].sequence_number or 0, path))


def _merged(parts: Iterable[dict[str, T]]) -> dict[str, T]:
    whole: dict[str, T] = {}
    for part in parts:
        whole |= part
    return whole


@dataclass(frozen=True)
class TableState:
    """Rows are read in the table's current schema, whichever the snapshot, unless `in_schema` chose another."""

    table: Table
    snapshot: Snapshot | None
    store: Store
    known: MetadataCache
    schema_id: int | None = None
    planned: Schema | None = None
    """A schema that the table does not have yet."""
    shown_fields: tuple[tuple[str, ...], ...] = ()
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

    def with_property(self, name: str, value: str) -> list[Snapshot]:
        """The kept snapshots, on any branch, whose summaries have this property."""
        return self.known.notes.find(self.snapshots, name, value)

    @cached_property
    def manifests(self) -> list[ManifestFile]:
        if (snapshot := self.snapshot) is None:
            return []
        return self.store.retrying(lambda: snapshot.manifests(self.store.io), f"read {snapshot.manifest_list}")

    def _listing(self, manifest: ManifestFile) -> Listing:
        path = manifest.manifest_path
        if (listing := self.known.listings.get(path)) is None:
            entries = self.store.retrying(lambda: read_live_entries(self.store.io, manifest), f"read {path}")
            listing = self.known.listings[path] = Listing(entries)
        return listing

    @cached_property
    def listings(self) -> list[Listing]:
        """One for each of the `manifests`."""
        found = {m.manifest_path: self.known.listings.get(m.manifest_path) for m in self.manifests}
        unread = [m for m in self.manifests if found[m.manifest_path] is None]
        with threads(_READERS) as pool:
            found.update(zip((m.manifest_path for m in unread), in_order(self._listing, unread, pool), strict=True))
        self.known.latest.append(listings := [cast(Listing, found[m.manifest_path]) for m in self.manifests])
        return listings

    @cached_property
    def entries(self) -> dict[str, ManifestEntry]:
        """The live entries by path, of data files and delete files alike."""
        return _merged(listing.by_path for listing in self.listings)

    @property
    def live_entries(self) -> list[ManifestEntry]:
        return [entry for listing in self.listings for entry in listing.entries]

    @property
    def lists_a_file_twice(self) -> bool:
        """Readers then show its rows twice, and `entries` does not."""
        return len(self.entries) != sum(len(listing.entries) for listing in self.listings)

    @cached_property
    def data_files(self) -> DataFiles:
        return DataFiles(self.listings, self.entries)

    def sequence_number(self, path: str) -> int:
        return self.entries[path].sequence_number or 0

    @cached_property
    def sequence_numbers(self) -> dict[str, int]:
        return {path: self.sequence_number(path) for path in self.entries}

    def relisted(self, other: "TableState") -> set[str]:
        """The files of the manifests that only one of two snapshots has. Any other has the same entry in both."""
        ours, theirs = (
            {m.manifest_path: listing for m, listing in zip(side.manifests, side.listings, strict=True)}
            for side in (self, other)
        )
        return {path for name in ours.keys() ^ theirs.keys() for path in (ours.get(name) or theirs[name]).by_path}

    def touched(self, other: "TableState") -> set[str]:
        """The data files of which two snapshots may show different rows."""
        paths = set[str]()
        for path in self.relisted(other):
            sides = [side for side in (self, other) if path in side.entries]
            facts = {(side.sequence_number(path), side.entries[path].data_file.record_count) for side in sides}
            for side in sides if len(sides) == 1 or len(facts) > 1 else ():
                paths.update([path] if path in side.data_files else side._named_by(path))
        return paths

    @cached_property
    def _deletes_of(self) -> list[dict[str, list[str]]]:
        """For each manifest of delete files. Those are judged by their content: some writers record no bounds."""
        listings, named = [listing for listing in self.listings if listing.deletes], self.known.deletes.named
        new = {
            listing: [f for f in listing.deletes.values() if f.content == DataFileContent.POSITION_DELETES]
            for listing in listings
            if listing.deletes_of is None
        }
        with threads(_READERS) as pool:
            unread = (file for files in new.values() for file in files if file.file_path not in named)
            list(in_order(self._read_deletes, unread, pool))
        for listing, files in new.items():
            deletes_of: dict[str, list[str]] = {}
            for file in files:
                for target in named[file.file_path] or [""]:
                    deletes_of.setdefault(target, []).append(file.file_path)
            listing.deletes_of = deletes_of
        return [listing.deletes_of for listing in listings if listing.deletes_of]

    def _read_deletes(self, file: DataFile) -> None:
        read = _read_vectors if file.file_format == FileFormat.PUFFIN else read_deletes
        self.known.deletes.keep(file.file_path, read(self.store, file.file_path, file.file_size_in_bytes))

    def _named_by(self, delete_file: str) -> Collection[str]:
        return self.known.deletes.named.get(delete_file, ()) if self._deletes_of else ()

    def needless_deletes(self, removed: Collection[str]) -> set[str]:
        """The delete files that name no live data file, once these are removed."""
        files = self.data_files.unordered
        suspects = {
            path
            for deletes_of in self._deletes_of
            for target in (*filterfalse(files.__contains__, deletes_of), *(deletes_of.keys() & removed))
            for path in deletes_of[target]
        }
        return {path for path in suspects if all(t in removed or t not in files for t in self._named_by(path))}

    def live(self, path: str) -> BitMap:
        """The positions of a data file that this snapshot shows: none, if the file is not in it."""
        if (file := self.data_files.get(path)) is None:
            return BitMap()
        positions = every(file.record_count)
        for deletes_of in self._deletes_of:
            for delete_file in deletes_of.get(path, ()):
                if self.sequence_number(path) <= self.sequence_number(delete_file):
                    positions -= self.known.deletes.of(delete_file, path)
        return positions

    @cached_property
    def row_count(self) -> int:
        """Counted from the manifests: DuckDB leaves wrong totals in its snapshot summaries."""
        return sum(len(self.live(path)) for path in self.data_files.unordered)

    def referenced(self) -> frozenset[str]:
        """Every file that any kept snapshot needs, on any branch."""
        kept = {snapshot.manifest_list: snapshot for snapshot in self.table.snapshots()}
        covered, needed = self.known.referenced
        paths = set(needed if covered <= kept.keys() else ())
        for manifest_list in kept.keys() - paths:
            paths.add(manifest_list)
            for manifest in replace(self, snapshot=kept[manifest_list]).manifests:
                if manifest.manifest_path not in paths:
                    paths.update([manifest.manifest_path], self._listing(manifest).by_path)
        self.known.referenced = (frozenset(kept), needed := frozenset(paths))
        return needed

    def require_readable(self) -> None:
        if reason := self._unreadable():
            raise Refused(f"{self.name} cannot be read: {reason}.")

    def _unreadable(self) -> str | None:
        for file in (file for listing in self.listings for file in listing.unusual):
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
        if self.lists_a_file_twice:
            return "its manifests list a file twice. Rebuild the table first"
        specs = self.table.specs()
        changed = {i: f.name for f in self.schema.fields if f.name in changed_columns for i in index_by_id(Schema(f))}
        used = {
            m.partition_spec_id for m, listing in zip(self.manifests, self.listings, strict=True) if listing.entries
        }
        for spec_id in {self.table.metadata.default_spec_id, *used}:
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


@lru_cache(4)
def _on_a_worker(
    catalog: bytes,
    uuid: str,
    snapshot: str | None,
    schema_id: int,
    planned: str | None,
    fields: tuple[tuple[str, ...], ...],
) -> TableState:
    now: TableState = pickle.loads(catalog).load()
    if now.uuid != uuid or schema_id not in now.table.schemas():
        raise Refused(f"A worker finds another table under the name {now.name}. Give each the same catalog.")
    then = replace(now, snapshot=Snapshot.model_validate_json(snapshot) if snapshot else None, schema_id=schema_id)
    return then.as_planned(planned, fields)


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
