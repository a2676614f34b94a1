import hashlib

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from fill_assets.comments.read import chunks
from fill_assets.comments.read.plan import plan
from fill_assets.comments.record.scope import PlanScope
from fill_assets.errors import Refused
from tests.support.comments import key, source


def planned(world, keys, shape="s3", scope=None):
    manifest = world.root / "mani[f]est's *.parquet"
    pq.write_table(pa.table({"key": pa.array(keys, pa.string())}), manifest)
    result = plan(world.work, world.archive, manifest, shape, scope or PlanScope())
    assert result.planned_once.passed
    return result, hashlib.sha256(manifest.read_bytes()).hexdigest()


def test_comment_keys_are_cut_into_chunks_of_20000_per_agency(world):
    keys = [key(n, "B") for n in range(40_001)] + [key(n, "A") for n in range(3)] + [key(0, "A-B")]
    others = [None, "raw-data/A/A-1/text-A-1/docket/A-1.json", key(1).replace(".json", "_UNAVAILABLE")]
    result, sha256 = planned(world, keys + keys[:5] + others)

    assert result.path == world.work.root / "plan" / f"{sha256[:16]}-s3.parquet"
    assert sorted(pq.read_table(result.path)["key"].to_pylist()) == sorted(keys)
    found = chunks.chunks_of(world.work)
    assert [(c.agency, c.number, c.size) for c in found] == [
        ("A", 0, 3),
        ("A-B", 0, 1),
        ("B", 0, 20_000),
        ("B", 1, 20_000),
        ("B", 2, 1),
    ]
    assert found[3].part == world.work.root / "parts" / "agency=B" / f"{sha256[:16]}-s3-00001.parquet"


def test_the_same_manifest_changes_nothing_and_a_newer_one_adds_only_its_new_keys(world):
    first, _ = planned(world, [key(1), key(2)])
    stamps = {path: path.stat().st_mtime_ns for path in world.work.plans.iterdir()}
    assert planned(world, [key(1), key(2)])[0].new_keys == 0
    assert {path: path.stat().st_mtime_ns for path in world.work.plans.iterdir()} == stamps

    assert planned(world, [key(2)])[0].new_keys == 0
    newer, _ = planned(world, [key(1), key(2), key(3)])
    assert pq.read_table(newer.path)["key"].to_pylist() == [key(3)]
    assert planned(world, [key(1), key(2)], "s2")[0].new_keys == first.new_keys
    assert chunks.last_shape(world.work) == "s2"


def test_a_narrowed_plan_leaves_the_rest_of_its_manifest_to_be_planned(world):
    keys = [key(1, "A", "A-1"), key(2, "A", "A-2"), key(3, "B", "B-1")]
    scopes = [PlanScope.of("A-2", None), PlanScope.of(None, "A"), PlanScope()]
    assert [planned(world, keys, scope=scope)[0].new_keys for scope in scopes] == [1, 1, 1]


@pytest.mark.parametrize(
    ("scope", "count"), [(PlanScope(), 3), (PlanScope.of(None, "A"), 2), (PlanScope.of("B-1", None), 1)]
)
def test_without_a_manifest_the_archive_is_listed(world, scope, count):
    world.publish({k: source("c") for k in (key(1, "A", "A-1"), key(2, "A", "A-2"), key(3, "B", "B-1"))})
    assert plan(world.work, world.archive, None, "s3", scope).new_keys == count


@pytest.mark.parametrize("bad", [key(1, ".."), key("../../../../../x"), "/" + key(1), key(1, ""), key("x" * 1100)])
def test_a_key_that_would_escape_is_refused_and_nothing_is_planned(world, bad):
    with pytest.raises(Refused, match="escape the work directory"):
        planned(world, [key(1), bad])
    assert not chunks.plan_files(world.work)
