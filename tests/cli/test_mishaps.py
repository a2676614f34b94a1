"""What goes wrong on a real machine ends in one message, with no traceback and no secret."""

import errno
import os
import subprocess
import sys
from unittest.mock import patch

import pytest

from tests.support.rest_catalog import TOKEN

PROGRAM = "import sys; from fill_assets.cli.main import main; sys.exit(main(sys.argv[1:]))"


@pytest.mark.parametrize("command", ["prepare", "write", "report"])
def test_a_full_disk(world, cli, command):
    world.standard(files=1).prepare()
    with patch.object(os, "fsync", side_effect=OSError(errno.ENOSPC, "No space left on device")):
        code, output = cli(command, "--workdir", world.work.root)
    assert (code, "free space" in output, world.rows()) == (3, True, world.before), output


@pytest.mark.system
def test_no_room_for_dagsters_own_database(world):
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (2048, 2048))"
    arguments = ["prepare", "--workdir", world.standard(files=1).work.root]
    done = subprocess.run([sys.executable, "-Bc", f"{limit}; {PROGRAM}", *arguments], capture_output=True, text=True)
    assert (done.returncode, "Traceback" in done.stderr, "disk" in done.stderr) == (1, False, True), done.stderr


def test_a_damaged_dagster_database_says_how_to_start_a_new_one(world, cli):
    assert cli("prepare", "--workdir", world.standard(files=1).work.root)[0] == 0
    (world.work.dagster_home / "history" / "runs.db").write_bytes(b"not a database" * 999)
    code, output = cli("write", "--workdir", world.work.root)
    assert (code, f"delete {world.work.dagster_home}" in output) == (1, True), output


def test_a_catalog_that_names_another_file_io(rest):
    rest.front.vend = lambda: {"py-io-impl": "pyiceberg.io.fsspec.FsspecFileIO"}
    rest.standard(files=1).prepare()
    rest.write()
    assert (rest.sweep(), rest.rows()) == ({}, rest.after())


def test_ctrl_c_during_the_imports():
    interrupt = "sys.addaudithook(lambda _, names: 'typer' in names[:1] and os.kill(os.getpid(), 2))"
    done = subprocess.run(
        [sys.executable, "-c", f"import os, sys; {interrupt}; {PROGRAM}", "status"], capture_output=True, text=True
    )
    assert (done.returncode, done.stderr) == (3, "Stopped: Interrupted before anything was done.\n")


@pytest.mark.parametrize("token", [f"{TOKEN}\n", f"{TOKEN}\r\nsecond-line-of-it"])
@pytest.mark.system
def test_a_token_with_a_line_break_is_never_printed(rest, cli, token):
    rest.standard(files=1)
    os.environ |= {
        "FILL_CATALOG": "named",
        "PYICEBERG_CATALOG__NAMED__URI": rest.front.url,
        "PYICEBERG_CATALOG__NAMED__TOKEN": token,
    }
    code, output = cli("prepare", "--workdir", rest.work.root)
    assert (code, TOKEN in output, "second-line" in output) == (int("second" in token), False, False), output


def test_a_token_in_a_configuration_with_a_typo_is_never_printed(tmp_path):
    (tmp_path / ".pyiceberg.yaml").write_text(f"catalog:\n  mine:\n    uri: x\n     token: {TOKEN}\n")
    arguments = ["prepare", "--workdir", "w", "--catalog", "mine"]
    done = subprocess.run([sys.executable, "-c", PROGRAM, *arguments], capture_output=True, text=True)
    assert (done.returncode, TOKEN in done.stderr, "not valid YAML at line 4" in done.stderr) == (1, False, True)
