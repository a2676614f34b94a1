"""The second proof, with the table's identifier fields in the place of a fill's key that repeats.

A pre-image does not hold them, so they are read from the commit's own files, while a kept snapshot shows the row there.
"""

from dataclasses import replace

import numpy as np
import polars as pl
import pyarrow as pa

from fill_assets.engine.undo.proofs import unique_key
from fill_assets.engine.undo.proofs.moved import FOUND, UNIQUE, MovedRows, places_of
from fill_assets.iceberg.table_state import cells_at


def find(moved: MovedRows, found_by_key: pl.DataFrame) -> pl.DataFrame:
    """The moved rows that the identifier fields identify, among those that their key did not."""
    spec, identifier = moved.spec, _identifier_fields(moved)
    sought = moved.ours.filter("in_baseline").join(found_by_key, on="row", how="anti")
    is_usable = bool(identifier) and set(identifier) != set(spec.key) and set(identifier).isdisjoint(spec.columns)
    if not is_usable or sought.is_empty():
        return FOUND.to_frame()

    # The fill's key becomes a part of the version, which must still be as it was written.
    version = tuple(name for name in spec.identity if name not in identifier)
    rows = _with_columns(moved, sought, [name for name in identifier if name not in spec.identity])
    unknown_to_prepare = pa.repeat(False, rows.num_rows)
    rows = rows.drop_columns(UNIQUE).append_column(UNIQUE, unknown_to_prepare)
    found = unique_key.find(replace(moved, spec=replace(spec, key=identifier, version=version), rows=rows))
    return found.join(sought, on="row", how="semi").join(found_by_key, on=["file", "pos"], how="anti")


def _identifier_fields(moved: MovedRows) -> tuple[str, ...]:
    """There are none unless they are whole columns, and the table had the same ones at the baseline."""
    now, snapshot = moved.state.schema, moved.baseline.snapshot
    then = moved.state.table.schemas().get(snapshot.schema_id) if snapshot and snapshot.schema_id is not None else None
    columns = [column for column in now.fields if column.field_id in now.identifier_field_ids]
    field_ids = {column.field_id for column in columns}
    if then is None or not (field_ids == set(now.identifier_field_ids) == set(then.identifier_field_ids)):
        return ()
    return tuple(column.name for column in columns)


def _with_columns(moved: MovedRows, sought: pl.DataFrame, names: list[str]) -> pa.Table:
    """The moved rows with these columns as the commit wrote them. They are NULL in a row that is not sought."""
    rows = moved.rows
    if not names:
        return rows
    in_file_order = sought.sort("file", "pos")
    cells = pa.Table.from_batches(cells_at(moved.baseline, places_of(in_file_order), names))

    place_in_cells = np.full(rows.num_rows, -1)
    place_in_cells[in_file_order["row"].to_numpy()] = np.arange(cells.num_rows)
    cells = cells.take(pa.array(place_in_cells, mask=place_in_cells < 0))
    for name in names:
        rows = rows.append_column(name, cells[name])
    return rows
