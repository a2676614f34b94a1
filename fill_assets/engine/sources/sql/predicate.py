"""A scope as one predicate: the rows for which it holds, and the files that can be seen to have none.

A condition of `where` becomes the term "column IN values". Its values stay an array, and never pass through SQL.
For a filter, DuckDB compares each constant with a file's bounds, so types are matched as they are for the rows. That
tells something only where its cast keeps the column's order. Any other part rules out nothing.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyiceberg.types import NestedField

from fill_assets.advice import Advice, Option
from fill_assets.engine.cells import Mask, decoded
from fill_assets.engine.sources.lossless import is_text, typed
from fill_assets.engine.sources.sql.expression import Engine, expression, volatile_functions
from fill_assets.engine.sources.sql.references import References
from fill_assets.engine.sources.sql.syntax import Node, nodes, operands, parse, to_sql
from fill_assets.errors import Refused, UsageError
from fill_assets.iceberg.column_bounds import bounds_by_file, may_hold_one_of
from fill_assets.iceberg.positions import Indices
from fill_assets.iceberg.projection import plain
from fill_assets.iceberg.rows import StoredFile
from fill_assets.iceberg.table_state import TableState
from fill_assets.names import matching_name
from fill_assets.scope import Conditions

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
    def __init__(self, state: TableState, text: str | None, where: Conditions = ()) -> None:
        self.state, self.text = state, text
        self.values = {name: _typed_values(state, name, where) for name in dict(where)}
        """For each column of `where`, the values that it may have."""
        self._terms: list[tuple[Sequence[str], Callable[[pa.RecordBatch], pa.Array]]] = [
            ([name], partial(_is_one_of, plain(values))) for name, values in self.values.items()
        ]
        self.filter = None
        if text is not None:
            engine = Engine()
            self._db = engine.db  # So now() is the same for the files and the rows.
            self.filter = bound = expression(text, state.arrow_schema, None, (engine, engine))
            if not pa.types.is_boolean(kind := bound.kind):
                raise UsageError(
                    Advice("{} gives a value of the type {}, so it is no predicate.", Option("filter", text), kind),
                    "Compare it with something, as in price > 0.",
                )
            self._terms.append((bound.reads, lambda rows: bound.evaluate(rows, kind).values.fill_null(False)))
        self._files = list(state.data_files.values())
        self._every = np.ones(len(self._files), bool)
        self._fields = {field.name: field for field in state.schema.fields}
        self._bounds = cache(lambda name: bounds_by_file(state, self._files, self._fields[name]))

    @property
    def reads(self) -> list[str]:
        return [name for names, _ in self._terms for name in names]

    def select(self, file: StoredFile, positions: Indices) -> Indices:
        """Keep the positions of the rows that match. Each term reads only the rows that those before it kept."""
        for reads, holds in self._terms:
            kept = (at[np.asarray(holds(cells))] for at, cells in file.rows(positions, reads))
            positions = np.concatenate([positions[:0], *kept])
        return positions

    def may_hold(self) -> Mask:
        """Tell which of the table's data files may have a matching row."""
        parts = [self._every, *(self._one_of(self._fields[name], values) for name, values in self.values.items())]
        if self.text is not None and self._files:
            try:
                parts.append(self._part(parse(self._db, self.text), False))
            except duckdb.Error:  # It rules out no file, and has ended the rows' transaction.
                self._db.rollback().begin()
        return _joined(parts, True)

    def _one_of(self, column: NestedField, values: pa.Array) -> Mask:
        return np.fromiter(map(may_hold_one_of(self.state, column, values), self._files), bool)

    def _part(self, node: Node, negated: bool) -> Mask:
        """Tell for each file whether a part of the filter may be true there, or false if `negated`."""
        kind, children = node["type"], operands(node)
        if kind in ("CONJUNCTION_AND", "CONJUNCTION_OR"):
            return _joined([self._part(child, negated) for child in children], (kind == "CONJUNCTION_AND") != negated)
        if kind == "OPERATOR_NOT":
            return self._part(children[0], not negated)
        if kind in ("OPERATOR_IS_NULL", "OPERATOR_IS_NOT_NULL") and (column := self._column(children[0])):
            wanted = "nulls" if (kind == "OPERATOR_IS_NULL") != negated else "values"
            return np.asarray(self._bounds(column.name)[wanted])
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
        return self._every

    def _compared(self, subject: Node, tests: list[tuple[str, Node]], needs_all: bool, negated: bool) -> Mask:
        column = self._column(subject)
        if column is None or not self._are_constant([node for _, node in tests]):
            return self._every
        texts = [f"({to_sql(self._db, node)})" for _, node in tests]
        constants = self._db.sql(f"SELECT {', '.join(texts)}").to_arrow_table().columns
        if _keeps_order(self.state.arrow_schema.field(column.name).type, [cells.type for cells in constants]):
            operators = [_NEGATED[operator] if negated else operator for operator, _ in tests]
            found = list(map(partial(self._test, column), operators, texts, constants))
            has_values = np.asarray(self._bounds(column.name)["values"])
            return _joined([_joined(found, needs_all != negated), has_values], True)
        return self._every

    def _test(self, column: NestedField, operator: str, constant: str, cells: pa.ChunkedArray) -> Mask:
        kind = self.state.arrow_schema.field(column.name).type
        if operator == "=" and "floating" not in (_family(kind), _family(cells.type)):
            value = typed(self._read_as(kind, constant) if is_text(cells.type) else cells, kind)
            if not value.reasons:
                return self._one_of(column, value.values)
        if kind == pa.uuid():  # Writers disagree on the order of UUIDs.
            return self._every
        self._db.register("bounds", self._bounds(column.name))
        test = _MAY_HOLD[operator].format(constant)
        return np.asarray(self._db.sql(f"SELECT ({test}) IS NOT FALSE FROM bounds").to_arrow_table()[0])

    def _read_as(self, kind: pa.DataType, constant: str) -> pa.ChunkedArray:
        """DuckDB has its own way to read text as another type, such as escapes for bytes."""
        [own] = self._db.from_arrow(pa.table({"cell": pa.nulls(0, kind)})).types
        return self._db.sql(f"SELECT CAST({constant} AS {own})").to_arrow_table()[0]

    def _column(self, node: Node) -> NestedField | None:
        names = node.get("column_names", [])
        name = matching_name(names[0], self._fields) if len(names) == 1 else None
        return self._fields[name] if name and self._fields[name].field_type.is_primitive else None

    def _are_constant(self, parts: list[Node]) -> bool:
        references = References(self.state.arrow_schema)
        references.resolve(parts)
        called = {node["function_name"].lower() for node in nodes(parts) if "function_name" in node}
        collates = any(node.get("class") == "COLLATE" for node in nodes(parts))
        return not (references.columns or collates or (called and called & volatile_functions()))


def _typed_values(state: TableState, name: str, where: Conditions) -> pa.Array:
    kind = state.arrow_schema.field(name).type
    if pa.types.is_nested(kind):
        raise Refused(f"The column {name} is nested, so it cannot be a scope. Choose another.")
    if pa.types.is_null(kind):
        raise Refused(f"The column {name} has the type unknown, so it is always NULL. Choose another.")
    texts = [text for column, text in where if column == name]
    values, reasons = typed(pa.array(texts, pa.large_string()), kind)
    for index, reason in reasons.items():
        raise Refused(f"The column {name} cannot hold {texts[index]!r}: {reason}. Correct that value.")
    return values


def _is_one_of(values: pa.Array, cells: pa.RecordBatch) -> pa.Array:
    return pc.is_in(plain(decoded(cells[0])), values)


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
