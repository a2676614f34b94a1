"""Undoes a commit by whole rows: those that it added go, and those that it removed come back.

It reads only the snapshots before and after the commit, so it is right for a damaged commit, and needs no pre-image.
"""

import shutil
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import pyarrow as pa
from pyiceberg.manifest import DataFile
from pyiceberg.schema import index_by_id
from pyroaring import BitMap

from fill_assets.engine.build import lineage_check
from fill_assets.engine.build.second_reader import require_carried, row_hashes
from fill_assets.engine.build.sink import Sink
from fill_assets.engine.build.verify import require_read_back
from fill_assets.engine.cells import Mask
from fill_assets.engine.commit.proposal import Change
from fill_assets.engine.digest import MODULUS, Digests, digest_together, fingerprint, joined, partners
from fill_assets.engine.prepare.batches import is_replaced_whole
from fill_assets.engine.reconcile.difference import digests_at, file_digests, only_in
from fill_assets.engine.undo import unproven
from fill_assets.engine.undo.proofs import likeness
from fill_assets.engine.undo.proofs.moved import FOUND, UNIQUE, MovedRows
from fill_assets.engine.verdict import NOTHING_COMMITTED, Verdict
from fill_assets.errors import Refused
from fill_assets.executor import in_order
from fill_assets.iceberg.lineage import Lineage, has_row_ids, read_lineage, with_lineage
from fill_assets.iceberg.metrics import keep_what_is_borne_out
from fill_assets.iceberg.new_file import NewFile
from fill_assets.iceberg.positions import Indices, every, from_indices, to_indices
from fill_assets.iceberg.rows import opened, read_rows
from fill_assets.iceberg.store import UNREADABLE, hash_of
from fill_assets.iceberg.table_state import TableState
from fill_assets.state.journal import Journal
from fill_assets.state.spec import FILE, POSITION, FillSpec
from fill_assets.state.states import Line


@dataclass(frozen=True)
class Returning:
    """Rows to write back, in the partition of the file they are read from."""

    source: TableState
    """A snapshot that has the file."""
    path: str
    rows: Callable[[], Iterator[pa.RecordBatch]]
    digests: Digests
    positions: BitMap
    restored: Collection[str] = ()
    """The columns in which they differ from the file's."""
    are_changed: bool = True
    """They take the place of other rows, and are not only carried to a new file."""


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
    # A new file would escape the deletes that have come since, which may have been meant for a row that was lost.
    undeleted = {path: rows - state.deletes.deleted_by_value(before.files, path) for path, rows in removed.items()}
    if key and state.snapshot_id != after.snapshot_id:
        _require_no_successor(state, after, _keys_in(before, undeleted, key), _keys_in(after, added, key), key)

    # A file that is copied as bytes would give its rows new ids.
    if not state.is_v3 and all(positions == state.live(path) for path, positions in added.items()):
        revived = [Revived(before.data_files[path], rows | state.live(path)) for path, rows in undeleted.items()]
        needs_delete_files = any(len(old.live) != old.file.record_count for old in revived)
        if not (copy_on_write and needs_delete_files):
            return Reversal(
                added | unread, added_digests, [], list(unread), revived, joined(digests_at(before, undeleted))
            )

    # A row that the commit only carried to a new file stays. Both readers must agree that it is the same row.
    removed_digests = joined(digests_at(before, removed))
    old = removed_digests + row_hashes(before, removed)
    new = added_digests + row_hashes(after, added)
    if has_row_ids(before):
        old, new = old + _lineage_digests(before, removed), new + _lineage_digests(after, added)
    is_lost = (partners(old, new) < 0) & _among(removed, undeleted)
    is_new = partners(new, old) < 0

    def where_now(chosen: Mask) -> dict[str, BitMap]:
        return _where_now(state, journal, commit, {path: at for path, at, _ in _chosen(added, chosen)}, key)

    equals_a_new_row = np.isin(new, new[is_new])
    if equals_a_new_row.sum() > is_new.sum():
        where_now(equals_a_new_row)  # Any of them may be the new one, so this refuses unless all are still there.
    going = where_now(is_new)

    returning = [
        Returning(before, path, partial(_rows_at, before, path, positions), removed_digests[indices], positions)
        for path, positions, indices in _chosen(removed, is_lost)
    ]
    return Reversal(going | unread, added_digests[is_new], returning, list(unread))


