"""A Parquet file written for the table: its name, and what a manifest must say of it."""

import posixpath
import re
import secrets
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass

import pyarrow.parquet as pq
from pyiceberg.manifest import DataFile, DataFileContent, FileFormat
from pyiceberg.partitioning import PartitionKey
from pyiceberg.schema import Schema
from pyiceberg.typedef import Record
from pyiceberg.types import LongType, NestedField, StringType

from fill_assets.iceberg.metrics import Metrics, measure
from fill_assets.iceberg.table_state import TableState

DELETE_SCHEMA = Schema(
    NestedField(2147483546, "file_path", StringType(), required=True),
    NestedField(2147483545, "pos", LongType(), required=True),
)
_LONGEST_FOLDER = 255


@dataclass(frozen=True)
class _Folder(PartitionKey):
    """A partition as a manifest states it. pyiceberg's own key starts from a row."""

    path: str

    def to_path(self) -> str:
        return self.path


def new_location(state: TableState, suffix: str, beside: DataFile | None = None) -> str:
    """A fresh location whose name says that this tool wrote it, for this table, in the partition of `beside`."""
    name = f"fill-comment-fields-{state.uuid[:8]}-{secrets.token_hex(12)}{suffix}"
    provider = state.table.location_provider()
    if suffix == ".avro":
        return provider.new_metadata_location(name)
    return provider.new_data_location(name, _folder(state, beside) if beside else None)


def _folder(state: TableState, file: DataFile) -> _Folder | None:
    """Names and values are URL-encoded. No reader goes by the folder, so one that cannot be spelled is left out."""
    spec, schema = state.specs[file.spec_id], state.schema_for_spec(file.spec_id)
    with suppress(OverflowError, ValueError):
        path = spec.partition_to_path(file.partition, schema)
        if 0 < len(path) <= _LONGEST_FOLDER:
            return _Folder([], spec, schema, path)
    return None


def is_ours(state: TableState, location: str) -> bool:
    pattern = rf"[/-]fill-comment-fields-{state.uuid[:8]}-[0-9a-f]{{24}}[-a-z]*\.(parquet|puffin|avro)$"
    return bool(re.search(pattern, location))


def other_than(ours: Iterable[str], kept: Iterable[str]) -> list[str]:
    """Our files that are not among `kept`, by name: a name is unique, while a folder has many spellings."""
    names = set(map(posixpath.basename, kept))
    return sorted({posixpath.basename(path): path for path in ours if posixpath.basename(path) not in names}.values())


@dataclass(frozen=True)
class NewFile(Metrics):
    """A written file and its metrics, as plain data that is stored between the build and the commit."""

    path: str
    rows: int
    size: int
    split_offsets: list[int]
    tag: str | None = None
    """`Store.tag`, taken before the file was verified. Builds in format 1 have none."""
    sort_order_id: int | None = None

    @classmethod
    def describe(
        cls,
        state: TableState,
        path: str,
        size: int,
        tag: str | None,
        footer: pq.FileMetaData,
        nans: Mapping[int, int],
        schema: Schema,
    ) -> "NewFile":
        """`nans` has the NaN counts that are known, by field id.

        A delete file is given no bounds. With them, DuckDB 1.4.4 skips it under any `IS NULL` filter.
        """
        file = cls(path, footer.num_rows, size, split_offsets(footer), tag)
        properties = {"write.metadata.metrics.default": "none"} if schema is DELETE_SCHEMA else state.table.properties
        measure(file, footer, nans, schema, properties)
        return file

    def entry(self, beside: DataFile | None = None, content: DataFileContent = DataFileContent.DATA) -> DataFile:
        """The manifest's record of this file, in the partition of the file it stands `beside`."""
        file = DataFile.from_args(
            _table_format_version=3,
            content=content,
            file_path=self.path,
            file_format=FileFormat.PARQUET,
            partition=beside.partition if beside else Record(),
            record_count=self.rows,
            file_size_in_bytes=self.size,
            column_sizes=self.column_sizes,
            value_counts=self.value_counts,
            null_value_counts=self.null_value_counts,
            nan_value_counts=self.nan_value_counts,
            lower_bounds=self.lower_bounds or None,
            upper_bounds=self.upper_bounds or None,
            split_offsets=self.split_offsets,
            sort_order_id=self.sort_order_id,
        )
        if beside:
            file.spec_id = beside.spec_id
        return file


def split_offsets(footer: pq.FileMetaData) -> list[int]:
    firsts = (footer.row_group(index).column(0) for index in range(footer.num_row_groups))
    return sorted({chunk.dictionary_page_offset or chunk.data_page_offset for chunk in firsts})
