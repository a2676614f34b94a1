"""Values that a program holds in memory, as a file in the work directory, which `explain` can read later."""

import secrets
from pathlib import Path

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq

from fill_assets.engine.prepare.receipt import all_prepared
from fill_assets.engine.sources.duck_results import exact
from fill_assets.engine.sources.file import UNIT_ROWS
from fill_assets.errors import Refused, UsageError, first_line
from fill_assets.lake.catalog.projection import is_list
from fill_assets.lake.duck import quoted
from fill_assets.lake.files import whole_file
from fill_assets.lake.workdir import WorkDir


def _without_views(kind: pa.DataType) -> pa.DataType:
    """polars keeps the words of a Categorical or an Enum as views, which Arrow cannot write to Parquet."""
    if pa.types.is_dictionary(kind) and pa.types.is_string_view(kind.value_type):
        return pa.dictionary(kind.index_type, pa.large_string())
    if pa.types.is_struct(kind):
        return pa.struct(field.with_type(_without_views(field.type)) for field in kind)
    if is_list(kind) and (inner := _without_views(kind.value_type)) != kind.value_type:
        return pa.large_list(inner)
    return kind


def as_path(values: object, work: WorkDir) -> str | Path:
    if isinstance(values, str | Path):
        return values
    if not hasattr(values, "__arrow_c_stream__"):
        raise UsageError(f"values is a {type(values).__name__}. Give a path, an Arrow table or a DataFrame.")
    if isinstance(values, duckdb.DuckDBPyRelation):
        selected = zip(exact(values, values.columns), values.columns, strict=True)
        values = values.project(", ".join(f"{sql} AS {quoted(name)}" for sql, name in selected))
    work.create()
    path = work.saved_values / f"{secrets.token_hex(4)}.parquet"
    try:
        stream = pa.RecordBatchReader.from_stream(values)
        schema = pa.schema(field.with_type(_without_views(field.type)) for field in stream.schema)
        with (
            whole_file(path) as scratch,
            pq.ParquetWriter(scratch, schema, store_schema=False, write_page_checksum=True) as out,
        ):
            if stream.schema.pandas_metadata:
                out.add_key_value_metadata({"pandas": stream.schema.metadata[b"pandas"]})
            for batch in stream:
                out.write_batch(batch.cast(schema), UNIT_ROWS)
    except pa.ArrowException as error:
        raise Refused(f"The values cannot be read as a table ({first_line(error)}). Check their types.") from None
    return path


def remove_unused(work: WorkDir, path: str | Path | None) -> None:
    """Values that no receipt names are those of a call that was refused, and `forget` would not find them."""
    if not (isinstance(path, Path) and path.parent == work.saved_values):
        return
    if all(("from", str(path)) not in prepared.receipt.stated_flags for prepared in all_prepared(work).values()):
        path.unlink(missing_ok=True)
