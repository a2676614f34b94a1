"""What an exporter wrote is read as it was meant, or refused. Nothing is taken for its storage or its spelling."""

import datetime as dt
import json
import shutil
from decimal import Decimal
from pathlib import Path

import duckdb
import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from fill_assets import FillError, backfill
from fill_assets.engine.sources.files import source as file_source
from fill_assets.engine.sources.lossless import typed
from tests.engine.sources import test_file_kinds
from tests.engine.sources.test_exported_values import CENTS, LONG, TEXT, column, filled, saved, table_of, two_rows
from tests.support.workbooks import Formula, workbook

aws = test_file_kinds.aws

BYTES, DOUBLE, ZONED = pa.large_binary(), pa.float64(), pa.timestamp("us", "UTC")
FLOATS = pa.large_list(pa.float32())
TEN = dt.datetime(2024, 4, 3, 10)
TEN_UTC = TEN.replace(tzinfo=dt.UTC)
OBJECT_ID = "507f1f77bcf86cd799439011"


class Period(pa.ExtensionType):
    def __init__(self):
        super().__init__(LONG, "example.period")

    def __arrow_ext_serialize__(self):
        return b""

    @classmethod
    def __arrow_ext_deserialize__(cls, storage, serialized):
        return cls()


PERIODS = pa.ExtensionArray.from_storage(Period(), pa.array([650, 651]))


def in_lists(values):
    return pa.ListArray.from_arrays(range(len(values) + 1), values)


def given_as(form, frame):
    if form == "frame":
        return frame
    pq.write_table(frame, "v.parquet")
    return "v.parquet"


@pytest.mark.parametrize(
    ("text", "kind", "expected"),
    [
        ("2024/04/03", pa.date32(), TEN.date()),
        ("3 Apr 2024", pa.date32(), TEN.date()),
        ("April 3, 2024", pa.date32(), TEN.date()),
        ("03-APR-2024", pa.date32(), TEN.date()),
        ("2024-04-03 10:00:00 UTC", ZONED, TEN_UTC),
        ("Wed, 03 Apr 2024 10:00:00 GMT", ZONED, TEN_UTC),
        ("2024/04/03 1:00:00.000000000 PM +03", ZONED, TEN_UTC),
        ("12:05 am", pa.time64("us"), dt.time(0, 5)),
        ("\N{MINUS SIGN}5.25", DOUBLE, -5.25),
        ("1,234.5", CENTS, Decimal("1234.5")),
        ("(1,234.50)", CENTS, Decimal("-1234.5")),
        ("5.25-", DOUBLE, -5.25),
        ("\uff11\uff0e\uff15", DOUBLE, 1.5),
        ("1,234,567", LONG, 1234567),
        ("1\N{NARROW NO-BREAK SPACE}234", LONG, 1234),
        (r"\xdeadbeef", BYTES, b"\xde\xad\xbe\xef"),
        (r"\xDE\xAD", pa.binary(2), b"\xde\xad"),
        (r'["\\x00"]', pa.large_list(BYTES), [b"\0"]),
    ],
)
def test_a_spelling_with_one_reading_is_read(text, kind, expected):
    result = typed(pa.array([text]), kind)
    assert (result.values.to_pylist(), result.reasons) == ([expected], {})


@pytest.mark.parametrize(
    ("kind", "texts"),
    [
        (BYTES, ["3q2+7w==", "deadbeef", r"\xDEad", r"\xd"]),
        (CENTS, ["1,234", "12,34.5", "0,123.5", "1234,5", "1,234,5", "1 23", "(5)", "10\N{SUPERSCRIPT TWO}"]),
        (pa.date32(), ["25/04/2024", "3 Apr 24", "24/04/03", "31 Apr 2024", "Apr 2024"]),
        (ZONED, ["2024-04-03 10:00 CST", "2024-04-03 13:00 PM Z", "2024-04-03 10:00 UTC+2", "2024-04-03 UTC"]),
    ],
)
def test_a_spelling_with_two_readings_or_none_is_refused(kind, texts):
    result = typed(pa.array(texts), kind)
    assert (result.values.null_count, len(result.reasons)) == (len(texts), len(texts))


