"""A work directory in MinIO, used by machines whose disks start empty."""

import json
import multiprocessing
import os
import random
import shutil
import signal
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import fill_assets
from fill_assets.engine.commit.fill_writer import write
from fill_assets.errors import FillWarning, Refused, UsageError
from fill_assets.iceberg.catalog import Catalog
from fill_assets.state import pack
from fill_assets.state.cache import Overtaken
from fill_assets.state.workdir import WorkDir
from fill_assets.storage.buckets import CloudBucket
from fill_assets.storage.files import write_bytes
from tests.support import faults
from tests.support.minio import ACCESS_KEY, SECRET_KEY, FaultyProxy, s3_error

PRICES = pa.schema({"id": pa.int64(), "price": pa.int64(), "note": pa.string()})
IN_CENTS = {"set": {"price": "price * 100"}, "overwrite": "price", "key": "id", "batch_bytes": 1}
STEPS = [(CloudBucket, "put"), (CloudBucket, "upload"), (Catalog, "commit")]


@pytest.fixture
def prices(world):
    return world.orders([(1, 1), (2, 2)], [(3, 3), (4, 4)], schema=PRICES)


@pytest.fixture
def url(minio, tmp_path):
    """Only an AWS profile says where the bucket is, and who may use it."""
    profile = f"endpoint_url={minio.url}\naws_access_key_id={ACCESS_KEY}\naws_secret_access_key={SECRET_KEY}\n"
    (tmp_path / "aws").write_text(f"[profile nightly]\nregion=us-east-1\n{profile}")
    for name in [name for name in os.environ if name.startswith("AWS_ENDPOINT")]:
        del os.environ[name]
    os.environ |= {
        "AWS_CONFIG_FILE": str(tmp_path / "aws"),
        "AWS_SHARED_CREDENTIALS_FILE": str(tmp_path / "none"),
        "AWS_PROFILE": "nightly",
        "XDG_CACHE_HOME": str(tmp_path / "first"),
    }
    return f"{minio.new_bucket()}/fills/orders"


@contextmanager
def machine(name):
    with patch.dict(os.environ, XDG_CACHE_HOME=str(disk := Path(name).resolve())):
        yield disk


def stored(minio, url):
    """Every object of the work directory, by its name there."""
    bucket = url.split("/")[2]
    keys = {name.removeprefix(f"{url}/"): name.split("/", 3)[3] for name in minio.objects(f"s3://{bucket}")}
    return {name: minio.s3.get_object(Bucket=bucket, Key=key)["Body"].read() for name, key in keys.items()}


def journals(minio, url):
    return {name: content for name, content in stored(minio, url).items() if name.startswith("journals/")}


def assert_once(world, minio, url, seen=()):
    """Each price is in cents, each commit is in a journal, and no line that was ever `seen` is gone."""
    assert world.column("price") == [100, 200, 300, 400]
    assert sorted(batch for _, batch, _ in world.commits()) == [0, 1]
    last = journals(minio, url)
    lines = [json.loads(line) for content in last.values() for line in content.splitlines()]
    verified = sorted(line["snapshot_after"] for line in lines if line["state"] == "verified")
    assert verified == sorted(snapshot.snapshot_id for snapshot in world.table.snapshots()[2:])
    assert all(last[name].startswith(content) for earlier in seen for name, content in earlier.items())


@pytest.mark.system
def test_three_nightly_fills_are_listed_audited_and_undone_from_a_fourth_machine(prices, cli, url, empty_dagster_home):
    nights = {"monday": "note = 'a'", "tuesday": "price = price * 100", "wednesday": "note = note || 'b'"}
    for name, expression in nights.items():
        with machine(name):
            column = expression.split()[0]
            fill_assets.backfill(prices.table, set=expression, overwrite=column, key="id", name=name, workdir=url)

    os.environ["FILL_WORKDIR"] = url
    with machine("thursday") as disk:
        shutil.copytree(empty_dagster_home, WorkDir.named(url).dagster_home)
        listed = [(line["name"], line["rows_changed"]) for line in json.loads(cli("history", "--json")[1])]
        assert listed == [("wednesday", 4), ("tuesday", 4), ("monday", 4)]
        assert not list(disk.rglob("fill.parquet"))
        assert cli("audit", "--fill", "monday")[0] == 0
        assert len({path.stat().st_ino for path in disk.rglob("fill.parquet")}) == 1
        assert cli("undo", "--fill", "tuesday")[0] == 0
    assert (prices.column("price"), prices.column("note")) == ([1, 2, 3, 4], ["ab"] * 4)
    outcomes = [line.outcome for line in fill_assets.history(workdir=url)]
    assert outcomes == ["written", "undone", "written and audited"]


