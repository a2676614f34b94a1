"""Where a fill stands, from the work directory and the table. It imports no engine, to stay quick."""

import json
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Literal

from fill_assets.advice import Command, Option
from fill_assets.engine.journal.audits import audited
from fill_assets.engine.journal.journal import all_batches
from fill_assets.engine.journal.states import Batch
from fill_assets.engine.prepare import checks, receipt
from fill_assets.engine.prepare.batches import originals_of
from fill_assets.engine.prepare.receipt import Prepared, Receipt
from fill_assets.lake.settings import R2
from fill_assets.lake.workdir import WorkDir

if TYPE_CHECKING:
    from fill_assets.lake.catalog.state import TableState

Outcome = Literal[
    "nothing prepared",
    "forecast",
    "partly written",
    "written",
    "written and audited",
    "nothing to fill",
    "undone",
    "rolled back",
    "stale",
    "failed",
]


@dataclass(frozen=True)
class BatchStatus:
    prepare_id: str
    batch: int
    state: str
    committed: bool
    snapshot_after: int | None
    reason: str | None


@dataclass(frozen=True, kw_only=True)
class Standing:
    workdir: str
    sandbox: bool
    outcome: Outcome
    summary: str
    """The outcome as one sentence, which names the scope."""
    table: str | None = None
    snapshot: int | None = None
    """The table's, now. None if the table was not looked at."""
    scope: str | None = None
    prepare_id: str | None = None
    rows_to_fill: int | None = None
    files_left: int | None = None
    batches: list[BatchStatus]
    needs_repair: bool = False
    step: Command | None
    """What to run next, or None when the scope is filled."""

    @property
    def next(self) -> str | None:
        return str(self.step) if self.step else None

    def as_json(self) -> str:
        return json.dumps(
            {name: v for name, v in asdict(self).items() if name != "step"} | {"next": self.next}, indent=2
        )

    def progress(self) -> list[str]:
        lines = [f"Table: {self.table}, at snapshot {self.snapshot}"] if self.snapshot else []
        if self.prepare_id:
            lines.append(f"Prepare {self.prepare_id}: {self.rows_to_fill:,} rows to fill, {self.files_left} files left")
        for batch in self.batches:
            of = "" if batch.prepare_id == self.prepare_id else f" of {batch.prepare_id}"
            snapshot = f", snapshot {batch.snapshot_after}" if batch.snapshot_after else ""
            lines.append(f"Batch {batch.batch}{of}: {batch.state}{snapshot}. {batch.reason or ''}".rstrip())
        return lines

    def __str__(self) -> str:
        place = f"Work directory: {self.workdir}{' (a sandbox)' if self.sandbox else ''}"
        done = "The fill is complete." if self.scope == "all" else "Rows outside that scope were not looked at."
        return "\n".join([place, *self.progress(), self.summary, f"Next: {self.next}" if self.next else done])


def command(work: WorkDir, name: str, **options: object) -> Command:
    return Command.of(name, **options, workdir=work.location)


def prepare_again(work: WorkDir, last: Receipt, without: str = "") -> Command:
    """The command that prepares the same scope from the same source."""
    flags = [*last.stated_flags, ("table", last.table)]
    if last.catalog and last.catalog != R2:
        flags.append(("catalog", last.catalog))
    options = (Option(name, value) for name, value in flags if name != without)
    return Command("prepare", (*options, Option("workdir", work.location)))


def standing(work: WorkDir, state: "TableState | None" = None) -> Standing:
    prepared, journaled = receipt.current(work), [(journal.prepare_id, batch) for journal, batch in all_batches(work)]
    if state:
        from fill_assets.engine.journal.outcome import as_of

        journaled = [(p, as_of(state, b) if b.last.table_uuid == state.uuid else b) for p, b in journaled]
    uuid = state.uuid if state else prepared and prepared.receipt.table_uuid
    repair = _repair(work, [(p, b) for p, b in journaled if uuid in (None, b.last.table_uuid)], state)
    outcome: Outcome = "nothing prepared"
    summary, step, files_left = "Nothing is prepared yet.", None, None
    if prepared:
        own = {batch.number: batch for prepare_id, batch in journaled if prepare_id == prepared.receipt.prepare_id}
        done = {path for batch in own.values() if batch.can_be_undone for path in batch.last.files}
        files_left = sum(file.path not in done for file in originals_of(prepared))
        outcome, summary, step = _judge(work, prepared, own, files_left, state)
        newest = _newest_standing(own) if uuid == prepared.receipt.table_uuid else None
        if prepared.receipt.repeatable is False and newest and step == prepare_again(work, prepared.receipt):
            step = None
            if outcome not in ("written", "written and audited"):
                summary += f" {receipt.START_ANEW}"
                now = state.snapshot_id if state else _last_snapshot(journaled)
                step = _undo(work, prepared.receipt.prepare_id, newest, now)
    elif not repair:
        step = command(work, "prepare", help=True)
    if repair and repair[0]:
        outcome, summary = "failed", repair[0]
    last = prepared and prepared.receipt
    return Standing(
        workdir=work.location,
        sandbox=work.sandbox() is not None,
        outcome=outcome,
        summary=summary,
        table=last.table if last else state.name if state else None,
        snapshot=state.snapshot_id if state else None,
        scope=last.scope if last else None,
        prepare_id=last.prepare_id if last else None,
        rows_to_fill=last.rows_to_fill if last else None,
        files_left=files_left,
        batches=[
            BatchStatus(p, b.number, b.standing, b.commit is not None, b.last.snapshot_after, b.last.reason)
            for p, b in journaled
        ],
        needs_repair=repair is not None or outcome == "failed",
        step=repair[1] if repair else step,
    )


