"""What each kind of query hands back."""

from collections.abc import Callable, Generator, Mapping
from dataclasses import dataclass, field

import pyarrow as pa

BATCH_ROWS = 1 << 11
"""Few enough that long texts fit in memory."""
ONE_SELECT = "Give one SELECT, which returns the key and the columns to fill."

Batches = Generator[pa.RecordBatch, None, None]


@dataclass(frozen=True)
class Result:
    """A query that has been checked, and has not run yet."""

    schema: pa.Schema
    """The types that the columns stand for. Cells may come as text, where only that is exact."""
    batches: Callable[[], Batches]
    """Runs the query."""
    snapshots: Mapping[str, int | None] = field(default_factory=dict)
    """Of each table of the catalog that it reads. An empty table has none."""
    own_reads: frozenset[str] = frozenset()
    """The columns that it reads of the table that is being filled."""
    mixes_own_rows: bool = False
    """One row of that table can bear on the result for another."""
    passed_on: frozenset[str] = frozenset()
    """The columns of that table that it selects as they are."""
