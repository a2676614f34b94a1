"""Checks a commit that is in the table: its place in the history, its counts and its rows."""

from collections.abc import Collection

import numpy as np
from pyroaring import BitMap

from fill_assets.digest import MODULUS, fingerprint
from fill_assets.journal.build import Build, read_preimage
from fill_assets.journal.difference import file_digests, net_fingerprint
from fill_assets.journal.journal import Journal
from fill_assets.journal.states import Attempt
from fill_assets.verdict import Verdict
from resources.catalog.positions import to_indices
from resources.catalog.state import TableState

_UNDO_IT = "Undo the batch before anything else."
_OTHER_ROWS = "other rows"


def files_as_sent(before: TableState, after: TableState, attempt: Attempt) -> Verdict:
    """The snapshot is the one child of the checked one, and adds and removes exactly what was sent."""
    had, has = ({e.data_file.file_path: e.data_file.record_count for e in s.live_entries} for s in (before, after))
    expected = {path: rows for path, rows in had.items() if path not in attempt.removed} | attempt.added
    stray = sorted(path for path in expected.keys() | has.keys() if expected.get(path) != has.get(path))
    children = [
        s.snapshot_id for s in after.history() if s.parent_snapshot_id == attempt.snapshot["parent-snapshot-id"]
    ]
    return Verdict(
        "snapshot",
        not stray and children == [after.snapshot_id],
        f"the one child of {attempt.snapshot['parent-snapshot-id']}, with only the batch's files added and removed",
        f"children {children}, and {len(stray)} other files" + (f", such as {stray[0]}" if stray else ""),
        _UNDO_IT,
    )


def rows_balance(before: TableState, after: TableState, net_rows: int) -> Verdict:
    return Verdict.compare("count", f"{before.row_count + net_rows:,} rows", f"{after.row_count:,} rows", _UNDO_IT)


def rows_as_planned(before: TableState, after: TableState, expected: int, unread: Collection[str]) -> Verdict:
    """Read every row that the commit touched, but for those of the `unread` files."""
    return rows_found(None if net_fingerprint(before, after, unread) == expected else _OTHER_ROWS)


def planned_fingerprint(journal: Journal, build: Build, before: TableState) -> int:
    """The net fingerprint that a sound commit of this build on `before` has."""
    net = 0
    for edit in build.edits:
        preimage = read_preimage(journal, build, edit, ["_pos", "digest_before", "digest_after"])
        live = np.isin(preimage["_pos"].to_numpy(), to_indices(before.live(edit.source)))
        net += fingerprint(preimage["digest_after"].to_numpy()[live])
        net -= fingerprint(preimage["digest_before"].to_numpy()[live])
    return net % MODULUS


def rows_as_built(after: TableState, build: Build) -> Verdict:
    """For a commit whose parent has expired: its new files hold the right rows, and the old rows are gone."""
    sound = all(
        all(output.path in after.data_files for output in edit.outputs)
        and not after.live(edit.source) & edit.written_positions()
        and sum(fingerprint(file_digests(after, o.entry())) for o in edit.outputs) % MODULUS == edit.fingerprint
        for edit in build.edits
    )
    return rows_found(None if sound else _OTHER_ROWS)


def superseded_rows(after: TableState, build: Build) -> dict[str, BitMap]:
    """For each source file, the planned rows that the commit did not change because they had been deleted."""
    superseded = {}
    for edit in build.edits:
        positions = edit.planned_positions() - edit.written_positions()
        for output, sources in edit.sources_of_outputs():
            carried = BitMap(range(output.rows)) - after.live(output.path)
            positions |= BitMap(sources[index] for index in carried if index < len(sources))
        if positions := positions & edit.planned_positions():
            superseded[edit.source] = positions
    return superseded


def rows_found(fault: str | None) -> Verdict:
    expected = "rows that equal the pre-image with the planned change"
    return Verdict.compare("digest", expected, fault or expected, _UNDO_IT)
