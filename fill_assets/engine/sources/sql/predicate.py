"""A filter: the rows for which a DuckDB predicate holds, and the files that can be seen to have none.

DuckDB itself compares each constant with a file's least and greatest value, so types are matched as they are for the
rows. That tells something only where its cast keeps the column's order. Any other part rules out nothing.
"""

from collections.abc import Sequence
from functools import cached_property, partial

import duckdb
import numpy as np
import pyarrow as pa
from pyiceberg.manifest import DataFile
from pyiceberg.types import NestedField

from fill_assets.advice import Advice, Option
from fill_assets.engine.cells import Mask
from fill_assets.engine.sources.lossless import is_text, typed
from fill_assets.engine.sources.sql.expression import Engine, expression
from fill_assets.engine.sources.sql.references import References
from fill_assets.engine.sources.sql.syntax import Node, nodes, operands, parse, to_sql
from fill_assets.errors import UsageError
from fill_assets.iceberg.column_bounds import bounds_by_file
from fill_assets.iceberg.pruning import may_hold
from fill_assets.iceberg.table_state import TableState
from fill_assets.names import matching_name

_OPERATORS = {
    "COMPARE_EQUAL": "=",
    "COMPARE_NOTEQUAL": "<>",
    "COMPARE_LESSTHAN": "<",
    "COMPARE_LESSTHANOREQUALTO": "<=",
    "COMPARE_GREATERTHAN": ">",
    "COMPARE_GREATERTHANOREQUALTO": ">=",
}
_NEGATED = {"=": "<>", "<>": "=", "<": ">=", "<=": ">", ">": "<=", ">=": "<"}
_MIRRORED = {"<": ">", "<=": ">=", ">": "<", ">=": "<="}
_MAY_HOLD = {
    "=": "low <= {0} AND high >= {0}",
    "<>": "low <> {0} OR high <> {0}",
    "<": "low < {0}",
    "<=": "low <= {0}",
    ">": "high > {0}",
    ">=": "high >= {0}",
}


class Predicate:
    def __init__(self, state: TableState, text: str) -> None:
        self.state, self.text = state, text
        self._engine = Engine()
        self._expression = expression(text, state.arrow_schema, None, (self._engine, self._engine))
        if not pa.types.is_boolean(kind := self._expression.kind):
            raise UsageError(
                Advice("{} gives a value of the type {}, so it is no predicate.", Option("filter", text), kind),
                "Compare it with something, as in price > 0.",
            )

    @property
    def reads(self) -> Sequence[str]:
        return self._expression.reads

    def require_no_clock(self) -> None:
        self._expression.require_no_clock()

    def holds(self, rows: pa.RecordBatch) -> Mask:
        return np.asarray(self._expression.evaluate(rows, pa.bool_()).values.fill_null(False))

    def may_hold(self, files: Sequence[DataFile]) -> Mask:
        """Tell which files may have a matching row. An error ends the rows' transaction, and rules out no file."""
        db = self._engine.db  # So now() is the same for the files and the rows.
        try:
            return _Pruner(db, self.state, files).part(parse(db, self.text), False) if files else np.ones(0, bool)
        except duckdb.Error:
            db.rollback().begin()
            return np.ones(len(files), bool)


