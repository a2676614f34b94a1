"""Rebases a built batch on the current snapshot, so that nothing another writer committed is lost or revived."""

from collections.abc import Sequence

from fill_assets.advice import Advice, Option
from fill_assets.engine.build.staleness import Stale
from fill_assets.engine.commit.proposal import Change
from fill_assets.errors import Refused
from fill_assets.iceberg.positions import ranks
from fill_assets.iceberg.table_state import TableState
from fill_assets.state.build import Edit
from fill_assets.state.outcome import PREPARE_PROPERTY
from fill_assets.state.receipt import Receipt


def rebased(state: TableState, edits: Sequence[Edit]) -> Change:
    """The change that commits these edits on this snapshot, with the deletes since carried into its new files."""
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
