"""Whether a fill writes delete files."""

import re

import pyarrow.parquet as pq
import pytest
from pyiceberg.manifest import DataFileContent

from fill_assets import FillError, backfill
from fill_assets.engine.commit import batch_writer
from fill_assets.request import Mode

ROWS = [(number, "DE", "secret" if number == 7 else "web") for number in range(100)]
MASK = {"set": "channel = 'masked'", "overwrite": "channel", "where": "order_id=7"}
SOURCE_PREFIX, MERGE = Mode.COPY_ON_WRITE, Mode.MERGE_ON_READ


def live_files(world, content):
    files = world.table.inspect.files().to_pylist()
    return {file["file_path"] for file in files if file["content"] == content}


def delete_files(world):
    return live_files(world, DataFileContent.POSITION_DELETES)


def holds_the_secret(world):
    paths = live_files(world, DataFileContent.DATA)
    return any("secret" in pq.read_table(path)["channel"].to_pylist() for path in paths)


def require_masked(world, deleted=()):
    assert world.column("channel") == ["masked" if n == 7 else "web" for n in range(100) if n not in deleted]
    assert [verdict.passed for verdict in world.audit()] == [True]


@pytest.mark.parametrize(
    ("properties", "deleted", "mode", "merges"),
    [
        ({}, [], None, False),
        ({}, [], MERGE, True),
        ({"write.update.mode": "merge-on-read"}, [], None, True),
        ({"write.merge.mode": "merge-on-read"}, [], None, True),
        ({"write.update.mode": "merge-on-read"}, [], SOURCE_PREFIX, False),
        ({}, [3], None, True),
        ({}, [3], SOURCE_PREFIX, False),
    ],
)
def test_one_row_of_a_hundred_is_deleted_by_position_only_where_the_mode_allows(
    world, properties, deleted, mode, merges
):
    world.orders(ROWS, properties=properties)
    if deleted:
        world.delete(*deleted, key="order_id")
    before = delete_files(world)
    world.prepare(**MASK)
    world.write(mode=mode)
    assert (bool(delete_files(world) - before), holds_the_secret(world)) == (merges, merges)
    require_masked(world, deleted)


@pytest.mark.parametrize(
    ("built_as", "deleted", "committed_as", "builds", "has_deletes"),
    [
        (SOURCE_PREFIX, [], None, 1, False),
        (SOURCE_PREFIX, [3], None, 2, False),
        (None, [3], SOURCE_PREFIX, 2, False),
        (MERGE, [], SOURCE_PREFIX, 2, False),
        (None, [3], None, 1, True),
        (SOURCE_PREFIX, [3], MERGE, 1, True),
    ],
)
def test_a_build_is_made_again_if_it_needs_a_delete_file_that_is_forbidden(
    world, built_as, deleted, committed_as, builds, has_deletes
):
    world.orders(ROWS).prepare(**MASK)
    world.write(build_only=True, mode=built_as)
    if deleted:
        world.delete(*deleted, key="order_id")
    world.write(mode=committed_as)
    assert len({line.build for line in world.journal.lines()}) == builds
    assert (bool(delete_files(world)), holds_the_secret(world)) == (has_deletes, False)
    require_masked(world, deleted)
    world.undo(0)
    assert world.column("channel").count("secret") == 1


def test_a_delete_that_wins_the_race_makes_a_new_build_and_leaves_no_orphan(world, monkeypatch):
    world.orders(ROWS).prepare(**MASK)
    propose, deletes = batch_writer.propose, [3]

    def overtaken(*arguments):
        if deletes:
            world.delete(deletes.pop(), key="order_id")
        return propose(*arguments)

    monkeypatch.setattr(batch_writer, "propose", overtaken)
    world.write(mode=SOURCE_PREFIX)
    first = world.journal.lines()[0]
    assert (delete_files(world), set(first.new_files) & world.stored()) == (set(), set())
    require_masked(world, [3])


def test_python_takes_the_mode_as_text(world):
    world.orders(ROWS)
    fill = {"set": MASK["set"], "overwrite": "channel", "where": {"order_id": 7}}
    with pytest.raises(FillError, match="Give 'copy-on-write' or 'merge-on-read'"):
        backfill(world.table, mode="cow", **fill)
    backfill(world.table, mode="merge-on-read", **fill).audit()
    assert len(delete_files(world)) == 1


@pytest.mark.system
def test_the_commands_take_the_mode_and_forecast_its_bytes(world, cli):
    def forecast(*command):
        code, output = cli(*command, "--workdir", world.work.root, "--set", "note = 'new'")
        assert code == 0, output
        return int(re.search(r"bytes to write.*?([\d,]+)\s*$(?<=\d)", output, re.S | re.M)[1].replace(",", ""))

    size = world.orders(ROWS).table.inspect.files()["file_size_in_bytes"][0].as_py()
    new_value = forecast("prepare", "--where", "order_id=1") - size
    assert 0 < new_value < 100
    assert forecast("run", "--where", "order_id=1", "--mode", "merge-on-read") == size // 100 + new_value
    assert len(delete_files(world)) == 1
    world.prepare(**MASK)
    assert cli("write", "--workdir", world.work.root, "--mode", "copy-on-write")[0] == 0
    assert (delete_files(world), holds_the_secret(world)) == (set(), False)