def _among(rows: dict[str, BitMap], chosen: dict[str, BitMap]) -> Mask:
    of_files = (np.isin(to_indices(positions), to_indices(chosen[path])) for path, positions in rows.items())
    return np.concatenate([np.empty(0, bool), *of_files])


def _lineage_digests(state: TableState, rows: dict[str, BitMap]) -> Digests:
    lineage = Lineage.joined(read_lineage(state, path)[to_indices(positions)] for path, positions in rows.items())
    return digest_together([pa.array(lineage.row_ids), pa.array(lineage.last_updated)], len(lineage.row_ids))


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


def restore(sink: Sink, state: TableState, reversal: Reversal, copy_on_write: bool) -> Change:
    """Write the reversal's files. Whatever damaged the batch may still be there, so no decoder is trusted.

    Old files are copied as bytes. Rows that must be decoded are compared by the second reader in every column.
    """
    change = Change(net_rows=reversal.net_rows, unread=set(reversal.unread))
    streams = list(reversal.returning)
    for path, going in reversal.going.items():
        if is_replaced_whole(len(going), len(state.live(path)), copy_on_write):
            change.removed.add(path)
            if going != state.live(path):
                streams.append(_staying(state, path, going))
        else:
            change.deleted_rows[path] = going

    for files in sink.each(partial(_write, sink), streams):
        change.added += files
    revived = sink.each(lambda old: _revive(sink, state, old.file), reversal.revived)
    for old, output in zip(reversal.revived, revived, strict=True):
        change.added.append(output.entry(beside=old.file))
        change.tags[output.path] = output.tag
        change.removed |= state.data_files.keys() & {old.file.file_path}
        if deleted := every(output.rows) - old.live:
            change.deleted_rows[output.path] = deleted
    return change


def _write(sink: Sink, stream: Returning) -> list[DataFile]:
    state, path, positions = stream.source, stream.path, stream.positions
    file, changed = state.data_files[path], positions if stream.are_changed else BitMap()
    outputs = sink.write(with_lineage(stream.rows(), state, path, positions, changed), state.schema, file)
    require_read_back(sink, state, outputs, stream.digests)
    require_carried(state, file, positions, outputs, dict.fromkeys(stream.restored, positions), converted_only=False)
    lineage_check.require_kept(state, path, positions, changed, outputs)
    return [output.entry(beside=file) for output in outputs]


def _staying(state: TableState, path: str, going: BitMap) -> Returning:
    """The other rows of a file that is replaced whole."""
    file = state.data_files[path]
    positions = state.live(path) - going
    digests = file_digests(state, file, positions)
    return Returning(state, path, partial(_rows_at, state, path, positions), digests, positions, are_changed=False)


def _rows_at(state: TableState, path: str, positions: BitMap) -> Iterator[pa.RecordBatch]:
    return (rows.batch for rows in read_rows(state, state.data_files[path], positions))


def _revive(sink: Sink, state: TableState, file: DataFile) -> NewFile:
    """Copy an old file to a new name, and check the stored bytes."""
    with state.store.local(file.file_path, file.file_size_in_bytes) as local, local.open("rb") as content:
        expected = hash_of(content)
        content.seek(0)
        path, size = sink.put(lambda out: shutil.copyfileobj(content, out), file)
    tag = state.store.tag(path)
    with state.store.local(path, size) as local, local.open("rb") as content:
        same = hash_of(content) == expected
    Verdict("digest", same, f"the bytes of {file.file_path}", "other bytes", NOTHING_COMMITTED).require()
    with opened(state, file) as stored:
        output = NewFile.describe(state, path, size, tag, stored.footer, file.nan_value_counts or {}, state.schema)
    keep_what_is_borne_out(output, file, state.schema.field_ids, state.schema)
    return output
