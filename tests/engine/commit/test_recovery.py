"""Crashes, lost answers and failed storage: every row is wholly as before or wholly filled."""

import errno
import itertools
import os
import signal
import threading
from unittest.mock import patch

import psutil
import pytest
from tenacity import retry, stop_after_delay, wait_fixed

from fill_assets.engine.build import fragment
from fill_assets.errors import Refused, StorageError, Unfinished
from fill_assets.iceberg.store import Store
from tests.support import faults
from tests.support.comments import in_order, row
from tests.support.http_server import HANG_UP
from tests.support.minio import FaultyProxy, s3_error
from tests.support.rest_catalog import READ_ONLY_TOKEN, error
from tests.support.world import BOTH_WAYS, TABLE

LOST_ANSWERS = pytest.mark.parametrize("answer", [error(504), error(524), HANG_UP], ids=["504", "524", "hang-up"])


def start_over(rest):
    rest.owner.drop_table(TABLE)
    rest.create(rest.before)


@BOTH_WAYS
@pytest.mark.system
def test_sigkill_at_every_boundary_of_a_batch(rest, docket):
    rest.standard(files=1)
    seen = set()
    for boundary in itertools.count():
        rest.prepare(docket)
        process = faults.start(rest, "write", boundary)
        process.join()
        if process.exitcode == 0:
            break
        assert process.exitcode == -signal.SIGKILL
        rows = rest.rows()
        assert rows in (rest.before, rest.after(docket))
        seen.add((*rest.states(), rows == rest.before))

        rest.write()
        rest.sweep(delete=True)
        assert rest.rows() == rest.after(docket)
        assert (rest.states(), len(rest.commits())) == (["verified"], 1)
        start_over(rest)
    assert seen == {(True,), ("built", True), ("pending", True), ("pending", False), ("verified", False)}


@BOTH_WAYS
@pytest.mark.system
def test_sigkill_at_every_boundary_of_an_undo(rest, docket):
    rest.standard(files=1)
    seen = set()
    for boundary in itertools.count():
        rest.prepare(docket)
        rest.write()
        expected = rest.snapshot_id
        process = faults.start(rest, "undo", boundary, batch=0, expected=expected)
        process.join()
        if process.exitcode == 0:
            break
        assert process.exitcode == -signal.SIGKILL
        rows = rest.rows()
        assert rows in (rest.before, rest.after(docket))
        seen.add((rest.journal.lines()[-1].state, rows == rest.before))

        rest.undo(0, expected=expected)
        assert rest.rows() == rest.before
        assert (rest.states(), len(rest.commits())) == (["undone"], 2)
        start_over(rest)
    assert seen == {("verified", False), ("pending", False), ("pending", True), ("undone", True)}


@LOST_ANSWERS
@pytest.mark.parametrize("when", ["applied", "not-applied", "applied-after-we-looked"])
def test_a_commit_whose_answer_is_lost_lands_once_and_no_file_is_deleted(rest, answer, when):
    rest.standard(files=1).prepare()
    delayed = []
    rest.front.on_commits = {
        "applied": [lambda apply: (apply(), answer)[1]],
        "not-applied": [lambda apply: answer],
        "applied-after-we-looked": [
            lambda apply: (delayed.append(apply), answer)[1],
            lambda apply: (delayed[0](), apply())[1],
        ],
    }[when]

    with patch.object(Store, "delete") as delete:
        [verdicts] = rest.write().values()

    delete.assert_not_called()
    assert [(v.name, v.passed) for v in verdicts] == [("snapshot", True), ("count", True), ("digest", True)]
    assert [line.state for line in rest.journal.lines()] == ["built", "pending", "verified"]
    assert sum(request.method == "POST" for request in rest.front.requests) == (1 if when == "applied" else 2)
    assert len(rest.commits()) == 1
    assert rest.rows() == rest.after()


def test_a_catalog_that_never_answers_leaves_the_batch_pending_until_it_lands(rest):
    rest.standard(files=1).prepare()
    delayed = []
    rest.front.on_commits = [lambda apply: (delayed.append(apply), error(504))[1]] * 3
    with pytest.raises(Unfinished, match="may yet land"):
        rest.write()
    first = rest.journal

    rest.prepare()
    assert first.batches()[0].state == "pending", "prepare never commits"
    assert rest.sweep(delete=True) == {}
    delayed[0]()
    assert rest.prepare().rows_to_fill == 0

    assert first.batches()[0].state == "verified"
    assert rest.rows() == rest.after()


