"""Holds a built batch against the current snapshot, so that nothing another writer committed is lost or revived."""

from collections.abc import Iterable, Sequence

from fill_assets.engine.journal.build import Edit
from fill_assets.engine.journal.outcome import BATCH_NOTE, PREPARE_NOTE, known_history, note
from fill_assets.engine.prepare.batches import SourceFile
from fill_assets.engine.prepare.receipt import Receipt
from fill_assets.engine.write.change import Change
from resources.catalog.positions import ranks
from resources.catalog.state import TableState
from resources.errors import Refused, Unfinished


class Stale(Unfinished):
    """The batch's positions no longer mean what they did."""


class ForeignCommit(Refused):
    """Under --strict, another writer has committed. The batch itself is sound."""


def require_present(state: TableState, sources: Iterable[SourceFile]) -> None:
    """A path alone does not name a file: another may have been imported in its place."""
    for source in sources:
        if (file := state.data_files.get(source.path)) is None:
            raise Stale(f"{source.path} is no longer in the table")
        if not source.is_entry(file.record_count, file.file_size_in_bytes, state.sequence_numbers[source.path]):
            raise Stale(f"{source.path} is another file than the one that prepare read")


def require_uncommitted(state: TableState, prepare_id: str, number: int) -> None:
    """A copy of the prepare may have built the batch itself. Only that copy has the pre-image to check or undo it."""
    for snapshot in known_history(state):
        if (note(snapshot, PREPARE_NOTE), note(snapshot, BATCH_NOTE)) == (prepare_id, str(number)):
            raise Stale(f"another copy of this prepare built it too, and committed snapshot {snapshot.snapshot_id}")


def hold(state: TableState, edits: Sequence[Edit]) -> Change:
    """The change that commits these edits on this snapshot, with the deletes since carried into its new files."""
    change = Change(tags={file.path: file.tag for edit in edits for file in edit.outputs})
    for edit in edits:
        live, written = state.live(edit.source), edit.written_positions()
        if edit.whole and not live <= written:
            raise Stale(f"rows of {edit.source} that were deleted at the build are back")
        if edit.whole:
            change.removed.add(edit.source)
        elif written & live:
            change.deleted_rows[edit.source] = written & live
        for output, sources in edit.sources_of_outputs():
            if output.path in state.data_files:
                raise Stale("its files are in the table already, from a commit whose snapshot has expired")
            change.added.append(output.entry(beside=state.data_files[edit.source]))
            if deleted_since := sources - live:
                change.deleted_rows[output.path] = ranks(sources, deleted_since)
    return change


def require_no_foreign_commit(state: TableState, receipt: Receipt) -> None:
    current = state.snapshot_id
    for snapshot in state.history():
        if current == receipt.snapshot or note(snapshot, PREPARE_NOTE) != receipt.prepare_id:
            break
        current = snapshot.parent_snapshot_id
    if current != receipt.snapshot:
        raise ForeignCommit(
            f"Another writer committed snapshot {current} after prepare read {receipt.snapshot}, and --strict stops "
            f"at any foreign commit. {receipt.way_on} Or write without --strict."
        )
