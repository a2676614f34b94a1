"""Reads one value of a column's type from text. Each reader raises ValueError with the reason, and never rounds."""

import datetime as dt
import math
import re
import struct
from collections.abc import Callable
from contextlib import suppress
from decimal import Context, Decimal
from functools import partial
from uuid import UUID

import pyarrow as pa

_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d{1,3})?", re.ASCII)
_TO_ASCII = {0x2212: "-"} | {0xFEE0 + ord(character): character for character in "0123456789+-.,"}
"""The minus sign, and the full-width forms."""
_NEGATIVE_AMOUNT = re.compile(r"^\(([\d,]+\.\d+)\)$|^([\d,]+\.\d+)-$")
"""As accountants write one. With no decimal places, (5) may be a footnote and 5- a range."""
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}(,\d{3}(?=[,.])(,\d{3})*|(['\u2019 \xa0\u202f]\d{3})+)(\.\d+)?", re.ASCII)
"""Thousands that are set apart. One comma alone, as in 1,234, may be a decimal mark."""
_DAY, _CLOCK = r"\d{4}-\d\d-\d\d", r"\d\d?:\d\d(?::\d\d(?:\.\d{1,6}0*)?)?(?: ?[AaPp][Mm])?"
_DAY_IN_NANOSECONDS = r"(1[7-9]|2[01])\d\d-\d\d-\d\d"
_ZONE = r"Z|UTC|GMT|[+-]\d\d(?::?\d\d)?"
_INSTANT = re.compile(rf"(?P<day>[^:]+?)(?:(?:T|,? )(?P<clock>{_CLOCK}) ?(?P<zone>{_ZONE})?)?", re.ASCII)
_DAY_FORMATS = (
    *("%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d"),
    *("%d %b %Y", "%d %B %Y", "%d-%b-%Y", "%b %d, %Y", "%B %d, %Y", "%b %d %Y", "%B %d %Y", "%a, %d %b %Y"),
)
"""Each has the year first or the month by name, so that a day is never taken for a month."""
_CLOCK_FORMATS = ("%H:%M:%S", "%H:%M:%S.%f", "%H:%M", "%I:%M:%S%p", "%I:%M:%S.%f%p", "%I:%M%p")
_HEX = re.compile(r"\\x([0-9a-f]{2})*|(\\x[0-9A-Fa-f]{2})+")
"""As PostgreSQL writes bytes, or with each byte escaped."""
_TRUTH = {**dict.fromkeys(("true", "t", "yes", "y", "1"), True), **dict.fromkeys(("false", "f", "no", "n", "0"), False)}
_EXACT = Context(prec=2000)
_SPREADSHEETS_ROUND_FROM, _DOUBLES_ROUND_FROM, _DOUBLES_TAKE_AN_EXPONENT_FROM = 10**11, 2**53, 10**16


def reader(kind: pa.DataType) -> Callable[[str], object]:
    if pa.types.is_boolean(kind):
        return _boolean
    if pa.types.is_integer(kind):
        return partial(_integer, bits=kind.bit_width)
    if pa.types.is_floating(kind):
        return partial(_float, code="f" if kind.bit_width == 32 else "d")
    if pa.types.is_decimal(kind):
        return partial(_decimal, precision=kind.precision, scale=kind.scale)
    if pa.types.is_timestamp(kind):
        return partial(_in_nanoseconds if kind.unit == "ns" else _instant, zoned=kind.tz is not None)
    return _date if pa.types.is_date(kind) else _time if pa.types.is_time(kind) else _uuid


def plain_pattern(kind: pa.DataType) -> str | None:
    """The usual spellings, which Arrow reads to the same value and far more quickly."""
    if pa.types.is_integer(kind):
        return rf"-?\d{{1,{9 if kind.bit_width == 32 else 18}}}"
    if pa.types.is_float64(kind):
        return r"-?(\d{1,9}(\.\d{1,6})?|\d{1,3}\.\d{1,12})"
    if pa.types.is_decimal(kind) and kind.precision > kind.scale:
        whole = min(15, kind.precision - kind.scale)  # A longer number may be a rounded double's.
        return rf"-?\d{{1,{whole}}}" + (rf"(\.\d{{1,{kind.scale}}})?" if kind.scale else "")
    if pa.types.is_timestamp(kind):
        day, digits = (_DAY_IN_NANOSECONDS, 9) if kind.unit == "ns" else (_DAY, 6)
        return rf"{day}[T ]\d\d:\d\d:\d\d(\.\d{{1,{digits}}})?" + (r"(Z|[+-]\d\d:\d\d)" if kind.tz else "")
    return _DAY if pa.types.is_date(kind) else None


def binary(text: str) -> bytes:
    if not _HEX.fullmatch(text):
        raise ValueError(
            r"it is text, which may be hex, base64 or the bytes themselves; write it as \xdeadbeef, "
            "or convert it with unhex, from_base64 or encode"
        )
    return bytes.fromhex(text.replace(r"\x", ""))


def _boolean(text: str) -> bool:
    if text.lower() not in _TRUTH:
        raise ValueError("it is neither true nor false")
    return _TRUTH[text.lower()]


def _number(text: str) -> Decimal:
    text = _NEGATIVE_AMOUNT.sub(r"-\1\2", text.translate(_TO_ASCII))
    if _GROUPED.fullmatch(text):
        text = re.sub(r"[^\d.+-]", "", text)
    if not _NUMBER.fullmatch(text):
        raise ValueError("it is not a number such as -1234.5")
    return Decimal(text)


def _unrounded(text: str) -> Decimal:
    """An exponent may stand for digits that were dropped. Only a short, round number such as 1e+05 is trusted."""
    number = _number(text)
    size = number.copy_abs()
    if "e" in text.lower():
        is_round = len(number.normalize(_EXACT).as_tuple().digits) <= 2 and size < _SPREADSHEETS_ROUND_FROM
        rounded = size >= _DOUBLES_ROUND_FROM or (int(number.as_tuple().exponent) > 0 and not is_round)
    else:
        rounded = text.endswith(".0") and _DOUBLES_ROUND_FROM <= size < _DOUBLES_TAKE_AN_EXPONENT_FROM
    if rounded:
        raise ValueError("a number written like this may have lost digits; export it as a whole number or as text")
    return number


def _integer(text: str, bits: int) -> int:
    if (number := _unrounded(text)) != int(number):
        raise ValueError("it is not a whole number")
    if not -(1 << bits - 1) <= number < 1 << bits - 1:
        raise ValueError(f"it does not fit in {bits} bits")
    return int(number)


def _float(text: str, code: str) -> float:
    """A float holds a number if it gives the same digits back, as it does for 0.1."""
    if text.lower().lstrip("+-") in ("nan", "inf", "infinity"):
        return float(text)
    number = _number(text).normalize(_EXACT)
    value: float = struct.unpack(code, struct.pack(code, float(number)))[0]
    if math.isinf(value) or Decimal(f"{value:.{len(number.as_tuple().digits) - 1}e}") != number:
        raise ValueError(f"a {'float' if code == 'f' else 'double'} cannot hold all its digits")
    return value


def _decimal(text: str, precision: int, scale: int) -> Decimal:
    if (units := _unrounded(text).scaleb(scale, _EXACT)) != int(units):
        raise ValueError(f"it has more than {scale} decimal places")
    if abs(int(units)) >= 10**precision:
        raise ValueError(f"it has more than {precision - scale} digits before the point")
    return Decimal(int(units)).scaleb(-scale, _EXACT)


def _instant(text: str, zoned: bool) -> dt.datetime:
    if not (parts := _INSTANT.fullmatch(text)):
        raise ValueError("it is not written as YYYY-MM-DD HH:MM:SS, to the microsecond at most")
    value = dt.datetime.combine(_day(parts["day"]), _time(parts["clock"]) if parts["clock"] else dt.time.min)
    if bool(parts["zone"]) != zoned:
        raise ValueError("it has no time zone" if zoned else "it has a time zone, and the column has none")
    if not zoned:
        return value
    return dt.datetime.fromisoformat(value.isoformat() + re.sub("UTC|GMT", "Z", parts["zone"]))


def _in_nanoseconds(text: str, zoned: bool) -> dt.datetime:
    if not 1678 <= (value := _instant(text, zoned)).year <= 2261:
        raise ValueError("it is outside the years 1678 to 2261, which nanoseconds can count")
    return value


def _day(text: str) -> dt.date:
    if re.fullmatch(_DAY, text, re.ASCII):
        return dt.date.fromisoformat(text)
    return _parsed(text, _DAY_FORMATS, "it is not a day written as YYYY-MM-DD, or with its month's name").date()


def _date(text: str) -> dt.date:
    if (value := _instant(text, zoned=False)).time() != dt.time.min:
        raise ValueError("it has a time of day")
    return value.date()


def _time(text: str) -> dt.time:
    reason = "it is not written as HH:MM:SS, to the microsecond at most"
    if not re.fullmatch(_CLOCK, text, re.ASCII):
        raise ValueError(reason)
    with suppress(ValueError):  # The usual spelling, which is far quicker to read.
        if text[-1].isdigit():
            return dt.time.fromisoformat(text)
    to_the_microsecond = re.sub(r"(\.\d{6})0+", r"\1", text)
    return _parsed(to_the_microsecond.replace(" ", ""), _CLOCK_FORMATS, reason).time()


def _parsed(text: str, formats: tuple[str, ...], reason: str) -> dt.datetime:
    for each in formats:
        with suppress(ValueError):
            return dt.datetime.strptime(text, each)
    raise ValueError(reason)


def _uuid(text: str) -> bytes:
    try:
        return UUID(text).bytes
    except ValueError:
        raise ValueError("it is not a UUID") from None
