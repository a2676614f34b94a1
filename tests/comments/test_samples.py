"""The commands, end to end, against values from a separate implementation of the rules."""

import json
import os

import pyarrow.parquet as pq
import pytest

from tests.support.comments import in_order
from tests.support.world import sample


def fill_and_compare(world, cli, folder, archive):
    before = pq.read_table(folder / "before.parquet")
    rows = before.to_pylist()
    world.create(rows[0::3], rows[1::3], rows[2::3], schema=before.schema)
    staged = world.root / "staged"
    for command in (
        ["plan", "--manifest", folder / "manifest.parquet"],
        ["read", "--archive", archive],
        ["stage", "--out", staged],
        ["prepare", "--reads", staged / "reads.parquet"],
        ["write", "--batch-bytes", 1],
        ["audit"],
    ):
        code, output = cli(*command, "--workdir", world.work.root)
        assert code == 0, output

    expected = json.loads((folder / "counts.json").read_text())
    receipt = json.loads((world.work.fill / "prepare.json").read_text())
    assert {name: receipt[name] for name in expected} == expected
    assert world.rows() == in_order(pq.read_table(folder / "after.parquet").to_pylist())
    assert world.states() == ["verified"] * 3
    assert world.prepare().rows_to_fill == 0


@pytest.mark.parametrize("name", ["real", "edge"])
@pytest.mark.system
def test_a_folder_fills_a_local_table(world, cli, name):
    fill_and_compare(world, cli, sample(name), sample(name))


@pytest.mark.system
def test_an_s3_archive_fills_a_rest_table(lake, minio, cli):
    os.environ["FILL_ARCHIVE_ENDPOINT"] = minio.url
    fill_and_compare(lake, cli, sample("edge"), minio.public_copy(sample("edge")))
    journaled = [json.loads(line) for path in lake.work.unreadable.iterdir() for line in path.read_text().splitlines()]
    assert {entry["key"].rpartition("/")[2]: entry["reason"].partition(":")[0] for entry in journaled} == {
        "TEST-wrong-type.json": "wrong type",
        "TEST-empty-object.json": "empty",
        "TEST-truncated.json": "not JSON",
        "TEST-error-body.json": "not a comment",
    }
