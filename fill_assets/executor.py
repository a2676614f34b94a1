"""Where work runs: threads or this machine's processes, behind `Executor`."""

import gc
import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeVar

import psutil

from fill_assets import budget
from fill_assets.errors import Unfinished

A = TypeVar("A")
B = TypeVar("B")


@dataclass(frozen=True)
class Pool:
    executor: Executor
    width: int


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def busy_threads() -> int:
    """How many threads may hold a unit of data at once."""
    return budget.current().threads(cores())


def largest_rss() -> int:
    """The resident size of the largest among this process and its workers."""
    sizes = [psutil.Process().memory_info().rss]
    for child in multiprocessing.active_children():
        try:
            sizes.append(psutil.Process(child.pid).memory_info().rss)
        except psutil.NoSuchProcess:
            continue
    return max(sizes)


def in_order(function: Callable[[A], B], items: Iterable[A], pool: Pool | None = None) -> Iterator[B]:
    """`map` on a pool (threads by default), never more than the pool's width ahead of the consumer."""
    if pool is None:
        with threads(busy_threads()) as own:
            yield from in_order(function, items, own)
        return
    ahead: deque[Future[B]] = deque()
    for item in items:
        ahead.append(pool.executor.submit(function, item))
        if len(ahead) > pool.width:
            yield ahead.popleft().result()
    while ahead:
        yield ahead.popleft().result()


@contextmanager
def threads(width: int) -> Iterator[Pool]:
    executor = ThreadPoolExecutor(width)
    try:
        yield Pool(executor, width)
    finally:
        executor.shutdown(cancel_futures=True)


@contextmanager
def processes() -> Iterator[Pool]:
    """One process a core. Their tasks must store nothing: on an error they are killed where they stand."""
    others = set(multiprocessing.active_children())
    executor = ProcessPoolExecutor(cores(), multiprocessing.get_context("spawn"), initializer=_start_worker)
    try:
        yield Pool(executor, cores())
    except BaseException as error:
        for worker in set(multiprocessing.active_children()) - others:
            worker.kill()
        if isinstance(error, BrokenProcessPool):
            raise Unfinished("A worker process died, perhaps out of memory. Nothing is lost; rerun.") from None
        raise
    finally:
        executor.shutdown(cancel_futures=True)


def _start_worker() -> None:
    """Leave Ctrl-C to the parent, and end when it does."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    os.environ["TOKIO_WORKER_THREADS"] = "1"  # There is a process for each core already.
    gc.set_threshold(50_000)  # Tasks make many short-lived objects and few cycles.
    parent = multiprocessing.parent_process()
    assert parent is not None

    def exit_with_parent() -> None:
        parent.join()
        os._exit(1)

    threading.Thread(target=exit_with_parent, daemon=True).start()
