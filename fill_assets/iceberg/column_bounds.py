"""The least and the greatest value that a file may hold in a column, by its bounds and its partition. No I/O."""

import datetime as dt
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import pyarrow as pa
from pyiceberg import transforms, types
from pyiceberg.manifest import DataFile

from fill_assets.iceberg.ordered import FLOATS, bound, ordered
from fill_assets.iceberg.table_state import TableState

_HOUR = 3_600_000_000
DAY = 24 * _HOUR
"""In microseconds. No time zone is that far from UTC."""
_EPOCH = dt.date(1970, 1, 1)

Range = tuple[Any, Any]
"""Either end is None where it is not known."""


def bounds_by_file(state: TableState, files: Sequence[DataFile], column: types.NestedField) -> pa.Table:
    """A row for each file: `low` and `high`, NULL where unknown, and whether it may have `values` and `nulls`."""
    kind, key = state.arrow_schema.field(column.name).type, column.field_id
    kind = getattr(kind, "storage_type", kind)
    least, most, values, nulls = [], [], [], []
    for file in files:
        ranges = list(ranges_of(state, file, column))
        least.append(_cell(max((low for low, _ in ranges if low is not None), default=None), kind))
        most.append(_cell(min((high for _, high in ranges if high is not None), default=None), kind))
        count = (file.null_value_counts or {}).get(key)
        values.append(count != file.record_count)
        nulls.append(count != 0)
    return pa.table({"low": pa.array(least, kind), "high": pa.array(most, kind), "values": values, "nulls": nulls})


def may_be_local(transform: transforms.Transform[Any, Any], kind: types.IcebergType) -> bool:
    """DuckDB cuts instants into years, months, days and hours in its session's time zone, where Iceberg says UTC."""
    return isinstance(transform, transforms.TimeTransform) and isinstance(kind, types.TimestamptzType)


def ranges_of(state: TableState, file: DataFile, column: types.NestedField) -> Iterator[Range]:
    """Each holds all of the file's values in the column."""
    kind, key = column.field_type, column.field_id
    lower, upper = (bound(kind, (side or {}).get(key)) for side in (file.lower_bounds, file.upper_bounds))
    if lower is not None and upper is not None and lower <= upper:  # Some writers order UUIDs as signed numbers.
        # Bounds leave NaN out, which DuckDB takes to be the greatest number.
        may_have_nan = isinstance(kind, FLOATS) and (file.nan_value_counts or {}).get(key) != 0
        yield lower, None if may_have_nan else upper
    for place, field in enumerate(state.specs[file.spec_id].fields):
        if field.source_id == key and (value := ordered(file.partition[place])) is not None:
            with suppress(ValueError, OverflowError):  # A year outside Python's calendar.
                yield _of_partition(field.transform, value, kind)


def _of_partition(transform: transforms.Transform[Any, Any], value: Any, kind: types.IcebergType) -> Range:
    if isinstance(transform, transforms.IdentityTransform) and not isinstance(kind, FLOATS):
        return value, value
    if isinstance(transform, transforms.TruncateTransform) and isinstance(value, bytes):
        return value, None
    if (
        isinstance(transform, transforms.TruncateTransform)
        and isinstance(value, int)
        and value > -(2**31) + transform.width
    ):
        return (value, value + transform.width - 1) if value < 2**31 - transform.width else (None, None)
    if isinstance(transform, transforms.TimeTransform) and value > 0:  # Old writers were one off before 1970.
        margin = DAY if may_be_local(transform, kind) else 0
        if isinstance(transform, transforms.HourTransform):
            return value * _HOUR - margin, (value + 1) * _HOUR - 1 + margin
        months = 12 if isinstance(transform, transforms.YearTransform) else 1
        days = (
            (value, value + 1)
            if isinstance(transform, transforms.DayTransform)
            else (_day(value * months), _day((value + 1) * months))
        )
        unit = 1 if isinstance(kind, types.DateType) else DAY
        return days[0] * unit - margin, days[1] * unit - 1 + margin
    return None, None


def _day(month: int) -> int:
    return (dt.date(1970 + month // 12, 1 + month % 12, 1) - _EPOCH).days


def _cell(value: Any, kind: pa.DataType) -> pa.Scalar:
    """NULL for one that the type cannot hold, such as text that was cut within a character."""
    with suppress(ValueError, OverflowError, TypeError):
        return pa.scalar(value.decode() if value is not None and pa.types.is_large_string(kind) else value, kind)
    return pa.scalar(None, kind)
