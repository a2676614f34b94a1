"""When a call may begin, and the threads and the event loop that it runs on. None of them keeps a process alive."""

import asyncio
import os
import sys
import threading
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from contextvars import copy_context
from functools import cache, partial
from queue import SimpleQueue
from typing import Any, NamedTuple, TypeVar

from fill_assets.errors import Unfinished

if sys.platform == "win32":
    from asyncio import new_event_loop
else:
    from uvloop import new_event_loop

T = TypeVar("T")
STOPPED = "The function was stopped."
_MOST_HELPERS = 1_024
_LOOP_MUTEX = threading.Lock()


class Lane(NamedTuple):
    """A share of a rate. The clock ticks once for each call that the rate allows, and the lanes take turns.

    So the workers of a cluster keep one rate without talking to each other.
    """

    number: int
    of: int

    def split(self, parts: int) -> list["Lane"]:
        return [Lane(self.number + part * self.of, parts * self.of) for part in range(parts)]

    def tick_after(self, tick: int) -> int:
        return tick + 1 + (self.number - tick - 1) % self.of


WHOLE_RATE = Lane(0, 1)


class Gate:
    """Lets the calls of one lane begin at its rate, until it is shut. Any thread may use it."""

    def __init__(self, interval: float, lane: Lane) -> None:
        self._interval, self._lane = interval, lane
        self._last_tick = 0
        self._mutex, self._shut = threading.Lock(), threading.Event()
        self._awaited: set[Future[Any]] = set()

    def pause(self, seconds: float) -> None:
        if self._shut.wait(seconds):
            raise Unfinished(STOPPED)

    def wait_for_turn(self) -> None:
        if not self._interval:
            return
        with self._mutex:
            tick = self._lane.tick_after(int(time.time() / self._interval))
            if tick == self._last_tick:  # The last pause ended a moment early.
                tick = self._lane.tick_after(tick)
            self._last_tick = tick
            self.pause(tick * self._interval - time.time())

    def result_of(self, awaitable: Awaitable[T]) -> T:
        with _LOOP_MUTEX:
            loop = _event_loop(os.getpid())
        future = asyncio.run_coroutine_threadsafe(_awaiting(awaitable), loop)
        self._awaited.add(future)
        try:
            return future.result()
        finally:
            self._awaited.discard(future)

    def shut(self) -> None:
        """End every pause, now and later, with Unfinished."""
        self._shut.set()

    def cancel_async_calls(self) -> None:
        for future in self._awaited.copy():
            future.cancel()


async def _awaiting(awaitable: Awaitable[T]) -> T:
    return await awaitable


@cache
def _event_loop(process: int) -> asyncio.AbstractEventLoop:
    """Start the one loop of a process. A client that a module keeps works only on the loop that first used it."""
    loop = new_event_loop()
    loop.set_default_executor(DaemonThreads(_MOST_HELPERS))

    def run() -> None:
        while True:
            with suppress(SystemExit, KeyboardInterrupt):  # Whoever awaits the task that raised it gets it too.
                loop.run_forever()

    threading.Thread(target=run, name="function loop", daemon=True).start()
    return loop


class DaemonThreads(ThreadPoolExecutor):
    """A pool whose threads Python does not wait for when it exits. asyncio takes only a pool of this base class."""

    def __init__(self, width: int) -> None:
        super().__init__(width)
        self._width = width
        self._tasks = SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None]()
        self._daemons: list[threading.Thread] = []
        self._mutex, self._idle = threading.Lock(), threading.Semaphore(0)

    def submit(self, task: Callable[..., T], /, *arguments: Any, **named: Any) -> Future[T]:
        future = Future[T]()
        self._tasks.put((future, partial(task, *arguments, **named)))
        with self._mutex:
            if not self._idle.acquire(blocking=False) and len(self._daemons) < self._width:
                daemon = threading.Thread(target=copy_context().run, args=[self._serve], name="function", daemon=True)
                daemon.start()
                self._daemons.append(daemon)
        return future

    def close(self, patience: float) -> None:
        """Wait so many seconds for the tasks to end, and then leave them behind."""
        deadline = time.monotonic() + patience
        self._tasks.put(None)
        for daemon in self._daemons:
            daemon.join(max(0, deadline - time.monotonic()))

    def _serve(self) -> None:
        for future, task in iter(self._tasks.get, None):
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(task())
                except BaseException as error:
                    future.set_exception(error)
            del future, task
            self._idle.release()
        self._tasks.put(None)  # For the next thread.
