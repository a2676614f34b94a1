"""Checks the row lineage that new files store. What it must be is worked out here without the writer's steps."""

from collections.abc import Sequence

import numpy as np
from pyroaring import BitMap

from fill_assets.engine.verdict import NOTHING_COMMITTED, Verdict
from fill_assets.iceberg.entry_format import first_row_id
from fill_assets.iceberg.lineage import INHERITED, LAST_UPDATED, ROW_ID, Lineage, ids_to_text, stored_lineage
from fill_assets.iceberg.new_file import NewFile
from fill_assets.iceberg.positions import ranks, to_indices
from fill_assets.iceberg.table_state import TableState
from fill_assets.state.build import KeptLineage


def require_kept(
    state: TableState, original: str, written: BitMap, changed: BitMap, outputs: Sequence[NewFile]
) -> KeptLineage | None:
    """The `outputs` hold the `written` rows of `original`. Each keeps its id, and its sequence number unless `changed`.

    Return what a build records of that, which is nothing before format v3.
    """
    if not state.is_v3:
        return None
    file, positions = state.data_files[original], to_indices(written)
    are_changed = to_indices(ranks(written, changed & written))
    expected = stored_lineage(state, file)[positions]
    if (first := first_row_id(file)) is not None:
        without_id = expected.row_ids == INHERITED
        expected.row_ids[without_id] = first + positions[without_id]
    expected.last_updated[expected.last_updated == INHERITED] = state.sequence_number(original)
    expected.last_updated[are_changed] = INHERITED

    found = Lineage.joined(stored_lineage(state, output.entry(beside=file)) for output in outputs)
    for column, wanted, stored in (
        (ROW_ID, expected.row_ids, found.row_ids),
        (LAST_UPDATED, expected.last_updated, found.last_updated),
    ):
        is_kept = np.array_equal(wanted, stored)
        Verdict("digest", is_kept, f"the lineage of {original}", f"another {column.name}", NOTHING_COMMITTED).require()
    return KeptLineage(first, ids_to_text(expected.row_ids[are_changed]), expected.digest)
