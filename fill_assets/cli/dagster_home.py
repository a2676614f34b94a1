"""The Dagster instance that the CLI and the UI share."""

from pathlib import Path

from fill_assets.state.workdir import WorkDir
from fill_assets.storage.files import write_bytes

_QUIET = b"telemetry:\n  enabled: false\nnux:\n  enabled: false\n"
_ONE_COMMIT_AT_A_TIME = b"concurrency:\n  pools:\n    default_limit: 1\n    granularity: run\n"


def dagster_home(work: WorkDir) -> Path:
    """Settings that someone has edited are left as they are."""
    work.create()
    if not (settings := work.dagster_home / "dagster.yaml").exists() or settings.read_bytes() == _QUIET:
        write_bytes(settings, _QUIET + _ONE_COMMIT_AT_A_TIME)
    return work.dagster_home
