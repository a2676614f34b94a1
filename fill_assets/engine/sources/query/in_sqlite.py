"""Runs a query in a SQLite file, where each cell has a type of its own."""

import re
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path

import pyarrow as pa

from fill_assets.engine.sources.query.result import BATCH_ROWS, ONE_SELECT, Batches, Result
from fill_assets.errors import Refused, Unfinished, first_line
from fill_assets.names import alike

_STORAGE_CLASSES = {int: "INTEGER", float: "REAL", str: "TEXT", bytes: "BLOB"}
_TYPES = {
    frozenset[type](): pa.null(),
    frozenset({int}): pa.int64(),
    frozenset({float}): pa.float64(),
    frozenset({int, float}): pa.float64(),  # A NUMERIC column stores 2.0 as 2. Arrow refuses what it would round.
    frozenset({str}): pa.large_string(),
    frozenset({bytes}): pa.large_binary(),
}
_NOT_CODE = re.compile(r""""((?:[^"]|"")*)"|'[^']*'|`[^`]*`|\[[^]]*]|--[^\n]*|/\*.*?\*/""", re.DOTALL)


def open_file(path: str, sql: str) -> Result:
    """The types are not known until the cells are read."""
    with _connected(path) as db:
        names = _column_names(db, sql)
        try:
            _column_names(db, _with_strict_names(sql))
        except sqlite3.OperationalError as error:
            raise Refused(
                f"The query fails in {path} ({first_line(error)}).", "Correct the name. Text goes in single quotes."
            ) from None
    return Result(pa.schema((name, pa.null()) for name in names), partial(_run, path, sql))


def _column_names(db: sqlite3.Connection, sql: str) -> list[str]:
    """As the query has them. In brackets, SQLite calls a second `name` `name:1`."""
    names: list[str] = []
    for given, *_ in db.execute(f"SELECT * FROM (\n{sql}\n) LIMIT 0").description:
        unnumbered = re.sub(r":\d+$", "", given)
        names.append(unnumbered if alike(unnumbered, names) else given)
    return names


def _with_strict_names(sql: str) -> str:
    """SQLite takes an unknown name in double quotes for text, but never one in backticks."""

    def in_backticks(found: re.Match[str]) -> str:
        if found[1] is None:
            return found[0]
        name = found[1].replace('""', '"').replace("`", "``")
        return f"`{name}`"

    return _NOT_CODE.sub(in_backticks, sql)


@contextmanager
def _connected(path: str) -> Iterator[sqlite3.Connection]:
    try:
        with closing(sqlite3.connect(f"{Path(path).as_uri()}?mode=ro", uri=True)) as db:
            yield db
    except sqlite3.Error as error:
        if "is locked" in str(error):
            raise Unfinished(f"Another program is writing {path}. Rerun once it has finished.") from None
        raise Refused(f"The query fails in {path} ({first_line(error)}).", ONE_SELECT) from None


def _run(path: str, sql: str) -> Batches:
    with _connected(path) as db:
        cursor = db.execute(sql)
        names = [column[0] for column in cursor.description]
        seen = [set[type]() for _ in names]
        while rows := cursor.fetchmany(BATCH_ROWS):
            yield pa.record_batch(list(map(_column, names, zip(*rows, strict=True), seen)), names)


def _column(name: str, cells: Sequence[object], seen: set[type]) -> pa.Array:
    """`seen` gathers the storage classes of the column's cells so far."""
    seen |= set(map(type, cells)) - {type(None)}
    try:
        return pa.array(cells, _TYPES[frozenset(seen)])
    except (KeyError, pa.ArrowInvalid):
        classes = " and ".join(word for kind, word in _STORAGE_CLASSES.items() if kind in seen)
        raise Refused(
            f"The query's column {name} mixes {classes} values.",
            f"Say which is meant, as with CAST({name} AS TEXT), or choose rows by typeof({name}).",
        ) from None
