"""Runs the Dagster jobs in this process, recording them in the work directory's Dagster instance."""

import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import TracebackType
from typing import Any

import dagster as dg
from dagster._core.instance.ref import InstanceRef
from filelock import FileLock
from sqlalchemy.exc import DatabaseError

from fill_assets.assets import graph, partitions
from fill_assets.assets.write import WriteConfig
from fill_assets.cli.dagster_home import dagster_home
from fill_assets.comments.read.chunks import DamagedPart, chunks_of, require_shape
from fill_assets.comments.read.reader import shard_of
from fill_assets.comments.record.profile import load_profile
from fill_assets.comments.record.scope import Scope, as_segment
from fill_assets.comments.record.shapes import require_known
from fill_assets.comments.stage.staging import READS
from fill_assets.definitions import build_definitions
from fill_assets.engine.verdict import CheckFailed
from fill_assets.engine.write.hold import Stale
from resources.errors import Refused, first_line
from resources.reporter import Reporter
from resources.settings import Settings

_MOST_PREPARES = 3
_DATABASE_ERRORS = (sqlite3.DatabaseError, DatabaseError)
_OUTPUT_STAYS_ON_THE_TERMINAL = {
    "compute_logs": {"module": "dagster._core.storage.noop_compute_log_manager", "class": "NoOpComputeLogManager"}
}


class Launcher:
    """One method per command. Each raises the operator's error that its job ended with."""

    def __init__(self, settings: Settings) -> None:
        self.work = settings.work()
        self._definitions = build_definitions(settings)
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

    def plan(self, shape: str, **config: Any) -> None:
        self._launch("plan", "manifest_chunks", config, graph.BY_SHAPE, [require_known(shape)])

    def read(self, shard: int = 0, shards: int = 1, **config: Any) -> None:
        shape = require_shape(self.work)
        chunks = chunks_of(self.work, shape)
        graph.add_partitions(self._instance, graph.BY_CHUNK, (chunk.name for chunk in chunks))
        own = shard_of(chunks, shard, shards)
        keys = [chunk.name for chunk in [chunk for chunk in own if not chunk.part.exists()] or own or chunks]
        self._launch(
            "read", "read_parts", {"shard": shard, "shards": shards, "shape": shape, **config}, graph.BY_CHUNK, keys
        )

    def stage(self, out: str | None, profile: str) -> None:
        key = as_segment(load_profile(profile, self.work.profiles).name)
        self._launch("stage", "staged_reads", {"out": out, "profile": profile}, graph.BY_PROFILE, [key])

    def prepare(self, scope: Scope, **config: Any) -> None:
        self._launch("prepare", "fill", config, graph.BY_SCOPE, [scope.key])

    def write(self, **stated: Any) -> None:
        config = WriteConfig(**stated)
        try:
            left = partitions.batch_keys_left(self.work, config.as_options().batch_bytes)
        except Refused:  # The job refuses too, once it has settled and cleared what would block the next prepare.
            left = []
        partitions.set_batches(self._instance, self.work, left)
        if not (keys := left if config.build_only else left[: config.max_batches]):
            self._launch("settle", "settle_batches", stated)
        else:
            self._launch("write", "batch_commits", {**stated, "every_batch": True}, graph.BY_BATCH, keys)

    def undo(self, batch: int, expected_snapshot: int, prepare: str | None) -> None:
        config = {"batch": batch, "expected_snapshot": str(expected_snapshot), "prepare": prepare}
        self._launch("undo", "undo_batch", config)

    def audit(self, prepare: str | None) -> None:
        self._launch("audit", "audit_batches", {"prepare": prepare})

    def attributes(self, exclusions: str | None) -> None:
        config = {"exclusions": exclusions}
        self._launch("attributes", "comment_attributes", config, graph.BY_SHAPE, [require_shape(self.work)])

    def check_results(self) -> Iterator[dict[str, object]]:
        """Every check result in the instance, oldest first."""
        for run in reversed(self._instance.get_runs()):
            for entry in self._instance.all_logs(run.run_id, dg.DagsterEventType.ASSET_CHECK_EVALUATION):
                check = entry.get_dagster_event().asset_check_evaluation_data
                yield {
                    "asset": check.asset_key.to_user_string(),
                    "partition": check.partition,
                    "check": check.check_name,
                    "result": "passed" if check.passed else "FAILED",
                    "found": check.metadata["found"].value,
                }

    def run(self, manifest: str | None, shape: str, profile: str, scope: Scope, **write: Any) -> None:
        narrowed = {scope.kind: scope.value} if scope.value else {}
        self.plan(shape, manifest=manifest, **narrowed)
        self.read()
        try:
            self.stage(None, profile)
        except DamagedPart as error:
            Reporter().say(str(error))
            self.read()
            self.stage(None, profile)
        reads = self.work.staged(as_segment(load_profile(profile, self.work.profiles).name)) / READS
        for prepares_left in reversed(range(_MOST_PREPARES)):
            try:
                self.prepare(scope, reads=str(reads), profile=profile)
                self.write(**write)
                return
            except (Stale, CheckFailed) as error:
                overtaken = isinstance(error, Stale) or error.verdict.name == "snapshot_usable"
                if not (overtaken and prepares_left):
                    raise
                Reporter().say("Other writers changed the table's files. Preparing again.")

    def _launch(
        self,
        job: str,
        op: str,
        config: dict[str, Any],
        by: dg.PartitionsDefinition[Any] | None = None,
        keys: Sequence[str] = (),
    ) -> None:
        """Run a job over the smallest range of partitions that covers `keys`."""
        tags = graph.covering(self._instance, by, keys) if isinstance(by, dg.DynamicPartitionsDefinition) else {}
        stated = {name: value for name, value in config.items() if value is not None}
        run_config = {
            "ops": {op: {"config": stated}} if stated else {},
            "loggers": {"console": {"config": {"log_level": "CRITICAL"}}},
        }
        try:
            self._definitions.resolve_job_def(job).execute_in_process(
                run_config, self._instance, keys[0] if len(keys) == 1 else None, tags=tags if len(keys) > 1 else {}
            )
        except graph.Stopped as stopped:
            raise stopped.error from None
        except dg.DagsterResourceFunctionError as error:
            if isinstance(error.user_exception, graph.Stopped):
                raise error.user_exception.error from None
            raise
        except dg.DagsterExecutionInterruptedError:
            raise KeyboardInterrupt from None
