"""Whether a batch's positions still mean what they did at its prepare. No I/O."""

from collections.abc import Collection, Iterable

from fill_assets.engine.prepare.batches import BatchPlan, Original
from fill_assets.errors import Unfinished
from fill_assets.iceberg.entry_format import first_row_id
from fill_assets.iceberg.table_state import TableState
from fill_assets.state.build import Edit
from fill_assets.state.outcome import BATCH_PROPERTY, PREPARE_PROPERTY, ancestors_with, summary_property

BEFORE_THE_IDS = "was built before the table had its row ids"


class Stale(Unfinished):
    """The batch's positions no longer mean what they did."""


class FilesGone(Stale):
    """A batch cannot go on without some files. What was built of its others is still sound."""

    def __init__(self, reasons: dict[str, str]) -> None:
        super().__init__(next(iter(reasons.values())))
        self.paths = set(reasons)


def why_gone(state: TableState, original: Original) -> str | None:
    if original.is_in(state):
        return None
    if original.path in state.data_files:
        return f"{original.path} is another file than the one that prepare read"
    return f"{original.path} is no longer in the table"


def require_present(state: TableState, originals: Iterable[Original]) -> None:
    for original in originals:
        if why := why_gone(state, original):
            raise Stale(why)


def files_to_drop(state: TableState, plan: BatchPlan, needs_all: bool, dropped: Collection[str] = ()) -> set[str]:
    """The batch's files that are gone or `dropped`. It is stale if it needs them all, or if no change remains."""
    gone = {path: f"{path} had left the table" for path in dropped}
    gone |= {file.path: why for file in plan.files if (why := why_gone(state, file))}
    has_changes = any(file.changes for file in plan.files if file.path not in gone)
    if gone and (needs_all or not has_changes):
        raise FilesGone(gone)
    return set(gone)


def would_lose_lineage(state: TableState, edits: Iterable[Edit]) -> bool:
    """Whether the table has been upgraded to v3, or has assigned its row ids, since these edits were built."""
    return state.is_v3 and any(
        edit.lineage is None or edit.lineage.first_row_id != first_row_id(state.data_files[edit.original])
        for edit in edits
    )


def require_uncommitted(state: TableState, prepare_id: str, number: int) -> None:
    """Refuse a batch that a copy of the prepare has committed, since only that copy can check or undo it."""
    for snapshot in ancestors_with(state, BATCH_PROPERTY, str(number)):
        if summary_property(snapshot, PREPARE_PROPERTY) == prepare_id:
            raise Stale(f"another copy of this prepare built it too, and committed snapshot {snapshot.snapshot_id}")
