"""The partition keys that the work directory calls for."""

import re

from fill_assets.assets.graph import BATCHES, SCOPES
from fill_assets.assets.step import Step
from fill_assets.engine.prepare.batches import batches_left, originals_of
from fill_assets.errors import UsageError
from fill_assets.iceberg.table_state import TableState
from fill_assets.reporter import printable
from fill_assets.request import BuildOptions
from fill_assets.scope import EVERYTHING, Scope
from fill_assets.state import receipt
from fill_assets.state.journal import Journal, all_batches
from fill_assets.state.outcome import as_of
from fill_assets.state.receipt import Receipt
from fill_assets.state.states import Batch
from fill_assets.state.workdir import WorkDir

_APART = " · "
_SYNTAX = re.compile(r"""(?:[\s,"\[\]|]|\.{3,})+""")
"""What Dagster, or its box for choosing partitions, would take for syntax."""
_LONGEST_NAME = 24
"""A longer label would cover the checks on a partition's page."""


def scope_key(made: Receipt) -> str:
    """A scope that may quote the values that its fill erases is only described."""
    scope = Scope.from_key(made.scope)
    return scope.partition_key if made.extent == str(scope) else made.extent


class BatchKeys:
    """A batch's key is its fill's name, and then `<prepare id>:<number>`."""

    def __init__(self, work: WorkDir) -> None:
        self._names = {key: made.receipt.fill for key, made in receipt.all_prepared(work).items()}

    def of(self, prepare_id: str, number: int) -> str:
        name = printable(self._names.get(prepare_id) or "")[:_LONGEST_NAME]
        name = _SYNTAX.sub(" ", name).strip()
        return f"{name}{_APART}{prepare_id}:{number}".removeprefix(_APART)


def parse_batch_key(key: str) -> tuple[str, int]:
    prepare_id, _, number = key.rpartition(_APART)[2].rpartition(":")
    if not (prepare_id and number.isdecimal()):
        raise UsageError(f"{key!r} names no batch. Choose one of those that materializing `fill` lists.")
    return prepare_id, int(number)


def journaled(work: WorkDir, state: TableState | None) -> dict[str, tuple[Journal, Batch]]:
    """Every journaled batch by its key, as the table has it now, in the order of their last commits."""
    keys, found = BatchKeys(work), {}
    for journal, batch in sorted(all_batches(work), key=lambda pair: pair[1].last.at):
        is_of_the_table = state is not None and state.uuid == batch.last.table_uuid
        now = as_of(state, batch) if state and is_of_the_table else batch
        found[keys.of(journal.prepare_id, batch.number)] = journal, now
    return found


def wanted(step: Step, state: TableState | None) -> dict[str, list[str]]:
    """The keys of each set of partitions."""
    scopes = [scope_key(made.receipt) for made in receipt.all_prepared(step.work).values()]
    keys = {SCOPES: [EVERYTHING, *scopes], BATCHES: _batches(step, state)}
    if step.graph.archive:
        from fill_assets.assets import archive

        keys |= archive.partitions(step.work)
    return {name: list(dict.fromkeys(listed)) for name, listed in keys.items()}


def _batches(step: Step, state: TableState | None) -> list[str]:
    """Those in the table, and those that can still be written. Any other would show as missing, to be launched."""
    batches = journaled(step.work, state)
    listed = [key for key, (_, batch) in batches.items() if batch.can_be_undone]
    if (prepared := receipt.whole_current(step.work)) is None:
        return listed
    prepare_id = prepared.receipt.prepare_id
    own = {batch.number: batch for journal, batch in batches.values() if journal.prepare_id == prepare_id}
    if any(batch.commit and not batch.can_be_undone for batch in own.values()):
        return listed  # An undo or a rollback spends the prepare.
    left = batches_left(originals_of(prepared), own, step.options(BuildOptions).batch_limit)
    numbers = {plan.number for plan in left} | {number for number, batch in own.items() if batch.has_work}
    keys = BatchKeys(step.work)
    return listed + [keys.of(prepare_id, number) for number in sorted(numbers)]
