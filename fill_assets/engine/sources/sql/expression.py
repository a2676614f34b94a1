"""Values from DuckDB expressions over a row's own columns. They can reach no file, no network and no other row."""

import json
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import duckdb
import pyarrow as pa

from fill_assets import duck
from fill_assets.advice import Advice, Option
from fill_assets.engine.cells import single
from fill_assets.engine.sources.lossless import Typed
from fill_assets.engine.sources.sql.duck_results import exact
from fill_assets.engine.sources.sql.references import References, SourceTypes
from fill_assets.engine.sources.values import SOURCE_PREFIX, Formula
from fill_assets.errors import Refused, UsageError, first_line
from fill_assets.iceberg.table_state import TableState
from fill_assets.names import alike, nearest

_ASSIGNMENT = re.compile(r'\s*(?:"((?:[^"]|"")+)"|([^="]+?))\s*=(?!=)\s*(\S.*)', re.DOTALL)
_LITERAL_OR_NOT = re.compile(r"""('[^']*')|("[^"]*"|[^'"]+)""")
_CLOCK = re.compile(
    "now|today|ago|transaction_timestamp|(get_)?current_(date|time|timestamp)|(current_)?localtime(stamp)?"
    "|pg_(conf_load|postmaster_start)_time"
)
_ORDERING = re.compile(
    "COMPARE_((LESS|GREATER)THAN(OREQUALTO)?|(NOT_)?BETWEEN)"
    "|greatest|least|(list|array)_(min|max|median|(reverse_)?sort|grade_up|aggr|aggregate)"
)
_EQUATING = re.compile(
    "COMPARE_((NOT)?EQUAL|(NOT_)?IN|(NOT_)?DISTINCT_FROM)|nullif|(list|array)_(contains|has|position)"
)
_ONLY_ITS_ROW = Advice(
    "An expression can use only its own row: no file, URL, subquery, window or *. For a file, use {}.", Option("from")
)


class Engine:
    """DuckDB for the expressions of one prepare. In one transaction, now() is the same for every row."""

    def __init__(self) -> None:
        self.db, self._mutex = duck.sealed().begin(), threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()

    def evaluate(self, text: str, sql: str, rows: pa.Table) -> pa.Array:
        with self._mutex:
            return single(_fetched(_select(self.db, [sql], rows), [text])[0])


@dataclass(frozen=True)
class Expression:
    text: str
    sql: str
    references: References
    kind: pa.DataType
    canonical: str
    engines: tuple[Engine, Engine]
    """The second is for evaluating again."""
    clock: str | None
    """A function by which it reads the present time."""
    is_null: bool
    """It is a literal NULL, with or without a cast."""
    renames: str | None
    """The source's column, if it is a bare source.NAME."""
    compares: Sequence[str]
    """The source's columns that it puts in order, or compares with each other, as text."""
    is_costly: bool = False

    def __getstate__(self) -> dict[str, Any]:
        self.require_no_clock()
        return self.__dict__

    def require_no_clock(self) -> None:
        """Before it is sent to a worker, whose time is another."""
        if self.clock:
            raise UsageError(
                Advice("With {}, {} would differ from worker to worker.", Option("scheduler"), self.clock),
                "Write the time itself, as in TIMESTAMPTZ '2025-01-31 12:00:00Z'.",
            )

    @property
    def reads(self) -> Sequence[str]:
        return self.references.columns

    @property
    def source_reads(self) -> Sequence[str]:
        return self.references.source_columns

    def result_type(self, sample: Callable[[], pa.RecordBatch]) -> pa.DataType:
        return self.kind

    def evaluate(self, rows: pa.RecordBatch, kind: pa.DataType, again: bool = False) -> Typed:
        try:
            return Typed(self.engines[again].evaluate(self.text, self.sql, self.references.handed(rows)), {})
        except duckdb.Error as error:
            raise Refused(
                f"An expression fails on a row ({first_line(error)}).",
                Advice("To leave such rows as they are, wrap it in try(...) and give {}.", Option("on-null", "keep")),
            ) from None


def expression(text: str, schema: pa.Schema, source_types: SourceTypes, engines: tuple[Engine, Engine]) -> Expression:
    db, references = engines[0].db, References(schema, source_types)
    sql = _resolved(db, text, references)
    empty = pa.schema(
        [*schema, *((SOURCE_PREFIX + name, kind) for name, kind in (source_types or {}).items())]
    ).empty_table()
    with duck.sealed() as trial:  # An error would end the transaction.
        kind = _bind(trial, text, sql, references.handed(empty), schema.names)
        compares = _compared_as_text(trial, text, references, references.handed(empty))
    canonical = _canonical(db, text, References(schema, source_types))
    tree = parsed(db, text)
    [root] = _selected(tree)
    clock, renames = _clock(tree, schema.names), references.source_column(root, whole=True)
    return Expression(text, sql, references, kind, canonical, engines, clock, _is_null(root), renames, compares)


def _selected(tree: Any) -> list[dict[str, Any]]:
    selected: list[dict[str, Any]] = tree["statements"][0]["node"]["select_list"]
    return selected


def _is_null(node: dict[str, Any]) -> bool:
    if node["class"] == "CAST":
        return _is_null(node["child"])
    return bool(node["class"] == "CONSTANT" and node["value"]["is_null"])


