"""From a function's inputs to its results: batches, retries, and the rows that fail. It keeps nothing."""

import copy
import random
import time
import traceback
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa

from fill_assets.engine.sources.function.batches import Column, NoColumn, as_column
from fill_assets.engine.sources.function.results import as_cell, shown
from fill_assets.engine.sources.function.settings import AnyFunction, Settings
from fill_assets.errors import Refused
from fill_assets.executor import in_order, threads
from fill_assets.secrecy import redact_foreign

_FIRST_WAIT, _LONGEST_WAIT = 0.1, 30.0
_A_WHILE = 2.0
_MOST_FRAMES = 12
_NOT_THE_USERS = (str(Path(__file__).parents[3]) + "/", "<frozen ", str(Path(random.__file__).with_name("importlib")))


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


class Outcome(NamedTuple):
    rows: range
    result: Column | Failure
    """A failure is of one row."""


@dataclass(frozen=True)
class Caller:
    name: str
    called: AnyFunction
    settings: Settings
    parameters: Sequence[str]
    positional: int
    """So many of the first parameters cannot be given by name."""
    kind: pa.DataType | None = None
    """The column's type, which tells what a dict or a data frame stands for."""

    def arguments(self, inputs: Sequence[pa.Array]) -> list[Any]:
        """For each parameter, its cells as the function takes them."""
        return [cells if self.settings.batch else cells.to_pylist(maps_as_pydicts="lossy") for cells in inputs]

    def outcomes(self, arguments: Sequence[Any], rows: range, whole: bool = True) -> Iterator[Outcome]:
        """A batch that fails is halved until the rows at fault stand alone."""
        batched = self.settings.batch is not None
        given = [cells[rows.start : rows.stop] if batched else cells[rows.start] for cells in arguments]
        result = self._tried(given, self.settings.retries if whole or len(rows) == 1 else 0)
        if isinstance(result, Failure) and len(rows) > 1:
            for half in (rows[: len(rows) // 2], rows[len(rows) // 2 :]):
                yield from self.outcomes(arguments, half, whole=False)
        elif isinstance(result, Failure):
            yield Outcome(rows, result)
        else:
            yield Outcome(rows, self._of_batch(result, len(rows)) if batched else [as_cell(result, self.kind)])

    def for_a_while(self, arguments: Sequence[Any], calls: Sequence[range]) -> list[list[Outcome]]:
        """On a worker: the outcomes of the first calls. It answers soon, since only results that come back are kept."""
        deadline = time.monotonic() + _A_WHILE
        due = takewhile(lambda rows: rows == calls[0] or time.monotonic() < deadline, calls)
        if self.settings.concurrency == 1:
            return [list(self.outcomes(arguments, rows)) for rows in due]
        with threads(self.settings.concurrency) as pool:
            return list(in_order(lambda rows: list(self.outcomes(arguments, rows)), due, pool))

    def _tried(self, given: list[Any], retries: int) -> Any:
        named = dict(zip(self.parameters[self.positional :], given[self.positional :], strict=True))
        for attempt in range(retries + 1):
            if attempt:
                time.sleep(min(_LONGEST_WAIT, _FIRST_WAIT * 2 ** min(attempt - 1, 16)) * random.uniform(0.5, 1))
            try:
                result = self.called(*given[: self.positional], **named)
                return list(map(copy.deepcopy, result)) if isinstance(result, Iterator) else result
            except (Exception, SystemExit) as error:
                failure = Failure.of(error, self._spelled(given))
        return failure

    def _spelled(self, given: list[Any]) -> str:
        """The first row's inputs."""
        cells = [cell[0].as_py() for cell in given] if self.settings.batch else given
        return ", ".join(f"{name}={shown(cell)}" for name, cell in zip(self.parameters, cells, strict=True))

    def _of_batch(self, returned: object, rows: int) -> Column:
        try:
            return as_column(returned, rows, self.kind)
        except NoColumn as error:
            raise Refused(f"{self.name} returned {error}") from None
