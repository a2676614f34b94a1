"""The graph in Dagster's own harness. Every check is seen to pass, and made to fail."""

import json
import os
import shutil
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import dagster as dg
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from fill_assets.assets.partitions import BatchKeys
from fill_assets.comments.read.chunks import chunks_of, plan_files
from fill_assets.comments.stage import copies, staging
from fill_assets.definitions import ASSETS, Settings, build_definitions, build_resources
from fill_assets.engine.commit import proposal
from fill_assets.errors import Refused
from fill_assets.state.receipt import Receipt
from fill_assets.storage.files import read_record, write_record
from tests.support import faults, shown
from tests.support.comments import key, standard_source

FILL = ["fill", "fill_files", "fill_conflicts", "fill_refusals"]


def test_the_graph_is_as_reviewed():
    definitions = build_definitions()
    graph = definitions.resolve_asset_graph()
    described = {
        key.to_user_string(): {
            "after": sorted(parent.to_user_string() for parent in node.parent_keys),
            "partitions": by and (getattr(by, "name", None) or by.get_partition_keys()),
            "checks": sorted(check.name for check in node.check_keys),
        }
        for key in sorted(graph.get_all_asset_keys())
        for node, by in [(graph.get(key), graph.get(key).partitions_def)]
    }
    jobs = sorted(job.name for job in definitions.resolve_all_job_defs() if not job.name.startswith("__"))
    assert {"assets": described, "jobs": jobs} == json.loads(Path(__file__).with_name("graph.json").read_text())
    for node in map(graph.get, graph.get_all_asset_keys()):
        assert (bool(node.description), bool(node.kinds), node.group_name != "default") == (True, True, True)
        assert node.metadata["dagster/column_schema"].columns


@pytest.mark.system
def test_materializing_each_partition_in_order_fills_the_table(world, instance, materialize):
    world.standard()
    shutil.rmtree(world.work.root)
    assert materialize(["manifest_chunks"], "s3")[1] == {"planned_once": True}
    for chunk in instance.get_dynamic_partitions("chunks"):
        assert materialize(["read_parts"], chunk)[1] == {"keys_accounted": True}
    assert materialize(["staged_reads"], "all")[1] == dict.fromkeys(
        ["digest", "agrees_with_parts", "no_private_column"], True
    )
    prepared, checks = materialize(FILL, "all")
    assert checks == dict.fromkeys(
        ["digest", "counts_add_up", "snapshot_usable", "no_drift", "fillable", "current"], True
    )
    [batch] = instance.get_dynamic_partitions("batches")
    written, checks = materialize(["batch_commits"], batch)

    assert checks == dict.fromkeys(["snapshot", "count", "digest", "audit", "current"], True)
    assert world.rows() == world.after()
    [commit] = written.asset_materializations_for_node("batch_commits")
    assert (commit.partition, commit.metadata["snapshot"].text) == (batch, str(world.snapshot_id))
    titles = {title for m in prepared.asset_materializations_for_node("fill") for title in m.metadata}
    assert {"Cells per column", "Sample of changes", "Batches to come"} <= titles


def test_staging_every_profile_leaves_the_fill_with_the_profile_all(world, materialize):
    world.standard(files=1)
    for profile in ("all", "attachments"):
        assert materialize(["staged_reads"], profile, "profiles")[0].success
    assert materialize(FILL, "all", "scopes")[0].success
    world.write()
    assert world.rows() == world.after()


def plan_each(world, instance, shapes, tags):
    resources = build_resources(Settings(world.work.root))
    for shape in shapes:
        dg.materialize(
            ASSETS,
            selection=["manifest_chunks"],
            partition_key=shape,
            tags=tags,
            instance=instance,
            resources=resources,
        )
        world.read_planned(shape)


@pytest.mark.parametrize(("chosen", "expected"), [(None, "s3"), ("s2", "s2")])
@pytest.mark.system
def test_a_backfill_of_every_shape_chooses_none(world, instance, materialize, chosen, expected):
    shutil.rmtree(world.standard(files=1).work.root)
    if chosen:
        world.read(chosen)
    plan_each(world, instance, ["s2", "s3", "s4"], {"dagster/backfill": "all"})
    assert world.prepare().shape == expected
    assert [shape for shape in ("s2", "s3", "s4") if materialize(["comment_attributes"], shape)[0].success] == [
        expected
    ]


