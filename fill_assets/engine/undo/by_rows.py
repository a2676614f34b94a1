"""Undoing a commit by whole rows: those that go, where they are now, and those that come back.

This is for a damaged commit, and for one whose pre-image is in format 1 or is lost.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import numpy.typing as npt
import pyarrow as pa
from pyiceberg.manifest import DataFile
from pyiceberg.schema import index_by_id
from pyroaring import BitMap

from fill_assets.advice import Advice, Command
from fill_assets.engine.build.second_reader import row_hashes
from fill_assets.engine.cells import Mask
from fill_assets.engine.digest import DEFINITION, MODULUS, Digests, fingerprint, joined, partners
from fill_assets.engine.reconcile.difference import digests_at, file_digests, only_in
from fill_assets.engine.reconcile.older.preimages import FilledRows
from fill_assets.engine.undo import unproven
from fill_assets.engine.undo.by_cells import now_required
from fill_assets.engine.undo.moved import UNIQUE, Search, not_found
from fill_assets.errors import Refused
from fill_assets.executor import in_order
from fill_assets.iceberg.positions import Indices, from_indices, to_indices
from fill_assets.iceberg.rows import read_rows
from fill_assets.iceberg.store import UNREADABLE
from fill_assets.iceberg.table_state import TableState
from fill_assets.state.audits import is_condemned
from fill_assets.state.journal import Journal
from fill_assets.state.spec import FILE, POSITION, FillSpec
from fill_assets.state.states import Line


@dataclass(frozen=True)
class Returning:
    """Rows to write back, in the partition of the file they are read from."""

    beside: DataFile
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
    going: dict[str, BitMap]
    """By position in the table as it is now."""
    going_digests: Digests
    returning: list[Returning]
    unread: Collection[str] = ()
    """Files of the commit that cannot be read. Their rows go by position alone, and have no digests."""
    definition: int = DEFINITION
    """Of the digests."""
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
    """`key` narrows the search for the rows, and names them. It may be empty."""
    before, after = state.at(commit.snapshot_before), state.at(commit.snapshot_after)
    if before and after:
        return _from_snapshots(state, before, after, journal, commit, key, copy_on_write)
    if commit.state != "verified" or is_condemned(journal, commit):
        raise Refused(
            f"Batch {commit.batch} is damaged or was never verified, and snapshot {commit.snapshot_before}, "
            "which holds its rows as they were, has expired.",
            Advice("Repair the rows by hand, then run {}.", Command.of("write", clear_failure=True)),
        )
    return _from_preimage(state, journal, commit)


def _from_snapshots(
    state: TableState,
    before: TableState,
    after: TableState,
    journal: Journal,
    commit: Line,
    key: Sequence[str],
    copy_on_write: bool,
) -> Reversal:
    """The commit's own difference, on every column: right for a damaged commit too."""
    _require_no_newly_required(state, after)
    went, (came, unread, came_digests) = only_in(before, after), _readable(after, only_in(after, before))
    for path, positions in unread.items():
        if state.live(path) != positions:
            raise Refused(f"{path} cannot be read, and its rows are not as the batch left them. Repair it by hand.")
    went_digests = joined(digests_at(before, went))
    if all(positions == state.live(path) for path, positions in came.items()):
        revived = [Revived(before.data_files[path], rows | state.live(path)) for path, rows in went.items()]
        if not copy_on_write or all(len(old.live) == old.file.record_count for old in revived):
            return Reversal(
                came | unread, came_digests, [], list(unread), revived=revived, revived_digests=went_digests
            )
    old, now = went_digests + row_hashes(before, went), came_digests + row_hashes(after, came)
    lost, new = partners(old, now) < 0, partners(now, old) < 0

    def where_now(chosen: Mask) -> dict[str, BitMap]:
        return _where_now(state, after, journal, commit, {path: at for path, at, _ in _chosen(came, chosen)}, key)

    if (twins := np.isin(now, now[new])).sum() > new.sum():  # Any of them may be the new one, so all must be there.
        where_now(twins)
    going = where_now(new)

    def old_rows(path: str, positions: BitMap) -> Iterator[pa.RecordBatch]:
        return (rows.batch for rows in read_rows(before, before.data_files[path], positions))

    returning = [
        Returning(before.data_files[path], partial(old_rows, path, positions), went_digests[indices], positions)
        for path, positions, indices in _chosen(went, lost)
    ]
    return Reversal(going | unread, came_digests[new], returning, list(unread))


def _require_no_newly_required(state: TableState, after: TableState) -> None:
    assert after.snapshot is not None
    then = index_by_id(state.in_schema(after.snapshot.schema_id).schema)
    for key, column in index_by_id(state.schema).items():
        if column.required and key in then and not then[key].required:
            raise now_required(column.name)


def _where_now(
    state: TableState, after: TableState, journal: Journal, commit: Line, rows: dict[str, BitMap], key: Sequence[str]
) -> dict[str, BitMap]:
    """A whole row is about to go, so one that has moved must be as the commit wrote it in every column."""
    found = defaultdict(BitMap, {path: positions & state.live(path) for path, positions in rows.items()})
    moved = [
        pa.table({**{n: batch[n] for n in key}, POSITION: at, FILE: [path] * len(at), UNIQUE: np.zeros(len(at), bool)})
        for path, positions in rows.items()
        for at, batch in read_rows(after, after.data_files[path], positions - state.live(path), key)
    ]
    if moved:
        sought = pa.concat_tables(moved)
        alike = Search(state, journal.prepare_id, commit, FillSpec(tuple(key), (), ()), sought).by_likeness()
        if (lacking := not_found(sought, alike)).num_rows:
            raise unproven.refusal(commit.batch, lacking, key, unproven.REPAIR_THEM)
        for (path,), here in alike.group_by("file"):
            found[str(path)] |= from_indices(here["pos"].to_numpy())
    return {path: positions for path, positions in found.items() if positions}


def _readable(state: TableState, rows: dict[str, BitMap]) -> tuple[dict[str, BitMap], dict[str, BitMap], Digests]:
    """Split rows into those of readable files and the others, and digest the first."""

    def attempt(path: str) -> Digests | None:
        try:
            return file_digests(state, state.data_files[path], rows[path])
        except UNREADABLE:
            return None

    read = {path: found for path, found in zip(rows, in_order(attempt, rows), strict=True) if found is not None}
    return {path: rows[path] for path in read}, {p: rows[p] for p in rows if p not in read}, joined(read.values())


def _from_preimage(state: TableState, journal: Journal, commit: Line) -> Reversal:
    """For a sound commit whose snapshots have expired: blank what it filled, and put back what it replaced."""
    rows = FilledRows(state, journal, commit)
    if (lacking := rows.keys_not_found).num_rows:
        raise unproven.refusal(commit.batch, lacking, lacking.column_names, unproven.REPAIR_THEM)
    names = [field.name for field in state.schema.fields if field.field_id in rows.build.field_ids]
    returning = [
        Returning(state.data_files[path], partial(rows.as_before, path), rows.digests_before(path), positions, names)
        for path, positions in rows.positions.items()
    ]
    return Reversal(rows.positions, rows.digests_now, returning, definition=rows.build.definition)


def _chosen(positions: dict[str, BitMap], mask: npt.NDArray[np.bool_]) -> Iterator[tuple[str, BitMap, Indices]]:
    """Split a mask over several files' rows: each file's chosen positions, and their indices in the mask."""
    start = 0
    for path, of_file in positions.items():
        here = np.flatnonzero(mask[start : start + len(of_file)])
        if len(here):
            yield path, from_indices(to_indices(of_file)[here]), here + start
        start += len(of_file)
