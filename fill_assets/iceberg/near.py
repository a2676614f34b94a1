"""Where a table's data files are read: here, or on the workers of the cluster that its catalog was given."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial, wraps
from typing import Concatenate, ParamSpec, TypeVar

from fill_assets import budget
from fill_assets.executor import busy_threads, in_order, threads
from fill_assets.iceberg.table_state import TableState

P = ParamSpec("P")
A = TypeVar("A")
B = TypeVar("B")


def near_the_data(function: Callable[Concatenate[TableState, P], B]) -> Callable[Concatenate[TableState, P], B]:
    """For a function that only reads, and whose arguments and result can be pickled."""

    @wraps(function)
    def placed(state: TableState, /, *arguments: P.args, **named: P.kwargs) -> B:
        if state.cluster is None:
            return function(state, *arguments, **named)
        return state.cluster.call(partial(placed, **named), state, *arguments)

    return placed


def readers(state: TableState) -> int:
    """How many threads to read with. With a cluster, each mostly waits for a worker."""
    return min(state.cluster.width + 1, budget.current().answers) if state.cluster else busy_threads()


def reading(state: TableState, function: Callable[[A], B], items: Iterable[A]) -> Iterator[B]:
    """`in_order`, for a function that reads data files."""
    with threads(readers(state)) as pool:
        yield from in_order(function, items, pool)
