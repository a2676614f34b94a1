"""Calls a function: in batches, with retries, on threads or on a cluster's workers. It keeps no result."""

import copy
import inspect
import math
import random
import threading
import time
import traceback
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass, replace
from itertools import accumulate, chain, islice, pairwise, repeat, takewhile
from pathlib import Path
from queue import SimpleQueue
from statistics import median_low
from typing import Any, NamedTuple, Protocol

import numpy as np
import pyarrow as pa

from fill_assets.engine.sources.function.gate import STOPPED, WHOLE_RATE, DaemonThreads, Gate, Lane
from fill_assets.engine.sources.function.outputs import Outputs
from fill_assets.engine.sources.function.results import Column, as_cell, as_column, shown
from fill_assets.engine.sources.function.settings import AnyFunction, FunctionSettings
from fill_assets.errors import Unfinished
from fill_assets.executor import Cluster, Executor, busy_threads, in_order, threads
from fill_assets.secrecy import redact_foreign
from fill_assets.storage.retry import retry_after

_FIRST_WAIT, _LONGEST_WAIT = 0.1, 30.0
_A_WHILE = 2.0
_MOST_FRAMES = 12
_OF_PYTHON = [str(Path(random.__file__).with_name(package)) for package in ("importlib", "concurrent", "asyncio")]
_NOT_THE_USERS = (str(Path(__file__).parents[3]) + "/", "<frozen ", "uvloop/", *_OF_PYTHON)
SAMPLE_ROWS = 16
_SMALL_BATCH = 2
FLUSH_SECONDS = 5.0
_GRACE_SECONDS, _POLL_SECONDS = 1.0, 0.1
_FEWEST_SENT, _MOST_SENT = 16, 4_096


