"""Never twice: what a request that is not repeatable has already done to the table, and what may follow from that.

The work directory knows its own prepares. Those of any other are known by the notes in their snapshots.
"""

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from fill_assets.advice import Advice, Command, Option
from fill_assets.engine.journal.outcome import (
    BATCHES_NOTE,
    FILL_NOTE,
    PREPARE_NOTE,
    REPEATABLE_NOTE,
    REQUEST_NOTE,
    ROWS_LEFT_NOTE,
    SKIPPED_NOTE,
    UNDO_NOTE,
    known_history,
    note,
)
from fill_assets.engine.journal.states import Batch, Ledger
from fill_assets.engine.prepare import fills
from fill_assets.engine.prepare.computing import may_feed_on_itself
from fill_assets.engine.prepare.receipt import OUTPUTS, Prepared, Receipt, all_prepared
from fill_assets.engine.sources.values import Values
from fill_assets.errors import Refused
from fill_assets.lake.catalog.state import TableState
from fill_assets.lake.workdir import WorkDir


@dataclass(frozen=True)
class Begun:
    """A prepare that is not repeatable, and has a commit in the table or on its way there."""

    fill: str
    prepare_id: str
    sequence: float
    """Of its latest commit."""
    finished: bool
    partly_undone: bool
    here: Prepared | None = None

    def can_be_resumed(self, again: bool, reading: str, name: str | None) -> bool:
        """With `again`, the same command is only one that had it too."""
        if self.finished or self.partly_undone or self.here is None or (again and not self.here.receipt.again):
            return False
        if name not in (None, self.fill) or (self.here.receipt.request and self.here.receipt.reading != reading):
            return False
        return all(self.here.has(name) for name in OUTPUTS)

    def refusal(self) -> Refused:
        undo = Command.of("undo", fill=self.fill)
        if self.partly_undone:
            how, step = "is partly undone", Advice("{} takes back what is left, but no row that was skipped.", undo)
        else:
            how, step = (
                "has not finished",
                Advice("{} with the same source and flags resumes it, and {} takes it back.", Command("run"), undo),
            )
        return Refused(
            f"This request was begun as {self.fill} (prepare {self.prepare_id}), which {how}, and a new prepare "
            "would change its cells a second time.",
            step if self.here else Advice("In the work directory that began it, {}", step),
            Advice("To change those cells again all the same, give {}.", Option("again", True)),
        )


def warning(first: str) -> str:
    return f"This request was already carried out as {first}. This is a new fill, which changes those cells again."


def notes(receipt: Receipt, ledger: Ledger, rows: int) -> dict[str, str]:
    """For the commit of `rows` more. The counts are running totals, since earlier snapshots may expire."""
    standing, left = 1 + ledger.standing, receipt.rows_to_fill - ledger.rows_done - rows
    return _of_request(receipt) | {BATCHES_NOTE: str(standing), ROWS_LEFT_NOTE: str(left)}


def notes_of_undo(receipt: Receipt, batches: Collection[Batch], skips: bool) -> dict[str, str]:
    """For the undo of one of these batches, which leaves some of its cells if it skips rows."""
    standing = sum(map(fills.leaves_cells, batches)) - (0 if skips else 1)
    return _of_request(receipt) | {BATCHES_NOTE: str(standing)}


def _of_request(receipt: Receipt) -> dict[str, str]:
    known = {REQUEST_NOTE: receipt.request, REPEATABLE_NOTE: str(receipt.repeatable).lower()} if receipt.request else {}
    return known | {FILL_NOTE: receipt.fill_name}


def last_begun(work: WorkDir, state: TableState, values: Values, request: str) -> Begun | None:
    """The latest prepare of this request that is begun. An unfinished one that is here goes before any other's."""
    here = list(_here(work, state, values, request))
    own = max(here, key=lambda begun: begun.sequence, default=None)
    if own and not own.finished:
        return own
    known = {begun.prepare_id for begun in here}
    others = [begun for begun in _in_history(state, request) if begun.prepare_id not in known]
    return max([*here, *others], key=lambda begun: begun.sequence, default=None)


def has_finished_elsewhere(work: WorkDir, state: TableState, request: str, name: str) -> bool:
    """The table's history shows that another work directory carried this request out under this name."""
    own = all_prepared(work)
    named = [s for s in known_history(state) if note(s, FILL_NOTE) == name and note(s, PREPARE_NOTE) not in own]
    finished = any((note(s, REQUEST_NOTE), note(s, ROWS_LEFT_NOTE)) == (request, "0") for s in named)
    return finished and not any(note(snapshot, UNDO_NOTE) for snapshot in named)


def _here(work: WorkDir, state: TableState, values: Values, request: str) -> Iterator[Begun]:
    for prepared in all_prepared(work).values():
        if _would_be_doubled(receipt := prepared.receipt, state, values, request):
            batches = fills.batches_of(work, state, receipt)
            commits = [batch.commit for batch in batches if batch.commit and fills.leaves_cells(batch)]
            sequences: list[float] = [commit.sequence_after or 0 for commit in commits]
            sequences += [math.inf for batch in batches if batch.state == "pending"]
            if sequences:
                finished = fills.has_finished(work, receipt) and not fills.rows_left(receipt, batches)
                undone = any(batch.state == "undone" for batch in batches)
                yield Begun(receipt.fill_name, receipt.prepare_id, max(sequences), finished, undone, prepared)


def _would_be_doubled(earlier: Receipt, state: TableState, values: Values, request: str) -> bool:
    """Earlier releases did not find out whether a prepare is repeatable, so one that may not be is taken not to be."""
    if earlier.request is not None:
        return earlier.request == request and not earlier.repeatable
    same = (earlier.table_uuid, earlier.reads, earlier.spec) == (state.uuid, values.name, values.spec)
    return same and may_feed_on_itself(values)


def _in_history(state: TableState, request: str) -> Iterator[Begun]:
    """A prepare's latest snapshot counts its batches. An undo that was made without the receipt has no count."""
    history = sorted(known_history(state), key=lambda snapshot: snapshot.sequence_number or 0)
    latest = {
        str(note(snapshot, PREPARE_NOTE)): snapshot
        for snapshot in history
        if (note(snapshot, REQUEST_NOTE), note(snapshot, REPEATABLE_NOTE)) == (request, "false")
    }
    for prepare_id, snapshot in latest.items():
        undos = {note(s, UNDO_NOTE): s for s in history if note(s, UNDO_NOTE) and note(s, PREPARE_NOTE) == prepare_id}
        uncounted = (undo for undo in undos.values() if note(undo, BATCHES_NOTE) is None)
        gone = sum(not int(note(undo, SKIPPED_NOTE) or 0) for undo in uncounted)
        if gone < int(note(snapshot, BATCHES_NOTE) or 1):
            finished = not undos and note(snapshot, ROWS_LEFT_NOTE) == "0"
            yield Begun(
                str(note(snapshot, FILL_NOTE)), prepare_id, snapshot.sequence_number or 0, finished, bool(undos)
            )
