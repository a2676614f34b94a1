"""Writes the manifests of one new snapshot. All low-level use of pyiceberg's writers stays here."""

import math
import secrets
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial

from pyiceberg.avro.file import AvroOutputFile
from pyiceberg.manifest import (
    DataFile,
    DataFileContent,
    ManifestContent,
    ManifestEntry,
    ManifestEntryStatus,
    ManifestFile,
    ManifestWriterV2,
)
from pyiceberg.table.snapshots import Operation, Snapshot, Summary
from pyiceberg.typedef import TableVersion
from pyiceberg.types import NestedField, StructType

from fill_assets.iceberg.entry_format import entry_key, entry_schema, with_fields
from fill_assets.iceberg.manifest_list import as_listed, with_row_ids, write_manifest_list
from fill_assets.iceberg.metadata_cache import totals
from fill_assets.iceberg.new_file import is_ours
from fill_assets.iceberg.table_state import TableState

FEWEST_ENTRIES = 64
"""A commit writes the list of manifests, and each manifest that it changes. Both stay short if a manifest holds the
square root of the table's entries, or else this many. So a larger one is split, and small ones of ours are merged."""


class _ManifestWriter(ManifestWriterV2):
    """Of data or of deletes, in the table's format version."""

    def __init__(self, state: TableState, content: ManifestContent, spec_id: int, path: str, snapshot_id: int) -> None:
        target = state.store.io.new_output(path)
        super().__init__(state.specs[spec_id], state.schema_for_spec(spec_id), target, snapshot_id, "deflate")
        self._content, self._version = content, state.table.format_version

    def content(self) -> ManifestContent:
        return self._content

    @property
    def version(self) -> TableVersion:
        return self._version

    @property
    def _meta(self) -> dict[str, str]:
        return {**super()._meta, "content": self._content.name.lower()}

    def new_writer(self) -> AvroOutputFile[ManifestEntry]:
        """pyiceberg requires a partition field if its source is required, but a void one is always NULL."""
        fields = self._spec.partition_type(self._schema).fields
        partition = StructType(*(NestedField(field.field_id, field.name, field.field_type) for field in fields))
        stored = entry_schema(partition, self._version, self._content)
        in_memory = entry_schema(partition, 3, self._content)
        return AvroOutputFile[ManifestEntry](self._output_file, stored, "manifest_entry", in_memory, self._meta)


def write_snapshot(
    state: TableState,
    added: Sequence[DataFile],
    removed: Collection[str],
    summary: Mapping[str, str],
    new_location: Callable[[], str],
    erases: bool = False,
) -> Snapshot:
    """The child of `state`'s snapshot with these files added, and removed by `entry_key`. Nothing is committed.

    The entry of a removed file loses its bounds, which are cell values. If the commit `erases`, the entries of files
    that earlier commits removed are left out too.
    """
    snapshot_id = 1 + secrets.randbelow(2**63 - 1)
    sequence_number = state.table.metadata.next_sequence_number()

    def write_manifest(path: str, content: ManifestContent, spec: int, entries: list[ManifestEntry]) -> ManifestFile:
        with _ManifestWriter(state, content, spec, path, snapshot_id) as out:
            for entry in entries:
                if entry.sequence_number is None:
                    out.add(entry)
                elif entry_key(entry.data_file) in removed:
                    out.delete(_without_bounds(entry))
                else:
                    out.existing(entry)
        return as_listed(out.to_manifest_file(), sequence_number)

    groups: dict[tuple[ManifestContent, int], list[ManifestEntry]] = {}
    for file in added:
        content = ManifestContent.DATA if file.content == DataFileContent.DATA else ManifestContent.DELETES
        entry = ManifestEntry.from_args(status=ManifestEntryStatus.ADDED, data_file=with_fields(file))
        groups.setdefault((content, file.spec_id), []).append(entry)
    most = max(FEWEST_ENTRIES, math.isqrt(len(state.files.entries)))
    manifests = []
    for manifest, listing in state.files.by_manifest():
        kind = (ManifestContent(manifest.content), manifest.partition_spec_id)
        fits = kind in groups and len(groups[kind]) + len(listing.entries) <= most // 2
        outdated = not listing.by_key.keys().isdisjoint(removed) or (erases and manifest.deleted_files_count != 0)
        if listing.entries and (outdated or (fits and is_ours(state, manifest.manifest_path))):
            groups.setdefault(kind, []).extend(listing.entries)
        elif listing.entries:
            manifests.append(manifest)
    for (content, spec), entries in groups.items():
        for piece in _pieces(entries, removed, most):
            path = new_location()
            write = partial(write_manifest, path, content, spec, piece)
            manifests.insert(0, state.store.retrying(write, f"write {path}"))

    fields = {
        "snapshot-id": snapshot_id,
        "parent-snapshot-id": state.snapshot_id,
        "sequence-number": sequence_number,
        "manifest-list": new_location(),
        "summary": Summary(Operation.OVERWRITE, **_counters(state, added, removed), **summary),
        "schema-id": state.schema.schema_id,
    }
    if (first := state.next_row_id) is not None:
        manifests, next_row_id = with_row_ids(manifests, first)
        fields |= {"first-row-id": first, "added-rows": next_row_id - first}
    snapshot = Snapshot.model_validate(fields)

    def write_list() -> None:
        write_manifest_list(state.store.io, snapshot, manifests, state.table.format_version)

    state.store.retrying(write_list, f"write {snapshot.manifest_list}")
    return snapshot


def _without_bounds(entry: ManifestEntry) -> ManifestEntry:
    file = entry.data_file
    bare = with_fields(file, lower_bounds=None, upper_bounds=None)
    return ManifestEntry(*(bare if entry[place] is file else entry[place] for place in range(len(entry))))


def _pieces(entries: list[ManifestEntry], removed: Collection[str], most: int) -> list[list[ManifestEntry]]:
    """Oldest first, as batches take them, so that a later batch rewrites few. A removed entry takes no room."""
    pieces: list[list[ManifestEntry]] = [[]]
    room = most
    for entry in sorted(entries, key=lambda e: (e.sequence_number is None, e.sequence_number, e.data_file.file_path)):
        if entry_key(entry.data_file) not in removed:
            if not room:
                pieces.append([])
                room = most
            room -= 1
        pieces[-1].append(entry)
    return pieces


def _counters(state: TableState, added: Sequence[DataFile], removed: Collection[str]) -> dict[str, str]:
    """The standard summary fields, counted from the files and not from the parent's summary."""
    entries = state.files.entries
    came = totals(added)
    gone = totals(entries[path].data_file for path in removed if path in entries)
    counters: dict[str, int] = {}
    for name in ("data-files", "records", "delete-files", "position-deletes", "equality-deletes", "files-size"):
        before = sum(listing.totals[name] for listing in state.files.listings)
        counters |= {
            f"added-{name}": came[name],
            f"{'deleted' if name in ('data-files', 'records') else 'removed'}-{name}": gone[name],
            f"total-{name}": before + came[name] - gone[name],
        }
    return {name: str(count) for name, count in counters.items()}
