"""Has DuckDB compare the cells that were converted on their way into a new file.

The writer and its verifier decode with the same library, so a value that it misreads would pass both. Columns that
are stored flat and in the table's own type need no conversion, and are left to the digests. So are those that the
file lacks, unless a default or a partition gives them a value.
"""

import tempfile
from collections.abc import Collection, Mapping
from pathlib import Path

import duckdb
import numpy as np
import pyarrow as pa
from pyiceberg.manifest import DataFile
from pyroaring import BitMap

from fill_assets import duck
from fill_assets.engine import duck_rows
from fill_assets.engine.digest import Digests, digest_together, joined
from fill_assets.engine.verdict import NOTHING_COMMITTED, CheckFailed, Verdict
from fill_assets.errors import Refused, first_line, is_the_machines
from fill_assets.iceberg.new_file import NewFile
from fill_assets.iceberg.positions import to_indices
from fill_assets.iceberg.rows import opened
from fill_assets.iceberg.table_state import TableState

_REMEDY = f"{NOTHING_COMMITTED} Compact that file with the engine that wrote it, then prepare again."


def require_carried(
    state: TableState,
    original: DataFile,
    positions: BitMap,
    outputs: list[NewFile],
    changed: Mapping[str, BitMap],
    columns: Collection[str] | None = None,
    converted_only: bool = True,
) -> None:
    """The `outputs` hold the rows of `original` at `positions`: the same but for each column's `changed` positions."""
    suspect = _converted(state, original) if converted_only else state.arrow_schema.names
    names = [name for name in suspect if columns is None or name in columns]
    if not (names and outputs):
        return
    expected, at = f"the cells of {original.file_path} carried as they were", to_indices(positions)
    try:
        before = _hashes(state, original, names)[:, at]
        after = np.concatenate([_hashes(state, output.entry(beside=original), names) for output in outputs], axis=1)
    except duckdb.Error as error:
        if is_the_machines(error):
            raise
        found = f"DuckDB cannot read {original.file_path} to compare it ({first_line(error)})"
        raise CheckFailed(Verdict("digest", False, expected, found, _REMEDY, conclusive=False)) from None
    for name, was, now in zip(names, before, after, strict=True):
        altered = np.setdiff1d(at[was != now], to_indices(changed.get(name, BitMap())))
        found = f"that DuckDB reads {len(altered):,} cells of {name} otherwise"
        Verdict("digest", not len(altered), expected, found, _REMEDY).require()


def row_hashes(state: TableState, rows: Mapping[str, BitMap]) -> Digests:
    """A hash of each of these rows as DuckDB reads it. It is never stored."""

    def of_file(path: str) -> Digests:
        cells = _hashes(state, state.data_files[path], state.arrow_schema.names)[:, to_indices(rows[path])]
        return digest_together(list(map(pa.array, cells.view(np.int64))), len(rows[path]))

    try:
        return joined(map(of_file, rows))
    except duckdb.Error as error:
        if is_the_machines(error):
            raise
        raise Refused(f"DuckDB cannot read the batch's rows ({first_line(error)}). Repair them by hand.") from None


def _converted(state: TableState, file: DataFile) -> list[str]:
    given = {*state.defaults, *(partition.source_id for partition in state.specs[file.spec_id].fields)}
    with opened(state, file) as stored:

        def is_converted(place: int, wanted: pa.DataType) -> bool:
            physical = stored.footer.schema.column(stored.leaves[place][0]).physical_type
            kinds = {str(kind).removeprefix("large_") for kind in (stored.schema.field(place).type, wanted)}
            return pa.types.is_nested(wanted) or physical == "INT96" or len(kinds) > 1

        fields = zip(state.schema.fields, state.arrow_schema.types, strict=True)
        return [
            f.name
            for f, kind in fields
            if (is_converted(stored.places[f.field_id], kind) if f.field_id in stored.places else f.field_id in given)
        ]


def _hashes(state: TableState, file: DataFile, names: list[str]) -> Digests:
    """A row for each column, with an element for each row of the file."""
    fields = [field for field in state.schema.fields if field.name in names]
    ids, hashes = [f.field_id for f in fields], (duck_rows.hashed(f"c{f.field_id}", f) for f in fields)
    with (
        state.store.range_cache(file.file_path, file.file_size_in_bytes) as cache,
        duck.connect(Path(tempfile.gettempdir())) as db,
    ):
        if len(ids) < len(state.schema.fields):
            duck_rows.fetch_columns(db, cache, ids)
        else:
            cache.fetch([range(cache.size)])
        scan = duck_rows.scan(db, state, file, cache.path)
        query = f"SELECT {', '.join(hashes)} FROM ({scan.sql}) ORDER BY pos"
        return np.stack([column.to_numpy() for column in db.execute(query, scan.parameters).to_arrow_table().columns])
