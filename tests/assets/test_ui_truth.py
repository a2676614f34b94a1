"""What the Dagster UI shows is true now. These tests ask a real instance what the UI would ask it."""

import logging
import os
import signal
import subprocess
import sys
from unittest.mock import patch

import dagster as dg
import pyarrow as pa
import pytest
from dagster._core.remote_origin import RegisteredCodeLocationOrigin, RemoteJobOrigin, RemoteRepositoryOrigin
from dagster._daemon.run_coordinator.queued_run_coordinator_daemon import QueuedRunCoordinatorDaemon

from fill_assets.comments.attributes.table import write_attributes
from fill_assets.definitions import Settings, build_definitions, build_resources, build_sensors
from fill_assets.engine.reconcile import recovery
from fill_assets.reporter import Reporter
from fill_assets.scope import Scope
from fill_assets.state.receipt import require_current
from tests.support import faults, shown
from tests.support.http_server import free_port
from tests.support.rest_catalog import TOKEN

SOUND = dict.fromkeys(["snapshot", "count", "digest", "current", "audit"], True)
OPS = {
    "prepare_for_review": "prepare_fill",
    "commit_every_batch": "commit_batches",
    "prepare_and_commit": "fill_table",
    "undo": "undo_batch",
    "preview": "preview_fill",
}
LOWER = {"set": "channel = lower(country)"}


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


def observed(instance):
    [record] = instance.fetch_observations(dg.AssetKey("fill"), 1).records
    return {name: value.value for name, value in record.asset_observation.metadata.items()}


def failure(result):
    [event] = result.get_step_failure_events()
    return event.step_failure_data.user_failure_data.description


@pytest.mark.system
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
    assert shown.batches(instance) == {second: True}
    current = dg.AssetCheckKey(dg.AssetKey("batch_commits"), "current")
    latest = instance.get_latest_asset_check_evaluation_record(current).evaluation
    assert (shown.ending(latest.partition), latest.passed) == (first, False)
    assert shown.checks(instance, "batch_commits", second) == SOUND


@pytest.mark.system
def test_a_pilot_stays_sound_after_a_later_prepare_and_a_stale_prepare_does_not(world, instance, launch):
    world.standard()
    assert launch("prepare_for_review", where="docket=PILOT").success
    assert launch("commit_every_batch").success
    [pilot] = shown.batches(instance)
    assert shown.unsynced(instance) == set()
    assert launch("prepare_for_review").success
    assert set(shown.checks(instance, "fill", "docket=PILOT").values()) == {True}
    assert shown.checks(instance, "batch_commits", pilot) == SOUND
    assert shown.checks(instance, "fill", "all")["current"] is True

    world.compact()
    assert launch("refresh").success
    assert shown.checks(instance, "fill", "all")["current"] is False


@pytest.mark.system
def test_an_undo_shows_on_the_overview_and_the_next_fill_is_not_audited_until_it_is(world, instance, launch):
    world.orders([(1, "DE"), (2, "FR")])
    assert launch("prepare_and_commit", name="first", **LOWER).success
    assert "The latest fill is first." in failure(launch("undo"))
    assert launch("undo", fill="first").success
    overview = shown.overview(instance, "batch_commits")
    assert (overview["state"], overview["rows taken back"], "rows changed" in overview) == ("undone", 2, False)
    assert observed(instance)["outcome"].startswith("Undone: 1 of 1 batch was taken back, with 2 rows")
    after_the_undo = shown.checks(instance, "fill", "all")
    assert launch("refresh").success
    assert shown.checks(instance, "fill", "all") == after_the_undo

    assert launch("prepare_and_commit", audit=False, **LOWER).success
    batch = f"{world.journal.prepare_id}:0"
    assert shown.checks(instance, "batch_commits", batch) == SOUND | {"audit": False}
    idle = launch("commit_every_batch")
    assert "No batch is left to write." in shown.told(instance, idle)
    assert shown.checks(instance, "batch_commits", batch) == SOUND


