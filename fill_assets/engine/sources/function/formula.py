"""Python functions as the formulas of columns."""

import json
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace

import pyarrow as pa

from fill_assets.advice import Advice, Option
from fill_assets.engine.cells import decoded, same
from fill_assets.engine.digest import wide_digests
from fill_assets.engine.sources.function.annotations import type_for_one, types_for_several
from fill_assets.engine.sources.function.calls import Caller, Forecaster
from fill_assets.engine.sources.function.definition import Parameters, common_type, imported
from fill_assets.engine.sources.function.gate import Lane
from fill_assets.engine.sources.function.outputs import Outputs
from fill_assets.engine.sources.function.result_store import ResultSample, ResultStore
from fill_assets.engine.sources.function.runner import Answers, Runner, Spare
from fill_assets.engine.sources.function.settings import AnyFunction, settings_of
from fill_assets.engine.sources.lossless import Typed
from fill_assets.engine.sources.sql.expression import split
from fill_assets.engine.sources.sql.references import SourceTypes
from fill_assets.engine.sources.values import SOURCE_PREFIX, Formula, Values
from fill_assets.engine.targets import locate
from fill_assets.errors import Refused, UsageError
from fill_assets.executor import Executor, current
from fill_assets.iceberg.new_columns import FieldPath
from fill_assets.iceberg.table_state import TableState
from fill_assets.iceberg.v3_types import holds_nanoseconds
from fill_assets.reporter import Reporter, counted

_NAME = r'\s*+(?:"(?:[^"]|"")+"\s*|[^=",]+)'
_TO_SEVERAL = re.compile(rf"({_NAME}(?:,{_NAME})+)=(.*)", re.DOTALL)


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
        self, assignments: Sequence[str], state: TableState, source_types: SourceTypes, chosen: Collection[str] = ()
    ) -> list[tuple[str, Formula]]:
        """Give each column its formula, which those of one assignment share. Any `chosen` are the only ones filled."""
        bound: list[tuple[str, Formula]] = []
        functions = []
        for assignment in assignments:
            columns, name = _sides(assignment, state)
            if self.unused:
                bound += [(column, _Unused(name)) for column in columns]
                continue
            called = self.given[assignment] if assignment in self.given else imported(name, self.folder)
            paths = [locate(state, column)[0] for column in columns]
            parameters = Parameters.of(name, called, state.arrow_schema, source_types or {})
            _require_values_of_python(name, called, parameters)
            outputs = Outputs(name, paths) if len(paths) > 1 else None
            kinds = _known_types(name, called, paths, outputs, state)
            kinds = {column: kind for column, kind in kinds.items() if column in chosen} or kinds
            caller = Caller(name, called, settings_of(called), list(parameters.columns), parameters.positional)
            if outputs:
                known = pa.struct((column, pa.null() if kind is None else kind) for column, kind in kinds.items())
                caller = replace(caller, outputs=outputs, kind=known)
            executor = current().local if self.dry_run else current()
            functions.append(Function(kinds, caller, parameters, self.dry_run, executor))
            bound += [(column, functions[-1]) for column in columns]
        _share_rates(functions)
        return bound


def _sides(assignment: str, state: TableState) -> tuple[list[str], str]:
    """Split A, B = FUNCTION into its columns and its function."""
    several = _TO_SEVERAL.fullmatch(assignment)
    singles = [f"{column} ={several[2]}" for column in re.findall(_NAME, several[1])] if several else [assignment]
    columns, names = zip(*split(singles, "call", "MODULE:FUNCTION"), strict=True)
    if several and locate(state, whole := several[1].strip())[1]:
        if any(locate(state, column)[1] for column in columns):
            raise UsageError(
                f"{whole!r} could be one column of {state.name} or several.",
                "Put each column's name in double quotes, or from Python in a tuple.",
            )
        return [whole], names[0]
    if not several and "," in columns[0] and not assignment.lstrip().startswith('"'):
        raise UsageError(Advice("{} {} lacks a name beside a comma.", Option("call"), repr(assignment)), "Correct it.")
    return list(columns), names[0]


def _known_types(
    name: str, called: AnyFunction, paths: Sequence[FieldPath], outputs: Outputs | None, state: TableState
) -> dict[str, pa.DataType | None]:
    """Give each column the type that it has, or else the one that the function declares, if any."""
    existing = {".".join(path): _type_at(path, state.arrow_schema) for path in paths}
    if outputs:
        declared = types_for_several(outputs, called)
    else:
        declared = {column: type_for_one(name, called, kind) for column, kind in existing.items()}
    return {column: declared[column] if kind is None else kind for column, kind in existing.items()}


