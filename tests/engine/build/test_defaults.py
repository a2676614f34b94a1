"""What the schema says of a file's rows, beyond what the file stores."""

import datetime as dt
from decimal import Decimal
from unittest.mock import patch
from uuid import UUID

import pyarrow as pa
import pytest
from pyiceberg import types

from fill_assets.errors import Refused
from fill_assets.iceberg import rows as rows_module
from tests.support import faults, readers

COUNT = 20
EITHER_WAY = pytest.mark.parametrize("changed", [2, COUNT], ids=["rows", "copied"])
DEFAULTS = [
    (types.StringType(), "gold"),
    (types.BooleanType(), False),
    (types.IntegerType(), 0),
    (types.LongType(), 2**40),
    (types.FloatType(), 0.1),
    (types.DoubleType(), 0.1),
    (types.DecimalType(9, 2), Decimal("1.50")),
    (types.DateType(), dt.date(1969, 1, 2)),
    (types.TimeType(), dt.time(1, 2, 3)),
    (types.TimestampType(), dt.datetime(2020, 1, 2, 3)),
    (types.TimestamptzType(), dt.datetime(2020, 1, 2, 3, tzinfo=dt.UTC)),
    (types.UUIDType(), UUID(int=7)),
]


def with_a_tier(world):
    world.orders([(n, "DE") for n in range(COUNT)], properties={"write.update.mode": "merge-on-read"})
    world.table.update_schema().add_column("tier", types.StringType(), default_value="gold").commit()


def fill(world, changed, column="channel", **flags):
    world.prepare(
        key="order_id", set=f"{column} = CASE WHEN order_id < {changed} THEN 'new' ELSE {column} END", **flags
    )
    world.write()


def audited(world):
    return [str(verdict) for verdict in world.audit() if not verdict.passed] == []


def without_channel(world):
    rows = [row | {"channel": None} for row in readers.duckdb_rows(world.table)]
    return sorted(rows, key=lambda row: row["order_id"])


@EITHER_WAY
def test_defaults_of_every_type_outlast_a_fill_of_another_column_and_its_undo(world, changed):
    with_a_tier(world)
    with world.table.update_schema() as update:
        for number, (kind, value) in enumerate(DEFAULTS):
            update.add_column(f"d{number}", kind, default_value=value)
    before = without_channel(world)
    fill(world, changed)
    assert (without_channel(world), before[0]["tier"], audited(world)) == (before, "gold", True)
    world.undo(0)
    assert without_channel(world) == before


def test_a_default_is_a_held_value(world):
    with_a_tier(world)
    assert world.prepare(key="order_id", set="tier = 'new'").rows_to_fill == 0


@EITHER_WAY
def test_a_default_that_was_overwritten_comes_back(world, changed):
    with_a_tier(world)
    fill(world, changed, "tier", overwrite="tier")
    assert (world.column("tier"), audited(world)) == (["new"] * changed + ["gold"] * (COUNT - changed), True)
    world.undo(0)
    assert world.column("tier") == ["gold"] * COUNT


def test_a_default_inside_a_struct(world):
    schema = pa.schema({"order_id": pa.int64(), "place": pa.struct({"x": pa.int64()}), "channel": pa.string()})
    world.orders([(n, {"x": n} if n % 2 else None) for n in range(COUNT)], schema=schema)
    world.table.update_schema().add_column(("place", "zone"), types.StringType(), default_value="north").commit()
    with faults.row_writer():
        fill(world, COUNT)
    assert (world.column("place")[:2], audited(world)) == ([None, {"x": 1, "zone": "north"}], True)


def test_a_writer_that_forgets_a_default_is_stopped_or_else_found_by_the_audit(world):
    with_a_tier(world)
    with faults.row_writer(), patch.object(rows_module.StoredFile, "_absent", {}):
        with pytest.raises(Refused, match="20 cells of tier otherwise"):
            fill(world, COUNT)
        with patch("fill_assets.engine.build.second_reader.require_carried"):
            fill(world, COUNT)
    assert [(verdict.passed, verdict.conclusive) for verdict in world.audit()] == [(False, True)]


def test_a_key_and_a_fill_column_that_differ_only_in_case(world, tmp_path):
    world.orders([("A",), ("B",)], schema=pa.schema({"Email": pa.string(), "email": pa.string()}))
    (tmp_path / "values.csv").write_text("Email,email\nA,a\nB,b\n")
    world.prepare(values=tmp_path / "values.csv", key="Email")
    world.write()
    assert (world.column("email"), audited(world)) == (["a", "b"], True)


def test_an_audit_without_the_parent_snapshot_says_what_it_cannot_check(world):
    with_a_tier(world)
    parent = world.snapshot_id
    fill(world, COUNT)
    world.expire()
    [verdict] = world.audit()
    assert not verdict.conclusive
    assert all(words in str(verdict) for words in (f"does not show snapshot {parent}", "no history"))


@EITHER_WAY
def test_a_null_for_a_required_column_is_not_blamed_on_the_file(world, changed):
    with_a_tier(world)
    fill(world, changed)
    with world.table.update_schema(allow_incompatible_changes=True) as update:
        update.update_column("channel", required=True)
    with pytest.raises(Refused, match="required") as refusal:
        world.undo(0)
    assert "Repair" not in str(refusal.value)
