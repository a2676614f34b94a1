"""`--scheduler`, on a Dask cluster of separate processes, one of which is killed in mid-task."""

import os
import signal
from pathlib import Path

import pytest
from distributed import Client, LocalCluster

from fill_assets.comments.read import chunks
from fill_assets.engine.build.sink import Sink
from resources.archive import Archive
from tests.support import comments


@pytest.fixture
def cluster(world, tmp_path):
    """The first task to reach `step` in any worker kills that worker; the marker says that it happened."""
    marker = tmp_path / "a-worker-died"
    options = {"host": "127.0.0.1", "dashboard_address": None, "local_directory": str(tmp_path / "dask")}
    options["scheduler_kwargs"] = {"dashboard_address": "127.0.0.1:0"}
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, **options) as local,
        Client(local, set_as_default=False) as client,
    ):

        def arm(owner, step):
            def install():
                honest = getattr(owner, step)

                def fatal(*arguments):
                    result = honest(*arguments)
                    try:
                        Path(marker).touch(exist_ok=False)
                    except FileExistsError:
                        return result
                    return os.kill(os.getpid(), signal.SIGKILL)

                setattr(owner, step, fatal)

            marker.unlink(missing_ok=True)
            client.wait_for_workers(2)
            client.run(install)
            return marker

        yield local.scheduler_address, arm


def test_a_killed_worker_loses_nothing_in_a_read_or_a_build(world, cluster, cli, monkeypatch):
    address, arm = cluster
    monkeypatch.setattr(chunks, "CHUNK_KEYS", 10)
    for chunk in chunks.chunks_of(world.standard().work):
        chunk.part.unlink()

    died = arm(Archive, "fetch")
    code, output = cli("read", "--workdir", world.work.root, "--scheduler", address)
    assert (code, died.exists()) == (0, True), output

    stored = world.stored()
    world.prepare()
    died = arm(Sink, "put")
    code, output = cli("write", "--workdir", world.work.root, "--batch-bytes", 1, "--scheduler", address)
    assert (code, died.exists()) == (0, True), output
    assert (world.rows(), len(world.commits())) == (world.after(), 3)
    assert len(set(world.sweep()) - stored) == 1, "the dead worker's file is left for sweep"

    world.expire()
    world.undo(1)
    assert comments.standard_row(1, 0) in world.rows(), "the pre-images came back from the workers"
