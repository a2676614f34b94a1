"""Prepare, start to end: read one snapshot and the copies, and put the result in `fill/`."""

import os
import secrets
import shutil
from collections import Counter
from collections.abc import Iterator
from dataclasses import fields
from pathlib import Path
from typing import Any

from fill_assets.advice import Advice, Option
from fill_assets.engine.journal.journal import Journal
from fill_assets.engine.journal.recovery import abandon_built, require_no_committed_failure, settle_all
from fill_assets.engine.policy import Policy
from fill_assets.engine.prepare import fills, receipt, repetition, rules
from fill_assets.engine.prepare.gather import gather
from fill_assets.engine.prepare.outputs import write_outputs
from fill_assets.engine.prepare.receipt import Prepared, Receipt
from fill_assets.engine.prepare.spill import Scratch
from fill_assets.engine.prepare.table_rows import TableRows
from fill_assets.engine.sources import checkpoint
from fill_assets.engine.sources.values import Source
from fill_assets.engine.spec import Request
from fill_assets.errors import Refused
from fill_assets.lake.catalog.client import Catalog
from fill_assets.lake.files import encode_record, now, sha256_of, sync, write_bytes, write_record
from fill_assets.lake.reporter import Reporter
from fill_assets.lake.workdir import WorkDir, scratch_folder
from fill_assets.lake.workers import in_order

_MOST_ROWS_OF_A_FILE = 2**32 - 1


def prepare(
    work: WorkDir,
    catalog: Catalog,
    policy: Policy,
    source: Source,
    request: Request,
    reporter: Reporter,
    *,
    again: bool = False,
    resume: bool = False,
    scheduler: str | None = None,
) -> Prepared:
    """A request that is not repeatable, and is begun but not finished, gets no new prepare without `again`.

    A caller that goes on to write asks to `resume`, and is handed the begun prepare in place of that refusal.
    """
    with work.exclusive(work.fill), scratch_folder(work.fill / "work") as scratch, catalog.on_cluster(scheduler):
        state = catalog.load()
        state.require_writable()
        settle_all(work, state, reporter)
        require_no_committed_failure(work, state)
        values = source.open(state, request, scratch)
        catalog.require_fillable()
        policy.require_allowed(values.needs_lock)
        digest, reading = fills.request_digest(state.uuid, values), fills.reading_digest(values, request)
        if request.name is not None:
            fills.require_free(work, state, digest + reading, request.name)
            if repetition.has_finished_elsewhere(work, state, digest, request.name):
                raise fills.AlreadyDone(request.name)
        if begun := repetition.last_begun(work, state, values, digest):
            if resume and begun.here and begun.can_be_resumed(again, reading, request.name):
                reporter.say(f"Resuming {begun.fill}: a new prepare would change its cells a second time.")
                return _reopened(work, state.uuid, scratch, begun.here)
            if begun.finished:
                reporter.warn(repetition.warning(begun.fill))
            elif not again:
                raise begun.refusal()
        fill = fills.fill_for(work, state, digest + reading, request.name, values.profile or values.spec.columns[0])
        spec = values.spec
        table = TableRows(spec.view(state), spec.where, spec.filter)
        if state.snapshot_id is None or not table.starts[-1]:
            raise Refused(f"{state.name} has 0 rows.", Advice("Check {}.", Option("table")))
        if (largest := max(table.files, key=lambda file: file.record_count)).record_count > _MOST_ROWS_OF_A_FILE:
            raise Refused(f"{largest.file_path} has more than {_MOST_ROWS_OF_A_FILE:,} rows. Split it by a compaction.")

        write_begun = bool(fill.batches(work, None))
        with checkpoint.used(
            work, values, checkpoint.Owner(state.uuid, digest, fill.name, write_begun), request.results
        ):
            gathered = gather(table, values, Scratch(scratch), reporter)
        for warning in values.warnings:
            reporter.warn(warning)
        if request.scope.is_narrowed and not gathered.counts["catalog_rows"]:
            raise Refused(f"The scope matches no row: none has {request.scope}. Check its spelling.")

        def decisions() -> Iterator[rules.Decision]:
            with reporter.progress("decide", len(gathered.ranges), "ranges of rows") as advance:
                for decision in in_order(
                    lambda load: rules.decide(load(), values, table.state.arrow_schema, table.held), gathered.ranges
                ):
                    yield decision
                    advance(1)

        counts = write_outputs(decisions(), table, values, gathered.sharing, scratch)
        sha256 = sha256_of(scratch / receipt.FILL)
        result = Receipt(
            prepare_id=f"{state.snapshot_id}-{sha256[:12]}-{secrets.token_hex(4)}",
            fill_sha256=sha256,
            table=state.name,
            table_uuid=state.uuid,
            schema_id=state.schema.schema_id,
            snapshot=state.snapshot_id,
            scope=request.scope.key,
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
            flags=request.flags,
            catalog=catalog.label,
            needs_lock=values.needs_lock,
            fill=fill.name,
            started_at=fill.started_at,
            request=digest,
            reading=reading,
            repeatable=gathered.repeatable and not (values.is_own and spec.overwrite),
            again=again,
            repeats=begun.fill if begun and begun.finished else None,
            **_counts(gathered.counts, counts, spec.columns),
        )
        if result.rows_to_fill and (limit := result.limit_of_undo):
            reporter.say(limit)
        abandon_built(work, state.uuid)
        return _publish(work, scratch, result)


