"""A pyiceberg expression as the DuckDB predicate that keeps the same rows as its scan. No I/O."""

from typing import Any
from uuid import UUID

import pyarrow as pa
from pyiceberg import expressions as e
from pyiceberg.expressions.visitors import bind
from pyiceberg.schema import Schema

from fill_assets.duck import quoted
from fill_assets.engine.cells import spelled
from fill_assets.errors import UsageError, first_line
from fill_assets.iceberg.ordered import FLOATS
from fill_assets.iceberg.projection import constant

_FORMS: dict[object, str] = {
    e.BoundEqualTo: "{} = {}",
    e.BoundNotEqualTo: "{} <> {}",
    e.BoundLessThan: "{} < {}",
    e.BoundLessThanOrEqual: "{} <= {}",
    e.BoundGreaterThan: "{} > {}",
    e.BoundGreaterThanOrEqual: "{} >= {}",
    e.BoundStartsWith: "starts_with({}, {})",
    e.BoundNotStartsWith: "NOT starts_with({}, {})",
    e.BoundIn: "({0} IS NOT NULL AND {0} IN ({1}))",
    e.BoundNotIn: "({0} IS NULL OR {0} NOT IN ({1}))",
    e.BoundIsNull: "{} IS NULL",
    e.BoundNotNull: "{} IS NOT NULL",
    e.BoundIsNaN: "isnan({})",
    e.BoundNotNaN: "NOT isnan({})",
}


def as_sql(stated: object, schema: Schema) -> str | None:
    if stated is None or isinstance(stated, str):
        return stated
    if not isinstance(stated, e.BooleanExpression):
        raise UsageError(f"filter is a {type(stated).__name__}. Give SQL, or an expression of pyiceberg.")
    try:
        return _sql(bind(schema, stated, case_sensitive=True), schema)
    except (ValueError, TypeError) as error:
        raise UsageError(f"filter does not fit the table ({first_line(error)}). Correct it.") from None


def _sql(node: Any, schema: Schema) -> str:
    if isinstance(node, e.And | e.Or):
        return f"({_sql(node.left, schema)} {'AND' if isinstance(node, e.And) else 'OR'} {_sql(node.right, schema)})"
    if isinstance(node, e.Not):
        return f"NOT ({_sql(node.child, schema)})"
    if isinstance(node, e.AlwaysTrue | e.AlwaysFalse):
        return str(isinstance(node, e.AlwaysTrue)).lower()
    field = node.term.ref().field
    name = str(schema.find_column_name(field.field_id))
    column = quoted(name) if field in schema.fields else ".".join(map(quoted, name.split(".")))
    literals = getattr(node, "literals", None) or ([node.literal] if hasattr(node, "literal") else [])
    kind = Schema(field).as_arrow().types[0]
    text = _FORMS[type(node)].format(column, ", ".join(sorted(_literal(literal.value, kind) for literal in literals)))
    if isinstance(field.field_type, FLOATS) and isinstance(node, e.BoundGreaterThan | e.BoundGreaterThanOrEqual):
        return f"({text} AND NOT isnan({column}))"  # To DuckDB, NaN is the greatest number.
    return text


def _literal(value: Any, kind: pa.DataType) -> str:
    if isinstance(value, bytes) and kind != pa.uuid():
        return f"from_hex('{value.hex()}')"
    text = str(UUID(bytes=value)) if isinstance(value, bytes) else spelled(constant(value, kind, 1))[0].as_py()
    return "'" + text.replace("'", "''") + "'"
