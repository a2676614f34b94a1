"""One prepare's use of a function: what is kept is looked up, and the rest is called for and kept as it comes."""

import threading
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from itertools import accumulate, chain, islice, pairwise, repeat, takewhile
from statistics import median_low
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa

from fill_assets.engine.cells import spelled
from fill_assets.engine.digest import Digests, wide_digests
from fill_assets.engine.sources.function_calls import Caller, Failure, Outcome
from fill_assets.engine.sources.function_values import as_arrays
from fill_assets.engine.sources.kept_results import KeptResults
from fill_assets.engine.sources.lossless import Typed, typed
from fill_assets.engine.sources.values import NOT_EVALUATED
from fill_assets.errors import Refused, Unfinished
from fill_assets.lake.catalog.positions import Indices
from fill_assets.lake.cluster import Cluster
from fill_assets.lake.workers import busy_threads
from fill_assets.secrecy import redact

KEEP_ROWS, KEEP_SECONDS = 1_000, 5.0
SAMPLE_ROWS = 16
"""A dry run calls the function for so many."""
_SMALL_BATCH = 2
_FEWEST_SENT, _MOST_SENT = 16, 4_096
_FIRST_RESULTS = 8
"""If none of so many fits the column, the function returns the wrong type."""
_FEWEST_FAILURES, _NEARLY_ALL = 50, 0.95
_WAY_ON = "Correct it and rerun; the results so far are kept."


@dataclass
class Answers:
    """For some distinct inputs, by their indices."""

    kind: pa.DataType | None
    """The column's type. Without one, the results stay as they came."""
    pieces: list[tuple[Indices, pa.Array]] = field(default_factory=list)
    reasons: dict[int, str] = field(default_factory=dict)

    def add(self, at: Indices, results: pa.Array) -> dict[int, str]:
        """Take those that fit the column, and return why each of the others does not, by its place in `results`."""
        values, unfit = Typed(results, {}) if self.kind is None else typed(results, self.kind)
        self.pieces.append((at, values))
        shown = spelled(results.take(list(unfit))).to_pylist() if unfit else []
        return {
            place: f"it returned {redact(text)[:80]!r}, but {why}"
            for (place, why), text in zip(unfit.items(), shown, strict=True)
        }

    def spread(self, owners: Indices) -> Typed:
        """For rows that each have the input at their index in `owners`."""
        at = np.concatenate([np.empty(0, np.int64), *(at for at, _ in self.pieces)])
        values = pa.concat_arrays([pa.nulls(0, self.kind), *(values for _, values in self.pieces)])
        places = np.full(len(owners), -1)
        places[at] = np.arange(len(at))
        if not np.array_equal(taken := places[owners], np.arange(len(values))):
            values = values.take(pa.array(taken, mask=taken < 0))
        refused = np.flatnonzero(np.isin(owners, list(self.reasons))).tolist()
        return Typed(values, {row: self.reasons[owners[row]] for row in refused})


