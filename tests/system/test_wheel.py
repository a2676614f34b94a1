"""The wheel, installed beside a project that has its own `resources` and `sensors`."""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pyarrow as pa
import pytest

from tests.support import readers
from tests.support.minio import REPOSITORY
from tests.support.world import ORDERS

RESOURCES = 'WAREHOUSE = "the host\'s"\n'
SENSORS = """
import dagster as dg

@dg.sensor()
def new_orders():
    return dg.SkipReason("None have come.")
"""
LAYOUTS = {
    "packages": {"resources/__init__.py": RESOURCES, "sensors/__init__.py": SENSORS},
    "plain-folders": {"resources/lock.py": RESOURCES, "sensors/definitions.py": SENSORS},  # The wheel has these too.
    "modules": {"resources.py": RESOURCES, "sensors.py": SENSORS},
}
HOST = """
import sys
import dagster as dg
from pyiceberg.catalog import load_catalog

from fill_assets import backfill
from fill_assets.definitions import Settings, build_definitions, build_sensors
from {resources} import WAREHOUSE
from {sensors} import new_orders

backfill(load_catalog("local").load_table("shop.orders"), set={{"channel": "'web'"}}, key="order_id", workdir="first")

settings = Settings(workdir="second", table="shop.orders", catalog="local")
ours = build_definitions(settings, build_sensors(name="orders", archive=False), name="orders", archive=False)
defs = dg.Definitions.merge(dg.Definitions(sensors=[new_orders]), ours)
instance = dg.DagsterInstance.ephemeral()
config = {{"ops": {{"orders_fill_table": {{"config": {{"set": "country = 'FR'"}}}}}}}}
defs.resolve_job_def("orders_prepare_and_commit").execute_in_process(config, instance)
for sensor in defs.sensors:
    with dg.build_sensor_context(instance, definitions=defs, resources=defs.resources) as context:
        tick = sensor.evaluate_tick(context)
    print("Sensor", sensor.name, "saw", len(tick.asset_events))

print("Warehouse", WAREHOUSE)
for name, module in list(sys.modules.items()):
    if name.partition(".")[0] in ("fill_assets", "resources", "sensors") and module.__file__:
        print("Loaded", module.__file__)
"""


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """A wheel of pure Python is installed by unpacking it."""
    folder = tmp_path_factory.mktemp("wheel")
    build = [sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", folder]
    subprocess.run(build, cwd=REPOSITORY, check=True, capture_output=True)
    [wheel] = folder.glob("*.whl")
    shutil.unpack_archive(wheel, folder / "site-packages", "zip")
    return folder / "site-packages"


@pytest.mark.parametrize("files", LAYOUTS.values(), ids=LAYOUTS)
def test_a_host_fills_a_table_and_keeps_its_own_resources_and_sensors(installed, world, files):
    world.owner.create_namespace("shop")
    world.owner.create_table("shop.orders", ORDERS).append(pa.Table.from_pylist([{"order_id": 1}], ORDERS))
    host = Path("host").resolve()
    resources, sensors = (path.removesuffix(".py").removesuffix("/__init__").replace("/", ".") for path in files)
    for path, text in (files | {"main.py": HOST.format(resources=resources, sensors=sensors)}).items():
        (host / path).parent.mkdir(exist_ok=True, parents=True)
        (host / path).write_text(text)
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(installed), sysconfig.get_path("purelib")])}
    del environment["SPICY_REGS_CATALOG_LOCK"]

    # With -S, Python reads no .pth file, so the editable install of this checkout is out of reach.
    done = subprocess.run([sys.executable, "-S", "main.py"], cwd=host, env=environment, capture_output=True, text=True)

    assert done.returncode == 0, done.stderr
    scan = f"iceberg_scan('{world.owner.load_table('shop.orders').metadata_location}')"
    assert readers.duckdb().sql(f"SELECT channel, country FROM {scan}").fetchall() == [("web", "FR")]
    lines = done.stdout.splitlines()
    assert {line for line in lines if line.startswith(("Sensor", "Warehouse"))} == {
        "Warehouse the host's",
        "Sensor new_orders saw 0",
        "Sensor orders_partitions_on_disk saw 0",
        "Sensor orders_table_snapshots saw 1",
    }
    loaded = {Path(line.removeprefix("Loaded ")) for line in lines if line.startswith("Loaded ")}
    assert {path for path in loaded if not path.is_relative_to(installed / "fill_assets")} == {host / p for p in files}


def test_the_wheel_has_every_file_of_the_packages(installed):
    def files(root):
        found = (path for top in ("fill_assets", "resources", "sensors") for path in (root / top).rglob("*.*"))
        return {path.relative_to(root) for path in found if path.suffix in (".py", ".html", ".toml", ".yaml")}

    assert files(installed) == files(REPOSITORY)
