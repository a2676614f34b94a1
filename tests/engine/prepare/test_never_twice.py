"""A fill that would change its own results again is applied once, however it is interrupted and repeated."""

import shlex
import sys
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from unittest.mock import patch

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from fill_assets import FillError, FillWarning, backfill, open_fill
from fill_assets.definitions import Settings, build_definitions
from fill_assets.engine.commit.committer import Committer
from fill_assets.engine.report import status
from fill_assets.engine.report.status import standing
from fill_assets.state.applied import PROPERTY
from fill_assets.state.fills import all_fills
from fill_assets.state.receipt import require_current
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


def refused(world, match="again=True", **arguments):
    before = world.column("price")
    with pytest.raises(FillError, match=match):
        fill(world, **arguments)
    assert world.column("price") == before


@pytest.mark.parametrize(
    "when", [lambda: after_the_first_batch(faults.crash), faults.crash_before_sending, faults.crash_after_landing]
)
def test_an_interrupted_fill_is_resumed(prices, when):
    faults.crashed(when, lambda: fill(prices))
    begun = prices.journal.prepare_id
    assert prices.prepare(**CENTS).prepare_id == begun
    assert len(fill(prices).commits) == 2
    assert prices.column("price") == [500, 700]


@pytest.mark.system
def test_it_is_resumed_after_another_fill_took_its_place(prices):
    interrupt(prices)
    prices.prepare(set="price = 0", overwrite="price")
    fill(prices).audit()
    assert prices.column("price") == [500, 700]


class Rate:
    def applied(self, factor, price):
        return price * factor


def test_a_partial_of_an_object_is_applied_once(prices):
    interrupt(prices, set={"price": partial(Rate().applied, 100)})
    fill(prices, set={"price": partial(Rate().applied, 100)})
    assert prices.column("price") == [500, 700]


def test_a_half_written_fill_is_not_resumed_for_a_function_that_has_changed(prices):
    rate = {"factor": 100}

    def converted(price):
        return price * rate["factor"]

    interrupt(prices, set={"price": converted})
    rate["factor"] = 10
    refused(prices, "other results", set={"price": converted})
    refused(prices, "start it anew", set={"price": converted}, results="discard")
    fill(prices, set={"price": converted}, results="keep")
    assert prices.column("price") == [500, 700]


def test_a_function_that_was_corrected_is_refused_under_its_finished_name(prices):
    for factor, outcome in ((100, nullcontext()), (1000, pytest.raises(FillError, match="another `name`"))):
        sys.modules.pop("rates", None)
        Path("rates.py").write_text(f"def cents(price):\n    return price * {factor}\n")
        with outcome:
            fill(prices, set=(), call="price = rates:cents", name="cents")
    assert prices.column("price") == [500, 700]


def test_a_scan_of_the_table_itself_is_not_applied_twice(prices):
    join = {"set": "price = source.price * 100", "key": "id"}
    interrupt(prices, values=prices.table.scan(), **join)
    refused(prices, values=prices.table.scan(), **join)


def test_the_time_in_a_filter_makes_no_new_request(prices):
    interrupt(prices, filter="TIMESTAMP '2026-01-01 10:00:00' > TIMESTAMP '2020-01-01' AND id > 0")
    refused(prices, filter="TIMESTAMP '2026-01-01 10:05:00' > TIMESTAMP '2020-01-01' AND id > 0")


@pytest.mark.parametrize("formula", ["if(price < 1000, price * 100, price)", "greatest(price - 4, 0)"])
def test_a_formula_that_has_added_up_is_refused_even_where_it_would_now_come_to_rest(prices, formula):
    fill(prices, set={"price": formula})
    refused(prices, set={"price": formula})
    refused(elsewhere(prices), set={"price": formula}, where={"id": 1})


def test_values_worked_out_from_the_table_are_not_applied_twice_under_one_name(prices):
    def in_cents():
        return {"values": pa.table({"id": [1, 2], "price": [100 * price for price in prices.column("price")]})}

    fill(prices, set=(), key="id", name="cents", **in_cents())
    refused(prices, "had other values", set=(), key="id", name="cents", **in_cents())


@pytest.mark.system
def test_the_guard_outlasts_the_expiry_of_a_rolled_back_undo(prices):
    result, filled = fill(prices), prices.snapshot_id
    result.undo()
    prices.roll_back(filled)
    prices.append([{"id": 3}])
    prices.expire()
    refused(prices)


