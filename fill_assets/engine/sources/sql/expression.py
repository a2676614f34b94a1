"""Values from DuckDB expressions over a row's own columns. They can reach no file, no network and no other row."""

import json
import re
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import duckdb
import pyarrow as pa
from duckdb import DuckDBPyConnection, DuckDBPyRelation
from duckdb.sqltypes import DuckDBPyType

from fill_assets import duck
from fill_assets.advice import Advice, Option
from fill_assets.engine.cells import single
from fill_assets.engine.sources.lossless import Typed
from fill_assets.engine.sources.sql import nanoseconds
from fill_assets.engine.sources.sql.references import References, SourceTypes
from fill_assets.engine.sources.sql.syntax import ONLY_ITS_ROW, Node, is_null_literal, nodes, operands, parse, to_sql
from fill_assets.engine.sources.values import SOURCE_PREFIX, Formula
from fill_assets.errors import Refused, UsageError, first_line
from fill_assets.iceberg.table_state import TableState
from fill_assets.iceberg.v3_types import holds_nanoseconds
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
_SENT_AS_TEXT = ("hugeint", "uhugeint", "bignum", "bit", "interval", "time with time zone")
"""Arrow would be given another number, raw bytes or a time without its zone. Their text is exact."""
_OF_NO_COLUMN = ("union", "variant", "geometry")


class Engine:
    """DuckDB for the expressions of one prepare. In one transaction, now() is the same for every row."""

    def __init__(self) -> None:
        self.db = duck.sealed().begin()
        self._mutex = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()

    def evaluate(self, text: str, sql: str, rows: pa.Table) -> pa.Array:
        with self._mutex:
            return _fetch(_select(self.db, sql, rows), text)


@dataclass(frozen=True)
class Expression:
    text: str
    sql: str
    references: References
    kind: pa.DataType
    canonical: str
    engines: tuple[Engine, Engine]
    """The second stands for a later fill, whose now() is another."""
    clock: str | None
    """A function by which it reads the present time."""
    is_null: bool
    """It is a literal NULL, with or without a cast."""
    renames: str | None
    """The source's column, if it is a bare source.NAME."""
    compares: Sequence[str]
    """The source's columns that it puts in order, or compares with each other, as text."""
    cuts: Sequence[str]
    """The source's columns whose nanoseconds it may drop without being asked to."""
    is_costly: bool = False

    def __getstate__(self) -> dict[str, Any]:
        self.require_no_clock()
        return self.__dict__

    def require_no_clock(self) -> None:
        """Refuse to read the clock on a cluster, where each worker has its own time."""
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

    def result_type(self, column: str, sample: Callable[[], pa.RecordBatch]) -> pa.DataType:
        return self.kind

    def evaluate(self, rows: pa.RecordBatch, kind: pa.DataType, again: bool = False) -> Typed:
        try:
            return Typed(self.engines[again].evaluate(self.text, self.sql, self.references.project(rows)), {})
        except duckdb.Error as error:
            raise Refused(
                f"An expression fails on a row ({first_line(error)}).",
                Advice("To leave such rows as they are, wrap it in try(...) and give {}.", Option("on-null", "keep")),
            ) from None


def split(assignments: Sequence[str], flag: str = "set", form: str = "EXPRESSION") -> list[tuple[str, str]]:
    """Split each COLUMN = VALUE into its two sides."""
    found = []
    for assignment in assignments:
        if not (parts := _ASSIGNMENT.fullmatch(assignment)):
            raise UsageError(
                Advice("{} {} is no assignment.", Option(flag), repr(assignment)), f'Write it as "COLUMN = {form}".'
            )
        found.append((parts[2] or parts[1].replace('""', '"'), parts[3].rstrip().removesuffix(";")))
    return found


def bind_expressions(
    assignments: Sequence[str], state: TableState, source_types: SourceTypes
) -> list[tuple[str, Formula]]:
    """Turn each COLUMN = EXPRESSION into that column's formula."""
    engines = Engine(), Engine()
    return [(name, expression(text, state.arrow_schema, source_types, engines)) for name, text in split(assignments)]


def expression(text: str, schema: pa.Schema, source_types: SourceTypes, engines: tuple[Engine, Engine]) -> Expression:
    """Parse an expression, and check it against the columns of the table and the source."""
    references = References(schema, source_types)
    source_fields = [(SOURCE_PREFIX + name, kind) for name, kind in (source_types or {}).items()]
    with duck.sealed() as db:  # On an engine's connection, an error would end the transaction.
        root = parse(db, text)
        resolved = references.resolve(root)
        printed = to_sql(db, resolved)
        sql = text if resolved == root else printed
        canonical = _canonical(printed, references)
        no_rows = references.project(pa.schema([*schema, *source_fields]).empty_table())
        kind = _result_type(db, text, sql, no_rows, schema.names)
        compares = _compared_as_text(db, root, references, no_rows)
        cuts = _nanoseconds_at_risk(db, root, references, source_types or {})
    clock = _clock(root, schema.names)
    renames = references.source_column(root, whole=True)
    is_null, cuts = is_null_literal(root), [] if renames else cuts
    return Expression(text, sql, references, kind, canonical, engines, clock, is_null, renames, compares, cuts)


def _nanoseconds_at_risk(
    db: DuckDBPyConnection, root: Node, references: References, source_types: Mapping[str, pa.DataType]
) -> list[str]:
    """Refuse the table's own columns. Return the source's, since pandas types any time so, and only its cells tell."""
    found = []
    for node in nanoseconds.uncut_columns(db, root):
        if (own := references.own_field(node)) and holds_nanoseconds(own[1]):
            raise nanoseconds.would_be_dropped(own[0])
        if (name := references.source_column(node)) and holds_nanoseconds(source_types[name]):
            found.append(name)
    return found


