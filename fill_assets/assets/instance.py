"""Closes the runs whose process was killed."""

import os
import socket

import dagster as dg
import psutil

_PROCESS = "fill-comment-fields/process"
_OPEN = [dg.DagsterRunStatus.NOT_STARTED, dg.DagsterRunStatus.STARTED, dg.DagsterRunStatus.CANCELING]


def process_tags(run_id: str) -> dict[str, str]:
    """They name the run, since a run that is launched again inherits its tags."""
    return {_PROCESS: f"{socket.gethostname()} {os.getpid()} {run_id}"}


def fail_dead_runs(instance: dg.DagsterInstance) -> None:
    """A process that was killed leaves its run open, which would show as at work and hold the commits' pool."""
    for run in instance.get_runs(dg.RunsFilter(statuses=_OPEN)):
        match run.tags.get(_PROCESS, "").split(" "):
            case [host, pid, run.run_id]:
                pass
            case [host, pid] if run.parent_run_id is None:  # As the first release wrote it.
                pass
            case _:
                continue
        if host == socket.gethostname() and _is_dead(int(pid)):
            instance.report_run_failed(run, "The run's process was killed. Nothing is lost; launch it again.")


def _is_dead(pid: int) -> bool:
    try:
        return bool(psutil.Process(pid).status() == psutil.STATUS_ZOMBIE)
    except psutil.NoSuchProcess:
        return True
