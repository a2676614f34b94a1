"""The writer's step: lines the changes up with the rows that pass, and puts their values into them."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from fill_assets.engine.cells import merged, single
from fill_assets.engine.prepare.fill_file import is_changed
from fill_assets.iceberg.positions import Indices
from fill_assets.iceberg.rows import SLICE_BYTES, Rows
from fill_assets.state.spec import POSITION


class Aligned(NamedTuple):
    rows: Rows
    at: Indices
    """For each change, the index of its row in the batch."""
    changes: pa.RecordBatch


def align(stream: Iterable[Rows], changes: Iterator[pa.Table]) -> Iterator[Aligned]:
    """Both come by ascending position. A change whose row does not pass (it was deleted) is dropped.

    The changes may be far wider than their rows, so a slice of rows is cut where its changes grow too large.
    """
    waiting = next(changes)
    for positions, batch in stream:
        while len(positions):
            last = positions[-1]
            while (reach := waiting[POSITION][-1].as_py() if waiting.num_rows else -1) < last:
                if waiting.num_rows and 2 * waiting.nbytes >= SLICE_BYTES:
                    last = reach
                elif more := next(changes, None):
                    waiting = pa.concat_tables([waiting, more]) if waiting.num_rows else more
                else:
                    break
            rows, due = (int(np.searchsorted(at, last, "right")) for at in (positions, waiting[POSITION].to_numpy()))
            if rows:
                yield _aligned(Rows(positions[:rows], batch[:rows]), waiting[:due])
            positions, batch, waiting = positions[rows:], batch[rows:], waiting[due:]


def _aligned(rows: Rows, due: pa.Table) -> Aligned:
    positions, first, last = due[POSITION].to_numpy(), rows.positions[0], rows.positions[-1]
    at = positions - first if last - first + 1 == len(rows.positions) else np.searchsorted(rows.positions, positions)
    at = at.clip(0, len(rows.positions) - 1)
    if not (passing := rows.positions[at] == positions).all():
        due, at = due.filter(passing), at[passing]
    return Aligned(rows, at, pa.record_batch(list(map(single, due.columns)), due.schema))


def apply(aligned: Aligned, columns: Sequence[str]) -> pa.RecordBatch:
    batch, arrays = aligned.rows.batch, aligned.rows.batch.columns
    for name in columns:
        if (changed := is_changed(aligned.changes, name)).any():
            index = batch.schema.get_field_index(name)
            arrays[index] = merged(arrays[index], aligned.at, aligned.changes[name], changed)
    return pa.record_batch(arrays, batch.schema)
