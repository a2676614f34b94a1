"""The writer's step: lines the changes up with the rows that pass, and puts their values into them."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from fill_assets.engine.cells import merged, single
from fill_assets.engine.prepare.fill_file import is_changed
from fill_assets.engine.spec import POSITION
from fill_assets.lake.catalog.positions import Indices
from fill_assets.lake.catalog.rows import Rows


class Aligned(NamedTuple):
    rows: Rows
    at: Indices
    """For each change, the index of its row in the batch."""
    changes: pa.RecordBatch


def align(stream: Iterable[Rows], changes: Iterator[pa.Table]) -> Iterator[Aligned]:
    """Both come by ascending position. A change whose row does not pass (it was deleted) is dropped."""
    waiting = next(changes)
    for rows in stream:
        last = rows.positions[-1]
        while (not waiting.num_rows or waiting[POSITION][-1].as_py() < last) and (more := next(changes, None)):
            waiting = pa.concat_tables([waiting, more]) if waiting.num_rows else more
        positions = waiting[POSITION].to_numpy()
        count = int(np.searchsorted(positions, last, side="right"))
        due, waiting, positions = waiting[:count], waiting[count:], positions[:count]
        gapless = last - rows.positions[0] + 1 == len(rows.positions) and not (positions[:1] < rows.positions[0]).any()
        at = positions - rows.positions[0] if gapless else np.searchsorted(rows.positions, positions)
        if not (passing := rows.positions[at] == positions).all():
            due, at = due.filter(passing), at[passing]
        yield Aligned(rows, at, pa.record_batch(list(map(single, due.columns)), due.schema))


def apply(aligned: Aligned, columns: Sequence[str]) -> pa.RecordBatch:
    batch, arrays = aligned.rows.batch, aligned.rows.batch.columns
    for name in columns:
        if (changed := is_changed(aligned.changes, name)).any():
            index = batch.schema.get_field_index(name)
            arrays[index] = merged(arrays[index], aligned.at, aligned.changes[name], changed)
    return pa.record_batch(arrays, batch.schema)
