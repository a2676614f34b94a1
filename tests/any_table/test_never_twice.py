"""A fill that would change its own results again is applied once, however it is interrupted and repeated."""

import shlex
from unittest.mock import patch

import msgspec
import pyarrow as pa
import pytest

from fill_assets import FillError, backfill
from fill_assets.definitions import Settings, build_definitions
from fill_assets.engine.commit.committer import Committer
from fill_assets.engine.prepare.fills import all_fills
from fill_assets.engine.review.status import standing
from tests.support import faults

CENTS = {"set": "price = price * 100", "overwrite": "price"}


@pytest.fixture
def prices(world):
    return world.orders([(1, 5)], [(2, 7)], schema=pa.schema({"id": pa.int64(), "price": pa.int64()}))


def fill(world, **arguments):
    return backfill(world.table, **{**CENTS, "batch_bytes": 1, "workdir": world.work.root, **arguments})


def after_the_first_batch(event):
    commit, events = Committer.commit, [event]

    def committing(*arguments):
        verdicts = commit(*arguments)
        if events:
            events.pop()()
        return verdicts

    return patch.object(Committer, "commit", committing)


def interrupt(world, **arguments):
    faults.crashed(lambda: after_the_first_batch(faults.crash), lambda: fill(world, **arguments))


def rewriting_the_second_file(world):
    second = list(world.catalog.load().data_files)[1]
    return after_the_first_batch(lambda: world.compact([second]))


def elsewhere(world):
    return world.elsewhere(with_fill=False)


@pytest.mark.parametrize(
    "when", [lambda: after_the_first_batch(faults.crash), faults.crash_before_sending, faults.crash_after_landing]
)
def test_an_interrupted_fill_is_resumed(prices, when):
    faults.crashed(when, lambda: fill(prices))
    with pytest.raises(FillError, match="--again"):
        prices.prepare(**CENTS)
    assert len(fill(prices).commits) == 2
    assert prices.column("price") == [500, 700]


def test_it_is_resumed_after_another_fill_took_its_place(prices):
    interrupt(prices)
    prices.prepare(set="price = 0", overwrite="price")
    fill(prices).audit()
    assert prices.column("price") == [500, 700]


def test_a_stale_fill_is_undone_and_started_anew(prices):
    with rewriting_the_second_file(prices):
        for _ in range(2):
            with pytest.raises(FillError, match=r"undo`, and start it anew"):
                fill(prices)
            assert prices.column("price") == [500, 7]
    for state in (None, prices.catalog.load()):
        assert shlex.split(standing(prices.work, state).next)[1:3] == ["undo", "--fill"]
    prices.undo(0)
    assert shlex.split(standing(prices.work).next)[1] == "prepare"
    fill(prices)
    assert prices.column("price") == [500, 700]


def test_a_repeatable_fill_prepares_again_under_one_name(prices):
    prices.prepare(set="price = greatest(price, 9)", overwrite="price")
    with rewriting_the_second_file(prices):
        fill(prices, set="price = greatest(price, 9)")
    fill(prices, set="price = greatest(price, 9)")
    assert prices.column("price") == [9, 9]
    first, second = all_fills(prices.work)
    assert [(len(f.prepares), f.finished) for f in (first, second)] == [(3, True), (1, True)]
    assert {prepared.receipt.started_at for prepared in first.prepares} == {first.started_at}
    assert prices.table.current_snapshot().summary["fill-comment-fields.fill"] == first.name != second.name


def test_another_work_directory_is_refused_however_it_spells_the_request(prices):
    interrupt(prices, set="price = abs(price::bigint) * length('Aa')")
    other = elsewhere(prices)
    with pytest.raises(FillError, match=r"work directory that began it.*again=True"):
        fill(other, set="PRICE=(ABS( CAST(\"Price\" AS BIGINT) ))*Length('Aa') -- twice", key="id")
    assert prices.column("price") == [10, 7]
    assert other.prepare(set="price = abs(price::bigint) * length('aa')", overwrite="price").rows_to_fill == 2
    assert other.prepare(set="price = abs(price::bigint) * length('Aa')", overwrite="price", where="id=2").rows_to_fill


