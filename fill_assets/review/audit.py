"""Proves each committed batch from the table's own history, in DuckDB.

It shares none of the writer's code for columns, deletes, digests or the plan, and does not use the pre-images.
"""

import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

import duckdb
from pyiceberg.manifest import DataFile, DataFileContent
from pyiceberg.schema import Schema

from fill_assets.journal.journal import Journal, all_batches
from fill_assets.journal.states import Line
from fill_assets.prepare.receipt import FILL, Prepared, all_prepared
from fill_assets.record.columns import ATTACHMENTS
from fill_assets.verdict import Verdict
from resources import duck
from resources.catalog.state import TableState
from resources.catalog.store import MissingFile
from resources.duck import quoted
from resources.errors import first_line
from resources.files import sha256_of
from resources.workdir import WorkDir, scratch_folder

_EXPECTED = "the planned cells changed, and nothing else"


def audit(
    work: WorkDir, state: TableState, only: Collection[tuple[str, int]] | None = None
) -> Iterator[tuple[Journal, int, Verdict]]:
    """A verdict for each batch that is committed and not undone."""
    prepares = all_prepared(work)
    for journal, batch in all_batches(work, state.uuid):
        if batch.commit and batch.can_be_undone and (only is None or (journal.prepare_id, batch.number) in only):
            yield journal, batch.number, _audit_batch(work, state, prepares.get(journal.prepare_id), batch.commit)


def _audit_batch(work: WorkDir, state: TableState, prepared: Prepared | None, commit: Line) -> Verdict:
    before, after = state.at(commit.snapshot_before), state.at(commit.snapshot_after)
    if not (before and after):
        return Verdict("audit", False, _EXPECTED, "no proof: a snapshot has expired", "Audit sooner after a write.")
    plan = prepared.folder / FILL if prepared else None
    if not (prepared and plan and plan.exists() and sha256_of(plan) == prepared.receipt.fill_sha256):
        remedy = "Audit in a work directory that has the prepare's fill/ folder."
        return Verdict("audit", False, _EXPECTED, "no proof: the prepare's fill.parquet is missing or changed", remedy)
    folder = work.root / "audit"
    with work.exclusive(folder), scratch_folder(folder) as scratch, duck.connect(scratch) as db:
        try:
            changed, faults = _Auditor(db, before, after, prepared, scratch).run(commit.files)
        except (duckdb.Error, MissingFile) as error:
            changed, faults = 0, [f"a file that cannot be read ({first_line(error)})"]
    found = "; ".join(faults) or f"{changed:,} rows changed as planned, and no other"
    return Verdict("audit", not faults, _EXPECTED, found, "Undo the batch.")


class _Auditor:
    def __init__(
        self, db: duckdb.DuckDBPyConnection, before: TableState, after: TableState, prepared: Prepared, scratch: Path
    ) -> None:
        self.db, self.before, self.after, self.scratch = db, before, after, scratch
        self.schema: Schema = after.table.schemas()[prepared.receipt.schema_id]
        self.columns, self.plan = prepared.receipt.columns, duck.literally([prepared.folder / FILL])

    def run(self, sources: list[str]) -> tuple[int, list[str]]:
        db = self.db
        db.execute("CREATE TABLE deleted (path VARCHAR, pos BIGINT, before BOOLEAN, after BOOLEAN)")
        db.execute("CREATE TABLE touched (digest UBIGINT, came BOOLEAN, planned BOOLEAN, stays BOOLEAN, held BOOLEAN)")
        had, has = ({e.data_file.file_path: e.data_file for e in s.live_entries} for s in (self.before, self.after))
        files = had | has
        for path, file in files.items():
            if file.content != DataFileContent.DATA:
                with self._local(file) as local:
                    query = "INSERT INTO deleted SELECT file_path, pos, ?, ? FROM read_parquet(?)"
                    db.execute(query, [path in had, path in has, local])
        moved = {path for (path,) in db.execute("SELECT DISTINCT path FROM deleted WHERE before <> after").fetchall()}
        for path, file in files.items():
            if file.content == DataFileContent.DATA and (
                path in moved or path in sources or (path in had) != (path in has)
            ):
                self._take_in(file, path in had, path in has, path in sources)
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
        }
        return changed, [f"{count:,} {fault}" for fault, count in faults.items() if count]

    def _take_in(self, file: DataFile, was_live: bool, is_live: bool, is_source: bool) -> None:
        """Digest each row that went (as the plan would leave it) or came."""
        with self._local(file) as local:
            cells, parameters = self._cells(file, local)
            allowed = {name: "plan._held_attachments_json" if name == ATTACHMENTS else "NULL" for name in self.columns}
            overwrites = " OR ".join(
                f"(plan.{quoted(name)} IS NOT NULL AND {cells[name]} IS DISTINCT FROM {allowed[name]})"
                for name in self.columns
            )
            cells |= {name: f"coalesce(plan.{quoted(name)}::VARCHAR, {cells[name]})" for name in self.columns}
            self.db.execute(
                f"""
                INSERT INTO touched
                WITH gone AS (FROM deleted WHERE path = $path)
                SELECT hash({", ".join(cells.values())}), NOT data._was, plan._pos IS NOT NULL, data._was AND data._is,
                       {overwrites}
                FROM (
                    SELECT *,
                        $was_live AND file_row_number NOT IN (SELECT pos FROM gone WHERE before) _was,
                        $is_live AND file_row_number NOT IN (SELECT pos FROM gone WHERE after) _is
                    FROM read_parquet($local, file_row_number = true, hive_partitioning = false)
                ) data
                LEFT JOIN (FROM read_parquet($plan, hive_partitioning = false) WHERE _file = $path AND $is_source) plan
                    ON plan._pos = data.file_row_number
                WHERE data._was <> data._is OR (data._was AND plan._pos IS NOT NULL)
                """,
                {
                    **parameters,
                    "was_live": was_live,
                    "is_live": is_live,
                    "is_source": is_source,
                    "path": file.file_path,
                    "local": local,
                    "plan": self.plan,
                },
            )

    def _cells(self, file: DataFile, local: list[str]) -> tuple[dict[str, str], dict[str, object]]:
        """An expression for each column as text: by field id, else by identity partition, else by name mapping."""
        stored = self.db.execute("SELECT field_id, name FROM parquet_schema(?)", [local]).fetchall()
        names = {field_id: name for field_id, name in stored if field_id is not None}
        if not names and (mapping := self.after.table.name_mapping()):
            names = {field.field_id: name for field in mapping for _, name in stored if name in field.names}
        partition = enumerate(self.after.table.specs()[file.spec_id].fields)
        constants = {f.source_id: file.partition[index] for index, f in partition if str(f.transform) == "identity"}
        cells, parameters = {}, {}
        for field in self.schema.fields:
            if field.field_id in names:
                cells[field.name] = f"data.{quoted(names[field.field_id])}::VARCHAR"
            else:
                cells[field.name] = f"$absent{field.field_id}::VARCHAR"
                parameters[f"absent{field.field_id}"] = constants.get(field.field_id)
        return cells, parameters

    @contextmanager
    def _local(self, file: DataFile) -> Iterator[list[str]]:
        """A local copy, since DuckDB would need an extension to reach the bucket."""
        path = self.scratch / "file.parquet"
        with self.after.store.open(file.file_path, file.file_size_in_bytes) as source, path.open("wb") as target:
            shutil.copyfileobj(source, target, 8 << 20)
        yield duck.literally([path])
        path.unlink()