def test_a_decimal_comma_is_read_beside_semicolons(world):
    table_of(world, id=[1, 2, 3], v=pa.nulls(3, pa.decimal128(9, 3)))
    cells, [reason] = filled(world, values=saved("v.csv", "id;v\n1;1234,5\n2;-1.234,5\n3;1,234\n"))
    assert (cells, "ambiguous" in reason) == ([Decimal("1234.5"), Decimal("-1234.5"), None], True)
    assert filled(world, values=saved("v.csv", "id;v\n3;(1.234)\n")) == (cells, [reason])


@pytest.mark.parametrize(
    ("name", "content"), [("v.csv", "id,v\n1,NaN\n2,3"), ("v.jsonl", '{"id":1,"v":"NaN"}\n{"id":2,"v":3}')]
)
def test_nan_replaces_no_double_until_it_is_said_to_be_a_value(world, name, content):
    flags = {"values": saved(name, content), "overwrite": "v"}
    cells, [reason] = filled(two_rows(world, DOUBLE, [1.0, 2.0]), **flags)
    assert (cells, "--null" in reason) == ([1, 3], True)
    assert filled(world, null="NaN", **flags) == ([1, 3], [])
    assert repr(filled(world, null="", **flags)) == "([nan, 3.0], [])"


def test_mysqls_escapes_are_refused_in_a_file_with_tabs(world):
    cells, [reason] = filled(two_rows(world), values=saved("v.tsv", "id\tv\n1\tone\\ntwo\n2\tC:\\Users\\tom\n"))
    assert (cells, "MySQL" in reason) == ([None, "C:\\Users\\tom"], True)


def test_mongodbs_wrappers_are_decoded_or_refused(world):
    lists = pa.nulls(2, pa.list_(TEXT))
    table_of(world, id=[1, 2], v=pa.nulls(2, TEXT), at=pa.nulls(2, ZONED), refs=lists)
    oid, content = {"$oid": OBJECT_ID}, {"$binary": {"base64": "3q0=", "subType": "00"}}
    rows = [
        {"id": {"$numberLong": "1"}, "v": oid, "at": {"$date": "2024-04-03T10:00:00Z"}, "refs": [oid]},
        {"id": 2, "v": {"$date": {"$numberLong": "-1"}}, "refs": [content]},
    ]
    cells, reasons = filled(world, values=saved("v.jsonl", "\n".join(map(json.dumps, rows))))
    assert (cells, column(world, "at"), column(world, "refs")) == (
        [OBJECT_ID, None],
        [TEN_UTC, None],
        [[OBJECT_ID], None],
    )
    assert ["MongoDB" in reason for reason in reasons] == [True, True]
    cells, [reason] = filled(world, values=saved("v.csv", f"id,v\n2,ObjectId({OBJECT_ID})"))
    assert (cells, "MongoDB" in reason) == ([OBJECT_ID, None], True)


def test_a_header_may_have_spaces_where_its_column_has_underscores(world):
    table_of(world, id=[1, 2], row_no=[1, 2], seen_at=pa.nulls(2, TEXT))
    values = saved("v.csv", "Visits, 2024\nRow No;Seen At\n1;a\n")
    backfill(world.table, values, key="row_no")
    assert column(world, "seen_at") == ["a", None]
    backfill(world.table, values, key="row_no", set={"seen_at": 'upper(source."Seen At")'}, overwrite="seen_at")
    assert column(world, "seen_at") == ["A", None]
    for headers in ("Seen At,seen-at", "Seen At,seen_at"):
        with pytest.raises(FillError, match="no column Seen At"):
            world.prepare(key="id", values=saved("v.csv", f"id,{headers}\n2,a,b\n"))


