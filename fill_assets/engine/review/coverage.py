"""How many rows have a value in each column, by agency and by posted year."""

from collections.abc import Collection, Sequence

import numpy as np
import polars as pl
import pyarrow as pa

from fill_assets.comments.record.columns import AGENCY
from fill_assets.engine.prepare.fill_file import POSITION, FillFile
from fill_assets.engine.prepare.matching import is_stated
from fill_assets.engine.write.apply import align, apply
from resources.catalog.rows import read_rows
from resources.catalog.state import TableState
from resources.workers import in_order

POSTED = "posted_date"
ROWS = "_rows"
GROUPS = ("_agency", "_year")


def coverage(
    state: TableState, columns: Sequence[str], forecast: FillFile | None = None, unwritten: Collection[str] = ()
) -> pl.DataFrame:
    """A row per agency and year, with its rows and each column's values.

    The `unwritten` files are counted as they will be once `forecast` is applied to them.
    """
    present = [name for name in columns if name in state.schema.column_names]

    def count(batch: pa.RecordBatch) -> pl.DataFrame:
        agency, posted = (
            pl.Series(batch[name]).cast(pl.String) if name in batch.column_names else pl.Series([None], dtype=pl.String)
            for name in (AGENCY, POSTED)
        )
        stated = {name: is_stated(batch[name]) for name in present}
        frame = pl.DataFrame({ROWS: np.ones(batch.num_rows, bool), **stated})
        frame = frame.with_columns(_agency=agency, _year=posted.str.slice(0, 4))
        return frame.group_by(GROUPS).agg(pl.all().sum().cast(pl.Int64))

    def count_file(path: str) -> list[pl.DataFrame]:
        stream = read_rows(state, state.data_files[path], state.live(path), [AGENCY, POSTED, *present])
        if forecast and path in unwritten:
            return [count(apply(rows, present)) for rows in align(stream, forecast.changes(path, [POSITION, *present]))]
        return [count(rows.batch) for rows in stream]

    empty = pl.DataFrame(schema=dict.fromkeys(GROUPS, pl.String) | dict.fromkeys([ROWS, *present], pl.Int64))
    counted = pl.concat([empty, *(frame for frames in in_order(count_file, state.data_files) for frame in frames)])
    absent = {name: pl.lit(0) for name in columns if name not in present}
    return counted.group_by(GROUPS).sum().with_columns(pl.col(GROUPS).fill_null("none"), **absent)


def nulls(state: TableState, columns: Sequence[str]) -> dict[str, int]:
    counts = coverage(state, columns)
    return {name: int(counts[ROWS].sum()) - int(counts[name].sum()) for name in columns}
