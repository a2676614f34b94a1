"""Reads CSV, TSV and JSON files as batches of text. A cell takes its type later, from its column."""

import codecs
import importlib.util
import io
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from itertools import chain, islice, starmap
from pathlib import Path
from types import ModuleType
from typing import BinaryIO, NamedTuple, TextIO, TypeVar

import msgspec
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv as arrow_csv

from fill_assets.advice import Advice, Option
from fill_assets.engine.sources.files.dialect import CsvDialect, Dialect
from fill_assets.engine.sources.files.listing import SourceFile
from fill_assets.engine.sources.headers import header_for
from fill_assets.engine.sources.lossless import json_text, typed
from fill_assets.engine.sources.values import Typing
from fill_assets.errors import Refused, UsageError, first_line, is_the_machines
from fill_assets.names import matching_name

T = TypeVar("T")

_SEPARATORS = ",\t;|"
LINES_ABOVE_THE_HEADER = 20
BATCH_ROWS, _BATCH_CHARACTERS, _BLOCK_CHARACTERS = 1 << 17, 32 << 20, 4 << 20
_LONGEST_LINE = 16 << 20
_QUOTE_IN_TSV = "A value that starts with a quote must itself be put in quotes, with its own quotes doubled."
_QUOTE_IN_CSV = (
    "Check its quotes: one within quotes is doubled, and not escaped with a backslash as Spark does "
    "unless its escape option is a quote."
)
_JSON_FORMS = "Put one object on each line, or all of them in one array."


def _own_csv_parser() -> ModuleType:
    """Load a second instance of the csv module's parser, since the first shares its limit on a cell with the host."""
    spec = importlib.util.find_spec("_csv")
    assert spec is not None
    assert spec.loader is not None
    parser = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(parser)
    parser.field_size_limit(_LONGEST_LINE)
    return parser


csv = _own_csv_parser()


class SourceBatch(NamedTuple):
    cells: pa.Table
    numbers: Sequence[int]
    """Where each source row stands in its file."""
    typing: Typing = typed
    noun: str = "row"
    """What the numbers count."""


def read_csv(
    path: SourceFile, key: Sequence[str], nulls: Sequence[str] = (), encoding: str | None = None
) -> Iterator[SourceBatch]:
    """Read a CSV or TSV file. Its header is the first line that names the key, which also tells the separator."""
    with _opened(path, encoding) as lines:
        head = list(islice(lines, LINES_ABOVE_THE_HEADER))
    above, separator = _find_header(head, key)
    header_line = "".join(head[above : above + 1])
    # Where every separator of the header has a space after it, that space is no part of a value either.
    spaced = 0 < header_line.count(separator) == header_line.count(f"{separator} ")
    dialect = CsvDialect(bool(nulls), separator, header_line.startswith('"'))

    def records(ahead: str, lines: _LineReader) -> Iterator[tuple[int, list[str]]]:
        """Yield the rows that begin in `ahead`, the text that was read last, each with the line at which it ends."""
        taken = io.StringIO(ahead, newline="").readlines()
        before = lines.number - len(taken)
        reader = csv.reader(chain(taken, lines), delimiter=separator, skipinitialspace=spaced, strict=True)
        try:
            while reader.line_num < len(taken):
                row = next(reader)
                yield before + reader.line_num, row
        except csv.Error as error:
            remedy = _QUOTE_IN_TSV if separator == "\t" else _QUOTE_IN_CSV
            raise Refused(f"{path} is not valid CSV at line {before + reader.line_num} ({error}). {remedy}") from None

    with _opened(path, encoding) as lines:
        last = "".join(islice(lines, above, above + 1))
        _, header = next(records(last, lines), (0, []))
        while block := lines.block():
            if not spaced and (cells := _regular(block, header, separator)) is not None:
                numbers: Sequence[int] = range(lines.number - len(cells) + 1, lines.number + 1)
            elif rows := {number: row for number, row in records(block, lines) if any(map(str.strip, row))}:
                numbers = list(rows)
                cells = _csv_table(path, header, list(rows.values()), numbers)
                if separator == "\t":
                    _require_no_rows_in_a_cell(path, cells, numbers)
            else:
                continue
            yield SourceBatch(with_nulls(nulls, cells), numbers, dialect.typed, "line")


