"""Reads CSV, TSV and JSON Lines files as batches of text. A cell takes its type later, from its column."""

import codecs
import csv
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple, TextIO, TypeVar

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from fill_assets.advice import Advice, Option
from fill_assets.engine.sources.dialect import Dialect
from fill_assets.engine.sources.lossless import json_text, typed
from fill_assets.engine.sources.values import Typing
from fill_assets.engine.spec import matching_name
from fill_assets.errors import Refused, UsageError

T = TypeVar("T")

_SEPARATORS = ",\t;|"
_LINES_ABOVE_THE_HEADER = 20
_BATCH_ROWS, _BATCH_CHARACTERS = 1 << 17, 32 << 20
_LONGEST_LINE = 16 << 20
_QUOTE_IN_TSV = "A value that starts with a quote must itself be put in quotes, with its own quotes doubled."
_QUOTE_IN_CSV = (
    "Check its quotes: one within quotes is doubled, and not escaped with a backslash as Spark does "
    "unless its escape option is a quote."
)

csv.field_size_limit(_LONGEST_LINE)


class Batch(NamedTuple):
    cells: pa.Table
    numbers: Sequence[int]
    """The line, or the row, at which each copy stands in its file."""
    typing: Typing = typed


@dataclass(frozen=True)
class TextOptions:
    nulls: tuple[str, ...] = ()
    """What stands for no value."""
    encoding: str | None = None


PLAIN = TextOptions()


def read_csv(path: Path, key: Sequence[str], options: TextOptions = PLAIN) -> Iterator[Batch]:
    """The header is the first line that names the key, which also tells the separator."""
    with _opened(path, options.encoding) as file:
        head = list(islice(_lines(file, path), _LINES_ABOVE_THE_HEADER))
        above, separator = _find_header(head, key)
        file.seek(0)
        header_line = "".join(head[above : above + 1])
        spaced = _is_spaced(header_line, separator)
        dialect = Dialect(separator, header_line.startswith('"'), bool(options.nulls))
        lines = csv.reader(
            islice(_lines(file, path), above, None), delimiter=separator, skipinitialspace=spaced, strict=True
        )
        try:
            header = next(lines, [])
            rows = ((above + lines.line_num, row, sum(map(len, row))) for row in lines if any(map(str.strip, row)))
            for numbers, batch in _batches(rows):
                cells = _csv_table(path, header, batch, numbers)
                if separator == "\t":
                    _require_no_rows_in_a_cell(path, cells, numbers)
                yield Batch(_without(options.nulls, cells), numbers, dialect.typed)
        except csv.Error as error:
            remedy = _QUOTE_IN_TSV if separator == "\t" else _QUOTE_IN_CSV
            raise Refused(f"{path} is not valid CSV at line {above + lines.line_num} ({error}). {remedy}") from None


def read_column(path: Path, name: str) -> Iterator[pa.Array]:
    """One column of a CSV file, or every line of a file that has no header with that name."""
    with _opened(path) as file:
        head = list(islice(_lines(file, path), _LINES_ABOVE_THE_HEADER))
        if not any(matching_name(name, _names(line, separator)) for line in head for separator in _SEPARATORS):
            lines = ((0, line.strip().strip('"'), len(line)) for line in chain(head, _lines(file, path)))
            yield from (pa.array(batch, pa.large_string()) for _, batch in _batches(lines))
            return
    yield from (cells[matching_name(name, cells.column_names)] for cells, *_ in read_csv(path, [name]))


def read_json_lines(path: Path, columns: Sequence[str], options: TextOptions) -> Iterator[Batch]:
    """Lines may spell a name differently, so each is given as the table's `columns` spell it."""
    decode = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode

    @cache
    def spelling(name: str) -> str:
        return matching_name(name, columns) or name

    def parsed(number: int, line: str) -> tuple[int, dict[str, str | None], int]:
        try:
            stated = decode(line)
        except (msgspec.DecodeError, RecursionError) as error:
            raise Refused(
                f"Line {number} of {path} is not a JSON object ({error}). Put one object on each line."
            ) from None
        cells = {spelling(name): json_text(raw) for name, raw in stated.items()}
        if len(cells) < len(stated):
            raise Refused(f"Line {number} of {path} has two names that differ only in letter case. Remove one.")
        return number, cells, len(line)

    with _opened(path, options.encoding) as file:
        rows = (parsed(number, line) for number, line in enumerate(_lines(file, path), 1) if line.strip())
        for numbers, batch in _batches(rows):
            names = dict.fromkeys(name for row in batch for name in row)
            cells = pa.table({n: pa.array([row.get(n) for row in batch], pa.large_string()) for n in names})
            yield Batch(_without(options.nulls, cells), numbers)


