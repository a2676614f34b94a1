"""The `fill-comment-fields` command: its errors and its exit codes. It imports next to nothing until it runs."""

import os
import signal
import sys
from collections.abc import Sequence

from fill_assets.cli.startup import importing

_EXIT_OF_CTRL_C = 130


def main(arguments: Sequence[str] | None = None) -> int:
    os.environ.setdefault("MIMALLOC_PURGE_DELAY", "1000")  # Arrow then reuses freed pages instead of faulting them in.
    with importing():
        from fill_assets.cli.app import app
        from fill_assets.environment import check_catalog_file, load_env_file
        from fill_assets.errors import INTERRUPTED, FillError, Unfinished, as_fill_error
        from fill_assets.reporter import printable

    os.environ["DAGSTER_DISABLE_TELEMETRY"] = "1"
    previous = signal.signal(signal.SIGTERM, _as_ctrl_c)
    stop: FillError = Unfinished(INTERRUPTED)
    try:
        load_env_file()
        check_catalog_file()
        app(arguments, prog_name="fill-comment-fields")
        return 0
    except SystemExit as end:
        if end.code != _EXIT_OF_CTRL_C:
            return int(end.code or 0)
    except KeyboardInterrupt:
        pass
    except Exception as error:
        stop = as_fill_error(error)
    finally:
        signal.signal(signal.SIGTERM, previous)
    print(printable(f"{'Stopped' if isinstance(stop, Unfinished) else 'Error'}: {stop}"), file=sys.stderr)
    return stop.exit_code


def _as_ctrl_c(number: int, frame: object) -> None:
    """Hand SIGTERM to whatever handles Ctrl-C just now, which during a job is Dagster."""
    handler = signal.getsignal(signal.SIGINT)
    if not callable(handler):
        raise KeyboardInterrupt
    handler(signal.SIGINT, None)
