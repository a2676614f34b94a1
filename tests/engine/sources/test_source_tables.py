"""Values from another Iceberg table, from the table itself, and from what a program holds."""

import os
from unittest.mock import patch

import polars as pl
import pyarrow as pa
import pytest
from pyiceberg.catalog import load_catalog

from fill_assets import FillError, backfill
from fill_assets.engine.sources import table as table_source
from fill_assets.iceberg.rows import StoredFile
from tests.support import etl, other_writer, readers

CHANNELS = pa.table({"order_id": [1, 2, 3], "channel": ["a", "b", "c"]})


@pytest.fixture
def orders(world):
    return world.orders([(number,) for number in range(1, 5)])


def created(catalog, rows=CHANNELS, **properties):
    table = catalog.create_table("default.channels", rows.schema, properties=properties)
    table.append(rows)
    return table


def delete(table, *keys):
    places = other_writer.rows_by_place(table).items()
    other_writer.delete_places(table, [place for place, row in places if row["order_id"] in keys])


def filled(world, **flags):
    receipt = world.prepare(**{"from_table": "default.channels", "key": "order_id", **flags})
    world.write()
    return receipt


def test_a_table_is_read_by_its_needed_columns_with_its_deletes_in_pieces(orders, monkeypatch):
    monkeypatch.setattr(table_source, "UNIT_ROWS", 1)
    monkeypatch.setattr("fill_assets.engine.sources.values.UNIT_ROWS", 1)
    rows = pa.table({"order_id": [9, 8, 7, 2, 6, 1, 4], "old": list("zzzbzad"), "wide": list("xxxxxxx")})
    source = created(orders.owner, rows)
    source.append(pa.table({"order_id": [3], "old": ["c"], "wide": ["x"]}))
    delete(source, 2, 9)
    source.refresh().update_schema().rename_column("old", "channel").commit()
    with patch.object(StoredFile, "rows", autospec=True, side_effect=StoredFile.rows) as reads:
        receipt = orders.prepare(from_table="default.channels", key="order_id", columns="channel")
    assert {name for call in reads.call_args_list for name in call.args[2]} == {"order_id", "channel"}
    assert max(len(call.args[1]) for call in reads.call_args_list) <= 4
    orders.write()
    assert (orders.column("channel"), receipt.values_unmatched) == (["a", None, "c", "d"], 3)


def test_explain_shows_the_copies_of_the_snapshot_for_as_long_as_it_is_kept(orders):
    source = created(orders.owner)
    receipt = filled(orders, set="channel = upper(source.channel)")
    assert receipt.reads_snapshot == source.current_snapshot().snapshot_id
    source.overwrite(pa.table({"order_id": [2], "channel": ["later"]}))
    told = orders.service().explain(["2"])
    assert (".parquet, row 2" in told, "later" in told) == (True, False)
    source.maintenance.expire_snapshots().by_id(receipt.reads_snapshot).commit()
    assert "no longer keeps its snapshot" in orders.service().explain(["2"])


@pytest.mark.system
def test_a_table_in_a_bucket_is_read_through_a_rest_catalog_with_duckdbs_deletes(lake, front, minio):
    created(lake.orders([(number,) for number in range(1, 5)]).owner)
    etl.connect(front.url, minio).execute("DELETE FROM lake.default.channels WHERE order_id = 1")
    filled(lake)
    assert lake.column("channel") == [None, "b", "c", None]


def test_format_1_is_read(orders):
    assert created(orders.owner, **{"format-version": "1"}).format_version == 1
    filled(orders)
    assert orders.column("channel") == ["a", "b", "c", None]


def test_format_3_is_read_with_its_deletion_vectors(rest):
    orders = rest.orders([(number,) for number in range(1, 5)])
    other_writer.upgrade(source := created(orders.owner))
    delete(source, 2)
    assert (source.refresh().format_version, source.scan().to_arrow()["order_id"].to_pylist()) == (3, [1, 3])
    filled(orders)
    assert orders.column("channel") == ["a", None, "c", None]


