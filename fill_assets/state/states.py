"""The journal's state machine: which line may follow which, and what the lines add up to. No I/O."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal

import msgspec
from pyroaring import BitMap

from fill_assets.iceberg.positions import from_text
from fill_assets.state import migrations
from fill_assets.storage.formats import Format

State = Literal["built", "pending", "verified", "failed", "stale", "abandoned", "cleared", "undone"]

_STARTS: set[State] = {"built", "failed", "stale"}
_NEXT: dict[State | None, set[State]] = {
    None: _STARTS,
    "built": {"pending", "verified", "failed", "stale", "abandoned"},
    "pending": {"verified", "failed", "abandoned", "cleared"},
    "abandoned": _STARTS,
    "failed": {"cleared"},
    "cleared": _STARTS,
}


class Attempt(msgspec.Struct, frozen=True):
    """One snapshot offered to the catalog: enough to send it again, and to confirm it."""

    token: str
    """Named in the snapshot's summary. Every attempt to commit one build has the same."""
    snapshot: dict[str, Any]
    added: dict[str, int]
    """Data and delete files by `entry_key`, with their record counts."""
    removed: list[str]
    sizes: dict[str, int]
    """Every file that the snapshot needs and that only we have written; -1 where any size will do."""
    tags: dict[str, str | None] = {}
    """What `Store.tag` gave for each of those files when it was verified."""


class Line(msgspec.Struct, frozen=True, omit_defaults=True):
    FORMAT: ClassVar[Format] = Format(
        5, "Restore the journal from the bucket or the artifact, or move it aside.", upgrade=migrations.line
    )

    batch: int
    state: State
    files: list[str]
    snapshot_before: int | None
    table_uuid: str
    at: str
    snapshot_after: int | None = None
    sequence_after: int | None = None
    committed: bool = False
    undo: bool = False
    """The line is about the commit that undoes the batch."""
    undo_options: dict[str, Any] = {}
    """Of the command, if it undoes a fill and not only this batch. They tell how to go on, should it stop halfway."""
    reason: str | None = None
    build: str | None = None
    new_files: list[str] = []
    dropped: list[str] = []
    """Those of `files` that had left the table before the commit. The batch goes on without their changes."""
    ways: dict[str, str] = {}
    """For each file, `copied`, or why its rows were written anew."""
    rows_changed: int | None = None
    """On the line of an undo, the rows that it took back."""
    skipped: int | None = None
    """The rows that an undo left, because it could not prove them to be the batch's and unchanged."""
    superseded: int | None = None
    superseded_positions: dict[str, str] = {}
    sharing: dict[str, str] | None = None
    """By file, the planned positions whose key a concurrent insert duplicated before the commit.
    None if another work directory made the commit."""
    left: dict[str, str] | None = None
    """By file, the superseded positions whose row may have been written anew by another writer, and so still wants
    its value. None if another work directory made the commit."""
    first_row_ids: dict[str, int] = {}
    """Of the new files, if the commit was an upgraded table's first and so gave their rows ids."""
    attempt: Attempt | None = None

    def attempt_at(self, snapshot_id: int) -> Attempt | None:
        """The line's attempt, if it offered this snapshot."""
        return self.attempt if self.attempt and self.attempt.snapshot["snapshot-id"] == snapshot_id else None

    @property
    def files_kept(self) -> list[str]:
        """The files whose changes the batch makes."""
        dropped = set(self.dropped)
        return [path for path in self.files if path not in dropped]

    def superseded_in(self, path: str) -> BitMap:
        return _positions_in(self.superseded_positions, path)

    def duplicate_keys_in(self, path: str) -> BitMap | None:
        return None if self.sharing is None else _positions_in(self.sharing, path)

    @property
    def left_positions(self) -> dict[str, BitMap]:
        by_file = self.superseded_positions if self.left is None else self.left
        return {path: from_text(positions) for path, positions in by_file.items()}


def _positions_in(by_file: dict[str, str], path: str) -> BitMap:
    return from_text(by_file[path]) if by_file.get(path) else BitMap()