def _compared_as_text(db: duckdb.DuckDBPyConnection, text: str, references: References, sample: pa.Table) -> list[str]:
    """Equality counts only between the source's own cells: a quoted value or a table's column is text for certain."""

    def text_columns(operand: dict[str, Any]) -> list[str]:
        if not (names := list(_uncast_columns(operand, references))):
            return []
        _selected(alone := parsed(db, "1"))[0] = references.resolved(operand)
        return names if _may_be_text(db, printed(db, alone), sample) else []

    found = []
    for node in nodes(parsed(db, text)):
        operation = str(node.get("function_name") or node.get("type"))
        orders = _ORDERING.fullmatch(operation)
        if orders or _EQUATING.fullmatch(operation):
            sides = (node[side] for side in ("left", "right", "input", "lower", "upper") if side in node)
            operands = list(filter(None, map(text_columns, (*sides, *node.get("children", ())))))
            if orders or len(operands) > 1:
                found += [name for names in operands for name in names]
    return list(dict.fromkeys(found))


def _uncast_columns(tree: Any, references: References) -> Iterator[str]:
    """The source's columns that an expression names outside any cast."""
    if isinstance(tree, list):
        for child in tree:
            yield from _uncast_columns(child, references)
    elif isinstance(tree, dict) and tree.get("class") != "CAST":
        name = references.source_column(tree)
        yield from [name] if name else _uncast_columns(list(tree.values()), references)


def _may_be_text(db: duckdb.DuckDBPyConnection, sql: str, sample: pa.Table) -> bool:
    try:
        return "VARCHAR" in str(_select(db, [sql], sample).types[0])
    except duckdb.BinderException:  # It names the parameter of a lambda around it.
        return True


def _clock(tree: Any, columns: Sequence[str]) -> str | None:
    """DuckDB parses current_date as a column, and x.age() as a function of the schema x."""
    for node in nodes(tree):
        if node.get("class") == "FUNCTION":
            name: str = node["function_name"].lower()
            arguments = len(node["children"]) + (node["schema"].lower() not in ("", "main"))
            if _CLOCK.fullmatch(name) or (name, arguments) == ("age", 1):
                return name
        elif node.get("class") == "COLUMN_REF":
            name = ".".join(node["column_names"]).lower()
            if name.startswith(("current_", "local")) and _CLOCK.fullmatch(name) and not alike(name, columns):
                return name
    return None


def bind_expressions(
    assignments: Sequence[str], state: TableState, source_types: SourceTypes
) -> list[tuple[str, Formula]]:
    """Each is COLUMN = EXPRESSION."""
    engines = Engine(), Engine()
    return [(name, expression(text, state.arrow_schema, source_types, engines)) for name, text in split(assignments)]


def split(assignments: Sequence[str], flag: str = "set", form: str = "EXPRESSION") -> list[tuple[str, str]]:
    found = []
    for assignment in assignments:
        if not (parts := _ASSIGNMENT.fullmatch(assignment)):
            raise UsageError(
                Advice("{} {} is no assignment.", Option(flag), repr(assignment)), f'Write it as "COLUMN = {form}".'
            )
        found.append((parts[2] or parts[1].replace('""', '"'), parts[3].rstrip().removesuffix(";")))
    return found


def _resolved(db: duckdb.DuckDBPyConnection, text: str, references: References) -> str:
    """The expression in the names that DuckDB will be handed. Most need no other, and stay as they were typed."""
    tree = parsed(db, text)
    return text if (resolved := references.resolved(tree)) == tree else printed(db, resolved)


def _canonical(db: duckdb.DuckDBPyConnection, text: str, references: References) -> str:
    """The expression as DuckDB prints it, in lower case but for its text, and the exact names of what it reads."""
    sql = printed(db, references.resolved(parsed(db, text)))
    return json.dumps(
        [
            _LITERAL_OR_NOT.sub(lambda part: part[1] or part[2].lower(), sql),
            references.paths,
            *references.source_columns,
        ]
    )


def printed(db: duckdb.DuckDBPyConnection, tree: Any) -> str:
    query: str = db.execute("SELECT json_deserialize_sql(?)", [json.dumps(tree)]).fetchall()[0][0]
    return query.removeprefix("SELECT ")


def parsed(db: duckdb.DuckDBPyConnection, text: str) -> Any:
    """DuckDB's own parse of a query that selects the expression."""
    trees = [
        json.loads(db.execute("SELECT json_serialize_sql(?)", [query]).fetchall()[0][0])
        for query in (f"SELECT {text}\n", f"SELECT ({text}\n)")
    ]
    if failed := next((tree for tree in trees if tree["error"]), None):
        remedy = _ONLY_ITS_ROW if not trees[0]["error"] else "Correct it; text goes in single quotes."
        raise UsageError(f"{text!r} is not one expression ({failed['error_message']}).", remedy)
    for node in nodes(trees[0]["statements"]):
        if node.get("class") in ("SUBQUERY", "WINDOW", "STAR", "PARAMETER", "POSITIONAL_REFERENCE"):
            raise UsageError(f"{text!r} is refused.", _ONLY_ITS_ROW)
    if len(_selected(trees[0])) != 1:
        raise UsageError(f"{text!r} is several expressions.", Advice("Give one {} for each column.", Option("set")))
    return trees[0]


def nodes(tree: Any) -> Iterator[dict[str, Any]]:
    if isinstance(tree, dict):
        yield tree
    for child in tree.values() if isinstance(tree, dict) else tree if isinstance(tree, list) else ():
        yield from nodes(child)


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
