"""A fill: the prepares that carry out one request, and the marker that it has finished and said so."""

import hashlib
import json
import secrets
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from fill_assets.advice import Advice, Command
from fill_assets.engine.journal.journal import Journal
from fill_assets.engine.journal.outcome import as_of
from fill_assets.engine.journal.states import Batch
from fill_assets.engine.prepare.receipt import Prepared, Receipt, all_prepared
from fill_assets.engine.sources.values import Computed, Values
from fill_assets.lake.catalog.state import TableState
from fill_assets.lake.files import now, write_record
from fill_assets.lake.formats import Format
from fill_assets.lake.workdir import WorkDir


@dataclass(frozen=True)
class Fill:
    name: str
    started_at: str
    request: str | None
    """None for a prepare of an earlier release, which is a fill of its own."""
    prepares: tuple[Prepared, ...]
    """Oldest first."""
    finished: bool


@dataclass(frozen=True)
class Finished:
    """The marker. It is written once, and counts by being there."""

    FORMAT: ClassVar[Format] = Format(1, Advice("Run {} again.", Command("write")))

    fill: str
    at: str


def request_digest(table_uuid: str, values: Values) -> str:
    """The same for two requests that would do the same. Computed values need no key, so theirs is left out."""
    spec = values.spec
    source: list[object] = [values.sha256 or values.name, values.profile, values.shape, spec.key, spec.version]
    if isinstance(values.copies, Computed):
        source = [sorted(values.copies.canonical.items())]
    stated = [table_uuid, sorted(spec.columns), sorted(spec.overwrite), sorted(set(spec.where)), *source]
    return hashlib.sha256(json.dumps(stated).encode()).hexdigest()[:32]


def all_fills(work: WorkDir) -> list[Fill]:
    """Oldest first."""
    by_name: dict[str, list[Prepared]] = {}
    for prepared in all_prepared(work).values():
        by_name.setdefault(prepared.receipt.fill_name, []).append(prepared)
    return [
        Fill(
            name,
            prepares[0].receipt.started_at or prepares[0].receipt.prepared_at,
            prepares[0].receipt.request,
            tuple(prepares),
            any(has_finished(work, prepared.receipt) for prepared in prepares),
        )
        for name, prepares in by_name.items()
    ]


def fill_for(work: WorkDir, state: TableState, request: str) -> Fill:
    """The fill that a new prepare belongs to: that of the same request if it is still open, or else a new one."""
    same = [fill for fill in all_fills(work) if fill.request == request]
    if same and not same[-1].finished and not _is_taken_back(work, state, same[-1]):
        return same[-1]
    return Fill(f"fill-{secrets.token_hex(4)}", now(), request, (), finished=False)


def batches_of(work: WorkDir, state: TableState, receipt: Receipt) -> list[Batch]:
    return [as_of(state, batch) for batch in Journal(work, receipt.prepare_id).batches().values()]


def leaves_cells(batch: Batch) -> bool:
    """The table may hold values of the batch. A row that its undo skipped may have kept them."""
    return batch.can_be_undone or (batch.standing == "undone" and bool(batch.last.skipped))


def rows_left(receipt: Receipt, batches: Iterable[Batch]) -> int:
    """The planned rows that no verified batch in the table accounts for."""
    done = [batch.last for batch in batches if batch.can_be_undone and batch.state == "verified"]
    return receipt.rows_to_fill - sum((line.rows_changed or 0) + (line.superseded or 0) for line in done)


def has_finished(work: WorkDir, receipt: Receipt) -> bool:
    """Earlier releases wrote no marker, so their prepares have finished once every batch is committed."""
    if receipt.request is None:
        return not rows_left(receipt, Journal(work, receipt.prepare_id).batches().values())
    return _marker(work, receipt).exists()


def mark_finished(work: WorkDir, receipt: Receipt) -> None:
    write_record(_marker(work, receipt), Finished(receipt.fill_name, now()))
    work.keep(_marker(work, receipt))


def _marker(work: WorkDir, receipt: Receipt) -> Path:
    return work.fill / f"finished-{receipt.prepare_id}.json"


def _is_taken_back(work: WorkDir, state: TableState, fill: Fill) -> bool:
    committed = [b for prepared in fill.prepares for b in batches_of(work, state, prepared.receipt) if b.commit]
    return bool(committed) and not any(map(leaves_cells, committed))
