"""A query over tables of the catalog gives source rows."""

import os
import shlex
import subprocess
from datetime import UTC, date, datetime
from decimal import Decimal
from pathlib import Path
from uuid import UUID

import pyarrow as pa
import pytest

from fill_assets import FillError, FillWarning, backfill, history
from fill_assets.engine.commit.fill_writer import MoreBatches
from fill_assets.executor import Budget
from fill_assets.iceberg.rows import StoredFile
from tests.support.manual import blocks, in_bash

SCHEMA = pa.schema({"id": pa.int64(), "shop": pa.string(), "price": pa.int64(), "n": pa.int64(), "note": pa.string()})
RUNNING = "SELECT id, row_number() OVER (PARTITION BY shop ORDER BY id) AS n FROM default.orders"


@pytest.fixture
def orders(world):
    return world.orders([(1, "a", 10), (2, "b", 20)], [(3, "a", 30), (4, "a", 40)], schema=SCHEMA)


def fill(world, query, **options):
    return backfill(world.table, workdir=world.work.root, key="id", query=query, **options)


def create(world, name, /, **columns):
    world.owner.create_namespace_if_not_exists(name.rpartition(".")[0])
    rows = pa.table(columns)
    world.owner.create_table(name, rows.schema).append(rows)


@pytest.mark.system
def test_the_manuals_joins_fill_three_new_columns(world, cli):
    def at(*hours):
        return [datetime(2024, 1, 1, hour, tzinfo=UTC) for hour in hours]

    create(world, "air.flights", id=[1, 2, 3], origin=["A", "A", "B"], dest=["B", "C", "A"], time_hour=at(5, 9, 1))
    create(world, "air.airports", faa=["A", "B"], name=["Alpha", "Beta"])
    create(world, "air.weather", origin=["A", "A", "B"], time_hour=at(4, 9, 2), temp=[1.5, 2.5, 3.5])
    os.environ["FILL_WORKDIR"] = str(world.work.root)

    code, output = cli(*shlex.split(blocks("docs/guides/queries.md", "sh")[0][1])[1:])

    assert code == 0, output
    rows = world.owner.load_table("air.flights").scan().to_arrow().sort_by("id")
    assert rows.select(["origin_name", "dest_name", "temp"]).to_pydict() == {
        "origin_name": ["Alpha", "Alpha", "Beta"],
        "dest_name": ["Beta", None, "Alpha"],
        "temp": [1.5, 2.5, None],
    }
    assert "SELECT f.id, o.name AS origin_name" in cli("history")[1]
    assert cli("report")[0] == 0
    assert "ASOF LEFT JOIN air.weather" in world.work.report.read_text()


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        (RUNNING, [1, 1, 2]),
        (
            "SELECT a.id, sum(b.price) AS n FROM default.orders a JOIN default.orders b USING (shop) GROUP BY 1",
            [50, 20, 50],
        ),
        ("WITH o AS (FROM default.orders) SELECT id, (SELECT max(price) FROM o) - price AS n FROM o", [30, 20, 0]),
        ("SELECT i AS id, (SELECT count(*) FROM default.orders) AS n FROM range(1, 3) r(i)", [3, 3, None]),
        (
            "SELECT o.id, o.price AS n FROM default.orders o, default.orders p WHERE p.id = 2 AND o.id > p.id",
            [None, None, 40],
        ),
    ],
    ids=["window", "self-join", "cte twice", "only counted", "filtered"],
)
def test_a_query_sees_the_live_rows(orders, query, expected):
    orders.delete(3, key="id")
    fill(orders, query)
    assert orders.column("n") == expected


def test_only_the_needed_columns_are_read_and_the_receipt_names_each_snapshot(orders, monkeypatch):
    create(orders, "eu.crm.shops", shop=["a", "b"], rank=[7, 8], essay=["long", "longer"])
    read, rows = set(), StoredFile.rows
    monkeypatch.setattr(StoredFile, "rows", lambda file, at, names: read.update(names) or rows(file, at, names))
    query = "WITH s AS (SELECT * FROM eu.crm.shops) SELECT id, rank AS n FROM default.orders JOIN s USING (shop)"

    receipt = orders.prepare(query=query, key="id")

    assert read == {"id", "shop", "rank", "n"}
    shops = orders.owner.load_table("eu.crm.shops")
    assert receipt.reads_snapshots == {
        "default.orders": orders.snapshot_id,
        "eu.crm.shops": shops.current_snapshot().snapshot_id,
    }
    shops.delete("shop = 'b'")
    told = orders.service().explain(["2"])
    assert ("Source rows (1)" in told, "with 8" in told) == (True, True), told


