"""Nanoseconds, `unknown`, defaults and promoted dates come through exactly, or are refused by name."""

import datetime as dt
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from pyiceberg import transforms, types
from pyiceberg.partitioning import PartitionField, PartitionSpec
from pyiceberg.schema import Schema
from pyiceberg.table.snapshots import Operation
from pyiceberg.table.update import AddSchemaUpdate, SetCurrentSchemaUpdate
from pyiceberg.typedef import Record
from pyiceberg.types import NestedField

import fill_assets
from fill_assets.engine.build import sink
from fill_assets.errors import Refused, Unfinished
from tests.support import faults, other_manifests, other_writer, readers

V3 = {"format-version": "3"}
NAIVE, ZONED = pa.timestamp("ns"), pa.timestamp("ns", "UTC")
NOON = 1_700_049_600_123_456_789
"""2023-11-15 12:00:00.123456789"""
TIMES = [NOON, NOON + 1, -1001, None, 2**63 - 1, 1 - 2**63]
SCHEMA = Schema(
    NestedField(1, "id", types.LongType()),
    NestedField(2, "note", types.StringType()),
    NestedField(3, "naive", types.TimestampNanoType()),
    NestedField(4, "zoned", types.TimestamptzNanoType()),
    NestedField(5, "nothing", types.UnknownType()),
    NestedField(
        6,
        "event",
        types.StructType(NestedField(7, "at", types.TimestamptzNanoType()), NestedField(8, "why", types.UnknownType())),
    ),
)
STORED = Schema(*SCHEMA.fields[:4], NestedField(6, "event", types.StructType(SCHEMA.find_field(7))))
WAYS = {"copied": {"mode": "copy-on-write"}, "rows": {"mode": "merge-on-read"}}


def add(world, times, partition=(), first=0):
    zoned = pa.array(times, ZONED)
    cells = [pa.arange(first, first + len(times)), pa.nulls(len(times)), pa.array(times, NAIVE), zoned]
    rows = pa.table([*cells, pa.StructArray.from_arrays([zoned], ["at"])], [field.name for field in STORED.fields])
    entry = other_writer._parquet_file(world.table, 0, (0, Record(*partition)), STORED, rows, bounds=False)
    other_manifests.commit(world.table, Operation.APPEND, [replace(entry, file=entry.file | metrics_of(times))])


def metrics_of(times):
    """pyiceberg's own would lose the nanoseconds."""
    given = [time for time in times if time is not None]
    metrics = {
        "value_counts": len(times),
        "null_value_counts": len(times) - len(given),
        "lower_bounds": min(given).to_bytes(8, "little", signed=True),
        "upper_bounds": max(given).to_bytes(8, "little", signed=True),
    }
    return {name: dict.fromkeys((3, 4, 7), value) for name, value in metrics.items()}


@pytest.fixture
def events(rest):
    add(rest.orders(schema=SCHEMA, properties=dict(V3)), TIMES)
    return rest


def live(world):
    """Each live row's note and times, straight from its file, which must have no unknown field and true bounds."""
    table, found = world.table, {}
    entries = {entry.path: entry for entry in other_writer.live_entries(table, table.current_snapshot())}
    for path, position in other_writer.rows_by_place(table, "id"):
        rows = pq.read_table(path, partitioning=None)
        assert ("nothing" in rows.column_names, rows["event"].type.names) == (False, ["at"])
        times = [cells.cast(pa.int64()) for cells in (rows["naive"], rows["zoned"], pc.struct_field(rows["event"], 0))]
        for key, cells in zip((3, 4, 7), times, strict=True):
            bounds = (dict(entries[path].file[side])[key] for side in ("lower_bounds", "upper_bounds"))
            stated = [int.from_bytes(bound, "little", signed=True) for bound in bounds]
            assert stated == [pc.min(cells).as_py(), pc.max(cells).as_py()]
        [time] = {cells[position].as_py() for cells in times}
        found[rows["id"][position].as_py()] = (rows["note"][position].as_py(), time)
    return [found[key] for key in sorted(found)]


def audited(world):
    return [(verdict.passed, verdict.conclusive) for verdict in world.audit()]


@pytest.mark.parametrize("way", WAYS)
def test_they_are_carried_by_a_fill_and_its_undo(events, way):
    add(events, [NOON] * 30, first=6)
    events.prepare(key="id", set="note = 'n'", filter="id IN (1, 6)" if way == "rows" else "id < 7")
    events.write(**WAYS[way])
    assert events.journal.batch(1).last.ways.popitem()[1].startswith(way)
    times = [*TIMES, *[NOON] * 30]
    changed = (1, 6) if way == "rows" else range(7)
    assert live(events) == [("n" if n in changed else None, time) for n, time in enumerate(times)]
    assert audited(events) == [(True, True)] * 2
    events.undo(None, fill=events.service().result().name)
    assert live(events) == [(None, time) for time in times]


