"""Values as spreadsheets, databases and data frames export them are taken exactly, or refused with the cause."""

import json
from decimal import Decimal
from pathlib import Path

import duckdb
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from fill_assets import backfill
from fill_assets.engine.sources.lossless import typed
from fill_assets.errors import FillError

TEXT, LONG, CENTS = pa.large_string(), pa.int64(), pa.decimal128(18, 2)


def table_of(world, **columns):
    rows = pa.table(columns)
    return world.orders(schema=rows.schema).add_file(rows)


def two_rows(world, kind=TEXT, held=(None, None)):
    return table_of(world, id=[1, 2], v=pa.array(held, kind))


def saved(name, content):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return name


def column(world, name="v"):
    return world.table.scan().to_arrow().sort_by("id")[name].to_pylist()


def filled(world, **flags):
    """The column afterwards, and the reasons of the refused cells."""
    if world.prepare(key="id", **flags).rows_to_fill:
        world.write()
    return column(world), pq.read_table(world.work.fill / "refusals.parquet")["reason"].to_pylist()


@pytest.mark.parametrize("kind", [LONG, pa.decimal128(38, 2)])
@pytest.mark.parametrize(
    "value",
    [
        "1.23457E+15",
        "1.2E+15",
        "1.23457e+06",
        "1.2345678901234568e+18",
        "9.007199254740992e+15",
        "9007199254740992.0",
        pa.scalar(20000001.0, pa.float32()),
        float(2**53 + 1),
    ],
)
def test_a_number_that_may_have_been_rounded_is_refused(value, kind):
    result = typed(pa.array([value]), kind)
    assert result.values.to_pylist() == [None]
    assert "lost digits" in result.reasons[0]


def test_a_float_too_coarse_for_the_decimal_places_is_refused():
    result = typed(pa.array([1234567.89, 19.99, 500000.0], pa.float32()), CENTS)
    assert (result.values.to_pylist(), list(result.reasons)) == ([None, Decimal("19.99"), 500000], [0])


def test_a_float_becomes_its_digits_and_nan_no_text():
    result = typed(pa.array([float("nan"), 12345678901.0, 1e-7, 0.5, None, 2.0**60]), TEXT)
    assert (result.values.to_pylist(), list(result.reasons)) == (
        [None, "12345678901", "0.0000001", "0.5", None, None],
        [5],
    )
    assert typed(pa.array([1.23457e15, 2.0**53 - 1]), LONG).values.to_pylist() == [1234570000000000, 2**53 - 1]


def test_a_rounded_key_fills_no_other_row(world):
    table_of(world, id=[100000, 1234570000000000], v=pa.nulls(2, TEXT))
    pq.write_table(pa.table({"id": pa.array([20000001.0], pa.float32()), "v": ["a"]}), "v.parquet")
    for values in (saved("v.csv", "id,v\n1.23457E+15,a\n"), "v.parquet"):
        with pytest.raises(FillError, match="lost digits"):
            world.prepare(key="id", values=values)
    with pytest.raises(FillError, match="ambiguous"):
        world.prepare(key="id", values=saved("v.csv", "id;v\n100.000;a\n"))
    assert filled(world, values=saved("v.csv", "id,v\n1e+05,a\n")) == (["a", None], [])


@pytest.mark.parametrize("kind", [LONG, CENTS, pa.float64()])
def test_a_point_that_may_group_thousands_is_refused_beside_semicolons(world, kind):
    cells, [reason] = filled(two_rows(world, kind), values=saved("v.csv", "id;v\n1;1.000\n2;2.0\n"))
    assert (cells, "ambiguous" in reason) == ([None, 2], True)
    assert filled(world, values=saved("v.csv", "id,v\n1,1.000\n")) == ([1, 2], [])


@pytest.mark.parametrize("mark", ["NULL", "\\N", "NA", "N/A", "None"])
def test_a_word_for_null_replaces_nothing_unless_it_is_said_to_be_text(world, mark):
    flags = {"values": saved("v.csv", f"id,v\n1,{mark}\n2,new\n"), "overwrite": "v"}
    cells, [reason] = filled(two_rows(world, held=["a", "b"]), **flags)
    assert (cells, "--null" in reason) == (["a", "new"], True)
    assert filled(world, null=["-", mark], **flags) == (["a", "new"], [])
    assert filled(world, null="", **flags) == ([mark, "new"], [])


def test_a_file_keeps_the_fields_of_a_struct_that_it_does_not_state(world):
    held = {"street": "Elm", "state": "CA", "geo": {"lat": 1, "lon": 2}, "tags": ["a", "b"]}
    table_of(world, id=[1, 2, 3, 4], v=[held, held, None, held])
    stated = [{"state": "NY", "street": None}, {"geo": {"lon": 5}, "tags": ["c"]}, {"state": "TX"}, {"state": "CA"}]
    lines = "\n".join(json.dumps({"id": number, "v": value}) for number, value in enumerate(stated, 1))
    assert filled(world, values=saved("v.jsonl", lines), overwrite="v")[0] == [
        held | {"state": "NY"},
        held | {"geo": {"lat": 1, "lon": 5}, "tags": ["c"]},
        dict.fromkeys(held) | {"state": "TX"},
        held,
    ]
    assert world.prepare(key="id", values="v.jsonl", overwrite="v").rows_to_fill == 0


def test_a_required_field_may_be_left_out_only_where_it_is_held(world):
    point = pa.struct([pa.field("x", LONG, nullable=False), ("y", LONG)])
    kind = pa.struct([pa.field("at", point, nullable=False)])
    table_of(world, id=[1, 2, 3], v=pa.array([{"at": {"x": 1, "y": 2}}, None, None], kind))
    lines = "\n".join(json.dumps({"id": n, "v": {"at": {"y": y}}}) for n, y in [(1, 5), (2, 5), (3, 0.5)])
    assert filled(world, values=saved("v.jsonl", lines), overwrite="v") == (
        [{"at": {"x": 1, "y": 5}}, None, None],
        ["at: x: it is required", "at: y: it is not a whole number"],
    )


