"""The commands that look at a fill, or clean up after one."""

import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

from fill_assets.cli import flags
from fill_assets.cli.flags import FromJob, Given, InWorkdir, Json, Named, OfArchive, OfTable
from fill_assets.errors import Refused
from fill_assets.reporter import Reporter, counted
from fill_assets.request import ARCHIVE, Rows
from fill_assets.settings import Settings

app = Typer()
_SWEEP_DAYS = 7.0


@flags.command(app, FromJob, OfTable, Named, Json)
def status(settings: Settings, options: Given) -> None:
    """Say where the fill stands, and the next command to run."""
    workspace = flags.workspace(settings, options)
    if not workspace.work.root.is_dir():
        print(f"There is no folder {workspace.work.root} yet.", file=sys.stderr)
    found = workspace.status(options.get("fill"))
    workspace.reporter.result(found.as_data, str(found))


@flags.command(app, FromJob, OfTable, Json)
def history(settings: Settings, options: Given) -> None:
    """List the fills, newest first."""
    from fill_assets.engine.report.history import as_section
    from fill_assets.engine.sections import as_lines

    workspace = flags.workspace(settings, options)
    lines = workspace.history(workspace.table_if_possible())
    text = as_lines(as_section(lines)) if lines else f"{workspace.work.location} has no fill yet."
    workspace.reporter.result(lambda: list(map(asdict, lines)), text)


@flags.command(app, InWorkdir, Named, Rows)
def diff(
    settings: Settings,
    options: Given,
    column: Annotated[list[str] | None, Option(metavar="C", help="List this column only. Repeatable.")] = None,
    out: Annotated[str | None, Option(metavar="F", help="Write a .csv or .parquet file.")] = None,
) -> None:
    """List every planned change, one line a cell."""
    from fill_assets.engine.report import diff

    service, name = flags.service(settings), options.pop("fill", None)
    columns = [each.strip() for names in column or () for each in names.split(",")]
    path = Path(out).expanduser() if out else None
    changes = service.diff(Rows.of(options), columns, name, path)
    if path:
        service.reporter.say(f"Wrote {counted(diff.save(*changes, path), 'change')} to {out}.")
        return
    for lines in diff.as_lines(*changes):
        service.reporter.say(lines)


@flags.command(app, InWorkdir, Named)
def explain(
    settings: Settings,
    options: Given,
    keys: Annotated[list[str], Argument(metavar="KEY...", help="A value for each column of the key.")],
) -> None:
    """For one key: its rows and source rows, and what the fill does to each cell or why it leaves it."""
    Reporter().say(flags.service(settings).explain(keys, options.get("fill")))


@flags.command(app, FromJob, OfTable, Named)
def report(settings: Settings, options: Given) -> None:
    """Write W/report.html: the fill, for a person to review."""
    Reporter().say(f"Wrote {flags.service(settings).report(options.get('fill'))}")


@flags.command(app, OfTable)
def sweep(
    settings: Settings,
    options: Given,
    older_than: Annotated[float, Option(min=0, max=36500, metavar="DAYS", help="Spare newer files.")] = _SWEEP_DAYS,
    delete: Annotated[bool, Option("--delete", help="Delete them.")] = False,
) -> None:
    """List, or delete, the files that a crash orphaned."""
    orphans = flags.service(settings).sweep(older_than, delete)
    outcome = "deleted" if delete else "found; pass --delete to remove them" if orphans else "found"
    total = f"{len(orphans):,} orphaned files of {sum(orphans.values()):,} bytes {outcome}."
    Reporter().say("\n".join([*orphans, total]))


@flags.command(app, OfTable, OfArchive)
def doctor(
    settings: Settings,
    options: Given,
    profile: Annotated[str | None, Option(help="The profile to check the table for.", rich_help_panel=ARCHIVE)] = None,
    columns: Annotated[list[str] | None, Option(help="Only these of its columns.", rich_help_panel=ARCHIVE)] = None,
) -> None:
    """Check all that a real run needs, changing nothing. It needs no work directory."""
    from fill_assets.cli.doctor import examine

    to_fix = []
    for finding in examine(settings, profile, columns or ()):
        Reporter().say(f"{'ok' if finding.sound else 'FIX':4}{finding.subject:14}{finding.detail}")
        to_fix += [] if finding.sound else [finding.subject]
    if to_fix:
        raise Refused(f"To fix before a real run: {', '.join(to_fix)}.")


@flags.command(app, OfTable, OfArchive)
def ui(
    settings: Settings,
    options: Given,
    port: Annotated[int, Option(min=1, max=65535, help="The port on 127.0.0.1.")] = 3000,
) -> None:
    """Open the Dagster UI on a work directory, with the CLI's runs in its history."""
    from fill_assets.cli.ui import open_ui

    open_ui(settings, port)
