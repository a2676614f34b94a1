"""A passing fault is waited out or leaves the command to be run again, and a lasting one is told at once."""

import errno
import os
import sqlite3
import tempfile
import threading
import time
from contextlib import contextmanager, suppress
from io import BytesIO
from unittest.mock import patch

import dagster as dg
import duckdb
import pyarrow as pa
import pytest
from pyiceberg.io.fsspec import FsspecFileIO
from pyiceberg.io.pyarrow import PyArrowFileIO

from fill_assets.assets.resources import data_bucket
from fill_assets.engine.build import second_reader
from fill_assets.errors import FillError, Unfinished
from fill_assets.executor import threads
from fill_assets.iceberg.catalog import Catalog
from fill_assets.iceberg.store import Store
from fill_assets.state.workdir import WorkDir
from fill_assets.storage import retry
from fill_assets.storage.buckets import CloudBucket
from tests.support import faults
from tests.support.http_server import HANG_UP, free_port
from tests.support.java import ON_JAVA_TOO
from tests.support.minio import ACCESS_KEY, SECRET_KEY, FaultyProxy, s3_error
from tests.support.rest_catalog import TOKEN, error


@pytest.fixture
def pauses():
    """The default policy, with its pauses noted and not waited for."""
    del os.environ["FILL_RETRIES"]
    noted, sleep = [], time.sleep
    with patch("tenacity.nap.time") as clock:
        clock.sleep = lambda seconds: (noted.append(seconds), sleep(0))
        yield noted


@contextmanager
def bucket_behind(minio, fault):
    with FaultyProxy(minio, fault) as proxy:
        keys = {"AWS_ACCESS_KEY_ID": ACCESS_KEY, "AWS_SECRET_ACCESS_KEY": SECRET_KEY, "AWS_REGION": "us-east-1"}
        os.environ |= keys | {"AWS_ENDPOINT_URL": proxy.url, "XDG_CACHE_HOME": os.path.abspath("cache")}
        yield minio.new_bucket()


def outcome(request, pauses):
    """The exit code, how long the request was waited for, and the message."""
    pauses.clear()
    with pytest.raises(FillError) as raised:
        request()
    waited = "seconds" if sum(pauses) < 10 else "minutes" if sum(pauses) > 120 else sum(pauses)
    return raised.value.exit_code, waited, str(raised.value)


def test_the_pauses_outlast_two_minutes_and_differ_each_time(pauses):
    assert [list(retry.attempts(lambda: 0)) for _ in range(2)] == [list(range(12, -1, -1))] * 2
    assert (120 < sum(pauses[:12]) < 180, pauses[:12] == pauses[12:]) == (True, False)


def test_threads_that_ctrl_c_abandons_wait_out_no_outage():
    del os.environ["FILL_RETRIES"]
    tries, is_retrying = [], threading.Event()

    def unanswered():
        tries.append(1)
        is_retrying.set()
        raise ConnectionError("Connection reset")

    with suppress(KeyboardInterrupt), threads(1) as pool:
        asked = pool.submit(retry.Endpoint(has_answered=True).ask, "read a", unanswered, retry.may_pass)
        is_retrying.wait()
        raise KeyboardInterrupt
    assert (isinstance(asked.exception(), Unfinished), len(tries) < 12) == (True, True)


ANSWERS = [
    (s3_error(503, "SlowDown"), 3, "minutes"),
    (s3_error(429, "TooManyRequests"), 3, "minutes"),
    (HANG_UP, 3, "minutes"),
    (s3_error(403, "AccessDenied"), 1, "seconds"),
    (s3_error(403, "InvalidAccessKeyId"), 1, "seconds"),
    (s3_error(404, "NoSuchBucket"), 1, "seconds"),
    (s3_error(400, "ExpiredToken"), 1, "seconds"),
]


@pytest.mark.system
@pytest.mark.parametrize("kind", [PyArrowFileIO, FsspecFileIO])
def test_the_tables_store_waits_only_for_what_may_pass(minio, pauses, kind):
    os.environ["AWS_MAX_ATTEMPTS"] = "1"
    for answer, *expected in ANSWERS[3:] if kind is FsspecFileIO else [ANSWERS[1], *ANSWERS[3:]]:
        with FaultyProxy(minio, lambda _, answer=answer: answer) as proxy:
            io = kind(minio.properties | {"s3.endpoint": proxy.url})
            store = Store(io, lambda io=io: io)
            *found, message = outcome(lambda store=store: store.upload(BytesIO(b"1"), "s3://lake/a"), pauses)
        assert found == expected, message


@pytest.mark.system
def test_a_work_directorys_bucket_waits_only_for_what_may_pass(minio, pauses):
    answers = [None]
    with bucket_behind(minio, lambda _: answers[-1]) as url:
        bucket, unreached = (CloudBucket("s3", url.removeprefix("s3://")) for _ in range(2))
        for answer, *expected in ANSWERS:
            answers.append(None)
            assert bucket.get("a") is None
            answers.append(answer)
            *found, message = outcome(lambda: bucket.put("a", b"1"), pauses)
            assert (found, "bucket's name" in message) == (expected, expected[0] == 1), message
            assert answer is HANG_UP or expected[0] == 1 or str(answer[0]) in message
        answers.append(HANG_UP)
        assert outcome(lambda: unreached.get("a"), pauses)[:2] == (3, "seconds")


