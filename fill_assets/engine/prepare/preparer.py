"""Prepare, start to end: read one snapshot and the copies, and put the result in `fill/`."""

import secrets
from collections import Counter
from collections.abc import Iterator, Set
from contextlib import suppress
from dataclasses import fields, replace
from functools import partial
from pathlib import Path
from typing import Any

from fill_assets.advice import Advice, Option
from fill_assets.engine.context import Context
from fill_assets.engine.prepare import (
    basis,
    checks,
    deleted_in_scope,
    identity,
    incremental,
    quiet,
    repetition,
    rows_left,
    rules,
)
from fill_assets.engine.prepare.gather import Gathered, gather
from fill_assets.engine.prepare.outputs import write_outputs
from fill_assets.engine.prepare.table_rows import TableRows
from fill_assets.engine.reconcile.recovery import abandon_built, reconcile_all, require_no_committed_failure
from fill_assets.engine.sources.function import checkpoint
from fill_assets.engine.sources.values import Source, Values
from fill_assets.engine.spool import Scratch
from fill_assets.errors import Refused
from fill_assets.executor import in_order
from fill_assets.iceberg.table_state import TableState
from fill_assets.reporter import counted
from fill_assets.request import BuildOptions, FromArchive, Mode, PrepareOptions, Request, Results
from fill_assets.state import fills, receipt
from fill_assets.state.coverage import Coverage
from fill_assets.state.fills import Fill
from fill_assets.state.receipt import START_ANEW, LastAsked, Prepared, Receipt
from fill_assets.state.workdir import scratch_folder
from fill_assets.storage.files import now, sha256_of
from fill_assets.storage.formats import Damaged

_MOST_ROWS_OF_A_FILE = 2**32 - 1


def prepare(
    context: Context, source: Source, request: Request, options: PrepareOptions, follows: Prepared | None = None
) -> Prepared:
    """Work out every change of a request, and make that the current prepare.

    A fill that is not idempotent and has begun is never worked out again. It is resumed from its own plan.
    A run of a named fill that finds nothing new stores no prepare, and raises NothingToDo.
    A prepare that `follows` one of the same run reads only the rows which that one has not covered.
    """
    work, catalog, reporter = context.work, context.catalog, context.reporter
    with work.exclusive(work.fill), scratch_folder(work.fill / "work") as scratch:
        asked_before = LastAsked.load(work)
        LastAsked(ended=False, table=catalog.table).save(work)
        state = catalog.load()
        state.require_writable()
        reconcile_all(work, state, reporter)
        require_no_committed_failure(work, state)
        values = source.open(state, request, scratch)
        catalog.require_fillable()
        context.policy.require_allowed()
        asked = identity.Asked.of(state, values, request, options.again)
        try:
            prepared = _Preparer(context, state, asked, options, scratch).prepare(values, follows)
        except quiet.NothingToDo:
            asked_before.save(work)
            raise
        LastAsked(ended=True).save(work)
        return prepared