def test_a_formula_that_a_library_wrote_is_refused(world):
    rows = [["id", "v"], [1, Formula("0", area="B2:B3")], [2, 0], [3, Formula("0")], [4, 7]]
    table_of(world, id=[1, 2, 3, 4], v=pa.nulls(4, LONG))
    cells, reasons = filled(world, values=workbook("v.xlsx", calculated=False, A=rows))
    assert (cells, ["never calculated" in reason for reason in reasons]) == ([None, None, None, 7], [True] * 3)


def test_a_merged_cell_fills_each_of_its_rows_and_no_other_column(world):
    table_of(world, id=[1, 2, 3, 4, 5], v=pa.nulls(5, TEXT), w=pa.nulls(5, TEXT))
    rows = [["Regions"], ["id", "v", "w"], [1, "north"], [2], [3], [4], [5, "both"]]
    cells, [reason] = filled(world, values=workbook("v.xlsx", merged=["A1:C1", "B3:B5", "B7:C7"], A=rows))
    assert (cells, column(world, "w")) == (["north", "north", "north", None, "both"], [None] * 5)
    assert "merged" in reason


def test_a_sheets_stray_last_digit_is_kept_only_by_a_double(world):
    table_of(world, id=[1, 2], v=pa.nulls(2, CENTS), text=pa.nulls(2, TEXT), double=pa.nulls(2, DOUBLE))
    rows = [["id", "v", "text", "double"], [1, *[1.1 + 2.2] * 3], [2, 1 / 3, "3.3000000000000003", 1 / 3]]
    cells, [reason] = filled(world, values=workbook("v.xlsx", A=rows))
    assert (cells, "decimal places" in reason) == ([Decimal("3.3"), None], True)
    assert (column(world, "text"), column(world, "double")) == (["3.3", "3.3000000000000003"], [1.1 + 2.2, 1 / 3])


def test_a_sheets_text_may_have_a_decimal_comma(world):
    table_of(world, id=[1, 2, 3], v=pa.nulls(3, DOUBLE), w=pa.nulls(3, DOUBLE))
    rows = [["id", "v", "w"], [1, "1.234,5", "2.125"], [2, "1.234", "3,125"], [3, 1.125]]
    cells, reasons = filled(world, values=workbook("v.xlsx", A=rows))
    assert (cells, column(world, "w")) == ([1234.5, None, 1.125], [None] * 3)
    assert ["ambiguous" in reason for reason in reasons] == [True] * 3


LOGS = {"Delta": "_delta_log/0.json", "Hudi": ".hoodie/hoodie.properties", "Iceberg": "metadata/v1.metadata.json"}


def folder_of(files):
    for name, content in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        saved(name, content)


def parquet_bytes():
    pq.write_table(pa.table({"id": [1], "v": ["a"]}), out := pa.BufferOutputStream())
    return out.getvalue().to_pybytes()


@pytest.mark.parametrize("kind", LOGS)
def test_the_folder_of_a_table_is_refused(world, kind):
    two_rows(world)
    folder_of({f"lake/t/{LOGS[kind]}": "{}", "lake/t/data/0.parquet": parquet_bytes()})
    for place in ("lake/t", "lake/t/data", "lake"):
        with pytest.raises(FillError, match=f"{kind} table"):
            world.prepare(key="id", values=place)


@pytest.mark.system
def test_a_bucket_holds_exports_markers_and_tables(world, aws):
    two_rows(world)
    url, content = aws.new_bucket(), parquet_bytes()
    objects = {"out/": b"", "out/empty/": b"", "out/20240403_0001_ab": content, "out/v_manifest": b"{}"}
    for key, body in (objects | {"t/_delta_log/0.json": b"{}", "t/p=1/0.parquet": content}).items():
        aws.s3.put_object(Bucket=url.removeprefix("s3://"), Key=key, Body=body)
    for place in ("t", "t/p=1"):
        with pytest.raises(FillError, match="Delta table"):
            world.prepare(key="id", values=f"{url}/{place}", columns="v")
    assert world.prepare(key="id", values=f"{url}/out/20240403_0001_ab").rows_to_fill == 1
    assert filled(world, values=f"{url}/out/") == (["a", None], [])


