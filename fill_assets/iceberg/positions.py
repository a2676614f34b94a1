"""Sets of row positions in a data file, and their array and text forms."""

import array
import base64

import numpy as np
import numpy.typing as npt
from pyroaring import BitMap, BitMap64

Indices = npt.NDArray[np.int64]


def every(count: int) -> BitMap:
    return BitMap(range(count))


def to_indices(positions: BitMap) -> Indices:
    return np.frombuffer(positions.to_array(), np.uint32).astype(np.int64)


def from_indices(indices: npt.ArrayLike) -> BitMap:
    return BitMap(array.array("I", np.asarray(indices, np.uint32).tobytes()))


def from_numbers(numbers: npt.ArrayLike) -> BitMap64:
    """Of rows that are numbered through the whole table, which may have more than 32 bits can count."""
    return BitMap64(array.array("Q", np.asarray(numbers, np.uint64).tobytes()))


def ranks(positions: BitMap, some: BitMap) -> BitMap:
    """Where `some` of the positions stand among them all."""
    return from_indices(np.searchsorted(to_indices(positions), to_indices(some))) if some else BitMap()


def to_text(positions: BitMap) -> str:
    """Base64 of the portable Roaring format."""
    compact = positions.copy()
    compact.run_optimize()
    return base64.b64encode(compact.serialize()).decode()


def from_text(text: str) -> BitMap:
    return BitMap.deserialize(base64.b64decode(text))
