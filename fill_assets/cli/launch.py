"""Runs the Dagster jobs in this process, recording them in the work directory's Dagster instance."""

import sqlite3
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from types import TracebackType
from typing import Any

import dagster as dg
import msgspec
from dagster._core.instance.ref import InstanceRef
from filelock import FileLock
from sqlalchemy.exc import DatabaseError

from fill_assets.app.stated import Stated
from fill_assets.assets.graph import CHUNKS, PROFILES, SCOPES, Graph
from fill_assets.assets.instance import fail_dead_runs, process_tags
from fill_assets.assets.step import Stopped
from fill_assets.cli.dagster_home import dagster_home
from fill_assets.comments.read.chunks import chunks_of, require_shape, shape_to_plan
from fill_assets.comments.read.reader import shard_of
from fill_assets.comments.record.profile import load_profile
from fill_assets.comments.record.shapes import require_known
from fill_assets.comments.review import uses_the_archive
from fill_assets.comments.stage.copies import PARTS
from fill_assets.definitions import build_definitions
from fill_assets.errors import Refused, first_line
from fill_assets.secrecy import require_none
from fill_assets.settings import Settings
from fill_assets.state.spec import as_segment

_GRAPH = Graph()
_OF_THE_ARCHIVE = ("plan", "read", "stage", "attributes")
_NOT_PASSED = {dg.AssetCheckSeverity.WARN: "warning", dg.AssetCheckSeverity.ERROR: "FAILED"}
_DATABASE_ERRORS = (sqlite3.DatabaseError, DatabaseError)
_OUTPUT_STAYS_ON_THE_TERMINAL = {
    "compute_logs": {"module": "dagster._core.storage.noop_compute_log_manager", "class": "NoOpComputeLogManager"}
}


class Launcher:
    """One method per command. Each raises the operator's error that its job ended with."""

    def __init__(self, settings: Settings) -> None:
        self.work = settings.work()
        self._settings = settings
        home = dagster_home(self.work)
        with (
            self._history(),
            FileLock(home / ".setup.lock"),
        ):  # Shards may start together, and SQLite's tables are made once.
            self._instance = dg.DagsterInstance.from_ref(
                InstanceRef.from_dir(str(home), overrides=_OUTPUT_STAYS_ON_THE_TERMINAL)
            )

    def __enter__(self) -> "Launcher":
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None) -> None:
        self._instance.dispose()
        if isinstance(error, _DATABASE_ERRORS):
            with self._history():
                raise error

    @contextmanager
    def _history(self) -> Iterator[None]:
        try:
            yield
        except _DATABASE_ERRORS as error:
            raise Refused(
                f"Dagster's run history cannot be used ({first_line(error)}). If the disk is not full, delete "
                f"{self.work.dagster_home} to start a new one: it is only a view, and the fill loses nothing."
            ) from None

    def plan(self, shape: str | None, **config: Any) -> None:
        shape = shape_to_plan(self.work) if shape is None else shape
        self._launch("plan", "manifest_chunks", config, {"dagster/partition": require_known(shape)})

    def read(self, shard: int = 0, shards: int = 1, **config: Any) -> None:
        shape = require_shape(self.work)
        chunks = chunks_of(self.work, shape)
        _GRAPH.add_partitions(self._instance, CHUNKS, (chunk.name for chunk in chunks))
        own = shard_of(chunks, shard, shards)
        keys = [chunk.name for chunk in [chunk for chunk in own if not chunk.part.exists()] or own or chunks]
        config |= {"shard": shard, "shards": shards, "shape": shape}
        self._launch("read", "read_parts", config, _GRAPH.covering(self._instance, CHUNKS, keys))

    def stage(self, out: str | None, profile: str) -> None:
        key = as_segment(load_profile(profile, self.work.profiles).name)
        self._launch(
            "stage", "staged_reads", {"out": out, "profile": profile}, _GRAPH.covering(self._instance, PROFILES, [key])
        )

    def prepare(self, **config: Any) -> None:
        tags = _GRAPH.covering(self._instance, SCOPES, [Stated.of(config).scope.key])
        self._launch("prepare", "fill", config | {"reads": config.get("reads") or PARTS}, tags)

    def write(self, **config: Any) -> None:
        self._launch("commit_every_batch", "commit_batches", config | {"audit": False})

    def run(self, shape: str | None = None, **config: Any) -> None:
        shape = None if shape is None else require_known(shape)
        self._launch("prepare_and_commit", "fill_table", config | {"shape": shape, "audit": False})

    def preview(self, **config: Any) -> None:
        self._launch("preview", "preview_fill", config)

    def settle(self, **config: Any) -> None:
        self._launch("settle", "settle_batches", config)

    def undo(self, batch: int | None, expected_snapshot: int | None, prepare: str | None, **how: Any) -> None:
        expected = None if expected_snapshot is None else str(expected_snapshot)
        self._launch("undo", "undo_batch", {"batch": batch, "expected_snapshot": expected, "prepare": prepare, **how})

    def audit(self, prepare: str | None, fill: str | None = None, **config: Any) -> None:
        self._launch("audit", "audit_batches", {"prepare": prepare, "fill": fill, **config})

    def attributes(self, exclusions: str | None) -> None:
        self._launch(
            "attributes",
            "comment_attributes",
            {"exclusions": exclusions},
            {"dagster/partition": require_shape(self.work)},
        )

    def check_results(self) -> Iterator[dict[str, object]]:
        """Every check result in the instance, oldest first."""
        for run in reversed(self._instance.get_runs()):
            for entry in self._instance.all_logs(run.run_id, dg.DagsterEventType.ASSET_CHECK_EVALUATION):
                check = entry.get_dagster_event().asset_check_evaluation_data
                yield {
                    "asset": check.asset_key.to_user_string(),
                    "partition": check.partition,
                    "check": check.check_name,
                    "result": "passed" if check.passed else _NOT_PASSED[check.severity],
                    "found": check.metadata["found"].value,
                }

    def _launch(self, job: str, op: str, config: dict[str, Any], tags: dict[str, str] | None = None) -> None:
        stated = msgspec.to_builtins({name: value for name, value in config.items() if value is not None})
        for value in stated.values():  # Dagster stores the config before any step sees it.
            require_none(map(str, value if isinstance(value, list | tuple) else [value]))
        run_config = {
            "ops": {op: {"config": stated}} if stated else {},
            "loggers": {"console": {"config": {"log_level": "CRITICAL"}}},
        }
        fail_dead_runs(self._instance)
        run_id = str(uuid.uuid4())
        tags = (tags or {}) | process_tags(run_id)
        archive = job in _OF_THE_ARCHIVE or uses_the_archive(self._settings)  # As `ui` will show it.
        try:
            job_def = build_definitions(self._settings, archive=archive).resolve_job_def(job)
            job_def.execute_in_process(run_config, self._instance, tags=tags, run_id=run_id)
        except Stopped as stopped:
            raise stopped.error from None
        except dg.DagsterExecutionInterruptedError:
            raise KeyboardInterrupt from None
