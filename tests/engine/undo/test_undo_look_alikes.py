"""An undo leaves a stranger's row alone, whatever later fills have made it look like."""

from itertools import permutations
from unittest.mock import DEFAULT, patch

import pytest

from fill_assets.engine.build import file_editor
from fill_assets.engine.undo import by_cells
from fill_assets.errors import Refused
from tests.engine.undo.test_undo_proofs import misreading
from tests.support import faults, other_writer


def cells(world):
    return sorted((tuple(r.values()) for r in world.table.scan().to_arrow().to_pylist()), key=repr)


def refused_undo(world, *args):
    with pytest.raises(Refused, match="changed or deleted"):
        world.undo(*args)


def test_a_key_that_a_later_fill_renumbered_proves_nothing(world):
    world.orders([(1, "DE", "web", "theirs"), (2, "FR", None, "ours")]).prepare(key="order_id", set="channel = 'web'")
    world.write()
    first = world.journal.prepare_id
    world.prepare(set="order_id = order_id + 1", overwrite="order_id")
    world.write()
    refused_undo(world, 0, first)
    assert (2, "DE", "web", "theirs") in cells(world), cells(world)


@pytest.mark.parametrize("key", [{}, {"key": "order_id"}], ids=["nokey", "key"])
def test_a_newcomer_is_not_taken_for_our_refilled_row(world, key):
    world.orders([(1, "de")]).prepare(set="country = 'DE'", overwrite="country", **key)
    world.write()
    first = world.journal.prepare_id
    world.prepare(set="country = 'DEU'", overwrite="country")
    world.write()
    world.append([{"order_id": 1, "country": "DE"}])
    before = cells(world)
    refused_undo(world, 0, first)
    assert cells(world) == before


@pytest.mark.parametrize("batches", [1, 2])
def test_the_columns_of_a_sibling_batch_are_still_compared(world, batches):
    world.orders(*[[(1, "DE", None, "ours")], [(1, "DE", None, "ours2")]][:batches])
    world.prepare(set=("channel = 'web'", "note = 'none'"))
    world.write()
    other_writer.delete_places(world.table, [(path, 0) for path in world.journal.batches()[0].commit.new_files])
    world.append([{"order_id": 1, "country": "DE", "channel": "web", "note": "theirs"}])
    if batches == 2:
        world.undo(1)
    refused_undo(world, 0)
    assert (1, "DE", "web", "theirs") in cells(world), cells(world)


def test_the_columns_of_a_fill_of_other_files_are_still_compared(world):
    world.orders([(1, "DE", None, "x")], [(7, "FR", "shop", "y")]).prepare(set="channel = 'web'")
    world.write()
    first = world.journal.prepare_id
    world.prepare(set="order_id = 8", overwrite="order_id", where="country=FR")
    world.write()
    world.delete(1, key="order_id")
    world.append([{"order_id": 99, "country": "DE", "channel": "web", "note": "x"}])
    refused_undo(world, 0, first)
    assert (99, "DE", "web", "x") in cells(world), cells(world)


def test_an_undo_by_rows_revives_no_deleted_twin(world):
    world.orders([(1, "de"), (1, "DE"), (2, "DE", None, "Straße")]).prepare(set="country = 'DE'", overwrite="country")
    with misreading(), faults.row_writer():
        world.write()
    assert [v.passed for v in world.audit()] == [False]
    [path] = world.catalog.load().data_files
    other_writer.delete_places(world.table, [(path, 0)])
    refused_undo(world, 0)
    assert [r[1] for r in cells(world) if r[0] == 1] == ["DE"]


@pytest.mark.parametrize("expire", [False, True])
def test_a_second_undo_from_another_directory_changes_nothing(world, expire):
    world.orders([(1, "de"), (1, "DE")]).prepare(set="country = 'DE'", overwrite="country")
    world.write()
    other = world.elsewhere()
    world.undo(0)
    before = cells(world)
    if expire:
        world.compact()
        world.expire()
    with pytest.raises(Refused, match="changed or deleted" if expire else "already undone"):
        other.undo(0)
    assert cells(world) == before


def test_a_key_that_was_repeated_before_the_commit_proves_nothing(world):
    world.orders([(1, "DE", None, "ours")]).prepare(key="order_id", set="channel = 'web'")
    world.append([{"order_id": 1, "country": "FR", "channel": "web", "note": "theirs"}])
    world.write()
    world.delete("ours", key="note")
    world.compact()
    world.expire()
    refused_undo(world, 0)
    assert cells(world) == [(1, "FR", "web", "theirs")]


@pytest.mark.system
def test_a_partly_undone_fill_is_known_by_its_undo_alone(world):
    world.orders([(1, "a")], [(2, "b")])
    other, flags = world.elsewhere(), {"set": "order_id = order_id * 100", "overwrite": "order_id"}
    world.prepare(**flags)
    world.write()
    world.undo(1)
    world.expire()
    with pytest.raises(Refused, match="partly undone"):
        other.prepare(**flags)
    assert max(world.column("order_id")) < 10000


def test_a_twin_that_a_sibling_batch_made_is_not_taken_for_our_deleted_row(world):
    world.orders([(1, "DE")], [(1, "DE")]).prepare(set="channel = 'web'")
    world.write()
    other_writer.delete_places(world.table, [(path, 0) for path in world.journal.batches()[0].commit.new_files])
    world.compact()
    refused_undo(world, 0)
    assert cells(world) == [(1, "DE", "web", None)]


