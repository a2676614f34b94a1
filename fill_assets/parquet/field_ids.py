"""Gives field ids to the columns of a file that has none. No I/O."""

from collections.abc import Iterator
from dataclasses import replace

import pyarrow as pa
import pyarrow.parquet as pq
from thrift.Thrift import TType

from fill_assets.parquet.compact import NotUnderstood, Struct
from fill_assets.parquet.footer import MAGIC, Column, Element, File, Footer, ending, members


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
    if len(by_place) != len(ids) or any(
        schema[p].get(Element.REPETITION, (0, 0))[1] == Element.REPEATED for p in by_place
    ):
        raise NotUnderstood("it has no field ids, and a list in an old layout or a nested field that the table lacks")
    first = 1 + sum(len(column.elements) for column in footer.columns[:index])

    def elements() -> Iterator[Struct]:
        for place, element in enumerate(footer.columns[index].elements, first):
            yield _with_id(element, by_place[place]) if place in by_place else element

    return replace(footer.columns[index], elements=list(elements()))


def _with_id(element: Struct, field_id: int) -> Struct:
    return element | {Element.FIELD_ID: (TType.I32, field_id)}
