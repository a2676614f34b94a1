"""Every planned change, one line a cell, streamed from fill.parquet. The prepare is left as it is."""

import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

from fill_assets.engine.cells import single, spelled
from fill_assets.engine.prepare import checks
from fill_assets.engine.prepare.fill_file import FillFile, existing_values, is_changed
from fill_assets.engine.prepare.table_rows import TableRows
from fill_assets.engine.sections import differing_parts
from fill_assets.errors import Refused, UsageError
from fill_assets.iceberg.positions import Indices
from fill_assets.iceberg.table_state import TableState
from fill_assets.names import matching_name, nearest
from fill_assets.request import Rows
from fill_assets.state import receipt
from fill_assets.state.receipt import Prepared
from fill_assets.state.spec import FILE, POSITION, where_of
from fill_assets.storage.files import whole_file

_TEXT = pa.large_string()
_ROWS_AT_A_TIME = 1 << 15


def diff(
    prepared: Prepared, request: Rows, named: Sequence[str], load: Callable[[], TableState]
) -> tuple[pa.Schema, Iterator[pa.Table]]:
    """The changes to the `named` columns, or else to all. The table is loaded only to find a scope's rows."""
    checks.digest_matches(prepared).require()
    spec, fill = prepared.receipt.spec, FillFile(prepared.file(receipt.FILL))
    if odd := [name for name in named if matching_name(name, spec.columns) is None]:
        raise UsageError(f"The prepare fills no column {odd[0]}. {nearest(odd[0], spec.columns)}")
    columns = [name for name in spec.columns if not named or matching_name(name, named)]
    chosen = _in_scope(prepared, fill, request, load()) if request.scope.is_narrowed else None
    types = {name: fill.schema.field(name).type for name in (*spec.key, *columns)}
    key = {name: types[name] for name in spec.key} or {FILE: _TEXT, POSITION: pa.int64()}
    schema = pa.schema([*key.items(), *((spec.own(name), _TEXT) for name in ("column", "before", "after"))])

    def lines() -> Iterator[pa.Table]:
        for path in fill.rows_by_file() if chosen is None else chosen:
            if not (changing := fill.changed_columns(path, columns)):
                continue
            for changes in fill.changes(path, {name: types[name] for name in (*spec.key, *changing)}):
                if chosen is not None:
                    changes = changes.filter(np.isin(changes[POSITION].to_numpy(), chosen[path]))
                if not spec.key:
                    changes = changes.append_column(FILE, pa.repeat(pa.scalar(path, _TEXT), changes.num_rows))
                for start in range(0, changes.num_rows, _ROWS_AT_A_TIME):
                    yield _by_cell(changes.slice(start, _ROWS_AT_A_TIME), list(key), changing, schema)

    return schema, lines()


def _in_scope(prepared: Prepared, fill: FillFile, request: Rows, now: TableState) -> dict[str, Indices]:
    state = (now.at(prepared.receipt.snapshot) or now).in_schema(prepared.receipt.schema_id)
    planned = fill.rows_by_file()
    if not planned.keys() <= state.data_files.keys():
        raise Refused("The snapshot that prepare read is gone, so its rows cannot be narrowed. Leave the scope out.")
    table = TableRows(state, where_of(state, request), request.scope.filter)
    indices = (index for index in table.in_reach if table.files[index].file_path in planned)
    return {table.files[index].file_path: at for index in indices for _, at in table.in_scope(index)}


def _by_cell(changes: pa.Table, key: list[str], columns: Sequence[str], schema: pa.Schema) -> pa.Table:
    rows, cells = [], []
    for name in columns:
        rows.append(at := np.flatnonzero(is_changed(changes, name)))
        sides = [spelled(side.take(at)) for side in (existing_values(changes, name), single(changes[name]))]
        cells.append(pa.table([pa.repeat(pa.scalar(name, _TEXT), len(at)), *sides], ["column", "before", "after"]))
    order = np.argsort(of_rows := np.concatenate(rows), kind="stable")
    return pa.table(
        [*changes.select(key).take(of_rows[order]).columns, *pa.concat_tables(cells).take(order).columns], schema
    )


def save(schema: pa.Schema, lines: Iterator[pa.Table], path: Path) -> int:
    """Write the lines as CSV or Parquet, and return their number."""
    if (kind := path.suffix.lower()) not in (".csv", ".parquet"):
        raise UsageError(f"{path} ends in neither .csv nor .parquet. Name the file as one of those.")
    count, as_text = 0, pa.schema((name, _TEXT) for name in _inert(pa.array(schema.names)).to_pylist())
    open_csv = partial(pyarrow.csv.CSVWriter, schema=as_text)
    open_parquet = partial(pq.ParquetWriter, schema=schema, compression="zstd")
    with whole_file(path) as scratch, open_csv(scratch) if kind == ".csv" else open_parquet(scratch) as out:
        for table in lines:
            out.write_table(pa.table([_inert(spelled(c)) for c in table.columns], as_text) if kind == ".csv" else table)
            count += table.num_rows
    return count


def _inert(text: pa.Array) -> pa.Array:
    """Put an apostrophe before each cell that a spreadsheet would take for a formula. A negative number is none."""
    starts = pc.is_in(pc.binary_slice(text.cast(pa.large_binary()), 0, 1), pa.array([*"=+-@\t\r"], pa.large_binary()))
    if not starts.true_count:
        return text
    is_number = pc.match_substring_regex(text, r"^-\d+(\.\d+)?(e[+-]?\d+)?$")
    return pc.if_else(is_number, text, pc.replace_substring_regex(text, r"^([=+\-@\t\r])", r"'\1"))


def as_lines(schema: pa.Schema, lines: Iterator[pa.Table]) -> Iterator[str]:
    """Tab-separated text, some lines at a time. On a terminal, long values are cut down to where they differ."""
    yield "\t".join(schema.names)
    for table in lines:
        rows: list[Sequence[str | None]] = list(zip(*(spelled(c).to_pylist() for c in table.columns), strict=True))
        if sys.stdout.isatty():
            rows = [(*row[:-2], *differing_parts(row[-2], row[-1], 40)) for row in rows]
        if rows:
            yield "\n".join("\t".join("NULL" if c is None else c.translate(_ESCAPES) for c in row) for row in rows)


_ESCAPES = str.maketrans({"\t": "\\t", "\n": "\\n", "\r": "\\r"})