def test_a_catalog_is_waited_for_only_if_it_has_answered(rest, pauses):
    rest.orders([(1,)])
    with patch.object(Catalog, "configuration", lambda self: ("lake", {"uri": rest.front.url, "token": TOKEN})):
        catalog = Catalog(rest.name, "lake")
        for answer, *expected in [(HANG_UP, 3, "seconds"), (error(403), 1, "seconds"), (error(503), 3, "minutes")]:
            rest.front.on_loads = [answer] * 13
            assert list(outcome(catalog.load, pauses)[:2]) == expected
        rest.front.on_loads = [(*error(429), {"Retry-After": "77"})]
        assert (catalog.load().row_count, pauses[-1]) == (1, 77)
        rest.front.on_loads = [HANG_UP] * 13
        assert outcome(catalog.load, pauses)[:2] == (3, "minutes")


@pytest.mark.system
def test_a_store_that_has_never_answered_is_told_within_seconds(minio, pauses):
    io = PyArrowFileIO(minio.properties | {"s3.endpoint": f"http://127.0.0.1:{free_port()}"})
    *found, message = outcome(lambda: Store(io, lambda: io).size("s3://lake/a"), pauses)
    assert (found, "Check its address" in message) == ([3, "seconds"], True), message


def test_a_catalogs_setting_that_cannot_work_is_refused_within_seconds(pauses):
    for settings in (
        {"uri": "http://127.0.0.1:no-port"},
        {"type": "sql", "uri": "sqlite:///no/such/folder/catalog.db"},
    ):
        with patch.object(Catalog, "configuration", return_value=("lake", settings)):
            assert outcome(Catalog("shop.orders", "lake").load, pauses)[:2] == (1, "seconds")


@pytest.mark.system
def test_a_write_outlasts_two_minutes_without_its_store(lake, minio, pauses):
    lake.standard(files=1).prepare()

    def is_down(request):
        return request.method == "POST" and sum(pauses) < 120 and s3_error(429, "TooManyRequests")

    with FaultyProxy(minio, is_down) as proxy:
        lake.front.vend = lambda: {**minio.properties, "s3.endpoint": proxy.url}
        lake.write()
    lake.front.vend = lambda: minio.properties
    assert (sum(pauses) >= 120, lake.states(), lake.rows()) == (True, ["verified"], lake.after())


def test_after_a_full_tmpdir_the_same_write_resumes(lake):
    lake.standard(files=1).prepare()
    with (
        patch.object(tempfile, "NamedTemporaryFile", side_effect=OSError(errno.ENOSPC, "No space left on device")),
        pytest.raises(Unfinished, match=r"No space left.* set TMPDIR"),
    ):
        lake.write()
    lake.write()
    assert (lake.states(), lake.rows()) == (["verified"], lake.after())


@pytest.mark.parametrize("lack", ["No space left on device", "Too many open files"])
def test_a_machine_that_runs_short_under_the_second_reader_fails_no_batch(world, lack):
    schema = pa.schema({"id": pa.int64(), "tags": pa.list_(pa.string()), "note": pa.string()})
    world.orders([(1, ["a"])], schema=schema).prepare(set="note = 'n'", key="id")
    full = duckdb.IOException(f"Could not write file: {lack}")
    with (
        faults.row_writer(),
        patch.object(second_reader, "_hashes", side_effect=full),
        pytest.raises(duckdb.IOException),
    ):
        world.write()
    world.write()
    assert (world.states(), world.column("note")) == (["verified"], ["n"])


def test_a_disk_that_fills_under_dagsters_database_leaves_the_command_to_be_run_again(world, cli):
    with patch.object(dg.DagsterInstance, "from_ref", side_effect=sqlite3.OperationalError("database or disk is full")):
        code, output = cli("prepare", "--workdir", world.standard(files=1).work.root)
    assert (code, "free space" in output) == (3, True), output


@pytest.mark.system
def test_an_audit_that_meets_an_outage_is_left_to_be_run_again(lake, minio):
    lake.standard(files=1).prepare()
    lake.write()
    os.environ["FILL_RETRIES"] = "0"
    with FaultyProxy(minio, lambda request: request.path.endswith(".parquet") and HANG_UP) as proxy:
        lake.front.vend = lambda: {**minio.properties, "s3.endpoint": proxy.url}
        with pytest.raises(Unfinished, match="even after retries"):
            lake.audit()
    lake.front.vend = lambda: minio.properties
    assert [verdict.passed for verdict in lake.audit()] == [True]


