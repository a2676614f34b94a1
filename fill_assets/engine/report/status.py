"""Where a fill stands, from the work directory and the table. Every other view takes its outcome from here."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from datetime import datetime
from itertools import islice
from typing import Literal, NamedTuple

from pyiceberg.schema import index_by_id

from fill_assets.advice import Command, Option
from fill_assets.engine.cells import row_names
from fill_assets.engine.commit.branches import doubt_about, previews, require_unpublished
from fill_assets.engine.prepare import checks, rows_left, summary
from fill_assets.engine.prepare.batches import originals_of
from fill_assets.errors import Refused
from fill_assets.iceberg.projection import field_id
from fill_assets.iceberg.table_state import TableState
from fill_assets.parquet import stored
from fill_assets.reporter import counted, counted_are
from fill_assets.state import fills, receipt
from fill_assets.state.audits import audited
from fill_assets.state.fills import Fill
from fill_assets.state.journal import Journal, all_batches
from fill_assets.state.outcome import as_of
from fill_assets.state.receipt import LastAsked, Receipt
from fill_assets.state.spec import FILE, POSITION
from fill_assets.state.states import Batch
from fill_assets.state.workdir import WorkDir

_ROWS_LISTED = 10
_LONGEST_COMMAND = 2000
Outcome = Literal[
    "nothing prepared",
    "running",
    "interrupted",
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
    """All that `status` tells."""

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

    @property
    def next_as_shown(self) -> str | None:
        """A command that lists thousands of keys is too long to read."""
        if self.step and len(str(self.step)) > _LONGEST_COMMAND:
            return f"the same {self.step.name} again, which `status --json` gives in full"
        return self.next

    def as_data(self) -> dict[str, object]:
        return {name: value for name, value in asdict(self).items() if name != "step"} | {"next": self.next}

    def progress(self) -> list[str]:
        lines = [f"Table: {self.table}, at snapshot {self.snapshot}"] if self.snapshot else []
        if self.prepare_id:
            files = "some files" if self.files_left is None else counted(self.files_left, "file")
            lines.append(f"Fill: {self.fill}")
            lines.append(f"Prepare {self.prepare_id}: {counted(self.rows_to_fill or 0, 'row')} to fill, {files} left")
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
        sandbox = " (a sandbox)" if self.sandbox else ""
        lines = [f"Work directory: {self.workdir}{sandbox}", *self.progress(), self.summary]
        if self.step:
            lines.append(f"Next: {self.next_as_shown}")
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
    if last.again:
        options.append(Option("again", True))
    options.append(Option("table", last.table))
    if last.catalog:
        options.append(Option("catalog", last.catalog))
    return Command("prepare", (*options, Option("workdir", work.location)))


def standing(work: WorkDir, state: TableState | None = None, name: str | None = None) -> Standing:
    """Where the named fill stands, or else the current one."""
    fill = fills.named(work, name) if name or receipt.current(work) else None
    last = fill.last.receipt if fill else None
    journaled = [
        (journal.prepare_id, as_of(state, batch) if state and batch.last.table_uuid == state.uuid else batch)
        for journal, batch in (fill.batches(work, None) if fill and name else all_batches(work))
    ]
    uuid = state.uuid if state else last and last.table_uuid
    progress = FillProgress(work, fill, state) if fill else None
    found = _judgement(work, progress, is_named=name is not None)
    of_the_table = [(prepare_id, batch) for prepare_id, batch in journaled if uuid in (None, batch.last.table_uuid)]
    repair = None if found.outcome == "running" else _repair(work, of_the_table, state, found)
    found = repair or found
    found = found._replace(summary=" ".join([found.summary, *_previews_left(work, state, last)]))
    return Standing(
        workdir=work.location,
        sandbox=work.sandbox() is not None,
        fill=fill.name if fill else None,
        **found._asdict(),
        table=last.table if last else state.name if state else None,
        snapshot=state.snapshot_id if state else None,
        scope=last.scope if last else None,
        prepare_id=last.prepare_id if last else None,
        rows_to_fill=last.rows_to_fill if last else None,
        files_left=progress.files_left if progress else None,
        rows_moved=progress.rows_moved if progress else 0,
        keys_moved=progress.keys_moved if progress else (),
        cells_left=last.conflicts + last.refusals if last else 0,
        batches=[
            BatchStatus(p, b.number, b.standing, b.commit is not None, b.last.snapshot_after, b.last.reason)
            for p, b in journaled
        ],
        own_prepares=tuple(fill.prepare_ids if fill else ()),
        needs_repair=repair is not None or found.outcome == "failed",
    )


def _previews_left(work: WorkDir, state: TableState | None, last: Receipt | None) -> Iterator[str]:
    """Name the previews of any other prepare. Some catalogs never expire one, and expire nothing while it stands."""
    for preview in previews(state) if state else ():
        if last is None or preview.prepare_id != last.prepare_id:
            drop = command(work, "preview", branch=preview.branch, drop=True)
            yield f"The branch {preview.branch} still previews the prepare {preview.prepare_id}; `{drop}` drops it."


def _judgement(work: WorkDir, progress: "FillProgress | None", is_named: bool) -> Judgement:
    """The fill's own outcome, unless a command is at work or a later prepare was cut short."""
    to_prepare = command(work, "prepare", help=True)
    own = progress.judgement() if progress else Judgement("nothing prepared", "Nothing is prepared yet.", to_prepare)
    is_open = not LastAsked.load(work).ended
    is_mid_prepare = is_open and (work.fill / "work").exists()  # A prepare that was refused has removed that folder.
    if (progress is None or progress.is_current) and work.is_busy():
        so_far = f" So far {progress.done}." if progress and not is_mid_prepare else ""
        running = f"Running: a {'prepare' if is_mid_prepare else 'command'} is at work.{so_far}"
        return Judgement("running", running, command(work, "status"))
    advises_a_write = own.step is not None and own.step.name == "write"
    if is_named or not is_open or not (is_mid_prepare or advises_a_write):
        return own
    earlier = f" The prepare before it was of {progress.fill.name}. {own.summary}" if progress else ""
    interrupted = f"Interrupted: the last prepare did not end, so run its command again.{earlier}"
    return Judgement("interrupted", interrupted, to_prepare)


