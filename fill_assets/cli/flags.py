"""The flags that several commands share, in the groups that `--help` shows, and the way from them to a launcher."""

import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any

from typer import BadParameter, Option

from fill_assets.budget import size_of
from fill_assets.cli.startup import importing
from fill_assets.engine import options
from fill_assets.settings import Settings

if TYPE_CHECKING:
    from fill_assets.cli.launch import Launcher

TABLE, VALUES, ROWS, WRITING = "The table", "The values", "The rows and columns", "Writing"
MACHINES = "Memory and machines"
ARCHIVE = "Only for the regulations.gov comments"

Flags = dict[str, tuple[Any, Any]]
"""Each parameter's annotation and default."""


def _flag(panel: str, help_text: str, metavar: str | None = None, kind: Any = str | None, **more: Any) -> Any:
    return Annotated[
        kind, Option(*more.pop("names", ()), help=help_text, metavar=metavar, rich_help_panel=panel, **more)
    ]


def _several(panel: str, help_text: str, metavar: str) -> tuple[Any, None]:
    return _flag(panel, help_text, metavar, list[str] | None), None


def _switch(panel: str, name: str, help_text: str) -> tuple[Any, bool]:
    return _flag(panel, help_text, kind=bool, names=[name]), False


def _size(stated: str | int) -> int:
    if size := size_of(stated):
        return size
    raise BadParameter("Give a size such as 500000, 60MB or 1GiB.")


Workdir = Annotated[
    str | None,
    Option(metavar="W", help="The work directory: a folder or a URL. Default: FILL_WORKDIR.", rich_help_panel=TABLE),
]
Table = Annotated[
    str | None, Option(help="As namespace.name. Default: FILL_TABLE, or the last fill's.", rich_help_panel=TABLE)
]
Catalog = Annotated[
    str | None,
    Option(
        help="A catalog in pyiceberg's configuration. Default: FILL_CATALOG, or the last fill's.", rich_help_panel=TABLE
    ),
]
Fill = Annotated[str | None, Option(metavar="NAME", help="The fill, as history lists it. Default: the current one.")]
Columns = Annotated[
    list[str] | None,
    Option(metavar="A[,B]", help="The columns to fill. Default: all of the source's.", rich_help_panel=ROWS),
]
Where = Annotated[
    list[str] | None, Option(metavar="COLUMN=VALUE", help="Cover these rows only. Repeatable.", rich_help_panel=ROWS)
]
Mode = Annotated[
    options.Mode | None,
    Option(
        help="copy-on-write writes no delete file. Default: what the table's readers are known to read.",
        metavar="MODE",
        rich_help_panel=WRITING,
    ),
]
Scheduler = Annotated[
    str | None, Option(metavar="URL", help="Do the work on this Dask scheduler's cluster.", rich_help_panel=MACHINES)
]
Memory = Annotated[
    str | None, Option(metavar="SIZE", help="The memory to work in. Default: 2GB.", rich_help_panel=MACHINES)
]
Archive = Annotated[
    str | None,
    Option(help="A folder holding raw-data/, or s3://bucket. Default: FILL_ARCHIVE.", rich_help_panel=ARCHIVE),
]
Profile = Annotated[
    str | None, Option(help="The columns: all (the default), attachments, or a TOML file.", rich_help_panel=ARCHIVE)
]
Docket = Annotated[str | None, Option(help="Cover this docket only.", rich_help_panel=ARCHIVE)]
Agency = Annotated[str | None, Option(help="Cover this agency only.", rich_help_panel=ARCHIVE)]