def test_a_table_that_cannot_give_values_gets_one_message(orders):
    created(orders.owner)
    orders.owner.create_table("default.empty", CHANNELS.schema)
    for words, flags in [
        ("no table default.chanels. The nearest names are default.channels.*with --from-table.$", "default.chanels"),
        ("no table channels", "channels"),
        ("holds no row", "default.empty"),
    ]:
        with pytest.raises(FillError, match=words):
            orders.prepare(key="order_id", from_table=flags)
    with pytest.raises(FillError, match="channels has no column named country"):
        orders.prepare(key="country", from_table="default.channels")


@pytest.fixture
def family(world):
    schema = pa.schema({"id": pa.int64(), "parent": pa.int64(), "value": pa.int64()})
    return world.orders([(1, None, 10), (2, 1, 20)], [(3, 2, 30)], [(4, 3, 40)], schema=schema)


def test_a_table_joined_with_itself_sees_the_column_that_the_pairing_hides(family):
    filled(family, from_table=family.name, key="parent=id", set="grandparent = source.parent", add_columns=True)
    assert family.column("grandparent") == [None, None, 1, 2]


@pytest.mark.parametrize("how", [{"columns": "value"}, {"set": "value = source.value"}])
def test_an_interrupted_fill_from_the_table_itself_does_not_read_its_own_values(family, how):
    flags = {"key": "parent=id", "overwrite": "value", **how}
    family.prepare(from_table=family.name, **flags)
    with pytest.raises(FillError):
        family.write(max_batches=1)
    begun = family.journal.prepare_id
    assert family.prepare(from_table=family.name, **flags).prepare_id == begun
    backfill(family.table, family.table, workdir=family.work.root, **flags)
    assert family.column("value") == [10, 10, 20, 30]


@pytest.mark.parametrize("as_scan", [False, True])
def test_a_null_list_of_structs_stays_null(world, as_scan):
    rows = pa.table({"id": [1, 2, 3], "v": [None, [], [{"x": 1}]]})
    world.orders(schema=rows.schema).add_file(rows.select(["id"]))
    target, world.name = world.table, "default.lists"
    source = world.create(schema=rows.schema).add_file(rows).table
    backfill(target, source.scan() if as_scan else source, key="id")
    assert readers.duckdb_rows(target) == readers.duckdb_spelling(rows)


def test_a_scan_keeps_its_snapshot_columns_filter_and_limit(orders):
    rows = pa.table({"Id": [1, 2, 3, 4], "channel": list("abcd"), "at": [{"x": x, "y": 0} for x in (0, 1, 1, 1)]})
    source = created(orders.owner, rows)
    scan = source.scan("at.x > 0", ("Id", "channel"), snapshot_id=source.current_snapshot().snapshot_id, limit=2)
    source.delete()
    backfill(orders.table, scan, key={"order_id": "Id"})
    assert orders.column("channel") == [None, "b", "c", None]
    with pytest.raises(FillError, match="scan cannot be read"):
        backfill(orders.table, source.scan("absent > 0"), key="order_id")


def test_a_table_of_another_catalog_is_not_taken_for_its_namesake(orders, tmp_path):
    created(orders.owner, pa.table({"order_id": [1], "channel": ["namesake"]}))
    other = load_catalog("other", uri=f"sqlite:///{tmp_path}/other.db", warehouse=str(tmp_path / "other"))
    other.create_namespace("default")
    backfill(orders.table, created(other), key="order_id")
    assert orders.column("channel") == ["a", "b", "c", None]


def test_a_lazy_frame_is_streamed_and_one_that_fails_leaves_nothing(orders):
    frame = pl.from_arrow(CHANNELS).lazy()
    with pytest.raises(FillError, match="cannot be read as a table"):
        backfill(orders.table, frame.select("absent"), key="order_id", workdir=orders.work.root)
    assert os.listdir(orders.work.saved_values) == []
    backfill(orders.table, frame.filter(pl.col("order_id") > 1).cast({"channel": pl.Categorical}), key="order_id")
    assert orders.column("channel") == [None, "b", "c", None]
