"""Streams the rows of one data file in the table's current schema, each with its position."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pyiceberg.io.pyarrow import _get_column_projection_values, _to_requested_schema, pyarrow_to_schema
from pyiceberg.manifest import DataFile
from pyiceberg.schema import Schema
from pyroaring import BitMap

from resources.catalog.positions import Indices, to_indices
from resources.catalog.state import TableState

SLICE_BYTES = 16 << 20
"""About how much of a file is decoded at a time."""
_FIRST_SLICE_ROWS = 256
_MOST_SLICE_ROWS = 1 << 17
_READ_BUFFER = 2 << 20


class Rows(NamedTuple):
    positions: Indices
    batch: pa.RecordBatch


def read_rows(
    state: TableState, file: DataFile, positions: BitMap | None = None, columns: Collection[str] | None = None
) -> Iterator[Rows]:
    """The rows at `positions` (all by default, deleted or not), in file order. Columns are resolved by field id."""
    wanted = np.arange(file.record_count) if positions is None else to_indices(positions)
    if not len(wanted):
        return
    schema = state.schema if columns is None else Schema(*(f for f in state.schema.fields if f.name in columns))
    target = schema.as_arrow()
    with _opened(state, file) as (parquet, stored):
        ids = {field.field_id for field in schema.fields}
        present = Schema(*([field for field in stored.fields if field.field_id in ids] or stored.fields[:1]))
        constants = _get_column_projection_values(
            file, schema, state.schema, state.table.specs().get(getattr(file, "spec_id", -1)), set(present.field_ids)
        )
        for start, batch in _slices(parquet, [field.name for field in present.fields], wanted):
            low, high = np.searchsorted(wanted, (start, start + batch.num_rows))
            if low < high:
                kept = batch if high - low == batch.num_rows else batch.take(wanted[low:high] - start)
                projected = _to_requested_schema(
                    schema, present, kept, downcast_ns_timestamp_to_us=True, projected_missing_fields=constants
                )
                yield Rows(wanted[low:high], projected.cast(target))


def read_as_stored(state: TableState, file: DataFile) -> Iterator[pa.RecordBatch]:
    """Every row of a file in its own schema, with dictionaries left encoded, which is far quicker to digest."""
    with _opened(state, file, keep_dictionaries=True) as (parquet, _):
        yield from (batch for _, batch in _slices(parquet, parquet.schema_arrow.names, np.arange(file.record_count)))


def never_null(state: TableState, file: DataFile) -> set[str]:
    """The columns that the file's footer shows to have a value in every row."""
    with _opened(state, file) as (parquet, stored):
        groups = [parquet.metadata.row_group(index) for index in range(parquet.num_row_groups)]
        chunks = [group.column(index) for group in groups for index in range(group.num_columns)]
        doubtful = {
            chunk.path_in_schema
            for chunk in chunks
            if not (chunk.is_stats_set and chunk.statistics.has_null_count and chunk.statistics.null_count == 0)
        }
        full = {f.field_id for f in stored.fields if f.field_type.is_primitive and f.name not in doubtful}
    return {field.name for field in state.schema.fields if field.field_id in full}


@contextmanager
def _opened(
    state: TableState, file: DataFile, keep_dictionaries: bool = False
) -> Iterator[tuple[pq.ParquetFile, Schema]]:
    with state.store.decoding(file.file_path, file.file_size_in_bytes) as source:
        footer = pq.read_metadata(source)
        first = [*map(footer.row_group(0).column, range(footer.num_columns))] if keep_dictionaries else []
        parquet = pq.ParquetFile(
            source,
            metadata=footer,
            read_dictionary=[chunk.path_in_schema for chunk in first if chunk.has_dictionary_page],
            buffer_size=_READ_BUFFER,
            pre_buffer=False,
            binary_type=pa.large_binary(),
        )
        if parquet.metadata.num_rows != file.record_count:
            raise ValueError(f"it holds {parquet.metadata.num_rows} rows, expected {file.record_count}")
        mapping = state.table.name_mapping()
        yield parquet, pyarrow_to_schema(footer.schema.to_arrow_schema(), mapping, downcast_ns_timestamp_to_us=True)


def _slices(parquet: pq.ParquetFile, names: list[str], wanted: Indices) -> Iterator[tuple[int, pa.RecordBatch]]:
    """Decode the row groups that hold a wanted row, sizing each slice by the bytes of the one before.

    The footer alone cannot size them: a long body repeated through a dictionary takes no room there.
    """
    end, rows = 0, _FIRST_SLICE_ROWS
    for index in range(parquet.num_row_groups):
        group = parquet.metadata.row_group(index)
        start, end = end, end + group.num_rows
        low, high = np.searchsorted(wanted, (start, end))
        if low == high:
            continue
        chunks = (group.column(column) for column in range(group.num_columns))
        stored_bytes = sum(chunk.total_uncompressed_size for chunk in chunks if chunk.path_in_schema in names)
        most = max(1, min(_MOST_SLICE_ROWS, SLICE_BYTES * group.num_rows // max(1, stored_bytes)))
        for batch in parquet.iter_batches(min(rows, most), [index], names, use_threads=False):
            yield start, batch
            start += batch.num_rows
            if start > wanted[high - 1]:
                break
            rows = max(1, min(rows * 16, SLICE_BYTES * batch.num_rows // max(1, batch.get_total_buffer_size())))
            parquet.reader.set_batch_size(min(rows, most))