@pytest.mark.parametrize(
    ("rows", "why"), [("1,5\n1,6", "1 conflict"), ("1,many", "1 refused value")], ids=["conflicts", "refusals"]
)
def test_a_source_of_which_nothing_can_be_filled_is_a_warning(world, instance, launch, tmp_path, rows, why):
    world.orders([(1,)], schema=pa.schema([("order_id", pa.int64()), ("items", pa.int64())]))
    (path := tmp_path / "values.csv").write_text(f"order_id,items\n{rows}\n")
    result = launch("prepare_and_commit", key="order_id", **{"from": str(path)})
    assert instance.get_run_by_id(result.run_id).tags["warning"] == "nothing can be filled"
    assert f"can be filled, because of {why}. Correct" in shown.told(instance, result, logging.WARNING)[-1]
    assert [name for name, passed in shown.checks(instance, "fill", "all").items() if not passed] == ["fillable"]


@pytest.mark.system
def test_a_batch_is_listed_by_its_fill(world, instance, launch):
    world.orders([(1, "DE", "web")], [(2, "FR")])
    old = f"{world.prepare(where='country=FR', **LOWER).prepare_id}:0"
    instance.add_dynamic_partitions("batches", [old])
    assert launch("commit_every_batch").success
    assert launch("prepare_for_review", name="a, [b]...", where="country=DE", overwrite="channel", **LOWER).success
    assert "would be changed, replacing 1 existing value" in observed(instance)["outcome"]
    made = require_current(world.work).receipt
    new = f"{made.prepare_id}:0"
    assert instance.get_dynamic_partitions("batches")[1:] == [f"a b · {new}"]

    job = build_definitions(Settings(world.work.root)).resolve_job_def("write")
    result = job.execute_in_process(instance=instance, partition_key=f"a b · {new}")
    assert (world.column("channel"), shown.batches(instance)) == (["de", "fr"], {old: True, new: True})
    assert any("changed, replacing 1 existing value" in line for line in shown.told(instance, result))
    assert shown.checks(instance, "batch_commits", old) == SOUND


@pytest.mark.system
def test_a_commit_that_finds_fill_parquet_changed_fails_the_check_digest(world, instance, launch):
    world.orders([(1, "DE")])
    assert launch("prepare_for_review", **LOWER).success
    faults.flip(world.work.fill / "fill.parquet")
    assert "the job prepare_for_review" in failure(launch("commit_every_batch"))
    checks = shown.checks(instance, "fill", "all")
    assert ({name for name, passed in checks.items() if not passed}, world.commits()) == ({"digest", "current"}, [])


@pytest.mark.parametrize(("job", "config"), [("commit_every_batch", {"batch_bytes": 1}), ("undo", {"fill": "lower"})])
@pytest.mark.system
def test_a_termination_whose_signal_is_lost_stops_the_next_commit(world, instance, launch, job, config):
    def then_terminate(*args, honest=recovery.record_landed, **kwargs):
        instance.report_run_canceling(instance.get_runs(limit=1)[0])
        return honest(*args, **kwargs)

    world.orders([(1, "DE")], [(2, "FR")]).prepare(name="lower", **LOWER)
    if job == "undo":
        world.write()
    with patch.object(recovery, "record_landed", then_terminate):
        assert failure(launch(job, **config)).startswith("Interrupted.")
    assert (world.column("channel").count(None), "pending" in world.states()) == (1, False)


def test_what_a_step_says_reaches_its_events_in_the_uis_terms(world, instance, launch):
    world.standard(files=1).prepare()
    with faults.sabotaged("drops-a-row"):
        result = launch("commit_every_batch")
    said = "Batch 0 failed before its commit. The job commit_every_batch with `clear_failure: true` builds it again."
    assert said in shown.told(instance, result)


@pytest.mark.system
def test_the_ui_of_another_table_has_nothing_of_the_archive_or_the_site(world, cli):
    world.orders([(1, "DE")]).prepare(**LOWER)
    del os.environ["FILL_TABLE"]
    with patch.object(os, "execv", side_effect=faults.Crash) as execv, pytest.raises(faults.Crash):
        cli("ui", "--workdir", world.work.root, "--port", free_port())
    arguments = execv.call_args.args[1]
    script = (
        f"import sys; from {arguments[arguments.index('--module-name') + 1]} import defs\n"
        "print(*sorted(key.to_user_string() for key in defs.resolve_all_asset_keys()))\n"
        "print({'resources', 'sensors', 'fill_assets.comments'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).splitlines() == [
        "batch_commits fill fill_conflicts fill_files fill_refusals table",
        "set()",
    ]
    assert os.environ["FILL_TABLE"] == "default.orders"


