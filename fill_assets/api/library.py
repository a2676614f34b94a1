"""The Python interface: `backfill`, `open_fill` and `history`, which `fill_assets` exports."""

import inspect
import re
import tempfile
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pyiceberg.table import BaseScan, Table

from fill_assets.api.iceberg_filters import as_sql
from fill_assets.api.in_python import service_of, worded_for_python
from fill_assets.api.results import Result
from fill_assets.api.saved_values import as_flags, remove_unused
from fill_assets.duck import quoted
from fill_assets.engine.report.history import PastFill
from fill_assets.engine.sources.function.settings import AnyFunction, name_of
from fill_assets.errors import FillWarning, UsageError
from fill_assets.job_file import JobFile
from fill_assets.request import FromFile, Request, RunOptions, request_and
from fill_assets.settings import Settings

_GIVEN_AS_VALUES = ("from", "from_table")


def backfill(
    table: Table,
    values: object = None,
    *,
    workdir: str | Path | None = None,
    job: str | Path | None = None,
    **options: Any,
) -> Result:
    """Fill columns of a table, verifying each batch before it is committed.

    Give `values` (a path or a bucket's URL, a pyiceberg table or scan, or a table or frame of pyarrow, pandas, polars
    or DuckDB) or `set` (an expression or a function for each column). The other arguments are the flags of `run`. The
    work directory keeps what an undo needs. By default it is fill-work/<table> in the current folder, and a dry run
    keeps nothing. A refusal is raised as FillError, and cells that are left give a FillWarning. A `job` file gives
    the options that the call leaves out, and has its own default for the work directory.
    """
    with worded_for_python():
        file = JobFile.read(job) if job else None
        workdir = file.settings(Settings(workdir)).workdir if file else workdir
    with worded_for_python(), _work_directory(table, workdir, temporary=bool(options.get("dry_run"))) as place:
        formulas, functions = _formulas(options.get("set") or ())
        service = service_of(table, place, functions)
        if functions and options.get("call"):
            raise UsageError("Both set and call give functions. Give them all in set.")
        options["call"] = options.get("call") or list(functions) or None
        work = service.settings.work_as_named()
        source = as_flags(values, table, work)
        try:
            options["set"] = formulas if options.get("set") else None
            given = options | source | {"filter": as_sql(options.get("filter"), table.schema())}
            request, run_options = request_and(RunOptions, file.options(given) if file else given)
            result = Result.of(service.run(_with_origin(request, values, table), run_options), table)
        finally:
            remove_unused(work, source.get("from"))
            table.refresh()
    if result.cells_left and not result.forecasts:
        warnings.warn(result.summary, FillWarning, stacklevel=2)
    return result


def _signature() -> inspect.Signature:
    """For `help` and for a notebook's completion."""
    table, values, workdir, job, _ = inspect.signature(backfill).parameters.values()
    declared = [o for o in (*Request.declared(), *RunOptions.declared()) if o.name not in _GIVEN_AS_VALUES]
    options = [workdir.replace(name=o.name, default=o.default, annotation=workdir.empty) for o in declared]
    return inspect.Signature([table, values, workdir, job, *options], return_annotation=Result)


backfill.__signature__ = _signature()  # type: ignore[attr-defined]


def open_fill(table: Table, name: str | None = None, workdir: str | Path | None = None) -> Result:
    """A past fill of the table, by default the latest, to audit, undo or forget."""
    with worded_for_python(), _work_directory(table, workdir) as place:
        return Result.of(service_of(table, place).result(name), table)


def history(table: Table | None = None, workdir: str | Path | None = None) -> list[PastFill]:
    """The fills of a work directory, newest first. Given a table, it can tell of a rollback too."""
    with worded_for_python(), _work_directory(table, workdir) as place:
        service = service_of(table, place)
        return service.history(service.catalog.load() if service.catalog else None)


@contextmanager
def _work_directory(table: Table | None, given: str | Path | None, temporary: bool = False) -> Iterator[str | Path]:
    if table is not None and not isinstance(table, Table):
        raise UsageError(f"table is a {type(table).__name__}. Give a table of pyiceberg, and any folder as `workdir`.")
    if given:
        yield given
    elif temporary:
        with tempfile.TemporaryDirectory(prefix="fill-") as folder:
            yield folder
    elif table:
        yield Path("fill-work", re.sub(r"[^\w.-]", "_", ".".join(table.name())))
    else:
        raise UsageError("Give a table or a workdir.")


def _formulas(given: Any) -> tuple[Any, dict[str, AnyFunction]]:
    """The expressions and the functions of `set`, as the assignments that their flags take."""
    if callable(given):
        raise UsageError('set is a function. Give it with its column, as in set={"vector": embed}.')
    if not isinstance(given, Mapping):
        return given, {}
    if any(isinstance(columns, tuple) and not callable(value) for columns, value in given.items()):
        raise UsageError("Only a function can fill several columns. Give each column its own expression.")
    expressions = [f"{quoted(column)} = {text}" for column, text in given.items() if not callable(text)]
    functions = {f"{_left_side(columns)} = {name_of(f)}": f for columns, f in given.items() if callable(f)}
    return expressions, functions


def _left_side(columns: str | tuple[str, ...]) -> str:
    if isinstance(columns, tuple):
        return ", ".join(map(quoted, columns))
    is_a_list = re.fullmatch(r'[^=",]+(,[^=",]+)+', columns)
    return columns if is_a_list else quoted(columns)


def _with_origin(request: Request, values: object, table: Table) -> Request:
    """Once a scan of the table itself is saved, nothing else would show that the fill reads its own results."""
    scan = values.scan() if isinstance(values, Table) else values
    is_own = isinstance(scan, BaseScan) and scan.table_metadata.table_uuid == table.metadata.table_uuid
    if not (is_own and isinstance(request.source, FromFile)):
        return request
    return request.model_copy(update={"source": request.source.model_copy(update={"is_of_the_table": True})})
