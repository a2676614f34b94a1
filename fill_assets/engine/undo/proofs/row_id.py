"""The proof of format v3. A row keeps its id through every update and compaction, and no other row ever has it."""

import numpy as np
import polars as pl

from fill_assets import executor
from fill_assets.engine.undo.proofs.moved import FOUND, MovedRows, places_of
from fill_assets.executor import in_order
from fill_assets.iceberg.lineage import INHERITED, ids_from_text, read_lineage
from fill_assets.iceberg.positions import Indices, to_indices
from fill_assets.iceberg.table_state import TableState
from fill_assets.state.build import Build, Edit
from fill_assets.state.states import Line


def is_possible(build: Build) -> bool:
    """It is not for a batch that was committed before the table's upgrade."""
    return all(edit.lineage for edit in build.edits)


def find(moved: MovedRows, build: Build) -> pl.DataFrame:
    """The moved rows whose id is on one live row, which still holds the key, the version and the cells as written."""
    ids = pl.concat(frame for edit in build.edits for frame in _as_written(moved.commit, edit))
    ours = moved.written.join(ids, on=["file", "pos"])
    sought = ours["row_id"].to_numpy()
    of_files = in_order(lambda path: _rows_with_ids(moved.state, path, sought), moved.files_since_the_commit)
    now = pl.concat([ids.clear(), *of_files]).filter(pl.col("row_id").is_unique())
    if now.is_empty():
        return FOUND.to_frame()
    now = now.join(moved.candidates(moved.state, places_of(now), ours), on=["file", "pos"])
    pairs = moved.unchanged(ours.join(now, on="row_id", suffix="_now"))
    return pairs.select("row", file="file_now", pos="pos_now")


def _as_written(commit: Line, edit: Edit) -> list[pl.DataFrame]:
    """For each new file, the positions of its changed rows and their ids."""
    assert edit.lineage is not None
    changed = to_indices(edit.planned_positions() & edit.written_positions())
    row_ids = ids_from_text(edit.lineage.changed_row_ids, len(changed))
    frames = [_frame("", changed[:0], row_ids[:0])]
    for output, origins in edit.outputs_with_positions():
        positions = np.flatnonzero(np.isin(to_indices(origins), changed, kind="table"))
        stored, row_ids = row_ids[: len(positions)], row_ids[len(positions) :]
        if (first := commit.first_row_ids.get(output.path)) is not None:
            stored = np.where(stored == INHERITED, first + positions, stored)
        frames.append(_frame(output.path, positions, stored))
    return frames


@executor.task
def _rows_with_ids(state: TableState, path: str, sought: Indices) -> pl.DataFrame:
    live = to_indices(state.live(path))
    rows = _frame(path, live, read_lineage(state, path).row_ids[live])
    return rows.filter(pl.col("row_id").is_in(pl.Series(sought).implode()))


def _frame(path: str, positions: Indices, row_ids: Indices) -> pl.DataFrame:
    return pl.DataFrame({"pos": positions, "row_id": row_ids}).with_columns(file=pl.lit(path))