@pytest.mark.system
def test_after_forget_no_value_is_in_the_bucket_or_in_either_cache(prices, cli, minio, url, empty_dagster_home):
    def holders():
        files = [path for disk in ("first", "second") for path in Path(disk).rglob("*") if path.is_file()]
        contents = [(path.parts[0], path.read_bytes()) for path in files]
        contents += [("bucket", content) for content in stored(minio, url).values()]
        return {place for place, content in contents if b".secret" in readable(content)}

    def readable(content):
        return str(pq.read_table(pa.BufferReader(content)).to_pylist()).encode() if content[:4] == b"PAR1" else content

    shutil.copytree(empty_dagster_home, WorkDir.at(url).dagster_home)
    assert cli("run", "--workdir", url, "--name", "one", "--set", "note = 'one.secret'", "--where", "id=1")[0] == 0
    assert cli("report", "--workdir", url)[0] == 0
    fill_assets.backfill(prices.table, pa.table({"id": [2], "note": ["two.secret"]}), key="id", name="two", workdir=url)
    with machine("second"):
        fill_assets.open_fill(prices.table, "one", url).audit()
        assert holders() == {"bucket", "first", "second"}
        assert [cli("forget", "--workdir", url, "--fill", name)[0] for name in ("one", "two")] == [0, 0]
    assert holders() == {"first"}
    fill_assets.backfill(prices.table, workdir=url, **IN_CENTS)
    assert holders() == set()
    assert [line.forgotten for line in fill_assets.history(workdir=url)] == [False, True, True]


@pytest.mark.system
def test_an_empty_cache_fetches_past_fills_at_once_and_forget_reaches_the_copies(prices, minio, url, monkeypatch):
    def fill(name):
        return fill_assets.backfill(prices.table, set=f"note = '{name}.x'", overwrite="note", name=name, workdir=url)

    monkeypatch.setattr(pack, "FEWEST_FILES", 2)
    for name in ("one", "two"):
        with machine(name):
            fill(name)
    with machine("quiet"), patch.object(CloudBucket, "get", autospec=True, side_effect=CloudBucket.get) as get:
        assert (fill("two").outcome, get.call_count) == ("nothing to fill", 1)
        assert [line.name for line in fill_assets.history(workdir=url)] == ["two", "one"]
        assert sum("write-journal-" in call.args[1] for call in get.call_args_list) == 1
        assert b"'one.x'" in stored(minio, url)["pack"]
        with pytest.warns(FillWarning, match="two keeps values"):
            fill_assets.open_fill(prices.table, "one", url).forget()
    assert not any(b"'one.x'" in content for content in stored(minio, url).values())


def test_a_machine_never_writes_the_request_that_another_prepared_meanwhile(prices, url):
    def overtaken(*arguments):
        with machine("second"):
            fill_assets.backfill(prices.table, set="note = 'x'", dry_run=True, workdir=url)
        write(*arguments)

    with (
        patch("fill_assets.engine.commit.fill_writer.write", overtaken),
        pytest.raises(Refused, match="Another command has prepared"),
    ):
        fill_assets.backfill(prices.table, workdir=url, **IN_CENTS)
    assert prices.commits() == []


def _killed(environment, catalog, url, boundary):
    os.environ.clear()
    os.environ.update(environment)
    with (
        patch.object(faults, "STEPS", STEPS),
        faults.at_boundary(boundary, lambda: os.kill(os.getpid(), signal.SIGKILL)),
    ):
        fill_assets.backfill(catalog.load().table, workdir=url, **IN_CENTS)


