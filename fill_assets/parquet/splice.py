"""Writes a Parquet file out of other files' column chunks, byte for byte, under a footer merged from theirs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import IO

from thrift.Thrift import TType

from fill_assets.parquet import footer
from fill_assets.parquet.compact import NotUnderstood, Struct
from fill_assets.parquet.footer import Column, ColumnChunk, Data, Element, File, Footer, RowGroup, members
from fill_assets.parquet.segments import Segments

_BUFFER_BYTES = 1 << 20
_DESCRIBE_THE_COLUMNS = {
    b"ARROW:schema",
    b"iceberg.schema",
    b"pandas",
    b"avro.schema",
    b"parquet.avro.schema",
    b"org.apache.spark.sql.parquet.row.metadata",
}
"""These metadata keys of a footer would be false of the new file."""


@dataclass(frozen=True)
class Part:
    """One column of one row group of a file."""

    file: IO[bytes]
    footer: Footer
    group: int
    column: Column


class Writer:
    """Joins column chunks into a file, without their page indexes, bloom filters and sort orders.

    The writer's name stays that of `like`, since readers choose their workarounds by it.
    """

    def __init__(
        self,
        out: IO[bytes],
        like: Footer,
        columns: Sequence[Column],
        metadata: Mapping[str, str] = {},
        keeps: bool = False,
    ) -> None:
        """If it `keeps` the bytes of `like`'s file, only the others go to `out`, and `segments` is the new file."""
        self._out = out
        self._like = like
        self._columns = columns
        self._metadata = metadata
        self._keeps = keeps
        self._groups: list[Struct] = []
        self.segments = Segments()
        if keeps:
            self.segments.add(True, range(len(footer.MAGIC)))
        else:
            self._write(footer.MAGIC)

    def _write(self, content: bytes) -> None:
        start = self._out.tell()
        self.segments.add(False, range(start, start + self._out.write(content)))

    def add_group(self, parts: Sequence[Part]) -> None:
        """One part for each column, in order."""
        rows = {part.footer.groups[part.group][RowGroup.ROWS][1] for part in parts}
        if len(rows) != 1:
            raise NotUnderstood("the parts of a row group differ in length")
        start = self.segments.size
        chunks = [
            self._copy(part, leaf, column.name)
            for part, column in zip(parts, self._columns, strict=True)
            for leaf in part.column.leaves
        ]
        wrapped = [{ColumnChunk.OFFSET: (TType.I64, 0), ColumnChunk.DATA: (TType.STRUCT, chunk)} for chunk in chunks]
        group: Struct = {
            RowGroup.CHUNKS: _list(wrapped),
            RowGroup.PLAIN_BYTES: (TType.I64, sum(chunk[Data.PLAIN_BYTES][1] for chunk in chunks)),
            RowGroup.ROWS: (TType.I64, rows.pop()),
            RowGroup.OFFSET: (TType.I64, start),
            RowGroup.BYTES: (TType.I64, self.segments.size - start),
        }
        self._groups.append(group)

    def close(self) -> None:
        like, columns = self._like.tree, self._columns
        root = members(like, File.SCHEMA)[0] | {Element.CHILDREN: (TType.I32, len(columns))}
        dropped = _DESCRIBE_THE_COLUMNS | set(map(str.encode, self._metadata))
        inherited = members(like, File.METADATA) if File.METADATA in like else ()
        metadata = [pair for pair in inherited if pair[1][1] not in dropped]
        metadata += [{1: (TType.STRING, k.encode()), 2: (TType.STRING, v.encode())} for k, v in self._metadata.items()]
        tree: Struct = {
            **{number: like[number] for number in (File.VERSION, File.CREATED_BY) if number in like},
            File.SCHEMA: _list([root, *(element for column in columns for element in column.elements)]),
            File.ROWS: (TType.I64, sum(group[RowGroup.ROWS][1] for group in self._groups)),
            File.GROUPS: _list(self._groups),
            File.METADATA: _list(metadata),
        }
        if all(column.orders for column in columns):  # Without them, readers trust fewer statistics.
            tree[File.ORDERS] = _list([order for column in columns for order in column.orders or ()])
        self._write(footer.ending(tree))

    def _copy(self, part: Part, leaf: int, name: bytes) -> Struct:
        data = {n: field for n, field in part.footer.chunk(part.group, leaf).items() if n not in Data.LEFT_BEHIND}
        stored = footer.span(data)
        for number in (Data.FIRST_PAGE, Data.DICTIONARY):
            if (offset := data.pop(number, (0, 0))[1]) > 0:
                data[number] = TType.I64, offset + self.segments.size - stored.start
        data[Data.PATH] = _list([name, *members(data, Data.PATH)[1:]], TType.STRING)
        if self._keeps and part.footer is self._like:
            self.segments.add(True, stored)
            return data
        part.file.seek(stored.start)
        for start in stored[::_BUFFER_BYTES]:
            if len(content := part.file.read(size := min(_BUFFER_BYTES, stored.stop - start))) != size:
                raise OSError("A chunk could not be copied whole")
            self._write(content)
        return data


def _list(items: Sequence[object], of: int = TType.STRUCT) -> tuple[int, object]:
    return TType.LIST, (of, items)
