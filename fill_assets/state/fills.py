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
from fill_assets.engine.sources.values import Values
from fill_assets.errors import Refused, UsageError
from fill_assets.iceberg.table_state import TableState
from fill_assets.settings import R2, Settings, variable
from fill_assets.state.journal import Journal
from fill_assets.state.outcome import as_of
from fill_assets.state.receipt import (
    FILL,
    PREPARE_AGAIN,
    Prepared,
    Receipt,
    all_prepared,
    remembered,
    require_current,
)
from fill_assets.state.spec import Conditions, Request, nearest
from fill_assets.state.states import Batch
from fill_assets.state.workdir import WorkDir
from fill_assets.storage.files import now, read_record, write_record
from fill_assets.storage.formats import Format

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


@dataclass(frozen=True)
class Asked:
    """What tells whether a request is that of an earlier fill."""

    name: str | None
    again: bool
    table_uuid: str
    request: str
    reading: str
    flags: Conditions
    source_sha256: str | None

    @classmethod
    def of(cls, state: TableState, values: Values, request: Request, again: bool) -> "Asked":
        digests = request_digest(state.uuid, values), reading_digest(values, request)
        return cls(request.name, again, state.uuid, *digests, request.flags, values.sha256)

    @property
    def fingerprint(self) -> str:
        return self.request + self.reading

    def is_that_of(self, prepared: Prepared) -> bool:
        """It is the same request from the same source. Up to format 2, a receipt has only its flags to go by."""
        if prepared.receipt.fingerprint:
            return self.fingerprint == prepared.receipt.fingerprint
        return self.has_flags_of(prepared) and self.source_sha256 == prepared.receipt.reads_sha256

    def has_flags_of(self, prepared: Prepared) -> bool:
        """The source may hold other values by now. Those that a program hands over get a new path each time."""

        def compared(flags: Conditions) -> set[tuple[str, str]]:
            saved = prepared.work.saved_values
            return {(flag, "" if Path(v).parent == saved else v) for flag, v in flags if flag != "results"}

        receipt = prepared.receipt
        return self.table_uuid == receipt.table_uuid and compared(self.flags) == compared(receipt.flags)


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
    """Of the copies, if there are any, and of how they are read and matched, and of what a NULL does."""
    if values.copies is None:
        return request.on_null or ""
    options = sorted(flag for flag in request.flags if flag[0] in ("null", "encoding", "on-null"))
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
            prepares[-1].receipt.fingerprint,
            tuple(prepares),
            has_finished(work, prepares[-1].receipt),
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


def require_free(work: WorkDir, state: TableState, asked: Asked) -> None:
    """A name belongs to one request from its first commit on. That request carries the fill on, if it is idempotent."""
    if (name := asked.name) is None:
        return
    if not (name.isprintable() and name == name.strip() and 0 < len(name) <= _LONGEST_NAME):
        raise UsageError(
            f"A name is one line of 1 to {_LONGEST_NAME} characters, with no space around it.", _ANOTHER_NAME
        )
    if any(forgotten.name == name for forgotten in all_forgotten(work)):
        raise _taken(name, "has been forgotten")
    if (fill := next((fill for fill in all_fills(work) if fill.name == name), None)) is None:
        return
    batches = fill.batches(work, state)
    if any(batch.state == "undone" for _, batch in batches) or _is_taken_back(batch for _, batch in batches):
        raise _taken(name, "was undone")
    sent = {journal.prepare_id for journal, batch in batches if batch.commit or batch.pending}
    has_finished_once = any(has_finished(work, prepared.receipt) for prepared in fill.prepares)
    if (sent or has_finished_once) and not (asked.is_that_of(fill.last) or asked.has_flags_of(fill.last)):
        raise _taken(name, "had other values, columns or rows")
    if any(p.receipt.prepare_id in sent and not p.receipt.is_idempotent for p in fill.prepares):
        if fill.finished and asked.is_that_of(fill.last):
            raise AlreadyDone(name)
        raise _taken(name, "would change its cells a second time")


def _taken(name: str, why: str) -> Refused:
    return Refused(f"The name {name} is that of a fill which {why}.", _ANOTHER_NAME)


def fill_for(work: WorkDir, state: TableState, asked: Asked, subject: str) -> Fill:
    """The fill that a new prepare belongs to: the named one, or that of the same request if it is still open."""
    for fill in reversed(all_fills(work)):
        if fill.name == asked.name:
            return fill
        if asked.name is None and fill.request == asked.fingerprint:
            batches = [batch for _, batch in fill.batches(work, state)]
            would_repeat = not fill.last.receipt.is_idempotent and any(b.commit or b.pending for b in batches)
            if fill.finished or would_repeat or _is_taken_back(batches):
                break
            return fill
    start, word = now(), re.sub(r"\W", "_", subject)[:24].rstrip("_")
    made_up = f"{word}-{start[:10]}-{secrets.token_hex(2)}"
    return Fill(asked.name or made_up, start, asked.fingerprint, (), finished=False)


def taken_back_since(work: WorkDir, state: TableState | None, prepared: Prepared) -> str | None:
    """Another fill whose values the prepare saw in its columns, and which has since been undone or rolled back."""
    receipt = prepared.receipt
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
            if state and batch.rolled_back == "commit" and _read_a_rolled_back_snapshot(state, receipt):
                return fill.name
    return None


def _read_a_rolled_back_snapshot(state: TableState, receipt: Receipt) -> bool:
    return receipt.snapshot in state.snapshots and receipt.snapshot not in state.ancestors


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
