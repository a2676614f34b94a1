"""A query over tables of the catalog.

It is first planned over empty tables, which shows the columns that it needs. Our own reader then streams those into
tables of DuckDB's, which spill, and can be scanned any number of times.
"""

import json
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import pyarrow as pa
from duckdb import DuckDBPyConnection

from fill_assets.advice import Advice, Option
from fill_assets.duck import quoted
from fill_assets.engine.sources.query import in_duckdb
from fill_assets.engine.sources.query.result import Batches, Result
from fill_assets.engine.sources.query.text import with_default_quoted
from fill_assets.engine.sources.sql.references import holds_namesakes
from fill_assets.engine.sources.sql.syntax import Node, columns_passed_on, names_in, relations_in
from fill_assets.engine.sources.table import state_of, units_of
from fill_assets.errors import Refused, UsageError
from fill_assets.executor import in_order, reader_threads
from fill_assets.iceberg.table_state import TableState
from fill_assets.iceberg.v3_types import holds_nanoseconds
from fill_assets.names import alike

_GENERATORS = ("range", "generate_series", "unnest", "repeat", "json_each", "json_tree")
"""The table functions that make rows from their arguments alone."""
_ONLY_TABLES = Advice(
    "A query reads only tables of the catalog, as namespace.name. For a file, use {}.", Option("from")
)
_ROW_BY_ROW = re.compile(r"PROJECTION|FILTER|ORDER_BY|UNNEST|CROSS_PRODUCT|(HASH|ASOF|IE|\w+_(LOOP|NL|MERGE))_JOIN")
_ONLY_PRUNE_COLUMNS = (
    "SELECT string_agg(name) FROM duckdb_optimizers() WHERE name NOT IN ('unused_columns', 'cte_inlining')"
)
"""The optimizers to turn off. Some would drop a scan because its table is still empty."""


@dataclass(frozen=True)
class _Table:
    """DuckDB holds its columns under their numbers, and the query sees them through a view."""

    path: tuple[str, ...]
    state: TableState
    stored_as: str
    spellings: Collection[str]
    """Every name of a column that the query has."""

    @property
    def columns(self) -> list[str]:
        return list(self.state.arrow_schema.names)

    def is_ambiguous(self, number: int) -> bool:
        """DuckDB ignores letter case, so of namesakes a query can have only one, which it must spell exactly."""
        field = self.state.arrow_schema.field(number)
        is_singled_out = len(alike(field.name, self.columns)) == 1 or alike(field.name, self.spellings) == [field.name]
        return holds_namesakes(field.type) or not is_singled_out

    def create(self, db: DuckDBPyConnection, numbers: Sequence[int]) -> None:
        """Make an empty table of these columns. Any other fails if it is read, rather than giving NULLs."""
        schema = self.state.arrow_schema
        kinds = [pa.bool_() if holds_namesakes(field.type) else field.type for field in schema]
        no_rows = db.from_arrow(pa.table({f"c{n}": pa.nulls(0, kind) for n, kind in enumerate(kinds)}))
        stored = ", ".join(f"c{number} {no_rows.types[number]}" for number in numbers)
        db.execute(f"CREATE TABLE {self.stored_as} ({stored})")
        shown = []
        for number, name in enumerate(self.columns):
            cells = f"c{number}" if number in numbers else f"error('A column was not read')::{no_rows.types[number]}"
            shown.append(f"{cells} AS {quoted(f'{name} {number}' if self._gives_way(number) else name)}")
        *outer, namespace, name = map(quoted, self.path)
        for database in outer:
            db.execute(f"ATTACH IF NOT EXISTS ':memory:' AS {database}")
        place = ".".join([*outer, namespace])
        db.execute(f"CREATE SCHEMA IF NOT EXISTS {place}")
        db.execute(f"CREATE VIEW {place}.{name} AS SELECT {', '.join(shown)} FROM memory.main.{self.stored_as}")

    def _gives_way(self, number: int) -> bool:
        """The query means a namesake of this column."""
        namesakes = alike(self.columns[number], self.columns)
        return self.is_ambiguous(number) and any(not self.is_ambiguous(self.columns.index(n)) for n in namesakes)

    def load(self, db: DuckDBPyConnection, numbers: Sequence[int]) -> None:
        names = [self.columns[number] for number in numbers]
        units = units_of(self.state, dict(zip(names, names, strict=True)), names[0])
        with reader_threads() as pool:
            for cells in in_order(lambda unit: unit.load(names), units, pool):
                db.from_arrow(cells.rename_columns([f"c{number}" for number in numbers])).insert_into(self.stored_as)


