"""Writes the manifests of one new snapshot. All low-level use of pyiceberg's writers stays here."""

import math
import secrets
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial

from pyiceberg.manifest import (
    DATA_FILE_TYPE,
    DataFile,
    DataFileContent,
    ManifestContent,
    ManifestEntry,
    ManifestEntryStatus,
    ManifestFile,
    ManifestWriterV2,
    data_file_with_partition,
    manifest_entry_schema_with_data_file,
    write_manifest_list,
)
from pyiceberg.schema import Schema
from pyiceberg.table.snapshots import Operation, Snapshot, Summary
from pyiceberg.typedef import TableVersion
from pyiceberg.types import NestedField, StructType

from fill_assets.iceberg.entry_format import referenced_data_file, referring_to, with_reference
from fill_assets.iceberg.metadata_cache import totals
from fill_assets.iceberg.new_file import is_ours
from fill_assets.iceberg.table_state import TableState

FEWEST_ENTRIES = 64
"""A commit writes the list of manifests, and each manifest that it changes. Both stay short if a manifest holds the
square root of the table's entries, or else this many. So a larger one is split, and small ones of ours are merged."""
_BOUNDS = [place for place, field in enumerate(DATA_FILE_TYPE[2].fields) if field.name.endswith("_bounds")]


class _DataManifestWriter(ManifestWriterV2):
    def _data_file_type(self, version: TableVersion) -> StructType:
        """pyiceberg requires a partition field if its source is required, but a void one is always NULL."""
        fields = self._spec.partition_type(self._schema).fields
        optional = StructType(*(NestedField(field.field_id, field.name, field.field_type) for field in fields))
        return data_file_with_partition(optional, version)

    def _with_partition(self, format_version: TableVersion) -> Schema:
        return manifest_entry_schema_with_data_file(format_version, self._data_file_type(format_version))


class _DeleteManifestWriter(_DataManifestWriter):
    def _with_partition(self, format_version: TableVersion) -> Schema:
        return with_reference(self._data_file_type(format_version))

    def content(self) -> ManifestContent:
        return ManifestContent.DELETES

    @property
    def _meta(self) -> dict[str, str]:
        return {**super()._meta, "content": "deletes"}


def write_snapshot(
    state: TableState,
    added: Sequence[DataFile],
    removed: Collection[str],
    summary: Mapping[str, str],
    new_location: Callable[[], str],
    erases: bool = False,
) -> Snapshot:
    """The child of `state`'s snapshot with these files added and removed. Nothing is committed.

    The entry of a removed file loses its bounds, which are cell values. If the commit `erases`, the entries of files
    that earlier commits removed are left out too.
    """
    snapshot_id = 1 + secrets.randbelow(2**63 - 1)
    sequence_number = state.table.metadata.next_sequence_number()

    def write_manifest(path: str, content: ManifestContent, spec: int, entries: list[ManifestEntry]) -> ManifestFile:
        kind = _DataManifestWriter if content == ManifestContent.DATA else _DeleteManifestWriter
        target, schema = state.store.io.new_output(path), state.schema_for_spec(spec)
        with kind(state.specs[spec], schema, target, snapshot_id, "deflate") as out:
            for entry in entries:
                if entry.sequence_number is None:
                    out.add(entry)
                elif entry.data_file.file_path in removed:
                    out.delete(_without_bounds(entry))
                else:
                    out.existing(entry)
        return out.to_manifest_file()

    groups: dict[tuple[ManifestContent, int], list[ManifestEntry]] = {}
    for file in added:
        content = ManifestContent.DATA if file.content == DataFileContent.DATA else ManifestContent.DELETES
        whole = referring_to(file, referenced_data_file(file))
        entry = ManifestEntry.from_args(status=ManifestEntryStatus.ADDED, data_file=whole)
        groups.setdefault((content, file.spec_id), []).append(entry)
    most = max(FEWEST_ENTRIES, math.isqrt(len(state.files.entries)))
    manifests = []
    for manifest, listing in state.files.by_manifest():
        kind = (ManifestContent(manifest.content), manifest.partition_spec_id)
        fits = kind in groups and len(groups[kind]) + len(listing.entries) <= most // 2
        outdated = not listing.by_path.keys().isdisjoint(removed) or (erases and manifest.deleted_files_count != 0)
        if listing.entries and (outdated or (fits and is_ours(state, manifest.manifest_path))):
            groups.setdefault(kind, []).extend(listing.entries)
        elif listing.entries:
            manifests.append(manifest)
    for (content, spec), entries in groups.items():
        for piece in _pieces(entries, removed, most):
            path = new_location()
            write = partial(write_manifest, path, content, spec, piece)
            manifests.insert(0, state.store.retrying(write, f"write {path}"))

    list_path = new_location()

    def write_list() -> None:
        target = state.store.io.new_output(list_path)
        with write_manifest_list(2, target, snapshot_id, state.snapshot_id, sequence_number, "deflate") as out:
            out.add_manifests(manifests)

    state.store.retrying(write_list, f"write {list_path}")
    fields = {
        "snapshot-id": snapshot_id,
        "parent-snapshot-id": state.snapshot_id,
        "sequence-number": sequence_number,
        "manifest-list": list_path,
        "summary": Summary(Operation.OVERWRITE, **_counters(state, added, removed), **summary),
        "schema-id": state.schema.schema_id,
    }
    return Snapshot.model_validate(fields)


def _without_bounds(entry: ManifestEntry) -> ManifestEntry:
    file = entry.data_file
    bare = DataFile(*(None if place in _BOUNDS else file[place] for place in range(len(file))))
    bare.spec_id = file.spec_id
    return ManifestEntry(*(bare if entry[place] is file else entry[place] for place in range(len(entry))))


def _pieces(entries: list[ManifestEntry], removed: Collection[str], most: int) -> list[list[ManifestEntry]]:
    """Oldest first, as batches take them, so that a later batch rewrites few. A removed entry takes no room."""
    pieces: list[list[ManifestEntry]] = [[]]
    room = most
    for entry in sorted(entries, key=lambda e: (e.sequence_number is None, e.sequence_number, e.data_file.file_path)):
        if entry.data_file.file_path not in removed:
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
    counters = {"total-equality-deletes": 0}
    for name in ("data-files", "records", "delete-files", "position-deletes", "files-size"):
        before = sum(listing.totals[name] for listing in state.files.listings)
        counters |= {
            f"added-{name}": came[name],
            f"{'deleted' if name in ('data-files', 'records') else 'removed'}-{name}": gone[name],
            f"total-{name}": before + came[name] - gone[name],
        }
    return {name: str(count) for name, count in counters.items()}
