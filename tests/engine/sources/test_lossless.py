"""A value takes its column's type only if nothing is lost."""

import datetime as dt
from decimal import Decimal
from uuid import UUID

import pyarrow as pa
import pytest

from fill_assets.engine.sources.lossless import typed

CENTS, NAIVE, ZONED = pa.decimal128(9, 2), pa.timestamp("us"), pa.timestamp("us", "UTC")
NOON = dt.datetime(2024, 3, 4, 12)
INTS = pa.large_list(pa.int32())
POINT = pa.struct([pa.field("x", pa.int32(), nullable=False), ("y", CENTS)])
COUNTS = pa.map_(pa.large_string(), pa.int32())


@pytest.mark.parametrize(
    ("value", "kind", "expected"),
    [
        ("007", pa.large_string(), "007"),
        ("007", pa.int32(), 7),
        (" +1.0e3 ", pa.int64(), 1000),
        (2.0, pa.int32(), 2),
        (7, pa.large_string(), "7"),
        ("1.5", CENTS, Decimal("1.50")),
        (0.1, CENTS, Decimal("0.10")),
        (3, CENTS, Decimal(3)),
        ("0.1", pa.float64(), 0.1),
        ("0.10000000000000001", pa.float64(), 0.1),
        (0.5, pa.float32(), 0.5),
        (Decimal("1.25"), pa.float64(), 1.25),
        ("YES", pa.bool_(), True),
        (0, pa.bool_(), False),
        ("2024-03-04", pa.date32(), NOON.date()),
        (dt.datetime(2024, 3, 4), pa.date32(), NOON.date()),
        ("2024-03-04T12:00", NAIVE, NOON),
        ("2024-03-04 13:00:00+01:00", ZONED, NOON.replace(tzinfo=dt.UTC)),
        ("2024-03-04 12:00:00.000000000 Z", ZONED, NOON.replace(tzinfo=dt.UTC)),
        (pa.scalar(NOON, pa.timestamp("ns")), NAIVE, NOON),
        ("12:00", pa.time64("us"), NOON.time()),
        (str(UUID(int=5)).upper(), pa.uuid(), UUID(int=5)),
        (r"\x616263", pa.binary(3), b"abc"),
        ('[1, null, "2"]', INTS, [1, None, 2]),
        ("[]", INTS, []),
        ([1.0], INTS, [1]),
        ('{"X": 1}', POINT, {"x": 1, "y": None}),
        ({"y": 1.5, "x": 1}, POINT, {"x": 1, "y": Decimal("1.50")}),
        ('{"a": 1}', COUNTS, [("a", 1)]),
        ([], COUNTS, []),
        ([[], None], pa.large_list(COUNTS), [[], None]),
        ([{"key": "a", "value": 1}], COUNTS, [("a", 1)]),
    ],
)
def test_it_is_taken(value, kind, expected):
    result = typed(pa.array([value, None]), kind)
    assert (result.values.type, result.values.to_pylist(), result.reasons) == (kind, [expected, None], {})


@pytest.mark.parametrize(
    ("value", "kind", "reason"),
    [
        (1.5, pa.int32(), "whole number"),
        ("1.5", pa.int64(), "whole number"),
        ("1,000", pa.int32(), "not a number"),
        ("1_000", pa.int32(), "not a number"),
        (2**31, pa.int32(), "32 bits"),
        (2.0**60, pa.int64(), "lost digits"),
        (float("nan"), pa.int32(), "not a number"),
        ("1.505", CENTS, "decimal places"),
        (1.505, CENTS, "decimal places"),
        (Decimal("1.505"), CENTS, "decimal places"),
        ("10000000", CENTS, "before the point"),
        (2**53 + 1, pa.float64(), "digits"),
        (16_777_217, pa.float32(), "digits"),
        (0.123456789012, pa.float32(), "digits"),
        ("1e300", pa.float32(), "digits"),
        ("maybe", pa.bool_(), "neither"),
        ("03/04/2024", pa.date32(), "YYYY-MM-DD"),
        ("2024-02-30", pa.date32(), "out of range"),
        (20240304, pa.date32(), "YYYY-MM-DD"),
        (NOON, pa.date32(), "time of day"),
        ("2024-03-04 12:00:00", ZONED, "no time zone"),
        (NOON, ZONED, "no time zone"),
        (NOON.replace(tzinfo=dt.UTC), NAIVE, "has a time zone"),
        (pa.scalar(1, pa.timestamp("ns")), NAIVE, "microsecond"),
        ("12:00+01:00", pa.time64("us"), "HH:MM:SS"),
        ("5", pa.uuid(), "not a UUID"),
        (r"\x61626364", pa.binary(3), "4 bytes"),
        (b"\xff", pa.large_string(), "utf-8"),
        ([1], pa.int32(), "does not fit"),
        (1, INTS, "does not fit"),
        ("1;2", INTS, "JSON array"),
        ([1, 2.5], INTS, "whole number"),
        ('{"x": 1, "y": 0.12345678901234567890}', POINT, "y: it has more"),
        ({"x": 1, "z": 2}, POINT, "no field z"),
        ({"y": 1}, POINT, "x: it is required"),
        ([{"key": "a", "value": 1}] * 2, COUNTS, "repeated"),
        ([None], COUNTS, "key: it is required"),
    ],
)
def test_it_is_refused_with_the_reason(value, kind, reason):
    result = typed(pa.array([None, value]), kind)
    assert (result.values.to_pylist(), list(result.reasons)) == ([None, None], [1])
    assert reason in result.reasons[1]


def test_one_refused_value_leaves_its_neighbours():
    result = typed(pa.array(["[1]", "[2, 0.5]", None, "[3]"]), INTS)
    assert (result.values.to_pylist(), list(result.reasons)) == ([[1], None, None, [3]], [1])