@pytest.mark.system
@pytest.mark.parametrize("name", ["naive", "zoned"])
def test_a_lost_nanosecond_fails_the_audit_and_comes_back(events, name):
    honest = sink.as_stored

    def one_earlier(rows):
        if name not in rows.column_names:
            return rows
        earlier = pc.subtract(rows[name], pa.scalar(1, pa.duration("ns")))
        return honest(rows.set_column(rows.column_names.index(name), rows.schema.field(name), earlier))

    events.prepare(key="id", set="note = 'n'", where="id=0")
    with patch.object(sink, "as_stored", one_earlier), faults.unverified():
        events.write(mode="merge-on-read")
    assert audited(events) == [(False, True)]
    events.undo(0)
    assert live(events) == [(None, time) for time in TIMES]


@pytest.mark.system
@pytest.mark.parametrize(
    ("source", "transform", "partition"),
    [
        (3, transforms.IdentityTransform(), NOON),
        (4, transforms.IdentityTransform(), NOON),
        (3, transforms.HourTransform(), 472_236),
        (4, transforms.DayTransform(), 19_676),
        (3, transforms.MonthTransform(), 646),
        (4, transforms.BucketTransform(1), 0),
    ],
)
def test_partitions_of_nanoseconds_lose_no_row(rest, source, transform, partition):
    spec = PartitionSpec(PartitionField(source, 1000, transform, "part"))
    add(rest.orders(schema=SCHEMA, partition_spec=spec, properties=dict(V3)), [NOON], [partition])
    where = "naive=2023-11-15 12:00:00.123456789" if source == 3 else "zoned=2023-11-15 12:00:00.123456789Z"
    rest.prepare(key="id", set="note = 'n'", where=where)
    rest.write()
    [entry] = other_writer.live_entries(rest.table, rest.table.current_snapshot())
    assert (live(rest), entry.file["partition"], audited(rest)) == ([("n", NOON)], Record(partition), [(True, True)])


@pytest.mark.system
@pytest.mark.parametrize(("key", "zone"), [("naive", ""), ("zoned", "Z")])
def test_a_key_tells_nanoseconds_apart(events, key, zone):
    Path("notes.csv").write_text(f"{key},note\n2023-11-15 12:00:00.12345679{zone},later\n")
    events.prepare(key=key, values="notes.csv")
    events.write()
    assert [note for note, _ in live(events)] == [None, "later", None, None, None, None]
    assert "later" in events.service().explain([f"2023-11-15 12:00:00.12345679{zone}"])
    events.service().report()
    assert audited(events) == [(True, True)]
    events.undo(0)
    assert live(events) == [(None, time) for time in TIMES]
    Path("notes.csv").write_text(f"{key},note\n9999-12-31 00:00:00{zone},never\n")
    with pytest.raises(Refused, match="outside the years 1678 to 2261"):
        events.prepare(key=key, values="notes.csv")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"set": "naive = '2020-01-01'"}, "naive holds timestamps in nanoseconds"),
        ({"set": "nothing = 1"}, "nothing holds the type unknown"),
        ({"set": "note = 'n'", "key": "nothing"}, "nothing is unknown, which cannot identify"),
        ({"set": "note = 'n'", "where": "nothing=1"}, "nothing has the type unknown"),
        ({"set": "note = zoned::VARCHAR"}, "zoned has nanoseconds"),
        ({"set": "note = (naive + INTERVAL 1 DAY)::TIMESTAMP"}, "naive has nanoseconds"),
        ({"set": "note = 'n'", "filter": "event.at > '2020-01-01'"}, "event.at has nanoseconds"),
        ({"query": "SELECT id, zoned::VARCHAR AS note FROM default.orders"}, "zoned of default.orders has nano"),
        ({"from_table": "default.orders", "set": "note = source.zoned::VARCHAR"}, "source.zoned has nanoseconds"),
    ],
)
def test_whatever_could_lose_a_nanosecond_is_refused(events, flags, cause):
    with pytest.raises(Refused, match=cause):
        events.prepare(**{"key": "id"} | flags)


@pytest.mark.system
@pytest.mark.parametrize(
    ("flags", "note"),
    [
        ({"set": "note = zoned::DATE || coalesce(nothing, '!')", "filter": "nothing IS NULL"}, "2023-11-15!"),
        ({"set": "note = event.at::TIMESTAMPTZ"}, "2023-11-15 12:00:00.123456Z"),
        ({"set": "note = year(naive::TIMESTAMP)"}, "2023"),
        ({"from_table": "default.orders", "set": "note = source.zoned"}, "2023-11-15 12:00:00.123456789Z"),
        ({"query": "SELECT id, coalesce(nothing::VARCHAR, 'q') AS note FROM default.orders"}, "q"),
    ],
)
def test_what_is_exact_or_asks_for_less_is_worked_out(events, flags, note):
    events.prepare(key="id", where="id=0", **flags)
    events.write()
    assert live(events)[0] == (note, NOON)