def test_write_resends_an_earlier_prepares_pending_snapshot(world):
    world.standard(files=1).prepare("PILOT")
    with faults.crash_before_sending(), pytest.raises(faults.Crash):
        world.write()
    first = world.journal
    offered = first.batches()[0].last.attempt.snapshot["snapshot-id"]
    world.prepare()

    with pytest.raises(Unfinished, match="2 rows are left"):  # The pilot's commit has moved them.
        world.write()

    assert world.prepare().rows_to_fill == 0
    assert first.batches()[0].last.snapshot_after == offered
    assert world.rows() == world.after()


@pytest.mark.system
def test_a_commit_that_times_out_is_found_in_the_history(rest):
    rest.standard(files=1).prepare()
    os.environ["FILL_HTTP_TIMEOUT"] = "2"
    released = threading.Event()
    rest.front.on_commits = [lambda apply: (apply(), released.wait(60))[0]]
    rest.write()
    released.set()
    assert (rest.states(), len(rest.commits())) == (["verified"], 1)


def test_429_is_waited_out_on_loads_and_commits(rest):
    rest.standard(files=1).prepare()
    rest.front.on_loads = [error(429), error(503)]
    rest.front.on_commits = [lambda apply: error(429)]
    rest.write()
    assert rest.rows() == rest.after()


def test_a_pending_batch_that_lost_its_place_is_abandoned_and_tried_again(rest):
    rest.standard(files=1).prepare()
    with faults.crash_before_sending(), pytest.raises(faults.Crash):
        rest.write()
    rest.merge(row("new"))

    rest.write()

    assert [line.state for line in rest.journal.lines()][1:4] == ["pending", "abandoned", "built"]
    assert rest.rows() == in_order([*rest.after(), row("new")])


@BOTH_WAYS
def test_a_landed_batch_is_checked_even_when_its_parent_has_expired(world, docket):
    world.standard(files=1).prepare(docket)
    with faults.crash_after_landing(), pytest.raises(faults.Crash):
        world.write()
    world.expire()
    world.write()
    assert world.states() == ["verified"]


def test_when_the_history_cannot_tell_the_run_stops_until_the_batch_is_cleared(world):
    world.standard(files=2).prepare()
    with faults.crash_after_landing(), pytest.raises(faults.Crash):
        world.write()
    world.append([row("new")])
    world.expire()
    stored = world.stored()

    for command in (world.write, world.prepare):
        with pytest.raises(Refused, match=r"Inspect .*--clear-failure"):
            command()
    world.write(clear_failure=True)

    assert world.states() == ["cleared", "verified"]
    assert world.stored() >= stored
    assert world.rows() == in_order([*world.after(), row("new")])


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full, which macOS lacks")
def test_a_full_disk_commits_nothing_and_the_same_write_resumes(world):
    world.standard().prepare()
    stored, writes = world.stored(), itertools.count()
    honest = fragment.tempfile.TemporaryFile

    def third_file_hits_a_full_disk():
        return open("/dev/full", "w+b", buffering=0) if next(writes) == 2 else honest()

    with (
        faults.row_writer(),
        patch.object(fragment.tempfile, "TemporaryFile", third_file_hits_a_full_disk),
        pytest.raises(Unfinished, match=os.strerror(errno.ENOSPC)),
    ):
        world.write(by_file=False, writers=1)

    finished = world.stored() - stored
    assert (len(finished), world.rows(), world.states()) == (2, world.before, [])
    world.write()
    assert world.rows() == world.after()
    assert finished < set(world.catalog.load().data_files)


@pytest.mark.system
def test_a_failed_upload_leaves_only_what_sweep_finds(lake, minio):
    lake.standard().prepare()
    stored, uploads = lake.stored(), set()

    def storage_turns_read_only(request):
        if request.method == "POST" and request.target.endswith("?uploads"):
            uploads.add(request.path)
        return len(uploads) > 1 and request.method not in ("GET", "HEAD") and s3_error(403, "AccessDenied")

    with FaultyProxy(minio, storage_turns_read_only) as proxy:
        lake.front.vend = lambda: {**minio.properties, "s3.endpoint": proxy.url}
        with pytest.raises(StorageError, match="read-only"):
            lake.write(by_file=False, writers=1)
    lake.front.vend = lambda: minio.properties

    assert (lake.rows(), lake.states()) == (lake.before, ["failed"])
    assert set(lake.sweep()) == lake.stored() - stored != set()
    assert lake.sweep(days=7, delete=True) == {}
    lake.sweep(delete=True)
    assert lake.stored() == stored


