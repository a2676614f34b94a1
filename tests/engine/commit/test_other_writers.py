"""DuckDB, compaction and second copies of the fill commit between our steps."""

from unittest.mock import patch

import pytest
from pyiceberg.types import StringType

from fill_assets.engine.build.staleness import Stale
from fill_assets.engine.commit import batch_writer, fill_writer
from fill_assets.errors import Refused
from tests.support import faults
from tests.support.comments import in_order, row
from tests.support.java import ON_JAVA_TOO
from tests.support.world import BOTH_WAYS, TABLE

NEWER = row("c0-07", modify_date="2025-01-01T00:00:00Z", title="The ETL's title", docket_id="PILOT")


def without(rows, *ids):
    return [cells for cells in rows if cells["comment_id"] not in ids]


@BOTH_WAYS
@pytest.mark.system
def test_deletes_and_an_update_between_build_and_commit_stand(lake, docket):
    lake.standard().prepare(docket)
    lake.write(build_only=True)
    built = {path for batch in lake.journal.batches().values() for path in batch.last.new_files}
    lake.delete("c0-03")
    lake.delete("c1-02")
    lake.merge(NEWER)
    lake.sql("INSERT INTO TABLE (comment_id) VALUES ('new')")
    appended = dict.fromkeys(NEWER) | {"comment_id": "new"}

    lake.write()

    assert lake.rows() == in_order([*without(lake.after(docket), "c0-03", "c1-02", "c0-07"), NEWER, appended])
    assert [b.last.superseded for b in lake.journal.batches().values()] == [1 if docket else 2, 1, 0]
    assert built <= lake.catalog.load().data_files.keys(), "no work was redone"
    assert [verdict.passed for verdict in lake.audit()] == [True] * 3


@BOTH_WAYS
@pytest.mark.parametrize("built_first", [True, False])
def test_a_file_whose_rows_were_all_deleted_stays_empty(rest, docket, built_first):
    rest.standard().prepare(docket)
    if built_first:
        rest.write(build_only=True)
    ids = [f"c0-{number:02d}" for number in range(12)]
    rest.delete(*ids)

    rest.write()

    assert rest.rows() == without(rest.after(docket), *ids)
    assert rest.journal.batches()[0].last.rows_changed == 0


@BOTH_WAYS
@pytest.mark.system
def test_a_compacted_file_makes_its_batch_stale_and_the_others_go_on(rest, docket):
    rest.standard().prepare(docket)
    rest.write(build_only=True)
    first = rest.journal.batches()[0].last
    rest.delete("c0-03")
    rest.compact(first.files)

    with pytest.raises(Stale, match="prepare"):
        rest.write()

    assert rest.states() == ["stale", "verified", "verified"]
    assert rest.stored().isdisjoint(first.new_files)
    rest.prepare(docket)
    rest.write()
    assert rest.rows() == without(rest.after(docket), "c0-03")


@BOTH_WAYS
@ON_JAVA_TOO
def test_a_conflict_is_retried_only_after_holding_the_batch_again(rest, docket):
    rest.standard(files=1).prepare(docket)

    def lose_the_race(apply):
        rest.delete("c0-02")
        return apply()

    rest.front.on_commits = [lose_the_race]
    rest.write()

    assert rest.rows() == without(rest.after(docket), "c0-02")
    assert [line.state for line in rest.journal.lines()] == [
        "built",
        "pending",
        "abandoned",
        "built",
        "pending",
        "verified",
    ]


@BOTH_WAYS
@pytest.mark.system
def test_two_fills_started_at_once_equal_one(lake, docket):
    lake.standard()
    other = lake.elsewhere()
    for machine in (lake, other):
        machine.prepare(docket)
    processes = [faults.start(machine, "write") for machine in (lake, other)]
    for process in processes:
        process.join()

    assert lake.rows() == lake.after(docket)
    assert {*lake.states(), *other.states()} <= {"verified", "stale"}
    assert lake.prepare(docket).rows_to_fill == 0


