"""Answers rows from the results that are at hand, calls the function for the rest, and checkpoints what comes back."""

import threading
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import polars as pl
import pyarrow as pa

from fill_assets.engine.cells import Mask, spelled
from fill_assets.engine.digest import Digests, wide_digests
from fill_assets.engine.sources.function.calls import SAMPLE_ROWS, Caller, CallOutcome, Dispatcher, Failure, Forecaster
from fill_assets.engine.sources.function.definition import common_type
from fill_assets.engine.sources.function.result_store import ResultSample, ResultStore, sample_places
from fill_assets.engine.sources.function.results import as_arrays, shown
from fill_assets.engine.sources.lossless import Typed, typed
from fill_assets.engine.sources.values import NOT_EVALUATED
from fill_assets.errors import Refused
from fill_assets.executor import Executor
from fill_assets.iceberg.positions import Indices

_FIRST_RESULTS = 8
"""If none of so many fits the column, the function returns the wrong type."""
_FEWEST_FAILURES = 50
_NEARLY_ALL = 0.95
_WAY_ON = "Correct it and rerun; the results so far are checkpointed."
CHECKPOINT_ROWS = 1_000


@dataclass
class Answers:
    """The results for a slice of rows, by their indices in it, gathered as they come and given the column's type."""

    kind: pa.DataType | None
    """The column's type. Without one, the results stay as they came."""
    is_inferred: bool = False
    """The type came from the first results, so no result of another family is converted to it."""
    inferred_fields: Sequence[str] = ()
    """For several columns, those of which that is true."""
    pieces: list[tuple[Indices, pa.Array]] = field(default_factory=list)
    reasons: dict[int, str] = field(default_factory=dict)

    def add(self, at: Indices, results: pa.Array) -> dict[int, str]:
        """Take the results that fit the column, and return why each of the others does not, by its row."""
        values, unfit = self.typed(results)
        self.pieces.append((at, values))
        texts = spelled(results.take(list(unfit))).to_pylist() if unfit else []
        reasons = {
            int(at[place]): f"it returned {shown(text)}, but {why}"
            for (place, why), text in zip(unfit.items(), texts, strict=True)
        }
        self.reasons |= reasons
        return reasons

    def typed(self, results: pa.Array) -> Typed:
        if self.kind is None:
            return Typed(results, {})
        if self.is_inferred and not self._is_of_the_family(results.type):
            given = np.flatnonzero(results.is_valid()).tolist()
            return Typed(pa.nulls(len(results), self.kind), dict.fromkeys(given, f"that is of the type {results.type}"))
        return typed(results, self.kind)

    def _is_of_the_family(self, given: pa.DataType) -> bool:
        assert self.kind is not None
        if not (self.inferred_fields and pa.types.is_struct(given)):
            return common_type([self.kind, given]) is not None
        return all(common_type([self.kind[name].type, given[name].type]) is not None for name in self.inferred_fields)

    def spread(self, owners: Indices) -> Typed:
        """Give each row the answer of the row that `owners` names for it."""
        at = np.concatenate([np.empty(0, np.int64), *(at for at, _ in self.pieces)])
        values = pa.concat_arrays([pa.nulls(0, self.kind), *(values for _, values in self.pieces)])
        places = np.full(len(owners), -1)
        places[at] = np.arange(len(at))
        if not np.array_equal(taken := places[owners], np.arange(len(values))):
            values = values.take(pa.array(taken, mask=taken < 0))
        refused = np.flatnonzero(np.isin(owners, list(self.reasons))).tolist()
        return Typed(values, {row: self.reasons[owners[row]] for row in refused})


