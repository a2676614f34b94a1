"""Which rows an equality delete removes, and a fill of a table that a stream upserts into."""

import os
from collections import Counter
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest.mock import patch

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyiceberg.manifest import DataFileContent
from pyiceberg.partitioning import PartitionField, PartitionSpec
from pyiceberg.table.snapshots import Operation
from pyiceberg.table.update import AddPartitionSpecUpdate
from pyiceberg.transforms import VoidTransform
from pyiceberg.typedef import Record
from pyiceberg.types import LongType, StringType

from fill_assets.engine.undo import rewriter, unproven
from fill_assets.errors import Refused, Unfinished
from fill_assets.iceberg import equality_keys
from fill_assets.request import RunOptions, UndoOptions, request_and
from fill_assets.state.receipt import require_current
from tests.support import faults, other_manifests, other_writer, readers
from tests.support.any_type import PRIMITIVES
from tests.support.other_writer import delete_equal, upsert
from tests.support.rest_catalog import TOKEN

ID = ["order_id"]


def orders(first, count, country="DE"):
    return [{"order_id": n, "country": country} for n in range(first, first + count)]


@pytest.fixture
def replica(rest):
    """A table of a REST catalog that is not R2's, whose writers share no lock."""
    del os.environ["R2_CATALOG_URI"]
    os.environ["FILL_CATALOG"] = "replica"
    os.environ |= {"PYICEBERG_CATALOG__REPLICA__URI": rest.front.url, "PYICEBERG_CATALOG__REPLICA__TOKEN": TOKEN}
    return rest


def live(world):
    """For each data file, oldest first, the positions that the product takes to be live."""
    state = world.catalog.load()
    return [list(state.live(path)) for path in state.data_files]


def notes(world):
    rows = readers.duckdb_lineage(world.table)
    assert len({row["order_id"] for row in rows}) == len(rows)
    return {row["order_id"]: row["note"] for row in rows}


def run(world, **flags):
    return world.service().run(*request_and(RunOptions, {"key": "order_id", "batch_bytes": 1, **flags}))


def overtaken_by(world, row):
    return lambda apply: (upsert(world.table, [row], ID), apply())[1]


def test_a_delete_applies_only_to_older_files(world):
    world.orders(orders(0, 3))
    upsert(world.table, orders(1, 1), ID)
    world.append(orders(1, 1))
    assert live(world) == [[0, 2], [0], [0]]


@pytest.mark.parametrize("bounds", [True, False])
def test_null_equals_null_and_nothing_else(world, bounds):
    world.orders([(1, "DE", None), (2, None, None), (3, "DE", "web"), (4, None, "web"), (5, "", None)])
    gone = [{"country": "DE", "channel": None}, {"country": None, "channel": "web"}]
    delete_equal(world.table, gone, ["country", "channel"], bounds=bounds)
    assert live(world) == [[1, 2, 4]]


def test_a_delete_keeps_to_its_partition_unless_it_has_none(world):
    world.orders()
    world.table.update_spec().add_identity("country").commit()
    for country in ("DE", "FR", None):
        world.append(orders(0, 3, country))
    delete_equal(world.table, [{"order_id": 0, "country": "FR"}, {"order_id": 1, "country": None}], ID)
    assert live(world) == [[0, 1, 2], [1, 2], [0, 2]]
    delete_equal(world.table, orders(2, 1), ID, everywhere=True)
    assert live(world) == [[0, 1], [1], [0]]


def test_a_dropped_column_still_counts_and_an_absent_one_reads_as_its_default(world):
    world.orders([(1, "DE", "web"), (2, "DE", "app")])
    delete_equal(world.table, [{"channel": "web"}], ["channel"])
    world.table.update_schema().delete_column("channel").commit()
    assert live(world) == [[1]]
    world.table.update_schema().add_column("tier", StringType(), default_value="basic").commit()
    delete_equal(world.table, [{"order_id": 2, "tier": None}], ["order_id", "tier"])
    assert live(world) == [[1]]
    delete_equal(world.table, [{"order_id": 2, "tier": "basic"}], ["order_id", "tier"])
    assert live(world) == [[]]


def test_keys_are_compared_across_a_promotion(world):
    world.orders([(1,), (2,)], schema=pa.schema({"order_id": pa.int32()}))
    delete_equal(world.table, [{"order_id": 1}], ID)
    before = world.snapshot_id
    world.append([{"order_id": 1}])
    assert live(world) == [[1], [0]]
    world.table.update_schema().update_column("order_id", LongType()).commit()
    world.append([{"order_id": 2**40}])
    delete_equal(world.table, [{"order_id": 2}, {"order_id": 2**40}], ID)
    assert live(world) == [[], [0], []]
    world.roll_back(before)
    assert live(world) == [[1]]


