"""Values from a Parquet, CSV, TSV or JSON Lines file, or from a folder of one kind. Each row is a copy."""

import hashlib
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from fill_assets.advice import Advice, Option
from fill_assets.engine.sources.dialect import NULL_MARKS, NULL_WORDS
from fill_assets.engine.sources.lossless import typed
from fill_assets.engine.sources.text_files import PLAIN, Batch, TextOptions, read_csv, read_json_lines
from fill_assets.engine.sources.values import Copies, Typing, Unit
from fill_assets.engine.spec import (
    Request,
    identity_of,
    matching_name,
    nearest,
)
from fill_assets.errors import Refused, UsageError
from fill_assets.lake.catalog.positions import Indices
from fill_assets.lake.catalog.state import TableState
from fill_assets.lake.files import sha256_of
from fill_assets.lake.formats import Format
from fill_assets.lake.parquet import stored

_KINDS = {
    **dict.fromkeys((".parquet", ".pq"), "Parquet"),
    **dict.fromkeys((".csv", ".tsv", ".txt"), "CSV"),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "JSON Lines"),
}
_THEIRS = Format(1, Advice("Check {}.", Option("from")))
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
    typing: Typing = typed


@dataclass(frozen=True)
class FileSource:
    path: Path
    options: TextOptions = PLAIN

    def open(self, state: TableState, request: Request, scratch: Path) -> Copies:
        key, version = identity_of(state, request)
        kind, paths = _files(self.path)
        if kind == "Parquet" and self.options != PLAIN:
            raise UsageError(
                Advice(
                    "{} and {} are for text files, and {} is Parquet.", Option("null"), Option("encoding"), self.path
                ),
                "Leave them out.",
            )
        own = state.arrow_schema.names
        pieces = [piece for path in paths for piece in self._pieces(kind, path, key, own, scratch)]
        if not pieces:
            raise Refused(f"{self.path} holds no row of values.", Advice("Check {}.", Option("from")))
        headers = [_headers(piece, own) for piece in pieces]
        types, indexes = dict[str, pa.DataType](), set[str]()
        for piece, names in zip(pieces, headers, strict=True):
            _require_names(piece.path, names, key)
            types |= {name: _plain(piece.schema.field(header).type) for name, header in names.items()}
            indexes |= {name for name, header in names.items() if _is_pandas_index(header, piece.schema)}
        _require_names(self.path, types, version)
        word = "row" if kind == "Parquet" else "line"
        units = [_unit(piece, names, word) for piece, names in zip(pieces, headers, strict=True)]
        copies = Copies(str(self.path), units, types, checksum(self.path), sorted(indexes))
        return (
            replace(copies, warnings=partial(_null_warnings, units))
            if kind == "CSV" and not self.options.nulls
            else copies
        )

    def _pieces(self, kind: str, path: Path, key: Sequence[str], own: list[str], scratch: Path) -> Iterator[_Piece]:
        if kind == "Parquet":
            return _parquet_pieces(path, key[0], own, scratch)
        batches = read_csv(path, key, self.options) if kind == "CSV" else read_json_lines(path, own, self.options)
        return _spooled(path, batches, scratch)


def _plain(kind: pa.DataType) -> pa.DataType:
    return kind.value_type if pa.types.is_dictionary(kind) else kind


def checksum(path: Path) -> str:
    """The SHA-256 of a file, or of those of a folder's files."""
    each = [sha256_of(file) for file in _files(path)[1]]
    return each[0] if len(each) == 1 else hashlib.sha256("".join(each).encode()).hexdigest()


def _files(path: Path) -> tuple[str, list[Path]]:
    """Names that start with a dot or an underscore are a writer's own, such as Spark's _SUCCESS."""
    if not path.exists():
        raise Refused(f"There is no file or folder {path}.", Advice("Check {}.", Option("from")))
    inside = (p for p in sorted(path.rglob("*")) if not any(part[0] in "._" for part in p.relative_to(path).parts))
    paths = [file for file in inside if file.is_file()] if path.is_dir() else [path]
    if odd := [file for file in paths if file.suffix.lower() not in _KINDS]:
        raise Refused(f"{odd[0]} is not a .parquet, .csv, .tsv or .jsonl file. Save the values as one of those.")
    kinds = sorted({_KINDS[file.suffix.lower()] for file in paths})
    if len(kinds) != 1:
        raise Refused(f"{path} holds {' and '.join(kinds) or 'no'} files. Give a folder of one kind, or one file.")
    return kinds[0], paths


