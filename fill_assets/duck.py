"""DuckDB as a second engine: bounded in memory, and never fetching an extension."""

import glob
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

import duckdb
from duckdb import DuckDBPyConnection

from fill_assets import executor

IN_MEMORY = ":memory:"
CONFIG = {
    "autoinstall_known_extensions": "false",
    "preserve_insertion_order": "false",
    "enable_external_file_cache": "false",
}


Opener = Callable[[], AbstractContextManager[DuckDBPyConnection]]
"""Opens a connection with CONFIG. Under Dagster it is dagster-duckdb's resource."""


def plain() -> DuckDBPyConnection:
    return duckdb.connect(config=dict(CONFIG))


@contextmanager
def connect(spill_under: Path, opener: Opener = plain) -> Iterator[DuckDBPyConnection]:
    spill_under.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".duckdb-", dir=spill_under) as spill, opener() as connection:
        connection.execute("SET enable_progress_bar = false").execute("SET temp_directory = ?", [spill])
        yield _within_the_budget(connection)


def _within_the_budget(connection: DuckDBPyConnection) -> DuckDBPyConnection:
    memory = executor.current().budget.for_duckdb
    return connection.execute(f"SET memory_limit = '{memory}B'; SET threads = {executor.busy_threads()}")


def sealed(database: str = IN_MEMORY, spill: str = "") -> DuckDBPyConnection:
    """A connection for a user's own SQL. It reaches nothing outside itself, and only reads a database's file.

    It keeps rows in their order, unless it has a folder to spill to.
    """
    config = CONFIG | {"autoload_known_extensions": "false", "preserve_insertion_order": str(not spill)}
    connection = duckdb.connect(database, read_only=database != IN_MEMORY, config=dict(config))
    connection.execute("SET temp_directory = ?", [spill]).execute("SET enable_external_access = false")
    connection.execute("SET allowed_configs = ['disabled_optimizers']")
    connection.execute("SET TimeZone = 'UTC'; SET enable_progress_bar = false; SET python_enable_replacements = false")
    return _within_the_budget(connection).execute("SET lock_configuration = true")


def literally(paths: Iterable[Path]) -> list[str]:
    """Paths for `read_parquet`, which would take `*`, `?` and `[` as patterns."""
    return [glob.escape(str(path)) for path in paths]


def hashed(cell: str, kind: str = "VARCHAR") -> str:
    """SQL for the hash of a cell, which is joined to text or to a BLOB.

    DuckDB often gives one hash to texts that differ only in every eighth byte, and always to a wide decimal's 0 and
    -0.01. So the cell is also hashed shifted by four bytes.
    """
    return f"hash({cell}, '....'::{kind} || ({cell}))"


def quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def parquet(parameter: str) -> str:
    """SQL that reads the files in a parameter, taking no column from the names of their folders."""
    return f"read_parquet({parameter}, hive_partitioning = false)"