@pytest.mark.system
def test_vended_credentials_that_expire_mid_batch_are_renewed(lake, minio):
    lake.standard().prepare()
    sts, uses, refused = minio.client("sts"), {}, []

    def vend():
        issued = sts.assume_role(RoleArn="arn:minio:iam:::role/any", RoleSessionName="fill")["Credentials"]
        names = {
            "access-key-id": "AccessKeyId",
            "secret-access-key": "SecretAccessKey",
            "session-token": "SessionToken",
        }
        return {"s3.endpoint": proxy.url, **{f"s3.{ours}": issued[theirs] for ours, theirs in names.items()}}

    def expire_after_seven_requests(request):
        token = request.headers["x-amz-security-token"]
        uses[token] = uses.get(token, 0) + 1
        if uses[token] > 7:
            refused.append(request.method)
            return s3_error(400, "ExpiredToken")
        return None

    os.environ["FILL_RETRIES"] = "6"
    with FaultyProxy(minio, expire_after_seven_requests) as proxy:
        lake.front.vend = vend
        lake.write(by_file=False, writers=1)

    assert "GET" in refused
    assert {"PUT", "POST"} & set(refused)
    assert lake.rows() == lake.after()


@pytest.mark.system
def test_a_read_only_token_can_prepare_and_is_named_when_write_is_refused(rest, cli):
    rest.standard(files=1)
    os.environ["R2_CATALOG_TOKEN"] = READ_ONLY_TOKEN
    assert cli("prepare", "--workdir", rest.work.root)[0] == 0
    code, output = cli("write", "--workdir", rest.work.root)
    assert (code, "read-only" in output, rest.states(), rest.rows()) == (1, True, ["built"], rest.before)


def test_a_new_file_that_vanished_after_the_build_is_never_committed(world):
    world.standard(files=1).prepare()
    world.write(build_only=True)
    os.remove(world.journal.batches()[0].last.new_files[0])
    with pytest.raises(Refused, match="is gone"):
        world.write()
    assert (world.rows(), world.states()) == (world.before, ["failed"])


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.system
def test_a_signal_stops_the_command_cleanly(world, cli, signal_number):
    world.standard().prepare()
    stored = world.stored()
    with faults.at_boundary(1, lambda: os.kill(os.getpid(), signal_number)):
        code, output = cli("write", "--workdir", world.work.root)

    assert (code, "Interrupted" in output) == (3, True), output
    assert (world.stored(), world.states()) == (stored, [])
    assert cli("write", "--workdir", world.work.root)[0] == 0
    assert world.rows() == world.after()


@pytest.mark.system
def test_two_writes_on_one_work_directory_cannot_interleave(world):
    world.standard().prepare()
    first = faults.start(world, "write", 3, signal.SIGSTOP)
    _wait_until_stopped(first.pid)
    try:
        with pytest.raises(Refused, match="Another command"):
            world.write()
    finally:
        os.kill(first.pid, signal.SIGCONT)
    first.join()
    assert (first.exitcode, world.rows()) == (0, world.after())


@retry(stop=stop_after_delay(60), wait=wait_fixed(0.05))
def _wait_until_stopped(pid):
    assert psutil.Process(pid).status() == psutil.STATUS_STOPPED


@pytest.mark.system
def test_sweep_spares_built_files_and_files_it_did_not_write(lake):
    lake.standard().prepare()
    lake.write(build_only=True)
    with lake.table.io.new_output(f"{lake.table.location()}/data/someone-elses.parquet").create() as foreign:
        foreign.write(b"x")
    built = {path for batch in lake.journal.batches().values() for path in batch.last.new_files}
    stored = lake.stored()

    assert lake.sweep(delete=True) == {}
    assert lake.stored() == stored

    lake.prepare()
    assert set(lake.sweep(delete=True)) == built, "a later prepare abandons the built batches"
    lake.write()
    lake.undo(0)
    assert lake.sweep(delete=True) == {}, "an older snapshot still references the undone files"
