"""A Parquet file written for the table: its name, and what a manifest must say of it."""

import posixpath
import re
import secrets
from collections.abc import Iterable
from dataclasses import dataclass

import pyarrow.parquet as pq
from pyiceberg.io.pyarrow import (
    compute_statistics_plan,
    data_file_statistics_from_parquet_metadata,
    parquet_path_to_id_mapping,
)
from pyiceberg.manifest import DataFile, DataFileContent, FileFormat
from pyiceberg.schema import Schema
from pyiceberg.typedef import Properties, Record
from pyiceberg.types import LongType, NestedField, StringType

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
class NewFile:
    """Plain data, so that it can be stored between the build and the commit."""

    path: str
    rows: int
    size: int
    column_sizes: dict[int, int]
    value_counts: dict[int, int]
    null_value_counts: dict[int, int]
    lower_bounds: dict[int, bytes]
    upper_bounds: dict[int, bytes]
    split_offsets: list[int]

    @classmethod
    def describe(cls, path: str, size: int, footer: pq.FileMetaData, schema: Schema, table: Properties) -> "NewFile":
        ids = parquet_path_to_id_mapping(schema)
        # Readers match a delete file to its data file by the whole path in its bounds.
        properties = {"write.metadata.metrics.default": "full"} if schema is DELETE_SCHEMA else table
        plan = compute_statistics_plan(schema, properties)
        stats = data_file_statistics_from_parquet_metadata(footer, plan, ids).to_serialized_dict()
        unbounded = {ids[column] for column in _columns_without_bounds(footer)}
        lower, upper = (
            {field: bound for field, bound in stats[side].items() if field not in unbounded}
            for side in ("lower_bounds", "upper_bounds")
        )
        counts = (stats["column_sizes"], stats["value_counts"], stats["null_value_counts"])
        return cls(path, footer.num_rows, size, *counts, lower, upper, stats["split_offsets"])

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
            lower_bounds=self.lower_bounds,
            upper_bounds=self.upper_bounds,
            split_offsets=self.split_offsets,
        )
        if beside:
            file.spec_id = beside.spec_id
        return file


def _columns_without_bounds(footer: pq.FileMetaData) -> set[str]:
    """Parquet gives no bounds to a row group with a very long value; the other groups' would not cover it."""
    groups = (footer.row_group(index) for index in range(footer.num_row_groups))
    return {
        chunk.path_in_schema
        for group in groups
        for chunk in map(group.column, range(group.num_columns))
        if chunk.is_stats_set and chunk.statistics.num_values and not chunk.statistics.has_min_max
    }
