"""What the first release stored opens whole: a pilot, then a fill with a verified, a pending and a built batch."""

import os
import shutil
from pathlib import Path

import pytest

from fill_assets.errors import Refused
from fill_assets.iceberg.catalog import Catalog
from fill_assets.state.workdir import WorkDir
from tests.support import faults, readers
from tests.support.comments import in_order, standard_row
from tests.support.world import TABLE, World

PILOT, FULL = "6093989885265596525-f2ffd8e38757-d96ca018", "662430809772654145-9d1b90560d0d-055594d1"


@pytest.fixture
def old(tmp_path):
    shutil.unpack_archive(Path(__file__).with_name("format-1.zip"), tmp_path)
    os.environ |= {
        "SPICY_REGS_CATALOG_LOCK": "a test",
        "FILL_CATALOG": "local",
        "PYICEBERG_CATALOG__LOCAL__URI": "sqlite:///catalog.db",
        "PYICEBERG_CATALOG__LOCAL__WAREHOUSE": "warehouse",
    }
    world = World.__new__(World)
    world.root, world.work, world.catalog = tmp_path, WorkDir(tmp_path / "work"), Catalog(TABLE, "local")
    world.owner = world.catalog.client()
    world.before = in_order(standard_row(f, n) for f in range(3) for n in range(12) if (f, n) != (2, 5))
    return world


@pytest.mark.parametrize("since", [(), ("compact", "expire")], ids=["as-written", "compacted-and-expired"])
def test_it_is_written_audited_and_undone(old, cli, since):
    assert old.states() == ["verified", "pending", "built"]
    for command in ("status", "report", "write", "audit"):
        code, output = cli(command, "--workdir", "work")
        assert code == 0, output
    assert (old.states(), old.rows(), "Audited 4" in output) == (["verified"] * 3, old.after(), True)

    for step in since:
        getattr(old, step)()
    for batch in range(3):
        old.undo(batch, FULL)
    assert old.rows() == old.after("PILOT")
    old.undo(0, PILOT)
    assert old.rows() == old.before
    assert len(readers.duckdb_rows(old.table)) == len(old.before)


@pytest.mark.parametrize("reads", [None, Path("staged/reads.parquet")], ids=["parts", "staged"])
def test_its_read_is_prepared_again(old, reads):
    old.write()
    old.undo(1, FULL)
    assert old.prepare(reads=reads).rows_to_fill == 10
    old.write(accept_drift=True)  # Every title of that archive differs from the table's.
    assert old.rows() == old.after()


def test_a_file_that_it_built_is_verified_again_before_the_commit(old):
    faults.flip_a_value(old.journal.batches()[2].last.new_files[0], "comment")
    with pytest.raises(Refused):
        old.write()
    assert old.states() == ["verified", "verified", "failed"]


def test_its_preimage_keeps_the_rule_that_the_whole_row_is_as_written(old):
    old.write()
    [row] = [row for row in old.rows() if row["comment_id"] == "c0-04"]
    old.delete("c0-04")
    old.append([row | {"text_content": "extracted since"}])
    with pytest.raises(Refused, match="c0-04"):
        old.undo(0, FULL)
