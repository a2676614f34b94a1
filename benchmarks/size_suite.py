"""A keyed fill of narrow rows, and the same with ten times as many. The values come in another order."""

import math
import shutil
import sys
from pathlib import Path

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pyiceberg.types import LongType

from benchmarks.measure import PRODUCT, Bench
from fill_assets.executor import in_order
from tests.support.rest_catalog import RestFront

FEW, MANY = "narrow rows", "ten times the narrow rows"
_FILE_ROWS = 2_000_000


def run(bench: Bench, root: Path, rows: int) -> None:
    for label, count in ((FEW, rows), (MANY, 10 * rows)):
        files = _write(root, count)
        with RestFront(root, str(root / "warehouse"), {}) as front:
            table = front.catalog.create_table("default.events", pq.read_schema(files[0]))
            table.add_files(files)
            table.update_schema().add_column("score", LongType()).commit()
            flags = ["--workdir", root / "work", "--table", "default.events", "--key", "id", "--from", root / "values"]
            environment = {**front.environment(), "SPICY_REGS_CATALOG_LOCK": "benchmark"}
            bench.run(label, [*PRODUCT, "run", *flags], environment, spill=root / "work" / "fill" / "work")
            live = [task.file.file_path for task in table.refresh().scan().plan_files()]
        query = "SELECT count(*), count(*) FILTER (score = id * 7 % 1000003) FROM read_parquet(?)"
        if duckdb.execute(query, [live]).fetchone() != (count, count):
            sys.exit(f"{label}: the table does not hold the source's values.")
        shutil.rmtree(root)


def _write(root: Path, rows: int) -> list[str]:
    stride = next(n for n in range(int(rows * 0.618), 2 * rows) if math.gcd(n, rows) == 1)
    for folder in ("data", "values"):
        (root / folder).mkdir(parents=True)

    def write(start: int) -> str:
        ids, path = np.arange(start, min(rows, start + _FILE_ROWS)), str(root / "data" / f"{start:012}.parquet")
        options = {"compression": "zstd", "use_dictionary": False}
        pq.write_table(pa.table({"id": ids, "amount": ids * 31 % 10_007}), path, **options)
        ids = ids * stride % rows
        pq.write_table(
            pa.table({"id": ids, "score": ids * 7 % 1_000_003}), root / "values" / Path(path).name, **options
        )
        return path

    return list(in_order(write, range(0, rows, _FILE_ROWS)))