def _headers(piece: _Piece, own: list[str]) -> dict[str, str]:
    """The file's name for each of its columns, by the table's name for it if there is one."""
    found: dict[str, str] = {}
    for header in piece.schema.names:
        if (name := matching_name(header, own) or header) in found:
            raise Refused(f"{piece.path} has two columns named {name}. Remove or rename one.")
        found[name] = header
    return found


def _require_names(path: Path, names: Collection[str], needed: Iterable[str]) -> None:
    for name in needed:
        if name not in names:
            raise Refused(f"{path} has no column named {name}. {nearest(name, names)} Correct its header or the flag.")


def _is_pandas_index(header: str, schema: pa.Schema) -> bool:
    """Other programs pass an unnamed index on without the metadata that pandas wrote."""
    listed = (schema.pandas_metadata or {}).get("index_columns", ())
    return header in listed or re.fullmatch(r"__index_level_\d+__", header) is not None


def _null_warnings(units: Sequence[Unit], columns: Sequence[str]) -> list[Advice]:
    counts, suspects = Counter[tuple[str, str]](), pa.array([*NULL_MARKS, *NULL_WORDS])
    for cells in (unit.load(columns) for unit in units if columns):
        for name in columns:
            text = cells[name].cast(pa.large_string())
            for found in text.filter(pc.is_in(text, suspects)).value_counts().to_pylist():
                counts[name, found["values"]] += found["counts"]
    return [
        Advice(
            "The file has {} in {} of its cells of {}, which is {}. If it stands for no value, give {}.",
            word,
            f"{count:,}",
            name,
            "refused" if word in NULL_MARKS else "taken as text",
            Option("null", word),
        )
        for (name, word), count in counts.items()
    ]


def _parquet_pieces(path: Path, first_key: str, own: list[str], scratch: Path) -> Iterator[_Piece]:
    with stored.opened(path, _THEIRS, **_READING) as file:
        footer, schema = file.metadata, file.schema_arrow
        groups = [footer.row_group(index) for index in range(footer.num_row_groups)]
        if any(group.num_rows > 4 * UNIT_ROWS or group.total_byte_size > 2 * _UNIT_BYTES for group in groups):
            yield from _spooled(path, _cut_up(path, footer), scratch)
            return

    def read(run: list[int], names: list[str]) -> pa.Table:
        with stored.opened(path, _THEIRS, metadata=footer, **_READING) as file:
            return file.read_row_groups(run, names, use_threads=False)

    start, first = 0, next((name for name in schema.names if matching_name(name, own) == first_key), None)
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

    for index, (cells, numbers, typing) in enumerate(batches):
        spool = scratch / f"values-{hashlib.sha256(bytes(path)).hexdigest()[:16]}-{index}"
        with pa.ipc.new_file(str(spool), cells.schema, options=pa.ipc.IpcWriteOptions(compression="lz4")) as out:
            out.write_table(cells)
        gapless = numbers[-1] - numbers[0] == len(numbers) - 1
        kept = range(numbers[0], numbers[-1] + 1) if gapless else np.array(numbers, np.uint32).data
        yield _Piece(path, cells.schema, kept, partial(read, spool), typing=typing)


def _unit(piece: _Piece, headers: dict[str, str], word: str) -> Unit:
    def load(names: Sequence[str]) -> pa.Table:
        own = {name: headers.get(name) for name in names}
        cells = piece.read([name for name in own.values() if name is not None])
        return pa.table(
            {name: pa.nulls(len(piece.numbers)) if its is None else cells[its] for name, its in own.items()}
        )

    def origins(indices: Indices) -> pa.Array:
        return pa.array([f"{piece.path.name}, {word} {piece.numbers[index]}" for index in indices], pa.large_string())

    return Unit(len(piece.numbers), load, origins, piece.bounds, piece.typing)
