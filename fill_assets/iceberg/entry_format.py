"""Manifest entries as the spec defines them, with the fields that pyiceberg leaves out or types otherwise.

In memory a file's record has every field of format v3, whatever the table's version.
"""

from collections.abc import Iterator

from pyiceberg import manifest
from pyiceberg.avro.file import AvroFile
from pyiceberg.io import FileIO
from pyiceberg.manifest import (
    DATA_FILE_TYPE,
    DataFile,
    DataFileContent,
    FileFormat,
    ManifestContent,
    ManifestEntry,
    ManifestEntryStatus,
    ManifestFile,
)
from pyiceberg.schema import Schema
from pyiceberg.typedef import TableVersion
from pyiceberg.types import IntegerType, ListType, NestedField, StructType, TimestampNanoType
from pyiceberg.utils.schema_conversion import LOGICAL_FIELD_TYPE_MAPPING

from fill_assets.iceberg.manifest_list import first_row_id_of

_PLACES = {field.name: place for place, field in enumerate(DATA_FILE_TYPE[3].fields)}
_EQUALITY_IDS = NestedField(135, "equality_ids", ListType(136, IntegerType()))
"""pyiceberg has longs here, on which Java fails."""

# pyiceberg writes this Avro type for an identity partition on nanoseconds, and lacks the entry by which to read it.
LOGICAL_FIELD_TYPE_MAPPING.setdefault(("timestamp-nanos", "long"), TimestampNanoType())


def entry_schema(partition: StructType, version: TableVersion, content: ManifestContent) -> Schema:
    """The schema in which entries are written.

    A delete file states `referenced_data_file` in v2 as well, or Java applies it to every older file of its partition.
    """
    names = {field.name for field in DATA_FILE_TYPE[version].fields}
    if content == ManifestContent.DELETES:
        names.add("referenced_data_file")
    fields = (field for field in manifest.data_file_with_partition(partition, 3).fields if field.name in names)
    data_file = StructType(*(_EQUALITY_IDS if field.name == _EQUALITY_IDS.name else field for field in fields))
    return manifest.manifest_entry_schema_with_data_file(version, data_file)


def with_fields(file: DataFile, **values: object) -> DataFile:
    """A copy of a file's record with these values, and NULL in any field that the record lacks."""
    own = {name: file[place] if place < len(file) else None for name, place in _PLACES.items()}
    copy = DataFile(*(own | values).values())
    copy.spec_id = file.spec_id
    return copy


def first_row_id(file: DataFile) -> int | None:
    """None before format v3, and in an upgraded table until its first commit."""
    found: int | None = file[_PLACES["first_row_id"]]
    return found


def referenced_data_file(file: DataFile) -> str | None:
    found: str | None = file[_PLACES["referenced_data_file"]]
    return found


def is_deletion_vector(file: DataFile) -> bool:
    return bool(file.file_format == FileFormat.PUFFIN)


def is_equality_delete(file: DataFile) -> bool:
    return bool(file.content == DataFileContent.EQUALITY_DELETES)


def content_span(vector: DataFile) -> range:
    """The bytes of a deletion vector in its Puffin file."""
    offset, size = (vector[_PLACES[name]] or 0 for name in ("content_offset", "content_size_in_bytes"))
    return range(offset, offset + size)


def entry_key(file: DataFile) -> str:
    """What tells a live entry from the others. That is its path, except that one Puffin file holds many vectors."""
    if is_deletion_vector(file):
        return f"{file.file_path} at {content_span(file).start} for {referenced_data_file(file)}"
    return file.file_path


def stored_entries(io: FileIO, file: ManifestFile) -> Iterator[ManifestEntry]:
    """Every entry of a manifest as it is stored, with nothing inherited."""
    with AvroFile[ManifestEntry](
        io.new_input(file.manifest_path),
        manifest.MANIFEST_ENTRY_SCHEMAS[3],
        read_types={-1: ManifestEntry, 2: DataFile},
        read_enums={0: ManifestEntryStatus, 101: FileFormat, 134: DataFileContent},
    ) as entries:
        yield from entries


def read_live_entries(io: FileIO, file: ManifestFile) -> list[ManifestEntry]:
    """The entries that are not deleted, with what they inherit from the manifest."""
    stored = (entry for entry in stored_entries(io, file) if entry.status != ManifestEntryStatus.DELETED)
    entries = [manifest._inherit_from_manifest(entry, file) for entry in stored]
    if (next_row_id := first_row_id_of(file)) is not None:
        for data_file in (entry.data_file for entry in entries if first_row_id(entry.data_file) is None):
            data_file[_PLACES["first_row_id"]] = next_row_id
            next_row_id += data_file.record_count
    return entries
