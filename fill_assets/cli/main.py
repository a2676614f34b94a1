"""The `fill-comment-fields` command: its subcommands, its errors and its exit codes."""

import os
import signal
import sys
from collections.abc import Sequence

from typer import Typer

from fill_assets.cli import fill_commands, production_commands, review_commands, sandbox_commands
from resources.errors import INTERRUPTED, FillError, Unfinished, plain_os_errors
from resources.reporter import printable
from resources.settings import load_env_file

_EXIT_OF_CTRL_C = 130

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


def main(arguments: Sequence[str] | None = None) -> int:
    os.environ["DAGSTER_DISABLE_TELEMETRY"] = "1"
    previous = signal.signal(signal.SIGTERM, _as_ctrl_c)
    try:
        with plain_os_errors():
            load_env_file()
            app(arguments, prog_name="fill-comment-fields")
    except SystemExit as end:
        return _fail(Unfinished(INTERRUPTED)) if end.code == _EXIT_OF_CTRL_C else int(end.code or 0)
    except KeyboardInterrupt:
        return _fail(Unfinished(INTERRUPTED))
    except FillError as error:
        return _fail(error)
    finally:
        signal.signal(signal.SIGTERM, previous)
    return 0


def _as_ctrl_c(number: int, frame: object) -> None:
    """Hand SIGTERM to whatever handles Ctrl-C just now, which during a job is Dagster."""
    handler = signal.getsignal(signal.SIGINT)
    if not callable(handler):
        raise KeyboardInterrupt
    handler(signal.SIGINT, None)


def _fail(error: FillError) -> int:
    print(printable(f"{'Stopped' if isinstance(error, Unfinished) else 'Error'}: {error}"), file=sys.stderr)
    return error.exit_code
