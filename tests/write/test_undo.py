import shutil

import pyarrow.parquet as pq
import pytest
from pyiceberg.types import StringType

from resources.errors import Refused
from tests.support import faults
from tests.support.comments import filled, in_order, row, standard_row
from tests.support.world import BOTH_WAYS

AGEING = pytest.mark.parametrize("since", [(), ("compact",), ("expire",), ("compact", "expire")], ids="+".join)


def with_file_restored(world, docket, file):
    prefix = f"c{file}-"
    kept = [r for r in world.after(docket) if not r["comment_id"].startswith(prefix)]
    return in_order([*kept, *(r for r in world.before if r["comment_id"].startswith(prefix))])


@BOTH_WAYS
def test_one_of_three_batches_is_undone_and_duckdb_goes_on_writing(lake, docket, cli):
    lake.standard().prepare(docket)
    lake.write()
    head = lake.snapshot_id

    code, output = cli("undo", "--workdir", lake.work.root, "--batch", 1, "--expected-snapshot", head)

    assert code == 0, output
    assert lake.table.current_snapshot().parent_snapshot_id == head
    restored = with_file_restored(lake, docket, 1)
    assert (lake.rows(), lake.states()) == (restored, ["verified", "undone", "verified"])
    newer = [row("c1-02", modify_date="2025"), row("new")]
    lake.merge(*newer)
    assert lake.rows() == in_order([*(r for r in restored if r["comment_id"] != "c1-02"), *newer])
    with pytest.raises(Refused, match="spends this prepare"):
        lake.write()
    with pytest.raises(Refused, match="already undone"):
        lake.undo(1)


@BOTH_WAYS
@AGEING
def test_undo_from_the_artifact_never_brings_back_a_row_the_etl_deleted(lake, docket, since):
    lake.standard().prepare(docket)
    lake.delete("c0-03")
    lake.write(build_only=True)
    lake.delete("c0-07")
    lake.write()
    for step in since:
        getattr(lake, step)()
    runner = lake.elsewhere()
    for path in runner.work.fill.glob("*.parquet"):
        path.unlink()

    runner.undo(0)

    assert lake.rows() == [r for r in with_file_restored(lake, docket, 0) if r["comment_id"] not in ("c0-03", "c0-07")]


@BOTH_WAYS
@AGEING
@pytest.mark.parametrize("change", ["updated", "deleted"])
def test_undo_is_refused_whole_when_a_row_has_changed_since(lake, docket, since, change):
    lake.standard(files=1).prepare(docket)
    lake.write()
    if change == "updated":
        lake.sql("UPDATE TABLE SET text_content = 'extracted' WHERE comment_id = 'c0-07'")
    else:
        lake.delete("c0-07")
    for step in since:
        getattr(lake, step)()
    snapshot = lake.snapshot_id
    with pytest.raises(Refused, match=r"1 rows .*: c0-07\."):
        lake.undo(0)
    assert (lake.snapshot_id, lake.states()) == (snapshot, ["verified"])


def test_undo_after_a_later_prepare_asks_for_the_prepare_only_when_it_must(lake):
    pilot = lake.standard(files=1).prepare("PILOT").prepare_id
    lake.write()
    full = lake.prepare().prepare_id
    lake.write()
    lake.prepare()

    with pytest.raises(Refused, match="Name one with --prepare"):
        lake.undo(0)
    assert [verdict.passed for verdict in lake.audit()] == [True, True]
    lake.undo(0, pilot)
    assert lake.rows() == in_order(r if r["docket_id"] == "PILOT" else filled(r) for r in lake.before)
    assert lake.undo(0)[0].prepare_id == full
    assert lake.rows() == lake.before


def test_undo_is_refused_off_the_expected_snapshot_at_the_start_and_at_the_commit(lake):
    lake.standard(files=1).prepare()
    lake.write()
    with pytest.raises(Refused, match="expected 123"):
        lake.undo(0, expected=123)

    lake.front.on_commits = [lambda apply: (lake.merge(row("new")), apply())[1]]
    with pytest.raises(Refused, match="Nothing was undone"):
        lake.undo(0)

    assert (lake.rows(), lake.states()) == (in_order([*lake.after(), row("new")]), ["verified"])
    lake.undo(0)
    assert lake.rows() == in_order([*lake.before, row("new")])


@AGEING
def test_identical_rows_are_matched_by_count_and_a_new_null_column_is_no_change(world, since):
    twin = standard_row(0, 1)
    world.standard(files=1).append([twin, twin, filled(twin)])
    before = world.rows()
    world.prepare()
    world.write(batch_bytes=None)
    with world.table.update_schema() as update:
        update.add_column("extra", StringType()).rename_column("subtype", "kind")
    for step in since:
        getattr(world, step)()

    world.undo(0)

    renamed = ({("kind" if name == "subtype" else name): value for name, value in r.items()} for r in before)
    assert world.rows() == in_order(r | {"extra": None} for r in renamed)


def test_a_pending_undo_stops_write(world):
    world.standard(files=1).prepare()
    world.write()
    with faults.crash_before_sending(), pytest.raises(faults.Crash):
        world.undo(0)
    with pytest.raises(Refused, match="same `undo` again"):
        world.write()


def test_the_preimage_has_no_body_and_undo_says_when_it_is_missing(world):
    world.standard(files=1).prepare()
    world.write()
    [preimage] = world.work.preimages.rglob("*.parquet")
    assert pq.read_table(preimage).num_rows == 12
    assert "Body" not in str(pq.read_table(preimage).to_pylist())
    world.expire()
    shutil.rmtree(world.work.preimages)
    with pytest.raises(Refused, match="artifact"):
        world.undo(0)


def test_an_undo_from_a_runner_that_vanished_is_found_in_the_history(world):
    world.standard(files=1).prepare()
    world.write()
    world.elsewhere().undo(0)
    first = world.journal
    assert world.prepare().rows_to_fill == 12
    assert first.batches()[0].state == "undone"
