"""Python functions as the formulas of columns."""

import inspect
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field

import pyarrow as pa

from fill_assets.advice import Advice, Option
from fill_assets.engine.cells import decoded, same
from fill_assets.engine.digest import wide_digests
from fill_assets.engine.sources.function.calls import Caller, Forecaster
from fill_assets.engine.sources.function.definition import Parameters, common_type, declared_by, declared_type, imported
from fill_assets.engine.sources.function.result_store import ResultSample, ResultStore
from fill_assets.engine.sources.function.runner import Answers, Runner, Spare
from fill_assets.engine.sources.function.settings import AnyFunction, settings_of
from fill_assets.engine.sources.lossless import Typed
from fill_assets.engine.sources.sql.expression import split
from fill_assets.engine.sources.sql.references import SourceTypes
from fill_assets.engine.sources.values import SOURCE_PREFIX, Formula
from fill_assets.engine.targets import locate
from fill_assets.errors import Refused, UsageError
from fill_assets.executor import Executor, current
from fill_assets.iceberg.table_state import TableState
from fill_assets.reporter import Reporter, counted


@dataclass(frozen=True)
class Forecast:
    """What a function would cost, from a dry run's sample."""

    column: str
    rows: int
    """The rows whose cell could change."""
    calls: int
    seconds: float

    def __str__(self) -> str:
        calls, rows = counted(self.calls, "call"), counted(self.rows, "row")
        return f"{self.column}: {calls} for {rows}, in about {counted(round(self.seconds), 'second')}."


@dataclass(frozen=True)
class DryRun:
    """Each function is called for a sample, keeps nothing, and adds its forecast."""

    forecasts: list[Forecast] = field(default_factory=list)


@dataclass(frozen=True)
class Functions:
    """The functions of a request: where they come from, and whether they are really called."""

    given: Mapping[str, AnyFunction] = field(default_factory=dict)
    """By their assignments. Any other is imported."""
    dry_run: DryRun | None = None
    unused: bool = False
    """None is imported, so the source can show its rows but not be prepared."""
    folder: str | None = None
    """Where modules are looked for first, in place of the current folder."""

    def bind(
        self, assignments: Sequence[str], state: TableState, source_types: SourceTypes
    ) -> list[tuple[str, Formula]]:
        bound: list[tuple[str, Formula]] = []
        for assignment, (column, name) in zip(assignments, split(assignments, "call", "MODULE:FUNCTION"), strict=True):
            if self.unused:
                bound.append((column, _Unused(name)))
                continue
            path, is_present = locate(state, column)
            if "," in column and not is_present:
                advice = Advice("Give {} for each, or return a dict for a struct.", Option("call"))
                raise UsageError(f"{state.name} has no column {column!r}, and a function fills one column.", advice)
            called = self.given[assignment] if assignment in self.given else imported(name, self.folder)
            _require_supported(name, called)
            parameters = Parameters.of(name, called, state.arrow_schema, source_types or {})
            caller = Caller(name, called, settings_of(called), list(parameters.columns), parameters.positional)
            executor = current().local if self.dry_run else current()
            bound.append((column, Function(".".join(path), caller, parameters, self.dry_run, executor)))
        return bound


def _require_supported(name: str, called: AnyFunction) -> None:
    returns = settings_of(called).returns
    if returns is not None and declared_type(returns) is None:
        raise UsageError(f"{name} has returns={returns!r}. Give a pyarrow type, or one like list[float].")
    if inspect.iscoroutinefunction(inspect.unwrap(called)):
        raise UsageError(f"{name} is async. Give a plain function, and set its concurrency to run several at once.")


