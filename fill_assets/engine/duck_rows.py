"""A data file as DuckDB reads it: SQL for each column, in a form that can be compared whichever way it is stored.

This is the second reader, which judges what pyarrow decoded and wrote. It takes only the field ids from pyarrow.
"""

from dataclasses import dataclass
from pathlib import Path
from uuid import UUID

import pyarrow as pa
import pyarrow.parquet as pq
from pyiceberg import types
from pyiceberg.manifest import DataFile

from resources import duck
from resources.catalog.projection import by_id, children, with_ids
from resources.catalog.rows import partition_values
from resources.catalog.state import TableState

_PRIMITIVES: dict[type, str] = {
    types.BooleanType: "{}::BOOLEAN",
    types.IntegerType: "{}::BIGINT",
    types.LongType: "{}::BIGINT",
    types.FloatType: "{}::DOUBLE::VARCHAR",
    types.DoubleType: "{}::DOUBLE::VARCHAR",
    types.DateType: "({}::DATE - DATE '1970-01-01')::BIGINT",
    types.TimeType: "epoch_us({}::TIME)",
    types.TimestampType: "epoch_us({})",
    types.TimestamptzType: "epoch_us({})",
    types.UUIDType: "{}::UUID",
}
"""Floats are compared as text, which tells -0.0 from 0.0."""
_TIMES = (types.DateType, types.TimeType, types.TimestampType, types.TimestamptzType)


@dataclass(frozen=True)
class Scan:
    sql: str
    """Selects each row's position as `pos`, and the column of each field id n as `c<n>`."""
    parameters: dict[str, object]


def scan(state: TableState, file: DataFile, local: Path) -> Scan:
    """Columns are named by their place, since a file's own names may clash with DuckDB's or differ only in case."""
    stored = with_ids(pq.read_schema(local), state.name_mapping)
    places, constants = by_id(stored), partition_values(state, file)
    cells, parameters = [], dict[str, object](file=duck.literally([local]))
    for field in state.schema.fields:
        key, kind = field.field_id, field.field_type
        if key in places:
            cell = comparable(f"s{places[key]}", stored.field(places[key]).type, kind)
        elif (value := constants.get(key)) is None:
            cell = "NULL"
        else:
            is_uuid = isinstance(kind, types.UUIDType) and isinstance(value, bytes)
            parameters[f"p{key}"] = UUID(bytes=value) if is_uuid else value  # type: ignore[arg-type]
            typed = state.arrow_schema.field(field.name).type
            cell = f"$p{key}::BIGINT" if isinstance(kind, _TIMES) else comparable(f"$p{key}", typed, kind)
        cells.append(f"{cell} AS c{key}")
    aliases = ", ".join(f"s{place}" for place in range(len(stored)))
    return Scan(
        f"""SELECT n - 1 AS pos, {", ".join(cells)}
            FROM read_parquet($file, hive_partitioning = false) WITH ORDINALITY stored({aliases}, n)""",
        parameters,
    )


def comparable(cell: str, stored: pa.DataType, kind: types.IcebergType) -> str:
    """SQL for a cell of the type `kind`, whose fields have the ids in `stored`."""
    value = _value(cell, stored, kind, 0)
    return value if kind.is_primitive else f"({value})::VARCHAR"


def _value(cell: str, stored: pa.DataType, kind: types.IcebergType, depth: int) -> str:
    if pa.types.is_null(stored):
        return "NULL"
    inner, member = [child.type for child in children(stored)], f"m{depth}"
    if isinstance(kind, types.StructType):
        places = by_id(stored)
        fields = (
            f"f{field.field_id} := "
            + (
                "NULL"
                if (place := places.get(field.field_id)) is None
                else _value(f"struct_extract_at({cell}, {place + 1})", inner[place], field.field_type, depth)
            )
            for field in kind.fields
        )
        return f"CASE WHEN {cell} IS NOT NULL THEN struct_pack({', '.join(fields)}) END"
    if isinstance(kind, types.ListType):
        return f"list_transform({cell}, lambda {member}: {_value(member, inner[0], kind.element_type, depth + 1)})"
    if isinstance(kind, types.MapType):
        key = _value(f"struct_extract_at({member}, 1)", inner[0], kind.key_type, depth + 1)
        value = _value(f"struct_extract_at({member}, 2)", inner[1], kind.value_type, depth + 1)
        return f"list_transform(map_entries({cell}), lambda {member}: struct_pack(k := {key}, v := {value}))"
    if isinstance(kind, types.DecimalType):
        return f"{cell}::DECIMAL({kind.precision}, {kind.scale})"
    if type(kind) in _PRIMITIVES:
        return _PRIMITIVES[type(kind)].format(cell)
    return f"encode({cell}::VARCHAR)" if "string" in str(stored) or "json" in str(stored) else f"{cell}::BLOB"
