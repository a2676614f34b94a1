"""What release 0.2 stored opens whole: an undone pilot, then an overwrite from a file, with batches in each state."""

import os
import shutil
from pathlib import Path

import pytest

from fill_assets.iceberg.catalog import Catalog
from fill_assets.state.workdir import WorkDir
from tests.support import readers
from tests.support.world import World

IDS = [n for n in range(30) if n != 25]
BEFORE = [None if n % 3 else "old" for n in IDS]
AFTER = [None if n == 7 else f"new {n}" for n in IDS]


@pytest.fixture
def old(tmp_path):
    shutil.unpack_archive(Path(__file__).with_name("format-2.zip"), tmp_path)
    os.environ |= {
        "PYICEBERG_CATALOG__LOCAL__URI": "sqlite:///catalog.db",
        "PYICEBERG_CATALOG__LOCAL__WAREHOUSE": "warehouse",
    }
    world = World.__new__(World)
    world.name = "default.orders"
    world.root, world.work, world.catalog = tmp_path, WorkDir(tmp_path / "work"), Catalog(world.name, "local")
    world.owner = world.catalog.client()
    return world


@pytest.mark.parametrize("since", [(), ("compact", "expire")], ids=["as-written", "compacted-and-expired"])
def test_it_is_reviewed_written_audited_and_undone(old, cli, since):
    assert old.states()[:3] == ["verified", "pending", "built"]
    if not since:
        for command, told in (("status", "Partly written"), ("report", "Wrote"), ("diff", "3\tchannel\told\tnew 3")):
            code, output = cli(command, "--workdir", "work")
            assert (code, told in output) == (0, True), output
        assert "conflict" in cli("explain", "--workdir", "work", 7)[1]

    old.write()

    assert (old.column("channel"), old.column("items")) == (AFTER, [None if n == 4 else n for n in IDS])
    assert [verdict.passed for verdict in old.audit()] == [True] * len(old.states())
    for step in since:
        getattr(old, step)()
    for batch in old.journal.batches():
        old.undo(batch, old.journal.prepare_id)
    assert (old.column("channel"), old.column("items")) == (BEFORE, [None] * len(IDS))
    assert len(readers.duckdb_rows(old.table)) == len(IDS)
