"""Tables with equality deletes or deletion vectors, as sources and under each command that reviews a fill."""

import os
import shlex
import sqlite3
from contextlib import closing
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from fill_assets import backfill
from tests.support import other_writer, readers
from tests.support.manual import blocks

pytestmark = pytest.mark.system

VERSIONS = pytest.mark.parametrize("version", ["2", "3"])
NOTE = "its next upsert of a row replaces the filled cell"


def streamed(table, column):
    """Leave the orders 1 to 4, of which 2 is upserted. On v3, two vectors share a Puffin file."""
    for numbers in ((1, 2, 5), (3, 4, 6)):
        other_writer.append(table, [{"order_id": n, column: f"old {n}"} for n in numbers])
    other_writer.upsert(table, [{"order_id": 2, column: "new 2"}], ["order_id"])
    gone = [place for place, row in other_writer.rows_by_place(table).items() if row["order_id"] > 4]
    other_writer.delete_places(table, gone)


def column(world, name):
    return [row[name] for row in sorted(readers.duckdb_lineage(world.table), key=lambda row: row["order_id"])]


@VERSIONS
@pytest.mark.parametrize("way", ["from_table", "query", "table", "scan"])
def test_a_source_gives_its_live_rows(rest, version, way):
    rest.orders([(n,) for n in range(1, 7)])
    schema = pa.schema({"order_id": pa.int64(), "note": pa.string()})
    streamed(rest.owner.create_table("default.notes", schema, properties={"format-version": version}), "note")
    source = rest.catalog.client().load_table("default.notes")
    given = {
        "from_table": {"from_table": "default.notes"},
        "query": {"query": "FROM default.notes"},
        "table": {"values": rest.owner.load_table("default.notes")},
        "scan": {"values": source.scan(row_filter="order_id >= 2")},
    }
    backfill(rest.catalog.load().table, key="order_id", **given[way])
    assert column(rest, "note") == [None if way == "scan" else "old 1", "new 2", "old 3", "old 4", None, None]


@VERSIONS
def test_each_command_that_reviews_a_fill(rest, cli, version):
    streamed(rest.orders(properties={"format-version": version}).table, "channel")
    os.environ["FILL_WORKDIR"] = str(rest.work.root)
    fill = ["--key", "order_id", "--set", "note = upper(channel)", "--name", "notes"]

    def said(*words):
        code, output = cli(*words)
        assert code == 0, output
        return " ".join(output.split())

    assert said("run", *fill, "--dry-run").count(NOTE) == 1
    assert said("run", *fill).count(NOTE) == 1
    assert column(rest, "note") == ["OLD 1", "NEW 2", "OLD 3", "OLD 4"]
    assert ("NEW 2" in (told := said("explain", "2")), "OLD 2" in told) == (True, False)
    said("diff", "--out", "diff.parquet")
    assert sorted(pq.read_table("diff.parquet")["order_id"].to_pylist()) == [1, 2, 3, 4]
    assert "4 rows" in said("status")
    said("report")
    assert "NEW 2" in next(rest.work.root.rglob("report.html")).read_text()
    assert f"Iceberg v{version}, 4 rows" in cli("doctor")[1]
    assert rest.sweep() == {}

    ours = {path for path in rest.stored() if "fill-comment-fields-" in path and "-deletes." in path}
    assert {Path(path).suffix for path in ours} == {".puffin" if version == "3" else ".parquet"}
    orphan = Path(min(ours)).with_stem(Path(min(ours)).stem[:-32] + "0" * 24 + "-deletes")
    orphan.write_bytes(b"left by a crash")
    assert list(rest.sweep(delete=True)) == [str(orphan)]
    assert column(rest, "note") == ["OLD 1", "NEW 2", "OLD 3", "OLD 4"]


def test_the_guides_replica_gets_its_column_and_keeps_it(rest, cli):
    rest.owner.create_namespace("replica")
    rest.name, schema = "replica.orders", pa.schema({"order_id": pa.int64(), "channel": pa.string()})
    streamed(rest.create(schema=schema, properties={"format-version": "3"}).table, "channel")
    with closing(sqlite3.connect("shop.db")) as db:
        db.executescript(
            "CREATE TABLE orders AS SELECT value AS order_id, 't' || value AS tier FROM json_each('[1,2,3]')"
        )
    os.environ["FILL_WORKDIR"] = str(rest.work.root)
    [(_, command)] = blocks("docs/guides/streams.md", "sh")
    words = shlex.split(command.replace("\\\n", "").replace("$SHOP_DB", "shop.db"))[1:]
    for _ in range(2):
        code, output = cli(*words)
        assert (code, column(rest, "tier")) == (0, ["t1", "t2", "t3", None]), output
        other_writer.upsert(rest.table, [{"order_id": 1, "channel": "again"}], ["order_id"])
