"""--filter keeps the rows that DuckDB keeps, and opens only files that may have one. CASES=200 tries that many."""

import datetime as dt
import os
import shlex
from contextlib import suppress
from random import Random
from unittest.mock import patch

import duckdb
import pyarrow as pa
import pytest
from pyiceberg import expressions as e
from pyiceberg import transforms
from pyiceberg.table import _parse_row_filter

from fill_assets import FillError, backfill
from fill_assets.engine.prepare import table_rows
from fill_assets.engine.prepare.table_rows import TableRows
from fill_assets.iceberg.rows import opened
from tests.support.manual import blocks

NAN = float("nan")
CELLS = {
    "n": (pa.int64(), [-11, -1, 0, 1, 2, 9, 10, 25, 2**53 + 1]),
    "x": (pa.float64(), [-0.0, 0.1, 1.5, 2.0, NAN, float("inf")]),
    "s": (pa.string(), ["", "05", "5", "A", "a", "ab", "é" * 20, "é" * 20 + "z"]),
    "d": (pa.date32(), [dt.date(1969, 12, 31), dt.date(2013, 9, 30), dt.date(2013, 10, 1), dt.date(2013, 10, 31)]),
    "t": (
        pa.timestamp("us", "UTC"),
        [dt.datetime(2013, 10, day, hour, tzinfo=dt.UTC) for day in (1, 31) for hour in (0, 23)],
    ),
}
INSTANTS = [
    "DATE '2013-10-01'",
    "'2013-10-31'",
    "TIMESTAMP '2013-10-01 12:00'",
    "current_date - 90",
    "DATE '1970-01-01'",
    "NULL",
]
CONSTANTS = {
    "n": ["0", "1", "1.5", "10", "'9'", "-1", "2e0", f"{2**53}::DOUBLE", "1 + 1", "NULL", "x", "floor(random() / 2)"],
    "x": ["0", "0.1", "2", "1e300", "'nan'", "'inf'::DOUBLE"],
    "s": ["'a'", "'5'", "''", "('A' COLLATE nocase)", f"'{'é' * 20}z'", "lower('AB')"],
    "d": INSTANTS,
    "t": INSTANTS,
}
PARTITIONS = [
    *((name, transforms.IdentityTransform()) for name in "nsd"),
    *((name, transforms.BucketTransform(3)) for name in "nsd"),
    ("n", transforms.TruncateTransform(10)),
    ("s", transforms.TruncateTransform(1)),
    *(
        (name, kind())
        for name in "dt"
        for kind in (transforms.YearTransform, transforms.MonthTransform, transforms.DayTransform)
    ),
    ("t", transforms.HourTransform()),
]
SCHEMA = pa.schema({"id": pa.int64(), **{name: kind for name, (kind, _) in CELLS.items()}, "out": pa.string()})


def predicate(random, depth=2):
    name = random.choice(list(CELLS))
    one, other = random.choices(CONSTANTS[name], k=2)
    operator, negation = random.choice(["=", "<>", "<", "<=", ">", ">="]), random.choice(["", "NOT"])
    if depth and random.random() < 0.4:
        return (
            f"{negation} ({predicate(random, depth - 1)} {random.choice(['AND', 'OR'])} {predicate(random, depth - 1)})"
        )
    return random.choice(
        [
            f"{negation} {name} {operator} {one}",
            f"{one} {operator} {name}",
            f"{name} {negation} BETWEEN {one} AND {other}",
            f"{name} {negation} IN ({one}, {other})",
            f"{name} IS {negation} NULL",
        ]
    )


def random_table(world, random):
    world.orders(schema=SCHEMA).table.update_spec().add_field(*random.choice(PARTITIONS), "part").commit()
    rows = [{"id": n, **{name: random.choice([*cells, None]) for name, (_, cells) in CELLS.items()}} for n in range(14)]
    if random.random() < 0.4:  # Only the partitions then tell.
        world.table.transaction().set_properties({"write.metadata.metrics.default": "none"}).commit_transaction()
    world.append(rows[:7])
    world.append(rows[7:])
    return pa.Table.from_pylist(rows, SCHEMA)


def kept(table):
    rows = (stored.rows(at, ["id"]) for index in table.in_reach for stored, at in table.in_scope(index))
    return sorted(number for slices in rows for _, batch in slices for number in batch["id"].to_pylist())


@pytest.mark.seeded
@pytest.mark.parametrize("seed", range(int(os.environ.get("CASES", "4"))))
@pytest.mark.system
def test_pruning_never_changes_a_result(world, seed):
    rows, state, pruned = random_table(world, random := Random(seed)), world.catalog.load(), 0
    db = duckdb.connect().execute("SET TimeZone = 'UTC'")
    db.from_arrow(rows).create("stored")
    for text in (predicate(random) for _ in range(12)):
        with suppress(duckdb.BinderException, duckdb.ConversionException):
            expected = [n for n, holds in db.execute(f"SELECT id, {text} FROM stored ORDER BY id").fetchall() if holds]
            table = TableRows(state, (), text)
            assert kept(table) == expected, text
            pruned += len(table.files) - len(table.in_reach)
    assert pruned


