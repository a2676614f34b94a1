"""Plans the undo of a commit by whole rows: those that it added go, and those that it removed come back.

It reads only the snapshots before and after the commit, so it is right for a damaged commit, and needs no pre-image.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import pyarrow as pa
from pyiceberg.manifest import DataFile
from pyiceberg.schema import index_by_id
from pyroaring import BitMap

from fill_assets.engine.build.second_reader import row_hashes
from fill_assets.engine.cells import Mask
from fill_assets.engine.digest import MODULUS, Digests, digest_together, fingerprint, joined, partners
from fill_assets.engine.reconcile.difference import digests_at, file_digests, only_in
from fill_assets.engine.undo import unproven
from fill_assets.engine.undo.proofs import likeness
from fill_assets.engine.undo.proofs.moved import FOUND, UNIQUE, MovedRows
from fill_assets.errors import Refused
from fill_assets.executor import in_order
from fill_assets.iceberg.positions import Indices, from_indices, to_indices
from fill_assets.iceberg.rows import read_rows
from fill_assets.iceberg.store import UNREADABLE
from fill_assets.iceberg.table_state import TableState
from fill_assets.state.journal import Journal
from fill_assets.state.spec import FILE, POSITION, FillSpec
from fill_assets.state.states import Line


@dataclass(frozen=True)
class Returning:
    """Rows to write back, in the partition of the file they are read from."""

    file: DataFile
    rows: Callable[[], Iterator[pa.RecordBatch]]
    digests: Digests
    positions: BitMap
    restored: Collection[str] = ()
    """The columns in which they differ from the file's."""


@dataclass(frozen=True)
class Revived:
    """An old file that comes back byte for byte under a new name, so that no reader's fault can touch it."""

    file: DataFile
    live: BitMap


@dataclass(frozen=True)
class Reversal:
    """The rows that an undo removes and those that it brings back."""

    going: dict[str, BitMap]
    """By position in the table as it is now."""
    going_digests: Digests
    returning: list[Returning]
    unread: Collection[str] = ()
    """Files of the commit that cannot be read. Their rows go by position alone, and have no digests."""
    revived: Sequence[Revived] = ()
    revived_digests: Digests = field(default_factory=lambda: joined([]))
    """Of the rows that come back in the `revived` files."""

    @property
    def returning_digests(self) -> Digests:
        return joined([self.revived_digests, *(rows.digests for rows in self.returning)])

    @property
    def net_rows(self) -> int:
        return len(self.returning_digests) - sum(map(len, self.going.values()))

    @property
    def net_fingerprint(self) -> int:
        return (fingerprint(self.returning_digests) - fingerprint(self.going_digests)) % MODULUS


def reverse(state: TableState, journal: Journal, commit: Line, key: Sequence[str], copy_on_write: bool) -> Reversal:
    """Both snapshots of the commit must be kept. `key` narrows the search for moved rows, and may be empty."""
    before, after = state.at(commit.snapshot_before), state.at(commit.snapshot_after)
    assert before is not None
    assert after is not None
    _require_no_newly_required(state, after)
    removed = only_in(before, after)
    added, unread, added_digests = _split_by_readability(after, only_in(after, before))
    for path, positions in unread.items():
        if state.live(path) != positions:
            raise Refused(f"{path} cannot be read, and its rows are not as the batch left them. Repair it by hand.")
    removed_digests = joined(digests_at(before, removed))
    if key and state.snapshot_id != after.snapshot_id:
        _require_no_successor(state, after, _keys_in(before, removed, key), _keys_in(after, added, key), key)

    if all(positions == state.live(path) for path, positions in added.items()):
        revived = [Revived(before.data_files[path], rows | state.live(path)) for path, rows in removed.items()]
        needs_delete_files = any(len(old.live) != old.file.record_count for old in revived)
        if not (copy_on_write and needs_delete_files):
            return Reversal(added | unread, added_digests, [], list(unread), revived, removed_digests)

    # A row that the commit only carried to a new file stays. Both readers must agree that it is the same row.
    old = removed_digests + row_hashes(before, removed)
    new = added_digests + row_hashes(after, added)
    is_lost = partners(old, new) < 0
    is_new = partners(new, old) < 0

    def where_now(chosen: Mask) -> dict[str, BitMap]:
        return _where_now(state, journal, commit, {path: at for path, at, _ in _chosen(added, chosen)}, key)

    equals_a_new_row = np.isin(new, new[is_new])
    if equals_a_new_row.sum() > is_new.sum():
        where_now(equals_a_new_row)  # Any of them may be the new one, so this refuses unless all are still there.
    going = where_now(is_new)

    def old_rows(path: str, positions: BitMap) -> Iterator[pa.RecordBatch]:
        return (rows.batch for rows in read_rows(before, before.data_files[path], positions))

    returning = [
        Returning(before.data_files[path], partial(old_rows, path, positions), removed_digests[indices], positions)
        for path, positions, indices in _chosen(removed, is_lost)
    ]
    return Reversal(going | unread, added_digests[is_new], returning, list(unread))


