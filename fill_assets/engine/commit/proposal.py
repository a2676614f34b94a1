"""\"These rows out, these rows in\": a change to the table's files, and the snapshot that would make it."""

from collections import ChainMap
from collections.abc import Mapping
from dataclasses import dataclass, field

import pyarrow as pa
from pyiceberg.manifest import DataFile, DataFileContent
from pyroaring import BitMap

from fill_assets.engine.build.sink import Sink
from fill_assets.engine.commit import entries
from fill_assets.engine.verdict import NOTHING_COMMITTED, Verdict
from fill_assets.iceberg.entry_format import referring_to
from fill_assets.iceberg.manifests import write_snapshot
from fill_assets.iceberg.new_file import DELETE_SCHEMA
from fill_assets.iceberg.positions import to_indices
from fill_assets.iceberg.table_state import TableState, read_deletes
from fill_assets.state.outcome import TOKEN_PROPERTY
from fill_assets.state.states import Attempt

_DELETES_AT_A_TIME = 1 << 15


@dataclass
class Change:
    added: list[DataFile] = field(default_factory=list)
    removed: set[str] = field(default_factory=set)
    deleted_rows: dict[str, BitMap] = field(default_factory=dict)
    """Live rows to delete by position, in files that stay or are added."""
    net_rows: int = 0
    """The rows that the table is meant to gain. Only the undo of a damaged commit has any."""
    tags: dict[str, str | None] = field(default_factory=dict)
    """Of the added files that an earlier sink wrote."""
    erases: bool = False


def propose(sink: Sink, state: TableState, change: Change, token: str, notes: Mapping[str, str]) -> Attempt:
    """Write the delete files and manifests of `change`, and check them. Nothing is visible until it is sent."""
    rows_in = sum(file.record_count for file in change.added) - change.net_rows
    rows_out = sum(len(state.live(path)) for path in change.removed) + sum(map(len, change.deleted_rows.values()))
    Verdict.compare("count", f"{rows_out:,} rows added", f"{rows_in:,} rows added", NOTHING_COMMITTED).require()

    targets = ChainMap({file.file_path: file for file in change.added}, state.data_files.unordered)
    written = sink.each(lambda path: _write_deletes(sink, state, targets[path], change), change.deleted_rows)
    added = [*change.added, *(file for files in written for file in files)]
    removed = change.removed | state.needless_deletes(change.removed)

    sizes = {file.file_path: file.file_size_in_bytes for file in added}

    def manifest_location() -> str:
        location = sink.reserve(".avro")
        sizes[location] = -1
        return location

    snapshot = write_snapshot(state, added, removed, {**notes, TOKEN_PROPERTY: token}, manifest_location, change.erases)
    faults = entries.faults(state, snapshot, {file.file_path for file in added}, removed)
    expected = "manifests that are true of their files"
    Verdict.compare("digest", expected, faults[0] if faults else expected, NOTHING_COMMITTED).require()
    return Attempt(
        token=token,
        snapshot=snapshot.model_dump(mode="json"),
        added={file.file_path: file.record_count for file in added},
        removed=sorted(removed),
        sizes=sizes,
        tags={path: sink.tags.get(path) or change.tags.get(path) or state.store.tag(path) for path in sizes},
    )


def _write_deletes(sink: Sink, state: TableState, target: DataFile, change: Change) -> list[DataFile]:
    path = target.file_path
    positions = to_indices(change.deleted_rows[path])
    pieces = (positions[start : start + _DELETES_AT_A_TIME] for start in range(0, len(positions), _DELETES_AT_A_TIME))
    schema = DELETE_SCHEMA.as_arrow()
    files = sink.write(
        (pa.record_batch([pa.repeat(path, len(piece)), piece], schema) for piece in pieces), DELETE_SCHEMA, target
    )
    read = [read_deletes(state.store, file.path, file.size) for file in files]
    found = BitMap().union(*(named.get(path, BitMap()) for named in read))
    Verdict(
        "digest",
        found == change.deleted_rows[path] and sum(file.rows for file in files) == len(found),
        f"deletes of the {len(positions):,} chosen rows of {path}",
        f"{sum(file.rows for file in files):,} deletes that are not those",
        NOTHING_COMMITTED,
    ).require()
    return [referring_to(file.entry(target, DataFileContent.POSITION_DELETES), path) for file in files]
