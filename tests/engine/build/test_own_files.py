"""Damage to a file of ours never reaches the table, and a command always gets out of it."""

import os
import shutil
from unittest.mock import patch

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from fill_assets.comments.read.chunks import chunks_of
from fill_assets.comments.stage import staging
from fill_assets.engine.build.staleness import Stale
from fill_assets.errors import Refused
from fill_assets.examples.comments.sandbox import SCHEMA
from tests.support import faults
from tests.support.comments import in_order, row
from tests.support.world import BOTH_WAYS


@BOTH_WAYS
@pytest.mark.parametrize("storage", ["world", "lake"])
def test_a_built_file_with_one_byte_changed_is_not_committed(request, storage, docket):
    world = request.getfixturevalue(storage)
    world.standard(files=1).prepare(docket)
    world.write(build_only=True)
    io, [path] = world.table.io, world.journal.batches()[0].last.new_files
    content = bytearray(io.new_input(path).open().read())
    content[30] ^= 1
    with io.new_output(path).create(overwrite=True) as out:
        out.write(content)
    with pytest.raises(Refused, match="has changed"):
        world.write()
    assert world.rows() == world.before
    world.write(clear_failure=True)
    assert world.rows() == world.after(docket)


@pytest.mark.parametrize("name", ["0.parquet", "build.json"])
@pytest.mark.parametrize("damage", [lambda path: path.write_bytes(b""), faults.flip], ids=["emptied", "flipped"])
def test_a_damaged_preimage_or_build_record_is_refused_before_the_commit(world, name, damage):
    world.standard(files=1).prepare()
    world.write(build_only=True)
    damage(next(world.work.preimages.rglob(name)))
    with pytest.raises(Refused, match="damaged"):
        world.write()
    assert world.rows() == world.before
    world.write(clear_failure=True)
    assert world.rows() == world.after()


def test_another_file_at_a_sources_path_makes_the_batch_stale(world):
    path = world.root / "imported.parquet"
    world.standard(files=1)
    pq.write_table(pa.Table.from_pylist(world.before, SCHEMA), path)
    world.table.delete()
    world.table.add_files([str(path)])
    world.prepare()
    world.write(build_only=True)

    world.table.delete()
    others = [row(f"other-{number}") for number in range(12)]
    pq.write_table(pa.Table.from_pylist(others, SCHEMA), path)
    world.table.add_files([str(path)])
    with pytest.raises(Stale):
        world.write()
    assert world.rows() == in_order(others)


def test_a_part_with_a_flipped_bit_is_named_and_read_again(world, cli):
    [chunk] = chunks_of(world.standard(files=1).work)
    faults.flip_a_value(chunk.part, "subtype")
    code, output = cli("prepare", "--workdir", world.work.root)
    assert (code, f"{chunk.part} is damaged" in output) == (1, True), output
    world.read_planned().prepare()
    world.write()
    assert world.rows() == world.after()


@pytest.mark.parametrize("content", [b"{}", b"", b'{"format_version": 1}', None])
def test_a_damaged_receipt_is_named_and_does_not_block_the_next_prepare(world, content):
    world.standard(files=1).prepare()
    path = world.work.fill / "prepare.json"
    path.write_bytes(
        path.read_bytes().replace(b'"rows_to_fill": 12', b'"rows_to_fill": 13') if content is None else content
    )
    with pytest.raises(Refused, match=r"damaged.*prepare"):
        world.write()
    world.prepare()
    world.write()
    assert world.rows() == world.after()


def test_a_stage_that_fails_leaves_the_good_file(world, cli):
    command = ("stage", "--workdir", world.standard(files=1).work.root, "--out", "D")
    assert cli(*command)[0] == 0
    shutil.copytree("D", "kept")
    with patch.object(staging._Comparer, "_duckdb_agrees", return_value=False):
        assert cli(*command)[0] == 1
    assert {name: (world.root / "D" / name).read_bytes() for name in os.listdir("D")} == {
        name: (world.root / "kept" / name).read_bytes() for name in os.listdir("kept")
    }