def _canonical(printed: str, references: References) -> str:
    """Join the printed expression, in lower case but for its strings, with the exact names of what it reads."""
    lowered = _LITERAL_OR_NOT.sub(lambda part: part[1] or part[2].lower(), printed)
    return json.dumps([lowered, list(references.aliases), *references.source_columns])


def _result_type(db: DuckDBPyConnection, text: str, sql: str, no_rows: pa.Table, columns: list[str]) -> pa.DataType:
    """Find an expression's type. It is also tried as a WHERE clause, which cannot gather or multiply rows."""
    try:
        kind = _fetch(_select(db, sql, no_rows), text).type
        _select(db, "1", no_rows, f"WHERE ({sql}\n) IS NULL").fetchall()
    except duckdb.Error as error:
        if unknown := re.search(r'Referenced column "(.+?)"', str(error)):
            raise Refused(
                f"The table has no column {unknown[1]}. {nearest(unknown[1], columns)} Text goes in single quotes."
            ) from None
        raise Refused(f"{text!r} cannot be worked out for a row ({first_line(error)}).", ONLY_ITS_ROW) from None
    return kind


def _compared_as_text(db: DuckDBPyConnection, root: Node, references: References, no_rows: pa.Table) -> list[str]:
    """Find the source's columns that are ordered as text, or tested for equality with each other as text.

    Equality with a quoted value or with a column of the table does not count, as that is text for certain.
    """

    def text_columns(operand: Node) -> list[str]:
        names = list(_uncast_columns(operand, references))
        return names if names and _may_be_text(db, to_sql(db, references.resolve(operand)), no_rows) else []

    found = []
    for node in nodes(root):
        operation = str(node.get("function_name") or node.get("type"))
        orders = _ORDERING.fullmatch(operation)
        if orders or _EQUATING.fullmatch(operation):
            sides = list(filter(None, map(text_columns, operands(node))))
            if orders or len(sides) > 1:
                found += [name for names in sides for name in names]
    return list(dict.fromkeys(found))


def _uncast_columns(tree: Any, references: References) -> Iterator[str]:
    """Yield the source's columns that an expression names outside any cast."""
    if isinstance(tree, list):
        for child in tree:
            yield from _uncast_columns(child, references)
    elif isinstance(tree, dict) and tree.get("class") != "CAST":
        name = references.source_column(tree)
        yield from [name] if name else _uncast_columns(list(tree.values()), references)


def _may_be_text(db: DuckDBPyConnection, sql: str, no_rows: pa.Table) -> bool:
    try:
        return "VARCHAR" in str(_select(db, sql, no_rows).types[0])
    except duckdb.BinderException:  # It names the parameter of a lambda around it.
        return True


def _clock(root: Node, columns: Sequence[str]) -> str | None:
    """Find a function that reads the clock. DuckDB parses current_date as a column, and x.age() as age in schema x."""
    for node in nodes(root):
        if node.get("class") == "FUNCTION":
            name: str = node["function_name"].lower()
            arguments = len(operands(node)) + (node["schema"].lower() not in ("", "main"))
            if _CLOCK.fullmatch(name) or (name, arguments) == ("age", 1):
                return name
        elif node.get("class") == "COLUMN_REF":
            name = ".".join(node["column_names"]).lower()
            if name.startswith(("current_", "local")) and _CLOCK.fullmatch(name) and not alike(name, columns):
                return name
    return None


def varying_function(text: str, columns: Sequence[str]) -> str | None:
    """Find a function by which an expression may give the same row another value next time."""
    with duck.sealed() as db:
        root = parse(db, text)
    called = {node["function_name"].lower() for node in nodes(root) if "function_name" in node}
    return _clock(root, columns) or min(called and called & volatile_functions(), default=None)


@cache
def volatile_functions() -> frozenset[str]:
    with duck.sealed() as db:
        query = "SELECT function_name FROM duckdb_functions() WHERE stability = 'VOLATILE'"
        return frozenset(name for (name,) in db.execute(query).fetchall())


def _select(db: DuckDBPyConnection, sql: str, rows: pa.Table, where: str = "") -> DuckDBPyRelation:
    db.register("_rows", rows)
    return db.sql(f"SELECT ({sql}\n) AS result FROM _rows {where}")


def _fetch(results: DuckDBPyRelation, text: str) -> pa.Array:
    [selected] = exact(results, [repr(text)])
    return single(results.project(selected).to_arrow_table()[0])


def exact(relation: DuckDBPyRelation, labels: Sequence[str]) -> list[str]:
    """Write the SQL by which each column reaches Arrow with its values intact. `labels` name them in a refusal."""
    selected = []
    for number, (label, kind) in enumerate(zip(labels, relation.types, strict=True), 1):
        for name, member in _members(kind):
            if not name:
                raise Refused(f"{label} is a struct whose fields have no names. Write it as {{'name': value, ...}}.")
            if member.id in (*_SENT_AS_TEXT, *_OF_NO_COLUMN):
                raise Refused(f"{label} holds a {member}, which no column can. Cast that part, such as to VARCHAR.")
        if kind.id in _OF_NO_COLUMN:
            raise Refused(f"{label} is a {kind}, which no column can hold. Cast it, such as to VARCHAR.")
        selected.append(f"#{number}::VARCHAR" if kind.id in _SENT_AS_TEXT else f"#{number}")
    return selected


def _members(kind: DuckDBPyType) -> Iterator[tuple[str, DuckDBPyType]]:
    is_nested = kind.id in ("struct", "list", "array", "map")
    for name, member in kind.children if is_nested else ():
        if isinstance(member, DuckDBPyType):
            yield name, member
            yield from _members(member)
