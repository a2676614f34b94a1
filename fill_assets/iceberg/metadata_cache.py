"""What has been read of a table's snapshots, manifests and delete files, which never change.

Snapshots share most of their manifests. So whatever is asked at each commit is worked out once for each manifest.
"""

import tempfile
import threading
import weakref
from collections import Counter, deque
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from operator import itemgetter

from cachetools import LRUCache
from pyiceberg.manifest import DataFile, DataFileContent, FileFormat, ManifestEntry
from pyiceberg.table.snapshots import Snapshot
from pyroaring import BitMap

from fill_assets.iceberg.entry_format import content_span, entry_key, is_deletion_vector, is_equality_delete
from fill_assets.iceberg.range_cache import local_disk

DELETE_BYTES_IN_MEMORY = 16 << 20
KEY_BYTES_IN_MEMORY = 128 << 20
_SNAPSHOTS_KEPT = 8
_ROWS_IN_SUMMARY = {
    DataFileContent.DATA: "records",
    DataFileContent.POSITION_DELETES: "position-deletes",
    DataFileContent.EQUALITY_DELETES: "equality-deletes",
}


class Listing:
    """The live entries of one manifest."""

    def __init__(self, entries: list[ManifestEntry]) -> None:
        self.entries = entries
        self.by_key = {entry_key(entry.data_file): entry for entry in entries}
        files = {key: entry.data_file for key, entry in self.by_key.items()}
        self.data = {key: f for key, f in files.items() if f.content == DataFileContent.DATA}
        self.deletes = {key: f for key, f in files.items() if f.content != DataFileContent.DATA}
        self.position_deletes = {key: f for key, f in self.deletes.items() if not is_equality_delete(f)}
        self.equality_deletes = {key: f for key, f in self.deletes.items() if is_equality_delete(f)}
        self.equality_ids = {frozenset(f.equality_ids or ()) for f in self.equality_deletes.values()}
        self.unusual = [f for f in files.values() if not _is_usual(f)]
        """The files that may be a reason not to read the table."""
        self.deletes_of: dict[str, list[str]] | None = None
        """The position deletes by the data file that they reference, once the delete index has read them."""

    @property
    def paths(self) -> set[str]:
        return {entry.data_file.file_path for entry in self.entries}

    @cached_property
    def totals(self) -> Counter[str]:
        return totals(entry.data_file for entry in self.entries)


def _is_usual(file: DataFile) -> bool:
    return file.file_format == FileFormat.PARQUET and (file.file_size_in_bytes or 0) > 0 and not file.key_metadata


def totals(files: Iterable[DataFile]) -> Counter[str]:
    """Count files, rows and bytes, under the names that a snapshot's summary gives them."""
    found = Counter[str]()
    for file in files:
        found["data-files" if file.content == DataFileContent.DATA else "delete-files"] += 1
        found[_ROWS_IN_SUMMARY[file.content]] += file.record_count
        found["files-size"] += len(content_span(file)) if is_deletion_vector(file) else file.file_size_in_bytes
    return found


class Shelf:
    """Bytes by name. Beyond a few megabytes they wait in a temporary file."""

    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(DELETE_BYTES_IN_MEMORY)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._turn = threading.Lock()
        self._spans: dict[Hashable, tuple[int, int]] = {}

    def __contains__(self, name: Hashable) -> bool:
        return name in self._spans

    def put(self, name: Hashable, content: bytes) -> None:
        with self._turn, local_disk():
            self._spans[name] = (self._file.seek(0, 2), self._file.write(content))

    def get(self, name: Hashable) -> bytes:
        offset, length = self._spans[name]
        with self._turn, local_disk():
            self._file.seek(offset)
            return self._file.read(length)


