"""Calls a function: in batches, with retries, on threads or on a cluster's workers. It keeps no result."""

import copy
import math
import random
import threading
import time
import traceback
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import wait
from dataclasses import dataclass
from itertools import accumulate, chain, islice, pairwise, repeat, takewhile
from pathlib import Path
from statistics import median_low
from typing import Any, NamedTuple, Protocol

import numpy as np
import pyarrow as pa

from fill_assets.engine.sources.function.results import Column, as_cell, as_column, shown
from fill_assets.engine.sources.function.settings import AnyFunction, FunctionSettings
from fill_assets.errors import Unfinished
from fill_assets.executor import Cluster, Executor, busy_threads, in_order, thread_pool, threads
from fill_assets.secrecy import redact_foreign

_FIRST_WAIT, _LONGEST_WAIT = 0.1, 30.0
_A_WHILE = 2.0
_MOST_FRAMES = 12
_NOT_THE_USERS = (str(Path(__file__).parents[3]) + "/", "<frozen ", str(Path(random.__file__).with_name("importlib")))
SAMPLE_ROWS = 16
_SMALL_BATCH = 2
FLUSH_SECONDS = 5.0
_FEWEST_SENT, _MOST_SENT = 16, 4_096


@dataclass(frozen=True)
class Failure:
    exception: str
    frames: str
    inputs: str = ""

    @classmethod
    def of(cls, error: BaseException, inputs: str = "") -> "Failure":
        frames = [f for f in traceback.extract_tb(error.__traceback__) if not f.filename.startswith(_NOT_THE_USERS)]
        message = " ".join(redact_foreign(str(error)).split())[:500]
        exception = ": ".join(filter(None, [type(error).__name__, message]))
        return cls(exception, redact_foreign("".join(traceback.format_list(frames[:_MOST_FRAMES]))), inputs)

    def __str__(self) -> str:
        return f"\n{self.frames}{self.exception}\n"


class CallOutcome(NamedTuple):
    rows: range
    result: Column | Failure
    """A failure is of one row."""


