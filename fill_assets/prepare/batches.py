"""Cuts a prepare into numbered batches of whole data files, around what its journal already holds."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count

from fill_assets.journal.states import Batch
from fill_assets.prepare.fill_file import FillFile
from fill_assets.prepare.receipt import FILES, FILL, PREPARE_AGAIN, Prepared
from resources import parquet

_REPLACE_FROM = 0.25


def is_replaced_whole(changed: int, live: int) -> bool:
    """Below this share, position deletes write far less; above it, they would slow every reader."""
    return changed >= _REPLACE_FROM * live


@dataclass(frozen=True)
class SourceFile:
    path: str
    rows: int
    bytes: int
    changes: int

    @property
    def bytes_to_write(self) -> int:
        """An estimate: the old rows' size, before the new values."""
        return self.bytes if is_replaced_whole(self.changes, self.rows) else self.bytes * self.changes // self.rows


@dataclass(frozen=True)
class BatchPlan:
    number: int
    files: tuple[SourceFile, ...]
    checks_as_rows_pass: tuple[str, ...] = ("as_prepared", "digest")
    checks_of_whole_batch: tuple[str, ...] = ("count",)

    @property
    def paths(self) -> list[str]:
        return [file.path for file in self.files]

    @property
    def changes(self) -> int:
        return sum(file.changes for file in self.files)

    @property
    def bytes_to_write(self) -> int:
        return sum(file.bytes_to_write for file in self.files)


def source_files(prepared: Prepared) -> list[SourceFile]:
    """The data files that have a row to change, in table order."""
    listed = {row["path"]: row for row in parquet.open_file(prepared.folder / FILES, PREPARE_AGAIN).read().to_pylist()}
    changes = FillFile(prepared.folder / FILL).rows_by_file()
    return [SourceFile(path, listed[path]["rows"], listed[path]["bytes"], rows) for path, rows in changes.items()]


def batches_left(files: list[SourceFile], journaled: dict[int, Batch], budget: int | None) -> list[BatchPlan]:
    """The batches with work left, by number. With no budget, all files not yet in a batch make one."""
    by_path = {file.path: file for file in files}
    plans = [
        BatchPlan(batch.number, tuple(by_path[path] for path in batch.last.files))
        for batch in journaled.values()
        if batch.has_work
    ]
    taken = {path for batch in journaled.values() for path in batch.last.files}
    free_numbers = (number for number in count() if number not in journaled)
    plans += [BatchPlan(next(free_numbers), tuple(group)) for group in _packed(files, taken, budget) if group]
    return sorted(plans, key=lambda plan: plan.number)


def _packed(files: list[SourceFile], taken: set[str], budget: int | None) -> Iterator[list[SourceFile]]:
    """A group ends at a taken file, so that batches done out of order leave the others' numbers as they were."""
    group: list[SourceFile] = []
    for file in files:
        if budget is not None and (file.path in taken or sum(f.bytes for f in group) + file.bytes > budget):
            yield group
            group = []
        if file.path not in taken:
            group.append(file)
    yield group
