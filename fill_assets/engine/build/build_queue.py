"""Builds files ahead of their batches' commits, here or on a cluster, so that no core waits for a batch to end."""

import tempfile
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from pathlib import Path
from types import TracebackType

from fill_assets import executor
from fill_assets.engine.build.batch_builder import BatchBuilder, Job, Site, build_file
from fill_assets.engine.build.file_changes import FileChanges
from fill_assets.engine.build.sink import Stopped, Writers, results_of
from fill_assets.engine.prepare.fill_file import FillFile
from fill_assets.errors import is_passing
from fill_assets.reporter import Advance
from fill_assets.state.build import PREIMAGE, Build, Edit

_LOOK_SECONDS = 0.2


class BuildQueue:
    """A block in which each file is a task for one of the writers. With a cluster, the writer waits for a worker.

    If the block ends in a refusal, the files of the builds that nobody has taken are deleted. After any other end,
    their checkpoints hold them for the next write.
    """

    def __init__(self, site: Site, writers: int, advance: Advance, delete: Callable[[list[str]], object]) -> None:
        self._site, self._advance, self._delete = site, advance, delete
        runner = executor.current()
        self._cluster = runner.pool if isinstance(runner, executor.Cluster) else None
        self._writers = Writers(self._cluster.width + 1 if self._cluster else writers)
        self._in_flight = _Allowance(runner.budget.in_flight)
        self._batches: dict[int, tuple[BatchBuilder, list[Future[Edit | None]]]] = {}

    def __enter__(self) -> "BuildQueue":
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None) -> None:
        self._writers.stop.set()
        while True:
            with suppress(KeyboardInterrupt):
                self._writers.pool.shutdown(cancel_futures=True)
                break
        if isinstance(error, Exception) and not is_passing(error):
            self._delete([path for builder, _ in self._batches.values() for path in builder.discard()])

    def add(self, job: Job) -> None:
        builder, has_failed = BatchBuilder(self._site, job), threading.Event()
        begun = self._writers.pool.submit(builder.begin)

        def build(index: int) -> Edit | None:
            begun.result()
            if has_failed.is_set():
                raise Stopped
            try:
                edit = builder.build(index, self._edit)
            except BaseException:
                has_failed.set()
                raise
            self._advance(job.plan.files[index].changes)
            return edit

        tasks = [self._writers.pool.submit(build, index) for index in range(len(job.plan.files))]
        self._batches[job.plan.number] = builder, tasks

    def take(self, number: int) -> tuple[Build, bool]:
        """Wait for a batch's build. Also say whether all its files are of this run."""
        builder, tasks = self._batches[number]
        build = builder.finish(list(filter(None, results_of(tasks))))
        del self._batches[number]
        return build, len(builder.made) == len(build.edits)

    def _edit(self, changes: FileChanges, own: FillFile) -> Edit:
        if self._cluster is None:
            return build_file(changes, self._writers)
        with self._in_flight.taking(own.path.stat().st_size):
            sent = self._cluster.submit(build_on_worker, changes.for_another_fill(), own.path.read_bytes())
            while not wait([sent], _LOOK_SECONDS).done:
                if self._writers.stop.is_set():
                    raise Stopped
        edit: Edit = sent.result()
        return edit


def build_on_worker(changes_in: Callable[[FillFile], FileChanges], fill: bytes) -> Edit:
    """A worker has no work directory, so the file's changes come with the call."""
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "fill.parquet")
        path.write_bytes(fill)
        return build_file(changes_in(FillFile(path, PREIMAGE)), 1)


class _Allowance:
    """Bounds the bytes that threads hold at once. The last one that is let in may go beyond it."""

    def __init__(self, size: int) -> None:
        self._left, self._changed = size, threading.Condition()

    @contextmanager
    def taking(self, size: int) -> Iterator[None]:
        with self._changed:
            self._changed.wait_for(lambda: self._left > 0)
            self._left -= size
        try:
            yield
        finally:
            with self._changed:
                self._left += size
                self._changed.notify_all()
