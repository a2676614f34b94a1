"""The writer's step: lines the plan up with the rows that pass, and puts its values into them."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fill_assets.engine.prepare.fill_file import POSITION
from resources.catalog.positions import Indices
from resources.catalog.rows import Rows


class Aligned(NamedTuple):
    rows: Rows
    at: Indices
    """For each change, the index of its row in the batch."""
    changes: pa.RecordBatch


def align(stream: Iterable[Rows], plan: Iterator[pa.Table]) -> Iterator[Aligned]:
    """Both come by ascending position. A change whose row does not pass (it was deleted) is dropped."""
    waiting = next(plan)
    for rows in stream:
        last = rows.positions[-1]
        while (not waiting.num_rows or waiting[POSITION][-1].as_py() < last) and (more := next(plan, None)):
            waiting = pa.concat_tables([waiting, more])
        positions = waiting[POSITION].to_numpy()
        due = int(np.searchsorted(positions, last, side="right"))
        changes, waiting = waiting[:due], waiting[due:]
        at = np.searchsorted(rows.positions, positions[:due])
        passing = rows.positions[at] == positions[:due]
        if not passing.all():
            changes, at = changes.filter(passing), at[passing]
        columns = [column.chunk(0) if column.num_chunks == 1 else column.combine_chunks() for column in changes.columns]
        yield Aligned(rows, at, pa.record_batch(columns, changes.schema))


def apply(aligned: Aligned, columns: Sequence[str]) -> pa.RecordBatch:
    batch, at, changes = aligned.rows.batch, aligned.at, aligned.changes
    source = np.full(batch.num_rows, -1)
    source[at] = np.arange(len(at))
    spread = pa.array(source, mask=source < 0)
    arrays = batch.columns
    for name in columns:
        if changes[name].null_count < len(at):
            index = batch.schema.get_field_index(name)
            held = arrays[index]
            new = changes[name].take(spread).cast(held.type)
            arrays[index] = new if held.null_count == len(held) else pc.coalesce(new, held)
    return pa.record_batch(arrays, batch.schema)
