"""Row digests. They are stored, so their definition is part of the pre-image format.

A row's digest is the sum, modulo 2**64, of a hash of each non-NULL cell, seeded with the cell's field id:
XXH3-64 for text and bytes, and SplitMix64 for numbers.
NULL adds nothing, so it differs from "" and a column added later changes no digest until it is filled.
As a sum, the digest that a row must have after a fill follows from the plan alone, without applying it.
"""

import functools
from collections.abc import Iterable, Sequence

import numpy as np
import numpy.typing as npt
import polars as pl
import polars_hash
import pyarrow as pa

from fill_assets.lake.catalog.projection import children, field_id, parts, plain

Digests = npt.NDArray[np.uint64]
MODULUS = 2**64
_GOLDEN = 0x9E3779B97F4A7C15
DEFINITION = 2
"""Stored beside the digests. journal/older has the first."""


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
        return np.asarray(
            _mixed(_mixed(bits) + np.uint64(_GOLDEN * (seed + 1) % MODULUS)) * np.asarray(values.is_valid())
        )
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
    return np.asarray(values.cast(pa.int64()).fill_null(0)).view(np.uint64)


def _members(values: pa.Array) -> Digests:
    """A struct is a row of its fields. A list or a map is the sum of its members, each mixed with its place."""
    seeds = [field_id(child) or 0 for child in children(values.type)]
    if pa.types.is_struct(values.type):
        return digest_cells(zip(seeds, values.flatten(), strict=True), len(values))
    starts, inner = parts(values)
    offsets, count = starts.to_numpy(), len(inner[0])
    places = (np.arange(count) - np.repeat(offsets[:-1], np.diff(offsets)) + 1).astype(np.uint64)
    members = _mixed(digest_cells(zip(seeds, inner, strict=True), count) + _mixed(places))
    return np.asarray(np.diff(np.append(np.uint64(0), np.cumsum(members, dtype=np.uint64))[offsets]))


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
    mixed = (digests ^ (digests >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    mixed = (mixed ^ (mixed >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return mixed ^ (mixed >> np.uint64(31))


def placed(digests: Digests) -> Digests:
    """Digests that also depend on where each row stands."""
    return digests + _mixed(np.arange(1, len(digests) + 1, dtype=np.uint64))


def digest_together(columns: Sequence[pa.Array], rows: int, seed: int = 0) -> Digests:
    """A digest of several cells that is not a sum, for matching rows in memory."""
    total = np.full(rows, seed, np.uint64)
    for values in columns:
        total = _mixed(total + digest_cells([(seed, values)], rows) + np.uint64(1))
    return total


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