def _require_values_of_python(name: str, called: AnyFunction, parameters: Parameters) -> None:
    own = (column for column in parameters.columns.values() if not column.name.startswith(SOURCE_PREFIX))
    for column in () if settings_of(called).batch else own:
        if holds_nanoseconds(column.type):
            raise Refused(
                f"{name} takes {column.name}, whose nanoseconds Python's datetime cannot hold. "
                "Have it take Arrow arrays, with @fill_assets.function(batch=1000)."
            )


def _type_at(path: FieldPath, schema: pa.Schema) -> pa.DataType | None:
    kind = pa.struct(schema)
    for name in path:
        if name not in kind.names:
            return None
        kind = kind[name].type
    return kind


def _share_rates(functions: Sequence["Function"]) -> None:
    """A function that several assignments name still has one rate."""
    for function in functions:
        sharing = [other for other in functions if other.caller.settings is function.caller.settings]
        function.caller = replace(function.caller, lane=Lane(sharing.index(function), len(sharing)))


def functions_of(values: Values) -> list["Function"]:
    return list(dict.fromkeys(formula for formula in values.formulas.values() if isinstance(formula, Function)))


@dataclass(eq=False)
class Function:
    """A Python function, bound to the columns that it fills and those that it reads."""

    columns: dict[str, pa.DataType | None]
    """With their types. That of a new column may be unknown until a sample tells it."""
    caller: Caller
    parameters: Parameters
    dry_run: DryRun | None
    executor: Executor
    is_costly: bool = True
    key: Sequence[str] = ()
    store: ResultStore | None = None
    _inferred: Sequence[str] = ()
    _spares: Sequence[Spare] = ()
    _runner: Runner | None = None

    @property
    def label(self) -> str:
        return ", ".join(self.columns)

    @property
    def assigned(self) -> list[str]:
        """Where there are several, all the columns of its assignment. Their order says what a tuple means."""
        return self.caller.outputs.names if self.caller.outputs else []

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
        return json.dumps([self.caller.name, str(self.caller.settings.version), self.inputs.names, *self.assigned])

    def result_type(self, column: str, sample: Callable[[], pa.RecordBatch]) -> pa.DataType:
        if self.columns[column] is None:
            self._infer_types(sample())
        return self.columns[column]

    def _infer_types(self, rows: pa.RecordBatch) -> None:
        answers = Answers(None)
        with closing(Runner(self.caller, self.executor)) as runner:
            if rows.num_rows:
                runner.answer(answers, self._cells(rows))
        if runner.tally.first_failure and not answers.pieces:
            raise Refused(f"{self.caller.name} failed for each row of a sample:{runner.tally.first_failure}Correct it.")
        runner.tally.require_some_fit()
        self._inferred = [column for column, kind in self.columns.items() if kind is None]
        for column in self._inferred:
            kind = common_type(self.part_for(column, results).type for _, results in answers.pieces)
            if kind is None:
                raise Refused(
                    f"No sample of {self.caller.name} tells the type of the new column {column}. "
                    "Annotate its result, or decorate it with fill_assets.function(returns=...)."
                )
            self.columns[column] = kind
        digests = wide_digests(self._cells(rows))
        self._spares = [
            Spare(digests[row], results.slice(place, 1))
            for at, results in answers.pieces
            for place, row in enumerate(at)
        ]

    def type_in(self, schema: pa.Schema) -> pa.DataType:
        """The type of its results: that of its one column, or a struct of its several."""
        kinds = [(column, schema.field(column).type) for column in self.columns]
        return pa.struct(kinds) if self.caller.outputs else kinds[0][1]

    def part_for(self, column: str, results: pa.Array) -> pa.Array:
        if not self.caller.outputs or pa.types.is_null(results.type):
            return results
        return results.flatten()[results.type.get_field_index(column)]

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
            self.dry_run.forecasts.append(Forecast(self.label, counts["asked"], forecaster.calls, forecaster.seconds))
        if counts["found"]:
            reporter.say(f"{counts['found']:,} results of {name} came from its checkpoint.")
        if failure := runner.tally.first_failure:
            reporter.warn(
                f"{name} failed for {counts['failed']:,} inputs, whose rows are skipped. "
                f"For {failure.inputs}:{failure}refusals.parquet lists them."
            )

    def evaluate(self, rows: pa.RecordBatch, kind: pa.DataType, again: bool = False) -> Typed:
        assert self._runner is not None
        answers = Answers(kind, bool(self._inferred), self._inferred if self.caller.outputs else ())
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

    def result_type(self, column: str, sample: Callable[[], pa.RecordBatch]) -> pa.DataType:
        return pa.string()

    def evaluate(self, rows: pa.RecordBatch, kind: pa.DataType, again: bool = False) -> Typed:
        raise AssertionError("Only a prepare calls a function.")