class Run:
    """Any number of threads may ask it for answers. All calls are made on its own threads, or sent by them."""

    def __init__(self, caller: Caller, kept: KeptResults, dry: bool, cluster: Cluster | None = None) -> None:
        self.caller, self.kept, self.dry, self.cluster = caller, kept, dry, cluster
        self.width = 2 * cluster.width if cluster else caller.settings.concurrency
        """The number of its threads. A worker has its next calls waiting while it makes some."""
        self.counts = Counter[str]()
        """Rows `asked` for, and inputs: `found`, `called`, `failed`, `fit`, `unfit` and, in a dry run, `uncalled`."""
        self.timings: dict[int, list[float]] = {}
        """In a dry run, the seconds of each call by its number of rows."""
        self.first_failure: Failure | None = None
        self.stopped: BaseException | None = None
        self._first_unfit = ""
        self._sample_left = SAMPLE_ROWS
        self._mutex = threading.Lock()
        self._pool = ThreadPoolExecutor(self.width, "function")

    def close(self) -> None:
        """Let the calls in flight end, and keep their results."""
        self.stopped = self.stopped or Unfinished("The function was stopped.")
        self._pool.shutdown()
        self.kept.close()

    def answers(self, inputs: list[pa.Array], kind: pa.DataType | None) -> tuple[Answers, Indices]:
        """Rows with equal inputs share a call. With the answers comes the index of each row's."""
        digests = wide_digests(inputs)
        firsts, owners = _distinct(digests)
        digests, answers, missing = digests[firsts], Answers(kind), np.ones(len(firsts), bool)
        for at, results in self.kept.find(digests):
            unfit = answers.add(at, results)
            answers.reasons |= {int(at[place]): reason for place, reason in unfit.items()}
            missing[at] = False
        wanted = np.flatnonzero(missing)
        self.count(asked=len(owners), found=len(firsts) - len(wanted))
        if self.dry:
            wanted = self._sampled(wanted, answers)
        if len(wanted):
            given = inputs if len(wanted) == len(owners) else [cells.take(firsts[wanted]) for cells in inputs]
            self._call(_Job(self, self.caller.arguments(given), wanted, digests, answers))
        return answers, owners

    def count(self, **counts: int) -> None:
        with self._mutex:
            self.counts.update(counts)

    def calls(self, rows: int) -> Iterator[range]:
        """A dry run begins with two small batches, which tell the cost of a call from that of a row."""
        size = self.caller.settings.batch or 1
        first = [min(size, _SMALL_BATCH)] * 2 if self.dry else []
        starts = takewhile(lambda start: start < rows, accumulate(chain(first, repeat(size)), initial=0))
        return (range(*edges) for edges in pairwise(chain(starts, [rows])))

    def forecast_seconds(self) -> float:
        """The median leaves out a first call that loads a model."""
        if not self.timings:
            return 0
        (few, quick), (many, slow) = ((n, median_low(self.timings[n])) for n in (min(self.timings), max(self.timings)))
        per_row = slow / many if few == many else max(0, slow - quick) / (many - few)
        calls, rows = self.counts["calls"], self.counts["called"] + self.counts["uncalled"]
        return (calls * max(0, quick - few * per_row) + rows * per_row) / min(self.caller.settings.concurrency, calls)

    def note_failure(self, failure: Failure) -> None:
        name, self.first_failure = self.caller.name, self.first_failure or failure
        self.count(failed=1)
        if self.caller.settings.on_error == "fail":
            raise Refused(
                f"{name} failed for {failure.inputs}:{failure}{_WAY_ON}",
                'To leave such rows as they are, decorate it with fill_assets.function(on_error="skip").',
            )
        failed, tried = self.counts["failed"], self.counts["called"] + self.counts["found"]
        if failed >= max(SAMPLE_ROWS if self.dry else _FEWEST_FAILURES, _NEARLY_ALL * tried):
            raise Refused(
                f"{name} failed for {failed:,} of its first {tried:,} rows, so it was stopped. "
                f"For {failure.inputs}:{failure}{_WAY_ON}"
            )

    def note_results(self, fit: int, unfit: list[str]) -> None:
        self._first_unfit = self._first_unfit or next(iter(unfit), "")
        self.count(fit=fit, unfit=len(unfit))
        if self.counts["unfit"] >= _FIRST_RESULTS:
            self.require_some_fit()

    def require_some_fit(self) -> None:
        if self.counts["unfit"] and not (self.counts["fit"] or self.counts["found"]):
            raise Refused(
                f"No result of {self.caller.name} fits its column: {self._first_unfit}. Return the column's type."
            )

    @property
    def most_unkept(self) -> int:
        """For one job, of the few that can be at work at once. The first results are looked at sooner."""
        proven = self.counts["fit"] or self.counts["called"] > KEEP_ROWS
        jobs = self.width if self.cluster else min(self.width, busy_threads())
        return KEEP_ROWS // jobs if proven else _FIRST_RESULTS

    def _sampled(self, wanted: Indices, answers: Answers) -> Indices:
        with self._mutex:
            taken = min(self._sample_left, len(wanted))
            self._sample_left -= taken
        self.count(uncalled=len(wanted) - taken, calls=-(-len(wanted) // (self.caller.settings.batch or 1)))
        answers.reasons |= dict.fromkeys(wanted[taken:].tolist(), NOT_EVALUATED)
        return wanted[:taken]

    def _call(self, job: "_Job") -> None:
        if not self.stopped:
            workers = [self._pool.submit(job.work) for _ in range(self.width)]
            while wait(workers, KEEP_SECONDS).not_done:
                job.keep()
        if self.stopped:
            raise self.stopped


class _Job:
    """The calls for one slice of rows, which each of the run's threads takes from in turn."""

    def __init__(self, run: Run, arguments: list[Any], wanted: Indices, digests: Digests, answers: Answers) -> None:
        self._run, self._arguments, self._wanted, self._digests = run, arguments, wanted, digests
        self._answers, self._calls = answers, run.calls(len(wanted))
        self._rows_left = len(wanted)
        self._unkept: list[Outcome] = []
        self._unkept_rows = 0
        self._mutex = threading.RLock()

    def work(self) -> None:
        run = self._run
        try:
            try:
                while not run.stopped and (calls := self._next()):
                    self._take(self._sent(run.cluster, calls) if run.cluster else self._made(calls[0]))
            finally:
                self.keep()
        except BaseException as error:  # Whoever waits for the run raises it.
            run.stopped = run.stopped or error

    def keep(self) -> None:
        with self._mutex:
            unkept, self._unkept, self._unkept_rows = self._unkept, [], 0
            fit, reasons = 0, dict[int, str]()
            for at, results in self._arrays(unkept, reasons):
                unfit = self._answers.add(at, results)
                reasons |= {int(at[place]): reason for place, reason in unfit.items()}
                if unfit:
                    fitting = np.setdiff1d(np.arange(len(at)), list(unfit))
                    at, results = at[fitting], results.take(fitting)
                if len(at) and not self._run.dry:
                    self._run.kept.add(self._digests[at], results)
                fit += len(results) - results.null_count
            self._answers.reasons |= reasons
            self._run.note_results(fit, list(reasons.values()))

    def _next(self) -> list[range]:
        """One call. A worker gets a share of what is left, so that all end at about the same time."""
        run, settings = self._run, self._run.caller.settings
        with self._mutex:
            rows = min(max(self._rows_left // run.width, _FEWEST_SENT), _MOST_SENT)
            count = max(settings.concurrency, rows // (settings.batch or 1)) if run.cluster else 1
            calls = list(islice(self._calls, count))
            self._rows_left -= sum(map(len, calls))
        return calls

    def _made(self, rows: range) -> Iterator[Outcome]:
        started = time.perf_counter()
        yield from self._run.caller.outcomes(self._arguments, rows)
        if self._run.dry:
            self._run.timings.setdefault(len(rows), []).append(time.perf_counter() - started)

    def _sent(self, cluster: Cluster, calls: list[range]) -> Iterator[Outcome]:
        while calls and not self._run.stopped:
            first, last = calls[0].start, calls[-1].stop
            own = [
                cells[first:last] if isinstance(cells, list) else cells.take(np.arange(first, last))
                for cells in self._arguments
            ]
            made = cluster.call(self._run.caller.for_a_while, own, [_shifted(rows, -first) for rows in calls])
            yield from (Outcome(_shifted(rows, first), result) for outcomes in made for rows, result in outcomes)
            calls = calls[len(made) :]

    def _take(self, outcomes: Iterator[Outcome]) -> None:
        run = self._run
        for outcome in outcomes:
            run.count(called=len(outcome.rows))
            with self._mutex:
                if isinstance(outcome.result, Failure):
                    self._answers.reasons[int(self._wanted[outcome.rows.start])] = outcome.result.exception
                    run.note_failure(outcome.result)
                else:
                    self._unkept.append(outcome)
                    self._unkept_rows += len(outcome.rows)
                if self._unkept_rows >= run.most_unkept:
                    self.keep()
            if run.stopped and not run.cluster:  # A worker's outcomes are already paid for.
                return

    def _arrays(self, outcomes: list[Outcome], reasons: dict[int, str]) -> Iterator[tuple[Indices, pa.Array]]:
        """The outcomes joined into one array for each type."""
        rows: list[int] = []
        cells: list[Any] = []
        by_type: dict[pa.DataType, list[tuple[Indices, pa.Array]]] = {}
        for span, result in outcomes:
            if isinstance(result, list):
                rows += span
                cells += result
            elif not isinstance(result, Failure):
                by_type.setdefault(result.type, []).append((self._wanted[span.start : span.stop], result))
        at, unheld = self._wanted[rows], dict[int, str]()
        for places, results in as_arrays(cells, self._answers.kind, unheld):
            by_type.setdefault(results.type, []).append((at[places], results))
        reasons |= {int(at[place]): reason for place, reason in unheld.items()}
        for pieces in by_type.values():
            indices, arrays = zip(*pieces, strict=True)
            yield pieces[0] if len(pieces) == 1 else (np.concatenate(indices), pa.concat_arrays(arrays))


def _shifted(rows: range, by: int) -> range:
    return range(rows.start + by, rows.stop + by)


def _distinct(digests: Digests) -> tuple[Indices, Indices]:
    """The first row with each digest, in order, and for each row which of those it equals."""
    rows, ordered = np.arange(len(digests)), np.sort(digests[:, 0])
    if not (ordered[1:] == ordered[:-1]).any():
        return rows, rows
    frame = pl.DataFrame({"high": digests[:, 0], "low": digests[:, 1], "row": rows})
    first = frame.select(pl.col("row").first().over("high", "low")).to_series().to_numpy()
    return rows[first == rows], (np.cumsum(first == rows) - 1)[first]
