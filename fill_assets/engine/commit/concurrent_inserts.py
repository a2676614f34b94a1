"""Rows that other writers have added or moved since the prepare, and what they mean for a batch's rows."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import filterfalse

import numpy as np
from pyroaring import BitMap

from fill_assets import executor
from fill_assets.engine.digest import Digests, digest_together, joined
from fill_assets.iceberg.positions import from_indices, to_indices, to_text
from fill_assets.iceberg.rows import read_rows
from fill_assets.iceberg.table_state import TableState
from fill_assets.state.build import Edit
from fill_assets.state.spec import FillSpec


@dataclass
class ConcurrentInserts:
    spec: FillSpec
    known: set[str]
    """The files that prepare saw, those that its batches made of them, and those that have been taken in."""
    is_lookup: bool
    """Its key is no row's identity, so a row may be written anew with another."""
    _digests: dict[tuple[str, ...], Digests] = field(default_factory=dict)
    """Of the new rows' keys, and of their keys with their versions. Both ascend."""
    _any: bool = False
    _planned: dict[tuple[str, tuple[str, ...]], Digests] = field(default_factory=dict)
    """The same digests of the planned rows of a batch's files, kept for its next attempt."""

    def take_in(self, state: TableState) -> None:
        """Read the files that have come since the last call."""
        if not (new := set(filterfalse(self.known.__contains__, state.data_files.unordered))):
            return
        self._any |= any(state.live(path) for path in new)
        for names in {self.spec.key, self.spec.identity} if self.spec.key else ():
            read = (_digests(state, names, path, state.live(path)) for path in new)
            self._digests[names] = np.unique(joined([self._digests.get(names, joined([])), *read]))
        self.known |= new

    def sharing(self, state: TableState, edits: Sequence[Edit]) -> dict[str, str]:
        """For each file of a batch, the planned positions whose key a new row has too. It is no proof for an undo."""
        live = {edit.original: edit.planned_positions() & state.live(edit.original) for edit in edits}
        return self._alike(state, edits, live, self.spec.key)

    def left(self, state: TableState, edits: Sequence[Edit]) -> dict[str, str]:
        """For each file of a batch, the planned positions that are deleted while a new row has their key and version.

        With no key, or that of a lookup, any new row may be one of them.
        """
        deleted = {edit.original: edit.planned_positions() - state.live(edit.original) for edit in edits}
        if self.spec.key and not self.is_lookup:
            return self._alike(state, edits, deleted, self.spec.identity)
        return {path: to_text(positions) for path, positions in deleted.items() if positions and self._any}

    def _alike(
        self, state: TableState, edits: Sequence[Edit], rows: dict[str, BitMap], names: tuple[str, ...]
    ) -> dict[str, str]:
        """Those of the planned rows that equal some new row in these columns."""
        self._planned = {key: digests for key, digests in self._planned.items() if key[0] in rows}
        new, found = self._digests.get(names, joined([])), {}
        for edit in edits:
            path, planned = edit.original, edit.planned_positions()
            if not (len(new) and rows[path]):
                continue
            if (path, names) not in self._planned:
                self._planned[path, names] = _digests(state, names, path, planned)
            digests = self._planned[path, names]
            is_alike = new[np.searchsorted(new[:-1], digests)] == digests
            if alike := from_indices(to_indices(planned)[is_alike]) & rows[path]:
                found[path] = to_text(alike)
        return found


@executor.task
def _digests(state: TableState, names: Sequence[str], path: str, positions: BitMap) -> Digests:
    rows = read_rows(state, state.data_files[path], positions, names)
    return joined(digest_together([batch[name] for name in names], len(at)) for at, batch in rows)
