"""The commands that look at a fill, or clean up after one."""

import json
import sys
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option, Typer

from fill_assets.cli import flags
from fill_assets.comments import defaults
from fill_assets.engine import options
from fill_assets.errors import FillError, Refused
from fill_assets.reporter import Reporter, printable
from fill_assets.settings import Settings

if TYPE_CHECKING:
    from fill_assets.iceberg.table_state import TableState

app = Typer()


AsJson = Annotated[bool, Option("--json", help="Print it as JSON.")]


@app.command()
def status(
    workdir: flags.Workdir = None,
    fill: flags.Fill = None,
    as_json: AsJson = False,
    catalog: flags.Catalog = None,
    table: flags.Table = None,
) -> None:
    """Say where the fill stands, and the next command to run."""
    from fill_assets.comments.review import is_of_comments, status
    from fill_assets.state.fills import settings_of

    settings = settings_of(Settings(workdir, None, catalog, table), fill)
    if not settings.work().root.is_dir():
        print(f"There is no folder {settings.work().root} yet.", file=sys.stderr)
    found = status(settings.work(), _load_if_possible(settings), fill, is_of_comments(settings))
    Reporter().say(found.as_json() if as_json else str(found))


@app.command()
def history(workdir: flags.Workdir = None, as_json: AsJson = False, catalog: flags.Catalog = None) -> None:
    """List the fills, newest first."""
    from fill_assets.engine.report.history import as_section, history
    from fill_assets.engine.sections import as_lines
    from fill_assets.state.fills import settings_of

    settings = settings_of(Settings(workdir, None, catalog))
    lines = history(settings.work(), _load_if_possible(settings))
    if as_json:
        Reporter().say(json.dumps(list(map(asdict, lines)), indent=2))
    else:
        Reporter().say(as_lines(as_section(lines)) if lines else f"{settings.work().location} has no fill yet.")


def _load_if_possible(settings: Settings) -> "TableState | None":
    from fill_assets.state.journal import journals

    try:
        return _load(settings) if journals(settings.work()) else None
    except FillError as error:
        print(printable(f"The table was not looked at, so this may be out of date. {error}"), file=sys.stderr)
        return None


@app.command()
def diff(
    workdir: flags.Workdir = None,
    fill: flags.Fill = None,
    where: flags.Where = None,
    filter: Annotated[str | None, Option(metavar="SQL", help="List only the rows for which this holds.")] = None,
    docket: flags.Docket = None,
    agency: flags.Agency = None,
    column: Annotated[list[str] | None, Option(metavar="C", help="List this column only. Repeatable.")] = None,
    out: Annotated[str | None, Option(metavar="F", help="Write a .csv or .parquet file.")] = None,
) -> None:
    """List every planned change, one line a cell."""
    from fill_assets.app.stated import Stated
    from fill_assets.engine.report import diff
    from fill_assets.state import fills

    settings = Settings(workdir)
    request = Stated.of(
        {"where": where, "filter": filter, "docket": docket, "agency": agency, "columns": column}
    ).request()
    prepared = fills.with_files(fills.named(settings.work(), fill))
    changes = diff.diff(prepared, request, lambda: _load(settings, fill))
    if out:
        Reporter().say(f"Wrote {diff.save(*changes, Path(out).expanduser()):,} changes to {out}.")
        return
    for lines in diff.as_lines(*changes):
        Reporter().say(lines)


@app.command()
def explain(
    keys: Annotated[list[str], Argument(metavar="KEY...", help="A value for each column of the key.")],
    workdir: flags.Workdir = None,
    fill: flags.Fill = None,
) -> None:
    """For one key: its rows and copies, and what the fill does to each cell or why it leaves it."""
    from fill_assets.app.explaining import explained

    settings = Settings(workdir)
    Reporter().say(explained(settings.work(), _load(settings, fill), keys, fill))


