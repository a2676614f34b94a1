"""The prepare and write we replace: DuckDB joins on strings, then one MERGE a batch through the REST catalog.

Usage: baseline_fill prepare|write CATALOG_URL TABLE FOLDER READS [MEMORY_LIMIT]
DuckDB has all cores and its default memory limit, and each query reads no column or file that it can do without.
"""

import os
import sys

from duckdb import DuckDBPyConnection

from fill_assets.comments.record.columns import ATTACHMENTS, FILL_COLUMNS
from fill_assets.comments.record.shapes import may_replace
from fill_assets.examples.comments.sandbox import SCHEMA
from fill_assets.request import BATCH_BYTES
from tests.support import etl

_SAME_VERSION = "t.comment_id = f.comment_id AND t.modify_date IS NOT DISTINCT FROM f.modify_date"


def prepare(db: DuckDBPyConnection, table: str, folder: str, reads: str) -> None:
    db.create_function("additive", may_replace)
    agreed = (f"if(count(DISTINCT {c}) = 1 AND count({c}) = count(*), any_value({c}), NULL) {c}" for c in FILL_COLUMNS)
    db.execute(
        f"""CREATE TEMP TABLE agreed AS
            SELECT comment_id, modify_date, {", ".join(agreed)}
            FROM read_parquet($reads) t SEMI JOIN (
                SELECT comment_id, modify_date FROM read_parquet($reads) GROUP BY ALL HAVING count(*) > 1
            ) f ON {_SAME_VERSION} GROUP BY comment_id, modify_date""",
        {"reads": reads},
    )
    new = {c: f"CASE WHEN t.{c}_is_null THEN f.{c} END" for c in FILL_COLUMNS}
    new[ATTACHMENTS] = f"""CASE WHEN t.held IS NULL THEN f.{ATTACHMENTS}
        WHEN t.held <> f.{ATTACHMENTS} THEN if(additive(f.{ATTACHMENTS}, t.held), f.{ATTACHMENTS}, NULL) END"""
    db.execute(
        f"""COPY (
            FROM (
                SELECT t.comment_id, t.modify_date, t._file, {", ".join(f"{value} AS {c}" for c, value in new.items())}
                FROM (
                    SELECT comment_id, modify_date, filename AS _file, {ATTACHMENTS} AS held,
                           {", ".join(f"{c} IS NULL AS {c}_is_null" for c in FILL_COLUMNS)}
                    FROM lake.{table}
                ) t JOIN (
                    SELECT t.* EXCLUDE key FROM read_parquet($reads) t ANTI JOIN agreed f ON {_SAME_VERSION}
                    UNION ALL BY NAME FROM agreed
                ) f ON {_SAME_VERSION}
            ) WHERE {" OR ".join(f"{c} IS NOT NULL" for c in FILL_COLUMNS)}
        ) TO $out (COMPRESSION zstd)""",
        {"reads": reads, "out": f"{folder}/fill.parquet"},
    )


def write(db: DuckDBPyConnection, table: str, folder: str, reads: str) -> None:
    plan, preimage = f"{folder}/fill.parquet", f"{folder}/preimage.parquet"
    batches: list[list[str]] = [[]]
    for (path,) in db.execute("SELECT DISTINCT _file FROM read_parquet(?) ORDER BY 1", [plan]).fetchall():
        if batches[-1] and sum(map(os.path.getsize, [*batches[-1], path])) > BATCH_BYTES:
            batches.append([])
        batches[-1].append(path)
    total = db.execute(f"SELECT count(*) FROM lake.{table}").fetchall()
    filled = {c: f"coalesce(f.{c}, t.{c})" if c in FILL_COLUMNS else f"t.{c}" for c in SCHEMA.names}

    def data_files() -> set[str]:
        listing = f"SELECT file_path FROM iceberg_metadata(lake.{table}) WHERE manifest_content = 'DATA'"
        return {path for (path,) in db.execute(listing).fetchall()}

    for files in batches:
        had, of_batch = data_files(), _among(files)
        db.execute(f"CREATE OR REPLACE TEMP TABLE f AS FROM read_parquet(?) WHERE _file IN {of_batch}", [plan])
        db.execute(
            f"""COPY (FROM (FROM lake.{table} WHERE filename IN {of_batch}) t SEMI JOIN f ON {_SAME_VERSION})
                TO $out (COMPRESSION zstd)""",
            {"out": preimage},
        )
        expected = db.execute(
            f"""SELECT count(*), sum(hash({", ".join(filled.values())}))
                FROM read_parquet(?) t JOIN f ON {_SAME_VERSION}""",
            [preimage],
        ).fetchall()
        db.execute(
            f"""MERGE INTO lake.{table} t USING f ON {_SAME_VERSION} AND t.filename = f._file
                WHEN MATCHED THEN UPDATE SET {", ".join(f"{c} = {filled[c]}" for c in FILL_COLUMNS)}"""
        )
        found = db.execute(
            f"""SELECT count(*), sum(hash({", ".join(SCHEMA.names)})) FROM lake.{table}
                WHERE filename IN {_among(sorted(data_files() - had))}"""
        ).fetchall()
        if (found, db.execute(f"SELECT count(*) FROM lake.{table}").fetchall()) != (expected, total):
            sys.exit(f"The baseline's own check failed: {found}, expected {expected}.")
        os.rename(preimage, f"{folder}/preimage-{batches.index(files)}.parquet")


def _among(paths: list[str]) -> str:
    return "(" + ", ".join("'" + path.replace("'", "''") + "'" for path in paths) + ")"


if __name__ == "__main__":
    step, url, table, folder, reads, *limit = sys.argv[1:]
    connection = etl.connect(url, temp_directory=f"{folder}/spill", preserve_insertion_order=False)
    if limit:
        connection.execute("SET memory_limit = ?", limit)
    {"prepare": prepare, "write": write}[step](connection, table, folder, reads)
