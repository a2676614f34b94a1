"""Cells of a text file or a sheet whose meaning depends on the program that wrote it. No I/O."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from decimal import Decimal
from typing import ClassVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fill_assets.engine.cells import Mask, decoded, only
from fill_assets.engine.sources.lossless import Typed, matches, respelled, typed

NOT_CALCULATED, MERGED = "#NOT CALCULATED", "#MERGED"

_NULL_WORDS = ("NULL", "null", "\\N", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "None", "<NA>", "NaT")
"""How programs write a missing value. Some are ordinary text too: NA is Namibia."""
_NAN = r"(?i)^\s*[+-]?nan\s*$"
_UNREAD_WRAPPER = r'\{\s*"\$(date"\s*:\s*[^"\s]|(binary|timestamp|regularExpression|regex|undefined|code|symbol)"\s*:)'
_WRAPPER_AS_TEXT = r'\{\s*"\$(oid|date|uuid|number[A-Z]\w+)"\s*:|ObjectId\(.*\)$'
_SHEET_ERROR = r"^#(N/A|NAME\?|GETTING_DATA|[A-Z]+(/0)?!)$"
_ROUNDED_BY_A_SHEET = r"^-?\d\.\d{16}E\+(1[5-9]|[2-9]\d|\d{3})$"
_CUT_BY_A_SHEET = r"^-?\d[.,]\d{1,5}E\+[1-9]\d$"
_INEXACT_IN_A_SHEET = r"^-?\d\.\d{16}E(\+0\d|-\d+)$"
_ONE_MARK_BEFORE_THREE_DIGITS = r"^\PN*[1-9\x{ff11}-\x{ff19}]\pN{0,2}[.,\x{ff0e}]\pN{3}\PN*$"
_DECIMAL_COMMA = r"^\s*[+\x{2212}-]?((\d+|[1-9]\d{0,2}([.\pZ]\d{3})+),\d+([eE][+-]?\d+)?|[1-9]\d{0,2}(\.\d{3}){2,})\s*$"
_ONLY_DOUBLED_BACKSLASHES = r'^[^"\\]*(\\\\[^"\\]*)+$'
_ONLY_ESCAPES = r"^[^\\]*(\\[\\0bfnrtvZ][^\\]*)+$"


@dataclass(frozen=True)
class Dialect:
    """Refuses the cells that are in doubt in any file of text. JSON has no others."""

    has_own_null: ClassVar[bool] = True
    """JSON has. Rows and columns have not, so each program writes a word for it."""
    nulls_are_named: bool
    """--null has said what stands for no value, so everything else is a value."""

    def typed(self, values: pa.Array, kind: pa.DataType) -> Typed:
        values = decoded(values)
        reasons: dict[int, str] = {}
        if values.null_count < len(values):
            for doubtful, reason in self._doubts(values, kind):
                reasons |= dict.fromkeys(np.flatnonzero(doubtful).tolist(), reason)
                values = only(values, ~doubtful)
            values = self._respelled(values, kind)
        result = typed(values, kind)
        return Typed(result.values, result.reasons | reasons)

    def _respelled(self, text: pa.Array, kind: pa.DataType) -> pa.Array:
        return text

    def _doubts(self, text: pa.Array, kind: pa.DataType) -> Iterator[tuple[Mask, str]]:
        if not self.nulls_are_named:
            words = matches(text, _NAN) if pa.types.is_floating(kind) else np.zeros(len(text), bool)
            if not self.has_own_null:
                words = words | np.asarray(pc.is_in(text, pa.array(_NULL_WORDS)))
            yield words, "it may stand for no value; if so, name it with --null, and if it is a value, give --null ''"
        if not self.has_own_null:
            yield matches(text, _SHEET_ERROR), "it is a formula's error; if it stands for no value, name it with --null"
        if pa.types.is_large_string(kind) or pa.types.is_nested(kind):
            wrapper = _UNREAD_WRAPPER if pa.types.is_nested(kind) else f"^(?:{_UNREAD_WRAPPER}|{_WRAPPER_AS_TEXT})"
            yield matches(text, wrapper), "it holds MongoDB's wrapper around a value; export the value itself"


@dataclass(frozen=True)
class SheetDialect(Dialect):
    has_own_null = False
    ambiguous: tuple[str, ...]
    """What `ambiguous_numbers` found in its cells of text."""

    def _respelled(self, text: pa.Array, kind: pa.DataType) -> pa.Array:
        if _is_number(kind):
            text = _with_decimal_points(text)
        if pa.types.is_float64(kind):
            return text
        return respelled(text, matches(text, _INEXACT_IN_A_SHEET), lambda cell: f"{Decimal(f'{float(cell):.15g}'):f}")

    def _doubts(self, text: pa.Array, kind: pa.DataType) -> Iterator[tuple[Mask, str]]:
        yield from super()._doubts(text, kind)
        yield matches(text, f"^{NOT_CALCULATED}$"), "its formula was never calculated; recalculate and save the file"
        yield matches(text, f"^{MERGED}$"), "it is merged with a cell of another column; unmerge them"
        if _is_number(kind):
            yield (
                np.asarray(pc.is_in(text, pa.array(self.ambiguous, text.type))),
                "it is ambiguous, as its mark may group thousands; enter it as a number",
            )
        if not pa.types.is_floating(kind):
            yield (
                matches(text, _ROUNDED_BY_A_SHEET),
                "it may have lost digits, as a spreadsheet keeps only 15; enter it again in a cell formatted as text",
            )


@dataclass(frozen=True)
class CsvDialect(Dialect):
    has_own_null = False
    separator: str
    quotes_everything: bool

    def _respelled(self, text: pa.Array, kind: pa.DataType) -> pa.Array:
        return _with_decimal_points(text) if self._may_have_decimal_commas(kind) else text

    def _doubts(self, text: pa.Array, kind: pa.DataType) -> Iterator[tuple[Mask, str]]:
        yield from super()._doubts(text, kind)
        if self._may_have_decimal_commas(kind):
            yield (
                matches(text, _ONE_MARK_BEFORE_THREE_DIGITS),
                "it is ambiguous, as its mark may group thousands in a file with semicolons; save the file with commas",
            )
        elif _is_number(kind) and (beside := matches(text, _ONE_MARK_BEFORE_THREE_DIGITS)).any():
            has_decimal_commas = (matches(text, _DECIMAL_COMMA) & ~beside).any()
            yield beside & has_decimal_commas, "it is ambiguous, as other cells of its column have decimal commas"
        if pa.types.is_large_string(kind):
            yield matches(text, _CUT_BY_A_SHEET), "a spreadsheet has cut off its digits; format the column as text"
        if pa.types.is_large_string(kind) and (doubled := matches(text, _ONLY_DOUBLED_BACKSLASHES)).any():
            quoted = self.quotes_everything | matches(text, f"[\r\n{re.escape(self.separator)}]")
            yield (
                doubled & quoted,
                "it is ambiguous, as Spark doubles a backslash within quotes; save the values as Parquet or JSON Lines",
            )
        if self.separator == "\t":
            yield (
                matches(text, r"\\\\" if pa.types.is_nested(kind) else _ONLY_ESCAPES),
                "it is ambiguous, as MySQL and PostgreSQL escape with a backslash in a file with tabs; "
                "save the values as CSV, Parquet or JSON Lines",
            )

    def _may_have_decimal_commas(self, kind: pa.DataType) -> bool:
        return self.separator == ";" and _is_number(kind)


def ambiguous_numbers(column: pa.Array) -> list[str]:
    """Find cells such as 1.234 and 1,234, in a column of text that may have decimal commas."""
    if not matches(column, _DECIMAL_COMMA).any():
        return []
    return list(column.filter(matches(column, _ONE_MARK_BEFORE_THREE_DIGITS)).unique().to_pylist())


def _is_number(kind: pa.DataType) -> bool:
    return bool(pa.types.is_integer(kind) or pa.types.is_decimal(kind) or pa.types.is_floating(kind))


def _with_decimal_points(text: pa.Array) -> pa.Array:
    return respelled(text, matches(text, _DECIMAL_COMMA), lambda cell: re.sub(r"[.\s]", "", cell).replace(",", "."))