def _counts(of_rows: Counter[str], of_cells: Counter[tuple[str, str]], columns: tuple[str, ...]) -> dict[str, Any]:
    totals = ("catalog_rows", "unread", "other_version_only", "duplicate_ids", "null_keys", "values_unmatched")
    by_column = [field.name for field in fields(Receipt) if field.name.endswith("_by_column")]
    return (
        {name: of_rows[name] for name in totals}
        | {name: of_cells[name, ""] for name in ("rows_to_fill", "held_rows_sampled")}
        | {name: {column: of_cells[name, column] for column in columns if of_cells[name, column]} for name in by_column}
    )


def _reopened(work: WorkDir, table_uuid: str, scratch: Path, prepared: Prepared) -> Prepared:
    """Make a prepare the current one, if another has taken its place."""
    if prepared == receipt.whole_current(work):
        return prepared
    abandon_built(work, table_uuid)
    if work.cache:
        return _made_current(work, prepared)
    for name in receipt.OUTPUTS:
        shutil.copyfile(prepared.folder / name, scratch / name)
    return _publish(work, scratch, prepared.receipt)


def _publish(work: WorkDir, scratch: Path, result: Receipt) -> Prepared:
    """prepare.json goes first and comes back last, so a crash never pairs it with another prepare's files."""
    if work.cache:
        return _made_current(work, _stored(work, scratch, result))
    if earlier := receipt.whole_current(work):
        kept = receipt.kept_folder(work) / earlier.receipt.prepare_id
        write_bytes(kept / receipt.RECEIPT, (work.fill / receipt.RECEIPT).read_bytes())
        built = _was_built(earlier)
        for name in receipt.OUTPUTS:
            if built and (work.fill / name).exists():
                os.replace(work.fill / name, kept / name)
    (work.fill / receipt.RECEIPT).unlink(missing_ok=True)
    for name in receipt.OUTPUTS:
        sync(scratch / name)
        os.replace(scratch / name, work.fill / name)
    Journal(work, result.prepare_id).path.touch()
    write_record(work.fill / receipt.RECEIPT, result)
    return Prepared(result, work.fill, work)


def _stored(work: WorkDir, scratch: Path, result: Receipt) -> Prepared:
    """The receipt goes to the bucket first, so that a crash leaves no values there that belong to no fill."""
    kept = receipt.kept_folder(work) / result.prepare_id
    work.write(kept / receipt.RECEIPT, encode_record(result))
    for name in receipt.OUTPUTS:
        sync(scratch / name)
        work.keep((scratch / name).replace(kept / name))
    work.write(Journal(work, result.prepare_id).path, b"")
    return Prepared(result, kept, work)


def _made_current(work: WorkDir, stored: Prepared) -> Prepared:
    earlier = receipt.whole_current(work)
    work.write(work.fill / receipt.RECEIPT, (stored.folder / receipt.RECEIPT).read_bytes())
    if earlier and not _was_built(earlier):
        work.remove(*(earlier.folder / name for name in receipt.OUTPUTS))
    return stored


def _was_built(prepared: Prepared) -> bool:
    """Only then are its files worth keeping once another prepare has taken its place."""
    return any(line.state == "built" for line in Journal(prepared.work, prepared.receipt.prepare_id).lines())
