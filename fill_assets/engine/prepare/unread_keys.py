"""Finds the changed rows whose key is also on a row that the prepare did not read. An undo must know of those.

Only key columns are read, and only of files whose bounds allow such a key. Iceberg does not enforce that identifier
fields are unique, so they are no exception.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial

import numpy as np
from pyroaring import BitMap

from fill_assets.engine.cells import not_null, single
from fill_assets.engine.digest import Digests, digest_together, joined
from fill_assets.engine.prepare.fill_file import FillFile
from fill_assets.engine.prepare.table_rows import TableRows
from fill_assets.iceberg.column_bounds import may_share_a_value
from fill_assets.iceberg.positions import Indices, from_indices, to_indices
from fill_assets.iceberg.rows import StoredFile
from fill_assets.state.spec import POSITION

_ROWS_AT_ONCE = 4_000_000


def shared(
    table: TableRows, fill: FillFile, key: Sequence[str], changes: Mapping[int, int]
) -> Iterator[tuple[int, BitMap, int]]:
    """`changes` counts the changed rows by file. Yield a file's index, such rows of it, and how many keys they have."""
    schema = table.state.schema
    if not (key and table.only):
        return
    rest = table.reading({path: table.state.live(path) - read for path, read in table.only.items()})
    unread = [index for index in rest.in_reach if rest.files[index].file_path in table.only]
    columns = [field for field in schema.fields if field.name in key]
    for group in _groups(changes):
        tests = [may_share_a_value(table.state, column, [table.files[i] for i in group]) for column in columns]
        if suspects := [index for index in unread if all(test(rest.files[index]) for test in tests)]:
            changed = {index: _changed_keys(table, fill, index, key) for index in group}
            found = _found_in(rest, suspects, key, np.unique(joined(digests for _, digests in changed.values())))
            for index, (positions, digests) in changed.items():
                is_shared = np.isin(digests, found)
                yield index, from_indices(positions[is_shared]), len(np.unique(digests[is_shared]))


def _groups(changes: Mapping[int, int]) -> Iterator[list[int]]:
    group, rows = [], 0
    for index, count in changes.items():
        group.append(index)
        rows += count
        if rows >= _ROWS_AT_ONCE:
            yield group
            group, rows = [], 0
    if group:
        yield group


def _changed_keys(table: TableRows, fill: FillFile, index: int, key: Sequence[str]) -> tuple[Indices, Digests]:
    types = {name: table.state.arrow_schema.field(name).type for name in key}
    positions, digests = [to_indices(BitMap())], []
    for changes in fill.changes(table.files[index].file_path, types):
        cells = [single(changes[name]) for name in key]
        has_key = np.logical_and.reduce(list(map(not_null, cells)))
        positions.append(changes[POSITION].to_numpy()[has_key])
        digests.append(digest_together(cells, changes.num_rows)[has_key])
    return np.concatenate(positions), joined(digests)


def _found_in(table: TableRows, files: list[int], key: Sequence[str], wanted: Digests) -> Digests:
    """Those of the ascending digests that a row of these files has. It stops once it has found them all."""
    is_found = np.zeros(len(wanted), bool)
    for index in reversed(files):
        if is_found.all():
            break
        for digests in table.scan(index, partial(_digests, key), key):
            at = np.searchsorted(wanted[:-1], digests)
            is_found[at[wanted[at] == digests]] = True
    return wanted[is_found]


def _digests(key: Sequence[str], file: StoredFile, positions: Indices) -> Iterator[Digests]:
    for _, batch in file.rows(positions, key):
        yield digest_together([single(batch[name]) for name in key], batch.num_rows)
