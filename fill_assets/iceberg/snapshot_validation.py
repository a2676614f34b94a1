"""Reads a proposed snapshot's manifests back, and checks them against the table and the new files' footers.

Nothing is decoded here. NaN counts, which no footer has, are checked where the new rows are read back.
"""

from collections import deque
from collections.abc import Iterator, Mapping, Set
from dataclasses import replace
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from pyiceberg import types
from pyiceberg.manifest import DataFile, DataFileContent, ManifestEntry
from pyiceberg.table.snapshots import Snapshot
from pyroaring import BitMap

from fill_assets import executor
from fill_assets.executor import in_order, threads
from fill_assets.iceberg import manifest_validation
from fill_assets.iceberg.entry_format import with_fields
from fill_assets.iceberg.file_index import READERS
from fill_assets.iceberg.ordered import decimal_ends, partition_of_file
from fill_assets.iceberg.position_deletes import read_deletes
from fill_assets.iceberg.positions import every
from fill_assets.iceberg.projection import children, field_id
from fill_assets.iceberg.rows import StoredFile, opened
from fill_assets.iceberg.store import DamagedFile, MissingFile
from fill_assets.iceberg.table_state import TableState

_NEVER_CUT = 12
"""A writer may shorten the bounds of text or bytes in a footer, but not to fewer bytes than this."""


def faults(
    state: TableState, snapshot: Snapshot, added: Set[str], removed: Set[str], deleted_rows: Mapping[str, BitMap]
) -> list[str]:
    """What is wrong with a child of `state`'s snapshot that is meant to add and remove these files and rows."""
    unpublished = replace(state.cache, listings=state.cache.listings.copy(), latest=deque())
    after = replace(state, snapshot=snapshot, cache=unpublished)
    had = state.files.entries
    has = after.files.entries
    paths = sorted({*after.files.relisted(state.files), *added, *removed})
    if stray := [p for p in paths if (p in has) != (p in added or (p in had and p not in removed))]:
        return [f"that {path} is wrongly listed or left out" for path in stray]
    rewritten = (path for path in paths if path in had and path in has and had[path] is not has[path])
    found = [f"that the entry of {p} has changed" for p in rewritten if _content(had[p]) != _content(has[p])]
    found += map(_misstated, manifest_validation.of_manifest_list(after))
    found += map(_misstated, manifest_validation.of_inheritance(state, after))
    found += _of_new_files(after, sorted(added))
    return found or list(_of_live_rows(state, after, deleted_rows))


def _of_live_rows(before: TableState, after: TableState, deleted_rows: Mapping[str, BitMap]) -> Iterator[str]:
    for path in after.data_files.among({*after.touched(before), *deleted_rows}):
        rows = before.live(path) if path in before.data_files else every(after.data_files[path].record_count)
        if after.live(path) != rows - deleted_rows.get(path, BitMap()):
            yield f"that other rows of {path} are deleted than the chosen ones"


@executor.task
def _of_new_files(state: TableState, paths: list[str]) -> list[str]:
    with threads(READERS) as pool:
        found = in_order(lambda path: _of_new_file(state, state.files.entries[path].data_file), paths, pool)
        return [fault for of_file in found for fault in of_file]


def _misstated(claim: str) -> str:
    return f"that a manifest misstates {claim}"


def _content(entry: ManifestEntry) -> list[object]:
    """All but the first row id, which a commit may assign."""
    file = with_fields(entry.data_file, partition=partition_of_file(entry.data_file), first_row_id=None)
    fields = (file[place] for place in range(len(file)))
    return [entry.snapshot_id, entry.sequence_number, entry.file_sequence_number, *fields]


def _of_new_file(state: TableState, file: DataFile) -> list[str]:
    try:
        if file.content != DataFileContent.DATA:
            deletes = read_deletes(state.store, file)
            rows = sum(map(len, deletes.values()))
            return list(map(_misstated, manifest_validation.of_delete_file(state, file, rows, deletes)))
        with opened(state, file, counted=False) as stored:
            rows = sum(group.num_rows for group in stored.groups)
            seen = _seen(state, stored)
    except MissingFile:
        return [f"that {file.file_path} is gone"]
    except DamagedFile:
        return [f"that {file.file_path} has changed"]
    return list(map(_misstated, manifest_validation.of_data_file(state, file, rows, seen)))


def _seen(state: TableState, stored: StoredFile) -> dict[int, manifest_validation.Seen]:
    seen = {}
    known = set(state.schema.field_ids)
    for number, field in enumerate(leaf for column in stored.schema for leaf in _leaves(column)):
        key, column = field_id(field), stored.footer.schema.column(number)
        if key is None or key not in known or column.max_repetition_level:
            continue
        statistics = [group.column(number).statistics for group in stored.groups]
        statistics_with_values = [s for s in statistics if s is not None and s.has_min_max]
        counted = all(s is not None and s.has_null_count for s in statistics)
        ranges = [ends for s in statistics_with_values if (ends := _ends(s, field.type, state.schema.find_type(key)))]
        seen[key] = manifest_validation.Seen(
            nulls=sum(s.null_count for s in statistics) if counted else None,
            least=min((least for least, _ in ranges), default=None),
            most=max((most for _, most in ranges), default=None),
            cells=[end for ends in ranges for end in ends if ends[0] == ends[1] or _is_whole(end, field.type)],
        )
    return seen


def _leaves(field: pa.Field) -> Iterator[pa.Field]:
    if not pa.types.is_nested(field.type):
        yield field
    for child in children(field.type):
        yield from _leaves(child)


def _ends(statistics: pq.Statistics, stored: pa.DataType, kind: types.IcebergType) -> tuple[Any, Any] | None:
    """A chunk's least and greatest value, if it is stored in the table's own unit."""
    if pa.types.is_decimal(stored) != isinstance(kind, types.DecimalType) or pa.types.is_float16(stored):
        return None
    if pa.types.is_decimal(stored):
        return decimal_ends(statistics)
    if pa.types.is_unsigned_integer(stored) or getattr(stored, "unit", "us") != "us":
        return None
    least, most = statistics.min_raw, statistics.max_raw
    return (least, most) if statistics.physical_type != "INT96" and least <= most else None


def _is_whole(end: Any, stored: pa.DataType) -> bool:
    return isinstance(stored, pa.UuidType) or not isinstance(end, bytes) or len(end) < _NEVER_CUT
