"""Write, start to end: reconcile what earlier runs left, then build and commit batch after batch."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from pyiceberg.types import IcebergType, StructType

from fill_assets.advice import Advice, Command, Option
from fill_assets.engine.build import staleness
from fill_assets.engine.build.batch_builder import Job
from fill_assets.engine.build.build_queue import BuildQueue
from fill_assets.engine.commit import branches
from fill_assets.engine.commit.batch_writer import BatchWriter
from fill_assets.engine.commit.committer import is_whole
from fill_assets.engine.context import Context
from fill_assets.engine.prepare import checks
from fill_assets.engine.prepare.batches import BatchPlan, batches_left, originals_of
from fill_assets.engine.reconcile import recovery
from fill_assets.errors import Refused, Unfinished
from fill_assets.iceberg.lineage import lacks_row_ids
from fill_assets.iceberg.new_columns import FieldPath, with_columns
from fill_assets.iceberg.table_state import TableState
from fill_assets.reporter import counted, counted_are
from fill_assets.request import ReconcileOptions, WriteOptions
from fill_assets.state import fills
from fill_assets.state.build import KeptElsewhere
from fill_assets.state.journal import Journal, all_batches
from fill_assets.state.outcome import as_of
from fill_assets.state.receipt import Prepared, require_current
from fill_assets.state.states import Batch
from fill_assets.state.workdir import WorkDir
from fill_assets.storage.files import encode_record


class MoreBatches(Unfinished):
    """The run did all that it was asked to, and batches remain."""


@dataclass(frozen=True)
class Selection:
    """Which batches a write is of, beyond what its options say."""

    prepare_id: str | None = None
    """The prepare that the same command has made or shown. Another may have taken its place since."""
    batches: Collection[int] | None = None
    kept_elsewhere: KeptElsewhere | None = None


def write(context: Context, options: WriteOptions, selection: Selection, verdicts: recovery.Verdicts) -> None:
    """Write the current prepare's batches. Raise Unfinished if any of its rows is left.

    `verdicts` is filled in as the write goes, so that it tells what was checked even if the write then stops.
    """
    work, catalog = context.work, context.catalog
    if not options.build_only:
        context.policy.require_lock()
    with work.exclusive(work.fill):
        state = catalog.load()
        verdicts |= recovery.reconcile_all(work, state, context.reporter, clear=failures_to_clear(options))
        recovery.require_no_committed_failure(work, state)
        prepared = require_current(work)
        _require_meant(state, prepared, options, selection)
        catalog.require_fillable()
        context.policy.require_allowed()
        options = as_the_fill_began(work, options)
        writer = BatchWriter(context, prepared, options, selection.kept_elsewhere, verdicts)
        _FillWriter(writer).run(selection.batches)


def failures_to_clear(options: ReconcileOptions) -> recovery.Clear | None:
    return recovery.Clear(options.batch, options.prepare) if options.clear_failure else None


def _require_meant(state: TableState, prepared: Prepared, options: WriteOptions, selection: Selection) -> None:
    """Refuse to write the current prepare wherever its user may have meant another."""
    work, name = prepared.work, prepared.receipt.fill_name
    if selection.prepare_id not in (None, prepared.receipt.prepare_id):
        raise Refused(
            f"Another command has prepared {name} in {work.location} meanwhile, "
            "so nothing was written. Wait for it to end, then prepare or preview again."
        )
    if options.fill not in (None, name):
        raise Refused(f"The current prepare is of the fill {name}, not of {options.fill}.", "Prepare that one again.")
    is_repaired = options.clear_failure and bool(Journal(work, prepared.receipt.prepare_id).batches())
    is_named = selection.prepare_id is not None or options.fill is not None
    if not (is_named or is_repaired) and (doubt := branches.doubt_about(work, state, prepared)):
        raise Refused(doubt, Advice("To go on with {} all the same, give {}.", name, Option("fill", name)))


def as_the_fill_began(work: WorkDir, options: WriteOptions) -> WriteOptions:
    """A fill that was begun as all or nothing stays so when another command resumes it."""
    fill = fills.named(work, None)
    choices = fills.Choices.of(work, fill)
    if options.by_file is None:
        return options.model_copy(update={"by_file": choices.by_file})
    if options.by_file != choices.by_file:
        work.write(fills.Choices.path(work, fill), encode_record(fills.Choices(options.by_file)))
    return options


class _FillWriter:
    def __init__(self, writer: BatchWriter) -> None:
        self.writer, self.options = writer, writer.options
        self.work, self.catalog, self.reporter = writer.work, writer.catalog, writer.reporter
        self.journal, self.receipt = writer.journal, writer.receipt

    def run(self, only: Collection[int] | None) -> None:
        state = self.writer.table()
        self._require_open(state)
        branches.require_unpublished(state, self.receipt)
        if not (self.options.accept_drift or branches.previews(state, self.receipt.prepare_id)):
            checks.no_drift(self.writer.prepared).require()
        if not self.options.build_only:
            self._require_as_previewed(state)
        self._add_planned_columns()
        previewed = [] if self.options.build_only else self._drop_previews(state)
        resent = 0 if self.options.build_only else self._resend_pending()
        if self.options.build_only:
            self.writer.renew_builds(state)
        journaled = self.journal.batches()
        left = batches_left(originals_of(self.writer.prepared, state), journaled, self.options.batch_limit)
        if self._is_erasing_cut_short(state):
            left = []
        left = [plan for plan in left if only is None or plan.number in only]
        built = {number for number, batch in journaled.items() if batch.state in ("built", "pending")}
        if self.options.build_only:
            left = [plan for plan in left if plan.number not in built]
        plans = left if self.options.max_batches is None else left[: max(0, self.options.max_batches - resent)]
        # The commit that assigns an upgraded table's row ids comes first, since later builds must carry them.
        alone = 1 if lacks_row_ids(state) and not self.options.build_only else 0
        self._write(state, plans[:alone], built)
        self._write(state, plans[alone:], built)
        if len(left) > len(plans):
            batches = counted_are(len(left) - len(plans), "batch")
            raise MoreBatches(Advice("{} is reached, and {} left.", Option("max-batches"), batches), "Run it again.")
        self._require_nothing_left(only, previewed)

    def _write(self, state: TableState, plans: list[BatchPlan], built: Collection[int]) -> None:
        if self._is_erasing_cut_short(state):
            return
        jobs = self.writer.jobs(state, [plan for plan in plans if plan.number not in built], self.options.mode)
        with self._building(jobs) as queue:
            for plan in plans:
                if queue and plan.number not in built:
                    self.writer.build(plan, queue)
                if not self.options.build_only and self.journal.batch(plan.number).state == "built":
                    self.writer.commit(plan)
                self.reporter.say(describe(self.journal.batch(plan.number)))
                if self._is_erasing_cut_short(state):
                    break

    def _add_planned_columns(self) -> None:
        """Add the columns only if they get their planned field ids, by which fill.parquet names nested fields."""
        receipt = self.receipt
        if not receipt.added:
            return
        checks.same_table(receipt, state := self.catalog.load()).require()
        if state.schema.schema_id != receipt.schema_id:
            return
        planned = receipt.spec.view(state).schema.as_struct()
        columns = {path: _type_at(planned, path) for path in receipt.added}
        if with_columns(state.table, columns).as_struct() != planned:
            raise Refused(f"Columns of {state.name} have been added and dropped since the prepare.", receipt.way_on)
        self.writer.committer.require_lock()
        self.catalog.add_columns(state, columns)
        for path, kind in columns.items():
            self.reporter.say(f"Added the column {'.'.join(path)} to {state.name}, as {kind}.")

    def _is_erasing_cut_short(self, state: TableState) -> bool:
        """Whether a batch went stale whose files hold blanked values in deleted rows.

        The write must then stop: the next prepare finds those files only by the values that are still live.
        """
        if not self.receipt.erased:
            return False
        hiding = {file.path for file in originals_of(self.writer.prepared, state) if file.hides_blanked}
        return any(b.state == "stale" and hiding.intersection(b.last.files) for b in self.journal.batches().values())

    def _require_nothing_left(self, only: Collection[int] | None, previewed: list[str]) -> None:
        batches = [batch for batch in self.journal.batches().values() if only is None or batch.number in only]
        stale, moved = sum(batch.state == "stale" for batch in batches), sum(batch.rows_moved for batch in batches)
        dropped = sum(len((batch.commit or batch.last).dropped) for batch in batches if batch.state != "stale")
        if stale or moved or dropped:
            raise staleness.Stale(
                f"{counted_are(stale, 'batch')} stale: other writers got to the files first." if stale else "",
                f"The rows of {counted(dropped, 'file')} are left, which other writers have moved." if dropped else "",
                f"{counted_are(moved, 'row')} left, which other writers have moved." if moved else "",
                f"So what is published differs from the preview on {previewed[0]}." if previewed else "",
                self.receipt.way_past_rivals(self.journal.batches().values()),
            )
        if not self.receipt.is_idempotent or self.options.build_only:
            return
        if other := fills.taken_back_since(self.work, self.catalog.recent(), self.writer.prepared):
            raise staleness.Stale(f"The fill {other} was taken back after this prepare.", self.receipt.way_on)

    def _require_as_previewed(self, state: TableState) -> None:
        """Refuse a previewed prepare that can no longer be written whole, while the preview is still there."""
        for preview in branches.previews(state, self.receipt.prepare_id):
            plans = batches_left(originals_of(self.writer.prepared, state), self.journal.batches(), None)
            try:
                staleness.require_present(state, (file for plan in plans for file in plan.files))
            except staleness.Stale as error:
                drop = Command.of("preview", branch=preview.branch, drop=True)
                raise staleness.Stale(
                    f"The preview on {preview.branch} is stale: {error}. Nothing was committed, and the branch stays.",
                    Advice("Run {} again, or {} to let the other batches be written.", Command("prepare"), drop),
                ) from None

    def _drop_previews(self, state: TableState) -> list[str]:
        """Drop the fill's previews before its first commit, since their expiry could delete files that main has."""
        own = fills.named(self.work, None).prepare_ids
        found = [preview for preview in branches.previews(state) if preview.prepare_id in own]
        for preview in found:
            branches.drop(self.catalog, preview)
            self.reporter.say(f"Dropped the branch {preview.branch}, since its fill now goes to main.")
        return [preview.branch for preview in found]

    def _require_open(self, state: TableState) -> None:
        for batch in (as_of(state, batch) for batch in self.journal.batches().values()):
            if batch.rolled_back:
                what = "The undo of batch" if batch.rolled_back == "undo" else "Batch"
                raise Refused(f"{what} {batch.number} was rolled back out of the table's history.", self.receipt.way_on)
            if batch.state == "undone":
                raise Refused(f"Batch {batch.number} was undone, which spends this prepare.", self.receipt.way_on)
            if batch.state == "failed":
                again = Command.of("write", clear_failure=True)
                remedy = Advice("{} Once the cause is fixed, run {}.", batch.last.reason, again)
                raise Refused(f"Batch {batch.number} failed before its commit.", remedy)
        fill = fills.named(self.work, None)
        if fill.is_undone_since_its_last_prepare(state, (batch for _, batch in fill.batches(self.work, state))):
            raise Refused(f"The fill {fill.name} was undone after this prepare, which spends it.", self.receipt.way_on)

    def _resend_pending(self) -> int:
        """Send each pending commit again. Return how many of this prepare's batches were so committed."""
        landed_here = 0
        for journal, batch in all_batches(self.work, self.receipt.table_uuid):
            if batch.pending_undo:
                raise Refused(
                    f"The undo of batch {batch.number} of prepare {journal.prepare_id} is pending.",
                    Advice("Run the same {} again first.", Command("undo")),
                )
            if batch.pending:
                state = self.catalog.load()
                whole = is_whole(state, journal, batch.last.build, self.writer.kept_elsewhere)
                verdicts = self.writer.committer.resend(journal, batch.pending, state, whole)
                self.reporter.say(describe(journal.batch(batch.number)))
                self.writer.verdicts[journal.prepare_id, batch.number] = verdicts or []
                landed_here += verdicts is not None and journal == self.journal
                recovery.require_no_committed_failure(self.work, self.catalog.load())
        return landed_here

    @contextmanager
    def _building(self, jobs: list[Job]) -> Iterator[BuildQueue | None]:
        if not jobs:
            yield None
            return
        with (
            self.reporter.progress("build", sum(job.plan.changes for job in jobs), "rows") as advance,
            self.writer.building(jobs, advance) as queue,
        ):
            yield queue


def describe(batch: Batch) -> str:
    line = batch.last
    if batch.state == "verified":
        left = f" {line.superseded:,} more had been deleted or replaced by another writer." if line.superseded else ""
        if line.dropped:
            left += f" It went on without {counted(len(line.dropped), 'file')} that had left the table."
        rows = counted(line.rows_changed or 0, "row")
        return f"Batch {batch.number}: {rows} changed, verified as snapshot {line.snapshot_after}.{left}"
    return f"Batch {batch.number}: {batch.state}" + (f" ({line.reason})." if line.reason else ".")


def _type_at(kind: IcebergType, path: FieldPath) -> IcebergType:
    for name in path:
        assert isinstance(kind, StructType)
        kind = next(field.field_type for field in kind.fields if field.name == name)
    return kind