def _repair(
    work: WorkDir, batches: list[tuple[str, Batch]], state: TableState | None, found: Judgement
) -> Judgement | None:
    """The judgement with the command that the journals call for before any other, if they call for one."""
    audits = {prepare_id: audited(work, prepare_id) for prepare_id in dict(batches)}
    for prepare_id, batch in batches:
        undo = {"batch": batch.number, "prepare": prepare_id}
        if batch.pending_undo:
            expected = str(batch.pending_undo.snapshot_before)
            return found._replace(step=command(work, "undo", **undo, expected_snapshot=expected))
        failed_its_audit = batch.commit and audits[prepare_id].get(batch.commit.snapshot_after or 0) is False
        if batch.blocks_everything or (failed_its_audit and batch.standing == "verified"):
            expected = str(state.snapshot_id if state else batch.last.snapshot_after)
            text = f"Failed: batch {batch.number} of prepare {prepare_id} is in the table, and did not pass its checks."
            return Judgement("failed", text, command(work, "undo", **undo, expected_snapshot=expected))
    if any(batch.pending for _, batch in batches):
        return found._replace(step=command(work, "write"))
    return None


def skipped_rows(work: WorkDir, fill: Fill, state: TableState | None) -> Iterator[str]:
    """Name each row that an undo of the fill has left as it was."""
    from fill_assets.engine.undo import unproven  # It loads DuckDB and polars, which `status` seldom needs.

    key = fill.last.receipt.key
    for journal, batch in fill.batches(work, state):
        path = unproven.list_path(journal, batch.number)
        if batch.standing == "undone" and batch.last.skipped and work.holds(path):
            with stored.opened(work.fetch(path), unproven.SKIPPED) as file:
                for rows in file.iter_batches(_ROWS_LISTED):
                    yield from row_names(rows, key or (FILE, POSITION))


