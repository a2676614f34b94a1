"""What row lineage demands of one commit, with inheritance worked out from the manifests as they are stored."""

from collections.abc import Collection, Iterator
from functools import partial
from typing import NamedTuple

from pyiceberg.manifest import ManifestEntryStatus, ManifestFile
from pyiceberg.types import LongType, NestedField

from fill_assets.iceberg.entry_format import first_row_id, stored_entries
from fill_assets.iceberg.manifest_list import first_row_id_of
from fill_assets.iceberg.table_state import TableState

_ROW_ID = NestedField(2147483540, "_row_id", LongType())
_LAST_UPDATED = NestedField(2147483539, "_last_updated_sequence_number", LongType())
FIELDS = (_ROW_ID, _LAST_UPDATED)


def has_lineage(before: TableState, after: TableState) -> bool:
    """Whether the commit was made in format v3. The table may have been upgraded since."""
    assert after.snapshot is not None
    manifests = (*before.files.manifests, *after.files.manifests)
    return after.snapshot.first_row_id is not None or any(first_row_id_of(each) is not None for each in manifests)


class _Inherited(NamedTuple):
    first_row_id: int | None
    sequence_number: int
    rows: int


class CommitLineage:
    """Of some data files, and of all in the manifests that the commit changed."""

    def __init__(self, before: TableState, after: TableState, paths: Collection[str]) -> None:
        assert after.snapshot is not None
        self._snapshot = after.snapshot
        self._others = after.table.snapshots()
        wanted = {*paths, *after.files.relisted(before.files)}
        self._old, self._new = _inherited(before, wanted), _inherited(after, wanted)

    def row_id(self, path: str) -> str:
        """SQL over a `duck_rows.Scan`. It is NULL for a row that gets a new id from the commit."""
        first = self._old[path].first_row_id if path in self._old else None
        return f"c{_ROW_ID.field_id}::BIGINT" if first is None else f"coalesce(c{_ROW_ID.field_id}, {first} + pos)"

    def last_updated(self, path: str, is_changed: str) -> str:
        """SQL for the sequence number that a row has or, if the plan changes it, is to get."""
        inherited = (self._old.get(path) or self._new[path]).sequence_number
        own = f"coalesce(c{_LAST_UPDATED.field_id}, {inherited})"
        return f"if({is_changed}, {self._snapshot.sequence_number}, {own})::BIGINT"

    def misstatements(self) -> Iterator[str]:
        """A file keeps its first row id. One that had none gets ids of the snapshot's, which nothing else has had."""
        free = self._snapshot.first_row_id or 0
        end = free + (self._snapshot.added_rows or 0)
        if free < self._first_unused():
            yield f"the first row id of snapshot {self._snapshot.snapshot_id}"
        for path, new in sorted(self._new.items(), key=lambda pair: (pair[1].first_row_id or 0, pair[1].rows)):
            had = self._old[path].first_row_id if path in self._old else None
            if had is None and new.first_row_id is not None and free <= new.first_row_id <= end - new.rows:
                free = new.first_row_id + new.rows
            elif had is None or had != new.first_row_id:
                yield f"the first row id of {path}"

    def _first_unused(self) -> int:
        earlier = (s for s in self._others if (s.sequence_number or 0) < (self._snapshot.sequence_number or 0))
        of_snapshots = (s.first_row_id + (s.added_rows or 0) for s in earlier if s.first_row_id is not None)
        of_files = (old.first_row_id + old.rows for old in self._old.values() if old.first_row_id is not None)
        return max((0, *of_snapshots, *of_files))


def _inherited(state: TableState, paths: set[str]) -> dict[str, _Inherited]:
    found: dict[str, _Inherited] = {}
    for manifest, listing in state.files.by_manifest():
        if not paths.isdisjoint(listing.data):
            found |= state.store.retrying(partial(_of_manifest, state, manifest), f"read {manifest.manifest_path}")
    return {path: inherited for path, inherited in found.items() if path in paths}


def _of_manifest(state: TableState, manifest: ManifestFile) -> dict[str, _Inherited]:
    """A live file without a first row id starts at the manifest's, after the rows of the earlier ones without."""
    found, start, rows_before = {}, first_row_id_of(manifest), 0
    for entry in stored_entries(state.store.io, manifest):
        if entry.status == ManifestEntryStatus.DELETED:
            continue
        file, first = entry.data_file, first_row_id(entry.data_file)
        if first is None and start is not None:
            first = start + rows_before
            rows_before += file.record_count
        sequence_number = manifest.sequence_number if entry.sequence_number is None else entry.sequence_number
        found[file.file_path] = _Inherited(first, sequence_number, file.record_count)
    return found
