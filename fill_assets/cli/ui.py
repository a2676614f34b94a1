"""Starts the Dagster UI on a work directory."""

import os
import socket
import sys
from pathlib import Path
from typing import NoReturn

from fill_assets import plugin
from fill_assets.cli.dagster_home import dagster_home
from fill_assets.environment import variable
from fill_assets.errors import Refused
from fill_assets.service import Service
from fill_assets.settings import Settings

_HOST = "127.0.0.1"


def open_ui(settings: Settings, port: int) -> NoReturn:
    """Become `dagster dev`. It runs in Dagster's own folder, since elsewhere it would let a `.env` override flags."""
    work = settings.work()
    if not work.root.is_dir():
        raise Refused(f"There is no work directory {work.root}. Run `sandbox` or `plan` with it first.")
    try:
        socket.create_server((_HOST, port)).close()
    except OSError as error:
        raise Refused(f"Cannot listen on port {port} ({error.strerror}). Choose another with --port.") from None
    home, of_archive = dagster_home(work), plugin.is_used_in(settings)
    settings = Service(settings).settings_to_prepare(of_archive)
    given = {
        "DAGSTER_HOME": home,
        "FILL_WORKDIR": work.location,
        "FILL_ARCHIVE": of_archive and settings.archive_location(),
        "FILL_CATALOG": settings.catalog_name(),
        "FILL_TABLE": settings.table_name(),
        "FILL_MANIFEST": (manifest := variable("FILL_MANIFEST")) and Path(manifest).expanduser().resolve(),
        "PYICEBERG_HOME": variable("PYICEBERG_HOME") or Path.cwd(),
    }
    os.environ |= {name: str(value) for name, value in given.items() if value}
    os.chdir(home)
    print(f"The UI will be at http://{_HOST}:{port}. Stop it with Ctrl-C.", flush=True)
    module = "sensors.definitions" if of_archive else "fill_assets.cli.any_table_ui"
    arguments = ["dev", "--module-name", module, "--host", _HOST, "--port", str(port)]
    os.execv(sys.executable, [sys.executable, "-m", "dagster", *arguments, "--log-level", "warning"])
