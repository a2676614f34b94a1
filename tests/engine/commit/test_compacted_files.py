"""A compactor takes some files of a batch away, and the batch goes on with the others."""

import itertools
from contextlib import contextmanager
from unittest.mock import patch

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from fill_assets.engine.build import batch_builder
from fill_assets.engine.build.staleness import Stale
from fill_assets.engine.commit import batch_writer
from fill_assets.engine.prepare import gather, preparer
from fill_assets.engine.prepare.table_rows import TableRows
from fill_assets.engine.report.status import standing
from fill_assets.errors import Unfinished
from fill_assets.request import ReconcileOptions, RunOptions, UndoOptions, request_and
from fill_assets.state import applied
from tests.support import faults

PRICES = pa.schema({"id": pa.int64(), "price": pa.int64(), "cents": pa.int64()})
TIMES_100 = {"set": "price = price * 100", "overwrite": ["price"], "key": ["id"]}
CENTS = {"set": "cents = price * 100", "key": ["id"]}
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


def run(world, **options):
    return world.service().run(*request_and(RunOptions, options))


def write_what_is_sound(world, **options):
    with pytest.raises(Stale, match="The rows of 1 file are left"):
        world.write(**ONE_BATCH, **options)


@pytest.mark.parametrize(
    "when",
    [
        "after it",
        *(
            pytest.param(when, marks=pytest.mark.system)
            for when in ("before the build", "during it", "deleted during it", "at the commit")
        ),
    ],
)
def test_only_the_rows_of_a_compacted_file_are_done_again(prices, when):
    def compact():
        prices.compact([prices.last_file])
        if when == "deleted during it":
            prices.expire()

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
    status = standing(prices.work, prices.catalog.load())
    assert (status.rows_moved, status.keys_moved, status.files_left) == (4, ("9", "10", "11", "12"), 1)
    assert "8 of 12 rows" in prices.service().report().read_text()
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


@pytest.mark.parametrize("boundary", range(8))
def test_a_crash_at_any_step_of_the_commit_builds_nothing_again(prices, boundary):
    prices.prepare(**TIMES_100)
    prices.write(**ONE_BATCH, build_only=True)
    prices.compact([prices.last_file])
    faults.crashed(lambda: faults.at_boundary(boundary, faults.crash), prices.write)
    prices.sweep(delete=True)

    with files_built() as built:
        write_what_is_sound(prices)

    assert (built, prices.states(), prices.column("price")) == ([], ["verified"], ALL_BUT_THE_LAST_FILE)


@contextmanager
def before_commits(*steps):
    """Each step comes before one commit."""
    commit, waiting = batch_writer.BatchWriter.commit, list(steps)

    def overtaken(*args):
        if waiting:
            waiting.pop(0)()
        commit(*args)

    with patch.object(batch_writer.BatchWriter, "commit", overtaken):
        yield


def small_files(world):
    return [task.file.file_path for task in world.table.scan("id > 8").plan_files()]


def test_a_batch_with_no_file_left_is_stale_and_its_files_are_deleted(prices):
    prices.prepare(**TIMES_100)
    with before_commits(prices.compact), pytest.raises(Stale, match="1 batch is stale"):
        prices.write(**ONE_BATCH)

    assert (prices.states(), prices.column("price")) == (["stale"], BEFORE)
    assert [path for path in prices.sweep() if path.endswith(".parquet")] == []
    assert list(prices.work.preimages.rglob("*.*")) == []


@pytest.mark.parametrize("request_", [CENTS, TIMES_100], ids=["idempotent", "compounding"])
@pytest.mark.parametrize("when", ["during each prepare", "before each commit"])
def test_run_goes_on_for_the_rows_of_compacted_files(prices, request_, when):
    turns, publish = [0, 1], preparer._Preparer._publish

    def compact():
        if turns:
            turns.pop()
            prices.compact(small_files(prices))

    def publish_too_late(*args):
        compact()
        return publish(*args)

    rival = patch.object(preparer._Preparer, "_publish", publish_too_late)
    with files_built() as built, rival if "prepare" in when else before_commits(compact, compact):
        result = run(prices, **request_)

    assert (prices.column(request_["set"].split()[0]), sum(commit.rows_changed for commit in result.commits)) == (
        AFTER,
        12,
    )
    assert len(built) == len(set(built)) == (3 if "prepare" in when else 5)
    assert [verdict.passed for verdict in prices.audit()] == [True, True]


def test_the_rest_of_a_compounding_fill_is_looked_for_only_in_files_that_came_since(prices):
    prices.append([{"id": 13}])
    prices.prepare(**TIMES_100)
    prices.compact([prices.last_file])
    write_what_is_sound(prices)
    read, in_scope = set(), TableRows.in_scope

    def watched(table, index, *args):
        read.add(table.files[index].file_path)
        return in_scope(table, index, *args)

    with patch.object(TableRows, "in_scope", watched):
        assert prices.prepare(**TIMES_100).rows_to_fill == 4

    assert read == {task.file.file_path for task in prices.table.scan("id == 12").plan_files()}


@pytest.mark.parametrize("options", [{"by_file": False}, {"key": [], "batch_bytes": 1}], ids=["no-by-file", "no-key"])
def test_sound_files_wait_for_the_rest_and_are_not_built_again(prices, options):
    with files_built() as built, before_commits(lambda: prices.compact([prices.last_file])):
        run(prices, **TIMES_100 | options)

    assert (prices.column("price"), len(built), len(set(built))) == (AFTER, 4, 4)
    assert len({prepare_id for prepare_id, _, _ in prices.commits()}) == 1
    assert {verdict.passed for verdict in prices.audit()} == {True}


