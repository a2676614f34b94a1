"""Values from a query. Its result waits on disk, as source rows like those of a file."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from fill_assets.advice import Advice, Option
from fill_assets.engine import spool
from fill_assets.engine.cells import single, spelled
from fill_assets.engine.digest import digest_cells, json_digest
from fill_assets.engine.sources.headers import Naming
from fill_assets.engine.sources.query import in_duckdb, in_postgres, in_sqlite, over_catalog
from fill_assets.engine.sources.query.result import Result
from fill_assets.engine.sources.query.text import on_one_line, statement
from fill_assets.engine.sources.values import DeferredUnits, SourceRows, Unit, unit_runs
from fill_assets.errors import Refused
from fill_assets.executor import in_order
from fill_assets.iceberg.positions import Indices
from fill_assets.iceberg.table_state import TableState
from fill_assets.names import alike
from fill_assets.request import POSTGRES, FromQuery

_SUBJECT = "The query's result"


def open_query(
    state: TableState, source: FromQuery, naming: Naming, snapshots: Mapping[str, int | None] | None, scratch: Path
) -> SourceRows:
    """A query is the same source whatever it returns, so that an interrupted fill is known again by its text."""
    sql = statement(source.query)
    if source.database:
        result = _open_database(source.database, sql, scratch)
    else:
        result = over_catalog.open_query(state, sql, snapshots, scratch)
    offered = naming.offered(_SUBJECT, result.schema.names)
    headers = naming.paired(offered)
    naming.require(_SUBJECT, headers, (*naming.key, *naming.version), "Add it to the SELECT.")
    # With a key such as parent_id or id + 1, one row's cells go to another row.
    shifts_the_key = not all(alike(n, [headers[n]]) and alike(n, result.passed_on) for n in naming.key)
    rows = SourceRows(
        on_one_line(sql) + (f" (in {source.database})" if source.database else ""),
        DeferredUnits(partial(_spooled, result, headers, scratch)),
        {name: result.schema.field(header).type for name, header in offered.items()},
        json_digest([sql, result.snapshots], length=64),
        sorted(naming.incidental(offered)),
        known_as=json_digest([sql, source.database], length=64),
        snapshots=result.snapshots,
        own_reads=result.own_reads,
        mixes_own_rows=result.mixes_own_rows or shifts_the_key,
    )
    return _as_found(rows, has_numerics=source.database.startswith(POSTGRES)) if source.database else rows


def _open_database(database: str, sql: str, scratch: Path) -> Result:
    if database.startswith(POSTGRES):
        return in_postgres.open_database(database, sql)
    remedy = Advice("Check {}.", Option("database"))
    if not Path(database).is_file():
        raise Refused(f"There is no file {database}.", remedy)
    with open(database, "rb") as file:
        header = file.read(16)
    if header.startswith(b"SQLite format 3"):
        return in_sqlite.open_file(database, sql)
    if header[8:12] == b"DUCK":
        return in_duckdb.open_file(database, sql, scratch)
    raise Refused(f"{database} is a file of neither SQLite nor DuckDB.", remedy)


def _spooled(result: Result, headers: Mapping[str, str], scratch: Path) -> list[Unit]:
    def pieces(batches: Iterator[pa.RecordBatch]) -> Iterator[tuple[int, pa.Table]]:
        start = 0
        for run in unit_runs(batches, lambda batch: (batch.num_rows, batch.nbytes)):
            tables = (pa.table(batch).rename_columns(result.schema.names) for batch in run)
            cells = pa.concat_tables(tables, promote_options="permissive")
            yield start, cells
            start += cells.num_rows

    with closing(result.batches()) as batches:
        return list(in_order(lambda piece: _unit(*piece, headers, scratch), pieces(batches)))


def _unit(start: int, cells: pa.Table, headers: Mapping[str, str], scratch: Path) -> Unit:
    path = scratch / f"query-{start}"
    spool.dump([cells.combine_chunks()], cells.schema, path, "lz4")
    return Unit(cells.num_rows, partial(_load, path, headers), partial(_origins, start))


def _load(path: Path, headers: Mapping[str, str], names: Sequence[str]) -> pa.Table:
    with pa.OSFile(str(path)) as file:
        cells = spool.load(file)
    return pa.table({name: cells[headers[name]] for name in names})


def _origins(start: int, indices: Indices) -> pa.Array:
    return pa.array([f"the query, row {start + index + 1}" for index in indices.tolist()], pa.large_string())


def _as_found(rows: SourceRows, has_numerics: bool) -> SourceRows:
    """A database has no snapshot, and leaves some types open. So its rows give both the checksum and those types.

    The checksum is a sum, since the rows may come in any order.
    """
    types, total = dict(rows.types), 0
    numerics = [name for name, kind in types.items() if has_numerics and kind == in_postgres.NUMERIC]
    scales = dict.fromkeys(numerics, 0)
    open_types = [name for name, kind in types.items() if pa.types.is_null(kind)]
    for unit in rows.units:
        cells = unit.load(list(types))
        total += int(digest_cells(enumerate(spelled(single(column)) for column in cells.columns), unit.rows).sum())
        types |= {name: cells[name].type for name in open_types}  # They only widen from one unit to the next.
        scales = {name: max(scale, _scale(cells[name])) for name, scale in scales.items()}
    types |= {name: pa.decimal128(38, min(scale, 38)) for name, scale in scales.items()}
    return replace(rows, types=types, sha256=json_digest([rows.known_as, total % (1 << 64)], length=64))


def _scale(numbers: pa.ChunkedArray) -> int:
    """The most digits that any of these texts has after its point."""
    fractions = pc.replace_substring_regex(numbers, r"^[^.]*\.?", "", max_replacements=1)
    return int(pc.max(pc.utf8_length(fractions)).as_py() or 0)
