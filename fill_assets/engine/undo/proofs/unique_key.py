"""The second proof. A key that was on one row at the fill, and is on one row now, names the same row."""

import polars as pl

from fill_assets.engine.prepare.table_rows import TableRows
from fill_assets.engine.undo.proofs.moved import FOUND, MovedRows
from fill_assets.iceberg.table_state import TableState


def find(moved: MovedRows) -> pl.DataFrame:
    """The moved rows that their key identifies, and that still hold the version and the cells as written."""
    ours = moved.ours.filter("has_key")
    key_was_filled_since = moved.later.in_any_row.intersection(moved.spec.key)
    if not moved.spec.key or key_was_filled_since or ours.is_empty():
        return FOUND.to_frame()

    unique_now = _with_unique_key(moved, moved.state, ours)
    unique_now = unique_now.filter(pl.col("file").is_in(moved.files_since_the_commit))
    pairs = moved.unchanged(ours.join(unique_now, on="key", suffix="_now"))

    # The baseline tells whether the key was unique then. For a row that it lacks, only the prepare can tell.
    by_baseline = _unique_in_baseline(moved, pairs.filter("in_baseline"))
    by_prepare = _still_in_scope(moved, pairs.filter(~pl.col("in_baseline"), "unique_in_scope"))
    return pl.concat([by_baseline, by_prepare]).select("row", file="file_now", pos="pos_now")


def _with_unique_key(moved: MovedRows, state: TableState, ours: pl.DataFrame) -> pl.DataFrame:
    """The rows of a snapshot that have the key of one of `ours`, and share it with no other row."""
    everywhere = {path: state.live(path) for path in state.data_files}
    return moved.candidates(state, everywhere, ours).filter(pl.col("key").is_unique())


def _unique_in_baseline(moved: MovedRows, pairs: pl.DataFrame) -> pl.DataFrame:
    if pairs.is_empty():
        return pairs
    return pairs.join(_with_unique_key(moved, moved.baseline, pairs), on="key", how="semi")


def _still_in_scope(moved: MovedRows, pairs: pl.DataFrame) -> pl.DataFrame:
    """Prepare saw only its scope, so a row outside it may be another one that had the same key all along."""
    if pairs.is_empty() or not (moved.spec.where or moved.spec.filter):
        return pairs
    table = TableRows(moved.state, moved.spec.where, moved.spec.filter)
    files = set(pairs["file_now"].unique())
    in_scope = (
        pl.DataFrame({"pos_now": positions}).with_columns(file_now=pl.lit(file.file_path))
        for index, file in enumerate(table.files)
        if file.file_path in files
        for _, positions in table.in_scope(index)
    )
    return pl.concat([pairs.clear(), *(pairs.join(rows, on=["file_now", "pos_now"], how="semi") for rows in in_scope)])
