"""The Parquet files of the work directory, stamped with their format version."""

from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from resources.errors import Refused, first_line, require_version
from resources.files import FORMAT_VERSION

_VERSION_KEY = "format_version"


def writer(
    target: Path | pa.NativeFile, schema: pa.Schema, notes: dict[str, str] | None = None, **options: object
) -> pq.ParquetWriter:
    """A writer whose small dictionary limit gives up early on columns of unique values."""
    stamped = schema.with_metadata({_VERSION_KEY: str(FORMAT_VERSION), **(notes or {})})
    return pq.ParquetWriter(target, stamped, compression="zstd", dictionary_pagesize_limit=64 << 10, **options)


def write(target: Path | pa.NativeFile, table: pa.Table) -> None:
    with writer(target, table.schema) as out:
        out.write_table(table)


def open_file(path: Path, remedy: str) -> pq.ParquetFile:
    """Open a file of ours, or a user's own (which has no stamp); `remedy` is the next step if it is neither."""
    if not path.is_file():
        raise Refused(f"There is no file {path}. {remedy}")
    try:
        file = pq.ParquetFile(path, pre_buffer=False)
    except (pa.ArrowInvalid, OSError) as error:
        raise Refused(f"{path} is not a readable Parquet file ({first_line(error)}). {remedy}") from None
    require_version(note(file, _VERSION_KEY) or FORMAT_VERSION, FORMAT_VERSION, path)
    return file


def note(file: pq.ParquetFile, name: str) -> str | None:
    value = (file.metadata.metadata or {}).get(name.encode())
    return None if value is None else str(value.decode())
