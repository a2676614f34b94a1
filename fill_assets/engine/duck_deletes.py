"""The deleted rows of a data file as DuckDB finds them: by position-delete files, vectors and equality deletes.

This is the second reading, which judges the delete index. So it shares none of its code, and trusts no bounds.
"""

import struct
import tempfile
import threading
import zlib
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import pyarrow as pa
from duckdb import DuckDBPyConnection
from pyiceberg.manifest import DataFile
from pyiceberg.schema import prune_columns
from pyiceberg.transforms import VoidTransform
from pyroaring import BitMap

from fill_assets import duck, executor
from fill_assets.engine import duck_rows
from fill_assets.executor import in_order, threads
from fill_assets.iceberg.entry_format import content_span, is_deletion_vector, referenced_data_file
from fill_assets.iceberg.file_index import READERS
from fill_assets.iceberg.metadata_cache import MetadataCache, Shelf
from fill_assets.iceberg.ordered import partition_of_file
from fill_assets.iceberg.positions import every, from_indices
from fill_assets.iceberg.table_state import TableState

_VECTOR_MAGIC = 0xD1D33964
_BYTES_LOADED_AT_ONCE = 64 << 20


@executor.task
def live_rows(state: TableState, paths: Collection[str]) -> dict[str, BitMap]:
    """The positions of these data files that the snapshot shows. Asked again, it reads only the files that are new."""
    by_position, by_equality = readings_of(state)
    with duck.connect(Path(tempfile.gettempdir())) as db:
        by_position.learn(db, state)
        equal = by_equality.deleted(db, state, paths)
    rows = {path: every(state.data_files[path].record_count) for path in paths}
    return {path: rows[path] - by_position.deleted(state, path) - equal[path] for path in paths}


class PositionReading:
    """Position-delete files and deletion vectors, by `entry_key`. Each is read once, whichever snapshots have it."""

    def __init__(self) -> None:
        self._manifests: set[str] = set()
        self._positions = Shelf()
        self._naming = defaultdict[str, list[str]](list)
        self.targets: dict[str, list[str]] = {}
        """The data files that each one names."""
        self._rows: dict[str, int] = {}

    def learn(self, db: DuckDBPyConnection, state: TableState) -> None:
        """Take in those of a snapshot. A vector is read only once its data file is asked about."""
        for manifest, listing in state.files.by_manifest():
            if manifest.manifest_path in self._manifests:
                continue
            for key in listing.position_deletes.keys() - self.targets.keys():
                file = listing.position_deletes[key]
                is_vector = is_deletion_vector(file)
                self.targets[key] = [referenced_data_file(file) or ""] if is_vector else self._load(db, state, file)
                for target in self.targets[key]:
                    self._naming[target].append(key)
            self._manifests.add(manifest.manifest_path)

    def deleted(self, state: TableState, path: str) -> BitMap:
        """Those apply that are no older than the data file. Where a vector does, no position-delete file does."""
        entries, age = state.files.entries, state.sequence_number
        keys = [key for key in self._naming.get(path, ()) if key in entries and age(key) >= age(path)]
        vectors = [key for key in keys if is_deletion_vector(entries[key].data_file)]
        return BitMap().union(*(self._named(state, key, path) for key in vectors or keys))

    def rows(self, state: TableState, key: str) -> int:
        """How many deletes one holds."""
        return self._rows[key] if key in self._rows else len(self._named(state, key, self.targets[key][0]))

    def _named(self, state: TableState, key: str, path: str) -> BitMap:
        if (key, path) not in self._positions:
            self._positions.put((key, path), _vector(state, state.files.entries[key].data_file).serialize())
        return BitMap.deserialize(self._positions.get((key, path)))

    def _load(self, db: DuckDBPyConnection, state: TableState, file: DataFile) -> list[str]:
        with state.store.local(file.file_path, file.file_size_in_bytes) as local:
            found = db.execute(
                f"""SELECT file_path, count(*) AS rows, list(pos) FILTER (pos BETWEEN 0 AND {2**32 - 1}) AS positions
                    FROM {duck.parquet("?")} GROUP BY file_path""",
                [duck.literally([local])],
            ).to_arrow_table()
        targets: list[str] = found["file_path"].to_pylist()
        for target, positions in zip(targets, found["positions"], strict=True):
            self._positions.put((file.file_path, target), from_indices(positions.values or []).serialize())
        self._rows[file.file_path] = sum(found["rows"].to_pylist())
        return targets


