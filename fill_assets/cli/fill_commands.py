"""The commands of a fill, from prepare to forget."""

from typing import Annotated, Any

from typer import Option, Typer

from fill_assets.cli import flags
from fill_assets.cli.flags import InWorkdir, Json, OfArchive, OfTable
from fill_assets.request import (
    AuditOptions,
    PrepareOptions,
    PreviewOptions,
    Request,
    RunOptions,
    UndoOptions,
    WriteOptions,
)

app = Typer()


def _launch(command: str, given: dict[str, Any]) -> None:
    settings, options = flags.split(given)
    with flags.launcher(settings, options.pop("json", False)) as launch:
        launch.command(command, options)


@app.command()
@flags.taking(OfTable, Request, RunOptions, OfArchive, Json)
def run(**given: Any) -> None:
    """Prepare and write. For the comments table with no source given, first plan, read and stage the archive."""
    _launch("run", given)


@app.command()
@flags.taking(OfTable, Request, PrepareOptions, Json)
def prepare(**given: Any) -> None:
    """Work out which cells to fill. The table is only read."""
    _launch("prepare", given)


@app.command()
@flags.taking(OfTable, WriteOptions, Json)
def write(**given: Any) -> None:
    """Apply the prepare, one verified commit per batch."""
    _launch("write", given)


@app.command()
@flags.taking(OfTable, PreviewOptions, Json)
def preview(**given: Any) -> None:
    """Commit the whole fill to a branch, to query it before it goes live. Main does not move."""
    _launch("preview", given)


@app.command()
@flags.taking(OfTable, AuditOptions, Json)
def audit(**given: Any) -> None:
    """Prove from the table's history that each batch changed only its planned cells."""
    _launch("audit", given)


@app.command()
@flags.taking(OfTable, UndoOptions, Json)
def undo(**given: Any) -> None:
    """Take a fill back, or one batch, as new commits."""
    _launch("undo", given)


@app.command()
@flags.taking(InWorkdir)
def forget(fill: Annotated[str, Option(metavar="NAME", help="The fill to forget.")], **given: Any) -> None:
    """Delete every cell value that the work directory holds of a fill. It can then not be undone."""
    settings, _ = flags.split(given)
    flags.service(settings).forget(fill)
