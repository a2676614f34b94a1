"""Workbooks in the XML that Excel saves, written by none of the libraries that read them."""

import datetime as dt
import zipfile
from typing import NamedTuple
from xml.sax.saxutils import escape

_MAIN = 'xmlns="http://schemas.openxmlformats.org/spreadsheetml/2006/main"'
_LINKS = "http://schemas.openxmlformats.org/officeDocument/2006/relationships"
_RELATIONS = '<Relationships xmlns="http://schemas.openxmlformats.org/package/2006/relationships">{}</Relationships>'
_STYLES = f'<styleSheet {_MAIN}><cellXfs count="2"><xf numFmtId="0"/><xf numFmtId="22"/></cellXfs></styleSheet>'


class Formula(NamedTuple):
    result: str
    kind: str = "n"
    area: str | None = None
    """The cells that an array formula gives a result."""


def _cell(place, value):
    if isinstance(value, Formula):
        array = f' t="array" ref="{value.area}"' if value.area else ""
        return f'<c r="{place}" t="{value.kind}"><f{array}>A1</f><v>{value.result}</v></c>'
    if isinstance(value, dt.datetime):
        return f'<c r="{place}" s="1"><v>{(value - dt.datetime(1899, 12, 30)) / dt.timedelta(1)}</v></c>'
    if isinstance(value, str):
        return f'<c r="{place}" t="inlineStr"><is><t>{escape(value)}</t></is></c>'
    kind = "b" if isinstance(value, bool) else "n"
    return "" if value is None else f'<c r="{place}" t="{kind}"><v>{value:.17G}</v></c>'


def workbook(path, hidden=(), merged=(), calculated=True, **sheets):
    """One that is not `calculated` has the flag that XlsxWriter and openpyxl set."""
    settings = "" if calculated else '<calcPr calcId="124519" fullCalcOnLoad="1"/>'
    ranges = "".join(f'<mergeCell ref="{area}"/>' for area in merged)
    merges = f"<mergeCells>{ranges}</mergeCells>" if merged else ""
    listed = links = ""
    with zipfile.ZipFile(path, "w") as archive:
        for number, (name, rows) in enumerate(sheets.items(), 1):
            state, part = "hidden" if name in hidden else "visible", f"worksheets/sheet{number}.xml"
            listed += f'<sheet name="{name}" sheetId="{number}" state="{state}" r:id="rId{number}"/>'
            links += f'<Relationship Id="rId{number}" Type="{_LINKS}/worksheet" Target="{part}"/>'
            cells = ("".join(_cell(f"{chr(65 + x)}{y}", v) for x, v in enumerate(r)) for y, r in enumerate(rows, 1))
            body = "".join(f'<row r="{y}">{row}</row>' for y, row in enumerate(cells, 1))
            archive.writestr(f"xl/{part}", f"<worksheet {_MAIN}><sheetData>{body}</sheetData>{merges}</worksheet>")
        book = f'<Relationship Id="rId1" Type="{_LINKS}/officeDocument" Target="xl/workbook.xml"/>'
        archive.writestr("_rels/.rels", _RELATIONS.format(book))
        archive.writestr(
            "xl/workbook.xml", f'<workbook {_MAIN} xmlns:r="{_LINKS}"><sheets>{listed}</sheets>{settings}</workbook>'
        )
        archive.writestr("xl/_rels/workbook.xml.rels", _RELATIONS.format(links))
        archive.writestr("xl/styles.xml", _STYLES)
    return path
