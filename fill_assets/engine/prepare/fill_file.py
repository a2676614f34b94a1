"""fill.parquet: rows in table order, in row groups that never span two data files."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from pyroaring import BitMap

from fill_assets.engine.prepare.receipt import FILL_FORMAT
from resources.catalog.positions import from_indices
from resources.parquet import stored

FILE, POSITION, HELD = "_file", "_pos", "_held_attachments_json"
ROW_GROUP_ROWS = 1 << 15


@dataclass(frozen=True)
class FillFile:
    path: Path

    @cached_property
    def _footer(self) -> pq.FileMetaData:
        return stored.footer(self.path, FILL_FORMAT)

    def _opened(self) -> AbstractContextManager[pq.ParquetFile]:
        return stored.opened(self.path, FILL_FORMAT, metadata=self._footer)

    @cached_property
    def _groups(self) -> dict[str, dict[int, int]]:
        """For each data file, its row groups and their sizes."""
        groups: dict[str, dict[int, int]] = {}
        with self._opened() as file:
            column = file.schema_arrow.get_field_index(FILE)
            for index in range(file.num_row_groups):
                group = file.metadata.row_group(index)
                groups.setdefault(group.column(column).statistics.min, {})[index] = group.num_rows
        return groups

    def rows_by_file(self) -> dict[str, int]:
        return {path: sum(groups.values()) for path, groups in self._groups.items()}

    def census(self, columns: Sequence[str]) -> tuple[int, dict[str, int]]:
        """The number of rows, and of values in each column."""
        with self._opened() as file:
            groups = [file.metadata.row_group(index) for index in range(file.num_row_groups)]
            places = {name: file.schema_arrow.get_field_index(name) for name in columns}
            values = {
                name: sum(g.column(place).statistics.num_values for g in groups) for name, place in places.items()
            }
            return file.metadata.num_rows, values

    def changes(self, data_file: str, columns: list[str] | None = None) -> Iterator[pa.Table]:
        """The planned changes to one data file, by ascending position."""
        with self._opened() as file:
            columns = columns or [name for name in file.schema_arrow.names if name != FILE]
            for index in self._groups.get(data_file, ()):
                yield file.read_row_group(index, columns, use_threads=False)

    def positions(self, data_file: str) -> BitMap:
        return BitMap().union(*(from_indices(t[POSITION].to_numpy()) for t in self.changes(data_file, [POSITION])))

    def extract(self, data_files: Sequence[str]) -> bytes:
        """A fill file of these data files alone, for a worker that cannot see this one."""
        out = pa.BufferOutputStream()
        with self._opened() as file, stored.writer(out, file.schema_arrow, FILL_FORMAT) as writer:
            for data_file in data_files:
                for index in self._groups[data_file]:
                    writer.write_table(file.read_row_group(index))
        return bytes(out.getvalue())


def by_file(rows: pa.Table) -> Iterator[pa.Table]:
    """Split rows that are in table order wherever the data file changes."""
    start = 0
    for run in rows[FILE].value_counts().field("counts").to_pylist():
        yield rows.slice(start, run)
        start += run