class _Preparer:
    def __init__(
        self, context: Context, state: TableState, asked: identity.Asked, options: PrepareOptions, scratch: Path
    ) -> None:
        self.work, self.reporter, self.catalog = context.work, context.reporter, context.catalog
        self.state, self.asked, self.request = state, asked, asked.request
        self.options, self.results, self.scratch = options, options.results, scratch
        self.is_job = asked.name is not None and not isinstance(self.request.source, FromArchive)
        self.may_be_idle = self.is_job and quiet.is_plain_run(options)

    def prepare(self, values: Values, follows: Prepared | None) -> Prepared:
        work, state, asked = self.work, self.state, self.asked
        standing = repetition.standing_in(work, state, values.spec)
        if begun := repetition.resumable(work, state, standing, asked):
            return self._resume(begun, values)
        try:
            repetition.require_not_done(standing, asked)
            identity.require_free(work, state, asked)
        except identity.AlreadyDone as done:
            repetition.require_no_new_nulls(work, state, values, done.name)
            if self.options.recurring:
                repetition.require_no_new_rows(work, state, values, done.name)
            raise
        fill = identity.fill_for(work, state, asked, values.profile or values.spec.columns[0])
        adds_up = repetition.is_surely_not_idempotent(values, self.request) or repetition.is_repeated(standing, asked)
        if adds_up and not asked.again:
            repetition.require_first(work, standing, values.spec)
        earlier = Coverage.load(work, fill.name) if self.is_job else None
        has_run = self.is_job and (fill.finished or bool(fill.batches(work, None)))
        if self.may_be_idle and (earlier or has_run) and not state.data_files:
            raise quiet.NothingToDo(fill.name)
        digest, still_holds = self._basis(values, earlier)
        if follows and not self.is_job and (earlier := self._coverage_of(follows, fill)):
            still_holds = True
        if earlier and self.results == Results.DISCARD:  # If this run is cut short, the next must be a full one too.
            replace(earlier, basis=None, files={}, quiet_at=None).save(work, fill.name)
        covered = self._covered_files(fill.name, earlier) if earlier and still_holds else {}
        table = self._rows_in_scope(values)
        table = table.reading(covered | incremental.without_nulls(table, values, samples_drift=not covered))
        values = replace(values, may_match_nothing=has_run or still_holds)
        is_begun = fill.is_being_written(work) or self._is_overtaken(fill, values)
        owner = checkpoint.Owner(state.uuid, asked.digest, is_begun)
        with checkpoint.used(work, values, owner, self.results):
            gathered = gather(table, values, Scratch(self.scratch), self.reporter)
            if not (gathered.idempotent or asked.again):
                repetition.require_first(work, standing, values.spec)
            hiding = deleted_in_scope.files_hiding(table, values, self.scratch)
            if not (gathered.counts["catalog_rows"] or hiding or earlier or fill.batches(work, None)):
                self._require_a_row_in_scope(table)
            result = self._decide(fill, table, values, gathered, hiding)
            if hiding and not (result.erased or self._may_leave_old_values):
                raise deleted_in_scope.out_of_reach(state, hiding)
            is_idempotent = gathered.idempotent and not adds_up
            result = replace(
                result,
                repeatable=is_idempotent,
                basis=digest if is_idempotent else None,
                since=earlier.snapshot if earlier and covered else None,
            )
            if not self._is_idle(fill, made := Prepared(result, self.scratch, work), earlier):
                self._say_what_a_stream_does(fill, result)
                return self._publish(result)
        checkpoint.discard(work, state.uuid, asked.digest)
        found = incremental.coverage_after(made)
        is_audited = not fill.prepares or bool(earlier and earlier.audited)
        replace(found, quiet_at=incremental.quiet_at(made, state), audited=is_audited).save(work, fill.name)
        raise quiet.NothingToDo(fill.name, found.cells_left)

    @property
    def _may_leave_old_values(self) -> bool:
        return isinstance(self.options, BuildOptions) and self.options.mode == Mode.MERGE_ON_READ

    def _basis(self, values: Values, earlier: Coverage | None) -> tuple[str | None, bool]:
        """This run's basis, if it has one, and whether the earlier run's coverage still holds."""
        if not self.is_job:
            return None, False
        reason = basis.why_unsteady(self.state, values, self.request)
        digest = None if reason else basis.digest_of(self.state, values, self.asked)
        if earlier is None:
            return digest, False
        if reason is None and digest != earlier.basis:
            reason = "the flags, the source, a function or the table's schema has changed"
        if reason is None and self.results == Results.DISCARD:
            reason = "the earlier results are to be discarded"
        if reason:
            self.reporter.say(f"This is a full run, since {reason}.")
        return digest, reason is None

    def _coverage_of(self, earlier: Prepared, fill: Fill) -> Coverage | None:
        """What the same run has done stays done, even if the source has changed since, as if nobody had overtaken it.

        A job cannot go by this, since it records all its rows as covered for the source that it read last.
        """
        is_sequel = fill.prepare_ids[-1:] == [earlier.receipt.prepare_id] and earlier.receipt.is_idempotent
        if not is_sequel or not checks.same_table(earlier.receipt, self.state).passed:
            return None
        if isinstance(self.request.source, FromArchive):  # Its receipts count the whole scope, for the runbook.
            return None
        with suppress(Damaged):  # A pre-image may be elsewhere.
            return incremental.coverage_after(earlier, in_the_same_run=True)
        return None

    def _covered_files(self, name: str, earlier: Coverage) -> incremental.Positions:
        covered, total = incremental.rows_to_read(self.state, earlier), len(self.state.data_files)
        if covered:
            new = counted(total - len(covered), "data file")
            self.reporter.say(f"Carrying on {name}: {new} of {total:,} came since its last run.")
        else:
            self.reporter.say("This is a full run, since the history shows none of the table's files to be covered.")
        return covered

    def _require_a_row_in_scope(self, table: TableRows) -> None:
        """A job's filter may be for rows that are yet to come."""
        whole = table.reading({})
        if not self.request.scope.is_narrowed or (table.only and any(map(whole.has_rows_in, whole.in_reach))):
            return
        problem = f"The scope matches no row: none has {self.request.scope}. Check its spelling."
        if not self.may_be_idle:
            raise Refused(problem)
        self.reporter.warn(problem)

    def _is_idle(self, fill: Fill, made: Prepared, earlier: Coverage | None) -> bool:
        """The prepare changes nothing, and has nothing to tell that the fill's last one has not."""
        result = made.receipt
        if not self.may_be_idle or result.rows_to_fill or result.added or not result.is_idempotent:
            return False
        accepts_drift = isinstance(self.options, BuildOptions) and self.options.accept_drift
        if not (accepts_drift or checks.no_drift(made).passed):
            return False
        if fill.prepares and (not fill.finished or fills.taken_back_since(self.work, self.state, fill.last)):
            return False
        if earlier is None:
            return not fill.prepares and not incremental.listings_digest(made)
        return incremental.listings_digest(made) == earlier.listings

    def _is_overtaken(self, fill: Fill, values: Values) -> bool:
        """Other writers replaced files of a function's last prepare before any of it could be written."""
        calls_a_function = any(formula.is_costly for formula in values.formulas.values())
        if not (calls_a_function and fill.prepares and fill.last.has(receipt.FILES)):
            return False
        try:
            return not checks.snapshot_usable(fill.last, {}, self.state).passed
        except Refused:  # Its files are damaged, which this prepare mends.
            return False

    def _resume(self, fill: Fill, values: Values) -> Prepared:
        """Go on with its last prepare while that can be written, and then with the rows that other writers moved."""
        last = fill.last
        if not all(last.has(name) for name in (receipt.FILL, receipt.FILES)):
            raise Refused(f"The plan of the fill {fill.name} is no longer in {self.work.location}.", START_ANEW)
        self._require_same_functions(fill, values)
        if rows_left.can_be_written(last, self.state):
            self.reporter.say(f"Resuming {fill.name}: a new prepare would change its cells a second time.")
            if not last.is_current:
                abandon_built(self.work, self.state.uuid)
                receipt.make_current(last)
            return last
        self.reporter.say(f"Resuming {fill.name}, for the rows that other writers have moved.")
        planned = rows_left.as_source(last, self.state, values.spec)
        table = replace(self._rows_in_scope(planned), skipped=rows_left.files_without_any(last, self.state))
        result = self._decide(fill, table, planned, gather(table, planned, Scratch(self.scratch), self.reporter))
        if any(rows_left.shared_keys(Prepared(result, self.scratch, self.work)).values()):
            raise rows_left.without_a_unique_key(fill.name)
        return self._publish(rows_left.continuing(last, result, self.scratch))

    def _require_same_functions(self, fill: Fill, values: Values) -> None:
        """The plan holds the results of a function as it was when the fill began."""
        if self.results == Results.DISCARD:
            raise Refused(f"The fill {fill.name} has already written some of its results.", START_ANEW)
        owner = checkpoint.Owner(self.state.uuid, self.asked.digest, write_begun=True)
        with checkpoint.used(self.work, values, owner, self.results):
            pass

    def _rows_in_scope(self, values: Values) -> TableRows:
        spec, state = values.spec, self.state
        table = TableRows(spec.view(state), spec.where, spec.filter)
        if state.snapshot_id is None or not table.starts[-1]:
            raise Refused(f"{state.name} has 0 rows.", Advice("Check {}.", Option("table")))
        largest = max(table.files, key=lambda file: file.record_count)
        if largest.record_count > _MOST_ROWS_OF_A_FILE:
            raise Refused(f"{largest.file_path} has more than {_MOST_ROWS_OF_A_FILE:,} rows. Split it by a compaction.")
        return table

    def _decide(
        self, fill: Fill, table: TableRows, values: Values, gathered: Gathered, hiding: Set[str] = frozenset()
    ) -> Receipt:
        """Apply the rules to the candidates, and write the prepare's files in the scratch folder."""
        state, spec = self.state, values.spec

        def decisions() -> Iterator[rules.Decision]:
            decide = partial(rules.decide, values=values, schema=table.state.arrow_schema, existing=table.existing)
            with self.reporter.progress("decide", len(gathered.ranges), "ranges of rows") as advance:
                for decision in in_order(lambda load: decide(load()), gathered.ranges):
                    yield decision
                    advance(1)

        counts = write_outputs(decisions(), table, values, gathered.duplicate_keys, hiding, self.scratch)
        sha256 = sha256_of(self.scratch / receipt.FILL)
        totals = _counts(gathered.counts, counts, spec.columns)
        totals["duplicate_ids"] += counts["duplicate_ids", ""]
        if table.rows_not_read:
            totals["catalog_rows"] += 0 if self.request.scope.is_narrowed else table.rows_not_read
            totals["values_unmatched"] = None if values.source_rows else 0
        calls = [name for name, formula in values.formulas.items() if formula.is_costly]
        has_skipped_rows = any(counts["refused_wrong_type_by_column", name] for name in calls)
        return Receipt(
            prepare_id=f"{state.snapshot_id}-{sha256[:12]}-{secrets.token_hex(4)}",
            fill_sha256=sha256,
            table=state.name,
            table_uuid=state.uuid,
            schema_id=state.schema.schema_id,
            snapshot=state.snapshot_id or 0,
            scope=self.request.scope.key,
            reads=values.name,
            reads_sha256=values.sha256,
            profile=values.profile,
            columns=list(spec.columns),
            table_rows=state.row_count,
            files=len(table.files),
            prepared_at=now(),
            shape=values.shape,
            key=spec.key,
            version=spec.version,
            overwrite=spec.overwrite,
            where=spec.where,
            filter=spec.filter,
            fields=spec.fields,
            added=spec.added,
            planned_schema=spec.planned_schema,
            formula_reads={name: list(f.reads) for name, f in values.formulas.items() if f.reads},
            reads_snapshot=values.snapshot,
            reads_snapshots=dict(values.snapshots),
            request=self.request,
            catalog=self.catalog.label,
            default_mode=values.default_mode,
            fill=fill.name,
            started_at=fill.started_at,
            request_digest=self.asked.digest,
            reading=self.asked.reading,
            formula_digests=self.asked.formula_digests,
            again=self.asked.again,
            rows_not_read=table.rows_not_read,
            tries_again=has_skipped_rows or (values.calls_on_own_results and totals["rows_to_fill"] > 0),
            **totals,
        )

    def _say_what_a_stream_does(self, fill: Fill, result: Receipt) -> None:
        """A fill that has begun has been told."""
        if not (result.rows_to_fill and self.state.deletes.has_upserts) or fill.batches(self.work, None):
            return
        if result.erased:
            way = Advice("Erase the values at the stream's source too.")
        elif not result.is_idempotent:
            way = Advice("This fill cannot be repeated, so change the values at the stream's source too.")
        elif self.is_job:
            way = Advice("To keep the column filled, run this command on a schedule.")
        else:
            way = Advice("To keep the column filled, give the fill a {}, and run it on a schedule.", Option("name"))
        cause = f"A stream upserts into {self.state.name}, and its next upsert of a row replaces the filled cell."
        self.reporter.say(Advice("{} {}", cause, way))

    def _publish(self, result: Receipt) -> Prepared:
        if result.rows_to_fill and (limit := result.limit_of_undo(self.state)):
            self.reporter.say(limit)
        abandon_built(self.work, self.state.uuid)
        receipt.make_current(prepared := receipt.store(self.work, self.scratch, result))
        return prepared


def _counts(of_rows: Counter[str], of_cells: Counter[tuple[str, str]], columns: tuple[str, ...]) -> dict[str, Any]:
    totals = ("catalog_rows", "unread", "other_version_only", "duplicate_ids", "null_keys", "values_unmatched")
    by_column = [field.name for field in fields(Receipt) if field.name.endswith("_by_column")]
    return (
        {name: of_rows[name] for name in totals}
        | {name: of_cells[name, ""] for name in ("rows_to_fill", "held_rows_sampled")}
        | {name: {column: of_cells[name, column] for column in columns if of_cells[name, column]} for name in by_column}
    )