@pytest.mark.system
def test_settle_commits_nothing_and_only_jobs_that_say_so_can(world, launch):
    world.standard(files=2).prepare()
    faults.crashed(faults.crash_before_sending, world.write)
    assert (launch("settle").success, world.commits(), world.states()) == (True, [], ["pending"])
    jobs = [job for job in build_definitions().resolve_all_job_defs() if not job.name.startswith("__")]
    pooled = {job.name for job in jobs if {op.pool for op in job.graph.iterate_op_defs()} & {"fill_commits"}}
    assert pooled == {job.name for job in jobs if job.description.startswith("COMMITS")}
    assert pooled == {"write", "undo", "preview", "commit_every_batch", "prepare_and_commit"}


def test_the_commits_pool_holds_one(instance):
    pools = instance.get_concurrency_config().pool_config
    assert (pools.default_pool_limit, pools.pool_granularity.value) == (1, "run")


KILLED_IN_A_COMMIT = """
import os, signal, sys
import dagster as dg
from fill_assets.definitions import Settings, build_definitions
from fill_assets.engine.reconcile import recovery

recovery.record_landed = lambda *args, **kwargs: os.kill(os.getpid(), signal.SIGKILL)
job = build_definitions(Settings(sys.argv[1])).resolve_job_def("commit_every_batch")
job.execute_in_process(instance=dg.DagsterInstance.from_config(sys.argv[2]))
"""


@pytest.mark.system
def test_a_run_that_is_killed_in_a_commit_frees_the_pool_at_the_sensors_next_tick(world, instance, launch):
    def may_start():
        found = QueuedRunCoordinatorDaemon(1)._get_runs_to_dequeue(instance, instance.get_concurrency_config(), None)
        return [run.run_id for run in found]

    world.orders([(1, "DE")]).prepare(**LOWER)
    instance.event_log_storage.initialize_concurrency_limit_to_default("fill_commits")  # As queueing a run does.
    killed = subprocess.run([sys.executable, "-c", KILLED_IN_A_COMMIT, world.work.root, world.work.dagster_home])
    assert (killed.returncode, world.states()) == (-signal.SIGKILL, ["pending"])
    defs = build_definitions(Settings(world.work.root), build_sensors())
    origin = RemoteJobOrigin(RemoteRepositoryOrigin(RegisteredCodeLocationOrigin("ui"), "fills"), "commit_every_batch")
    queued = instance.create_run_for_job(
        defs.resolve_job_def("commit_every_batch"), status=dg.DagsterRunStatus.QUEUED, remote_job_origin=origin
    )
    assert may_start() == []

    with dg.build_sensor_context(instance, definitions=defs, resources=defs.resources) as context:
        defs.resolve_sensor_def("partitions_on_disk").evaluate_tick(context)
    assert may_start() == [queued.run_id]
    assert launch("commit_every_batch").success
    assert (shown.checks(instance, "batch_commits", *shown.batches(instance)), len(world.commits())) == (SOUND, 1)


def test_a_long_key_a_long_value_and_a_long_path_are_fitted_with_nothing_hidden_in_them(
    world, instance, launch, tmp_path
):
    email, link = "firstname.lastname@subdivision.example.org", "https://example.org/" + "x" * 50
    world.orders([(email,)], schema=pa.schema([("email", pa.string()), ("home", pa.string())]))
    (path := tmp_path / f"{'long_' * 12}name.csv").write_text(f"email,home\n{email},{link}\n")
    assert launch("prepare_for_review", key="email", **{"from": str(path)}).success
    overview = shown.overview(instance, "fill")
    [line] = overview["Sample of changes"].records
    assert [*line.data.values()] == [f"row: {email} | column: home | before: NULL | after: {link[:43]}↵ {link[43:]}"]
    assert overview["source"] == f"...{path.name[-44:]}"
    assert shown.overview(instance, "fill_files")["source"] == str(path)


def test_a_run_that_only_plans_says_what_is_left(world, materialize):
    world.standard(files=1)
    [made] = materialize(["manifest_chunks"], "s4")[0].asset_materializations_for_node("manifest_chunks")
    assert all(words in made.metadata["what is left"].text for words in ("not filled yet", "prepare_for_review"))


