"""The one way to run work: on this machine, or on a Dask cluster.

A command enters `running` once. Its memory budget and its cluster then hold for that call alone, in every thread and
worker that it starts through this module.
"""

import gc
import logging
import multiprocessing
import os
import pickle
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial, wraps
from typing import Any, ClassVar, ParamSpec, TypeVar

import psutil

from fill_assets.advice import Advice, Option
from fill_assets.errors import Refused, Unfinished, first_line
from fill_assets.storage import retry

DEFAULT_MEMORY = 2_000_000_000
_FOR_A_THREAD = 500_000_000
"""For its bucket of keys or its row group, with the copies that are made on the way."""
_FOR_AN_ANSWER = 125_000_000
PATIENCE_SECONDS = 60.0
"""How long tasks wait for a cluster that has no worker, or whose scheduler does not answer."""


@dataclass(frozen=True)
class Budget:
    memory: int = DEFAULT_MEMORY

    def threads(self, cores: int) -> int:
        """Beyond the default, half of the memory may go to more threads."""
        extra = max(0, self.memory - DEFAULT_MEMORY)
        for_threads = min(self.memory, DEFAULT_MEMORY) + extra // 2
        return min(cores, for_threads // _FOR_A_THREAD)

    def unspilled(self, cores: int) -> int:
        """The bytes that prepare may hold rather than spill. A quarter is left to the allocator."""
        return max(0, self.memory - max(DEFAULT_MEMORY, self.threads(cores) * _FOR_A_THREAD)) * 3 // 4

    @property
    def for_duckdb(self) -> int:
        return self.memory // 2

    @property
    def in_flight(self) -> int:
        """The bytes of changes that may be on their way to a cluster."""
        return self.memory // 4

    @property
    def answers(self) -> int:
        """How many of a cluster's answers may be on their way at once."""
        return self.memory // _FOR_AN_ANSWER


P = ParamSpec("P")
A = TypeVar("A")
B = TypeVar("B")


@dataclass(frozen=True)
class Pool:
    submit: Callable[..., Future[Any]]
    width: int


@dataclass(frozen=True)
class Executor:
    """Runs work on this machine. A `Cluster` may be given the same work, so it must be picklable and safe to repeat."""

    budget: Budget
    is_remote: ClassVar[bool] = False

    @property
    def local(self) -> "Executor":
        """The executor for work that must stay in this process."""
        return Executor(self.budget)

    @property
    def readers(self) -> int:
        """How many threads should ask for data files to be read at once."""
        return self.budget.threads(cores())

    def call(self, function: Callable[..., B], *arguments: Any) -> B:
        return function(*arguments)

    def map(self, function: Callable[[A], B], items: Iterable[A]) -> Iterator[B]:
        """`map`, for a function whose task takes a whole machine. A cluster is kept busy with several at once."""
        return map(function, items)

    def stream(self, function: Callable[..., Iterator[B]], *arguments: Any) -> Iterator[B]:
        """Run a generator whose whole output is small enough to hold."""
        return function(*arguments)

    def stream_parts(self, function: Callable[[A | None], Iterator[B]], split: Callable[[], list[A]]) -> Iterator[B]:
        """Run a generator of any size. It is given None for the whole, or on a cluster each part from `split`."""
        return function(None)

    def workers(self, is_large: bool) -> AbstractContextManager[Pool]:
        """A pool for tasks that keep Python busy. Only a large job repays the start of processes."""
        return processes() if is_large else threads(2)


@dataclass(frozen=True)
class Cluster(Executor):
    """Runs work on Dask. Its scheduler gives a killed worker's tasks to another, so a task may run twice."""

    dask: Pool
    is_remote: ClassVar[bool] = True

    @property
    def readers(self) -> int:
        return min(self.dask.width + 1, self.budget.answers)

    def call(self, function: Callable[..., B], *arguments: Any) -> B:
        return self._submit(function, *arguments).result()

    def map(self, function: Callable[[A], B], items: Iterable[A]) -> Iterator[B]:
        with threads(self.readers) as pool:
            yield from in_order(function, items, pool)

    def stream(self, function: Callable[..., Iterator[B]], *arguments: Any) -> Iterator[B]:
        return iter(self.call(_as_list, function, *arguments))

    def stream_parts(self, function: Callable[[A | None], Iterator[B]], split: Callable[[], list[A]]) -> Iterator[B]:
        for part in split():
            yield from self.stream(function, part)

    def workers(self, is_large: bool) -> AbstractContextManager[Pool]:
        return nullcontext(self.pool)

    @property
    def pool(self) -> Pool:
        return Pool(self._submit, self.dask.width)

    def _submit(self, function: Callable[..., B], *arguments: Any) -> Future[B]:
        """Send the task as bytes. Dask's scheduler would otherwise unpickle it too, and so open the table."""
        import cloudpickle

        try:
            task = cloudpickle.dumps((self.local, function, arguments))
        except (pickle.PicklingError, TypeError) as error:
            raise Refused(
                f"The work cannot be sent to a worker ({first_line(error)}).",
                "Define a function at the top of a module, and let it open its connections itself.",
            ) from None
        return self.dask.submit(_run_task, task)


_DEFAULT = Executor(Budget())
_current = ContextVar("executor", default=_DEFAULT)


def current() -> Executor:
    return _current.get()


@contextmanager
def running(memory: int | None = None, scheduler: str | None = None) -> Iterator[None]:
    """Run the block's work within this much memory, and on this Dask scheduler's cluster if one is given."""
    budget = Budget(memory) if memory else Budget()
    with _connect(scheduler, budget) if scheduler else nullcontext(Executor(budget)) as executor, _using(executor):
        yield


@contextmanager
def _using(executor: Executor) -> Iterator[None]:
    token = _current.set(executor)
    try:
        yield
    finally:
        _current.reset(token)


@contextmanager
def _connect(scheduler: str, budget: Budget) -> Iterator[Executor]:
    try:
        import dask.config
        from distributed import Client
    except ImportError:
        raise Refused(
            Advice("{} needs Dask.", Option("scheduler")), "Install fill-comment-fields with its `cluster` extra."
        ) from None
    with _without_dasks_tracebacks(), ExitStack() as stack:
        try:
            client = stack.enter_context(Client(scheduler, timeout=PATIENCE_SECONDS / 4, set_as_default=False))
            client.wait_for_workers(1, timeout=PATIENCE_SECONDS)
            width = sum(client.nthreads().values())
        except (OSError, ValueError) as error:
            stop = Unfinished if isinstance(error, OSError) else Refused
            cause = f"No Dask workers answer at {scheduler} ({first_line(error)})."
            raise stop(cause, Advice("Check {} and the cluster, then rerun.", Option("scheduler"))) from None
        stack.enter_context(dask.config.set({"distributed.admin.large-graph-warning-threshold": "1TB"}))
        watchdog = stack.enter_context(closing(_Watchdog(client, scheduler)))
        yield Cluster(budget, Pool(watchdog.submit, width))


@contextmanager
def _without_dasks_tracebacks() -> Iterator[None]:
    """Dask's client logs one when it loses its scheduler, of which the command's own error tells."""

    def has_no_traceback(record: logging.LogRecord) -> bool:
        return not record.exc_info

    logger = logging.getLogger("distributed.client")
    logger.addFilter(has_no_traceback)
    try:
        yield
    finally:
        logger.removeFilter(has_no_traceback)


class _Watchdog:
    """Submits tasks to Dask, and ends them as `Unfinished` if the cluster is lost. Dask itself would wait for ever."""

    def __init__(self, client: Any, scheduler: str) -> None:
        self._client, self._dask = client, client.get_executor(pure=False)
        self._no_scheduler = f"The Dask scheduler at {scheduler} no longer answers."
        self._no_worker = f"The Dask cluster at {scheduler} has had no worker for {PATIENCE_SECONDS:.0f} seconds."
        self._waiting: set[Future[Any]] = set()
        self._cause: str | None = None
        self._mutex, self._closed = threading.Lock(), threading.Event()
        threading.Thread(target=self._watch, name="watchdog", daemon=True).start()

    def close(self) -> None:
        self._closed.set()

    def submit(self, function: Callable[..., B], *arguments: Any) -> Future[B]:
        from distributed.client import ClosedClientError

        future = Future[B]()
        future.set_running_or_notify_cancel()
        with self._mutex:
            if self._cause:
                raise _cluster_lost(self._cause)
            self._waiting.add(future)
        try:
            self._dask.submit(function, *arguments).add_done_callback(partial(self._pass_on, future))
        except ClosedClientError:
            self._give_up(self._no_scheduler)
        return future

    def _pass_on(self, future: Future[B], of_dask: Future[B]) -> None:
        from distributed import KilledWorker

        if of_dask.cancelled():  # Dask cancels every task when its connection to the scheduler breaks.
            self._give_up(self._no_scheduler)
        elif isinstance(error := of_dask.exception(), KilledWorker):
            self._give_up("Several Dask workers died on one task.")
        else:
            with self._mutex:
                if future not in self._waiting:
                    return
                self._waiting.remove(future)
            if error:
                future.set_exception(error)
            else:
                future.set_result(of_dask.result())

    def _give_up(self, cause: str) -> None:
        with self._mutex:
            self._cause = self._cause or cause
            waiting, self._waiting = self._waiting, set()
        for future in waiting:
            future.set_exception(_cluster_lost(self._cause))

    def _watch(self) -> None:
        """Time counts only while a task waits, since a cluster that scales itself has no workers when it is idle."""
        last_well = time.monotonic()
        while not self._closed.wait(PATIENCE_SECONDS / 30):
            if not (self._waiting and (fault := self._fault())):
                last_well = time.monotonic()
            elif time.monotonic() - last_well > PATIENCE_SECONDS:
                self._give_up(fault)

    def _fault(self) -> str | None:
        try:
            return None if self._client.nthreads(callback_timeout=PATIENCE_SECONDS / 6) else self._no_worker
        except Exception:  # Which error it is depends on how far the client has got with closing itself.
            return self._no_scheduler


def _cluster_lost(cause: str) -> Unfinished:
    return Unfinished(cause, "Nothing is lost; check the cluster or start another, and run the same command again.")


def _run_task(task: bytes) -> Any:
    try:
        executor, function, arguments = pickle.loads(task)
    except (ImportError, AttributeError) as error:
        raise Refused(f"A worker lacks some code ({first_line(error)}). Install the same code on each.") from None
    with _using(executor):
        return function(*arguments)


def _as_list(function: Callable[..., Iterator[B]], *arguments: Any) -> list[B]:
    return list(function(*arguments))


def task(function: Callable[P, B]) -> Callable[P, B]:
    """Make every call of a module's function run on the current executor."""

    @wraps(function)
    def placed(*arguments: P.args, **named: P.kwargs) -> B:
        if not current().is_remote:
            return function(*arguments, **named)
        # Pickle finds only the decorated function by its name. On the worker, that one takes the branch above.
        return current().call(partial(placed, **named), *arguments)

    return placed


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def busy_threads() -> int:
    """How many threads may hold a unit of data at once."""
    return current().budget.threads(cores())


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
        ahead.append(pool.submit(function, item))
        if len(ahead) > pool.width:
            yield ahead.popleft().result()
    while ahead:
        yield ahead.popleft().result()


def thread_pool(width: int, name: str = "", stop: threading.Event | None = None) -> ThreadPoolExecutor:
    """Threads that inherit the current executor. Once `stop` is set, they wait out no outage."""
    executor, stops = current(), (*retry.stops.get(), *([stop] if stop else []))

    def inherit() -> None:
        _current.set(executor)
        retry.stops.set(stops)

    return ThreadPoolExecutor(width, name, initializer=inherit)


def reader_threads() -> AbstractContextManager[Pool]:
    """Threads for work that reads data files. With a cluster, each mostly waits for a worker."""
    return threads(current().readers)


@contextmanager
def threads(width: int) -> Iterator[Pool]:
    stop = threading.Event()
    executor = thread_pool(width, stop=stop)
    try:
        yield Pool(executor.submit, width)
    finally:
        stop.set()
        executor.shutdown(cancel_futures=True)


@contextmanager
def processes() -> Iterator[Pool]:
    """One process a core. Their tasks must store nothing: on an error they are killed where they stand."""
    others = set(multiprocessing.active_children())
    spawn = multiprocessing.get_context("spawn")
    executor = ProcessPoolExecutor(cores(), spawn, initializer=_start_worker, initargs=(current().local,))
    try:
        yield Pool(executor.submit, cores())
    except BaseException as error:
        for worker in set(multiprocessing.active_children()) - others:
            worker.kill()
        if isinstance(error, BrokenProcessPool):
            raise Unfinished("A worker process died, perhaps out of memory. Nothing is lost; rerun.") from None
        raise
    finally:
        executor.shutdown(cancel_futures=True)


def _start_worker(executor: Executor) -> None:
    """Leave Ctrl-C to the parent, and end when it does."""
    _current.set(executor)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    os.environ["TOKIO_WORKER_THREADS"] = "1"  # There is a process for each core already.
    gc.set_threshold(50_000)  # Tasks make many short-lived objects and few cycles.
    parent = multiprocessing.parent_process()
    assert parent is not None

    def exit_with_parent() -> None:
        parent.join()
        os._exit(1)

    threading.Thread(target=exit_with_parent, daemon=True).start()
