"""Reads CSV, TSV and JSON Lines files as batches of text. A cell takes its type later, from its column."""

import codecs
import csv
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import IO, NamedTuple, TypeVar

import msgspec
import pyarrow as pa

from fill_assets.engine.sources.lossless import json_text
from fill_assets.engine.spec import matching_name
from resources.errors import Refused

T = TypeVar("T")

_SEPARATORS = ",\t;|"
_LINES_ABOVE_THE_HEADER = 20
_BATCH_ROWS, _BATCH_CHARACTERS = 1 << 17, 32 << 20
_LONGEST_LINE = 16 << 20

csv.field_size_limit(_LONGEST_LINE)


class Batch(NamedTuple):
    cells: pa.Table
    numbers: Sequence[int]
    """The line, or the row, at which each copy stands in its file."""


def read_csv(path: Path, key: Sequence[str]) -> Iterator[Batch]:
    """The header is the first line that names the key, which also tells the separator."""
    with _opened(path) as file:
        head = list(islice(_lines(file, path), _LINES_ABOVE_THE_HEADER))
        above, separator = _find_header(head, key)
        file.seek(0)
        spaced = _is_spaced("".join(head[above : above + 1]), separator)
        lines = csv.reader(
            islice(_lines(file, path), above, None), delimiter=separator, skipinitialspace=spaced, strict=True
        )
        try:
            header = next(lines, [])
            rows = ((above + lines.line_num, row, sum(map(len, row))) for row in lines if any(map(str.strip, row)))
            for numbers, batch in _batches(rows):
                yield Batch(_csv_table(path, header, batch, numbers), numbers)
        except csv.Error as error:
            raise Refused(
                f"{path} is not valid CSV at line {above + lines.line_num} ({error}). Check its quotes."
            ) from None


def read_column(path: Path, name: str) -> Iterator[pa.Array]:
    """One column of a CSV file, or every line of a file that has no header with that name."""
    with _opened(path) as file:
        head = list(islice(_lines(file, path), _LINES_ABOVE_THE_HEADER))
        if not any(matching_name(name, _names(line, separator)) for line in head for separator in _SEPARATORS):
            lines = ((0, line.strip().strip('"'), len(line)) for line in chain(head, _lines(file, path)))
            yield from (pa.array(batch, pa.large_string()) for _, batch in _batches(lines))
            return
    yield from (cells[matching_name(name, cells.column_names)] for cells, _ in read_csv(path, [name]))


def read_json_lines(path: Path, key: Sequence[str]) -> Iterator[Batch]:
    decode = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode

    spellings: dict[str, str] = {}

    def parsed(number: int, line: str) -> tuple[int, dict[str, str | None], int]:
        try:
            stated = decode(line)
        except (msgspec.DecodeError, RecursionError) as error:
            raise Refused(
                f"Line {number} of {path} is not a JSON object ({error}). Put one object on each line."
            ) from None
        cells = {spellings.setdefault(name.strip().casefold(), name): json_text(raw) for name, raw in stated.items()}
        if len(cells) < len(stated):
            raise Refused(f"Line {number} of {path} has two names that differ only in letter case. Remove one.")
        return number, cells, len(line)

    with _opened(path) as file:
        rows = (parsed(number, line) for number, line in enumerate(_lines(file, path), 1) if line.strip())
        for numbers, batch in _batches(rows):
            names = dict.fromkeys(name for row in batch for name in row)
            yield Batch(
                pa.table({n: pa.array([row.get(n) for row in batch], pa.large_string()) for n in names}), numbers
            )


def _opened(path: Path) -> IO[str]:
    """No other encoding is guessed at: a wrong guess would fill the table with wrong text."""
    with path.open("rb") as file:
        wide = file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    return path.open(encoding="utf-16" if wide else "utf-8-sig", newline="")


def _lines(file: IO[str], path: Path) -> Iterator[str]:
    try:
        while line := file.readline(_LONGEST_LINE):
            if len(line) == _LONGEST_LINE:
                raise Refused(f"{path} has a line of over 16 Mi characters, which is the limit. Use Parquet.")
            if "\0" in line:
                raise UnicodeError
            yield line
    except UnicodeError:
        raise Refused(f"{path} is not UTF-8 text. Save it as UTF-8, which a spreadsheet calls CSV UTF-8.") from None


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
