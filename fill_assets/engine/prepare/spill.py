"""Rows sorted into numbered buckets on disk, so that each bucket can be worked on alone."""

import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa

_ALL_ROWS = 1 << 62


class Spill:
    """Many threads may add. Each bucket is then taken once, which frees its disk."""

    def __init__(self, folder: Path, compression: str | None = None) -> None:
        folder.mkdir()
        self._folder = folder
        self._options = pa.ipc.IpcWriteOptions(compression=compression, use_threads=False)
        self._sizes: dict[int, list[int]] = {}
        self._mutex = threading.Lock()

    def add(self, rows: pa.Table, buckets: npt.NDArray[Any]) -> None:
        """Add rows that are already ordered by `buckets`."""
        starts = np.flatnonzero(np.diff(buckets, prepend=-1)).tolist()
        for start, end in zip(starts, [*starts[1:], len(buckets)], strict=False):
            bucket, out = int(buckets[start]), pa.BufferOutputStream()
            with pa.ipc.new_stream(out, rows.schema, options=self._options) as writer:
                writer.write_table(rows[start:end])
            piece = out.getvalue()
            with self._mutex, (self._folder / str(bucket)).open("ab") as file:
                file.write(piece)
                self._sizes.setdefault(bucket, []).append(piece.size)

    def scatter(self, columns: dict[str, npt.NDArray[Any]], buckets: npt.NDArray[Any]) -> None:
        """Add rows in any order."""
        narrow = buckets.astype(np.min_scalar_type(buckets.max(initial=0)))  # NumPy sorts 16 bits in linear time.
        order = np.argsort(narrow, kind="stable")
        self.add(pa.table({name: values[order] for name, values in columns.items()}), narrow[order].astype(np.int64))

    def buckets(self) -> list[int]:
        return sorted(self._sizes)

    def take(self, bucket: int) -> pa.Table | None:
        return next(iter(list(self.slices(bucket, _ALL_ROWS))), None)

    def slices(self, bucket: int, most_rows: int) -> Iterator[pa.Table]:
        """A bucket that may be too large to hold. A column that some of its rows lack is NULL in them."""
        if bucket not in self._sizes:
            return
        path, options = self._folder / str(bucket), pa.ipc.IpcReadOptions(use_threads=False)
        pieces, rows = [], 0
        with pa.OSFile(str(path)) as file:
            for number, size in enumerate(self._sizes[bucket], 1):
                pieces.append(pa.ipc.open_stream(file.read_buffer(size), options=options).read_all())
                rows += pieces[-1].num_rows
                if rows >= most_rows or number == len(self._sizes[bucket]):
                    whole, pieces = pa.concat_tables(pieces, promote_options="default"), []
                    yield from (whole.slice(start, most_rows) for start in range(0, rows, most_rows))
                    rows = 0
        path.unlink()
