"""Writes the delete files that remove chosen rows of a data file. Format v2 has position deletes for that."""

from collections.abc import Callable, Iterable, Iterator

import pyarrow as pa
from pyiceberg.manifest import DataFile, DataFileContent
from pyiceberg.schema import Schema
from pyroaring import BitMap

from fill_assets.iceberg.delete_index import read_deletes
from fill_assets.iceberg.entry_format import referring_to
from fill_assets.iceberg.new_file import DELETE_SCHEMA, NewFile
from fill_assets.iceberg.positions import to_indices
from fill_assets.iceberg.store import Store

_BATCH_ROWS = 1 << 15

Write = Callable[[Iterable[pa.RecordBatch], Schema, DataFile], list[NewFile]]
"""Stores rows as Parquet files in the partition of a data file."""


def write_deletes(write: Write, target: DataFile, rows: BitMap) -> list[DataFile]:
    """Store delete files for these positions of `target`, and return their manifest records."""
    files = write(_position_deletes(target.file_path, rows), DELETE_SCHEMA, target)
    return [referring_to(file.entry(target, DataFileContent.POSITION_DELETES), target.file_path) for file in files]


def _position_deletes(path: str, rows: BitMap) -> Iterator[pa.RecordBatch]:
    positions = to_indices(rows)
    schema = DELETE_SCHEMA.as_arrow()
    for start in range(0, len(positions), _BATCH_ROWS):
        piece = positions[start : start + _BATCH_ROWS]
        yield pa.record_batch([pa.repeat(path, len(piece)), piece], schema)


def deletes_exactly(store: Store, files: list[DataFile], target: DataFile, rows: BitMap) -> bool:
    """Read delete files back, and tell whether they delete these rows of `target` and no others."""
    found = BitMap()
    for file in files:
        found |= read_deletes(store, file).get(target.file_path, BitMap())
    return found == rows and sum(file.record_count for file in files) == len(rows)