@pytest.mark.system
@pytest.mark.parametrize("kind", PRIMITIVES, ids=str)
def test_a_delete_by_any_primitive_type(world, kind):
    values = [*PRIMITIVES[kind], None, *([0.0] if pa.types.is_floating(kind) else [])]
    rows = pa.table({"cell": pa.array(values, kind)})
    world.orders(schema=rows.schema).add_file(rows)
    for position in range(len(values)):
        delete_equal(world.table, rows[position : position + 1], ["cell"], bounds=kind != pa.string())
        assert live(world) == [list(range(position + 1, len(values)))]


def test_each_pair_of_files_is_compared_once_and_only_where_bounds_allow(world):
    world.orders(orders(0, 10), orders(10, 10), orders(20, 10))
    paths, opened, honest = list(world.catalog.load().data_files), Counter(), equality_keys.opened

    def counting(view, file):
        opened[paths.index(file.file_path) if file.file_path in paths else "delete"] += 1
        return honest(view, file)

    with patch.object(equality_keys, "opened", counting):
        for deleted in (11, 12, 13, 14):
            delete_equal(world.table, orders(deleted, 1), ID)
            assert live(world) == live(world)
    assert live(world)[1] == [0, 5, 6, 7, 8, 9]
    assert opened == {1: 2, "delete": 4}  # From the second time on, its keys are kept.


@pytest.mark.parametrize(
    "flags", [{}, {"mode": "copy-on-write"}, {"where": "order_id=5"}], ids=["copied", "rewritten", "few"]
)
def test_a_fill_and_its_undo_bring_no_deleted_row_back(rest, flags):
    rest.orders(orders(0, 12))
    upsert(rest.table, orders(3, 1), ID)
    delete_equal(rest.table, orders(4, 1), ID)
    deletes, before = other_writer.delete_files(rest.table, rest.table.current_snapshot()), notes(rest)
    name = run(rest, set="note = 'n'", **flags).name
    assert notes(rest) == {n: "n" if n == 5 or "where" not in flags else None for n in before}
    assert deletes <= other_writer.delete_files(rest.table, rest.table.current_snapshot())
    assert rest.table.current_snapshot().summary["total-equality-deletes"] == "2"
    rest.undo(None, fill=name)
    assert notes(rest) == before


@pytest.mark.system
def test_a_row_upserted_at_the_commit_is_left_and_run_goes_on_for_it(rest):
    rest.orders(orders(0, 8))

    rest.front.on_commits = [
        overtaken_by(rest, {"order_id": 1, "country": "FR"}),
        overtaken_by(rest, {"order_id": 2, "note": "own"}),
    ]
    rest.prepare(key="order_id", set="note = country")
    with pytest.raises(Unfinished, match="2 rows are left"):
        rest.write()
    assert notes(rest) == dict.fromkeys(range(8), "DE") | {1: None, 2: "own"}

    rest.front.on_commits = [overtaken_by(rest, {"order_id": 1, "country": "IT"})]
    run(rest, set="note = country")
    assert notes(rest) == dict.fromkeys(range(8), "DE") | {1: "IT", 2: "own"}


def test_run_goes_on_by_reading_only_what_the_stream_wrote(rest):
    rest.orders(orders(0, 4), orders(4, 4))
    rest.front.on_commits = [overtaken_by(rest, {"order_id": 1, "country": "FR"})]
    run(rest, set="note = country", overwrite="note")
    assert notes(rest) == dict.fromkeys(range(8), "DE") | {1: "FR"}
    last = require_current(rest.work).receipt
    assert (last.rows_to_fill, last.rows_not_read) == (1, 7)


def test_a_column_that_a_delete_uses_cannot_be_filled(rest):
    rest.orders(orders(0, 3))
    rest.prepare(key="order_id", set="channel = 'web'")
    rest.write(build_only=True)
    delete_equal(rest.table, [{"channel": "app"}], ["channel"])
    at = rest.snapshot_id
    for step in (rest.write, lambda: rest.prepare(key="order_id", set="channel = 'web'")):
        with pytest.raises(Refused, match="equality deletes find rows by channel"):
            step()
    assert rest.snapshot_id == at


