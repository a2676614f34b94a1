"""Makes one chunk's part. It runs in a worker, which needs the archive but not the work directory."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from fill_assets.comments.read.chunks import PART, Chunk, DamagedPart, UnreadableKey, read_part
from fill_assets.comments.record.columns import ATTACHMENTS
from fill_assets.comments.record.copy import GIVEN_ATTACHMENTS, PART_SCHEMA, Unreadable, shaped, to_copy, to_table
from fill_assets.parquet import stored

if TYPE_CHECKING:
    from resources.archive import Archive

_HELD_AS_OBJECTS = 2_000
"""Copies are turned into columns this many at a time, while they are still in the processor's cache."""


@dataclass(frozen=True)
class Order:
    """What a worker needs for one part: the keys to GET, and what other shapes' parts know of the rest."""

    shape: str
    keys: list[str]
    known: pa.Table
    known_unreadable: list[UnreadableKey]


@dataclass(frozen=True)
class Made:
    part: bytes
    unreadable: list[UnreadableKey]
    fetched: int


def order_for(chunk: Chunk, other_shapes: list[Chunk]) -> Order:
    keys = dict.fromkeys(chunk.keys())
    known, unreadable = [PART_SCHEMA.empty_table()], []
    for other in other_shapes:
        if keys and other.first_key <= chunk.last_key and chunk.first_key <= other.last_key and other.part.exists():
            try:
                part = read_part(other.part)
            except DamagedPart:
                continue
            known.append(part.filter(pc.is_in(part["key"], pa.array(keys, pa.string()))))
            refused = [entry for entry in other.unreadable() if entry.key in keys]
            unreadable += refused
            for key in (*known[-1]["key"].to_pylist(), *(entry.key for entry in refused)):
                del keys[key]
    return Order(chunk.shape, list(keys), pa.concat_tables(known), unreadable)


def make_part(archive: "Archive", order: Order) -> Made:
    unreadable = list(order.known_unreadable)
    tables = [_reshaped(order.known, order.shape, unreadable)]
    copies: list[tuple[Any, ...]] = []

    def refuse(key: str, reason: str) -> None:
        unreadable.append(UnreadableKey(key, reason))

    def keep(key: str, etag: str, body: bytes) -> None:
        try:
            copies.append(to_copy(key, etag, body, order.shape))
        except Unreadable as reason:
            refuse(key, str(reason))
        if len(copies) == _HELD_AS_OBJECTS:
            tables.append(to_table(copies))
            copies.clear()

    if order.keys:
        archive.fetch(order.keys, keep, refuse)
    out = pa.BufferOutputStream()
    stored.write(out, pa.concat_tables([*tables, to_table(copies)]).sort_by("key"), PART)
    return Made(out.getvalue().to_pybytes(), sorted(unreadable, key=lambda entry: entry.key), len(order.keys))


def _reshaped(known: pa.Table, shape: str, unreadable: list[UnreadableKey]) -> pa.Table:
    lists, kept = [], []
    for index, given in enumerate(known[GIVEN_ATTACHMENTS].to_pylist()):
        try:
            lists.append(given and shaped(msgspec.json.decode(given), shape))
            kept.append(index)
        except Unreadable as reason:
            unreadable.append(UnreadableKey(known["key"][index].as_py(), str(reason)))
    rows = known if len(kept) == known.num_rows else known.take(pa.array(kept, pa.int64()))
    return rows.set_column(PART_SCHEMA.get_field_index(ATTACHMENTS), ATTACHMENTS, pa.array(lists, pa.string()))
