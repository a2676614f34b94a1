"""The rows of one snapshot under one numbering, and narrow reads of those that a scope covers."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyiceberg.manifest import DataFile

from fill_assets.engine.cells import decoded
from fill_assets.engine.sources.lossless import typed
from fill_assets.engine.sources.predicate import Predicate
from fill_assets.engine.spec import Conditions
from fill_assets.errors import Refused
from fill_assets.lake.catalog.positions import Indices, from_indices, to_indices
from fill_assets.lake.catalog.projection import plain
from fill_assets.lake.catalog.pruning import may_hold
from fill_assets.lake.catalog.rows import StoredFile, opened, read_rows
from fill_assets.lake.catalog.state import TableState


@dataclass(frozen=True)
class TableRows:
    """A row's number is its position plus the rows of all earlier files."""

    state: TableState
    where: Conditions = ()
    filter: str | None = None

    @cached_property
    def files(self) -> list[DataFile]:
        return list(self.state.data_files.values())

    @cached_property
    def starts(self) -> Indices:
        return np.cumsum([0, *(file.record_count for file in self.files)])

    @cached_property
    def wanted(self) -> dict[str, pa.Array]:
        """For each column of the scope, the values that it may have."""
        found = {}
        for name in dict(self.where):
            texts, kind = (
                [value for other, value in self.where if other == name],
                self.state.arrow_schema.field(name).type,
            )
            found[name], reasons = typed(pa.array(texts, pa.large_string()), kind)
            if pa.types.is_nested(kind):
                raise Refused(f"The column {name} is nested, so it cannot be a scope. Choose another.")
            for index, reason in reasons.items():
                raise Refused(f"The column {name} cannot hold {texts[index]!r}: {reason}. Correct that value.")
        return found

    @cached_property
    def predicate(self) -> Predicate | None:
        return None if self.filter is None else Predicate(self.state, self.filter)

    @cached_property
    def in_reach(self) -> list[int]:
        """The indices of the files that neither their partition nor their bounds rule out."""
        fits = may_hold(self.state, self.wanted)
        kept = self.predicate.may_hold(self.files) if self.predicate else np.ones(len(self.files), bool)
        return [index for index, file in enumerate(self.files) if kept[index] and fits(file)]

    def locate(self, numbers: Indices) -> tuple[Indices, Indices]:
        """The index of each row's file, and its position there."""
        indices = np.searchsorted(self.starts, numbers, side="right") - 1
        return indices, numbers - self.starts[indices]

    def in_scope(self, index: int) -> Iterator[tuple[StoredFile, Indices]]:
        """A file, open, with the positions of its live rows in scope; nothing if it has none."""
        file = self.files[index]
        with opened(self.state, file) as stored:
            positions = to_indices(self.state.live(file.file_path))
            for name, values in self.wanted.items():
                found = (
                    at[np.asarray(pc.is_in(plain(decoded(cells[0])), plain(values)))]
                    for at, cells in stored.rows(positions, [name])
                )
                positions = np.concatenate([positions[:0], *found])
            if predicate := self.predicate:
                found = (at[predicate.holds(cells)] for at, cells in stored.rows(positions, predicate.reads))
                positions = np.concatenate([positions[:0], *found])
            if len(positions):
                yield stored, positions

    def held(self, numbers: Indices, columns: Sequence[str]) -> pa.Table:
        """What the rows with these ascending numbers hold."""
        indices, positions = self.locate(numbers if columns else numbers[:0])
        batches = [
            rows.batch.select(columns)
            for index in np.unique(indices)
            for rows in read_rows(self.state, self.files[index], from_indices(positions[indices == index]), columns)
        ]
        return pa.Table.from_batches(batches, pa.schema(map(self.state.arrow_schema.field, columns)))
