"""Reads fill.parquet, or a pre-image, which is a part of one. Its row groups never span two data files.

A cell changes where it has a new value or an existing one. So an existing value alone means that the cell is blanked.
"""

import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pyroaring import BitMap

from fill_assets.engine.cells import Mask, not_null, single
from fill_assets.iceberg.positions import from_indices
from fill_assets.iceberg.projection import conform
from fill_assets.parquet import splice, stored
from fill_assets.parquet.footer import Footer
from fill_assets.state.receipt import FILL_FORMAT
from fill_assets.state.spec import EXISTING, FILE, POSITION
from fill_assets.storage.formats import Format


def is_changed(changes: pa.RecordBatch | pa.Table, name: str) -> Mask:
    new = not_null(changes[name])
    return new | not_null(changes[EXISTING + name]) if EXISTING + name in changes.column_names else new


def is_blanked(new: pa.Array, existing: pa.Array) -> Mask:
    """Where a value becomes NULL, or a struct loses the value of a field."""
    fields = map(is_blanked, new.flatten(), existing.flatten()) if pa.types.is_struct(new.type) else ()
    return np.asarray(np.logical_or.reduce([not_null(existing) & ~not_null(new), *fields]))


def existing_values(changes: pa.RecordBatch | pa.Table, name: str) -> pa.Array:
    """What prepare saw in the cells that it changes."""
    has_any = EXISTING + name in changes.column_names
    return single(changes[EXISTING + name]) if has_any else pa.nulls(changes.num_rows, changes[name].type)


@dataclass(frozen=True)
class FillFile:
    path: Path
    format: Format = FILL_FORMAT
    defaults: Mapping[int | None, object] = field(default_factory=dict, compare=False)
    """The table's, if its cells are to be compared with the table's in a later schema, whose structs may have grown."""
    _mutex: threading.Lock = field(default_factory=threading.Lock, compare=False)

    @cached_property
    def _footer(self) -> pq.FileMetaData:
        return stored.footer(self.path, self.format)

    @cached_property
    def _tree(self) -> Footer:
        with self.path.open("rb") as file:
            return Footer.read(file, most_bytes=1 << 30)

    @cached_property
    def _flat(self) -> dict[str, int]:
        """The chunk of each flat column, whose statistics count its values."""
        leaves = map(self._footer.schema.column, range(self._footer.num_columns))
        return {leaf.path: index for index, leaf in enumerate(leaves) if leaf.path == leaf.name}

    @cached_property
    def schema(self) -> pa.Schema:
        with self._opened() as file:
            return file.schema_arrow

    def _opened(self) -> AbstractContextManager[pq.ParquetFile]:
        return stored.opened(
            self.path, self.format, metadata=self._footer, binary_type=pa.large_binary(), list_type=pa.LargeListType
        )

    @cached_property
    def _groups(self) -> dict[str, dict[int, pq.RowGroupMetaData]]:
        """For each data file, its row groups."""
        groups: dict[str, dict[int, pq.RowGroupMetaData]] = {}
        with self._opened():
            for index in range(self._footer.num_row_groups):
                group = self._footer.row_group(index)
                groups.setdefault(group.column(self._flat[FILE]).statistics.min, {})[index] = group
        return groups

    def rows_by_file(self) -> dict[str, int]:
        return {path: sum(group.num_rows for group in groups.values()) for path, groups in self._groups.items()}

    def value_bytes(self, data_file: str, columns: Sequence[str]) -> int:
        """What the new values of these columns take here, which is about what they will add to the table."""
        return sum(chunk.total_compressed_size for chunk in self._chunks(data_file, columns))

    def decoded_bytes(self, data_file: str, columns: Sequence[str]) -> int:
        """About the least that the new values of these columns take in memory."""
        return sum(chunk.total_uncompressed_size for chunk in self._chunks(data_file, columns))

    def _chunks(self, data_file: str, columns: Sequence[str]) -> Iterator[pq.ColumnChunkMetaData]:
        prefixes = tuple(f"{name}." for name in columns)
        paths = (self._footer.schema.column(leaf).path for leaf in range(self._footer.num_columns))
        leaves = [leaf for leaf, path in enumerate(paths) if f"{path}.".startswith(prefixes)]
        return (group.column(leaf) for group in self._groups.get(data_file, {}).values() for leaf in leaves)

    def count(self, name: str) -> int:
        """Count the values of a column that are not NULL."""
        return sum(self._counts(name, self._groups))

    def _counts(self, name: str, paths: Iterable[str]) -> Iterator[int]:
        """A row group at a time, since a nested column has to be read."""
        if name not in self.schema.names:
            return
        groups = {index: group for path in paths for index, group in self._groups.get(path, {}).items()}
        with self._opened() as file:
            for index, group in groups.items():
                if name in self._flat:
                    yield group.column(self._flat[name]).statistics.num_values
                else:
                    yield group.num_rows - file.read_row_group(index, [name], use_threads=False)[0].null_count

    def changed_columns(self, data_file: str, columns: Sequence[str]) -> list[str]:
        return [name for name in columns if any(any(self._counts(side + name, [data_file])) for side in ("", EXISTING))]

    def row_groups(self, data_file: str) -> list[int]:
        return list(self._groups.get(data_file, ()))

    def changes(self, data_file: str, types: Mapping[str, pa.DataType]) -> Iterator[pa.Table]:
        """The changes to one data file by ascending position: these columns in these types, and what they hold.

        A file without changes gives one empty table.
        """
        return self.changes_in(self.row_groups(data_file), types)

    def changes_in(self, row_groups: Sequence[int], types: Mapping[str, pa.DataType]) -> Iterator[pa.Table]:
        existing = {EXISTING + name: kind for name, kind in types.items() if EXISTING + name in self.schema.names}
        wanted = {**types, **existing}
        if not row_groups:
            yield pa.schema({POSITION: pa.int64(), **wanted}).empty_table()
        with self._opened() as file:
            for index in row_groups:
                read = file.read_row_group(index, [POSITION, *wanted], use_threads=False)
                cells = {n: conform(single(read[n]), read[n].type, kind, self.defaults) for n, kind in wanted.items()}
                yield pa.table({POSITION: read[POSITION], **cells})

    def positions(self, data_file: str) -> BitMap:
        return BitMap().union(*(from_indices(t[POSITION].to_numpy()) for t in self.changes(data_file, {})))

    def extract(self, data_files: Sequence[str], out: IO[bytes], kind: Format = FILL_FORMAT) -> None:
        """Copy the row groups of these data files, undecoded, into a file of their own."""
        with self._mutex:
            tree = self._tree
        with self.path.open("rb") as file:
            writer = splice.Writer(out, tree, tree.columns, metadata=stored.stamp(kind))
            for index in (index for data_file in data_files for index in self._groups.get(data_file, ())):
                writer.add_group([splice.Part(file, tree, index, column) for column in tree.columns])
            writer.close()
