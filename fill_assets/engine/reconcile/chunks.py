"""The column chunks of a stored file as pyarrow finds them, with none of the code that copied them."""

import random
from bisect import bisect_right
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field

import xxhash

from fill_assets.executor import in_order, threads
from fill_assets.iceberg.file_index import READERS
from fill_assets.iceberg.projection import every_id
from fill_assets.iceberg.rows import StoredFile, chunk_span
from fill_assets.iceberg.store import hash_of
from fill_assets.parquet.footer import MAGIC

Place = tuple[int, int]
"""A top-level field id, and the number of a row group."""


@dataclass(frozen=True)
class Chunks:
    """One column of one row group."""

    hashes: list[str]
    description: list[object]
    """Types, field ids, codecs, counts and statistics."""
    spans: list[range] = field(default_factory=list, compare=False)


def chunks_of(file: StoredFile, places: Collection[Place], hashed: bool = True) -> dict[Place, Chunks]:
    file.cache.fetch([range(file.cache.size)] if hashed else [])
    found = {}
    with file.cache.path.open("rb", buffering=0) as content:
        for field_id, group in places:
            if (index := file.places.get(field_id)) is None or group >= len(file.groups):
                continue
            hashes, spans = [], []
            description = list[object](every_id(file.schema.field(index)))
            for leaf in file.leaves[index]:
                chunk = file.groups[group].column(leaf)
                kind = file.footer.schema.column(leaf)
                span = chunk_span(chunk)
                content.seek(span.start)
                hashes.append(hash_of(content, len(span)) if hashed else str(len(span)))
                spans.append(span)
                stats = chunk.statistics
                description += [
                    (kind.physical_type, str(kind.logical_type), kind.length),
                    (kind.max_definition_level, kind.max_repetition_level),
                    (chunk.compression, chunk.num_values, chunk.data_page_offset - span.start),
                    stats and (stats.null_count, stats.has_min_max and repr((stats.min_raw, stats.max_raw))),
                ]
            found[field_id, group] = Chunks(hashes, description, spans)
    return found


def copied_hash(chunks: dict[Place, Chunks], encoded: Collection[int]) -> str:
    """One hash for the columns that were copied whole."""
    kept = [(place, chunks[place].hashes) for place in sorted(chunks) if place[0] not in encoded]
    return xxhash.xxh3_128_hexdigest(" ".join(f"{p[0]} {p[1]} {' '.join(hashes)}" for p, hashes in kept).encode())


_PROBE_BYTES, _COMPARED_AT_ONCE = 1 << 10, 4 << 20


def differing_in_store(
    original: StoredFile, new: StoredFile, places: Collection[Place], trusted: Sequence[range]
) -> list[Place]:
    """The store is trusted for the inside of the parts that it copied.

    Both ends of each, and a place between them, show that it is the right range. All other bytes are compared.
    """
    was, now = (chunks_of(file, places, hashed=False) for file in (original, new))
    if altered := [place for place in places if place not in now or now[place] != was.get(place)]:
        return altered
    unread = [gap for part in trusted for gap in _between_the_probes(part)]
    windows = [
        (place, window, old.start - span.start)
        for place in places
        for old, span in zip(was[place].spans, now[place].spans, strict=True)
        for window in _outside(span, unread)
    ]

    def differs(compared: tuple[Place, range, int]) -> bool:
        _, window, shift = compared
        return new.cache.read(window) != original.cache.read(range(window.start + shift, window.stop + shift))

    if new.cache.read(range(len(MAGIC))) != MAGIC:
        return list(places)
    with threads(READERS) as pool:
        return [place for (place, *_), wrong in zip(windows, in_order(differs, windows, pool), strict=True) if wrong]


def _between_the_probes(part: range) -> list[range]:
    if len(inside := part[_PROBE_BYTES:-_PROBE_BYTES]) <= _PROBE_BYTES:
        return []
    probe = random.randrange(len(inside) - _PROBE_BYTES)
    return [inside[:probe], inside[probe + _PROBE_BYTES :]]


def _outside(span: range, gaps: Sequence[range]) -> Iterator[range]:
    """What is left of a span without the gaps, which ascend, in pieces that can be held."""
    start, index = span.start, bisect_right(gaps, span.start, key=lambda gap: gap.stop)
    while start < span.stop:
        gap = gaps[index] if index < len(gaps) else range(span.stop, span.stop)
        stop = min(span.stop, gap.start)
        yield from (range(at, min(at + _COMPARED_AT_ONCE, stop)) for at in range(start, stop, _COMPARED_AT_ONCE))
        start, index = max(start, gap.stop), index + 1
