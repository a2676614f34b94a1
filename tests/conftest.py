import gc
import os
import shutil
from functools import cache

import dagster as dg
import pytest
import sqlalchemy
from botocore.loaders import JSONFileLoader

from fill_assets.cli import launch
from fill_assets.cli.dagster_home import dagster_home
from fill_assets.cli.main import main
from fill_assets.definitions import ASSETS, Settings, build_resources
from fill_assets.executor import cores
from tests.support import java
from tests.support.apis import Cloudflare, GitHub
from tests.support.minio import Minio, find_program
from tests.support.rest_catalog import RestFront
from tests.support.world import LakeWorld, World

os.environ |= {"AWS_EC2_METADATA_DISABLED": "true", "DAGSTER_DISABLE_TELEMETRY": "1"}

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


def pytest_xdist_auto_num_workers():
    """Tests spend a part of their time waiting for their servers."""
    return cores() + 1


@sqlalchemy.event.listens_for(sqlalchemy.Engine, "connect")
def without_waiting_for_the_disk(connection, _):
    """For Dagster's and the catalogs' SQLite files. What a killed process wrote still lasts."""
    connection.execute("PRAGMA synchronous = OFF")


JSONFileLoader.load_file = staticmethod(
    cache(JSONFileLoader().load_file)
)  # Or each boto3 session parses S3's API anew.


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Every test in `system/` is of that tier. They are the longest: last, they would leave a core idle."""
    for item in items:
        if item.path.parent.name == "system":
            item.add_marker(pytest.mark.system)
    items.sort(key=lambda item: item.path.parent.name != "system")


def pytest_collection_finish():
    """Spare the collector the imports' objects, as the CLI does."""
    gc.freeze()
    gc.set_threshold(50_000)


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """No test sees the developer's settings, and every default address is on loopback."""
    saved = dict(os.environ)
    for name in saved:
        if name.startswith(OURS):
            del os.environ[name]
    for name in ("FILL_ARCHIVE_ENDPOINT", "R2_MAINTENANCE_URL", "GITHUB_API_URL"):
        os.environ[name] = NOBODY_LISTENS
    os.environ |= {"FILL_RETRIES": "2", "COLUMNS": "120", "FILL_POLL_SECONDS": "0.01", "PYICEBERG_HOME": str(tmp_path)}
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
    home = tmp_path_factory.mktemp("dagster")
    dg.DagsterInstance.from_config(str(home)).dispose()
    return home


@pytest.fixture
def cli(capsys, monkeypatch, empty_dagster_home):
    """Run a command in this process; return its exit code and everything it printed."""

    def ready_made_home(work):
        """Making Dagster's tables takes seconds."""
        is_new, home = not work.dagster_home.exists(), dagster_home(work)
        return shutil.copytree(empty_dagster_home, home, dirs_exist_ok=True) if is_new else home

    monkeypatch.setattr(launch, "dagster_home", ready_made_home)

    def run(*arguments):
        capsys.readouterr()
        code = main(list(map(str, arguments)))
        output = "".join(capsys.readouterr())
        assert "Traceback" not in output
        return code, output

    return run


@pytest.fixture(scope="session")
def java_url(tmp_path_factory, worker_id):
    """The address of one JVM, which serves all of xdist's workers and ends with the run."""
    if lacking := java.lacking():
        (pytest.fail if os.environ.get("REQUIRE_JAVA") else pytest.skip)(f"needs {lacking}")
    folder = tmp_path_factory.getbasetemp()
    if worker_id == "master":
        return java.shared_server(folder / "java", os.getpid())
    return java.shared_server(folder.parent / "java", os.getppid())


@pytest.fixture
def java_lake(tmp_path, java_url):
    """As `rest`, with Java's Iceberg as the catalog, and with Spark."""
    with java.JavaFront(java_url) as server:
        yield LakeWorld(tmp_path, server)


@pytest.fixture
def on_java():
    """`ON_JAVA_TOO` runs a test again with True, which turns `world` and `rest` into `java_lake`."""
    return False


@pytest.fixture
def world(tmp_path, request, on_java):
    """A table in a SQLite catalog and local files."""
    return request.getfixturevalue("java_lake") if on_java else World(tmp_path)


@pytest.fixture
def front(tmp_path, minio):
    with RestFront(tmp_path / "front", minio.new_bucket(), minio.properties) as server:
        yield server


@pytest.fixture
def lake(tmp_path, front, minio):
    """A table behind a REST catalog, on S3, with DuckDB as its other writer and second reader."""
    return LakeWorld(tmp_path, front, minio)


@pytest.fixture
def rest(tmp_path, request, on_java):
    """As `lake`, on the local disk: quicker, for tests in which storage plays no part."""
    if on_java:
        yield request.getfixturevalue("java_lake")
        return
    with RestFront(tmp_path / "front", str(tmp_path / "warehouse"), {}) as server:
        yield LakeWorld(tmp_path, server)


@pytest.fixture
def instance():
    with dg.DagsterInstance.ephemeral() as ephemeral:
        yield ephemeral


@pytest.fixture
def stored_instance(world, empty_dagster_home):
    """The work directory's own instance, on SQLite, which the CLI writes to as well."""
    shutil.copytree(empty_dagster_home, world.work.dagster_home)
    with dg.DagsterInstance.from_config(str(dagster_home(world.work))) as stored:
        yield stored


@pytest.fixture
def materialize(world, instance):
    """Run a selection on one partition; return the run and its checks' results by name."""

    def run(selection, partition, partitions=None, **config):
        if partitions:
            instance.add_dynamic_partitions(partitions, [partition])
        result = dg.materialize(
            ASSETS,
            selection=selection,
            tags={"dagster/partition": partition},
            instance=instance,
            resources=build_resources(Settings(world.work.root)),
            run_config={"ops": {op: {"config": values} for op, values in config.items()}},
            raise_on_error=False,
        )
        for check in result.get_asset_check_evaluations():
            assert {"expected", "found", *([] if check.passed else ["do"])} == set(check.metadata)
        evaluations = [check for check in result.get_asset_check_evaluations() if check.partition in (partition, None)]
        return result, {check.check_name: check.passed for check in evaluations}

    return run


@pytest.fixture
def bucket(minio):
    """The data bucket, as s3://name, with the settings pointing at it."""
    url = minio.new_bucket()
    os.environ |= {
        "R2_ENDPOINT": minio.url,
        "R2_ACCESS_KEY_ID": minio.properties["s3.access-key-id"],
        "R2_SECRET_ACCESS_KEY": minio.properties["s3.secret-access-key"],
        "R2_BUCKET_NAME": url.removeprefix("s3://"),
    }
    return url


@pytest.fixture
def cloudflare():
    with Cloudflare() as api:
        os.environ |= api.environment()
        yield api


@pytest.fixture
def github():
    with GitHub() as api:
        os.environ |= api.environment()
        yield api
