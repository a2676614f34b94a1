"""How a fill grows with the number of files, and with the time that storage takes to answer."""

import asyncio
import math
import shutil
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pyiceberg.types import StringType

from benchmarks.dataset import NEW_COLUMN, Dataset
from benchmarks.measure import PRODUCT, Bench
from fill_assets.examples.comments.sandbox import SCHEMA
from tests.support.minio import Minio
from tests.support.rest_catalog import RestFront

LATENCY = 0.05
FEW_FILES, MANY_FILES = "few small files", "ten times the small files"
_SMALL_FILE_ROWS = 1_000


def many_files(bench: Bench, root: Path, fewest: int) -> None:
    """The rows are narrow, so that the work for each file, and not its bytes, decides the time."""
    for label, count in ((FEW_FILES, fewest), (MANY_FILES, 10 * fewest)):
        (root / "data").mkdir(parents=True)
        files = [str(root / "data" / f"{number}.parquet") for number in range(count)]
        for number, path in enumerate(files):
            ids = pa.array(np.arange(_SMALL_FILE_ROWS) + number * _SMALL_FILE_ROWS)
            pq.write_table(pa.table({"id": ids, "name": ids.cast(pa.string())}), path)
        with RestFront(root, str(root / "warehouse"), {}) as front:
            front.catalog.create_table("default.events", pq.read_schema(files[0])).add_files(files)
            environment = {**front.environment(), "SPICY_REGS_CATALOG_LOCK": "benchmark"}
            work = ["--workdir", root / "work", "--table", "default.events"]
            source = ["--key", "id", "--set", "size = length(name)", "--add-columns"]
            bench.run(f"{label}: run", [*PRODUCT, "run", *work, *source], environment)
            bench.run(f"{label}: audit", [*PRODUCT, "audit", *work], environment)
        shutil.rmtree(root)


def slow_storage(bench: Bench, root: Path, dataset: Dataset) -> None:
    """Both builds go through the same relay, so that only the delay differs."""
    files = dataset.write_data_files(root / "data")
    with Minio(root / "minio") as minio:
        bucket = minio.new_bucket()
        for file in files:
            minio.s3.upload_file(str(file), bucket.removeprefix("s3://"), file.name)
        for label, delay in (("build on S3", 0.0), ("build on S3, 50 ms a request", LATENCY)):
            with (
                RestFront(root / label, f"{bucket}/{delay}", minio.properties) as front,
                relay(minio.port, delay) as link,
            ):
                front.vend = lambda url=link.url: {**minio.properties, "s3.endpoint": url}
                _build(bench, label, root / label, front, [f"{bucket}/{file.name}" for file in files])
    shutil.rmtree(root)


def _build(bench: Bench, label: str, root: Path, front: RestFront, files: list[str]) -> None:
    table = front.catalog.create_table("default.comments", SCHEMA)
    table.add_files(files)
    table.update_schema().add_column(NEW_COLUMN, StringType()).commit()
    environment, work = {**front.environment(), "SPICY_REGS_CATALOG_LOCK": "benchmark"}, ["--workdir", root / "work"]
    source = ["--key", "comment_id", "--set", f"{NEW_COLUMN} = lower(comment_id)"]
    bench.run(f"{label}: prepare", [*PRODUCT, "prepare", *work, *source], environment)
    bench.run(label, [*PRODUCT, "write", "--build-only", *work], environment)


@dataclass
class Link:
    url: str = ""
    moved: int = 0
    """Bytes, in both directions."""
    requests: int = 0
    free_at: float = 0


@contextmanager
def relay(port: int, delay: float = 0, bytes_a_second: float = math.inf) -> Iterator[Link]:
    """Passes TCP on, holding each HTTP request back for `delay` seconds. All connections share the one rate."""
    link = Link()

    async def pipe(source: asyncio.StreamReader, target: asyncio.StreamWriter, held: float) -> None:
        with suppress(ConnectionError):
            while data := await source.read(1 << 20):
                if data.startswith((b"GET /", b"HEAD /", b"PUT /", b"POST /", b"DELETE /")):
                    link.requests += 1
                    await asyncio.sleep(held)
                link.moved += len(data)
                link.free_at = max(link.free_at, loop.time() - 0.01) + len(data) / bytes_a_second
                await asyncio.sleep(link.free_at - loop.time())
                target.write(data)
                await target.drain()
        target.close()

    async def serve(client: asyncio.StreamReader, to_client: asyncio.StreamWriter) -> None:
        server, to_server = await asyncio.open_connection("127.0.0.1", port, limit=1 << 20)
        await asyncio.gather(pipe(client, to_server, delay), pipe(server, to_client, 0))

    loop = asyncio.new_event_loop()
    listener = loop.run_until_complete(asyncio.start_server(serve, "127.0.0.1", 0, limit=1 << 20))
    threading.Thread(target=loop.run_forever, daemon=True).start()
    try:
        link.url = f"http://127.0.0.1:{listener.sockets[0].getsockname()[1]}"
        yield link
    finally:
        loop.call_soon_threadsafe(listener.close)
