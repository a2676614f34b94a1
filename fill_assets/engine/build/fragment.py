"""One Parquet file in the making. It is encoded to an unnamed local file, so that its upload can be retried whole."""

import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from fill_assets.errors import Refused, first_line
from fill_assets.iceberg.lineage import ROW_ID
from fill_assets.iceberg.metrics import count_nans
from fill_assets.iceberg.projection import field_id
from fill_assets.iceberg.range_cache import local_disk

_DICTIONARY_SAMPLE = 2_000
_FOOTER_BYTES_PER_CHUNK = 200
_CODECS = {
    **{name: name for name in ("zstd", "snappy", "gzip", "brotli", "none")},
    "uncompressed": "none",
    "lz4": "snappy",  # pyarrow writes LZ4 only as LZ4_RAW, which Trino cannot read.
    "lz4_raw": "lz4",
}


def row_groups(batches: Iterable[pa.RecordBatch], most_rows: int, most_bytes: int) -> Iterator[pa.Table]:
    """Regroup a stream, yielding as soon as either limit is reached."""
    pending: list[pa.RecordBatch] = []
    rows = size = 0
    for batch in batches:
        width = max(1, batch.nbytes // max(1, batch.num_rows))
        while batch.num_rows:
            piece = batch[: min(most_rows - rows, 1 + (most_bytes - size) // width)]
            pending.append(piece)
            batch, rows, size = batch[piece.num_rows :], rows + piece.num_rows, size + piece.num_rows * width
            if rows == most_rows or size >= most_bytes:
                yield pa.Table.from_batches(pending)
                pending, rows, size = [], 0, 0
    if pending:
        yield pa.Table.from_batches(pending)


def writer_options(sample: pa.Table, table_properties: Mapping[str, str]) -> dict[str, Any]:
    """How every file of the table is encoded. An embedded Arrow schema would keep iceberg-rust from reading it."""
    codec = table_properties.get("write.parquet.compression-codec", "zstd").strip().lower()
    level = table_properties.get("write.parquet.compression-level", "").strip()
    if codec not in _CODECS:
        raise Refused(f"The table's write.parquet.compression-codec is {codec}. Set it to one of {', '.join(_CODECS)}.")
    row_ids = [field.name for field in sample.schema if field_id(field) == ROW_ID.field_id]
    return {
        "compression": _CODECS[codec],
        "compression_level": int(level) if level.isdecimal() and codec in ("zstd", "gzip", "brotli") else None,
        "use_dictionary": _repetitive_columns(sample.drop_columns(row_ids)[:_DICTIONARY_SAMPLE]),
        "column_encoding": dict.fromkeys(row_ids, "DELTA_BINARY_PACKED") or None,
        "data_page_version": "1.0",  # Under the name of an old parquet-cpp, readers misread pages of version 2.
        "store_decimal_as_integer": True,
        "store_schema": False,
        "write_page_checksum": True,
    }


def write_group(writer: pq.ParquetWriter, rows: pa.Table) -> None:
    """An original file is open meanwhile, and must not be blamed for rows that the table's schema does not allow."""
    try:
        writer.write_table(rows, rows.num_rows)
    except pa.ArrowInvalid as error:
        raise Refused(
            f"The rows to write do not fit the table's schema ({first_line(error)}). "
            "If a column has been made required, make it optional again."
        ) from None


class Fragment:
    def __init__(self, first_rows: pa.Table, table_properties: Mapping[str, str]) -> None:
        self.rows = self._groups = 0
        self.nans = Counter[int]()
        self._footers: list[pq.FileMetaData] = []
        with local_disk():
            self.file = tempfile.TemporaryFile()  # noqa: SIM115
            options = writer_options(first_rows, table_properties)
            self._writer = pq.ParquetWriter(self.file, first_rows.schema, metadata_collector=self._footers, **options)

    @property
    def size(self) -> int:
        return self.file.tell()

    def size_with(self, rows: pa.Table) -> int:
        """What the finished file would come to with one more row group, if that did not compress at all."""
        return int(self.size + rows.nbytes + (self._groups + 2) * rows.num_columns * _FOOTER_BYTES_PER_CHUNK)

    def append(self, rows: pa.Table) -> None:
        with local_disk():
            write_group(self._writer, rows)
        self.nans.update(count_nans(rows.schema, rows.columns))
        self.rows += rows.num_rows
        self._groups += 1

    def finish(self) -> pq.FileMetaData:
        with local_disk():
            self._writer.close()
            self.file.flush()
        return self._footers[0]

    def discard(self) -> None:
        for close in (self._writer.close, self.file.close):
            with suppress(OSError, RuntimeError):
                close()
        self._writer.is_open = False


def _repetitive_columns(sample: pa.Table) -> list[str]:
    """A dictionary of mostly unique values costs time and saves nothing."""
    return [
        name
        for name, values in zip(sample.column_names, sample.columns, strict=True)
        if pa.types.is_large_string(values.type) or pa.types.is_integer(values.type)
        if 2 * pc.count_distinct(values).as_py() <= len(values) - values.null_count
    ]
