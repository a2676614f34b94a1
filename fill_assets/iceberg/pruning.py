"""Which data files may hold given values, judged from their manifest entries alone. No I/O.

pyiceberg's evaluators are not used: they miss the rows of a UUID partition, and fail on a bound of another width.
"""

from bisect import bisect_left
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import pyarrow as pa
from pyiceberg.manifest import DataFile
from pyiceberg.types import NestedField

from fill_assets.iceberg.column_bounds import may_be_local, ranges_of
from fill_assets.iceberg.ordered import ordered, partitioner
from fill_assets.iceberg.table_state import TableState


def may_hold(state: TableState, wanted: Mapping[str, pa.Array]) -> Callable[[DataFile], bool]:
    """Floats and NULL rule out no file, since bounds say nothing of NaN or NULL."""
    tests = [
        _may_hold_one_of(state, field, _cells(values))
        for field in state.schema.fields
        if (values := wanted.get(field.name)) is not None
        if not (pa.types.is_floating(values.type) or values.null_count)
    ]
    return lambda file: all(test(file) for test in tests)


def _cells(values: pa.Array) -> list[Any]:
    if pa.types.is_temporal(values.type):
        values = values.view(pa.int32() if values.type.bit_width == 32 else pa.int64())
    return sorted(map(ordered, values.to_pylist()))


def _may_hold_one_of(state: TableState, column: NestedField, cells: list[Any]) -> Callable[[DataFile], bool]:
    key, kind = column.field_id, column.field_type

    @cache
    def partitions(spec_id: int) -> dict[int, set[Any]]:
        """For each place in a partition that comes from the column, the values that the cells have there."""
        return {
            place: set(map(partition_of, cells))
            for place, field in enumerate(state.specs[spec_id].fields)
            if field.source_id == key and not may_be_local(field.transform, kind)
            if (partition_of := partitioner(field, kind))
        }

    def test(file: DataFile) -> bool:
        if any(ordered(file.partition[place]) not in values for place, values in partitions(file.spec_id).items()):
            return False
        if (file.null_value_counts or {}).get(key) == file.record_count:
            return False
        return all(_has_one_within(cells, low, high) for low, high in ranges_of(state, file, column))

    return test


def _has_one_within(cells: list[Any], low: Any, high: Any) -> bool:
    first = 0 if low is None else bisect_left(cells, low)
    return first < len(cells) and (high is None or bool(cells[first] <= high))
