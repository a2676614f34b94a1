"""Bounds, partition values and cells in one form that Python orders as Iceberg does. No I/O.

A date or a time is its number, and text or a UUID is its bytes.
"""

import json
import struct
from collections.abc import Callable
from decimal import Decimal
from typing import Any
from uuid import UUID

import pyarrow.parquet as pq
from pyiceberg import types
from pyiceberg.manifest import DataFile
from pyiceberg.partitioning import PartitionField
from pyiceberg.transforms import IdentityTransform, UnknownTransform, VoidTransform
from pyiceberg.utils.decimal import unscaled_to_decimal

FLOATS = (types.FloatType, types.DoubleType)
BYTES = (types.StringType, types.BinaryType, types.FixedType, types.UUIDType)
NANOSECONDS = (types.TimestampNanoType, types.TimestamptzNanoType)
_TIMESTAMPS = (types.TimestampType, types.TimestamptzType, *NANOSECONDS)


def day_in(kind: types.IcebergType) -> int:
    """A day, in the unit of a date or a timestamp."""
    if isinstance(kind, types.DateType):
        return 1
    return 86_400 * (10**9 if isinstance(kind, NANOSECONDS) else 10**6)


def ordered(value: Any) -> Any:
    """Convert a value to the ordered form. A manifest may give a UUID as an object or as bytes."""
    if isinstance(value, UUID):
        return value.bytes
    return value.encode() if isinstance(value, str) else value


def partition_of_file(file: DataFile) -> tuple[int, list[str]]:
    """Its spec's id, and its values as text, in which a NaN equals itself."""
    return file.spec_id, [repr(ordered(file.partition[place])) for place in range(len(file.partition))]


def bound(kind: types.IcebergType, raw: bytes | None) -> Any:
    """Decode a bound, or give None if it is unreadable. A number may be wider or narrower than its column's type."""
    if raw is None or isinstance(kind, BYTES):
        return raw
    if isinstance(kind, types.DecimalType):
        return unscaled_to_decimal(int.from_bytes(raw, "big", signed=True), kind.scale) if raw else None
    if isinstance(kind, types.BooleanType):
        return any(raw) if raw else None
    if isinstance(kind, _TIMESTAMPS) and len(raw) == 4:  # Format v3 lets a date become a timestamp.
        return int.from_bytes(raw, "little", signed=True) * day_in(kind)
    layout = ({4: "<f", 8: "<d"} if isinstance(kind, FLOATS) else {4: "<i", 8: "<q"}).get(len(raw))
    return struct.unpack(layout, raw)[0] if layout else None


def decimal_ends(statistics: pq.Statistics) -> tuple[Decimal, Decimal]:
    """A chunk's least and greatest decimal. pyarrow 21 cannot give those of one that is stored as an integer."""
    scale = json.loads(statistics.logical_type.to_json()).get("scale", 0)

    def scaled(raw: int | bytes) -> Decimal:
        return unscaled_to_decimal(raw if isinstance(raw, int) else int.from_bytes(raw, "big", signed=True), scale)

    return scaled(statistics.min_raw), scaled(statistics.max_raw)


def partitioner(field: PartitionField, kind: types.IcebergType) -> Callable[[Any], Any] | None:
    """From a cell to its partition value. None if the partition says nothing that can be told of its cells."""
    if isinstance(field.transform, VoidTransform | UnknownTransform):
        return None
    if isinstance(field.transform, IdentityTransform):
        return lambda cell: cell
    transform = field.transform.transform(kind)
    is_text = isinstance(kind, types.StringType)
    return lambda cell: None if cell is None else ordered(transform(cell.decode() if is_text else cell))
