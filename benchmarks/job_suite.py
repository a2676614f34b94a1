"""A named fill that is run again: after 1% more rows, and with nothing to do after few runs and after many."""

import contextlib
import io
import shutil
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyiceberg.catalog import load_catalog
from pyiceberg.table import Table

from benchmarks.measure import PRODUCT, Bench, Measured
from fill_assets import backfill
from fill_assets.iceberg.store import Store

FIRST, LATER = "job: first run", "job: after 1% more rows"
FEW_RUNS, MANY_RUNS = "job: quiet, after few runs", "job: quiet, after many runs"
COMMAND, IMPORTS = "job: quiet command", "job: the libraries' imports"
_FILE_ROWS, _FEW, _TIMED, _FILLS_EVERY = 1_000_000, 3, 20, 3
_SET = "twice = 2 * id"


def run(bench: Bench, root: Path, rows: int, runs: int) -> None:
    root.mkdir()
    settings = {"uri": f"sqlite:///{root}/catalog.db", "warehouse": str(root / "warehouse")}
    catalog = load_catalog("bench", **settings)
    catalog.create_namespace("air")
    large, small = (catalog.create_table(f"air.{name}", _rows(0, 1).schema) for name in ("large", "small"))
    _more_rows(bench, large, root / "large", rows)
    _quiet_runs(bench, small, root / "small", runs)
    environment = {f"PYICEBERG_CATALOG__BENCH__{name.upper()}": value for name, value in settings.items()}
    place = ["--workdir", root / "small", "--catalog", "bench", "--table", "air.small"]
    command = [*PRODUCT, "run", *place, "--name", "job", "--key", "id", "--set", _SET, "--overwrite", "twice"]
    imports = [sys.executable, "-c", "import dagster, pyarrow, pyiceberg.catalog, duckdb"]
    for name, timed in ((COMMAND, command), (IMPORTS, imports)):
        tries = [bench.run(name, timed, environment) for _ in range(3)]
        bench.results[name] = min(tries, key=lambda measured: measured.seconds)
    shutil.rmtree(root)


def _more_rows(bench: Bench, table: Table, work: Path, rows: int) -> None:
    """`spill` holds the bytes of the table's Parquet files that a run opens, its own new ones included."""
    for name, start, end in ((FIRST, 0, rows), (LATER, rows, rows + rows // 100)):
        for first in range(start, end, _FILE_ROWS):
            table.append(_rows(first, min(end, first + _FILE_ROWS)))
        with _opening() as sizes:
            seconds = _timed_run(table, work)
        bench.keep(name, Measured(seconds, 0, 0, sum(sizes), 0))
    _require_filled(table, rows + rows // 100)


def _quiet_runs(bench: Bench, table: Table, work: Path, runs: int) -> None:
    """Old snapshots are expired before the timing, since a catalog's answer grows with each one that it keeps."""
    rows = 0
    for number in range(1, runs + 1):
        if number % _FILLS_EVERY == 1:
            table.append(_rows(rows, rows := rows + 100))
        _timed_run(table, work)
        for name in (name for name, after in ((FEW_RUNS, _FEW), (MANY_RUNS, runs)) if after == number):
            old = [snapshot.snapshot_id for snapshot in table.snapshots() if snapshot != table.current_snapshot()]
            table.maintenance.expire_snapshots().by_ids(old).commit()
            with _opening() as sizes:
                seconds = min(_timed_run(table, work) for _ in range(_TIMED))
            bench.keep(name, Measured(seconds, 0, 0, sum(sizes), 0))
    _require_filled(table, rows)


def _timed_run(table: Table, work: Path) -> float:
    started = time.perf_counter()
    with contextlib.redirect_stderr(io.StringIO()):
        backfill(table, set=_SET, overwrite="twice", key="id", name="job", workdir=work)
    return time.perf_counter() - started


@contextlib.contextmanager
def _opening() -> Iterator[list[int]]:
    """The size of a file, each time that it is opened."""
    with patch.object(Store, "range_cache", autospec=True, side_effect=Store.range_cache) as opened:
        sizes: list[int] = []
        yield sizes
        sizes += [call.args[2] for call in opened.call_args_list]


def _rows(start: int, end: int) -> pa.Table:
    return pa.table({"id": np.arange(start, end), "twice": pa.nulls(end - start, pa.int64())})


def _require_filled(table: Table, rows: int) -> None:
    batches = table.refresh().scan().to_arrow_batch_reader()
    right = sum(pc.sum(pc.equal(pc.multiply(batch["id"], 2), batch["twice"])).as_py() or 0 for batch in batches)
    if right != rows:
        sys.exit(f"The job has filled {right:,} of {rows:,} rows.")
