"""Writes comment_attributes.parquet, a part at a time."""

from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc
from duckdb import DuckDBPyConnection

from fill_assets import duck, executor
from fill_assets.advice import Advice, Command
from fill_assets.comments.attributes.exclusions import require_unchanged
from fill_assets.comments.attributes.row import SCHEMA, Refusal, convert_part
from fill_assets.comments.read.chunks import CHUNK_KEYS, Chunk, planned_scopes, read_chunks
from fill_assets.comments.record.scope import PlanScope
from fill_assets.engine.verdict import Verdict
from fill_assets.errors import Refused
from fill_assets.parquet import stored
from fill_assets.reporter import Reporter
from fill_assets.state.workdir import WorkDir
from fill_assets.storage.files import read_record, whole_file, write_record
from fill_assets.storage.formats import Format

if TYPE_CHECKING:
    from resources.archive import Archive

_PARTS = "read_parquet($parts, hive_partitioning = false, file_row_number = true)"
_RANK = "row_number() OVER (PARTITION BY comment_id ORDER BY modify_date DESC NULLS LAST, etag, key)"
FILE, _LISTING = "comment_attributes.parquet", "attribute_refusals.json"
_ROW_GROUP_ROWS = 100_000
_FORMAT = Format(1, Advice("Run {} again.", Command("attributes")))


@dataclass(frozen=True)
class Refusals:
    """attribute_refusals.json"""

    FORMAT: ClassVar[Format] = _FORMAT

    refused: list[Refusal]


@dataclass(frozen=True)
class Written:
    path: Path
    rows: int
    excluded: int
    refused: list[Refusal]
    verdicts: list[Verdict]


def write_attributes(
    work: WorkDir, archive: "Archive", shape: str, reviewed: dict[str, str], reporter: Reporter
) -> Written:
    chunks = read_chunks(work, shape)
    if PlanScope() not in planned_scopes(work, shape):
        raise Refused(
            "Only some dockets or agencies are planned, and the ETL would take the file for all comments.",
            Advice("Run {} with no docket or agency, and then {}.", Command("plan"), Command("read")),
        )
    parts = {"parts": duck.literally(chunk.part for chunk in chunks)}
    with duck.connect(work.root) as db:
        copies, passed_over = sum(chunk.rows() for chunk in chunks), _passed_over(db, parts)
        excluded = db.execute(
            f"""SELECT key, comment_id, file_index::BIGINT AS part, file_row_number AS row FROM {_PARTS}
                WHERE comment_id IN (SELECT unnest($ids::VARCHAR[])) QUALIFY {_RANK} = 1""",
            {**parts, "ids": list(reviewed)},
        ).to_arrow_table()
    require_unchanged(archive, reviewed, {row["key"]: row["comment_id"] for row in excluded.to_pylist()})

    path, listing = work.root / FILE, work.root / _LISTING
    with whole_file(path) as scratch:
        skipped = pa.concat_tables([passed_over, excluded.select(["part", "row"])])
        refused = _convert(chunks, skipped, scratch, copies, reporter)
        rows = copies - skipped.num_rows - len(refused)
        one_each = _one_row_per_comment(work, scratch, rows)
        one_each.require()
        write_record(listing, Refusals(refused))
    return Written(path, rows, excluded.num_rows, refused, [one_each, _no_refusals(listing, refused)])


def check_attributes(work: WorkDir, rows: int) -> list[Verdict]:
    """The verdicts on the file that was written earlier with so many rows, made anew."""
    listing = work.root / _LISTING
    return [
        _one_row_per_comment(work, work.root / FILE, rows),
        _no_refusals(listing, read_record(listing, Refusals).refused),
    ]


def _no_refusals(listing: Path, refused: list[Refusal]) -> Verdict:
    remedy = f"Those comments have no row. Review them in {listing}."
    return Verdict.compare("no_refusals", "0 refused comments", f"{len(refused):,} refused comments", remedy)


def _passed_over(db: DuckDBPyConnection, parts: dict[str, list[str]]) -> pa.Table:
    """The copies that lose to a newer one, or to a smaller ETag. Only the few comments with several are ranked."""
    db.execute(
        f"CREATE TABLE repeated AS SELECT hash(comment_id) AS id FROM {_PARTS} GROUP BY 1 HAVING count(*) > 1", parts
    )
    return db.execute(
        f"""SELECT file_index::BIGINT AS part, file_row_number AS row FROM {_PARTS}
            WHERE hash(comment_id) IN (FROM repeated) QUALIFY {_RANK} > 1""",
        parts,
    ).to_arrow_table()


def _convert(chunks: list[Chunk], skipped: pa.Table, target: Path, copies: int, reporter: Reporter) -> list[Refusal]:
    def skipped_in(index: int) -> npt.NDArray[np.int64]:
        return np.asarray(skipped["row"].filter(pc.equal(skipped["part"], index)))

    tasks = ((chunk.part, skipped_in(index)) for index, chunk in enumerate(chunks))
    refused: list[Refusal] = []
    buffered = SCHEMA.empty_table()
    with (
        executor.processes() if copies > CHUNK_KEYS else nullcontext() as pool,
        stored.writer(target, SCHEMA, _FORMAT) as out,
        reporter.progress("attributes", copies - skipped.num_rows, "comments") as advance,
    ):
        for rows, refusals in executor.in_order(convert_part, tasks, pool):
            buffered = pa.concat_tables([buffered, rows])
            refused += refusals
            if buffered.num_rows >= _ROW_GROUP_ROWS:
                out.write_table(buffered)
                buffered = SCHEMA.empty_table()
            advance(rows.num_rows + len(refusals))
        out.write_table(buffered)
    return refused


def _one_row_per_comment(work: WorkDir, path: Path, expected: int) -> Verdict:
    with duck.connect(work.root) as db:
        [(rows, comments)] = db.execute(
            """SELECT coalesce(sum(rows), 0), count(*) FROM (
                   SELECT count(*) AS rows FROM read_parquet(?, hive_partitioning = false)
                   GROUP BY comment_id
               )""",
            [duck.literally([path])],
        ).fetchall()
    return Verdict.compare(
        "one_row_per_comment",
        f"{expected:,} rows of {expected:,} comments",
        f"{rows:,} rows of {comments:,} comments",
        Advice(
            "The earlier file, if any, was kept. Check the parts with {}, and run {} again.",
            Command("read"),
            Command("attributes"),
        ),
    )
