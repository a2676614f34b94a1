"""A query in a database gives source rows. The database is only read, and its password is kept nowhere."""

import os
import shlex
import sqlite3
from contextlib import closing
from datetime import UTC, date, datetime
from decimal import Decimal
from pathlib import Path
from urllib.parse import quote
from uuid import UUID

import duckdb
import pyarrow as pa
import pytest

from fill_assets import FillError, FillWarning, backfill
from fill_assets.request import Request
from fill_assets.secrecy import with_password
from tests.support.manual import blocks
from tests.support.minio import find_program, free_port
from tests.support.postgres import PASSWORD, Postgres

MARK = PASSWORD[:4]
"""It is in every spelling of the password."""


@pytest.fixture(scope="module")
def postgres():
    if not find_program("postgres"):
        pytest.skip("needs PostgreSQL: run .ci/run, or `micromamba install -c conda-forge postgresql`")
    with Postgres() as server:
        yield server


@pytest.fixture
def orders(world):
    return world.orders([(1,), (2,)])


def fill(world, database, query, **options):
    return backfill(world.table, workdir=world.work.root, key="order_id", database=database, query=query, **options)


def sqlite_file(*values):
    with closing(sqlite3.connect("shop.db")) as db, db:
        db.execute("CREATE TABLE t (order_id, v)")
        db.executemany("INSERT INTO t VALUES (?, ?)", enumerate(values, 1))
    return "shop.db"


@pytest.mark.system
def test_the_manuals_command_fills_from_postgresql_and_its_password_is_nowhere(world, cli, postgres):
    postgres.sql("CREATE TABLE tiers AS SELECT 1 AS order_id, 'gold' AS tier")
    world.owner.create_namespace("shop")
    rows = pa.table({"order_id": [1, 2], "tier": pa.nulls(2, pa.string())})
    world.owner.create_table("shop.orders", rows.schema).append(rows)
    Path("tiers.sql").write_text("SELECT order_id, tier FROM tiers;\n")
    os.environ["FILL_WORKDIR"] = str(world.work.root)
    command = blocks("docs/guides/queries.md", "sh")[1][1]
    down = postgres.url.replace(str(postgres.port), str(free_port()))
    wrong = postgres.url.replace("41@", "42@")

    runs = [cli(*shlex.split(command.replace("$SHOP_DB", url))[1:]) for url in (down, wrong, postgres.url)]
    runs += [cli(*words.split()) for words in ("status", "history", "history --json", "report", "explain 1", "audit")]

    assert [code for code, _ in runs] == [3, 1, 0, 0, 0, 0, 0, 0, 0], runs
    assert "password authentication failed" in runs[1][1]
    assert world.owner.load_table("shop.orders").scan().to_arrow().sort_by("order_id")["tier"].to_pylist() == [
        "gold",
        None,
    ]
    assert MARK not in str(runs)
    stored = {path: path.read_bytes() for path in world.root.rglob("*") if path.is_file()}
    assert any("dagster" in str(path) and b"shop@127.0.0.1" in content for path, content in stored.items())
    assert [path for path, content in stored.items() if MARK.encode() in content] == []


@pytest.mark.system
def test_postgresqls_values_arrive_exactly(orders, postgres):
    values = {
        "12345678901234567890.123456789::numeric": Decimal("12345678901234567890.123456789"),
        "'2024-03-04 23:30:00.000001+02'::timestamptz": datetime(2024, 3, 4, 21, 30, 0, 1, tzinfo=UTC),
        "'2024-03-04 23:30:00Z'::timestamptz::date": date(2024, 3, 4),
        "'2024-03-04 01:02:03'::timestamp": datetime(2024, 3, 4, 1, 2, 3),
        f"'{UUID(int=7)}'::uuid": UUID(int=7),
        """'{"a": 1.10}'::jsonb""": '{"a": 1.10}',
        """'"x"'::json""": '"x"',
        "ARRAY[9007199254740993, NULL]": [9007199254740993, None],
        """ARRAY['a,"b', 'NULL', NULL]""": ['a,"b', "NULL", None],
        "0.1::float8 + 0.2": 0.1 + 0.2,
        "'\\x00ff'::bytea": b"\x00\xff",
        "'größe 100%'::varchar": "größe 100%",
        "2::smallint": 2,
    }
    selected = ", ".join(f"{sql} AS v{number}" for number, sql in enumerate(values))
    fill(orders, postgres.url, f"SELECT 1 AS order_id, {selected}", add_columns=True)
    row = orders.table.scan(row_filter="order_id = 1").to_arrow().to_pylist()[0]
    assert list(row.values())[4:] == list(values.values())

    unfit = "'NaN'::numeric AS v0, 'infinity'::timestamptz AS v1, ARRAY[[1, 2], [3, 4]] AS v7"
    with pytest.warns(FillWarning):
        result = fill(orders, postgres.url, f"SELECT 2 AS order_id, 'web' AS channel, {unfit}")
    row = orders.table.scan(row_filter="order_id = 2").to_arrow().to_pylist()[0]
    assert (result.cells_left, row["channel"], row["v0"], row["v1"], row["v7"]) == (3, "web", None, None, None)


