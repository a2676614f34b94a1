"""A change to the table's rows and files, rebased on other writers' commits, and the snapshot that would make it."""

from collections import ChainMap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from pyiceberg.manifest import DataFile
from pyroaring import BitMap

from fill_assets.advice import Advice, Option
from fill_assets.engine.build.sink import Sink
from fill_assets.engine.build.staleness import Stale
from fill_assets.engine.verdict import NOTHING_COMMITTED, Verdict
from fill_assets.errors import Refused
from fill_assets.iceberg import delete_writer, snapshot_validation
from fill_assets.iceberg.manifests import write_snapshot
from fill_assets.iceberg.positions import ranks
from fill_assets.iceberg.table_state import TableState
from fill_assets.state.build import Edit
from fill_assets.state.outcome import PREPARE_PROPERTY, TOKEN_PROPERTY
from fill_assets.state.receipt import Receipt
from fill_assets.state.states import Attempt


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


def propose(sink: Sink, state: TableState, change: Change, token: str, summary: Mapping[str, str]) -> Attempt:
    """Write the delete files and manifests of `change`, and check them. Nothing is visible until it is sent."""
    rows_in = sum(file.record_count for file in change.added) - change.net_rows
    rows_out = sum(len(state.live(path)) for path in change.removed) + sum(map(len, change.deleted_rows.values()))
    Verdict.compare("count", f"{rows_out:,} rows added", f"{rows_in:,} rows added", NOTHING_COMMITTED).require()

    targets = ChainMap({file.file_path: file for file in change.added}, state.data_files.unordered)
    deleted = change.deleted_rows
    written = sink.each(lambda path: _delete_rows(sink, state, targets[path], deleted[path]), deleted)
    added = [*change.added, *(file for files in written for file in files)]
    removed = change.removed | state.deletes.dangling(change.removed)

    sizes = {file.file_path: file.file_size_in_bytes for file in added}

    def manifest_location() -> str:
        location = sink.reserve(".avro")
        sizes[location] = -1
        return location

    summary = {**summary, TOKEN_PROPERTY: token}
    snapshot = write_snapshot(state, added, removed, summary, manifest_location, change.erases)
    faults = snapshot_validation.faults(state, snapshot, {file.file_path for file in added}, removed)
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


def _delete_rows(sink: Sink, state: TableState, target: DataFile, rows: BitMap) -> list[DataFile]:
    files = delete_writer.write_deletes(sink.write, target, rows)
    is_exact = delete_writer.deletes_exactly(state.store, files, target, rows)
    expected = f"deletes of the {len(rows):,} chosen rows of {target.file_path}"
    found = f"{sum(file.record_count for file in files):,} deletes that are not those"
    Verdict("digest", is_exact, expected, found, NOTHING_COMMITTED).require()
    return files


def rebased(state: TableState, edits: Sequence[Edit]) -> Change:
    """The change that commits these edits on this snapshot, with the deletes since carried into its new files.

    So nothing that another writer has committed is lost or brought back.
    """
    change = Change(tags={file.path: file.tag for edit in edits for file in edit.outputs})
    change.erases = any(edit.erases for edit in edits)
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