class DeletedPositions:
    """The content of position-delete files and deletion vectors."""

    def __init__(self) -> None:
        self._positions = Shelf()
        self.referenced: dict[str, list[str]] = {}
        """For each delete file, the data files that it references."""

    def keep(self, delete_file: str, content: Mapping[str, BitMap]) -> None:
        for path, positions in content.items():
            self._positions.put((delete_file, path), positions.serialize())
        self.referenced[delete_file] = list(content)

    def of(self, delete_file: str, data_file: str) -> BitMap:
        return BitMap.deserialize(self._positions.get((delete_file, data_file)))


class EqualityMatches:
    """The rows that equality-delete files have been found to delete. Those files are numbered, to keep sets small."""

    def __init__(self) -> None:
        self.keys = Shelf()
        """Of the delete files."""
        self.loading = threading.Lock()
        self._turn = threading.Lock()
        self._numbers: dict[Hashable, int] = {}
        self._resolved: dict[Hashable, BitMap] = {}
        self._matches: dict[Hashable, dict[int, BitMap]] = {}
        self._recent_keys = LRUCache[Hashable, tuple[object, int]](KEY_BYTES_IN_MEMORY, getsizeof=itemgetter(1))

    def number(self, delete_file: Hashable) -> int:
        with self._turn:
            return self._numbers.setdefault(delete_file, len(self._numbers))

    def resolved(self, data_file: Hashable) -> BitMap:
        """The delete files that a data file has been compared with."""
        return self._resolved.get(data_file, BitMap())

    def record(self, data_file: Hashable, resolved: BitMap, matches: dict[int, BitMap]) -> None:
        with self._turn:
            self._matches[data_file] = self._matches.get(data_file, {}) | matches
            self._resolved[data_file] = self.resolved(data_file) | resolved

    def deleted(self, data_file: Hashable, delete_files: BitMap) -> BitMap:
        matches = self._matches[data_file].items()
        return BitMap().union(*(positions for number, positions in matches if number in delete_files))

    def remember_keys(self, file: Hashable, keys: object, size: int) -> None:
        with self._turn:
            if size <= self._recent_keys.maxsize:
                self._recent_keys[file] = (keys, size)

    def recall_keys(self, file: Hashable) -> object:
        with self._turn:
            return self._recent_keys.get(file, (None, 0))[0]


class SummaryIndex:
    """Finds snapshots by a property of their summaries, looking at each snapshot once."""

    def __init__(self) -> None:
        self._turn = threading.Lock()
        self._seen: dict[str, set[int]] = {}
        self._ids: dict[tuple[str, str | None], list[int]] = {}

    def find(self, snapshots: dict[int, Snapshot], name: str, value: str | None) -> list[Snapshot]:
        with self._turn:
            seen = self._seen.setdefault(name, set())
            unseen = () if seen.issuperset(snapshots) else snapshots.keys() - seen
            for key in unseen:
                summary = snapshots[key].summary
                if summary and (found := summary.additional_properties.get(name)) is not None:
                    self._ids.setdefault((name, found), []).append(key)
                    self._ids.setdefault((name, None), []).append(key)
                seen.add(key)
            return [snapshots[key] for key in self._ids.get((name, value), ()) if key in snapshots]


@dataclass(eq=False)
class MetadataCache:
    listings: weakref.WeakValueDictionary[Hashable, Listing] = field(default_factory=weakref.WeakValueDictionary)
    """A manifest is forgotten once neither a state nor `latest` has it."""
    latest: deque[list[Listing]] = field(default_factory=lambda: deque(maxlen=_SNAPSHOTS_KEPT))
    deletes: DeletedPositions = field(default_factory=DeletedPositions)
    matches: EqualityMatches = field(default_factory=EqualityMatches)
    stored_ids: dict[str, set[int | None]] = field(default_factory=dict)
    """The fields that each delete file stores, if a fill that erases has asked."""
    summaries: SummaryIndex = field(default_factory=SummaryIndex)
    referenced: tuple[frozenset[str], frozenset[str]] = (frozenset(), frozenset())
    """Some snapshots' manifest lists, and every file that they need."""