@dataclass(frozen=True)
class Batch:
    """Where one batch stands."""

    last: Line
    """Its latest line, leaving out an undo that is pending or came to nothing."""
    commit: Line | None = None
    """The line that recorded it as being in the table."""
    pending_undo: Line | None = None
    rolled_back: Literal["commit", "undo"] | None = None
    """Which of its snapshots has been rolled back out of the table's history."""

    @property
    def number(self) -> int:
        return self.last.batch

    @property
    def state(self) -> State:
        return self.last.state

    @property
    def standing(self) -> str:
        """Its state, as a person should read it."""
        if self.rolled_back == "undo":
            return f"{self.state}, its undo rolled back"
        return "rolled back" if self.rolled_back else self.state

    @property
    def sequence(self) -> int:
        """The sequence number of its commit, which orders batches in time."""
        return (self.commit and self.commit.sequence_after) or 0

    @property
    def has_work(self) -> bool:
        """`write` has something left to do for it."""
        return self.commit is None and self.state != "stale"

    @property
    def blocks_everything(self) -> bool:
        return self.state == "failed" and self.can_be_undone

    @property
    def can_be_undone(self) -> bool:
        return self.commit is not None and self.state != "undone" and self.rolled_back != "commit"

    @property
    def rows_done(self) -> int:
        """The planned rows that it accounts for, if it is verified and in the table."""
        if not (self.can_be_undone and self.state == "verified"):
            return 0
        return (self.last.rows_changed or 0) + (self.last.superseded or 0) - self.rows_moved

    @property
    def rows_moved(self) -> int:
        """The planned rows that another writer had moved before its commit, and that may still want their values."""
        return sum(map(len, self.commit.left_positions.values())) if self.commit else 0

    @property
    def pending(self) -> Line | None:
        """The line of a commit whose outcome is unknown."""
        return self.pending_undo or (self.last if self.state == "pending" else None)

    @property
    def reserved_files(self) -> set[str]:
        """Files that no snapshot references yet, and that one still may."""
        built = set(self.last.new_files) if self.state == "built" else set()
        return built | set(self.pending.attempt.sizes if self.pending and self.pending.attempt else ())


class IllegalLine(ValueError):
    pass


def advance(batch: Batch | None, line: Line) -> Batch:
    if batch and batch.last.files != line.files:
        raise IllegalLine(f"batch {line.batch} is given two sets of files")
    if line.undo:
        return _advance_undo(batch, line)
    allowed = _NEXT.get(batch.state if batch else None, set())
    if batch and batch.commit:
        allowed = allowed & {"cleared"}
    elif batch and line.committed and line.build and line.build == batch.last.build:
        allowed = allowed | {"verified", "failed"}  # Whatever this journal made of the build, a copy may commit it.
    if batch and batch.state == "built" and set(line.dropped) > set(batch.last.dropped):
        allowed = allowed | {"built"}
    if line.state not in allowed or (batch and batch.pending_undo):
        raise IllegalLine(f"batch {line.batch} cannot go from {batch.state if batch else 'new'} to {line.state}")
    return Batch(line, (batch and batch.commit) or (line if line.committed else None))


def _advance_undo(batch: Batch | None, line: Line) -> Batch:
    if batch and line.state == "pending" and batch.can_be_undone and not batch.pending_undo:
        return replace(batch, pending_undo=line)
    if batch and line.state in ("undone", "failed") and batch.can_be_undone:
        return Batch(line, batch.commit)
    if batch and line.state in ("abandoned", "cleared") and batch.pending_undo:
        return replace(batch, pending_undo=None)
    if batch and batch.commit and line.state == "abandoned" and batch.state == "undone":
        return Batch(batch.commit, batch.commit, rolled_back="undo")
    raise IllegalLine(f"an undo of batch {line.batch} cannot be {line.state} here")


class Ledger:
    """What a journal's lines add up to, kept up line by line. Only the journal adds to it."""

    def __init__(self, lines: Iterable[Line] = ()) -> None:
        self.batches: dict[int, Batch] = {}
        self.builds: set[str | None] = set()
        self.dropped: dict[str | None, list[str]] = {}
        """By build, the files that its batch goes on without."""
        self.sent_at: dict[int | None, str] = {}
        """By snapshot, when it was offered to the catalog."""
        self.ever_failed: set[int] = set()
        self.standing = 0
        """How many batches can be undone."""
        self.rows_done = 0
        for line in lines:
            self.add(line)

    def add(self, line: Line) -> None:
        old = self.batches.get(line.batch)
        new = self.batches[line.batch] = advance(old, line)
        self.standing += new.can_be_undone - (old.can_be_undone if old else 0)
        self.rows_done += new.rows_done - (old.rows_done if old else 0)
        self.builds.add(line.build)
        if line.attempt:
            self.sent_at[line.attempt.snapshot["snapshot-id"]] = line.at
        of_the_build = new.commit or new.last
        self.dropped[of_the_build.build] = of_the_build.dropped
        if line.state == "failed":
            self.ever_failed.add(line.batch)
