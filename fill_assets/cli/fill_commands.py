"""The commands of a fill, from prepare to forget."""

from typing import Annotated, Any

from typer import Option, Typer

from fill_assets.cli import flags
from fill_assets.engine import options
from fill_assets.reporter import Reporter
from fill_assets.settings import Settings

app = Typer()


@app.command()
@flags.taking(
    flags.OF_THE_TABLE, flags.OF_A_PREPARE, flags.OF_A_WRITE, flags.OF_A_READ, flags.OF_A_DOCKET, flags.OF_A_PLAN
)
def run(**stated: Any) -> None:
    """Prepare and write. For the comments table with no source given, first plan, read and stage the archive."""
    settings, config = flags.split(stated)
    with flags.launcher(settings) as launch:
        launch.run(**config)


@app.command()
@flags.taking(flags.OF_THE_TABLE, flags.OF_A_PREPARE, flags.OF_THE_MACHINES, flags.OF_A_READ, flags.OF_A_DOCKET)
def prepare(**stated: Any) -> None:
    """Work out which cells to fill. The table is only read."""
    settings, config = flags.split(stated)
    with flags.launcher(settings) as launch:
        launch.prepare(**config)


@app.command()
@flags.taking(flags.OF_THE_TABLE, flags.OF_THE_FILL, flags.OF_A_WRITE)
def write(**stated: Any) -> None:
    """Apply the prepare, one verified commit per batch."""
    settings, config = flags.split(stated)
    with flags.launcher(settings) as launch:
        launch.write(**config)


@app.command()
@flags.taking(
    flags.OF_A_PREVIEW,
    flags.OF_THE_TABLE,
    flags.OF_THE_FILL,
    {name: flags.OF_A_WRITE[name] for name in options.OF_A_BUILD},
)
def preview(**stated: Any) -> None:
    """Commit the whole fill to a branch, to query it before it goes live. Main does not move."""
    settings, config = flags.split(stated)
    with flags.launcher(settings) as launch:
        launch.preview(**config)


@app.command()
def undo(
    fill: Annotated[str | None, Option(metavar="NAME", help="The fill to take back, newest batch first.")] = None,
    batch: Annotated[int | None, Option(min=0, help="In place of a fill: the one batch to take back.")] = None,
    expected_snapshot: Annotated[
        int | None, Option(help="The snapshot that the table must be at. A batch needs it.")
    ] = None,
    prepare: Annotated[str | None, Option(metavar="ID", help="The batch's prepare, if several have it.")] = None,
    skip_changed: Annotated[
        bool, Option("--skip-changed", help="Undo the rows that are known and unchanged, and list the others.")
    ] = False,
    workdir: flags.Workdir = None,
    catalog: flags.Catalog = None,
    table: flags.Table = None,
    mode: flags.Mode = None,
    memory: flags.Memory = None,
) -> None:
    """Take a fill back, or one batch, as new commits."""
    with flags.launcher(Settings(workdir, None, catalog, table)) as launch:
        launch.undo(batch, expected_snapshot, prepare, fill=fill, skip_changed=skip_changed, mode=mode, memory=memory)


@app.command()
def forget(
    fill: Annotated[str, Option(metavar="NAME", help="The fill to forget.")], workdir: flags.Workdir = None
) -> None:
    """Delete every cell value that the work directory holds of a fill. It can then not be undone."""
    from fill_assets.app.site import catalog_of
    from fill_assets.engine.retention import forget
    from fill_assets.state.fills import settings_of

    settings = Settings(workdir)
    forget(settings.work(), fill, lambda: catalog_of(settings_of(settings, fill)), Reporter())
    Reporter().say(f"Forgot {fill}. The table's old snapshots still hold what it replaced, until they are expired.")
