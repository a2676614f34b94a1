"""Workbooks, partitioned folders, buckets, paired names, and the commands of docs/guides/sources.md."""

import csv
import datetime as dt
import gzip
import os
import shlex
from pathlib import Path
from unittest.mock import patch

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fill_assets import FillError
from fill_assets.engine.sources.files import text_files
from fill_assets.engine.sources.files.listing import SourceFile
from tests.support.manual import blocks
from tests.support.minio import ACCESS_KEY, SECRET_KEY
from tests.support.workbooks import Formula, workbook


@pytest.fixture
def orders(world):
    return world.orders([(number,) for number in range(1, 5)])


@pytest.fixture
def aws(minio):
    os.environ |= {
        "AWS_ENDPOINT_URL": minio.url,
        "AWS_REGION": "us-east-1",
        "AWS_ACCESS_KEY_ID": ACCESS_KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
    }
    return minio


def refusals(world):
    return pq.read_table(world.work.fill / "refusals.parquet").to_pylist()


@pytest.mark.system
def test_the_manuals_commands_run_as_written(world, aws, cli):
    def table(name, /, **columns):
        world.owner.create_namespace_if_not_exists(name.partition(".")[0])
        world.owner.create_table(name, pa.table(columns).schema).append(pa.table(columns))

    def column(name, column):
        rows = world.owner.load_table(name).scan().to_arrow()
        return rows.sort_by(rows.column_names[0])[column].to_pylist()

    table("air.flights", flight=[1, 2, 3], carrier=["UA", "AA", "ZZ"])
    table("air.airlines", carrier=["AA", "UA"], name=["American", "United"])
    address = pa.array([{"street": "Elm"}] * 2, pa.struct({"street": pa.string(), "state": pa.string()}))
    table("crm.users", user_id=[1, 2], email=["a@example.org", "b@example.org"], address=address)
    workbook("erase.xlsx", Requests=[["Erasure requests"], [], ["Id", "Asked by"], [2, "mail"]])
    aws.s3.create_bucket(Bucket="lake")
    for key, body in {"_SUCCESS": "", "state=NY/0.csv": "user_id\n1", "state=N%2FY Z/0.csv": "user_id\n2"}.items():
        aws.s3.put_object(Bucket="lake", Key=f"export/{key}", Body=body.encode())
    aws.s3.put_object(Bucket="lake", Key="export/state=NY/", Body=b"")
    os.environ["FILL_WORKDIR"] = str(world.work.root)
    for (_, command), (key, origin) in zip(
        blocks("docs/guides/sources.md", "sh"),
        [("UA", "United"), (2, "erase.xlsx, row 4"), (1, "0.csv, line 2")],
        strict=True,
    ):
        code, output = cli(*shlex.split(command.replace("\\\n", ""))[1:], "--workdir", world.work.root)
        assert code == 0, output
        assert origin in cli("explain", key)[1]
    assert column("air.flights", "carrier_name") == ["United", "American", None]
    assert column("crm.users", "email") == ["a@example.org", None]
    assert column("crm.users", "address") == [{"street": "Elm", "state": "NY"}, {"street": "Elm", "state": "N/Y Z"}]


def test_one_object_of_a_bucket_and_what_is_wrong_with_others(orders, aws):
    url = aws.new_bucket()
    for key, body in {"a b.csv.gz": gzip.compress(b"order_id,channel\n2,web"), "bad/v.csv": b"order_id\n1,2"}.items():
        aws.s3.put_object(Bucket=url.removeprefix("s3://"), Key=key, Body=body)
    for words, place in [
        (f"no file or folder of values at {url}/absent.csv", f"{url}/absent.csv"),
        (f"Line 2 of {url}/bad/v.csv has 2 cells", f"{url}/bad"),
        ("Check the bucket's name", "s3://no-such-bucket/export/"),
        ("^(?!.*secret).*with a bucket and a key", f"{url}/v.csv?signature=secret"),
    ]:
        with pytest.raises(FillError, match=words):
            orders.prepare(key="order_id", values=place)
    orders.prepare(key="order_id", values=f"{url}/a b.csv.gz")
    orders.write()
    assert orders.column("channel") == [None, "web", None, None]


def test_partitions_are_columns_and_may_be_the_key(orders):
    for number, channel in [(1, "a%20b"), (2, "__HIVE_DEFAULT_PARTITION__"), (3, "007")]:
        (folder := Path(f"v/order_id={number}/channel={channel}")).mkdir(parents=True)
        pq.write_table(pa.table({"note": [f"n{number}"]}), folder / "0.parquet")
    orders.prepare(key="order_id", values="v")
    orders.write()
    assert (orders.column("channel"), orders.column("note")) == (["a b", None, "007", None], ["n1", "n2", "n3", None])