def test_a_preview_shows_no_fill_in_part(prices):
    prices.prepare(**TIMES_100)
    prices.compact([prices.last_file])
    with pytest.raises(Stale):
        prices.preview(**ONE_BATCH)
    assert list(prices.table.refs()) == ["main"]

    with files_built() as built:
        prices.prepare(**TIMES_100)
        prices.preview(**ONE_BATCH)
        prices.write()
    assert (prices.column("price"), len(built)) == (AFTER, 1)


def killed_after_two_files(world, **request_):
    world.prepare(**request_)
    edit_file, calls = batch_builder.edit_file, itertools.count()
    with (
        patch.object(batch_builder, "edit_file", lambda *args: (edit_file if next(calls) < 2 else faults.crash)(*args)),
        pytest.raises(faults.Crash),
    ):
        world.write(by_file=False, writers=1)
    assert world.states() == []


@pytest.mark.parametrize(
    ("meanwhile", "built_again"),
    [("a sweep", 1), ("a prepare", 1), ("another machine's sweep", 3), ("a damaged file", 2), ("a torn record", 2)],
)
def test_a_kill_in_a_batch_redoes_only_the_files_that_are_not_there(prices, meanwhile, built_again):
    stored = prices.stored()
    killed_after_two_files(prices, **TIMES_100)
    {
        "a sweep": lambda: prices.sweep(delete=True),
        "a prepare": lambda: prices.prepare(**TIMES_100),
        "another machine's sweep": lambda: prices.elsewhere(with_fill=False).sweep(delete=True),
        "a damaged file": lambda: faults.flip(min(prices.stored() - stored)),
        "a torn record": lambda: next(prices.work.preimages.glob("*/checkpoints/*")).write_text("{"),
    }[meanwhile]()

    with files_built() as built:
        prices.write()

    assert (len(built), prices.column("price")) == (built_again, AFTER)
    assert list(prices.work.preimages.glob("*/checkpoints/*")) == []
    prices.expire()
    prices.undo(0)
    assert prices.column("price") == BEFORE


def test_a_file_that_was_built_with_other_values_is_not_taken_over(prices):
    killed_after_two_files(prices, **TIMES_100 | {"set": "price = price * 100 + (id = 6)::int"})
    with files_built() as built:
        run(prices, **TIMES_100)
    assert (len(built), prices.column("price")) == (2, AFTER)


def test_a_file_that_was_once_committed_is_not_taken_over(prices):
    """An expiry drops a snapshot first, and deletes its files some time later."""
    start = prices.snapshot_id
    prices.prepare(**CENTS)
    prices.write(**ONE_BATCH, build_only=True)
    prices.elsewhere().write()
    prices.service().reconcile(ReconcileOptions())
    commit = prices.journal.batch(0).commit
    prices.roll_back(start)
    prices.table.maintenance.expire_snapshots().by_id(commit.snapshot_after).commit()

    run(prices, **CENTS)
    for path in commit.new_files:
        prices.table.io.delete(path)

    assert prices.column("cents") == AFTER


def test_the_same_changes_in_other_row_groups_are_taken_over(prices):
    pq.write_table(pa.table({"id": BEFORE, "cents": AFTER}), path := prices.root / "cents.parquet")
    killed_after_two_files(prices, values=path, key="id")
    with patch.object(gather, "BUCKET_ROWS", 3):
        prices.prepare(values=path, key="id")
    assert pq.read_metadata(prices.work.fill / "fill.parquet").num_row_groups > 3

    with files_built() as built:
        prices.write()
    assert (len(built), prices.column("cents")) == (1, AFTER)


@pytest.mark.parametrize(("module", "step"), [(batch_builder, "edit_file"), (batch_writer, "propose")])
def test_a_passing_fault_fails_no_batch_and_keeps_a_finished_build(prices, module, step):
    prices.prepare(**TIMES_100)
    with patch.object(module, step, side_effect=Unfinished("The store is down.")), pytest.raises(Unfinished):
        prices.write(**ONE_BATCH)

    with files_built() as built:
        prices.write(**ONE_BATCH)

    assert (len(built), prices.column("price")) == (3 if step == "edit_file" else 0, AFTER)


@pytest.mark.system
@pytest.mark.parametrize("boundary", range(24))
def test_a_compaction_between_any_two_steps_changes_each_row_once(prices, boundary):
    with faults.at_boundary(boundary, lambda: prices.compact([prices.last_file])):
        result = run(prices, **TIMES_100, writers=1, audit=True, by_file=boundary % 3 > 0)

    assert (prices.column("price"), result.outcome) == (AFTER, "written and audited")


def test_a_fill_that_has_committed_nothing_is_told_to_prepare_again(prices):
    prices.prepare(**TIMES_100 | {"key": None})
    prices.compact([prices.last_file])
    with pytest.raises(Stale, match="prepare` again"):
        prices.write(**ONE_BATCH)


def test_an_undone_fill_counts_the_rows_of_all_its_prepares(prices):
    prices.prepare(**TIMES_100, name="cents")
    prices.compact([prices.last_file])
    write_what_is_sound(prices)
    run(prices, **TIMES_100, name="cents")
    prices.service().undo(UndoOptions(fill="cents"))
    assert "0 of 12 rows" in prices.service().status().summary
