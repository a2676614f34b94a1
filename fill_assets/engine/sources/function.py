"""Values from a Python function: finding it, holding its parameters against the table, and its place as a formula."""

import importlib
import inspect
import json
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field

import pyarrow as pa

from fill_assets.advice import Advice, Option
from fill_assets.engine.cells import decoded
from fill_assets.engine.sources.expression import split
from fill_assets.engine.sources.function_calls import Caller, Failure
from fill_assets.engine.sources.function_run import Run
from fill_assets.engine.sources.function_settings import AnyFunction, bound_values, settings_of
from fill_assets.engine.sources.function_values import declared_type
from fill_assets.engine.sources.kept_results import KeptResults
from fill_assets.engine.sources.lossless import Typed
from fill_assets.engine.sources.references import CopyTypes
from fill_assets.engine.sources.values import COPY, Formula
from fill_assets.engine.spec import matching_name, nearest
from fill_assets.engine.targets import fill_name
from fill_assets.errors import Refused, UsageError
from fill_assets.lake.catalog.projection import is_list
from fill_assets.lake.catalog.state import TableState
from fill_assets.lake.cluster import Cluster
from fill_assets.lake.reporter import Reporter
from fill_assets.lake.workdir import WorkDir

_OF_THE_COPY = "source_"


@dataclass(frozen=True)
class Forecast:
    """What a function would cost, from a dry run's sample."""

    column: str
    rows: int
    """Those whose cell could change, even if their result is already kept."""
    calls: int
    seconds: float

    def __str__(self) -> str:
        return f"{self.column}: {self.calls:,} calls for {self.rows:,} rows, in about {self.seconds:,.0f} seconds."


@dataclass(frozen=True)
class DryRun:
    """Each function is called for a sample, keeps nothing, and adds its forecast."""

    work: WorkDir
    """Where the real fill would find results."""
    forecasts: list[Forecast] = field(default_factory=list)


@dataclass(frozen=True)
class Functions:
    """How a source comes by its functions, and what it may do with them."""

    given: Mapping[str, AnyFunction] = field(default_factory=dict)
    """By their assignments. Any other is imported."""
    dry_run: DryRun | None = None
    unused: bool = False
    """None is imported, so the source can show its copies but not be prepared."""

    def bind(
        self, work: WorkDir, assignments: Sequence[str], state: TableState, copy_types: CopyTypes
    ) -> list[tuple[str, Formula]]:
        bound: list[tuple[str, Formula]] = []
        for assignment, (column, name) in zip(assignments, targets(assignments), strict=True):
            if self.unused:
                bound.append((column, _Unused(name)))
                continue
            called = self.given[assignment] if assignment in self.given else _imported(name)
            caller, inputs = _held_against(name, called, state.arrow_schema, copy_types or {})
            bound.append(
                (
                    column,
                    Function(
                        fill_name(state, column),
                        caller,
                        inputs,
                        work,
                        self.dry_run,
                        state.cluster,
                        bound_values(called),
                    ),
                )
            )
        return bound


def targets(assignments: Sequence[str]) -> list[tuple[str, str]]:
    """Each column, and the name of its function."""
    return split(assignments, "call", "MODULE:FUNCTION")


@dataclass
class Function:
    column: str
    caller: Caller
    inputs: pa.Schema
    """For each parameter, the column that it is given."""
    work: WorkDir
    dry_run: DryRun | None
    cluster: Cluster | None
    bound: str
    """`bound_values`, before the first call."""
    is_costly: bool = True
    _run: Run | None = None

    @property
    def reads(self) -> Sequence[str]:
        return list(dict.fromkeys(name for name in self.inputs.names if not name.startswith(COPY)))

    @property
    def copy_reads(self) -> Sequence[str]:
        return [name.removeprefix(COPY) for name in self.inputs.names if name.startswith(COPY)]

    @property
    def canonical(self) -> str:
        return json.dumps([self.caller.name, str(self.caller.settings.version), self.inputs.names])

    def result_type(self, sample: Callable[[], pa.RecordBatch]) -> pa.DataType:
        if (kind := self._declared()) is not None:
            return kind
        if (rows := sample()).num_rows:
            with closing(self._started()) as run:
                answers, _ = run.answers(self._cells(rows), None)
            found = [pa.schema({"result": values.type}) for _, values in answers.pieces]
            with suppress(pa.ArrowException):
                if found and (kind := pa.unify_schemas(found, promote_options="permissive").types[0]) != pa.null():
                    return kind
            if run.first_failure and not found:
                raise Refused(f"{self.caller.name} failed for each row of a sample:{run.first_failure}Correct it.")
        raise Refused(
            f"No sample of {self.caller.name} tells the type of the new column {self.column}. "
            "Annotate its result, or decorate it with fill_assets.function(returns=...)."
        )

    @contextmanager
    def running(self, reporter: Reporter) -> Iterator[None]:
        with closing(self._started()) as run:
            self._run = run
            yield
        run.require_some_fit()
        counts, name = run.counts, self.caller.name
        if self.dry_run:
            self.dry_run.forecasts.append(
                Forecast(self.column, counts["asked"], counts["calls"], run.forecast_seconds())
            )
        elif counts["found"]:
            reporter.say(f"{counts['found']:,} results of {name} were kept. To compute afresh, change its version.")
        if failure := run.first_failure:
            reporter.warn(
                f"{name} failed for {counts['failed']:,} inputs, whose rows are skipped. "
                f"For {failure.inputs}:{failure}The next fill tries them again."
            )

    def evaluate(self, rows: pa.RecordBatch, kind: pa.DataType, again: bool = False) -> Typed:
        assert self._run is not None
        answers, owners = self._run.answers(self._cells(rows), kind)
        return answers.spread(owners)

    def _cells(self, rows: pa.RecordBatch) -> list[pa.Array]:
        return [decoded(rows[name]) for name in self.inputs.names]

    def _started(self) -> Run:
        variant = [str(self.caller.settings.version), self.caller.parameters, list(map(str, self.inputs.types))]
        variant.append(self.bound)
        kept = KeptResults((self.dry_run or self).work, self.column, self.caller.name, variant)
        return Run(self.caller, kept, self.dry_run is not None, None if self.dry_run else self.cluster)

    def _declared(self) -> pa.DataType | None:
        """The annotation of a batch's result is that of a list of results."""
        settings, kind = self.caller.settings, None
        if settings.returns is not None:
            return declared_type(settings.returns)
        with suppress(Exception):  # An annotation may name what only a type checker imports.
            kind = declared_type(inspect.signature(self.caller.called, eval_str=True).return_annotation)
        if settings.batch and kind is not None:
            return kind.value_type if is_list(kind) else None
        return kind


