"""A Parquet footer, as far as copying chunks needs it understood. The numbers are those of parquet.thrift."""

import io
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import IO, Any, ClassVar

from thrift.Thrift import TType

from fill_assets.parquet.compact import NotUnderstood, Struct, decode, encode

MAGIC = b"PAR1"
MOST_BYTES = 16 << 20
_STRUCTS = TType.LIST, TType.STRUCT


class File:
    VERSION, SCHEMA, ROWS, GROUPS, METADATA, CREATED_BY, ORDERS = FIELDS = range(1, 8)
    TYPES: ClassVar = {
        SCHEMA: _STRUCTS,
        GROUPS: _STRUCTS,
        METADATA: _STRUCTS,
        ORDERS: _STRUCTS,
        CREATED_BY: TType.STRING,
    }


class Element:
    TYPE, REPETITION, NAME, CHILDREN, FIELD_ID = 1, 3, 4, 5, 9
    REPEATED = 2


class RowGroup:
    CHUNKS, PLAIN_BYTES, ROWS, SORTING, OFFSET, BYTES, ORDINAL = FIELDS = range(1, 8)
    TYPES: ClassVar = {CHUNKS: _STRUCTS, ROWS: TType.I64}


class ColumnChunk:
    """Its other fields name another file, locate page indexes, or are for encryption."""

    OFFSET, DATA = 2, 3
    FIELDS = range(2, 8)


class Data:
    PATH, PLAIN_BYTES, BYTES, FIRST_PAGE, DICTIONARY = 3, 6, 7, 9, 11
    LEFT_BEHIND = (10, 14, 15)
    """They locate an index page and a bloom filter."""
    FIELDS = range(1, 18)
    TYPES: ClassVar = {
        PATH: (TType.LIST, TType.STRING),
        **dict.fromkeys((PLAIN_BYTES, BYTES, FIRST_PAGE, DICTIONARY), TType.I64),
    }


@dataclass(frozen=True)
class Column:
    """A top-level column."""

    elements: list[Struct]
    """Its part of the schema, depth first."""
    leaves: range
    """The numbers of its chunks in a row group."""
    orders: list[Struct] | None

    @property
    def name(self) -> bytes:
        return bytes(self.elements[0][Element.NAME][1])

    def named(self, name: str) -> "Column":
        return replace(
            self, elements=[self.elements[0] | {Element.NAME: (TType.STRING, name.encode())}, *self.elements[1:]]
        )


@dataclass(frozen=True)
class Footer:
    tree: Struct
    columns: list[Column]

    @classmethod
    def read(cls, file: IO[bytes], most_bytes: int = MOST_BYTES) -> "Footer":
        size = file.seek(0, io.SEEK_END)
        file.seek(max(0, size - 8))
        tail = file.read(8)
        length = int.from_bytes(tail[:4], "little")
        if tail[4:] != MAGIC:
            raise NotUnderstood("it is encrypted" if tail[4:] == b"PARE" else "it does not end as Parquet does")
        if length > min(most_bytes, size - 12):
            raise NotUnderstood(f"its footer states {length:,} bytes, which is too long")
        file.seek(size - 8 - length)
        tree = decode(file.read(length))
        try:
            footer = cls(tree, _columns(tree))
            footer._check(size - 8 - length)
        except (KeyError, IndexError, TypeError, AttributeError):
            raise NotUnderstood("its footer lacks a field that Parquet requires") from None
        return footer

    @property
    def groups(self) -> list[Struct]:
        return members(self.tree, File.GROUPS)

    def chunk(self, group: int, leaf: int) -> Struct:
        data: Struct = members(self.groups[group], RowGroup.CHUNKS)[leaf][ColumnChunk.DATA][1]
        return data

    def _check(self, end: int) -> None:
        """A field that we do not know may hold an offset, which a copy would leave stale."""
        _require_known(self.tree, File.FIELDS)
        _require_types(self.tree, File.TYPES)
        for pair in members(self.tree, File.METADATA) if File.METADATA in self.tree else ():
            _require_types({1: pair[1]}, {1: TType.STRING})
        writer = self.tree.get(File.CREATED_BY, (0, b""))[1]
        if (old := re.match(rb"parquet-mr(?: version (\d+)\.(\d+)\.(\d+)|$)", writer)) and (
            tuple(map(int, old.groups(b"0"))) < (1, 2, 9)
        ):
            raise NotUnderstood("its writer misstates the size of a chunk")
        spans = []
        for group in self.groups:
            _require_known(group, RowGroup.FIELDS)
            _require_types(group, RowGroup.TYPES)
            chunks = members(group, RowGroup.CHUNKS)
            if len(chunks) != self.columns[-1].leaves.stop or group[RowGroup.ROWS][1] <= 0:
                raise NotUnderstood("a row group is empty, or does not fit the schema")
            for chunk in chunks:
                _require_known(chunk, ColumnChunk.FIELDS)
                _require_known(data := chunk[ColumnChunk.DATA][1], Data.FIELDS)
                _require_types(data, Data.TYPES)
                spans.append(span(data))
                if (
                    data[Data.FIRST_PAGE][1] not in spans[-1]
                    or data[Data.PLAIN_BYTES][1] < 0
                    or not members(data, Data.PATH)
                ):
                    raise NotUnderstood("a chunk does not hold its own pages")
        edges = [edge for each in sorted(spans, key=lambda each: each.start) for edge in (each.start, each.stop)]
        if (edges := [len(MAGIC), *edges, end]) != sorted(edges):
            raise NotUnderstood("its chunks overlap, or lie outside it")


def members(struct: Struct, number: int) -> list[Any]:
    found: list[Any] = struct[number][1][1]
    return found


def span(data: Struct) -> range:
    """The bytes of a chunk."""
    first, dictionary = data[Data.FIRST_PAGE][1], data.get(Data.DICTIONARY, (0, 0))[1]
    start = dictionary if dictionary > 0 else first
    return range(start, start + data[Data.BYTES][1])


def ending(tree: Struct) -> bytes:
    """What follows a file's last chunk."""
    content = encode(tree)
    return content + len(content).to_bytes(4, "little") + MAGIC


def _require_known(struct: Struct, numbers: range) -> None:
    if unknown := [number for number in struct if number not in numbers]:
        raise NotUnderstood(f"it is encrypted, or its footer has a field ({unknown[0]}) that may not be copied")


def _require_types(struct: Struct, types: Mapping[int, object]) -> None:
    for number, (kind, value) in struct.items():
        if number in types and types[number] != ((kind, value[0]) if kind == TType.LIST else kind):
            raise NotUnderstood("its footer has a field of another type than Parquet's")


def _columns(tree: Struct) -> list[Column]:
    elements, orders = members(tree, File.SCHEMA), members(tree, File.ORDERS) if File.ORDERS in tree else None
    columns, at, leaf = [], 1, 0
    for _ in range(elements[0][Element.CHILDREN][1]):
        start, first, open_elements = at, leaf, 1
        while open_elements > 0:
            children = elements[at].get(Element.CHILDREN, (0, 0))[1]
            if (
                children < 0
                or not (children or Element.TYPE in elements[at])
                or elements[at][Element.NAME][0] != TType.STRING
            ):
                raise NotUnderstood("its schema has an element that is neither a group nor a column")
            at += 1
            leaf += not children
            open_elements += children - 1
        columns.append(Column(elements[start:at], range(first, leaf), orders and orders[first:leaf]))
    if not columns or at != len(elements) or (orders is not None and len(orders) != leaf):
        raise NotUnderstood("its schema is not one tree")
    return columns
