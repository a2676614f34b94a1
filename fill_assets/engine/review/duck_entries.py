"""Has DuckDB decode a new data file, for the audit to hold its manifest entry against."""

from collections.abc import Iterable, Iterator

from duckdb import DuckDBPyConnection
from pyiceberg.manifest import DataFile
from pyiceberg.transforms import BucketTransform
from pyiceberg.types import NestedField, StructType

from fill_assets.engine.duck_rows import Scan
from fill_assets.lake.catalog import claims
from fill_assets.lake.catalog.ordered import FLOATS, ordered
from fill_assets.lake.catalog.state import TableState


def false_claims(db: DuckDBPyConnection, state: TableState, file: DataFile, scan: Scan) -> list[str]:
    """Every row counts, deleted or not. Only a bucket needs all its values: the other transforms keep their order."""
    bucketed = {f.source_id for f in state.specs[file.spec_id].fields if isinstance(f.transform, BucketTransform)}
    keys, measures = [], ["count(*)"]
    for field, cell in _primitives(state.schema.fields, "v"):
        nan = f"isnan({cell}::DOUBLE)" if isinstance(field.field_type, FLOATS) else "false"
        number = f"if({nan}, NULL, {cell}::DOUBLE)" if isinstance(field.field_type, FLOATS) else cell
        every = f"list(DISTINCT {cell})" if field.field_id in bucketed else "[]"
        keys.append(field.field_id)
        measures.append(f"(count({cell}), count(*) FILTER ({nan}), min({number}), max({number}), {every})")
    [(rows, *measured)] = db.execute(f"SELECT {', '.join(measures)} FROM ({scan.sql})", scan.parameters).fetchall()
    seen = {}
    for key, (values, nans, least, most, distinct) in zip(keys, measured, strict=True):
        cells = [ordered(cell) for cell in (least, most, *(distinct or ())) if cell is not None]
        seen[key] = claims.Seen(rows - values, nans, ordered(least), ordered(most), cells)
    return list(claims.of_data_file(state, file, rows, seen))


def _primitives(fields: Iterable[NestedField], prefix: str) -> Iterator[tuple[NestedField, str]]:
    """The fields outside any list or map, each with its SQL."""
    for field in fields:
        cell = f"{prefix}{field.field_id}"
        if isinstance(field.field_type, StructType):
            yield from _primitives(field.field_type.fields, f"{cell}.f")
        elif field.field_type.is_primitive:
            yield field, cell
