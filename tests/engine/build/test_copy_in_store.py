"""--copy-in-store, on MinIO. Its parts are of 5 MiB, so the files here have about 20. CASES=50 runs more at random."""

import io
import os
import secrets
from random import Random
from unittest.mock import patch

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyiceberg.io.pyarrow import PyArrowFileIO

from fill_assets.engine.verdict import CheckFailed
from fill_assets.iceberg import multipart
from fill_assets.iceberg.new_file import new_location
from fill_assets.parquet.segments import Segments
from fill_assets.reporter import Reporter
from tests.support import faults, other_writer, readers
from tests.support.minio import behind, s3_error

PART = multipart.PART_BYTES
SCHEMA = pa.schema({"order_id": pa.int64(), "body": pa.binary(), "channel": pa.string()})


def add_large_file(lake, seed):
    random, content, path = Random(seed), io.BytesIO(), f"{lake.table.location()}/{seed}.parquet"
    rows = pa.table(
        {"order_id": range(100 * seed, 100 * seed + 22), "body": [random.randbytes(1 << 20) for _ in range(22)]}
    )
    pq.write_table(rows, content, row_group_size=11, compression="none", use_dictionary=False)
    put(lake.minio, path, content.getvalue())
    lake.table.add_files([path])
    return path


def put(minio, path, content):
    minio.s3.put_object(**multipart._named(path), Body=content)


def get(minio, path):
    return minio.s3.get_object(**multipart._named(path))["Body"].read()


def uploads(lake):
    return list(multipart.open_uploads(lake.catalog.load().store, lake.table.location()))


@pytest.fixture
def large(lake):
    lake.original = add_large_file(lake.orders(schema=SCHEMA), 0)
    lake.prepare(key="order_id", set="channel = 'web'")
    return lake


def is_copy(request):
    return "x-amz-copy-source" in request.headers


@pytest.mark.seeded
@pytest.mark.parametrize("seed", range(int(os.environ.get("CASES", "3"))))
def test_a_file_made_in_the_store_equals_the_uploaded_one(lake, seed):
    random, store, folder = Random(seed), lake.orders().catalog.load().store, lake.table.location()
    old, new, segments, expected = random.randbytes(3 * PART), random.randbytes(PART + 9), Segments(), b""
    put(lake.minio, f"{folder}/old", old)
    for is_kept in random.sample([True, True, False, False, random.random() < 0.5], 5):
        content = old if is_kept else new
        length = min(len(content), random.choice([0, 1, PART - len(expected) % PART, PART, 2 * PART + 1]))
        start = random.choice([0, random.randint(0, len(content) - length)])
        segments.add(is_kept, range(start, start + length))
        expected += content[start : start + length]
    readers, written = [lambda span, of=of: of[span.start : span.stop] for of in (old, new)], io.BytesIO()
    segments.write(written, *readers)
    multipart.assemble(store, f"{folder}/new", f"{folder}/old", segments, *readers)
    assert get(lake.minio, f"{folder}/new") == written.getvalue() == expected


@pytest.mark.system
def test_a_fill_copies_most_parts_gives_the_same_bytes_and_is_audited_and_undone(large, cli):
    plain = large.elsewhere()
    plain.write(build_only=True)
    with behind(large) as proxy:
        large.write(copy_in_store=True)
    [line], [uploaded] = ([batch.last for batch in world.journal.batches().values()] for world in (large, plain))
    assert get(large.minio, line.new_files[0]) == get(large.minio, uploaded.new_files[0])
    assert (sum(map(is_copy, proxy.requests)), list(line.ways.values())) == (3, ["copied in the store"])
    assert ([verdict.passed for verdict in large.audit()], large.column("channel")) == ([True], ["web"] * 22)
    assert cli("report", "--workdir", large.work.root)[0] == 0
    assert "parts copied by the store" in large.work.report.read_text()
    large.undo(0)
    assert large.column("channel") == [None] * 22


