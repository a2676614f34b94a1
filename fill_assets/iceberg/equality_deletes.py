"""Resolves equality deletes to positions. Each pair of a data file and a delete file is compared once."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import cached_property
from typing import Any

import polars as pl
from pyiceberg.manifest import DataFile, ManifestEntry
from pyiceberg.transforms import VoidTransform
from pyroaring import BitMap

from fill_assets import executor
from fill_assets.executor import in_order, threads
from fill_assets.iceberg.column_bounds import Extent
from fill_assets.iceberg.equality_keys import EqualityColumns
from fill_assets.iceberg.file_index import READERS, FileIndex
from fill_assets.iceberg.metadata_cache import EqualityMatches
from fill_assets.iceberg.ordered import partition_of_file
from fill_assets.iceberg.positions import from_indices
from fill_assets.iceberg.table_view import TableView

_KEYS_JOINED_AT_ONCE = 1 << 20


class EqualityDeletes:
    """Those of one snapshot. Each delete file goes by the number that the cache gave it."""

    def __init__(self, view: TableView, files: FileIndex, cache: EqualityMatches) -> None:
        self._view = view
        self._files = files
        self._cache = cache
        self._columns: dict[tuple[int, ...], EqualityColumns] = {}
        self._extents: dict[tuple[str, tuple[int, ...]], list[Extent]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        """A worker reads the keys, with its own state of the same snapshot."""
        return _of_state, (self._view,)

    @cached_property
    def _by_number(self) -> dict[int, DataFile]:
        files = (file for listing in self._files.listings for file in listing.equality_deletes.values())
        return {self._number(file.file_path): file for file in files}

    @cached_property
    def _numbers(self) -> BitMap:
        return BitMap(self._by_number)

    def _number(self, delete_path: str) -> int:
        return self._cache.number(_version(self._files.entries[delete_path]))

    def deleted(self, entry: ManifestEntry) -> BitMap:
        """The rows of a data file that they delete. The file may be one of an earlier snapshot."""
        if unresolved := self._numbers - self._cache.resolved(_version(entry)):
            self._resolve(entry, unresolved)
        return self._cache.deleted(_version(entry), self._numbers)

    def in_reach_of(self, delete_file: DataFile) -> list[str]:
        """The data files of which a delete file may delete rows."""
        return [path for path in self._files.data.unordered if self._may_apply(delete_file, self._files.entries[path])]

    def _may_apply(self, delete_file: DataFile, entry: ManifestEntry) -> bool:
        """It applies to older files of its partition, or of all if it has none. The bounds may rule out a match."""
        file = entry.data_file
        if (entry.sequence_number or 0) >= self._files.sequence_number(delete_file.file_path):
            return False
        partitions = self._view.specs[delete_file.spec_id].fields
        is_global = all(isinstance(partition.transform, VoidTransform) for partition in partitions)
        if not (is_global or partition_of_file(delete_file) == partition_of_file(file)):
            return False
        columns = self._columns_of(delete_file)
        return all(map(Extent.overlaps, self._extents_of(delete_file, columns), self._extents_of(file, columns)))

    def _columns_of(self, delete_file: DataFile) -> EqualityColumns:
        field_ids = tuple(sorted(set(delete_file.equality_ids or ())))
        if field_ids not in self._columns:
            self._columns[field_ids] = EqualityColumns(self._view, field_ids)
        return self._columns[field_ids]

    def _extents_of(self, file: DataFile, columns: EqualityColumns) -> list[Extent]:
        if (key := (file.file_path, columns.field_ids)) not in self._extents:
            self._extents[key] = columns.extents(file)
        return self._extents[key]

    def _resolve(self, entry: ManifestEntry, numbers: BitMap) -> None:
        """A file that is asked about a second time has a stream writing beside it, so its keys are kept at hand."""
        applying = [number for number in numbers if self._may_apply(self._by_number[number], entry)]
        paths = [self._by_number[number].file_path for number in applying]
        keeps_keys = bool(self._cache.resolved(_version(entry)))
        found = self._compare(entry.data_file, paths, keeps_keys) if applying else []
        self._cache.record(_version(entry), numbers, {n: at for n, at in zip(applying, found, strict=True) if at})

    @executor.task
    def _compare(self, file: DataFile, delete_paths: list[str], keeps_keys: bool) -> list[BitMap]:
        """For each delete file, the rows of the data file that equal one of its own."""
        numbers = [self._number(path) for path in delete_paths]
        by_columns = defaultdict[EqualityColumns, list[int]](list)
        for number in numbers:
            by_columns[self._columns_of(self._by_number[number])].append(number)
        matches = defaultdict[int, BitMap](BitMap)
        for columns, applying in by_columns.items():
            rows = self._keys_of_data_file(file, columns, keeps_keys).with_row_index("pos")
            for keys in self._keys_of_deletes(applying, columns):
                found = rows.join(keys, on=columns.names, nulls_equal=True).group_by("number").agg("pos")
                matches |= {n: from_indices(at.to_numpy()) for n, at in zip(found["number"], found["pos"], strict=True)}
        return [matches[number] for number in numbers]

    def _keys_of_data_file(self, file: DataFile, columns: EqualityColumns, keeps_keys: bool) -> pl.DataFrame:
        return self._recalled((file.file_path, columns.types), lambda: columns.read(file), keeps_keys)

    def _recalled(self, name: Hashable, read: Callable[[], pl.DataFrame], keeps: bool = True) -> pl.DataFrame:
        """Keys that are still at hand, or else those that `read` gives."""
        if (keys := self._cache.recall_keys(name)) is None:
            keys = read()
            if keeps:
                self._cache.remember_keys(name, keys, int(keys.estimated_size()))
        assert isinstance(keys, pl.DataFrame)
        return keys

    def _keys_of_deletes(self, numbers: Sequence[int], columns: EqualityColumns) -> Iterator[pl.DataFrame]:
        """The distinct keys of these delete files, each with its file's number, in pieces of whole files."""
        self._load(numbers, columns)
        piece, size = [], 0
        for number in numbers:
            piece.append(self._keys_of_delete_file(number, columns))
            if (size := size + piece[-1].height) >= _KEYS_JOINED_AT_ONCE or number == numbers[-1]:
                yield pl.concat(piece)
                piece, size = [], 0

    def _keys_of_delete_file(self, number: int, columns: EqualityColumns) -> pl.DataFrame:
        name = (number, columns.types)
        return self._recalled(name, lambda: pl.read_ipc(self._cache.keys.get(name)))

    def _load(self, numbers: Sequence[int], columns: EqualityColumns) -> None:
        def load(number: int) -> None:
            keys = columns.read(self._by_number[number]).unique().with_columns(number=pl.lit(number, pl.UInt32))
            self._cache.keys.put((number, columns.types), keys.write_ipc(None).getvalue())

        with self._cache.loading:
            if unread := [number for number in numbers if (number, columns.types) not in self._cache.keys]:
                with threads(READERS) as pool:
                    list(in_order(load, unread, pool))


def _version(entry: ManifestEntry) -> tuple[str, int | None]:
    """The same path with another sequence number is another file, to which other deletes apply."""
    return entry.data_file.file_path, entry.sequence_number


def _of_state(state: Any) -> EqualityDeletes:
    return EqualityDeletes(state, state.files, state.cache.matches)
