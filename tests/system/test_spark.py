"""Java's Iceberg, through Spark, reads, changes and maintains what a fill or an undo wrote."""

import math

import pyarrow as pa
import pytest
from pyiceberg.manifest import DataFileContent, ManifestContent

from fill_assets import backfill
from fill_assets.state.build import COPIED
from tests.support import readers
from tests.support.other_manifests import live_entries
from tests.support.other_writer import LAST_UPDATED, ROW_ID
from tests.support.spark_orders import SparkOrders, compact_and_expire, spark

pytestmark = pytest.mark.filterwarnings("error::fill_assets.FillWarning")

SCHEMA = pa.schema({"id": pa.int64(), "country": pa.string(), "s": pa.float64(), "w": pa.float64(), "c": pa.string()})
ODD = "a/b c%"
DELETED, UPDATED = [3, 4, 5, 33, 34, 35], [6, 7, 8]
FEW = [3, 9, 10]
MANY = [n for n in range(60) if n % 3 != 2 and n % 5 != 0]
"""Neither touches the third partition, whose deletes must stay. Both name a deleted row."""


def delete_entries(lake):
    table = lake.table
    return [entry for entry in live_entries(table, table.current_snapshot()) if entry.content != DataFileContent.DATA]


def with_equality_deletes(lake):
    orders = SparkOrders(lake, version=2)
    orders.delete_by_equality(DELETED)
    orders.upsert(UPDATED, note="earlier")
    assert {entry.content for entry in delete_entries(lake)} == {DataFileContent.EQUALITY_DELETES}
    return orders


def new_v3(lake):
    orders = SparkOrders(lake, version=3)
    orders.delete(DELETED)
    orders.update(UPDATED, note="earlier")
    vectors = [entry.path for entry in delete_entries(lake) if entry.is_vector]
    assert (len(vectors), len(set(vectors))) == (6, 2)
    return orders


def upgraded_to_v3(lake):
    """A position-delete file covers both data files of its partition, and no row has an id yet."""
    orders = SparkOrders(lake, version=2)
    orders.delete(DELETED)
    orders.update(UPDATED, note="earlier")
    spark(lake, "ALTER TABLE ORDERS SET TBLPROPERTIES ('format-version' = 3)")
    assert [entry.is_vector for entry in delete_entries(lake)] == [False] * 6
    assert lake.table.current_snapshot().first_row_id is None
    return orders


def fill(lake, ids, **arguments):
    """On v3 it has no key, unless one is given."""
    key = {"key": "id"} if lake.table.format_version == 2 else {}
    arguments = {"set": {"channel": "'web'"}, "by_file": False} | key | arguments
    return backfill(lake.table, filter=f"id IN {tuple(ids)}", workdir=lake.work.root, **arguments)


def ways_of_writing(lake):
    return {way for batch in lake.journal.batches().values() for way in batch.last.ways.values()}


def test_spark_reads_filters_and_deletes(java_lake):
    """The rows 0 to 9 and 10 to 19 are two files of one partition, and 20 to 29 are a third, of another."""

    def sql(statement):
        return sorted(value for row in spark(java_lake, statement) for value in row.values())

    java_lake.orders(schema=SCHEMA, properties={"write.update.mode": "merge-on-read"})
    java_lake.table.update_spec().add_identity("country").commit()
    for first, country in ((0, "DE"), (10, "DE"), (20, ODD)):
        nans = {20: {"s": math.nan}, 21: {"w": math.nan}}
        java_lake.append([{"id": n, "country": country, "w": 1.0, **nans.get(n, {})} for n in range(first, first + 10)])
    for flags in ({"set": "s = 5", "where": f"country={ODD}"}, {"set": "c = 'few'", "where": ["id=1", "id=11"]}):
        java_lake.prepare(key="id", **flags)
        java_lake.write(by_file=False)

    assert sql("SELECT id FROM ORDERS") == list(range(30))
    assert sql("SELECT id FROM ORDERS WHERE c = 'few'") == [1, 11]
    assert sql("SELECT id FROM ORDERS WHERE c IS NULL AND id < 3") == [0, 2]
    assert sql(f"SELECT id FROM ORDERS WHERE country = '{ODD}' AND s = 5") == list(range(21, 30))
    assert sql("SELECT id FROM ORDERS WHERE isnan(s) OR isnan(w)") == [20, 21]

    sql("DELETE FROM ORDERS WHERE s < 10")
    assert sql("SELECT id FROM ORDERS WHERE id >= 20") == [20]
    assert len(set(sql("SELECT referenced_data_file FROM ORDERS.delete_files"))) == 2

    java_lake.table.transaction().set_properties({"write.delete.mode": "merge-on-read"}).commit_transaction()
    sql("DELETE FROM ORDERS WHERE id IN (2, 12)")
    java_lake.prepare(key="id", set="c = 'all'", where="country=DE")
    java_lake.write(by_file=False)
    assert sql("SELECT id FROM ORDERS WHERE c = 'all'") == [n for n in range(20) if n not in (1, 2, 11, 12)]
    assert [verdict.passed for verdict in java_lake.audit()] == [True] * 3


