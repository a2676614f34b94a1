"""Has DuckDB compare a table before and after one commit with the changes that were planned.

It decodes every column, and uses neither the writer's code for rows, deletes and digests nor the pre-images.
"""

import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from duckdb import DuckDBPyConnection
from pyiceberg.manifest import DataFile
from pyiceberg.transforms import BucketTransform
from pyiceberg.types import NestedField, StructType

from fill_assets import duck
from fill_assets.engine import duck_rows
from fill_assets.engine.prepare.fill_file import FillFile
from fill_assets.executor import in_order
from fill_assets.iceberg import manifest_validation
from fill_assets.iceberg.ordered import FLOATS, ordered
from fill_assets.iceberg.table_state import TableState
from fill_assets.state.spec import EXISTING, FILE, POSITION

_TOTALS = {
    "changed": "count(*) FILTER (touched AND planned)",
    "unchanged": "count(*) FILTER (touched AND was AND still)",
    "overwritten": "count(*) FILTER (touched AND overwrites)",
    "net_rows": "coalesce(sum(if(was, -1, 1)) FILTER (was <> still), 0)",
    "net_digest": """coalesce(sum(digest) FILTER (still AND NOT was), 0)
                     - coalesce(sum(digest) FILTER (was AND NOT still), 0)""",
}


@dataclass(frozen=True)
class AuditedCommit:
    """What the audit of one commit needs, apart from the planned changes. It can be sent to a worker."""

    before: TableState
    after: TableState
    originals: frozenset[str]
    columns: tuple[str, ...]
    deletes: dict[str, list[str]]
    """For each data file that the commit may have touched, the delete files that name it."""


class DeleteFiles:
    """Which delete files name which data files. Each is read once, however many commits are audited."""

    def __init__(self) -> None:
        self._manifests: set[str] = set()
        self._named: dict[str, list[str]] = {}
        self._naming = defaultdict[str, list[str]](list)

    def of(
        self, db: DuckDBPyConnection, before: TableState, after: TableState, originals: list[str]
    ) -> dict[str, list[str]]:
        for state in (before, after):
            self._learn(db, state)
        old, new = before.files.entries, after.files.entries
        differing = (path for path in after.files.relisted(before.files) if (path in old) != (path in new))
        paths = {*originals, *(target for path in differing for target in self._named.get(path, [path]))}
        return {
            path: [file for file in self._naming.get(path, ()) if file in old or file in new]
            for path in sorted(paths)
            if path in before.data_files or path in after.data_files
        }

    def _learn(self, db: DuckDBPyConnection, state: TableState) -> None:
        for manifest, listing in state.files.by_manifest():
            if manifest.manifest_path not in self._manifests:
                for path in listing.deletes.keys() - self._named.keys():
                    self._named[path] = list(_rows_named(db, state, listing.deletes[path]))
                    for target in self._named[path]:
                        self._naming[target].append(path)
                self._manifests.add(manifest.manifest_path)


def _rows_named(db: DuckDBPyConnection, state: TableState, file: DataFile) -> dict[str, int]:
    with state.store.local(file.file_path, file.file_size_in_bytes) as local:
        query = f"SELECT file_path, count(*) FROM {duck.parquet('?')} GROUP BY ALL"
        return dict(db.execute(query, [duck.literally([local])]).fetchall())


