"""Closes the runs of commands that were killed."""

import os
import socket

import dagster as dg
import psutil

_PROCESS = "fill-comment-fields/process"


def process_tags() -> dict[str, str]:
    return {_PROCESS: f"{socket.gethostname()} {os.getpid()}"}


def fail_dead_runs(instance: dg.DagsterInstance) -> None:
    """A command that was killed leaves its run open, which would show as at work and hold the commits' pool."""
    for run in instance.get_runs(
        dg.RunsFilter(statuses=[dg.DagsterRunStatus.STARTED, dg.DagsterRunStatus.NOT_STARTED])
    ):
        host, _, pid = run.tags.get(_PROCESS, "").rpartition(" ")
        if host == socket.gethostname() and run.parent_run_id is None and not psutil.pid_exists(int(pid)):
            instance.report_run_failed(run, "The command was killed. Nothing is lost; run it again.")