@BOTH_WAYS
@pytest.mark.parametrize("when", ["afterwards", "during-the-commit", "after-expiry"])
@pytest.mark.system
def test_a_second_copy_of_a_built_journal_commits_and_deletes_nothing(rest, docket, when):
    rest.standard().prepare(docket)
    rest.write(build_only=True)
    other = rest.elsewhere()
    if when == "during-the-commit":
        rest.front.on_commits = [lambda apply: (rest.write(), apply())[1]]
    else:
        rest.write()
    if when == "after-expiry":
        rest.expire()
    stored = rest.stored()

    if when == "after-expiry":
        with pytest.raises(Stale):
            other.write()
        assert other.states() == ["stale", "stale", "verified"]
    else:
        other.write()
        assert other.states() == ["verified"] * 3
        assert len(rest.commits()) == 3
    assert rest.stored() >= stored
    assert rest.rows() == rest.after(docket)


def test_a_failure_in_one_copy_spares_the_files_that_another_may_be_committing(world):
    world.standard(files=1).prepare()
    world.write(build_only=True)
    other = world.elsewhere()
    with patch.object(batch_writer, "propose", side_effect=ZeroDivisionError), pytest.raises(ZeroDivisionError):
        other.write()

    world.write()
    assert world.rows() == world.after()


def test_strict_stops_at_a_foreign_commit_but_not_at_its_own(world):
    world.standard().prepare()
    with pytest.raises(fill_writer.Unfinished):
        world.write(strict=True, max_batches=2)
    world.append([row("new")])

    with pytest.raises(Refused, match="--strict"):
        world.write(strict=True)

    assert world.states() == ["verified", "verified"]
    world.write()
    assert world.rows() == in_order([*world.after(), row("new")])


@ON_JAVA_TOO
def test_a_changed_schema_is_refused_even_when_it_comes_with_the_commit(rest):
    rest.standard(files=1).prepare()
    snapshot = rest.snapshot_id

    def add_a_column(apply):
        rest.table.update_schema().add_column("extra", StringType()).commit()
        return apply()

    rest.front.on_commits = [add_a_column]
    with pytest.raises(Refused, match="changed schema"):
        rest.write()
    assert rest.snapshot_id == snapshot


def test_a_rebuilt_table_is_refused_and_its_old_journals_block_nothing(world, capsys):
    world.standard().prepare()
    with faults.crash_before_sending(), pytest.raises(faults.Crash):
        world.write()
    world.owner.drop_table(TABLE)
    world.create(world.before)

    with pytest.raises(Refused, match="rebuilt"):
        world.write()

    world.prepare()
    world.write()
    assert "blocks nothing" in capsys.readouterr().out
    assert world.rows() == world.after()


def test_a_copied_file_keeps_the_rows_that_a_rollback_revives(world):
    whole = world.standard(files=1).snapshot_id
    world.prepare()
    world.delete("c0-03")
    world.write(build_only=True)
    world.roll_back(whole)
    world.write()
    assert world.rows() == world.after()


def test_rows_that_a_rollback_revived_are_not_lost(world):
    world.standard(files=1).prepare()
    whole = world.snapshot_id
    world.delete("c0-03")
    with faults.row_writer():
        world.write(build_only=True)
    world.table.manage_snapshots().rollback_to_snapshot(whole).commit()

    with pytest.raises(Stale):
        world.write()
    assert world.rows() == world.before


@pytest.mark.system
def test_run_prepares_again_when_compaction_overtakes_it(world, cli, monkeypatch):
    world.standard()
    build, compactions = batch_writer.BatchWriter.building, [world.compact]

    def build_after_compaction(*args):
        while compactions:
            compactions.pop()()
        return build(*args)

    monkeypatch.setattr(batch_writer.BatchWriter, "building", build_after_compaction)
    code, output = cli("run", "--workdir", world.work.root)

    assert (code, "Preparing again" in output) == (0, True), output
    assert world.rows() == world.after()