@pytest.mark.parametrize(
    ("zone", "transform"),
    [
        ("America/New_York", transforms.DayTransform()),
        ("Asia/Tokyo", transforms.MonthTransform()),
        ("Asia/Kolkata", transforms.HourTransform()),
    ],
    ids=str,
)
@pytest.mark.system
def test_no_row_is_lost_to_a_partition_that_duckdb_cut_in_its_own_time_zone(rest, zone, transform):
    rest.orders(schema=pa.schema({"id": pa.int64(), "t": pa.timestamp("us", "UTC"), "out": pa.string()}))
    rest.table.update_spec().add_field("t", transform, "part").commit()
    rest.sql(
        f"SET TimeZone = '{zone}'; INSERT INTO TABLE "
        "SELECT n, TIMESTAMPTZ '2024-03-31 00:00:00+00' + to_hours(n), NULL FROM range(-3, 27) hours(n)"
    )
    state = rest.catalog.load()
    for hour in range(24):
        instant = f"2024-03-31 {hour:02d}:00:00+00:00"
        assert kept(TableRows(state, (("t", instant),))) == kept(TableRows(state, (), f"t = '{instant}'")) == [hour]
    assert TableRows(state, (("t", "2024-06-01 00:00:00+00:00"),)).in_reach == []

    rest.prepare(set="out = 'x'", filter="t >= '2024-03-31 00:00:00+00' AND t < '2024-04-01 00:00:00+00'")
    rest.write(by_file=False)
    assert rest.column("out") == [None] * 3 + ["x"] * 24 + [None] * 3
    assert [verdict.passed for verdict in rest.audit()] == [True]


def test_text_is_read_as_duckdb_reads_it_when_files_are_ruled_out(world):
    world.orders([(1, b"\xaa")], [(2, b"b")], schema=pa.schema({"id": pa.int64(), "hash": pa.binary()}))
    table = TableRows(world.catalog.load(), (), r"hash = '\xAA'")
    assert (kept(table), len(table.in_reach)) == ([1], 1)


@pytest.mark.system
def test_a_pyiceberg_expression_keeps_the_rows_of_its_scan(world):
    world.orders(
        [{"id": n, **{name: [*c, None][n % (len(c) + 1)] for name, (_, c) in CELLS.items()}} for n in range(20)],
        schema=SCHEMA,
    )
    texts = ["x > 1", "not (x >= 1.5)", "n not in (0, 1) and s != 'a'", "s like 'a%' or d < '2013-10-01'", "x is nan"]
    for stated in (
        *map(_parse_row_filter, texts),
        e.GreaterThan("t", "2013-10-01T00:00:00+00:00"),
        e.Not(e.In("s", ["a", "it's"])),
    ):
        result = backfill(world.table, set="out = 'x'", filter=stated, dry_run=True)
        assert result.rows_to_fill == world.table.scan(row_filter=stated).to_arrow().num_rows, stated


@pytest.mark.system
def test_one_month_of_twelve_opens_only_its_files_and_status_names_the_filter(world, cli):
    world.orders(schema=SCHEMA).table.update_spec().add_field("d", transforms.MonthTransform()).commit()
    world.append([{"id": month, "d": dt.date(2013, month, day)} for month in range(1, 13) for day in (1, 28)])
    text, work = "d >= DATE '2013-10-03' AND d < '2013-11-01' AND id % 2 = 0", ("--workdir", world.work.root)
    with patch.object(table_rows, "opened", wraps=opened) as spy:
        assert cli("run", *work, "--set", "out = 'x'", "--filter", text, "--key", "id")[0] == 0
    assert {call.args[1].partition[0] for call in spy.call_args_list} == {(2013 - 1970) * 12 + 9}
    assert world.table.scan(row_filter="out = 'x'").to_arrow()["d"].to_pylist() == [dt.date(2013, 10, 28)]
    assert f"1 of 1 row of default.orders ({text})" in cli("status", *work)[1]
    assert ("out of scope" in (explained := cli("explain", *work, 10)[1]), "filled" in explained) == (True, True)
    assert cli("report", *work)[0] == 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"filter": "order_id + 1"}, "no predicate"),
        ({"filter": "order_id > 9"}, "matches no row"),
        ({"filter": "ordr_id > 0"}, "nearest names are order_id"),
        ({"filter": "order_id IN (SELECT 1)"}, "only its own row"),
        ({"filter": e.EqualTo("nothing", 1)}, "does not fit the table"),
        ({"where": "order_id > 0"}, "give `filter='order_id > 0'`"),
    ],
)
def test_a_bad_scope_is_refused(world, arguments, message):
    with pytest.raises(FillError, match=message):
        backfill(world.orders([(1,)]).table, set="channel = 'web'", **arguments)


def test_a_comparison_in_where_is_answered_with_the_filter_to_type(world):
    with pytest.raises(FillError, match="give --filter 'order_id >= 1'"):
        world.orders([(1,)]).prepare(set="channel = 'web'", where="order_id>=1")


@pytest.mark.system
def test_the_manuals_command_runs_as_written(world, cli):
    days = [dt.date(2013, 10, day) for day in (2, 3, 4)]
    flights = pa.table(
        {"flight_date": days, "distance": [100] * 3, "air_time": [30, 30, 0], "speed": pa.nulls(3, pa.float64())}
    )
    world.owner.create_namespace("air")
    world.owner.create_table("air.flights", flights.schema).append(flights)
    [(_, command)] = blocks("docs/guides/rows-and-columns.md", "sh")
    assert cli(*shlex.split(command.replace("\\\n", ""))[1:], "--workdir", world.work.root)[0] == 0
    assert world.owner.load_table("air.flights").scan().to_arrow()["speed"].to_pylist() == [None, 200, None]


def test_many_conditions_and_a_filter_are_one_predicate(world):
    """The filter would fail on the row that `where` leaves out, and no value is read as SQL."""
    schema = pa.schema({"id": pa.int64(), "s": pa.string(), "n": pa.string()})
    world.orders([(1, "a') OR ('1'='1", "1"), (2, "b", "x"), (3, "k7", "0")], [(4, "z", "1")], schema=schema)
    where = (("s", "a') OR ('1'='1"), *(("s", f"k{n}") for n in range(100_000)))
    table = TableRows(world.catalog.load(), where, "n::INTEGER > 0")
    assert (kept(table), len(table.in_reach)) == ([1], 1)
