"""A fill: the prepares that carry out one request, its name, and the markers that it has finished or is forgotten."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import ClassVar

from fill_assets.advice import Advice, Command
from fill_assets.errors import Refused
from fill_assets.iceberg.table_state import TableState
from fill_assets.names import nearest
from fill_assets.state.journal import Journal
from fill_assets.state.outcome import as_of
from fill_assets.state.receipt import FILL, PREPARE_AGAIN, Prepared, Receipt, all_prepared, require_current
from fill_assets.state.states import Batch
from fill_assets.state.workdir import WorkDir
from fill_assets.storage.files import now, read_record, write_record
from fill_assets.storage.formats import Format


@dataclass(frozen=True)
class Fill:
    name: str
    started_at: str
    request: str | None
    """The digests of the request and of its reading. None for an earlier release's prepare, a fill of its own."""
    prepares: tuple[Prepared, ...]
    """Oldest first."""
    finished: bool
    """Its last prepare has. A named fill may have finished before, and been carried on."""

    @property
    def last(self) -> Prepared:
        return self.prepares[-1]

    @property
    def prepare_ids(self) -> list[str]:
        return [prepared.receipt.prepare_id for prepared in self.prepares]

    def is_being_written(self, work: WorkDir) -> bool:
        """A batch has been built since it last finished."""
        for prepared in reversed(self.prepares):
            if has_finished(work, prepared.receipt):
                break
            if Journal(work, prepared.receipt.prepare_id).batches():
                return True
        return False

    def runs(self, work: WorkDir) -> list[list[str]]:
        """The prepare ids of each run, oldest first. A run lasts until the fill finishes, however often it resumes."""
        runs: list[list[str]] = [[]]
        for prepared in self.prepares:
            runs[-1].append(prepared.receipt.prepare_id)
            if has_finished(work, prepared.receipt):
                runs.append([])
        return [run for run in runs if run]

    def undone(self, work: WorkDir, batches: Iterable[Batch]) -> list[Batch]:
        """Those of its batches that are undone, unless it has since been carried on with `again`."""
        again = (p.receipt for p in self.prepares if p.receipt.again and p.receipt.is_idempotent)
        begun = (r for r in again if has_finished(work, r) or Journal(work, r.prepare_id).batches())
        carried_on_at = max((receipt.prepared_at for receipt in begun), default="")
        return [batch for batch in batches if batch.state == "undone" and batch.last.at > carried_on_at]

    def is_undone_since_its_last_prepare(self, state: TableState | None, batches: Iterable[Batch]) -> bool:
        """That prepare counted on cells which are gone. The table's history tells, if it can, since clocks differ."""
        receipt, undos = self.last.receipt, (batch.last for batch in batches if batch.standing == "undone")
        if state and (read := state.snapshots.get(receipt.snapshot or 0)):
            return any((undo.sequence_after or 0) > (read.sequence_number or 0) for undo in undos)
        return any(undo.at > receipt.prepared_at for undo in undos)

    def batches(self, work: WorkDir, state: TableState | None) -> list[tuple[Journal, Batch]]:
        """As the table has them now, if it is given."""
        journals = [Journal(work, prepare_id) for prepare_id in self.prepare_ids]
        found = [(journal, batch) for journal in journals for batch in journal.batches().values()]
        return [(j, as_of(state, b) if state and b.last.table_uuid == state.uuid else b) for j, b in found]


@dataclass(frozen=True)
class Finished:
    """The marker. It is written once, and counts by being there."""

    FORMAT: ClassVar[Format] = Format(1, Advice("Run {} again.", Command("write")))

    fill: str
    at: str


@dataclass(frozen=True)
class Choices:
    """The options that a fill was begun with, and that hold for whichever command goes on with it."""

    FORMAT: ClassVar[Format] = Format(1, "Delete it, and give the options again.")

    by_file: bool = True

    @classmethod
    def of(cls, work: WorkDir, fill: Fill) -> "Choices":
        return read_record(path, cls) if (path := cls.path(work, fill)).exists() else cls()

    @staticmethod
    def path(work: WorkDir, fill: Fill) -> Path:
        return work.fill / f"choices-{fill.prepare_ids[0]}.json"


@dataclass(frozen=True)
class Forgotten:
    """All that is kept of a forgotten fill. It holds no value, so its source and its scope are told only in outline."""

    FORMAT: ClassVar[Format] = Format(1, "Delete it: only that fill's line of history is lost.")

    name: str
    started_at: str
    table: str
    catalog: str | None
    columns: list[str]
    source: str
    scope: str
    rows_changed: int
    outcome: str
    request: str | None
    prepare_ids: list[str]

    def path(self, work: WorkDir) -> Path:
        return work.fill / f"forgotten-{self.prepare_ids[0]}.json"