@pytest.mark.parametrize(
    "files",
    [
        {"out/v.json": '\ufeff [\n {"id": 1,\n  "v": "a"},\n {"id": 2}\n]\n'},
        {"out/20240403_101500_00007_abcde_0b1c": parquet_bytes()},
        {"out/v.csv.zst": pa.compress(b"id,v\n1,a\n", "zstd", asbytes=True)},
        {"out/0000_part_00.parquet": parquet_bytes(), "out/manifest": '{"entries": []}'},
        {"out/v.csv": "id,v\n1,a\n", "out/marker": ""},
    ],
    ids=["array", "athena", "zstd", "redshift", "marker"],
)
def test_an_ordinary_export_is_read(world, files):
    folder_of(files)
    assert filled(two_rows(world), values="out") == (["a", None], [])


def test_an_export_that_is_damaged_or_of_no_kind_is_refused(world):
    two_rows(world)
    for words, files in [
        ("not a whole zstd", {"out/v.csv.zst": pa.compress(b"id,v\n1,a\n2,b\n", "zstd", asbytes=True)[:-3]}),
        ("not one JSON array", {"out/v.json": '[{"id": 1, "v": "a"}'}),
        ("v.json, item 2", {"out/v.json": '[{"id": 1, "v": "a"}, {"id": "x"}]'}),
        ("README is not a .parquet", {"out/v.parquet": parquet_bytes(), "out/README": "Orders"}),
    ]:
        folder_of(files)
        with pytest.raises(FillError, match=words):
            world.prepare(key="id", values="out")
        shutil.rmtree("out")


@pytest.mark.parametrize("form", ["frame", "file", "huge file"])
def test_views_tensors_and_json_are_read(world, form, monkeypatch):
    if form == "huge file":
        monkeypatch.setattr(file_source, "UNIT_BYTES", 1)
        monkeypatch.setattr("fill_assets.engine.sources.values.UNIT_BYTES", 1)
    views, tensors = pa.array(["a", None], pa.string_view()), pa.FixedShapeTensorArray.from_numpy_ndarray
    cases = {
        "view": (views, TEXT, ["a", None]),
        "views": (in_lists(views), pa.list_(TEXT), [["a"], [None]]),
        "json": (pa.array(['{"n": 1}', None], pa.json_()), pa.struct({"n": LONG}), [{"n": 1}, None]),
        "json_text": (pa.array(["[1]", None], pa.json_()), TEXT, ["[1]", None]),
        "vector": (tensors(np.array([[1, 2], [3, 4]], "f")), FLOATS, [[1, 2], [3, 4]]),
        "matrix": (tensors(np.arange(4.0).reshape(2, 2, 1)), pa.list_(FLOATS), [[[0], [1]], [[2], [3]]]),
        "nothing": (pa.nulls(2), TEXT, [None, None]),
        "flag": (pa.array([2, 0], pa.bool8()), TEXT, ["true", "false"]),
    }
    table_of(world, id=[1, 2], **{name: pa.nulls(2, kind) for name, (_, kind, _) in cases.items()})
    frame = pa.table({"id": [1, 2], **{name: case[0] for name, case in cases.items()}, "new": cases["vector"][0]})
    backfill(world.table, given_as(form, frame), key="id", add_columns=True)
    assert {name: column(world, name) for name in cases} == {name: case[2] for name, case in cases.items()}
    assert column(world, "new") == [[1, 2], [3, 4]]


@pytest.mark.parametrize("form", ["frame", "file"])
@pytest.mark.parametrize(
    ("values", "kind"), [(PERIODS, TEXT), (in_lists(PERIODS), pa.list_(LONG))], ids=["flat", "deep"]
)
def test_an_unknown_type_is_refused_by_name_where_it_is_used(world, form, values, kind):
    table_of(world, id=[1, 2], v=pa.nulls(2, kind), w=pa.nulls(2, TEXT))
    source = given_as(form, pa.table({"id": [1, 2], "v": values, "w": ["a", "b"]}))
    for flags in ({}, {"set": "w = source.v::VARCHAR"}):
        with pytest.raises(FillError, match=r"column v .* example\.period"):
            backfill(world.table, source, key="id", **flags)
    backfill(world.table, source, key="id", columns="w")
    assert (column(world), column(world, "w")) == ([None, None], ["a", "b"])
    result = typed(values, kind)
    assert (result.values.null_count, result.reasons[1]) == (2, "the type example.period is not supported")