@pytest.mark.system
@pytest.mark.parametrize("version", ["2", "3"])
def test_a_stream_does_not_starve_an_undo(replica, version):
    replica.orders(orders(0, 12), properties={"format-version": version})
    upsert(replica.table, orders(12, 1), ID)
    name = run(replica, set="note = 'n'", filter="order_id < 10").name
    upsert(replica.table, [{"order_id": 0, "note": "own"}], ID)
    upserted = [1, 2, 3, 4, 10, 13]
    replica.front.on_commits = [overtaken_by(replica, {"order_id": n, "note": "own"}) for n in upserted]
    with patch.object(rewriter, "edit_file", wraps=rewriter.edit_file) as built:
        replica.service().undo(UndoOptions(fill=name, skip_changed=True))
    assert built.call_count == 1
    assert notes(replica) == dict.fromkeys(range(13)) | dict.fromkeys([0, *upserted], "own")
    undone = replica.journal.batch(0).last
    assert (undone.state, undone.rows_changed, undone.skipped) == ("undone", 5, 5)
    assert pq.read_table(unproven.list_path(replica.journal, 0))["order_id"].to_pylist() == [0, 1, 2, 3, 4]


@pytest.mark.system
def test_an_overtaken_undo_refuses_a_changed_row_and_finds_a_moved_one(replica):
    replica.orders(orders(0, 4))
    upsert(replica.table, orders(4, 1), ID)
    name = run(replica, set="note = 'n'", filter="order_id < 4").name
    replica.front.on_commits = [overtaken_by(replica, {"order_id": 1, "country": "FR", "note": "n"})]
    replica.service().undo(UndoOptions(fill=name))
    assert notes(replica) == dict.fromkeys(range(5))

    name = run(replica, set="note = 'm'", filter="order_id IN (2, 3)").name
    replica.front.on_commits = [overtaken_by(replica, {"order_id": 2, "note": "own"})]
    with pytest.raises(Refused, match="1 row that others have changed"):
        replica.service().undo(UndoOptions(fill=name))
    assert notes(replica) == dict.fromkeys(range(5)) | {2: "own", 3: "m"}


@pytest.mark.system
def test_an_interrupted_undo_goes_on_after_a_commit_to_a_branch(replica):
    replica.orders(orders(0, 4), properties={"format-version": "3"})
    undo = partial(replica.service().undo, UndoOptions(fill=run(replica, set="note = 'n'").name))
    faults.crashed(faults.crash_before_sending, undo)
    other_writer.append(replica.table, orders(4, 1), branch="side")
    undo()
    assert notes(replica) == dict.fromkeys(range(4))


@pytest.mark.system
def test_a_lookup_goes_on_for_a_row_that_was_upserted_with_another_key(replica):
    replica.orders(orders(0, 4))
    Path("names.csv").write_text("country,note\nDE,Germany\nFR,France\n")
    replica.front.on_commits = [overtaken_by(replica, {"order_id": 1, "country": "FR"})]
    run(replica, key="country", **{"from": "names.csv"})
    assert notes(replica) == dict.fromkeys(range(4), "Germany") | {1: "France"}


@pytest.mark.system
def test_a_delete_whose_partition_fields_are_all_void_is_global(replica):
    table = replica.orders(orders(0, 3)).table
    void = PartitionSpec(PartitionField(2, 1000, VoidTransform(), "dropped"), spec_id=1)
    other_manifests.send(table, AddPartitionSpecUpdate(spec=void))
    keys, schema = pa.table({"order_id": [1]}), table.schema().select("order_id")
    entry = other_writer._parquet_file(table, DataFileContent.EQUALITY_DELETES, (1, Record(None)), schema, keys)
    other_manifests.commit(table, Operation.DELETE, [replace(entry, file=entry.file | {"equality_ids": [1]})])
    run(replica, set="note = 'n'", mode="copy-on-write")
    assert notes(replica) == {0: "n", 2: "n"}
    assert [verdict.passed for verdict in replica.audit()] == [True]


@pytest.mark.system
def test_a_batch_whose_key_column_is_corrupt_is_undone_after_an_upsert_elsewhere(replica):
    replica.orders(orders(0, 10))
    run(replica, set="note = 'n'")
    upsert(replica.table, orders(100, 1), ID)
    faults.flip_a_value(replica.journal.batch(0).last.new_files[0].removeprefix("file://"), "order_id")
    replica.undo(0)
    assert notes(replica) == dict.fromkeys([*range(10), 100])


def test_a_fill_that_cannot_be_repeated_is_not_told_to_run_on_a_schedule(replica, cli):
    replica.orders([(1, "DE"), (2, "FR")])
    other_writer.delete_equal(replica.table, [{"order_id": 2}], ["order_id"])
    request = ("--set", "country = country || '!'", "--overwrite", "country", "--name", "loud")
    code, output = cli("prepare", "--workdir", replica.work.root, *request)
    told = " ".join(output.split())
    assert (code, "cannot be repeated" in told, "schedule" in told) == (0, True, False), output
