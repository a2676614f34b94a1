"""The rows of one snapshot under one numbering, and narrow reads of those that a scope covers."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
from pyiceberg.manifest import DataFile
from pyroaring import BitMap

from fill_assets import executor
from fill_assets.engine.sources.sql.predicate import Predicate
from fill_assets.iceberg.positions import Indices, from_indices, to_indices
from fill_assets.iceberg.rows import StoredFile, opened
from fill_assets.iceberg.table_state import TableState, cells_at
from fill_assets.scope import Conditions

T = TypeVar("T")
Reader = Callable[[StoredFile, Indices], Iterator[T]]
"""Given an open file and positions in it. With a cluster, it and its results are pickled."""

SPAN_BYTES, _BYTES_OF_A_ROW = 64 << 20, 48


@dataclass(frozen=True)
class TableRows:
    """A row's number is its position plus the rows of all earlier files."""

    state: TableState
    where: Conditions = ()
    filter: str | None = None
    skipped: frozenset[str] = frozenset()
    """Files that are known to have no row of interest."""
    only: Mapping[str, BitMap] = field(default_factory=dict, hash=False)
    """Of these files only these live rows are read, since the fill is known to leave the others as they are."""

    def __reduce__(self) -> tuple[Any, ...]:
        if self.predicate.filter:
            self.predicate.filter.require_no_clock()
        partly_read = {path: positions for path, positions in self.only.items() if positions}
        return type(self), (self.state, self.where, self.filter, frozenset(), partly_read)

    @cached_property
    def files(self) -> list[DataFile]:
        return list(self.state.data_files.values())

    @cached_property
    def starts(self) -> Indices:
        return np.cumsum([0, *(file.record_count for file in self.files)])

    @cached_property
    def predicate(self) -> Predicate:
        return Predicate(self.state, self.filter, self.where)

    @cached_property
    def in_reach(self) -> list[int]:
        """The indices of the files that are not skipped, and that neither their partition nor their bounds rule out."""
        indices = map(int, np.flatnonzero(self.predicate.may_hold()))
        skipped = self.skipped | {path for path, positions in self.only.items() if not positions}
        return [index for index in indices if self.files[index].file_path not in skipped]

    @cached_property
    def rows_not_read(self) -> int:
        """The live rows that `only` leaves out."""
        return sum(len(self.state.live(path)) - len(positions) for path, positions in self.only.items())

    @cached_property
    def rows_in_reach(self) -> int:
        """The rows of the files in reach, deleted ones included."""
        return sum(self.files[index].record_count for index in self.in_reach)

    def reading(self, only: Mapping[str, BitMap]) -> "TableRows":
        """With another `only`. It shares the predicate, so that now() stays the same."""
        other = replace(self, only=only)
        vars(other)["predicate"] = self.predicate
        return other

    def has_rows_in(self, index: int) -> bool:
        if self.where or self.filter:
            return bool(list(self.in_scope(index)))
        return bool(self.state.live(self.files[index].file_path))

    def locate(self, numbers: Indices) -> tuple[Indices, Indices]:
        """The index of each row's file, and its position there."""
        indices = np.searchsorted(self.starts, numbers, side="right") - 1
        return indices, numbers - self.starts[indices]

    def scan(self, index: int, read: Reader[T], columns: Collection[str]) -> Iterator[T]:
        """What `read` makes of a file's rows in scope. A worker is given a few row groups of `columns` at a time."""
        spans = partial(_spans, self.state, self.files[index].file_path, columns)
        return executor.current().stream_parts(partial(self._scanned, index, read), spans)

    def _scanned(self, index: int, read: Reader[T], span: range | None = None) -> Iterator[T]:
        for stored, positions in self.in_scope(index, span):
            yield from read(stored, positions)

    def in_scope(self, index: int, span: range | None = None) -> Iterator[tuple[StoredFile, Indices]]:
        """A file, open, with the positions of its live rows in scope; nothing if it has none."""
        file = self.files[index]
        with opened(self.state, file) as stored:
            live = self.only[file.file_path] if file.file_path in self.only else self.state.live(file.file_path)
            positions = to_indices(live if span is None else live & BitMap(span))
            positions = self.predicate.select(stored, positions)
            if len(positions):
                yield stored, positions

    def existing(self, numbers: Indices, columns: Sequence[str]) -> pa.Table:
        """Read these columns of the rows with these ascending numbers."""
        indices, positions = self.locate(numbers if columns else numbers[:0])
        places = {self.files[i].file_path: from_indices(positions[indices == i]) for i in np.unique(indices)}
        batches = [batch.select(columns) for batch in cells_at(self.state, places, columns)] if places else []
        return pa.Table.from_batches(batches, pa.schema(map(self.state.arrow_schema.field, columns)))


@executor.task
def _spans(state: TableState, path: str, columns: Collection[str]) -> list[range]:
    """Runs of whole row groups, each small enough for one answer."""
    spans, end, size = list[range](), 0, 0
    names = {name for column in columns for name in (column, column.partition(".")[0])}
    with opened(state, state.data_files[path]) as stored:
        places = (stored.places.get(field.field_id) for field in state.schema.fields if field.name in names)
        leaves = [leaf for place in places if place is not None for leaf in stored.leaves[place]]
        for group in stored.groups:
            own = _BYTES_OF_A_ROW * group.num_rows + sum(group.column(leaf).total_uncompressed_size for leaf in leaves)
            start, end = end, end + group.num_rows
            if spans and size + own <= SPAN_BYTES:
                start, size = spans.pop().start, size + own
            else:
                size = own
            spans.append(range(start, end))
    return spans