def _join(outcomes: list[CallOutcome], called: Indices, reasons: dict[int, str]) -> Iterator[tuple[Indices, pa.Array]]:
    """Join outcomes into one array for each type, adding to `reasons` the rows whose results no array can hold.

    An outcome's rows are places in `called`.
    """
    rows: list[int] = []
    cells: list[Any] = []
    by_type = defaultdict[pa.DataType, list[tuple[Indices, pa.Array]]](list)
    for span, result in outcomes:
        if isinstance(result, list):
            rows += span
            cells += result
        elif not isinstance(result, Failure):
            by_type[result.type].append((called[span.start : span.stop], result))
    at = called[rows]
    unfit: dict[int, str] = {}
    for places, results in as_arrays(cells, unfit):
        by_type[results.type].append((at[places], results))
    reasons |= {int(at[place]): reason for place, reason in unfit.items()}
    for pieces in by_type.values():
        indices, arrays = zip(*pieces, strict=True)
        yield pieces[0] if len(pieces) == 1 else (np.concatenate(indices), pa.concat_arrays(arrays))


class CallTally:
    """Counts what a function has returned and raised, and stops one that is plainly wrong."""

    def __init__(self, caller: Caller, fewest_failures: int) -> None:
        self._name, self._on_error, self._fewest_failures = caller.name, caller.settings.on_error, fewest_failures
        self.counts = Counter[str]()
        """Rows: `asked` for, `found` in the checkpoint, `called` for, `failed`, `fit` and `unfit`."""
        self.first_failure: Failure | None = None
        self.first_unfit = ""
        self._mutex = threading.Lock()

    def count(self, name: str, rows: int) -> None:
        with self._mutex:
            self.counts[name] += rows

    def note_failure(self, failure: Failure) -> None:
        self.first_failure = self.first_failure or failure
        self.count("failed", 1)
        if self._on_error == "fail":
            raise Refused(
                f"{self._name} failed for {failure.inputs}:{failure}{_WAY_ON}",
                'To leave such rows as they are, decorate it with fill_assets.function(on_error="skip").',
            )
        failed, tried = self.counts["failed"], self.counts["called"] + self.counts["found"]
        if failed >= max(self._fewest_failures, _NEARLY_ALL * tried):
            raise Refused(
                f"{self._name} failed for {failed:,} of its first {tried:,} rows, so it was stopped. "
                f"For {failure.inputs}:{failure}{_WAY_ON}"
            )

    def note_unfit(self, unfit: list[str]) -> None:
        self.first_unfit = self.first_unfit or next(iter(unfit), "")
        self.count("unfit", len(unfit))
        if self.counts["unfit"] >= _FIRST_RESULTS:
            self.require_some_fit()

    def require_some_fit(self) -> None:
        if self.counts["unfit"] and not (self.counts["fit"] or self.counts["found"]):
            raise Refused(f"No result of {self._name} fits its column: {self.first_unfit}. Return the column's type.")


class Spare(NamedTuple):
    """The result of a call that was made to infer a type. It goes to one row that has those inputs."""

    inputs: Digests
    result: pa.Array


class Runner:
    """One prepare's use of a function. Any number of threads may ask it for answers."""

    def __init__(
        self,
        caller: Caller,
        executor: Executor,
        store: ResultStore | None = None,
        forecaster: Forecaster | None = None,
        spares: Sequence[Spare] = (),
    ) -> None:
        self.caller, self.store, self.forecaster = caller, store, forecaster
        self.tally = CallTally(caller, SAMPLE_ROWS if forecaster else _FEWEST_FAILURES)
        self._dispatcher = Dispatcher(caller, executor, forecaster)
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
            caller = self.caller if answers.kind is None else replace(self.caller, kind=answers.kind)
            self._dispatcher.call(caller, given, part)
        return owners

    @property
    def most_unsaved(self) -> int:
        """How many results one slice may hold before it checkpoints them. The first are checked sooner."""
        counts = self.tally.counts
        is_proven = counts["fit"] or counts["called"] > CHECKPOINT_ROWS
        at_once = self._dispatcher.most_slices * min(2, self._dispatcher.width)  # Calls go on while a thread saves.
        return CHECKPOINT_ROWS // at_once if is_proven else _FIRST_RESULTS


