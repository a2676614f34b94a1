"""Reads one sheet of an .xlsx workbook as batches of text, each cell spelled exactly as it is stored."""

import datetime as dt
import io
import posixpath
import re
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from decimal import Decimal
from itertools import product, zip_longest
from typing import Any, NamedTuple
from xml.etree import ElementTree

import pyarrow as pa
from python_calamine import CalamineError, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

from fill_assets.engine.sources.files.dialect import MERGED, NOT_CALCULATED, SheetDialect, ambiguous_numbers
from fill_assets.engine.sources.files.listing import SourceFile
from fill_assets.engine.sources.files.text_files import BATCH_ROWS, LINES_ABOVE_THE_HEADER, SourceBatch, with_nulls
from fill_assets.engine.sources.headers import header_for
from fill_assets.errors import Refused, first_line

_ROUNDED_FROM = 1e15
"""A spreadsheet keeps 15 digits of a number."""
_MAY_HOLD_FAULTS = re.compile(rb"""\bt=["']e["']|<(\w+:)?f[ >/]""")
_MERGED_RANGE = re.compile(rb"""<(?:\w+:)?mergeCell\s[^>]*?ref=["']([A-Za-z]+\d+:[A-Za-z]+\d+)""")
_UNREADABLE = (CalamineError, zipfile.BadZipFile, zlib.error, ElementTree.ParseError, KeyError)


class _Area(NamedTuple):
    rows: range
    columns: range

    @classmethod
    def at(cls, reference: str) -> "_Area":
        """Parse a reference such as B2 or B2:C4."""
        corners = reference.split(":")
        top, bottom = (int(re.sub(r"\D", "", corner)) - 1 for corner in (corners[0], corners[-1]))
        return cls(range(top, bottom + 1), range(_column_of(corners[0]), _column_of(corners[-1]) + 1))


def read_workbook(file: SourceFile, key: Sequence[str], nulls: Sequence[str]) -> Iterator[SourceBatch]:
    """Read the visible sheet that names the key. Its header is the first row that does."""
    try:
        with file.path.open("rb") as stream:
            book = CalamineWorkbook.from_filelike(stream)
        sheet, above = _find_header(file, book, key)
        rows: list[list[Any]] = book.get_sheet_by_name(sheet).to_python(skip_empty_area=False)
        with zipfile.ZipFile(file.path) as archive:
            workbook = ElementTree.fromstring(archive.read("xl/workbook.xml"))
            content = archive.read(_part_of(archive, workbook, sheet))
        for row, column, fault in _faults(content, _asks_for_calculation(workbook)):
            _put(rows, row, column, fault)
        for reference in _MERGED_RANGE.findall(content):
            if (area := _Area.at(reference.decode())).rows[0] > above:
                _spread(rows, area)
    except _UNREADABLE as error:
        raise Refused(
            f"{file} is not a readable workbook ({first_line(error)}). Save it again as .xlsx, with no password."
        ) from None
    header = [_text(cell) or "" for cell in rows[above]] if rows else []
    filled = [at for at in range(above + 1, len(rows)) if any(str(cell).strip() for cell in rows[at])]
    dialect = SheetDialect(bool(nulls), tuple(_ambiguous(rows[above + 1 :])))
    for start in range(0, len(filled), BATCH_ROWS):
        batch = filled[start : start + BATCH_ROWS]
        columns = zip_longest(header, *(rows[at] for at in batch), fillvalue="")
        named = [(name, pa.array(map(_text, cells), pa.large_string())) for name, *cells in columns if name.strip()]
        cells = pa.table([column for _, column in named], [name for name, _ in named])
        yield SourceBatch(with_nulls(nulls, cells), [at + 1 for at in batch], dialect.typed)


def _ambiguous(rows: list[list[Any]]) -> Iterator[str]:
    for column in zip_longest(*rows):
        yield from ambiguous_numbers(pa.array([cell for cell in column if isinstance(cell, str)], pa.large_string()))


