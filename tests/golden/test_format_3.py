"""What release 0.3 stored opens whole: named fills, one half written, a preview, a function's results and a bucket."""

import os
import shutil
from pathlib import Path

import pytest

from fill_assets import FillError, backfill, history, open_fill
from fill_assets.iceberg.catalog import Catalog
from fill_assets.state.workdir import WorkDir
from tests.state import test_bucket_workdir
from tests.support import readers
from tests.support.world import World

url = test_bucket_workdir.url
IDS = list(range(1, 13))
CENTS = {"set": {"price": "price * 100"}, "overwrite": "price", "key": "id"}


@pytest.fixture
def old(tmp_path):
    shutil.unpack_archive(Path(__file__).with_name("format-3.zip"), tmp_path)
    os.environ |= {
        "PYICEBERG_CATALOG__LOCAL__URI": "sqlite:///catalog.db",
        "PYICEBERG_CATALOG__LOCAL__WAREHOUSE": "warehouse",
    }
    world = World.__new__(World)
    world.name = "default.orders"
    world.root, world.work, world.catalog = tmp_path, WorkDir(tmp_path / "work"), Catalog(world.name, "local")
    world.owner = world.catalog.client()
    return world


def test_the_half_written_fill_is_reviewed_resumed_once_audited_and_undone(old, cli):
    assert [(line.name, line.outcome) for line in history(old.table, "work")] == [
        ("cents", "partly written"),
        ("labels", "written and audited"),
        ("function", "never written"),
    ]
    for command, told in (("status", "Partly written"), ("report", "Wrote"), ("diff", "3\tprice\t3\t300")):
        code, output = cli(command, "--workdir", "work")
        assert (code, told in output) == (0, True), output
    with pytest.raises(FillError, match="The fill cents has changed price"):
        backfill(old.table, workdir="new", **CENTS)

    result = backfill(old.table, workdir="work", name="cents", **CENTS)

    assert (old.column("price"), len(result.audit().commits)) == ([100 * n for n in IDS], 2)
    result.undo()
    open_fill(old.table, "labels", "work").undo()
    assert (old.column("price"), old.column("label")) == (IDS, [None] * 12)
    assert len(readers.duckdb_rows(old.table)) == 12
    backfill(old.table, workdir="new", **CENTS)
    assert old.column("price") == [100 * n for n in IDS]


def test_its_own_work_directory_guards_it_after_a_compaction_and_expiry(old):
    old.table.manage_snapshots().remove_branch("review").commit()
    old.compact()
    old.expire()
    backfill(old.table, workdir="work", name="cents", **CENTS)
    assert old.column("price") == [100 * n for n in IDS]


def test_the_preview_is_published(old):
    open_fill(old.table, "notes", "previewed").write().audit()
    assert (old.column("note"), list(old.table.refs())) == (["seen"] + [None] * 11, ["main"])


def test_the_results_of_a_function_that_was_since_corrected_are_not_used(old, cli):
    Path("tripled.py").write_text("def double(id):\n    return 2 * id\n")
    code, output = cli(
        "run", "--workdir", "work", "--call", "double = tripled:double", "--key", "id", "--name", "function"
    )
    assert code == 0, output
    assert old.column("double") == [2 * n for n in IDS]
    open_fill(old.table, "function", "work").forget()
    assert not list(Path("work/results").rglob("*.arrow"))


def test_the_work_directory_in_a_bucket_is_audited_and_undone(old, minio, url):
    bucket, prefix = url.removeprefix("s3://").split("/", 1)
    for path in filter(Path.is_file, Path("bucket/work").rglob("*")):
        minio.s3.upload_file(str(path), bucket, f"{prefix}/{path.relative_to('bucket/work')}")
    with pytest.raises(FillError, match="The fill surcharge has changed cost"):
        backfill(old.table, set={"cost": "cost + 1000"}, overwrite="cost", workdir=url)

    result = open_fill(old.table, "surcharge", url)

    assert (result.outcome, len(result.audit().commits)) == ("written", 3)
    result.undo()
    assert old.column("cost") == IDS
