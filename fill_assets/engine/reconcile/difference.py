"""The rows that one snapshot shows and another does not, found by position and read as digests."""

from collections.abc import Callable, Collection, Iterator

from pyiceberg.manifest import DataFile
from pyroaring import BitMap

from fill_assets.engine.digest import MODULUS, Digests, fingerprint, joined
from fill_assets.engine.reconcile.digest_kinds import digest_rows_by
from fill_assets.executor import in_order
from fill_assets.iceberg.rows import read_rows
from fill_assets.iceberg.table_state import TableState
from fill_assets.state.build import DigestKind


def only_in(state: TableState, other: TableState) -> dict[str, BitMap]:
    """For each data file, the positions live in `state` and not in `other`."""
    differences = ((path, state.live(path) - other.live(path)) for path in state.data_files.among(state.touched(other)))
    return {path: positions for path, positions in differences if positions}


def file_digests(
    state: TableState, file: DataFile, positions: BitMap | None = None, kind: DigestKind = DigestKind.CURRENT
) -> Digests:
    return joined(digest_rows_by(kind, rows.batch) for rows in read_rows(state, file, positions))


def digests_at(
    state: TableState, positions: dict[str, BitMap], kind: DigestKind = DigestKind.CURRENT
) -> Iterator[Digests]:
    return in_order(lambda path: file_digests(state, state.data_files[path], positions[path], kind), positions)


def net_fingerprint(
    before: TableState,
    after: TableState,
    unread: Collection[str],
    kind: DigestKind,
    total: Callable[[Digests], int] = fingerprint,
) -> int:
    """The fingerprint of the added rows, less that of the removed ones. Rows that only moved cancel."""
    added = only_in(after, before)
    removed = {path: rows for path, rows in only_in(before, after).items() if path not in unread}
    gained = sum(map(total, digests_at(after, added, kind)))
    lost = sum(map(total, digests_at(before, removed, kind)))
    return (gained - lost) % MODULUS
