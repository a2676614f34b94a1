"""What a manifest says of a file's columns, worked out from its Parquet footer. No I/O.

A reader skips files by these bounds, so one that cannot be known for certain is left out. Readers take
bounds with no count of NULLs or of NaN to mean that there are none, so bounds come only with those counts.
"""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from pyiceberg.conversions import to_bytes
from pyiceberg.io.pyarrow import MetricModeTypes, match_metrics_mode
from pyiceberg.manifest import DataFile
from pyiceberg.schema import Schema
from pyiceberg.types import BinaryType, DecimalType, StringType

from fill_assets.iceberg.ordered import BYTES, FLOATS, bound, decimal_ends
from fill_assets.iceberg.projection import children, field_id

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


def leaves(fields: Iterable[pa.Field]) -> Iterator[pa.Field]:
    """The primitive fields, in the order of Parquet's chunks."""
    for each in fields:
        yield from leaves(children(each.type)) if pa.types.is_nested(each.type) else [each]


def count_nans(fields: Iterable[pa.Field], columns: Iterable[pa.Array | pa.ChunkedArray]) -> Counter[int]:
    """By field id, for every float outside a list or a map. No footer tells this."""
    counts = Counter[int]()
    for each, values in zip(fields, columns, strict=True):
        if pa.types.is_struct(each.type):
            counts.update(count_nans(each.type, values.flatten()))
        elif pa.types.is_floating(each.type):
            counts[field_id(each) or 0] = pc.sum(pc.is_nan(values), min_count=0).as_py()
    return counts


def measure(
    metrics: Metrics, footer: pq.FileMetaData, nans: Mapping[int, int], schema: Schema, table: Mapping[str, str]
) -> None:
    """Add each field of `schema` that the file has."""
    default = table.get("write.metadata.metrics.default", "truncate(16)")
    wanted = {field_id(leaf): leaf.type for leaf in leaves(schema.as_arrow())}
    groups = [footer.row_group(index) for index in range(footer.num_row_groups)]
    for number, leaf in enumerate(leaves(footer.schema.to_arrow_schema())):
        if (key := field_id(leaf)) is None or key not in wanted:
            continue
        kind, name = schema.find_type(key), schema.find_column_name(key)
        mode = match_metrics_mode(table.get(f"write.metadata.metrics.column.{name}", default))
        chunks = [group.column(number) for group in groups]
        metrics.column_sizes[key] = sum(chunk.total_compressed_size for chunk in chunks)
        if mode.type == MetricModeTypes.NONE or footer.schema.column(number).max_repetition_level:
            continue
        metrics.value_counts[key] = sum(chunk.num_values for chunk in chunks)
        if key in nans:
            metrics.nan_value_counts[key] = nans[key]
        statistics = [chunk.statistics for chunk in chunks if chunk.num_values]
        if not all(chunk is not None and chunk.has_null_count for chunk in statistics):
            continue
        metrics.null_value_counts[key] = sum(chunk.null_count for chunk in statistics)
        counted = key in nans or not pa.types.is_floating(wanted[key])
        if mode.type != MetricModeTypes.COUNTS and counted and _unit(leaf.type) == _unit(wanted[key]):
            lower, upper = _bounds([chunk for chunk in statistics if chunk.num_values], kind, mode.length)
            if lower is not None and upper is not None:
                metrics.lower_bounds[key], metrics.upper_bounds[key] = lower, upper


def keep_what_is_borne_out(metrics: Metrics, source: DataFile, copied: Iterable[int], schema: Schema) -> None:
    """Another writer's footer may be wrong, and so may its entry. Of copied fields, state only what both allow."""
    for key in copied:
        agreed = (source.null_value_counts or {}).get(key) == metrics.null_value_counts.get(key)
        if not agreed:
            metrics.null_value_counts.pop(key, None)
        kind = schema.find_type(key)
        for ours, theirs, wider in (
            (metrics.lower_bounds, source.lower_bounds or {}, min),
            (metrics.upper_bounds, source.upper_bounds or {}, max),
        ):
            if key not in ours:
                continue
            both = ours.pop(key), theirs.get(key)
            if agreed and both[1] is not None and bound(kind, both[1]) is not None:
                widest = wider(both[0], both[1], key=partial(bound, kind))
                if isinstance(kind, (*BYTES, DecimalType)) or len(widest) == len(both[0]):
                    ours[key] = widest


def _unit(kind: pa.DataType) -> str:
    """Types with the same unit have the same bounds."""
    if pa.types.is_decimal(kind):
        return f"decimal of scale {kind.scale}"
    if pa.types.is_timestamp(kind):
        return f"timestamp in {kind.unit}"
    if pa.types.is_signed_integer(kind):
        return "integer"
    if kind in (pa.float32(), pa.float64()):
        return "float"
    return str(kind.storage_type if isinstance(kind, pa.BaseExtensionType) else kind).removeprefix("large_")


def _bounds(statistics: list[pq.Statistics], kind: Any, length: int | None) -> tuple[Any, Any]:
    """Parquet gives no bounds to a row group with a very long value; the other groups' would not cover it."""
    if not statistics or not all(chunk.has_min_max for chunk in statistics):
        return None, None
    pairs: list[tuple[Any, Any]] = [
        decimal_ends(s) if isinstance(kind, DecimalType) else (s.min_raw, s.max_raw) for s in statistics
    ]
    if any(isinstance(value, float) and math.isnan(value) for pair in pairs for value in pair):
        return None, None
    lower, upper = min(pair[0] for pair in pairs), max(pair[1] for pair in pairs)
    if isinstance(kind, FLOATS):  # Iceberg puts -0.0 below 0.0, and not every writer does.
        lower, upper = lower or -0.0, upper or 0.0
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
