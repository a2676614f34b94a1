"""The query to write in place of expressions that look beyond their own row."""

from collections.abc import Collection
from typing import Any

from duckdb import DuckDBPyConnection

from fill_assets import duck
from fill_assets.advice import Advice, Option
from fill_assets.engine.sources.sql.expression import split
from fill_assets.engine.sources.sql.syntax import nodes, parse_statements, to_sql
from fill_assets.errors import UsageError
from fill_assets.iceberg.table_state import TableState
from fill_assets.request import Request
from fill_assets.state.spec import identity_of


def require_no_window(state: TableState, request: Request) -> None:
    """Refuse a window or an aggregate in --set, with the query that does the same."""
    with duck.sealed() as db:
        aggregates = _names(db, "SELECT function_name FROM duckdb_functions() WHERE function_type = 'aggregate'")
        reserved = _names(db, "SELECT keyword_name FROM duckdb_keywords() WHERE keyword_category != 'unreserved'")
        assignments = [(column, text, _as_window(db, text, aggregates)) for column, text in split(request.set)]
    if not (beyond := [text for _, text, window in assignments if window]):
        return

    def spelled(name: str) -> str:
        return name if name.isidentifier() and name.lower() not in reserved else duck.quoted(name)

    key, version = identity_of(state, request)
    selected = [*map(spelled, (*(key or ["KEY_COLUMN"]), *version))]
    selected += [f"{window or text} AS {spelled(column)}" for column, text, window in assignments]
    query = f"SELECT {', '.join(selected)} FROM {'.'.join(map(spelled, state.name.split('.')))}"
    raise UsageError(
        f"{beyond[0]!r} needs other rows, and an expression can use only its own row.",
        Advice("In place of {}, give {}.", Option("set"), Option("query", query)),
        "" if key else Advice("Put the column that identifies a row for KEY_COLUMN, and in {}.", Option("key")),
        "OVER () takes all rows; for those of a group, write OVER (PARTITION BY column)." * ("OVER ()" in query),
    )


def _names(db: DuckDBPyConnection, sql: str) -> set[str]:
    return {name for (name,) in db.execute(sql).fetchall()}


def _as_window(db: DuckDBPyConnection, text: str, aggregates: Collection[str]) -> str | None:
    """The expression with each aggregate as a window over all rows, or None if it has neither."""

    def parsed(sql: str) -> Any:
        tree = parse_statements(db, f"SELECT {sql}\n")
        return None if tree["error"] else tree["statements"][0]["node"].get("select_list", [None])[0]

    def windowed(tree: Any) -> Any:
        if isinstance(tree, list):
            return list(map(windowed, tree))
        if not isinstance(tree, dict) or tree.get("class") == "SUBQUERY":
            return tree
        if tree.get("class") == "FUNCTION" and tree["function_name"].lower() in aggregates:
            return parsed(f"{to_sql(db, tree)} OVER ()") or tree
        return {key: windowed(child) for key, child in tree.items()}

    root = parsed(text)
    if (rewritten := windowed(root)) != root:
        return to_sql(db, rewritten)
    return text if any(node.get("class") == "WINDOW" for node in nodes(root)) else None
