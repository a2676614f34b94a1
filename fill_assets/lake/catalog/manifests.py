"""Writes the manifests of one new snapshot. All low-level use of pyiceberg's writers stays here."""

import secrets
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial

from pyiceberg.manifest import (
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

from fill_assets.lake.catalog.entry_format import referenced_data_file, referring_to, with_reference
from fill_assets.lake.catalog.state import TableState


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
    notes: Mapping[str, str],
    new_location: Callable[[], str],
) -> Snapshot:
    """The child of `state`'s snapshot with these files added and removed. Nothing is committed."""
    snapshot_id = 1 + secrets.randbelow(2**63 - 1)
    sequence_number = state.table.metadata.next_sequence_number()

    def write_manifest(path: str, content: ManifestContent, spec: int, entries: list[ManifestEntry]) -> ManifestFile:
        kind = _DataManifestWriter if content == ManifestContent.DATA else _DeleteManifestWriter
        target, schema = state.store.io.new_output(path), state.schema_for_spec(spec)
        with kind(state.table.specs()[spec], schema, target, snapshot_id, "deflate") as out:
            for entry in entries:
                if entry.sequence_number is None:
                    out.add(entry)
                elif entry.data_file.file_path in removed:
                    out.delete(entry)
                else:
                    out.existing(entry)
        return out.to_manifest_file()

    groups: dict[tuple[ManifestContent, int], list[ManifestEntry]] = {}
    for file in added:
        content = ManifestContent.DATA if file.content == DataFileContent.DATA else ManifestContent.DELETES
        whole = referring_to(file, referenced_data_file(file))
        entry = ManifestEntry.from_args(status=ManifestEntryStatus.ADDED, data_file=whole)
        groups.setdefault((content, file.spec_id), []).append(entry)
    manifests = []
    for manifest in state.manifests:
        entries = state.entries(manifest)
        if any(entry.data_file.file_path in removed for entry in entries):
            groups.setdefault((ManifestContent(manifest.content), manifest.partition_spec_id), []).extend(entries)
        elif entries:
            manifests.append(manifest)
    for (content, spec), entries in groups.items():
        path = new_location()
        manifests.insert(
            0, state.store.retrying(partial(write_manifest, path, content, spec, entries), f"write {path}")
        )

    list_path = new_location()

    def write_list() -> None:
        target = state.store.io.new_output(list_path)
        with write_manifest_list(2, target, snapshot_id, state.snapshot_id, sequence_number, "deflate") as out:
            out.add_manifests(manifests)

    state.store.retrying(write_list, f"write {list_path}")
    return Snapshot.model_validate(
        {
            "snapshot-id": snapshot_id,
            "parent-snapshot-id": state.snapshot_id,
            "sequence-number": sequence_number,
            "manifest-list": list_path,
            "summary": Summary(Operation.OVERWRITE, **_counters(state, added, removed), **notes),
            "schema-id": state.schema.schema_id,
        }
    )


def _counters(state: TableState, added: Sequence[DataFile], removed: Collection[str]) -> dict[str, str]:
    """The standard summary fields, counted from the files and not from the parent's summary."""
    before = [entry.data_file for entry in state.live_entries]
    gone = [file for file in before if file.file_path in removed]
    after = [*(file for file in before if file.file_path not in removed), *added]
    counters = {"total-equality-deletes": 0}
    for data_word, word, files in (("added", "added", added), ("deleted", "removed", gone), ("total", "total", after)):
        data = [file for file in files if file.content == DataFileContent.DATA]
        deletes = [file for file in files if file.content != DataFileContent.DATA]
        counters |= {
            f"{data_word}-data-files": len(data),
            f"{data_word}-records": sum(file.record_count for file in data),
            f"{word}-delete-files": len(deletes),
            f"{word}-position-deletes": sum(file.record_count for file in deletes),
            f"{word}-files-size": sum(file.file_size_in_bytes for file in files),
        }
    return {name: str(count) for name, count in counters.items()}