@dataclass(frozen=True)
class _Unused:
    canonical: str
    reads: Sequence[str] = ()
    copy_reads: Sequence[str] = ()
    is_costly: bool = True

    def result_type(self, sample: Callable[[], pa.RecordBatch]) -> pa.DataType:
        return pa.string()

    def evaluate(self, rows: pa.RecordBatch, kind: pa.DataType, again: bool = False) -> Typed:
        raise AssertionError("Only a prepare calls a function.")


def _imported(name: str) -> AnyFunction:
    """The current folder comes first for this import, and last for those that the function may make later."""
    module, _, path = name.partition(":")
    if not all(word.isidentifier() for word in (*module.split("."), *path.split("."))):
        raise UsageError(
            Advice("{} names {}, which cannot be imported.", Option("call"), repr(name)),
            "Write it as MODULE:FUNCTION, such as mylib.urls:host.",
        )
    sys.path.insert(0, here := os.getcwd())
    importlib.invalidate_caches()
    try:
        called: object = importlib.import_module(module)
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and f"{module}.".startswith(f"{error.name}."):
            raise Refused(
                f"There is no module {module}, in {here} or installed. Correct its name, without .py, or run from "
                "its folder."
            ) from None
        raise Refused(f"The module {module} does not import:{Failure.of(error)}Correct it.") from None
    finally:
        sys.path.remove(here)
        if here not in sys.path:
            sys.path.append(here)
    names = dir(called)
    for word in path.split("."):
        called = getattr(called, word, None)
    if not callable(called):
        raise Refused(f"The module {module} has no function {path}. {nearest(path, names)} Correct its name.")
    return called


def _held_against(
    name: str, called: AnyFunction, table: pa.Schema, copy_types: Mapping[str, pa.DataType]
) -> tuple[Caller, pa.Schema]:
    """A parameter names a column of the table, or else of the copy. Any other must have a default."""
    settings, own = settings_of(called), {column.name: column for column in table}
    if settings.returns is not None and declared_type(settings.returns) is None:
        raise UsageError(f"{name} has returns={settings.returns!r}. Give a pyarrow type, or one like list[float].")
    if inspect.iscoroutinefunction(inspect.unwrap(called)):
        raise UsageError(f"{name} is async. Give a plain function, and set its concurrency to run several at once.")
    copied = {prefix + n: pa.field(COPY + n, kind) for prefix in (_OF_THE_COPY, "") for n, kind in copy_types.items()}
    try:
        parameters = list(inspect.signature(called).parameters.values())
    except ValueError:
        parameters = []
    inputs, positional = {}, 0
    for place, parameter in enumerate(parameters):
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            continue
        found = [columns[match] for columns in (own, copied) if (match := matching_name(parameter.name, columns))]
        if found and (parameter.kind != parameter.POSITIONAL_ONLY or place == positional):
            inputs[parameter.name] = found[0]
            positional += parameter.kind == parameter.POSITIONAL_ONLY
        elif parameter.default is parameter.empty:
            raise Refused(
                f"{name} has a parameter {parameter.name}, which is no column. "
                f"{nearest(parameter.name, [*own, *copied])} Name each parameter after the column that it takes."
            )
    if not inputs:
        raise Refused(f"No parameter of {name} names a column, so every row would get one result. Give it the key.")
    return Caller(name, called, settings, list(inputs), positional), pa.schema(inputs.values())
