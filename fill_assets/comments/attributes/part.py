"""Turns one part into rows of comment_attributes. It runs in a worker process."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from fill_assets.comments.attributes.row import SCHEMA, to_row
from fill_assets.comments.read.chunks import read_part
from fill_assets.comments.record.columns import DATE, ID
from fill_assets.comments.record.copy import OTHER_ATTRIBUTES, Unreadable, to_table


@dataclass(frozen=True)
class Refusal:
    key: str
    id: str
    reason: str


def convert_part(task: tuple[Path, npt.NDArray[np.int64]]) -> tuple[pa.Table, list[Refusal]]:
    """Convert the part's copies, less those at the given indices."""
    path, skipped = task
    names = ["key", ID, OTHER_ATTRIBUTES]
    part = read_part(path, [*names, DATE, "etag"])  # DuckDB chose among copies by these two, and checks no checksum.
    part = part.filter(~np.isin(np.arange(part.num_rows), skipped))
    rows, refusals = [], []
    for key, comment_id, attributes in zip(*(part[name].to_pylist() for name in names), strict=True):
        try:
            rows.append(to_row(comment_id, attributes))
        except Unreadable as reason:
            refusals.append(Refusal(key, comment_id, str(reason)))
    return to_table(rows, SCHEMA), refusals
