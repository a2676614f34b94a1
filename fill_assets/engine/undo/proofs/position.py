"""The first proof. Data files never change, so a row that is live where the commit put it is the commit's row."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from fill_assets.engine.cells import Mask
from fill_assets.iceberg.positions import Indices, to_indices
from fill_assets.iceberg.table_state import TableState
from fill_assets.state.build import Edit
from fill_assets.state.spec import POSITION
from fill_assets.state.states import Line


def is_in_place(state: TableState, path: str, positions: Indices) -> Mask:
    return np.isin(positions, to_indices(state.live(path)), kind="table")


def where_written(commit: Line, edit: Edit, changes: Iterator[pa.Table]) -> Iterator[tuple[str, pa.Table]]:
    """Readdress changes from the original file to the commit's new files, leaving out those that it never made."""
    outputs = [(output.path, to_indices(origins)) for output, origins in edit.outputs_with_positions()]
    committed = to_indices(edit.written_positions() - commit.superseded_in(edit.original))
    for rows in changes:
        rows = rows.filter(np.isin(rows[POSITION].to_numpy(), committed, kind="table"))
        positions = rows[POSITION].to_numpy()
        for path, origins in outputs:
            start, stop = np.searchsorted(positions, (origins[0], origins[-1] + 1))
            if start < stop:
                new_positions = np.searchsorted(origins, positions[start:stop])
                yield path, rows[start:stop].set_column(0, POSITION, pa.array(new_positions))
