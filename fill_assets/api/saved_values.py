"""Values that a program holds in memory, as a file in the work directory, which `explain` can read later."""

import os
import secrets
import sys
from collections.abc import Iterable
from functools import partial
from pathlib import Path

import duckdb
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
from polars.datatypes import unpack_dtypes
from pyiceberg.table import BaseScan, DataScan, StaticTable, Table

from fill_assets.duck import quoted
from fill_assets.engine.sources.sql.expression import exact
from fill_assets.engine.sources.values import UNIT_ROWS
from fill_assets.errors import Refused, UsageError, first_line
from fill_assets.iceberg.arrow_types import UnknownType, known_field, known_values
from fill_assets.iceberg.projection import children
from fill_assets.iceberg.scans import scanned
from fill_assets.state.receipt import all_prepared, saved_source
from fill_assets.state.workdir import WorkDir
from fill_assets.storage.files import whole_file


def as_flags(values: object, table: Table, work: WorkDir) -> dict[str, str | Path]:
    """Give the `from` or the `from_table` that `values` stands for."""
    if values is None:
        return {}
    if isinstance(values, str | os.PathLike):
        return {"from": os.fspath(values)}
    if isinstance(values, Table) and _is_beside(values, table):
        return {"from_table": ".".join(values.name())}
    path = work.saved_values / f"{secrets.token_hex(4)}.parquet"
    try:
        save = partial(_sink, values) if isinstance(values, pl.LazyFrame) else partial(_save, *_stream(values))
        work.create()
        with whole_file(path) as scratch:
            save(scratch)
    except (pa.ArrowException, pl.exceptions.PolarsError, duckdb.Error, ValueError, UnknownType) as error:
        raise Refused(f"The values cannot be read as a table ({first_line(error)}). Check their types.") from None
    return {"from": path}


def _sink(frame: pl.LazyFrame, path: Path) -> None:
    _require_arrow_types(frame.collect_schema())
    frame.sink_parquet(path)


def _require_arrow_types(schema: pl.Schema) -> None:
    """polars would hand these over as bare bytes."""
    for name, kind in schema.items():
        for part in unpack_dtypes(kind):
            if str(part) in ("Object", "Int128", "UInt128"):
                raise Refused(f"The column {name} cannot be read: {UnknownType(part)}. Cast it, or drop it.")


def _is_beside(source: Table, table: Table) -> bool:
    theirs, ours = source.catalog, table.catalog
    return not isinstance(source, StaticTable) and (theirs.name, theirs.properties) == (ours.name, ours.properties)


def _stream(values: object) -> tuple[pa.Schema, Iterable[pa.RecordBatch]]:
    if isinstance(values, Table | DataScan):
        return scanned(values.scan() if isinstance(values, Table) else values)
    if isinstance(values, BaseScan) and hasattr(values, "to_arrow_batch_reader"):
        values = values.to_arrow_batch_reader()
    if (pandas := sys.modules.get("pandas")) and isinstance(values, pandas.DataFrame):
        values = pa.Table.from_pandas(values, preserve_index=True)  # Its own stream omits an index that is a range.
    if isinstance(values, pl.DataFrame):
        _require_arrow_types(values.schema)
    if not hasattr(values, "__arrow_c_stream__"):
        raise UsageError(
            f"values is a {type(values).__name__}. Give a path, an Arrow table, a DataFrame or a pyiceberg table."
        )
    if isinstance(values, duckdb.DuckDBPyRelation):
        selected = zip(exact(values, values.columns), values.columns, strict=True)
        values = values.project(", ".join(f"{sql} AS {quoted(name)}" for sql, name in selected))
    stream = pa.RecordBatchReader.from_stream(values)
    return stream.schema, stream


def _save(given: pa.Schema, batches: Iterable[pa.RecordBatch], path: Path) -> None:
    """Write the values as Parquet. A column of an unknown type keeps it, so that it is refused only if it is used."""
    fields, unknown = [], set()
    for field in given:
        try:
            fields.append(known_field(field))
        except UnknownType:
            fields.append(field)
            unknown.add(field.name)
    schema = pa.schema(fields, {"pandas": given.metadata[b"pandas"]} if given.pandas_metadata else None)
    needs_arrows_types = bool(unknown) or any(_holds_a_duration(field.type) for field in schema)
    with pq.ParquetWriter(path, schema, store_schema=needs_arrows_types, write_page_checksum=True) as out:
        if given.pandas_metadata and not needs_arrows_types:
            out.add_key_value_metadata({"pandas": given.metadata[b"pandas"]})
        for batch in batches:
            named = zip(batch.column_names, batch.columns, strict=True)
            columns = [cells if name in unknown else known_values(cells) for name, cells in named]
            out.write_batch(pa.record_batch(columns, schema), UNIT_ROWS)


def _holds_a_duration(kind: pa.DataType) -> bool:
    """Parquet has no such type, and stores a bare integer."""
    if pa.types.is_dictionary(kind):
        return _holds_a_duration(kind.value_type)
    return pa.types.is_duration(kind) or any(_holds_a_duration(field.type) for field in children(kind))


def remove_unused(work: WorkDir, path: str | Path | None) -> None:
    """Values that no receipt names are those of a call that was refused, and `forget` would not find them."""
    if not (isinstance(path, Path) and path.parent == work.saved_values):
        return
    if all(saved_source(work, prepared.receipt.request) != path for prepared in all_prepared(work).values()):
        path.unlink(missing_ok=True)
