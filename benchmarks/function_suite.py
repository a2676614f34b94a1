"""A Python function as a source: a cheap one beside the same expression, and embeddings beside writing them once."""

import shutil
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

import fill_assets
from benchmarks.measure import PRODUCT, Bench, module

WIDTH = 768
_FILES, _FLOOR_GROUP_ROWS = 4, 10_000
_BASIS = np.random.default_rng(0).standard_normal((4_096, WIDTH), np.float32)


@fill_assets.function(batch=65_536)
def lowered(email):
    return pc.utf8_lower(email)


@fill_assets.function(batch=256, returns=pa.list_(pa.float32()))
def embed(id):
    """As little compressible as real embeddings, at next to no cost."""
    ids = id.to_numpy()
    return _BASIS[ids % len(_BASIS)] * (1 + ids[:, None] / 1e6).astype(np.float32)


def run(bench: Bench, root: Path, rows: int, vectors: int) -> None:
    from tests.support.rest_catalog import RestFront  # The measured commands import this module too.

    def fill(name: str, count: int, *source: str) -> pa.ChunkedArray:
        """The new column's first and last rows."""
        with RestFront(root, str(root / "warehouse"), {}) as front:
            table = front.catalog.create_table("default.users", _users(0, 1).schema)
            for start in range(0, count, count // _FILES):
                table.append(_users(start, min(count, start + count // _FILES)))
            flags = ["--workdir", root / "work", "--table", "default.users", "--key", "id", "--add-columns"]
            environment = {**front.environment(), "SPICY_REGS_CATALOG_LOCK": "benchmark"}
            bench.run(name, [*PRODUCT, "run", *flags, *source], environment, output=root / "warehouse")
            scan = table.refresh().scan(f"id < 10 or id >= {count - 10}", ("id", "new"))
            found = scan.to_arrow().sort_by("id")["new"]
        shutil.rmtree(root)
        return found

    by_expression = fill("expression", rows, "--set", "new = lower(email)")
    if not by_expression.equals(fill("cheap function", rows, "--call", f"new = {__name__}:lowered")):
        sys.exit("The function and the expression gave different tables.")
    found = fill("embeddings", vectors, "--call", f"new = {__name__}:embed")
    if found.to_pylist() != embed(pa.array([*range(10), *range(vectors - 10, vectors)])).tolist():
        sys.exit("The table does not hold the embeddings.")
    root.mkdir()
    bench.run("floor of embeddings", [*module("function_suite"), root / "floor.parquet", vectors], output=root)
    shutil.rmtree(root)


def _users(start: int, end: int) -> pa.Table:
    ids = pa.array(np.arange(start, end))
    return pa.table(
        {"id": ids, "email": pc.binary_join_element_wise("User", ids.cast(pa.string()), "@Shop.example", "")}
    )


def _write_once(path: str, rows: int) -> None:
    """pyarrow's defaults, with the table's codec."""
    schema = pa.schema({"new": pa.list_(pa.float32())})
    with pq.ParquetWriter(path, schema, compression="zstd") as writer:
        for start in range(0, rows, _FLOOR_GROUP_ROWS):
            cells = embed(pa.array(np.arange(start, min(rows, start + _FLOOR_GROUP_ROWS)))).ravel()
            writer.write_table(pa.table([pa.ListArray.from_arrays(np.arange(0, len(cells) + 1, WIDTH), cells)], schema))


if __name__ == "__main__":
    _write_once(sys.argv[1], int(sys.argv[2]))
