"""The subcommands of `fill-comment-fields`."""

from collections import Counter
from typing import Annotated, Any

from typer import Exit, Option, Typer
from typer.core import TyperCommand

from fill_assets.cli import archive_commands, fill_commands, review_commands, sandbox_commands
from fill_assets.errors import UsageError
from fill_assets.request import ARCHIVE


class _Command(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Click would take the last value of a flag that is given twice, and drop the other without a word."""
        _, _, given = self.make_parser(ctx).parse_args(list(args))
        for flag, times in Counter(given).items():
            if times > 1 and not flag.multiple:
                raise UsageError(f"{flag.opts[0]} is given {times} times. Give it once.")
        return super().parse_args(ctx, args)


app = Typer(
    help="Fill columns of an Iceberg table, with every cell proved. "
    "Exit codes: 0 done, 1 refused or failed, 2 usage, 3 stopped with work left.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode="rich",
)
for panel, commands in (
    ("Fill any table", fill_commands),
    ("Review", review_commands),
    ("Try it out", sandbox_commands),
    (ARCHIVE, archive_commands),
):
    for command in commands.app.registered_commands:
        command.rich_help_panel, command.cls = panel, _Command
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
