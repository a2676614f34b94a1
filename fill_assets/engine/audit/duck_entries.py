"""What DuckDB measures of a new data file, for the audit to check its manifest entry against."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from pyiceberg.manifest import DataFile
from pyiceberg.transforms import BucketTransform
from pyiceberg.types import NestedField, StructType

from fill_assets.iceberg import manifest_validation
from fill_assets.iceberg.ordered import FLOATS, ordered
from fill_assets.iceberg.table_state import TableState


class Measures:
    """Every row counts, deleted or not. Only a bucket needs all its values: the other transforms keep their order."""

    def __init__(self, state: TableState, file: DataFile) -> None:
        self._state, self._file, self._keys = state, file, list[int]()
        self.sql = ["count(*)"]
        """Aggregates over a `duck_rows.Scan`."""
        bucketed = {f.source_id for f in state.specs[file.spec_id].fields if isinstance(f.transform, BucketTransform)}
        for field, cell in _primitives(state.schema.fields, "v"):
            is_float = isinstance(field.field_type, FLOATS)
            nans = f"count(*) FILTER (isnan({cell}::DOUBLE))" if is_float else "0"
            number = f"if(isnan({cell}::DOUBLE), NULL, {cell}::DOUBLE)" if is_float else cell
            every = f"list(DISTINCT {cell})" if field.field_id in bucketed else "[]"
            self._keys.append(field.field_id)
            self.sql.append(f"(count({cell}), {nans}, min({number}), max({number}), {every})")

    def misstatements(self, results: Sequence[Any]) -> list[str]:
        (rows, *measured), seen = results, {}
        for key, (values, nans, least, most, distinct) in zip(self._keys, measured, strict=True):
            cells = [ordered(cell) for cell in (least, most, *(distinct or ())) if cell is not None]
            seen[key] = manifest_validation.Seen(rows - values, nans, ordered(least), ordered(most), cells)
        return list(manifest_validation.of_data_file(self._state, self._file, rows, seen))


def _primitives(fields: Iterable[NestedField], prefix: str) -> Iterator[tuple[NestedField, str]]:
    """The fields outside any list or map, each with its SQL."""
    for field in fields:
        cell = f"{prefix}{field.field_id}"
        if isinstance(field.field_type, StructType):
            yield from _primitives(field.field_type.fields, f"{cell}.f")
        elif field.field_type.is_primitive:
            yield field, cell
