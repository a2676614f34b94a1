"""Prepare, start to end: read one snapshot and the copies, and put the result in `fill/`."""

import os
import secrets
import shutil
from collections import Counter
from pathlib import Path

import pyarrow as pa

from fill_assets.comments.read.chunks import read_chunks
from fill_assets.comments.record.columns import DATE, ID
from fill_assets.comments.record.profile import Profile
from fill_assets.comments.record.scope import Scope
from fill_assets.comments.stage.copies import from_parts, from_staged
from fill_assets.comments.typed import fill_schema, require_columns
from fill_assets.engine.journal.journal import Journal
from fill_assets.engine.journal.recovery import abandon_built, require_no_committed_failure, settle_all
from fill_assets.engine.prepare import fill_file, receipt, rules
from fill_assets.engine.prepare.gather import gather
from fill_assets.engine.prepare.matching import match
from fill_assets.engine.prepare.receipt import Prepared, Receipt
from fill_assets.engine.prepare.spill import Spill
from fill_assets.engine.prepare.table_rows import TableRows
from resources.catalog.client import Catalog
from resources.errors import Refused
from resources.files import now, sha256_of, sync, write_record
from resources.parquet import stored
from resources.reporter import Reporter
from resources.workdir import WorkDir, scratch_folder
from resources.workers import in_order

FILES_SCHEMA = pa.schema([("path", pa.string()), ("rows", pa.int64()), ("bytes", pa.int64()), ("sequence", pa.int64())])
_MOST_ROWS = 2**32 - 1


def prepare(
    work: WorkDir, catalog: Catalog, reads: Path | None, profile: Profile, scope: Scope, reporter: Reporter
) -> Prepared:
    with work.exclusive(work.fill), scratch_folder(work.fill / "work") as scratch:
        state = catalog.load()
        state.require_writable(profile.columns)
        catalog.require_no_row_digests()
        require_columns(state, profile, scope)
        settle_all(work, state, reporter)
        require_no_committed_failure(work, state)
        table = TableRows(state)
        if state.snapshot_id is None or not 0 < table.starts[-1] <= _MOST_ROWS:
            raise Refused(f"{state.name} has {table.starts[-1]:,} rows, expected 1 to {_MOST_ROWS:,}. Check --table.")
        copies = from_staged(reads, profile) if reads else from_parts(read_chunks(work), profile)

        matches = match(table, copies, profile.columns, scope, scratch, reporter)
        if scope.column and not matches.counts["catalog_rows"]:
            raise Refused(f"The scope matches no row: none has {scope.column} {scope.value!r}. Check its spelling.")
        candidates = gather(matches.pairs, copies, profile.columns, scratch, reporter)
        counts = _write_decisions(candidates, table, profile, scratch, reporter)
        listed = [
            {
                "path": f.file_path,
                "rows": f.record_count,
                "bytes": f.file_size_in_bytes,
                "sequence": state.sequence_numbers[f.file_path],
            }
            for f in table.files
        ]
        stored.write(scratch / receipt.FILES, pa.Table.from_pylist(listed, FILES_SCHEMA), receipt.FILES_FORMAT)

        def by_column(count: str) -> dict[str, int]:
            return {name: counts[count, name] for name in profile.columns if counts[count, name]}

        sha256 = sha256_of(scratch / receipt.FILL)
        result = Receipt(
            prepare_id=f"{state.snapshot_id}-{sha256[:12]}-{secrets.token_hex(4)}",
            fill_sha256=sha256,
            table=state.name,
            table_uuid=state.uuid,
            schema_id=state.schema.schema_id,
            snapshot=state.snapshot_id,
            scope=scope.key,
            reads=copies.source,
            reads_sha256=copies.sha256,
            profile=profile.name,
            columns=list(profile.columns),
            table_rows=state.row_count,
            catalog_rows=matches.counts["catalog_rows"],
            unread=matches.counts["unread"],
            other_version_only=matches.counts["other_version_only"],
            duplicate_ids=matches.counts["duplicate_ids"],
            rows_to_fill=counts["rows_to_fill", ""],
            cells_by_column=by_column("cells_by_column"),
            replaced_by_column=by_column("replaced_by_column"),
            refused_not_additive_by_column=by_column("refused_not_additive_by_column"),
            refused_wrong_type_by_column=by_column("refused_wrong_type_by_column"),
            conflicted_versions_by_column=by_column("conflicted_versions_by_column"),
            held_mismatches_by_column=by_column("held_mismatches_by_column"),
            held_rows_sampled=counts["held_rows_sampled", ""],
            files=len(table.files),
            prepared_at=now(),
            shape=copies.shape,
            held_compared_by_column=by_column("held_compared_by_column"),
        )
        abandon_built(work, state.uuid)
        return _publish(work, scratch, result)


