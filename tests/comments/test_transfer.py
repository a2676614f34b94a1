import os
import random
import re
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from fill_assets.assets.resources import data_bucket
from fill_assets.errors import Refused, Unfinished
from fill_assets.storage.files import sha256_of
from tests.support.minio import FaultyProxy, s3_error


@pytest.fixture
def staged(world, bucket, cli):
    assert cli("stage", "--workdir", world.standard(files=1).work.root, "--out", "D")[0] == 0
    return sha256_of(Path("D/reads.parquet"))


@pytest.mark.system
def test_upload_then_fetch_by_digest(staged, bucket, minio, cli):
    settings = "".join(f"{name} = {os.environ.pop(name)}\r\n" for name in list(os.environ) if name.startswith("R2_"))
    Path(".env").write_bytes(f"\ufeff{settings}".encode())
    code, output = cli("upload-staged", "--out", "D")

    key = f"staging/comment-fields-fill-{staged[:12]}/reads.parquet"
    assert (code, re.findall(r": (\S+)", output)) == (0, [key, staged])
    assert minio.objects(bucket) == {f"{bucket}/{key}", f"{bucket}/{key}.sha256"}
    code, output = cli("upload-staged", "--out", "D")
    assert (code, "is occupied" in output) == (1, True)

    for arguments, words in (((key, "f" * 64), "has the digest"), (("staging/none", staged), "has no staging/none")):
        code, output = cli("fetch", "--workdir", "runner", "--key", arguments[0], "--sha256", arguments[1])
        assert (code, words in output, list(Path("runner").glob("*.p*"))) == (1, True, [])
    assert cli("fetch", "--workdir", "runner", "--key", f" {key}\n", "--sha256", f"  {staged.upper()} ")[0] == 0
    assert sha256_of(Path("runner/reads.parquet")) == staged


def test_a_file_that_changed_or_has_a_private_column_is_not_uploaded(staged, bucket, minio, cli):
    table = pq.read_table("D/reads.parquet")
    pq.write_table(table.append_column("email", pa.repeat("x", table.num_rows)), "D/reads.parquet")
    assert "changed after it was staged" in cli("upload-staged", "--out", "D")[1]
    Path("D/reads.parquet.sha256").write_text(sha256_of(Path("D/reads.parquet")))
    assert "must not be published" in cli("upload-staged", "--out", "D")[1]
    assert minio.objects(bucket) == set()


def test_an_upload_that_reads_back_wrong_leaves_the_prefix_free(staged, bucket, minio, cli):
    size = Path("D/reads.parquet").stat().st_size
    with FaultyProxy(
        minio, lambda r: r.method == "GET" and r.path.endswith("/reads.parquet") and (200, b"x" * size)
    ) as proxy:
        os.environ["R2_ENDPOINT"] = proxy.url
        code, output = cli("upload-staged", "--out", "D")
    assert (code, "has the digest" in output, minio.objects(bucket)) == (1, True, set())


def test_uploads_suit_r2(bucket, minio, tmp_path):
    path, failures = tmp_path / "large", [s3_error(400, "InvalidPart")]
    path.write_bytes(random.Random(0).randbytes(33 << 20))
    with FaultyProxy(
        minio, lambda r: r.method == "POST" and "uploadId" in r.query and failures and failures.pop()
    ) as proxy:
        os.environ["R2_ENDPOINT"] = proxy.url
        data_bucket().upload(path, "large")
        parts = [r for r in proxy.requests if r.method == "PUT"]
        assert data_bucket().get("large").content == path.read_bytes()

    assert sorted(len(part.body) >> 20 for part in parts) == [1, 1, 16, 16, 16, 16], "equal parts, and the whole again"
    assert all("/auto/s3/" in part.headers["Authorization"] for part in parts)
    assert not [name for part in parts for name in part.headers if "checksum" in name.lower()]


@pytest.mark.system
def test_journals_go_both_ways_and_never_lose_a_line(world, bucket, cli):
    def journals(machine, *push):
        return cli("journals", "--workdir", machine.work.root, "--prefix", "staging/p/", *push)

    world.standard().prepare()
    world.write(build_only=True)
    behind, bare = world.elsewhere("behind"), world.elsewhere("bare", with_fill=False)
    with pytest.raises(Unfinished):
        world.write(max_batches=1)
    ahead = world.journal.path.read_bytes()
    with world.journal.path.open("ab") as torn:
        torn.write(b'{"batch": 1, "sta')
    data_bucket().put("staging/p/preimage/notes.txt", b"not ours")

    assert [journals(world, "--push")[0], journals(behind, "--push")[0], journals(bare)[0]] == [0, 0, 0]
    assert (bare.work.fill / world.journal.path.name).read_bytes() == ahead
    assert len(list(bare.work.preimages.rglob("*.*"))) == 6

    behind.write()
    ours = behind.journal.path.read_bytes()
    for push in ((), ("--push",)):
        code, output = journals(behind, *push)
        assert (code, "has diverged" in output, behind.journal.path.read_bytes()) == (1, True, ours)
    assert data_bucket().get(f"staging/p/journals/{world.journal.path.name}").content == ahead


def test_a_push_that_races_another_overwrites_nothing(bucket):
    data_bucket().put("k", b"1")
    seen = data_bucket().get("k")
    data_bucket().put("k", b"2", seen)
    for replacing in (None, seen):
        with pytest.raises(Refused, match="nothing was overwritten"):
            data_bucket().put("k", b"3", replacing)
    assert data_bucket().get("k").content == b"2"