@pytest.mark.system
def test_a_fill_that_is_killed_again_and_again_goes_on_from_an_empty_disk(prices, minio, url):
    context, chance, seen = multiprocessing.get_context("forkserver"), random.Random(), []
    context.set_forkserver_preload(["fill_assets.api.library", "pyiceberg.catalog.sql", __name__])
    boundaries = [chance.randrange(50), chance.randrange(40)]
    print(boundaries)
    for night, boundary in enumerate(boundaries):
        with machine(f"night-{night}"):
            process = context.Process(target=_killed, args=(dict(os.environ), prices.catalog, url, boundary))
            process.start()
            process.join()
        assert process.exitcode in (-signal.SIGKILL, 0) if night else process.exitcode == -signal.SIGKILL
        seen.append(journals(minio, url))
        if any(name.startswith("fill/finished-") for name in stored(minio, url)):
            break
    else:
        fill_assets.backfill(prices.table, workdir=url, **IN_CENTS)
    assert_once(prices, minio, url, seen)


@pytest.mark.parametrize(("boundary", "error"), [(0, Overtaken), (29, Refused), (46, Overtaken)])
def test_a_second_machine_runs_the_same_request_in_the_middle_of_the_first(prices, minio, url, boundary, error):
    """Before the first has prepared, once it has, and as it commits."""
    seen = []

    def second():
        seen.append(journals(minio, url))
        with machine("second"):
            fill_assets.backfill(prices.table, workdir=url, **IN_CENTS)
        seen.append(journals(minio, url))

    with (
        patch.object(faults, "STEPS", STEPS),
        faults.at_boundary(boundary, second),
        pytest.raises(error, match="Another"),
    ):
        fill_assets.backfill(prices.table, workdir=url, **IN_CENTS)
    assert_once(prices, minio, url, seen)


def test_what_one_machine_removes_leaves_the_other_and_never_comes_back(minio, url):
    first = WorkDir.at(url)
    for name in ("f/1.parquet", "f/2.parquet", "f2/1.parquet"):
        write_bytes(first.results / name, b"a result")
        first.keep(first.results / name)
    write_bytes(first.root / "report.html", b"a cell")
    with machine("second"):
        second = WorkDir.at(f"{url}/")
        assert [path.name for path in second.fetch_folder(second.results / "f")] == ["1.parquet", "2.parquet"]
        assert not (second.results / "f2").exists()
        second.remove(second.results / "f", second.root / "report.html")

    with first.exclusive(first.fill):
        assert not (first.root / "report.html").exists()
        assert first.fetch_folder(first.results) == [first.results / "f2/1.parquet"]
    assert [name for name in stored(minio, url) if name.startswith("results/")] == ["results/f2/1.parquet"]
    write_bytes(first.root / "report.html", b"a later report")
    assert (WorkDir.at(url).root / "report.html").exists()


def test_a_write_whose_answer_is_lost_is_not_taken_for_another_machines(minio, url):
    def lose_the_answer(request):
        if request.method == "PUT" and FaultyProxy(minio).answer(request)[0] == 200:
            return s3_error(503, "SlowDown")
        return None

    with FaultyProxy(minio, lose_the_answer) as proxy:
        os.environ["AWS_ENDPOINT_URL"] = proxy.url
        work = WorkDir.at(url)
        work.write(work.fill / "a.json", b"1")
    assert stored(minio, url)["fill/a.json"] == b"1"


@pytest.mark.parametrize("stated", ["ftp://lake/w", "file:///w", "s3://", "s3://lake/../w", Path("s3://lake/w")])
def test_any_other_url_is_refused(prices, cli, tmp_path, stated):
    code, output = cli("run", "--workdir", stated, "--set", "note = 'x'")
    assert (code, "cannot be a work directory" in output) == (2, True)
    with pytest.raises(UsageError):
        fill_assets.backfill(prices.table, workdir=stated, **IN_CENTS)
    assert not list(tmp_path.glob("*:"))


def test_a_bucket_that_cannot_be_used_stops_the_fill_before_it_begins(prices, url):
    with pytest.raises(Refused, match=r"s3://no-such-bucket .* Check the bucket's name"):
        fill_assets.backfill(prices.table, workdir="s3://no-such-bucket/w", **IN_CENTS)
    os.environ["AWS_PROFILE"] = "misspelt"
    with pytest.raises(Refused, match=r"misspelt.* AWS_PROFILE"):
        fill_assets.backfill(prices.table, workdir=url, **IN_CENTS)
    assert prices.commits() == []


def test_a_new_work_directory_and_a_cache_are_for_their_owner_alone(prices, url):
    fill_assets.backfill(prices.table, pa.table({"id": [1], "note": ["x"]}), key="id", workdir="new")
    assert [path.stat().st_mode & 0o777 for path in (Path("new"), WorkDir.at(url).root)] == [0o700, 0o700]
