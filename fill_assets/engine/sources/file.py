"""Values from a Parquet, CSV, TSV or JSON Lines file, or from a folder of one kind. Each row is a copy."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from fill_assets.engine.sources.lossless import sql_type
from fill_assets.engine.sources.text_files import Batch, read_csv, read_json_lines
from fill_assets.engine.sources.values import Unit, Values
from fill_assets.engine.spec import Request, identity_of, matching_name, nearest, resolve
from resources.catalog.positions import Indices
from resources.catalog.state import TableState
from resources.errors import Refused
from resources.files import sha256_of
from resources.formats import Format
from resources.parquet import stored

_KINDS = {
    **dict.fromkeys((".parquet", ".pq"), "Parquet"),
    **dict.fromkeys((".csv", ".tsv", ".txt"), "CSV"),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "JSON Lines"),
}
_THEIRS = Format(1, "Check --from.")
_READING = {"coerce_int96_timestamp_unit": "us", "binary_type": pa.large_binary()}
UNIT_ROWS, _UNIT_BYTES = 1 << 18, 64 << 20


@dataclass(frozen=True)
class _Piece:
    """A unit, still under the file's own column names."""

    path: Path
    schema: pa.Schema
    numbers: Sequence[int]
    read: Callable[[list[str]], pa.Table]
    bounds: tuple[object, object] | None = None


@dataclass(frozen=True)
class FileSource:
    path: Path

    def open(self, state: TableState, request: Request, scratch: Path) -> Values:
        key, version = identity_of(state, request)
        if not key:
            raise Refused(f"{state.name} has no identifier fields. Name the columns that identify a row with --key.")
        kind, paths = _files(self.path)
        pieces = [piece for path in paths for piece in _pieces(kind, path, key, scratch)]
        if not pieces:
            raise Refused(f"{self.path} holds no row of values. Check --from.")
        types = {field.name: field.type for piece in pieces for field in piece.schema}
        names = list({name.strip().casefold(): name for name in types}.values())
        for piece in pieces:
            _require_names(piece.path, piece.schema.names, key)
        _require_names(self.path, names, [*version, *request.columns])
        others = [name for name in names if matching_name(name, [*key, *version]) is None]
        spec = resolve(
            state, request, request.columns or others, {name: sql_type(kind) for name, kind in types.items()}
        )
        units = [_unit(piece, "row" if kind == "Parquet" else "line") for piece in pieces]
        return Values(spec, units, str(self.path), checksum(self.path), complete=False)


def checksum(path: Path) -> str:
    """The SHA-256 of a file, or of those of a folder's files."""
    each = [sha256_of(file) for file in _files(path)[1]]
    return each[0] if len(each) == 1 else hashlib.sha256("".join(each).encode()).hexdigest()


def _files(path: Path) -> tuple[str, list[Path]]:
    """Names that start with a dot or an underscore are a writer's own, such as Spark's _SUCCESS."""
    if not path.exists():
        raise Refused(f"There is no file or folder {path}. Check --from.")
    inside = (p for p in sorted(path.rglob("*")) if not any(part[0] in "._" for part in p.relative_to(path).parts))
    paths = [file for file in inside if file.is_file()] if path.is_dir() else [path]
    if odd := [file for file in paths if file.suffix.lower() not in _KINDS]:
        raise Refused(f"{odd[0]} is not a .parquet, .csv, .tsv or .jsonl file. Save the values as one of those.")
    kinds = sorted({_KINDS[file.suffix.lower()] for file in paths})
    if len(kinds) != 1:
        raise Refused(f"{path} holds {' and '.join(kinds) or 'no'} files. Give a folder of one kind, or one file.")
    return kinds[0], paths


def _require_names(path: Path, names: list[str], needed: Iterable[str]) -> None:
    folded = [name.strip().casefold() for name in names]
    if twice := [name for name, alike in zip(names, folded, strict=True) if folded.count(alike) > 1]:
        raise Refused(f"{path} has two columns named {twice[0]}. Remove or rename one.")
    for name in needed:
        if matching_name(name, names) is None:
            raise Refused(f"{path} has no column named {name}. {nearest(name, names)} Correct its header or the flag.")


