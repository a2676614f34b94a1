"""The commands that read the regulations.gov archive."""

from typing import Annotated, Any

from typer import Option, Typer

from fill_assets.cli import flags
from fill_assets.comments import defaults
from fill_assets.engine import options
from fill_assets.settings import Settings

app = Typer()


@app.command()
@flags.taking({"workdir": (flags.Workdir, None)}, flags.OF_A_PLAN, flags.OF_A_DOCKET)
def plan(**stated: Any) -> None:
    """Cut the manifest's comment keys into chunks."""
    settings, config = flags.split(stated)
    with flags.launcher(settings) as launch:
        launch.plan(**config)


@app.command()
def read(
    workdir: flags.Workdir = None,
    shard: Annotated[int, Option(help="Read only this shard, from 0.")] = 0,
    shards: Annotated[int, Option(min=1, help="How many shards share the chunks.")] = 1,
    max_rss_mb: Annotated[int, Option(min=0, help="Stop when a process holds more memory.")] = defaults.MAX_RSS_MB,
    min_free_gb: Annotated[float, Option(min=0, help="Stop when the disk has less free.")] = options.MIN_FREE_GB,
    scheduler: flags.Scheduler = None,
    archive: flags.Archive = None,
) -> None:
    """Read every planned chunk that has no part yet."""
    with flags.launcher(Settings(workdir, archive)) as launch:
        launch.read(shard, shards, max_rss_mb=max_rss_mb, min_free_gb=min_free_gb, scheduler=scheduler)


@app.command()
def stage(
    out: Annotated[str, Option(metavar="D", help="The folder for reads.parquet.")],
    workdir: flags.Workdir = None,
    profile: flags.Profile = None,
) -> None:
    """Write the one file that a runner needs of the read."""
    with flags.launcher(Settings(workdir)) as launch:
        launch.stage(out, profile or defaults.PROFILE)


@app.command()
def attributes(
    workdir: flags.Workdir = None,
    exclusions: Annotated[str | None, Option(metavar="F", help="Reviewed exclusions. Default: the ETL's two.")] = None,
    archive: flags.Archive = None,
) -> None:
    """Write W/comment_attributes.parquet from the parts."""
    with flags.launcher(Settings(workdir, archive)) as launch:
        launch.attributes(exclusions)