class Comparison:
    """The rows that went, as the fill would leave them, must be the rows that came."""

    def __init__(self, db: DuckDBPyConnection, commit: AuditedCommit, fill: FillFile, scratch: Path) -> None:
        self.db = db
        self.commit = commit
        self.after = commit.after
        self.fill = fill
        self.scratch = scratch
        self.old_files = commit.before.files.entries
        self.new_files = commit.after.files.entries
        self.in_fill = {name: f"s{n}" for n, name in enumerate(fill.schema.names)}

    def run(self) -> tuple[int, list[str]]:
        """The number of rows changed, and the faults."""
        untrue = [*manifest_validation.of_manifest_list(self.after), *self._load_deletes()]
        totals = dict.fromkeys(_TOTALS, 0)
        for of_file, false in in_order(self._measured, self.commit.deletes):
            totals = {name: totals[name] + count for name, count in zip(_TOTALS, of_file, strict=True)}
            untrue += false
        lost, stray = self._unmatched() if totals["net_rows"] or totals["net_digest"] else (0, 0)
        faults = {
            "planned rows left unchanged": totals["unchanged"],
            "rows whose existing value the plan overwrites": totals["overwritten"],
            "rows lost or altered": lost,
            "rows that no plan accounts for": stray,
            f"false statements in the manifests, such as {min(untrue, default='')}": len(untrue),
        }
        return totals["changed"], [f"{fault}: {count:,}" for fault, count in faults.items() if count]

    def _file(self, path: str) -> DataFile:
        return (self.new_files.get(path) or self.old_files[path]).data_file

    def _load_deletes(self) -> Iterator[str]:
        """Load the delete files into the table `deleted`, and yield what the new ones' entries misstate."""
        self.db.execute("CREATE TABLE deleted (path VARCHAR, pos BIGINT, before BOOLEAN, after BOOLEAN)")
        for path in {path for paths in self.commit.deletes.values() for path in paths}:
            with self.after.store.local(path, self._file(path).file_size_in_bytes) as local:
                self.db.execute(
                    f"INSERT INTO deleted SELECT file_path, pos, ?, ? FROM {duck.parquet('?')} WHERE file_path IN ?",
                    [path in self.old_files, path in self.new_files, duck.literally([local]), [*self.commit.deletes]],
                )
        for path in self.after.files.relisted(self.commit.before.files):
            if path not in self.old_files and path not in self.after.data_files:
                named = _rows_named(self.db, self.after, file := self._file(path))
                yield from manifest_validation.of_delete_file(self.after, file, sum(named.values()), named)

    def _measured(self, path: str) -> tuple[list[int], list[str]]:
        """In one pass: a file's share of the totals and, if it is new, what its entry misstates."""
        measures = None if path in self.old_files else Measures(self.after, self._file(path))
        listed = [*_TOTALS.values(), *(measures.sql if measures else ())]
        with self._rows(path) as (db, rows, parameters):
            [found] = db.execute(f"SELECT {', '.join(listed)} FROM ({rows})", parameters).fetchall()
        return list(found[: len(_TOTALS)]), measures.misstatements(found[len(_TOTALS) :]) if measures else []

    def _unmatched(self) -> tuple[int, int]:
        """Only once the sums differ are the digests kept, to count the rows that went and came without a partner."""
        self.db.execute("CREATE TABLE moved (digest UBIGINT, net INTEGER)")
        for path in self.commit.deletes:
            with self._rows(path) as (db, rows, parameters):
                moved = f"SELECT digest, if(was, -1, 1) FROM ({rows}) WHERE was <> still"
                db.execute(f"INSERT INTO moved {moved}", parameters)
        [(lost, stray)] = self.db.execute(
            """SELECT coalesce(sum(-net) FILTER (net < 0), 0), coalesce(sum(net) FILTER (net > 0), 0)
               FROM (SELECT sum(net) AS net FROM moved GROUP BY digest)"""
        ).fetchall()
        return lost, stray

    @contextmanager
    def _rows(self, path: str) -> Iterator[tuple[DuckDBPyConnection, str, dict[str, Any]]]:
        """SQL for all rows of a file, each with the digest that it has once the plan is applied."""
        file, fields = self._file(path), self.after.schema.fields
        stored = ", ".join(f"{duck_rows.hashed(f'c{f.field_id}', f)} AS h{f.field_id}" for f in fields)
        hashes = {f.field_id: f"h{f.field_id}" for f in fields}
        overwrites = ["false"]
        planned = []
        for field in (f for f in fields if f.name in self.commit.columns and path in self.commit.originals):
            key = field.field_id
            new = self._planned(field.name, field)
            existing = self._planned(EXISTING + field.name, field)
            changes = f"{new} IS NOT NULL OR {existing} IS NOT NULL"
            planned.append(f"if({changes}, {duck_rows.hashed(new, field)}, NULL) AS new{key}")
            if EXISTING + field.name in self.in_fill:
                planned.append(f"{existing} AS existing{key}")
                existing = f"existing{key}"
            overwrites.append(f"(new{key} IS NOT NULL AND c{key} IS DISTINCT FROM {existing})")
            hashes[key] = f"coalesce(new{key}, h{key})"

        with (
            self.after.store.local(path, file.file_size_in_bytes) as local,
            self._changes_of(path) as changes_file,
            self.db.cursor() as db,
        ):
            scan = duck_rows.scan(db, self.after, file, local)
            parameters, plan = dict(scan.parameters), ""
            if planned:
                parameters |= {"path": path, "fill": duck.literally([changes_file])}
                plan = f"""LEFT JOIN (
                    SELECT {self.in_fill[POSITION]} AS _pos, {", ".join(planned)}
                    FROM {duck_rows.by_place("$fill", len(self.in_fill))} WHERE {self.in_fill[FILE]} = $path
                ) ON _pos = pos"""
            live = {"before": str(path in self.old_files), "after": str(path in self.new_files)}
            if self.commit.deletes[path]:
                parameters["path"] = path
                gone = "{} AND pos NOT IN (SELECT pos FROM deleted WHERE path = $path AND {})"
                live = {side: gone.format(listed, side) for side, listed in live.items()}
            # DuckDB combines the hashes of columns too simply for a sum, so the result is hashed again.
            rows = f"""
                SELECT *, was <> still OR (was AND planned) AS touched FROM (
                    SELECT *, hash(hash({", ".join(hashes.values())})) AS digest,
                           {" OR ".join(overwrites)} AS overwrites,
                           {"_pos IS NOT NULL" if planned else "false"} AS planned
                    FROM (SELECT *, {stored}, {live["before"]} AS was, {live["after"]} AS still FROM ({scan.sql}))
                    {plan}
                )"""
            yield db, rows, parameters

    @contextmanager
    def _changes_of(self, path: str) -> Iterator[Path]:
        """Each query parses the footer of the changes, so it is given only those of its file."""
        with tempfile.NamedTemporaryFile(suffix=".parquet", dir=self.scratch) as out:
            self.fill.extract([path], out)
            out.flush()
            yield Path(out.name)

    def _planned(self, name: str, field: NestedField) -> str:
        return duck_rows.comparable(self.in_fill[name], field) if name in self.in_fill else "NULL"


