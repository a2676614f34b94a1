"""One batch of a write, from its build to its commit, with the journal told of each step."""

import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property

from fill_assets.advice import Advice, Command
from fill_assets.engine.build import checkpoints, staleness
from fill_assets.engine.build.batch_builder import Job, Site
from fill_assets.engine.build.build_queue import BuildQueue
from fill_assets.engine.build.file_changes import is_copy_on_write
from fill_assets.engine.build.sink import Sink
from fill_assets.engine.commit import branches
from fill_assets.engine.commit.committer import Committer, checked_build, delete_unreferenced, files_intact
from fill_assets.engine.commit.concurrent_inserts import ConcurrentInserts
from fill_assets.engine.commit.proposal import propose, rebased, require_no_foreign_commit
from fill_assets.engine.context import Context
from fill_assets.engine.prepare import checks, repetition, rows_left
from fill_assets.engine.prepare.batches import BatchPlan
from fill_assets.engine.prepare.fill_file import FillFile
from fill_assets.engine.reconcile import recovery
from fill_assets.engine.verdict import CheckFailed
from fill_assets.errors import FillError, Unfinished, as_fill_error, is_passing
from fill_assets.iceberg.new_file import other_than
from fill_assets.iceberg.table_state import TableState
from fill_assets.parquet import stored
from fill_assets.reporter import Advance
from fill_assets.request import Mode, WriteOptions
from fill_assets.state import applied
from fill_assets.state.build import Edit, KeptElsewhere, PreimageAbsent, load_build
from fill_assets.state.journal import Journal, following
from fill_assets.state.outcome import (
    BATCH_PROPERTY,
    COLUMNS_PROPERTY,
    FILL_PROPERTY,
    PREPARE_PROPERTY,
    dropped_property,
    landed,
)
from fill_assets.state.receipt import FILES, FILES_FORMAT, FILL, Prepared
from fill_assets.state.states import Line
from fill_assets.storage.files import now

_MOST_LOST_RACES = 10


