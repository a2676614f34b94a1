"""The Python interface: `backfill`, `open_fill` and `history`, which `fill_assets` exports."""

import re
import tempfile
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

from pyiceberg.expressions import BooleanExpression
from pyiceberg.table import BaseScan, Table

from fill_assets import budget
from fill_assets.api.iceberg_filters import as_sql
from fill_assets.api.in_python import Logged, worded_for_python
from fill_assets.api.results import Result, place_of, result_of
from fill_assets.api.saved_values import as_flags, remove_unused
from fill_assets.app.site import Site
from fill_assets.app.stated import Stated
from fill_assets.duck import quoted
from fill_assets.engine import filling, options
from fill_assets.engine.commit import previewer
from fill_assets.engine.commit.fill_writer import Options, write
from fill_assets.engine.prepare.preparer import prepare
from fill_assets.engine.report.history import PastFill
from fill_assets.engine.report.history import history as lines_of_history
from fill_assets.engine.sources.function.formula import DryRun, Functions
from fill_assets.engine.sources.function.settings import AnyFunction, name_of
from fill_assets.errors import FillWarning, UsageError
from fill_assets.iceberg.catalog import Catalog
from fill_assets.state import fills
from fill_assets.state.fills import AlreadyDone
from fill_assets.state.workdir import WorkDir

Names = str | Sequence[str]


def backfill(
    table: Table,
    values: object = None,
    *,
    set: Mapping[str, str | AnyFunction] | Names = (),
    key: Mapping[str, str] | Names = (),
    version: Mapping[str, str] | Names = (),
    columns: Names = (),
    where: Mapping[str, object] | None = None,
    filter: str | BooleanExpression | None = None,
    overwrite: Names = (),
    on_null: str | None = None,
    results: str | None = None,
    add_columns: bool = False,
    null: Names = (),
    encoding: str | None = None,
    name: str | None = None,
    again: bool = False,
    dry_run: bool = False,
    accept_drift: bool = False,
    batch_bytes: int = options.BATCH_BYTES,
    mode: str | None = None,
    workdir: str | Path | None = None,
    preview: str | None = None,
    copy_in_store: bool = False,
    memory: int | str | None = None,
    scheduler: str | None = None,
) -> Result:
    """Fill the NULL cells of a table, verifying each batch before it is committed.

    Give `values` (a path or a bucket's URL, a pyiceberg table or scan, or a table or frame of pyarrow, pandas, polars
    or DuckDB) or `set` (an expression or a function for each column). The other arguments are the flags of `run`. The
    work directory keeps what an undo needs; by default it is fill-work/<table> in the current folder, and a dry run
    keeps nothing. A refusal is raised as FillError, and cells that are left give a FillWarning. With `preview`, the
    fill is committed only to a branch of that name, and `Result.write` then publishes it.
    """
    with worded_for_python(), budget.within(memory), ExitStack() as stack:
        expressions, given = _formulas(set)
        sampled = dry_run and bool(given)  # Such a prepare is incomplete, and must not be left for a write to find.
        work = stack.enter_context(_work_directory(table, None if sampled else workdir, temporary=dry_run))
        functions = Functions(given, DryRun() if sampled else None)
        if values is None and not set:
            raise UsageError("Give values, set, or both.")
        if dry_run and preview is not None:
            raise UsageError("A dry run commits nothing, not even a preview. Give dry_run or preview.")
        writing = Options(
            batch_bytes, accept_drift=accept_drift, mode=_mode(mode), copy_in_store=copy_in_store, scheduler=scheduler
        )
        flags = {
            "set": expressions or None,
            "call": list(given),
            "where": list(_conditions(where or {})),
            "key": key,
            "version": version,
            "columns": columns,
            "overwrite": overwrite,
            "on_null": on_null,
            "results": results,
            "null": null,
            "encoding": encoding,
            "filter": as_sql(filter, table.schema()),
            "add_columns": add_columns,
            "name": name,
        }
        source = as_flags(values, table, work)
        try:
            stated = replace(Stated.of(flags | source), source_is_the_table=_is_scan_of(values, table))
            return _filled(work, table, stated, functions, again, writing, dry_run, preview)
        finally:
            remove_unused(work, source.get("from"))


def open_fill(table: Table, name: str | None = None, workdir: str | Path | None = None) -> Result:
    """A past fill of the table, by default the latest, to audit, undo or forget."""
    with worded_for_python(), _work_directory(table, workdir) as work:
        return result_of(work, table, name)


