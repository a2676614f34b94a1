"""Which values a data file may hold in a column, by its bounds and its partition. No I/O.

pyiceberg's evaluators are not used: they miss the rows of a UUID partition, and fail on a bound of another width.
"""

import datetime as dt
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from itertools import accumulate
from typing import Any, NamedTuple

import pyarrow as pa
from pyiceberg import transforms, types
from pyiceberg.manifest import DataFile

from fill_assets.iceberg.ordered import FLOATS, bound, day_in, ordered, partitioner
from fill_assets.iceberg.table_view import TableView

_EPOCH = dt.date(1970, 1, 1)

Range = tuple[Any, Any]
"""Either end is None where it is not known."""


class Extent(NamedTuple):
    """What a file may hold in a column. Either end is None where it is not known."""

    low: Any
    high: Any
    values: bool
    nulls: bool

    def overlaps(self, other: "Extent") -> bool:
        """Whether two files may have an equal cell, where NULL equals NULL."""
        pairs = ((self.low, other.high), (other.low, self.high))
        is_apart = any(low is not None and high is not None and low > high for low, high in pairs)
        return (self.nulls and other.nulls) or (self.values and other.values and not is_apart)


def extent_of(state: TableView, file: DataFile, column: types.NestedField) -> Extent:
    ranges = list(_ranges(state, file, column))
    return Extent(
        low=max((low for low, _ in ranges if low is not None), default=None),
        high=min((high for _, high in ranges if high is not None), default=None),
        values=_may_have_values(file, column),
        nulls=(file.null_value_counts or {}).get(column.field_id) != 0,
    )


def bounds_by_file(state: TableView, files: Sequence[DataFile], column: types.NestedField) -> pa.Table:
    """A row for each file: `low` and `high`, NULL where unknown, and whether it may have `values` and `nulls`."""
    kind = state.arrow_schema.field(column.name).type
    kind = getattr(kind, "storage_type", kind)
    extents = [extent_of(state, file, column) for file in files]
    return pa.table(
        {
            "low": pa.array([_cell(extent.low, kind) for extent in extents], kind),
            "high": pa.array([_cell(extent.high, kind) for extent in extents], kind),
            "values": [extent.values for extent in extents],
            "nulls": [extent.nulls for extent in extents],
        }
    )


def may_hold_one_of(state: TableView, column: types.NestedField, values: pa.Array) -> Callable[[DataFile], bool]:
    """Make a test of files. Floats and NULL rule out none, since bounds say nothing of NaN or NULL."""
    if pa.types.is_floating(values.type) or values.null_count:
        return lambda _: True
    if pa.types.is_temporal(values.type):
        values = values.view(pa.int32() if values.type.bit_width == 32 else pa.int64())
    cells = sorted(map(ordered, values.to_pylist()))

    @cache
    def partitions(spec_id: int) -> dict[int, set[Any]]:
        """For each place in a partition that comes from the column, the values that the cells have there."""
        return {
            place: set(map(partition_of, cells))
            for place, field in enumerate(state.specs[spec_id].fields)
            if field.source_id == column.field_id and not may_be_local(field.transform, column.field_type)
            if (partition_of := partitioner(field, column.field_type))
        }

    def has_one_within(low: Any, high: Any) -> bool:
        first = 0 if low is None else bisect_left(cells, low)
        return first < len(cells) and (high is None or bool(cells[first] <= high))

    return lambda file: (
        all(ordered(file.partition[place]) in allowed for place, allowed in partitions(file.spec_id).items())
        and _may_have_values(file, column)
        and all(has_one_within(low, high) for low, high in _ranges(state, file, column))
    )


def may_share_a_value(
    state: TableView, column: types.NestedField, others: Sequence[DataFile]
) -> Callable[[DataFile], bool]:
    """Make a test of whether a file may have a value in the column that one of the others has too."""

    def span(file: DataFile) -> Range | None:
        return next((ends for ends in _ranges(state, file, column) if None not in ends), None)

    spans = sorted(filter(None, map(span, others)))
    lows, highest = [low for low, _ in spans], list(accumulate((high for _, high in spans), max))

    def may_share(file: DataFile) -> bool:
        if len(spans) < len(others) or (own := span(file)) is None:
            return True
        starting_below = bisect_right(lows, own[1])
        return starting_below > 0 and bool(highest[starting_below - 1] >= own[0])

    return may_share


def _may_have_values(file: DataFile, column: types.NestedField) -> bool:
    return bool((file.null_value_counts or {}).get(column.field_id) != file.record_count)


def may_be_local(transform: transforms.Transform[Any, Any], kind: types.IcebergType) -> bool:
    """DuckDB cuts instants into years, months, days and hours in its session's time zone, where Iceberg says UTC.

    No time zone is a whole day from UTC.
    """
    is_zoned = isinstance(kind, types.TimestamptzType | types.TimestamptzNanoType)
    return isinstance(transform, transforms.TimeTransform) and is_zoned


def _ranges(state: TableView, file: DataFile, column: types.NestedField) -> Iterator[Range]:
    """Yield ranges of which each holds all of the file's values in the column."""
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
    if isinstance(transform, transforms.TruncateTransform) and isinstance(value, int):
        may_have_wrapped = abs(value) >= 2**31 - transform.width
        return (None, None) if may_have_wrapped else (value, value + transform.width - 1)
    if isinstance(transform, transforms.TimeTransform) and value > 0:  # Old writers were one off before 1970.
        day = day_in(kind)
        margin = day if may_be_local(transform, kind) else 0
        if isinstance(transform, transforms.HourTransform):
            return value * day // 24 - margin, (value + 1) * day // 24 - 1 + margin
        months = 12 if isinstance(transform, transforms.YearTransform) else 1
        is_daily = isinstance(transform, transforms.DayTransform)
        first, following = (part if is_daily else _first_day(part * months) for part in (value, value + 1))
        return first * day - margin, following * day - 1 + margin
    return None, None


def _first_day(month: int) -> int:
    return (dt.date(1970 + month // 12, 1 + month % 12, 1) - _EPOCH).days


def _cell(value: Any, kind: pa.DataType) -> pa.Scalar:
    """NULL for one that the type cannot hold, such as text that was cut within a character."""
    with suppress(ValueError, OverflowError, TypeError):
        return pa.scalar(value.decode() if value is not None and pa.types.is_large_string(kind) else value, kind)
    return pa.scalar(None, kind)
