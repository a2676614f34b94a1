"""A Parquet footer, as far as copying chunks needs it understood. The numbers are those of parquet.thrift."""

import io
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import IO, Any, ClassVar

import pyarrow as pa
import pyarrow.parquet as pq
from thrift.Thrift import TType

from fill_assets.parquet.compact import NotUnderstood, Struct, decode, encode

MAGIC = b"PAR1"
MOST_BYTES = 16 << 20
_STRUCTS = TType.LIST, TType.STRUCT


class File:
    VERSION, SCHEMA, ROWS, GROUPS, METADATA, CREATED_BY, ORDERS = FIELDS = range(1, 8)
    TYPES: ClassVar = {**dict.fromkeys((SCHEMA, GROUPS, METADATA, ORDERS), _STRUCTS), CREATED_BY: TType.STRING}


class Element:
    TYPE, REPETITION, NAME, CHILDREN, FIELD_ID, LOGICAL_TYPE = 1, 3, 4, 5, 9, 10
    REPEATED = 2


class Timestamp:
    IN_LOGICAL_TYPE = 8
    IS_UTC, UNIT = 1, 2
    NANOS = 3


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
        renamed = self.elements[0] | {Element.NAME: (TType.STRING, name.encode())}
        return replace(self, elements=[renamed, *self.elements[1:]])


@dataclass(frozen=True)
class Footer:
    tree: Struct
    columns: list[Column]

    @classmethod
    def read(cls, file: IO[bytes], most_bytes: int = MOST_BYTES) -> "Footer":
        tree, start = _read_tree(file, most_bytes)
        try:
            footer = cls(tree, _columns(tree))
            footer._check(start)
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
        parquet_mr = re.match(rb"parquet-mr(?: version (\d+)\.(\d+)\.(\d+)|$)", writer)
        if parquet_mr and tuple(map(int, parquet_mr.groups(b"0"))) < (1, 2, 9):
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
                has_first_page = data[Data.FIRST_PAGE][1] in spans[-1]
                if not has_first_page or data[Data.PLAIN_BYTES][1] < 0 or not members(data, Data.PATH):
                    raise NotUnderstood("a chunk does not hold its own pages")
        edges = [edge for each in sorted(spans, key=lambda each: each.start) for edge in (each.start, each.stop)]
        if (edges := [len(MAGIC), *edges, end]) != sorted(edges):
            raise NotUnderstood("its chunks overlap, or lie outside it")


def _read_tree(file: IO[bytes], most_bytes: int) -> tuple[Struct, int]:
    """The footer, and where it starts."""
    size = file.seek(0, io.SEEK_END)
    file.seek(max(0, size - 8))
    tail = file.read(8)
    length = int.from_bytes(tail[:4], "little")
    if tail[4:] != MAGIC:
        raise NotUnderstood("it is encrypted" if tail[4:] == b"PARE" else "it does not end as Parquet does")
    if length > min(most_bytes, size - 12):
        raise NotUnderstood(f"its footer states {length:,} bytes, which is too long")
    start = file.seek(size - 8 - length)
    return decode(file.read(length)), start


def ending_without_zones(file: IO[bytes]) -> bytes:
    """An ending for the same chunks, which says that their timestamps in nanoseconds have no time zone."""
    tree, _ = _read_tree(file, sys.maxsize)
    for element in members(tree, File.SCHEMA):
        _, logical_type = element.get(Element.LOGICAL_TYPE, (0, {}))
        _, timestamp = logical_type.get(Timestamp.IN_LOGICAL_TYPE, (0, {}))
        if timestamp and Timestamp.NANOS in timestamp[Timestamp.UNIT][1]:
            timestamp[Timestamp.IS_UTC] = (TType.BOOL, False)
    return ending(tree)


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
            is_group_or_column = children > 0 or (children == 0 and Element.TYPE in elements[at])
            if not is_group_or_column or elements[at][Element.NAME][0] != TType.STRING:
                raise NotUnderstood("its schema has an element that is neither a group nor a column")
            at += 1
            leaf += not children
            open_elements += children - 1
        columns.append(Column(elements[start:at], range(first, leaf), orders and orders[first:leaf]))
    if not columns or at != len(elements) or (orders is not None and len(orders) != leaf):
        raise NotUnderstood("its schema is not one tree")
    return columns


def numbered_schema(footer: Footer) -> pa.Schema:
    """The schema as pyarrow reads it, with the place of each field's element in the footer as its field id.

    Lists have had several layouts, so this leaves it to pyarrow to say which element stands for which field.
    """
    elements = [_with_id(element, place) for place, element in enumerate(members(footer.tree, File.SCHEMA))]
    tree = {File.VERSION: (TType.I32, 1), File.ROWS: (TType.I64, 0), File.GROUPS: (TType.LIST, (TType.STRUCT, []))}
    return pq.read_schema(pa.BufferReader(MAGIC + ending(tree | {File.SCHEMA: (TType.LIST, (TType.STRUCT, elements))})))


def identified(footer: Footer, index: int, ids: list[tuple[int | None, int | None]]) -> Column:
    """A column, with `ids` giving the place and the field id of each of its fields."""
    by_place = {place: field_id for place, field_id in ids if place is not None and field_id is not None}
    schema = members(footer.tree, File.SCHEMA)
    repetitions = (schema[place].get(Element.REPETITION, (0, 0))[1] for place in by_place)
    if len(by_place) != len(ids) or Element.REPEATED in repetitions:
        raise NotUnderstood("it has no field ids, and a list in an old layout or a nested field that the table lacks")
    first = 1 + sum(len(column.elements) for column in footer.columns[:index])
    numbered = enumerate(footer.columns[index].elements, first)
    elements = [_with_id(element, by_place[place]) if place in by_place else element for place, element in numbered]
    return replace(footer.columns[index], elements=elements)


def _with_id(element: Struct, field_id: int) -> Struct:
    return element | {Element.FIELD_ID: (TType.I32, field_id)}
