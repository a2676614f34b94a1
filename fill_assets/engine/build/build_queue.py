"""Builds batches ahead of their commits, here or on a cluster, so that no core waits for a batch to end."""

import io
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from fill_assets import budget
from fill_assets.cluster import Cluster
from fill_assets.engine.build import batch_builder
from fill_assets.engine.build.sink import Writers
from fill_assets.engine.prepare.fill_file import FillFile
from fill_assets.reporter import Advance
from fill_assets.state.build import Build
from fill_assets.storage.files import write_bytes

Builders = dict[int, Callable[[], Build]]
"""For each batch, a call that waits for its build."""


@contextmanager
def here(
    jobs: list[batch_builder.Job],
    fill: FillFile,
    preimages: Path,
    count: int,
    advance: Advance,
    discard: Callable[[Build], None],
) -> Iterator[Builders]:
    """A build that nobody has asked for when the block ends is stopped, or else discarded."""
    writers, ahead, futures = Writers(count), ThreadPoolExecutor(count, "builder"), dict[int, Future[Build]]()

    def result(number: int) -> Build:
        build = futures[number].result()
        del futures[number]
        return build

    try:
        for job in jobs:
            futures[job.plan.number] = ahead.submit(batch_builder.build, job, fill, preimages, writers, advance)
        yield {number: partial(result, number) for number in futures}
    finally:
        writers.stop.set()
        while True:
            with suppress(KeyboardInterrupt):
                ahead.shutdown(cancel_futures=True)
                break
        writers.pool.shutdown()
        for future in futures.values():
            if not (future.cancelled() or future.exception()):
                discard(future.result())


@contextmanager
def on_cluster(
    jobs: list[batch_builder.Job], fill: FillFile, preimages: Path, count: int, advance: Advance, cluster: Cluster
) -> Iterator[Builders]:
    """The builds are asked for in order. Only a few are sent ahead, since each holds its changes in memory."""
    waiting, sent = deque(jobs), dict[int, Future[tuple[Build, dict[str, bytes]]]]()
    sizes: dict[int, int] = {}

    def collect(job: batch_builder.Job) -> Build:
        while waiting and len(sent) <= cluster.width and sum(sizes.values()) < budget.current().in_flight:
            ahead = waiting.popleft()
            fill.extract(ahead.plan.paths, changes := io.BytesIO())
            sent[ahead.plan.number] = cluster.send(batch_builder.build_elsewhere, ahead, changes.getvalue(), count)
            sizes[ahead.plan.number] = changes.tell()
        del sizes[job.plan.number]
        build, files = sent.pop(job.plan.number).result()
        for name, content in files.items():
            write_bytes(preimages / build.token / name, content)
        advance(job.plan.changes)
        return build

    yield {job.plan.number: partial(collect, job) for job in jobs}
