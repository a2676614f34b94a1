"""A fill is not applied twice, and an undo stays right, when a rerun or the schema differs in a small way."""

from pathlib import Path
from unittest.mock import patch

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from fill_assets import FillError, backfill, open_fill
from fill_assets.state.workdir import WorkDir
from tests.engine.prepare import test_never_twice
from tests.engine.prepare.test_never_twice import CENTS, elsewhere, fill, interrupt
from tests.support import faults

prices = test_never_twice.prices
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
USERS = pa.schema({"id": pa.int64(), "address": pa.struct({"street": pa.string(), "state": pa.string()})})


def plain(world, values=None, **arguments):
    return backfill(world.table, values, workdir=world.work.root, **arguments)


def test_a_name_given_to_an_interrupted_fill_is_refused_each_time(prices):
    interrupt(prices)
    for _ in range(2):
        with pytest.raises(FillError, match="partly written"):
            fill(prices, name="cents")
    assert prices.column("price") == [500, 7]


@pytest.mark.system
def test_an_older_finished_name_does_nothing_from_another_work_directory(prices):
    fill(prices, name="monday")
    fill(prices, name="tuesday", again=True)
    fill(elsewhere(prices), name="monday")
    assert prices.column("price") == [50000, 70000]


def test_a_corrected_null_does_not_resume_the_old_values(prices):
    Path("v.csv").write_text("id,f\n1,10\n2,-999\n")
    join = {"values": "v.csv", "key": "id", "set": "price = price * coalesce(source.f::int, 1)"}
    interrupt(prices, **join)
    with pytest.raises(FillError, match="same source and flags"):
        fill(prices, null="-999", **join)
    assert prices.column("price") == [50, 7]


def test_the_order_of_the_key_makes_no_new_request(world):
    world.orders([(1, 1, 5)], [(2, 2, 7)], schema=pa.schema(dict.fromkeys(["a", "b", "price"], pa.int64())))
    join = {"values": pa.table({"a": [1, 2], "b": [1, 2], "f": [10, 10]}), "set": "price = price * source.f"}
    interrupt(world, key=["a", "b"], **join)
    fill(world, key=["b", "a"], **join)
    assert world.column("price")[0] == 50


def test_the_same_values_in_another_order_are_not_applied_twice(prices):
    values, join = pa.table({"id": [1, 2], "f": [10, 10]}), {"key": "id", "set": "price = price * source.f"}
    interrupt(prices, values=values, **join)
    with pytest.raises(FillError, match="partly written"):
        fill(prices, values=values.take([1, 0]), **join)
    assert prices.column("price")[0] == 50


def test_a_fill_that_adds_a_column_is_resumed(prices):
    both = {"set": {"price": "price * 100", "Old": "price"}, "add_columns": True}
    interrupt(prices, **both)
    fill(prices, **both)
    assert (prices.column("price"), prices.column("Old")) == ([500, 700], [5, 7])


def test_a_struct_fill_that_adds_a_field_is_resumed(world):
    world.orders([(1, {"street": "a"})], [(2, {"street": "b"})], schema=USERS)
    both = {"set": {"address.street": "address.street || '!'", "address.zip": "1"}, "overwrite": "address.street"}
    interrupt(world, add_columns=True, **both)
    fill(world, add_columns=True, **both)
    assert [cell["street"] for cell in world.column("address")] == ["a!", "b!"]


def test_an_undo_refuses_to_drop_a_sibling_that_was_added_and_filled_since(world):
    world.orders([(1, {"street": "Elm"}), (2, None)], schema=USERS)
    plain(world, set={"address.state": "'NY'"}, key="id", name="one")
    plain(world, set={"address.zip": "7"}, key="id", add_columns=True)
    with pytest.raises(FillError, match="The batch was not undone"):
        open_fill(world.table, "one", world.work.root).undo()
    assert [cell["zip"] for cell in world.column("address")] == [7, 7]


def test_an_undo_follows_fields_that_swapped_names(world):
    world.orders([(1, {"street": "Elm"})], schema=USERS)
    plain(world, set={"address.state": "'NY'"}, key="id", name="one")
    for old, new in (("street", "x"), ("state", "street"), ("x", "state")):
        world.table.update_schema().rename_column(f"address.{old}", new).commit()
    open_fill(world.table, "one", world.work.root).undo()
    assert world.column("address") == [{"state": "Elm", "street": None}]


def test_a_struct_named_source_is_not_silently_taken_for_the_copy(world):
    schema = pa.schema({"id": pa.int64(), "source": pa.struct({"n": pa.string()}), "out": pa.string()})
    world.orders([(1, {"n": "row"})], schema=schema)
    plain(world, pa.table({"id": [1], "n": ["file"]}), key="id", set={"out": "source.n"})
    assert world.column("out") == ["file"]


def test_an_added_column_does_not_revive_a_dropped_one(world):
    world.orders(schema=pa.schema({"id": pa.int64(), "label": pa.string()}))
    pq.write_table(pa.table({"id": [1, 2], "label": ["old1", "old2"]}), path := Path("f.parquet").resolve())
    world.table.add_files([str(path)])
    world.table.update_schema().delete_column("label").commit()
    with pytest.raises(FillError, match="once had a column label"):
        plain(world, pa.table({"id": [1], "label": ["new"]}), key="id", add_columns=True)
    assert "label" not in world.table.schema().column_names


def test_a_partition_source_in_a_struct_is_not_filled(world):
    world.orders([(1, {"street": "Elm"})], schema=USERS)
    world.table.update_spec().add_identity("address.state").commit()
    with pytest.raises(FillError):
        plain(world, set={"address.state": "'NY'"})


def test_a_forget_that_was_cut_short_does_not_take_a_half_written_fill(prices):
    prices.prepare(name="cents", **CENTS)
    faults.crashed(
        lambda: patch.object(WorkDir, "remove", faults.crash),
        lambda: prices.service().forget("cents"),
    )
    with pytest.raises(FillError, match="--max-batches is reached"):
        prices.write(max_batches=1)
    with pytest.raises(FillError, match="has not finished"):
        prices.service().forget("cents")
    assert prices.column("price") == [5, 7] or list(prices.work.fill.glob("write-journal-*"))


def test_a_newcomer_is_known_when_a_copy_of_the_directory_made_the_commit(world):
    world.orders([(1, "DE")])
    world.prepare(set="channel = 'web'", key="order_id")
    world.write(build_only=True)
    world.append([{"order_id": 1, "country": "FR", "channel": "web"}])
    world.elsewhere().write()
    world.write()
    world.delete("DE", key="country")
    world.compact()
    world.expire()
    with pytest.raises(FillError, match="The batch was not undone"):
        world.undo(0)
    assert world.column("channel") == ["web"]


def test_a_newcomer_is_known_when_this_directory_made_the_commit(world):
    world.orders([(1, "DE")])
    world.prepare(set="channel = 'web'", key="order_id")
    world.write(build_only=True)
    world.append([{"order_id": 1, "country": "FR", "channel": "web"}])
    world.write()
    world.delete("DE", key="country")
    world.compact()
    world.expire()
    with pytest.raises(FillError, match="The batch was not undone"):
        world.undo(0)
    assert world.column("channel") == ["web"]
