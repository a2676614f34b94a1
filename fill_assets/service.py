"""Carries out each command. The CLI, Dagster and Python all call this service, and hold no rule of their own."""

import tempfile
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import pyarrow as pa

from fill_assets import duck, executor, plugin
from fill_assets.advice import SEE_STATUS, Advice, Command, Option
from fill_assets.engine import retention
from fill_assets.engine.audit import auditor
from fill_assets.engine.build.staleness import Stale
from fill_assets.engine.commit import fill_writer, previewer
from fill_assets.engine.commit.fill_writer import MoreBatches, Selection
from fill_assets.engine.context import Context
from fill_assets.engine.prepare import checks, incremental, preparer, quiet
from fill_assets.engine.prepare.composite_source import CompositeSource
from fill_assets.engine.prepare.identity import AlreadyDone
from fill_assets.engine.reconcile import recovery
from fill_assets.engine.report import diff, explain, page, review
from fill_assets.engine.report.result import Audit, Commit, FillResult, Undo, place_of, result_of
from fill_assets.engine.sections import as_text
from fill_assets.engine.sources.function import checkpoint
from fill_assets.engine.sources.function.formula import DryRun, Functions
from fill_assets.engine.sources.function.settings import AnyFunction
from fill_assets.engine.sources.values import Source
from fill_assets.engine.undo import batch_undo, fill_undo, unproven
from fill_assets.engine.verdict import Verdict
from fill_assets.errors import Refused, UsageError
from fill_assets.reporter import counted
from fill_assets.request import (
    AuditOptions,
    BuildOptions,
    FromFile,
    PrepareOptions,
    PreviewOptions,
    ReadAndPrepareOptions,
    ReconcileOptions,
    Request,
    Resources,
    Results,
    Rows,
    RunOptions,
    UndoOptions,
    WriteOptions,
    only_of,
)
from fill_assets.state import audits, fills
from fill_assets.state.coverage import Coverage
from fill_assets.state.journal import Journal, all_batches
from fill_assets.state.receipt import Prepared, Receipt, all_prepared, require_current, whole_current
from fill_assets.state.states import Batch
from fill_assets.state.workdir import WorkDir
from fill_assets.storage.formats import Damaged
from fill_assets.workspace import Workspace

_MOST_PREPARES = 5
Batches = Sequence[tuple[Journal, Batch]]


