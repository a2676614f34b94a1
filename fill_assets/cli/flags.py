"""Makes the flags of a command from its options, and hands them to the service or to a Dagster job."""

import inspect
from collections.abc import Callable, Sequence
from enum import StrEnum
from functools import wraps
from typing import TYPE_CHECKING, Annotated, Any, get_args

from typer import Option, Typer

from fill_assets.cli.startup import importing
from fill_assets.environment import load_env_file
from fill_assets.job_file import JobFile
from fill_assets.reporter import Reporter
from fill_assets.request import ARCHIVE, Declared, Options, RunOptions, only_of, option, request_and
from fill_assets.settings import Settings

if TYPE_CHECKING:
    from fill_assets.cli.launch import Launcher
    from fill_assets.service import Service
    from fill_assets.workspace import Workspace

Body = Callable[..., None]
Given = dict[str, Any]
_WORKDIR = "The work directory: a folder or a URL. Default: FILL_WORKDIR."
Workdir = Annotated[str | None, Option(metavar="W", help=_WORKDIR)]


class InWorkdir(Options):
    GROUP = "The table"

    workdir: str | None = option(None, _WORKDIR, "W")


class OfTable(InWorkdir):
    GROUP = "The table"

    table: str | None = option(None, "As namespace.name. Default: FILL_TABLE, or the last fill's.")
    catalog: str | None = option(
        None, "A catalog in pyiceberg's configuration. Default: FILL_CATALOG, or the last fill's."
    )


class OfArchive(Options):
    GROUP = ARCHIVE

    archive: str | None = option(None, "A folder holding raw-data/, or s3://bucket. Default: FILL_ARCHIVE.")


class FromJob(Options):
    job: str | None = option(None, "A TOML file whose keys are the flags of run. A flag wins over it.", "FILE")


class Json(Options):
    as_json: bool = option(False, "Print the result as JSON, and nothing else, on stdout.", alias="json")


class Named(Options):
    fill: str | None = option(None, "The fill, as history lists it. Default: the current one.", "NAME")


def command(app: Typer, *models: type[Options], **described: Any) -> Callable[[Body], None]:
    """Add a command with the flags of these options.

    Its function takes the settings, the other options that are given, and then any parameters of its own.
    """

    def add(body: Body) -> None:
        own = list(inspect.signature(body).parameters.values())[2:]

        @wraps(body)
        def called(**given: Any) -> None:
            arguments = {parameter.name: given.pop(parameter.name) for parameter in own}
            options = {name.removesuffix("_"): value for name, value in given.items() if value is not None}
            settings = Settings(*(options.pop(name, None) for name in ("workdir", "archive", "catalog", "table")))
            if "job" in options:
                settings, options = _with_the_job_file(settings, options, models)
            body(settings, options, **arguments)

        parameters = own + [
            _parameter(declared, FromJob in models) for model in models for declared in model.declared()
        ]
        called.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        called.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        app.command(**described)(called)

    return add


def _with_the_job_file(settings: Settings, given: Given, models: Sequence[type[Options]]) -> tuple[Settings, Given]:
    """A command takes those keys of the file that it has as flags, and acts on the job's fill."""
    file = JobFile.read(given.pop("job"))
    load_env_file(file.path.parent)
    options = file.options(given)
    if "batch" not in given:
        options.setdefault("fill", options["name"])
    return file.settings(settings), {name: value for model in models for name, value in only_of(model, options).items()}


def job(app: Typer, name: str, models: Sequence[type[Options]], description: str) -> None:
    """Add a command that launches its Dagster job."""

    @command(app, *models, name=name, help=description)
    def launch(settings: Settings, options: Given) -> None:
        as_json = options.pop("json", False)
        if name == "run" and _ends_quietly(settings, options, as_json):
            return
        with launcher(settings, as_json) as launching:
            launching.command(name, options)


def _ends_quietly(settings: Settings, options: Given, as_json: bool) -> bool:
    """A named run with nothing to do ends here, before Dagster is imported, and is not among Dagster's runs."""
    if "name" not in options:
        return False
    with importing():
        from fill_assets.engine.report.result import as_data
        from fill_assets.service import Service

    reporter = Reporter(as_json=as_json)
    if result := Service(settings, reporter).if_quiet(*request_and(RunOptions, options)):
        reporter.result(lambda: as_data(result))
    return result is not None


def _parameter(declared: Declared, is_over_a_file: bool) -> inspect.Parameter:
    """Its value comes as text, or as None if the flag is not given. The options' model checks it."""
    kinds = (declared.field.annotation, *get_args(declared.field.annotation))
    flag, shown = declared.flag, declared.shown
    names, metavar, description = f"--{flag}", shown.metavar, str(declared.field.description)
    kind: Any = str | None
    if bool in kinds:
        may_be_on = declared.default is not False or (is_over_a_file and flag != "json")
        kind, names = bool | None, f"--{flag}/--no-{flag}" if may_be_on else names
    elif shown.repeatable:
        kind, description = list[str] | None, f"{description} Repeatable."
    elif declared.default not in (None, ()):
        description += f" Default: {declared.default}."
    for choices in (k for k in kinds if isinstance(k, type) and issubclass(k, StrEnum)):
        metavar = metavar or "|".join(choices)
    described = Option(names, help=description, metavar=metavar, rich_help_panel=shown.group, show_default=False)
    annotation = Annotated[kind, described]
    return inspect.Parameter(f"{declared.name}_", inspect.Parameter.KEYWORD_ONLY, annotation=annotation, default=None)


def launcher(settings: Settings, as_json: bool = False) -> "Launcher":
    """Dagster takes seconds to import, so only the commands that run a job pay for it."""
    with importing():
        from fill_assets.cli.launch import Launcher

    return Launcher(settings, as_json)


def service(settings: Settings) -> "Service":
    """For a command that needs no run in Dagster's history."""
    with importing():
        from fill_assets.service import Service

    return Service(settings)


def workspace(settings: Settings, options: Given) -> "Workspace":
    with importing():
        from fill_assets.workspace import Workspace

    return Workspace(settings, Reporter(as_json=options.get("json", False)))
