"""Proves from storage that the copied chunks of a new file are its original's, both located by pyarrow."""

import random
from bisect import bisect_right
from collections.abc import Collection, Iterator, Sequence

from fill_assets.engine.reconcile.chunks import Place, chunks_of
from fill_assets.executor import in_order, threads
from fill_assets.iceberg.file_index import READERS
from fill_assets.iceberg.rows import StoredFile
from fill_assets.parquet.footer import MAGIC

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