def test_shapes_that_are_materialized_in_turn_wait_for_the_job_plan_to_choose(world, instance):
    shutil.rmtree(world.standard(files=1).work.root)
    plan_each(world, instance, ["s2"], {})
    assert world.prepare().shape == "s2"
    plan_each(world, instance, ["s3", "s4"], {})
    with pytest.raises(Refused, match=r"No record shape is chosen among those planned \(s2, s3, s4\)"):
        world.prepare()
    job = build_definitions(Settings(world.work.root)).resolve_job_def("plan")
    job.execute_in_process(instance=instance, partition_key="s3")
    assert world.prepare().shape == "s3"


@pytest.mark.system
def test_a_command_that_is_given_no_shape_keeps_the_chosen_one(world, cli):
    world.standard(files=1).read("s2")
    for command in ("plan", "run"):
        assert cli(command, "--workdir", world.work.root)[0] == 0
    assert read_record(world.work.fill / "prepare.json", Receipt).shape == "s2"


@pytest.mark.system
def test_audit_covers_every_table_of_the_work_directory(world, cli):
    world.standard(files=1).prepare()
    with faults.sabotaged("overwrites-a-held-value"), faults.unverified():
        world.write()
    world.orders([(1,)]).prepare(set="channel = 'web'")
    world.write()

    def audit(*flags):
        code, output = cli("audit", "--workdir", world.work.root, *flags)
        return code, " ".join(output.split())

    code, output = audit()
    assert (code, "Of 2 batches, 1 failed and 0 could not" in output) == (1, True), output
    assert audit("--table", "default.orders")[0] == 0
    world.owner.drop_table("default.comments")
    assert "Of 2 batches, 0 failed and 1 could not" in audit()[1]


@pytest.mark.system
def test_batches_done_out_of_order_keep_their_numbers(world, materialize):
    prepare_id = world.standard().prepare().prepare_id
    files = list(world.catalog.load().data_files)
    for number in (1, 2, 0):
        assert materialize(
            ["batch_commits"], BatchKeys(world.work).of(prepare_id, number), "batches", batch_commits={"batch_bytes": 1}
        )[0].success
        assert world.journal.batches()[number].last.files == [files[number]]
    assert world.rows() == world.after()


def test_the_lock_guards_the_asset_and_the_undo_job(world, instance, materialize):
    prepare_id = world.standard(files=1).prepare().prepare_id
    holder = os.environ.pop("SPICY_REGS_CATALOG_LOCK")
    assert not materialize(["batch_commits"], BatchKeys(world.work).of(prepare_id, 0), "batches")[0].success
    assert world.rows() == world.before

    with patch.dict(os.environ, SPICY_REGS_CATALOG_LOCK=holder):
        world.write()
    job = build_definitions(Settings(world.work.root)).resolve_job_def("undo")
    config = {"ops": {"undo_batch": {"config": {"batch": 0, "expected_snapshot": str(world.snapshot_id)}}}}
    assert not job.execute_in_process(config, instance, raise_on_error=False).success
    assert world.rows() == world.after()
    with patch.dict(os.environ, SPICY_REGS_CATALOG_LOCK=holder):
        assert job.execute_in_process(config, instance).success
    assert world.rows() == world.before


@pytest.mark.system
def test_the_cli_records_each_batchs_checks_under_its_own_partition(world, cli):
    prepare_id = world.standard().prepare().prepare_id
    assert cli("write", "--workdir", world.work.root, "--batch-bytes", 1)[0] == 0
    with dg.DagsterInstance.from_config(str(world.work.dagster_home)) as instance:
        check = dg.AssetCheckKey(dg.AssetKey("batch_commits"), "count")
        history = instance.event_log_storage.get_asset_check_execution_history(check, limit=9)
    assert sorted((shown.ending(r.partition), r.status.value) for r in history) == [
        (f"{prepare_id}:{n}", "SUCCEEDED") for n in range(3)
    ]


