"""The columns of a file that is made by copying chunks: the table's own, in its order and under its names. No I/O."""

import io
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.parquet as pq

from fill_assets.engine.build.fragment import write_group, writer_options
from fill_assets.iceberg.projection import every_id
from fill_assets.iceberg.rows import StoredFile
from fill_assets.iceberg.table_state import TableState
from fill_assets.parquet.compact import NotUnderstood
from fill_assets.parquet.footer import Column, Element, Footer, identified, numbered_schema


@dataclass(frozen=True)
class Slot:
    name: str
    field_id: int
    column: Column
    """As the new footer states it."""
    original: Column | None
    """The original's column, if its chunks can stand under that statement."""


def encode(rows: pa.Table, table_properties: Mapping[str, str]) -> tuple[io.BytesIO, Footer]:
    """Rows as a Parquet file of one row group, in memory."""
    out = io.BytesIO()
    with pq.ParquetWriter(out, rows.schema, **writer_options(rows, table_properties)) as writer:
        if rows.num_rows:
            write_group(writer, rows)
    return out, Footer.read(out)


def slots(state: TableState, file: StoredFile, footer: Footer, changed: Collection[str]) -> list[Slot]:
    """A column that the table has dropped is left out, as is one that the file lacks and that does not change."""
    empty = pa.schema(field for field in state.arrow_schema if field.name in changed).empty_table()
    fresh = {column.name.decode(): column for column in encode(empty, state.table.properties)[1].columns}
    lacks_ids = not any(Element.FIELD_ID in column.elements[0] for column in footer.columns)
    numbered, found = numbered_schema(footer) if lacks_ids else None, []
    for field in state.schema.fields:
        original = None
        if (index := file.places.get(field.field_id)) is not None:
            original = footer.columns[index]
            if numbered:
                if "uint64" in str(numbered.field(index).type):  # With a field id, iceberg-rust refuses it.
                    raise NotUnderstood("it has no field ids, and a type that Iceberg lacks")
                ids = zip(every_id(numbered.field(index)), every_id(file.schema.field(index)), strict=True)
                original = identified(footer, index, list(ids))
            original = original.named(field.name)
        if column := fresh.get(field.name, original):
            alike = original is not None and (original.elements, original.orders) == (column.elements, column.orders)
            found.append(Slot(field.name, field.field_id, column, original if alike else None))
    return found
