"""A wrong writer is stopped before the commit, and a wrong commit is found, blocks everything and is undone."""

from unittest.mock import patch

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from fill_assets.engine.commit import proposal
from fill_assets.engine.prepare import preparer
from fill_assets.engine.verdict import CheckFailed
from fill_assets.errors import Refused
from fill_assets.iceberg import delete_writer
from tests.support import faults
from tests.support.world import BOTH_WAYS

EVERY_SABOTAGE = pytest.mark.parametrize("sabotage", faults.SABOTAGES)


def commit_damaged(world, sabotage):
    with faults.sabotaged(sabotage), faults.unverified(), faults.crash_after_landing(), pytest.raises(faults.Crash):
        world.write()


@BOTH_WAYS
@EVERY_SABOTAGE
@pytest.mark.system
def test_a_sabotaged_writer_is_stopped_before_the_commit(rest, docket, sabotage):
    rest.standard(files=1).prepare(docket)
    stored = rest.stored()
    with faults.sabotaged(sabotage), pytest.raises(CheckFailed, match="Nothing was committed"):
        rest.write()
    assert (rest.rows(), rest.stored(), rest.states()) == (rest.before, stored, ["failed"])
    assert not rest.journal.batches()[0].last.committed


@BOTH_WAYS
@EVERY_SABOTAGE
@pytest.mark.system
def test_a_damaged_commit_is_found_blocks_everything_and_is_undone_whole(rest, docket, sabotage):
    rest.standard(files=2).prepare(docket)
    commit_damaged(rest, sabotage)

    for command in (rest.write, rest.prepare):
        with pytest.raises(Refused, match="committed and failed"):
            command()
    assert (rest.states(), rest.journal.batches()[0].last.committed) == (["failed"], True)
    assert [verdict.passed for verdict in rest.audit()] == [False]

    rest.undo(0)
    assert rest.rows() == rest.before
    assert rest.prepare(docket).rows_to_fill == (4 if docket else 24)


def test_a_damaged_commit_is_found_even_when_its_parent_has_expired(world):
    world.standard(files=1).prepare()
    commit_damaged(world, "alters-an-untouched-column")
    world.expire()
    with pytest.raises(Refused, match="committed and failed"):
        world.write()
    with pytest.raises(Refused, match="by hand"):
        world.undo(0)


def test_a_committed_failure_cleared_by_hand_is_not_written_again(world):
    world.standard(files=2).prepare()
    commit_damaged(world, "drops-a-row")
    with pytest.raises(Refused):
        world.write()
    world.write(clear_failure=True)
    assert (world.states(), len(world.commits())) == (["cleared", "verified"], 2)


def test_a_snapshot_that_removes_another_file_fails_its_confirmation_and_is_undone(world):
    world.standard(files=2).prepare()
    honest = proposal.write_snapshot

    def remove_everything(state, added, removed, *rest):
        return honest(state, added, set(state.data_files), *rest)

    with (
        patch.object(proposal, "write_snapshot", remove_everything),
        faults.unverified(),
        pytest.raises(Refused, match="Check snapshot failed"),
    ):
        world.write()
    world.undo(0)
    assert world.rows() == world.before


@BOTH_WAYS
def test_wrong_position_deletes_are_stopped_before_the_commit(world, docket):
    world.standard(files=1).prepare(docket)
    world.write(build_only=True)
    world.delete("c0-02")
    rows, honest = world.rows(), delete_writer.to_indices
    with patch.object(delete_writer, "to_indices", lambda positions: honest(positions) + 1), pytest.raises(CheckFailed):
        world.write()
    assert world.rows() == rows


@pytest.mark.parametrize(
    ("column", "value"),
    [("comment_id", "other"), ("modify_date", None), ("title", "Read title"), ("_held_attachments_json", "[]")],
)
@BOTH_WAYS
def test_a_plan_that_does_not_match_its_rows_changes_nothing(world, docket, column, value):
    honest = preparer.write_outputs

    def misplan(*arguments):
        counts, out = honest(*arguments), arguments[-1]
        plan = pq.read_table(out / "fill.parquet")
        wrong = pa.array([value] * plan.num_rows, pa.string())
        pq.write_table(plan.set_column(plan.schema.get_field_index(column), column, wrong), out / "fill.parquet")
        return counts

    with patch.object(preparer, "write_outputs", misplan):
        world.standard(files=1).prepare(docket)
    with pytest.raises(CheckFailed, match="as_prepared"):
        world.write()
    assert world.rows() == world.before
