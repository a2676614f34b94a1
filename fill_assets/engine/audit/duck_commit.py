"""Has DuckDB compare a table before and after one commit with the changes that were planned.

It decodes every column, and uses neither the writer's code for rows, deletes and digests nor the pre-images.
"""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pyarrow as pa
from duckdb import DuckDBPyConnection
from pyiceberg.manifest import DataFile
from pyiceberg.schema import Schema
from pyiceberg.transforms import BucketTransform
from pyiceberg.types import NestedField
from pyroaring import BitMap

from fill_assets import duck
from fill_assets.engine import duck_rows
from fill_assets.engine.audit import duck_lineage
from fill_assets.engine.duck_deletes import EqualityReading, PositionReading
from fill_assets.engine.prepare.fill_file import FillFile
from fill_assets.executor import in_order
from fill_assets.iceberg import manifest_validation
from fill_assets.iceberg.ordered import FLOATS, ordered
from fill_assets.iceberg.positions import to_indices
from fill_assets.iceberg.table_state import TableState
from fill_assets.state.spec import EXISTING, FILE, POSITION

_TOTALS = {
    "changed": "count(*) FILTER (touched AND planned)",
    "unchanged": "count(*) FILTER (touched AND was AND still)",
    "overwritten": "count(*) FILTER (touched AND overwrites)",
    "net_rows": "coalesce(sum(if(was, -1, 1)) FILTER (was <> still), 0)",
}
_NET = "coalesce(sum({0}) FILTER (still AND NOT was), 0) - coalesce(sum({0}) FILTER (was AND NOT still), 0)"
_OF_LINEAGE = {
    "with_id": "rows with another _row_id",
    "with_lineage": "rows with a wrong _last_updated_sequence_number",
}
"""Digests of which each covers more of a row than the one before, with the fault that it is the first to show."""


@dataclass(frozen=True)
class AuditedCommit:
    """What the audit of one commit needs, apart from the planned changes. It can be sent to a worker."""

    before: TableState
    after: TableState
    originals: frozenset[str]
    columns: tuple[str, ...]
    deleted: dict[str, dict[str, BitMap]]
    """For each data file that the commit may have touched, and each side that has it, the rows deleted by position."""
    untrue: list[str]
    """What the entries of the new delete files misstate."""

    @classmethod
    def read(
        cls,
        db: DuckDBPyConnection,
        deletes: PositionReading,
        before: TableState,
        after: TableState,
        originals: list[str],
        columns: tuple[str, ...],
    ) -> "AuditedCommit":
        sides = {"before": before, "after": after}
        for state in sides.values():
            deletes.learn(db, state)
        paths = set(originals)
        for state, other in ((before, after), (after, before)):
            for key in state.files.not_in(other.files):
                # What is neither a data file nor names any is an equality delete, which may reach them all.
                paths.update([key] if key in state.data_files else deletes.targets.get(key, state.data_files))
        deleted = {
            path: {side: deletes.deleted(state, path) for side, state in sides.items() if path in state.data_files}
            for path in sorted(paths)
            if path in before.data_files or path in after.data_files
        }
        untrue: list[str] = []
        for key in after.files.not_in(before.files):
            if key in deletes.targets:
                file, rows = after.files.entries[key].data_file, deletes.rows(after, key)
                untrue += manifest_validation.of_delete_file(after, file, rows, deletes.targets[key])
        return cls(before, after, frozenset(originals), columns, deleted, untrue)


