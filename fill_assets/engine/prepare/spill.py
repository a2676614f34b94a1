"""Rows sorted into numbered buckets on disk, so that each bucket can be worked on alone."""

import threading
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa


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
        order = np.argsort(buckets.astype(np.uint16), kind="stable")
        self.add(pa.table({name: values[order] for name, values in columns.items()}), buckets[order].astype(np.int64))

    def buckets(self) -> list[int]:
        return sorted(self._sizes)

    def take(self, bucket: int) -> pa.Table | None:
        if bucket not in self._sizes:
            return None
        path, options = self._folder / str(bucket), pa.ipc.IpcReadOptions(use_threads=False)
        with pa.OSFile(str(path)) as file:
            pieces = [pa.ipc.open_stream(file.read_buffer(n), options=options).read_all() for n in self._sizes[bucket]]
        path.unlink()
        return pa.concat_tables(pieces)
