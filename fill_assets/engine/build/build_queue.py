"""Builds batches ahead of their commits, here or on a cluster, so that no core waits for a batch to end."""

import io
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from fill_assets import executor
from fill_assets.engine.build import batch_builder
from fill_assets.engine.build.batch_builder import Job, build_on_worker
from fill_assets.engine.build.sink import Writers
from fill_assets.engine.prepare.fill_file import FillFile
from fill_assets.reporter import Advance
from fill_assets.state.build import Build
from fill_assets.storage.files import write_bytes

Builders = dict[int, Callable[[], Build]]
"""For each batch, a call that waits for its build."""


@dataclass(frozen=True)
class BuildQueue:
    fill: FillFile
    preimages: Path
    writers: int
    advance: Advance
    discard: Callable[[Build], None]
    """Deletes the files of a finished build that nobody asked for."""

    def building(self, jobs: list[Job]) -> AbstractContextManager[Builders]:
        """Start the jobs on the current executor. Their builds must be asked for in order."""
        runner = executor.current()
        if isinstance(runner, executor.Cluster):
            return nullcontext(_on_cluster(self, jobs, runner))
        return _on_threads(self, jobs)


@contextmanager
def _on_threads(queue: BuildQueue, jobs: list[Job]) -> Iterator[Builders]:
    """A build that nobody has asked for when the block ends is stopped, or else discarded."""
    writers = Writers(queue.writers)
    builders = executor.thread_pool(queue.writers, "builder")
    futures: dict[int, Future[Build]] = {}

    def result(number: int) -> Build:
        build = futures[number].result()
        del futures[number]
        return build

    try:
        for job in jobs:
            futures[job.plan.number] = builders.submit(
                batch_builder.build, job, queue.fill, queue.preimages, writers, queue.advance
            )
        yield {number: partial(result, number) for number in futures}
    finally:
        writers.stop.set()
        while True:
            with suppress(KeyboardInterrupt):
                builders.shutdown(cancel_futures=True)
                break
        writers.pool.shutdown()
        for future in futures.values():
            if not (future.cancelled() or future.exception()):
                queue.discard(future.result())


def _on_cluster(queue: BuildQueue, jobs: list[Job], cluster: executor.Cluster) -> Builders:
    """Only a few jobs are sent ahead, since each holds its changes in memory."""
    waiting = deque(jobs)
    sent: dict[int, Future[tuple[Build, dict[str, bytes]]]] = {}
    sizes: dict[int, int] = {}

    def send(job: Job) -> None:
        changes = io.BytesIO()
        queue.fill.extract(job.plan.paths, changes)
        sizes[job.plan.number] = changes.tell()
        sent[job.plan.number] = cluster.pool.submit(build_on_worker, job, changes.getvalue(), queue.writers)

    def collect(job: Job) -> Build:
        while waiting and len(sent) <= cluster.pool.width and sum(sizes.values()) < cluster.budget.in_flight:
            send(waiting.popleft())
        del sizes[job.plan.number]
        build, files = sent.pop(job.plan.number).result()
        for name, content in files.items():
            write_bytes(queue.preimages / build.token / name, content)
        queue.advance(job.plan.changes)
        return build

    return {job.plan.number: partial(collect, job) for job in jobs}