def all_forgotten(work: WorkDir) -> list[Forgotten]:
    return [read_record(path, Forgotten) for path in work.fill.glob("forgotten-*.json")]


def all_fills(work: WorkDir) -> list[Fill]:
    """Oldest first. One whose `forget` was cut short is still among them."""
    by_name: dict[str, list[Prepared]] = {}
    for prepared in all_prepared(work).values():
        by_name.setdefault(prepared.receipt.fill_name, []).append(prepared)
    found = []
    for name, prepares in by_name.items():
        first, last = prepares[0].receipt, prepares[-1].receipt
        started_at = first.started_at or first.prepared_at
        found.append(Fill(name, started_at, last.fingerprint, tuple(prepares), has_finished(work, last)))
    return found


def named(work: WorkDir, name: str | None) -> Fill:
    """By default, that of the current prepare, which is then its last."""
    if name is None:
        current = require_current(work)
        fill = next(fill for fill in all_fills(work) if fill.name == current.receipt.fill_name)
        return replace(fill, prepares=(*(p for p in fill.prepares if p != current), current))
    fills = {fill.name: fill for fill in all_fills(work)}
    if name in fills:
        return fills[name]
    if any(forgotten.name == name for forgotten in all_forgotten(work)):
        raise Refused(f"The fill {name} has been forgotten, so only its line of history is left.")
    raise Refused(f"{work.location} has no fill {name}. {nearest(name, fills)}", Advice("See {}.", Command("history")))


def with_files(fill: Fill) -> Prepared:
    """Its last prepare, whose files a later one has removed if it was never built."""
    if not (fill.last.is_current or fill.last.has(FILL)):
        raise Refused(f"The fill {fill.name} was never written, and its changes are not kept.", PREPARE_AGAIN)
    return fill.last


def name_of(journal: Journal) -> str:
    """Of the journal's fill. A journal that came without its receipt is known by its prepare."""
    prepared = all_prepared(journal.work).get(journal.prepare_id)
    return prepared.receipt.fill_name if prepared else journal.prepare_id


def taken_back_since(work: WorkDir, state: TableState | None, prepared: Prepared) -> str | None:
    """Another fill whose values the prepare saw in its columns, and which has since been undone or rolled back."""
    receipt, snapshot = prepared.receipt, prepared.receipt.snapshot
    read_a_rolled_back_snapshot = state and snapshot in state.snapshots and snapshot not in state.ancestors
    for fill in all_fills(work):
        other = fill.last.receipt
        is_other = fill.name != receipt.fill_name and other.table_uuid == receipt.table_uuid
        if not (is_other and set(other.spec.whole.columns) & set(receipt.spec.whole.columns)):
            continue
        for _, batch in fill.batches(work, state):
            if batch.commit is None or batch.commit.at > receipt.prepared_at:
                continue
            if batch.standing == "undone" and batch.last.at > receipt.prepared_at:
                return fill.name
            if batch.rolled_back == "commit" and read_a_rolled_back_snapshot:
                return fill.name
    return None


def batches_of(work: WorkDir, state: TableState, receipt: Receipt) -> list[Batch]:
    return [as_of(state, batch) for batch in Journal(work, receipt.prepare_id).batches().values()]


def leaves_cells(batch: Batch) -> bool:
    """The table may hold values of the batch. A row that its undo skipped may have kept them."""
    return batch.can_be_undone or (batch.standing == "undone" and bool(batch.last.skipped))


def rows_left(receipt: Receipt, batches: Iterable[Batch]) -> int:
    """The planned rows that no verified batch in the table accounts for."""
    return receipt.rows_to_fill - sum(batch.rows_done for batch in batches)


def has_finished(work: WorkDir, receipt: Receipt) -> bool:
    """Earlier releases wrote no marker, so their prepares have finished once every batch is committed."""
    if receipt.request_digest is None:
        return not rows_left(receipt, Journal(work, receipt.prepare_id).batches().values())
    return _marker(work, receipt).exists()


def mark_finished(work: WorkDir, receipt: Receipt) -> None:
    write_record(_marker(work, receipt), Finished(receipt.fill_name, now()))
    work.keep(_marker(work, receipt))


def _marker(work: WorkDir, receipt: Receipt) -> Path:
    return work.fill / f"finished-{receipt.prepare_id}.json"


def is_taken_back(batches: Iterable[Batch]) -> bool:
    committed = [batch for batch in batches if batch.commit]
    return bool(committed) and not any(map(leaves_cells, committed))
