"""Cuts a manifest's comment keys into chunks."""

import hashlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import pyarrow as pa
import pyarrow.compute as pc
from duckdb import DuckDBPyConnection
from duckdb import Error as DuckDBError

from fill_assets import duck
from fill_assets.advice import Advice, Option
from fill_assets.comments.read import chunks
from fill_assets.comments.record.scope import PlanScope
from fill_assets.engine.sources.files.text_files import read_column
from fill_assets.engine.verdict import Verdict
from fill_assets.errors import Refused, first_line
from fill_assets.parquet import stored
from fill_assets.reporter import Reporter, counted
from fill_assets.settings import ARCHIVE_ROOT
from fill_assets.state.workdir import WorkDir, scratch_folder
from fill_assets.storage.files import sha256_of, whole_file
from fill_assets.storage.formats import Format

if TYPE_CHECKING:
    from resources.archive import Archive

PLAN_SCHEMA = pa.schema([("key", pa.string()), ("agency", pa.string()), ("chunk", pa.int32())])

_PASS_MANIFEST = Advice("Pass the ETL's manifest.parquet with {}.", Option("manifest"))
_MANIFEST = Format(1, _PASS_MANIFEST)
_KEYS = pa.schema([("key", pa.string())])
_TEXT = (".csv", ".tsv", ".txt", "")
_FOLDER, _SUFFIX = "/comments/", ".json"
_KEYS_IN_SCOPE = f"""
    SELECT key FROM read_parquet($manifest, hive_partitioning = false)
    WHERE contains(key, '{_FOLDER}') AND ($kind = 'all' OR split_part(key, '/', if($kind = 'agency', 2, 3)) = $value)
"""
_COMMENT_KEYS = f"{_KEYS_IN_SCOPE} AND ends_with(key, '{_SUFFIX}')"
_MARKERS = f"{_KEYS_IN_SCOPE} AND ends_with(key, '_UNAVAILABLE')"
_UNSAFE_KEY = r"""
    starts_with(key, '/') OR contains('/' || key, '/../') OR contains(key, '..\') OR contains(key, chr(0))
    OR split_part(key, '/', 2) IN ('', '.') OR strlen(split_part(key, '/', 2)) > 60 OR strlen(key) > 1024
"""


@dataclass(frozen=True)
class Planned:
    path: Path
    shape: str
    chunks: int
    new_keys: int
    manifest_keys: int
    markers: int
    """The `_UNAVAILABLE` markers: comments that the archive could not fetch."""
    planned_once: Verdict

    def tell(self, reporter: Reporter) -> None:
        keys = counted(self.new_keys, "new key")
        reporter.say(f"Planned {keys}; shape {self.shape} has {counted(self.chunks, 'chunk')}.")
        if self.markers:
            reporter.say(f"{self.markers:,} _UNAVAILABLE markers stand for comments that the archive does not have.")


def is_comment_key(key: str) -> bool:
    return _FOLDER in key and key.endswith(_SUFFIX)


def plan(
    work: WorkDir, archive: "Archive", manifest: Path | str | None, shape: str, scope: PlanScope, *, choose: bool = True
) -> Planned:
    """Plan the manifest's keys that no earlier plan of this shape holds, and `choose` the shape for the later steps."""
    with work.exclusive(work.plans), scratch_folder(work.plans / ".work") as scratch, duck.connect(scratch) as db:
        if not manifest:
            manifest = work.manifest if work.sandbox() else list_archive(archive, scope, scratch / "listing.parquet")
        manifest = Path(manifest).expanduser()
        listing = _from_text(manifest, scratch / "keys.parquet") if manifest.suffix.lower() in _TEXT else manifest
        query: dict[str, object] = {"manifest": duck.literally([listing]), "kind": scope.kind, "value": scope.value}
        manifest_keys = _count_keys(db, listing, query, scope)
        path = plan_path(work, manifest, shape, scope)
        new_keys = 0 if path.exists() else _write_plan(db, query, chunks.plan_files(work, shape), path, scope)
        if choose:
            chunks.set_last_shape(work, shape)
        [(markers,)] = db.execute(f"SELECT count(*) FROM ({_MARKERS})", query).fetchall()
        planned_once = _planned_once(db, query, chunks.plan_files(work, shape))
        return Planned(path, shape, len(chunks.chunks_of(work, shape)), new_keys, manifest_keys, markers, planned_once)


def never_planned_twice(work: WorkDir, shape: str) -> Verdict:
    """As much of `planned_once` as the plans can show without their manifests."""
    plans = chunks.plan_files(work, shape)
    with duck.connect(work.root) as db:
        verdict = _planned_once(db, {"manifest": duck.literally(plans), "kind": "all", "value": ""}, plans)
    return replace(verdict, expected="each planned key in exactly one chunk")


def list_archive(archive: "Archive", scope: PlanScope, target: Path, on_count: Callable[[int], object] = int) -> Path:
    """Write a manifest from the archive's own listing, telling `on_count` how many keys it has so far."""
    prefixes = [f"{ARCHIVE_ROOT}/{scope.value}" if scope.kind == "agency" else ARCHIVE_ROOT]
    if scope.kind == "docket":
        prefixes = [f"{folder}/{scope.value}" for folder in archive.folders(ARCHIVE_ROOT)]
    count = 0
    with stored.writer(target, _KEYS, _MANIFEST) as out:
        for prefix in prefixes:
            for keys in archive.keys(prefix):
                out.write_table(pa.table([keys], _KEYS))
                on_count(count := count + len(keys))
    return target


