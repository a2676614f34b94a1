"""What has been read of a table's snapshots, manifests and delete files, which never change.

Snapshots share most of their manifests. So whatever is asked at each commit is worked out once for each manifest.
"""

import tempfile
import threading
import weakref
from collections import Counter, deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from pyiceberg.manifest import DataFile, DataFileContent, FileFormat, ManifestEntry
from pyiceberg.table.snapshots import Snapshot
from pyroaring import BitMap

from fill_assets.iceberg.range_cache import local_disk

DELETE_BYTES_IN_MEMORY = 16 << 20
_SNAPSHOTS_KEPT = 8


class Listing:
    """The live entries of one manifest."""

    def __init__(self, entries: list[ManifestEntry]) -> None:
        self.entries = entries
        self.by_path = {entry.data_file.file_path: entry for entry in entries}
        files = [entry.data_file for entry in entries]
        self.data = {f.file_path: f for f in files if f.content == DataFileContent.DATA}
        self.deletes = {f.file_path: f for f in files if f.content != DataFileContent.DATA}
        self.unusual = [f for f in files if not _is_usual(f)]
        """The files that may be a reason not to read the table."""
        self.deletes_of: dict[str, list[str]] | None = None
        """The delete files by the data file that they reference, once the delete index has read them."""

    @cached_property
    def totals(self) -> Counter[str]:
        return totals(entry.data_file for entry in self.entries)


def _is_usual(file: DataFile) -> bool:
    plain = file.content != DataFileContent.EQUALITY_DELETES and file.file_format == FileFormat.PARQUET
    return plain and (file.file_size_in_bytes or 0) > 0


def totals(files: Iterable[DataFile]) -> Counter[str]:
    """Count files, rows and bytes, under the names that a snapshot's summary gives them."""
    found = Counter[str]()
    for file in files:
        is_data = file.content == DataFileContent.DATA
        found["data-files" if is_data else "delete-files"] += 1
        found["records" if is_data else "position-deletes"] += file.record_count
        found["files-size"] += file.file_size_in_bytes
    return found


class DeletedPositions:
    """The content of delete files. Beyond a few megabytes it waits in a temporary file."""

    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(DELETE_BYTES_IN_MEMORY)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._turn = threading.Lock()
        self.referenced: dict[str, dict[str, tuple[int, int]]] = {}
        """For each delete file, the data files that it references, with the offset and length of their positions."""

    def keep(self, delete_file: str, content: Mapping[str, BitMap]) -> None:
        with self._turn, local_disk():
            self.referenced[delete_file] = {
                path: (self._file.seek(0, 2), self._file.write(positions.serialize()))
                for path, positions in content.items()
            }

    def of(self, delete_file: str, data_file: str) -> BitMap:
        offset, length = self.referenced[delete_file][data_file]
        with self._turn, local_disk():
            self._file.seek(offset)
            return BitMap.deserialize(self._file.read(length))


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


@dataclass
class MetadataCache:
    listings: weakref.WeakValueDictionary[str, Listing] = field(default_factory=weakref.WeakValueDictionary)
    """A manifest is forgotten once neither a state nor `latest` has it."""
    latest: deque[list[Listing]] = field(default_factory=lambda: deque(maxlen=_SNAPSHOTS_KEPT))
    deletes: DeletedPositions = field(default_factory=DeletedPositions)
    summaries: SummaryIndex = field(default_factory=SummaryIndex)
    referenced: tuple[frozenset[str], frozenset[str]] = (frozenset(), frozenset())
    """Some snapshots' manifest lists, and every file that they need."""
