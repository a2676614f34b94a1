"""A function's results for a slice of rows, gathered as they come and given the column's type. No I/O."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from fill_assets.engine.cells import spelled
from fill_assets.engine.sources.function.calls import Failure, Outcome
from fill_assets.engine.sources.function.results import as_arrays, shown
from fill_assets.engine.sources.function.types import common_type
from fill_assets.engine.sources.lossless import Typed, typed
from fill_assets.iceberg.positions import Indices


@dataclass
class Answers:
    """Rows are known by their indices in the slice."""

    kind: pa.DataType | None
    """The column's type. Without one, the results stay as they came."""
    is_inferred: bool = False
    """The type came from the first results, so no result of another family is converted to it."""
    pieces: list[tuple[Indices, pa.Array]] = field(default_factory=list)
    reasons: dict[int, str] = field(default_factory=dict)

    def add(self, at: Indices, results: pa.Array) -> dict[int, str]:
        """Take the results that fit the column, and return why each of the others does not, by its row."""
        values, unfit = self.typed(results)
        self.pieces.append((at, values))
        texts = spelled(results.take(list(unfit))).to_pylist() if unfit else []
        reasons = {
            int(at[place]): f"it returned {shown(text)}, but {why}"
            for (place, why), text in zip(unfit.items(), texts, strict=True)
        }
        self.reasons |= reasons
        return reasons

    def typed(self, results: pa.Array) -> Typed:
        if self.kind is None:
            return Typed(results, {})
        if self.is_inferred and common_type([self.kind, results.type]) is None:
            given = np.flatnonzero(results.is_valid()).tolist()
            return Typed(pa.nulls(len(results), self.kind), dict.fromkeys(given, f"that is of the type {results.type}"))
        return typed(results, self.kind)

    def spread(self, owners: Indices) -> Typed:
        """Give each row the answer of the row that `owners` names for it."""
        at = np.concatenate([np.empty(0, np.int64), *(at for at, _ in self.pieces)])
        values = pa.concat_arrays([pa.nulls(0, self.kind), *(values for _, values in self.pieces)])
        places = np.full(len(owners), -1)
        places[at] = np.arange(len(at))
        if not np.array_equal(taken := places[owners], np.arange(len(values))):
            values = values.take(pa.array(taken, mask=taken < 0))
        refused = np.flatnonzero(np.isin(owners, list(self.reasons))).tolist()
        return Typed(values, {row: self.reasons[owners[row]] for row in refused})


def joined(outcomes: list[Outcome], called: Indices, reasons: dict[int, str]) -> Iterator[tuple[Indices, pa.Array]]:
    """Join outcomes into one array for each type, adding to `reasons` the rows whose results no array can hold.

    An outcome's rows are places in `called`.
    """
    rows: list[int] = []
    cells: list[Any] = []
    by_type = defaultdict[pa.DataType, list[tuple[Indices, pa.Array]]](list)
    for span, result in outcomes:
        if isinstance(result, list):
            rows += span
            cells += result
        elif not isinstance(result, Failure):
            by_type[result.type].append((called[span.start : span.stop], result))
    at, unheld = called[rows], dict[int, str]()
    for places, results in as_arrays(cells, unheld):
        by_type[results.type].append((at[places], results))
    reasons |= {int(at[place]): reason for place, reason in unheld.items()}
    for pieces in by_type.values():
        indices, arrays = zip(*pieces, strict=True)
        yield pieces[0] if len(pieces) == 1 else (np.concatenate(indices), pa.concat_arrays(arrays))