@dataclass(frozen=True)
class Service(Workspace):
    functions: Mapping[str, AnyFunction] = field(default_factory=dict)
    """Those that a program hands over, by their assignments in the request. Any other is imported."""
    second_engine: duck.Opener = duck.plain
    verdicts: recovery.Verdicts = field(default_factory=dict)
    """Each check of a batch that this service has made, for a front end that shows them."""

    # The steps of a fill.

    def prepare(self, request: Request, options: PrepareOptions) -> FillResult:
        """Work out every change, and show it for review. With ReadAndPrepareOptions, the archive is read first."""
        context = self._context_to_prepare(request)
        with executor.running(options.memory, options.scheduler), self._unless_done(context) as done:
            if isinstance(options, ReadAndPrepareOptions):
                request = self._with_the_archive_read(context, request, options)
            self._prepare(context, request, options, Functions(self.functions))
        return done[0] if done else self._result(context, require_current(self.work).receipt)

    def write(self, options: WriteOptions, selection: Selection | None = None) -> FillResult:
        """Build, verify and commit the current prepare's batches."""
        context = self._context_of(whole_current(self.work))
        with executor.running(options.memory, options.scheduler):
            self._write(context, options, selection or Selection())
        return self._result(context)

    def preview(self, options: PreviewOptions) -> FillResult | None:
        """Commit the current prepare to a branch, or drop that branch."""
        if options.drop:
            previewer.drop(self._context_of(self._prepared(options.fill)), options.branch)
            return None
        context = self._context_of(whole_current(self.work))
        with executor.running(options.memory, options.scheduler):
            previewer.preview(context, options.branch, _to_write(options), Selection())
        return self._result(context)

    def run(self, request: Request, options: RunOptions) -> FillResult:
        """Prepare and write, and go on for the rows that other writers move meanwhile."""
        if result := self.if_quiet(request, options):
            return result
        context = self._context_to_prepare(request)
        if options.dry_run:
            return self._forecast(context, request, options)
        if plugin.is_for(request):  # Before the lock is asked for, which another table does not have.
            plugin.comments().require_its_table(context.catalog.load())
        if not options.build_only:
            context.policy.require_lock()  # First, so that its absence does not show only after a read of hours.
        if options.clear_failure:
            self.reconcile(options, context)
        with executor.running(options.memory, options.scheduler), self._unless_done(context) as done:
            first = self._prepare_and_write(context, self._with_the_archive_read(context, request, options), options)
        return done[0] if done else self._result(context, first)

    def if_quiet(self, request: Request, options: RunOptions) -> FillResult | None:
        """The result of a run, if nothing has changed since the named fill last ran.

        Whatever would be refused is left to the run itself.
        """
        if request.name is None or not quiet.is_plain_run(options):
            return None
        with suppress(Refused, UsageError):
            work = self.settings.work_as_named()
            covered = Coverage.load(work, request.name)
            if covered is None or covered.quiet_at is None or (options.audit and not covered.audited):
                return None
            settings = self._settings_or(covered.table, covered.catalog)
            catalog = self.catalog or plugin.catalog_of(settings, self.variables)
            policy = plugin.policy_of(work, catalog, plugin.is_for(request), self.variables)
            source = CompositeSource(Functions(self.functions, folder=options.module_dir))
            with executor.running(options.memory):
                if quiet.is_quiet(Context(work, catalog, self.reporter, policy), source, request, covered):
                    return self._nothing_to_do(work, quiet.NothingToDo(request.name, covered.cells_left))
        return None

    def _nothing_to_do(self, work: WorkDir, found: quiet.NothingToDo) -> FillResult:
        self.reporter.say(found.advice)
        return FillResult(
            workdir=place_of(work),
            name=found.name,
            outcome="nothing to fill",
            summary=str(found),
            cells_left=found.cells_left,
        )

    def _prepare_and_write(self, context: Context, request: Request, options: RunOptions) -> Receipt:
        """Return the first prepare's receipt, which counts all that was to be filled."""
        prepares: list[Prepared] = []
        to_write = _to_write(options).model_copy(update={"clear_failure": False})
        while True:
            try:
                follows = prepares[-1] if prepares else None
                prepares.append(self._prepare(context, request, options, Functions(self.functions), follows))
            except quiet.NothingToDo as idle:
                covered = Coverage.load(self.work, idle.name)
                if options.audit and covered and not covered.audited:
                    self._audit_what_is_new(context, idle.name)
                    replace(covered, audited=True).save(self.work, idle.name)
                raise
            selection = Selection(prepares[-1].receipt.prepare_id)
            try:
                if options.preview is None:
                    self._write(context, to_write, selection)
                elif prepares[-1].receipt.rows_to_fill:
                    previewer.preview(context, options.preview, to_write, selection)
                else:
                    previewer.drop(context, options.preview)  # Or it would go on showing an earlier fill.
                    self._finish()
                return prepares[0].receipt
            except Stale:
                if len(prepares) == _MOST_PREPARES:
                    raise
            self.reporter.say("Other writers changed the table's files. Preparing again.")
            options = options.model_copy(update={"results": Results.KEEP})  # The function is the very same object.

    def _forecast(self, context: Context, request: Request, options: RunOptions) -> FillResult:
        """A prepare whose functions saw only a sample is incomplete, so it is never left for a write to find."""
        dry_run = DryRun() if request.call else None
        with ExitStack() as stack:
            if dry_run:
                scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix="fill-"))
                context = replace(context, work=WorkDir.at(scratch))
            with executor.running(options.memory, options.scheduler), self._unless_done(context) as done:
                request = self._with_the_archive_read(context, request, options)
                made = self._prepare(context, request, options, Functions(self.functions, dry_run))
                with context.work.exclusive(context.work.fill):  # A write may follow.
                    fill_writer.as_the_fill_began(context.work, _to_write(options))
            result = done[0] if done else self._result(context, made.receipt)
            result.sections()  # While their files are there.
        if dry_run is None or done:
            return result
        rows = max([result.rows_to_fill, *(forecast.rows for forecast in dry_run.forecasts)])
        summary = f"About {counted(rows, 'row')} would be filled. Each function was called only for a sample."
        self.reporter.say("\n".join([summary, *map(str, dry_run.forecasts)]))
        return replace(result, rows_to_fill=rows, summary=summary, forecasts=tuple(dry_run.forecasts))

    def _with_the_archive_read(self, context: Context, request: Request, options: ReadAndPrepareOptions) -> Request:
        if not plugin.is_for(request):
            return request
        return plugin.comments().gather(context, self.settings, request, options, self.second_engine)

    def _prepare(
        self,
        context: Context,
        request: Request,
        options: PrepareOptions,
        functions: Functions,
        follows: Prepared | None = None,
    ) -> Prepared:
        functions = replace(functions, folder=options.module_dir)
        made = preparer.prepare(context, _source_for(context.work, request, functions), request, options, follows)
        receipt = made.receipt
        rows = counted(receipt.rows_to_fill, "row")
        self.reporter.say(f"Prepared {receipt.fill_name}: {rows} to fill in {receipt.table}.")
        to_build = options if isinstance(options, BuildOptions) else BuildOptions(scheduler=options.scheduler)
        shown = review.of_prepare(made, context.catalog.load(), to_build)
        self.reporter.say(as_text(shown.sections))
        if shown.traffic:
            self.reporter.say(shown.traffic)
        if not (drift := checks.no_drift(made)).passed:
            self.reporter.warn(drift.advice)
        return made

    def _write(self, context: Context, options: WriteOptions, selection: Selection) -> None:
        audits_too = options.audit and not options.build_only
        try:
            fill_writer.write(context, options, selection, self.verdicts)
        except MoreBatches:
            if audits_too:
                self._audit_what_is_new(context)
            raise
        except Stale:
            self._note_coverage(context, audited=False)
            raise
        if audits_too:
            self._audit_what_is_new(context)
        if not options.build_only:
            self._finish()
            self._note_coverage(context, audits_too)

    def _note_coverage(self, context: Context, audited: bool) -> None:
        """Record what a named fill has covered, for its next prepare."""
        prepared = require_current(self.work)
        last = prepared.receipt
        if last.request.name is None or plugin.is_for(last.request):
            return
        has_finished = fills.has_finished(self.work, last)
        quiet_at = incremental.quiet_at(prepared, context.catalog.recent()) if has_finished else None
        with suppress(Damaged):  # A pre-image may be elsewhere. The next run then only reads more.
            found = incremental.coverage_after(prepared)
            replace(found, quiet_at=quiet_at, audited=audited).save(self.work, last.fill_name)

    def _finish(self) -> None:
        """Mark a fill that is wholly written. It comes last, so that a command that is cut short before is resumed."""
        last = require_current(self.work).receipt
        if fills.has_finished(self.work, last):
            self.reporter.say("No batch is left to write.")
        elif not fills.rows_left(last, Journal(self.work, last.prepare_id).batches().values()):
            self.reporter.say(f"Finished {last.fill_name}.")
            fills.mark_finished(self.work, last)
            checkpoint.discard(self.work, last.table_uuid, last.request_digest)

    @contextmanager
    def _unless_done(self, context: Context) -> Iterator[list[FillResult]]:
        """A finished fill that is asked for again under its name ends the block well, with its result in the list."""
        results: list[FillResult] = []
        try:
            yield results
        except quiet.NothingToDo as idle:
            results.append(self._nothing_to_do(context.work, idle))
        except AlreadyDone as done:
            self.reporter.say(done.advice)
            if known := [fill for fill in fills.all_fills(context.work) if fill.name == done.name]:
                results.append(result_of(context.work, known[0], context.catalog.load()))
            else:
                place = place_of(context.work)
                results.append(FillResult(workdir=place, name=done.name, outcome="written", summary=str(done)))

    def _result(self, context: Context, first: Receipt | None = None) -> FillResult:
        return result_of(context.work, fills.named(context.work, None), context.catalog.recent(), first)

    def reconcile(self, options: ReconcileOptions, context: Context | None = None) -> None:
        """Journal what the table's history shows of every open batch. Nothing is committed."""
        context = context or self._context_of(self._prepared(prepare_id=options.prepare))
        with self.work.exclusive(self.work.fill):
            clear = fill_writer.failures_to_clear(options)
            self.verdicts.update(recovery.reconcile_all(self.work, context.catalog.load(), self.reporter, clear=clear))

    # After a fill.

    def audit(self, options: AuditOptions, only: Batches | None = None) -> Audit:
        """Prove every committed batch from its table's own history, or raise."""
        if options.prepare and not Journal(self.work, options.prepare).path.exists():
            raise Refused(f"There is no journal of a prepare {options.prepare} here.", SEE_STATUS)
        if only is None:
            only = (
                fills.named(self.work, options.fill).batches(self.work, None)
                if options.fill
                else all_batches(self.work)
            )
        audited: list[tuple[Commit, Verdict]] = []
        for batches in self._by_table([pair for pair in only if options.prepare in (None, pair[0].prepare_id)]):
            audited += self._audit_table(batches, options)
        if not audited:
            raise Refused(
                "The audit proved nothing: no batch of this work directory stands committed in "
                f"{self.table(options.fill).name}. A batch that was undone is not audited.",
                Advice("Check the work directory and the table, or run {} first.", Command("write")),
            )
        _require_passed([verdict for _, verdict in audited])
        self.reporter.say(f"Audited {counted(len(audited), 'committed batch')}.")
        return Audit([commit for commit, _ in audited], [verdict.found for _, verdict in audited])

    def _by_table(self, batches: Batches) -> list[Batches]:
        """The committed batches of each table, or of the one table that is named."""
        named = (self.settings.catalog, self.catalog.table if self.catalog else self.settings.table)
        places = {key: (made.receipt.catalog, made.receipt.table) for key, made in all_prepared(self.work).items()}
        tables = defaultdict(list)
        for journal, batch in batches:
            place = places.get(journal.prepare_id, (None, None))
            if batch.commit and all(None in pair or pair[0] == pair[1] for pair in zip(named, place, strict=True)):
                tables[place, batch.last.table_uuid].append((journal, batch))
        return list(tables.values())

    def _audit_table(self, batches: Batches, options: Resources) -> list[tuple[Commit, Verdict]]:
        try:
            context = Context(
                self.work, self._catalog_of(self._prepared(prepare_id=batches[0][0].prepare_id)), self.reporter
            )
            context.catalog.load()
        except Refused as error:
            self.reporter.say(error.advice)
            verdict = auditor.unproven("its table cannot be loaded", error.advice)
            return [(Commit.of(journal, batch.last), verdict) for journal, batch in batches]
        with executor.running(options.memory, options.scheduler):
            return self._audit(context, batches)

    def _audit_what_is_new(self, context: Context, name: str | None = None) -> None:
        """A fill's batches that no audit has covered. One that cannot be audited is only a warning."""
        batches = fills.named(self.work, name).batches(self.work, context.catalog.load())
        audited = {key: audits.audited(self.work, key) for key in {journal.prepare_id for journal, _ in batches}}
        new = [
            (journal, batch)
            for journal, batch in batches
            if batch.can_be_undone and batch.last.snapshot_after not in audited[journal.prepare_id]
        ]
        _require_passed([verdict for _, verdict in self._audit(context, new) if verdict.conclusive])

    def _audit(self, context: Context, batches: Batches) -> list[tuple[Commit, Verdict]]:
        """A batch that was rolled back counts only if no later prepare has taken its place."""
        state, found = context.catalog.recent(), []
        latest = [key for key, made in all_prepared(self.work).items() if made.receipt.table_uuid == state.uuid][-1:]
        chosen = {(journal.prepare_id, batch.number) for journal, batch in batches}
        for journal, batch, verdict in auditor.audit(self.work, state, chosen, self.second_engine):
            self.reporter.say(Advice("Batch {} of {}: {}", batch.number, fills.name_of(journal), verdict.advice))
            self.verdicts.setdefault((journal.prepare_id, batch.number), []).append(verdict)
            if batch.rolled_back != "commit" or journal.prepare_id in latest:
                found.append((Commit.of(journal, batch.commit or batch.last), verdict))
        return found

    def undo(self, options: UndoOptions) -> Undo:
        """Take a fill back, or one batch, as new commits."""
        if bool(options.fill) == (options.batch is not None) or (options.fill and options.prepare):
            names = [fill.name for fill in fills.all_fills(self.work)]
            raise UsageError(
                Advice("Name what to undo with either {} or {}.", Option("fill"), Option("batch")),
                f"The latest fill is {names[-1]}." if names else "",
                Advice("{} lists the fills.", Command("history")),
            )
        context, undone = self._context_to_undo(options), []
        with executor.running(options.memory, options.scheduler):
            for journal, batch in _undone(context, options):
                self.reporter.say(batch_undo.describe(journal, batch))
                undone.append((journal, batch))
        if not undone:
            since = f" from {options.since.isoformat()} on" if options.since else ""
            self.reporter.say(f"No batch of {options.fill}{since} is in the table, so there is nothing to undo.")
        commits = [Commit.of(journal, batch.last) for journal, batch in undone]
        return Undo(
            commits,
            rows_restored=sum(commit.rows_changed for commit in commits),
            rows_skipped=sum(batch.last.skipped or 0 for _, batch in undone),
            skipped_files=[
                unproven.list_path(journal, batch.number) for journal, batch in undone if batch.last.skipped
            ],
        )

    def _context_to_undo(self, options: UndoOptions) -> Context:
        """A batch that is named by its number alone may be of any prepare, so the strictest policy holds."""
        context, prepares = self._context_of(self._prepared(options.fill, options.prepare)), all_prepared(self.work)
        for journal, batch in all_batches(self.work):
            if batch.number == options.batch and batch.can_be_undone and not options.prepare:
                own = prepares.get(journal.prepare_id)
                is_of_the_table = own is None or own.receipt.table == context.catalog.table
                if is_of_the_table and (of_the_batch := self._context_of(own)).policy.needs_lock:
                    return of_the_batch
        return context

    def forget(self, name: str) -> None:
        """Delete every cell value that the work directory holds of a fill."""
        retention.forget(self.work, name, lambda: self._context_of(self._prepared(name)), self.reporter)
        self.reporter.say(
            f"Forgot {name}. The table's old snapshots still hold what it replaced, until they are expired."
        )

    def sweep(self, older_than_days: float, delete: bool) -> dict[str, int]:
        """The sizes of the files that a crash orphaned, in the table that is named or else in the current fill's."""
        is_named = bool(self.settings.catalog or self.settings.table)
        catalog = self._catalog_of(None if is_named else self._prepared())
        return retention.sweep(self.work, catalog, older_than_days, delete, self.reporter)

    # Views. None of them changes the table or the fill.

    def result(self, name: str | None = None) -> FillResult:
        fill, state = fills.named(self.work, name), self.table(name)
        return result_of(self.work, fill, state)

    def diff(
        self, rows: Rows, columns: Sequence[str], name: str | None, out: Path | None = None
    ) -> tuple[pa.Schema, Iterator[pa.Table]]:
        """`out` is where the caller will save it."""
        prepared = fills.with_files(fills.named(self.work, name))
        source = prepared.receipt.request.source
        if out and isinstance(source, FromFile) and out.resolve().is_relative_to(source.path):
            raise UsageError(f"{out} would overwrite or add to the fill's source. Name another file.")
        return diff.diff(prepared, rows, columns, lambda: self.table(name))

    def report(self, name: str | None = None) -> Path:
        """Write the page on which a person reviews a fill."""
        if plugin.is_for(fills.named(self.work, name).last.receipt.request):
            return page.write_report(self.work, self.table(name), *plugin.comments().report_parts(self.work), name=name)
        return page.write_report(self.work, self.table(name), name=name)

    def explain(self, keys: Sequence[str], name: str | None = None) -> str:
        """`keys` holds one key, or several one after another."""
        prepared = fills.with_files(fills.named(self.work, name))
        last = prepared.receipt
        source = _source_for(self.work, last.request, Functions(unused=True), last)
        unreadable = plugin.comments().unreadable_for if plugin.is_for(last.request) else lambda work, key: []
        return explain.as_told(prepared, self.table(name), source, keys, unreadable)


