"""Cells of a CSV file or a sheet that could mean two things, depending on the program that wrote it. No I/O."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fill_assets.engine.cells import Mask, decoded, only
from fill_assets.engine.sources.lossless import Typed, typed

NULL_MARKS = ("NULL", "null", "\\N")
"""How databases write a missing value."""
NULL_WORDS = ("NA", "N/A", "n/a", "#N/A", "NaN", "nan", "None")
"""These may stand for a missing value too, but are also ordinary text: NA is Namibia."""
NOT_CALCULATED = "#NOT CALCULATED"

_SHEET_ERROR = r"^#(N/A|NAME\?|GETTING_DATA|[A-Z]+(/0)?!)$"
_ROUNDED_BY_A_SHEET = r"^-?\d\.\d{16}E\+\d+$"
_GROUPED_THOUSANDS = r"^\s*[+-]?[1-9]\d{0,2}\.\d{3}\s*$"
_ONLY_DOUBLED_BACKSLASHES = r'^[^"\\]*(\\\\[^"\\]*)+$'


@dataclass(frozen=True)
class Dialect:
    nulls_are_named: bool
    """--null has said what stands for no value, so everything else is a value."""

    def typed(self, values: pa.Array, kind: pa.DataType) -> Typed:
        values, reasons = decoded(values), dict[int, str]()
        if values.null_count < len(values):
            for doubtful, reason in self._doubts(values, kind):
                reasons |= dict.fromkeys(np.flatnonzero(doubtful).tolist(), reason)
                values = only(values, ~doubtful)
        result = typed(values, kind)
        return Typed(result.values, result.reasons | reasons)

    def _doubts(self, text: pa.Array, kind: pa.DataType) -> Iterator[tuple[Mask, str]]:
        if not self.nulls_are_named:
            yield (
                np.asarray(pc.is_in(text, pa.array(NULL_MARKS))),
                "it may stand for no value; if so, name it with --null, and if it is text, give --null ''",
            )


@dataclass(frozen=True)
class SheetDialect(Dialect):
    def _doubts(self, text: pa.Array, kind: pa.DataType) -> Iterator[tuple[Mask, str]]:
        yield from super()._doubts(text, kind)
        yield _matches(text, _SHEET_ERROR), "it is a formula's error; if it stands for no value, name it with --null"
        yield _matches(text, f"^{NOT_CALCULATED}$"), "its formula was never calculated; open the workbook and save it"
        if not pa.types.is_floating(kind):
            yield (
                _matches(text, _ROUNDED_BY_A_SHEET),
                "it may have lost digits, as a spreadsheet keeps only 15; enter it again in a cell formatted as text",
            )


@dataclass(frozen=True)
class CsvDialect(Dialect):
    separator: str
    quotes_everything: bool

    def _doubts(self, text: pa.Array, kind: pa.DataType) -> Iterator[tuple[Mask, str]]:
        yield from super()._doubts(text, kind)
        if self.separator == ";" and (
            pa.types.is_integer(kind) or pa.types.is_decimal(kind) or pa.types.is_floating(kind)
        ):
            yield (
                _matches(text, _GROUPED_THOUSANDS),
                "it is ambiguous, as a point may group thousands in a file with semicolons; save the file with commas",
            )
        if pa.types.is_large_string(kind) and (doubled := _matches(text, _ONLY_DOUBLED_BACKSLASHES)).any():
            quoted = self.quotes_everything | _matches(text, f"[\r\n{re.escape(self.separator)}]")
            yield (
                doubled & quoted,
                "it is ambiguous, as Spark doubles a backslash within quotes; save the values as Parquet or JSON Lines",
            )


def _matches(text: pa.Array, pattern: str) -> Mask:
    return np.asarray(pc.match_substring_regex(text, pattern).fill_null(False))
