"""Writes the delete files that remove chosen rows of a data file: position deletes in format v2, and a vector in v3."""

from collections.abc import Callable, Collection, Iterable, Iterator
from typing import IO, Protocol

import pyarrow as pa
from pyiceberg.manifest import DataFile, DataFileContent, FileFormat
from pyiceberg.schema import Schema
from pyroaring import BitMap

from fill_assets.iceberg import puffin
from fill_assets.iceberg.entry_format import with_fields
from fill_assets.iceberg.new_file import DELETE_SCHEMA, NewFile
from fill_assets.iceberg.positions import to_indices
from fill_assets.iceberg.table_state import TableState

_BATCH_ROWS = 1 << 15


class FileWriter(Protocol):
    """Stores new files in the partition of a data file."""

    def write(self, batches: Iterable[pa.RecordBatch], schema: Schema, beside: DataFile) -> list[NewFile]: ...

    def put(self, write: Callable[[IO[bytes]], object], beside: DataFile, suffix: str) -> tuple[str, int]: ...


def write_deletes(out: FileWriter, state: TableState, target: DataFile, rows: BitMap) -> list[DataFile]:
    """Store delete files for these positions of `target`, which may be a new file. Return their manifest records."""
    if state.is_v3:
        return [_write_vector(out, state, target, rows)]
    files = out.write(_position_deletes(target.file_path, rows), DELETE_SCHEMA, target)
    return [_deleting_from(target, file) for file in files]


def obsolete_deletes(state: TableState, removed: Collection[str], targets: Collection[str]) -> set[str]:
    """The delete files that a commit drops, which removes some data files and calls `write_deletes` for others.

    Equality deletes stay, since they cover other data files too.
    """
    absorbed = targets if state.is_v3 else ()
    return state.deletes.by_position.needed_only_by({*removed, *absorbed})


def _write_vector(out: FileWriter, state: TableState, target: DataFile, rows: BitMap) -> DataFile:
    """A data file has one vector, which readers apply in the place of all its earlier deletes by position."""
    if target.file_path in state.data_files:
        rows = rows | state.deletes.by_position.deleted(target.file_path)
    content, span = puffin.encode_file(target.file_path, rows)
    path, size = out.put(lambda file: file.write(content), target, "-deletes.puffin")
    return with_fields(
        _deleting_from(target, NewFile(path, len(rows), size, [])),
        file_format=FileFormat.PUFFIN,
        split_offsets=None,
        content_offset=span.start,
        content_size_in_bytes=len(span),
    )


def _deleting_from(target: DataFile, file: NewFile) -> DataFile:
    return with_fields(file.entry(target, DataFileContent.POSITION_DELETES), referenced_data_file=target.file_path)


def _position_deletes(path: str, rows: BitMap) -> Iterator[pa.RecordBatch]:
    positions = to_indices(rows)
    schema = DELETE_SCHEMA.as_arrow()
    for start in range(0, len(positions), _BATCH_ROWS):
        piece = positions[start : start + _BATCH_ROWS]
        yield pa.record_batch([pa.repeat(path, len(piece)), piece], schema)
