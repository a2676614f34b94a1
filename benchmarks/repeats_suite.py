"""Prepares from sources whose keys repeat, with values that agree and values that do not."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pyiceberg.catalog import load_catalog

from benchmarks.measure import PRODUCT, Bench
from fill_assets.iceberg.positions import Indices

UNIQUE, AGREEING, DISAGREEING = "no repeated keys", "repeated keys that agree", "repeated keys that disagree"
FEW, MANY = "one key on half of the source", "the same with ten times the rows"
_ROWS_OF_A_KEY = 200


def run(bench: Bench, root: Path, rows: int) -> None:
    ids = np.arange(rows)
    keys = ids % (rows // _ROWS_OF_A_KEY)
    _prepare(bench, root, UNIQUE, ids, ids, ids)
    _prepare(bench, root, AGREEING, keys, keys, keys)
    _prepare(bench, root, DISAGREEING, keys, keys, ids)
    for label, count in ((FEW, rows // 2), (MANY, 5 * rows)):
        ids = np.arange(count)
        _prepare(bench, root, label, ids, ids * (ids % 2), ids)


def _prepare(bench: Bench, root: Path, label: str, keys: Indices, source_keys: Indices, values: Indices) -> None:
    root.mkdir()
    source = pa.table({"id": source_keys, "label": pa.array(values).cast(pa.string())})
    pq.write_table(source, root / "values.parquet")
    orders = pa.table({"id": keys, "label": pa.nulls(len(keys), pa.string())})
    settings = {"uri": f"sqlite:///{root}/catalog.db", "warehouse": str(root / "warehouse")}
    environment = {f"PYICEBERG_CATALOG__BENCH__{name.upper()}": value for name, value in settings.items()}
    catalog = load_catalog("bench", **settings)
    catalog.create_namespace("shop")
    catalog.create_table("shop.orders", orders.schema).append(orders)
    work = ["--workdir", root / "work", "--catalog", "bench", "--table", "shop.orders", "--memory", "1GB"]
    bench.run(label, [*PRODUCT, "prepare", *work, "--from", root / "values.parquet", "--key", "id"], environment)
    distinct = source.group_by("id").aggregate([("label", "count_distinct")])
    agreed = distinct["id"].to_numpy()[distinct["label_count_distinct"].to_numpy() == 1]
    receipt = json.loads((root / "work" / "fill" / "prepare.json").read_text())
    found = receipt["rows_to_fill"], sum(receipt["conflicted_versions_by_column"].values())
    if found != (np.isin(keys, agreed).sum(), len(distinct) - len(agreed)):
        sys.exit(f"{label}: the prepare has the wrong number of rows to fill, or of conflicts.")
    shutil.rmtree(root)
