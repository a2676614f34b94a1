"""DuckDB as a second engine: bounded in memory, and never fetching an extension."""

import glob
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import duckdb
from duckdb import DuckDBPyConnection

_CONFIG = {
    "memory_limit": "1GB",
    "threads": "4",
    "autoinstall_known_extensions": "false",
    "preserve_insertion_order": "false",
    "enable_external_file_cache": "false",
}


@contextmanager
def connect(spill_under: Path) -> Iterator[DuckDBPyConnection]:
    spill_under.mkdir(parents=True, exist_ok=True)
    with (
        tempfile.TemporaryDirectory(prefix=".duckdb-", dir=spill_under) as spill,
        duckdb.connect(config={**_CONFIG, "temp_directory": spill}) as connection,
    ):
        connection.execute("SET enable_progress_bar = false")
        yield connection


def literally(paths: Iterable[Path]) -> list[str]:
    """Paths for `read_parquet`, which would take `*`, `?` and `[` as patterns."""
    return [glob.escape(str(path)) for path in paths]


def quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def parquet(parameter: str) -> str:
    """SQL that reads the files in a parameter, taking no column from the names of their folders."""
    return f"read_parquet({parameter}, hive_partitioning = false)"
