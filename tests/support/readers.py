"""Readers that share no code with the product: DuckDB's Iceberg extension, and iceberg-rust."""

import json
from functools import cache

import pyarrow as pa
from datafusion import SessionContext
from pyiceberg.table import StaticTable

from tests.support import etl
from tests.support.comments import in_order
from tests.support.rest_catalog import as_json


@cache
def duckdb():
    db = etl.with_extensions()
    db.execute("SET GLOBAL TimeZone = 'UTC'")
    return db


def duckdb_rows(table):
    """A local table's rows, each cell in DuckDB's own spelling, which holds values that Python cannot."""
    return _spelled(f"iceberg_scan('{table.metadata_location}')")


def duckdb_lineage(table, db=None):
    """The rows as dicts, on v3 with `_row_id` and `_last_updated_sequence_number`. A bucket needs `lake.duckdb`.

    DuckDB 1.5.5 misreads some equality deletes. It applies a partition's to every partition, and fails if one of those
    is NULL. It also takes a row's NULL to equal any deleted value. `other_writer.rows_by_place` reads these rightly.
    """
    return in_order(duckdb_places(table, db=db).values())


def duckdb_places(table, snapshot_id=None, db=None):
    """As `duckdb_lineage`, with each row under its file and position. A snapshot is read in its own schema."""
    is_current = snapshot_id in (None, table.metadata.current_snapshot_id)
    lineage = ["_row_id", "_last_updated_sequence_number"] if table.format_version >= 3 else []
    columns = ", ".join(f'"{name}"' for name in [*(field.name for field in table.schema().fields), *lineage])
    scan = f"'{_with_dropped_columns(table)}'" + ("" if is_current else f", snapshot_from_id = {snapshot_id}")
    with (db or duckdb()).cursor() as cursor:
        rows = cursor.execute(f"SELECT {columns}, filename, file_row_number FROM iceberg_scan({scan})").to_arrow_table()
    return {(row.pop("filename"), row.pop("file_row_number")): row for row in rows.to_pylist()}


def duckdb_by_key(lake):
    """The orders of a table in a bucket, by their ids, as `duckdb_lineage` gives them."""
    rows = duckdb_places(lake.table, db=lake.duckdb).values()
    by_key = {row["order_id"]: row for row in rows}
    assert len(by_key) == len(rows)
    return by_key


def updated(rows, table, keys, **cells):
    """What `duckdb_by_key` should give once the table's last commit has put these cells in the rows of these keys."""
    if table.format_version >= 3:
        cells["_last_updated_sequence_number"] = table.current_snapshot().sequence_number
    return rows | {key: rows[key] | cells for key in keys}


def _with_dropped_columns(table):
    """A metadata file whose schema still has them. DuckDB 1.5.5 crashes on an equality delete that uses one."""
    ever = {field.field_id: field for schema in table.metadata.schemas for field in schema.fields}
    if not (dropped := ever.keys() - {field.field_id for field in table.schema().fields}):
        return table.metadata_location
    metadata = as_json(table.metadata)
    restored = [
        json.loads(ever[each].model_dump_json()) | {"name": f"dropped_{each}", "required": False} for each in dropped
    ]
    fields = json.loads(table.schema().model_dump_json())["fields"] + restored
    metadata["schemas"] = [schema | {"fields": fields} for schema in metadata["schemas"]]
    copy = table.io.new_output(table.metadata_location.replace(".metadata.json", "-whole.metadata.json"))
    with copy.create(overwrite=True) as stream:
        stream.write(json.dumps(metadata).encode())
    return copy.location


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
