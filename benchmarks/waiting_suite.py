"""An async function that waits 100 ms a call, with 200 calls in flight."""

import asyncio
import shutil
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyiceberg.catalog import load_catalog

import fill_assets
from benchmarks.measure import Bench, Measured

WAIT, CONCURRENCY = 0.1, 200
WHOLE, IDEAL = "async function: the whole fill", "async function: its waits alone"


@fill_assets.function(concurrency=CONCURRENCY)
async def waiting(id: int) -> tuple[int, str]:
    await asyncio.sleep(WAIT)
    return id * 2, f"row {id}"


def run(bench: Bench, root: Path, rows: int) -> None:
    """The time is that of `backfill`, with its write and its commit."""
    root.mkdir()
    catalog = load_catalog("bench", uri=f"sqlite:///{root}/catalog.db", warehouse=str(root / "warehouse"))
    catalog.create_namespace("shop")
    table = catalog.create_table("shop.orders", pa.schema({"id": pa.int64()}))
    table.append(pa.table({"id": np.arange(rows)}))
    backfill = fill_assets.backfill  # Its import is not measured.
    with bench.here(WHOLE):
        backfill(table, set={"twice, text": waiting}, key="id", add_columns=True, workdir=root / "work")
    bench.keep(IDEAL, Measured(rows * WAIT / CONCURRENCY, 0, 0, 0, 0))
    expected = [{"id": n, "twice": 2 * n, "text": f"row {n}"} for n in range(rows)]
    if table.scan().to_arrow().sort_by("id").to_pylist() != expected:
        sys.exit("The table does not hold the function's results.")
    shutil.rmtree(root)
