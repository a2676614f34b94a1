"""The workflow's steps against a real S3 server, the REST catalog and stand-ins for the two APIs."""

import json
import os
import re
import shlex

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyiceberg.types import StringType

from fill_assets.assets.resources import data_bucket
from fill_assets.comments.record.profile import BUILT_IN, load_profile
from fill_assets.comments.stage.staging import stage
from fill_assets.comments.stage.transfer import upload_staged
from fill_assets.engine.commit import proposal
from fill_assets.examples.comments.sandbox import SCHEMA
from fill_assets.reporter import Reporter
from tests.support import faults
from tests.support.actions import WORKFLOW, Actions
from tests.support.apis import GITHUB_TOKEN
from tests.support.comments import LETTER, LETTER_JSON, WITHHELD, in_order, key, row, source
from tests.support.manual import blocks, commands
from tests.support.minio import ACCESS_KEY, REPOSITORY, SECRET_KEY
from tests.support.rest_catalog import TOKEN

ALL_WELL = {"build": "success", "commit": "success", "finish": "success"}
AS_FOUND = {"state": "enabled", "target_size_mb": "256"}


@pytest.fixture
def staged(lake, bucket, cloudflare, github):
    """The inputs that name an uploaded read of the standard comments."""
    stage(lake.standard(files=2).work, lake.root / "staged", BUILT_IN["all"], Reporter())
    uploaded = upload_staged(data_bucket(), lake.root / "staged")
    return {"staging_key": uploaded.key, "reads_sha256": f" {uploaded.sha256.upper()} "}


def pushed_states():
    keys = [key for key in data_bucket().keys("staging/") if "/journals/" in key]
    return sorted([json.loads(line)["state"] for line in data_bucket().get(key).content.splitlines()] for key in keys)


def assert_no_secret(root, runs):
    texts = [(run.log + run.summary).encode() for run in runs]
    texts += [path.read_bytes() for path in root.rglob("*") if path.is_file()]
    texts += [data_bucket().get(key).content for key in data_bucket().keys("")]
    assert any(b"STEP_START" in text for text in texts), "Dagster's event log is among what is searched"
    for secret in (TOKEN, GITHUB_TOKEN, ACCESS_KEY, SECRET_KEY, os.environ["R2_CATALOG_TOKEN"]):
        assert not any(secret.encode() in text for text in texts), secret


def test_prepare_pilot_fill_and_undo(lake, staged, cloudflare, github, cli, tmp_path):
    actions = Actions(tmp_path / "actions", cli)

    prepared = actions.dispatch(operation="prepare", **staged)
    assert prepared.results == ALL_WELL | {"commit": "skipped"}, prepared.log
    assert (lake.rows(), cloudflare.requests) == (lake.before, [])
    assert all(words in prepared.summary for words in ("to fill", "subtype", "snapshot_usable", "passed"))

    def while_committing(apply):
        assert (cloudflare.compaction["state"], github.runs) == ("disabled", {"etl-new-pipeline.yml": []})
        assert pushed_states() == [["built"]]
        assert any(key.endswith("build.json") for key in data_bucket().keys("staging/")), "the pre-images have left"
        return apply()

    github.runs, lake.front.on_commits = {"etl-new-pipeline.yml": ["pending", "in_progress"]}, [while_committing]
    pilot = actions.dispatch(operation="pilot", pilot_docket="PILOT", in_bash="Commit", **staged)
    assert pilot.results == ALL_WELL, pilot.log
    assert lake.rows() == lake.after("PILOT")
    assert sum(request.method == "POST" for request in lake.front.requests) == 1

    fill = actions.dispatch(operation="fill", max_batches="1", **staged)
    assert fill.results == ALL_WELL, fill.log
    assert lake.rows() == lake.after()
    assert all(words in fill.summary for words in ("verified", "audit"))
    kept = {name.split("/")[-1].split("-")[0] for name in fill.artifacts["comment-fields-fill"]}
    assert {"write", "prepare.json", "build.json", "0.parquet", "report.html"} <= kept

    undo = actions.dispatch(
        operation="undo",
        staging_key=staged["staging_key"],
        undo_run_id=str(fill.id),
        undo_batch="0",
        expected_snapshot=str(lake.snapshot_id),
    )
    assert undo.results == ALL_WELL, undo.log
    assert lake.rows() == lake.after("PILOT")
    assert [states[-1] for states in pushed_states()] == ["verified", "undone"]
    assert cloudflare.compaction == AS_FOUND
    assert_no_secret(tmp_path / "actions", actions.runs)