@pytest.mark.system
def test_only_a_function_of_batches_is_given_nanoseconds(events):
    def digits(zoned):
        return zoned.cast(pa.int64()).cast(pa.string())

    table = events.catalog.load().table
    with pytest.raises(Refused, match=r"takes zoned, whose nanoseconds.*batch="):
        fill_assets.backfill(table, set={"note": digits}, key="id")
    fill_assets.backfill(table, set={"note": fill_assets.function(batch=1000)(digits)}, key="id")
    assert live(events) == [(time and str(time), time) for time in TIMES]


def test_nanoseconds_in_int96_are_not_rewritten(rest):
    table = rest.orders(schema=Schema(*SCHEMA.fields[:3]), properties=dict(V3)).table
    rows = pa.table({"id": range(9), "naive": pa.array([NOON] * 9, NAIVE)})
    schema = table.schema().select("id", "naive")
    entry = other_writer._parquet_file(
        table, 0, (0, Record()), schema, rows, False, use_deprecated_int96_timestamps=True
    )
    other_manifests.commit(table, Operation.APPEND, [entry])
    rest.prepare(key="id", set="note = 'n'", where="id=0")
    with pytest.raises(Refused, match=r"naive of .* is stored as INT96"):
        rest.write(mode="merge-on-read")


@pytest.mark.system
@pytest.mark.parametrize("way", WAYS)
def test_a_default_and_a_date_that_became_a_timestamp_are_carried(rest, way):
    schema = pa.schema({"id": pa.int64(), "note": pa.string(), "day": pa.date32()})
    table = rest.orders(
        [(n, None, dt.date(2024, 3, 1 + n)) for n in range(9)], schema=schema, properties=dict(V3)
    ).table
    tier = NestedField(4, "tier", types.StringType(), initial_default="basic", write_default="new")
    promoted = Schema(*table.schema().fields[:2], NestedField(3, "day", types.TimestampType()), tier, schema_id=1)
    other_manifests.send(table, AddSchemaUpdate(schema=promoted), SetCurrentSchemaUpdate(schema_id=-1))

    def rows():
        return [(row["note"], row["day"], row["tier"]) for row in readers.duckdb_lineage(rest.table)]

    before = [(None, dt.datetime(2024, 3, 1 + n), "basic") for n in range(9)]
    rest.prepare(key="id", set="note = tier", filter="day >= TIMESTAMP '2024-03-09'")
    rest.write(**WAYS[way])
    assert (rows(), audited(rest)) == ([*before[:8], ("basic", *before[8][1:])], [(True, True)])
    rest.undo(0)
    assert rows() == before


def with_a_struct(world, *files):
    schema = pa.schema({"id": pa.int64(), "size": pa.struct({"width": pa.int64(), "height": pa.int64()})})
    rows = ([(n, {"height": 10}) for n in ids] for ids in files)
    return world.orders(*rows, schema=schema, properties=dict(V3))


def give_the_struct_a_default(table):
    key, size = table.schema().fields
    unit = NestedField(5, "unit", types.StringType(), initial_default="cm", write_default="cm")
    wider = Schema(key, NestedField(2, "size", types.StructType(*size.field_type.fields, unit)), schema_id=1)
    other_manifests.send(table, AddSchemaUpdate(schema=wider), SetCurrentSchemaUpdate(schema_id=-1))


def sizes(world):
    return [tuple(row["size"].values()) for row in readers.duckdb_lineage(world.table)]


@pytest.mark.parametrize("is_compacted", [False, True])
def test_a_struct_is_undone_after_it_gained_a_field_with_a_default(rest, is_compacted):
    with_a_struct(rest, range(3)).prepare(key="id", set="size.width = 7", filter="id < 2")
    rest.write()
    give_the_struct_a_default(rest.table)
    if is_compacted:
        other_writer.compact(rest.table)
    rest.undo(0)
    assert sizes(rest) == [(None, 10, "cm")] * 3


def test_a_fill_that_is_not_idempotent_goes_on_after_its_struct_gained_a_field_with_a_default(rest):
    doubling = {"key": "id", "set": "size = struct_update(size, height := size.height * 2)", "overwrite": "size"}
    with_a_struct(rest, [0], [1]).prepare(**doubling)
    with pytest.raises(Unfinished):
        rest.write(batch_bytes=1, max_batches=1)
    give_the_struct_a_default(rest.table)
    other_writer.compact(rest.table)
    rest.prepare(**doubling)
    rest.write()
    assert sizes(rest) == [(None, 20, "cm")] * 2
