"""What a manifest says of a file's columns, worked out from its Parquet footer. No I/O.

A reader skips files by these bounds, so one that cannot be stated for certain is left out.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import pyarrow.parquet as pq
from pyiceberg.conversions import to_bytes
from pyiceberg.io.pyarrow import MetricModeTypes, match_metrics_mode
from pyiceberg.schema import Schema
from pyiceberg.types import (
    BinaryType,
    DecimalType,
    ListType,
    MapType,
    NestedField,
    StringType,
    StructType,
)

_SURROGATES = range(0xD800, 0xE000)
_LAST_CHARACTER = 0x10FFFF


@dataclass(frozen=True, kw_only=True)
class Metrics:
    """Each by field id."""

    column_sizes: dict[int, int] = field(default_factory=dict)
    value_counts: dict[int, int] = field(default_factory=dict)
    null_value_counts: dict[int, int] = field(default_factory=dict)
    nan_value_counts: dict[int, int] = field(default_factory=dict)
    lower_bounds: dict[int, bytes] = field(default_factory=dict)
    upper_bounds: dict[int, bytes] = field(default_factory=dict)


def leaves(column: NestedField, repeated: bool = False) -> Iterator[tuple[NestedField, bool]]:
    """The primitive fields of a column in Parquet's order, each with whether it is inside a list or a map."""
    kind = column.field_type
    if isinstance(kind, StructType):
        inner = list(kind.fields)
    elif isinstance(kind, ListType | MapType):
        inner, repeated = (
            [kind.element_field] if isinstance(kind, ListType) else [kind.key_field, kind.value_field],
            True,
        )
    else:
        yield column, repeated
        return
    for child in inner:
        yield from leaves(child, repeated)


def add_column(
    metrics: Metrics, column: NestedField, footer: pq.FileMetaData, first: int, schema: Schema, table: Mapping[str, str]
) -> None:
    """Add a column that is stored in the table's own type, and whose chunks begin at number `first`."""
    default = table.get("write.metadata.metrics.default", "truncate(16)")
    for number, (leaf, repeated) in enumerate(leaves(column), first):
        key, name = leaf.field_id, schema.find_column_name(leaf.field_id)
        mode = match_metrics_mode(table.get(f"write.metadata.metrics.column.{name}", default))
        chunks = [footer.row_group(index).column(number) for index in range(footer.num_row_groups)]
        metrics.column_sizes[key] = sum(chunk.total_compressed_size for chunk in chunks)
        if mode.type == MetricModeTypes.NONE or repeated:
            continue
        metrics.value_counts[key] = sum(chunk.num_values for chunk in chunks)
        statistics = [chunk.statistics for chunk in chunks if chunk.num_values]
        if not all(stated is not None and stated.has_null_count for stated in statistics):
            continue
        metrics.null_value_counts[key] = sum(stated.null_count for stated in statistics)
        if mode.type != MetricModeTypes.COUNTS and leaf is column:
            lower, upper = _bounds([stated for stated in statistics if stated.num_values], leaf.field_type, mode.length)
            if lower is not None and upper is not None:
                metrics.lower_bounds[key], metrics.upper_bounds[key] = lower, upper


def _bounds(statistics: list[pq.Statistics], kind: Any, length: int | None) -> tuple[Any, Any]:
    """Parquet gives no bounds to a row group with a very long value; the other groups' would not cover it."""
    if not statistics or not all(stated.has_min_max for stated in statistics):
        return None, None
    pairs = [(s.min, s.max) if isinstance(kind, DecimalType) else (s.min_raw, s.max_raw) for s in statistics]
    if any(isinstance(value, float) and math.isnan(value) for pair in pairs for value in pair):
        return None, None
    lower, upper = min(pair[0] for pair in pairs), max(pair[1] for pair in pairs)
    if isinstance(kind, StringType):
        try:
            return lower.decode()[:length].encode(), _above(upper.decode(), length)
        except UnicodeDecodeError:
            return None, None
    if isinstance(kind, BinaryType):
        cut = upper[:length].rstrip(b"\xff")
        return lower[:length], upper if upper == upper[:length] else (cut[:-1] + bytes([cut[-1] + 1]) if cut else None)
    return (lower, upper) if isinstance(lower, bytes) else (to_bytes(kind, lower), to_bytes(kind, upper))


def _above(text: str, length: int | None) -> bytes | None:
    """The least text of at most `length` characters that is not below `text`."""
    if text == text[:length]:
        return text.encode()
    if not (cut := text[:length].rstrip(chr(_LAST_CHARACTER))):
        return None
    following = ord(cut[-1]) + 1
    return (cut[:-1] + chr(_SURROGATES.stop if following in _SURROGATES else following)).encode()