def test_a_sheets_cells_are_taken_as_stored_or_refused(world):
    kinds = {"id": pa.string(), "text": pa.string(), "n": pa.int64(), "day": pa.date32(), "at": pa.timestamp("us")}
    world.orders([("1",), ("2",), ("3",), ("123456789012345",)], schema=pa.schema(kinds))
    day, moment = dt.datetime(2024, 4, 3), dt.datetime(2024, 4, 3, 10, 20, 30)
    rows = [
        ["Cells, 2024"],
        [],
        [None, "ID ", "text", "n", "day", "at"],
        [None, 1, 19.99, Formula("42"), day, moment],
        [None, "2", Formula("#DIV/0!", "e"), 1234567890123450000, moment, day],
        [],
        [None, 3, 1234567890123450, Formula(""), Formula("", "str"), Formula("#N/A", "e")],
        [None, 123456789012345, True],
    ]
    sheets = {"Notes": [["Read me"]], "Empty": [], "Old": [["id", "text"], [1, "old"]], "Cells": rows}
    world.prepare(key="id", values=workbook("v.xlsx", ["Old"], **sheets))
    world.write()
    assert [world.column(name) for name in ("text", "n", "day", "at")] == [
        ["19.99", "true", None, None],
        [42, None, None, None],
        [day.date(), None, None, None],
        [moment, None, day, None],
    ]
    assert {(row["id"], row["column"]): row["reason"].split(";")[0].split(",")[0] for row in refusals(world)} == {
        ("2", "text"): "it is a formula's error",
        ("2", "n"): "it may have lost digits",
        ("2", "day"): "it has a time of day",
        ("3", "text"): "it may have lost digits",
        ("3", "n"): "its formula was never calculated",
        ("3", "at"): "it is a formula's error",
    }
    assert "at" not in world.prepare(key="id", values="v.xlsx", null="#N/A").refused_wrong_type_by_column


def test_a_workbook_or_a_pairing_that_cannot_be_used_gets_one_message(orders):
    one = [["order_id", "channel"], [1, "a"]]
    Path("v.csv").write_text("Id,channel\n1,a")
    for words, flags in [
        ("sheets May and June", {"values": workbook("1.xlsx", May=one, June=one)}),
        ("2.xlsx, row 3 .* keeps only 15", {"values": workbook("2.xlsx", A=[*one, [1234567890123450, "b"]])}),
        ("3.xlsx, row 3 .* formula's error", {"values": workbook("3.xlsx", A=[*one, [Formula("#REF!", "e")]])}),
        ("holds no row", {"values": workbook("4.xlsx", A=[])}),
        ("nearest names are order_no", {"values": workbook("5.xlsx", A=[["Orders"], ["order_no", "x"], [1, 2]])}),
        ("no column named order_id.*Correct its header.*--key order_id=ITS_NAME", {"values": "v.csv"}),
        ("no column named Ids. The nearest names are Id", {"values": "v.csv", "key": "order_id=Ids"}),
        ("is no pairing", {"values": "v.csv", "key": "order_id="}),
        ("needs --from, --from-table or --query", {"set": "channel = 'a'", "key": "order_id=Id"}),
    ]:
        with pytest.raises(FillError, match=words):
            orders.prepare(**{"key": "order_id", **flags})


def test_a_pairing_neither_fills_nor_matches_by_the_names_that_it_takes(world):
    world.orders([(1, "DE"), (2, "FR")])
    Path("v.csv").write_text("order_id,note,Land,channel\n2,1,DE,a\n1,2,US,b\n")
    assert world.prepare(values="v.csv", key="order_id = Note", version="country=land").columns == ["channel"]
    world.write()
    assert world.column("channel") == ["a", None]


CELLS = ["a", "é b", "", " ", '""', '"a,b"', '"a""b"', '"a\nb"', 'a"b', '"a"b', '"a', "\ufeffa", "\\", "\x85", "\u2003"]


@settings(max_examples=150, deadline=None)
@given(
    st.lists(st.lists(st.sampled_from(CELLS), min_size=2, max_size=2) | st.lists(st.just("a"), max_size=3), max_size=6),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.sampled_from(",\t|"),
    st.sampled_from([1, 7, 1000]),
)
def test_arrow_reads_blocks_as_the_csv_module_reads_the_whole(tmp_path_factory, rows, end, separator, block):
    path = tmp_path_factory.getbasetemp() / "blocks.csv"
    path.write_bytes(end.join(map(separator.join, [["id", "v"], *rows])).encode())

    def read():
        try:
            batches = text_files.read_csv(SourceFile.at(path), ["id"])
            return [pair for cells, numbers, *_ in batches for pair in zip(numbers, cells.to_pylist(), strict=True)]
        except FillError:
            return "refused"

    with patch.object(text_files, "_regular", return_value=None):
        expected = read()
    with patch.object(text_files, "_BLOCK_CHARACTERS", block):
        assert read() == expected


def test_a_long_cell_is_read_and_the_hosts_limit_on_cells_never_changes(tmp_path):
    default_limit = 128 << 10
    assert csv.field_size_limit() == default_limit
    long = "two\nlines" * default_limit
    (path := tmp_path / "long.csv").write_text(f'id,note\n1,"{long}"\n')
    batches = text_files.read_csv(SourceFile.at(path), ["id"])
    assert next(batches).cells["note"].to_pylist() == [long]
    assert csv.field_size_limit() == default_limit
    assert not list(batches)
    assert csv.field_size_limit() == default_limit
