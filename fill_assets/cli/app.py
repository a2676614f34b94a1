"""The subcommands of `fill-comment-fields`."""

from typer import Typer

from fill_assets.cli import fill_commands, production_commands, review_commands, sandbox_commands

app = Typer(
    help="Fill the NULL columns of the comments table from the regulations.gov archive. "
    "Exit codes: 0 done, 1 refused or failed, 2 usage, 3 stopped with work left.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for commands in (sandbox_commands, fill_commands, production_commands, review_commands):
    app.add_typer(commands.app)