def test_a_resumed_fill_still_lists_the_cells_that_it_refused(prices):
    prices.append([{"id": 3, "price": 8}])
    prices.append([{"id": 4, "price": 12}])
    last = list(prices.catalog.load().data_files)[-1]
    with after_the_first_batch(lambda: prices.compact([last])), pytest.warns(FillWarning, match="2 refused values"):
        fill(prices, set="price = price / 2", key="id")
    assert prices.column("price") == [5, 7, 4, 6]
    assert pq.read_table(prices.work.fill / "refusals.parquet")["id"].to_pylist() == [1, 2]


@pytest.mark.system
def test_a_trial_on_one_row_guards_the_column(prices):
    trial = fill(prices, where={"id": 1})
    refused(prices, match=f"{trial.name} has changed price")
    trial.undo()
    fill(prices)
    assert prices.column("price") == [500, 700]


@pytest.mark.system
def test_a_fill_that_was_cut_short_after_its_last_commit_only_finishes(prices):
    faults.crashed(lambda: patch("fill_assets.state.fills.mark_finished", faults.crash), lambda: fill(prices))
    fill(prices)
    assert prices.column("price") == [500, 700]
    refused(prices)


@pytest.mark.system
def test_the_table_remembers_it_after_any_expiry_until_the_undo(prices):
    result = fill(prices, key="id", name="cents")
    prices.append([{"id": 3, "price": 900}])
    prices.expire()
    refused(other := elsewhere(prices))
    refused(other, name="other cents")
    assert "already finished" in fill(other, key="id", name="cents").summary
    assert list(prices.table.properties) == [PROPERTY]
    result.undo()
    assert (prices.table.properties, prices.column("price")) == ({}, [5, 7, 900])
    fill(other)
    assert prices.column("price") == [500, 700, 90_000]


@pytest.mark.system
def test_the_guard_follows_a_renamed_column_and_spares_the_others(world):
    place = pa.struct({"x": pa.int64(), "y": pa.int64()})
    world.orders([(1, 5, {"x": 1, "y": 1})], schema=pa.schema({"id": pa.int64(), "cost": pa.int64(), "at": place}))
    fill(world, set="cost = cost * 100", overwrite="cost")
    world.table.update_schema().rename_column("cost", "price").commit()
    refused(world)
    for field in ("at.x", "at.y"):
        fill(world, set={field: f'"at".{field[-1]} + 1'}, overwrite=field)
    refused(world, set={"at": """{'x': "at".x + 1, 'y': 0}"""}, overwrite="at")
    fill(world, set="price = least(price, 9)")
    assert world.table.scan().to_arrow().to_pylist() == [{"id": 1, "price": 9, "at": {"x": 2, "y": 2}}]


@pytest.mark.system
def test_the_guard_follows_a_rollback_of_the_fill_and_of_its_undo(prices):
    start = prices.snapshot_id
    fill(prices)
    prices.roll_back(start)
    result, filled = fill(other := elsewhere(prices)), prices.snapshot_id
    result.undo()
    prices.roll_back(filled)
    refused(prices)
    assert other.column("price") == [500, 700]


@pytest.mark.system
def test_moved_rows_get_their_planned_values_once(prices):
    with rewriting_the_second_file(prices):
        result = fill(prices, key="id")
    assert (prices.column("price"), len(result.audit().commits)) == ([500, 700], 2)
    refused(elsewhere(prices), key="id")
    result.undo()
    assert (prices.column("price"), prices.table.properties) == ([5, 7], {})


def test_a_moved_row_whose_value_a_rival_changed_is_refused_and_listed(prices):
    def rival():
        prices.delete(2, key="id")
        prices.append([{"id": 2, "price": 800}, {"id": 3, "price": 7}])

    with after_the_first_batch(rival), pytest.warns(FillWarning, match="1 refused value"):
        fill(prices, key="id")
    assert prices.column("price") == [500, 800, 7]


@pytest.mark.parametrize("key", [(), "id"], ids=["no-key", "a-repeated-key"])
@pytest.mark.system
def test_without_a_unique_key_a_stale_fill_is_undone_and_started_anew(prices, key):
    prices.append([{"id": 2, "price": 7}])
    with rewriting_the_second_file(prices):
        for _ in range(2):
            with pytest.raises(FillError, match=r"unique key.*start it anew"):
                fill(prices, key=key)
            assert sorted(prices.column("price")) == [7, 500, 700]
    for state in (None, prices.catalog.load()) if not key else ():
        assert shlex.split(standing(prices.work, state).next)[1:3] == ["undo", "--fill"]
    open_fill(prices.table, workdir=prices.work.root).undo()
    assert shlex.split(standing(prices.work).next)[1] == "prepare"
    fill(prices)
    assert prices.column("price") == [500, 700, 700]


