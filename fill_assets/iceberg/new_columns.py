"""Optional columns that a table does not have yet: their types, the schema that they would make, and adding them."""

from collections.abc import Mapping
from itertools import count

import pyarrow as pa
from pyiceberg import types
from pyiceberg.schema import Schema
from pyiceberg.table import Table
from pyiceberg.table.update.schema import UpdateSchema

from fill_assets.iceberg.arrow_types import known_type
from fill_assets.iceberg.projection import is_list
from fill_assets.iceberg.table_state import TableState

FieldPath = tuple[str, ...]
"""A column, and the struct fields that lead down from it, as the table spells them."""

_ids = count(1)
"""Stand-ins, since pyiceberg numbers the fields of a new column afresh."""


def column_type(kind: pa.DataType) -> types.IcebergType:
    """The narrowest Iceberg type for such values. Raise TypeError if there is none."""
    kind = known_type(kind)
    if pa.types.is_dictionary(kind):
        return column_type(kind.value_type)
    if pa.types.is_struct(kind) and kind.num_fields:
        return types.StructType(*(types.NestedField(next(_ids), f.name, column_type(f.type), False) for f in kind))
    if pa.types.is_map(kind):
        return types.MapType(next(_ids), column_type(kind.key_type), next(_ids), column_type(kind.item_type), False)
    if is_list(kind):
        return types.ListType(next(_ids), column_type(kind.value_type), element_required=False)
    if pa.types.is_integer(kind):
        bits = kind.bit_width + pa.types.is_unsigned_integer(kind)
        return types.IntegerType() if bits <= 32 else types.LongType()
    if pa.types.is_decimal(kind) and kind.precision <= 38:
        return types.DecimalType(kind.precision, kind.scale)
    if pa.types.is_timestamp(kind):
        return types.TimestamptzType() if kind.tz else types.TimestampType()
    flat = {
        "bool": types.BooleanType(),
        "halffloat": types.FloatType(),
        "float": types.FloatType(),
        "double": types.DoubleType(),
        "date": types.DateType(),
        "time": types.TimeType(),
        "string": types.StringType(),
        "binary": types.BinaryType(),
        "extension<arrow.uuid>": types.UUIDType(),
    }
    word = str(kind).removeprefix("large_").removeprefix("fixed_size_")
    for start, found in flat.items():
        if word.startswith(start):
            return found
    raise TypeError("its values are all NULL" if pa.types.is_null(kind) else f"no column can hold a {kind}")


def adding(table: Table, columns: Mapping[FieldPath, types.IcebergType]) -> UpdateSchema:
    """The change, not yet committed."""
    change = table.update_schema()
    for path, kind in columns.items():
        change.add_column(path, kind)
    return change


def with_columns(table: Table, columns: Mapping[FieldPath, types.IcebergType]) -> Schema:
    """The schema that the table would have. The new ids follow all that it has ever used."""
    return adding(table, columns)._apply()


def is_mapped(state: TableState, path: FieldPath) -> bool:
    """Files without field ids have a column of this name."""
    entries = state.name_mapping or []
    for name in path[:-1]:
        entries = [inner for entry in entries if name in entry.names for inner in entry.fields]
    return any(path[-1] in entry.names for entry in entries)