def test_a_toml_profile_is_filled_through_the_workflow(lake, bucket, cloudflare, github, cli, tmp_path):
    lake.create([row("a")]).publish({key("a"): source("a", trackingNbr="t-1")}).read()
    lake.table.update_schema().add_column("tracking_nbr", StringType()).commit()
    (toml := tmp_path / "tracking.toml").write_text('[columns]\ntracking_nbr = "trackingNbr"')
    stage(lake.work, lake.root / "staged", load_profile(str(toml)), Reporter())
    uploaded = upload_staged(data_bucket(), lake.root / "staged")

    run = Actions(tmp_path / "actions", cli).dispatch(
        operation="fill", profile=str(toml), staging_key=uploaded.key, reads_sha256=uploaded.sha256
    )
    assert run.results == ALL_WELL, run.log
    assert lake.rows() == [row("a") | {"tracking_nbr": "t-1"}]


def test_the_runbook_fills_the_upstream_table_with_its_columns_and_shape(
    lake, bucket, cloudflare, github, cli, tmp_path
):
    lacking = {*(name for name in SCHEMA.names if name.startswith("comment_on")), "original_document_id"}
    lacking |= {"comment_reference_values_json", "subtype", "duplicate_comments"}
    lake.create([row("a")], schema=pa.schema(field for field in SCHEMA if field.name not in lacking))
    lake.publish({key("a"): source("a", [LETTER, WITHHELD], title="Read", subtype="S")})
    pq.write_table(pa.table({"key": [key("a")]}), "manifest.parquet")
    [before], typed = lake.rows(), [line for line in commands("docs/comments/runbook.md") if "work/upstream" in line]
    [(_, columns)] = blocks("docs/comments/runbook.md", "text")
    (tmp_path / "work/upstream").mkdir()
    for command in typed:
        code, output = cli(*shlex.split(command.replace("COLUMNS", columns.strip()))[1:])
        assert code == 0, output
    uploaded = upload_staged(data_bucket(), tmp_path / "work/upstream/staged")

    run = Actions(tmp_path / "actions", cli).dispatch(
        operation="fill", columns=columns.strip(), staging_key=uploaded.key, reads_sha256=uploaded.sha256
    )
    assert run.results == ALL_WELL, run.log
    assert lake.rows() == [before | {"title": "Read", "attachments_json": LETTER_JSON}]
    assert set(columns.strip().split(",")) == set(BUILT_IN["all"].columns) - lacking


def test_no_action_is_of_a_version_that_needs_node_20():
    first_on_node_24 = {
        "checkout": 5,
        "upload-artifact": 6,
        "download-artifact": 7,
        "setup-uv": 7,
        "setup-micromamba": 3,
    }
    text = "".join(path.read_text() for path in (REPOSITORY / ".github").rglob("*.yml"))
    used = re.findall(r"uses: [\w-]+/([\w-]+)@v(\d+)", text)
    assert {name for name, _ in used} == first_on_node_24.keys()
    assert [name for name, major in used if int(major) < first_on_node_24[name]] == []


def test_a_committed_failure_stops_the_next_run_until_it_is_undone(lake, staged, cloudflare, cli, tmp_path):
    actions, honest = Actions(tmp_path / "actions", cli), proposal.write_snapshot
    with faults.with_wrong_manifests(lambda state, added, *rest: honest(state, added[:1], *rest)):
        damaged = actions.dispatch(operation="fill", **staged)
    assert (damaged.results["commit"], len(lake.rows()), "FAILED" in damaged.summary) == ("failure", 12, True)

    blocked = actions.dispatch(operation="prepare", **staged)
    assert (blocked.results["build"], "committed and failed" in blocked.summary) == ("failure", True)

    inputs = {"undo_batch": "0", "expected_snapshot": str(lake.snapshot_id), "undo_run_id": str(damaged.id)}
    assert actions.dispatch(operation="undo", **inputs, **staged).results == ALL_WELL
    assert (lake.rows(), cloudflare.compaction) == (lake.before, AS_FOUND)


