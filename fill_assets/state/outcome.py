"""The summary properties of this tool's snapshots, and what the table's metadata shows to have become of a commit."""

from dataclasses import replace
from enum import Enum
from typing import NamedTuple

from pyiceberg.table.snapshots import Snapshot
from pyroaring import BitMap

from fill_assets.iceberg.positions import from_text, to_text
from fill_assets.iceberg.table_state import TableState, showing, why_hidden
from fill_assets.state.build import DigestKind
from fill_assets.state.journal import following
from fill_assets.state.states import Attempt, Batch, Line, advance

PREPARE_PROPERTY = "fill-comment-fields.prepare"
BATCH_PROPERTY = "fill-comment-fields.batch"
TOKEN_PROPERTY = "fill-comment-fields.build"
FILL_PROPERTY = "fill-comment-fields.fill"
COLUMNS_PROPERTY = "fill-comment-fields.columns"
"""The field ids of the columns that the snapshot changes, with commas between them."""
DROPPED_PROPERTY = "fill-comment-fields.dropped"
"""Which of its batch's files the snapshot leaves out, as positions in the journal's list of them."""
PREVIEW_PROPERTY = "fill-comment-fields.preview"
"""On a branch: the prepare that the snapshot previews."""
UNDO_PROPERTY = "fill-comment-fields.undo"
"""The build that the snapshot undoes."""
TAKEN_BACK_PROPERTY = "fill-comment-fields.taken-back"
SKIPPED_PROPERTY = "fill-comment-fields.skipped"
"""For an undo: the rows that it restores, and those that --skip-changed leaves."""
NET_PROPERTY = "fill-comment-fields.net"
"""For an undo by whole rows: the fields of a `Net`, with spaces between them."""
CELLS_PROPERTY = "fill-comment-fields.cells"
"""For an undo that changes only cells: what the plain sum of the rows' digests is meant to gain."""
UNREAD_PROPERTY = "fill-comment-fields.unread"
"""For an undo: a JSON list of the unreadable files that it removes, whose rows are in no fingerprint."""


class Net(NamedTuple):
    """What an undo by whole rows is meant to add to the table, less what it removes."""

    rows: int = 0
    fingerprint: int = 0
    digest_kind: int = DigestKind.CELLS_AS_TEXT

    @classmethod
    def of(cls, snapshot: Snapshot) -> "Net":
        return cls(*map(int, (summary_property(snapshot, NET_PROPERTY) or "").split()))


class NotLanded(Enum):
    OPEN = "it may yet land"
    LOST = "it can no longer land"
    UNTOLD = "the history cannot tell"


def summary_property(snapshot: Snapshot, name: str) -> str | None:
    return snapshot.summary.additional_properties.get(name) if snapshot.summary else None


def dropped_property(line: Line) -> dict[str, str]:
    """The summary property from which any copy of the journal learns what a commit left out."""
    dropped = set(line.dropped)
    positions = BitMap(index for index, path in enumerate(line.files) if path in dropped)
    return {DROPPED_PROPERTY: to_text(positions)} if positions else {}


def dropped_by(snapshot: Snapshot, line: Line) -> list[str]:
    text = summary_property(snapshot, DROPPED_PROPERTY)
    return [line.files[index] for index in from_text(text)] if text else []


def landed(state: TableState, token: str | None, name: str = TOKEN_PROPERTY) -> Snapshot | None:
    """The snapshot that committed a build, whichever copy of the journal sent it."""
    return next(iter(ancestors_with(state, name, token)), None) if token else None


def ancestors_with(state: TableState, name: str, value: str) -> list[Snapshot]:
    """The kept snapshots that led to this one and have this summary property, newest first."""
    found = (snapshot for snapshot in state.with_property(name, value) if _led_here(state, snapshot))
    return sorted(found, key=lambda snapshot: -(snapshot.sequence_number or 0))


def _led_here(state: TableState, snapshot: Snapshot) -> bool:
    """Snapshots are expired one by one, so a kept one may be cut off from the head by a gap.

    Such a one is in the history unless the unbroken chain from the head reaches back past it, which means that it was
    rolled back.
    """
    if snapshot.snapshot_id == state.snapshot_id or snapshot.snapshot_id in state.ancestors:
        return True
    oldest = _oldest(state)
    return oldest is not None and (snapshot.sequence_number or 0) < (oldest.sequence_number or 0)


def _oldest(state: TableState) -> Snapshot | None:
    return next(reversed(state.ancestors.values()), None)


def is_rolled_back(state: TableState, commit: Line) -> bool:
    """The snapshot that a line recorded is no longer an ancestor of the table's, and has not merely expired."""
    if commit.snapshot_after in state.ancestors:
        return False
    ours, oldest = state.snapshots.get(commit.snapshot_after or 0), _oldest(state)
    sequence = (ours.sequence_number if ours else commit.sequence_after) or -1
    return (
        oldest is None
        or commit.snapshot_before in state.ancestors
        or commit.snapshot_before == oldest.parent_snapshot_id
        or (oldest.sequence_number or 0) <= sequence
    )


def rollback_of_undo(state: TableState, batch: Batch) -> Line | None:
    """The line that would record it, if the batch's undo was rolled back and the batch itself was not."""
    if batch.commit and batch.state == "undone" and is_rolled_back(state, batch.last):
        return None if is_rolled_back(state, batch.commit) else following(batch.last, "abandoned", reason="rolled back")
    return None


def as_of(state: TableState, batch: Batch) -> Batch:
    """A batch as the table has it now, which a rollback can make other than the journal says."""
    if batch.commit and is_rolled_back(state, batch.commit):
        return replace(batch, rolled_back="commit")
    return advance(batch, line) if (line := rollback_of_undo(state, batch)) else batch


def recalled(state: TableState, attempt: Attempt, parent: Snapshot | None = None, accepted: bool = False) -> TableState:
    """Where the catalog hides history, the table with an attempt that landed put back in it, and its `parent` too.

    It landed if the catalog shows it. Behind later commits, it landed if it was `accepted` or if files that it added
    are live.
    """
    if not why_hidden(state):
        return state
    ours = Snapshot.model_validate(attempt.snapshot)
    if shown := state.table.snapshot_by_id(ours.snapshot_id):
        ours = shown.model_copy(update={"parent_snapshot_id": shown.parent_snapshot_id or ours.parent_snapshot_id})
    elif outcome(state, attempt) is not NotLanded.UNTOLD or not (
        accepted or state.files.has_any_from(ours.snapshot_id)
    ):
        return state
    return showing(state, [parent, ours] if parent else [ours])


def outcome(state: TableState, attempt: Attempt) -> Snapshot | NotLanded:
    if snapshot := landed(state, attempt.token):
        return snapshot
    ours = Snapshot.model_validate(attempt.snapshot)
    metadata = state.table.metadata
    if metadata.snapshot_by_id(ours.snapshot_id):
        return NotLanded.UNTOLD
    if metadata.next_sequence_number() <= (ours.sequence_number or 0):
        unmoved = state.snapshot_id == ours.parent_snapshot_id and metadata.current_schema_id == ours.schema_id
        is_upgraded = state.is_v3 and ours.first_row_id is None
        return NotLanded.OPEN if unmoved and not is_upgraded else NotLanded.LOST
    on_main = state.ancestors  # A branch from the same parent excludes nothing.
    took_our_place = any(
        other.sequence_number == ours.sequence_number
        or (other.parent_snapshot_id == ours.parent_snapshot_id and other.snapshot_id in on_main)
        for other in metadata.snapshots
    )
    return NotLanded.LOST if took_our_place else NotLanded.UNTOLD