@dataclass
class Function:
    """A Python function, bound to the column that it fills and the columns that it reads."""

    column: str
    caller: Caller
    parameters: Parameters
    dry_run: DryRun | None
    executor: Executor
    is_costly: bool = True
    key: Sequence[str] = ()
    store: ResultStore | None = None
    _is_inferred: bool = False
    _spares: Sequence[Spare] = ()
    _runner: Runner | None = None

    @property
    def inputs(self) -> pa.Schema:
        return pa.schema(self.parameters.columns.values())

    @property
    def reads(self) -> Sequence[str]:
        return list(dict.fromkeys(name for name in self.inputs.names if not name.startswith(SOURCE_PREFIX)))

    @property
    def source_reads(self) -> Sequence[str]:
        return [name.removeprefix(SOURCE_PREFIX) for name in self.inputs.names if name.startswith(SOURCE_PREFIX)]

    @property
    def canonical(self) -> str:
        return json.dumps([self.caller.name, str(self.caller.settings.version), self.inputs.names])

    def result_type(self, sample: Callable[[], pa.RecordBatch]) -> pa.DataType:
        if (kind := declared_by(self.caller.called, self.caller.settings)) is not None:
            return kind
        rows = sample()
        answers = Answers(None)
        with closing(Runner(self.caller, self.executor)) as runner:
            if rows.num_rows:
                runner.answer(answers, self._cells(rows))
        if runner.tally.first_failure and not answers.pieces:
            raise Refused(f"{self.caller.name} failed for each row of a sample:{runner.tally.first_failure}Correct it.")
        runner.tally.require_some_fit()
        if (kind := common_type(results.type for _, results in answers.pieces)) is None:
            raise Refused(
                f"No sample of {self.caller.name} tells the type of the new column {self.column}. "
                "Annotate its result, or decorate it with fill_assets.function(returns=...)."
            )
        digests = wide_digests(self._cells(rows))
        self._is_inferred = True
        self._spares = [
            Spare(digests[row], results.slice(place, 1))
            for at, results in answers.pieces
            for place, row in enumerate(at)
        ]
        return kind

    def repeats(self, sample: ResultSample) -> bool:
        """Call the function for a checkpoint's sample, and tell whether it gives the same results."""
        answers = Answers(sample.results.type)
        with closing(Runner(self.caller, self.executor)) as runner:
            results, reasons = answers.spread(runner.answer(answers, sample.inputs))
        return not reasons and bool(same(results, sample.results).all())

    @contextmanager
    def running(self, reporter: Reporter) -> Iterator[None]:
        forecaster = Forecaster(self.caller.settings) if self.dry_run else None
        spares = () if self.dry_run else self._spares
        with closing(Runner(self.caller, self.executor, self.store, forecaster, spares)) as runner:
            self._runner = runner
            yield
        runner.tally.require_some_fit()
        counts, name = runner.tally.counts, self.caller.name
        if self.dry_run and forecaster:
            self.dry_run.forecasts.append(Forecast(self.column, counts["asked"], forecaster.calls, forecaster.seconds))
        if counts["found"]:
            reporter.say(f"{counts['found']:,} results of {name} came from its checkpoint.")
        if failure := runner.tally.first_failure:
            reporter.warn(
                f"{name} failed for {counts['failed']:,} inputs, whose rows are skipped. "
                f"For {failure.inputs}:{failure}refusals.parquet lists them."
            )

    def evaluate(self, rows: pa.RecordBatch, kind: pa.DataType, again: bool = False) -> Typed:
        assert self._runner is not None
        answers = Answers(kind, self._is_inferred)
        key = [decoded(rows[name]) for name in self.key]
        return answers.spread(self._runner.answer(answers, self._cells(rows), key))

    def _cells(self, rows: pa.RecordBatch) -> list[pa.Array]:
        return [decoded(rows[name]) for name in self.inputs.names]


@dataclass(frozen=True)
class _Unused:
    canonical: str
    reads: Sequence[str] = ()
    source_reads: Sequence[str] = ()
    is_costly: bool = True

    def result_type(self, sample: Callable[[], pa.RecordBatch]) -> pa.DataType:
        return pa.string()

    def evaluate(self, rows: pa.RecordBatch, kind: pa.DataType, again: bool = False) -> Typed:
        raise AssertionError("Only a prepare calls a function.")