@pytest.mark.parametrize(
    ("expression", "text"),
    [
        (f"'{2**128 - 1}'::UHUGEINT", str(2**128 - 1)),
        (f"'{10**45}'::BIGNUM", str(10**45)),
        ("'101'::BIT", "101"),
        ("'12:00:00+02'::TIMETZ", "12:00:00+02"),
        ("INTERVAL 3 DAY", "3 days"),
    ],
)
def test_a_type_that_only_duckdb_has_is_exact_as_text(world, expression, text):
    assert filled(two_rows(world), set=f"v = {expression}") == ([text, text], [])


@pytest.mark.parametrize(
    ("expression", "kind", "reason"),
    [
        ("'12:00:00+02'::TIMETZ", pa.time64("us"), "HH:MM:SS"),
        ("'infinity'::DATE", TEXT, "infinite"),
        ("INTERVAL 3 DAY", LONG, "not a number"),
        (str(10**38), pa.decimal128(38, 0), "more than 38 digits"),
    ],
)
def test_such_a_type_is_refused_where_it_does_not_fit(world, expression, kind, reason):
    cells, reasons = filled(two_rows(world, kind), set=f"v = {expression}")
    assert (cells, [reason in each for each in reasons]) == ([None, None], [True, True])


def test_a_decimal_with_more_digits_than_its_own_type_is_refused():
    values = duckdb.sql(f"SELECT unnest([{10**38}, 7]) AS v").to_arrow_table()["v"]
    result = typed(values, pa.decimal128(38, 0))
    assert (result.values.to_pylist(), result.reasons) == (
        [None, 7],
        {0: "it has more than 38 digits before the point"},
    )


def test_a_doubled_backslash_within_quotes_is_refused(world):
    cells, [reason] = filled(two_rows(world), values=saved("v.csv", 'id,v\n1,"a,b\\\\c"\n2,\\\\host\n'))
    assert (cells, "Spark doubles a backslash" in reason) == ([None, "\\\\host"], True)


@pytest.mark.parametrize(
    ("words", "flags"),
    [
        ("joins several rows", {"values": ("v.tsv", 'id\tv\n1\t"a\n2\tb\n3\t5"\n')}),
        ("starts with a quote", {"values": ("v.tsv", 'id\tv\n1\t"a" b\n')}),
        ("backslash as Spark", {"values": ("v.csv", 'id,v\n1,"say \\"hi\\""\n')}),
        ("--encoding windows-1252", {"values": ("v.csv", b"id,v\n1,caf\xe9\n")}),
        ("no text encoding", {"values": ("v.csv", "id,v\n1,a\n"), "encoding": "ansi-ish"}),
        ("for a text file", {"set": "v = 'a'", "null": "NA"}),
        ("fields have no names", {"set": "v = (id, v)"}),
        ("holds a UHUGEINT", {"set": "v = [md5_number(v)]"}),
    ],
)
def test_what_cannot_be_read_gets_a_message_that_names_the_cause(world, words, flags):
    if "values" in flags:
        flags = flags | {"values": saved(*flags["values"])}
    with pytest.raises(FillError, match=words):
        two_rows(world).prepare(key="id", **flags)


def test_excels_encoding_is_read_when_it_is_named(world):
    values = saved("v.csv", ",id,v\n0,1,café €\n1,2,-\n".encode("cp1252"))
    backfill(two_rows(world).table, values, key="id", encoding="windows-1252", null="-")
    assert column(world) == ["café €", None]


@pytest.mark.parametrize("through_a_file", [False, True])
def test_polars_categories_are_text(world, through_a_file):
    table_of(world, id=["a", "b"], v=pa.nulls(2, TEXT), tags=pa.nulls(2, pa.list_(TEXT)))
    frame = pl.DataFrame(
        {"id": ["b", "a"], "v": ["x", None], "tags": [["p"], ["q", "p"]]},
        {"id": pl.Categorical, "v": pl.Enum(["y", "x"]), "tags": pl.List(pl.Categorical)},
    )
    frame.write_parquet("v.parquet")
    backfill(world.table, "v.parquet" if through_a_file else frame, key="id")
    assert (column(world), column(world, "tags")) == ([None, "x"], [["q", "p"], ["p"]])


@pytest.mark.parametrize(("index", "through_a_file"), [("__index_level_0__", True), ("n", True), ("n", False)])
def test_the_index_of_pandas_is_no_column_to_fill(world, index, through_a_file):
    metadata = {"pandas": json.dumps({"index_columns": [index, "id"]})}
    frame = pa.table({"v": ["a", "b"], index: [7, 9], "id": [1, 2]}, metadata=metadata)
    pq.write_table(frame, "v.parquet")
    backfill(two_rows(world).table, "v.parquet" if through_a_file else frame, key="id")
    assert column(world) == ["a", "b"]


def test_a_duckdb_relation_is_as_exact_as_an_expression(world):
    backfill(two_rows(world).table, duckdb.sql(f"SELECT 1 AS id, '{2**128 - 1}'::UHUGEINT AS v"), key="id")
    assert column(world) == [str(2**128 - 1), None]


@pytest.mark.parametrize("allowed", [[], set(), None])
def test_a_scope_of_no_value_is_not_the_whole_table(world, allowed):
    two_rows(world, held=["None", "b"])
    with pytest.raises(FillError, match="at least one value"):
        backfill(world.table, set={"v": "'x'"}, where={"v": allowed}, overwrite="v")
    assert column(world) == ["None", "b"]
