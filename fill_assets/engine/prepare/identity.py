"""Which fill a request belongs to: whether it is an earlier fill's, and whether its name is free."""

import re
import secrets
from dataclasses import dataclass

from fill_assets.advice import Advice, Option
from fill_assets.engine.digest import json_digest
from fill_assets.engine.sources.function.definition import text_digest
from fill_assets.engine.sources.function.formula import Function
from fill_assets.engine.sources.values import Formula, Values
from fill_assets.errors import Refused, UsageError
from fill_assets.iceberg.table_state import TableState
from fill_assets.request import Request
from fill_assets.state.fills import Fill, all_fills, all_forgotten, has_finished, is_taken_back
from fill_assets.state.receipt import Prepared, saved_source
from fill_assets.state.workdir import WorkDir
from fill_assets.storage.files import now

_LONGEST_NAME = 100
_ANOTHER_NAME = Advice("Give another {}.", Option("name"))


class AlreadyDone(Refused):
    """A finished fill was asked for again under its own name. A front end says so, and ends well."""

    def __init__(self, name: str) -> None:
        super().__init__(f"The fill {name} has already finished, so nothing is done.")
        self.name = name


@dataclass(frozen=True)
class Asked:
    """A request, with the digests that tell whether it is that of an earlier fill."""

    request: Request
    again: bool
    table_uuid: str
    digest: str
    reading: str
    source_sha256: str | None
    formula_digests: list[str]

    @classmethod
    def of(cls, state: TableState, values: Values, request: Request, again: bool) -> "Asked":
        digest, reading = _request_digest(state.uuid, values), _reading_digest(values, request)
        formulas = sorted(_formula_digest(name, formula) for name, formula in values.formulas.items())
        return cls(request, again, state.uuid, digest, reading, values.sha256, formulas)

    @property
    def name(self) -> str | None:
        return self.request.name

    @property
    def fingerprint(self) -> str:
        return self.digest + self.reading

    def has_formulas(self, digests: list[str]) -> bool:
        """Its functions' modules have not been edited since. Earlier releases recorded no digests."""
        return not digests or digests == self.formula_digests

    def is_same_request_as(self, prepared: Prepared) -> bool:
        """It is the same request from the same source. A receipt of release 0.2 has no digests to go by."""
        if prepared.receipt.fingerprint:
            return self.fingerprint == prepared.receipt.fingerprint
        return self.has_options_of(prepared) and self.source_sha256 == prepared.receipt.reads_sha256

    def has_options_of(self, prepared: Prepared) -> bool:
        """The source may hold other values by now.

        Values that a program hands over get a new path each time. They count as the same source only where they
        overwrite nothing, since the program may have worked them out from the very cells that it has changed.
        """

        def compared(request: Request) -> set[Option]:
            saved = None if request.overwrite else saved_source(prepared.work, request)
            return set(request.as_options()) - {Option("from", str(saved))}

        receipt = prepared.receipt
        return self.table_uuid == receipt.table_uuid and compared(self.request) == compared(receipt.request)


def _request_digest(table_uuid: str, values: Values) -> str:
    """The same for two requests that would change the same cells in the same way."""
    spec = values.spec
    formulas = sorted((name, formula.canonical) for name, formula in values.formulas.items())
    source_rows = [values.known_as or values.sha256 or values.name, values.profile, values.shape, sorted(spec.identity)]
    scope = [sorted(set(spec.where)), spec.filter]
    return json_digest([table_uuid, sorted(spec.columns), sorted(spec.overwrite), scope, formulas or source_rows])


def _reading_digest(values: Values, request: Request) -> str:
    """Of the source rows, if there are any, of how they are read and matched, and of what a NULL does."""
    if values.source_rows is None:
        return request.on_null or ""
    options = [(o.name, o.value) for o in request.as_options() if o.name in ("null", "encoding", "on-null")]
    identity = [sorted(values.spec.key), sorted(values.spec.version), sorted(request.source_names.items())]
    return json_digest([values.known_as or values.sha256, *identity, sorted(options, key=str)])


def _formula_digest(column: str, formula: Formula) -> str:
    text = text_digest(formula.caller.name, formula.caller.called) if isinstance(formula, Function) else None
    return json_digest([column, formula.canonical, text])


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
    undone = fill.undone(work, (batch for _, batch in batches))
    if not fill.last.receipt.is_idempotent and (undone or is_taken_back(batch for _, batch in batches)):
        raise _taken(name, "was undone")
    if undone and not asked.again:  # A schedule must not bring back what a person has taken back.
        raise Refused(
            f"The name {name} is that of a fill which was undone, in whole or in part.",
            Advice("To fill those rows again and carry it on, run it once with {}.", Option("again", True)),
            Advice("For another request, give another {}.", Option("name")),
        )
    sent = {journal.prepare_id for journal, batch in batches if batch.commit or batch.pending}
    has_finished_once = any(has_finished(work, prepared.receipt) for prepared in fill.prepares)
    if (sent or has_finished_once) and not (asked.is_same_request_as(fill.last) or asked.has_options_of(fill.last)):
        raise _taken(name, "had other values, columns or rows")
    if any(p.receipt.prepare_id in sent and not p.receipt.is_idempotent for p in fill.prepares):
        if (
            fill.finished
            and asked.is_same_request_as(fill.last)
            and asked.has_formulas(fill.last.receipt.formula_digests)
        ):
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
            if fill.finished or would_repeat or is_taken_back(batches):
                break
            return fill
    start, word = now(), re.sub(r"\W", "_", subject)[:24].rstrip("_")
    made_up = f"{word}-{start[:10]}-{secrets.token_hex(2)}"
    return Fill(asked.name or made_up, start, asked.fingerprint, (), finished=False)
