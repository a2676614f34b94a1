"""The rows of one snapshot under one numbering, and narrow reads of them. The body is never read."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyiceberg.manifest import DataFile

from fill_assets.comments.record.scope import Scope
from resources.catalog.positions import Indices, from_indices
from resources.catalog.rows import Rows, read_rows
from resources.catalog.state import TableState


@dataclass(frozen=True)
class TableRows:
    """A row's number is its position plus the rows of all earlier files."""

    state: TableState

    @cached_property
    def files(self) -> list[DataFile]:
        return list(self.state.data_files.values())

    @cached_property
    def starts(self) -> Indices:
        return np.cumsum([0, *(file.record_count for file in self.files)])

    def locate(self, numbers: Indices) -> tuple[Indices, Indices]:
        """The index of each row's file, and its position there."""
        indices = np.searchsorted(self.starts, numbers, side="right") - 1
        return indices, numbers - self.starts[indices]

    def in_scope(self, index: int, scope: Scope, columns: Sequence[str]) -> Iterator[Rows]:
        """The live rows of a file that a scope covers."""
        file = self.files[index]
        positions = self.state.live(file.file_path)
        if scope.column:
            found = [np.empty(0, np.int64)]
            for rows in read_rows(self.state, file, positions, [scope.column]):
                found.append(rows.positions[np.asarray(pc.equal(rows.batch[0], scope.value).fill_null(False))])
            positions = from_indices(np.concatenate(found))
        return read_rows(self.state, file, positions, columns)

    def held(self, numbers: Indices, columns: Sequence[str]) -> pa.Table:
        """What the rows with these ascending numbers hold."""
        indices, positions = self.locate(numbers)
        batches = [
            rows.batch.select(columns)
            for index in np.unique(indices)
            for rows in read_rows(self.state, self.files[index], from_indices(positions[indices == index]), columns)
        ]
        return pa.Table.from_batches(batches, pa.schema(map(self.state.schema.as_arrow().field, columns)))
