"""The commands that read the regulations.gov archive."""

from typing import Annotated, Any

from typer import Option, Typer

from fill_assets.cli import flags
from fill_assets.cli.flags import InWorkdir, OfArchive
from fill_assets.request import AttributesOptions, PlanOptions, ReadOptions, StageOptions

app = Typer()


@app.command()
@flags.taking(InWorkdir, PlanOptions, OfArchive)
def plan(
    shape: Annotated[str | None, Option(help="The record shape. Default: the chosen one, or s3.")] = None, **given: Any
) -> None:
    """Cut the manifest's comment keys into chunks."""
    settings, options = flags.split(given)
    with flags.launcher(settings) as launch:
        launch.of_the_archive().plan(shape, PlanOptions.of(options))


@app.command()
@flags.taking(InWorkdir, ReadOptions, OfArchive)
def read(**given: Any) -> None:
    """Read every planned chunk that has no part yet."""
    settings, options = flags.split(given)
    with flags.launcher(settings) as launch:
        launch.of_the_archive().read(ReadOptions.of(options))


@app.command()
@flags.taking(InWorkdir, StageOptions)
def stage(**given: Any) -> None:
    """Write the one file that a runner needs of the read."""
    settings, options = flags.split(given)
    with flags.launcher(settings) as launch:
        launch.of_the_archive().stage(StageOptions.of(options))


@app.command()
@flags.taking(InWorkdir, AttributesOptions, OfArchive)
def attributes(**given: Any) -> None:
    """Write W/comment_attributes.parquet from the parts."""
    settings, options = flags.split(given)
    with flags.launcher(settings) as launch:
        launch.of_the_archive().attributes(AttributesOptions.of(options))
