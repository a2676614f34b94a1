"""The rows of one snapshot under one numbering, and narrow reads of those that a scope covers."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyiceberg.manifest import DataFile
from pyroaring import BitMap

from fill_assets import executor
from fill_assets.engine.cells import decoded
from fill_assets.engine.sources.lossless import typed
from fill_assets.engine.sources.sql.predicate import Predicate
from fill_assets.errors import Refused
from fill_assets.iceberg.positions import Indices, from_indices, to_indices
from fill_assets.iceberg.projection import plain
from fill_assets.iceberg.pruning import may_hold
from fill_assets.iceberg.rows import StoredFile, cells_at, opened
from fill_assets.iceberg.table_state import TableState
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

    def __reduce__(self) -> tuple[Any, ...]:
        if self.predicate:
            self.predicate.require_no_clock()
        return type(self), (self.state, self.where, self.filter)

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

    @cached_property
    def rows_in_reach(self) -> int:
        """Deleted ones too."""
        return sum(self.files[index].record_count for index in self.in_reach)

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
            live = self.state.live(file.file_path)
            positions = to_indices(live if span is None else live & BitMap(span))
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
        places = {self.files[i].file_path: from_indices(positions[indices == i]) for i in np.unique(indices)}
        batches = [batch.select(columns) for batch in cells_at(self.state, places, columns)] if places else []
        return pa.Table.from_batches(batches, pa.schema(map(self.state.arrow_schema.field, columns)))


@executor.task
def _spans(state: TableState, path: str, columns: Collection[str]) -> list[range]:
    """Runs of whole row groups, each small enough for one answer."""
    spans, end, size = list[range](), 0, 0
    names = {name for stated in columns for name in (stated, stated.partition(".")[0])}
    with opened(state, state.data_files[path]) as stored:
        places = (stored.places.get(field.field_id) for field in state.schema.fields if field.name in names)
        leaves = [leaf for place in places if place is not None for leaf in stored.leaves[place]]
        for group in stored.groups:
            own = _BYTES_OF_A_ROW * group.num_rows + sum(group.column(leaf).total_uncompressed_size for leaf in leaves)
            start, size = (end, own) if not spans or size + own > SPAN_BYTES else (spans.pop().start, size + own)
            spans.append(range(start, end := end + group.num_rows))
    return spans