@pytest.mark.system
def test_types_arrive_exactly_in_any_time_zone(orders):
    moment, key = datetime(2024, 1, 1, 23, 30, 0, 1, tzinfo=UTC), UUID(int=5)
    create(orders, "default.more", id=[1], seen=[moment], cost=[Decimal("12345678901234567890.12")], tags=[[1, None]])
    query = f"""SELECT id, seen, seen::DATE AS day, cost, tags, sum(id) OVER () AS total, '{key}'::UUID AS ref
                FROM default.more"""
    command = (
        f"fill-comment-fields run --workdir {orders.work.root} --key id --add-columns --query {shlex.quote(query)}"
    )

    subprocess.run(in_bash(f"TZ=Asia/Tokyo {command}"), check=True)

    row = orders.table.scan(row_filter="id = 1").to_arrow().to_pylist()[0]
    assert list(row.values())[5:] == [moment, date(2024, 1, 1), Decimal("12345678901234567890.12"), [1, None], 1, key]


@pytest.mark.system
def test_any_shape_of_query_gets_the_columns_that_it_needs(orders):
    places = [{"city": "x", "zip": 1}, {"city": "y", "zip": 2}]
    create(orders, "default.more", id=[1, 2], place=places, tags=[[1], [2, 3]], other=[places, None], v=[5, 6])
    for query, rows in {
        "SELECT id, place.zip AS n FROM default.more WHERE place.city = 'y'": 1,
        "SELECT id, sum(tag) AS n FROM default.more, unnest(tags) u(tag) GROUP BY id": 2,
        "SELECT id, v AS n FROM (FROM default.more QUALIFY row_number() OVER (ORDER BY place.zip) = 1)": 1,
        "SELECT id, v AS n FROM (FROM default.more ORDER BY v LIMIT 1)": 1,
        "SELECT id, v AS n FROM (FROM default.more UNION ALL FROM default.more)": 2,
        "SELECT id, min(v) OVER (PARTITION BY tags) AS n FROM (SELECT DISTINCT ON (id) * FROM default.more)": 2,
        "SELECT id, len(m::VARCHAR) AS n FROM default.more m WHERE EXISTS (FROM default.orders o WHERE o.id = m.id)": 2,
    }.items():
        assert orders.prepare(query=query, key="id").rows_to_fill == rows, query


@pytest.mark.system
def test_a_table_larger_than_the_memory_spills(orders, monkeypatch):
    monkeypatch.setattr(Budget, "for_duckdb", 64 << 20)
    create(orders, "default.long", text=pa.repeat("x" * 200, 600_000))
    fill(orders, "SELECT 1 AS id, sum(strlen(text)) AS n FROM default.long")
    assert orders.column("n") == [120_000_000, None, None, None]


def test_a_column_is_never_taken_for_its_namesake(orders):
    create(orders, "default.codes", id=[1], code=[5], CODE=[6])
    for query in ("SELECT id, Code AS n", "SELECT id, code + CODE AS n", "SELECT * EXCLUDE (id), id"):
        with pytest.raises(FillError, match="letter case"):
            fill(orders, f"{query} FROM default.codes")
    fill(orders, "SELECT id, CODE AS n FROM default.codes")
    assert orders.column("n") == [6, None, None, None]


@pytest.mark.system
@pytest.mark.parametrize("is_compacted", [False, True])
def test_a_query_that_reads_what_it_overwrites_is_applied_once(orders, is_compacted):
    query = "SELECT id, price * 100 AS price FROM default.orders"
    with pytest.raises(MoreBatches):
        fill(orders, query, overwrite="price", batch_bytes=1, max_batches=1)
    if is_compacted:
        orders.compact()
    fill(orders, f"-- again\n{query};", overwrite="price")
    with pytest.raises(FillError, match="again=True"):
        fill(orders, query, overwrite="price")
    assert orders.column("price") == [1000, 2000, 3000, 4000]


@pytest.mark.system
@pytest.mark.filterwarnings("ignore:.*match no row")
@pytest.mark.parametrize(
    "query",
    [
        "SELECT id + 1 AS id, note FROM default.orders",
        "SELECT * REPLACE (id + 1 AS id) FROM (SELECT id, note FROM default.orders)",
        "SELECT * FROM (SELECT id + 1, note FROM default.orders) shifted(id, note)",
        "SELECT * RENAME (next AS id) FROM (SELECT id + 1 AS next, note FROM default.orders)",
        "SELECT links.id, note FROM default.orders o JOIN default.links ON o.id = links.previous",
        "SELECT l.id, note FROM (FROM default.links) l JOIN default.orders o ON o.id = l.previous",
        "SELECT id, note FROM default.links JOIN (SELECT id AS previous, note FROM default.orders) USING (previous)",
        "WITH shifted(id, note) AS (SELECT id + 1, note FROM default.orders) SELECT id, note FROM shifted",
        "SELECT COLUMNS('^id$') + 1, note FROM default.orders",
        "SELECT * REPLACE (id + 1 AS id) FROM default.orders",
    ],
)
def test_a_query_that_gives_a_cell_to_another_row_is_applied_once(world, query):
    world.orders([{"id": 1, "note": "first"}, {"id": 2}, {"id": 3}], schema=SCHEMA)
    create(world, "default.links", id=[2, 3, 3], previous=[1, 2, 2])
    fill(world, query, columns="note")
    with pytest.raises(FillError, match="again=True"):
        fill(world, query, columns="note")
    assert world.column("note") == ["first", "first", None]


