"""A compactor takes some files of a batch away, and the batch goes on with the others."""

import os
from contextlib import contextmanager
from unittest.mock import patch

import pyarrow as pa
import pytest

from fill_assets.engine.build import batch_builder
from fill_assets.engine.build.staleness import Stale
from fill_assets.engine.commit import batch_writer
from fill_assets.errors import Unfinished
from fill_assets.request import ReconcileOptions
from fill_assets.state import applied
from tests.support import faults

PRICES = pa.schema({"id": pa.int64(), "price": pa.int64()})
TIMES_100 = {"set": {"price": "price * 100"}, "overwrite": ["price"], "key": ["id"]}
ONE_BATCH = {"batch_bytes": 1 << 30}
BEFORE = list(range(1, 13))
AFTER = [price * 100 for price in BEFORE]
ALL_BUT_THE_LAST_FILE = AFTER[:8] + BEFORE[8:]


@pytest.fixture
def prices(world):
    """Three files of four rows."""
    world.orders(*([(n, n) for n in BEFORE[start : start + 4]] for start in (0, 4, 8)), schema=PRICES)
    [world.last_file] = [task.file.file_path for task in world.table.scan("id == 12").plan_files()]
    return world


@contextmanager
def files_built(before_the_first=lambda: None):
    built, edit_file = [], batch_builder.edit_file

    def watched(sink, changes):
        built.append(changes.path)
        if len(built) == 1:
            before_the_first()
        return edit_file(sink, changes)

    with patch.object(batch_builder, "edit_file", watched):
        yield built


def write_what_is_sound(world, **options):
    with pytest.raises(Stale, match="The rows of 1 file are left"):
        world.write(**ONE_BATCH, **options)


@pytest.mark.parametrize("when", ["before the build", "during it", "deleted during it", "after it", "at the commit"])
def test_only_the_rows_of_a_compacted_file_are_done_again(prices, when):
    def compact():
        prices.compact([prices.last_file])
        if when == "deleted during it":
            os.remove(prices.last_file)

    def propose_and_lose(*args):
        if prices.last_file in prices.catalog.client().load_table(prices.name).inspect.files()["file_path"].to_pylist():
            compact()
        return propose(*args)

    propose = batch_writer.propose
    prices.prepare(**TIMES_100)
    with files_built(compact if "during" in when else lambda: None) as built:
        if when == "after it":
            prices.write(**ONE_BATCH, build_only=True)
        if when in ("before the build", "after it"):
            compact()
        with patch.object(batch_writer, "propose", propose_and_lose):
            write_what_is_sound(prices, writers=1)

    assert len(built) == len(set(built))
    assert prices.column("price") == ALL_BUT_THE_LAST_FILE
    assert prices.journal.ledger().rows_done == 8
    assert [(entry.batches, entry.finished) for entry in applied.read(prices.catalog.load())] == [(1, False)]
    assert [path for path in prices.sweep() if path.endswith(".parquet")] == []
    assert "8 of 12 rows" in prices.service().result().summary
    assert "its file left the table" in prices.service().explain(["12"])
    write_what_is_sound(prices)

    assert prices.prepare(**TIMES_100).rows_to_fill == 4
    prices.write()
    assert prices.column("price") == AFTER
    assert applied.read(prices.catalog.load())[-1].finished
    assert [verdict.passed for verdict in prices.audit()] == [True, True]
    for prepare_id, batch, _ in prices.commits():
        prices.undo(batch, prepare_id)
    assert prices.column("price") == BEFORE
    assert applied.read(prices.catalog.load()) == []


def test_a_copy_of_the_journal_learns_what_the_commit_left_out(prices):
    prices.prepare(**TIMES_100)
    prices.write(**ONE_BATCH, build_only=True)
    other = prices.elsewhere()
    prices.compact([prices.last_file])
    write_what_is_sound(prices)

    other.service().reconcile(ReconcileOptions())

    theirs, ours = other.journal.batch(0).last, prices.journal.batch(0).last
    assert (theirs.state, theirs.rows_changed, theirs.dropped) == ("verified", 8, [prices.last_file])
    assert theirs.new_files == ours.new_files
    assert [verdict.passed for verdict in other.audit()] == [True]
    other.expire()
    other.undo(0)
    assert prices.column("price") == BEFORE


@pytest.mark.parametrize("boundary", range(10))
def test_a_crash_at_any_step_of_the_commit_builds_nothing_again(prices, boundary):
    prices.prepare(**TIMES_100)
    prices.write(**ONE_BATCH, build_only=True)
    prices.compact([prices.last_file])
    faults.crashed(lambda: faults.at_boundary(boundary, faults.crash), prices.write)
    prices.sweep(delete=True)

    with files_built() as built:
        write_what_is_sound(prices)

    assert (built, prices.states(), prices.column("price")) == ([], ["verified"], ALL_BUT_THE_LAST_FILE)


@pytest.mark.parametrize("why", ["no file is left", "no-by-file", "no key finds the rows", "previewed"])
def test_a_batch_that_cannot_go_on_without_the_file_is_stale(prices, why):
    prices.prepare(**TIMES_100 | ({"key": []} if why == "no key finds the rows" else {}))
    options = ONE_BATCH | {"by_file": why != "no-by-file"}
    if why == "previewed":
        prices.preview(**ONE_BATCH)
    commit = batch_writer.BatchWriter.commit

    def commit_after_a_compaction(*args):
        prices.compact(None if why == "no file is left" else [prices.last_file])
        commit(*args)

    with patch.object(batch_writer.BatchWriter, "commit", commit_after_a_compaction):
        with pytest.raises(Stale, match="1 batch is stale"):
            prices.write(**options)

    assert (prices.states(), prices.column("price")) == (["stale"], BEFORE)


@pytest.mark.parametrize(("module", "step"), [(batch_builder, "edit_file"), (batch_writer, "propose")])
def test_a_passing_fault_fails_no_batch_and_keeps_a_finished_build(prices, module, step):
    prices.prepare(**TIMES_100)
    with patch.object(module, step, side_effect=Unfinished("The store is down.")), pytest.raises(Unfinished):
        prices.write(**ONE_BATCH)

    with files_built() as built:
        prices.write(**ONE_BATCH)

    assert (len(built), prices.column("price")) == (3 if step == "edit_file" else 0, AFTER)