@dataclass(frozen=True)
class Failure:
    exception: str
    frames: str
    inputs: str = ""
    retry_after: float = 0

    @classmethod
    def of(cls, error: BaseException, inputs: str = "") -> "Failure":
        frames = [f for f in traceback.extract_tb(error.__traceback__) if not f.filename.startswith(_NOT_THE_USERS)]
        message = " ".join(redact_foreign(str(error)).split())[:500]
        exception = ": ".join(filter(None, [type(error).__name__, message]))
        listed = redact_foreign("".join(traceback.format_list(frames[:_MOST_FRAMES])))
        return cls(exception, listed, inputs, retry_after(error))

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
    outputs: Outputs | None = None
    """Only where it fills several columns. They are then the fields of `kind`."""
    lane: Lane = WHOLE_RATE

    def arguments(self, inputs: Sequence[pa.Array]) -> list[Any]:
        """Give each parameter's cells the form in which the function takes them."""
        return [cells if self.settings.batch else cells.to_pylist(maps_as_pydicts="lossy") for cells in inputs]

    def outcomes(self, arguments: Sequence[Any], rows: range, gate: Gate, whole: bool = True) -> Iterator[CallOutcome]:
        """Call the function for these rows. A batch that fails is halved until the rows at fault stand alone."""
        given = [cells[rows.start : rows.stop] if self.settings.batch else cells[rows.start] for cells in arguments]
        result = self._call_with_retries(given, self.settings.retries if whole or len(rows) == 1 else 0, gate)
        if isinstance(result, Failure) and len(rows) > 1:
            gate.pause(result.retry_after)
            for half in (rows[: len(rows) // 2], rows[len(rows) // 2 :]):
                yield from self.outcomes(arguments, half, gate, whole=False)
        else:
            yield CallOutcome(rows, result if isinstance(result, Failure) else self._copied(result, len(rows)))

    def for_a_while(self, arguments: Sequence[Any], calls: Sequence[range]) -> list[list[CallOutcome]]:
        """Make the first calls, on a worker. It answers soon, since only results that come back are checkpointed."""
        deadline = time.monotonic() + _A_WHILE
        due = takewhile(lambda rows: rows == calls[0] or time.monotonic() < deadline, calls)
        gate = Gate(self.settings.interval, self.lane)
        if self.settings.concurrency == 1:
            return [list(self.outcomes(arguments, rows, gate)) for rows in due]
        with threads(self.settings.concurrency) as pool:
            return list(in_order(lambda rows: list(self.outcomes(arguments, rows, gate)), due, pool))

    def _call_with_retries(self, given: list[Any], retries: int, gate: Gate) -> Any:
        named = dict(zip(self.parameters[self.positional :], given[self.positional :], strict=True))
        for attempt in range(retries + 1):
            gate.wait_for_turn()
            try:
                result = self.called(*given[: self.positional], **named)
                if inspect.isawaitable(result):
                    result = gate.result_of(result)
                return list(map(copy.deepcopy, result)) if isinstance(result, Iterator) else result
            except (Exception, SystemExit) as error:
                failure = Failure.of(error, self._spell_inputs(given))
            if attempt < retries:
                back_off = min(_LONGEST_WAIT, _FIRST_WAIT * 2 ** min(attempt, 16)) * random.uniform(0.5, 1)
                gate.pause(failure.retry_after + back_off)
        return failure

    def _copied(self, result: Any, rows: int) -> Column:
        if self.settings.batch and self.outputs:
            return self.outputs.as_column(result, rows, self.kind)
        if self.settings.batch:
            return as_column(self.name, result, rows, self.kind)
        return [self.outputs.as_cell(result, self.kind) if self.outputs else as_cell(result, self.kind)]

    def _spell_inputs(self, given: list[Any]) -> str:
        """Spell the first row's inputs for a message."""
        cells = [cell[0].as_py() for cell in given] if self.settings.batch else given
        return ", ".join(f"{name}={shown(cell)}" for name, cell in zip(self.parameters, cells, strict=True))


class Forecaster:
    """Chooses a dry run's sample of calls, and estimates the cost of all of them from it."""

    def __init__(self, settings: FunctionSettings) -> None:
        self._batch, self._concurrency, self._interval = settings.batch or 1, settings.concurrency, settings.interval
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
        at_full_speed = (self.calls * per_call + self._rows * per_row) / min(self._concurrency, self.calls)
        return max(at_full_speed, self.calls * self._interval)


class Receiver(Protocol):
    def take(self, outcome: CallOutcome) -> None: ...

    def flush(self) -> None:
        """Called every few seconds, and once the calls have ended or been given up."""


class Dispatcher:
    """Makes or sends calls on its own threads, and stops them all when one fails. Any thread may use it."""

    def __init__(self, caller: Caller, executor: Executor, forecaster: Forecaster | None) -> None:
        self.executor, self.forecaster = executor, forecaster
        self.width = caller.settings.concurrency
        """The number of its threads. A worker has its next calls waiting, unless those would hold a lane idle."""
        if isinstance(executor, Cluster):
            self.width = executor.pool.width * (1 if caller.settings.rate else 2)
        self.most_slices = self.width if executor.is_remote else min(self.width, busy_threads())
        """So many slices of rows can be at work at once."""
        self.stopped: BaseException | None = None
        self.is_closed = False
        """Nobody waits for a call that is still in flight."""
        self.gate = Gate(caller.settings.interval, caller.lane)
        self._free_lanes = SimpleQueue[Lane]()
        for lane in caller.lane.split(self.width):
            self._free_lanes.put(lane)
        self._pool = DaemonThreads(self.width)

    def call(self, caller: Caller, inputs: Sequence[pa.Array], receiver: Receiver) -> None:
        """Return once the receiver has an outcome for each row."""
        if not self.stopped:
            queue = _CallQueue(self, caller, inputs, receiver)
            try:
                self._wait_for([self._pool.submit(queue.work) for _ in range(self.width)], receiver)
            except Exception as error:
                self.stop(error)
        if self.stopped:
            raise self.stopped

    def send(self, caller: Caller, arguments: Sequence[Any], calls: Sequence[range]) -> list[list[CallOutcome]]:
        """Have a worker make the first of these calls, in a lane that no other is using."""
        lane = self._free_lanes.get()
        try:
            return self.executor.call(replace(caller, lane=lane).for_a_while, arguments, calls)
        finally:
            self._free_lanes.put(lane)

    def stop(self, error: BaseException) -> None:
        """Begin no more calls. Whoever waits for them raises the first error."""
        self.stopped = self.stopped or error
        self.gate.shut()

    def close(self) -> None:
        """Give the calls in flight a moment to end. One that hangs is cancelled if it is async, or else left behind."""
        self.stop(Unfinished(STOPPED))
        try:
            self._pool.close(_GRACE_SECONDS)
        finally:
            self.is_closed = True
            self.gate.cancel_async_calls()

    def _wait_for(self, threads_at_work: list[Future[None]], receiver: Receiver) -> None:
        flushed = time.monotonic()
        while wait(threads_at_work, _POLL_SECONDS).not_done and not self.is_closed:
            if time.monotonic() - flushed > FLUSH_SECONDS:
                receiver.flush()
                flushed = time.monotonic()
        receiver.flush()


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
            while not dispatcher.stopped and (calls := self._next()):
                is_remote = dispatcher.executor.is_remote
                for outcome in self._call_on_worker(calls) if is_remote else self._call_here(calls[0]):
                    if dispatcher.is_closed:
                        return
                    self._receiver.take(outcome)
        except BaseException as error:
            dispatcher.stop(error)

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
        for outcome in self._caller.outcomes(self._arguments, rows, self._dispatcher.gate):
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
            made = self._dispatcher.send(self._caller, own, shifted)
            yield from (CallOutcome(_shifted(rows, first), result) for outcomes in made for rows, result in outcomes)
            calls = calls[len(made) :]


def _spans(rows: int, sizes: Iterator[int]) -> Iterator[range]:
    starts = takewhile(lambda start: start < rows, accumulate(sizes, initial=0))
    return (range(*edges) for edges in pairwise(chain(starts, [rows])))


def _shifted(rows: range, by: int) -> range:
    return range(rows.start + by, rows.stop + by)
