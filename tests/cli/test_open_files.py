"""The system's limit on open files, which is 256 on macOS."""

import errno
import os
import resource
import subprocess
import sys
import time
from pathlib import Path
from unittest.mock import patch

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from fill_assets.comments.read.chunks import chunks_of
from fill_assets.storage.descriptors import connections_allowed
from tests.cli.test_mishaps import PROGRAM
from tests.support.comments import key, source
from tests.support.http_server import Server

LIMIT = "import resource; resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))"
LEAVE_FREE = """
import os, fill_assets.cli.launch as launch
honest = launch.Launcher._launch
def crowded(*arguments, **named):
    for _ in range(256 - len(os.listdir("/dev/fd")) - {}):
        os.open(os.devnull, os.O_RDONLY)
    return honest(*arguments, **named)
launch.Launcher._launch = crowded
"""


class SlowArchive(Server):
    """It answers late, so that every request has a connection of its own."""

    def answer(self, request):
        time.sleep(0.5)
        return 200, source(Path(request.path).stem), {"ETag": '"x"', "Last-Modified": "Mon, 01 Jan 2024 00:00:00 GMT"}


@pytest.fixture
def read(world, cli):
    """Read a chunk of each agency, all at once, in a process that cannot raise its limit."""

    def run(agencies, prelude=""):
        world.publish({key(n, agency): b"" for n in range(300) for agency in agencies})
        assert cli("plan", "--workdir", world.work.root)[0] == 0
        arguments = ["read", "--workdir", world.work.root, "--archive", "s3://slow", "--min-free-gb", "0"]
        command = [sys.executable, "-c", "\n".join([LIMIT, prelude, PROGRAM]), *arguments]
        return subprocess.run(command, capture_output=True, text=True, timeout=120)

    with SlowArchive() as server:
        os.environ["FILL_ARCHIVE_ENDPOINT"] = server.url
        yield run


@pytest.mark.system
def test_read_works_within_256_open_files(world, read):
    done = read(["A", "B"])
    assert done.returncode == 0, done.stderr
    assert [pq.read_metadata(chunk.part).num_rows for chunk in chunks_of(world.work)] == [300, 300]


@pytest.mark.system
@pytest.mark.parametrize("free", [0, 40], ids=["for Dagster's database", "for the connections"])
def test_a_read_that_runs_out_of_descriptors_says_so(read, free):
    done = read(["A"], LEAVE_FREE.format(free))
    blames = [word for word in ("Traceback", "Dagster", "GET") if word in done.stderr]
    assert (done.returncode, "ulimit -n" in done.stderr, blames) == (3, True, []), done.stderr


def test_a_low_soft_limit_is_raised_for_the_connections():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    try:
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
        assert (connections_allowed(256), resource.getrlimit(resource.RLIMIT_NOFILE)) == (256, (1024, limits[1]))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@pytest.mark.parametrize(("module", "opener"), [(pa, "OSFile"), (pq, "ParquetFile")])
@pytest.mark.system
def test_a_write_that_runs_out_of_descriptors_blames_no_file_and_resumes(world, cli, module, opener):
    world.orders([(1,)]).prepare(set="channel = 'web'")
    with patch.object(module, opener, side_effect=OSError(errno.EMFILE, "Too many open files")):
        code, output = cli("write", "--workdir", world.work.root)
    assert (code, "ulimit -n" in output) == (3, True), output
    assert (cli("write", "--workdir", world.work.root)[0], world.column("channel")) == (0, ["web"])
