"""Comparing, choosing and spelling cells of any Iceberg type, a column at a time. No I/O."""

import json
from collections.abc import Sequence
from uuid import UUID

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

from fill_assets.iceberg.positions import Indices
from fill_assets.iceberg.projection import parts, plain

Mask = npt.NDArray[np.bool_]


def single(values: pa.Array | pa.ChunkedArray) -> pa.Array:
    if not isinstance(values, pa.ChunkedArray):
        return values
    return values.chunk(0) if values.num_chunks == 1 else values.combine_chunks()


def decoded(values: pa.Array) -> pa.Array:
    values = single(values)
    return values.dictionary_decode() if pa.types.is_dictionary(values.type) else values


def not_null(values: pa.Array) -> Mask:
    if pa.types.is_dictionary(values.type) or 0 < values.null_count < len(values):
        return np.asarray(values.is_valid())
    return np.full(len(values), values.null_count == 0)


def pick(values: pa.Array, indices: Indices, wanted: Mask) -> pa.Array:
    """The values at `indices`, with NULL wherever they are not wanted."""
    if not wanted.any():
        return pa.nulls(len(indices), values.type)
    return single(values.take(pa.array(indices, mask=None if wanted.all() else ~wanted)))


def only(values: pa.Array, wanted: Mask) -> pa.Array:
    """The same values, with NULL wherever they are not wanted."""
    return pick(values, np.arange(len(values)), wanted) if (not_null(values) & ~wanted).any() else values


def merged(existing: pa.Array, at: Indices, new: pa.Array, changed: Mask) -> pa.Array:
    """`existing`, with each changed element of `new` put at its index in `at`, which ascends."""
    if existing.null_count == len(existing):
        if len(at) == len(existing):
            return only(new, changed)
        taken = np.full(len(existing), -1)
        taken[at[changed]] = np.flatnonzero(changed)
        return pick(new, taken, taken >= 0)
    if pa.types.is_large_string(existing.type):  # For long text, this is three times as quick.
        mask = np.zeros(len(existing), bool)
        mask[at[changed]] = True
        return pc.replace_with_mask(existing, pa.array(mask), new if changed.all() else new.filter(changed))
    taken = np.arange(len(existing))
    taken[at[changed]] = len(existing) + np.flatnonzero(changed)
    return pa.concat_arrays([existing, new]).take(taken)


def same(left: pa.Array, right: pa.Array) -> Mask:
    """Where two columns of one type hold the same value. Two NULLs are the same; 0.0 and -0.0 are not."""
    left, right = plain(decoded(left)), plain(decoded(right))
    has_left, has_right = not_null(left), not_null(right)
    if not (both := has_left & has_right).any():
        return np.asarray(has_left == has_right)
    if pa.types.is_struct(left.type):
        equal = np.logical_and.reduce(list(map(same, left.flatten(), right.flatten())))
    elif pa.types.is_nested(left.type):
        equal = _same_members(left, right, both)
    elif pa.types.is_floating(left.type):
        one, other = (side.to_numpy(zero_copy_only=False) for side in (left, right))
        equal = ((one == other) & (np.signbit(one) == np.signbit(other))) | (np.isnan(one) & np.isnan(other))
    else:
        equal = np.asarray(pc.equal(left, right).fill_null(False))
    return np.asarray(np.where(both, equal, has_left == has_right))


def _same_members(left: pa.Array, right: pa.Array, both: Mask) -> Mask:
    equal = both & (np.diff(left.offsets.to_numpy()) == np.diff(right.offsets.to_numpy()))
    (offsets, ones), (_, others) = parts(left.filter(equal)), parts(right.filter(equal))
    owners = np.repeat(np.flatnonzero(equal), np.diff(offsets.to_numpy()))
    equal[owners[~np.logical_and.reduce(list(map(same, ones, others)))]] = False
    return np.asarray(equal)


def spelled(values: pa.Array) -> pa.Array:
    """Cells as a person reads them: bytes in hex, and nested values as JSON."""
    values = decoded(values)
    if pa.types.is_timestamp(values.type) and values.type.tz:
        values = values.cast(pa.timestamp(values.type.unit, "UTC"))
    if not (pa.types.is_nested(values.type) or "binary" in str(plain(values).type)):
        return values.cast(pa.large_string())
    cells = values.to_pylist(maps_as_pydicts="lossy")
    return pa.array([None if cell is None else _spell(cell) for cell in cells], pa.large_string())


def _spell(cell: object) -> str:
    def jsonable(value: object) -> object:
        if isinstance(value, dict):
            return {str(jsonable(key)): jsonable(member) for key, member in value.items()}
        if isinstance(value, list):
            return list(map(jsonable, value))
        return value.hex() if isinstance(value, bytes) else value

    if isinstance(cell, bytes | UUID):
        return str(jsonable(cell))
    return json.dumps(jsonable(cell), default=str, ensure_ascii=False)


def row_names(rows: pa.Table | pa.RecordBatch, key: Sequence[str]) -> list[str]:
    """Each row's key, for a message."""
    columns = [spelled(rows[name]).fill_null("NULL").to_pylist() for name in key]
    return ["/".join(cells) for cells in zip(*columns, strict=True)] if key else ["a row"] * rows.num_rows
