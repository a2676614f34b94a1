"""The read against the baseline's, a new shape, and what many chunk partitions cost."""

import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.measure import PRODUCT, Bench, module
from fill_assets.executor import cores
from tests.support.http_server import free_port
from tests.support.minio import wait_for

LATENCY = 0.05
_NOBODY_LISTENS = "http://127.0.0.1:1"


@contextmanager
def _archive(delay: float) -> Iterator[str]:
    port = free_port()
    with subprocess.Popen([*module("archive_server"), str(port), str(delay)], cwd=Path(__file__).parents[1]) as server:
        try:
            wait_for(f"http://127.0.0.1:{port}/ready")
            yield f"http://127.0.0.1:{port}"
        finally:
            server.kill()


def _plan(folder: Path, keys: int, agencies: int) -> Path:
    folder.mkdir(parents=True)
    names = [
        f"raw-data/A{n % agencies}/A-2024-0001/text-A-2024-0001/comments/A-2024-0001-{n}.json" for n in range(keys)
    ]
    pq.write_table(pa.table({"key": names}), folder / "manifest.parquet")
    _quietly("plan", "--workdir", folder, "--manifest", folder / "manifest.parquet")
    return folder


def _quietly(*arguments: object) -> None:
    subprocess.run([*PRODUCT, *map(str, arguments)], check=True, stdout=subprocess.DEVNULL)


def _read(bench: Bench, name: str, work: Path, endpoint: str) -> None:
    command = [*PRODUCT, "read", "--workdir", work, "--archive", "s3://archive", "--min-free-gb", 0]
    bench.run(name, command, {"FILL_ARCHIVE_ENDPOINT": endpoint}, output=work / "parts")


def run(bench: Bench, root: Path, keys: int, baseline_keys: int, chunks: int) -> None:
    for label, delay in (("", 0.0), (", 50 ms a GET", LATENCY)):
        work = _plan(root / f"read-{delay}", keys, 2)
        theirs = work / "baseline"
        theirs.mkdir()
        pq.write_table(pq.read_table(work / "manifest.parquet")[:baseline_keys], work / "sample.parquet")
        with _archive(delay) as endpoint:
            _read(bench, f"read{label}", work, endpoint)
            arguments = [work / "sample.parquet", endpoint, theirs, cores()]
            bench.run(f"baseline read{label}", [*module("baseline_read"), *arguments], output=theirs)
        _require_same(work / "parts", theirs)

    _quietly("plan", "--workdir", work, "--manifest", work / "manifest.parquet", "--shape", "s2")
    _read(bench, "read in a new shape, archive gone", work, _NOBODY_LISTENS)

    with _archive(0) as endpoint:
        many = _plan(root / "many-chunks", chunks, chunks)
        _read(bench, "read, many one-key chunks", many, endpoint)
    bench.run("status, many chunks", [*PRODUCT, "status", "--workdir", many])


def _require_same(ours: Path, theirs: Path) -> None:
    columns = ", ".join(f"{name}::VARCHAR" for name in pq.read_schema(next(theirs.iterdir())).names)
    rows = f"SELECT {columns} FROM read_parquet(? || '/**/*.parquet')"
    if duckdb.execute(f"{rows} EXCEPT {rows}", [str(theirs), str(ours)]).fetchone():
        sys.exit("The baseline's read and the product's differ.")