def _regular(block: str, header: list[str], separator: str) -> pa.Table | None:
    """Read a block with Arrow, if each of its lines is one whole, well quoted row.

    Arrow overlooks stray quotes and counts no lines, so any other block is left to the csv module.
    """
    between = re.escape(separator)
    content = block.encode() + (b"" if block.endswith("\n") else b"\n")
    cell = rf'(?:"(?:[^"\r\n]|"")*"|[^"\r\n{between}]*)'
    text = pa.scalar(content, pa.large_binary()).cast(pa.large_string())
    well_quoted = pc.match_substring_regex(text, rf"^(?:{cell}(?:{between}{cell})*\r?\n)*$").as_py()
    has_blank_row = pc.match_substring_regex(text, rf'(?:^|\n)[\pZ\pC"{between}]*\n').as_py()
    if not well_quoted or has_blank_row or not header[-1].strip() or block.startswith("\ufeff"):
        return None
    names = [str(place) for place in range(len(header))]
    try:
        cells = arrow_csv.read_csv(
            pa.BufferReader(content),
            arrow_csv.ReadOptions(column_names=names, block_size=len(content) + 1, use_threads=False),
            arrow_csv.ParseOptions(delimiter=separator),
            arrow_csv.ConvertOptions(
                column_types=dict.fromkeys(names, pa.large_string()), null_values=[""], strings_can_be_null=True
            ),
        )
    except pa.ArrowInvalid:
        return None
    return cells.rename_columns(header).select([place for place, name in enumerate(header) if name.strip()])


def read_column(path: Path, name: str) -> Iterator[pa.Array]:
    """Read one column of a CSV file, or every line of a file that has no header with that name."""
    with _opened(file := SourceFile.at(path)) as lines:
        head = list(islice(lines, LINES_ABOVE_THE_HEADER))
        if not any(matching_name(name, _names(line, separator)) for line in head for separator in _SEPARATORS):
            rows = ((0, line.strip().strip('"'), len(line)) for line in chain(head, lines))
            yield from (pa.array(batch, pa.large_string()) for _, batch in _batches(rows))
            return
    yield from (cells[matching_name(name, cells.column_names)] for cells, *_ in read_csv(file, [name]))


def read_json(
    path: SourceFile, columns: Sequence[str], nulls: Sequence[str], encoding: str | None
) -> Iterator[SourceBatch]:
    """Read one object on each line, or an array of them. Each name is given as the table's `columns` spell it."""
    decode = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
    with _text(path, encoding) as text:
        is_array = text.read(1 << 10).lstrip().startswith("[")
    word, objects = ("Item", _json_items) if is_array else ("Line", _json_lines)

    @cache
    def spelling(name: str) -> str:
        return matching_name(name, columns) or name

    def parsed(number: int, content: str | msgspec.Raw) -> tuple[int, dict[str, str | None], int]:
        try:
            given = decode(content)
        except (msgspec.DecodeError, RecursionError) as error:
            raise Refused(f"{word} {number} of {path} is not a JSON object ({error}). {_JSON_FORMS}") from None
        cells = {spelling(name): json_text(raw) for name, raw in given.items()}
        if len(cells) < len(given):
            raise Refused(f"{word} {number} of {path} has two names that differ only in letter case. Remove one.")
        return number, cells, len(content)

    for numbers, batch in _batches(starmap(parsed, objects(path, encoding))):
        names = dict.fromkeys(name for row in batch for name in row)
        cells = pa.table({n: pa.array([row.get(n) for row in batch], pa.large_string()) for n in names})
        yield SourceBatch(with_nulls(nulls, cells), numbers, Dialect(bool(nulls)).typed, word.lower())


def _json_lines(path: SourceFile, encoding: str | None) -> Iterator[tuple[int, str | msgspec.Raw]]:
    with _opened(path, encoding) as lines:
        yield from ((number, line) for number, line in enumerate(lines, 1) if line.strip())


def _json_items(path: SourceFile, encoding: str | None) -> Iterator[tuple[int, str | msgspec.Raw]]:
    with _text(path, encoding) as text:
        content = text.read()
    try:
        return enumerate(msgspec.json.decode(content, type=list[msgspec.Raw]), 1)
    except (msgspec.DecodeError, RecursionError) as error:
        raise Refused(f"{path} is not one JSON array ({error}). {_JSON_FORMS}") from None


