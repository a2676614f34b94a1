"""Reads one sheet of an .xlsx workbook as batches of text, each cell spelled exactly as it is stored."""

import datetime as dt
import posixpath
import re
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from decimal import Decimal
from itertools import zip_longest
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import pyarrow as pa
from python_calamine import CalamineError, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

from fill_assets.engine.sources.dialect import NOT_CALCULATED, SheetDialect
from fill_assets.engine.sources.listing import SourceFile
from fill_assets.engine.sources.text_files import BATCH_ROWS, LINES_ABOVE_THE_HEADER, Batch, TextOptions, without
from fill_assets.engine.spec import matching_name
from fill_assets.errors import Refused, first_line

_ROUNDED_FROM = 1e15
"""A spreadsheet keeps 15 digits of a number."""
_MAY_HOLD_FAULTS = re.compile(rb"""\bt=["']e["']|<(\w+:)?f[ >/]""")
_UNREADABLE = (CalamineError, zipfile.BadZipFile, zlib.error, ElementTree.ParseError, KeyError)


def read_workbook(file: SourceFile, key: Sequence[str], options: TextOptions) -> Iterator[Batch]:
    """The sheet is the visible one that names the key, and the header is the first row that does."""
    try:
        with file.path.open("rb") as content:
            book = CalamineWorkbook.from_filelike(content)
        sheet, above = _find_header(file, book, key)
        rows: list[list[Any]] = book.get_sheet_by_name(sheet).to_python(skip_empty_area=False)
        for row, column, fault in _faults(file.path, sheet):
            rows += [[] for _ in range(len(rows), row + 1)]
            rows[row] += [""] * (column + 1 - len(rows[row]))
            rows[row][column] = fault
    except _UNREADABLE as error:
        raise Refused(
            f"{file} is not a readable workbook ({first_line(error)}). Save it again as .xlsx, with no password."
        ) from None
    header = [_text(cell) or "" for cell in rows[above]] if rows else []
    filled = [at for at in range(above + 1, len(rows)) if any(str(cell).strip() for cell in rows[at])]
    for start in range(0, len(filled), BATCH_ROWS):
        batch = filled[start : start + BATCH_ROWS]
        columns = zip_longest(header, *(rows[at] for at in batch), fillvalue="")
        named = [(name, pa.array(map(_text, cells), pa.large_string())) for name, *cells in columns if name.strip()]
        cells = pa.table([column for _, column in named], [name for name, _ in named])
        yield Batch(without(options.nulls, cells), [at + 1 for at in batch], SheetDialect(bool(options.nulls)).typed)


def _find_header(file: SourceFile, book: CalamineWorkbook, key: Sequence[str]) -> tuple[str, int]:
    fits: dict[tuple[str, int], tuple[int, bool, int]] = {}
    for sheet in book.sheets_metadata:
        if sheet.typ == SheetTypeEnum.WorkSheet and sheet.visible == SheetVisibleEnum.Visible:
            head = book.get_sheet_by_name(sheet.name).to_python(skip_empty_area=False, nrows=LINES_ABOVE_THE_HEADER)
            for at, row in enumerate(head):
                names = [cell for cell in row if isinstance(cell, str) and cell.strip()]
                found = sum(matching_name(name, names) is not None for name in key)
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
        return f"{cell:.16E}" if abs(cell) >= _ROUNDED_FROM else f"{Decimal(repr(cell)):f}".removesuffix(".0")
    return cell.isoformat() if isinstance(cell, dt.date | dt.time) else str(cell) or None


def _faults(path: Path, sheet: str) -> Iterator[tuple[int, int, str]]:
    """calamine reads an error, and a formula that was never calculated, as an empty cell."""
    with zipfile.ZipFile(path) as archive:
        if not _MAY_HOLD_FAULTS.search(archive.read(part := _part_of(archive, sheet))):
            return
        row = -1
        with archive.open(part) as content:
            for _, element in ElementTree.iterparse(content):
                if element.tag.rpartition("}")[2] == "row":
                    row, column = int(element.get("r", row + 2)) - 1, -1
                    for cell in element.iterfind("{*}c"):
                        column = _column_of(cell.attrib["r"]) if "r" in cell.attrib else column + 1
                        if fault := _fault(cell):
                            yield row, column, fault
                    element.clear()


def _fault(cell: ElementTree.Element) -> str | None:
    value = cell.findtext("{*}v")
    if cell.get("t") == "e":
        return value or NOT_CALCULATED
    return NOT_CALCULATED if cell.find("{*}f") is not None and not value and cell.get("t", "n") == "n" else None


def _part_of(archive: zipfile.ZipFile, sheet: str) -> str:
    sheets = ElementTree.fromstring(archive.read("xl/workbook.xml")).iterfind("{*}sheets/{*}sheet")
    links = {s.get("name"): link for s in sheets for name, link in s.items() if name.endswith("}id")}
    targets = {
        r.get("Id"): r.attrib["Target"] for r in ElementTree.fromstring(archive.read("xl/_rels/workbook.xml.rels"))
    }
    return posixpath.normpath(posixpath.join("/xl", targets[links[sheet]])).lstrip("/")


def _column_of(reference: str) -> int:
    letters = reversed(reference.upper().rstrip("0123456789"))
    return int(sum((ord(letter) - ord("A") + 1) * 26**place for place, letter in enumerate(letters))) - 1
