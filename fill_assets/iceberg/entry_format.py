"""A manifest entry with `referenced_data_file`, which format v2 allows and pyiceberg's v2 schema leaves out.

Java applies a delete file that has neither it nor bounds to every older file of the partition.
"""

from pyiceberg import manifest
from pyiceberg.avro.file import AvroFile
from pyiceberg.io import FileIO
from pyiceberg.manifest import DATA_FILE_TYPE, DataFile, DataFileContent, FileFormat, ManifestEntry, ManifestEntryStatus
from pyiceberg.schema import Schema
from pyiceberg.types import NestedField, StringType, StructType

_REFERENCE = NestedField(143, "referenced_data_file", StringType())
_REFERENCE_PLACE = len(DATA_FILE_TYPE[2].fields)


def with_reference(data_file: StructType) -> Schema:
    """The schema of an entry whose file has these fields and the reference."""
    return manifest.manifest_entry_schema_with_data_file(2, StructType(*data_file.fields, _REFERENCE))


_READ_SCHEMA = with_reference(DATA_FILE_TYPE[2])


def referenced_data_file(file: DataFile) -> str | None:
    return file[_REFERENCE_PLACE] if len(file) > _REFERENCE_PLACE else None


def referring_to(file: DataFile, data_file: str | None) -> DataFile:
    referring = DataFile(*(file[place] for place in range(_REFERENCE_PLACE)), data_file)
    referring.spec_id = file.spec_id
    return referring


def read_live_entries(io: FileIO, file: manifest.ManifestFile) -> list[ManifestEntry]:
    with AvroFile[ManifestEntry](
        io.new_input(file.manifest_path),
        _READ_SCHEMA,
        read_types={-1: ManifestEntry, 2: DataFile},
        read_enums={0: ManifestEntryStatus, 101: FileFormat, 134: DataFileContent},
    ) as entries:
        return [manifest._inherit_from_manifest(e, file) for e in entries if e.status != ManifestEntryStatus.DELETED]