@pytest.mark.parametrize("table", [with_equality_deletes, new_v3, upgraded_to_v3])
@pytest.mark.parametrize(("ids", "way"), [(FEW, "rows: few of its rows change"), (MANY, COPIED)], ids=["few", "many"])
def test_spark_updates_compacts_and_expires_after_a_fill_and_after_an_undo(java_lake, table, ids, way):
    """The first undo finds the fill's own files, and the second finds Spark's. The row 9 is filled, and 15 is not."""
    orders = table(java_lake)
    orders.check()

    first = fill(java_lake, ids)
    assert ways_of_writing(java_lake) == {way}
    orders.check_change(ids, channel="web")
    first.audit()
    first.undo()
    orders.check_change(ids, channel=None)

    second = fill(java_lake, ids, name="second")
    orders.check_change(ids, channel="web")
    orders.insert([60])
    orders.update([9, 15], note="after the fill")
    orders.check()
    compact_and_expire(java_lake)
    orders.check()

    second.undo()
    orders.check_change(ids, channel=None)
    orders.insert([61])
    orders.update([9, 15], note="after the undo")
    orders.check()
    compact_and_expire(java_lake)
    orders.check()


@pytest.mark.parametrize("table", [new_v3, upgraded_to_v3])
def test_a_new_column_is_previewed_on_v3_and_published_after_spark_took_more_row_ids(java_lake, table):
    orders = table(java_lake)
    orders.check()

    shown = fill(java_lake, MANY, set={"label": "'new'"}, add_columns=True, key="id", preview="review")
    orders.add_column("label")
    previewed = spark(java_lake, f"SELECT id, label, {ROW_ID} FROM ORDERS VERSION AS OF 'review'")
    assert {row["id"]: row["label"] for row in previewed} == {n: "new" if n in MANY else None for n in orders.rows}
    assert len({row[ROW_ID] for row in previewed} - {None}) == len(orders.rows)

    orders.insert([60])
    orders.delete([9])
    orders.check()
    done = shown.write()
    orders.check_change(MANY, label="new")
    assert (set(java_lake.table.refs()), len(done.audit().commits)) == ({"main"}, 1)
    done.undo()
    orders.check_change(MANY, label=None)


def test_a_keyless_fill_of_alike_rows_is_undone_by_row_id_after_compaction_and_expiry(java_lake):
    """Once the odd rows are filled, nothing but its id tells one row from another."""

    def channels():
        return {row[ROW_ID]: row["channel"] for row in spark(java_lake, f"SELECT channel, {ROW_ID} FROM ORDERS")}

    java_lake.name = "default.orders"
    spark(java_lake, "CREATE TABLE ORDERS (channel string) USING iceberg TBLPROPERTIES ('format-version' = 3)")
    for _ in range(2):
        spark(java_lake, "INSERT INTO ORDERS SELECT if(id % 2 = 0, 'web', NULL) FROM range(6)")
    before = {n: None if n % 2 else "web" for n in range(12)}
    assert channels() == before

    done = backfill(java_lake.table, set={"channel": "'web'"}, workdir=java_lake.work.root)
    compact_and_expire(java_lake)
    assert channels() == dict.fromkeys(before, "web")
    done.undo()

    assert channels() == before
    lineage = spark(java_lake, f"SELECT {ROW_ID}, {LAST_UPDATED} FROM ORDERS ORDER BY 1")
    undo = java_lake.table.current_snapshot().sequence_number
    assert [row[LAST_UPDATED] for row in lineage] == [1, undo] * 3 + [2, undo] * 3
    assert readers.rust_table(java_lake.table)["channel"].null_count == 6


@pytest.mark.parametrize("version", [2, 3])
def test_spark_reads_a_rewritten_manifest_of_both_equality_and_position_deletes(java_lake, version):
    """With pyiceberg's schema, its `equality_ids` would be longs, on which Spark fails."""

    def delete_manifests():
        manifests = java_lake.table.current_snapshot().manifests(java_lake.table.io)
        return [manifest.manifest_path for manifest in manifests if manifest.content == ManifestContent.DELETES]

    orders = SparkOrders(java_lake, version)
    orders.delete(DELETED)
    orders.upsert(UPDATED, note="earlier")
    spark(java_lake, "CALL LAKE.system.rewrite_manifests('ORDERS')")
    [mixed] = delete_manifests()
    assert len({entry.content for entry in delete_entries(java_lake)}) == 2
    orders.check()

    done = fill(java_lake, MANY)

    assert mixed not in delete_manifests()
    assert [entry.content for entry in delete_entries(java_lake)].count(DataFileContent.EQUALITY_DELETES) == 3
    orders.check_change(MANY, channel="web")
    done.undo()
    orders.check_change(MANY, channel=None)
