"""An undo leaves the cells that a later fill wrote, and is not held up by that fill's other cells."""

import os
from unittest.mock import patch

import pytest

from fill_assets.engine.undo.proofs.moved import MovedRows
from fill_assets.errors import Refused
from tests.support import other_writer

WEB = {"set": "channel = 'web'", "overwrite": "channel"}


def filled(world, **request):
    prepare_id = world.prepare(**request).prepare_id
    world.write()
    return prepare_id


def update_the_first_order(world, **cells):
    [place] = (at for at, row in other_writer.rows_by_place(world.table).items() if row["order_id"] == 1)
    other_writer.update(world.table, {place: cells})


def channels(world):
    return {row["order_id"]: row["channel"] for row in other_writer.rows_by_place(world.table).values()}


@pytest.mark.parametrize(
    ("version", "key", "since"),
    [
        ("2", None, ()),
        ("2", None, ("compact",)),
        ("2", "order_id", ("compact", "expire")),
        ("3", None, ("compact", "expire")),
    ],
)
def test_a_cell_that_it_gave_the_same_value_again_is_its_own(rest, version, key, since):
    rest.orders([(1, "DE", "first"), (2, "DE", "first")], properties={"format-version": version})
    earlier = filled(rest, **WEB, key=key)
    update_the_first_order(rest, channel="phone")
    later = filled(rest, **WEB, key=key)
    if "compact" in since:
        other_writer.compact(rest.table)
    if "expire" in since:
        rest.expire()

    with pytest.raises(Refused, match="1 row that others have changed"):
        rest.undo(0, earlier)
    rest.undo(0, later)
    rest.undo(0, earlier, skip_changed=True)
    assert channels(rest) == {1: "phone", 2: "first"}


@pytest.mark.parametrize("version", ["2", "3"])
def test_that_holds_once_its_other_cell_in_the_row_has_changed(rest, version):
    rest.orders([(1, "DE", "first")], properties={"format-version": version})
    earlier = filled(rest, **WEB, key="order_id")
    update_the_first_order(rest, channel="phone")
    filled(rest, set=[WEB["set"], "note = 'ours'"], overwrite="channel", key="order_id")
    update_the_first_order(rest, note="theirs")
    rest.undo(0, earlier, skip_changed=True)
    assert channels(rest) == {1: "web"}


@pytest.mark.parametrize("key", [None, "country"])
def test_a_twin_row_that_it_filled_is_no_obstacle(world, key):
    earlier = filled(world.orders([(1, "DE")]), **WEB, key=key)
    world.append([{"order_id": 1, "country": "DE"}])
    filled(world, **WEB, key=key)
    world.compact()
    world.undo(0, earlier)
    assert sorted(world.column("channel"), key=str) == [None, "web"]


def test_nor_is_the_loss_of_its_old_file(world):
    earlier = filled(world.orders([(1, "DE")]), **WEB, key="order_id")
    world.append([{"order_id": 2, "country": "FR"}])
    filled(world, set="channel = 'app'")
    [path] = world.journal.batch(0).last.new_files
    world.compact()
    os.unlink(path.removeprefix("file://"))
    world.undo(0, earlier)
    assert world.column("channel") == [None, "app"]


def test_the_table_is_not_searched_for_its_rows_of_other_keys(world):
    pilot = filled(world.orders([(0, "DE")], [(1, "FR")], [(2, "FR")]), **WEB, key="order_id", where="country=DE")
    filled(world, **WEB, key="order_id")
    world.compact()
    with patch.object(MovedRows, "candidates", autospec=True, side_effect=MovedRows.candidates) as searches:
        world.undo(0, pilot)
    assert {call.args[0].prepare_id for call in searches.call_args_list} == {pilot}
    assert world.column("channel") == [None, "web", "web"]
