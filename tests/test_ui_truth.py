"""What the Dagster UI shows is true now. These tests ask a real instance what the UI would ask it."""

import os

import dagster as dg
import pytest

from fill_assets.definitions import Settings, build_definitions, build_resources
from tests.support import faults, shown
from tests.support.rest_catalog import TOKEN

SOUND = dict.fromkeys(["snapshot", "count", "digest", "current"], True)
OPS = {"prepare_for_review": "prepare_fill", "commit_every_batch": "commit_batches", "undo": "undo_batch"}


@pytest.fixture
def instance(stored_instance):
    return stored_instance


@pytest.fixture
def launch(world, instance):
    def run(job, **config):
        job_def = build_definitions(Settings(world.work.root)).resolve_job_def(job)
        run_config = {"ops": {OPS[job]: {"config": config}}} if config else {}
        return job_def.execute_in_process(run_config, instance, raise_on_error=False)

    return run


def test_two_launches_fill_any_table_and_an_undone_batch_no_longer_shows_as_good(world, instance, launch):
    world.orders([(1, "DE")], [(2, "FR")])
    del os.environ["FILL_TABLE"], os.environ["SPICY_REGS_CATALOG_LOCK"]
    assert launch("prepare_for_review", table="default.orders", set="channel = lower(country)").success
    first, second = (f"{world.journal.prepare_id}:{number}" for number in range(2))
    assert (shown.batches(instance), world.commits()) == ({first: False}, [])
    assert set(shown.checks(instance, "fill", "all").values()) == {True}

    assert launch("commit_every_batch", batch_bytes=1).success
    assert (world.column("channel"), shown.batches(instance)) == (["de", "fr"], {first: True, second: True})
    assert shown.checks(instance, "batch_commits", first) == shown.checks(instance, "batch_commits", second) == SOUND

    assert launch("undo", batch=0, expected_snapshot=str(world.snapshot_id)).success
    assert shown.batches(instance) == {second: True, f"{first} (undone)": False}
    assert shown.checks(instance, "batch_commits", f"{first} (undone)") == {"current": False}


def test_an_earlier_or_stale_prepare_and_its_batches_show_as_outdated(world, instance, launch):
    world.standard()
    assert launch("prepare_for_review", where="docket=PILOT").success
    assert launch("commit_every_batch").success
    [pilot] = shown.batches(instance)
    assert shown.unsynced(instance) == set()
    assert launch("prepare_for_review").success
    assert shown.unsynced(instance) == {"batch_commits"}
    assert shown.checks(instance, "fill", "docket=PILOT")["current"] is False
    assert shown.checks(instance, "batch_commits", pilot) == SOUND | {"current": False}
    assert shown.checks(instance, "fill", "all")["current"] is True

    world.compact()
    assert launch("refresh").success
    assert shown.checks(instance, "fill", "all")["current"] is False


def test_settle_commits_nothing_and_only_jobs_that_say_so_can(world, launch):
    world.standard(files=2).prepare()
    faults.crashed(faults.crash_before_sending, world.write)
    assert (launch("settle").success, world.commits(), world.states()) == (True, [], ["pending"])
    jobs = [job for job in build_definitions().resolve_all_job_defs() if not job.name.startswith("__")]
    pooled = {job.name for job in jobs if {op.pool for op in job.graph.iterate_op_defs()} & {"fill_commits"}}
    assert pooled == {job.name for job in jobs if job.description.startswith("COMMITS")}
    assert pooled == {"write", "undo", "commit_every_batch", "prepare_and_commit"}


def test_the_commits_pool_holds_one(instance):
    pools = instance.get_concurrency_config().pool_config
    assert (pools.default_pool_limit, pools.pool_granularity.value) == (1, "run")


def test_a_run_that_only_plans_says_what_is_left(world, materialize):
    world.standard(files=1)
    [made] = materialize(["manifest_chunks"], "s4")[0].asset_materializations_for_node("manifest_chunks")
    assert all(words in made.metadata["what is left"].text for words in ("not filled yet", "prepare_for_review"))


