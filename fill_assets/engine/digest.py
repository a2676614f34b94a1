"""Row digests. They are stored, so their definition is part of the pre-image format.

A row's digest is the sum, modulo 2**64, of a hash of each non-NULL cell, seeded with the cell's field id:
XXH3-64 for text and bytes, and SplitMix64 for numbers.
NULL adds nothing, so it differs from "" and a column added later changes no digest until it is filled.
As a sum, the digest that a row must have after a fill follows from the plan alone, without applying it.
"""

import functools
import hashlib
import json
from collections.abc import Callable, Iterable, Sequence

import numpy as np
import numpy.typing as npt
import polars as pl
import polars_hash
import pyarrow as pa

from fill_assets.iceberg.projection import children, field_id, parts, plain

Digests = npt.NDArray[np.uint64]
MODULUS = 2**64
_GOLDEN = 0x9E3779B97F4A7C15
_BLOCK = 1 << 15


def digest_cells(cells: Iterable[tuple[int, pa.Array]], rows: int) -> Digests:
    """Digest `rows` rows, given as columns each with its field id."""
    total = np.zeros(rows, np.uint64)
    for seed, values in cells:
        if values.null_count == rows:
            continue
        if pa.types.is_dictionary(values.type):
            hashes = np.append(_hashes(values.dictionary, seed), np.uint64(0))
            total += hashes[values.indices.fill_null(len(values.dictionary)).to_numpy()]
        else:
            total += _hashes(values, seed)
    return total


def _hashes(values: pa.Array, seed: int) -> Digests:
    if pa.types.is_nested(values.type):
        return np.asarray(_mixed(_members(values) + np.uint64(seed + 1)) * np.asarray(values.is_valid()))
    if (bits := _bits(values)) is not None:
        hashes = _mixed(_mixed(bits) + np.uint64(_GOLDEN * (seed + 1) % MODULUS))
        return np.asarray(hashes * np.asarray(values.is_valid())) if values.null_count else hashes
    cells = pl.Series("cell", _hashable(values)).to_frame()
    return cells.select(_xxh3(seed)).to_series().to_numpy()


def _bits(values: pa.Array) -> Digests | None:
    """A number, a truth value or a time as 64 bits that survive type promotion."""
    kind = values.type
    if pa.types.is_floating(kind):
        values = values.cast(pa.float64()).view(pa.int64())
    elif pa.types.is_temporal(kind):
        values = values.view(pa.int32() if kind.bit_width == 32 else pa.int64())
    elif not (pa.types.is_integer(kind) or pa.types.is_boolean(kind)):
        return None
    whole = values if values.type == pa.int64() else values.cast(pa.int64())
    return np.asarray(whole.fill_null(0) if whole.null_count else whole).view(np.uint64)


def _members(values: pa.Array) -> Digests:
    """A struct is a row of its fields. A list or a map is the sum of its members, each mixed with its place."""
    seeds = [field_id(child) or 0 for child in children(values.type)]
    if pa.types.is_struct(values.type):
        return digest_cells(zip(seeds, values.flatten(), strict=True), len(values))
    return _summed(values, lambda inner: digest_cells(zip(seeds, inner, strict=True), len(inner[0])))