class Comparison:
    """The rows that went, as the fill would leave them, must be the rows that came."""

    def __init__(
        self, db: DuckDBPyConnection, commit: AuditedCommit, fill: FillFile, scratch: Path, by_equality: EqualityReading
    ) -> None:
        self.db = db
        self.commit = commit
        self.after = commit.after
        self.fill = fill
        self.scratch = scratch
        self.old_files = commit.before.files.entries
        self.new_files = commit.after.files.entries
        self.in_fill = {name: f"s{n}" for n, name in enumerate(fill.schema.names)}
        self.sides = {"before": commit.before, "after": commit.after}
        self.equal = {
            side: by_equality.deleted(db, state, state.data_files.among(commit.deleted))
            for side, state in self.sides.items()
        }
        self.lineage, self.scanned = None, commit.after
        if duck_lineage.has_lineage(commit.before, commit.after):
            self.lineage = duck_lineage.CommitLineage(commit.before, commit.after, commit.deleted)
            self.scanned = replace(commit.after, planned=Schema(*commit.after.schema.fields, *duck_lineage.FIELDS))
        digests = ["digest", *(_OF_LINEAGE if self.lineage else ())]
        self.totals = _TOTALS | {digest: _NET.format(digest) for digest in digests}

    def run(self) -> tuple[int, list[str]]:
        """The number of rows changed, and the faults."""
        untrue = {
            *self.commit.untrue,
            *manifest_validation.of_manifest_list(self.after),
            *manifest_validation.of_inheritance(self.commit.before, self.after),
            *(self.lineage.misstatements() if self.lineage else ()),
        }
        totals = dict.fromkeys(self.totals, 0)
        for of_file, false in in_order(self._measured, self.commit.deleted):
            totals = {name: totals[name] + count for name, count in zip(self.totals, of_file, strict=True)}
            untrue.update(false)
        lost, stray = self._unmatched("digest") if totals["net_rows"] or totals["digest"] else (0, 0)
        of_lineage = next((digest for digest in _OF_LINEAGE if totals.get(digest) and not (lost or stray)), None)
        faults = {
            "planned rows left unchanged": totals["unchanged"],
            "rows whose existing value the plan overwrites": totals["overwritten"],
            "rows lost or altered": lost,
            "rows that no plan accounts for": stray,
            **({_OF_LINEAGE[of_lineage]: self._unmatched(of_lineage)[0]} if of_lineage else {}),
            f"false statements in the manifests, such as {min(untrue, default='')}": len(untrue),
        }
        return totals["changed"], [f"{fault}: {count:,}" for fault, count in faults.items() if count]

    def _file(self, path: str) -> DataFile:
        return (self.new_files.get(path) or self.old_files[path]).data_file

    def _measured(self, path: str) -> tuple[list[int], list[str]]:
        """In one pass: a file's share of the totals and, if it is new, what its entry misstates."""
        measures = None if path in self.old_files else Measures(self.after, self._file(path))
        listed = [*self.totals.values(), *(measures.sql if measures else ())]
        with self._rows(path) as (db, rows, parameters):
            [found] = db.execute(f"SELECT {', '.join(listed)} FROM ({rows})", parameters).fetchall()
        count = len(self.totals)
        return list(found[:count]), measures.misstatements(found[count:]) if measures else []

    def _unmatched(self, digest: str) -> tuple[int, int]:
        """Only once the sums differ are the digests kept, to count the rows that went and came without a partner."""
        self.db.execute("CREATE OR REPLACE TABLE moved (digest UBIGINT, net INTEGER)")
        for path in self.commit.deleted:
            with self._rows(path) as (db, rows, parameters):
                moved = f"SELECT {digest}, if(was, -1, 1) FROM ({rows}) WHERE was <> still"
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
            scan = duck_rows.scan(db, self.scanned, file, local)
            parameters, plan = dict(scan.parameters), ""
            if planned:
                parameters |= {"path": path, "fill": duck.literally([changes_file])}
                plan = f"""LEFT JOIN (
                    SELECT {self.in_fill[POSITION]} AS _pos, {", ".join(planned)}
                    FROM {duck_rows.by_place("$fill", len(self.in_fill))} WHERE {self.in_fill[FILE]} = $path
                ) ON _pos = pos"""
            live = {side: self._live(db, side, path) for side in self.sides}
            of_lineage = ""
            if self.lineage:
                of_lineage = f"""hash(hash(digest, {self.lineage.row_id(path)})) AS with_id,
                    hash(hash(with_id, {self.lineage.last_updated(path, "planned")})) AS with_lineage,"""
            # DuckDB combines the hashes of columns too simply for a sum, so the result is hashed again.
            rows = f"""
                SELECT *, {of_lineage} was <> still OR (was AND planned) AS touched FROM (
                    SELECT *, hash(hash({", ".join(hashes.values())})) AS digest,
                           {" OR ".join(overwrites)} AS overwrites,
                           {"_pos IS NOT NULL" if planned else "false"} AS planned
                    FROM (SELECT *, {stored}, {live["before"]} AS was, {live["after"]} AS still FROM ({scan.sql}))
                    {plan}
                )"""
            yield db, rows, parameters

    def _live(self, db: DuckDBPyConnection, side: str, path: str) -> str:
        """SQL for whether the snapshot on one side of the commit shows a row of the file."""
        if side not in self.commit.deleted[path]:
            return "false"
        if not (deleted := self.commit.deleted[path][side] | self.equal[side][path]):
            return "true"
        db.register(f"deleted_{side}", pa.table({"pos": to_indices(deleted)}))
        return f"pos NOT IN (SELECT pos FROM deleted_{side})"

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
        for field, cell in duck_rows.primitives(state.schema.fields):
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
