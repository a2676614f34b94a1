"""An undo takes back all the runs of a named fill, or the later ones."""

import shlex
from contextlib import closing
from datetime import UTC, datetime, timedelta, timezone
from unittest.mock import patch

import pyarrow as pa
import pytest
from pyiceberg.types import StringType

from fill_assets import FillError
from fill_assets.engine.commit.committer import Committer
from fill_assets.engine.undo.fill_undo import undo_fill
from fill_assets.errors import Unfinished
from fill_assets.request import RunOptions, UndoOptions, request_and
from fill_assets.state import journal
from fill_assets.state.receipt import current
from tests.support.faults import crash_after_landing, crashed
from tests.support.world import ORDERS


def run(world, **options):
    job = {"name": "copy", "key": "order_id", "set": "channel = country", "overwrite": "channel", "batch_bytes": 1}
    world.service().run(*request_and(RunOptions, job | options))


def undo(world, since=None):
    return world.service().undo(UndoOptions.of({"fill": "copy", "since": since})).rows_restored


@pytest.mark.system
def test_the_later_runs_go_and_then_all(world):
    run(world.orders([(1, "DE", "first")]))
    since = datetime.now(timezone(timedelta(hours=-7))).isoformat()
    world.table.overwrite(pa.Table.from_pylist([{"order_id": 1, "country": "FR", "channel": "DE"}], ORDERS))
    run(world)
    world.append([{"order_id": 2, "country": "IT"}])
    run(world)

    assert (undo(world, datetime.now(UTC)), world.column("channel")) == (0, ["FR", "IT"])
    assert (undo(world, since), world.column("channel")) == (2, ["DE", None])
    assert (undo(world, since), world.column("channel")) == (0, ["DE", None])
    assert (undo(world), world.column("channel")) == (1, ["first", None])


def test_a_time_within_a_resumed_run_is_refused_with_one_that_works(world):
    with pytest.raises(Unfinished):
        run(world.orders([(1, "DE")], [(2, "FR")]), max_batches=1)
    within = datetime.now(UTC)
    run(world)
    with pytest.raises(FillError, match="is within a run") as refusal:
        undo(world, within)
    assert world.column("channel") == ["DE", "FR"]
    assert (undo(world, refusal.value.next_steps[0].value), world.column("channel")) == (2, [None, None])


@pytest.mark.parametrize("since", ["2026-03-17", "2026-03-17T09:00", "yesterday", 1773738000, datetime(2026, 3, 17)])
def test_a_time_without_a_zone_is_refused(since):
    with pytest.raises(FillError, match="Give a time with its zone"):
        UndoOptions.of({"fill": "copy", "since": since})


def test_a_batch_has_no_runs():
    with pytest.raises(FillError, match="Give --fill"):
        UndoOptions.of({"batch": 0, "since": "2026-03-17T09:00Z"})


def test_a_killed_run_counts_from_its_commit_and_not_from_when_that_was_found(world):
    world.orders([(1, "DE")])
    crashed(crash_after_landing, lambda: run(world))
    assert (undo(world, datetime.now(UTC)), world.column("channel")) == (0, ["DE"])


def undo_one_batch(world, **options):
    """Begin to undo the job, and stop after its first commit."""
    context = world.service()._context_of(current(world.work))
    with closing(undo_fill(context, "copy", UndoOptions.of({"fill": "copy", **options}))) as batches:
        next(batches)


def follow(world, cli):
    """Run the command that `status` advises."""
    return cli(*shlex.split(world.service().status().next)[1:])


@pytest.mark.parametrize("is_locked", [False, True])
def test_status_advises_the_rest_of_an_undo_that_stopped_halfway(world, cli, is_locked):
    run(world.orders([(1, "DE")], [(2, "FR")], [(3, "IT")]))
    undo_one_batch(world, skip_changed=True, expected_snapshot=world.snapshot_id if is_locked else None)
    world.table.delete("order_id = 1")
    assert ("--expected-snapshot" in world.service().status().next) == is_locked
    code, output = follow(world, cli)
    assert (code, world.column("channel")) == (0, [None, None]), output
    assert world.service().status().step.name == "prepare"


def test_the_rest_of_an_undo_of_the_later_runs_keeps_the_earlier_ones(world, cli):
    run(world.orders([(1, "DE")]))
    since = datetime.now(timezone(timedelta(hours=5)))
    world.append([{"order_id": 2, "country": "FR"}])
    world.append([{"order_id": 3, "country": "IT"}])
    run(world)
    undo_one_batch(world, since=since)
    code, output = follow(world, cli)
    assert (code, world.column("channel")) == (0, ["DE", None, None]), output
    assert world.service().status().step.name == "prepare"


def test_status_advises_no_more_undoing_after_that_of_one_batch(world):
    run(world.orders([(1, "DE")], [(2, "FR")]))
    world.service().undo(UndoOptions.of({"batch": 1, "expected_snapshot": world.snapshot_id}))
    assert world.service().status().step.name == "prepare"


def test_an_undo_that_other_writers_keep_overtaking_has_work_left(world):
    run(world.orders([(1, "DE")]))
    commit = Committer.commit

    def after_a_rewrite(*args):
        world.table.overwrite(world.table.scan().to_arrow())
        return commit(*args)

    with patch.object(Committer, "commit", after_a_rewrite), pytest.raises(Unfinished, match="came first"):
        undo(world)
    assert world.column("channel") == ["DE"]
    assert (undo(world), world.column("channel")) == (1, [None])


def test_an_undo_spends_the_prepare_that_was_waiting_and_the_advice_carries_the_job_on(world, cli):
    run(world.orders([(1, "DE")]))
    world.append([{"order_id": 2, "country": "FR"}])
    world.prepare(name="copy", key="order_id", set="channel = country", overwrite="channel")
    undo(world)
    with pytest.raises(FillError, match="was undone after this prepare"):
        world.write()
    assert (world.column("channel"), world.service().status().outcome) == ([None, None], "undone")

    assert (follow(world, cli)[0], follow(world, cli)[0], world.column("channel")) == (0, 0, ["DE", "FR"])
    world.append([{"order_id": 3, "country": "IT"}])
    run(world)
    assert (undo(world), world.column("channel")) == (3, [None] * 3)
    assert "Undone: 3 of 3 batches" in world.service().status().summary


def test_a_new_column_does_not_hide_the_rest_of_an_undo(world):
    with pytest.raises(Unfinished):
        run(world.orders([(1, "DE")], [(2, "FR")], [(3, "IT")]), max_batches=2)
    undo_one_batch(world)
    world.table.update_schema().add_column("tier", StringType()).commit()
    assert world.service().status().step.name == "undo"


def test_an_undo_by_a_clock_that_runs_ahead_spends_no_later_prepare(world):
    run(world.orders([(1, "DE")]))
    with patch.object(journal, "now", return_value=(datetime.now(UTC) + timedelta(hours=1)).isoformat()):
        undo(world)
    run(world, again=True)
    assert world.column("channel") == ["DE"]