@dataclass(frozen=True)
class _Scan:
    stored_as: str
    numbers: set[int]
    mixes_rows: bool
    """Its rows go on to a window, an aggregate or the like."""


def open_query(state: TableState, text: str, snapshots: Mapping[str, int | None] | None, scratch: Path) -> Result:
    """Check a query, and find what it reads. Each table is taken at its snapshot in `snapshots`, or as it is now."""
    sql = with_default_quoted(text)
    tree = in_duckdb.parse(sql)
    tables = [
        _Table(path, _state_at(state, ".".join(path), snapshots), f"stored_{number}", names_in(tree))
        for number, path in enumerate(_table_paths(tree))
    ]
    with in_duckdb.connected(scratch) as db:
        for table in tables:
            table.create(db, range(len(table.columns)))
        selected, schema = in_duckdb.bind(db, sql)
        db.execute(f"SET disabled_optimizers = '{db.sql(_ONLY_PRUNE_COLUMNS).fetchall()[0][0]}'")
        plan = json.loads(db.execute(f"EXPLAIN (FORMAT JSON) {selected}").fetchall()[0][1])
    scans = list(_scans(plan))
    needed = [(table, _needed(table, scans)) for table in tables]
    own = {table.stored_as: table for table in tables if table.state.uuid == state.uuid}
    own_scans = [scan for scan in scans if scan.stored_as in own]
    return Result(
        schema,
        partial(_run, selected, needed, scratch),
        {".".join(table.path): table.state.snapshot_id for table in tables},
        frozenset(own[scan.stored_as].columns[number] for scan in own_scans for number in scan.numbers),
        len(own_scans) > 1 or any(scan.mixes_rows for scan in own_scans),
        frozenset(name for table in own.values() for name in columns_passed_on(tree, table.path, table.columns)),
    )


def _table_paths(tree: Node) -> list[tuple[str, ...]]:
    relations = relations_in(tree)
    for function in relations.functions:
        if function.lower() not in _GENERATORS:
            raise UsageError(f"The query calls {function}.", _ONLY_TABLES)
    if relations.travels_in_time:
        raise UsageError("The query has an AT clause, and each table is read at its current snapshot. Leave it out.")
    for path in relations.tables:
        if len(path) == 1 and not alike(path[0], relations.common_tables):
            raise UsageError(f"The query reads {path[0]}, which has no namespace.", _ONLY_TABLES)
    paths = sorted({path for path in relations.tables if len(path) > 1})
    names = [".".join(path) for path in paths]
    for name in names:
        if len(namesakes := alike(name, names)) > 1:
            raise UsageError(
                f"The query names {' and '.join(namesakes)}, which DuckDB takes for one. Use one spelling."
            )
    return paths


def _state_at(filled: TableState, name: str, snapshots: Mapping[str, int | None] | None) -> TableState:
    snapshot = snapshots.get(name) if snapshots else None
    state = state_of(replace(filled, planned=None), name, snapshot, Option("query"))
    state.require_readable()
    return replace(state, snapshot=None) if snapshots and snapshot is None else state


def _scans(steps: list[Node], mixes_rows: bool = False) -> Iterator[_Scan]:
    for step in steps:
        details = step["extra_info"]
        if table := re.search(r"stored_\d+$", details.get("Table", "")):
            numbers = re.findall(r"""(?<![^'"])c(\d+)""", json.dumps(details.get("Projections", "")))
            yield _Scan(table[0], set(map(int, numbers)), mixes_rows)
        yield from _scans(step["children"], mixes_rows or not _ROW_BY_ROW.fullmatch(step["name"].strip()))


def _needed(table: _Table, scans: list[_Scan]) -> list[int]:
    """The columns to read. If only the rows are counted, any one will do."""
    numbers = sorted({number for scan in scans if scan.stored_as == table.stored_as for number in scan.numbers})
    for number in numbers:
        if table.is_ambiguous(number):
            raise Refused(
                f"DuckDB cannot tell {table.columns[number]} of {table.state.name}, or a field of it, from another "
                "whose name differs only in letter case. Name just one such column, spelled exactly, and no such field."
            )
        if holds_nanoseconds(table.state.arrow_schema.field(number).type):
            raise Refused(
                f"{table.columns[number]} of {table.state.name} has nanoseconds, which DuckDB may drop.",
                Advice("Leave it out of the query, or read it with {} and {}.", Option("from-table"), Option("set")),
            )
    return numbers or [0]


def _run(sql: str, needed: list[tuple[_Table, list[int]]], scratch: Path) -> Batches:
    with in_duckdb.connected(scratch) as db:
        for table, numbers in needed:
            table.create(db, numbers)
            table.load(db, numbers)
        yield from in_duckdb.fetch(db, sql)
