"""A Dask scheduler or its last worker is killed in mid-task. Both are real processes, on loopback."""

import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from unittest.mock import patch

import pytest
from distributed import Client

from fill_assets import executor
from fill_assets.engine.undo import batch_undo
from fill_assets.errors import Unfinished
from tests.cli.test_mishaps import PROGRAM
from tests.support.http_server import free_port
from tests.support.minio import REPOSITORY

# Dask's profiler can deadlock Python 3.11: https://github.com/python/cpython/issues/106883
NO_PROFILER = {"DASK_DISTRIBUTED__WORKER__PROFILE__ENABLED": "False"}


class Dask:
    def __init__(self, stack, folder):
        self._port, self._stack, self._folder = free_port(), stack, folder
        self.address = f"tcp://127.0.0.1:{self._port}"
        self._start_all()

    def _start_all(self):
        self.scheduler = self._start("scheduler", "--port", self._port)
        self.worker = self.add_worker()
        self.client = self._stack.enter_context(Client(self.address, timeout=120, set_as_default=False))
        self.client.wait_for_workers(1, timeout=120)

    def stop(self):
        for process in (self.scheduler, self.worker):
            process.kill()
            process.wait()

    def restart(self):
        self.stop()
        self._start_all()

    def add_worker(self):
        return self._start("worker", self.address, "--no-nanny", "--nthreads", 1, "--local-directory", self._folder)

    def _start(self, role, *flags):
        local = ("--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0")
        command = [sys.executable, "-m", f"distributed.cli.dask_{role}", *map(str, flags), *local]
        process = subprocess.Popen(command, cwd=REPOSITORY, env=os.environ | NO_PROFILER, stderr=subprocess.DEVNULL)
        self._stack.enter_context(process)
        self._stack.callback(process.kill)
        return process

    def signal_at(self, module, owner, step, victim, number):
        """The worker signals the victim when it reaches this step, and gets no further."""
        pid = getattr(self, victim).pid

        def install():
            def fatal(*_):
                os.kill(pid, number)
                time.sleep(600)

            setattr(getattr(__import__(module, fromlist=[owner]), owner), step, fatal)

        self.client.run(install)
        self.client.close()


@pytest.fixture
def new_cluster(tmp_path):
    with ExitStack() as stack:
        yield lambda: Dask(stack, tmp_path / "dask")


def hurried(*arguments):
    """The command in a process of its own, whose end and whose whole output are judged."""
    program = f"from fill_assets import executor; executor.PATIENCE_SECONDS = 8; {PROGRAM}"
    command = [sys.executable, "-c", program, *map(str, arguments)]
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=120)
    return done.returncode, done.stdout


@pytest.mark.parametrize(("victim", "cause"), [("scheduler", "no longer answers"), ("worker", "has had no worker")])
def test_a_write_stops_with_the_cause_and_the_same_command_resumes(world, new_cluster, cli, victim, cause):
    world.orders([(1,)], [(2,)]).prepare(set="channel = 'web'")
    cluster = new_cluster()
    write = ("write", "--workdir", world.work.root, "--batch-bytes", 1, "--scheduler", cluster.address)
    cluster.signal_at("fill_assets.engine.build.sink", "Sink", "put", victim, signal.SIGKILL)
    code, output = hurried(*write)
    assert (code, cause in output, "Traceback" in output) == (3, True, False), output
    assert (world.column("channel"), world.journal.lines()) == ([None] * 2, [])

    cluster.restart()
    code, output = cli(*write)
    assert (code, world.column("channel")) == (0, ["web"] * 2), output


def test_an_undo_that_loses_its_cluster_resumes_without_one(world, new_cluster, cli):
    world.orders([(1,)], [(2,)]).prepare(set="channel = 'web'", name="web")
    cluster = new_cluster()
    world.write(scheduler=cluster.address, batch_bytes=1)
    cluster.signal_at("fill_assets.engine.build.sink", "Sink", "put", "scheduler", signal.SIGKILL)
    undo = ("undo", "--workdir", world.work.root, "--fill", "web")
    code, output = cli(*undo, "--scheduler", cluster.address)
    assert (code, "no longer answers" in output, world.states()) == (3, True, ["verified"] * 2), output

    code, output = cli(*undo)
    assert (code, world.column("channel")) == (0, [None] * 2), output


def test_an_undo_that_stops_before_its_commit_deletes_what_the_workers_wrote(world, new_cluster):
    world.orders([(1,)]).prepare(set="channel = 'web'")
    world.write()
    stored = world.stored()
    with patch.object(batch_undo, "propose", side_effect=Unfinished("Lost.")), pytest.raises(Unfinished, match="Lost"):
        world.undo(0, scheduler=new_cluster().address)
    assert world.stored() == stored


def test_a_cluster_that_is_still_down_leaves_the_command_unfinished(new_cluster, monkeypatch):
    cluster = new_cluster()
    cluster.client.close()
    cluster.stop()
    monkeypatch.setattr(executor, "PATIENCE_SECONDS", 2)
    with pytest.raises(Unfinished, match="No Dask workers answer"), executor.running(scheduler=cluster.address):
        pass


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGSTOP])
def test_a_scheduler_that_is_shut_down_or_silent_ends_this_task_and_the_next(new_cluster, monkeypatch, caplog, number):
    cluster = new_cluster()
    cluster.client.close()
    monkeypatch.setattr(executor, "PATIENCE_SECONDS", 2)

    def fatal(pid=cluster.scheduler.pid):
        os.kill(pid, number)
        time.sleep(600)

    with executor.running(scheduler=cluster.address):
        for task in (fatal, os.getpid):
            with pytest.raises(Unfinished, match="Dask"):
                executor.current().call(task)
    assert "Traceback" not in caplog.text


def test_a_worker_that_comes_back_in_time_is_no_fault(new_cluster):
    cluster = new_cluster()
    with executor.running(scheduler=cluster.address), ThreadPoolExecutor(1) as thread:
        cluster.worker.kill()
        answer = thread.submit(executor.current().call, os.getpid)
        time.sleep(3)  # The watchdog looks every two seconds.
        successor = cluster.add_worker()
        assert answer.result() == successor.pid