def _write_decisions(
    candidates: Spill, table: TableRows, profile: Profile, out: Path, reporter: Reporter
) -> Counter[tuple[str, str]]:
    schema = fill_schema(table.state.schema.as_arrow(), profile.columns)
    paths = pa.array([file.file_path for file in table.files], pa.string())

    def decide(bucket: int) -> rules.Decision:
        return rules.decide(candidates.take(bucket), profile, schema, table.held)

    counts: Counter[tuple[str, str]] = Counter()
    drift: dict[str, dict[str, object]] = {}
    conflicts = {}  # By version and column: several rows may hold one version.
    with (
        stored.writer(out / receipt.FILL, schema, receipt.FILL_FORMAT) as fill,
        stored.writer(out / receipt.REFUSALS, rules.REFUSALS_SCHEMA, receipt.REFUSALS_FORMAT) as refusals,
        reporter.progress("decide", len(candidates.buckets()), "ranges of rows") as advance,
    ):
        for decision in in_order(decide, candidates.buckets()):
            indices, positions = table.locate(decision.rows)
            located = {**decision.changes, fill_file.FILE: paths.take(indices), fill_file.POSITION: positions}
            for changes in fill_file.by_file(pa.table(located, schema)):
                fill.write_table(changes, fill_file.ROW_GROUP_ROWS)
            for refused in decision.refusals:
                refusals.write_table(refused)
            conflicts.update({(c[ID], c[DATE], str(c["column"])): c for c in decision.conflicts})
            drift = decision.drift | drift
            counts += decision.counts + Counter({("rows_to_fill", ""): len(decision.rows)})
            advance(1)
    stored.write(
        out / receipt.CONFLICTS,
        pa.Table.from_pylist(list(conflicts.values()), rules.CONFLICTS_SCHEMA),
        receipt.CONFLICTS_FORMAT,
    )
    stored.write(
        out / receipt.DRIFT, pa.Table.from_pylist(list(drift.values()), rules.DRIFT_SCHEMA), receipt.DRIFT_FORMAT
    )
    return counts + Counter(("conflicted_versions_by_column", column) for _, _, column in conflicts)


def _publish(work: WorkDir, scratch: Path, result: Receipt) -> Prepared:
    """prepare.json goes first and comes back last, so a crash never pairs it with another prepare's files."""
    earlier = next((p for p in receipt.all_prepared(work).values() if p.folder == work.fill), None)
    if earlier and any(line.state == "built" for line in Journal(work, earlier.receipt.prepare_id).lines()):
        kept = receipt.kept_folder(work) / earlier.receipt.prepare_id
        kept.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(work.fill / receipt.RECEIPT, kept / receipt.RECEIPT)
        for name in receipt.OUTPUTS:
            if (work.fill / name).exists():
                os.replace(work.fill / name, kept / name)
    (work.fill / receipt.RECEIPT).unlink(missing_ok=True)
    for name in receipt.OUTPUTS:
        sync(scratch / name)
        os.replace(scratch / name, work.fill / name)
    Journal(work, result.prepare_id).path.touch()
    write_record(work.fill / receipt.RECEIPT, result)
    return Prepared(result, work.fill)
