"""Proves each committed batch from the table's own history, in DuckDB.

It decodes every column, and uses neither the writer's code for rows, deletes and digests nor the pre-images. The new
manifest entries are held against the decoded values.
"""

from collections.abc import Collection, Iterator

import duckdb
from pyiceberg.manifest import DataFile, DataFileContent

from fill_assets.advice import Text
from fill_assets.engine import duck_rows
from fill_assets.engine.journal import audits
from fill_assets.engine.journal.journal import Journal
from fill_assets.engine.journal.recovery import batches_now
from fill_assets.engine.journal.states import Batch
from fill_assets.engine.prepare.checks import digest_matches
from fill_assets.engine.prepare.receipt import FILL, PREPARE_AGAIN, Prepared, all_prepared
from fill_assets.engine.review.duck_entries import false_claims
from fill_assets.engine.spec import FILE, HELD, POSITION
from fill_assets.engine.verdict import Verdict
from fill_assets.errors import FillError, first_line
from fill_assets.lake import duck
from fill_assets.lake.catalog import claims
from fill_assets.lake.catalog.state import TableState
from fill_assets.lake.workdir import WorkDir, scratch_folder
from fill_assets.lake.workers import in_order

_EXPECTED = "the planned cells changed, and nothing else"


def audit(
    work: WorkDir, state: TableState, only: Collection[tuple[str, int]] | None = None, opener: duck.Opener = duck.plain
) -> Iterator[tuple[Journal, Batch, Verdict]]:
    """A verdict for each batch that was committed and is not undone."""
    prepares, whole = all_prepared(work), dict[str, bool]()
    for journal, batch in batches_now(work, state):
        if batch.commit and batch.standing != "undone" and (only is None or (journal.prepare_id, batch.number) in only):
            prepared = prepares.get(journal.prepare_id)
            if journal.prepare_id not in whole:
                whole[journal.prepare_id] = prepared is not None and digest_matches(prepared).passed
            verdict = _audit_batch(work, state, prepared if whole[journal.prepare_id] else None, batch, opener)
            if verdict.conclusive:
                audits.record(work, journal.prepare_id, batch.commit.snapshot_after or 0, verdict.passed)
            yield journal, batch, verdict


def _unproven(why: str, remedy: Text) -> Verdict:
    return Verdict("audit", False, _EXPECTED, why, remedy, conclusive=False)


def _audit_batch(
    work: WorkDir, state: TableState, prepared: Prepared | None, batch: Batch, opener: duck.Opener
) -> Verdict:
    assert batch.commit is not None
    if batch.rolled_back == "commit":
        return _unproven("the batch was rolled back out of the table's history", PREPARE_AGAIN)
    if prepared is None:
        remedy = "Audit in a work directory that has the prepare's fill/ folder."
        return _unproven("the prepare's fill.parquet or prepare.json is missing or changed", remedy)
    state = prepared.receipt.view(state)
    before, after = state.at(batch.commit.snapshot_before), state.at(batch.commit.snapshot_after)
    if not (before and after):
        missing = batch.commit.snapshot_before if after else batch.commit.snapshot_after
        return _unproven(
            f"the catalog does not show snapshot {missing}, so the rows before and after the commit cannot be compared",
            "That does not show the batch to be wrong. Snapshots expire, so audit soon after a write. "
            "In a catalog that shows no history, such as Nessie, only the checks of the write itself apply.",
        )
    folder = work.root / "audit"
    with work.exclusive(folder), scratch_folder(folder) as scratch, duck.connect(scratch, opener) as db:
        try:
            changed, faults = _Auditor(db, before, after, prepared).run(batch.commit.files)
        except (duckdb.Error, FillError, OSError, ValueError) as error:
            remedy = "That does not show the batch to be wrong. Mend the cause, and audit again."
            return _unproven(f"a file could not be read ({first_line(error)})", remedy)
    found = "; ".join(faults) or f"{changed:,} rows changed as planned, and no other"
    return Verdict(
        "audit",
        not faults,
        _EXPECTED,
        f"{found}, but its undo was rolled back" if batch.rolled_back else found,
        "Undo the batch.",
    )