def _summed(values: pa.Array, digest: Callable[[list[pa.Array]], Digests]) -> Digests:
    """Long lists of numbers are taken a few at a time, so that the many passes over them stay in the CPU's cache."""
    starts, inner = parts(values)
    offsets, total = starts.to_numpy(), np.zeros(len(values), np.uint64)
    filled = np.flatnonzero(lengths := np.diff(offsets))
    places = _mixed(np.arange(1, lengths.max(initial=0) + 1, dtype=np.uint64))
    step = _BLOCK if all(pa.types.is_primitive(cells.type) for cells in inner) else 16 * _BLOCK
    for rows in np.split(filled, np.flatnonzero(np.diff(offsets[filled] // step)) + 1) if len(filled) else ():
        begins, sizes = offsets[rows], lengths[rows]
        members = digest([cells[begins[0] : begins[-1] + sizes[-1]] for cells in inner])
        begins -= begins[0]
        if (sizes == sizes[0]).all():
            members += np.tile(places[: sizes[0]], len(rows))
        else:
            members += places[np.arange(len(members)) - np.repeat(begins, sizes)]
        total[rows] = np.add.reduceat(_mixed(members), begins)
    return total


@functools.cache
def _xxh3(seed: int) -> pl.Expr:
    return polars_hash.col("cell").nchash.xxh3_64(seed=seed).fill_null(0)


def digest_rows(batch: pa.RecordBatch) -> Digests:
    """Digest rows in a table's schema, whose fields carry their ids."""
    seeds = (field_id(field) or 0 for field in batch.schema)
    return digest_cells(zip(seeds, batch.columns, strict=True), batch.num_rows)


def fingerprint(digests: Digests) -> int:
    """One number for a multiset of rows. Mixing keeps a cell that moved between rows from cancelling."""
    return int(_mixed(digests).sum(dtype=np.uint64))


def plain_sum(digests: Digests) -> int:
    """Unlike a fingerprint, what this gains when cells change follows from those cells alone."""
    return int(digests.sum(dtype=np.uint64))


def _mixed(digests: Digests) -> Digests:
    """SplitMix64's finalizer."""
    mixed = digests >> np.uint64(30)
    mixed ^= digests
    mixed *= np.uint64(0xBF58476D1CE4E5B9)
    mixed ^= mixed >> np.uint64(27)
    mixed *= np.uint64(0x94D049BB133111EB)
    mixed ^= mixed >> np.uint64(31)
    return mixed


def placed(digests: Digests) -> Digests:
    """Digests that also depend on where each row stands."""
    return digests + _mixed(np.arange(1, len(digests) + 1, dtype=np.uint64))


def digest_together(columns: Sequence[pa.Array], rows: int, seed: int = 0) -> Digests:
    """A digest of several cells that is not a sum, for matching rows in memory."""
    total = np.full(rows, seed, np.uint64)
    for values in columns:
        total = _mixed(total + digest_cells([(seed, values)], rows) + np.uint64(1))
    return total


def wide_digests(columns: Sequence[pa.Array], respell: Callable[[pa.Array], pa.Array] = lambda cells: cells) -> Digests:
    """128 bits a row, in two halves, by which a function's results are stored. Fields count by place, not by id.

    `respell` is first applied to the cells, at every depth.
    """

    def of_cells(given: pa.Array, seed: int) -> Digests:
        values = respell(given)
        if not pa.types.is_nested(values.type):
            return digest_cells([(seed, values)], len(values))
        inner = functools.partial(chained, seed=seed)
        members = inner(values.flatten()) if pa.types.is_struct(values.type) else _summed(values, inner)
        return np.asarray(_mixed(members + np.uint64(seed)) * np.asarray(values.is_valid()))

    def chained(cells: Sequence[pa.Array], seed: int) -> Digests:
        total = np.full(len(cells[0]), seed, np.uint64)
        for values in cells:
            total = _mixed(total + of_cells(values, seed) + np.uint64(1))
        return total

    return np.stack([chained(columns, seed) for seed in (1, 2)], axis=1)


def joined(pieces: Iterable[Digests]) -> Digests:
    return np.concatenate([np.empty(0, np.uint64), *pieces])


def partners(left: Digests, right: Digests) -> npt.NDArray[np.int64]:
    """For each of `left`, the index of an equal element of `right`, or -1. Equal elements are matched by count."""
    left_order, right_order = np.argsort(left, kind="stable"), np.argsort(right, kind="stable")
    ordered, others = left[left_order], right[right_order]
    place = np.searchsorted(others, ordered) + np.arange(len(ordered)) - np.searchsorted(ordered, ordered)
    found = place < np.searchsorted(others, ordered, side="right")
    result = np.full(len(left), -1)
    result[left_order[found]] = right_order[place[found]]
    return result


def _hashable(values: pa.Array) -> pa.Array:
    """A cell's bytes: text and binary as they are, and a decimal in a spelling that survives type promotion."""
    kind = values.type
    if pa.types.is_large_string(kind) or pa.types.is_string(kind) or pa.types.is_large_binary(kind):
        return values
    return plain(values).cast(pa.large_string() if pa.types.is_decimal(kind) else pa.large_binary())


def json_digest(parts: object, length: int = 32) -> str:
    """The first hex digits of the SHA-256 of a value as JSON, which identify a request or a checkpoint."""
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:length]