def test_the_sites_data_bucket_has_the_same_policy(bucket, minio, pauses):
    def lose_the_answer(request):
        return request.method == "PUT" and FaultyProxy(minio).answer(request)[0] == 200 and HANG_UP

    with FaultyProxy(minio, lose_the_answer) as proxy, patch("botocore.endpoint.time"):
        os.environ["R2_ENDPOINT"] = proxy.url
        data_bucket().put("a", b"1")
        assert "Someone else wrote it" in outcome(lambda: data_bucket().put("a", b"2"), pauses)[2]
        for answer, *expected in (ANSWERS[0], *ANSWERS[3:]):
            proxy.fault = lambda _, answer=answer: answer
            assert list(outcome(lambda: data_bucket().get("a"), pauses)[:2]) == expected


def test_after_an_outage_of_the_store_the_same_write_resumes(lake, minio):
    lake.standard(files=1).prepare()
    os.environ["FILL_RETRIES"] = "1"
    with FaultyProxy(minio, lambda request: request.method == "POST" and s3_error(429, "TooManyRequests")) as proxy:
        lake.front.vend = lambda: {**minio.properties, "s3.endpoint": proxy.url}
        with pytest.raises(Unfinished, match="TooManyRequests"):
            lake.write()
    lake.front.vend = lambda: minio.properties
    lake.write()
    assert (lake.states(), lake.rows()) == (["verified"], lake.after())


FAULTS = {
    "throttled": lambda apply: (*error(429), {"Retry-After": "77"}),
    "not-applied": lambda apply: error(503),
    "answer-lost": lambda apply: (apply(), HANG_UP)[1],
}


@pytest.mark.parametrize("fault", FAULTS)
@ON_JAVA_TOO
def test_every_kind_of_commit_is_sent_again_and_lands_once(rest, pauses, fault):
    rest.orders([(1,)]).prepare(set="fresh = 'new'", key="order_id", add_columns=True)
    steps = [FAULTS[fault]] if fault == "answer-lost" else [FAULTS[fault], lambda apply: apply()]
    rest.front.on_commits = steps * 4  # The column, the preview, the dropped branch and the batch.
    rest.preview()
    rest.write()
    assert (rest.front.on_commits, rest.column("fresh"), len(rest.commits())) == ([], ["new"], 1)
    assert (len(rest.table.schemas()), set(rest.table.refs())) == (2, {"main"})
    assert pauses.count(77) == (4 if fault == "throttled" else 0)


def test_every_kind_of_commit_resumes_after_an_outage(rest):
    rest.orders([(1,)]).prepare(set="fresh = 'new'", key="order_id", add_columns=True)
    os.environ["FILL_RETRIES"] = "0"
    rest.front.on_commits = [FAULTS["not-applied"], lambda apply: apply()] * 3
    for step, what in [(rest.preview, "add a column"), (rest.preview, "commit the preview")]:
        with pytest.raises(Unfinished, match=f"{what}.*HTTP 503"):
            step()
    rest.preview()
    with pytest.raises(Unfinished, match=r"drop the branch.*HTTP 503"):
        rest.write()
    rest.write()
    assert (rest.column("fresh"), set(rest.table.refs())) == (["new"], {"main"})


def test_a_bucket_that_allows_one_write_a_second_to_an_object(minio):
    del os.environ["FILL_RETRIES"]
    written, refused = {}, []

    def limit(request):
        if request.method != "PUT":
            return None
        if time.monotonic() - written.get(request.path, -1) < 1:
            refused.append(request.path)
            return s3_error(429, "TooManyRequests")
        written[request.path] = time.monotonic()
        return None

    with bucket_behind(minio, limit) as url:
        work = WorkDir.at(f"{url}/w")
        for content in (b"1", b"2"):
            work.write(work.fill / "a.json", content)
    assert refused
    assert minio.s3.get_object(Bucket=url.removeprefix("s3://"), Key="w/fill/a.json")["Body"].read() == b"2"


@pytest.mark.parametrize("landed", [False, True])
def test_a_reset_on_a_conditional_write_is_not_taken_for_another_machine(minio, landed):
    reset = set()

    def reset_once(request):
        if request.method != "PUT" or (request.path, request.body) in reset:
            return None
        reset.add((request.path, request.body))
        if landed:
            FaultyProxy(minio).answer(request)
        return HANG_UP

    with bucket_behind(minio, reset_once) as url:
        work = WorkDir.at(f"{url}/w")
        work.write(work.fill / "a.json", b"1")
        work.write(work.fill / "a.json", b"2")
        work.update(work.fill / "a.json", lambda content: content + b"3")
    assert minio.s3.get_object(Bucket=url.removeprefix("s3://"), Key="w/fill/a.json")["Body"].read() == b"23"


def test_a_denied_delete_is_told_at_once(minio, pauses):
    """It comes inside an answer of 200."""
    denial = b"<DeleteResult><Error><Key>a</Key><Code>AccessDenied</Code><Message>No</Message></Error></DeleteResult>"
    with bucket_behind(minio, lambda request: request.method == "POST" and (200, denial)) as url:
        bucket = CloudBucket("s3", url.removeprefix("s3://"))
        assert bucket.get("a") is None
        assert outcome(lambda: bucket.delete("a"), pauses)[:2] == (1, "seconds")
