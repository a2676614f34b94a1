"""Write, start to end: settle what earlier runs left, then build and commit batch after batch."""

import shutil
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial

from fill_assets.advice import Advice, Command, Option
from fill_assets.engine.build import ahead, building, staleness
from fill_assets.engine.build.mode import is_copy_on_write
from fill_assets.engine.build.sink import Sink
from fill_assets.engine.commit import branches, rebase
from fill_assets.engine.commit.committer import Committer, delete_unreferenced, files_intact
from fill_assets.engine.commit.newcomers import Newcomers
from fill_assets.engine.commit.proposal import propose
from fill_assets.engine.commit.recheck import checked_build, is_whole
from fill_assets.engine.commit.widening import add_planned_columns
from fill_assets.engine.journal import recovery
from fill_assets.engine.journal.build import Build, KeptElsewhere, PreimageAbsent, build_folder
from fill_assets.engine.journal.journal import Journal, all_batches, following
from fill_assets.engine.journal.outcome import BATCH_NOTE, COLUMNS_NOTE, PREPARE_NOTE, as_of, landed
from fill_assets.engine.journal.states import Batch, Line
from fill_assets.engine.options import BATCH_BYTES, WRITERS, Mode
from fill_assets.engine.policy import Policy
from fill_assets.engine.prepare import checks, repetition
from fill_assets.engine.prepare.batches import BatchPlan, batches_left, originals_of
from fill_assets.engine.prepare.fill_file import FillFile
from fill_assets.engine.prepare.receipt import FILES, FILES_FORMAT, FILL, Prepared, require_current, whole_current
from fill_assets.engine.verdict import CheckFailed
from fill_assets.errors import FillError, Refused, Unfinished, as_fill_error
from fill_assets.lake.catalog.client import Catalog
from fill_assets.lake.catalog.state import TableState
from fill_assets.lake.files import now
from fill_assets.lake.parquet import stored
from fill_assets.lake.reporter import Reporter
from fill_assets.lake.workdir import WorkDir

_MOST_LOST_RACES = 10


class MoreBatches(Unfinished):
    """The run did all that it was asked to, and batches remain."""


@dataclass(frozen=True)
class Options:
    batch_bytes: int | None = BATCH_BYTES
    """None makes the whole fill one batch."""
    clear_failure: bool = False
    build_only: bool = False
    strict: bool = False
    max_batches: int | None = None
    writers: int = WRITERS
    scheduler: str | None = None
    accept_drift: bool = False
    batch: int | None = None
    """With `prepare`, names the failure to clear."""
    prepare: str | None = None
    kept_elsewhere: KeptElsewhere | None = None
    mode: Mode | None = None
    """None leaves it to the table."""
    copy_in_store: bool = False
    request: str | None = None
    """That of the prepare which this command has just made. Another may have taken its place since."""

    @property
    def clear(self) -> recovery.Clear | None:
        return recovery.Clear(self.batch, self.prepare) if self.clear_failure else None


def write(
    work: WorkDir,
    catalog: Catalog,
    policy: Policy,
    options: Options,
    reporter: Reporter,
    verdicts: recovery.Verdicts | None = None,
    only: Collection[int] | None = None,
) -> None:
    """Write the current prepare's batches, or `only` those named. Raise Unfinished if any of them is left.

    `verdicts` is filled in as the run goes, so that it tells what was checked even if the run then stops.
    """
    verdicts = {} if verdicts is None else verdicts
    known = whole_current(work)
    require_lock = partial(policy.require_lock, bool(known and known.receipt.needs_lock))
    if not options.build_only:
        require_lock()
    with work.exclusive(work.fill):
        verdicts |= recovery.settle_all(work, state := catalog.load(), reporter, clear=options.clear)
        recovery.require_no_committed_failure(work, state)
        prepared = require_current(work)
        if options.request not in (None, prepared.receipt.request):
            raise Refused(
                f"Another command has prepared {prepared.receipt.fill_name} in {work.location} meanwhile, "
                "so nothing was written. Wait for it to end, then rerun."
            )
        catalog.require_fillable()
        policy.require_allowed(prepared.receipt.needs_lock)
        _Run(work, Committer(catalog, require_lock, reporter), prepared, options, reporter, verdicts).run(only)


