"""The commands that look at a fill, or clean up after one."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option, Typer

from fill_assets.cli import flags
from fill_assets.comments import defaults
from fill_assets.engine import options
from fill_assets.errors import FillError, Refused
from fill_assets.lake.reporter import Reporter, printable
from fill_assets.lake.settings import Settings

if TYPE_CHECKING:
    from fill_assets.lake.catalog.state import TableState

app = Typer()


@app.command()
def status(
    workdir: flags.Workdir = None,
    as_json: Annotated[bool, Option("--json", help="Print it as JSON.")] = False,
    catalog: flags.Catalog = None,
    table: flags.Table = None,
) -> None:
    """Say where the fill stands, and the next command to run."""
    from fill_assets.comments.review import status
    from fill_assets.engine.journal.journal import journals
    from fill_assets.engine.prepare.receipt import remembered

    settings, state = remembered(Settings(workdir, None, catalog, table)), None
    if not settings.work().root.is_dir():
        print(f"There is no folder {settings.work().root} yet.", file=sys.stderr)
    if journals(settings.work()):
        try:
            state = _load(settings)
        except FillError as error:
            print(printable(f"The table was not looked at, so this may be out of date. {error}"), file=sys.stderr)
    found = status(settings.work(), state)
    Reporter().say(found.as_json() if as_json else str(found))


@app.command()
def diff(
    workdir: flags.Workdir = None,
    where: flags.Where = None,
    docket: flags.Docket = None,
    agency: flags.Agency = None,
    column: Annotated[list[str] | None, Option(metavar="C", help="List this column only. Repeatable.")] = None,
    out: Annotated[str | None, Option(metavar="F", help="Write a .csv or .parquet file.")] = None,
) -> None:
    """List every planned change, one line a cell."""
    from fill_assets.app.stated import Stated
    from fill_assets.engine.prepare.receipt import require_current
    from fill_assets.engine.review import diff

    settings = Settings(workdir)
    request = Stated.of({"where": where, "docket": docket, "agency": agency, "columns": column}).request()
    changes = diff.diff(require_current(settings.work()), request, lambda: _load(settings))
    if out:
        Reporter().say(f"Wrote {diff.save(*changes, Path(out).expanduser()):,} changes to {out}.")
        return
    for lines in diff.as_lines(*changes):
        Reporter().say(lines)


@app.command()
def explain(
    keys: Annotated[list[str], Argument(metavar="KEY...", help="A value for each column of the key.")],
    workdir: flags.Workdir = None,
) -> None:
    """For one key: its rows and copies, and what the fill does to each cell or why it leaves it."""
    from fill_assets.app.explaining import explained

    settings = Settings(workdir)
    Reporter().say(explained(settings.work(), _load(settings), keys))


def _load(settings: Settings) -> "TableState":
    from fill_assets.engine.prepare.receipt import remembered
    from fill_assets.lake.catalog.client import Catalog

    return catalog_of(remembered(settings)).load()


@app.command()
def audit(
    workdir: flags.Workdir = None,
    prepare: Annotated[str | None, Option(metavar="ID", help="Audit only this prepare.")] = None,
    catalog: flags.Catalog = None,
    table: flags.Table = None,
) -> None:
    """Prove from the table's history that each batch changed only its planned cells."""
    with flags.launcher(Settings(workdir, None, catalog, table)) as launch:
        launch.audit(prepare)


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
    from fill_assets.engine.commit.sweep import sweep
    from fill_assets.engine.prepare.receipt import remembered
    from fill_assets.lake.catalog.client import Catalog

    settings = Settings(workdir, None, catalog, table)
    settings = settings if catalog or table else remembered(settings)
    orphans = sweep(settings.work(), catalog_of(settings), older_than, delete)
    found = "found; pass --delete to remove them" if orphans else "found"
    outcome = "deleted" if delete else found
    Reporter().say(
        "\n".join([*orphans, f"{len(orphans):,} orphaned files of {sum(orphans.values()):,} bytes {outcome}."])
    )


@app.command()
def report(workdir: flags.Workdir = None, catalog: flags.Catalog = None, table: flags.Table = None) -> None:
    """Write W/report.html: the fill, for a person to review."""
    from fill_assets.app.explaining import write_report

    settings = Settings(workdir, None, catalog, table)
    Reporter().say(f"Wrote {write_report(settings.work(), _load(settings))}")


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

    request = Stated.of({"columns": columns}).request()
    settings, to_fix = Settings(workdir, archive, catalog, table), []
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
