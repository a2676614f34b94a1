"""A preview on a branch: what another engine reads there, and what a later write does with it."""

import os

import pytest

from fill_assets import FillError, backfill, open_fill
from fill_assets.engine.report.status import standing
from fill_assets.request import PreviewOptions, RunOptions, request_and
from tests.support import faults
from tests.support.java import ON_JAVA_TOO
from tests.support.rest_catalog import error

ROWS = [[(n, "DE") for n in range(4)], [(n, "FR") for n in range(4, 8)]]


def data_files(table, snapshot_id=None):
    return {task.file.file_path for task in table.scan(snapshot_id=snapshot_id).plan_files()}


@pytest.fixture
def orders(world):
    world.orders(*ROWS).prepare(set="channel = 'web'", key="order_id")
    return world


@pytest.mark.system
@ON_JAVA_TOO
def test_the_files_that_were_reviewed_reach_main_whatever_other_writers_did(rest, cli):
    rest.orders(*ROWS).prepare(set="channel = 'web'", key="order_id")
    work, main = ("--workdir", rest.work.root), rest.snapshot_id
    code, output = cli("preview", *work, "--branch", "review", "--batch-bytes", 1)
    assert (code, rest.snapshot_id, "FOR VERSION AS OF 'review'" in output) == (0, main, True), output
    query = output.partition("DuckDB: ")[2].splitlines()[0]
    assert "attached as lake" in query
    assert {row["channel"] for row in rest.sql(query)} == {"web"}
    assert {row["channel"] for row in rest.sql("SELECT * FROM TABLE")} == {None}
    branch = rest.table.refs()["review"]
    reviewed = data_files(rest.table, branch.snapshot_id)
    assert (branch.max_ref_age_ms, rest.commits()) == (7 * 86_400_000, [])
    assert "nothing is committed yet. It is previewed on the branch review" in cli("status", *work)[1]
    for command in (["audit"], ["undo", "--batch", 0, "--expected-snapshot", main]):
        assert cli(*command, *work)[0] == 1

    rest.delete(1, key="order_id")
    rest.append([{"order_id": 8}])
    assert cli("write", *work)[0] == 0
    assert (reviewed < data_files(rest.table), set(rest.table.refs())) == (True, {"main"})
    assert rest.table.snapshot_by_id(branch.snapshot_id) is None
    rows = rest.sql("SELECT order_id, channel FROM TABLE ORDER BY 1")
    assert [tuple(row.values()) for row in rows] == [(n, "web" if n < 8 else None) for n in range(9) if n != 1]
    rest.sweep(delete=True)
    assert [verdict.passed for verdict in rest.audit()] == [True, True]


@pytest.mark.parametrize("way_on", ["prepare", "run", "drop"])
def test_a_preview_that_went_stale_stays_and_nothing_is_committed(world, way_on):
    asked = {"set": "country = country || '!'", "overwrite": "country", "key": "order_id"}
    world.orders(*ROWS).prepare(**asked)
    made = world.preview()
    world.compact(list(world.catalog.load().data_files)[:1])
    assert "will differ from the preview" in standing(world.work, world.catalog.load()).summary
    with pytest.raises(FillError, match="Nothing was committed, and the branch stays"):
        world.write()
    assert (world.table.refs()["review"].snapshot_id, world.commits()) == (made.snapshot_id, [])

    if way_on == "drop":
        world.service().preview(PreviewOptions(branch="review", drop=True))
        with pytest.raises(FillError, match="1 batch is stale"):
            world.write()
    if way_on == "run":
        world.service().run(*request_and(RunOptions, asked))
    else:
        world.prepare(**asked)
        world.write()
    assert (set(world.column("country")), set(world.table.refs())) == ({"DE!", "FR!"}, {"main"})


def test_a_run_goes_on_with_a_begun_fill_whose_preview_went_stale(world):
    asked = {"set": "country = country || '!'", "overwrite": "country", "key": "order_id"}
    world.orders(*ROWS, [(8, "US")]).prepare(**asked)
    planned = set(world.catalog.load().data_files)
    with pytest.raises(FillError, match="2 batches are left"):
        world.write(max_batches=1)
    world.preview()
    world.compact(sorted(planned & set(world.catalog.load().data_files))[:1])
    world.service().run(*request_and(RunOptions, asked))
    assert (set(world.column("country")), set(world.table.refs())) == ({"DE!", "FR!", "US!"}, {"main"})


@pytest.mark.system
@ON_JAVA_TOO
def test_a_preview_is_replaced_and_dropped_but_no_other_branch_is(orders, cli):
    first, work = orders.preview(), ("--workdir", orders.work.root)
    assert orders.preview().snapshot_id != first.snapshot_id
    orders.table.manage_snapshots().create_branch(orders.snapshot_id, "theirs").commit()
    for flags, message in (
        (["theirs"], "is no preview"),
        (["theirs", "--drop"], "is no preview"),
        (["main"], "cannot name"),
    ):
        assert message in cli("preview", *work, "--branch", *flags)[1]
    assert cli("preview", *work, "--branch", "review", "--drop")[0] == 0
    assert (set(orders.table.refs()), orders.states()) == ({"main", "theirs"}, ["built", "built"])


