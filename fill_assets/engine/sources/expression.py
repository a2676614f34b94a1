"""Values from DuckDB expressions over a row's own columns. They can reach no file, no network and no other row."""

import json
import re
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import duckdb
import pyarrow as pa

from fill_assets.advice import Advice, Option
from fill_assets.engine.sources.duck_results import exact
from fill_assets.engine.sources.lossless import sql_type
from fill_assets.engine.sources.references import References
from fill_assets.engine.sources.values import Computed, Values
from fill_assets.engine.spec import Request, nearest, resolve, table_names
from fill_assets.errors import Refused, UsageError, first_line
from fill_assets.lake import duck
from fill_assets.lake.catalog.state import TableState

_ASSIGNMENT = re.compile(r'\s*(?:"((?:[^"]|"")+)"|([^="]+?))\s*=(?!=)\s*(\S.*)', re.DOTALL)
_LITERAL_OR_NOT = re.compile(r"""('[^']*')|("[^"]*"|[^'"]+)""")
_ONLY_ITS_ROW = Advice(
    "An expression can use only its own row: no file, URL, subquery, window or *. For a file, use {}.", Option("from")
)


@dataclass(frozen=True)
class ExpressionSource:
    assignments: Sequence[str]
    """Each as COLUMN = EXPRESSION."""

    def open(self, state: TableState, request: Request, scratch: Path) -> Values:
        db, stated = duck.sealed(), _split(self.assignments)
        own = [field.name for field in state.schema.fields]
        references = References(state.arrow_schema)
        sql = {text: _resolved(db, text, references) for _, text in stated}
        sample = references.handed(state.arrow_schema.empty_table())
        types = {name: sql_type(_bind(db, text, sql[text], sample, own)) for name, text in stated}

        columns = [table_names(state, [name], types)[0] for name, _ in stated]
        if twice := [name for name in columns if columns.count(name) > 1]:
            raise UsageError(Advice("{} names {} twice.", Option("set"), twice[0]), "Give each column one expression.")
        if unset := [name for name in table_names(state, request.columns) if name not in columns]:
            raise UsageError(
                Advice("{} names {}, which no {} does.", Option("columns"), unset[0], Option("set")),
                "Correct one of them.",
            )
        spec = resolve(state, request, request.columns or columns, types)
        texts, mutex = dict(zip(columns, (text for _, text in stated), strict=True)), threading.Lock()
        chosen = [texts[name] for name in spec.columns]
        canonical = {name: _canonical(db, texts[name], state.arrow_schema) for name in spec.columns}

        def evaluate(db: duckdb.DuckDBPyConnection, rows: pa.RecordBatch) -> pa.Table:
            with mutex:
                try:
                    results = _select(db, [sql[text] for text in chosen], references.handed(rows))
                    return _fetched(results, chosen).rename_columns(spec.columns)
                except duckdb.Error as error:
                    raise Refused(
                        f"An expression fails on a row of {state.name} ({first_line(error)}). "
                        "Wrap it in try(...) to leave such rows as they are."
                    ) from None

        # In one transaction, now() is the same for every row.
        first, again = (partial(evaluate, connection.begin()) for connection in (db, duck.sealed()))
        return Values(spec, Computed(references.columns, first, again, canonical), "; ".join(self.assignments))


def _split(assignments: Sequence[str]) -> list[tuple[str, str]]:
    found = []
    for assignment in assignments:
        if not (parts := _ASSIGNMENT.fullmatch(assignment)):
            raise UsageError(
                Advice("{} {} is no assignment.", Option("set"), repr(assignment)), 'Write it as "COLUMN = EXPRESSION".'
            )
        found.append((parts[2] or parts[1].replace('""', '"'), parts[3].rstrip().removesuffix(";")))
    return found


def _resolved(db: duckdb.DuckDBPyConnection, text: str, references: References) -> str:
    """The expression in the names that DuckDB will be handed. Most need no other, and stay as they were typed."""
    tree = _parsed(db, text)
    return text if (resolved := references.resolved(tree)) == tree else _printed(db, resolved)


def _canonical(db: duckdb.DuckDBPyConnection, text: str, schema: pa.Schema) -> str:
    """The expression as DuckDB prints it, in lower case but for its text, and the exact names of what it reads."""
    references = References(schema)
    printed = _printed(db, references.resolved(_parsed(db, text)))
    return json.dumps([_LITERAL_OR_NOT.sub(lambda part: part[1] or part[2].lower(), printed), references.paths])


def _printed(db: duckdb.DuckDBPyConnection, tree: Any) -> str:
    query: str = db.execute("SELECT json_deserialize_sql(?)", [json.dumps(tree)]).fetchall()[0][0]
    return query.removeprefix("SELECT ")


def _parsed(db: duckdb.DuckDBPyConnection, text: str) -> Any:
    """DuckDB's own parse of a query that selects the expression."""
    trees = [
        json.loads(db.execute("SELECT json_serialize_sql(?)", [query]).fetchall()[0][0])
        for query in (f"SELECT {text}\n", f"SELECT ({text}\n)")
    ]
    if failed := next((tree for tree in trees if tree["error"]), None):
        remedy = _ONLY_ITS_ROW if not trees[0]["error"] else "Correct it; text goes in single quotes."
        raise UsageError(f"{text!r} is not one expression ({failed['error_message']}).", remedy)
    for node in _nodes(trees[0]["statements"]):
        if node.get("class") in ("SUBQUERY", "WINDOW", "STAR", "PARAMETER", "POSITIONAL_REFERENCE"):
            raise UsageError(f"{text!r} is refused.", _ONLY_ITS_ROW)
    if len(trees[0]["statements"][0]["node"]["select_list"]) != 1:
        raise UsageError(f"{text!r} is several expressions.", Advice("Give one {} for each column.", Option("set")))
    return trees[0]


def _nodes(tree: Any) -> Iterator[dict[str, Any]]:
    if isinstance(tree, dict):
        yield tree
    for child in tree.values() if isinstance(tree, dict) else tree if isinstance(tree, list) else ():
        yield from _nodes(child)


def _bind(db: duckdb.DuckDBPyConnection, text: str, sql: str, sample: pa.Table, columns: list[str]) -> pa.DataType:
    """The type of an expression. As a WHERE clause, it cannot be one that gathers or multiplies rows."""
    try:
        kind = _fetched(_select(db, [sql], sample), [text]).schema.types[0]
        _select(db, ["1"], sample, f"WHERE ({sql}\n) IS NULL").fetchall()
    except duckdb.Error as error:
        if unknown := re.search(r'Referenced column "(.+?)"', str(error)):
            raise Refused(
                f"The table has no column {unknown[1]}. {nearest(unknown[1], columns)} Text goes in single quotes."
            ) from None
        raise Refused(f"{text!r} cannot be worked out for a row ({first_line(error)}).", _ONLY_ITS_ROW) from None
    return kind


def _select(
    db: duckdb.DuckDBPyConnection, texts: list[str], rows: pa.Table, where: str = ""
) -> duckdb.DuckDBPyRelation:
    db.register("_rows", rows)
    listed = ", ".join(f"({text}\n) AS c{index}" for index, text in enumerate(texts))
    return db.sql(f"SELECT {listed} FROM _rows {where}")


def _fetched(results: duckdb.DuckDBPyRelation, texts: list[str]) -> pa.Table:
    return results.project(", ".join(exact(results, list(map(repr, texts))))).to_arrow_table()
