"""What a compactor costs a run: the bytes that it builds when small files are compacted under it, and when not."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pyarrow as pa
from pyiceberg.expressions import GreaterThanOrEqual
from pyiceberg.table import Table

from benchmarks.measure import Bench, Measured
from fill_assets.api.in_python import Logged
from fill_assets.engine.build import batch_builder
from fill_assets.engine.commit.batch_writer import BatchWriter
from fill_assets.iceberg.catalog import Catalog
from fill_assets.request import Request, RunOptions
from fill_assets.service import Service
from fill_assets.settings import Settings

ALONE, COMPACTED = "run with no compactor", "run under a compactor"
_LARGE_FILES, _SMALL_FILES, _SMALL_ROWS = 24, 4, 50
_COMPACTIONS = 2
_SCHEMA = pa.schema({"id": pa.int64(), "price": pa.int64(), "cents": pa.int64()})


def run(bench: Bench, root: Path, rows: int) -> None:
    sizes = [rows // _LARGE_FILES] * _LARGE_FILES + [_SMALL_ROWS] * _SMALL_FILES
    for label in (ALONE, COMPACTED):
        catalog, table = _table(root, sizes)
        service = Service(Settings(root / "work"), Logged(), catalog)
        compactor = _compacting(table, sum(sizes[:_LARGE_FILES])) if label == COMPACTED else nullcontext()
        with _bytes_built() as built, compactor:
            service.run(Request.of({"key": "id", "set": "cents = price * 100"}), RunOptions())
        bench.keep(label, Measured(0, 0, 0, 0, sum(built)))
        found = table.refresh().scan().to_arrow()
        if len(found) != sum(sizes) or not np.array_equal(found["cents"], found["price"].to_numpy() * 100):
            raise SystemExit(f"The {label} left a wrong table.")
        shutil.rmtree(root)


def _table(root: Path, sizes: list[int]) -> tuple[Catalog, Table]:
    root.mkdir()
    catalog, random = Catalog("default.prices", sandbox_root=str(root)), np.random.default_rng(0)
    catalog.client().create_namespace("default")
    table = catalog.client().create_table(catalog.table, _SCHEMA)
    for size, end in zip(sizes, np.cumsum(sizes), strict=True):
        table.append(pa.table([np.arange(end - size, end), random.integers(10**6, size=size), pa.nulls(size)], _SCHEMA))
    return catalog, table


@contextmanager
def _bytes_built() -> Iterator[list[int]]:
    """Files that are thrown away count too, so the table's folder cannot tell."""
    sizes, edit_file = [], batch_builder.edit_file

    def counted(*arguments):
        edit, changed = edit_file(*arguments)
        sizes.extend(file.size for file in edit.outputs)
        return edit, changed

    with patch.object(batch_builder, "edit_file", counted):
        yield sizes


@contextmanager
def _compacting(table: Table, first_small_id: int) -> Iterator[None]:
    """Rewrite the small files as one at the worst moment: between a build and its commit."""
    commit, turns = BatchWriter.commit, iter(range(_COMPACTIONS))
    small = GreaterThanOrEqual("id", first_small_id)

    def overtaken(*arguments):
        if next(turns, None) is not None:
            table.refresh().overwrite(table.scan(small).to_arrow(), small)
        commit(*arguments)

    with patch.object(BatchWriter, "commit", overtaken):
        yield