@pytest.mark.system
def test_postgresql_is_only_read(orders, postgres):
    postgres.sql("CREATE TABLE kept AS SELECT 1 AS order_id", "CREATE SEQUENCE counter")
    for query, cause in {
        "DELETE FROM kept RETURNING order_id": "Give one SELECT",
        "SELECT order_id FROM kept; DROP TABLE kept": "Give one SELECT",
        "SELECT order_id, nextval('counter') AS note FROM kept": "read-only transaction",
        "SELECT 1 AS note": "no column named order_id",
        "SELECT * FROM absent": '"absent" does not exist',
    }.items():
        with pytest.raises(FillError, match=cause):
            fill(orders, postgres.url, query)
    assert postgres.sql("SELECT count(*), nextval('counter') FROM kept") == [(1, 1)]


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://shop:k7Zq@w%23@127.0.0.1:1/db",
        "postgresql+psycopg2://shop:k7Zq%40w#@127.0.0.1:1/db",
        "postgresql://shop@127.0.0.1:1/db?password=k7Zq%40w%23",
    ],
)
def test_a_request_holds_no_password(url):
    stored = Request.of({"query": "SELECT 1", "database": url}).source.database
    assert stored == "postgresql://shop@127.0.0.1:1/db"
    assert with_password(stored) == f"{stored}?password={quote('k7Zq@w#')}"


@pytest.mark.parametrize(
    "url", ["postgresql://shop:k7Zq/x@127.0.0.1:1/db", "mysql://shop:k7Zq@127.0.0.1:1/db", "port=1 password=k7Zq"]
)
def test_an_address_that_is_refused_is_not_quoted(url):
    with pytest.raises(FillError, match="--database") as refusal:
        Request.of({"query": "SELECT 1", "database": url})
    assert MARK not in str(refusal.value)


@pytest.mark.parametrize("url", ["postgresql://shop:k7Zq@[]/db", "postgresql://shop:k7Zq%00@127.0.0.1:1/db"])
def test_the_driver_does_not_quote_a_short_password(orders, url):
    with pytest.raises(FillError, match="Cannot connect") as refusal:
        fill(orders, url, "SELECT 1 AS order_id")
    assert "k7Zq" not in str(refusal.value)


def test_sqlite_never_guesses_what_a_name_means(orders):
    database = sqlite_file("web", "shop")
    with pytest.raises(FillError, match="no such column: vv"):
        fill(orders, database, 'SELECT order_id, "vv" AS channel FROM t')
    with pytest.raises(FillError, match="two columns named channel"):
        fill(orders, database, "SELECT order_id, 'x' AS channel, v AS channel FROM t", columns="channel")
    fill(orders, database, """SELECT order_id, /* it's */ "v" || '"a"' AS "channel" FROM "t" AS [a"b]""")
    assert orders.column("channel") == ['web"a"', 'shop"a"']


def test_sqlites_rows_are_the_same_source_in_any_order(orders):
    query = "SELECT order_id, v FROM t"
    first = orders.prepare(database=f"sqlite:///{sqlite_file(2, 2.5)}", query=query, key="order_id", add_columns=True)
    with closing(sqlite3.connect("shop.db")) as db, db:
        db.execute("UPDATE t SET rowid = 9 WHERE order_id = 1")
    assert "Source rows (1)" in orders.service().explain(["1"])
    assert fill(orders, "shop.db", query, add_columns=True).name == first.fill_name
    assert orders.column("v") == [2.0, 2.5]


@pytest.mark.parametrize("values", [(7, "007"), (2**53 + 1, 0.5), (*[1] * 9000, b"1")], ids=["text", "float", "late"])
def test_sqlites_mixed_types_are_refused(orders, values):
    with pytest.raises(FillError, match="note mixes INTEGER and"):
        fill(orders, sqlite_file(*values), "SELECT order_id, v AS note FROM t")


@pytest.mark.parametrize("kind", ["sqlite", "duckdb"])
def test_a_file_is_only_read(orders, kind):
    if kind == "sqlite":
        sqlite_file("web", "shop")
    else:
        with duckdb.connect("shop.db") as db:
            db.execute("CREATE TABLE t AS FROM (VALUES (1, 'web'), (2, 'shop')) v(order_id, v)")
    before = Path("shop.db").read_bytes()
    Path("notes.csv").write_text("order_id,note\n1,x\n")
    for query in ("DELETE FROM t RETURNING order_id", "VACUUM INTO 'copy.db'", "SELECT * FROM 'notes.csv'"):
        with pytest.raises(FillError, match="The query"):
            fill(orders, "shop.db", query)
    fill(orders, "shop.db", "SELECT order_id, v AS channel FROM t;")
    assert (orders.column("channel"), Path("shop.db").read_bytes()) == (["web", "shop"], before)