def _vector(state: TableState, file: DataFile) -> BitMap:
    """Between its magic and its checksum, a blob has a count of 32-bit bitmaps, and each after its upper 32 bits."""
    with state.store.range_cache(file.file_path, file.file_size_in_bytes) as cache:
        blob = cache.read(content_span(file))
    checked, bitmaps = blob[4:-4], blob[8:-4]
    if blob[:8] + blob[-4:] != struct.pack(">III", len(checked), _VECTOR_MAGIC, zlib.crc32(checked)):
        raise ValueError(f"{file.file_path} has no sound deletion vector where its manifest entry says")
    has_low_positions = any(bitmaps[:8]) and not any(bitmaps[8:12])
    return BitMap.deserialize(bitmaps[12:]) if has_low_positions else BitMap()


class _Listed(NamedTuple):
    """The same file with another sequence number deletes other rows, or loses other rows."""

    path: str
    sequence_number: int


class _Scope(NamedTuple):
    """What some equality-delete files have in common. Global ones have no partition."""

    field_ids: frozenset[int]
    partition: str | None


@dataclass(frozen=True)
class _Compared:
    """The delete files that a data file has been compared with, by their numbers, and the rows that they delete."""

    delete_files: BitMap = field(default_factory=BitMap)
    rows: BitMap = field(default_factory=BitMap)


class EqualityReading:
    """Equality deletes. It keeps the keys of all delete files, and of data files that are asked about again."""

    def __init__(self) -> None:
        self._turn = threading.Lock()
        self._numbers: dict[_Listed, int] = {}
        self._compared: dict[tuple[_Listed, _Scope], _Compared] = {}
        self._delete_keys, self._data_keys = Shelf(), Shelf()
        self._last_asked: set[str] = set()

    def deleted(self, db: DuckDBPyConnection, state: TableState, paths: Collection[str]) -> dict[str, BitMap]:
        """For each of these data files, the rows that equal a later delete which is global or of its partition."""
        in_partition = defaultdict[str | None, list[_Listed]](list)
        for path in paths:
            for partition in (None, str(partition_of_file(state.data_files[path]))):
                in_partition[partition].append(_Listed(path, state.sequence_number(path)))
        deleted = {path: BitMap() for path in paths}
        with self._turn:
            if self._last_asked.isdisjoint(paths):
                self._data_keys = Shelf()
            self._last_asked = set(paths)
            for scope, deletes in _equality_deletes(state).items():
                self._catch_up(db, state, scope, in_partition[scope.partition], deletes)
                for file in in_partition[scope.partition]:
                    deleted[file.path] |= self._compared[file, scope].rows
        return deleted

    def _catch_up(
        self, db: DuckDBPyConnection, state: TableState, scope: _Scope, files: list[_Listed], deletes: list[_Listed]
    ) -> None:
        """Compare each data file with the delete files that are new to it, or with all if an earlier one has gone."""
        numbered = {self._numbers.setdefault(delete, len(self._numbers)): delete for delete in deletes}
        behind: dict[_Listed, _Compared] = {}
        unmet = BitMap()
        met_before = {file for file in files if (file, scope) in self._compared}
        for file in files:
            later = BitMap(n for n, delete in numbered.items() if delete.sequence_number > file.sequence_number)
            known = self._compared.get((file, scope))
            if known is None or not known.delete_files <= later:
                known = self._compared[file, scope] = _Compared()
            if new := later - known.delete_files:
                behind[file] = _Compared(later, known.rows)
                unmet |= new
        if not behind:
            return
        keys = _KeyColumns(db, state, scope.field_ids)
        keys.load_deletes([numbered[number] for number in unmet], self._delete_keys)
        found = in_order(lambda file: keys.matches(file, self._data_keys if file in met_before else None), behind)
        for (file, compared), rows in zip(behind.items(), found, strict=True):
            self._compared[file, scope] = _Compared(compared.delete_files, compared.rows | rows)


def _equality_deletes(state: TableState) -> dict[_Scope, list[_Listed]]:
    by_scope = defaultdict[_Scope, list[_Listed]](list)
    for listing in state.files.listings:
        for path, file in listing.equality_deletes.items():
            is_global = all(isinstance(part.transform, VoidTransform) for part in state.specs[file.spec_id].fields)
            scope = _Scope(frozenset(file.equality_ids or ()), None if is_global else str(partition_of_file(file)))
            by_scope[scope].append(_Listed(path, state.sequence_number(path)))
    return by_scope


