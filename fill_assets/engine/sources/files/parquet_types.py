"""What the columns of a user's Parquet file hold, where Arrow's schema of it says too little. No I/O."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.parquet as pq

from fill_assets.engine.cells import single
from fill_assets.errors import Refused
from fill_assets.iceberg.arrow_types import UnknownType, known_field, known_values
from fill_assets.iceberg.projection import children, is_list

_LOGICAL_TYPES = frozenset(
    ("None", "Null", "String", "Enum", "JSON", "UUID", "Int", "Decimal", "Float16", "Date", "Time", "Timestamp")
)
"""Arrow reads any other as its bytes."""
_WRITTEN_BY_SPARK = b"org.apache.spark.version"


@dataclass(frozen=True)
class ParquetTypes:
    place: str
    schema: pa.Schema
    """The types that `conform` gives."""
    unknown: dict[str, str]
    """Why each of these columns cannot be read. A file is refused only if one of them is used."""

    @classmethod
    def of(cls, place: str, file: pq.ParquetFile, zoned: Collection[str]) -> "ParquetTypes":
        """INT96 does not say if it has a zone. It is UTC where Spark wrote it, and in the `zoned` columns."""
        is_sparks = _WRITTEN_BY_SPARK in (file.metadata.metadata or {})
        every_leaf = map(file.schema.column, range(file.metadata.num_columns))
        has_variants = "(Variant(" in str(file.schema)  # Arrow tells the type of a group nowhere else.
        fields, unknown = [], {}
        for field in file.schema_arrow:
            leaves = [next(every_leaf) for _ in range(_leaf_count(field.type))]
            try:
                _require_known(leaves, has_variants)
                kind = known_field(field).type
            except UnknownType as error:
                kind, unknown[field.name] = pa.large_string(), str(error)
            if is_sparks or field.name in zoned:
                kind = _int96_in_utc(kind, iter(leaves))
            fields.append(field.with_type(kind))
        return cls(place, pa.schema(fields, file.schema_arrow.metadata), unknown)

    def conform(self, cells: pa.Table) -> pa.Table:
        return pa.table({name: self._column(name, cells[name]) for name in cells.column_names})

    def _column(self, name: str, values: pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
        if name in self.unknown:
            raise self._refusal(name, self.unknown[name])
        kind = self.schema.field(name).type
        try:
            return values if values.type == kind else known_values(single(values)).cast(kind)
        except UnknownType as error:
            raise self._refusal(name, str(error)) from None

    def _refusal(self, name: str, reason: str) -> Refused:
        return Refused(
            f"The column {name} of {self.place} cannot be read: {reason}. Convert it to text, a number or a date first."
        )


def _require_known(leaves: list[pq.ColumnSchema], has_variants: bool) -> None:
    for leaf in leaves:
        if (name := str(leaf.logical_type).partition("(")[0]) not in _LOGICAL_TYPES:
            raise UnknownType(name)
        if has_variants and name == "None" and leaf.path.endswith(".metadata"):
            raise UnknownType("Variant")


def _leaf_count(kind: pa.DataType) -> int:
    kind = getattr(kind, "storage_type", kind)
    return sum(_leaf_count(kind.field(index).type) for index in range(kind.num_fields)) or 1


def _int96_in_utc(kind: pa.DataType, leaves: Iterator[pq.ColumnSchema]) -> pa.DataType:
    if not (fields := children(kind)):
        is_int96 = next(leaves).physical_type == "INT96"
        return pa.timestamp(kind.unit, "UTC") if is_int96 and pa.types.is_timestamp(kind) else kind
    inner = [field.with_type(_int96_in_utc(field.type, leaves)) for field in fields]
    if inner == fields:
        return kind
    return pa.large_list(*inner) if is_list(kind) else pa.map_(*inner) if pa.types.is_map(kind) else pa.struct(inner)
