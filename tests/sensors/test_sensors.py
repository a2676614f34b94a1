import os

import dagster as dg
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from fill_assets.comments.read.chunks import chunks_of
from resources.bucket import Bucket
from sensors.definitions import defs
from sensors.failures import push_journals_on_failure
from tests.support import faults
from tests.support.comments import key, row, source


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
    assert {request.partitions_def_name: request.partition_keys for request in requests} == {
        "chunks": [chunks_of(world.work)[0].name],
        "profiles": ["all", "attachments"],
        "scopes": ["all", "docket=PILOT"],
        "batches": [f"{prepare_id}:0"],
    }
    for request in requests:
        instance.add_dynamic_partitions(request.partitions_def_name, request.partition_keys)
    assert not tick("partitions_on_disk").dynamic_partitions_requests


def test_a_new_snapshot_is_observed_and_flags_a_prepare_gone_stale(world, tick):
    assert "no table" in tick("table_snapshots").skip_message
    world.standard().prepare()
    world.append([row("new")])
    observation, check = tick("table_snapshots").asset_events
    assert (observation.metadata["snapshot"].text, check.passed) == (str(world.snapshot_id), True)
    assert not tick("table_snapshots").asset_events

    world.compact()
    observation, check = tick("table_snapshots").asset_events
    assert (check.check_name, check.partition, check.passed) == ("snapshot_usable", "all", False)
    assert observation.metadata["prepare"].text.endswith("is stale")


def test_a_failed_run_pushes_the_journals(world, instance, bucket, materialize):
    prepare_id = world.standard().prepare().prepare_id
    with faults.sabotaged("drops-a-row"):
        failed, _ = materialize(["batch_commits"], f"{prepare_id}:0", "batches")
    os.environ["FILL_STAGING_PREFIX"] = "staging/p"
    resources = {"work": world.work, "bucket": Bucket()}
    context = dg.build_run_status_sensor_context(
        "push_journals_on_failure", failed.get_run_failure_event(), instance, failed.dagster_run, resources=resources
    )
    push_journals_on_failure(context.for_run_failure())
    assert (
        Bucket().get(f"staging/p/journals/{world.journal.path.name}").content == world.journal.path.read_bytes() != b""
    )


def test_no_sensor_can_start_a_write():
    assert {target.job_name for sensor in defs.sensors for target in sensor.targets} == {"plan", "read"}
