"""Where a fill stands, from the work directory and the table. Every other view takes its outcome from here."""

from dataclasses import asdict, dataclass
from itertools import islice
from typing import Literal, NamedTuple

from fill_assets.advice import Command, Option
from fill_assets.engine.commit.branches import doubt_about, previews, require_unpublished
from fill_assets.engine.prepare import checks, rows_left
from fill_assets.engine.prepare.batches import originals_of
from fill_assets.errors import Refused
from fill_assets.iceberg.table_state import TableState
from fill_assets.settings import R2
from fill_assets.state import fills, receipt
from fill_assets.state.audits import audited
from fill_assets.state.fills import Fill
from fill_assets.state.journal import all_batches
from fill_assets.state.outcome import as_of
from fill_assets.state.receipt import Receipt
from fill_assets.state.states import Batch
from fill_assets.state.workdir import WorkDir

_ROWS_LISTED = 10
Outcome = Literal[
    "nothing prepared",
    "forecast",
    "never written",
    "partly written",
    "written",
    "written and audited",
    "nothing to fill",
    "nothing can be filled",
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
    fill: str | None = None
    outcome: Outcome
    summary: str
    """The outcome as one sentence, which names the scope."""
    table: str | None = None
    snapshot: int | None = None
    """The table's, now. None if the table was not looked at."""
    scope: str | None = None
    prepare_id: str | None = None
    """The fill's last prepare."""
    rows_to_fill: int | None = None
    files_left: int | None = None
    rows_moved: int = 0
    """The planned rows that other writers moved before their batch was committed, and that are left to fill."""
    keys_moved: tuple[str, ...] = ()
    """Of the first of those rows."""
    cells_left: int = 0
    """For conflicts and refusals."""
    batches: list[BatchStatus]
    """Of every fill, unless one was named."""
    own_prepares: tuple[str, ...] = ()
    needs_repair: bool = False
    step: Command | None
    """What to run next, or None when the scope is filled."""

    @property
    def next(self) -> str | None:
        return str(self.step) if self.step else None

    def as_data(self) -> dict[str, object]:
        return {name: value for name, value in asdict(self).items() if name != "step"} | {"next": self.next}

    def progress(self) -> list[str]:
        lines = [f"Table: {self.table}, at snapshot {self.snapshot}"] if self.snapshot else []
        if self.prepare_id:
            files = "some" if self.files_left is None else self.files_left
            lines.append(f"Fill: {self.fill}")
            lines.append(f"Prepare {self.prepare_id}: {self.rows_to_fill:,} rows to fill, {files} files left")
        for batch in self.batches:
            if batch.prepare_id in self.own_prepares or not self.own_prepares or batch.state in ("pending", "failed"):
                of = "" if batch.prepare_id == self.prepare_id else f" of {batch.prepare_id}"
                snapshot = f", snapshot {batch.snapshot_after}" if batch.snapshot_after else ""
                lines.append(f"Batch {batch.batch}{of}: {batch.state}{snapshot}. {batch.reason or ''}".rstrip())
        if self.keys_moved:
            more = ", ..." if self.rows_moved > len(self.keys_moved) else ""
            lines.append(f"Left, since other writers moved them: {', '.join(self.keys_moved)}{more}")
        return lines

    def __str__(self) -> str:
        lines = [
            f"Work directory: {self.workdir}{' (a sandbox)' if self.sandbox else ''}",
            *self.progress(),
            self.summary,
        ]
        if self.step:
            lines.append(f"Next: {self.step}")
        elif self.scope != "all":
            lines.append("Rows outside that scope were not looked at.")
        elif self.outcome != "nothing can be filled":
            lines.append("The fill is complete, but for those cells." if self.cells_left else "The fill is complete.")
        return "\n".join(lines)


class Judgement(NamedTuple):
    outcome: Outcome
    summary: str
    step: Command | None


def command(work: WorkDir, name: str, **options: object) -> Command:
    return Command.of(name, **options, workdir=work.location)


def prepare_again(work: WorkDir, last: Receipt, without: str = "") -> Command:
    """The command that prepares the same scope from the same source."""
    options = [option for option in last.request.as_options() if option.name != without]
    options.append(Option("table", last.table))
    if last.catalog and last.catalog != R2:
        options.append(Option("catalog", last.catalog))
    return Command("prepare", (*options, Option("workdir", work.location)))


def standing(work: WorkDir, state: TableState | None = None, name: str | None = None) -> Standing:
    """Of the named fill, or else of the current one."""
    fill = fills.named(work, name) if name or receipt.current(work) else None
    last = fill.last.receipt if fill else None
    journaled = [
        (journal.prepare_id, as_of(state, batch) if state and batch.last.table_uuid == state.uuid else batch)
        for journal, batch in (fill.batches(work, None) if fill and name else all_batches(work))
    ]
    uuid = state.uuid if state else last and last.table_uuid
    repair = _repair(work, [(p, b) for p, b in journaled if uuid in (None, b.last.table_uuid)], state)
    judge = Judge(work, fill, state) if fill else None
    outcome, summary, step = (
        judge.judgement()
        if judge
        else Judgement("nothing prepared", "Nothing is prepared yet.", command(work, "prepare", help=True))
    )
    if repair and repair[0]:
        outcome, summary = "failed", repair[0]
    return Standing(
        workdir=work.location,
        sandbox=work.sandbox() is not None,
        fill=fill.name if fill else None,
        outcome=outcome,
        summary=summary,
        table=last.table if last else state.name if state else None,
        snapshot=state.snapshot_id if state else None,
        scope=last.scope if last else None,
        prepare_id=last.prepare_id if last else None,
        rows_to_fill=last.rows_to_fill if last else None,
        files_left=judge.files_left if judge else None,
        rows_moved=judge.rows_moved if judge else 0,
        keys_moved=judge.keys_moved if judge else (),
        cells_left=last.conflicts + last.refusals if last else 0,
        batches=[
            BatchStatus(p, b.number, b.standing, b.commit is not None, b.last.snapshot_after, b.last.reason)
            for p, b in journaled
        ],
        own_prepares=tuple(fill.prepare_ids if fill else ()),
        needs_repair=repair is not None or outcome == "failed",
        step=repair[1] if repair else step,
    )


def _repair(work: WorkDir, batches: list[tuple[str, Batch]], state: TableState | None) -> tuple[str, Command] | None:
    """What is wrong, if anything, and the command that the journals call for before any other."""
    audits = {prepare_id: audited(work, prepare_id) for prepare_id in dict(batches)}
    for prepare_id, batch in batches:
        wrong = batch.commit and audits[prepare_id].get(batch.commit.snapshot_after or 0) is False
        if batch.pending_undo or batch.blocks_everything or (wrong and batch.standing == "verified"):
            now = state.snapshot_id if state else batch.last.snapshot_after
            at = batch.pending_undo.snapshot_before if batch.pending_undo else now
            failed = (
                f"Failed: batch {batch.number} of prepare {prepare_id} is in the table, and did not pass its checks."
            )
            undo = command(work, "undo", batch=batch.number, prepare=prepare_id, expected_snapshot=str(at))
            return "" if batch.pending_undo else failed, undo
    return ("", command(work, "write")) if any(batch.pending for _, batch in batches) else None


def cells_left(last: Receipt) -> str:
    """The cells that the rules leave, as a phrase. It is empty if there are none."""
    counts = {"conflict": last.conflicts, "refused value": last.refusals}
    return " and ".join(f"{count:,} {word}{'' if count == 1 else 's'}" for word, count in counts.items() if count)


class Judge:
    """The one outcome of a fill. Its last prepare tells what is left, and all of them what has been done."""

    def __init__(self, work: WorkDir, fill: Fill, state: TableState | None) -> None:
        self.work, self.fill, self.state, self.last = work, fill, state, fill.last.receipt
        every = [(journal.prepare_id, batch) for journal, batch in fill.batches(work, state)]
        self.own = {batch.number: batch for prepare_id, batch in every if prepare_id == self.last.prepare_id}
        self.committed = [batch for _, batch in every if batch.commit]
        self.standing = [(prepare_id, batch) for prepare_id, batch in every if batch.can_be_undone]
        self.rows_changed = sum(batch.commit.rows_changed or 0 for _, batch in self.standing if batch.commit)
        self.is_current = fill.last.is_current
        self.where = f"{self.last.table} ({self.last.extent})"

    @property
    def files_left(self) -> int | None:
        if not self._rows_left:
            return 0
        if not (self.is_current or self.fill.last.has(receipt.FILES)):
            return None
        done = {path for batch in self.own.values() if batch.can_be_undone for path in batch.last.files}
        return sum(file.path not in done for file in originals_of(self.fill.last))

    @property
    def rows_moved(self) -> int:
        return sum(batch.rows_moved for batch in self.own.values() if batch.can_be_undone)

    @property
    def keys_moved(self) -> tuple[str, ...]:
        if not (self.rows_moved and self.last.key and self.fill.last.has(receipt.FILL)):
            return ()
        return tuple(islice(rows_left.keys_moved(self.fill.last, self.own.values()), _ROWS_LISTED))

    @property
    def is_condemned(self) -> bool:
        return False in self._audits or any(batch.blocks_everything for _, batch in self.standing)

    @property
    def _audits(self) -> list[bool | None]:
        found = {prepare_id: audited(self.work, prepare_id) for prepare_id in self.fill.prepare_ids}
        return [found[prepare_id].get(batch.last.snapshot_after or 0) for prepare_id, batch in self.standing]

    def judgement(self) -> Judgement:
        outcome, summary, step = self._trouble() or self._unfinished() or self._finished()
        if self.state and self._rows_left:
            try:
                require_unpublished(self.state, self.last)
            except Refused as published:
                return Judgement("stale", str(published), None)
        if (left := cells_left(self.last)) and outcome in (
            "forecast",
            "partly written",
            "written",
            "written and audited",
        ):
            summary += f" It leaves {left}."
        for preview in previews(self.state, self.last.prepare_id) if self.state else ():
            if outcome == "stale":
                summary += f" What is published will differ from the preview on the branch {preview.branch}."
            else:
                summary += f" It is previewed on the branch {preview.branch}."
        can_go_on = self.last.is_idempotent or (self.last.key and outcome in ("stale", "partly written", "rolled back"))
        if self.standing and step and step.name == "prepare" and not can_go_on:
            return Judgement(outcome, f"{summary} {receipt.START_ANEW}", self._undo)
        if step == command(self.work, "write") and self.state and doubt_about(self.work, self.state, self.fill.last):
            step = command(self.work, "write", fill=self.fill.name)
        return Judgement(outcome, summary, step)

    @property
    def _rows_left(self) -> int:
        return fills.rows_left(self.last, self.own.values())

    @property
    def _again(self) -> Command:
        return prepare_again(self.work, self.last)

    @property
    def _undo(self) -> Command:
        lines = (batch.last for batch in self.committed)
        at = (
            self.state.snapshot_id
            if self.state
            else max(lines, key=lambda line: line.sequence_after or 0).snapshot_after
        )
        return command(self.work, "undo", fill=self.fill.name, expected_snapshot=str(at))

    @property
    def _verb(self) -> str:
        return "changed" if any(p.receipt.replaced_by_column for p in self.fill.prepares) else "filled"

    @property
    def _done(self) -> str:
        of_last = sum(b.commit.rows_changed or 0 for b in self.own.values() if b.commit and b.can_be_undone)
        planned = self.rows_changed - of_last + self.last.rows_to_fill
        return f"{self.rows_changed:,} of {planned:,} rows of {self.where} are {self._verb}"

    def _trouble(self) -> Judgement | None:
        state, states, done = self.state, {batch.state for batch in self.own.values()}, self._done
        files_to_come = self.is_current and bool(self.files_left)
        table = checks.same_table(self.last, state) if state else None
        if state and table and not table.passed and (files_to_come or state.uuid != self.last.table_uuid):
            return Judgement(
                "stale", f"Stale: since the prepare of {self.where}, it has become {table.found}.", self._again
            )
        if any(batch.rolled_back for batch in self.own.values()):
            return Judgement(
                "rolled back", f"Rolled back: a commit was taken out of the table's history, and {done}.", self._again
            )
        undone = [batch.last for batch in self.committed if batch.standing == "undone"]
        if "undone" in states or (undone and self.fill.finished):
            rows = sum(line.rows_changed or 0 for line in undone)
            taken = f"{len(undone)} of {len(self.committed)} batches were taken back, with {rows:,} rows"
            return Judgement("undone", f"Undone: {taken}, and {done}.", prepare_again(self.work, self.last, "name"))
        if "failed" in states:
            step = command(self.work, "write", clear_failure=True)
            return Judgement("failed", f"Failed: a batch was stopped before its commit, and {done}.", step)
        if "stale" in states or (
            state and files_to_come and not checks.snapshot_usable(self.fill.last, self.own, state).passed
        ):
            summary = f"Stale: another writer has replaced files that this prepare would change, and {done}."
            return Judgement("stale", summary, self._again)
        if any(batch.state == "cleared" and batch.can_be_undone for batch in self.own.values()):
            return Judgement(
                "partly written", f"Partly written: a batch was closed by hand, unchecked, and {done}.", self._again
            )
        return None

    def _unfinished(self) -> Judgement | None:
        if not self._rows_left:
            return None
        if not self.is_current and not self.standing:
            return Judgement(
                "never written",
                f"Never written: a later prepare took the place of this one of {self.where}.",
                self._again,
            )
        if not self.is_current:
            return Judgement("partly written", f"Partly written: {self._done}.", self._again)
        if not self.files_left:
            left = f"{self.rows_moved:,} are left, since other writers moved them"
            return Judgement("partly written", f"Partly written: {self._done}, and {left}.", self._again)
        to_build = any(not batch.commit and batch.state != "built" for batch in self.own.values()) or not self.own
        if (
            to_build
            and (self.fill.last.folder / receipt.FILL).exists()
            and not checks.digest_matches(self.fill.last, recall=True).passed
        ):
            return Judgement(
                "stale", f"Stale: fill.parquet has changed since the prepare, and {self._done}.", self._again
            )
        drifts = not checks.no_drift(self.fill.last).passed
        note = " The check no_drift failed, so a write must accept the drift." if drifts else ""
        if self.standing:
            return Judgement("partly written", f"Partly written: {self._done}.{note}", command(self.work, "write"))
        replaced = self.last.replaced
        what = f"changed, replacing {replaced:,} held values" if replaced else "filled"
        forecast = (
            f"Forecast: {self.last.rows_to_fill:,} rows of {self.where} would be {what}, and nothing is committed yet."
        )
        return Judgement("forecast", forecast + note, command(self.work, "write"))

    def _finished(self) -> Judgement:
        judgement = self._as_finished()
        other = self.last.is_idempotent and fills.taken_back_since(self.work, self.state, self.fill.last)
        if not other:
            return judgement
        since = f"the fill {other} has been taken back since, so rows of {self.where} may be unfilled."
        if self.standing:
            return Judgement(judgement.outcome, f"{judgement.summary} But {since}", self._again)
        return Judgement("stale", f"Stale: this prepare found nothing to fill, but {since}", self._again)

    def _as_finished(self) -> Judgement:
        if not self.standing and (left := cells_left(self.last)):
            remedy = "Correct the source, and prepare again; conflicts.parquet and refusals.parquet list the cells."
            return Judgement(
                "nothing can be filled", f"0 rows of {self.where} can be filled, because of {left}. {remedy}", None
            )
        if not self.standing:
            return Judgement(
                "nothing to fill", f"Nothing to fill: the source has no value that {self.where} lacks.", None
            )
        done, step = self._done, None
        if superseded := sum(batch.last.superseded or 0 for batch in self.own.values() if batch.can_be_undone):
            done += f"; another writer had replaced or deleted the other {superseded:,}"
            step = self._again if self.last.is_idempotent else None
        if replaced := self.last.replaced:
            done += f", replacing {replaced:,} held values"
        if all(self._audits):
            return Judgement("written and audited", f"Written and audited: {done}.", step)
        return Judgement("written", f"Written: {done}, and no audit has covered them yet.", step)
