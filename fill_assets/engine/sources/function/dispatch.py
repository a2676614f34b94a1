"""Hands a function's calls to threads or to a cluster's workers, and stops them all when one fails."""

import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import wait
from itertools import accumulate, chain, islice, pairwise, repeat, takewhile
from typing import Any, Protocol

import numpy as np
import pyarrow as pa

from fill_assets.engine.sources.function.calls import Caller, Outcome
from fill_assets.engine.sources.function.forecast import Forecaster
from fill_assets.engine.sources.function.settings import Settings
from fill_assets.errors import Unfinished
from fill_assets.executor import Cluster, Executor, busy_threads, thread_pool

FLUSH_SECONDS = 5.0
_FEWEST_SENT, _MOST_SENT = 16, 4_096


class Receiver(Protocol):
    def take(self, outcome: Outcome) -> None: ...

    def flush(self) -> None:
        """Called every few seconds, and whenever a thread has made its last call."""


class Dispatcher:
    """Any number of threads may ask it for calls. All are made on its own threads, or sent by them."""

    def __init__(self, settings: Settings, executor: Executor, forecaster: Forecaster | None) -> None:
        self.executor, self.forecaster = executor, forecaster
        self.width = 2 * executor.pool.width if isinstance(executor, Cluster) else settings.concurrency
        """The number of its threads. A worker has its next calls waiting while it makes some."""
        self.most_jobs = self.width if executor.is_remote else min(self.width, busy_threads())
        """So many slices of rows can be at work at once."""
        self.stopped: BaseException | None = None
        self._pool = thread_pool(self.width, "function")

    def call(self, caller: Caller, inputs: Sequence[pa.Array], receiver: Receiver) -> None:
        """Return once the receiver has an outcome for each row."""
        if not self.stopped:
            job = _Job(self, caller, caller.arguments(inputs), receiver)
            threads = [self._pool.submit(job.work) for _ in range(self.width)]
            while wait(threads, FLUSH_SECONDS).not_done:
                receiver.flush()
        if self.stopped:
            raise self.stopped

    def close(self) -> None:
        """Let the calls in flight end."""
        self.stopped = self.stopped or Unfinished("The function was stopped.")
        self._pool.shutdown()


class _Job:
    """The calls for one slice of rows, which each thread takes from in turn."""

    def __init__(self, dispatcher: Dispatcher, caller: Caller, arguments: list[Any], receiver: Receiver) -> None:
        self._dispatcher, self._caller, self._arguments, self._receiver = dispatcher, caller, arguments, receiver
        self._rows_left = len(arguments[0])
        first_sizes = dispatcher.forecaster.first_sizes if dispatcher.forecaster else []
        self._calls = _spans(self._rows_left, chain(first_sizes, repeat(caller.settings.batch or 1)))
        self._mutex = threading.Lock()

    def work(self) -> None:
        dispatcher = self._dispatcher
        try:
            try:
                while not dispatcher.stopped and (calls := self._next()):
                    for outcome in self._sent(calls) if dispatcher.executor.is_remote else self._made(calls[0]):
                        self._receiver.take(outcome)
            finally:
                self._receiver.flush()
        except BaseException as error:  # Whoever waits for the calls raises it.
            dispatcher.stopped = dispatcher.stopped or error

    def _next(self) -> list[range]:
        """One call. A worker gets a share of what is left, so that all end at about the same time."""
        dispatcher, settings = self._dispatcher, self._caller.settings
        with self._mutex:
            if not dispatcher.executor.is_remote:
                return list(islice(self._calls, 1))
            rows = min(max(self._rows_left // dispatcher.width, _FEWEST_SENT), _MOST_SENT)
            calls = list(islice(self._calls, max(settings.concurrency, rows // (settings.batch or 1))))
            self._rows_left -= sum(map(len, calls))
        return calls

    def _made(self, rows: range) -> Iterator[Outcome]:
        started = time.perf_counter()
        for outcome in self._caller.outcomes(self._arguments, rows):
            yield outcome
            if self._dispatcher.stopped:
                return
        if forecaster := self._dispatcher.forecaster:
            forecaster.note_call(len(rows), time.perf_counter() - started)

    def _sent(self, calls: list[range]) -> Iterator[Outcome]:
        while calls and not self._dispatcher.stopped:
            first, last = calls[0].start, calls[-1].stop
            own = [
                cells[first:last] if isinstance(cells, list) else cells.take(np.arange(first, last))
                for cells in self._arguments
            ]
            shifted = [_shifted(rows, -first) for rows in calls]
            made = self._dispatcher.executor.call(self._caller.for_a_while, own, shifted)
            yield from (Outcome(_shifted(rows, first), result) for outcomes in made for rows, result in outcomes)
            calls = calls[len(made) :]


def _spans(rows: int, sizes: Iterator[int]) -> Iterator[range]:
    starts = takewhile(lambda start: start < rows, accumulate(sizes, initial=0))
    return (range(*edges) for edges in pairwise(chain(starts, [rows])))


def _shifted(rows: range, by: int) -> range:
    return range(rows.start + by, rows.stop + by)
