"""The bytes that a write and its undo move, and its time behind a slow link, with and without --copy-in-store."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pyiceberg.types import StringType

from benchmarks.measure import PRODUCT, Bench
from benchmarks.scaling_suite import relay
from tests.support.minio import Minio
from tests.support.rest_catalog import RestFront

RATE = 50e6
_BODY_BYTES, _FILE_BYTES = 500, 512 << 20
UNDO = "undo of a write in the store, groups of 128 MB"
_SCHEMA = pa.schema({"id": pa.int64(), "body": pa.binary()})


def label(group_megabytes: int, in_store: bool) -> str:
    return f"write{' in the store' if in_store else ' through the link'}, groups of {group_megabytes} MB"


def run(bench: Bench, root: Path, table_bytes: int, seed: int) -> None:
    """Each result's `written` is what crossed the link, and its `spill` is the size of the table."""
    with Minio(root / "minio") as minio:
        for megabytes, ways in ((128, (False, True)), (32, (True,))):
            bucket = minio.new_bucket()
            files, size = _upload(minio, bucket, root / "file.parquet", table_bytes, megabytes << 20, seed)
            for in_store in ways:
                name, folder = label(megabytes, in_store), root / f"{megabytes}-{in_store}"
                with (
                    RestFront(folder, f"{bucket}/{in_store}", minio.properties) as front,
                    relay(minio.port, 0, RATE) as link,
                ):
                    table = front.catalog.create_table("default.events", _SCHEMA)
                    table.add_files(files)
                    table.update_schema().add_column("kind", StringType()).commit()
                    front.vend = lambda url=link.url: {**minio.properties, "s3.endpoint": url}
                    environment = {
                        **front.environment(),
                        "SPICY_REGS_CATALOG_LOCK": "benchmark",
                        "FILL_TABLE": "default.events",
                    }
                    work, source = ["--workdir", folder / "work"], ["--key", "id", "--set", "kind = 'kind ' || id % 7"]
                    bench.run(f"{name}: prepare", [*PRODUCT, "prepare", *work, *source, "--name", "kinds"], environment)
                    write = [*PRODUCT, "write", *work, *(["--copy-in-store"] if in_store else [])]
                    with _counting(bench, name, link, size):
                        bench.run(name, write, environment)
                    if name == label(128, True):
                        written = table.refresh().metadata.current_snapshot_id
                        undo = [*PRODUCT, "undo", *work, "--fill", "kinds", "--expected-snapshot", written]
                        with _counting(bench, UNDO, link, size):
                            bench.run(UNDO, undo, environment)
    shutil.rmtree(root)


@contextmanager
def _counting(bench: Bench, name: str, link: Any, size: int) -> Iterator[None]:
    """Add what crosses the link to the result that the block measures."""
    link.moved = link.requests = 0
    yield
    bench.results[name] = replace(bench.results[name], written=link.moved, spill=size)
    print(f"  It moved {link.moved / 1e6:,.0f} of {size / 1e6:,.0f} MB, {link.requests:,} requests.")


def _upload(
    minio: Minio, bucket: str, path: Path, table_bytes: int, group_bytes: int, seed: int
) -> tuple[list[str], int]:
    random, files, size, start = np.random.default_rng(seed), [], 0, 0
    rows = min(table_bytes, group_bytes) // _BODY_BYTES
    for number in range(max(1, table_bytes // _FILE_BYTES)):
        with pq.ParquetWriter(path, _SCHEMA, compression="zstd", use_dictionary=False) as out:
            for _ in range(max(1, min(table_bytes, _FILE_BYTES) // group_bytes)):
                bodies = pa.Array.from_buffers(
                    pa.binary(_BODY_BYTES), rows, [None, pa.py_buffer(random.bytes(rows * _BODY_BYTES))]
                )
                out.write_table(pa.table([np.arange(start, start + rows), bodies.cast(pa.binary())], _SCHEMA), rows)
                start += rows
        minio.s3.upload_file(str(path), bucket.removeprefix("s3://"), f"{number}.parquet")
        files.append(f"{bucket}/{number}.parquet")
        size += path.stat().st_size
    return files, size