def _load(settings: Settings, fill: str | None = None) -> "TableState":
    from fill_assets.app.site import catalog_of
    from fill_assets.state.fills import settings_of

    return catalog_of(settings_of(settings, fill)).load()


@app.command()
def audit(
    workdir: flags.Workdir = None,
    fill: Annotated[str | None, Option(metavar="NAME", help="Audit only this fill.")] = None,
    prepare: Annotated[str | None, Option(metavar="ID", help="Audit only this prepare.")] = None,
    catalog: flags.Catalog = None,
    table: flags.Table = None,
    memory: flags.Memory = None,
    scheduler: flags.Scheduler = None,
) -> None:
    """Prove from the table's history that each batch changed only its planned cells."""
    with flags.launcher(Settings(workdir, None, catalog, table)) as launch:
        launch.audit(prepare, fill, memory=memory, scheduler=scheduler)


@app.command()
def sweep(
    workdir: flags.Workdir = None,
    older_than: Annotated[
        float, Option(min=0, max=36500, metavar="DAYS", help="Spare newer files.")
    ] = options.SWEEP_DAYS,
    delete: Annotated[bool, Option("--delete", help="Delete them.")] = False,
    catalog: flags.Catalog = None,
    table: flags.Table = None,
) -> None:
    """List, or delete, the files that a crash orphaned."""
    from fill_assets.app.site import catalog_of
    from fill_assets.engine.commit.sweep import sweep
    from fill_assets.state.fills import settings_of, with_last_table

    settings = Settings(workdir, None, catalog, table)
    settings = with_last_table(settings, from_archive=False) if catalog or table else settings_of(settings)
    orphans = sweep(settings.work(), catalog_of(settings), older_than, delete)
    found = "found; pass --delete to remove them" if orphans else "found"
    outcome = "deleted" if delete else found
    Reporter().say(
        "\n".join([*orphans, f"{len(orphans):,} orphaned files of {sum(orphans.values()):,} bytes {outcome}."])
    )


@app.command()
def report(
    workdir: flags.Workdir = None, fill: flags.Fill = None, catalog: flags.Catalog = None, table: flags.Table = None
) -> None:
    """Write W/report.html: the fill, for a person to review."""
    from fill_assets.app.explaining import write_report

    settings = Settings(workdir, None, catalog, table)
    Reporter().say(f"Wrote {write_report(settings.work(), _load(settings, fill), fill)}")


@app.command()
def doctor(
    workdir: flags.Workdir = None,
    profile: flags.Profile = None,
    columns: flags.Columns = None,
    archive: flags.Archive = None,
    catalog: flags.Catalog = None,
    table: flags.Table = None,
) -> None:
    """Check all that a real run needs, changing nothing."""
    from fill_assets.app.stated import Stated
    from fill_assets.cli.doctor import examine
    from fill_assets.comments.record.profile import load_profile
    from fill_assets.state.fills import with_last_table

    request = Stated.of({"columns": columns}).request()
    settings, to_fix = with_last_table(Settings(workdir, archive, catalog, table), from_archive=True), []
    for finding in examine(settings, load_profile(profile or defaults.PROFILE, settings.work().profiles), request):
        Reporter().say(f"{'ok' if finding.sound else 'FIX':4}{finding.subject:14}{finding.detail}")
        to_fix += [] if finding.sound else [finding.subject]
    if to_fix:
        raise Refused(f"To fix before a real run: {', '.join(to_fix)}.")


@app.command()
def ui(
    workdir: flags.Workdir = None,
    port: Annotated[int, Option(min=1, max=65535, help="The port on 127.0.0.1.")] = 3000,
    archive: flags.Archive = None,
    catalog: flags.Catalog = None,
    table: flags.Table = None,
) -> None:
    """Open the Dagster UI on a work directory, with the CLI's runs in its history."""
    from fill_assets.cli.ui import open_ui

    open_ui(Settings(workdir, archive, catalog, table), port)