def test_an_idempotent_fill_prepares_again_under_one_name(prices):
    prices.prepare(set="price = greatest(price, 9)", overwrite="price")
    with rewriting_the_second_file(prices):
        fill(prices, set="price = greatest(price, 9)")
    fill(prices, set="price = greatest(price, 9)")
    assert prices.column("price") == [9, 9]
    first, second = all_fills(prices.work)
    assert [(len(f.prepares), f.finished) for f in (first, second)] == [(3, True), (1, True)]
    assert {prepared.receipt.started_at for prepared in first.prepares} == {first.started_at}
    assert prices.table.current_snapshot().summary["fill-comment-fields.fill"] == first.name != second.name
    assert prices.table.properties == {}


@pytest.mark.system
def test_another_work_directory_is_refused_however_it_spells_the_request(prices):
    interrupt(prices, set="price = abs(price::bigint) * length('Aa')")
    other = elsewhere(prices)
    for spelling in ("PRICE=(ABS( CAST(\"Price\" AS BIGINT) ))*Length('Aa') -- twice", "price = 2 * price"):
        refused(other, r"work directory that began it.*again=True", set=spelling, key="id")
    refused(other, where={"id": 2})
    assert prices.column("price") == [10, 7]


@pytest.mark.parametrize("place", [lambda world: world, elsewhere], ids=["here", "elsewhere"])
@pytest.mark.system
def test_again_changes_the_cells_once_more_even_if_it_is_interrupted(prices, place):
    fill(prices)
    interrupt(other := place(prices), again=True)
    assert "--again" in str(status.prepare_again(other.work, require_current(other.work).receipt))
    fill(other, again=True)
    assert prices.column("price") == [50000, 70000]


def test_again_is_refused_while_the_same_fill_is_partly_written(prices):
    interrupt(prices)
    refused(prices, "partly written.*without `again`", again=True)
    fill(prices)
    assert prices.column("price") == [500, 700]


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.system
def test_only_a_fill_that_is_wholly_undone_blocks_nothing(prices):
    result, other = fill(prices), elsewhere(prices)
    prices.undo(1)
    for world in (prices, other):
        refused(world, "partly undone")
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
        refused(world, r"skipped.*again=True")
    assert prices.column("price") == [7, 500]


def test_a_deleted_row_does_not_lead_to_a_second_prepare(prices):
    prices.prepare(**CENTS)
    prices.delete(2, key="id")
    prices.write()
    assert (standing(prices.work).outcome, standing(prices.work).next) == ("written", None)


def test_a_prepare_of_an_earlier_release_is_resumed(prices):
    interrupt(prices)
    added = ["fill", "started_at", "request", "request_digest", "repeatable", "again", "continues", "checksum"]
    flags = [["set", CENTS["set"]], ["overwrite", "price"]]
    for path in prices.work.fill.rglob("prepare.json"):
        stored = {name: value for name, value in msgspec.json.decode(path.read_bytes()).items() if name not in added}
        path.write_bytes(msgspec.json.encode(stored | {"format_version": 2, "flags": flags, "needs_lock": False}))
    fill(prices)
    assert prices.column("price") == [500, 700]


@pytest.mark.system
def test_the_jobs_resume_refuse_and_go_again(prices, instance):
    def launch(job, op, **config):
        found = build_definitions(Settings(prices.work.root)).resolve_job_def(job)
        return found.execute_in_process({"ops": {op: {"config": CENTS | config}}}, instance, raise_on_error=False)

    interrupt(prices)
    assert launch("prepare_and_commit", "fill_table").success
    assert not launch("prepare_for_review", "prepare_fill").success
    assert launch("prepare_for_review", "prepare_fill", again=True).success
    assert prices.column("price") == [500, 700]


@pytest.mark.system
def test_the_commands_resume_and_then_refuse(prices, cli):
    flags = ("--workdir", prices.work.root, "--set", CENTS["set"], "--overwrite", "price")
    interrupt(prices)
    code, output = cli("run", *flags)
    assert (code, prices.column("price")) == (0, [500, 700]), output
    name = output.rpartition("Finished ")[2].partition(".")[0]
    code, output = cli("run", *flags)
    assert (code, f"The fill {name} has changed price" in output, prices.column("price")) == (1, True, [500, 700])