def _require_no_newly_required(state: TableState, after: TableState) -> None:
    assert after.snapshot is not None
    then = index_by_id(state.in_schema(after.snapshot.schema_id).schema)
    for key, column in index_by_id(state.schema).items():
        if column.required and key in then and not then[key].required:
            raise unproven.now_required(column.name)


def _require_no_successor(
    state: TableState, after: TableState, removed: Digests, added: Digests, key: Sequence[str]
) -> None:
    """Refuse to bring back a row that the commit lost, if another writer has since inserted one with its key."""
    lost = removed[partners(removed, added) < 0]
    if not len(lost):
        return
    come, gone = _keys_in(state, only_in(state, after), key), _keys_in(after, only_in(after, state), key)
    if np.isin(come[partners(come, gone) < 0], lost).any():
        raise Refused(
            "The batch lost a row, and another writer has since inserted one with its key. It was not undone, since "
            "the table would hold both. Delete the newer row and undo again, or repair the batch by hand."
        )


def _keys_in(state: TableState, positions: dict[str, BitMap], key: Sequence[str]) -> Digests:
    return joined(
        digest_together([batch[name] for name in key], len(at))
        for path, of_file in positions.items()
        for at, batch in read_rows(state, state.data_files[path], of_file, key)
    )


def _where_now(
    state: TableState, journal: Journal, commit: Line, rows: dict[str, BitMap], key: Sequence[str]
) -> dict[str, BitMap]:
    """Find rows by position or likeness. A whole row is about to go, so a unique key is not proof enough."""
    after = state.at(commit.snapshot_after)
    assert after is not None
    found = defaultdict(BitMap, {path: positions & state.live(path) for path, positions in rows.items()})
    pieces = [
        pa.table({**{n: batch[n] for n in key}, POSITION: at, FILE: [path] * len(at), UNIQUE: np.zeros(len(at), bool)})
        for path, positions in rows.items()
        for at, batch in read_rows(after, after.data_files[path], positions - state.live(path), key)
    ]
    if pieces:
        moved = MovedRows(state, journal.prepare_id, commit, FillSpec(tuple(key), (), ()), pa.concat_tables(pieces))
        alike = likeness.find(moved, found_by_key=FOUND.to_frame())
        if (lacking := moved.other_than(alike)).num_rows:
            raise unproven.refusal(commit.batch, lacking, key, unproven.REPAIR_THEM)
        for (path,), of_file in alike.group_by("file"):
            found[str(path)] |= from_indices(of_file["pos"].to_numpy())
    return {path: positions for path, positions in found.items() if positions}


def _split_by_readability(
    state: TableState, rows: dict[str, BitMap]
) -> tuple[dict[str, BitMap], dict[str, BitMap], Digests]:
    """Return the rows of readable files, those of the other files, and the digests of the first."""

    def attempt(path: str) -> Digests | None:
        try:
            return file_digests(state, state.data_files[path], rows[path])
        except UNREADABLE:
            return None

    digests = {path: found for path, found in zip(rows, in_order(attempt, rows), strict=True) if found is not None}
    readable = {path: rows[path] for path in digests}
    unreadable = {path: rows[path] for path in rows if path not in digests}
    return readable, unreadable, joined(digests.values())


def _chosen(positions: dict[str, BitMap], mask: Mask) -> Iterator[tuple[str, BitMap, Indices]]:
    """Split a mask over several files' rows: each file's chosen positions, and their indices in the mask."""
    start = 0
    for path, of_file in positions.items():
        here = np.flatnonzero(mask[start : start + len(of_file)])
        if len(here):
            yield path, from_indices(to_indices(of_file)[here]), here + start
        start += len(of_file)