def _find_header(file: SourceFile, book: CalamineWorkbook, key: Sequence[str]) -> tuple[str, int]:
    fits: dict[tuple[str, int], tuple[int, bool, int]] = {}
    for sheet in book.sheets_metadata:
        if sheet.typ == SheetTypeEnum.WorkSheet and sheet.visible == SheetVisibleEnum.Visible:
            head = book.get_sheet_by_name(sheet.name).to_python(skip_empty_area=False, nrows=LINES_ABOVE_THE_HEADER)
            for at, row in enumerate(head):
                names = [cell for cell in row if isinstance(cell, str) and cell.strip()]
                found = sum(header_for(name, names) is not None for name in key)
                fits[sheet.name, at] = found, len(names) > 1, min(1, len(names))
    if not fits:
        raise Refused(f"{file} holds no row of values. Check its visible sheets.")
    if len(sheets := list(dict.fromkeys(sheet for (sheet, _), fit in fits.items() if fit[0] == len(key)))) > 1:
        raise Refused(
            f"The sheets {' and '.join(sheets)} of {file} each name {', '.join(key)}. Hide all but one, or save that "
            "one alone."
        )
    return max(fits, key=fits.__getitem__)


def _text(cell: object) -> str | None:
    if isinstance(cell, bool):
        return str(cell).lower()
    if isinstance(cell, int | float):
        is_inexact = abs(cell) >= _ROUNDED_FROM or _has_binary_noise(cell)
        return f"{cell:.16E}" if is_inexact else f"{Decimal(repr(cell)):f}".removesuffix(".0")
    return cell.isoformat() if isinstance(cell, dt.date | dt.time) else str(cell) or None


def _has_binary_noise(number: float) -> bool:
    """Recognise a short number with a stray digit beyond the 15 that a spreadsheet keeps, as 1.1 + 2.2 has."""
    return abs(number) < 1e10 and float(f"{number:.13g}") == float(f"{number:.15g}") != number


def _put(rows: list[list[Any]], row: int, column: int, value: object) -> None:
    rows += [[] for _ in range(len(rows), row + 1)]
    rows[row] += [""] * (column + 1 - len(rows[row]))
    rows[row][column] = value


def _spread(rows: list[list[Any]], area: _Area) -> None:
    """A merged cell gives its value to each of its rows. It is in doubt whether it means its other columns too."""
    top, left = area.rows[0], area.columns[0]
    if top >= len(rows) or left >= len(rows[top]) or rows[top][left] == "":
        return
    for row, column in product(range(top, min(area.rows.stop, len(rows))), area.columns):
        _put(rows, row, column, rows[top][left] if column == left else MERGED)


def _asks_for_calculation(workbook: ElementTree.Element) -> bool:
    """A library that writes formulas cannot work them out. It stores 0 or nothing, and sets this flag."""
    return any(each.get("fullCalcOnLoad") in ("1", "true") for each in workbook.iterfind("{*}calcPr"))


def _faults(content: bytes, results_are_stale: bool) -> Iterator[tuple[int, int, str]]:
    """Find errors, which calamine reads as empty, and uncalculated formulas, whose stored result it would trust."""
    if not _MAY_HOLD_FAULTS.search(content):
        return
    for row, column, cell in _cells(content):
        formula, value = cell.find("{*}f"), cell.findtext("{*}v")
        if formula is not None and (results_are_stale or (not value and cell.get("t", "n") == "n")):
            area = _Area.at(formula.attrib["ref"]) if formula.get("t") == "array" else ([row], [column])
            yield from ((y, x, NOT_CALCULATED) for y, x in product(*area))
        elif cell.get("t") == "e":
            yield row, column, value or NOT_CALCULATED


def _cells(content: bytes) -> Iterator[tuple[int, int, ElementTree.Element]]:
    row = -1
    for _, element in ElementTree.iterparse(io.BytesIO(content)):
        if element.tag.rpartition("}")[2] == "row":
            row, column = int(element.get("r", row + 2)) - 1, -1
            for cell in element.iterfind("{*}c"):
                column = _column_of(cell.attrib["r"]) if "r" in cell.attrib else column + 1
                yield row, column, cell
            element.clear()


def _part_of(archive: zipfile.ZipFile, workbook: ElementTree.Element, sheet: str) -> str:
    sheets = workbook.iterfind("{*}sheets/{*}sheet")
    links = {s.get("name"): link for s in sheets for name, link in s.items() if name.endswith("}id")}
    relations = ElementTree.fromstring(archive.read("xl/_rels/workbook.xml.rels"))
    targets = {relation.get("Id"): relation.attrib["Target"] for relation in relations}
    return posixpath.normpath(posixpath.join("/xl", targets[links[sheet]])).lstrip("/")


def _column_of(reference: str) -> int:
    letters = reversed(reference.upper().rstrip("0123456789"))
    return int(sum((ord(letter) - ord("A") + 1) * 26**place for place, letter in enumerate(letters))) - 1
