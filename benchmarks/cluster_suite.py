"""A function that waits 10 ms a call, on a Dask cluster of one worker process and of four."""

import os
import shutil
import sys
import time
from pathlib import Path

import dask.config
import numpy as np
import pyarrow as pa

from benchmarks.measure import PRODUCT, Bench

WORKERS = (1, 4)


def label(workers: int) -> str:
    return f"waiting function, workers: {workers}"


def waiting(id: int) -> int:
    time.sleep(0.01)
    return id * 2


def run(bench: Bench, root: Path, rows: int) -> None:
    from distributed import LocalCluster  # The measured commands import this module too.
    from pyiceberg.catalog import load_catalog

    settings = {"uri": f"sqlite:///{root}/catalog.db", "warehouse": str(root / "warehouse")}
    environment = {f"PYICEBERG_CATALOG__BENCH__{name.upper()}": value for name, value in settings.items()}
    options = {
        "host": "127.0.0.1",
        "dashboard_address": None,
        "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"},
        "preload": ["fill_assets.api.library"],  # As on a cluster that has run a fill before.
        "env": {**environment, "PYTHONPATH": os.pathsep.join(sys.path)},
    }
    for workers in WORKERS:
        root.mkdir()
        (catalog := load_catalog("bench", **settings)).create_namespace("shop")
        (table := catalog.create_table("shop.orders", pa.schema({"id": pa.int64()}))).append(
            pa.table({"id": np.arange(rows)})
        )
        dask.config.set({"distributed.worker.profile.enabled": False})  # It can deadlock Python 3.11.
        with LocalCluster(
            n_workers=workers, threads_per_worker=1, local_directory=str(root / "dask"), **options
        ) as cluster:
            flags = ["--workdir", root / "work", "--catalog", "bench", "--table", "shop.orders", "--add-columns"]
            flags += ["--call", f"new = {__name__}:waiting", "--scheduler", cluster.scheduler_address]
            bench.run(label(workers), [*PRODUCT, "run", *flags], environment)
        if table.refresh().scan().to_arrow()["new"].to_pylist() != list(range(0, 2 * rows, 2)):
            sys.exit("The table does not hold the function's results.")
        shutil.rmtree(root)
