"""Row lineage of format v3: each row's id, and the sequence number of the commit that last changed it."""

import base64
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import xxhash
from pyiceberg.manifest import DataFile, ManifestContent
from pyiceberg.schema import Schema
from pyiceberg.types import LongType, NestedField
from pyroaring import BitMap

from fill_assets.iceberg.entry_format import first_row_id
from fill_assets.iceberg.manifest_list import first_row_id_of
from fill_assets.iceberg.positions import Indices, to_indices
from fill_assets.iceberg.rows import StoredFile, opened
from fill_assets.iceberg.table_state import TableState
from fill_assets.iceberg.table_view import LAST_UPDATED_NAME, ROW_ID_NAME

ROW_ID = NestedField(2147483540, ROW_ID_NAME, LongType())
LAST_UPDATED = NestedField(2147483539, LAST_UPDATED_NAME, LongType())
COLUMNS = Schema(ROW_ID, LAST_UPDATED).as_arrow()
INHERITED = -1
"""Stands for NULL, with which a row takes its value from its file's manifest entry."""


@dataclass(frozen=True)
class Lineage:
    """Of some rows, in order."""

    row_ids: Indices
    last_updated: Indices

    @classmethod
    def stored_in(cls, file: StoredFile) -> "Lineage":
        """Of every row, with nothing inherited."""
        columns = (file.whole_column(field) for field in COLUMNS)
        return cls(*(column.fill_null(INHERITED).to_numpy() for column in columns))

    @classmethod
    def joined(cls, pieces: Iterable["Lineage"]) -> "Lineage":
        both = [np.empty((2, 0), np.int64), *(np.stack([piece.row_ids, piece.last_updated]) for piece in pieces)]
        return cls(*np.concatenate(both, axis=1))

    def __getitem__(self, rows: Indices | slice) -> "Lineage":
        return Lineage(self.row_ids[rows], self.last_updated[rows])

    def inheriting(self, state: TableState, path: str) -> "Lineage":
        """What readers show for this stored lineage of a whole file. With no first row id, its rows have none yet."""
        row_ids = self.row_ids
        if (first := first_row_id(state.data_files[path])) is not None:
            row_ids = np.where(row_ids == INHERITED, first + np.arange(len(row_ids)), row_ids)
        last_updated = np.where(self.last_updated == INHERITED, state.sequence_number(path), self.last_updated)
        return Lineage(row_ids, last_updated)

    def with_changes_at(self, positions: BitMap) -> "Lineage":
        """A changed row inherits the sequence number of the commit that adds its new file."""
        last_updated = self.last_updated.copy()
        last_updated[to_indices(positions)] = INHERITED
        return Lineage(self.row_ids, last_updated)

    def as_columns(self) -> pa.Table:
        sides = (self.row_ids, self.last_updated)
        return pa.table([pa.array(values, mask=values == INHERITED) for values in sides], COLUMNS)

    def appended_to(self, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        """Pass on the rows that this is the lineage of, with its two columns."""
        start = 0
        for batch in batches:
            own = self[start : start + batch.num_rows].as_columns()
            columns = [*batch.columns, *(column.combine_chunks() for column in own.columns)]
            yield pa.record_batch(columns, pa.schema([*batch.schema, *COLUMNS]))
            start += batch.num_rows

    @property
    def digest(self) -> str:
        return xxhash.xxh3_128_hexdigest(np.concatenate([self.row_ids, self.last_updated]).astype("<i8").data)


def stored_lineage(state: TableState, file: DataFile) -> Lineage:
    with opened(state, file) as stored:
        return Lineage.stored_in(stored)


def read_lineage(state: TableState, path: str) -> Lineage:
    """Of every row of a data file, deleted or not, as readers show it."""
    return stored_lineage(state, state.data_files[path]).inheriting(state, path)


def with_lineage(
    batches: Iterable[pa.RecordBatch], state: TableState, path: str, positions: BitMap, changed: BitMap
) -> Iterable[pa.RecordBatch]:
    """Rows from these positions of a data file, as a new file of the table stores them."""
    if not state.is_v3:
        return batches
    return read_lineage(state, path).with_changes_at(changed)[to_indices(positions)].appended_to(batches)


def lacks_row_ids(state: TableState) -> bool:
    """Whether the table was upgraded to format v3, and has rows to which its next commit is to assign ids."""
    manifests = (manifest for manifest in state.files.manifests if manifest.content == ManifestContent.DATA)
    return state.is_v3 and any(first_row_id_of(manifest) is None for manifest in manifests)


def has_row_ids(state: TableState) -> bool:
    return state.is_v3 and not lacks_row_ids(state)


def ids_to_text(row_ids: Indices) -> str:
    """Base64 of the Zstandard-compressed differences, each of eight bytes with the least first."""
    differences = np.diff(row_ids, prepend=0).astype("<i8")
    return base64.b64encode(pa.compress(differences.data, "zstd", asbytes=True)).decode()


def ids_from_text(text: str, count: int) -> Indices:
    differences = pa.decompress(base64.b64decode(text), 8 * count, "zstd")
    return np.cumsum(np.frombuffer(differences, "<i8"), dtype=np.int64)
