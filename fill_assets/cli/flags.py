"""The flags that several commands share, and the way from them to a launcher."""

from typing import TYPE_CHECKING, Annotated

from typer import Option

from fill_assets.cli.startup import importing
from resources.settings import Settings

if TYPE_CHECKING:
    from fill_assets.cli.launch import Launcher

Workdir = Annotated[str | None, Option(metavar="W", help="The work directory. Default: FILL_WORKDIR.")]
Archive = Annotated[str | None, Option(help="A folder holding raw-data/, or s3://bucket. Default: FILL_ARCHIVE.")]
Catalog = Annotated[str | None, Option(help="A catalog in pyiceberg's configuration. Default: FILL_CATALOG, or R2.")]
Table = Annotated[str | None, Option(help="The table, as namespace.name. Default: FILL_TABLE, or default.comments.")]
Manifest = Annotated[str | None, Option(help="The ETL's manifest.parquet. Default: the sandbox's, or a listing.")]
Shape = Annotated[str, Option(help="The record shape of attachments_json.")]
Profile = Annotated[str, Option(help="The columns to fill: all, attachments, or a TOML file.")]
Docket = Annotated[str | None, Option(help="Cover this docket only.")]
Agency = Annotated[str | None, Option(help="Cover this agency only.")]
Scheduler = Annotated[str | None, Option(metavar="URL", help="Do the work on this Dask scheduler's cluster.")]
AcceptDrift = Annotated[bool, Option("--accept-drift", help="Write although the check no_drift failed.")]
BatchBytes = Annotated[int, Option(min=1, help="The most bytes of data files in one batch.")]


def launcher(settings: Settings) -> "Launcher":
    """Dagster takes seconds to import, so only the commands that run a job pay for it."""
    with importing():
        from fill_assets.cli.launch import Launcher
    return Launcher(settings)
