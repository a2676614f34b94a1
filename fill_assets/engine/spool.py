"""Rows that wait on disk because memory cannot hold them: in numbered buckets, or as one table."""

import secrets
import threading
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain, pairwise
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from fill_assets import executor
from fill_assets.executor import cores, in_order
from fill_assets.iceberg.positions import Indices

GROUP = 32
"""So many neighbouring buckets wait together, where each would get too small a piece."""
SMALL_PIECE = 32 << 10
_RESORTED_BYTES = 32 << 20
_ALL = 1 << 62


class Scratch:
    """The folder and the memory that the spools of one prepare share."""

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


class Spool:
    """Sorts rows into buckets, from many threads. Each bucket is then taken once, which frees its disk.

    The more rows, the more buckets, and the smaller the piece that each gets of one addition. So that the number of
    pieces does not grow as the square, small ones first go to a spool of groups, which is sorted out at the end.
    """

    def __init__(self, scratch: Scratch, compression: str | None = None) -> None:
        self._scratch, self._compression, self._name = scratch, compression, f"spool-{secrets.token_hex(4)}"
        self._sizes = defaultdict[int, "array[int]"](lambda: array("q"))
        """Of each bucket's pieces on disk."""
        self._in_memory = defaultdict[int, list[pa.Table]](list)
        self._reserved = 0
        self._groups: Spool | None = None
        self._mutex = threading.Lock()

    def add(self, rows: pa.Table, buckets: npt.NDArray[Any]) -> None:
        """Add rows that are already ordered by `buckets`."""
        starts, size = np.flatnonzero(np.diff(buckets, prepend=-1)), rows.get_total_buffer_size()
        groups = len(np.unique(buckets[starts] // GROUP))
        if len(starts) > max(GROUP, size // SMALL_PIECE) and 2 * groups <= len(starts):
            with self._mutex:
                self._groups = self._groups or Spool(self._scratch, self._compression)
            self._groups.add(rows.append_column(self._name, pa.array(buckets.astype(np.uint32))), buckets // GROUP)
            return
        fits = self._scratch.reserve(size)
        for start, end in pairwise([*starts.tolist(), len(buckets)]):
            (self._hold if fits else self._write)(int(buckets[start]), rows[start:end])
        with self._mutex:
            self._reserved += size if fits else 0

    def scatter(self, columns: dict[str, npt.NDArray[Any]], buckets: npt.NDArray[Any]) -> None:
        """Add rows in any order."""
        order = _order_of(buckets)
        self.add(pa.table({name: values[order] for name, values in columns.items()}), buckets[order].astype(np.int64))

    def finish(self) -> list[int]:
        """End the additions, and list the buckets that have rows."""
        if groups := self._groups:
            self._groups = None
            list(in_order(lambda group: self._sort_out(groups, group), groups.finish()))
        return sorted({*self._sizes, *self._in_memory})

    def loaders(self) -> list[Callable[[], pa.Table]]:
        return [partial(self.take, bucket) for bucket in self.finish()]

    def take(self, bucket: int) -> pa.Table | None:
        """Remove a bucket and return its rows, or None if it has none."""
        return next(iter(list(self.slices(bucket))), None)

    def slices(self, bucket: int, most_rows: int = _ALL, most_bytes: int = _ALL) -> Iterator[pa.Table]:
        """Remove a bucket that may be too large to hold. A column that some of its rows lack is NULL in them."""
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
            self._in_memory[bucket].append(rows)

    def _write(self, bucket: int, rows: pa.Table) -> None:
        out = pa.BufferOutputStream()
        dump([rows], rows.schema, out, self._compression)
        piece = out.getvalue()
        with self._mutex, self._path(bucket).open("ab") as file:
            file.write(piece)
            self._sizes[bucket].append(piece.size)

    def _pieces(self, bucket: int) -> Iterator[pa.Table]:
        """The pieces of one addition share its buffers, so the memory is free only once all are taken."""
        with self._mutex:
            in_memory, sizes = self._in_memory.pop(bucket, []), self._sizes.pop(bucket, None)
            if not self._in_memory:
                self._scratch.release(self._reserved)
                self._reserved = 0
        yield from in_memory
        if sizes:
            with pa.OSFile(str(self._path(bucket))) as file:
                yield from (load(file.read_buffer(size)) for size in sizes)
            self._path(bucket).unlink()

    def _sort_out(self, groups: "Spool", group: int) -> None:
        for rows in groups.slices(group, most_bytes=_RESORTED_BYTES):
            order = _order_of(buckets := rows[self._name].to_numpy())
            self.add(rows.drop_columns(self._name).take(order), buckets[order].astype(np.int64))

    def _path(self, bucket: int) -> Path:
        return self._scratch.folder / f"{self._name}-{bucket}"


def dump(tables: Iterable[pa.Table], schema: pa.Schema, out: Path | pa.NativeFile, compression: str | None) -> None:
    options = pa.ipc.IpcWriteOptions(compression=compression, use_threads=False)
    with pa.ipc.new_stream(out, schema, options=options) as writer:
        for table in tables:
            writer.write_table(table)


def load(dumped: pa.Buffer | pa.NativeFile) -> pa.Table:
    return pa.ipc.open_stream(dumped, options=pa.ipc.IpcReadOptions(use_threads=False)).read_all()


def on_disk(pieces: Iterator[pa.Table], path: Path) -> pa.Table | None:
    """Join the pieces into a table that is mapped from a file, or return None if there is no piece."""
    if (first := next(pieces, None)) is None:
        return None
    dump(chain([first], pieces), first.schema, path, None)
    return load(pa.memory_map(str(path)))


def taken(rows: pa.Table, indices: Indices) -> pa.Table:
    """Take rows of a mapped table. Arrow's own `take` would first join all its chunks in memory."""
    batches, order = rows.to_batches(), np.argsort(indices)
    ascending, starts = indices[order].astype(np.int64), np.cumsum([0, *map(len, batches)])
    of_batch = np.split(ascending, np.searchsorted(ascending, starts[1:-1]))
    pieces = [batch.take(at - start) for batch, at, start in zip(batches, of_batch, starts, strict=False) if len(at)]
    return pa.Table.from_batches(pieces).take(np.argsort(order))


def _order_of(buckets: npt.NDArray[Any]) -> npt.NDArray[Any]:
    narrow = buckets.astype(np.min_scalar_type(buckets.max(initial=0)))  # NumPy sorts 16 bits in linear time.
    return np.argsort(narrow, kind="stable")


def _joined(pieces: list[pa.Table], most_rows: int) -> Iterator[pa.Table]:
    whole = pa.concat_tables(pieces, promote_options="default")
    return (whole.slice(start, most_rows) for start in range(0, whole.num_rows, most_rows))