@pytest.mark.system
def test_executing_all_checks_of_each_asset_after_a_sound_fill_passes_them_and_makes_nothing(world, instance, launch):
    world.standard(files=1)
    assert launch("prepare_and_commit", shape="s3").success
    definitions = build_definitions(Settings(world.work.root))
    assert definitions.resolve_job_def("attributes").execute_in_process(None, instance, partition_key="s3")
    graph, snapshot = definitions.resolve_asset_graph(), world.snapshot_id
    for asset in {key.asset_key for key in graph.asset_check_keys}:
        keys = graph.get(asset).check_keys
        job = definitions.resolve_implicit_global_asset_job_def().get_subset(
            asset_selection=set(), asset_check_selection=keys
        )
        result = job.execute_in_process(instance=instance)
        as_a_whole = {(c.check_name, c.passed) for c in result.get_asset_check_evaluations() if c.partition is None}
        assert (as_a_whole, result.get_asset_materialization_events()) == ({(key.name, True) for key in keys}, [])
    assert (shown.checks(instance, "batch_commits", *shown.batches(instance)), world.snapshot_id) == (SOUND, snapshot)

    faults.flip(world.work.staged("all") / "reads.parquet")
    selection = dg.AssetSelection.checks_for_assets("staged_reads").resolve_checks(graph)
    job = definitions.resolve_implicit_global_asset_job_def().get_subset(
        asset_selection=set(), asset_check_selection=selection
    )
    job.execute_in_process(instance=instance)
    assert shown.checks(instance, "staged_reads", "all")["digest"] is False


@pytest.mark.system
def test_a_batch_that_the_write_job_commits_shows_its_verdicts(world, instance, materialize):
    keys = [f"{world.standard(files=2).prepare().prepare_id}:0", f"{world.journal.prepare_id}:1"]
    instance.add_dynamic_partitions("batches", keys)
    tags = dict(zip(("dagster/asset_partition_range_start", "dagster/asset_partition_range_end"), keys, strict=True))
    job = build_definitions(Settings(world.work.root)).resolve_job_def("write")
    job.execute_in_process({"ops": {"batch_commits": {"config": {"batch_bytes": 1}}}}, instance, tags=tags)
    assert [shown.checks(instance, "batch_commits", key) for key in keys] == [SOUND] * 2


@pytest.mark.system
def test_fill_reads_the_staged_read_that_the_graph_shows(world, materialize):
    def source():
        result, _ = materialize(["fill", "fill_files", "fill_conflicts", "fill_refusals"], "all", "scopes")
        [made] = (m.metadata for m in result.asset_materializations_for_node("fill") if "Batches to come" in m.metadata)
        return made["source"].text, made["profile"].text

    world.standard(files=1)
    assert materialize(["staged_reads"], "attachments", "profiles")[0].success
    assert source() == ("parts", "all")
    assert materialize(["staged_reads"], "all", "profiles")[0].success
    assert source() == (str(world.work.staged("all") / "reads.parquet"), "all")
    world.read_for([{"comment_id": "later"}])
    assert source() == ("parts", "all")


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        ("nothing prepared", "Run the job prepare_for_review first"),
        ("no lock", "lock acquire"),
        ("another table", "The config field `table` is an.other"),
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
    assert (code, run.is_failure, words in told, "the job" in output) == (1, True, True, False), told


def test_a_value_out_of_range_is_refused_in_words(world, launch):
    told = failure(launch("commit_every_batch", max_batches=0))
    assert told == "The config field `max_batches` cannot be 0. Give at least 1."
    with pytest.raises(dg.DagsterInvalidConfigError, match="OneOf_s2_s3_s4"):
        launch("prepare_for_review", shape="s9")


def test_resources_are_configurable_and_name_their_secrets(rest, bucket):
    resources = build_resources(Settings("w"))
    assert all(isinstance(resource, dg.ConfigurableResource) for resource in resources.values())
    assert isinstance(resources["catalog"].r2_token, dg.EnvVar)
    assert isinstance(resources["bucket"].secret_access_key, dg.EnvVar)
    job = build_definitions(Settings("w")).resolve_job_def("commit_every_batch")
    snapshot = dg.serialize_value(job.get_job_snapshot())
    assert ("R2_CATALOG_TOKEN" in snapshot, TOKEN in snapshot) == (True, False)


