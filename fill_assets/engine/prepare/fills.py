"""A fill: the prepares that carry out one request, its name, and the markers that it has finished or is forgotten."""

import hashlib
import json
import re
import secrets
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import ClassVar

from fill_assets.advice import Advice, Command, Option
from fill_assets.engine.journal.journal import Journal
from fill_assets.engine.journal.outcome import as_of
from fill_assets.engine.journal.states import Batch
from fill_assets.engine.prepare.receipt import (
    FILL,
    PREPARE_AGAIN,
    Prepared,
    Receipt,
    all_prepared,
    remembered,
    require_current,
)
from fill_assets.engine.sources.values import Values
from fill_assets.engine.spec import Request, nearest
from fill_assets.errors import Refused, UsageError
from fill_assets.lake.catalog.state import TableState
from fill_assets.lake.files import now, read_record, write_record
from fill_assets.lake.formats import Format
from fill_assets.lake.settings import R2, Settings, variable
from fill_assets.lake.workdir import WorkDir

_LONGEST_NAME = 100
_ANOTHER_NAME = Advice("Give another {}.", Option("name"))


@dataclass(frozen=True)
class Fill:
    name: str
    started_at: str
    request: str | None
    """The digests of the request and of its reading. None for an earlier release's prepare, a fill of its own."""
    prepares: tuple[Prepared, ...]
    """Oldest first."""
    finished: bool

    @property
    def last(self) -> Prepared:
        return self.prepares[-1]

    @property
    def prepare_ids(self) -> list[str]:
        return [prepared.receipt.prepare_id for prepared in self.prepares]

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


class AlreadyDone(Refused):
    """A finished fill was asked for again under its own name. A front end says so, and ends well."""

    def __init__(self, name: str) -> None:
        super().__init__(f"The fill {name} has already finished, so nothing is done.")
        self.name = name


def request_digest(table_uuid: str, values: Values) -> str:
    """The same for two requests that would change the same cells in the same way.

    Formulas do that whatever their copies: a file that is saved again in another order must not make a fill run twice.
    """
    spec = values.spec
    formulas = sorted((name, formula.canonical) for name, formula in values.formulas.items())
    source: object = formulas or [
        values.known_as or values.sha256 or values.name,
        values.profile,
        values.shape,
        sorted(spec.identity),
    ]
    scope = [sorted(set(spec.where)), spec.filter and " ".join(spec.filter.split())]
    return _digest([table_uuid, sorted(spec.columns), sorted(spec.overwrite), scope, source])


def reading_digest(values: Values, request: Request) -> str:
    """Of the copies, if there are any, and of how they are read and matched."""
    if values.copies is None:
        return ""
    options = sorted(flag for flag in request.flags if flag[0] in ("null", "encoding"))
    return _digest(
        [
            values.known_as or values.sha256,
            sorted(values.spec.key),
            sorted(values.spec.version),
            sorted(request.headers.items()),
            options,
        ]
    )


def _digest(stated: object) -> str:
    return hashlib.sha256(json.dumps(stated).encode()).hexdigest()[:32]


def all_forgotten(work: WorkDir) -> list[Forgotten]:
    return [read_record(path, Forgotten) for path in work.fill.glob("forgotten-*.json")]


def all_fills(work: WorkDir) -> list[Fill]:
    """Oldest first. One whose `forget` was cut short is still among them."""
    by_name: dict[str, list[Prepared]] = {}
    for prepared in all_prepared(work).values():
        by_name.setdefault(prepared.receipt.fill_name, []).append(prepared)
    return [
        Fill(
            name,
            prepares[0].receipt.started_at or prepares[0].receipt.prepared_at,
            prepares[-1].receipt.request and prepares[-1].receipt.request + prepares[-1].receipt.reading,
            tuple(prepares),
            any(has_finished(work, prepared.receipt) for prepared in prepares),
        )
        for name, prepares in by_name.items()
    ]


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


def require_free(work: WorkDir, state: TableState, request: str, name: str) -> None:
    """A name belongs to one request, from its first commit on."""
    if not (name.isprintable() and name == name.strip() and 0 < len(name) <= _LONGEST_NAME):
        raise UsageError(
            f"A name is one line of 1 to {_LONGEST_NAME} characters, with no space around it.", _ANOTHER_NAME
        )
    for forgotten in all_forgotten(work):
        if forgotten.name == name:
            raise AlreadyDone(name) if forgotten.request == request else _taken(name, "has been forgotten")
    for fill in all_fills(work):
        if fill.name != name:
            continue
        batches = [batch for _, batch in fill.batches(work, state)]
        if any(batch.state == "undone" for batch in batches) or _is_taken_back(batches):
            raise _taken(name, "was undone")
        if fill.request == request and fill.finished:
            raise AlreadyDone(name)
        if fill.request != request and (fill.finished or any(batch.commit or batch.unsettled for batch in batches)):
            raise _taken(name, "had other values, columns or rows")


def _taken(name: str, why: str) -> Refused:
    return Refused(f"The name {name} is that of a fill which {why}.", _ANOTHER_NAME)


def fill_for(work: WorkDir, state: TableState, request: str, name: str | None, subject: str) -> Fill:
    """The fill that a new prepare belongs to: the named one, or that of the same request if it is still open."""
    same = [fill for fill in all_fills(work) if (fill.name == name if name else fill.request == request)]
    if same and not same[-1].finished and not _is_taken_back(batch for _, batch in same[-1].batches(work, state)):
        return same[-1]
    start, word = now(), re.sub(r"\W", "_", subject)[:24].rstrip("_")
    return Fill(name or f"{word}-{start[:10]}-{secrets.token_hex(2)}", start, request, (), finished=False)


def with_last_table(settings: Settings, from_archive: bool) -> Settings:
    """The catalog and the table of the latest fill, where neither a flag nor a variable names them."""
    work = settings.work()
    known = [(p.receipt.prepared_at, p.receipt.table, p.receipt.catalog) for p in all_prepared(work).values()]
    known += [(fill.started_at, fill.table, fill.catalog) for fill in all_forgotten(work)]
    if not known or (from_archive and variable(R2)):
        return settings
    _, table, catalog = max(known, key=lambda fill: fill[0])
    return replace(
        settings,
        table=settings.table or variable("FILL_TABLE") or table,
        catalog=settings.catalog or (None if variable("FILL_CATALOG") or work.sandbox() else catalog),
    )


def settings_of(settings: Settings, name: str | None = None, prepare_id: str | None = None) -> Settings:
    """Those of a command that follows a prepare: the named fill's or prepare's, or else the current one's."""
    prepare_id = named(settings.work(), name).last.receipt.prepare_id if name else prepare_id
    return with_last_table(remembered(settings, prepare_id), from_archive=False)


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
    if receipt.request is None:
        return not rows_left(receipt, Journal(work, receipt.prepare_id).batches().values())
    return _marker(work, receipt).exists()


def mark_finished(work: WorkDir, receipt: Receipt) -> None:
    write_record(_marker(work, receipt), Finished(receipt.fill_name, now()))
    work.keep(_marker(work, receipt))


def _marker(work: WorkDir, receipt: Receipt) -> Path:
    return work.fill / f"finished-{receipt.prepare_id}.json"


def _is_taken_back(batches: Iterable[Batch]) -> bool:
    committed = [batch for batch in batches if batch.commit]
    return bool(committed) and not any(map(leaves_cells, committed))