class BatchWriter:
    def __init__(
        self,
        context: Context,
        prepared: Prepared,
        options: WriteOptions,
        kept_elsewhere: KeptElsewhere | None,
        verdicts: recovery.Verdicts,
    ) -> None:
        self.work, self.catalog, self.reporter = context.work, context.catalog, context.reporter
        self.committer = Committer(context.catalog, context.policy.require_lock, context.reporter)
        self.prepared, self.receipt = prepared, prepared.receipt
        self.options, self.kept_elsewhere, self.verdicts = options, kept_elsewhere, verdicts
        self.journal = Journal(self.work, self.receipt.prepare_id)
        self.built_here: set[str] = set()

    def table(self, built_on: int | None = None) -> TableState:
        """The table now. For a commit, that of a moment ago will do, unless the batch was built on a later one."""
        state = self.catalog.recent() if built_on else None
        if state is None or built_on not in state.snapshots:
            state = self.catalog.load()
        checks.require_table_takes(self.receipt, state)
        if self.options.strict:
            require_no_foreign_commit(state, self.receipt)
        return state

    @cached_property
    def _inserts(self) -> ConcurrentInserts:
        seen = stored.read(self.prepared.file(FILES), FILES_FORMAT)["path"]
        own = (path for batch in self.journal.batches().values() for path in batch.last.new_files)
        receipt = self.receipt
        is_lookup = bool(receipt.duplicate_ids) and receipt.is_idempotent and not receipt.version
        return ConcurrentInserts(receipt.spec, {*seen.to_pylist(), *own}, is_lookup)

    @cached_property
    def fill(self) -> FillFile:
        checks.digest_matches(self.prepared).require()
        return FillFile(self.prepared.file(FILL))

    def jobs(self, state: TableState, plans: list[BatchPlan], mode: Mode | None) -> list[Job]:
        copy_on_write = is_copy_on_write(state, mode, self.receipt)
        return [Job(plan, copy_on_write, mode, self.options.copy_in_store, self._needs_all(plan)) for plan in plans]

    def _needs_all(self, plan: BatchPlan) -> bool:
        """A later prepare finds what hides a blanked value only while that value is live, so they go together."""
        return self.options.by_file is False or any(file.hides_blanked for file in plan.files)

    @contextmanager
    def building(self, jobs: list[Job], advance: Advance = int) -> Iterator[BuildQueue]:
        site = Site(self.catalog, self.receipt, self.journal, self.fill)
        with BuildQueue(site, self.options.writers, advance, self._delete) as queue:
            for job in jobs:
                queue.add(job)
            yield queue

    def build(self, plan: BatchPlan, queue: BuildQueue) -> None:
        line = Line(plan.number, "built", plan.paths, self.receipt.snapshot, self.receipt.table_uuid, now())
        with self._before_the_commit(lambda: line):
            build, is_of_this_run = queue.take(plan.number)
            if is_of_this_run:
                self.built_here.add(build.token)
            for reason in {edit.not_in_store for edit in build.edits if edit.not_in_store}:
                self.reporter.say(f"Batch {plan.number} was uploaded and not copied in the store, since {reason}.")
            facts = build.facts(plan.paths) | {"build": build.token, "snapshot_before": build.snapshot}
            batch = self.journal.append(following(line, "built", **facts))
            self._delete(checkpoints.release(self.journal, batch.last.dropped))

    def renew_builds(self, state: TableState) -> None:
        """Abandon the builds from before the table had its row ids, so that their files are built again."""
        for batch in self.journal.batches().values() if state.is_v3 else ():
            if batch.state == "built":
                edits = load_build(self.journal, batch.last.build).edits
                if staleness.would_lose_lineage(state, (edit for edit in edits if edit.original in state.data_files)):
                    self.journal.append(following(batch.last, "abandoned", reason=f"it {staleness.BEFORE_THE_IDS}"))

    def commit(self, plan: BatchPlan) -> None:
        for _ in range(_MOST_LOST_RACES):
            line = self.journal.batch(plan.number).last
            state = self.table(line.snapshot_before)
            if snapshot := landed(state, line.build):
                verdicts = recovery.record_landed(self.journal, line, state, snapshot)
                break
            self._require_an_end(state)
            attempt = None
            summary = {PREPARE_PROPERTY: self.receipt.prepare_id, BATCH_PROPERTY: str(plan.number)}
            summary[FILL_PROPERTY] = self.receipt.fill_name
            with (
                self._before_the_commit(lambda: self.journal.batch(plan.number).last),
                Sink(state, self.options.writers) as sink,
            ):
                staleness.require_uncommitted(state, self.receipt.prepare_id, plan.number)
                line = self._without_gone_files(state, plan, line)
                summary |= dropped_property(line)
                build = checked_build(state, self.journal, line.build, self.kept_elsewhere)
                summary[COLUMNS_PROPERTY] = ",".join(map(str, build.field_ids))
                mode = self.options.mode or build.mode
                if not (unfit := self._why_unfit(state, line, build.edits, mode)):
                    self._inserts.take_in(state)
                    self._inserts.known.update(line.new_files)
                    sharing = self._inserts.sharing(state, build.edits)
                    left = self._inserts.left(state, build.edits)
                    summary |= self._record(state, plan, leaves_rows=bool(left or line.dropped))
                    attempt = propose(sink, state, rebased(state, build.edits), build.token, summary)
                    (intact := files_intact(state, attempt)).require()
            if attempt is None and self.journal.batch(plan.number).state == "built":
                self._build_again(state, plan, line, mode, unfit)
            if self.journal.batch(plan.number).state == "stale":
                return
            if attempt is None:
                continue
            pending = following(
                line, "pending", snapshot_before=state.snapshot_id, attempt=attempt, sharing=sharing, left=left
            )
            if (confirmed := self.committer.commit(self.journal, pending, state, intact)) is not None:
                verdicts = confirmed
                break
        else:
            remedy = Advice("Run {} again.", Command("write"))
            raise Unfinished(f"Other writers came first {_MOST_LOST_RACES} times in a row.", remedy)
        checkpoints.release(self.journal, plan.paths)
        self.verdicts[self.receipt.prepare_id, plan.number] = verdicts
        recovery.require_no_committed_failure(self.work, self.catalog.recent())

    def _require_an_end(self, state: TableState) -> None:
        """Do not begin a fill that could never finish. Until its first commit, a new prepare can still do it all."""
        if self.journal.ledger().standing:
            return
        try:
            staleness.require_present(state, rows_left.files_not_found_again(self.prepared))
        except staleness.Stale as error:
            raise staleness.Stale(
                f"Nothing was committed: {error}, and only a unique key could find its rows again.",
                self.receipt.way_past_rivals(()),
            ) from None

    def _without_gone_files(self, state: TableState, plan: BatchPlan, line: Line) -> Line:
        """Journal the files that have left the table since the build, and delete what was made of them."""
        dropped = staleness.files_to_drop(state, plan, self._needs_all(plan), line.dropped)
        if dropped == set(line.dropped):
            return line
        build = load_build(self.journal, line.build, dropped)
        narrowed = self.journal.append(following(line, "built", **build.facts(plan.paths))).last
        checkpoints.release(self.journal, dropped)
        self._delete(sorted(set(line.new_files) - set(narrowed.new_files)))
        return narrowed

    def _record(self, state: TableState, plan: BatchPlan, leaves_rows: bool) -> dict[str, str]:
        """The summary property by which the table knows of a fill that is not idempotent."""
        if self.receipt.is_idempotent:
            return {}
        ledger = self.journal.ledger()
        finishes = not leaves_rows and ledger.rows_done + plan.changes == self.receipt.rows_to_fill
        return applied.after_commit(state, repetition.entry_of(state, self.receipt, ledger.standing + 1, finishes))

    def _why_unfit(self, state: TableState, line: Line, edits: list[Edit], mode: Mode | None) -> str:
        """The expiry of a snapshot that is not on main may delete the files that it added, whoever else has them."""
        if staleness.would_lose_lineage(state, edits):
            return staleness.BEFORE_THE_IDS
        if mode == Mode.COPY_ON_WRITE and rebased(state, edits).deleted_rows:
            return "would need a delete file"
        if branches.is_in_a_preview(state, self.receipt.prepare_id, line.new_files):
            return "would share files with a preview that is still kept"
        return ""

    def _build_again(self, state: TableState, plan: BatchPlan, line: Line, mode: Mode | None, why: str) -> None:
        """Those of its files that are fit as they are come from their checkpoints."""
        self.reporter.say(f"Batch {plan.number} {why}, so it is built again.")
        self.journal.append(following(line, "abandoned", reason=f"it {why}"))
        with self.building(self.jobs(state, [plan], mode)) as queue:
            self.build(plan, queue)
        if line.build in self.built_here:
            self._discard(line.build, other_than(line.new_files, checkpoints.files_held(self.journal)))

    @contextmanager
    def _before_the_commit(self, latest: Callable[[], Line]) -> Iterator[None]:
        """Journal why a batch got no further, and delete its files. A stale batch lets the run go on."""
        try:
            yield
        except staleness.Stale as error:
            line = latest()
            self.journal.append(following(line, "stale", reason=str(error)))
            self._discard_stale(line, error)
        except PreimageAbsent as error:
            raise PreimageAbsent(Advice("{} If it is lost for good: {}", error.advice, self.receipt.way_on)) from None
        except Exception as error:
            if is_passing(error):
                raise
            line = latest()
            self.journal.append(following(line, "failed", reason=str(as_fill_error(error))))
            again = Command.of("write", clear_failure=True)
            self.reporter.say(Advice("Batch {} failed before its commit. {} builds it again.", line.batch, again))
            if isinstance(error, CheckFailed):
                self.verdicts[self.receipt.prepare_id, line.batch] = [error.verdict]
            self._discard_if_built_here(line)
            raise

    def _discard_stale(self, line: Line, why: staleness.Stale) -> None:
        """What was built of its sound files waits for the next prepare, if only the others have made it stale."""
        if not isinstance(why, staleness.FilesGone):
            self._discard_if_built_here(line)
        elif why.paths.issuperset(line.files):
            self._discard(line.build, [*{*line.new_files, *checkpoints.release(self.journal, line.files)}])
        else:
            self._delete(checkpoints.release(self.journal, why.paths))

    def _discard_if_built_here(self, line: Line) -> None:
        """An earlier run's files may be in another copy's commit right now."""
        if line.build:
            checkpoints.release(self.journal, line.files)
        if line.build in self.built_here:
            self._discard(line.build, line.new_files)

    def _discard(self, token: str | None, new_files: list[str]) -> None:
        if self._delete(new_files) and token:
            shutil.rmtree(self.journal.build_folder(token), ignore_errors=True)

    def _delete(self, new_files: list[str]) -> bool:
        """Delete those that no snapshot references, and return whether that was all of them."""
        try:
            return not new_files or len(delete_unreferenced(self.catalog, new_files)) == len(new_files)
        except FillError as error:
            self.reporter.say(Advice("The files of a batch are left for {}. {}", Command("sweep"), error.advice))
            return False