@pytest.mark.parametrize("asset", ["fill", "batch_commits"])
def test_executing_all_checks_after_a_sound_fill_passes_them(world, instance, launch, asset):
    world.standard(files=1)
    assert launch("prepare_and_commit").success
    definitions = build_definitions(Settings(world.work.root))
    keys = definitions.resolve_asset_graph().get(dg.AssetKey(asset)).check_keys
    job = definitions.resolve_implicit_global_asset_job_def().get_subset(
        asset_selection=set(), asset_check_selection=keys
    )
    result, snapshot = job.execute_in_process(instance=instance), world.snapshot_id
    assert {(c.check_name, c.passed) for c in result.get_asset_check_evaluations()} == {
        (key.name, True) for key in keys
    }
    partition = "all" if asset == "fill" else next(iter(shown.batches(instance)))
    assert (shown.checks(instance, asset, partition), world.snapshot_id) == ({key.name: True for key in keys}, snapshot)


def test_a_batch_that_the_write_job_commits_shows_its_verdicts(world, instance, materialize):
    keys = [f"{world.standard(files=2).prepare().prepare_id}:0", f"{world.journal.prepare_id}:1"]
    instance.add_dynamic_partitions("batches", keys)
    tags = dict(zip(("dagster/asset_partition_range_start", "dagster/asset_partition_range_end"), keys, strict=True))
    job = build_definitions(Settings(world.work.root)).resolve_job_def("write")
    job.execute_in_process({"ops": {"batch_commits": {"config": {"batch_bytes": 1}}}}, instance, tags=tags)
    assert [shown.checks(instance, "batch_commits", key) for key in keys] == [SOUND, SOUND]


def test_fill_reads_the_staged_read_that_the_graph_shows(world, materialize):
    def source():
        result, _ = materialize(["fill", "fill_files", "fill_conflicts", "fill_refusals"], "all", "scopes")
        made = result.asset_materializations_for_node("fill")[0].metadata
        return made["source"].text.replace("\u200b", ""), made["profile"].text

    world.standard(files=1)
    assert materialize(["staged_reads"], "attachments", "profiles")[0].success
    assert source() == (str(world.work.staged("attachments") / "reads.parquet"), "attachments")
    world.read_for([{"comment_id": "later"}])
    assert source() == ("parts", "all")


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        ("nothing prepared", "launch the job prepare_for_review"),
        ("no lock", "lock acquire"),
        ("another table", "set table in the launchpad"),
    ],
)
def test_a_write_that_the_cli_refuses_is_a_failed_run_with_the_next_step_in_the_uis_terms(
    world, instance, cli, spoil, words
):
    world.standard(files=1)
    if spoil != "nothing prepared":
        world.prepare()
        del os.environ["SPICY_REGS_CATALOG_LOCK"]
    code, output = cli("write", "--workdir", world.work.root, *["--table", "an.other"] * (spoil == "another table"))
    [run] = instance.get_runs()
    [failure] = instance.all_logs(run.run_id, dg.DagsterEventType.STEP_FAILURE)
    told = failure.dagster_event.step_failure_data.user_failure_data.description
    assert (code, run.is_failure, told.startswith(output.removeprefix("Error: ").strip()), words in told) == (
        1,
        True,
        True,
        True,
    ), told


@pytest.mark.parametrize(
    ("job", "op", "config", "allowed"),
    [
        ("commit_every_batch", "commit_batches", {"writers": 0}, "from 1 up"),
        ("write", "batch_commits", {"writers": 0}, "from 1 up"),
        ("prepare_for_review", "prepare_fill", {"shape": "s9"}, "OneOf_s2_s3_s4"),
        ("read", "read_parts", {"shape": "s9"}, "OneOf_s2_s3_s4"),
    ],
)
def test_a_value_out_of_range_is_refused_before_a_run_is_made(job, op, config, allowed):
    with pytest.raises(dg.DagsterInvalidConfigError, match=allowed):
        dg.validate_run_config(build_definitions().resolve_job_def(job), {"ops": {op: {"config": config}}})


def test_resources_are_configurable_and_name_their_secrets(rest, bucket):
    resources = build_resources(Settings("w"))
    assert all(isinstance(resource, dg.ConfigurableResource) for resource in resources.values())
    assert isinstance(resources["catalog"].r2_token, dg.EnvVar)
    assert isinstance(resources["bucket"].secret_access_key, dg.EnvVar)
    job = build_definitions(Settings("w")).resolve_job_def("commit_every_batch")
    snapshot = dg.serialize_value(job.get_job_snapshot())
    assert ("R2_CATALOG_TOKEN" in snapshot, TOKEN in snapshot) == (True, False)
