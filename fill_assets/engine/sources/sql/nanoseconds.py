"""DuckDB drops the nanoseconds of a zoned timestamp as it reads one, and of any other in arithmetic. No I/O.

So an expression may name such a column only in a cast that asks for less.
"""

import re
from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from duckdb import DuckDBPyConnection

from fill_assets.advice import Advice, Option
from fill_assets.engine.cells import decoded
from fill_assets.engine.sources.sql.syntax import Node, to_sql
from fill_assets.errors import Refused
from fill_assets.iceberg.projection import parts
from fill_assets.iceberg.v3_types import holds_nanoseconds

_COARSER = re.compile(r'.* AS "?(DATE|TIMESTAMP|TIMESTAMPTZ|TIMESTAMP WITH TIME ZONE)"?\)', re.DOTALL | re.IGNORECASE)


def uncut_columns(db: DuckDBPyConnection, tree: Any) -> Iterator[Node]:
    """Yield the references to columns, but for those that are cast straight to microseconds or to a day."""
    if isinstance(tree, list):
        for child in tree:
            yield from uncut_columns(db, child)
    elif isinstance(tree, dict) and tree.get("class") == "COLUMN_REF":
        yield tree
    elif isinstance(tree, dict) and not _cuts_a_column(db, tree):
        yield from uncut_columns(db, list(tree.values()))


def _cuts_a_column(db: DuckDBPyConnection, node: Node) -> bool:
    is_cast = node.get("class") == "CAST" and node["child"].get("class") == "COLUMN_REF"
    return is_cast and bool(_COARSER.fullmatch(to_sql(db, node)))


def has_nanoseconds(values: pa.Array) -> bool:
    """Whether a time, at any depth, is no whole number of microseconds."""
    values = decoded(values)
    if not holds_nanoseconds(values.type):
        return False
    if pa.types.is_nested(values.type):
        return any(map(has_nanoseconds, values.flatten() if pa.types.is_struct(values.type) else parts(values)[1]))
    return bool((pc.drop_null(values.view(pa.int64())).to_numpy() % 1000).any())


def would_be_dropped(name: str) -> Refused:
    return Refused(
        f"{name} has nanoseconds, which DuckDB may drop.",
        f"If microseconds will do, cast the time where it is named, as in {name}::TIMESTAMP, ::TIMESTAMPTZ or ::DATE.",
        Advice("To keep them, give {} a function that takes batches.", Option("call")),
    )