class _KeyColumns:
    """The fields by which some deletes find rows. A dropped one still counts, and an absent one has its default."""

    def __init__(self, db: DuckDBPyConnection, state: TableState, field_ids: frozenset[int]) -> None:
        schema = prune_columns(state.newest_schema_with(field_ids), set(field_ids), select_full_types=False)
        self._db, self._entries, self._view = db, state.files.entries, replace(state, planned=schema)
        fields = list(duck_rows.primitives(schema.fields))
        if not field_ids or {leaf.field_id for leaf, _ in fields} != field_ids:
            raise ValueError(f"the table has no fields {sorted(field_ids)} by which a delete could find rows")
        self._field_ids = field_ids
        self._types = tuple((leaf.field_id, str(leaf.field_type)) for leaf, _ in fields)
        self._cells = ", ".join(f"{duck_rows.as_key(cell, leaf)} AS k{leaf.field_id}" for leaf, cell in fields)
        self._names = [f"k{leaf.field_id}" for leaf, _ in fields]

    def load_deletes(self, files: list[_Listed], shelf: Shelf) -> None:
        """Make the table `deletes` of these files' keys, each with its file's `sequence_number`."""
        with threads(READERS) as pool:
            for count, piece in enumerate(_in_pieces(in_order(partial(self._numbered, shelf), files, pool))):
                into = "INSERT INTO deletes" if count else "CREATE OR REPLACE TABLE deletes AS"
                self._db.register("piece", piece).execute(f"{into} SELECT * EXCLUDE (pos) FROM piece")
                self._db.unregister("piece")

    def matches(self, file: _Listed, shelf: Shelf | None) -> BitMap:
        """The rows of a data file that equal a later one of the `deletes`. With a shelf, its keys are kept there."""
        equal = " AND ".join(f"data.{name} IS NOT DISTINCT FROM deletes.{name}" for name in self._names)
        join = f"SEMI JOIN deletes ON {equal} AND deletes.sequence_number > {file.sequence_number}"
        if shelf is None:
            with self._scanned(file.path) as (db, keys, parameters):
                found = db.execute(f"SELECT pos FROM ({keys}) data {join}", parameters).fetchnumpy()
        else:
            with self._db.cursor() as db:
                db.register("data", self._shelved(shelf, file.path))
                found = db.execute(f"SELECT pos FROM data {join}").fetchnumpy()
        return from_indices(found["pos"])

    def _numbered(self, shelf: Shelf, file: _Listed) -> pa.Table:
        keys = self._shelved(shelf, file.path)
        return keys.append_column("sequence_number", pa.array(np.full(keys.num_rows, file.sequence_number)))

    def _shelved(self, shelf: Shelf, path: str) -> pa.Table:
        if (path, self._types) not in shelf:
            with self._scanned(path) as (db, keys, parameters):
                batches, out = db.execute(keys, parameters).to_arrow_reader(), pa.BufferOutputStream()
                with pa.ipc.new_stream(out, batches.schema) as writer:
                    for batch in batches:
                        writer.write_batch(batch)
            shelf.put((path, self._types), out.getvalue())
        return pa.ipc.open_stream(shelf.get((path, self._types))).read_all()

    @contextmanager
    def _scanned(self, path: str) -> Iterator[tuple[DuckDBPyConnection, str, dict[str, object]]]:
        """SQL for the `pos` and the keys of each row of a file."""
        file = self._entries[path].data_file
        with self._view.store.range_cache(path, file.file_size_in_bytes) as cache, self._db.cursor() as db:
            duck_rows.fetch_columns(db, cache, [column.field_id for column in self._view.schema.fields])
            scan = duck_rows.scan(db, self._view, file, cache.path)
            if file.equality_ids and not scan.stored_ids >= self._field_ids:
                raise ValueError(f"{path} lacks a column by which its manifest entry says that it deletes")
            yield db, f"SELECT pos::UINTEGER AS pos, {self._cells} FROM ({scan.sql})", scan.parameters


def _in_pieces(tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
    piece, size = [], 0
    for table in tables:
        piece.append(table)
        if (size := size + table.nbytes) >= _BYTES_LOADED_AT_ONCE:
            yield pa.concat_tables(piece)
            piece, size = [], 0
    if piece:
        yield pa.concat_tables(piece)


class Readings(NamedTuple):
    by_position: PositionReading
    by_equality: EqualityReading


_READINGS = WeakKeyDictionary[MetadataCache, Readings]()


def readings_of(state: TableState) -> Readings:
    """Those that this process keeps of a table, for as long as it keeps the table's manifests."""
    return _READINGS.setdefault(state.cache, Readings(PositionReading(), EqualityReading()))
