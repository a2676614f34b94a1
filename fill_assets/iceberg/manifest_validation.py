"""Checks what manifests say against what a reader saw in the files. No I/O, and none of the code that makes entries.

Each function yields the claims that are false. A count or a bound that is absent claims nothing.
"""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from pyiceberg.manifest import DataFile, PartitionFieldSummary
from pyiceberg.types import IcebergType

from fill_assets.iceberg.column_bounds import may_be_local
from fill_assets.iceberg.entry_format import first_row_id, referenced_data_file
from fill_assets.iceberg.ordered import FLOATS, bound, day_in, ordered, partition_of_file, partitioner
from fill_assets.iceberg.table_state import TableState


@dataclass(frozen=True)
class Seen:
    """One primitive field of a file, outside any list or map. None is what the reader could not tell."""

    nulls: int | None = None
    nans: int | None = None
    least: Any = None
    most: Any = None
    cells: Collection[Any] = ()
    """Values that the field is known to hold, in the form of `ordered`."""


def of_data_file(state: TableState, file: DataFile, rows: int, fields: Mapping[int, Seen]) -> Iterator[str]:
    if file.record_count != rows:
        yield f"the row count of {file.file_path}"
    for key, seen in fields.items():
        kind, name = state.schema.find_type(key), state.schema.find_column_name(key)
        for claim in (*_of_metrics(file, key, kind, rows, seen), *_of_partition(state, file, key, kind, seen)):
            yield f"the {claim} of {name} in {file.file_path}"


def _of_metrics(file: DataFile, key: int, kind: IcebergType, rows: int, seen: Seen) -> Iterator[str]:
    for claim, counts, found in (
        ("value count", file.value_counts, rows),
        ("NULL count", file.null_value_counts, seen.nulls),
        ("NaN count", file.nan_value_counts, seen.nans),
    ):
        if found is not None and (counts or {}).get(key, found) != found:
            yield claim
    lower, upper = (bound(kind, (side or {}).get(key)) for side in (file.lower_bounds, file.upper_bounds))
    if lower is not None and seen.least is not None and not lower <= seen.least:
        yield "lower bound"
    if upper is not None and seen.most is not None and not upper >= seen.most:
        yield "upper bound"
    may_hold_nan = isinstance(kind, FLOATS) and seen.nans != 0
    if may_hold_nan and (lower, upper) != (None, None) and key not in (file.nan_value_counts or {}):
        yield "missing NaN count"  # Beside bounds, readers take that for a count of none.


def _of_partition(state: TableState, file: DataFile, key: int, kind: IcebergType, seen: Seen) -> Iterator[str]:
    for place, field in enumerate(state.specs[file.spec_id].fields):
        if field.source_id == key and (partition_of := partitioner(field, kind)):
            recorded = ordered(file.partition[place])
            cells = seen.cells
            if recorded is not None and may_be_local(field.transform, kind):
                # A rewritten file keeps the partition of its original, in whichever zone that was cut.
                day = day_in(kind)
                cells = [cell for cell in cells if not partition_of(cell - day) <= recorded <= partition_of(cell + day)]
            found = {*map(partition_of, cells), *([None] if seen.nulls else [])}
            if found - {recorded} or (seen.nans and not _is_nan(recorded)):
                yield "partition value"


def of_delete_file(state: TableState, file: DataFile, rows: int, targets: Collection[str]) -> Iterator[str]:
    """Readers apply a delete file only within its partition, and only to the file that it refers to."""
    if file.record_count != rows:
        yield f"the row count of {file.file_path}"
    if any(referenced_data_file(file) not in (None, target) for target in targets):
        yield f"the referenced data file of {file.file_path}"
    beside = (state.data_files[target] for target in targets if target in state.data_files)
    if any(partition_of_file(target) != partition_of_file(file) for target in beside):
        yield f"the partition of {file.file_path}"


def of_manifest_list(state: TableState) -> Iterator[str]:
    """Readers skip a whole manifest by its summary of partitions. Only this snapshot's own manifests are judged."""
    if state.files.lists_a_file_twice:
        yield "the table's files, of which one is listed twice"
    for manifest, listing in state.files.by_manifest():
        if manifest.added_snapshot_id == state.snapshot_id:
            spec_id, entries = manifest.partition_spec_id, listing.entries
            fields = state.specs[spec_id].partition_type(state.schema_for_spec(spec_id)).fields
            for place, (field, summary) in enumerate(zip(fields, manifest.partitions or (), strict=False)):
                if not all(_covers(summary, field.field_type, entry.data_file.partition[place]) for entry in entries):
                    yield f"the range of {field.name} in {manifest.manifest_path}"


def of_inheritance(before: TableState, after: TableState) -> Iterator[str]:
    """What a commit's entries inherit. A new file has its sequence number, and no row id changes or is used twice."""
    assert after.snapshot is not None
    assigned = []
    for key in sorted(after.files.relisted(before.files) & after.files.entries.keys()):
        old = before.files.entries.get(key)
        if after.sequence_number(key) != (before.sequence_number(key) if old else after.snapshot.sequence_number):
            yield f"the sequence number of {key}"
        if key not in after.data_files or after.snapshot.first_row_id is None:
            continue
        first, had = first_row_id(after.data_files[key]), old and first_row_id(old.data_file)
        if first is None or had not in (None, first):
            yield f"the first row id of {key}"
        elif had is None:
            assigned.append((first, after.data_files[key].record_count, key))
    free = after.snapshot.first_row_id or 0
    end = free + (after.snapshot.added_rows or 0)
    for first, rows, key in sorted(assigned):
        if not free <= first <= end - rows:
            yield f"the first row id of {key}"
        free = first + rows


def _covers(summary: PartitionFieldSummary, kind: IcebergType, value: Any) -> bool:
    if value is None:
        return summary.contains_null
    if _is_nan(value):
        return summary.contains_nan is not False
    lower, upper = bound(kind, summary.lower_bound), bound(kind, summary.upper_bound)
    return lower is not None and upper is not None and bool(lower <= ordered(value) <= upper)


def _is_nan(value: Any) -> bool:
    return bool(value != value)
