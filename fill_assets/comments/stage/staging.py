"""Writes the staged read, and checks it against the parts with two engines."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import msgspec
import pyarrow as pa

from fill_assets import duck
from fill_assets.advice import Advice, Command
from fill_assets.comments.read import chunks as plans
from fill_assets.comments.read.chunks import chunks_of, read_chunks
from fill_assets.comments.read.reader import keys_accounted
from fill_assets.comments.record.copy import OTHER_ATTRIBUTES
from fill_assets.comments.record.profile import Profile
from fill_assets.comments.stage import copies
from fill_assets.engine.digest import MODULUS, digest_cells, fingerprint
from fill_assets.engine.sources.values import Unit
from fill_assets.engine.verdict import Verdict
from fill_assets.executor import in_order
from fill_assets.parquet import stored
from fill_assets.reporter import Reporter, counted
from fill_assets.state.workdir import WorkDir
from fill_assets.storage.files import now, read_record, sha256_of, whole_file, write_bytes, write_record
from fill_assets.storage.formats import Format

READS, _RECORD = "reads.parquet", "staging.json"
_NO_FILE_KEPT = "No new file was kept. Stage again; if this recurs, delete the parts and read them again."


@dataclass(frozen=True)
class Staging:
    """staging.json"""

    FORMAT: ClassVar[Format] = Format(1, Advice("Run {} again.", Command("stage")))

    sha256: str
    rows: int
    bytes: int
    profile: str
    columns: tuple[str, ...]
    shape: str
    parts: int
    unreadable: int
    staged_at: str


def stage(
    work: WorkDir, out: Path, profile: Profile, reporter: Reporter, opener: duck.Opener = duck.plain
) -> tuple[Staging, list[Verdict]]:
    chunks = read_chunks(work)
    source = copies.from_parts(chunks, profile)
    path, record = out / READS, out / _RECORD
    keys_accounted(chunks).require()
    schema, comparer = copies.staged_schema(profile), _Comparer(work, profile, reporter, opener)
    with whole_file(path) as scratch:
        properties = {
            copies.PROFILE_PROPERTY: msgspec.json.encode(profile).decode(),
            copies.SHAPE_PROPERTY: chunks[0].shape,
        }
        with stored.writer(scratch, schema, copies.STAGED, properties | plans.scopes_property(source.scopes)) as writer:
            by_arrow = comparer.tally(source, "stage", writer.write_table)
        verdicts = [_nothing_private(scratch, profile)]
        verdicts[0].require()
        staged = copies.from_staged(scratch, profile)
        verdicts.append(comparer.agreement(scratch, staged, by_arrow, _NO_FILE_KEPT))
        verdicts[1].require()
    sha256 = sha256_of(path)
    verdicts.append(kept_as_checked := Verdict.compare("digest", staged.sha256, sha256, _NO_FILE_KEPT))
    if not kept_as_checked.passed:
        path.unlink()
    kept_as_checked.require()
    write_bytes(copies.digest_file(path), f"{sha256}  {READS}\n".encode())
    staging = Staging(
        sha256=sha256,
        rows=staged.count,
        bytes=path.stat().st_size,
        profile=profile.name,
        columns=profile.columns,
        shape=chunks[0].shape,
        parts=len(chunks),
        unreadable=sum(chunk.size for chunk in chunks) - source.count,
        staged_at=now(),
    )
    write_record(record, staging)
    reporter.say(f"Staged {counted(staged.count, 'copy')} in {path}, sha256 {sha256}.")
    return staging, verdicts


def check_staged(work: WorkDir, path: Path, reporter: Reporter, opener: duck.Opener = duck.plain) -> list[Verdict]:
    """The verdicts on a file that was staged earlier, made anew."""
    if not (digest := copies.digest_matches(path, sha256_of(path))).passed:
        return [digest]
    profile = copies.staged_profile(path) or Profile("none", ())
    parts, staged = copies.from_parts(read_chunks(work), profile), copies.from_staged(path, profile)
    comparer = _Comparer(work, profile, reporter, opener)
    agreement = comparer.agreement(path, staged, comparer.tally(parts, "check"), "Stage again.")
    return [digest, _nothing_private(path, profile), agreement]


def staged_in(work: WorkDir) -> dict[str, Staging]:
    """The record of each staged read in the work directory, by the name of its folder."""
    records = sorted(work.staged("").glob(f"*/{_RECORD}"))
    return {path.parent.name: read_record(path, Staging) for path in records if path.with_name(READS).exists()}


def is_up_to_date(work: WorkDir, path: Path, profile: Profile) -> bool:
    """It was staged for this profile, in the chosen shape, and nothing has been planned since."""
    if not (path.is_file() and path.with_name(_RECORD).is_file()):
        return False
    staging = read_record(path.with_name(_RECORD), Staging)
    return (
        (staging.shape, staging.parts) == (plans.last_shape(work), len(chunks_of(work, staging.shape)))
        and plans.scopes_of(path, copies.STAGED) == plans.planned_scopes(work, staging.shape)
        and copies.staged_profile(path) == profile
    )


def require_public(path: Path) -> None:
    """Refuse to publish a file that `stage` did not write, or that has a column it would not."""
    _nothing_private(path, copies.staged_profile(path) or Profile("none", ())).require()


def _nothing_private(path: Path, profile: Profile) -> Verdict:
    with stored.opened(path, copies.STAGED) as file:
        found = file.schema_arrow.names
    expected = ", ".join((*copies.IDENTITY, *profile.columns))
    return Verdict.compare("no_private_column", expected, ", ".join(found), "It must not be published. Stage again.")


@dataclass(frozen=True)
class _Comparer:
    """Compares a staged read with the parts, in a profile's columns."""

    work: WorkDir
    profile: Profile
    reporter: Reporter
    opener: duck.Opener

    def tally(self, source: copies.SourceRows, step: str, keep: Callable[[pa.Table], object] = len) -> tuple[int, int]:
        """Count and fingerprint the copies, handing each run of them to `keep`."""
        columns = copies.staged_schema(self.profile).names

        def load(unit: Unit) -> tuple[pa.Table, int]:
            table = unit.load(columns)
            return table, sum(fingerprint(digest_cells(enumerate(b.columns), b.num_rows)) for b in table.to_batches())

        rows = total = 0
        with self.reporter.progress(step, source.count, "copies") as advance:
            for table, mark in in_order(load, source.units):
                if table.num_rows:
                    keep(table)
                rows, total = rows + table.num_rows, (total + mark) % MODULUS
                advance(table.num_rows)
        return rows, total

    def agreement(self, path: Path, staged: copies.SourceRows, of_parts: tuple[int, int], remedy: str) -> Verdict:
        by_arrow = self.tally(staged, "check") == of_parts
        by_duckdb = self._duckdb_agrees(path)
        return Verdict(
            "agrees_with_parts",
            by_arrow and by_duckdb,
            f"the {of_parts[0]:,} copies of the parts, by Arrow and by DuckDB",
            f"{staged.count:,} copies; the same by Arrow: {by_arrow}, by DuckDB: {by_duckdb}",
            remedy,
        )

    def _duckdb_agrees(self, path: Path) -> bool:
        """Project the parts again in SQL, sharing no code with the writer."""
        chunks = read_chunks(self.work)
        in_parts, in_file = [], []
        for column in (*copies.IDENTITY, *self.profile.columns):
            attribute, name = self.profile.attributes.get(column), duck.quoted(column)
            in_file.append(f"json({name})" if attribute else name)
            if attribute is None:
                in_parts.append(name)
            elif (holder := copies.part_column(attribute)) == OTHER_ATTRIBUTES:
                in_parts.append(f"json_extract({holder}, '$.{attribute}')")
            else:
                in_parts.append(f"to_json({holder})")
        with duck.connect(self.work.root, self.opener) as db:
            parts, staged = (
                db.execute(
                    f"SELECT count(*), sum(hash({', '.join(map(duck.hashed, cells))})) FROM {duck.parquet('?')}",
                    [duck.literally(files)],
                ).fetchall()
                for cells, files in ((in_parts, [chunk.part for chunk in chunks]), (in_file, [path]))
            )
        return parts == staged