@pytest.mark.system
@pytest.mark.parametrize(
    "query",
    [
        "SELECT id, coalesce(note, 'n') AS note FROM default.orders",
        "SELECT * REPLACE (coalesce(note, 'n') AS note) FROM default.orders",
        "SELECT o.id AS ID, coalesce(o.note, 'n') AS note FROM default.links JOIN default.orders o USING (id)",
    ],
)
def test_a_query_that_keeps_each_cell_in_its_row_can_be_run_again(world, query):
    world.orders([{"id": 1, "note": "first"}, {"id": 2}], schema=SCHEMA)
    create(world, "default.links", id=[1, 2, 3])
    fill(world, query, columns="note")
    world.append([{"id": 3}])
    fill(world, query, columns="note")
    assert world.column("note") == ["first", "n", "n"]


def test_a_window_over_the_column_that_it_fills_resumes_with_its_first_values(orders):
    query = "SELECT id, row_number() OVER (ORDER BY id) AS n FROM default.orders WHERE n IS NULL"
    with pytest.raises(MoreBatches):
        fill(orders, query, batch_bytes=1, max_batches=1)
    fill(orders, query)
    assert orders.column("n") == [1, 2, 3, 4]


@pytest.mark.system
def test_an_idempotent_query_fills_what_has_arrived_since(orders):
    query = "SELECT id, price + 1 AS n FROM default.orders WHERE n IS NULL"
    fill(orders, query, name="next")
    with pytest.warns(FillWarning, match="returns no row"):
        fill(orders, query, name="next")
    orders.append([{"id": 5, "price": 50}])
    fill(orders, query, name="next")
    assert orders.column("n") == [11, 21, 31, 41, 51]
    [past] = history(orders.table, orders.work.root)
    assert past.source == query


def test_a_saved_query_is_read_at_once(orders):
    Path("n.sql").write_bytes(f"\ufeff-- Größe; first\r\n{RUNNING} -- all\r\n;\r\n/* end */\r\n".encode())
    orders.prepare(query="@n.sql", key="id")
    Path("n.sql").unlink()
    assert "Source rows (1)" in orders.service().explain(["4"])
    orders.write()
    assert orders.column("n") == [1, 1, 2, 3]


@pytest.mark.system
@pytest.mark.parametrize(
    ("expression", "expected"),
    [("row_number() OVER (ORDER BY id DESC)", [4, 3, 2, 1]), ("price - min(price) + count(*)", [4, 14, 24, 34])],
)
def test_a_window_or_an_aggregate_in_set_answers_with_a_query_that_works(orders, expression, expected):
    with pytest.raises(FillError) as refusal:
        orders.prepare(set=f"n = {expression}", key="id")
    fill(orders, next(step.value for step in refusal.value.next_steps if step.name == "query"))
    assert orders.column("n") == expected


def test_bad_queries_are_refused_before_any_row_is_read(orders, monkeypatch):
    Path("n.csv").write_text("id,n\n1,1\n")
    monkeypatch.delattr(StoredFile, "rows")
    for query, cause in {
        "SELEC id": "does not parse",
        "-- nothing": "is empty",
        "@absent.sql": "no file absent.sql",
        "DELETE FROM default.orders": "may only read",
        f"{RUNNING}; {RUNNING}": "not one SELECT",
        f"COPY ({RUNNING}) TO 'out.csv'": "may only read",
        "FROM 'n.csv'": "only tables of the catalog",
        "FROM read_csv('n.csv')": "only tables of the catalog",
        "FROM orders": "namespace.name",
        "FROM default.ordrs": "default.ordrs",
        "FROM default.orders AT (VERSION => 1)": "current snapshot",
        "SELECT id, prize AS n FROM default.orders": "prize.*price",
        "SELECT price AS n FROM default.orders": "no column named id.*Add it to the SELECT",
        "SELECT id, price AS n, id AS N FROM default.orders": "two columns named n",
        "SELECT id, price AS m FROM default.orders": "add-columns",
    }.items():
        with pytest.raises(FillError, match=cause):
            orders.prepare(query=query, key="id")


def test_a_result_with_no_alias_is_not_added_as_a_column(orders):
    with pytest.raises(FillError, match="with AS"):
        fill(orders, "SELECT id, rank() OVER (ORDER BY price) FROM default.orders", add_columns=True)
    assert orders.table.schema().column_names == SCHEMA.names


def test_a_query_that_fails_on_a_row_says_so(orders):
    with pytest.raises(FillError, match=r"The query fails .*Could not convert string '[ab]'"):
        fill(orders, "SELECT id, shop::INT AS n FROM default.orders")