class Measures:
    """Every row counts, deleted or not. Only a bucket needs all its values: the other transforms keep their order."""

    def __init__(self, state: TableState, file: DataFile) -> None:
        self._state, self._file, self._keys = state, file, list[int]()
        self.sql = ["count(*)"]
        """Aggregates over a `duck_rows.Scan`."""
        bucketed = {f.source_id for f in state.specs[file.spec_id].fields if isinstance(f.transform, BucketTransform)}
        for field, cell in _primitives(state.schema.fields, "v"):
            is_float = isinstance(field.field_type, FLOATS)
            nans = f"count(*) FILTER (isnan({cell}::DOUBLE))" if is_float else "0"
            number = f"if(isnan({cell}::DOUBLE), NULL, {cell}::DOUBLE)" if is_float else cell
            every = f"list(DISTINCT {cell})" if field.field_id in bucketed else "[]"
            self._keys.append(field.field_id)
            self.sql.append(f"(count({cell}), {nans}, min({number}), max({number}), {every})")

    def misstatements(self, results: Sequence[Any]) -> list[str]:
        (rows, *measured), seen = results, {}
        for key, (values, nans, least, most, distinct) in zip(self._keys, measured, strict=True):
            cells = [ordered(cell) for cell in (least, most, *(distinct or ())) if cell is not None]
            seen[key] = manifest_validation.Seen(rows - values, nans, ordered(least), ordered(most), cells)
        return list(manifest_validation.of_data_file(self._state, self._file, rows, seen))


def _primitives(fields: Iterable[NestedField], prefix: str) -> Iterator[tuple[NestedField, str]]:
    """The fields outside any list or map, each with its SQL."""
    for field in fields:
        cell = f"{prefix}{field.field_id}"
        if isinstance(field.field_type, StructType):
            yield from _primitives(field.field_type.fields, f"{cell}.f")
        elif field.field_type.is_primitive:
            yield field, cell
