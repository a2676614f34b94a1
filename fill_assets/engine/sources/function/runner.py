"""Answers rows from the results that are at hand, calls the function for the rest, and checkpoints what comes back."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import polars as pl
import pyarrow as pa

from fill_assets.engine.cells import Mask
from fill_assets.engine.digest import Digests, wide_digests
from fill_assets.engine.sources.function.answers import Answers, joined
from fill_assets.engine.sources.function.calls import Caller, Failure, Outcome
from fill_assets.engine.sources.function.dispatch import Dispatcher
from fill_assets.engine.sources.function.forecast import SAMPLE_ROWS, Forecaster
from fill_assets.engine.sources.function.kept_results import KeptResults, Sample, sample_places
from fill_assets.engine.sources.function.tally import FEWEST_FAILURES, FIRST_RESULTS, Tally
from fill_assets.engine.sources.values import NOT_EVALUATED
from fill_assets.errors import Refused
from fill_assets.executor import Executor
from fill_assets.iceberg.positions import Indices

KEEP_ROWS = 1_000


@dataclass(frozen=True)
class Spare:
    """The result of a call that was made to infer a type. It goes to one row that has those inputs."""

    inputs: Digests
    result: pa.Array


class Run:
    """One prepare's use of a function. Any number of threads may ask it for answers."""

    def __init__(
        self,
        caller: Caller,
        executor: Executor,
        kept: KeptResults | None = None,
        forecaster: Forecaster | None = None,
        spares: Sequence[Spare] = (),
    ) -> None:
        self.caller, self.kept, self.forecaster = caller, kept, forecaster
        self.tally = Tally(caller, SAMPLE_ROWS if forecaster else FEWEST_FAILURES)
        self._dispatcher = Dispatcher(caller.settings, executor, forecaster)
        self._spares = list(spares)
        self._mutex = threading.Lock()

    def close(self) -> None:
        self._dispatcher.close()

    def answer(self, answers: Answers, inputs: list[pa.Array], key: Sequence[pa.Array] = ()) -> Indices:
        """Add to `answers`, and return for each row the row that has its answer: itself, unless calls are shared."""
        is_pure = self.caller.settings.pure
        digests = wide_digests(inputs if is_pure else [*key, *inputs])
        rows = np.arange(len(digests))
        owners = _first_equal(digests) if is_pure else rows
        part = _Slice(self, inputs, digests, answers, missing=owners == rows)
        self.tally.count("asked", len(rows))
        part.look_up()
        with self._mutex:
            self._spares = part.use(self._spares)
        called = part.choose_calls()
        if len(called):
            given = inputs if len(called) == len(rows) else [cells.take(called) for cells in inputs]
            self._dispatcher.call(replace(self.caller, kind=answers.kind), given, part)
        return owners

    @property
    def most_unkept(self) -> int:
        """For one slice, of the few that can be at work at once. The first results are looked at sooner."""
        counts = self.tally.counts
        is_proven = counts["fit"] or counts["called"] > KEEP_ROWS
        return KEEP_ROWS // self._dispatcher.most_jobs if is_proven else FIRST_RESULTS


@dataclass
class _Slice:
    run: Run
    inputs: list[pa.Array]
    digests: Digests
    answers: Answers
    missing: Mask
    _called: Indices = field(init=False)
    _unkept: list[Outcome] = field(default_factory=list)
    _unkept_rows: int = 0
    _mutex: threading.RLock = field(default_factory=threading.RLock)

    def look_up(self) -> None:
        wanted = np.flatnonzero(self.missing)
        for places, results in self.run.kept.take(self.digests, wanted) if self.run.kept else ():
            self._require_held(self.answers.add(places, results))
            self.missing[places] = False
            self.run.tally.count("found", len(places))

    def use(self, spares: list[Spare]) -> list[Spare]:
        """Return those that no row here can use."""
        if not spares:
            return []
        digests, unused = wide_digests(self.inputs), []
        for spare in spares:
            at = np.flatnonzero(self.missing & (digests == spare.inputs).all(axis=1))[:1]
            self.missing[at] = False
            if len(at):
                self._require_held(self._accept(at, spare.result))
            else:
                unused.append(spare)
        return unused

    def choose_calls(self) -> Indices:
        wanted = np.flatnonzero(self.missing)
        count = self.run.forecaster.sample(len(wanted)) if self.run.forecaster else len(wanted)
        self.answers.reasons |= dict.fromkeys(wanted[count:].tolist(), NOT_EVALUATED)
        self._called = wanted[:count]
        return self._called

    def take(self, outcome: Outcome) -> None:
        self.run.tally.count("called", len(outcome.rows))
        with self._mutex:
            if isinstance(outcome.result, Failure):
                self.answers.reasons[int(self._called[outcome.rows.start])] = outcome.result.exception
                self.run.tally.note_failure(outcome.result)
            else:
                self._unkept.append(outcome)
                self._unkept_rows += len(outcome.rows)
            if self._unkept_rows >= self.run.most_unkept:
                self.flush()

    def flush(self) -> None:
        with self._mutex:
            outcomes, self._unkept, self._unkept_rows = self._unkept, [], 0
            reasons = dict[int, str]()
            for at, results in joined(outcomes, self._called, reasons):
                reasons |= self._accept(at, results)
            self.answers.reasons |= reasons
            self._require_held(reasons)
            self.run.tally.note_unfit(list(reasons.values()))

    def _accept(self, at: Indices, results: pa.Array) -> dict[int, str]:
        """Checkpoint the results that fit the column, and return why the others do not."""
        if unfit := self.answers.add(at, results):
            fitting = np.flatnonzero(~np.isin(at, list(unfit)))
            at, results = at[fitting], results.take(fitting)
        self.run.tally.count("fit", len(results) - results.null_count)
        if self.run.kept and len(at):
            places = sample_places(results)
            inputs = [cells.take(at[places]) for cells in self.inputs]
            sample = Sample(inputs, self.answers.typed(results.take(places)).values)
            self.run.kept.add(self.digests[at], results, sample)
        return unfit

    def _require_held(self, unfit: dict[int, str]) -> None:
        """A column whose type is only inferred is added for all of the results, or not at all."""
        if unfit and self.answers.is_inferred:
            raise Refused(
                f"The first results of {self.run.caller.name} suggest the type {self.answers.kind} for its new column, "
                f"which does not hold them all: {next(iter(unfit.values()))}. "
                "Give the type with fill_assets.function(returns=...)."
            )


def _first_equal(digests: Digests) -> Indices:
    """For each row, the first that has its digest."""
    frame = pl.DataFrame({"high": digests[:, 0], "low": digests[:, 1], "row": np.arange(len(digests))})
    return frame.select(pl.col("row").first().over("high", "low")).to_series().to_numpy()
