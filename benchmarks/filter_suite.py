"""A filter on one month of twelve. The other months' files are moved away, so opening any of them fails the run."""

import shutil
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyiceberg.catalog import load_catalog
from pyiceberg.transforms import MonthTransform

from benchmarks.measure import PRODUCT, Bench

_OCTOBER = "day >= DATE '2013-10-01' AND day < DATE '2013-11-01'"


def run(bench: Bench, root: Path, rows: int) -> None:
    root.mkdir()
    ids = np.arange(rows)
    days = np.datetime64("2013-01-01") + ids % 365
    wanted = days.astype("datetime64[M]") == np.datetime64("2013-10")
    flights = pa.table({"id": ids, "day": days, "twice": pa.nulls(rows, pa.int64())})
    settings = {"uri": f"sqlite:///{root}/catalog.db", "warehouse": str(root / "warehouse")}
    environment = {f"PYICEBERG_CATALOG__BENCH__{name.upper()}": value for name, value in settings.items()}
    catalog = load_catalog("bench", **settings)
    catalog.create_namespace("air")
    table = catalog.create_table("air.flights", flights.schema)
    table.update_spec().add_field("day", MonthTransform(), "month").commit()
    table.append(flights)
    others = [folder for folder in root.rglob("month=*") if folder.name != "month=2013-10"]
    moved = {folder: folder.rename(root / folder.name) for folder in others}
    work = ["--workdir", root / "work", "--catalog", "bench", "--table", "air.flights", "--key", "id"]
    command = [*PRODUCT, "run", *work, "--set", "twice = 2 * id", "--filter", _OCTOBER]
    bench.run("one month of twelve, without the others", command, environment)
    for folder, aside in moved.items():
        aside.rename(folder)
    filled = table.refresh().scan().to_arrow().sort_by("id")["twice"]
    if len(moved) != 11 or not filled.equals(pa.chunked_array([pa.array(2 * ids, mask=~wanted)])):
        sys.exit("The filter did not fill exactly one month of twelve.")
    shutil.rmtree(root)
