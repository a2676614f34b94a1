"""Runs a query in PostgreSQL, through ADBC, in a read-only transaction.

The driver would flatten an array of arrays, overflow on an infinite time and give money in cents. So all but the
plainest types travel as the server's own text, which then takes its column's type only if nothing is lost.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import pyarrow as pa

from fill_assets.advice import Advice, Option
from fill_assets.engine.sources.query.result import ONE_SELECT, Batches, Result
from fill_assets.errors import FillError, Refused, TransportError, first_line
from fill_assets.secrecy import with_password

NUMERIC = pa.decimal128(38, 0)
"""Stands for a NUMERIC, whose scale only its values show."""
_SENT_AS_THEY_ARE = {
    "boolean": pa.bool_(),
    "smallint": pa.int16(),
    "integer": pa.int32(),
    "bigint": pa.int64(),
    "real": pa.float32(),
    "double precision": pa.float64(),
    "text": pa.large_string(),
    "bytea": pa.large_binary(),
}
_TYPES = _SENT_AS_THEY_ARE | {
    "character varying": pa.large_string(),
    "date": pa.date32(),
    "time without time zone": pa.time64("us"),
    "timestamp without time zone": pa.timestamp("us"),
    "timestamp with time zone": pa.timestamp("us", "UTC"),
    "uuid": pa.uuid(),
}
_SETTINGS = ("TRANSACTION READ ONLY", "TIME ZONE 'UTC'", "extra_float_digits = 3", "client_encoding = 'UTF8'")
_CONNECT_SECONDS = 15
_IS_DOWN = re.compile(
    "connection refused|timeout expired|timed out|could not translate host|no route to host|unreachable"
    "|is the server running|the database system is|too many clients|connection slots|server closed the connection"
    "|terminating connection|no connection to the server|conflict with recovery",
    re.IGNORECASE,
)


def open_database(url: str, sql: str) -> Result:
    with _cursor(url) as cursor:
        cursor.execute(f"SELECT * FROM (\n{sql}\n) AS query LIMIT 0")
        names = cursor.fetch_arrow_table().column_names
        if not names:
            raise Refused("The query returns no column.", ONE_SELECT)
        aliases = [f"c{number}" for number in range(len(names))]
        query = f"(\n{sql}\n) AS query ({', '.join(aliases)})"
        type_names = ", ".join(f"pg_typeof({alias})::text AS {alias}" for alias in aliases)
        cursor.execute(f"SELECT {type_names} FROM (SELECT 1) one LEFT JOIN (SELECT * FROM {query} LIMIT 0) q ON true")
        kinds = cursor.fetchall()[0]
    selected = ", ".join(f"{_sent(alias, kind)} AS {alias}" for alias, kind in zip(aliases, kinds, strict=True))
    schema = pa.schema(zip(names, map(_type_of, kinds), strict=True))
    return Result(schema, partial(_run, url, f"SELECT {selected} FROM {query}"))


def _sent(column: str, kind: str) -> str:
    """As JSON, a time is in ISO 8601 whatever the server's settings, and an array keeps its shape."""
    if kind in _SENT_AS_THEY_ARE:
        return column
    return f"{column}::text" if kind in ("json", "jsonb", "numeric") else f"to_json({column}) #>> '{{}}'"


def _type_of(kind: str) -> pa.DataType:
    if kind.endswith("[]") and kind[:-2] in _TYPES:
        return pa.large_list(_TYPES[kind[:-2]])
    return NUMERIC if kind == "numeric" else _TYPES.get(kind, pa.large_string())


def _run(url: str, sql: str) -> Batches:
    with _cursor(url) as cursor:
        cursor.execute(sql)
        yield from cursor.fetch_record_batch()


@contextmanager
def _cursor(url: str) -> Iterator[Any]:
    try:
        from adbc_driver_postgresql import dbapi
    except ImportError:
        raise Refused("PostgreSQL needs a driver. Install fill-comment-fields with its `postgres` extra.") from None
    address = with_password(url)
    if "connect_timeout=" not in url:
        address += f"{'&' if '?' in address else '?'}connect_timeout={_CONNECT_SECONDS}"
    try:
        connection = dbapi.connect(address)
    except dbapi.Error as error:
        remedy = Advice("Check {}. The password is never stored: give it there, or in PGPASSWORD.", Option("database"))
        raise _outage(url, error) or Refused(f"Cannot connect to {url} ({_cause(error)}).", remedy) from None
    try:
        with connection, connection.cursor() as cursor:
            for setting in _SETTINGS:
                cursor.execute(f"SET {setting}")
            yield cursor
    except (dbapi.Error, pa.ArrowException, OSError) as error:
        cause = first_line(error).rpartition("ERROR:")[2].strip()
        raise _outage(url, error) or Refused(f"The query fails in {url} ({cause}).", ONE_SELECT) from None


def _outage(url: str, error: Exception) -> FillError | None:
    if not _IS_DOWN.search(first_line(error)):
        return None
    return TransportError(f"{url} does not answer ({_cause(error)}). Run the same command again once it does.")


def _cause(error: Exception) -> str:
    """The driver quotes a malformed URL, or a part of it, with the password."""
    return re.sub(r'(URI|percent-encoded \w+): ".*', r"\1", first_line(error))
