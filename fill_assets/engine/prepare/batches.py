"""Cuts a prepare into numbered batches of whole data files, around what its journal already holds."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count

from fill_assets.engine.prepare.fill_file import FillFile
from fill_assets.errors import Refused
from fill_assets.iceberg.table_state import TableState
from fill_assets.parquet import stored
from fill_assets.state import migrations
from fill_assets.state.receipt import FILES, FILES_FORMAT, FILL, PREPARE_AGAIN, Prepared
from fill_assets.state.states import Batch

_REPLACE_FROM = 0.25


def is_replaced_whole(changed: int, live: int, copy_on_write: bool = False) -> bool:
    """Below this share, position deletes write far less; above it, they would slow every reader."""
    return changed >= _REPLACE_FROM * live or (copy_on_write and changed > 0)


@dataclass(frozen=True)
class Original:
    path: str
    rows: int
    bytes: int
    changes: int
    sequence: int | None = None
    sharing: str | None = None
    """The positions to change whose key another row in scope had too. None if the prepare does not tell."""
    hides_blanked: bool = False
    """A deleted row of it may hold a value that the fill blanks."""
    not_covered: str | None = None
    """The positions that a later run must read if they are live, even once the changes are made."""

    def is_in(self, state: TableState) -> bool:
        """Whether the table has the very file that prepare read. Another may have been imported under the same path."""
        if (file := state.data_files.get(self.path)) is None:
            return False
        has_its_size = (self.rows, self.bytes) == (file.record_count, file.file_size_in_bytes)
        return has_its_size and self.sequence in (None, state.sequence_number(self.path))

    def bytes_to_write(self, copy_on_write: bool) -> int:
        """An estimate: the old rows' size, before the new values."""
        whole = is_replaced_whole(self.changes, self.rows, copy_on_write) or (copy_on_write and self.hides_blanked)
        return self.bytes if whole else self.bytes * self.changes // self.rows


@dataclass(frozen=True)
class BatchPlan:
    """The files that one commit holds. Every check judges one file as its rows pass."""

    number: int
    files: tuple[Original, ...]

    @property
    def paths(self) -> list[str]:
        return [file.path for file in self.files]

    @property
    def changes(self) -> int:
        return sum(file.changes for file in self.files)

    def bytes_to_write(self, copy_on_write: bool) -> int:
        return sum(file.bytes_to_write(copy_on_write) for file in self.files)


def files_seen(prepared: Prepared, state: TableState | None = None) -> list[Original]:
    listed = stored.read(prepared.file(FILES), FILES_FORMAT).to_pylist()
    listed = migrations.files(
        listed, lambda: FillFile(prepared.file(FILL)).rows_by_file(), state, prepared.receipt.snapshot
    )
    return [Original(**row) for row in listed]


def originals_of(prepared: Prepared, state: TableState | None = None) -> list[Original]:
    """The data files to rewrite: those that hide a blanked value, and then the others that have a change."""
    files = (file for file in files_seen(prepared, state) if file.changes or file.hides_blanked)
    return sorted(files, key=lambda file: (not file.hides_blanked, file.changes > 0))


def batches_left(files: list[Original], journaled: dict[int, Batch], budget: int | None) -> list[BatchPlan]:
    """The batches with work left, by number. With no budget, all files not yet in a batch make one."""
    by_path = {file.path: file for file in files}
    if unknown := [path for batch in journaled.values() for path in batch.last.files if path not in by_path]:
        raise Refused(f"The journal names {unknown[0]}, which its prepare does not: one is damaged.", PREPARE_AGAIN)
    plans = [
        BatchPlan(batch.number, tuple(by_path[path] for path in batch.last.files))
        for batch in journaled.values()
        if batch.has_work
    ]
    taken = {path for batch in journaled.values() for path in batch.last.files}
    free_numbers = (number for number in count() if number not in journaled)
    plans += [BatchPlan(next(free_numbers), tuple(group)) for group in _packed(files, taken, budget) if group]
    return sorted(plans, key=lambda plan: plan.number)


def _packed(files: list[Original], taken: set[str], budget: int | None) -> Iterator[list[Original]]:
    """A group ends at a taken file, so that batches done out of order leave the others' numbers as they were.

    The files that hide a blanked value all go in the first batch, which has at least one change. Once a value is
    blanked, no later prepare would look for it.
    """
    group: list[Original] = []
    size = 0
    for file in files:
        may_end = bool(group and group[-1].changes) and not file.hides_blanked
        if budget is not None and may_end and (file.path in taken or size + file.bytes > budget):
            yield group
            group, size = [], 0
        if file.path not in taken:
            group.append(file)
            size += file.bytes
    yield group
