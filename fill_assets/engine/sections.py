"""A small titled table of results. The terminal, the Dagster UI and the report each show the same ones."""

import re
import shutil
import sys
import textwrap
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import takewhile

from tabulate import tabulate

SAMPLE_ROWS = 10
_HIDDEN_SPACE = re.compile("(?<![^ ]) | (?![^ ])")
"""At either end, or beside another."""
_LONGEST_CELL = 200


@dataclass(frozen=True)
class Section:
    title: str
    rows: list[dict[str, str | int]]

    @classmethod
    def of(cls, title: str, rows: Iterable[Mapping[str, object]]) -> "Section":
        return cls(title, [{name: _cell(value) for name, value in row.items()} for row in rows])


def _cell(value: object) -> str | int:
    if type(value) is int:
        return value
    text = "NULL" if value is None else str(value).replace("\r", "\\r").replace("\n", "\\n")
    return text if len(text) <= _LONGEST_CELL else f"{text[:_LONGEST_CELL]}..."


def differing_parts(one: str | None, other: str | None, width: int = 80) -> tuple[str, str]:
    """Two values, each cut down to the stretch in which they begin to differ."""
    common = sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], zip(one or "", other or "", strict=False)))
    start = max(0, common - width // 4)
    if max(len(one or ""), len(other or "")) <= width:
        start = 0

    def cut(text: str | None) -> str:
        if text is None:
            return "NULL"
        before, after = "..." if start else "", "..." if len(text) > start + width else ""
        return f"{before}{text[start : start + width]}{after}"

    return cut(one), cut(other)


def visibly_different(one: str | None, other: str | None, width: int = 80) -> tuple[str, str]:
    """`differing_parts`, in quotes and with escapes wherever white space could not be seen otherwise."""

    def is_plain(text: str | None) -> bool:
        return text is None or (text.isprintable() and text == " ".join(text.split()) and text not in ("", "NULL"))

    parts = differing_parts(one, other, width)
    if is_plain(one) and is_plain(other):
        return parts
    before, after = (
        part if text is None else '"' + _HIDDEN_SPACE.sub("·", repr(part)[1:-1]) + '"'
        for text, part in zip((one, other), parts, strict=True)
    )
    return before, after


def as_text(sections: Iterable[Section]) -> str:
    return "\n".join(f"\n{section.title}\n{_table(section)}" for section in sections if section.rows) + "\n"


def as_lines(section: Section) -> str:
    """One line a row, however long, so that it can be searched."""
    return _table(section, sys.maxsize)


def _table(section: Section, columns: int | None = None) -> str:
    """No wider than the terminal: the widest columns of text give way, and their cells wrap."""
    rows = [[f"{value:,}" if isinstance(value, int) else value for value in row.values()] for row in section.rows]
    alignment = ["right" if isinstance(value, int) else "left" for value in section.rows[0].values()]
    names = list(section.rows[0])
    widths = [max(len(name) + 2, *(len(row[index]) for row in rows)) for index, name in enumerate(names)]
    room = (columns or shutil.get_terminal_size((120, 24)).columns) - 2 * len(names)
    texts = [index for index, side in enumerate(alignment) if side == "left"]
    while sum(widths) > room and (loose := [i for i in texts if widths[i] > len(names[i]) + 2]):
        widths[max(loose, key=widths.__getitem__)] -= 1
    wrapped = [["\n".join(textwrap.wrap(cell, width)) for cell, width in zip(row, widths, strict=True)] for row in rows]
    return tabulate(wrapped, names, disable_numparse=True, colalign=alignment)
