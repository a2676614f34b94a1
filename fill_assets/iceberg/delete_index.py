"""Which rows of a data file are live: the spec's rules for applying delete files.

Position deletes and deletion vectors are applied. A table with equality deletes is refused by `why_unsupported`.
"""

from collections.abc import Collection, Iterator
from functools import cached_property
from itertools import filterfalse

import pyarrow.compute as pc
import pyarrow.parquet as pq
from pyiceberg.manifest import DataFile, DataFileContent, FileFormat
from pyiceberg.table.deletion_vector import deletion_vectors_from_puffin_file
from pyiceberg.table.puffin import PuffinFile
from pyroaring import BitMap

from fill_assets.executor import in_order, threads
from fill_assets.iceberg.file_index import READERS, FileIndex
from fill_assets.iceberg.metadata_cache import DeletedPositions, Listing
from fill_assets.iceberg.positions import every, from_indices
from fill_assets.iceberg.store import Store, blamed_on

_NO_DATA_FILE = ""
"""An empty delete file is indexed under this path, so that it counts as dangling."""


class DeleteIndex:
    """The delete files of one snapshot. They are indexed by their content, since some writers record no bounds."""

    def __init__(self, files: FileIndex, store: Store, positions: DeletedPositions) -> None:
        self._files = files
        self._store = store
        self._positions = positions

    @property
    def is_empty(self) -> bool:
        return not any(listing.deletes for listing in self._files.listings)

    def for_data_file(self, path: str) -> Iterator[str]:
        """The delete files that apply: those that reference the data file, and have no lower data sequence number."""
        for by_data_file in self._by_manifest:
            for delete_file in by_data_file.get(path, ()):
                if self._files.sequence_number(path) <= self._files.sequence_number(delete_file):
                    yield delete_file

    def live(self, path: str) -> BitMap:
        if (file := self._files.data.get(path)) is None:
            return BitMap()
        positions = every(file.record_count)
        for delete_file in self.for_data_file(path):
            positions -= self._positions.of(delete_file, path)
        return positions

    def referenced_by(self, delete_file: str) -> Collection[str]:
        """The data files of which a delete file deletes rows."""
        return self._positions.referenced.get(delete_file, ()) if self._by_manifest else ()

    def dangling(self, removed: Collection[str]) -> set[str]:
        """The delete files that reference no live data file, once these data files are removed."""
        live = self._files.data.unordered
        suspects: set[str] = set()
        for by_data_file in self._by_manifest:
            for path in (*filterfalse(live.__contains__, by_data_file), *(by_data_file.keys() & removed)):
                suspects.update(by_data_file[path])
        return {file for file in suspects if all(p in removed or p not in live for p in self.referenced_by(file))}

    @cached_property
    def _by_manifest(self) -> list[dict[str, list[str]]]:
        """For each delete manifest, its delete files by the data file that they reference."""
        listings = [listing for listing in self._files.listings if listing.deletes]
        new = [listing for listing in listings if listing.deletes_of is None]
        files = (file for listing in new for file in _by_position(listing))
        unread = (file for file in files if file.file_path not in self._positions.referenced)
        with threads(READERS) as pool:
            list(in_order(self._load, unread, pool))
        for listing in new:
            by_data_file: dict[str, list[str]] = {}
            for file in _by_position(listing):
                for path in self._positions.referenced[file.file_path] or [_NO_DATA_FILE]:
                    by_data_file.setdefault(path, []).append(file.file_path)
            listing.deletes_of = by_data_file
        return [listing.deletes_of for listing in listings if listing.deletes_of]

    def _load(self, file: DataFile) -> None:
        self._positions.keep(file.file_path, read_deletes(self._store, file))


def _by_position(listing: Listing) -> list[DataFile]:
    return [file for file in listing.deletes.values() if file.content == DataFileContent.POSITION_DELETES]


def is_deletion_vector(file: DataFile) -> bool:
    return bool(file.file_format == FileFormat.PUFFIN)


def why_unsupported(file: DataFile) -> str | None:
    if file.content == DataFileContent.EQUALITY_DELETES:
        return f"it has equality deletes ({file.file_path}). Compact the table first"
    return None


def read_deletes(store: Store, file: DataFile) -> dict[str, BitMap]:
    """The positions that a delete file deletes, by data file."""
    read = _read_deletion_vectors if is_deletion_vector(file) else _read_position_deletes
    return read(store, file.file_path, file.file_size_in_bytes)


def _read_deletion_vectors(store: Store, path: str, size: int) -> dict[str, BitMap]:
    """A superseded vector may be read too, since its successor deletes every row that it does."""
    with store.local(path, size) as local, blamed_on(path):
        vectors = deletion_vectors_from_puffin_file(PuffinFile(local.read_bytes()))
        return {vector.referenced_data_file: from_indices(vector.to_vector().to_numpy()) for vector in vectors}


def _read_position_deletes(store: Store, path: str, size: int) -> dict[str, BitMap]:
    with store.decoding(path, size) as (cache, content):
        cache.fetch([range(size)])
        file = pq.ParquetFile(content, read_dictionary=["file_path"], pre_buffer=False, page_checksum_verification=True)
        deletes: dict[str, BitMap] = {}
        for batch in file.iter_batches(columns=["file_path", "pos"], use_threads=False):
            targets = batch["file_path"]
            for index in pc.unique(targets.indices):
                positions = batch["pos"].filter(pc.equal(targets.indices, index)).to_numpy()
                deletes.setdefault(targets.dictionary[index.as_py()].as_py(), BitMap()).update(from_indices(positions))
        return deletes
