"""Values from a Parquet, text or .xlsx file, or from a folder of one kind, here or in a bucket."""

import hashlib
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, closing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from fill_assets.advice import Advice, Option
from fill_assets.engine import spool
from fill_assets.engine.sources.files.listing import CSV, JSON_LINES, PARQUET, WORKBOOK, SourceFile, files_at
from fill_assets.engine.sources.files.parquet_types import ParquetTypes
from fill_assets.engine.sources.files.text_files import SourceBatch, read_csv, read_json
from fill_assets.engine.sources.files.workbook import read_workbook
from fill_assets.engine.sources.headers import Naming, header_for
from fill_assets.engine.sources.lossless import typed
from fill_assets.engine.sources.values import UNIT_BYTES, UNIT_ROWS, SourceRows, Typing, Unit, unit_runs
from fill_assets.errors import Refused, UsageError
from fill_assets.iceberg.positions import Indices
from fill_assets.iceberg.projection import constant
from fill_assets.names import alike
from fill_assets.parquet import stored
from fill_assets.request import FromFile
from fill_assets.storage.files import sha256_of
from fill_assets.storage.formats import Format


@dataclass(frozen=True)
class _RawUnit:
    """A unit, still under the file's own column names."""

    schema: pa.Schema
    numbers: Sequence[int]
    read: Callable[[list[str]], pa.Table]
    bounds: tuple[object, object] | None = None
    typing: Typing = typed
    noun: str = "row"


def open_files(source: FromFile, naming: Naming, scratch: Path) -> SourceRows:
    kind, files = files_at(source.path, scratch)
    if kind == PARQUET and (source.null or source.encoding is not None):
        sentence = "{} and {} are for text files, and {} is Parquet."
        raise UsageError(Advice(sentence, Option("null"), Option("encoding"), source.path), "Leave them out.")
    read: list[SourceFile] = []
    units: list[Unit] = []
    types: dict[str, pa.DataType] = {}
    seen: dict[str, str] = {}
    incidental: set[str] = set()
    with closing(files):
        for file in files:
            read.append(file)
            for piece in _pieces(source, kind, file, naming, scratch):
                schema = _with_partitions(piece.schema, file)
                offered = naming.offered(file, schema.names)
                headers = naming.paired(offered)
                naming.require(file, headers, naming.key)
                seen |= headers
                types |= {name: _plain(schema.field(header).type) for name, header in offered.items()}
                incidental |= {name for name, header in offered.items() if _is_pandas_index(header, schema)}
                incidental |= naming.incidental(offered)
                units.append(_unit(file, piece, headers))
    if not units:
        raise Refused(f"{source.path} holds no row of values.", Advice("Check {}.", Option("from")))
    naming.require(source.path, seen, naming.version)
    untyped = list(types) if kind in (CSV, WORKBOOK) else [n for n in types if alike(n, read[0].partitions)]
    return SourceRows(source.path, units, types, _checksum(read), sorted(incidental), untyped=untyped)


def _pieces(source: FromFile, kind: str, file: SourceFile, naming: Naming, scratch: Path) -> Iterator[_RawUnit]:
    if kind == PARQUET:
        return _parquet_pieces(file, naming, scratch)
    if kind == JSON_LINES:
        return _spooled(file, read_json(file, naming.own, source.null, source.encoding), scratch)
    key_headers = (naming.pairs.get(name, name) for name in naming.key)
    key = [name for name in key_headers if header_for(name, file.partitions) is None]
    if kind == CSV:
        return _spooled(file, read_csv(file, key, source.null, source.encoding), scratch)
    return _spooled(file, read_workbook(file, key, source.null), scratch)


def _plain(kind: pa.DataType) -> pa.DataType:
    return kind.value_type if pa.types.is_dictionary(kind) else kind


def _checksum(files: list[SourceFile]) -> str:
    """Take the SHA-256 of a file, or of the checksums and partitions of a folder's files."""
    each = [sha256_of(file.path) + (json.dumps(file.partitions) if file.partitions else "") for file in files]
    return each[0] if len(each) == 1 and not files[0].partitions else hashlib.sha256("".join(each).encode()).hexdigest()


def _with_partitions(schema: pa.Schema, file: SourceFile) -> pa.Schema:
    """Add a column of text for each Hive partition, unless the file has that column itself."""
    added = [(name, pa.large_string()) for name in file.partitions if not alike(name, schema.names)]
    return pa.schema([*schema, *added], schema.metadata)


