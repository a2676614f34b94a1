"""One Parquet file in the making. It is encoded to an unnamed local file, so that its upload can be retried whole."""

import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from resources.errors import StorageError, first_line

_DICTIONARY_SAMPLE = 2_000
_FOOTER_BYTES_PER_CHUNK = 200


def row_groups(batches: Iterable[pa.RecordBatch], most_rows: int, most_bytes: int) -> Iterator[pa.Table]:
    """Regroup a stream, yielding as soon as either limit is reached."""
    held: list[pa.RecordBatch] = []
    rows = size = 0
    for batch in batches:
        width = max(1, batch.nbytes // max(1, batch.num_rows))
        while batch.num_rows:
            piece = batch[: min(most_rows - rows, 1 + (most_bytes - size) // width)]
            held.append(piece)
            batch, rows, size = batch[piece.num_rows :], rows + piece.num_rows, size + piece.num_rows * width
            if rows == most_rows or size >= most_bytes:
                yield pa.Table.from_batches(held)
                held, rows, size = [], 0, 0
    if held:
        yield pa.Table.from_batches(held)


class Fragment:
    def __init__(self, first_rows: pa.Table, table_properties: Mapping[str, str]) -> None:
        codec = table_properties.get("write.parquet.compression-codec", "zstd")
        level = table_properties.get("write.parquet.compression-level")
        self.rows = self._groups = 0
        self._footers: list[pq.FileMetaData] = []
        with _local_disk():
            self.file = tempfile.TemporaryFile()  # noqa: SIM115
            self._writer = pq.ParquetWriter(
                self.file,
                first_rows.schema,
                compression="none" if codec == "uncompressed" else codec,
                compression_level=int(level) if level and codec in ("zstd", "gzip", "brotli") else None,
                use_dictionary=_repetitive_columns(first_rows[:_DICTIONARY_SAMPLE]),
                store_decimal_as_integer=True,
                metadata_collector=self._footers,
            )

    @property
    def size(self) -> int:
        return self.file.tell()

    def size_with(self, rows: pa.Table) -> int:
        """What the finished file would come to with one more row group, if that did not compress at all."""
        return int(self.size + rows.nbytes + (self._groups + 2) * rows.num_columns * _FOOTER_BYTES_PER_CHUNK)

    def append(self, rows: pa.Table) -> None:
        with _local_disk():
            self._writer.write_table(rows)
        self.rows += rows.num_rows
        self._groups += 1

    def finish(self) -> pq.FileMetaData:
        with _local_disk():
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


@contextmanager
def _local_disk() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StorageError(
            f"Cannot write to {tempfile.gettempdir()} ({first_line(error)}). Free space there, or set TMPDIR."
        ) from None