def _from_text(manifest: Path, target: Path) -> Path:
    """A CSV file with a column `key`, or one key a line."""
    if not manifest.is_file():
        raise Refused(f"There is no file {manifest}.", _PASS_MANIFEST)
    with stored.writer(target, _KEYS, _MANIFEST) as out:
        for keys in read_column(manifest, "key"):
            out.write_table(pa.table([pc.utf8_trim_whitespace(keys)], ["key"]).cast(_KEYS))
    return target


def plan_path(work: WorkDir, manifest: Path, shape: str, scope: PlanScope) -> Path:
    """A narrowed plan has a name of its own, so that the whole manifest can still be planned after it."""
    digest = sha256_of(manifest)
    if scope.value:
        digest = hashlib.sha256(f"{digest} {scope.key}".encode()).hexdigest()
    return work.plans / f"{digest[:16]}-{shape}.parquet"


def _count_keys(db: DuckDBPyConnection, manifest: Path, query: dict[str, object], scope: PlanScope) -> int:
    with stored.opened(manifest, _MANIFEST) as file:
        schema = file.schema_arrow
    if "key" not in schema.names or "string" not in str(schema.field("key").type):
        raise Refused(f"{manifest} has no string column `key` (it has {', '.join(schema.names)}).", _PASS_MANIFEST)
    try:
        [(count, unsafe)] = db.execute(
            f"SELECT count(*), min(key) FILTER ({_UNSAFE_KEY}) FROM ({_COMMENT_KEYS})", query
        ).fetchall()
    except DuckDBError as error:
        raise Refused(f"{manifest} is damaged ({first_line(error)}).", _PASS_MANIFEST) from None
    if unsafe is not None:
        raise Refused(
            f"The key {unsafe[:200]!r} is unsafe: it would escape the work directory or is too long to store. "
            "Remove it from the manifest."
        )
    if not count:
        where = f" of {scope}" if scope.value else ""
        raise Refused(f"The manifest or listing has no comment key{where}. Check the spelling, manifest and archive.")
    return int(count)


def _write_plan(
    db: DuckDBPyConnection, query: dict[str, object], earlier: list[Path], path: Path, scope: PlanScope
) -> int:
    keys = _COMMENT_KEYS
    if earlier:
        keys = f"FROM ({keys}) ANTI JOIN read_parquet($earlier, hive_partitioning = false) USING (key)"
        query = {**query, "earlier": duck.literally(earlier)}
    ordered = db.execute(f"SELECT key, split_part(key, '/', 2) AS agency FROM ({keys}) ORDER BY agency, key", query)
    count, properties = 0, chunks.scopes_property([scope])
    with whole_file(path) as scratch, stored.writer(scratch, PLAN_SCHEMA, chunks.PLAN, properties) as out:
        for chunk in _cut(_distinct(ordered.to_arrow_reader(100_000))):
            out.write_table(chunk)
            count += chunk.num_rows
    return count


def _distinct(ordered: Iterator[pa.RecordBatch]) -> Iterator[pa.Table]:
    """Drop repeated keys, which sorting has put side by side."""
    last = pa.array([""])
    for batch in ordered:
        before = pa.concat_arrays([last, batch["key"]])
        last = before[-1:]
        yield pa.table(batch).filter(pc.not_equal(batch["key"], before[:-1]))


def _cut(ordered: Iterator[pa.Table]) -> Iterator[pa.Table]:
    agency, number, waiting = None, 0, PLAN_SCHEMA.empty_table().drop_columns("chunk")

    def numbered(keys: pa.Table) -> pa.Table:
        return keys.append_column("chunk", pa.repeat(pa.scalar(number, pa.int32()), keys.num_rows))

    for table in ordered:
        start = 0
        for run in pc.value_counts(table["agency"]).to_pylist():
            if run["values"] != agency:
                if waiting.num_rows:
                    yield numbered(waiting)
                agency, number, waiting = run["values"], 0, waiting[:0]
            waiting = pa.concat_tables([waiting, table.slice(start, run["counts"])])
            start += run["counts"]
            while waiting.num_rows >= chunks.CHUNK_KEYS:
                yield numbered(waiting[: chunks.CHUNK_KEYS])
                number, waiting = number + 1, waiting[chunks.CHUNK_KEYS :]
    if waiting.num_rows:
        yield numbered(waiting)


def _planned_once(db: DuckDBPyConnection, query: dict[str, object], plans: list[Path]) -> Verdict:
    for identity in ("hash(key)", "key"):  # Hashes are far quicker, but two keys with one would look like a repeat.
        [(missing, repeated)] = db.execute(
            f"""
            SELECT count(*) FILTER (planned = 0), count(*) FILTER (planned > 1) FROM (
                SELECT count(*) FILTER (in_plan) AS planned FROM (
                    SELECT key, false AS in_plan FROM ({_COMMENT_KEYS})
                    UNION ALL SELECT key, true FROM read_parquet($plans, hive_partitioning = false)
                ) GROUP BY {identity}
            )""",
            {**query, "plans": duck.literally(plans)},
        ).fetchall()
        if not repeated:
            break
    return Verdict(
        "planned_once",
        missing == repeated == 0,
        "each comment key in exactly one chunk",
        f"{missing} keys in none and {repeated} in several",
        "Remove the plan files that were added or changed by hand, and plan again.",
    )
