"""Runs the Dagster jobs in this process, recording them in the work directory's Dagster instance."""

import sqlite3
import uuid
from collections.abc import Iterator
from types import TracebackType
from typing import Any

import dagster as dg
from dagster._core.instance.ref import InstanceRef
from filelock import FileLock
from sqlalchemy.exc import DatabaseError

from fill_assets import plugin, request
from fill_assets.assets.graph import JOBS
from fill_assets.assets.instance import fail_dead_runs, process_tags
from fill_assets.assets.step import Stopped
from fill_assets.cli.dagster_home import dagster_home
from fill_assets.definitions import build_definitions
from fill_assets.errors import FillError, Refused, first_line, is_disk_full, out_of_descriptors
from fill_assets.settings import Settings
from fill_assets.storage import descriptors

_OPTIONS: dict[str, type[request.Options]] = {
    "prepare": request.PrepareOptions,
    "write": request.WriteOptions,
    "run": request.RunOptions,
    "preview": request.PreviewOptions,
    "settle": request.ReconcileOptions,
    "undo": request.UndoOptions,
    "audit": request.AuditOptions,
}
"""For each command of a fill. The others are the archive's."""
_NOT_PASSED = {dg.AssetCheckSeverity.WARN: "warning", dg.AssetCheckSeverity.ERROR: "FAILED"}
_DATABASE_ERRORS = (sqlite3.DatabaseError, DatabaseError)
_OUTPUT_STAYS_ON_THE_TERMINAL = {
    "compute_logs": {"module": "dagster._core.storage.noop_compute_log_manager", "class": "NoOpComputeLogManager"}
}


class Launcher:
    """A launch raises the operator's error that its job ended with."""

    def __init__(self, settings: Settings, as_json: bool = False) -> None:
        self.work = settings.work()
        self._settings, self._as_json = settings, as_json
        home = dagster_home(self.work)
        reference = InstanceRef.from_dir(str(home), overrides=_OUTPUT_STAYS_ON_THE_TERMINAL)
        try:
            with FileLock(home / ".setup.lock"):  # Shards may start together, and SQLite's tables are made once.
                self.instance = dg.DagsterInstance.from_ref(reference)
        except _DATABASE_ERRORS as error:
            if is_disk_full(error):
                raise
            raise self._unusable(error) from None

    def __enter__(self) -> "Launcher":
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None) -> None:
        self.instance.dispose()
        if isinstance(error, _DATABASE_ERRORS) and not is_disk_full(error):
            raise self._unusable(error) from None

    def _unusable(self, error: BaseException) -> FillError:
        if descriptors.are_used_up():
            return out_of_descriptors()
        return Refused(
            f"Dagster's run history cannot be used ({first_line(error)}). If the disk is not full, delete "
            f"{self.work.dagster_home} to start a new one: it is only a view, and the fill loses nothing."
        )

    def command(self, name: str, given: dict[str, Any], **more_config: Any) -> None:
        """The options are checked here too, since Dagster stores a run's config before any step sees it."""
        if (model := _OPTIONS.get(name)) is None:
            from fill_assets.cli.archive_launch import run_of

            self._launch(name, *run_of(name, given, self.work, self.instance), archive=True)
            return
        takes_a_request = issubclass(model, request.PrepareOptions)
        asked, options = request.request_and(model, given) if takes_a_request else (None, model.of(given))
        config = options.as_config() | more_config
        if isinstance(options, request.CommitOptions):
            config["audit"] = options.audit  # In the UI it is on by default.
        if isinstance(options, request.UndoOptions) and options.expected_snapshot is not None:
            config["expected_snapshot"] = str(options.expected_snapshot)
        if asked:
            config |= asked.as_config()
        from_the_archive = asked is not None and plugin.is_for(asked)
        if from_the_archive and name == "prepare":
            config.setdefault("reads", request.PARTS)  # Unlike the job, the command never reads the archive.
        self._launch(name, config, {}, from_the_archive or plugin.is_used_in(self._settings))

    def check_results(self) -> Iterator[dict[str, object]]:
        """Every check result in the instance, oldest first."""
        for run in reversed(self.instance.get_runs()):
            for entry in self.instance.all_logs(run.run_id, dg.DagsterEventType.ASSET_CHECK_EVALUATION):
                check = entry.get_dagster_event().asset_check_evaluation_data
                yield {
                    "asset": check.asset_key.to_user_string(),
                    "partition": check.partition,
                    "check": check.check_name,
                    "result": "passed" if check.passed else _NOT_PASSED[check.severity],
                    "found": check.metadata["found"].value,
                }

    def _launch(self, command: str, config: dict[str, Any], tags: dict[str, str], archive: bool) -> None:
        """With `archive`, the run is recorded in the graph of the comments fill, as `ui` will show it."""
        job, op = JOBS[command]
        request.require_no_secret(v for name, v in config.items() if isinstance(v, str) and name != "database")
        run_config = {
            "ops": {op: {"config": config}} if config else {},
            "resources": {"reporter": {"config": {"as_json": self._as_json}}},
            "loggers": {"console": {"config": {"log_level": "CRITICAL"}}},
        }
        fail_dead_runs(self.instance, self.work.dagster_home)
        run_id = str(uuid.uuid4())
        tags = tags | process_tags(run_id)
        try:
            job_def = build_definitions(self._settings, archive=archive).resolve_job_def(job)
            job_def.execute_in_process(run_config, self.instance, tags=tags, run_id=run_id)
        except Stopped as stopped:
            raise stopped.error from None
        except dg.DagsterExecutionInterruptedError:
            raise KeyboardInterrupt from None
