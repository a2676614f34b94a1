"""The Parquet files of the work directory: stamped with their format's version, and with a checksum on every page."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from fill_assets.errors import first_line, is_the_machines
from fill_assets.storage.formats import VERSION_KEY, Damaged, Format


def writer(
    target: Path | pa.NativeFile,
    schema: pa.Schema,
    kind: Format,
    metadata: dict[str, str] | None = None,
    **options: Any,
) -> pq.ParquetWriter:
    """A writer whose small dictionary limit gives up early on columns of unique values."""
    out = pq.ParquetWriter(
        target,
        schema,
        dictionary_pagesize_limit=64 << 10,
        write_page_checksum=True,
        store_schema=False,
        **{"compression": "zstd", **options},
    )
    out.add_key_value_metadata(stamp(kind) | (metadata or {}))
    return out


def stamp(kind: Format) -> dict[str, str]:
    return {VERSION_KEY: str(kind.version)}


def write(target: Path | pa.NativeFile, table: pa.Table, kind: Format) -> None:
    with writer(target, table.schema, kind) as out:
        out.write_table(table)


@contextmanager
def opened(path: Path, kind: Format, **options: Any) -> Iterator[pq.ParquetFile]:
    """A file of ours, or a user's own (which has no stamp), for a block whose errors mean that it is damaged."""
    if not path.is_file():
        raise Damaged(f"There is no file {path}. {kind.remedy}")
    try:
        file = pq.ParquetFile(path, pre_buffer=False, page_checksum_verification=True, **options)
    except PermissionError:
        raise
    except (pa.ArrowException, OSError, UnicodeError) as error:
        if is_the_machines(error):
            raise
        raise Damaged(f"{path} is not a readable Parquet file ({first_line(error)}). {kind.remedy}") from None
    with file:
        try:
            kind.require_readable(key_value(file, VERSION_KEY) or 1, path)
            yield file
        except (pa.ArrowException, OSError, KeyError, UnicodeError) as error:
            if is_the_machines(error):
                raise
            raise kind.damaged(path, first_line(error)) from None


def read(path: Path, kind: Format, columns: list[str] | None = None) -> pa.Table:
    with opened(path, kind) as file:
        table = file.read(columns, use_threads=False)
        return table.select(columns) if columns else table


def footer(path: Path, kind: Format) -> pq.FileMetaData:
    with opened(path, kind) as file:
        return file.metadata


def bounds(footer: pq.FileMetaData, groups: list[int], name: str | None) -> tuple[Any, Any] | None:
    """The least and the greatest value of a flat text or integer column in these row groups, if the footer tells."""
    place = next((n for n in range(footer.num_columns) if footer.schema.column(n).path == name), None)
    if place is None or footer.schema.column(place).logical_type.type not in ("STRING", "INT", "NONE"):
        return None
    statistics = [footer.row_group(index).column(place).statistics for index in groups]
    if not all(each is not None and each.has_min_max for each in statistics):
        return None
    return min(each.min for each in statistics), max(each.max for each in statistics)


def key_value(file: pq.ParquetFile, name: str) -> str | None:
    value = (file.metadata.metadata or {}).get(name.encode())
    return None if value is None else str(value.decode())
