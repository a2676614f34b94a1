"""Streams the rows of one data file in the table's current schema, each with its position."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import cached_property
from itertools import accumulate, islice
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from pyiceberg.manifest import DataFile
from pyiceberg.transforms import IdentityTransform
from pyroaring import BitMap

from fill_assets.errors import Refused, first_line
from fill_assets.iceberg.positions import Indices, to_indices
from fill_assets.iceberg.projection import by_id, children, conform, constant, field_id, with_ids
from fill_assets.iceberg.range_cache import RangeCache
from fill_assets.iceberg.store import blamed_on
from fill_assets.iceberg.table_view import TableView
from fill_assets.iceberg.v3_types import holds_nanoseconds

SLICE_BYTES = 16 << 20
"""About how much of a file is decoded at a time."""
_FIRST_SLICE_ROWS = 256
_MOST_SLICE_ROWS = 1 << 17
_READ_BUFFER = 2 << 20
_PADDING = 100
"""pyarrow reads this far past a chunk of the oldest writers."""


class Rows(NamedTuple):
    positions: Indices
    batch: pa.RecordBatch


def read_rows(
    state: TableView, file: DataFile, positions: BitMap | None = None, columns: Collection[str] | None = None
) -> Iterator[Rows]:
    """The rows at `positions` (all by default, deleted or not), in file order."""
    wanted = np.arange(file.record_count) if positions is None else to_indices(positions)
    if len(wanted):
        with opened(state, file) as stored:
            yield from stored.rows(wanted, columns)


@contextmanager
def opened(state: TableView, file: DataFile, counted: bool = True) -> Iterator["StoredFile"]:
    with state.store.decoding(file.file_path, file.file_size_in_bytes) as (cache, source):
        stored = StoredFile(state, file, cache, source)
        if counted and (rows := sum(group.num_rows for group in stored.groups)) != file.record_count:
            raise ValueError(f"it holds {rows} rows, expected {file.record_count}")
        yield stored


class StoredFile:
    """A data file, open for reading. Its columns are resolved by field id."""

    def __init__(self, state: TableView, file: DataFile, cache: RangeCache, source: object) -> None:
        self._state, self._file, self._source = state, file, source
        self.cache = cache
        self.footer = pq.read_metadata(source)
        self.schema = with_ids(self._reader().schema_arrow, state.name_mapping)
        self.places = by_id(self.schema)
        """For each field id, which of the file's columns has it."""

    @cached_property
    def groups(self) -> list[pq.RowGroupMetaData]:
        return [self.footer.row_group(index) for index in range(self.footer.num_row_groups)]

    @cached_property
    def leaves(self) -> list[range]:
        """For each of the file's columns, the numbers of its chunks in a row group."""
        ends = list(accumulate(_leaf_count(field.type) for field in self.schema))
        return [range(start, end) for start, end in zip([0, *ends], ends, strict=False)]

    def rows(self, wanted: Indices, columns: Collection[str] | None = None) -> Iterator[Rows]:
        """Read the rows at these positions. A field that is shown as a column comes with its struct."""
        fields = [path for path in self._state.shown_fields if ".".join(path) in (columns or ())]
        whole = None if columns is None else {*columns, *(path[0] for path in fields)}
        for positions, batch in self._rows(wanted, whole):
            for path in fields:
                cells = pc.struct_field(batch[path[0]], list(path[1:]))
                batch = batch.append_column(self._state.arrow_schema.field(".".join(path)), cells)
            yield Rows(positions, batch)

    def _rows(self, wanted: Indices, columns: Collection[str] | None) -> Iterator[Rows]:
        own = islice(self._state.arrow_schema, len(self._state.schema.fields))
        target = pa.schema(f for f in own if columns is None or f.name in columns)
        read = sorted(self.places[field_id(field)] for field in target if field_id(field) in self.places)
        for start, batch in self._slices(read, wanted, sparse=len(wanted) < self._file.record_count // 2):
            low, high = np.searchsorted(wanted, (start, start + batch.num_rows))
            if low < high:
                kept = batch if high - low == batch.num_rows else _taken(batch, wanted[low:high] - start)
                stored = dict(zip(read, kept.columns, strict=True))
                arrays = [self._column(field, stored, kept.num_rows) for field in target]
                yield Rows(wanted[low:high], pa.record_batch(arrays, target) if arrays else kept.select([]))

    def whole_column(self, field: pa.Field) -> pa.ChunkedArray:
        """Every cell of a column that need not be in the table's schema."""
        rows = self._file.record_count
        if (place := self.places.get(field_id(field))) is None:
            return pa.chunked_array([pa.nulls(rows, field.type)])
        slices = (batch for _, batch in self._slices([place], np.arange(rows), sparse=False))
        return pa.chunked_array([self._column(field, {place: b.column(0)}, b.num_rows) for b in slices], field.type)

    def never_null(self) -> set[str]:
        """The columns that the footer shows to have a value in every row."""

        def full(place: int) -> bool:
            chunks = (group.column(self.leaves[place][0]) for group in self.groups)
            return not pa.types.is_nested(self.schema.field(place).type) and all(
                chunk.is_stats_set and chunk.statistics.has_null_count and chunk.statistics.null_count == 0
                for chunk in chunks
            )

        fields = self._state.schema.fields
        return {f.name for f in fields if f.field_id in self.places and full(self.places[f.field_id])}

    @cached_property
    def _absent(self) -> dict[int | None, object]:
        """What the fields that the file lacks hold. A partition's value, even NULL, comes before a default."""
        return self._state.defaults | _partition_values(self._state, self._file)

    def _column(self, field: pa.Field, stored: dict[int, pa.Array], rows: int) -> pa.Array:
        if (place := self.places.get(field_id(field))) is None:
            return constant(self._absent.get(field_id(field)), field.type, rows)
        if holds_nanoseconds(field.type) and self._has_int96(place):
            raise Refused(
                f"The column {field.name} of {self._file.file_path} is stored as INT96, whose nanoseconds would be "
                "lost. Rewrite that file with the engine that reads it rightly."
            )
        try:
            return conform(stored[place], self.schema.field(place).type, field.type, self._absent)
        except (ValueError, pa.ArrowNotImplementedError, pa.ArrowTypeError) as error:
            raise Refused(
                f"The column {field.name} of {self._file.file_path} holds a value that its type in the table cannot "
                f"({first_line(error)}). Rewrite that file with the engine that reads it rightly."
            ) from None

    def _has_int96(self, place: int) -> bool:
        return any(self.footer.schema.column(leaf).physical_type == "INT96" for leaf in self.leaves[place])

    def _reader(self, dictionaries: Collection[int] = ()) -> pq.ParquetFile:
        """INT96 is read as microseconds: as nanoseconds, a date outside 1677 to 2262 would wrap."""
        return pq.ParquetFile(
            self._source,
            metadata=self.footer,
            read_dictionary=list(dictionaries),
            buffer_size=_READ_BUFFER,
            pre_buffer=False,
            coerce_int96_timestamp_unit="us",
            binary_type=pa.large_binary(),
            page_checksum_verification=True,
        )

    def _slices(self, places: list[int], wanted: Indices, sparse: bool) -> Iterator[tuple[int, pa.RecordBatch]]:
        """Decode the row groups that hold a wanted row, sizing each slice by the bytes of the one before.

        The footer alone cannot size them: a long body repeated through a dictionary takes no room there.
        """
        leaves = [leaf for place in places for leaf in self.leaves[place]]
        reader = self._reader(self._repetitive(places) if sparse else ()).reader
        edges = np.searchsorted(wanted, np.cumsum([0, *(group.num_rows for group in self.groups)]))
        needed = (group for group, count in zip(self.groups, np.diff(edges), strict=True) if count)
        self.cache.fetch(chunk_span(group.column(leaf), _PADDING) for group in needed for leaf in leaves)
        end, rows = 0, _FIRST_SLICE_ROWS
        for index, group in enumerate(self.groups):
            start, end = end, end + group.num_rows
            low, high = np.searchsorted(wanted, (start, end))
            if low == high:
                continue
            if not leaves:
                yield start, pa.record_batch([pa.nulls(group.num_rows)], ["none"]).select([])
                continue
            stored_bytes = sum(group.column(leaf).total_uncompressed_size for leaf in leaves)
            most = max(1, min(_MOST_SLICE_ROWS, SLICE_BYTES * group.num_rows // max(1, stored_bytes)))
            for batch in self._undamaged(reader.iter_batches(min(rows, most), [index], leaves, use_threads=False)):
                yield start, batch
                start += batch.num_rows
                if start > wanted[high - 1]:
                    break
                rows = max(1, min(rows * 16, SLICE_BYTES * batch.num_rows // max(1, batch.get_total_buffer_size())))
                reader.set_batch_size(min(rows, most))
            if start <= wanted[high - 1]:
                raise ValueError(f"row group {index} holds fewer rows than it states")

    def _undamaged(self, batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        """Blame a decoding error on this file, and not on one that the caller is writing meanwhile."""
        with blamed_on(self._file.file_path):
            yield from batches

    def _repetitive(self, places: list[int]) -> list[int]:
        """The chunks that are all dictionary indices, whose values need not be spelled out for rows not wanted."""
        flat = (self.leaves[place][0] for place in places if not pa.types.is_nested(self.schema.field(place).type))
        return [leaf for leaf in flat if all(_is_all_indices(group, leaf) for group in self.groups)]


def chunk_span(chunk: pq.ColumnChunkMetaData, padding: int = 0) -> range:
    start = min(filter(None, (chunk.dictionary_page_offset, chunk.data_page_offset)), default=0)
    return range(start, start + chunk.total_compressed_size + padding)


def _partition_values(state: TableView, file: DataFile) -> dict[int | None, object]:
    """By field id, the values that a file's identity partitions give to columns that it lacks."""
    spec = state.specs.get(getattr(file, "spec_id", -1))
    fields = enumerate(spec.fields if spec else ())
    return {f.source_id: file.partition[index] for index, f in fields if isinstance(f.transform, IdentityTransform)}


def _taken(batch: pa.RecordBatch, indices: Indices) -> pa.RecordBatch:
    return batch.take(indices) if batch.num_columns else batch[: len(indices)]


def _is_all_indices(group: pq.RowGroupMetaData, leaf: int) -> bool:
    chunk = group.column(leaf)
    return bool(chunk.has_dictionary_page and chunk.total_uncompressed_size < 8 * group.num_rows)


def _leaf_count(kind: pa.DataType) -> int:
    return sum(_leaf_count(child.type) for child in children(kind)) if pa.types.is_nested(kind) else 1