def _is_pandas_index(header: str, schema: pa.Schema) -> bool:
    """Other programs pass an unnamed index on without the metadata that pandas wrote."""
    listed = (schema.pandas_metadata or {}).get("index_columns", ())
    return header in listed or re.fullmatch(r"__index_level_\d+__", header) is not None


def _parquet_pieces(source: SourceFile, naming: Naming, scratch: Path) -> Iterator[_RawUnit]:
    with _opened(source) as file:
        headers = naming.paired(naming.offered(source, file.schema_arrow.names))
        types = ParquetTypes.of(source.place, file, [headers[name] for name in naming.zoned if name in headers])
        footer = file.metadata
        groups = [footer.row_group(index) for index in range(footer.num_row_groups)]

    def conformed(read: Callable[[list[str]], pa.Table], names: list[str]) -> pa.Table:
        return types.conform(read(names))

    def read(run: list[int], names: list[str]) -> pa.Table:
        with _opened(source, metadata=footer) as file:
            return file.read_row_groups(run, names, use_threads=False)

    if any(group.num_rows > 4 * UNIT_ROWS or group.total_byte_size > 2 * UNIT_BYTES for group in groups):
        for piece in _spooled(source, _cut_up(source, footer), scratch):
            yield replace(piece, schema=types.schema, read=partial(conformed, piece.read))
        return
    start = 0
    for run in unit_runs(range(len(groups)), lambda index: (groups[index].num_rows, groups[index].total_byte_size)):
        rows = sum(groups[index].num_rows for index in run)
        numbers = range(start + 1, start + rows + 1)
        bounds = stored.bounds(footer, run, headers.get(naming.key[0]))
        yield _RawUnit(types.schema, numbers, partial(conformed, partial(read, run)), bounds)
        start += rows


def _opened(source: SourceFile, **options: object) -> AbstractContextManager[pq.ParquetFile]:
    remedy = Advice("Check {}.", Option("from", None if source.place == str(source.path) else source.place))
    return stored.opened(
        source.path, Format(1, remedy), coerce_int96_timestamp_unit="us", binary_type=pa.large_binary(), **options
    )


def _cut_up(source: SourceFile, footer: pq.FileMetaData) -> Iterator[SourceBatch]:
    """Read a file whose row groups are too large to hold, a slice at a time."""
    size = sum(footer.row_group(index).total_byte_size for index in range(footer.num_row_groups))
    rows = max(1, min(UNIT_ROWS, UNIT_BYTES * footer.num_rows // max(1, size)))
    start = 1
    with _opened(source, metadata=footer, buffer_size=1 << 20) as file:
        for batch in file.iter_batches(rows, use_threads=False):
            yield SourceBatch(pa.table(batch), range(start, start + batch.num_rows))
            start += batch.num_rows


def _spooled(source: SourceFile, batches: Iterable[SourceBatch], scratch: Path) -> Iterator[_RawUnit]:
    def read(path: Path, names: list[str]) -> pa.Table:
        with pa.OSFile(str(path)) as file:
            return spool.load(file).select(names)

    for index, (cells, numbers, typing, noun) in enumerate(batches):
        path = scratch / f"values-{hashlib.sha256(bytes(source.path)).hexdigest()[:16]}-{index}"
        spool.dump([cells], cells.schema, path, "lz4")
        gapless = numbers[-1] - numbers[0] == len(numbers) - 1
        kept = range(numbers[0], numbers[-1] + 1) if gapless else np.array(numbers, np.uint32).data
        yield _RawUnit(cells.schema, kept, partial(read, path), typing=typing, noun=noun)


def _unit(file: SourceFile, piece: _RawUnit, headers: dict[str, str]) -> Unit:
    rows = len(piece.numbers)
    in_file = {name: header for name, header in headers.items() if header in piece.schema.names}

    def load(names: Sequence[str]) -> pa.Table:
        cells = piece.read(list(dict.fromkeys(in_file[name] for name in names if name in in_file)))
        return pa.table({name: cells[in_file[name]] if name in in_file else elsewhere(name) for name in names})

    def elsewhere(name: str) -> pa.Array:
        return constant(file.partitions[headers[name]], pa.large_string(), rows) if name in headers else pa.nulls(rows)

    def origins(indices: Indices) -> pa.Array:
        prefix = f"{file.name}, {piece.noun}"
        return pa.array([f"{prefix} {piece.numbers[index]}" for index in indices], pa.large_string())

    return Unit(rows, load, origins, piece.bounds, piece.typing)
