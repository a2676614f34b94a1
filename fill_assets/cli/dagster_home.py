"""The Dagster instance that the CLI and the UI share."""

from pathlib import Path

from fill_assets.state.workdir import WorkDir
from fill_assets.storage.files import write_bytes

_SETTINGS = b"""\
telemetry:
  enabled: false
nux:
  enabled: false
concurrency:
  pools:
    default_limit: 1
    granularity: run
"""


def dagster_home(work: WorkDir) -> Path:
    """Settings that someone has edited are left as they are."""
    work.create()
    if not (settings := work.dagster_home / "dagster.yaml").exists():
        write_bytes(settings, _SETTINGS)
    return work.dagster_home