@pytest.mark.system
@pytest.mark.parametrize("kind", ["equality deletes", "v3"])
def test_a_fill_in_the_store_and_its_undo_keep_deleted_rows_out_and_keep_lineage(lake, kind):
    add_large_file(lake.orders(schema=SCHEMA), 0)
    if kind == "v3":
        other_writer.upgrade(lake.table)
        other_writer.delete_places(lake.table, [min(other_writer.rows_by_place(lake.table, "order_id"))])
    else:
        other_writer.delete_equal(lake.table, [{"order_id": 0}], ["order_id"])
    before = readers.duckdb_by_key(lake)
    assert sorted(before) == list(range(1, 22))
    lake.prepare(key="order_id", set="channel = 'web'", filter="order_id < 20")
    for step, cell in ((lambda: lake.write(copy_in_store=True), "web"), (lambda: lake.undo(0), None)):
        with behind(lake) as proxy:
            step()
        assert any(map(is_copy, proxy.requests))
        assert readers.duckdb_by_key(lake) == readers.updated(before, lake.table, range(1, 20), channel=cell)


@pytest.mark.system
def test_the_undo_of_a_fill_in_the_store_moves_a_small_share_of_the_table(lake):
    random, content, path = Random(0), io.BytesIO(), f"{lake.orders(schema=SCHEMA).table.location()}/one.parquet"
    bodies = [random.randbytes(1 << 20) for _ in range(52)]
    pq.write_table(pa.table({"order_id": range(52), "body": bodies}), content, compression="none", use_dictionary=False)
    put(lake.minio, path, content.getvalue())
    lake.table.add_files([path])
    lake.prepare(key="order_id", set="channel = 'web'")
    lake.write(copy_in_store=True)
    with behind(lake) as proxy:
        lake.undo(0)
    sent = sum(len(request.body) for request in proxy.requests)
    assert 0 < sent < sent + sum(proxy.answered) <= 0.3 * len(content.getvalue())
    assert (lake.column("channel"), lake.column("body") == bodies) == ([None] * 52, True)


@pytest.mark.parametrize(("fill", "undo", "copies"), [(False, None, 0), (False, True, 3), (True, False, 0)])
@pytest.mark.system
def test_an_undo_copies_in_the_store_as_it_is_told_or_else_as_its_fill_did(large, fill, undo, copies):
    large.write(copy_in_store=fill)
    with behind(large) as proxy:
        large.undo(0, copy_in_store=undo, writers=1)
    assert (sum(map(is_copy, proxy.requests)), large.column("channel")) == (copies, [None] * 22)


@pytest.mark.parametrize("command", ["write", "undo"])
@pytest.mark.parametrize("fault", ["range", "object", "replaced original"])
@pytest.mark.system
def test_a_part_from_the_wrong_range_or_object_is_caught_before_the_commit(large, fault, command):
    if command == "undo":
        large.write(copy_in_store=True)
        [large.original] = large.journal.batch(0).last.new_files
    other, honest, snapshot = f"{large.table.location()}/other", multipart.assemble, large.snapshot_id
    content = get(large.minio, large.original)
    put(large.minio, other, content[:PART] + secrets.token_bytes(PART) + content[2 * PART :])

    def wrong(store, path, original, segments, *readers):
        if fault == "replaced original":  # One byte, which no probe is likely to meet.
            put(
                large.minio,
                original,
                content[: PART - 9000] + bytes([content[PART - 9000] ^ 1]) + content[PART - 8999 :],
            )

        def kept_range(part, found=segments.kept_range):
            span = found(part)
            return range(span.start + 1, span.stop + 1) if fault == "range" and part.start == PART else span

        with patch.object(segments, "kept_range", kept_range):
            return honest(store, path, other if fault == "object" else original, segments, *readers)

    stored = large.stored()
    with (
        patch.object(multipart, "assemble", wrong),
        pytest.raises(CheckFailed, match=r"chunks that differ|with the tag"),
    ):
        large.undo(0) if command == "undo" else large.write(copy_in_store=True)
    assert (large.snapshot_id, large.stored()) == (snapshot, stored)


