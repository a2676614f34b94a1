"""The Dagster instance that the CLI and the UI share."""

from pathlib import Path

from resources.files import write_bytes
from resources.workdir import WorkDir


def dagster_home(work: WorkDir) -> Path:
    if not (settings := work.dagster_home / "dagster.yaml").exists():
        write_bytes(settings, b"telemetry:\n  enabled: false\nnux:\n  enabled: false\n")
    return work.dagster_home
