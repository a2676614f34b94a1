"""Prepare, start to end: read one snapshot and the copies, and put the result in `fill/`."""

import secrets
from collections import Counter
from collections.abc import Iterator
from dataclasses import fields, replace
from functools import partial
from pathlib import Path
from typing import Any

from fill_assets.advice import Advice, Option
from fill_assets.engine.context import Context
from fill_assets.engine.prepare import checks, identity, repetition, rows_left, rules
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
from fill_assets.request import PrepareOptions, Request, Results
from fill_assets.state import receipt
from fill_assets.state.fills import Fill
from fill_assets.state.receipt import START_ANEW, LastAsked, Prepared, Receipt
from fill_assets.state.workdir import scratch_folder
from fill_assets.storage.files import now, sha256_of

_MOST_ROWS_OF_A_FILE = 2**32 - 1


def prepare(context: Context, source: Source, request: Request, options: PrepareOptions) -> Prepared:
    """Work out every change of a request, and make that the current prepare.

    A fill that is not idempotent and has begun is never worked out again. It is resumed from its own plan.
    """
    work, catalog, reporter = context.work, context.catalog, context.reporter
    with work.exclusive(work.fill), scratch_folder(work.fill / "work") as scratch:
        LastAsked(ended=False).save(work)
        state = catalog.load()
        state.require_writable()
        reconcile_all(work, state, reporter)
        require_no_committed_failure(work, state)
        values = source.open(state, request, scratch)
        catalog.require_fillable()
        context.policy.require_allowed()
        asked = identity.Asked.of(state, values, request, options.again)
        prepared = _Preparer(context, state, asked, options.results, scratch).prepare(values)
        LastAsked(ended=True).save(work)
        return prepared


class _Preparer:
    def __init__(
        self, context: Context, state: TableState, asked: identity.Asked, results: Results | None, scratch: Path
    ) -> None:
        self.work, self.reporter, self.catalog = context.work, context.reporter, context.catalog
        self.state, self.asked, self.request = state, asked, asked.request
        self.results, self.scratch = results, scratch

    def prepare(self, values: Values) -> Prepared:
        work, state, asked = self.work, self.state, self.asked
        standing = repetition.standing_in(work, state, values.spec)
        if begun := repetition.resumable(work, state, standing, asked):
            return self._resume(begun, values)
        repetition.require_not_done(standing, asked)
        identity.require_free(work, state, asked)
        fill = identity.fill_for(work, state, asked, values.profile or values.spec.columns[0])
        adds_up = repetition.is_surely_not_idempotent(values, self.request) or repetition.is_repeated(standing, asked)
        if adds_up and not asked.again:
            repetition.require_first(work, standing, values.spec)
        table = self._rows_in_scope(values)
        is_begun = fill.is_being_written(work) or self._is_overtaken(fill, values)
        owner = checkpoint.Owner(state.uuid, asked.digest, is_begun)
        with checkpoint.used(work, values, owner, self.results):
            gathered = gather(table, values, Scratch(self.scratch), self.reporter)
            if not (gathered.idempotent or asked.again):
                repetition.require_first(work, standing, values.spec)
            if self.request.scope.is_narrowed and not gathered.counts["catalog_rows"] and not fill.batches(work, None):
                raise Refused(f"The scope matches no row: none has {self.request.scope}. Check its spelling.")
            result = self._decide(fill, table, values, gathered)
            return self._publish(replace(result, repeatable=gathered.idempotent and not adds_up))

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

    def _decide(self, fill: Fill, table: TableRows, values: Values, gathered: Gathered) -> Receipt:
        """Apply the rules to the candidates, and write the prepare's files in the scratch folder."""
        state, spec = self.state, values.spec

        def decisions() -> Iterator[rules.Decision]:
            decide = partial(rules.decide, values=values, schema=table.state.arrow_schema, existing=table.existing)
            with self.reporter.progress("decide", len(gathered.ranges), "ranges of rows") as advance:
                for decision in in_order(lambda load: decide(load()), gathered.ranges):
                    yield decision
                    advance(1)

        counts = write_outputs(decisions(), table, values, gathered.duplicate_keys, self.scratch)
        sha256 = sha256_of(self.scratch / receipt.FILL)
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
            **_counts(gathered.counts, counts, spec.columns),
        )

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
