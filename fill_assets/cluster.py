"""A Dask cluster. Its scheduler gives a killed worker's tasks to another, so a task may run twice."""

import pickle
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

from fill_assets.advice import Advice, Option
from fill_assets.errors import Refused, Unfinished, first_line
from fill_assets.executor import Pool

T = TypeVar("T")


@dataclass(frozen=True)
class Cluster(Pool):
    def send(self, function: Callable[..., T], *arguments: Any) -> Future[T]:
        """The task travels as bytes. Dask's scheduler would otherwise load it too, and so open the table."""
        import cloudpickle

        try:
            task = cloudpickle.dumps((function, arguments))
        except (pickle.PicklingError, TypeError) as error:
            raise Refused(
                f"The work cannot be sent to a worker ({first_line(error)}).",
                "Define a function at the top of a module, and let it open its connections itself.",
            ) from None
        return self.executor.submit(_on_a_worker, task)

    def call(self, function: Callable[..., T], *arguments: Any) -> T:
        return self.send(function, *arguments).result()


def _on_a_worker(task: bytes) -> Any:
    try:
        function, arguments = pickle.loads(task)
    except (ImportError, AttributeError) as error:
        raise Refused(f"A worker lacks some code ({first_line(error)}). Install the same code on each.") from None
    return function(*arguments)


@contextmanager
def connect(scheduler: str) -> Iterator[Cluster]:
    try:
        import dask.config
        from distributed import Client, KilledWorker
    except ImportError:
        raise Refused(
            Advice("{} needs Dask.", Option("scheduler")), "Install fill-comment-fields with its `cluster` extra."
        ) from None
    try:
        client = Client(scheduler, timeout=15, set_as_default=False)
        client.wait_for_workers(1, timeout=60)
    except (OSError, ValueError) as error:
        raise Refused(
            f"No Dask workers answer at {scheduler} ({first_line(error)}).", Advice("Check {}.", Option("scheduler"))
        ) from None
    with client, dask.config.set({"distributed.admin.large-graph-warning-threshold": "1TB"}):
        try:
            yield Cluster(client.get_executor(pure=False), sum(client.nthreads().values()))
        except KilledWorker:
            raise Unfinished("Several Dask workers died on one task. Nothing is lost; check them and rerun.") from None
