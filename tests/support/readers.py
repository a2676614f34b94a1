"""Readers that share no code with the product: DuckDB's Iceberg extension, and iceberg-rust."""

from functools import cache

import pyarrow as pa
from datafusion import SessionContext
from pyiceberg.table import StaticTable

from tests.support import etl
from tests.support.comments import in_order


@cache
def duckdb():
    db = etl.with_extensions()
    db.execute("SET GLOBAL TimeZone = 'UTC'")
    return db


def duckdb_rows(table):
    """A local table's rows, each cell in DuckDB's own spelling, which holds values that Python cannot."""
    return _spelled(f"iceberg_scan('{table.metadata_location}')")


def duckdb_spelling(rows):
    """What `duckdb_rows` gives for a table of these Arrow rows."""
    return _spelled("expected", rows)


def _spelled(source, expected=None):
    with duckdb().cursor() as db:
        if expected is not None:
            db.register("expected", expected)
        return in_order(db.execute(f"SELECT COLUMNS(*)::VARCHAR FROM {source}").to_arrow_table().to_pylist())


def rust_table(table):
    context = SessionContext()
    context.register_table("t", StaticTable.from_metadata(table.metadata_location))
    return pa.table(context.sql("SELECT * FROM t"))


def rust_rows(table):
    return in_order(rust_table(table).to_pylist())
