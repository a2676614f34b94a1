"""The column chunks of a stored file as pyarrow finds them, with none of the code that copied them."""

from collections.abc import Collection
from dataclasses import dataclass, field

import xxhash

from fill_assets.iceberg.projection import every_id
from fill_assets.iceberg.rows import StoredFile, chunk_span
from fill_assets.iceberg.store import hash_of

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