def history(table: Table | None = None, workdir: str | Path | None = None) -> list[PastFill]:
    """The fills of a work directory, newest first. Given a table, it can tell of a rollback too."""
    with worded_for_python(), _work_directory(table, workdir) as work:
        return lines_of_history(work, Catalog.of(table).load() if table else None)


@contextmanager
def _work_directory(table: Table | None, stated: str | Path | None, temporary: bool = False) -> Iterator[WorkDir]:
    if table is not None and not isinstance(table, Table):
        raise UsageError(f"table is a {type(table).__name__}. Give a table of pyiceberg, and any folder as `workdir`.")
    if stated:
        yield WorkDir.at(stated)
    elif temporary:
        with tempfile.TemporaryDirectory(prefix="fill-") as folder:
            yield WorkDir.at(folder)
    elif table:
        yield WorkDir.at(Path("fill-work", re.sub(r"[^\w.-]", "_", ".".join(table.name()))))
    else:
        raise UsageError("Give a table or a workdir.")


def _filled(
    work: WorkDir,
    table: Table,
    stated: Stated,
    functions: Functions,
    again: bool,
    writing: Options,
    dry_run: bool,
    branch: str | None,
) -> Result:
    catalog, reporter, made = Catalog.of(table), Logged(), []
    site = Site(work, catalog)
    try:
        for attempt in filling.attempts(reporter.say):
            with attempt:
                source, request = stated.source(work, functions=functions), stated.request()
                made.append(
                    prepare(
                        work,
                        catalog,
                        site,
                        source,
                        request,
                        reporter,
                        again=again,
                        scheduler=writing.scheduler,
                    )
                )
                writing = replace(writing, request=made[-1].receipt.request)
                if branch is not None and made[-1].receipt.rows_to_fill:
                    previewer.preview(work, catalog, site, branch, writing, reporter)
                elif not dry_run:
                    write(work, catalog, site, writing, reporter)
    except AlreadyDone as done:
        reporter.say(done.advice)
        if any(fill.name == done.name for fill in fills.all_fills(work)):
            return result_of(work, table, done.name)
        return Result(place_of(work), 0, {}, [], table, done.name, "written", str(done))
    finally:
        table.refresh()
    if not dry_run:
        filling.finish(work, reporter)
    result = result_of(work, table, None, made[0].receipt.prepare_id)
    if functions.dry_run:
        forecasts = tuple(functions.dry_run.forecasts)
        rows = max([result.rows_to_fill, *(forecast.rows for forecast in forecasts)])
        summary = f"About {rows:,} rows would be filled. Each function was called only for a sample."
        return replace(result, rows_to_fill=rows, summary=summary, forecasts=forecasts)
    if made[-1].receipt.conflicts or made[-1].receipt.refusals:
        warnings.warn(result.summary, FillWarning, stacklevel=3)
    return result


def _is_scan_of(values: object, table: Table) -> bool:
    scan = values.scan() if isinstance(values, Table) else values
    return isinstance(scan, BaseScan) and scan.table_metadata.table_uuid == table.metadata.table_uuid


def _formulas(stated: Mapping[str, str | AnyFunction] | Names) -> tuple[Names, dict[str, AnyFunction]]:
    """The expressions and the functions, as the assignments that their flags take."""
    if callable(stated):
        raise UsageError('set is a function. Give it with its column, as in set={"vector": embed}.')
    if not isinstance(stated, Mapping):
        return stated, {}
    return (
        [f"{quoted(column)} = {text}" for column, text in stated.items() if not callable(text)],
        {f"{quoted(column)} = {name_of(called)}": called for column, called in stated.items() if callable(called)},
    )


def _mode(stated: str | None) -> options.Mode | None:
    try:
        return None if stated is None else options.Mode(stated)
    except ValueError:
        raise UsageError(f"mode is {stated!r}. Give {' or '.join(options.Mode)}, or leave it out.") from None


def _conditions(where: Mapping[str, object]) -> Iterator[str]:
    if not isinstance(where, Mapping):
        raise UsageError(
            f"where is a {type(where).__name__}. Give a mapping from columns to values, or SQL as `filter`."
        )
    for name, stated in where.items():
        allowed = list(stated) if isinstance(stated, list | tuple | set | frozenset | range) else [stated]
        if not allowed or any(value is None for value in allowed):
            raise UsageError(f"where gives {stated!r} for {name}. Give at least one value, and none that is None.")
        yield from (f"{name.strip()}={value}" for value in allowed)
