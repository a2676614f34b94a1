"""Which rows of a data file are deleted by position: through position-delete files, or a deletion vector."""

from collections.abc import Collection
from functools import cached_property
from itertools import filterfalse

import pyarrow.compute as pc
import pyarrow.parquet as pq
from pyiceberg.manifest import DataFile
from pyroaring import BitMap

from fill_assets.executor import in_order, threads
from fill_assets.iceberg import puffin
from fill_assets.iceberg.entry_format import content_span, entry_key, is_deletion_vector, referenced_data_file
from fill_assets.iceberg.file_index import READERS, FileIndex
from fill_assets.iceberg.metadata_cache import DeletedPositions
from fill_assets.iceberg.positions import from_indices
from fill_assets.iceberg.store import Store, blamed_on

_NO_DATA_FILE = ""
"""An empty delete file is indexed under this path, so that it counts as dangling."""


class PositionDeletes:
    """Those of one snapshot, by `entry_key`. They are indexed by their content, since some writers record no bounds."""

    def __init__(self, files: FileIndex, store: Store, positions: DeletedPositions) -> None:
        self._files = files
        self._store = store
        self._positions = positions

    def deleted(self, path: str) -> BitMap:
        return BitMap().union(*(self._positions.of(key, path) for key in self._for_data_file(path)))

    def _for_data_file(self, path: str) -> list[str]:
        """Those that reference the data file and have no lower sequence number. A vector stands for all of them."""
        sequence_number = self._files.sequence_number
        applying = [key for key in self._referencing(path) if sequence_number(path) <= sequence_number(key)]
        vectors = [key for key in applying if is_deletion_vector(self._files.entries[key].data_file)]
        return vectors or applying

    def _referencing(self, path: str) -> list[str]:
        return [key for by_data_file in self._by_manifest for key in by_data_file.get(path, ())]

    def referenced_by(self, key: str) -> Collection[str]:
        """The data files of which a delete file deletes rows."""
        return self._positions.referenced.get(key, ()) if self._by_manifest else ()

    def needed_only_by(self, paths: Collection[str]) -> set[str]:
        """The delete files that reference no live data file but these."""
        live = self._files.data.unordered
        suspects: set[str] = set()
        for by_data_file in self._by_manifest:
            for path in (*filterfalse(live.__contains__, by_data_file), *(by_data_file.keys() & paths)):
                suspects.update(by_data_file[path])
        return {key for key in suspects if all(p in paths or p not in live for p in self.referenced_by(key))}

    @cached_property
    def _by_manifest(self) -> list[dict[str, list[str]]]:
        """For each delete manifest, its delete files by the data file that they reference."""
        listings = [listing for listing in self._files.listings if listing.position_deletes]
        new = [listing for listing in listings if listing.deletes_of is None]
        files = (pair for listing in new for pair in listing.position_deletes.items())
        unread = (file for key, file in files if key not in self._positions.referenced)
        with threads(READERS) as pool:
            list(in_order(self._load, unread, pool))
        for listing in new:
            by_data_file: dict[str, list[str]] = {}
            for key in listing.position_deletes:
                for path in self._positions.referenced[key] or [_NO_DATA_FILE]:
                    by_data_file.setdefault(path, []).append(key)
            listing.deletes_of = by_data_file
        return [listing.deletes_of for listing in listings if listing.deletes_of]

    def _load(self, file: DataFile) -> None:
        self._positions.keep(entry_key(file), read_deletes(self._store, file))


def read_deletes(store: Store, file: DataFile) -> dict[str, BitMap]:
    """The positions that a delete file deletes, by data file."""
    return _read_deletion_vector(store, file) if is_deletion_vector(file) else _read_position_deletes(store, file)


def _read_deletion_vector(store: Store, file: DataFile) -> dict[str, BitMap]:
    with store.range_cache(file.file_path, file.file_size_in_bytes) as cache, blamed_on(file.file_path):
        if (data_file := referenced_data_file(file)) is None:
            raise ValueError("its manifest entry names no data file")
        return {data_file: puffin.decode_vector(cache.read(content_span(file)))}


def _read_position_deletes(store: Store, file: DataFile) -> dict[str, BitMap]:
    with store.decoding(file.file_path, file.file_size_in_bytes) as (cache, content):
        cache.fetch([range(cache.size)])
        rows = pq.ParquetFile(content, read_dictionary=["file_path"], pre_buffer=False, page_checksum_verification=True)
        deletes: dict[str, BitMap] = {}
        for batch in rows.iter_batches(columns=["file_path", "pos"], use_threads=False):
            targets = batch["file_path"]
            for index in pc.unique(targets.indices):
                positions = batch["pos"].filter(pc.equal(targets.indices, index)).to_numpy()
                deletes.setdefault(targets.dictionary[index.as_py()].as_py(), BitMap()).update(from_indices(positions))
        return deletes
