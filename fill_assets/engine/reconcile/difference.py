"""The rows that one snapshot shows and another does not, found by position and read as digests."""

from collections.abc import Callable, Collection, Iterator

from pyiceberg.manifest import DataFile
from pyroaring import BitMap

from fill_assets.engine.digest import DEFINITION, MODULUS, Digests, fingerprint, joined
from fill_assets.engine.reconcile.older.digests import digest_rows_by
from fill_assets.executor import in_order
from fill_assets.iceberg.rows import read_rows
from fill_assets.iceberg.table_state import TableState


def only_in(state: TableState, other: TableState) -> dict[str, BitMap]:
    """For each data file, the positions live in `state` and not in `other`."""
    differences = ((path, state.live(path) - other.live(path)) for path in state.data_files.among(state.touched(other)))
    return {path: positions for path, positions in differences if positions}


def file_digests(
    state: TableState, file: DataFile, positions: BitMap | None = None, definition: int = DEFINITION
) -> Digests:
    return joined(digest_rows_by(definition, rows.batch) for rows in read_rows(state, file, positions))


def digests_at(state: TableState, positions: dict[str, BitMap], definition: int = DEFINITION) -> Iterator[Digests]:
    return in_order(lambda path: file_digests(state, state.data_files[path], positions[path], definition), positions)


def net_fingerprint(
    before: TableState,
    after: TableState,
    unread: Collection[str],
    definition: int,
    total: Callable[[Digests], int] = fingerprint,
) -> int:
    """The fingerprint of the rows that came, less that of the rows that went. Rows that only moved cancel."""
    came = digests_at(after, only_in(after, before), definition)
    went = digests_at(
        before, {path: rows for path, rows in only_in(before, after).items() if path not in unread}, definition
    )
    return (sum(map(total, came)) - sum(map(total, went))) % MODULUS
