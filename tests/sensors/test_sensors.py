import os
import subprocess
import uuid
from datetime import timedelta
from unittest.mock import patch

import dagster as dg
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from fill_assets.assets.instance import process_tags
from fill_assets.assets.resources import data_bucket
from fill_assets.comments.read.chunks import chunks_of
from fill_assets.definitions import Settings, build_resources
from fill_assets.state.workdir import WorkDir
from sensors.definitions import defs
from tests.support import faults, shown
from tests.support.comments import key, row, source


@pytest.fixture
def instance(stored_instance):
    return stored_instance


@pytest.fixture
def tick(world, instance):
    os.environ["FILL_WORKDIR"] = str(world.work.root)
    cursors = {}

    def evaluate(name):
        with dg.build_sensor_context(
            instance, cursors.get(name), definitions=defs, resources=defs.resources
        ) as context:
            data = defs.resolve_sensor_def(name).evaluate_tick(context)
        cursors[name] = data.cursor
        return data

    return evaluate


@pytest.mark.system
def test_a_new_manifest_plans_and_reads_only_the_new_keys(world, instance, tick):
    def publish_and_follow(*keys):
        pq.write_table(pa.table({"key": list(keys)}), world.work.manifest)
        jobs = []
        while requests := tick("new_manifest").run_requests:
            [request] = requests
            jobs.append(request.job_name)
            defs.resolve_job_def(request.job_name).execute_in_process(request.run_config, instance, tags=request.tags)
        return jobs

    assert tick("new_manifest").skip_message.startswith("There is no")
    world.publish({key(1): source("1")})
    assert publish_and_follow(key(1)) == ["plan", "read"]
    os.remove(f"{world.archive.location}/{key(1)}")
    world.publish({key(2): source("2"), key(3, "B"): source("3")})
    assert publish_and_follow(key(1), key(2), key(3, "B")) == ["plan", "read"]
    assert [(chunk.rows(), chunk.unreadable()) for chunk in chunks_of(world.work)] == [(1, [])] * 3


def test_plans_and_prepares_on_disk_appear_as_partitions_in_a_fresh_instance(world, instance, tick):
    prepare_id = world.standard().prepare("PILOT").prepare_id
    requests = tick("partitions_on_disk").dynamic_partitions_requests
    assert {request.partitions_def_name: [*map(shown.ending, request.partition_keys)] for request in requests} == {
        "chunks": [chunks_of(world.work)[0].name],
        "profiles": ["all", "attachments"],
        "scopes": ["all", "docket=PILOT"],
        "batches": [f"{prepare_id}:0"],
    }
    for request in requests:
        instance.add_dynamic_partitions(request.partitions_def_name, request.partition_keys)
    assert not tick("partitions_on_disk").dynamic_partitions_requests


@pytest.mark.system
def test_snapshots_are_observed_tick_after_tick_and_a_stale_prepare_is_flagged(world, instance, tick):
    def tick_and_store():
        found = tick("table_snapshots")
        for event in found.asset_events:
            instance.report_runless_asset_event(event)
        for _ in found.run_requests:
            assert defs.resolve_job_def("refresh").execute_in_process(instance=instance).success
        return [event.metadata["prepare"].text.partition(" is ")[2] for event in found.asset_events]

    assert "no table" in tick("table_snapshots").skip_message
    world.standard().prepare()
    for name in ("one", "two"):
        world.append([row(name)])
        assert (tick_and_store(), tick_and_store()) == (["forecast"], [])
    for _ in range(2):
        world.compact()
        assert tick_and_store() == ["stale"]
        assert shown.checks(instance, "fill", "all") == {
            "digest": True,
            "counts_add_up": True,
            "current": False,
            "snapshot_usable": False,
            "no_drift": True,
            "fillable": True,
        }
    assert len(instance.fetch_observations(dg.AssetKey("comments_table"), 9).records) == 4


@pytest.mark.system
def test_a_read_that_stopped_with_work_left_is_resumed_but_never_doubled(world, instance, tick):
    def follow(request):
        job = defs.resolve_job_def(request.job_name)
        return job.execute_in_process(request.run_config, instance, tags=request.tags, raise_on_error=False).success

    pq.write_table(pa.table({"key": [key(1)]}), world.publish({key(1): source("1")}).work.manifest)
    assert follow(*tick("new_manifest").run_requests)
    [first] = tick("new_manifest").run_requests
    with patch.object(WorkDir, "free_bytes", return_value=0):
        assert not follow(first)

    at_work = instance.create_run_for_job(defs.resolve_job_def("refresh"), tags=first.tags)
    assert tick("new_manifest").skip_message == "A read is at work."
    instance.report_run_failed(at_work)
    [second] = tick("new_manifest").run_requests
    assert (second.run_key != first.run_key, follow(second)) == (True, True)
    assert tick("new_manifest").skip_message == "The manifest is planned and read."


def test_the_run_of_a_killed_process_is_closed_but_not_one_that_inherited_its_tags(world, instance, tick):
    killed, again, alive = ids = [str(uuid.uuid4()) for _ in range(3)]
    with subprocess.Popen(["true"]) as gone, patch.object(os, "getpid", return_value=gone.pid):
        dead = process_tags(killed)
    for run_id, tags in ((killed, dead), (again, dead), (alive, process_tags(alive))):
        instance.create_run_for_job(defs.resolve_job_def("refresh"), run_id=run_id, tags=tags)
    tick("partitions_on_disk")
    assert [instance.get_run_by_id(run_id).is_failure for run_id in ids] == [True, False, False]


def test_a_run_that_was_killed_while_starting_is_closed_once_its_time_is_up(world, instance, tick):
    run = instance.create_run_for_job(defs.resolve_job_def("undo"), status=dg.DagsterRunStatus.STARTING)
    tick("partitions_on_disk")
    assert not instance.get_run_by_id(run.run_id).is_finished
    with patch("fill_assets.assets.instance._TIME_TO_START", timedelta(0)):
        tick("partitions_on_disk")
    assert instance.get_run_by_id(run.run_id).is_failure


@pytest.mark.system
def test_a_failed_run_pushes_the_journals(world, instance, bucket, materialize):
    prepare_id = world.standard().prepare().prepare_id
    with faults.sabotaged("drops-a-row"):
        failed, _ = materialize(["batch_commits"], f"{prepare_id}:0", "batches")
    os.environ["FILL_STAGING_PREFIX"] = "staging/p"
    resources = build_resources(Settings(world.work.root))
    context = dg.build_run_status_sensor_context(
        "push_journals_on_failure", failed.get_run_failure_event(), instance, failed.dagster_run, resources=resources
    )
    defs.resolve_sensor_def("push_journals_on_failure")._run_status_sensor_fn(context)
    assert (
        data_bucket().get(f"staging/p/journals/{world.journal.path.name}").content
        == world.journal.path.read_bytes()
        != b""
    )


def test_no_sensor_can_start_a_write():
    assert {target.job_name for sensor in defs.sensors for target in sensor.targets} == {"plan", "read", "refresh"}
