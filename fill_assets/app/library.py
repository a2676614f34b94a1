"""The fill as one Python call. `fill_assets.backfill` and the classes of its result are public."""

import re
import secrets
import tempfile
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import duckdb
import msgspec
import pyarrow as pa
import pyarrow.parquet as pq
from pyiceberg.table import Table

from fill_assets.app.stated import Stated
from fill_assets.engine import filling, options
from fill_assets.engine.commit.writing import Options, write
from fill_assets.engine.journal.journal import Journal
from fill_assets.engine.journal.recovery import batches_now
from fill_assets.engine.prepare import repetition
from fill_assets.engine.prepare.preparing import prepare
from fill_assets.engine.review.audit import audit
from fill_assets.engine.sources.duck_results import exact
from fill_assets.engine.sources.file import UNIT_ROWS
from fill_assets.engine.undo.undoing import How, undo
from fill_assets.errors import Refused, UsageError, first_line
from fill_assets.lake.catalog.client import Catalog
from fill_assets.lake.catalog.projection import is_list
from fill_assets.lake.duck import quoted
from fill_assets.lake.files import whole_file
from fill_assets.lake.reporter import Quiet
from fill_assets.lake.workdir import WorkDir

Names = str | Sequence[str]


@dataclass(frozen=True)
class Commit:
    prepare_id: str
    batch: int
    snapshot_id: int
    rows_changed: int


@dataclass(frozen=True)
class Result:
    workdir: Path | str
    rows_to_fill: int
    counts: dict[str, Any]
    """All that prepare.json holds, such as `cells_by_column`, `unread` and `values_unmatched`."""
    commits: list[Commit]
    """Oldest first. A dry run has none."""
    _table: Table = field(repr=False, compare=False)

    def audit(self) -> None:
        """Prove each commit from the table's history with DuckDB, or raise FillError."""
        if not self.commits:
            raise Refused("The audit proved nothing: this fill made no commit.")
        ours = {(commit.prepare_id, commit.batch) for commit in self.commits}
        verdicts = [verdict for _, _, verdict in audit(WorkDir.at(self.workdir), Catalog.of(self._table).load(), ours)]
        for verdict in verdicts:
            verdict.require()
        if len(verdicts) < len(ours):
            raise Refused(f"The audit proved only {len(verdicts)} of {len(ours)} commits: the others were undone.")

    def undo(self, skip_changed: bool = False) -> None:
        """Take every commit back, newest first, each as a new commit."""
        work, catalog = WorkDir.at(self.workdir), Catalog.of(self._table)
        standing = {(j.prepare_id, b.number) for j, b in batches_now(work, catalog.load()) if b.can_be_undone}
        for commit in reversed(self.commits):
            if (commit.prepare_id, commit.batch) in standing:
                head = catalog.load().snapshot_id or 0
                undo(work, catalog, Site(work, catalog), commit.batch, head, commit.prepare_id, Quiet(), How(skip_changed))
        self._table.refresh()


def backfill(
    table: Table,
    values: object = None,
    *,
    set: Mapping[str, str] | Names = (),
    key: Names = (),
    version: Names = (),
    columns: Names = (),
    where: Mapping[str, object] | None = None,
    overwrite: Names = (),
    null: Names = (),
    encoding: str | None = None,
    again: bool = False,
    dry_run: bool = False,
    accept_drift: bool = False,
    batch_bytes: int = options.BATCH_BYTES,
    mode: str | None = None,
    workdir: str | Path | None = None,
) -> Result:
    """Fill the NULL cells of a table, verifying each batch before it is committed.

    Give `values` (a path, or anything with Arrow's stream interface, such as a pyarrow table, a polars DataFrame or a
    DuckDB relation) or `set` (expressions by column). The other arguments are the flags of `run`. The work directory
    keeps what an undo needs; by default it is fill-work/<table> in the current folder, and a temporary one for a dry
    run. A refusal is raised as FillError.
    """
    if (values is None) == (not set):
        raise UsageError("Give either values or set.")
    writing = Options(batch_bytes, accept_drift=accept_drift, mode=_mode(mode))
    conditions = list(_conditions(where or {}))
    catalog, reporter = Catalog.of(table), Quiet()
    default = (
        tempfile.mkdtemp(prefix="fill-")
        if dry_run and not workdir
        else Path("fill-work", re.sub(r"[^\w.-]", "_", catalog.table))
    )
    work = WorkDir.at(workdir or default)
    stated = Stated.of(
        {
            "from": None if values is None else _as_path(values, work),
            "set": [f"{quoted(name)} = {text}" for name, text in set.items()]
            if isinstance(set, Mapping)
            else set or None,
            "where": conditions,
            "key": key,
            "version": version,
            "columns": columns,
            "overwrite": overwrite,
            "null": null,
            "encoding": encoding,
        }
    )
    receipts = []
    for attempt in filling.attempts(work, reporter.say):
        with attempt:
            source, request = stated.source(work), stated.request()
            receipts.append(prepare(work, catalog, source, request, reporter, again=again, resume=not dry_run).receipt)
            if first := receipts[-1].repeats:
                warnings.warn(repetition.warning(first), stacklevel=2)
            if not dry_run:
                write(work, catalog, Site(work, catalog), writing, reporter)
    commits = [
        Commit(last.prepare_id, batch.number, batch.commit.snapshot_after or 0, batch.commit.rows_changed or 0)
        for last in receipts
        for batch in Journal(work, last.prepare_id).batches().values()
        if batch.commit
    ]
    table.refresh()
    if not dry_run:
        filling.finish(work, reporter)
    return Result(
        work.location if work.cache else work.root,
        receipts[0].rows_to_fill,
        msgspec.to_builtins(receipts[0]),
        commits,
        table,
    )


def _mode(stated: str | None) -> options.Mode | None:
    try:
        return None if stated is None else options.Mode(stated)
    except ValueError:
        raise UsageError(f"mode is {stated!r}. Give {' or '.join(options.Mode)}, or leave it out.") from None


def _conditions(where: Mapping[str, object]) -> Iterator[str]:
    for name, stated in where.items():
        allowed = list(stated) if isinstance(stated, list | tuple | set | frozenset | range) else [stated]
        if not allowed or any(value is None for value in allowed):
            raise UsageError(f"where gives {stated!r} for {name}. Give at least one value, and none that is None.")
        yield from (f"{name}={value}" for value in allowed)


def _without_views(kind: pa.DataType) -> pa.DataType:
    """polars keeps the words of a Categorical or an Enum as views, which Arrow cannot write to Parquet."""
    if pa.types.is_dictionary(kind) and pa.types.is_string_view(kind.value_type):
        return pa.dictionary(kind.index_type, pa.large_string())
    if pa.types.is_struct(kind):
        return pa.struct(field.with_type(_without_views(field.type)) for field in kind)
    if is_list(kind) and (inner := _without_views(kind.value_type)) != kind.value_type:
        return pa.large_list(inner)
    return kind


def _as_path(values: object, work: WorkDir) -> str | Path:
    """Values in memory are saved in the work directory, so that `explain` can read them later."""
    if isinstance(values, str | Path):
        return values
    if not hasattr(values, "__arrow_c_stream__"):
        raise UsageError(f"values is a {type(values).__name__}. Give a path, an Arrow table or a DataFrame.")
    if isinstance(values, duckdb.DuckDBPyRelation):
        selected = zip(exact(values, values.columns), values.columns, strict=True)
        values = values.project(", ".join(f"{sql} AS {quoted(name)}" for sql, name in selected))
    work.create()
    path = work.root / "values" / f"{secrets.token_hex(4)}.parquet"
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