@ON_JAVA_TOO
def test_a_tag_on_a_preview_keeps_its_snapshot(orders):
    made = orders.preview()
    orders.table.manage_snapshots().create_tag(made.snapshot_id, "reviewed").commit()
    orders.write()
    assert set(orders.table.scan(snapshot_id=made.snapshot_id).to_arrow()["channel"].to_pylist()) == {"web"}


@pytest.mark.parametrize("tagged", [False, True], ids=["dropped-by-another-engine", "tagged"])
@ON_JAVA_TOO
def test_main_shares_no_file_with_a_preview_whose_snapshot_outlives_its_branch(orders, tagged):
    made, refs = orders.preview(), orders.table.manage_snapshots()
    (refs.create_tag(made.snapshot_id, "reviewed") if tagged else refs.remove_branch("review")).commit()
    orders.write()
    assert data_files(orders.table).isdisjoint(data_files(orders.table, made.snapshot_id))
    assert (orders.states(), set(orders.column("channel"))) == (["verified"] * 2, {"web"})


def test_a_preview_that_main_was_moved_to_is_not_called_stale_and_can_be_written_after_a_rollback(world):
    world.orders(*ROWS).prepare(set="country = country || '!'", overwrite="country", key="order_id")
    before, made = world.snapshot_id, world.preview()
    world.table.manage_snapshots().set_current_snapshot(made.snapshot_id).commit()
    with pytest.raises(FillError, match=f"already in the table.*back to snapshot {before}"):
        world.write()
    assert "already in the table" in standing(world.work, world.catalog.load()).summary
    world.roll_back(before)
    world.write()
    assert (world.states(), set(world.column("country"))) == (["verified"] * 2, {"DE!", "FR!"})


def test_a_preview_that_main_was_moved_to_is_applied_again_only_on_request(world):
    request = {"set": "country = country || '!'", "overwrite": "country", "key": "order_id"}
    world.orders(ROWS[0]).prepare(**request)
    made = world.preview()
    world.table.manage_snapshots().set_current_snapshot(made.snapshot_id).commit()
    with pytest.raises(FillError, match="--again"):
        world.elsewhere(with_fill=False).prepare(**request)
    assert world.prepare(**request).rows_to_fill == 0
    world.prepare(**request, again=True)
    world.write()
    assert set(world.column("country")) == {"DE!!"}


def test_a_lost_answer_is_settled_from_main_and_not_from_the_branch(orders):
    orders.elsewhere().preview("other")
    orders.table.manage_snapshots().create_tag(orders.table.refs()["other"].snapshot_id, "kept").commit()
    faults.crashed(faults.crash_before_sending, orders.write)
    assert (orders.states(), orders.column("channel")[0]) == (["pending"], None)
    orders.write()
    assert (orders.states(), set(orders.column("channel"))) == (["verified"] * 2, {"web"})


def test_a_preview_needs_the_lock_wherever_a_write_does(world):
    world.standard(files=1).prepare()
    del os.environ["SPICY_REGS_CATALOG_LOCK"]
    with pytest.raises(FillError, match="needs the writers' lock"):
        world.preview()


@ON_JAVA_TOO
def test_python_previews_and_then_publishes_the_same_files(world):
    table, asked = world.orders(*ROWS).table, {"set": {"channel": "'web'"}, "workdir": world.work.root}
    backfill(table, **asked, preview="review").drop_preview()
    assert set(table.refs()) == {"main"}
    shown = backfill(table, **asked, preview="review")
    reviewed = data_files(table, shown.preview.snapshot_id)
    assert (set(world.column("channel")), shown.commits, "Trino" in repr(shown)) == ({None}, [], True)
    done = open_fill(table, workdir=world.work.root).write()
    assert (data_files(table), done.preview, len(done.audit().commits)) == (reviewed, None, 1)
    with pytest.raises(FillError, match="no preview to publish"):
        done.write()


@pytest.mark.parametrize("status", [400, 403, 501])
def test_a_catalog_that_removes_no_snapshot_does_not_block_the_write(rest, status):
    rest.orders(*ROWS).prepare(set="channel = 'web'", key="order_id")
    made = rest.preview()
    rest.front.on_commits = [lambda apply: error(status, "remove-snapshots is not supported")]
    rest.write()
    assert (set(rest.table.refs()), set(rest.column("channel"))) == ({"main"}, {"web"})
    assert data_files(rest.table).isdisjoint(data_files(rest.table, made.snapshot_id))


def test_a_preview_on_nessie_is_refused_before_anything_is_built(rest):
    rest.orders(*ROWS).front.like_nessie = True
    rest.prepare(set="channel = 'web'", key="order_id")
    stored = rest.stored()
    with pytest.raises(FillError, match="Nessie"):
        rest.preview()
    assert (rest.states(), rest.stored()) == ([], stored)


def test_status_shows_a_preview_that_another_fill_left(orders):
    orders.preview()
    assert "--drop" not in str(standing(orders.work, orders.catalog.load()))
    orders.prepare(set="note = 'n'", key="order_id")
    assert "preview --branch review --drop" in str(standing(orders.work, orders.catalog.load()))
