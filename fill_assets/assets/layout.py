"""Metadata that fits the UI's narrowest pane. One cell that cannot wrap would push every table out of sight."""

import re
from collections.abc import Iterable
from typing import Any

import dagster as dg
import pyarrow as pa

from fill_assets.engine.sections import Section

_ROOM, _PADDING = 47, 2
"""In characters, on an asset's Overview in a window of 1280 pixels."""
_UNBROKEN = re.compile(r"[^\s-]+-?")
"""A browser wraps only at white space and after a hyphen."""
_TOO_LONG = re.compile(rf"[^\s-]{{{_ROOM - _PADDING - 2}}}(?=[^\s-]{{2}})")

Rows = list[dict[str, str]]


def as_metadata(sections: Iterable[Section]) -> dict[str, Any]:
    """Tables of plain text. No user's text is ever handed to the UI as Markdown."""
    tables = {section.title: _fitted(section) for section in sections if section.rows}
    return {
        title: dg.MetadataValue.table(
            [dg.TableRecord({**row}) for row in rows], dg.TableSchema([dg.TableColumn(name) for name in rows[0]])
        )
        for title, rows in tables.items()
    }


def columns_of(schema: pa.Schema) -> dict[str, str]:
    return {field.name: str(field.type) for field in schema}


def column_schema(schema: pa.Schema) -> dict[str, Any]:
    return {"dagster/column_schema": dg.TableSchema.from_name_type_dict(columns_of(schema))}


def _fitted(section: Section) -> Rows:
    """As many columns as fit stand alone, and the others share the last one."""
    rows = [{name: _cell(value) for name, value in row.items()} for row in section.rows]
    layouts = (rows, *([_joined(row, alone) for row in rows] for alone in reversed(range(len(rows[0]) - 1))))
    return next((layout for layout in layouts if _width(layout) <= _ROOM), layouts[-1])


def shortened(text: str) -> str:
    """Only its end, if the whole would not fit."""
    return text if _longest(text) <= _ROOM else f"...{text[3 - _ROOM :]}"


def _cell(value: str | int) -> str:
    return f"{value:,}" if isinstance(value, int) else _TOO_LONG.sub(r"\g<0>↵ ", value)


def _joined(row: dict[str, str], alone: int) -> dict[str, str]:
    cells = list(row.items())
    return dict(cells[:alone]) | {"details": " | ".join(f"{name}: {value}" for name, value in cells[alone:])}


def _width(rows: Rows) -> int:
    """A heading never wraps."""
    return sum(_PADDING + max(len(name), *(_longest(row[name]) for row in rows)) for name in rows[0])


def _longest(text: str) -> int:
    return max(map(len, _UNBROKEN.findall(text)), default=0)
