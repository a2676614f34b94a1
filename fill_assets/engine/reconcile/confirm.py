"""Checks a commit that is in the table: its place in the history, its counts and its rows."""

import json
from itertools import islice

import numpy as np
from pyiceberg.table.snapshots import Snapshot
from pyroaring import BitMap

from fill_assets import executor
from fill_assets.engine.digest import MODULUS, digest_rows, fingerprint, joined, placed, plain_sum
from fill_assets.engine.reconcile.chunks import chunks_of, copied_hash
from fill_assets.engine.reconcile.difference import file_digests, net_fingerprint, only_in
from fill_assets.engine.verdict import Verdict
from fill_assets.executor import in_order
from fill_assets.iceberg.lineage import Lineage, stored_lineage
from fill_assets.iceberg.positions import every, from_indices, ranks, to_indices
from fill_assets.iceberg.rows import opened
from fill_assets.iceberg.table_state import TableState
from fill_assets.state.build import COPIED, IN_STORE, Build, DigestKind, Edit
from fill_assets.state.outcome import CELLS_PROPERTY, UNREAD_PROPERTY, Net, summary_property
from fill_assets.state.states import Attempt

_UNDO_IT = "Undo the batch before anything else."
_OTHER_ROWS = "other rows"


def files_as_sent(before: TableState, after: TableState, attempt: Attempt) -> Verdict:
    """The snapshot is the one child of the checked one, and adds and removes exactly what was sent."""

    def rows(state: TableState, path: str) -> int | None:
        return state.files.entries[path].data_file.record_count if path in state.files.entries else None

    sent = dict.fromkeys(attempt.removed) | attempt.added
    touched = {*after.files.relisted(before.files), *sent}
    stray = sorted(path for path in touched if sent.get(path, rows(before, path)) != rows(after, path))
    if after.files.lists_a_file_twice:
        stray.append("one that is listed twice")
    parent = attempt.snapshot["parent-snapshot-id"]
    children = list(islice((s.snapshot_id for s in after.history() if s.parent_snapshot_id == parent), 1))
    return Verdict(
        "snapshot",
        not stray and children == [after.snapshot_id],
        f"the one child of {parent}, with only the batch's files added and removed",
        f"children {children}, and {len(stray)} other files" + (f", such as {stray[0]}" if stray else ""),
        _UNDO_IT,
    )


def rows_balance(before: TableState, after: TableState, net_rows: int) -> Verdict:
    gained = sum(len(after.live(path)) - len(before.live(path)) for path in after.touched(before))
    return Verdict.compare("count", f"a net gain of {net_rows:,} rows", f"a net gain of {gained:,} rows", _UNDO_IT)


def rows_as_summarized(before: TableState, after: TableState, snapshot: Snapshot) -> Verdict:
    """For an undo: read every row that it touched, and compare them with what its own summary says."""
    if (gain := summary_property(snapshot, CELLS_PROPERTY)) is not None:
        sound = net_fingerprint(before, after, (), DigestKind.CURRENT, plain_sum) == int(gain)
    else:
        net = Net.of(snapshot)
        unread = json.loads(summary_property(snapshot, UNREAD_PROPERTY) or "[]")
        sound = net_fingerprint(before, after, unread, DigestKind(net.digest_kind)) == net.fingerprint
    return rows_found(None if sound else _OTHER_ROWS)


def rows_as_built(before: TableState | None, after: TableState, build: Build) -> Verdict:
    """The new files hold the rows that they should, and took the place of exactly the rows that they came from."""
    in_place = _in_place(before, after, build) if before else _old_rows_gone(after, build)
    sound = in_place and all(in_order(lambda edit: holds_its_rows(after, build, edit), build.edits))
    return rows_found(None if sound else _OTHER_ROWS)


@executor.task
def holds_its_rows(state: TableState, build: Build, edit: Edit) -> bool:
    if edit.lineage:
        lineage = Lineage.joined(stored_lineage(state, output.entry()) for output in edit.outputs)
        if lineage.digest != edit.lineage.digest:
            return False
    if edit.way in (COPIED, IN_STORE):
        with opened(state, edit.outputs[0].entry()) as file:
            places = [(key, group) for key in file.places if key for group in range(len(file.groups))]
            names = [field.name for field in state.schema.fields if field.field_id in edit.encoded]
            found = joined(digest_rows(rows.batch) for rows in file.rows(np.arange(edit.outputs[0].rows), names))
            hashed = copied_hash(chunks_of(file, places), edit.encoded) if edit.way == COPIED else None
        if edit.way == IN_STORE and state.store.tag(edit.outputs[0].path) != edit.outputs[0].tag:
            return False  # Its chunks were never hashed, so only its tag can show that it is the file that was proved.
        return (hashed, fingerprint(placed(found))) == (edit.copied_hash, edit.fingerprint)
    digests = (file_digests(state, output.entry(), kind=build.digest_kind) for output in edit.outputs)
    return sum(map(fingerprint, digests)) % MODULUS == edit.fingerprint


def _in_place(before: TableState, after: TableState, build: Build) -> bool:
    removed, added = {}, {}
    for edit in build.edits:
        live = before.live(edit.original)
        removed[edit.original] = live & edit.written_positions()
        for output, origins in edit.outputs_with_positions():
            added[output.path] = every(output.rows) - ranks(origins, origins - live)
    expected = [{path: rows for path, rows in side.items() if rows} for side in (removed, added)]
    return [only_in(before, after), only_in(after, before)] == expected


def _old_rows_gone(after: TableState, build: Build) -> bool:
    """Check as much as can be checked once the commit's parent has expired."""
    has_new_files = all(file.path in after.data_files for file in build.new_files)
    has_old_rows = any(after.live(edit.original) & edit.written_positions() for edit in build.edits)
    return has_new_files and not has_old_rows


def superseded_rows(after: TableState, build: Build) -> dict[str, BitMap]:
    """For each original file, the planned rows that the commit did not change because they had been deleted."""
    superseded = {}
    for edit in build.edits:
        positions = edit.planned_positions() - edit.written_positions()
        for output, origins in edit.outputs_with_positions():
            if deleted := every(len(origins)) - after.live(output.path):
                positions |= from_indices(to_indices(origins)[to_indices(deleted)])
        if positions := positions & edit.planned_positions():
            superseded[edit.original] = positions
    return superseded


def rows_found(fault: str | None) -> Verdict:
    expected = "rows that equal the pre-image with the planned change"
    return Verdict.compare("digest", expected, fault or expected, _UNDO_IT)
