"""Random columns of every Iceberg v2 type, with extreme values, and with NULL and empty at each level."""

import datetime as dt
from decimal import Decimal

import pyarrow as pa

_INSTANTS = [dt.datetime.min, dt.datetime.max, dt.datetime(1969, 12, 31, 23, 59, 59, 999999)]
PRIMITIVES = {
    pa.bool_(): [True, False],
    pa.int32(): [0, -(2**31), 2**31 - 1],
    pa.int64(): [0, -(2**63), 2**63 - 1],
    pa.float32(): [0.5, -0.0, float("inf"), float("nan"), 2.0**-149],
    pa.float64(): [0.1, -0.0, float("-inf"), float("nan"), 1.7976931348623157e308],
    pa.decimal128(9, 2): [Decimal("0.00"), Decimal("-9999999.99"), Decimal("1.50")],
    pa.decimal128(38, 10): [Decimal(f"{'9' * 28}.{'9' * 10}"), Decimal("-0.0000000001"), Decimal(3)],
    pa.date32(): [dt.date.min, dt.date.max, dt.date(1582, 10, 10)],
    pa.time64("us"): [dt.time.min, dt.time.max],
    pa.timestamp("us"): _INSTANTS,
    pa.timestamp("us", "UTC"): [instant.replace(tzinfo=dt.UTC) for instant in _INSTANTS],
    pa.string(): ["", "NULL", " 007", "z" * 15 + "\ud7ffz", "\U0010ffff" * 20],
    pa.binary(): [b"", b"\xff" * 20, b"\x00"],
    pa.binary(3): [b"\x00\x00\x00", b"\xff\xff\xff", b"abc"],
    pa.uuid(): [bytes(16), b"\xff" * 16, bytes(range(16))],
}
KEY_TYPES = [kind for kind in PRIMITIVES if not pa.types.is_floating(kind)]


def random_type(random, depth=3):
    """pyarrow cannot build a UUID inside another type from Python values, so UUIDs stay at the top."""

    def inner():
        kind = random_type(random, depth - 1)
        return pa.binary(3) if kind == pa.uuid() else kind

    match random.choice(["primitive", "list", "struct", "map"]) if depth else "primitive":
        case "list":
            return pa.list_(inner())
        case "struct":
            return pa.struct([(name, inner()) for name in "ab"[: random.randint(1, 2)]])
        case "map":
            return pa.map_(random.choice([pa.string(), pa.int32()]), inner())
    return random.choice(list(PRIMITIVES))


def random_value(random, kind, nulls=0.25):
    if random.random() < nulls:
        return None
    if pa.types.is_map(kind):
        keys = random.sample(PRIMITIVES[kind.key_type], random.randint(0, 2))
        return [(key, random_value(random, kind.item_type)) for key in keys]
    if pa.types.is_list(kind):
        return [random_value(random, kind.value_type) for _ in range(random.randint(0, 2))]
    if pa.types.is_struct(kind):
        return {field.name: random_value(random, field.type) for field in kind}
    return random.choice(PRIMITIVES[kind])
