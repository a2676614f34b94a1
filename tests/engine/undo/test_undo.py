import shutil
from unittest.mock import patch

import pyarrow.parquet as pq
import pytest
from pyiceberg.types import StringType

from fill_assets.engine.build.sink import Sink
from fill_assets.errors import Refused
from tests.support import faults
from tests.support.comments import filled, in_order, row, standard_row
from tests.support.java import ON_JAVA_TOO
from tests.support.world import BOTH_WAYS, World

AGEING = pytest.mark.parametrize("since", [(), ("compact",), ("expire",), ("compact", "expire")], ids="+".join)


def with_file_restored(world, docket, file):
    prefix = f"c{file}-"
    kept = [r for r in world.after(docket) if not r["comment_id"].startswith(prefix)]
    return in_order([*kept, *(r for r in world.before if r["comment_id"].startswith(prefix))])


@BOTH_WAYS
@pytest.mark.system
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
@pytest.mark.system
def test_undo_from_the_artifact_never_brings_back_a_row_the_etl_deleted(rest, docket, since):
    rest.standard().prepare(docket)
    rest.delete("c0-03")
    rest.write(build_only=True)
    rest.delete("c0-07")
    rest.write()
    for step in since:
        getattr(rest, step)()
    runner = rest.elsewhere()
    for path in runner.work.fill.glob("*.parquet"):
        path.unlink()

    runner.undo(0)

    assert rest.rows() == [r for r in with_file_restored(rest, docket, 0) if r["comment_id"] not in ("c0-03", "c0-07")]


@BOTH_WAYS
@AGEING
@pytest.mark.parametrize("change", ["updated", "deleted"])
@pytest.mark.system
def test_undo_is_refused_whole_when_a_filled_cell_or_its_row_has_changed_since(rest, docket, since, change):
    rest.standard(files=1).prepare(docket)
    rest.write()
    if change == "updated":
        rest.sql("UPDATE TABLE SET subtype = 'corrected' WHERE comment_id = 'c0-07'")
    else:
        rest.delete("c0-07")
    for step in since:
        getattr(rest, step)()
    snapshot = rest.snapshot_id
    with pytest.raises(Refused, match=r"1 row .*: c0-07\."):
        rest.undo(0)
    assert (rest.snapshot_id, rest.states()) == (snapshot, ["verified"])


@pytest.mark.system
def test_undo_after_a_later_prepare_asks_for_the_prepare_only_when_it_must(rest):
    pilot = rest.standard(files=1).prepare("PILOT").prepare_id
    rest.write()
    full = rest.prepare().prepare_id
    rest.write()
    rest.prepare()

    with pytest.raises(Refused, match="Name one with --prepare"):
        rest.undo(0)
    assert [verdict.passed for verdict in rest.audit()] == [True, True]
    rest.undo(0, pilot)
    assert rest.rows() == in_order(r if r["docket_id"] == "PILOT" else filled(r) for r in rest.before)
    assert rest.undo(0).commits[0].prepare_id == full
    assert rest.rows() == rest.before


@ON_JAVA_TOO
@pytest.mark.system
def test_undo_is_refused_off_the_expected_snapshot_at_the_start_and_at_the_commit(rest):
    rest.standard(files=1).prepare()
    rest.write()
    with pytest.raises(Refused, match="expected 123"):
        rest.undo(0, expected=123)

    rest.front.on_commits = [lambda apply: (rest.merge(row("new")), apply())[1]]
    with pytest.raises(Refused, match="The batch was not undone"):
        rest.undo(0)

    assert (rest.rows(), rest.states()) == (in_order([*rest.after(), row("new")]), ["verified"])
    rest.undo(0)
    assert rest.rows() == in_order([*rest.before, row("new")])


@pytest.mark.parametrize("since", [(), ("compact",), ("expire",)], ids="+".join)
def test_identical_rows_are_matched_by_count_and_a_new_null_column_is_no_change(world, since):
    twin = standard_row(0, 1)
    world.standard(files=1).append([twin, twin, filled(twin)])
    before = world.rows()
    world.prepare()
    world.write(by_file=False)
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
    with pytest.raises(Refused, match="undo` again first"):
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


@BOTH_WAYS
@AGEING
@pytest.mark.system
def test_undo_keeps_what_other_jobs_did_to_the_other_columns(rest, docket, since):
    rest.standard(files=1).prepare(docket)
    rest.write()
    rest.sql("UPDATE TABLE SET text_content = 'extracted', title = NULL WHERE comment_id IN ('c0-02', 'c0-03')")
    rest.table.update_schema().delete_column("first_name").delete_column("comment").commit()
    for step in since:
        getattr(rest, step)()
    rest.undo(0)
    changed = [
        r | {"text_content": "extracted", "title": None} if r["comment_id"] in ("c0-02", "c0-03") else r
        for r in rest.before
    ]
    assert World.rows(rest) == in_order(
        {k: v for k, v in r.items() if k not in ("first_name", "comment")} for r in changed
    )


def test_undo_copies_chunks_too(world):
    world.standard(files=1).prepare()
    world.write()
    with patch.object(Sink, "write", side_effect=AssertionError("rows were written")):
        world.undo(0)
    assert world.rows() == world.before


@pytest.mark.parametrize("since", [(), ("expire",), ("compact",), ("compact", "expire")], ids="+".join)
def test_a_row_that_held_the_value_already_is_told_from_the_batchs_or_nothing_is_undone(world, since):
    before = world.orders([(1, "DE", None, "ours"), (1, "DE", "web", "theirs"), (2, "FR", None, "ours")]).rows()
    world.prepare(key="order_id", set="channel = 'web'")
    world.write()
    for step in since:
        getattr(world, step)()
    if len(since) < 2:
        world.undo(0)
        assert world.rows() == before
    else:
        with pytest.raises(Refused, match=r"1 row .* cannot be told from other rows: 1\."):
            world.undo(0)


def test_rows_of_one_key_get_their_own_values_back(world):
    before = world.orders([(1, "DE", "a", "first"), (1, "DE", "b", "second"), (1, "DE", None, "third")]).rows()
    world.prepare(key="order_id", set="channel = 'web'", overwrite="channel")
    world.write()
    world.compact()
    world.undo(0)
    assert world.rows() == before


def test_a_deleted_row_is_not_mistaken_for_another_of_its_key(world):
    world.orders([(1, "DE", None, "ours"), (1, "DE", "web", "theirs")]).prepare(key="order_id", set="channel = 'web'")
    world.write()
    world.delete("ours", key="note")
    world.compact()
    with pytest.raises(Refused, match="changed or deleted since"):
        world.undo(0)


def test_an_undo_that_landed_wrong_is_found_after_a_crash(world):
    world.standard(files=1).prepare()
    world.write()
    with faults.sabotaged("alters-an-untouched-column"), faults.unverified():
        faults.crashed(faults.crash_after_landing, lambda: world.undo(0))
    with pytest.raises(Refused, match="committed and failed"):
        world.prepare()
