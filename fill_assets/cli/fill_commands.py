"""The commands of a fill, from prepare to forget."""

from typing import Annotated

from typer import Option, Typer

from fill_assets import request
from fill_assets.cli import flags
from fill_assets.cli.flags import FromJob, Given, InWorkdir, Json, OfArchive, OfTable
from fill_assets.settings import Settings

app = Typer()


def _job(name: str, description: str, *models: type[request.Options]) -> None:
    flags.job(app, name, [FromJob, OfTable, *models, Json], description)


_RUN = "Prepare and write. For the comments table with no source given, first plan, read and stage the archive."
_PREVIEW = "Commit the whole fill to a branch, to query it before it goes live. Main does not move."
_job("run", _RUN, request.Request, request.RunOptions, OfArchive)
_job("prepare", "Work out which cells to fill. The table is only read.", request.Request, request.PrepareOptions)
_job("write", "Apply the prepare, one verified commit per batch.", request.WriteOptions)
_job("preview", _PREVIEW, request.PreviewOptions)
_job("audit", "Prove from the table's history that each batch changed only its planned cells.", request.AuditOptions)
_job("undo", "Take a fill back, or one batch, as new commits.", request.UndoOptions)


@flags.command(app, InWorkdir)
def forget(
    settings: Settings, options: Given, fill: Annotated[str, Option(metavar="NAME", help="The fill to forget.")]
) -> None:
    """Delete every cell value that the work directory holds of a fill. It can then not be undone."""
    flags.service(settings).forget(fill)
