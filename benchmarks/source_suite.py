"""One column from another Iceberg table, and the same from a folder of the same Parquet files."""

import shutil
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pyiceberg.catalog import load_catalog
from pyiceberg.types import StringType

from benchmarks.measure import PRODUCT, Bench

_FILE_ROWS = 1_000_000


def run(bench: Bench, root: Path, rows: int, seed: int) -> None:
    """The source's rows are in another order than the table's, and it has a column that is not needed."""
    ids, shuffled = np.arange(rows), np.random.default_rng(seed).permutation(rows)
    labels = pa.array(shuffled * 7).cast(pa.string())
    orders = _files(root / "orders", pa.table({"id": ids, "amount": shuffled}))
    values = _files(root / "values", pa.table({"id": shuffled, "label": labels, "other": ids}))
    settings = {"uri": f"sqlite:///{root}/catalog.db", "warehouse": str(root / "warehouse")}
    environment = {f"PYICEBERG_CATALOG__BENCH__{name.upper()}": value for name, value in settings.items()}
    catalog = load_catalog("bench", **settings)
    catalog.create_namespace("shop")
    catalog.create_table("shop.labels", pq.read_schema(values[0])).add_files(values)
    sources = {"from Parquet": ["--from", root / "values"], "from a table": ["--from-table", "shop.labels"]}
    for number, (label, source) in enumerate(sources.items()):
        table = catalog.create_table(name := f"shop.orders_{number}", pq.read_schema(orders[0]))
        table.add_files(orders)
        table.update_schema().add_column("label", StringType()).commit()
        work = ["--workdir", root / f"work-{number}", "--catalog", "bench", "--table", name]
        bench.run(label, [*PRODUCT, "run", *work, *source, "--key", "id", "--columns", "label"], environment)
        filled = table.refresh().scan().to_arrow().sort_by("id")["label"]
        if not np.array_equal(filled.cast(pa.int64()).to_numpy(), ids * 7):
            sys.exit(f"{label}: the table does not hold the source's values.")
    shutil.rmtree(root)


def _files(folder: Path, rows: pa.Table) -> list[str]:
    folder.mkdir(parents=True)
    paths = {str(folder / f"{start}.parquet"): start for start in range(0, len(rows), _FILE_ROWS)}
    for path, start in paths.items():
        pq.write_table(rows.slice(start, _FILE_ROWS), path, compression="zstd")
    return list(paths)
