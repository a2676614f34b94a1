"""Carries the values of the matched copies from the read's order into the table's."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from fill_assets.comments.record.columns import ATTACHMENTS, DATE, ID
from fill_assets.comments.stage.copies import IDENTITY, Copies
from fill_assets.engine.prepare.matching import SAMPLED, SEVERAL_COPIES, column_bit, list_hashes, stated_bits
from fill_assets.engine.prepare.spill import Spill
from resources.catalog.positions import Indices
from resources.reporter import Reporter
from resources.workers import in_order

OTHER_LIST = np.uint64(1 << 61)
"""In a candidate's `bits`: the row holds attachments, and the copy states different ones."""
BUCKET_ROWS = 400_000


def pick(values: pa.Array, indices: Indices, wanted: npt.NDArray[np.bool_]) -> pa.Array:
    """The values at `indices`, with NULL wherever they are not wanted."""
    if not wanted.any():
        return pa.nulls(len(indices), values.type)
    return values.take(pa.array(indices, mask=~wanted))


def gather(pairs: Spill, copies: Copies, columns: Sequence[str], scratch: Path, reporter: Reporter) -> Spill:
    """Candidates by range of rows: `row`, `bits`, and those of the copy's values that a rule will look at."""
    candidates = Spill(scratch / "candidates", "lz4")

    def gather_unit(index: int) -> None:
        paired = pairs.take(index)
        assert paired is not None
        at, row, bits, held = (paired[name].to_numpy() for name in ("at", "row", "bits", "held"))
        read = copies.units[index]([*IDENTITY, *columns])
        lists = list_hashes(read)[at]
        bits = bits | ((held != 0) & (lists != 0) & (held != lists)) * OTHER_LIST
        useful = np.flatnonzero(bits & (stated_bits(read, columns)[at] | SAMPLED | SEVERAL_COPIES | OTHER_LIST))
        useful = useful[np.argsort(row[useful])]
        at, row, bits = at[useful].astype(np.int64), row[useful].astype(np.int64), bits[useful]
        values = {ID: read[ID].take(at), DATE: read[DATE].take(at)}
        values["key"] = pick(read["key"], at, bits & SEVERAL_COPIES != 0)
        for number, name in enumerate(columns):
            reasons = column_bit(number) | SAMPLED | SEVERAL_COPIES | (OTHER_LIST * np.uint64(name == ATTACHMENTS))
            values[name] = pick(read[name], at, bits & reasons != 0)
        candidates.add(pa.table({"_row": row, "_bits": bits, **values}), row // BUCKET_ROWS)

    with reporter.progress("gather", len(pairs.buckets()), "runs of copies") as advance:
        for _ in in_order(gather_unit, pairs.buckets()):
            advance(1)
    return candidates
