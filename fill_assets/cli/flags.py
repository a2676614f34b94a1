"""The flags that several commands share, and the way from them to a launcher."""

import re
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated, Any

from typer import BadParameter, Option

from fill_assets.cli.startup import importing
from fill_assets.engine import options
from fill_assets.lake.settings import Settings

if TYPE_CHECKING:
    from fill_assets.cli.launch import Launcher

Workdir = Annotated[str | None, Option(metavar="W", help="The work directory. Default: FILL_WORKDIR.")]
Archive = Annotated[str | None, Option(help="A folder holding raw-data/, or s3://bucket. Default: FILL_ARCHIVE.")]
Catalog = Annotated[
    str | None, Option(help="A catalog in pyiceberg's configuration. Default: the prepare's, or FILL_CATALOG.")
]
Table = Annotated[str | None, Option(help="The table, as namespace.name. Default: the prepare's, or FILL_TABLE.")]
Manifest = Annotated[
    str | None, Option(help="The ETL's manifest: Parquet, CSV or a key a line. Default: the sandbox's, or a listing.")
]
Shape = Annotated[str, Option(help="The record shape of attachments_json.")]
Profile = Annotated[str | None, Option(help="The archive's columns: all (the default), attachments, or a TOML file.")]
Docket = Annotated[str | None, Option(help="Cover this docket only.")]
Agency = Annotated[str | None, Option(help="Cover this agency only.")]
Scheduler = Annotated[str | None, Option(metavar="URL", help="Do the work on this Dask scheduler's cluster.")]
AcceptDrift = Annotated[bool, Option("--accept-drift", help="Write although the check no_drift failed.")]
Again = Annotated[
    bool, Option("--again", help="Prepare although that changes the cells of a partly written fill a second time.")
]
From = Annotated[
    str | None,
    Option("--from", metavar="PATH", help="Take the values from a Parquet, CSV, TSV or JSON Lines file, or a folder."),
]
Set = Annotated[
    list[str] | None, Option("--set", metavar='"COLUMN = EXPRESSION"', help="Compute the values. Repeatable.")
]
Null = Annotated[
    list[str] | None, Option(metavar="TEXT", help="In a text file: the text that stands for no value. Repeatable.")
]
Encoding = Annotated[str | None, Option(metavar="NAME", help="The encoding of a text file, such as windows-1252.")]
Mode = Annotated[
    options.Mode | None,
    Option(help="copy-on-write writes no delete file. Default: what the table's readers are known to read."),
]
Key = Annotated[
    list[str] | None, Option(metavar="A[,B]", help="What identifies a row. Default: the identifier fields.")
]
Version = Annotated[list[str] | None, Option(metavar="A[,B]", help="More columns that must be equal.")]
Columns = Annotated[
    list[str] | None, Option(metavar="A[,B]", help="The columns to fill. Default: all of the source's.")
]
Overwrite = Annotated[list[str] | None, Option(metavar="A[,B]", help="In these columns, replace a value that differs.")]
Where = Annotated[list[str] | None, Option(metavar="COLUMN=VALUE", help="Cover these rows only. Repeatable.")]


def _size(stated: str | int) -> int:
    from pydantic import ByteSize, TypeAdapter

    with suppress(ValueError):
        if (size := TypeAdapter(ByteSize).validate_python(re.sub(r"(?i)(?<=\d)\s*([kmgt])$", r"\1B", str(stated)))) > 0:
            return int(size)
    raise BadParameter("Give a size such as 500000, 60MB or 1GiB.")


BatchBytes = Annotated[
    int, Option(parser=_size, metavar="SIZE", help="The most bytes of data files in one batch, such as 60MB.")
]


def source(values: str | None, expressions: list[str] | None) -> dict[str, Any]:
    """These two are named by Python's own words."""
    return {"from": values, "set": expressions}


def launcher(settings: Settings) -> "Launcher":
    """Dagster takes seconds to import, so only the commands that run a job pay for it."""
    with importing():
        from fill_assets.cli.launch import Launcher
    return Launcher(settings)
