"""The column types that format v3 added, as Arrow has them: nanosecond timestamps, and `unknown`. No I/O."""

import pyarrow as pa

from fill_assets.iceberg.projection import children, conform


def holds_nanoseconds(kind: pa.DataType) -> bool:
    """At any depth."""
    if pa.types.is_timestamp(kind):
        return bool(kind.unit == "ns")
    return any(holds_nanoseconds(child.type) for child in children(kind))


def holds_unknown(kind: pa.DataType) -> bool:
    """At any depth."""
    return pa.types.is_null(kind) or any(holds_unknown(child.type) for child in children(kind))


def stored_type(kind: pa.DataType) -> pa.DataType:
    """The type without its structs' unknown fields, which no file stores.

    An unknown stays where Parquet cannot leave it out: as the member of a list or a map, or as all of a struct.
    """
    if not holds_unknown(kind):
        return kind
    fields = [field.with_type(stored_type(field.type)) for field in children(kind)]
    if pa.types.is_struct(kind):
        return pa.struct([field for field in fields if not pa.types.is_null(field.type)] or fields)
    if pa.types.is_map(kind):
        return pa.map_(*fields)
    return pa.large_list(fields[0]) if fields else kind


def as_stored(rows: pa.RecordBatch) -> pa.RecordBatch:
    """Rows of the table without their unknown fields."""
    if not holds_unknown(whole := pa.struct(rows.schema)):
        return rows
    return pa.RecordBatch.from_struct_array(conform(rows.to_struct_array(), whole, stored_type(whole)))