@pytest.mark.parametrize("place", [lambda world: world, elsewhere], ids=["here", "elsewhere"])
def test_again_changes_the_cells_once_more_even_if_it_is_interrupted(prices, place):
    interrupt(prices)
    interrupt(other := place(prices), again=True)
    fill(other, again=True)
    assert prices.column("price") == [50000, 700]


def test_once_it_has_finished_and_said_so_the_same_call_is_a_new_fill(prices):
    faults.crashed(lambda: patch("fill_assets.engine.prepare.fills.mark_finished", faults.crash), lambda: fill(prices))
    first = fill(prices).counts["fill"]
    assert prices.column("price") == [500, 700]
    with pytest.warns(UserWarning, match=first):
        second = fill(prices).counts["fill"]
    prices.expire()  # Its first commit is no longer shown, and it is still known to be whole.
    with pytest.warns(UserWarning, match=second):
        fill(elsewhere(prices))
    assert (prices.column("price"), first != second) == ([5_000_000, 7_000_000], True)


@pytest.mark.filterwarnings("error::UserWarning")
def test_only_a_fill_that_is_wholly_undone_blocks_nothing(prices):
    result, other = fill(prices), elsewhere(prices)
    prices.undo(1)
    for world in (prices, other):
        with pytest.raises(FillError, match="partly undone"):
            fill(world)
    result.undo()
    assert prices.prepare(**CENTS).fill != result.counts["fill"]
    fill(other)
    assert prices.column("price") == [500, 700]


def test_a_row_that_an_undo_skipped_is_not_changed_again(prices):
    interrupt(prices)
    prices.delete(1, key="id")
    prices.append([{"id": 3, "price": 500}])
    prices.undo(0, skip_changed=True)
    for world in (prices, elsewhere(prices)):
        with pytest.raises(FillError, match=r"skipped.*again=True"):
            fill(world)
    assert prices.column("price") == [7, 500]


def test_a_superseded_row_does_not_lead_to_a_second_prepare(prices):
    prices.prepare(**CENTS)
    prices.delete(2, key="id")
    prices.write()
    assert (standing(prices.work).outcome, standing(prices.work).next) == ("written", None)


def test_a_prepare_of_an_earlier_release_is_resumed(prices):
    interrupt(prices)
    path = prices.work.fill / "prepare.json"
    added = ["fill", "started_at", "request", "repeatable", "again", "repeats", "checksum"]
    stored = {name: value for name, value in msgspec.json.decode(path.read_bytes()).items() if name not in added}
    path.write_bytes(msgspec.json.encode(stored | {"format_version": 2}))
    fill(prices)
    assert prices.column("price") == [500, 700]


def test_the_jobs_refuse_resume_and_go_again(prices, instance):
    def launch(job, op, **config):
        found = build_definitions(Settings(prices.work.root)).resolve_job_def(job)
        return found.execute_in_process({"ops": {op: {"config": CENTS | config}}}, instance, raise_on_error=False)

    interrupt(prices)
    assert not launch("prepare_for_review", "prepare_fill").success
    assert launch("prepare_for_review", "prepare_fill", again=True).success
    assert launch("prepare_and_commit", "fill_table").success
    assert prices.column("price") == [500, 700]


def test_the_commands_resume_and_then_warn(prices, cli):
    flags = ("--workdir", prices.work.root, "--set", CENTS["set"], "--overwrite", "price")
    interrupt(prices)
    code, output = cli("run", *flags)
    assert (code, prices.column("price")) == (0, [500, 700]), output
    name = output.rpartition("Finished ")[2].partition(".")[0]
    code, output = cli("prepare", *flags, "--again")
    assert (code, f"already carried out as {name}." in output) == (0, True), output