def test_an_unknown_type_gives_no_new_column_its_storage(world):
    two_rows(world)
    with pytest.raises(FillError, match=r"example\.period"):
        backfill(world.table, pa.table({"id": [1, 2], "month": PERIODS}), key="id", add_columns=True)
    assert world.table.schema().column_names == ["id", "v"]


@pytest.mark.parametrize(("value", "name"), [("INTERVAL 3 DAY", "Interval"), ("1::VARIANT", "Variant")])
def test_a_type_that_only_parquet_has_is_not_taken_for_its_bytes(world, value, name):
    duckdb.sql(f"COPY (SELECT 1 AS id, {value} AS new) TO 'v.parquet'")
    with pytest.raises(FillError, match=f"{name} is not supported"):
        two_rows(world).prepare(key="id", values="v.parquet", add_columns=True)


@pytest.mark.parametrize("library", [pa.table, pl.DataFrame, pl.LazyFrame])
def test_a_frames_duration_is_not_taken_for_its_count(world, library):
    frame = library({"id": [1, 2], "v": [dt.timedelta(days=1), None], "w": ["a", "b"]})
    table_of(world, id=[1, 2], v=pa.nulls(2, LONG), w=pa.nulls(2, TEXT))
    with pytest.warns(UserWarning, match="1 refused value"):
        backfill(world.table, frame, key="id")
    assert (column(world), column(world, "w")) == ([None, None], ["a", "b"])


@pytest.mark.parametrize("library", [pl.DataFrame, pl.LazyFrame])
@pytest.mark.parametrize("values", [pl.Series([object()]), pl.Series([1], dtype=pl.Int128)], ids=["object", "int128"])
def test_a_type_that_only_polars_has_is_not_taken_for_its_bytes(world, library, values):
    with pytest.raises(FillError, match=r"Object|Int128"):
        backfill(two_rows(world, BYTES).table, library({"id": [1], "v": values}), key="id")


def test_int96_is_utc_for_a_timestamptz_and_wherever_spark_wrote_it(world):
    naive = pa.nulls(1, pa.timestamp("us"))
    table_of(world, id=[1], v=pa.nulls(1, ZONED), times=pa.nulls(1, pa.list_(ZONED)), local=naive)
    frame = pa.table({"id": [1], "v": [TEN], "times": [[TEN]], "local": [TEN]})

    def written(metadata):
        with pq.ParquetWriter(
            "v.parquet", frame.schema, use_deprecated_int96_timestamps=True, store_schema=False
        ) as out:
            out.write_table(frame)
            out.add_key_value_metadata(metadata)
        return "v.parquet"

    spark = {"org.apache.spark.version": "3.5.1"}
    assert filled(world, values=written(spark), columns="local")[1] == ["it has a time zone, and the column has none"]
    assert filled(world, values=written({})) == ([TEN_UTC], [])
    assert (column(world, "times"), column(world, "local")) == ([[TEN_UTC]], [TEN])


def test_what_a_spreadsheet_did_to_its_export_is_refused(world):
    world.orders(
        [(1, None, "a"), (2, None, "b")], schema=pa.schema({"id": pa.int64(), "n": pa.float64(), "code": pa.string()})
    )
    Path("v.tsv").write_text("id\tn\tcode\n1\t1.234\t#REF!\n2\t1.234,5\t1.23457E+15\n")
    receipt = world.prepare(values="v.tsv", key="id", overwrite="code")
    assert (receipt.rows_to_fill, receipt.refused_wrong_type_by_column) == (0, {"n": 2, "code": 2})