def _opened(path: Path, encoding: str | None = None) -> TextIO:
    """A byte-order mark tells the encoding. None is guessed at: a wrong guess would fill the table with wrong text."""
    with path.open("rb") as file:
        start = file.read(3)
    if start.startswith(codecs.BOM_UTF8):
        encoding = "utf-8-sig"
    elif start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encoding = "utf-16"
    try:
        return path.open(encoding=encoding or "UTF-8", newline="")
    except LookupError:
        raise UsageError(
            Advice("{} {} is no text encoding.", Option("encoding"), encoding), "Give a name such as windows-1252."
        ) from None


def _without(nulls: Sequence[str], cells: pa.Table) -> pa.Table:
    if not nulls:
        return cells
    columns = [pc.if_else(pc.is_in(column, pa.array(nulls)), None, column) for column in cells.columns]
    return pa.table(columns, cells.column_names)


def _require_no_rows_in_a_cell(path: Path, cells: pa.Table, numbers: Sequence[int]) -> None:
    """Many programs write TSV with no quoting, so that a value's own quote seems to open a cell of many lines."""
    for column in cells.columns:
        if (at := pc.index(pc.match_substring_regex(column, r"(?s)[\r\n].*\t|\t.*[\r\n]"), True).as_py()) >= 0:
            raise Refused(
                f"A quote in {path} joins several rows into one cell, up to line {numbers[at]}. {_QUOTE_IN_TSV}"
            )


def _lines(file: TextIO, path: Path) -> Iterator[str]:
    try:
        while line := file.readline(_LONGEST_LINE):
            if len(line) == _LONGEST_LINE:
                raise Refused(f"{path} has a line of over 16 Mi characters, which is the limit. Use Parquet.")
            if "\0" in line:
                raise UnicodeError
            yield line
    except UnicodeError:
        raise Refused(
            f"{path} is not {file.encoding} text.",
            Advice(
                "Save it as UTF-8, which a spreadsheet calls CSV UTF-8, or name its encoding, as in {} windows-1252.",
                Option("encoding"),
            ),
        ) from None


def _names(line: str, separator: str) -> list[str]:
    return next(csv.reader([line.rstrip("\r\n")], delimiter=separator), [])


def _is_spaced(header: str, separator: str) -> bool:
    """Where every separator of the header has a space after it, that space is no part of a value either."""
    return 0 < header.count(separator) == header.count(f"{separator} ")


def _find_header(head: list[str], key: Sequence[str]) -> tuple[int, str]:
    def fit(place: tuple[int, str]) -> tuple[int, bool, bool]:
        names = _names(head[place[0]], place[1])
        return sum(matching_name(name, names) is not None for name in key), len(names) > 1, all(names)

    return max(((line, separator) for line in range(len(head)) for separator in _SEPARATORS), key=fit, default=(0, ","))


def _batches(rows: Iterable[tuple[int, T, int]]) -> Iterator[tuple[list[int], list[T]]]:
    numbers, batch, size = [], [], 0
    for number, row, characters in rows:
        numbers.append(number)
        batch.append(row)
        if (size := size + characters) > _BATCH_CHARACTERS or len(batch) == _BATCH_ROWS:
            yield numbers, batch
            numbers, batch, size = [], [], 0
    if batch:
        yield numbers, batch


def _csv_table(path: Path, header: list[str], rows: list[list[str]], numbers: list[int]) -> pa.Table:
    """A row with more or fewer cells than there are names has lost its alignment, unless the odd ones are empty."""
    while header and not header[-1].strip():
        header = header[:-1]
    for number, row in zip(numbers, rows, strict=True):
        if len(row) != len(header) and (len(row) < len(header) or any(row[len(header) :])):
            raise Refused(
                f"Line {number} of {path} has {len(row)} cells, and its header has {len(header)}. "
                "Put quotes around any cell that holds the separator."
            )
    columns = [(name, cells) for name, cells in zip(header, zip(*rows, strict=False), strict=False) if name.strip()]
    arrays = [pa.array([cell or None for cell in cells], pa.large_string()) for _, cells in columns]
    return pa.table(arrays, [name for name, _ in columns])
