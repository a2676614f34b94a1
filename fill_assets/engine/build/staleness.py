"""Whether a batch's positions still mean what they did at its prepare. No I/O."""

from collections.abc import Iterable

from fill_assets.engine.prepare.batches import Original
from fill_assets.errors import Unfinished
from fill_assets.iceberg.table_state import TableState
from fill_assets.state.outcome import BATCH_PROPERTY, PREPARE_PROPERTY, ancestors_with, summary_property


class Stale(Unfinished):
    """The batch's positions no longer mean what they did."""


def require_present(state: TableState, originals: Iterable[Original]) -> None:
    """Require the very files that prepare read. Another may have been imported under the same path."""
    for original in originals:
        if (file := state.data_files.get(original.path)) is None:
            raise Stale(f"{original.path} is no longer in the table")
        if not original.is_entry(file.record_count, file.file_size_in_bytes, state.sequence_number(original.path)):
            raise Stale(f"{original.path} is another file than the one that prepare read")


def require_uncommitted(state: TableState, prepare_id: str, number: int) -> None:
    """Refuse a batch that a copy of the prepare has committed, since only that copy can check or undo it."""
    for snapshot in ancestors_with(state, BATCH_PROPERTY, str(number)):
        if summary_property(snapshot, PREPARE_PROPERTY) == prepare_id:
            raise Stale(f"another copy of this prepare built it too, and committed snapshot {snapshot.snapshot_id}")