def test_a_moved_row_whose_key_is_null_is_found_by_its_likeness(world):
    world.orders([(None, "DE"), (2, "FR", "shop")]).prepare(key="order_id", set="channel = 'web'")
    world.write()
    world.compact()
    world.undo(0)
    assert world.column("channel") == ["shop", None]


def test_moved_rows_of_several_files_get_their_own_values_back_a_few_at_a_time(world, monkeypatch):
    monkeypatch.setattr(by_cells, "_TAKEN_BYTES", 150)
    before = cells(world.orders(*([(n, f"country {n}") for n in range(start, 21, 3)] for start in range(3))))
    world.prepare(key="order_id", set="country = upper(country)", overwrite="country")
    world.write(by_file=False)
    world.compact()
    world.undo(0)
    assert cells(world) == before


def test_a_newcomer_does_not_hide_that_our_row_has_gone_and_a_siblings_twin_is_left(world):
    world.orders([(1, "de")], [(1, "Germany")]).prepare(set="country = 'DE'", overwrite="country")
    world.write()
    other_writer.delete_places(world.table, [(path, 0) for path in world.journal.batches()[0].commit.new_files])
    world.append([{"order_id": 1, "country": "Germany"}])
    world.compact()
    before = cells(world)
    with pytest.raises(Refused, match="undo that one first"):
        world.undo(0)
    assert cells(world) == before


@pytest.mark.system
def test_a_later_fill_that_swapped_our_cell_with_a_strangers_is_undone_first(world):
    world.orders([(1, "de"), (1, "FR")])
    before = cells(world)
    world.prepare(set="country = upper(country)", overwrite="country")
    world.write()
    first = world.journal.prepare_id
    world.prepare(set="country = CASE country WHEN 'DE' THEN 'FR' ELSE 'DE' END", overwrite="country")
    world.write()
    second = world.journal.prepare_id
    with pytest.raises(Refused, match="undo that one first"):
        world.undo(0, first)
    world.undo(0, second)
    world.undo(0, first)
    assert cells(world) == before


def test_a_later_fill_that_swapped_the_cells_of_two_of_our_rows_is_undone_first(world):
    world.orders([(1, "de", None, "german"), (1, "fr", None, "french")])
    world.prepare(set="country = upper(country)", overwrite="country")
    world.write()
    first = world.journal.prepare_id
    swap = "country = CASE country WHEN 'DE' THEN 'FR' ELSE 'DE' END"
    world.prepare(set=(swap, "note = upper(note)"), overwrite="country,note")
    world.write()
    before = cells(world)
    refused_undo(world, 0, first)
    assert cells(world) == before


@pytest.mark.parametrize("order", list(permutations(range(3))), ids=str)
@pytest.mark.system
def test_identical_rows_of_several_batches_are_undone_in_any_order(world, order):
    before = cells(world.orders(*[[(1, "DE")]] * 3))
    world.prepare(set="channel = 'web'")
    world.write()
    for undone, batch in enumerate(order):
        assert world.column("channel").count(None) == undone
        world.compact()
        world.undo(batch)
    assert cells(world) == before


def test_identical_rows_are_undone_oldest_first_after_a_later_fill_was_undone(world):
    before = cells(world.orders([(1, "de")], [(1, "Germany")]))
    first = world.prepare(set="country = 'DE'", overwrite="country").prepare_id
    world.write()
    world.compact()
    second = world.prepare(set="country = 'DEU'", overwrite="country").prepare_id
    world.write()
    world.undo(0, second)
    world.undo(0, first)
    world.undo(1, first)
    assert cells(world) == before


@pytest.mark.system
def test_identical_rows_of_damaged_batches_are_undone_oldest_first(world):
    before = cells(world.orders(*[[(1, "DE", None, "Straße")]] * 2))
    world.prepare(set="channel = 'web'")
    with misreading(), faults.row_writer():
        world.write()
    assert [verdict.passed for verdict in world.audit()] == [False, False]
    world.compact()
    world.undo(0)
    world.undo(1)
    assert cells(world) == before


def test_the_undo_of_a_sibling_batch_does_not_hide_that_our_row_has_gone(world):
    world.orders([(1, "DE")], [(1, "DE")], [(1, "DE", "web")]).prepare(set="channel = 'web'")
    world.write()
    world.undo(0)
    other_writer.delete_places(world.table, [(path, 0) for path in world.journal.batches()[1].commit.new_files])
    world.append([{"order_id": 1, "country": "DE"}])
    world.compact()
    before = cells(world)
    refused_undo(world, 1)
    assert cells(world) == before


@pytest.mark.parametrize("inserted", [1, 9])
def test_a_lost_row_does_not_come_back_beside_its_successor(world, inserted):
    world.orders([(1, "DE"), (2, "FR")]).prepare(key="order_id", set="channel = 'web'")
    with (
        faults.sabotaged("drops-a-row"),
        faults.unverified(),
        patch.multiple(file_editor, Verdict=DEFAULT, second_reader=DEFAULT),
        pytest.raises(Refused, match="committed and failed"),
    ):
        world.write()
    world.append([{"order_id": inserted, "country": "IT"}])
    if inserted == 1:
        with pytest.raises(Refused, match="inserted one with its key"):
            world.undo(0)
        assert world.column("order_id") == [1, 2]
    else:
        world.undo(0)
        assert (world.column("order_id"), world.column("channel")) == ([1, 2, 9], [None] * 3)
