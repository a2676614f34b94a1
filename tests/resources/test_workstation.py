import os
import re

import pytest

from tests.support.apis import GITHUB_TOKEN

WRITERS = ["etl-new-pipeline.yml", "_regulations-refresh.yml", "dedupe-comments-catalog.yml", "fill-comment-fields.yml"]


@pytest.fixture
def lock(world, cli, github, cloudflare):
    return lambda action: cli("lock", "--workdir", world.work.root, action)


@pytest.mark.system
def test_acquire_stops_the_writers_and_release_restores_only_what_it_changed(world, lock, cli, github, cloudflare):
    world.standard(files=2).prepare()
    found = dict(github.states)
    github.runs = {"etl-new-pipeline.yml": ["queued", "in_progress"], "ci.yml": ["in_progress"] * 9}

    code, output = lock("acquire")

    assert (code, output.count("Waiting for etl-new-pipeline.yml")) == (0, 2), output
    assert github.states == found | dict.fromkeys(WRITERS, "disabled_manually")
    assert cloudflare.compaction["state"] == "disabled"
    [holder] = re.findall(r"^export SPICY_REGS_CATALOG_LOCK=(\S+)$", output, re.MULTILINE)
    assert holder in lock("acquire")[1], "a second acquire is the same lock"
    assert "is held" in lock("show")[1]
    assert GITHUB_TOKEN not in world.work.lock_record.read_text()
    os.environ["SPICY_REGS_CATALOG_LOCK"] = holder
    write = ("write", "--workdir", world.work.root, "--batch-bytes", 1, "--max-batches", 1)
    assert cli(*write)[0] == 3

    assert [lock("release")[0], lock("release")[0]] == [0, 0]
    assert (github.states, cloudflare.compaction["state"]) == (found, "enabled")
    code, output = cli(*write)
    assert (code, "the lock here is released" in output, world.states()) == (1, True, ["verified"])


def test_compaction_that_was_off_stays_off(lock, cloudflare):
    cloudflare.compaction["state"] = "disabled"
    assert [lock("acquire")[0], lock("release")[0]] == [0, 0]
    assert {request.method for request in cloudflare.requests} == {"GET"}


def test_both_directions_can_be_run_again_after_a_failure_half_way(lock, github, cloudflare):
    found = dict(github.states)
    github.fault = lambda request: request.path.endswith("/3/disable") and (500, {})
    code, output = lock("acquire")
    assert (code, "export" in output, "lock release" in output) == (1, False, True)
    github.fault = lambda request: None
    assert lock("acquire")[0] == 0

    cloudflare.fault = lambda request: (503, {})
    github.fault = lambda request: request.path.endswith("/2/enable") and (204, b"")
    code, output = lock("release")
    assert (code, "2 changes are not put back" in output) == (1, True)
    assert github.states == found | {"_regulations-refresh.yml": "disabled_manually"}

    cloudflare.fault = github.fault = lambda request: None
    assert lock("release")[0] == 0
    assert (github.states, cloudflare.compaction["state"]) == (found, "enabled")


@pytest.mark.parametrize(
    ("name", "value", "words"),
    [
        ("GITHUB_TOKEN", "", "GITHUB_TOKEN is not set"),
        ("GITHUB_TOKEN", "an-old-token", "GITHUB_TOKEN is wrong or has expired"),
        ("R2_CATALOG_TOKEN", "an-old-token", "R2_CATALOG_TOKEN is wrong or has expired"),
    ],
)
def test_a_bad_token_is_found_before_anything_is_disabled(lock, github, name, value, words):
    found, os.environ[name] = dict(github.states), value
    code, output = lock("acquire")
    assert (code, words in output, github.states) == (1, True, found), output


def test_a_repository_with_no_writer_gives_no_lock(lock, github):
    github.files = {"ci.yml": github.files["ci.yml"]}
    code, output = lock("acquire")
    assert (code, "keep nobody out" in output) == (1, True)