def test_planned_once_fails_on_a_copied_plan(world, materialize):
    world.standard(files=1)
    shutil.copy(plan_files(world.work)[0], world.work.plans / f"{'0' * 16}-s3.parquet")
    assert materialize(["manifest_chunks"], "s3")[1] == {"planned_once": False}


def test_keys_accounted_fails_on_a_part_that_lost_a_row(world, materialize):
    [chunk] = chunks_of(world.standard(files=1).work)
    pq.write_table(pq.ParquetFile(chunk.part).read()[1:], chunk.part)
    assert materialize(["read_parts"], chunk.name, "chunks")[1] == {"keys_accounted": False}
    assert not materialize(["staged_reads"], "all", "profiles")[0].success


def _blank_a_column(chunk, profile, columns, honest=copies._project):
    table = honest(chunk, profile, columns)
    return table.set_column(columns.index("subtype"), "subtype", pa.nulls(table.num_rows, pa.string()))


def _with_attributes(profile, honest=copies.staged_schema):
    return honest(profile).append(pa.field("attributes_json", pa.string()))


@pytest.mark.parametrize(
    ("check", "fault"),
    [
        ("agrees_with_parts", lambda: patch.object(copies, "_project", _blank_a_column)),
        ("agrees_with_parts", lambda: patch.object(pq.ParquetWriter, "write_table", lambda *_: None)),
        ("no_private_column", lambda: patch.object(copies, "staged_schema", _with_attributes)),
        ("digest", lambda: patch.object(staging, "sha256_of", lambda path: "0" * 64)),
    ],
)
def test_each_check_of_the_staged_read_fails_and_removes_the_file(world, materialize, check, fault):
    world.publish({key("c"): standard_source("c")}).read()
    with fault():
        assert materialize(["staged_reads"], "all", "profiles")[1] == {check: False}
    assert not list(world.work.root.rglob("reads.parquet"))


def _miscount(world):
    path = world.work.fill / "prepare.json"
    write_record(path, replace(read_record(path, Receipt), rows_to_fill=11))


@pytest.mark.parametrize(
    ("check", "spoil"),
    [
        ("digest", lambda world: (world.work.fill / "fill.parquet").write_bytes(b"x")),
        ("counts_add_up", _miscount),
        ("snapshot_usable", lambda world: world.compact()),
    ],
)
def test_each_check_of_the_fill_fails(world, materialize, check, spoil):
    world.standard(files=1).prepare()
    spoil(world)
    checks = materialize(dg.AssetSelection.checks_for_assets("fill"), "all", "scopes")[1]
    assert {name for name, passed in checks.items() if not passed} - {"current"} == {check}


def _remove_every_file(state, added, removed, *rest, honest=proposal.write_snapshot):
    return honest(state, added, set(state.data_files), *rest)


@pytest.mark.parametrize(
    ("failing", "fault"),
    [
        ({"digest"}, lambda: faults.sabotaged("alters-an-untouched-column")),
        ({"snapshot", "count"}, lambda: faults.with_wrong_manifests(_remove_every_file)),
    ],
)
def test_each_check_of_a_batch_fails(world, materialize, failing, fault):
    prepare_id = world.standard(files=2).prepare().prepare_id
    with fault():
        result, checks = materialize(
            ["batch_commits"], BatchKeys(world.work).of(prepare_id, 0), "batches", batch_commits={"batch_bytes": 1}
        )
    assert (result.success, {name for name, passed in checks.items() if not passed}) == (False, failing)


@pytest.mark.system
def test_audit_fails_on_a_commit_that_every_other_check_let_through(world, materialize, cli):
    prepare_id = world.standard(files=1).prepare().prepare_id
    with faults.sabotaged("overwrites-a-held-value"), faults.unverified():
        assert materialize(["batch_commits"], BatchKeys(world.work).of(prepare_id, 0), "batches")[1]["audit"] is False
    code, output = cli("audit", "--workdir", world.work.root)
    assert (code, "rows lost or altered: 1" in output) == (1, True)
    world.undo(0)
    assert world.rows() == world.before
