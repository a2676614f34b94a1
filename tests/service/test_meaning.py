"""Exit 0 means that what was asked for is true of the table: beside a rival, under a name, and after a review."""

from pathlib import Path

import pyarrow as pa
import pytest

from fill_assets import FillError, backfill
from fill_assets.engine.report.status import standing
from fill_assets.errors import Refused, Unfinished

WEB = {"set": "channel = 'web'", "key": "order_id"}


def fill(world, **arguments):
    return backfill(world.table, **{"workdir": world.work.root, **arguments})


@pytest.mark.parametrize("key", [("--key", "order_id"), ()], ids=["with-a-key", "with-none"])
@pytest.mark.system
def test_a_row_that_a_rival_updated_is_left_until_run_fills_it(rest, cli, key):
    rest.orders([(1, "DE"), (2, "FR"), (3, "DE")])
    flags = ("--workdir", rest.work.root, "--set", WEB["set"], "--name", "web", *key)
    assert cli("prepare", *flags)[0] == 0
    rest.sql("UPDATE TABLE SET note = 'seen' WHERE order_id = 2")

    code, output = cli("write", "--workdir", rest.work.root)

    assert (code, "1 row is left" in output, "Finished" in output) == (3, True, False), output
    found = standing(rest.work, rest.catalog.load())
    assert (found.outcome, found.rows_moved, found.keys_moved) == ("partly written", 1, ("2",) if key else ())
    assert cli("run", *flags)[0] == 0
    assert (rest.column("channel"), rest.column("note")) == (["web"] * 3, [None, "seen", None])


def test_a_row_that_is_gone_or_has_another_version_is_not_left(rest):
    rest.orders([(1, "DE"), (2, "FR"), (3, "DE")]).prepare(**WEB, version="country")
    rest.sql("UPDATE TABLE SET country = 'IT' WHERE order_id = 2")
    rest.delete(3, key="order_id")
    rest.write()
    assert rest.column("channel") == ["web", None]


@pytest.mark.system
def test_a_name_that_is_used_again_fills_what_has_arrived(world):
    world.orders([(1, "DE")])
    for arrived in ([], [{"order_id": 2}], []):
        if arrived:
            world.append(arrived)
        result = fill(world, name="nightly", filter="channel IS NULL", **WEB)
    assert (world.column("channel"), len(result.commits), result.outcome) == (["web", "web"], 0, "nothing to fill")
    with pytest.raises(FillError, match="had other values"):
        fill(world, name="nightly", set="channel = 'shop'", key="order_id")
    result.undo()
    assert world.column("channel") == [None, None]


def test_the_name_of_an_undone_and_forgotten_fill_is_refused(world):
    result = fill(world.orders([(1, "DE")]), name="web", **WEB)
    result.undo()
    result.forget()
    with pytest.raises(FillError, match="has been forgotten"):
        fill(world, name="web", **WEB)


@pytest.mark.parametrize("workdir", ["work", "new"])
def test_the_same_name_with_a_corrected_file_fills(world, workdir):
    world.orders([(1, "DE")])
    for channel, place in (("wbe", "work"), ("web", workdir)):
        Path("v.csv").write_text(f"order_id,channel\n1,{channel}\n")
        fill(world, values="v.csv", key="order_id", overwrite="channel", name="channels", workdir=place)
    assert world.column("channel") == ["web"]


def test_a_fill_that_no_preview_shows_is_written_only_by_its_name(world):
    world.orders([(1, "DE")]).prepare(name="reviewed", **WEB)
    world.preview()
    world.prepare(name="unreviewed", set="channel = 'shop'")
    for named, told in ((None, "previews reviewed, but unreviewed"), ("reviewed", "not of reviewed")):
        with pytest.raises(Refused, match=told):
            world.write(fill=named)
    assert world.column("channel") == [None]
    assert "--fill unreviewed" in standing(world.work, world.catalog.load()).next
    world.write(fill="unreviewed")
    assert world.column("channel") == ["shop"]


def test_an_older_prepare_is_not_written_in_place_of_one_that_failed(world):
    world.orders([(1, "DE")]).prepare(name="older", **WEB)
    with pytest.raises(Refused):
        world.prepare(set="channel = misspelled")
    for step in (world.write, world.preview):
        with pytest.raises(Refused, match=r"did not end.*--fill older"):
            step()
    assert world.column("channel") == [None]


@pytest.mark.parametrize("flag", ["--from-table", "--key", "--filter", "--table"])
def test_a_flag_that_takes_one_value_is_refused_when_given_twice(world, cli, flag):
    world.orders([(1, "DE")])
    code, output = cli("run", "--workdir", world.work.root, "--set", "new = 1", "--add-columns", flag, "a", flag, "b")
    assert (code, f"{flag} is given 2 times" in output) == (2, True)
    assert "new" not in world.table.schema().column_names


def test_every_character_of_a_value_in_a_scope_counts(world):
    world.orders([(1, "DE"), (2, "DE "), (3, "FR")])
    fill(world, where={"country": "DE "}, **WEB)
    assert world.prepare(where="country = FR", **WEB).rows_to_fill == 1
    assert world.column("channel") == [None, "web", None]


@pytest.mark.parametrize("how", ["undone", "rolled back"])
def test_nothing_to_fill_is_outdated_once_the_earlier_fill_is_taken_back(world, how):
    start = world.orders([(1, "DE")]).snapshot_id
    first = fill(world, values=pa.table({"order_id": [1], "channel": ["web"]}), key="order_id")
    assert world.prepare(**WEB).rows_to_fill == 0
    first.undo() if how == "undone" else world.roll_back(start)

    found = standing(world.work, world.catalog.load())
    assert (found.outcome, found.step.name) == ("stale", "prepare")
    with pytest.raises(Unfinished, match="taken back"):
        world.write()
