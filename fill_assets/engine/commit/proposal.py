"""A change to the table's rows and files, rebased on other writers' commits, and the snapshot that would make it."""

from collections import ChainMap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain

import duckdb
from pyiceberg.manifest import DataFile
from pyroaring import BitMap

from fill_assets.advice import Advice, Option
from fill_assets.engine import duck_deletes
from fill_assets.engine.build.sink import Sink
from fill_assets.engine.build.staleness import BEFORE_THE_IDS, Stale, would_lose_lineage
from fill_assets.engine.verdict import NOTHING_COMMITTED, CheckFailed, Verdict
from fill_assets.errors import Refused, first_line, is_the_machines
from fill_assets.iceberg import delete_writer, snapshot_validation
from fill_assets.iceberg.entry_format import entry_key
from fill_assets.iceberg.manifests import write_snapshot
from fill_assets.iceberg.positions import ranks
from fill_assets.iceberg.table_state import TableState
from fill_assets.reporter import counted
from fill_assets.state.build import Edit
from fill_assets.state.outcome import PREPARE_PROPERTY, TOKEN_PROPERTY
from fill_assets.state.receipt import Receipt
from fill_assets.state.states import Attempt

_COMPACT = f"{NOTHING_COMMITTED} Compact the table with the engine that wrote its deletes, then prepare again."


@dataclass
class Change:
    added: list[DataFile] = field(default_factory=list)
    removed: set[str] = field(default_factory=set)
    deleted_rows: dict[str, BitMap] = field(default_factory=dict)
    """Live rows to delete by position, in files that stay or are added."""
    net_rows: int = 0
    """The rows that the table is meant to gain. Only the undo of a damaged commit has any."""
    tags: dict[str, str | None] = field(default_factory=dict)
    """The store's tags of the added files that an earlier sink wrote."""
    erases: bool = False
    originals: set[str] = field(default_factory=set)
    """Data files whose live rows it rests on, even if it takes none of them."""
    unread: set[str] = field(default_factory=set)
    """Files to remove that cannot be read."""


def propose(sink: Sink, state: TableState, change: Change, token: str, summary: Mapping[str, str]) -> Attempt:
    """Write the delete files and manifests of `change`, and check them. Nothing is visible until it is sent."""
    _require_live_rows(state, {*change.originals, *change.removed, *change.deleted_rows} - change.unread)
    rows_in = sum(file.record_count for file in change.added) - change.net_rows
    rows_out = sum(len(state.live(path)) for path in change.removed) + sum(map(len, change.deleted_rows.values()))
    Verdict.compare("count", f"{rows_out:,} rows added", f"{rows_in:,} rows added", NOTHING_COMMITTED).require()

    targets = ChainMap({file.file_path: file for file in change.added}, state.data_files.unordered)
    deleted = change.deleted_rows
    written = sink.each(lambda path: delete_writer.write_deletes(sink, state, targets[path], deleted[path]), deleted)
    added = {entry_key(file): file for file in chain(change.added, *written)}
    removed = change.removed | delete_writer.obsolete_deletes(state, change.removed, deleted)

    sizes = {file.file_path: file.file_size_in_bytes for file in added.values()}

    def manifest_location() -> str:
        location = sink.reserve(".avro")
        sizes[location] = -1
        return location

    summary = {**summary, TOKEN_PROPERTY: token}
    snapshot = write_snapshot(state, list(added.values()), removed, summary, manifest_location, change.erases)
    faults = snapshot_validation.faults(state, snapshot, added.keys(), removed, deleted)
    expected = "manifests that are true of their files"
    Verdict.compare("digest", expected, faults[0] if faults else expected, NOTHING_COMMITTED).require()
    return Attempt(
        token=token,
        snapshot=snapshot.model_dump(mode="json"),
        added={key: file.record_count for key, file in added.items()},
        removed=sorted(removed),
        sizes=sizes,
        tags={path: sink.tags.get(path) or change.tags.get(path) or state.store.tag(path) for path in sizes},
    )


def _require_live_rows(state: TableState, paths: set[str]) -> None:
    """Have DuckDB confirm which rows of these files are live, where that rests on comparing values.

    Every other check takes the delete index at its word, so a row that it missed would come back in its new file.
    """
    if not state.deletes.has_upserts:
        return
    expected = "the same live rows by both readers"
    try:
        live = duck_deletes.live_rows(state, state.data_files.among(paths))
    except (duckdb.Error, ValueError) as error:
        if is_the_machines(error):
            raise
        found = f"DuckDB cannot read the table's deletes to confirm them ({first_line(error)})"
        raise CheckFailed(Verdict("count", False, expected, found, _COMPACT, conclusive=False)) from None
    for path, rows in live.items():
        disputed = len(rows ^ state.live(path))
        found = f"that they disagree on whether {counted(disputed, 'row')} of {path} should be deleted"
        Verdict("count", not disputed, expected, found, _COMPACT).require()


def rebased(state: TableState, edits: Sequence[Edit]) -> Change:
    """The change that commits these edits on this snapshot, with the deletes since carried into its new files.

    So nothing that another writer has committed is lost or brought back.
    """
    if would_lose_lineage(state, edits):
        raise Stale(f"it {BEFORE_THE_IDS}")
    change = Change(tags={file.path: file.tag for edit in edits for file in edit.outputs})
    change.erases = any(edit.erases for edit in edits)
    change.originals = {edit.original for edit in edits}
    for edit in edits:
        live, written = state.live(edit.original), edit.written_positions()
        if edit.whole and not live <= written:
            raise Stale(f"rows of {edit.original} that were deleted at the build are back")
        if edit.whole:
            change.removed.add(edit.original)
        elif written & live:
            change.deleted_rows[edit.original] = written & live
        for output, came_from in edit.outputs_with_positions():
            if output.path in state.data_files:
                raise Stale("its files are in the table already, from a commit whose snapshot has expired")
            change.added.append(output.entry(beside=state.data_files[edit.original]))
            if deleted_since := came_from - live:
                change.deleted_rows[output.path] = ranks(came_from, deleted_since)
    return change


def require_no_foreign_commit(state: TableState, receipt: Receipt) -> None:
    """For --strict. The batch itself is still sound."""
    current = state.snapshot_id
    ours = {snapshot.snapshot_id for snapshot in state.with_property(PREPARE_PROPERTY, receipt.prepare_id)}
    for snapshot in state.history():
        if current == receipt.snapshot or current not in ours:
            break
        current = snapshot.parent_snapshot_id
    if current != receipt.snapshot:
        strict = Option("strict")
        found = f"Another writer committed snapshot {current} after prepare read {receipt.snapshot}"
        cause = Advice("{}, and {} stops at any foreign commit.", found, strict)
        raise Refused(cause, receipt.way_on, Advice("Or write without {}.", strict))
