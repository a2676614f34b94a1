"""The subcommands of `fill-comment-fields`."""

from typing import Annotated

from typer import Exit, Option, Typer

from fill_assets.cli import fill_commands, production_commands, review_commands, sandbox_commands

app = Typer(
    help="Fill columns of an Iceberg table from a file, an expression or the regulations.gov archive. "
    "Exit codes: 0 done, 1 refused or failed, 2 usage, 3 stopped with work left.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for commands in (sandbox_commands, fill_commands, production_commands, review_commands):
    app.add_typer(commands.app)


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"fill-comment-fields {version('fill-comment-fields')}")
        raise Exit


@app.callback()
def program(
    version: Annotated[
        bool, Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    pass