@dataclass(frozen=True)
class Caller:
    name: str
    called: AnyFunction
    settings: FunctionSettings
    parameters: Sequence[str]
    positional: int
    """So many of the first parameters cannot be given by name."""
    kind: pa.DataType | None = None
    """The column's type, which tells what a dict or a data frame stands for."""

    def arguments(self, inputs: Sequence[pa.Array]) -> list[Any]:
        """Give each parameter's cells the form in which the function takes them."""
        return [cells if self.settings.batch else cells.to_pylist(maps_as_pydicts="lossy") for cells in inputs]

    def outcomes(self, arguments: Sequence[Any], rows: range, whole: bool = True) -> Iterator[CallOutcome]:
        """Call the function for these rows. A batch that fails is halved until the rows at fault stand alone."""
        batched = self.settings.batch is not None
        given = [cells[rows.start : rows.stop] if batched else cells[rows.start] for cells in arguments]
        result = self._call_with_retries(given, self.settings.retries if whole or len(rows) == 1 else 0)
        if isinstance(result, Failure) and len(rows) > 1:
            for half in (rows[: len(rows) // 2], rows[len(rows) // 2 :]):
                yield from self.outcomes(arguments, half, whole=False)
        elif isinstance(result, Failure):
            yield CallOutcome(rows, result)
        elif batched:
            yield CallOutcome(rows, as_column(self.name, result, len(rows), self.kind))
        else:
            yield CallOutcome(rows, [as_cell(result, self.kind)])

    def for_a_while(self, arguments: Sequence[Any], calls: Sequence[range]) -> list[list[CallOutcome]]:
        """Make the first calls, on a worker. It answers soon, since only results that come back are checkpointed."""
        deadline = time.monotonic() + _A_WHILE
        due = takewhile(lambda rows: rows == calls[0] or time.monotonic() < deadline, calls)
        if self.settings.concurrency == 1:
            return [list(self.outcomes(arguments, rows)) for rows in due]
        with threads(self.settings.concurrency) as pool:
            return list(in_order(lambda rows: list(self.outcomes(arguments, rows)), due, pool))

    def _call_with_retries(self, given: list[Any], retries: int) -> Any:
        named = dict(zip(self.parameters[self.positional :], given[self.positional :], strict=True))
        for attempt in range(retries + 1):
            if attempt:
                time.sleep(min(_LONGEST_WAIT, _FIRST_WAIT * 2 ** min(attempt - 1, 16)) * random.uniform(0.5, 1))
            try:
                result = self.called(*given[: self.positional], **named)
                return list(map(copy.deepcopy, result)) if isinstance(result, Iterator) else result
            except (Exception, SystemExit) as error:
                failure = Failure.of(error, self._spell_inputs(given))
        return failure

    def _spell_inputs(self, given: list[Any]) -> str:
        """Spell the first row's inputs for a message."""
        cells = [cell[0].as_py() for cell in given] if self.settings.batch else given
        return ", ".join(f"{name}={shown(cell)}" for name, cell in zip(self.parameters, cells, strict=True))


class Forecaster:
    """Chooses a dry run's sample of calls, and estimates the cost of all of them from it."""

    def __init__(self, settings: FunctionSettings) -> None:
        self._batch, self._concurrency = settings.batch or 1, settings.concurrency
        self.first_sizes = [min(self._batch, _SMALL_BATCH)] * 2
        """The sample begins with two small batches, which tell the cost of a call from that of a row."""
        self.calls = 0
        self._rows = 0
        self._timings = defaultdict[int, list[float]](list)
        self._mutex = threading.Lock()

    def sample(self, rows: int) -> int:
        """Count rows that a real fill would call for, and return how many of them to call for now."""
        with self._mutex:
            sample_left = max(0, SAMPLE_ROWS - self._rows)
            self._rows += rows
            self.calls += math.ceil(rows / self._batch)
        return min(rows, sample_left)

    def note_call(self, rows: int, seconds: float) -> None:
        with self._mutex:
            self._timings[rows].append(seconds)

    @property
    def seconds(self) -> float:
        """The time that all calls would take. A median leaves out a first call that loads a model."""
        if not self._timings:
            return 0
        few, many = min(self._timings), max(self._timings)
        quick, slow = median_low(self._timings[few]), median_low(self._timings[many])
        per_row = slow / many if few == many else max(0, slow - quick) / (many - few)
        per_call = max(0, quick - few * per_row)
        return (self.calls * per_call + self._rows * per_row) / min(self._concurrency, self.calls)


class Receiver(Protocol):
    def take(self, outcome: CallOutcome) -> None: ...

    def flush(self) -> None:
        """Called every few seconds, and whenever a thread has made its last call."""


class Dispatcher:
    """Makes or sends calls on its own threads, and stops them all when one fails. Any thread may use it."""

    def __init__(self, settings: FunctionSettings, executor: Executor, forecaster: Forecaster | None) -> None:
        self.executor, self.forecaster = executor, forecaster
        self.width = 2 * executor.pool.width if isinstance(executor, Cluster) else settings.concurrency
        """The number of its threads. A worker has its next calls waiting while it makes some."""
        self.most_slices = self.width if executor.is_remote else min(self.width, busy_threads())
        """So many slices of rows can be at work at once."""
        self.stopped: BaseException | None = None
        self._pool = thread_pool(self.width, "function")

    def call(self, caller: Caller, inputs: Sequence[pa.Array], receiver: Receiver) -> None:
        """Return once the receiver has an outcome for each row."""
        if not self.stopped:
            queue = _CallQueue(self, caller, inputs, receiver)
            futures = [self._pool.submit(queue.work) for _ in range(self.width)]
            while wait(futures, FLUSH_SECONDS).not_done:
                receiver.flush()
        if self.stopped:
            raise self.stopped

    def close(self) -> None:
        """Let the calls in flight end."""
        self.stopped = self.stopped or Unfinished("The function was stopped.")
        self._pool.shutdown()


class _CallQueue:
    """The calls for one slice of rows, which each thread takes from in turn."""

    def __init__(self, dispatcher: Dispatcher, caller: Caller, inputs: Sequence[pa.Array], receiver: Receiver) -> None:
        self._dispatcher, self._caller, self._receiver = dispatcher, caller, receiver
        self._arguments = caller.arguments(inputs)
        self._rows_left = len(inputs[0])
        first_sizes = dispatcher.forecaster.first_sizes if dispatcher.forecaster else []
        self._calls = _spans(self._rows_left, chain(first_sizes, repeat(caller.settings.batch or 1)))
        self._mutex = threading.Lock()

    def work(self) -> None:
        dispatcher = self._dispatcher
        try:
            try:
                while not dispatcher.stopped and (calls := self._next()):
                    is_remote = dispatcher.executor.is_remote
                    for outcome in self._call_on_worker(calls) if is_remote else self._call_here(calls[0]):
                        self._receiver.take(outcome)
            finally:
                self._receiver.flush()
        except BaseException as error:  # Whoever waits for the calls raises it.
            dispatcher.stopped = dispatcher.stopped or error

    def _next(self) -> list[range]:
        """Take one call. A worker takes a share of what is left, so that all end at about the same time."""
        dispatcher, settings = self._dispatcher, self._caller.settings
        with self._mutex:
            if not dispatcher.executor.is_remote:
                return list(islice(self._calls, 1))
            rows = min(max(self._rows_left // dispatcher.width, _FEWEST_SENT), _MOST_SENT)
            calls = list(islice(self._calls, max(settings.concurrency, rows // (settings.batch or 1))))
            self._rows_left -= sum(map(len, calls))
        return calls

    def _call_here(self, rows: range) -> Iterator[CallOutcome]:
        started = time.perf_counter()
        for outcome in self._caller.outcomes(self._arguments, rows):
            yield outcome
            if self._dispatcher.stopped:
                return
        if forecaster := self._dispatcher.forecaster:
            forecaster.note_call(len(rows), time.perf_counter() - started)

    def _call_on_worker(self, calls: list[range]) -> Iterator[CallOutcome]:
        while calls and not self._dispatcher.stopped:
            first, last = calls[0].start, calls[-1].stop
            own = [
                cells[first:last] if isinstance(cells, list) else cells.take(np.arange(first, last))
                for cells in self._arguments
            ]
            shifted = [_shifted(rows, -first) for rows in calls]
            made = self._dispatcher.executor.call(self._caller.for_a_while, own, shifted)
            yield from (CallOutcome(_shifted(rows, first), result) for outcomes in made for rows, result in outcomes)
            calls = calls[len(made) :]


def _spans(rows: int, sizes: Iterator[int]) -> Iterator[range]:
    starts = takewhile(lambda start: start < rows, accumulate(sizes, initial=0))
    return (range(*edges) for edges in pairwise(chain(starts, [rows])))


def _shifted(rows: range, by: int) -> range:
    return range(rows.start + by, rows.stop + by)
