"""Finds the data files whose deleted rows hold the values that a fill blanks, so that it rewrites them too."""

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from fill_assets import executor
from fill_assets.engine.cells import not_null, single
from fill_assets.engine.digest import Digests, digest_together, joined
from fill_assets.engine.prepare.fill_file import FillFile, existing_values, is_blanked
from fill_assets.executor import in_order
from fill_assets.iceberg.positions import every
from fill_assets.iceberg.rows import read_rows
from fill_assets.iceberg.table_state import TableState


def files_hiding(state: TableState, fill: FillFile, key: Sequence[str], column: str) -> set[str]:
    """The files with a deleted row that has a value in `column`, and the key of a row in which that is blanked.

    Without a key, the value itself is sought. The scope does not apply: a row may have moved into it since.
    """
    paths = [path for path, file in state.data_files.items() if len(state.live(path)) < file.record_count]
    if not paths:
        return set()
    blanked = np.unique(joined(_blanked_rows(state, fill, key, column)))

    def hides_one(path: str) -> bool:
        return bool(np.isin(_deleted_rows(state, path, key, column), blanked).any())

    return {path for path, hides in zip(paths, in_order(hides_one, paths), strict=True) if hides}


def _blanked_rows(state: TableState, fill: FillFile, key: Sequence[str], column: str) -> Iterator[Digests]:
    types = {name: state.arrow_schema.field(name).type for name in (*key, column)}
    for path in fill.rows_by_file():
        for changes in fill.changes(path, types):
            existing = existing_values(changes, column)
            yield _digests(changes, key, existing)[is_blanked(single(changes[column]), existing)]


@executor.task
def _deleted_rows(state: TableState, path: str, key: Sequence[str], column: str) -> Digests:
    file = state.data_files[path]
    deleted = read_rows(state, file, every(file.record_count) - state.live(path), [*key, column])
    return joined(_digests(batch, key, batch[column])[not_null(batch[column])] for _, batch in deleted)


def _digests(rows: pa.Table | pa.RecordBatch, key: Sequence[str], values: pa.Array) -> Digests:
    return digest_together([single(rows[name]) for name in key] or [values], rows.num_rows)
