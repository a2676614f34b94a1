"""Runs a query in DuckDB, and has its values reach Arrow intact."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import duckdb
import pyarrow as pa
from duckdb import DuckDBPyConnection

from fill_assets import duck
from fill_assets.advice import Advice, Option
from fill_assets.engine.sources.query.result import BATCH_ROWS, ONE_SELECT, Batches, Result
from fill_assets.engine.sources.sql.expression import exact
from fill_assets.engine.sources.sql.syntax import Node, parse_statements
from fill_assets.errors import Refused, Unfinished, UsageError, first_line, is_the_machines

_MEANT_BY_TEXT = {"hugeint": pa.int64(), "uuid": pa.uuid()}
"""A sum of integers is a HUGEINT."""


def parse(sql: str) -> Node:
    with duck.sealed() as db:
        tree = parse_statements(db, sql)
    if tree["error"] and tree["error_type"] == "parser":
        raise UsageError(f"The query does not parse ({tree['error_message']}).", ONE_SELECT)
    if tree["error"] or len(tree["statements"]) != 1:
        raise UsageError("The query is not one SELECT, and a source may only read.", ONE_SELECT)
    return tree


@contextmanager
def connected(scratch: Path, database: str = duck.IN_MEMORY) -> Iterator[DuckDBPyConnection]:
    """A sealed connection that spills, and whose errors are ours."""
    with tempfile.TemporaryDirectory(prefix=".duckdb-", dir=scratch) as spill:
        try:
            with duck.sealed(database, spill=spill) as db:
                yield db
        except duckdb.OutOfMemoryException as error:
            remedy = Advice("Give more {}, or simplify the query.", Option("memory"))
            raise Refused(f"The query needs more memory ({first_line(error)}).", remedy) from None
        except duckdb.Error as error:
            if is_the_machines(error):
                raise
            if "Could not set lock" in str(error):
                raise Unfinished(f"Another program is writing {database}. Rerun once it has closed it.") from None
            hints = [
                line for line in str(error).splitlines() if line.startswith(("Candidate bindings", "Did you mean"))
            ]
            raise Refused(f"The query fails ({'; '.join([first_line(error), *hints])}). Correct it.") from None
        except RuntimeError as error:
            if isinstance(error.__cause__, KeyboardInterrupt) or str(error) == "Query interrupted":
                raise KeyboardInterrupt from None
            raise


def bind(db: DuckDBPyConnection, sql: str) -> tuple[str, pa.Schema]:
    """Return the SQL by which the query's values arrive exactly, and its columns. No row is read."""
    relation = db.sql(sql)
    labels = [f"The query's column {name}" for name in relation.columns]
    selected = f"SELECT {', '.join(exact(relation, labels))} FROM (\n{sql}\n)"
    sent = db.sql(f"{selected} LIMIT 0").to_arrow_table().schema.types
    types = (_MEANT_BY_TEXT.get(kind.id, as_sent) for kind, as_sent in zip(relation.types, sent, strict=True))
    return selected, pa.schema(zip(relation.columns, types, strict=True))


def fetch(db: DuckDBPyConnection, sql: str) -> Batches:
    reader = db.execute(sql).to_arrow_reader(BATCH_ROWS)
    try:
        yield from reader
    except OSError as error:  # Arrow's stream carries only the text of DuckDB's error.
        raise duckdb.Error(str(error)) from None


def open_file(path: str, sql: str, scratch: Path) -> Result:
    parse(sql)
    with connected(scratch, path) as db:
        selected, schema = bind(db, sql)
    return Result(schema, partial(_from_file, path, selected, scratch))


def _from_file(path: str, sql: str, scratch: Path) -> Batches:
    with connected(scratch, path) as db:
        yield from fetch(db, sql)
