import json
import os
import shlex
import subprocess
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from fill_assets.comments.record.columns import FILL_COLUMNS
from fill_assets.engine.report.coverage import nulls
from fill_assets.plugin import catalog_of
from fill_assets.settings import Settings
from tests.support.comments import key


def test_demo_fills_its_own_sandbox_whatever_the_environment_says(tmp_path, cli):
    work = tmp_path / "it's a [dir] 100%"
    os.environ |= {
        "R2_CATALOG_URI": "http://127.0.0.1:1",
        "FILL_CATALOG": "x",
        "FILL_TABLE": "a.b",
        "FILL_ARCHIVE": "/no",
    }
    code, output = cli("demo", "--workdir", work)

    assert code == 0, output
    state = catalog_of(Settings(work), {}).load()
    receipt = json.loads((work / "fill" / "prepare.json").read_text())
    old = state.at(receipt["snapshot"])
    before, after = nulls(old, FILL_COLUMNS), nulls(state, FILL_COLUMNS)
    assert ["subtype", f"{before['subtype']:,}", f"{after['subtype']:,}"] in [
        line.split() for line in output.splitlines()
    ]
    assert {name: before[name] - after[name] for name in before if before[name] != after[name]} == receipt[
        "cells_by_column"
    ]
    assert all(receipt[name] for name in ("replaced_by_column", "conflicted_versions_by_column", "other_version_only"))
    deletes = [len(side.files.entries) - len(side.data_files) for side in (old, state)]
    assert (len(old.data_files), deletes) == (5, [2, 2])


@pytest.mark.system
def test_following_status_from_a_new_sandbox_completes_the_fill(tmp_path, cli):
    assert cli("sandbox", "--workdir", "w w", "--comments", 50)[0] == 0
    assert "already holds a sandbox" in cli("sandbox", "--workdir", "w w")[1]
    steps = []
    while step := json.loads(cli("status", "--workdir", "w w", "--json")[1])["next"]:
        steps.append(shlex.split(step)[1])
        assert cli(*shlex.split(step)[1:])[0] == 0
    assert steps == ["plan", "read", "prepare", "write"]
    assert "complete" in cli("status", "--workdir", "w w")[1]
    assert cli("write", "--workdir", "w w") == (0, "No batch is left to write.\n")


@pytest.mark.system
def test_max_batches_exits_3_until_the_last(world, cli):
    world.standard().prepare()
    command = ("write", "--workdir", world.work.root, "--batch-bytes", 1, "--max-batches", 2)
    assert [cli(*command)[0], cli(*command)[0]] == [3, 0]
    assert world.rows() == world.after()


@pytest.mark.system
def test_build_only_needs_no_lock_and_the_commit_can_be_made_elsewhere(world, cli):
    world.standard().prepare()
    holder = os.environ.pop("SPICY_REGS_CATALOG_LOCK")
    for command in (["write"], ["run"]):
        code, output = cli(*command, "--workdir", world.work.root)
        assert (code, "SPICY_REGS_CATALOG_LOCK is not set" in output) == (1, True)
    assert cli("write", "--workdir", world.work.root, "--build-only", "--no-by-file")[0] == 0
    assert (world.states(), world.rows()) == (["built"], world.before)

    os.environ["SPICY_REGS_CATALOG_LOCK"] = holder
    other = world.elsewhere()
    assert cli("write", "--workdir", other.work.root)[0] == 0
    assert [line.state for line in other.journal.lines()] == ["built", "pending", "verified"]
    assert world.rows() == world.after()


@pytest.mark.system
def test_bad_input_gets_one_message_and_the_table_does_not_move(world, cli):
    world.standard(files=1)
    work, snapshot = ("--workdir", world.work.root), world.snapshot_id
    (world.root / "text.parquet").write_text("key\n")
    pq.write_table(pa.table({"path": ["x"]}), "keyless.parquet")
    pq.write_table(pa.table({"key": [key(1, "..")]}), "escaping.parquet")
    assert cli("stage", *work, "--out", "D", "--profile", "attachments")[0] == 0

    def refused(code, words, *command):
        found, output = cli(*command)
        assert (found, words in output, len(output.strip().splitlines()) <= 5) == (code, True, True), output

    refused(1, "not a readable Parquet file", "plan", *work, "--manifest", "text.parquet")
    refused(1, "no string column `key`", "plan", *work, "--manifest", "keyless.parquet")
    refused(1, "no file", "plan", *work, "--manifest", "absent.parquet")
    refused(1, "escape the work directory", "plan", *work, "--manifest", "escaping.parquet")
    refused(1, "no raw-data/ folder", "plan", *work, "--archive", "D")
    refused(2, "no record shape", "plan", *work, "--shape", "s9")
    refused(2, "Give one", "prepare", *work, "--docket", "a", "--agency", "b")
    refused(2, "is empty", "prepare", *work, "--docket", "")
    refused(2, "out of range", "read", *work, "--shard", 2, "--shards", 2)
    refused(2, "--workdir", "status")
    refused(2, "--batch-bytes", "write", *work, "--batch-bytes", 0)
    refused(1, "no table default.other", "prepare", *work, "--table", "default.other")
    refused(1, "no catalog 'other'", "prepare", *work, "--catalog", "other")
    refused(1, "no profile", "prepare", *work, "--profile", "everything")
    refused(1, "staged for the profile attachments", "prepare", *work, "--reads", "D/reads.parquet")
    refused(1, "lacks comment_id", "prepare", *work, "--reads", "escaping.parquet")
    refused(1, "Nothing is prepared", "write", *work)
    refused(1, "Nothing is planned", "read", "--workdir", "empty")
    refused(1, "is a file. Name a folder", "plan", "--workdir", "text.parquet")
    world.prepare()
    with (world.work.fill / "fill.parquet").open("ab") as plan:
        plan.write(b"x")
    refused(1, "has changed", "write", *work)
    assert (world.snapshot_id, world.states()) == (snapshot, [])


@pytest.mark.parametrize("arguments", [["--help"], ["status"]])
@pytest.mark.system
def test_help_and_status_import_neither_dagster_nor_an_engine(world, arguments):
    world.standard(files=1).prepare()
    world.write()
    script = (
        "import sys; from fill_assets.cli.main import main; code = main(sys.argv[1:]); "
        "sys.exit(code or sorted({'dagster', 'polars', 'duckdb'} & set(sys.modules)) or 0)"
    )
    (world.root / ".env").write_bytes(f"\ufeffFILL_WORKDIR={world.work.root}\r\n".encode())
    done = subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert ("complete" if arguments == ["status"] else "Usage") in done.stdout


def test_progress_off_a_terminal_is_plain_lines_with_a_rate_and_an_eta(capsys):
    from fill_assets.reporter import Reporter

    with Reporter().progress("read", 4000, "keys") as advance:
        bar = advance.__self__
        bar.start_t = bar.last_print_t = bar.start_t - 20
        advance(1000)
    first, *_ = capsys.readouterr().err.split("\n")
    assert first.startswith("read: 1.00k/4.00k keys (25%), ")
    assert "keys/s, ETA 01:0" in first
    assert "\r" not in first
