import os
import shutil

import pytest

os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
os.environ["DAGSTER_DISABLE_TELEMETRY"] = "1"

from tests.support.minio import Minio, find_program
from tests.support.rest_catalog import RestFront
from tests.support.world import LakeWorld, World

NOBODY_LISTENS = "http://127.0.0.1:1"
OURS = (
    "FILL_",
    "R2_",
    "SPICY_",
    "PYICEBERG_",
    "GITHUB_",
    "GH_",
    "DAGSTER_HOME",
    "AWS_ACCESS",
    "AWS_SECRET",
    "AWS_PROFILE",
)


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """No test sees the developer's settings, and every default address is on loopback."""
    saved = dict(os.environ)
    for name in saved:
        if name.startswith(OURS):
            del os.environ[name]
    for name in ("FILL_ARCHIVE_ENDPOINT", "R2_MAINTENANCE_URL", "GITHUB_API_URL"):
        os.environ[name] = NOBODY_LISTENS
    os.environ |= {"FILL_RETRIES": "2", "PYICEBERG_HOME": str(tmp_path)}
    monkeypatch.chdir(tmp_path)
    yield
    os.environ.clear()
    os.environ.update(saved)


@pytest.fixture(scope="session")
def minio(tmp_path_factory):
    if not find_program("minio"):
        pytest.skip("needs an S3 server: run .ci/run, or `micromamba install -c conda-forge minio-server`")
    with Minio(tmp_path_factory.mktemp("minio")) as server:
        yield server


@pytest.fixture(scope="session")
def empty_dagster_home(tmp_path_factory):
    import dagster as dg

    home = tmp_path_factory.mktemp("dagster")
    dg.DagsterInstance.from_config(str(home)).dispose()
    return home


@pytest.fixture
def cli(capsys, empty_dagster_home):
    """Run a command in this process; return its exit code and everything it printed."""
    from pathlib import Path

    from fill_assets.cli.main import main

    def run(*arguments):
        arguments = list(map(str, arguments))
        if "--workdir" in arguments:
            home = Path(arguments[arguments.index("--workdir") + 1], "dagster")
            if home.parent.is_dir() and not home.exists():  # Making Dagster's tables takes seconds.
                shutil.copytree(empty_dagster_home, home)
        capsys.readouterr()
        code = main(arguments)
        output = "".join(capsys.readouterr())
        assert "Traceback" not in output
        return code, output

    return run


@pytest.fixture
def world(tmp_path):
    """A table in a SQLite catalog and local files."""
    return World(tmp_path)


@pytest.fixture
def front(tmp_path, minio):
    with RestFront(tmp_path / "front", minio.new_bucket(), minio.properties) as server:
        yield server


@pytest.fixture
def lake(tmp_path, front, minio):
    """A table behind a REST catalog, on S3, with DuckDB as its other writer and second reader."""
    return LakeWorld(tmp_path, front, minio)
