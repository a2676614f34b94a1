"""Rows that came after the prepare. One with the key of a batch's row makes that key no proof for an undo."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import filterfalse

import numpy as np
from pyroaring import BitMap

from fill_assets.engine.digest import Digests, digest_together, joined
from fill_assets.engine.journal.build import Edit
from fill_assets.lake.catalog.near import near_the_data
from fill_assets.lake.catalog.positions import Indices, from_indices, to_text
from fill_assets.lake.catalog.rows import read_rows
from fill_assets.lake.catalog.state import TableState


@dataclass
class Newcomers:
    key: Sequence[str]
    known: set[str]
    """The files that prepare saw, those that its batches made of them, and those whose keys are in `_keys`."""
    _keys: Digests = field(default_factory=lambda: joined([]))

    def sharing(self, state: TableState, edits: Sequence[Edit]) -> dict[str, str]:
        """For each file of a batch, the planned positions whose key a newcomer has too."""
        if not self.key:
            return {}
        if new := set(filterfalse(self.known.__contains__, state.data_files.unordered)):
            read = (digests for path in new for _, digests in _digests(state, self.key, path, state.live(path)))
            self._keys = np.unique(joined([self._keys, *read]))
            self.known |= new
        found = {}
        for edit in edits if len(self._keys) else ():
            rows = _digests(state, self.key, edit.original, edit.planned_positions() & state.live(edit.original))
            if shared := BitMap().union(*(from_indices(at[self._has(digests)]) for at, digests in rows)):
                found[edit.original] = to_text(shared)
        return found

    def _has(self, digests: Digests) -> Indices:
        return np.flatnonzero(self._keys[np.searchsorted(self._keys[:-1], digests)] == digests)


@near_the_data
def _digests(state: TableState, key: Sequence[str], path: str, positions: BitMap) -> list[tuple[Indices, Digests]]:
    rows = read_rows(state, state.data_files[path], positions, key)
    return [(at, digest_together([batch[name] for name in key], len(at))) for at, batch in rows]