NAMED_STEPS = [
    (job, step["name"]) for job in ("build", "commit") for step in WORKFLOW["jobs"][job]["steps"] if "name" in step
]


@pytest.mark.parametrize("step", NAMED_STEPS[1:], ids=" / ".join)
def test_a_failure_at_any_step_leaves_compaction_restored_and_the_journals_pushed(
    lake, staged, cloudflare, cli, tmp_path, step
):
    run = Actions(tmp_path / "actions", cli).dispatch(fail_at=step, cancel=True, operation="fill", **staged)

    assert (run.results[step[0]], cloudflare.compaction) == ("failure", AS_FOUND), run.log
    committed = lake.rows() == lake.after()
    built = NAMED_STEPS.index(step) > NAMED_STEPS.index(("build", "Prepare and build"))
    assert committed == (NAMED_STEPS.index(step) > NAMED_STEPS.index(("commit", "Commit")))
    assert pushed_states() == ([["built", "pending", "verified"]] if committed else [["built"]] if built else [])
    assert not [key for key in data_bucket().keys("") if "compaction" in key]


def test_the_next_run_makes_good_a_runner_that_vanished_after_its_commit(lake, staged, cloudflare, cli, tmp_path):
    actions = Actions(tmp_path / "actions", cli)

    def vanish(job, step):
        if (job, step) == ("commit", "Commit"):
            lake.merge(row("new"))
        if (job, step) == ("commit", "Push the journals"):
            raise SystemError

    with pytest.raises(SystemError):
        actions.dispatch(before_step=vanish, operation="fill", **staged)
    assert (pushed_states(), cloudflare.compaction["state"]) == ([["built"]], "disabled")

    assert actions.dispatch(operation="fill", **staged).results == ALL_WELL
    assert (pushed_states(), cloudflare.compaction) == ([["built", "verified"]], AS_FOUND)
    assert lake.rows() == in_order([*lake.after(), row("new")])


def test_bad_inputs_and_secrets_are_named_and_change_nothing(lake, staged, cloudflare, cli, tmp_path):
    actions = Actions(tmp_path / "actions", cli)
    good = dict(actions.secrets)

    def refused(words, secrets=(), **inputs):
        actions.secrets = good | dict(secrets)
        run = actions.dispatch(**{"operation": "fill", **staged, **inputs})
        assert (run.results["build"], words in run.log, "Traceback" in run.log) == ("failure", True, False), run.log

    refused("has the digest", reads_sha256="0" * 64)
    refused("not a SHA-256", reads_sha256="$(touch pwned)")
    refused("max_batches is 'one'", max_batches="one")
    refused("needs undo_batch and expected_snapshot", operation="undo")
    refused("staged for the profile all", profile="attachments")
    refused("matches no row", operation="pilot", pilot_docket="'; ``` <b>")
    refused("R2_SECRET_ACCESS_KEY is not set", {"R2_SECRET_ACCESS_KEY": ""})
    refused("R2_CATALOG_TOKEN is wrong or has expired", {"R2_CATALOG_TOKEN": "an-expired-token"})
    assert "``````text\n" in actions.runs[5].summary
    assert (lake.rows(), cloudflare.compaction) == (lake.before, AS_FOUND)
    os.environ["R2_CATALOG_TOKEN"] = "an-expired-token"
    assert_no_secret(tmp_path / "actions", actions.runs)


def test_only_the_commit_job_joins_the_group_and_no_input_becomes_script():
    groups = {name: job.get("concurrency", {}).get("group") for name, job in WORKFLOW["jobs"].items()}
    assert groups == {"build": None, "commit": "comments-catalog-write", "finish": None}
    assert WORKFLOW["concurrency"] == {"group": "fill-comment-fields", "cancel-in-progress": False}
    scripts = [step["run"] for job in WORKFLOW["jobs"].values() for step in job["steps"] if "run" in step]
    assert all(script.startswith("fill-comment-fields runner ") and "$" not in script for script in scripts)
