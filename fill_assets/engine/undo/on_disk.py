"""Rows that may be too many to hold, as a table that is mapped from a file."""

from collections.abc import Iterator
from itertools import chain
from pathlib import Path

import numpy as np
import pyarrow as pa

from fill_assets.iceberg.positions import Indices


def on_disk(pieces: Iterator[pa.Table], path: Path) -> pa.Table | None:
    """None if there is no piece."""
    if (first := next(pieces, None)) is None:
        return None
    with pa.ipc.new_stream(str(path), first.schema) as out:
        for piece in chain([first], pieces):
            out.write_table(piece)
    return pa.ipc.open_stream(pa.memory_map(str(path))).read_all()


def taken(rows: pa.Table, indices: Indices) -> pa.Table:
    """Arrow's own `take` would first join all the chunks in memory."""
    batches, order = rows.to_batches(), np.argsort(indices)
    ascending, starts = indices[order].astype(np.int64), np.cumsum([0, *map(len, batches)])
    of_batch = np.split(ascending, np.searchsorted(ascending, starts[1:-1]))
    pieces = [batch.take(at - start) for batch, at, start in zip(batches, of_batch, starts, strict=False) if len(at)]
    return pa.Table.from_batches(pieces).take(np.argsort(order))