@pytest.mark.system
def test_a_store_that_cannot_copy_says_so_and_gets_an_upload(large, capsys):
    with behind(large, lambda request: is_copy(request) and s3_error(501, "NotImplemented")):
        large.write(copy_in_store=True)
    assert "not copied in the store, since the store answered NotImplemented" in capsys.readouterr().out
    assert (large.column("channel"), uploads(large)) == (["web"] * 22, [])


@pytest.mark.system
def test_a_lost_part_and_a_slow_store_are_waited_out(large):
    del os.environ["FILL_RETRIES"]
    busy, lost = [(*s3_error(503, "SlowDown")[:2], {"Retry-After": "77"})] * 10, []

    def fault(request):
        if is_copy(request) and not lost:
            lost.append(request)
            return 200, b'<CopyPartResult><ETag>"0123456789abcdef0123456789abcdef"</ETag></CopyPartResult>'
        return is_copy(request) and request.target == lost[0].target and busy and busy.pop()

    with behind(large, fault), patch("tenacity.nap.time") as clock:
        large.write(copy_in_store=True)
    assert sum(call.args[0] for call in clock.sleep.mock_calls) >= 10 * 77
    assert (large.column("channel"), uploads(large)) == (["web"] * 22, [])


def test_an_endpoint_with_no_scheme_is_taken_as_https(minio):
    io = PyArrowFileIO(minio.properties | {"s3.endpoint": f"127.0.0.1:{minio.port}"})
    assert multipart._client(io).meta.endpoint_url == f"https://127.0.0.1:{minio.port}"


@pytest.mark.system
def test_an_interrupted_upload_is_aborted_and_sweep_finds_one_that_a_kill_left(large):
    faults.crashed(lambda: patch.object(Segments, "read", faults.crash), lambda: large.write(copy_in_store=True))
    assert uploads(large) == []
    left, theirs = new_location(large.catalog.load(), ".parquet"), f"{large.table.location()}/data/theirs.parquet"
    for path in (left, theirs):
        large.minio.s3.create_multipart_upload(**multipart._named(path))
    assert (large.sweep(days=1), list(large.sweep(delete=True))) == ({}, [f"{left} (an unfinished upload)"])
    [(path, upload, _)] = uploads(large)
    large.minio.s3.abort_multipart_upload(**multipart._named(path), UploadId=upload)  # MinIO lists it in every bucket.
    assert path == theirs


def test_sweep_says_so_where_it_may_not_list_uploads(lake):
    lake.orders([(1,)]).prepare(set="channel = 'web'")
    with patch.object(Reporter, "warn") as warn:
        assert (lake.sweep(), warn.call_count) == ({}, 0)
        with behind(lake, lambda request: "?uploads" in request.target and s3_error(403, "AccessDenied")):
            assert lake.sweep() == {}
    assert "cannot be listed (the store answered AccessDenied)" in warn.call_args.args[0]


def test_a_local_table_says_that_it_has_no_store(world, capsys):
    world.orders([(1,)]).prepare(set="channel = 'web'")
    world.write(copy_in_store=True)
    assert "since the table is not on S3 or R2" in capsys.readouterr().out
    world.undo(0, copy_in_store=True)
    assert "since the table is not on S3 or R2" in capsys.readouterr().out


@pytest.mark.system
def test_the_forecast_states_the_bytes_and_names_the_flag(lake, cli):
    add_large_file(lake.orders(schema=SCHEMA), 0)
    with patch.object(multipart, "PART_BYTES", 1 << 20):
        output = cli("prepare", "--workdir", lake.work.root, "--set", "channel = 'web'")[1]
    assert (
        "move about 69.2 MB through the machine that builds. With --copy-in-store, it would be about 4.7 MB" in output
    )
