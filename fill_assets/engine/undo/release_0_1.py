"""Undoes a sound commit of release 0.1 once its snapshots have expired.

That release's pre-image knows a row by its key, and by the digest of the whole row before and after the fill.
"""

from collections.abc import Iterator
from functools import partial

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
from pyroaring import BitMap

from fill_assets.engine.cells import single
from fill_assets.engine.digest import Digests, digest_rows, digest_together, joined, partners
from fill_assets.engine.reconcile.difference import digest_rows_by, digests_at, file_digests
from fill_assets.engine.undo import unproven
from fill_assets.engine.undo.by_rows import Returning, Reversal
from fill_assets.engine.verdict import NOTHING_COMMITTED, Verdict
from fill_assets.iceberg.positions import Indices, from_indices, to_indices
from fill_assets.iceberg.projection import field_id
from fill_assets.iceberg.rows import read_rows
from fill_assets.iceberg.table_state import TableState
from fill_assets.parquet import stored
from fill_assets.state.build import PREIMAGE, Build, load_build, preimage_path
from fill_assets.state.journal import Journal
from fill_assets.state.spec import POSITION
from fill_assets.state.states import Line


def reverse(state: TableState, journal: Journal, commit: Line) -> Reversal:
    """Blank what the commit filled and put back what it replaced, in rows that are wholly as it wrote them."""
    build = load_build(journal, commit.build)
    preimage = _committed_preimage(journal, commit, build)
    filled_columns = [field.name for field in state.schema.fields if field.field_id in build.field_ids]
    going, returning = {}, []
    for path, positions, indices in list(_locate(state, commit, build, preimage)):
        entries = preimage.take(indices)
        rows = partial(_as_before, state, build, path, positions, entries)
        digests = _verified_digests(build, rows(), entries["digest_before"].to_numpy())
        going[path] = positions
        returning.append(Returning(state, path, rows, digests, positions, filled_columns))
    return Reversal(going, joined(digests_at(state, going)), returning)


def _committed_preimage(journal: Journal, commit: Line, build: Build) -> pa.Table:
    pieces = []
    for edit in build.edits:
        piece = stored.read(preimage_path(journal, build, edit), PREIMAGE)
        superseded = to_indices(commit.superseded_in(edit.original))
        pieces.append(piece.filter(~np.isin(piece[POSITION].to_numpy(), superseded)))
    return pa.concat_tables(pieces).combine_chunks()


def _locate(state: TableState, commit: Line, build: Build, preimage: pa.Table) -> Iterator[tuple[str, BitMap, Indices]]:
    """Yield, file by file, the positions of our rows and their indices in the pre-image. Refuse if one is missing."""
    key = build.spec.key
    wanted_keys = digest_together([single(preimage[name]) for name in key], preimage.num_rows)
    wanted_rows = preimage["digest_after"].to_numpy()
    missing = np.arange(preimage.num_rows)
    for path in sorted(state.data_files, key=lambda path: (path not in commit.new_files, path)):
        if not len(missing):
            return
        file = state.data_files[path]
        scanned = [
            (at, digest_together([batch[name] for name in key], len(at)))
            for at, batch in read_rows(state, file, state.live(path), key)
        ]
        if not scanned:
            continue
        positions, keys = map(np.concatenate, zip(*scanned, strict=True))
        positions = positions[pl.Series(keys).is_in(pl.Series(wanted_keys[missing]).implode()).to_numpy()]
        digests = file_digests(state, file, from_indices(positions), build.digest_kind)
        matched = partners(digests, wanted_rows[missing])
        if (found := matched >= 0).any():
            yield path, from_indices(positions[found]), missing[matched[found]]
            missing = np.delete(missing, matched[found])
    if len(missing):
        raise unproven.refusal(commit.batch, preimage.select(key).take(missing), key, unproven.REPAIR_THEM)


def _as_before(
    state: TableState, build: Build, path: str, positions: BitMap, entries: pa.Table
) -> Iterator[pa.RecordBatch]:
    """In an entry, bit n of `filled` stands for the nth column to fill, and `replaced` is an overwritten value."""
    for _, batch in read_rows(state, state.data_files[path], positions):
        of_batch, entries = entries[: batch.num_rows], entries[batch.num_rows :]
        columns = dict(zip(map(field_id, batch.schema), batch.columns, strict=True))
        for bit, column_id in enumerate(build.field_ids):
            if column_id in columns:
                was_filled = of_batch["filled"].to_numpy() & np.uint64(1 << bit) != 0
                old_values = single(of_batch["replaced"]) if column_id == build.replaced_field_id else None
                columns[column_id] = pc.if_else(was_filled, old_values, columns[column_id])
        yield pa.record_batch(list(columns.values()), batch.schema)


def _verified_digests(build: Build, batches: Iterator[pa.RecordBatch], recorded: Digests) -> Digests:
    """Hold restored rows against the digests in the pre-image, and return digests of today's kind for the writer."""
    as_recorded, as_today = [], []
    for batch in batches:
        as_recorded.append(digest_rows_by(build.digest_kind, batch))
        as_today.append(digest_rows(batch))
    same = np.array_equal(joined(as_recorded), recorded)
    Verdict("digest", same, "the rows as they were before the fill", "other rows", NOTHING_COMMITTED).require()
    return joined(as_today)
