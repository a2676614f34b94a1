"""A snapshot's list of manifests, with the `first_row_id` of format v3, which pyiceberg neither reads nor writes."""

from collections.abc import Sequence

from pyiceberg.avro.file import AvroFile, AvroOutputFile
from pyiceberg.io import FileIO
from pyiceberg.manifest import (
    MANIFEST_LIST_FILE_SCHEMAS,
    UNASSIGNED_SEQ,
    ManifestContent,
    ManifestFile,
    PartitionFieldSummary,
)
from pyiceberg.table.snapshots import Snapshot
from pyiceberg.typedef import TableVersion

_IN_MEMORY = MANIFEST_LIST_FILE_SCHEMAS[3]
_FIRST_ROW_ID = [field.name for field in _IN_MEMORY.fields].index("first_row_id")


def first_row_id_of(manifest: ManifestFile) -> int | None:
    found: int | None = manifest[_FIRST_ROW_ID]
    return found


def read_manifest_list(io: FileIO, path: str) -> list[ManifestFile]:
    with AvroFile[ManifestFile](
        io.new_input(path),
        _IN_MEMORY,
        read_types={-1: ManifestFile, 508: PartitionFieldSummary},
        read_enums={517: ManifestContent},
    ) as manifests:
        return list(manifests)


def as_listed(new: ManifestFile, sequence_number: int) -> ManifestFile:
    """The record of a manifest that pyiceberg has just written, for the snapshot with this sequence number."""
    listed = _with_first_row_id(new, None)
    listed.sequence_number = sequence_number
    if listed.min_sequence_number == UNASSIGNED_SEQ:
        listed.min_sequence_number = sequence_number
    return listed


def with_row_ids(manifests: Sequence[ManifestFile], next_row_id: int) -> tuple[list[ManifestFile], int]:
    """Give each data manifest that has none a range of row ids. Also return the next id that is free after that."""
    assigned = []
    for manifest in manifests:
        if manifest.content == ManifestContent.DATA and first_row_id_of(manifest) is None:
            assigned.append(_with_first_row_id(manifest, next_row_id))
            next_row_id += (manifest.added_rows_count or 0) + (manifest.existing_rows_count or 0)
        else:
            assigned.append(manifest)
    return assigned, next_row_id


def _with_first_row_id(manifest: ManifestFile, first_row_id: int | None) -> ManifestFile:
    return ManifestFile(*(manifest[place] for place in range(_FIRST_ROW_ID)), first_row_id)


def write_manifest_list(io: FileIO, snapshot: Snapshot, manifests: list[ManifestFile], version: TableVersion) -> None:
    metadata = {
        "snapshot-id": str(snapshot.snapshot_id),
        "parent-snapshot-id": str(snapshot.parent_snapshot_id or "null"),
        "sequence-number": str(snapshot.sequence_number),
        "format-version": str(version),
        "avro.codec": "deflate",
    }
    if snapshot.first_row_id is not None:
        metadata["first-row-id"] = str(snapshot.first_row_id)
    target, schema = io.new_output(snapshot.manifest_list), MANIFEST_LIST_FILE_SCHEMAS[version]
    with AvroOutputFile[ManifestFile](target, schema, "manifest_file", _IN_MEMORY, metadata) as out:
        out.write_block(manifests)
