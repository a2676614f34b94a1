"""Rows sorted into numbered buckets, so that each bucket can be worked on alone. What memory cannot hold is on disk."""

import secrets
import threading
from array import array
from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from fill_assets import executor
from fill_assets.executor import cores, in_order

GROUP = 32
"""So many neighbouring buckets wait together, where each would get too small a piece."""
SMALL_PIECE = 32 << 10
_RESORTED_BYTES = 32 << 20
_ALL = 1 << 62


class Scratch:
    """The folder and the memory that the spills of one prepare share."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._room, self._mutex = executor.current().budget.unspilled(cores()), threading.Lock()

    def reserve(self, size: int) -> bool:
        with self._mutex:
            if fits := 0 < size <= self._room:
                self._room -= size
            return fits

    def release(self, size: int) -> None:
        with self._mutex:
            self._room += size


class Spill:
    """Many threads may add. Each bucket is then taken once, which frees its disk.

    The more rows, the more buckets, and the smaller the piece that each gets of one addition. So that the number of
    pieces does not grow as the square, small ones first go to a spill of groups, which is sorted out at the end.
    """

    def __init__(self, scratch: Scratch, compression: str | None = None) -> None:
        self._scratch, self._compression, self._name = scratch, compression, f"spill-{secrets.token_hex(4)}"
        self._sizes = defaultdict[int, "array[int]"](lambda: array("q"))
        """Of each bucket's pieces on disk."""
        self._held = defaultdict[int, list[pa.Table]](list)
        self._reserved = 0
        self._groups: Spill | None = None
        self._mutex = threading.Lock()

    def add(self, rows: pa.Table, buckets: npt.NDArray[Any]) -> None:
        """Add rows that are already ordered by `buckets`."""
        starts, size = np.flatnonzero(np.diff(buckets, prepend=-1)), rows.get_total_buffer_size()
        groups = len(np.unique(buckets[starts] // GROUP))
        if len(starts) > max(GROUP, size // SMALL_PIECE) and 2 * groups <= len(starts):
            with self._mutex:
                self._groups = self._groups or Spill(self._scratch, self._compression)
            self._groups.add(rows.append_column(self._name, pa.array(buckets.astype(np.uint32))), buckets // GROUP)
            return
        edges, fits = [*starts.tolist(), len(buckets)], self._scratch.reserve(size)
        for start, end in pairwise(edges):
            (self._hold if fits else self._write)(int(buckets[start]), rows[start:end])
        with self._mutex:
            self._reserved += size if fits else 0

    def scatter(self, columns: dict[str, npt.NDArray[Any]], buckets: npt.NDArray[Any]) -> None:
        """Add rows in any order."""
        order = _order_of(buckets)
        self.add(pa.table({name: values[order] for name, values in columns.items()}), buckets[order].astype(np.int64))

    def finish(self) -> list[int]:
        """Call it after the last addition. It returns the buckets that have rows."""
        if groups := self._groups:
            self._groups = None
            list(in_order(lambda group: self._sort_out(groups, group), groups.finish()))
        return sorted({*self._sizes, *self._held})

    def take(self, bucket: int) -> pa.Table | None:
        return next(iter(list(self.slices(bucket))), None)

    def slices(self, bucket: int, most_rows: int = _ALL, most_bytes: int = _ALL) -> Iterator[pa.Table]:
        """A bucket that may be too large to hold. A column that some of its rows lack is NULL in them."""
        assert self._groups is None
        pieces, rows, size = [], 0, 0
        for piece in self._pieces(bucket):
            pieces.append(piece)
            rows, size = rows + piece.num_rows, size + (piece.nbytes if most_bytes < _ALL else 0)
            if rows >= most_rows or size >= most_bytes:
                yield from _joined(pieces, most_rows)
                pieces, rows, size = [], 0, 0
        yield from _joined(pieces, most_rows) if pieces else ()

    def _hold(self, bucket: int, rows: pa.Table) -> None:
        with self._mutex:
            self._held[bucket].append(rows)

    def _write(self, bucket: int, rows: pa.Table) -> None:
        out, options = pa.BufferOutputStream(), pa.ipc.IpcWriteOptions(compression=self._compression, use_threads=False)
        with pa.ipc.new_stream(out, rows.schema, options=options) as writer:
            writer.write_table(rows)
        piece = out.getvalue()
        with self._mutex, self._path(bucket).open("ab") as file:
            file.write(piece)
            self._sizes[bucket].append(piece.size)

    def _pieces(self, bucket: int) -> Iterator[pa.Table]:
        """The held pieces of one addition share its buffers, so the memory is free only once all are taken."""
        with self._mutex:
            held, sizes = self._held.pop(bucket, []), self._sizes.pop(bucket, None)
            if not self._held:
                self._scratch.release(self._reserved)
                self._reserved = 0
        yield from held
        if sizes:
            with pa.OSFile(str(self._path(bucket))) as file:
                options = pa.ipc.IpcReadOptions(use_threads=False)
                yield from (pa.ipc.open_stream(file.read_buffer(size), options=options).read_all() for size in sizes)
            self._path(bucket).unlink()

    def _sort_out(self, groups: "Spill", group: int) -> None:
        for rows in groups.slices(group, most_bytes=_RESORTED_BYTES):
            order = _order_of(buckets := rows[self._name].to_numpy())
            self.add(rows.drop_columns(self._name).take(order), buckets[order].astype(np.int64))

    def _path(self, bucket: int) -> Path:
        return self._scratch.folder / f"{self._name}-{bucket}"


def _order_of(buckets: npt.NDArray[Any]) -> npt.NDArray[Any]:
    narrow = buckets.astype(np.min_scalar_type(buckets.max(initial=0)))  # NumPy sorts 16 bits in linear time.
    return np.argsort(narrow, kind="stable")


def _joined(pieces: list[pa.Table], most_rows: int) -> Iterator[pa.Table]:
    whole = pa.concat_tables(pieces, promote_options="default")
    return (whole.slice(start, most_rows) for start in range(0, whole.num_rows, most_rows))