class FillProgress:
    """How far a fill has come. Its last prepare tells what is left, and all of them what has been done."""

    def __init__(self, work: WorkDir, fill: Fill, state: TableState | None) -> None:
        self.work = work
        self.fill = fill
        self.state = state
        self.last = fill.last.receipt
        self.is_current = fill.last.is_current
        self.where = f"{self.last.table} ({self.last.extent})"
        batches = [(journal.prepare_id, batch) for journal, batch in fill.batches(work, state)]
        self.of_last = {batch.number: batch for prepare_id, batch in batches if prepare_id == self.last.prepare_id}
        self.committed = [batch for _, batch in batches if batch.commit]
        self.in_table = [(prepare_id, batch) for prepare_id, batch in batches if batch.can_be_undone]
        self.last_in_table = [batch for batch in self.of_last.values() if batch.can_be_undone]
        self.rows_changed = sum(_rows_changed(batch) for _, batch in self.in_table)
        earlier = [batch for prepare_id, batch in batches if prepare_id != self.last.prepare_id]
        self.by_earlier_prepares = sum(map(_rows_changed, filter(self._stood_at_the_last_prepare, earlier)))
        self.rows_moved = sum(batch.rows_moved for batch in self.last_in_table) + self._rows_dropped()
        self.rows_left = fills.rows_left(self.last, self.of_last.values())

    def _stood_at_the_last_prepare(self, batch: Batch) -> bool:
        return batch.can_be_undone or (batch.state == "undone" and batch.last.at > self.last.prepared_at)

    def _rows_dropped(self) -> int:
        """The planned rows of the files that batches in the table went on without."""
        dropped = {path for batch in self.last_in_table if batch.commit for path in batch.commit.dropped}
        if not (dropped and self.fill.last.has(receipt.FILES)):
            return 0
        return sum(file.changes for file in originals_of(self.fill.last) if file.path in dropped)

    @property
    def files_left(self) -> int | None:
        """None if the prepare's list of files is no longer kept."""
        if not self.rows_left:
            return 0
        if not (self.is_current or self.fill.last.has(receipt.FILES)):
            return None
        done = {path for batch in self.last_in_table if batch.commit for path in batch.commit.files_kept}
        return sum(file.path not in done for file in originals_of(self.fill.last))

    @property
    def keys_moved(self) -> tuple[str, ...]:
        if not (self.rows_moved and self.last.key and self.fill.last.has(receipt.FILL)):
            return ()
        return tuple(islice(rows_left.keys_moved(self.fill.last, self.of_last.values()), _ROWS_LISTED))

    @property
    def has_a_wrong_batch(self) -> bool:
        return False in self._audits() or any(batch.blocks_everything for _, batch in self.in_table)

    @property
    def done(self) -> str:
        """The rows that are written, as a clause."""
        planned = self.by_earlier_prepares + self.last.rows_to_fill
        are = "is" if 1 in (self.rows_changed, planned) else "are"
        filled = "changed" if any(prepared.receipt.replaced for prepared in self.fill.prepares) else "filled"
        return f"{self.rows_changed:,} of {counted(planned, 'row')} of {self.where} {are} {filled}"

    def judgement(self) -> Judgement:
        """The fill's one outcome, and the command that comes next."""
        if self.state and self.rows_left:
            try:
                require_unpublished(self.state, self.last)
            except Refused as published:
                return Judgement("stale", str(published), None)
        outcome, text, step = self._trouble() or self._unfinished() or self._finished()
        text = " ".join([text, *self._remarks(outcome)])
        can_go_on = self.last.is_idempotent or (self.last.key and outcome in ("stale", "partly written", "rolled back"))
        if self.in_table and step and step.name == "prepare" and not can_go_on:
            return Judgement(outcome, f"{text} {receipt.START_ANEW}", self._undo())
        if step == command(self.work, "write") and self.state and doubt_about(self.work, self.state, self.fill.last):
            step = command(self.work, "write", fill=self.fill.name)
        return Judgement(outcome, text, step)

    def _remarks(self, outcome: Outcome) -> Iterator[str]:
        if outcome == "forecast":
            for name, kind in summary.new_column_types(self.last).items():
                yield f"It adds the column {name}, as {kind}."
        if outcome in ("forecast", "partly written", "written", "written and audited") and self._cells_left():
            yield f"It leaves {self._cells_left()}."
        for name in self._columns_dropped():
            yield f"The column {name} has been dropped since, and its values with it."
        if self.in_table and self.state and self.state.has_had_upserts:
            yield "A stream may have replaced rows since they were written, and a refilled row counts again."
        for preview in previews(self.state, self.last.prepare_id) if self.state else ():
            if outcome == "stale":
                yield f"What is published will differ from the preview on the branch {preview.branch}."
            else:
                yield f"It is previewed on the branch {preview.branch}."

    def _trouble(self) -> Judgement | None:
        state = self.state
        batches = self.of_last.values()
        states = {batch.state for batch in batches}
        undone = [batch for batch in self.fill.undone(self.work, self.committed) if batch.standing == "undone"]
        is_spent = "undone" in states or self.fill.is_undone_since_its_last_prepare(state, undone)
        has_files_to_come = self.is_current and bool(self.files_left) and not is_spent
        if state and (has_files_to_come or state.uuid != self.last.table_uuid):
            table = checks.same_table(self.last, state)
            if not table.passed:
                return self._again("stale", f"since the prepare of {self.where}, it has become {table.found}")
        if any(batch.rolled_back for batch in batches):
            return self._again("rolled back", f"a commit was taken out of the table's history, and {self.done}")
        if is_spent and (rest := self._rest_of_the_undo(undone)):
            return Judgement("undone", f"{self._taken_back()} The undo stopped before its end.", rest)
        if is_spent or (undone and self.fill.finished):
            return Judgement("undone", self._taken_back(), self._prepare_after_an_undo())
        if "failed" in states:
            step = command(self.work, "write", clear_failure=True)
            return Judgement("failed", f"Failed: a batch was stopped before its commit, and {self.done}.", step)
        has_lost_files = (
            state and has_files_to_come and not checks.snapshot_usable(self.fill.last, self.of_last, state).passed
        )
        if "stale" in states or has_lost_files:
            cause = "another writer has replaced files that this prepare would change"
            return self._again("stale", f"{cause}, and {self.done}")
        if any(batch.state == "cleared" for batch in self.last_in_table):
            return self._again("partly written", f"a batch was closed by hand, unchecked, and {self.done}")
        return None

    def _rest_of_the_undo(self, undone: list[Batch]) -> Command | None:
        """The command that goes on, if an undo of the fill has stopped with batches left that it was to take back."""
        newest = max((batch.last for batch in undone), key=lambda line: line.sequence_after or 0, default=None)
        if newest is None or not newest.undo_options:
            return None
        options = dict(newest.undo_options)
        times = [Journal(self.work, of).sent_at(batch.commit) for of, batch in self.in_table if batch.commit]
        if since := options.get("since"):
            times = [time for time in times if datetime.fromisoformat(time) >= datetime.fromisoformat(since)]
        if "expected_snapshot" in options:
            options["expected_snapshot"] = str(self.state.snapshot_id if self.state else newest.snapshot_after)
        return command(self.work, "undo", **options) if times else None

    def _prepare_after_an_undo(self) -> Command:
        """A job keeps its name, so that its schedule can go on. Any other fill begins anew."""
        if self.last.request.name and self.last.is_idempotent:
            return prepare_again(self.work, replace(self.last, again=True))
        return prepare_again(self.work, self.last, "name")

    def _taken_back(self) -> str:
        undone = [batch for batch in self.committed if batch.standing == "undone"]
        rows = counted(sum(batch.last.rows_changed or 0 for batch in undone), "row")
        were = "was" if len(undone) == 1 else "were"
        taken = f"Undone: {len(undone):,} of {counted(len(self.committed), 'batch')} {were} taken back, with {rows}"
        skipped = sum(batch.last.skipped or 0 for batch in undone)
        if not skipped:
            return f"{taken}, and {self.done}."
        names = list(islice(skipped_rows(self.work, self.fill, self.state), _ROWS_LISTED))
        named = ", ".join([*names, "..."] if skipped > len(names) else names)
        others = f" Apart from that, {self.done}." if self.in_table else ""
        return f"{taken}. The undo skipped {counted(skipped, 'row')} of {self.where}: {named}.{others}"

    def _unfinished(self) -> Judgement | None:
        if not self.rows_left:
            return None
        if not self.is_current and not self.in_table:
            return self._again("never written", f"a later prepare took the place of this one of {self.where}")
        if not self.is_current:
            return self._again("partly written", self.done)
        if not self.files_left:
            left = f"{counted_are(self.rows_moved, 'row')} left, which other writers moved"
            return self._again("partly written", f"{self.done}, and {left}")
        is_built = self.of_last and all(batch.commit or batch.state == "built" for batch in self.of_last.values())
        needs_fill_file = not is_built and (self.fill.last.folder / receipt.FILL).exists()
        if needs_fill_file and not checks.digest_matches(self.fill.last, recall=True).passed:
            return self._again("stale", f"fill.parquet has changed since the prepare, and {self.done}")
        drifts = not checks.no_drift(self.fill.last).passed
        drift = " The check no_drift failed, so a write must accept the drift." if drifts else ""
        write = command(self.work, "write")
        if self.in_table:
            return Judgement("partly written", f"Partly written: {self.done}.{drift}", write)
        rows = f"{counted(self.last.rows_to_fill, 'row')} of {self.where}"
        filled = f"changed{self._replacing()}" if self.last.replaced else "filled"
        return Judgement("forecast", f"Forecast: {rows} would be {filled}, and nothing is committed yet.{drift}", write)

    def _finished(self) -> Judgement:
        own = self._written() if self.in_table else self._nothing_written()
        other = self.last.is_idempotent and fills.taken_back_since(self.work, self.state, self.fill.last)
        if not other:
            return own
        since = f"the fill {other} has been taken back since, so rows of {self.where} may be unfilled"
        if self.in_table:
            return Judgement(own.outcome, f"{own.summary} But {since}.", prepare_again(self.work, self.last))
        return self._again("stale", f"this prepare found nothing to fill, but {since}")

    def _columns_dropped(self) -> list[str]:
        """A column of the same name may have been added since, and has none of the values."""
        if not (self.state and self.in_table and self.last.schema_id in self.state.table.schemas()):
            return []
        then, now = self.last.view(self.state).arrow_schema, index_by_id(self.state.schema)
        return [name for name in self.last.columns if field_id(then.field(name)) not in now]

    def _nothing_written(self) -> Judgement:
        if left := self._cells_left():
            remedy = "Correct the source, and prepare again; conflicts.parquet and refusals.parquet list the cells."
            text = f"0 rows of {self.where} can be filled, because of {left}. {remedy}"
            return Judgement("nothing can be filled", text, None)
        return Judgement("nothing to fill", f"Nothing to fill: the source has no value that {self.where} lacks.", None)

    def _written(self) -> Judgement:
        superseded = sum(batch.last.superseded or 0 for batch in self.last_in_table)
        others = f"; another writer had replaced or deleted the other {superseded:,}" if superseded else ""
        done = self.done + others + self._replacing()
        step = prepare_again(self.work, self.last) if superseded and self.last.is_idempotent else None
        if all(self._audits()):
            return Judgement("written and audited", f"Written and audited: {done}.", step)
        them = "it" if self.rows_changed == 1 else "them"
        return Judgement("written", f"Written: {done}, and no audit has covered {them} yet.", step)

    def _again(self, outcome: Outcome, why: str) -> Judgement:
        """An outcome that calls for a new prepare."""
        return Judgement(outcome, f"{outcome.capitalize()}: {why}.", prepare_again(self.work, self.last))

    def _undo(self) -> Command:
        newest = max((batch.last for batch in self.committed), key=lambda line: line.sequence_after or 0)
        expected = self.state.snapshot_id if self.state else newest.snapshot_after
        return command(self.work, "undo", fill=self.fill.name, expected_snapshot=str(expected))

    def _audits(self) -> list[bool | None]:
        """For each batch in the table, whether it passed its audit. None if it has had none."""
        found = {prepare_id: audited(self.work, prepare_id) for prepare_id in self.fill.prepare_ids}
        return [found[prepare_id].get(batch.last.snapshot_after or 0) for prepare_id, batch in self.in_table]

    def _replacing(self) -> str:
        """The last prepare's count is the fill's only if no earlier one has changed rows."""
        is_known = self.last.replaced and not self.by_earlier_prepares
        return f", replacing {counted(self.last.replaced, 'existing value')}" if is_known else ""

    def _cells_left(self) -> str:
        counts = {"conflict": self.last.conflicts, "refused value": self.last.refusals}
        return " and ".join(counted(count, noun) for noun, count in counts.items() if count)


def _rows_changed(batch: Batch) -> int:
    return (batch.commit.rows_changed or 0) if batch.commit else 0
