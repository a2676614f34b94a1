"""Closes the runs whose process was killed."""

import os
import socket
from datetime import UTC, datetime, timedelta
from pathlib import Path

import dagster as dg
import psutil

_PROCESS = "fill-comment-fields/process"
_STARTED = [dg.DagsterRunStatus.STARTING, dg.DagsterRunStatus.STARTED, dg.DagsterRunStatus.CANCELING]
_TIME_TO_START = timedelta(minutes=3)


def process_tags(run_id: str) -> dict[str, str]:
    """They name the run, since a run that is launched again inherits its tags."""
    return {_PROCESS: f"{socket.gethostname()} {os.getpid()} {run_id}"}


def fail_dead_runs(instance: dg.DagsterInstance, own_home: Path) -> None:
    """A process that was killed leaves its run open, which would show as at work and hold the commits' pool.

    In the work directory's own instance, every run names its process in its first step. One that has not done so
    in time was killed while starting.
    """
    is_own = Path(instance.root_directory).resolve() == own_home
    for record in instance.get_run_records(dg.RunsFilter(statuses=[dg.DagsterRunStatus.NOT_STARTED, *_STARTED])):
        run = record.dagster_run
        match run.tags.get(_PROCESS, "").split(" "):
            case [host, pid, run.run_id]:
                is_dead = host == socket.gethostname() and _is_dead(int(pid))
            case _:
                is_late = datetime.now(UTC) - record.update_timestamp > _TIME_TO_START
                is_dead = is_own and is_late and run.status in _STARTED
        if is_dead:
            instance.report_run_failed(run, "The run's process was killed. Nothing is lost; launch it again.")


def _is_dead(pid: int) -> bool:
    try:
        return bool(psutil.Process(pid).status() == psutil.STATUS_ZOMBIE)
    except psutil.NoSuchProcess:
        return True
