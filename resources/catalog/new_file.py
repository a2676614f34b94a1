"""A Parquet file written for the table: its name, and what a manifest must say of it."""

import posixpath
import re
import secrets
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields

import pyarrow.parquet as pq
from pyiceberg.manifest import DataFile, DataFileContent, FileFormat
from pyiceberg.schema import Schema
from pyiceberg.typedef import Record
from pyiceberg.types import LongType, NestedField, StringType

from resources.catalog.metrics import Metrics, add_column, leaves
from resources.catalog.state import TableState

DELETE_SCHEMA = Schema(
    NestedField(2147483546, "file_path", StringType(), required=True),
    NestedField(2147483545, "pos", LongType(), required=True),
)


def new_location(state: TableState, suffix: str) -> str:
    """A fresh location whose name says that this tool wrote it, for this table."""
    name = f"fill-comment-fields-{state.uuid[:8]}-{secrets.token_hex(12)}{suffix}"
    provider = state.table.location_provider()
    return provider.new_metadata_location(name) if suffix == ".avro" else provider.new_data_location(name)


def is_ours(state: TableState, location: str) -> bool:
    return bool(
        re.search(rf"[/-]fill-comment-fields-{state.uuid[:8]}-[0-9a-f]{{24}}[-a-z]*\.(parquet|avro)$", location)
    )


def other_than(ours: Iterable[str], kept: Iterable[str]) -> list[str]:
    """Our files that are not among `kept`, by name: a name is unique, while a folder has many spellings."""
    names = set(map(posixpath.basename, kept))
    return sorted({posixpath.basename(path): path for path in ours if posixpath.basename(path) not in names}.values())


@dataclass(frozen=True)
class NewFile(Metrics):
    """Plain data, so that it can be stored between the build and the commit."""

    path: str
    rows: int
    size: int
    split_offsets: list[int]
    tag: str | None = None
    """`Store.tag`, taken before the file was verified. Builds of version 1 have none."""

    @classmethod
    def describe(cls, state: TableState, path: str, size: int, footer: pq.FileMetaData, schema: Schema) -> "NewFile":
        """A file that holds every column of `schema`, in its order.

        A delete file is given no bounds. With them, DuckDB 1.4.4 skips it under any `IS NULL` filter.
        """
        file, first = cls(path, footer.num_rows, size, split_offsets(footer), state.store.tag(path)), 0
        properties = {"write.metadata.metrics.default": "none"} if schema is DELETE_SCHEMA else state.table.properties
        for column in schema.fields:
            add_column(file, column, footer, first, schema, properties)
            first += len(list(leaves(column)))
        return file

    @classmethod
    def spliced(
        cls,
        state: TableState,
        path: str,
        size: int,
        tag: str | None,
        footer: pq.FileMetaData,
        source: DataFile,
        encoded: Mapping[str, int],
    ) -> "NewFile":
        """A file whose columns are the source's, but for the `encoded` ones, each given with its first chunk."""
        file = cls(path, footer.num_rows, size, split_offsets(footer), tag)
        copied = {leaf.field_id for f in state.schema.fields if f.name not in encoded for leaf, _ in leaves(f)}
        for name in (field.name for field in fields(Metrics)):
            getattr(file, name).update({key: n for key, n in (getattr(source, name) or {}).items() if key in copied})
        for column in state.schema.fields:
            if column.name in encoded:
                add_column(file, column, footer, encoded[column.name], state.schema, state.table.properties)
        return file

    def entry(self, beside: DataFile | None = None, content: DataFileContent = DataFileContent.DATA) -> DataFile:
        """The manifest's record of this file, in the partition of the file it stands `beside`."""
        file = DataFile.from_args(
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
        )
        if beside:
            file.spec_id = beside.spec_id
        return file


def split_offsets(footer: pq.FileMetaData) -> list[int]:
    firsts = (footer.row_group(index).column(0) for index in range(footer.num_row_groups))
    return sorted({chunk.dictionary_page_offset or chunk.data_page_offset for chunk in firsts})