class _Auditor:
    def __init__(
        self, db: duckdb.DuckDBPyConnection, before: TableState, after: TableState, prepared: Prepared
    ) -> None:
        self.db, self.before, self.after = db, before, after
        self.columns, self.fill = prepared.receipt.spec.whole.columns, duck.literally([prepared.file(FILL)])
        stored = duck_rows.stored_columns(db, prepared.file(FILL))
        self.in_fill = {column.name: f"s{place}" for place, column in enumerate(stored)}

    def run(self, originals: list[str]) -> tuple[int, list[str]]:
        db = self.db
        db.execute("CREATE TABLE deleted (path VARCHAR, pos BIGINT, before BOOLEAN, after BOOLEAN)")
        db.execute("CREATE TABLE touched (digest UBIGINT, came BOOLEAN, planned BOOLEAN, stays BOOLEAN, held BOOLEAN)")
        had, has = ({e.data_file.file_path: e.data_file for e in s.live_entries} for s in (self.before, self.after))
        files, planned = had | has, set(originals)
        untrue = list(claims.of_manifest_list(self.after))
        for path, file in files.items():
            if file.content != DataFileContent.DATA:
                with self.after.store.local(path, file.file_size_in_bytes) as local:
                    query = f"INSERT INTO deleted SELECT file_path, pos, ?, ? FROM {duck.parquet('?')}"
                    db.execute(query, [path in had, path in has, duck.literally([local])])
                    if path not in had:
                        query = f"SELECT file_path, count(*) FROM {duck.parquet('?')} GROUP BY ALL"
                        named = dict(db.execute(query, [duck.literally([local])]).fetchall())
                        untrue += claims.of_delete_file(self.after, file, sum(named.values()), named)
        moved = {path for (path,) in db.execute("SELECT DISTINCT path FROM deleted WHERE before <> after").fetchall()}
        touched = [
            path
            for path, file in files.items()
            if file.content == DataFileContent.DATA
            and (path in moved or path in planned or (path in had) != (path in has))
        ]
        for found in in_order(lambda p: self._take_in(files[p], p in had, p in has, p in planned), touched):
            untrue += found
        [(changed, unchanged, overwritten)] = db.execute(
            "SELECT count(*) FILTER (planned), count(*) FILTER (stays), count(*) FILTER (held) FROM touched"
        ).fetchall()
        [(lost, stray)] = db.execute(
            """SELECT coalesce(sum(-net) FILTER (net < 0), 0), coalesce(sum(net) FILTER (net > 0), 0)
               FROM (SELECT sum(if(came, 1, -1)) AS net FROM touched WHERE NOT stays GROUP BY digest)"""
        ).fetchall()
        faults = {
            "planned rows left unchanged": unchanged,
            "rows whose held value the plan overwrites": overwritten,
            "rows lost or altered": lost,
            "rows that no plan accounts for": stray,
            f"false statements in the manifests, such as {min(untrue, default='')}": len(untrue),
        }
        return changed, [f"{count:,} {fault}" for fault, count in faults.items() if count]

    def _take_in(self, file: DataFile, was_live: bool, is_live: bool, is_original: bool) -> list[str]:
        """Digest each row that went (as the fill would leave it) or came. Return a new file's false claims."""
        cells, overwrites, planned = {}, [], []
        for field in self.after.schema.fields:
            cell = cells[field.name] = f"data.c{field.field_id}"
            if field.name in self.columns:
                new, held = f"new{field.field_id}", f"held{field.field_id}"
                for alias, name in ((new, field.name), (held, HELD + field.name)):
                    value = duck_rows.comparable(self.in_fill[name], field) if name in self.in_fill else "NULL"
                    planned.append(f"{value} AS {alias}")
                changes = f"({new} IS NOT NULL OR {held} IS NOT NULL)"
                overwrites.append(f"({changes} AND {cell} IS DISTINCT FROM {held})")
                cells[field.name] = f"CASE WHEN {changes} THEN {new} ELSE {cell} END"
        with self.after.store.local(file.file_path, file.file_size_in_bytes) as local, self.db.cursor() as db:
            scan = duck_rows.scan(db, self.after, file, local)
            flags = {"was_live": was_live, "is_live": is_live, "is_original": is_original}
            db.execute(
                f"""
                INSERT INTO touched
                WITH gone AS (FROM deleted WHERE path = $path),
                planned AS (
                    SELECT {self.in_fill[POSITION]} AS _pos, {", ".join(planned)}
                    FROM {duck_rows.by_place("$fill", len(self.in_fill))}
                    WHERE {self.in_fill[FILE]} = $path AND $is_original
                )
                SELECT hash({", ".join(cells.values())}), NOT was, _pos IS NOT NULL, was AND still,
                       {" OR ".join(overwrites)}
                FROM (
                    SELECT *,
                        $was_live AND pos NOT IN (SELECT pos FROM gone WHERE before) AS was,
                        $is_live AND pos NOT IN (SELECT pos FROM gone WHERE after) AS still
                    FROM ({scan.sql})
                ) data
                LEFT JOIN planned ON _pos = data.pos
                WHERE was <> still OR (was AND _pos IS NOT NULL)
                """,
                {**scan.parameters, **flags, "path": file.file_path, "fill": self.fill},
            )
            return [] if was_live else false_claims(db, self.after, file, scan)