OF_THE_TABLE: Flags = {"workdir": (Workdir, None), "table": (Table, None), "catalog": (Catalog, None)}
OF_THE_FILL: Flags = {"fill": (_flag(TABLE, "Refuse any prepare but that of this fill.", "NAME"), None)}
OF_THE_MACHINES: Flags = {"memory": (Memory, None), "scheduler": (Scheduler, None)}
OF_A_PREPARE: Flags = {
    "name": (_flag(TABLE, "The fill's name. Default: a made-up one.", "NAME"), None),
    "from_": (
        _flag(
            VALUES,
            "A Parquet, CSV, JSON Lines or .xlsx file, or a folder, here or in a bucket.",
            "PATH",
            names=["--from"],
        ),
        None,
    ),
    "from_table": (_flag(VALUES, "Another table of the catalog.", "NAME"), None),
    "set": _several(VALUES, "Compute the values in DuckDB's SQL. Repeatable.", '"COLUMN = SQL"'),
    "call": _several(VALUES, "Compute them with a Python function. Repeatable.", '"COLUMN = MODULE:FUNCTION"'),
    "null": _several(VALUES, "In a text file: the text that stands for no value. Repeatable.", "TEXT"),
    "encoding": (_flag(VALUES, "The encoding of a text file, such as windows-1252.", "NAME"), None),
    "key": (
        _flag(
            ROWS,
            "What identifies a row; COLUMN=NAME if the source's name differs. Default: the identifier fields.",
            "A[,B]",
        ),
        None,
    ),
    "version": (_flag(ROWS, "More columns that must be equal.", "A[,B]"), None),
    "columns": (Columns, None),
    "overwrite": _several(ROWS, "In these columns, replace a value that differs.", "A[,B]"),
    "on_null": (
        _flag(ROWS, "What a NULL from the source does to a value that is overwritten.", kind=options.OnNull | None),
        None,
    ),
    "results": (
        _flag(VALUES, "Keep or discard the results of a function that may have changed.", kind=options.Results | None),
        None,
    ),
    "where": (Where, None),
    "filter": (_flag(ROWS, "Cover only the rows for which this DuckDB predicate holds.", "SQL"), None),
    "add_columns": _switch(ROWS, "--add-columns", "Add each column to fill that the table lacks."),
    "again": _switch(ROWS, "--again", "Change cells once more that a fill such as price * 100 has changed."),
}
OF_A_WRITE: Flags = {
    "mode": (Mode, None),
    "batch_bytes": (
        _flag(WRITING, "The most bytes in one batch, such as 60MB.", "SIZE", int, parser=_size),
        options.BATCH_BYTES,
    ),
    "by_file": (_flag(WRITING, "With --no-by-file the whole fill is one batch.", kind=bool), True),
    "max_batches": (_flag(WRITING, "Stop after this many batches.", "N", int | None, min=1), None),
    "copy_in_store": _switch(WRITING, "--copy-in-store", "Have S3 or R2 copy the bytes that do not change."),
    "accept_drift": _switch(WRITING, "--accept-drift", "Write although the check no_drift failed."),
    "build_only": _switch(WRITING, "--build-only", "Build and verify, and commit nothing."),
    "strict": _switch(WRITING, "--strict", "Stop at any other writer's commit."),
    "writers": (_flag(WRITING, "The most files written at once.", "N", int, min=1), options.WRITERS),
    **OF_THE_MACHINES,
    "clear_failure": _switch(WRITING, "--clear-failure", "Close failed batches, and go on."),
    "batch": (_flag(WRITING, "With --clear-failure: the one batch to close.", "N", int | None, min=0), None),
    "prepare": (_flag(WRITING, "That batch's prepare, if several have it.", "ID"), None),
}
OF_A_PREVIEW: Flags = {
    "branch": (
        Annotated[str, Option(metavar="NAME", help="The branch to make. It expires by itself.")],
        inspect.Parameter.empty,
    ),
    "drop": (Annotated[bool, Option("--drop", help="Remove that branch instead.")], False),
}
OF_A_READ: Flags = {
    "reads": (_flag(ARCHIVE, "A staged read of the archive. Default: the parts.", "F"), None),
    "profile": (Profile, None),
}
OF_A_DOCKET: Flags = {"docket": (Docket, None), "agency": (Agency, None)}
OF_A_PLAN: Flags = {
    "manifest": (
        _flag(ARCHIVE, "The ETL's manifest: Parquet, CSV or a key a line. Default: the sandbox's, or a listing."),
        None,
    ),
    "shape": (_flag(ARCHIVE, "The record shape of attachments_json. Default: the chosen one, or s3."), None),
    "archive": (Archive, None),
}


def taking(*groups: Flags) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Give a command of `**stated` these flags."""

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        parameters = [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, annotation=annotation, default=default)
            for group in groups
            for name, (annotation, default) in group.items()
        ]
        command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return command

    return decorate


def split(stated: dict[str, Any]) -> tuple[Settings, dict[str, Any]]:
    """The settings among a command's flags, and the rest as its job's config."""
    config = {name.removesuffix("_"): value for name, value in stated.items()}
    return Settings(*(config.pop(name, None) for name in ("workdir", "archive", "catalog", "table"))), config


def launcher(settings: Settings) -> "Launcher":
    """Dagster takes seconds to import, so only the commands that run a job pay for it."""
    with importing():
        from fill_assets.cli.launch import Launcher
    return Launcher(settings)