class _Pruner:
    """Each method gives, for every file, whether a part of the predicate may be true there, or false if `negated`."""

    def __init__(self, db: duckdb.DuckDBPyConnection, state: TableState, files: Sequence[DataFile]) -> None:
        self.db, self.state, self.files = db, state, files
        self.every = np.ones(len(files), bool)
        self._bounds_by_column: dict[str, pa.Table] = {}

    def part(self, node: Node, negated: bool) -> Mask:
        kind, children = node["type"], operands(node)
        if kind in ("CONJUNCTION_AND", "CONJUNCTION_OR"):
            return _joined([self.part(child, negated) for child in children], (kind == "CONJUNCTION_AND") != negated)
        if kind == "OPERATOR_NOT":
            return self.part(children[0], not negated)
        if kind in ("OPERATOR_IS_NULL", "OPERATOR_IS_NOT_NULL") and (column := self._column(children[0])):
            return np.asarray(self._bounds(column)["nulls" if (kind == "OPERATOR_IS_NULL") != negated else "values"])
        if kind in _OPERATORS and self._column(node["left"]):
            return self._compared(node["left"], [(_OPERATORS[kind], node["right"])], True, negated)
        if kind in _OPERATORS:
            operator = _MIRRORED.get(_OPERATORS[kind], _OPERATORS[kind])
            return self._compared(node["right"], [(operator, node["left"])], True, negated)
        if kind == "COMPARE_BETWEEN":
            return self._compared(node["input"], [(">=", node["lower"]), ("<=", node["upper"])], True, negated)
        if kind in ("COMPARE_IN", "COMPARE_NOT_IN"):
            tests = [("=", child) for child in children[1:]]
            return self._compared(children[0], tests, False, negated != (kind == "COMPARE_NOT_IN"))
        return self.every

    def _compared(self, subject: Node, tests: list[tuple[str, Node]], needs_all: bool, negated: bool) -> Mask:
        column = self._column(subject)
        if column is None or not self._are_constant([node for _, node in tests]):
            return self.every
        texts = [f"({to_sql(self.db, node)})" for _, node in tests]
        constants = self.db.sql(f"SELECT {', '.join(texts)}").to_arrow_table().columns
        if _keeps_order(self.state.arrow_schema.field(column.name).type, [cells.type for cells in constants]):
            operators = [_NEGATED[operator] if negated else operator for operator, _ in tests]
            found = list(map(partial(self._may_hold, column), operators, texts, constants))
            return _joined([_joined(found, needs_all != negated), np.asarray(self._bounds(column)["values"])], True)
        return self.every

    def _may_hold(self, column: NestedField, operator: str, constant: str, cells: pa.ChunkedArray) -> Mask:
        kind, found = self.state.arrow_schema.field(column.name).type, self.every
        if kind != pa.uuid():  # Writers disagree on the order of UUIDs.
            self.db.register("bounds", self._bounds(column))
            test = _MAY_HOLD[operator].format(constant)
            found = np.asarray(self.db.sql(f"SELECT ({test}) IS NOT FALSE FROM bounds").to_arrow_table()[0])
        if operator == "=" and not pa.types.is_floating(cells.type):
            value = typed(self._read_as(kind, constant) if _family(cells.type) == "text" else cells, kind)
            if not value.reasons:
                fits = may_hold(self.state, {column.name: value.values})  # It knows buckets too.
                found = found & np.array(list(map(fits, self.files)))
        return found

    def _read_as(self, kind: pa.DataType, constant: str) -> pa.ChunkedArray:
        """DuckDB has its own way to read text as another type, such as escapes for bytes."""
        [own] = self.db.from_arrow(pa.table({"cell": pa.nulls(0, kind)})).types
        return self.db.sql(f"SELECT CAST({constant} AS {own})").to_arrow_table()[0]

    def _column(self, node: Node) -> NestedField | None:
        fields = {field.name: field for field in self.state.schema.fields}
        names = node.get("column_names", [])
        name = matching_name(names[0], fields) if len(names) == 1 else None
        return fields[name] if name and fields[name].field_type.is_primitive else None

    def _bounds(self, column: NestedField) -> pa.Table:
        if column.name not in self._bounds_by_column:
            self._bounds_by_column[column.name] = bounds_by_file(self.state, self.files, column)
        return self._bounds_by_column[column.name]

    def _are_constant(self, parts: list[Node]) -> bool:
        references = References(self.state.arrow_schema)
        references.resolve(parts)
        called = {node["function_name"].lower() for node in nodes(parts) if "function_name" in node}
        collates = any(node.get("class") == "COLLATE" for node in nodes(parts))
        return not (references.columns or collates or (called and called & self._volatile))

    @cached_property
    def _volatile(self) -> set[str]:
        """The functions that may give the rows another value than they give here."""
        query = "SELECT function_name FROM duckdb_functions() WHERE stability = 'VOLATILE'"
        return {name for (name,) in self.db.execute(query).fetchall()}


def _joined(parts: list[Mask], needs_all: bool) -> Mask:
    return np.asarray((np.logical_and if needs_all else np.logical_or).reduce(parts))


def _keeps_order(column: pa.DataType, constants: list[pa.DataType]) -> bool:
    """Several constants are cast to one type with the column, so each alone tells only if they are of one kind."""
    families = {_family(kind) for kind in constants}
    own = _family(column)
    numbers = {"exact", "floating"}
    if len(families) > 1 or (len(set(constants)) > 1 and families != {"exact"}):
        return False
    return families <= {own, "text"} or {own, *families} <= numbers


def _family(kind: pa.DataType) -> str:
    if pa.types.is_integer(kind) or pa.types.is_decimal(kind):
        return "exact"
    if pa.types.is_date(kind) or pa.types.is_timestamp(kind):
        return "instant"
    if is_text(kind):
        return "text"
    return "floating" if pa.types.is_floating(kind) else str(kind).removeprefix("large_")
