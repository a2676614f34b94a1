"""DuckDB's parse tree of an expression. Only this module knows how the trees of DuckDB 1 and 2 differ."""

import json
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

from duckdb import DuckDBPyConnection

from fill_assets import duck
from fill_assets.advice import Advice, Option
from fill_assets.errors import UsageError

Node = dict[str, Any]

ONLY_ITS_ROW = Advice(
    "An expression can use only its own row: no file, URL, subquery, window or *. Use {} or {} for those.",
    Option("from"),
    Option("query"),
)
_BEYOND_THE_ROW = ("SUBQUERY", "WINDOW", "STAR", "PARAMETER", "POSITIONAL_REFERENCE")


def parse(db: DuckDBPyConnection, text: str) -> Node:
    """Parse one expression. Text that also parses within brackets cannot hold a clause or a second statement."""
    bare, bracketed = _parse_select(db, text), _parse_select(db, f"({text}\n)")
    for tree, remedy in ((bare, "Correct it; text goes in single quotes."), (bracketed, ONLY_ITS_ROW)):
        if tree["error"]:
            raise UsageError(f"{text!r} is not one expression ({tree['error_message']}).", remedy)
    if any(node.get("class") in _BEYOND_THE_ROW for node in nodes(bare)):
        raise UsageError(f"{text!r} is refused.", ONLY_ITS_ROW)
    selected: list[Node] = bare["statements"][0]["node"]["select_list"]
    if len(selected) != 1:
        raise UsageError(f"{text!r} is several expressions.", Advice("Give one {} for each column.", Option("set")))
    return selected[0]


def to_sql(db: DuckDBPyConnection, node: Node) -> str:
    tree = json.loads(_template())
    tree["statements"][0]["node"]["select_list"] = [node]
    query: str = db.execute("SELECT json_deserialize_sql(?)", [json.dumps(tree)]).fetchall()[0][0]
    return query.removeprefix("SELECT ")


def nodes(tree: Any) -> Iterator[Node]:
    if isinstance(tree, dict):
        yield tree
        tree = list(tree.values())
    if isinstance(tree, list):
        for child in tree:
            yield from nodes(child)


def operands(node: Node) -> list[Node]:
    """List the operands of an operator or a comparison, or the arguments of a function."""
    sides = [node[side] for side in ("left", "right", "input", "lower", "upper") if side in node]
    arguments = [argument["expression"] for argument in node.get("arguments", ())]
    return [*sides, *node.get("children", ()), *arguments]


def is_null_literal(node: Node) -> bool:
    match node:
        case {"class": "CAST", "child": child}:
            return is_null_literal(child)
        case {"value": {"is_null": True}} | {"literal": {"kind": "NULL_LITERAL"}}:
            return True
    return False


def string_literal(node: Node) -> str | None:
    match node:
        case {"value": {"value": str(text)}} | {"literal": {"kind": "STRING", "text": str(text)}}:
            return text
    return None


@dataclass(frozen=True)
class Relations:
    """What a query's FROM clauses name."""

    tables: list[tuple[str, ...]]
    functions: list[str]
    common_tables: list[str]
    travels_in_time: bool


def relations_in(tree: Node) -> Relations:
    tables = [node for node in nodes(tree) if node.get("type") == "BASE_TABLE"]
    return Relations(
        [_path_of(table) for table in tables],
        [node["function"]["function_name"] for node in nodes(tree) if node.get("type") == "TABLE_FUNCTION"],
        [entry["key"] for node in nodes(tree) if "cte_map" in node for entry in node["cte_map"]["map"]],
        any(table.get("at_clause") for table in tables),
    )


def names_in(tree: Node) -> set[str]:
    """Every name by which a query refers to a column, as it is spelled."""
    return {name for node in nodes(tree) for key in ("column_names", "using_columns") for name in node.get(key, ())}


def columns_passed_on(tree: Node, table: tuple[str, ...], columns: Collection[str]) -> set[str]:
    """The columns of a table in the outermost FROM that the query selects as they are, in lower case."""
    select = tree["statements"][0]["node"]
    source = select.get("from_table") or {}
    own = [node for node in _joined(source) if _path_of(node) == table and not node["column_name_alias"]]
    if not own:
        return set()
    alias = (own[0]["alias"] or table[-1]).casefold()
    passed, others = set[str](), set[str]()
    for item in select["select_list"]:
        *qualifiers, column = map(str.casefold, item.get("column_names", [""]))
        name = item["alias"].casefold() or column
        if item["class"] == "COLUMN_REF" and name == column and qualifiers[-1:] in ([], [alias]):
            passed.add(name)
        elif _is_plain_star(item) and (item["relation_name"].casefold() == alias or source is own[0]):
            passed.update(map(str.casefold, columns))
            others.update(entry["key"].casefold() for entry in item["replace_list"])
        elif any(node.get("class") == "STAR" for node in nodes(item)):
            return set()
        else:
            others.add(name)
    return passed - others


def _is_plain_star(item: Node) -> bool:
    return item["class"] == "STAR" and not (item["columns"] or item["rename_list"])


def _joined(source: Node) -> Iterator[Node]:
    """The relations of a FROM clause whose columns can be selected."""
    if source.get("type") != "JOIN":
        yield source
        return
    yield from _joined(source["left"])
    if source["join_type"] not in ("SEMI", "ANTI"):
        yield from _joined(source["right"])


def _path_of(table: Node) -> tuple[str, ...]:
    return tuple(table[part] for part in ("catalog_name", "schema_name", "table_name") if table.get(part))


def parse_statements(db: DuckDBPyConnection, sql: str) -> Node:
    tree: Node = json.loads(db.execute("SELECT json_serialize_sql(?)", [sql]).fetchall()[0][0])
    return tree


def _parse_select(db: DuckDBPyConnection, text: str) -> Any:
    return parse_statements(db, f"SELECT {text}\n")


@cache
def _template() -> str:
    """DuckDB prints only whole queries, so a node is put into this one."""
    with duck.sealed() as db:
        return json.dumps(_parse_select(db, "1"))