class _Run:
    def __init__(
        self,
        work: WorkDir,
        committer: Committer,
        prepared: Prepared,
        options: Options,
        reporter: Reporter,
        verdicts: recovery.Verdicts,
    ) -> None:
        self.work, self.committer, self.catalog = work, committer, committer.catalog
        self.prepared, self.receipt, self.way_on = prepared, prepared.receipt, prepared.receipt.way_on
        self.options, self.reporter, self.verdicts = options, reporter, verdicts
        self.journal = Journal(work, self.receipt.prepare_id)
        self.preimages = work.preimages / self.receipt.prepare_id
        self.built_here: set[str] = set()

    def run(self, only: Collection[int] | None) -> None:
        state = self._load()
        self._require_open(state)
        if not self.options.accept_drift:
            checks.no_drift(self.prepared).require()
        add_planned_columns(self.catalog, self.receipt, self.committer.require_lock, self.reporter)
        previewed = [] if self.options.build_only else self._drop_previews(state)
        resent = 0 if self.options.build_only else self._resend_pending()
        journaled = self.journal.batches()
        left = batches_left(originals_of(self.prepared, state), journaled, self.options.batch_bytes)
        left = [plan for plan in left if only is None or plan.number in only]
        built = {number for number, batch in journaled.items() if batch.state in ("built", "pending")}
        if self.options.build_only:
            left = [plan for plan in left if plan.number not in built]
        plans = left if self.options.max_batches is None else left[: max(0, self.options.max_batches - resent)]
        copy_on_write = is_copy_on_write(state, self.options.mode, from_archive=self.receipt.needs_lock)
        jobs = [
            building.Job(self.catalog, self.receipt, plan, copy_on_write, self.options.mode, self.options.copy_in_store)
            for plan in plans
            if plan.number not in built
        ]
        with self._builders(jobs) as coming:
            for plan in plans:
                if plan.number in coming:
                    self._build(plan, coming[plan.number])
                if not self.options.build_only and self._batch(plan).state == "built":
                    self._commit(plan)
                self.reporter.say(describe(self._batch(plan)))

        stale = [
            n for n, batch in self.journal.batches().items() if batch.state == "stale" and (only is None or n in only)
        ]
        if stale:
            raise staleness.Stale(
                f"{len(stale)} batches are stale: other writers got to their files first.",
                f"So what is published differs from the preview on {previewed[0]}." if previewed else "",
                self.way_on,
            )
        if len(left) > len(plans):
            raise MoreBatches(
                Advice("{} is reached, and {} batches are left.", Option("max-batches"), len(left) - len(plans)),
                "Run it again.",
            )

    def _drop_previews(self, state: TableState) -> list[str]:
        """Before the first commit: a branch that expired later could take files with it that main then has."""
        found = branches.previews(state, self.receipt.prepare_id)
        for preview in found:
            branches.drop(self.catalog, preview)
            self.reporter.say(f"Dropped the branch {preview.branch}, whose files now go to main.")
        return [preview.branch for preview in found]

    def _batch(self, plan: BatchPlan) -> Batch:
        return self.journal.batches()[plan.number]

    def _load(self) -> TableState:
        state = self.catalog.load()
        checks.same_table(self.receipt, state).require()
        state.require_writable(self.receipt.spec.whole.columns)
        if self.options.strict:
            rebase.require_no_foreign_commit(state, self.receipt)
        return state

    def _require_open(self, state: TableState) -> None:
        for batch in (as_of(state, batch) for batch in self.journal.batches().values()):
            if batch.rolled_back:
                what = "The undo of batch" if batch.rolled_back == "undo" else "Batch"
                raise Refused(f"{what} {batch.number} was rolled back out of the table's history.", self.way_on)
            if batch.state == "undone":
                raise Refused(f"Batch {batch.number} was undone, which spends this prepare.", self.way_on)
            if batch.state == "failed":
                raise Refused(
                    f"Batch {batch.number} failed before its commit.",
                    Advice(
                        "{} Once the cause is fixed, run {}.",
                        batch.last.reason,
                        Command.of("write", clear_failure=True),
                    ),
                )

    def _resend_pending(self) -> int:
        """Return how many batches of this prepare that committed."""
        landed_here = 0
        for journal, batch in all_batches(self.work, self.receipt.table_uuid):
            if batch.pending_undo:
                raise Refused(
                    f"The undo of batch {batch.number} of prepare {journal.prepare_id} is pending.",
                    Advice("Run the same {} again first.", Command("undo")),
                )
            if batch.unsettled:
                state = self.catalog.load()
                whole = is_whole(state, journal, batch.last.build, self.options.kept_elsewhere)
                verdicts = self.committer.resend(journal, batch.unsettled, state, whole)
                self.reporter.say(describe(journal.batches()[batch.number]))
                self.verdicts[journal.prepare_id, batch.number] = verdicts or []
                landed_here += verdicts is not None and journal == self.journal
                recovery.require_no_committed_failure(self.work, self.catalog.load())
        return landed_here

    @cached_property
    def _newcomers(self) -> Newcomers:
        seen = stored.read(self.prepared.file(FILES), FILES_FORMAT)["path"]
        return Newcomers(self.receipt.key, set(seen.to_pylist()))

    @cached_property
    def _fill(self) -> FillFile:
        checks.digest_matches(self.prepared).require()
        return FillFile(self.prepared.file(FILL))

    @contextmanager
    def _builders(self, jobs: list[building.Job]) -> Iterator[ahead.Builders]:
        if not jobs:
            yield {}
            return
        fill, scheduler = self._fill, self.options.scheduler
        with self.reporter.progress("build", sum(job.plan.changes for job in jobs), "rows") as advance:
            common = (jobs, fill, self.preimages, self.options.writers, advance)
            with ahead.on_cluster(*common, scheduler) if scheduler else ahead.here(*common, self._unwanted) as found:
                yield found

    def _build(self, plan: BatchPlan, builder: Callable[[], Build]) -> None:
        line = Line(plan.number, "built", plan.paths, self.receipt.snapshot, self.receipt.table_uuid, now())
        with self._before_the_commit(line):
            build = builder()
            self.built_here.add(build.token)
            for reason in {edit.not_in_store for edit in build.edits if edit.not_in_store}:
                self.reporter.say(f"Batch {plan.number} was uploaded and not copied in the store, since {reason}.")
            new_files, ways = [file.path for file in build.new_files], {edit.original: edit.way for edit in build.edits}
            self.journal.append(
                following(
                    line, "built", build=build.token, snapshot_before=build.snapshot, new_files=new_files, ways=ways
                )
            )

    def _commit(self, plan: BatchPlan) -> None:
        for _ in range(_MOST_LOST_RACES):
            line, state = self._batch(plan).last, self._load()
            if snapshot := landed(state, line.build):
                verdicts = recovery.record_landed(self.journal, line, state, snapshot)
                break
            attempt, notes = None, {PREPARE_NOTE: self.receipt.prepare_id, BATCH_NOTE: str(plan.number)}
            notes |= repetition.notes(self.receipt, self.journal.batches().values(), plan.changes)
            with self._before_the_commit(line), Sink(state, self.options.writers) as sink:
                staleness.require_uncommitted(state, self.receipt.prepare_id, plan.number)
                staleness.require_present(state, plan.files)
                build = checked_build(state, self.journal, line.build, self.options.kept_elsewhere)
                notes[COLUMNS_NOTE] = ",".join(map(str, build.field_ids))
                change = rebase.rebased(state, build.edits)
                if not (change.deleted_rows and (self.options.mode or build.mode) == Mode.COPY_ON_WRITE):
                    own = (path for batch in self.journal.batches().values() for path in batch.last.new_files)
                    sharing = self._newcomers.sharing(state, build.edits, list(own))
                    attempt = propose(sink, state, change, build.token, notes)
                    (intact := files_intact(state, attempt)).require()
            if attempt is None and self._batch(plan).state == "built":
                self._build_without_deletes(plan, line)
            if self._batch(plan).state == "stale":
                return
            if attempt is None:
                continue
            pending = following(line, "pending", snapshot_before=state.snapshot_id, attempt=attempt, sharing=sharing)
            if (confirmed := self.committer.commit(self.journal, pending, state, intact)) is not None:
                verdicts = confirmed
                break
        else:
            raise Unfinished(
                f"Other writers came first {_MOST_LOST_RACES} times in a row.",
                Advice("Run {} again.", Command("write")),
            )
        self.verdicts[self.receipt.prepare_id, plan.number] = verdicts
        recovery.require_no_committed_failure(self.work, self.catalog.load())

    def _build_without_deletes(self, plan: BatchPlan, line: Line) -> None:
        fill, job = (
            self._fill,
            building.Job(self.catalog, self.receipt, plan, True, Mode.COPY_ON_WRITE, self.options.copy_in_store),
        )
        self.reporter.say(f"Batch {plan.number} would need a delete file, so it is built again.")
        self.journal.append(following(line, "abandoned", reason="it would need a delete file"))
        self._discard_if_built_here(line)
        self._build(plan, lambda: building.build(job, fill, self.preimages, self.options.writers))

    @contextmanager
    def _before_the_commit(self, line: Line) -> Iterator[None]:
        """Journal why a batch got no further, and delete its files. A stale batch lets the run go on."""
        try:
            yield
        except staleness.Stale as error:
            self.journal.append(following(line, "stale", reason=str(error)))
            self._discard(line.build, line.new_files)
        except PreimageAbsent as error:
            raise PreimageAbsent(Advice("{} If it is lost for good: {}", error.advice, self.way_on)) from None
        except Exception as error:
            self.journal.append(following(line, "failed", reason=str(as_fill_error(error))))
            again = Command.of("write", clear_failure=True)
            self.reporter.say(Advice("Batch {} failed before its commit. {} builds it again.", line.batch, again))
            if isinstance(error, CheckFailed):
                self.verdicts[self.receipt.prepare_id, line.batch] = [error.verdict]
            self._discard_if_built_here(line)
            raise

    def _discard_if_built_here(self, line: Line) -> None:
        """An earlier run's files may be in another copy's commit right now."""
        if line.build in self.built_here:
            self._discard(line.build, line.new_files)

    def _unwanted(self, build: Build) -> None:
        self._discard(build.token, [file.path for file in build.new_files])

    def _discard(self, token: str | None, new_files: list[str]) -> None:
        try:
            if token and len(delete_unreferenced(self.catalog, new_files)) == len(new_files):
                shutil.rmtree(build_folder(self.journal, token), ignore_errors=True)
        except FillError as error:
            self.reporter.say(Advice("The files of a batch are left for {}. {}", Command("sweep"), error.advice))


def describe(batch: Batch) -> str:
    line = batch.last
    if batch.state == "verified":
        left = f" {line.superseded:,} more had been deleted or replaced by another writer." if line.superseded else ""
        return (
            f"Batch {batch.number}: {line.rows_changed:,} rows changed, "
            f"verified as snapshot {line.snapshot_after}.{left}"
        )
    return f"Batch {batch.number}: {batch.state}" + (f" ({line.reason})." if line.reason else ".")
