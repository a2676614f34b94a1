import collections
import os
import shutil
from dataclasses import replace

import pyarrow.parquet as pq
import pytest

from fill_assets.comments.read import chunks, reader
from fill_assets.comments.read.plan import plan
from fill_assets.comments.record.scope import PlanScope
from fill_assets.errors import Refused, Unfinished
from resources.archive import Archive
from tests.support.comments import BOTH_JSON, LETTER, LETTER_JSON, WITHHELD, key, source
from tests.support.http_server import HANG_UP
from tests.support.minio import FaultyProxy, s3_error

ODD_NAMES = ["plain", "copy(1)", "with space", "50%25", "a#b?c=d&e+f", "é'\"", "[x]{y}~^|*"]


@pytest.fixture
def planned(world, monkeypatch):
    """Two agencies, three chunks of two keys each."""
    monkeypatch.setattr(chunks, "CHUNK_KEYS", 2)
    world.publish({key(n, agency): source(f"{agency}{n}", [LETTER, WITHHELD]) for agency in "AB" for n in range(6)})
    plan(world.work, world.archive, None, "s3", PlanScope())
    return world


def parts(world, shape="s3"):
    found = [chunk.part for chunk in chunks.chunks_of(world.work, shape) if chunk.part.exists()]
    return [row for part in found for row in pq.ParquetFile(part).read().to_pylist()]


def test_a_folder_and_a_bucket_give_the_same_parts_whatever_the_keys_hold(world, minio):
    world.publish({key(name, "A.B c"): source(name) for name in ODD_NAMES})
    bucket = world.elsewhere()
    bucket.archive = Archive(minio.public_copy(world.root / "archive"), minio.url)
    assert sorted(row["comment_id"] for row in parts(world.read())) == sorted(ODD_NAMES)
    assert parts(bucket.read()) == parts(world)


@pytest.mark.system
def test_5xx_slow_down_and_resets_are_retried(planned, minio):
    tries = collections.Counter()

    def fail_at_first(request):
        if request.path.endswith(".json"):
            tries[request.path] += 1
            return {1: s3_error(503, "SlowDown"), 2: HANG_UP, 3: s3_error(500, "InternalError")}.get(
                tries[request.path]
            )
        return None

    with FaultyProxy(minio, fail_at_first) as proxy:
        planned.archive = Archive(minio.public_copy(planned.root / "archive"), proxy.url)
        assert len(parts(planned.read())) == 12
    assert set(tries.values()) == {4}


@pytest.mark.system
def test_a_transport_failure_leaves_only_its_chunk_unwritten_and_a_rerun_reads_only_that(planned, minio, cli):
    bucket = minio.public_copy(planned.root / "archive")
    with FaultyProxy(minio, lambda r: r.path.endswith(key(0)) and s3_error(503, "SlowDown")) as proxy:
        os.environ["FILL_ARCHIVE_ENDPOINT"] = proxy.url
        code, output = cli("read", "--workdir", planned.work.root, "--archive", bucket)
        assert (code, len(parts(planned)), "1 chunks are left" in output) == (3, 10, True), output
        assert "unread" in cli("stage", "--workdir", planned.work.root, "--out", "staged")[1]

        proxy.fault, proxy.requests = lambda request: None, []
        assert cli("read", "--workdir", planned.work.root, "--archive", bucket)[0] == 0
    assert (len(parts(planned)), len(proxy.requests)) == (12, 2)


def test_a_bucket_that_does_not_exist_is_not_taken_for_missing_objects(planned, minio):
    with (
        FaultyProxy(minio, lambda request: s3_error(404, "NoSuchBucket")) as proxy,
        pytest.raises(Refused, match="no bucket"),
    ):
        planned.read_planned(archive=Archive("s3://typo", proxy.url))
    assert parts(planned) == []


def test_missing_and_oversized_objects_are_journaled_and_their_chunk_is_written(planned):
    os.remove(f"{planned.archive.location}/{key(0)}")
    planned.publish({key(1): b" " * (16 << 20) + source("big")}).read()
    first = chunks.chunks_of(planned.work)[0]
    assert [(entry.key, entry.reason.split(":")[0]) for entry in first.unreadable()] == [
        (key(0), "missing"),
        (key(1), "too large"),
    ]
    assert first.rows() == 0
    assert reader.keys_accounted(chunks.chunks_of(planned.work)).passed


def test_shards_partition_the_chunks(planned, cli):
    everything = chunks.chunks_of(planned.work)
    assert sorted(c.name for n in range(4) for c in reader.shard_of(everything, n, 4)) == sorted(
        c.name for c in everything
    )
    assert cli("read", "--workdir", planned.work.root, "--shard", 1, "--shards", 3)[0] == 0
    assert [c for c in everything if c.part.exists()] == reader.shard_of(everything, 1, 3) != []


@pytest.mark.parametrize("limit", [("--max-rss-mb", 1), ("--min-free-gb", 10**9)])
@pytest.mark.system
def test_a_limit_stops_the_read_cleanly(planned, cli, limit):
    code, output = cli("read", "--workdir", planned.work.root, *limit)
    assert (code, limit[0] in output, parts(planned)) == (3, True, [])


def test_a_new_shape_is_derived_from_the_parts_with_no_get(planned):
    manifest = planned.root / "manifest.parquet"
    shutil.copy(chunks.plan_files(planned.work)[0], manifest)
    planned.publish({key(3): b""}).read()
    shutil.rmtree(planned.archive.location)

    plan(planned.work, planned.archive, manifest, "s2", PlanScope())
    s2 = chunks.chunks_of(planned.work, "s2")
    planned.read_planned("s2")

    assert {row["attachments_json"] for row in parts(planned)} == {BOTH_JSON}
    assert parts(planned, "s2") == [row | {"attachments_json": LETTER_JSON} for row in parts(planned)]
    assert [entry.key for chunk in s2 for entry in chunk.unreadable()] == [key(3)]


@pytest.mark.system
def test_worker_processes_give_the_same_parts_and_pass_on_failures(planned, monkeypatch):
    on_threads = parts(planned.elsewhere().read())
    monkeypatch.setattr(reader, "CHUNK_KEYS", 2)
    archive = replace(planned.archive, location="s3://any", endpoint=os.environ["FILL_ARCHIVE_ENDPOINT"], retries=0)
    with pytest.raises(Unfinished, match="6 chunks are left"):
        planned.read_planned(archive=archive)
    assert parts(planned.read()) == on_threads