def _pieces(kind: str, path: Path, key: Sequence[str], scratch: Path) -> Iterator[_Piece]:
    if kind != "Parquet":
        yield from _spooled(path, (read_csv if kind == "CSV" else read_json_lines)(path, key), scratch)
        return
    with stored.opened(path, _THEIRS, **_READING) as file:
        footer, schema = file.metadata, file.schema_arrow
        groups = [footer.row_group(index) for index in range(footer.num_row_groups)]
        if any(group.num_rows > 4 * UNIT_ROWS or group.total_byte_size > 2 * _UNIT_BYTES for group in groups):
            yield from _spooled(path, _cut_up(path, footer), scratch)
            return

    def read(run: list[int], names: list[str]) -> pa.Table:
        with stored.opened(path, _THEIRS, metadata=footer, **_READING) as file:
            return file.read_row_groups(run, names, use_threads=False)

    start, first = 0, matching_name(key[0], schema.names)
    for run in _runs(groups):
        rows = sum(groups[index].num_rows for index in run)
        yield _Piece(
            path, schema, range(start + 1, start + rows + 1), partial(read, run), stored.bounds(footer, run, first)
        )
        start += rows


def _runs(groups: list[pq.RowGroupMetaData]) -> Iterator[list[int]]:
    run, rows, size = [], 0, 0
    for index, group in enumerate(groups):
        run.append(index)
        rows, size = rows + group.num_rows, size + group.total_byte_size
        if rows and (2 * rows >= UNIT_ROWS or 2 * size >= _UNIT_BYTES or index == len(groups) - 1):
            yield run
            run, rows, size = [], 0, 0


def _cut_up(path: Path, footer: pq.FileMetaData) -> Iterator[Batch]:
    """A file whose row groups are too large to hold, a slice at a time."""
    size = sum(footer.row_group(index).total_byte_size for index in range(footer.num_row_groups))
    start, rows = 1, max(1, min(UNIT_ROWS, _UNIT_BYTES * footer.num_rows // max(1, size)))
    with stored.opened(path, _THEIRS, metadata=footer, buffer_size=1 << 20, **_READING) as file:
        for batch in file.iter_batches(rows, use_threads=False):
            yield Batch(pa.table(batch), range(start, start + batch.num_rows))
            start += batch.num_rows


def _spooled(path: Path, batches: Iterable[Batch], scratch: Path) -> Iterator[_Piece]:
    def read(spool: Path, names: list[str]) -> pa.Table:
        with pa.OSFile(str(spool)) as file:
            return pa.ipc.open_file(file).read_all().select(names)

    for index, (cells, numbers) in enumerate(batches):
        spool = scratch / f"values-{hashlib.sha256(bytes(path)).hexdigest()[:16]}-{index}"
        with pa.ipc.new_file(str(spool), cells.schema, options=pa.ipc.IpcWriteOptions(compression="lz4")) as out:
            out.write_table(cells)
        gapless = numbers[-1] - numbers[0] == len(numbers) - 1
        kept = range(numbers[0], numbers[-1] + 1) if gapless else np.array(numbers, np.uint32).data
        yield _Piece(path, cells.schema, kept, partial(read, spool))


def _unit(piece: _Piece, word: str) -> Unit:
    def load(names: Sequence[str]) -> pa.Table:
        own = {name: matching_name(name, piece.schema.names) for name in names}
        cells = piece.read([name for name in own.values() if name is not None])
        return pa.table(
            {name: pa.nulls(len(piece.numbers)) if its is None else cells[its] for name, its in own.items()}
        )

    def origins(indices: Indices) -> pa.Array:
        return pa.array([f"{piece.path.name}, {word} {piece.numbers[index]}" for index in indices], pa.large_string())

    return Unit(len(piece.numbers), load, origins, piece.bounds)