class _LineReader:
    """The lines of a text file, one at a time or a block at a time. `number` is that of the last one read."""

    def __init__(self, text: TextIO, path: SourceFile) -> None:
        self._text, self._path = text, path
        self.number = 0

    def __iter__(self) -> Iterator[str]:
        while line := self._line():
            self._require_no_nul(line)
            self.number += 1
            yield line

    def block(self) -> str:
        block = self._text.read(_BLOCK_CHARACTERS) + self._line()
        self._require_no_nul(block)
        self.number += _line_count(block)
        return block

    def _line(self) -> str:
        if len(line := self._text.readline(_LONGEST_LINE)) == _LONGEST_LINE:
            raise Refused(f"{self._path} has a line of over 16 Mi characters, which is the limit. Use Parquet.")
        return line

    def _require_no_nul(self, text: str) -> None:
        if (at := text.find("\0")) >= 0:
            raise Refused(
                f"Line {self.number + _line_count(text[: at + 1])} of {self._path} has a NUL byte.",
                Advice("Remove it, or if the file is UTF-16, give {}.", Option("encoding", "utf-16-le")),
            )


def _line_count(text: str) -> int:
    returns = text.count("\r") - text.count("\r\n") if "\r" in text else 0
    return text.count("\n") + returns + (0 if text[-1:] in "\r\n" else 1)


@contextmanager
def _opened(path: SourceFile, encoding: str | None = None) -> Iterator[_LineReader]:
    with _text(path, encoding) as text:
        yield _LineReader(text, path)


@contextmanager
def _decompressed(path: SourceFile) -> Iterator[BinaryIO]:
    with path.path.open("rb") as file:
        try:
            yield pa.CompressedInputStream(file, path.compression) if path.compression else file
        except OSError as error:
            if not path.compression or is_the_machines(error):
                raise
            raise Refused(
                f"{path} is not a whole {path.compression} file ({first_line(error)}). Export it again."
            ) from None


@contextmanager
def _text(path: SourceFile, encoding: str | None) -> Iterator[TextIO]:
    """A byte-order mark tells the encoding. None is guessed at: a wrong guess would fill the table with wrong text."""
    try:
        with _decompressed(path) as content:
            start = content.read(3)
        if start.startswith(codecs.BOM_UTF8):
            encoding = "utf-8-sig"
        elif start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            encoding = "utf-16"
        with _decompressed(path) as content:
            try:
                text = io.TextIOWrapper(content, encoding or "UTF-8", newline="")
            except LookupError:
                problem = Advice("{} {} is no text encoding.", Option("encoding"), encoding)
                raise UsageError(problem, "Give a name such as windows-1252.") from None
            with text:
                yield text
    except UnicodeError:
        remedy = "Save it as UTF-8, which a spreadsheet calls CSV UTF-8, or name its encoding, as in {} windows-1252."
        raise Refused(f"{path} is not {encoding or 'UTF-8'} text.", Advice(remedy, Option("encoding"))) from None


def with_nulls(nulls: Sequence[str], cells: pa.Table) -> pa.Table:
    if not nulls:
        return cells
    columns = [pc.if_else(pc.is_in(column, pa.array(nulls)), None, column) for column in cells.columns]
    return pa.table(columns, cells.column_names)


def _require_no_rows_in_a_cell(path: SourceFile, cells: pa.Table, numbers: Sequence[int]) -> None:
    """Many programs write TSV with no quoting, so that a value's own quote seems to open a cell of many lines."""
    for column in cells.columns:
        if (at := pc.index(pc.match_substring_regex(column, r"(?s)[\r\n].*\t|\t.*[\r\n]"), True).as_py()) >= 0:
            raise Refused(
                f"A quote in {path} joins several rows into one cell, up to line {numbers[at]}. {_QUOTE_IN_TSV}"
            )


def _names(line: str, separator: str) -> list[str]:
    return next(csv.reader([line.rstrip("\r\n")], delimiter=separator), [])


def _find_header(head: list[str], key: Sequence[str]) -> tuple[int, str]:
    def fit(place: tuple[int, str]) -> tuple[int, bool, bool]:
        names = _names(head[place[0]], place[1])
        return sum(header_for(name, names) is not None for name in key), len(names) > 1, all(names)

    return max(((line, separator) for line in range(len(head)) for separator in _SEPARATORS), key=fit, default=(0, ","))


def _batches(rows: Iterable[tuple[int, T, int]]) -> Iterator[tuple[list[int], list[T]]]:
    numbers, batch, size = [], [], 0
    for number, row, characters in rows:
        numbers.append(number)
        batch.append(row)
        if (size := size + characters) > _BATCH_CHARACTERS or len(batch) == BATCH_ROWS:
            yield numbers, batch
            numbers, batch, size = [], [], 0
    if batch:
        yield numbers, batch


def _csv_table(path: SourceFile, header: list[str], rows: list[list[str]], numbers: Sequence[int]) -> pa.Table:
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