@dataclass
class _Slice:
    """Receives the outcomes of the calls for one slice of rows, and checkpoints them."""

    runner: Runner
    inputs: list[pa.Array]
    digests: Digests
    answers: Answers
    missing: Mask
    _called: Indices = field(init=False)
    _unsaved: list[CallOutcome] = field(default_factory=list)
    _unsaved_rows: int = 0
    _mutex: threading.Lock = field(default_factory=threading.Lock)
    _saving: threading.RLock = field(default_factory=threading.RLock)

    def look_up(self) -> None:
        if not self.runner.store:
            return
        for places, results in self.runner.store.take(self.digests, np.flatnonzero(self.missing)):
            self._require_inferred_type_fits(self.answers.add(places, results))
            self.missing[places] = False
            self.runner.tally.count("found", len(places))

    def use(self, spares: list[Spare]) -> list[Spare]:
        """Give spare results to rows with their inputs, and return those that no row here can use."""
        if not spares:
            return []
        digests = wide_digests(self.inputs)
        unused = []
        for spare in spares:
            at = np.flatnonzero(self.missing & (digests == spare.inputs).all(axis=1))[:1]
            self.missing[at] = False
            if len(at):
                self._require_inferred_type_fits(self._accept(at, spare.result))
            else:
                unused.append(spare)
        return unused

    def choose_calls(self) -> Indices:
        wanted = np.flatnonzero(self.missing)
        count = self.runner.forecaster.sample(len(wanted)) if self.runner.forecaster else len(wanted)
        self.answers.reasons |= dict.fromkeys(wanted[count:].tolist(), NOT_EVALUATED)
        self._called = wanted[:count]
        return self._called

    def take(self, outcome: CallOutcome) -> None:
        self.runner.tally.count("called", len(outcome.rows))
        with self._mutex:
            if isinstance(outcome.result, Failure):
                self.answers.reasons[int(self._called[outcome.rows.start])] = outcome.result.exception
                self.runner.tally.note_failure(outcome.result)
            else:
                self._unsaved.append(outcome)
                self._unsaved_rows += len(outcome.rows)
        if self._unsaved_rows >= self.runner.most_unsaved:
            with self._saving:
                if self._unsaved_rows >= self.runner.most_unsaved:  # Another thread may have saved them by now.
                    self.flush()

    def flush(self) -> None:
        with self._saving:
            with self._mutex:
                outcomes, self._unsaved = self._unsaved, []
                self._unsaved_rows = 0
            reasons: dict[int, str] = {}
            for at, results in _join(outcomes, self._called, reasons):
                reasons |= self._accept(at, results)
            self.answers.reasons |= reasons
            self._require_inferred_type_fits(reasons)
            self.runner.tally.note_unfit(list(reasons.values()))

    def _accept(self, at: Indices, results: pa.Array) -> dict[int, str]:
        """Checkpoint the results that fit the column, and return why the others do not."""
        if unfit := self.answers.add(at, results):
            fitting = np.flatnonzero(~np.isin(at, list(unfit)))
            at, results = at[fitting], results.take(fitting)
        self.runner.tally.count("fit", len(results) - results.null_count)
        if self.runner.store and len(at):
            places = sample_places(results)
            inputs = [cells.take(at[places]) for cells in self.inputs]
            sample = ResultSample(inputs, self.answers.typed(results.take(places)).values)
            self.runner.store.add(self.digests[at], results, sample)
        return unfit

    def _require_inferred_type_fits(self, unfit: dict[int, str]) -> None:
        """A column whose type is only inferred is added for all of the results, or not at all."""
        if unfit and self.answers.is_inferred:
            raise Refused(
                f"The first results of {self.runner.caller.name} suggest the type {self.answers.kind} "
                f"for its new column, which does not hold them all: {next(iter(unfit.values()))}. "
                "Give the type with fill_assets.function(returns=...)."
            )


def _first_equal(digests: Digests) -> Indices:
    """Find, for each row, the first that has its digest."""
    frame = pl.DataFrame({"high": digests[:, 0], "low": digests[:, 1], "row": np.arange(len(digests))})
    return frame.select(pl.col("row").first().over("high", "low")).to_series().to_numpy()