@pytest.mark.system
def test_refresh_shows_what_was_done_without_dagster_and_then_records_nothing(world, instance, launch):
    world.standard(files=1).prepare()
    world.write()
    write_attributes(world.work, world.archive, "s3", {}, Reporter())
    result = launch("refresh")
    [(batch, is_made)] = shown.batches(instance).items()
    assert (is_made, shown.checks(instance, "batch_commits", batch)) == (True, SOUND | {"audit": False})
    assert list(shown.checks(instance, "fill", "all").values()) == [True] * 6
    for asset in ("manifest_chunks", "read_parts", "comment_attributes"):
        assert instance.get_materialized_partitions(dg.AssetKey(asset))
    assert any(str(world.snapshot_id) in line for line in shown.told(instance, result))
    again = launch("refresh")
    events = again.get_asset_materialization_events(), again.get_asset_observation_events()
    assert (events, again.get_asset_check_evaluations()) == (([], []), [])


@pytest.mark.system
def test_a_refused_launch_of_an_earlier_batch_leaves_it_sound(world, instance, launch):
    world.orders([(1, "DE"), (2, "FR")])
    result = launch("prepare_and_commit", name="first", where="country=DE", **LOWER)
    assert instance.get_run_by_id(result.run_id).tags["fill"] == "first"
    [key] = instance.get_dynamic_partitions("batches")
    world.prepare(**LOWER)
    definitions = build_definitions(Settings(world.work.root))
    refused = definitions.resolve_job_def("write").execute_in_process(None, instance, key, raise_on_error=False)
    assert "of an earlier prepare" in failure(refused)
    asset = definitions.resolve_asset_graph().get(dg.AssetKey("batch_commits"))
    assert instance.get_status_by_partition(asset.key, [key], asset.partitions_def)[key].value == "MATERIALIZED"
    assert shown.checks(instance, "batch_commits", key) == SOUND


@pytest.mark.system
def test_an_unwritten_review_and_an_undo_fail_no_check_once_the_table_is_filled(world, instance, launch):
    world.orders([(1, "DE"), (2, "FR")])
    assert launch("prepare_for_review", filter="order_id > 1", **LOWER).success
    assert launch("prepare_and_commit", name="pilot", where="country=DE", **LOWER).success
    assert launch("undo", fill="pilot").success
    assert shown.checks(instance, "fill", "country=DE")["current"] is False
    assert launch("prepare_and_commit", **LOWER).success
    scopes = instance.get_dynamic_partitions("scopes")
    assert scopes == ["all", "filter:order_id > 1", "country=DE"]
    assert [set(shown.checks(instance, "fill", scope).values()) for scope in scopes] == [{True}] * 3
    assert list(shown.batches(instance).values()) == [True]


@pytest.mark.system
def test_a_preview_shows_only_until_it_is_dropped_or_published(world, instance, launch):
    world.orders([(1, "DE")]).prepare(**LOWER)
    for job, config in (("preview", {"drop": True}), ("commit_every_batch", {})):
        assert launch("preview").success
        assert observed(instance)["branch"] == "preview"
        assert launch(job, **config).success
        assert list(observed(instance)) == ["outcome"]
    assert "nothing is committed" not in str([observed(instance), shown.overview(instance, "fill")]).lower()


@pytest.mark.parametrize("predicate", ["a > 1", "a LIKE '%20%' || '...'", "a & 1\n= 1"])
def test_a_partition_key_gives_its_filter_back(predicate):
    scope = Scope((("docket", "a.b"),), predicate)
    assert (Scope.from_key(scope.partition_key), "..." in scope.partition_key) == (scope, False)


@pytest.mark.system
def test_the_scope_of_an_erasure_is_no_partition_key(world, instance, launch):
    world.orders([(1, "DE", "secret")])
    config = {"set": "channel = NULL", "overwrite": "channel", "on_null": "blank", "where": "channel=secret"}
    assert launch("prepare_for_review", **config).success
    assert instance.get_dynamic_partitions("scopes") == ["all", "some rows, by channel"]


@pytest.mark.system
def test_a_fill_of_another_table_by_the_cli_loads_nothing_of_the_comments_job(world):
    world.orders([(1, "DE")])
    script = (
        "import atexit, sys; from fill_assets.cli.main import main\n"
        "atexit.register(lambda: print({'resources', 'sensors', 'fill_assets.comments'} & set(sys.modules)))\n"
        "sys.exit(main())"
    )
    flags = ["run", "--workdir", world.work.root, "--set", LOWER["set"]]
    output = subprocess.check_output([sys.executable, "-c", script, *flags], text=True)
    assert (output.splitlines()[-1], world.column("channel")) == ("set()", ["de"])
