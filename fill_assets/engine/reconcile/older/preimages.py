"""A pre-image in format 1, which knows a row by its key and by its whole digest before and after the fill."""

from collections.abc import Iterator

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
from pyroaring import BitMap

from fill_assets.engine.cells import single
from fill_assets.engine.digest import Digests, digest_together, partners
from fill_assets.engine.reconcile.difference import file_digests
from fill_assets.iceberg.positions import Indices, from_indices, from_text, to_indices
from fill_assets.iceberg.projection import field_id
from fill_assets.iceberg.rows import read_rows
from fill_assets.iceberg.table_state import TableState
from fill_assets.parquet import stored
from fill_assets.state.build import PREIMAGE, load_build, preimage_path
from fill_assets.state.journal import Journal
from fill_assets.state.migrations import FIRST_KEY
from fill_assets.state.states import Line


class FilledRows:
    """The rows that a commit changed, each found as it was written, wherever it is now."""

    def __init__(self, state: TableState, journal: Journal, commit: Line) -> None:
        self._state, self.build, pieces = state, load_build(journal, commit.build), []
        for edit in self.build.edits:
            piece = stored.read(preimage_path(journal, self.build, edit), PREIMAGE)
            if superseded := commit.superseded_positions.get(edit.original):
                piece = piece.filter(~np.isin(piece["_pos"].to_numpy(), to_indices(from_text(superseded))))
            pieces.append(piece)
        self._preimage = pa.concat_tables(pieces).combine_chunks()
        self.digests_now: Digests = self._preimage["digest_after"].to_numpy()
        self.positions: dict[str, BitMap] = {}
        self._indices: dict[str, Indices] = {}
        self.keys_not_found: pa.Table = self._locate(commit)

    def digests_before(self, path: str) -> Digests:
        return np.asarray(self._preimage["digest_before"].to_numpy()[self._indices[path]])

    def as_before(self, path: str) -> Iterator[pa.RecordBatch]:
        """Bit n of `filled` stands for the nth column to fill. `replaced` has what one of those columns held."""
        filled, replaced = self._preimage["filled"].to_numpy(), single(self._preimage["replaced"])
        indices = self._indices[path]
        for _, batch in read_rows(self._state, self._state.data_files[path], self.positions[path]):
            here, indices = indices[: batch.num_rows], indices[batch.num_rows :]
            columns = dict(zip(map(field_id, batch.schema), batch.columns, strict=True))
            for bit, key in enumerate(self.build.field_ids):
                if key in columns:
                    was = replaced.take(here) if key == self.build.replaced_field_id else None
                    columns[key] = pc.if_else(filled[here] & np.uint64(1 << bit) != 0, was, columns[key])
            yield pa.record_batch(list(columns.values()), batch.schema)

    def _locate(self, commit: Line) -> pa.Table:
        state, keys, missing = self._state, self._preimage.select(FIRST_KEY), np.arange(len(self.digests_now))
        wanted = digest_together([single(keys[name]) for name in FIRST_KEY], keys.num_rows)
        for path in sorted(state.data_files, key=lambda path: (path not in commit.new_files, path)):
            if not len(missing):
                break
            file = state.data_files[path]
            scanned = [
                (at, digest_together([batch[name] for name in FIRST_KEY], len(at)))
                for at, batch in read_rows(state, file, state.live(path), FIRST_KEY)
            ]
            if not scanned:
                continue
            positions, hashes = map(np.concatenate, zip(*scanned, strict=True))
            positions = positions[pl.Series(hashes).is_in(pl.Series(wanted[missing]).implode()).to_numpy()]
            digests = file_digests(state, file, from_indices(positions), self.build.definition)
            matched = partners(digests, self.digests_now[missing])
            if (found := matched >= 0).any():
                self.positions[path], self._indices[path] = from_indices(positions[found]), missing[matched[found]]
                missing = np.delete(missing, matched[found])
        return keys.take(missing)
