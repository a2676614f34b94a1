"""Copies of a work directory that get ahead of it, and files that storage loses after a commit."""

from pathlib import Path

import pytest

from fill_assets.engine.build.staleness import Stale
from fill_assets.engine.commit.fill_writer import MoreBatches
from fill_assets.errors import Refused
from tests.support import faults
from tests.support.comments import row
from tests.support.faults import crashed
from tests.support.world import BOTH_WAYS


def corrupt(path):
    Path(path).write_bytes(bytes(Path(path).stat().st_size))


@BOTH_WAYS
@pytest.mark.parametrize("built_here", [False, True], ids=["unbuilt", "built"])
def test_a_batch_that_a_copy_built_and_committed_is_not_committed_again(world, docket, built_here):
    world.standard(files=1).prepare(docket)
    other = world.elsewhere()
    if built_here:
        world.write(build_only=True)
    other.write()
    with pytest.raises(Stale):
        world.write()
    assert str(world.snapshot_id) in world.journal.batches()[0].last.reason
    assert (len(world.commits()), world.rows()) == (1, world.after(docket))


def test_an_abandoned_batch_that_a_copy_commits_is_checked_and_can_be_undone(world):
    world.standard(files=1).prepare()
    world.write(build_only=True)
    other, first = world.elsewhere(), world.journal
    world.prepare()
    other.write()
    world.prepare()
    assert (first.batches()[0].state, [verdict.passed for verdict in world.audit()]) == ("verified", [True])
    world.undo(0)
    assert world.rows() == world.before


def test_a_commit_and_its_undo_by_a_copy_spend_the_prepare_here_too(world):
    world.standard(files=2).prepare()
    world.write(build_only=True)
    other = world.elsewhere()
    with pytest.raises(MoreBatches):
        other.write(max_batches=1)
    other.undo(0)
    with pytest.raises(Refused, match="spends this prepare"):
        world.write()
    assert (world.states(), world.rows()) == (["undone", "built"], world.before)


def test_a_batch_sent_again_counts_towards_max_batches(world):
    world.standard(files=3).prepare()
    crashed(faults.crash_before_sending, world.write)
    with pytest.raises(MoreBatches):
        world.write(max_batches=1)
    assert world.states() == ["verified"]


@pytest.mark.system
def test_an_unknown_outcome_is_cleared_from_the_artifact_and_prepared_again(world, cli):
    world.standard(files=1).prepare()
    crashed(faults.crash_before_sending, world.write)
    for name in ("one", "two"):
        world.append([row(name)])
    world.expire()
    artifact = world.elsewhere()
    (artifact.work.fill / "fill.parquet").unlink()
    code, output = cli("write", "--clear-failure", "--workdir", artifact.work.root)
    assert (code, "is now cleared" in output, artifact.states()) == (0, True, ["cleared"]), output
    assert artifact.prepare().rows_to_fill == 12

    world.write(clear_failure=True)
    assert " prepare " in world.service().status().next


@BOTH_WAYS
@pytest.mark.parametrize("damage", [corrupt, lambda path: Path(path).unlink()], ids=["corrupt", "missing"])
def test_a_commit_whose_file_cannot_be_read_is_undone_even_across_a_crash(world, docket, damage):
    world.standard(files=2).prepare(docket)
    crashed(faults.crash_after_landing, lambda: world.write(by_file=False))
    damage(world.journal.batches()[0].last.new_files[0])
    with pytest.raises(Refused, match="committed and failed"):
        world.write()
    damaged = world.snapshot_id
    crashed(faults.crash_after_landing, lambda: world.undo(0))
    world.undo(0, expected=damaged)
    assert (world.states(), world.rows()) == (["undone"], world.before)


@pytest.mark.system
def test_a_corrupt_delete_file_is_named(world, cli):
    world.standard(files=1).prepare("PILOT")
    crashed(faults.crash_after_landing, world.write)
    [deletes] = [path for path in world.journal.batches()[0].last.attempt.sizes if path.endswith("deletes.parquet")]
    corrupt(deletes)
    code, output = cli("write", "--workdir", world.work.root)
    assert (code, f"Cannot decode {deletes}" in output, world.states()) == (1, True, ["failed"]), output


def test_sweep_knows_a_file_under_another_spelling_of_its_folder(world):
    world.standard(files=2)
    with world.table.transaction() as change:
        change.set_properties({"write.data.path": f"file://{world.table.location()}/data"})
    world.prepare()
    world.write(build_only=True)
    with pytest.raises(MoreBatches):
        world.write(max_batches=1)
    assert world.sweep(delete=True) == {}
    world.write()
    assert world.rows() == world.after()