def _undo(work: WorkDir, prepare_id: str, batch: Batch, snapshot: int | None) -> Command:
    return command(work, "undo", batch=batch.number, prepare=prepare_id, expected_snapshot=str(snapshot))


def _newest_standing(own: dict[int, Batch]) -> Batch | None:
    return max((b for b in own.values() if b.can_be_undone), key=lambda b: b.last.sequence_after or 0, default=None)


def _last_snapshot(journaled: list[tuple[str, Batch]]) -> int | None:
    return max((batch.last for _, batch in journaled), key=lambda line: line.sequence_after or 0).snapshot_after


def _repair(work: WorkDir, batches: list[tuple[str, Batch]], state: "TableState | None") -> tuple[str, Command] | None:
    """What is wrong, if anything, and the command that the journals call for before any other."""
    for prepare_id, batch in batches:
        wrong = batch.commit and audited(work, prepare_id).get(batch.commit.snapshot_after or 0) is False
        if (
            batch.pending_undo
            or batch.blocks_everything
            or (wrong and batch.state == "verified" and not batch.rolled_back)
        ):
            now = state.snapshot_id if state else batch.last.snapshot_after
            at = batch.pending_undo.snapshot_before if batch.pending_undo else now
            failed = (
                f"Failed: batch {batch.number} of prepare {prepare_id} is in the table, and did not pass its checks."
            )
            return "" if batch.pending_undo else failed, _undo(work, prepare_id, batch, at)
    return ("", command(work, "write")) if any(batch.unsettled for _, batch in batches) else None


def _judge(
    work: WorkDir, prepared: Prepared, own: dict[int, Batch], files_left: int, state: "TableState | None"
) -> tuple[Outcome, str, Command | None]:
    last, again = prepared.receipt, prepare_again(work, prepared.receipt)
    standing, where = [b for b in own.values() if b.can_be_undone], f"{last.table} ({last.extent})"
    rows = f"{sum(b.last.rows_changed or 0 for b in standing):,} of {last.rows_to_fill:,} rows of {where} are filled"
    states = {batch.state for batch in own.values()}
    if state and not (table := checks.same_table(last, state)).passed and (files_left or state.uuid != last.table_uuid):
        return "stale", f"Stale: since the prepare of {where}, it has become {table.found}.", again
    if any(batch.rolled_back for batch in own.values()):
        return "rolled back", f"Rolled back: a commit was taken out of the table's history, and {rows}.", again
    if "undone" in states:
        return (
            "undone",
            f"Undone: {sum(b.state == 'undone' for b in own.values())} of "
            f"{len(own)} batches were taken back, and {rows}.",
            again,
        )
    if "failed" in states:
        return (
            "failed",
            f"Failed: a batch was stopped before its commit, and {rows}.",
            command(work, "write", clear_failure=True),
        )
    if "stale" in states or (state and files_left and not checks.snapshot_usable(prepared, own, state).passed):
        return "stale", f"Stale: another writer has replaced files that this prepare would change, and {rows}.", again
    if any(batch.state == "cleared" for batch in standing):
        return "partly written", f"Partly written: a batch was closed by hand, unchecked, and {rows}.", again
    if not last.rows_to_fill:
        return "nothing to fill", f"Nothing to fill: the source has no value that {where} lacks.", None
    if files_left:
        drifted = (
            "" if checks.no_drift(prepared).passed else " The check no_drift failed, so `write` needs --accept-drift."
        )
        if standing:
            return "partly written", f"Partly written: {rows}.{drifted}", command(work, "write")
        forecast = f"Forecast: {last.rows_to_fill:,} rows of {where} would be filled, and nothing is committed yet."
        return "forecast", forecast + drifted, command(work, "write")
    superseded = sum(batch.last.superseded or 0 for batch in standing)
    if superseded:
        rows += f"; another writer had replaced or deleted the other {superseded:,}"
    if all(audited(work, last.prepare_id).get(batch.last.snapshot_after or 0) for batch in standing):
        return "written and audited", f"Written and audited: {rows}.", again if superseded else None
    return "written", f"Written: {rows}, and no audit has covered them yet.", again if superseded else None
