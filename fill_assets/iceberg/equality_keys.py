"""The columns that an equality delete compares, read from a data file or a delete file in a form that can be joined."""

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
from pyiceberg.manifest import DataFile
from pyiceberg.schema import prune_columns

from fill_assets.iceberg.column_bounds import Extent, extent_of
from fill_assets.iceberg.entry_format import is_equality_delete
from fill_assets.iceberg.projection import every_id, plain
from fill_assets.iceberg.rows import opened
from fill_assets.iceberg.table_view import TableView


class EqualityColumns:
    """A column that the table has dropped still counts, and one that a data file lacks reads as its default."""

    def __init__(self, view: TableView, field_ids: tuple[int, ...]) -> None:
        schema = prune_columns(view.newest_schema_with(field_ids), set(field_ids))
        self._view = TableView(view.table, view.store, planned=schema)
        self.field_ids = field_ids
        self.names = [str(field_id) for field_id in field_ids]
        self.types = tuple((field_id, str(schema.find_type(field_id))) for field_id in field_ids)
        """Keys that were read with other types, before a promotion, cannot be joined with these."""

    def extents(self, file: DataFile) -> list[Extent]:
        """Of the top-level columns. Writers disagree on how to count the NULLs of a struct's field."""
        columns = self._view.schema.fields
        return [extent_of(self._view, file, column) for column in columns if column.field_type.is_primitive]

    def read(self, file: DataFile) -> pl.DataFrame:
        """A row for each row of the file, in order."""
        with opened(self._view, file) as stored:
            has = {field_id for field in stored.schema for field_id in every_id(field)}
            if is_equality_delete(file) and not has.issuperset(self.field_ids):
                raise ValueError("it lacks a column that its manifest entry says it deletes by")
            batches = [rows.batch for rows in stored.rows(np.arange(file.record_count))]
        cells = pa.Table.from_batches(batches, self._view.arrow_schema)
        return pl.DataFrame({name: _joinable(values) for name, values in _leaves(cells.schema, cells.columns).items()})


def _leaves(fields: pa.Schema | pa.StructType, columns: list[pa.ChunkedArray]) -> dict[str, pa.Array]:
    """The primitive fields by their ids. The fields of a NULL struct are NULL."""
    found: dict[str, pa.Array] = {}
    for field, values in zip(fields, columns, strict=True):
        if pa.types.is_struct(field.type):
            found |= _leaves(field.type, values.flatten())
        else:
            found[str(every_id(field)[0])] = values.combine_chunks()
    return found


def _joinable(values: pa.Array) -> pa.Array:
    """A float is compared as text, in which NaN equals itself and -0.0 is not 0.0, as in Java."""
    if pa.types.is_floating(values.type) or pa.types.is_decimal(values.type):
        return pc.cast(values, pa.large_string())
    if pa.types.is_temporal(values.type):
        return values.view(pa.int32() if values.type.bit_width == 32 else pa.int64())
    return plain(values)