def _source_for(work: WorkDir, request: Request, functions: Functions, as_of: Receipt | None = None) -> Source:
    """With `as_of`, tables are read at the snapshots that this prepare read."""
    if plugin.is_for(request):
        return plugin.comments().source(work)
    return (
        CompositeSource(functions, as_of.reads_snapshot, as_of.reads_snapshots) if as_of else CompositeSource(functions)
    )


def _to_write(options: BuildOptions) -> WriteOptions:
    return WriteOptions.of(only_of(WriteOptions, dict(options)))


def _undone(context: Context, options: UndoOptions) -> Iterator[tuple[Journal, Batch]]:
    if options.fill:
        yield from fill_undo.undo_fill(context, options.fill, options)
    elif options.expected_snapshot is None:
        raise UsageError(Advice("Give the table's current snapshot id as {}.", Option("expected-snapshot")), SEE_STATUS)
    else:
        yield batch_undo.undo_batch(context, options.batch or 0, options.expected_snapshot, options)


def _require_passed(verdicts: list[Verdict]) -> None:
    failed = [verdict for verdict in verdicts if not verdict.passed]
    if failed:
        wrong = sum(verdict.conclusive for verdict in failed)
        counts = f"Of {counted(len(verdicts), 'batch')}, {wrong} failed and {len(failed) - wrong} could not be checked."
        raise Refused(counts, failed[0].advice)
