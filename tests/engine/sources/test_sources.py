"""Files as people save them, expressions, and the one message that each kind of bad input gets."""

import gzip
import os
from pathlib import Path
from unittest.mock import patch

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyiceberg.schema import Schema
from pyiceberg.transforms import IdentityTransform
from pyiceberg.types import LongType, NestedField, StringType

from fill_assets.engine.sources.files import source as file_source
from fill_assets.errors import FillError
from fill_assets.iceberg.rows import StoredFile

CLEAN = 'order_id,channel\n1,007\n2,"café, ""x"""\n3,\n'


@pytest.fixture
def orders(world):
    return world.orders(
        [(1, "DE", None, "Ann"), (2, "DE", None, "Bob")], [(3, "FR", None, None), (4, "FR", "store", "Di")]
    )


def filled(world, **flags):
    receipt = world.prepare(**{"key": "order_id", **flags})
    world.write(by_file=False)
    return receipt, world.column("channel")


def saved(name, content):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return name.partition("/")[0]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("v.csv", CLEAN),
        ("v.csv.gz", gzip.compress(CLEAN.encode("utf-16"), mtime=0)),
        (
            "v.jsonl.gz",
            gzip.compress(b'{"order_id":1,"channel":"007"}\n{"order_id":2,"channel":"caf\\u00e9, \\"x\\""}', mtime=0),
        ),
        ("v.CSV", "\ufeff" + CLEAN.replace("\n", "\r\n")),
        ("v.csv", CLEAN.encode("utf-16")),
        ("v.csv", 'order_id, channel\n1, 007\n2, "café, ""x"""\n3, \n'),
        ("v.csv", 'sep=;\nOrder_ID; Channel ;\n1;007;\n\n;;\n2;"café, ""x""";\n'),
        ("v.csv", "Channels by order, 2025\n\n" + CLEAN),
        ("v.tsv", 'channel\torder_id\n007\t1\ncafé, "x"\t 2'),
        (
            "v.jsonl",
            '\ufeff{"order_id": 1, "channel": "007"}\r\n\n'
            '{"ORDER_ID": "2", "channel": "caf\\u00e9, \\"x\\""}\n{"order_id": 3}',
        ),
    ],
)
def test_a_file_as_it_was_saved_gives_the_same_table(orders, name, content):
    assert filled(orders, values=saved(name, content))[1] == ["007", 'café, "x"', None, "store"]


def test_a_folder_of_parquet_files_with_conflicts_strangers_and_one_huge_row_group(orders, monkeypatch):
    monkeypatch.setattr(file_source, "UNIT_ROWS", 1)
    monkeypatch.setattr("fill_assets.engine.sources.values.UNIT_ROWS", 1)
    saved("values/_SUCCESS", "")
    pq.write_table(pa.table({"order_id": [1, 2, 2, 9, None], "channel": ["a", "b", "b", "z", "z"]}), "values/0.parquet")
    pq.write_table(pa.table({"channel": ["c", None], "order_id": pa.array([1, 3], pa.int8())}), "values/1.parquet")
    receipt, channels = filled(orders, values="values")
    assert (channels, receipt.values_unmatched, receipt.unread) == ([None, "b", None, "store"], 2, 1)
    [conflict] = pq.read_table(orders.work.fill / "conflicts.parquet").to_pylist()
    assert conflict == {
        "order_id": 1,
        "column": "channel",
        "keys": ["0.parquet, row 1", "1.parquet, row 1"],
        "values": ["a", "c"],
    }


def test_a_cell_that_does_not_fit_is_listed_and_the_rest_of_its_row_is_filled(world):
    schema = Schema(
        NestedField(1, "value", LongType(), required=True),
        NestedField(2, "count", LongType()),
        NestedField(3, "channel", StringType()),
        identifier_field_ids=[1],
    )
    world.orders([{"value": 1}, {"value": 2}], schema=schema)
    receipt, channels = filled(world, key=None, values=saved("v.csv", "value,count,channel\n1,1.5,a\n2,2,b\n"))
    assert (channels, world.column("count"), receipt.refused_wrong_type_by_column) == (
        ["a", "b"],
        [None, 2],
        {"count": 1},
    )
    assert pq.read_table(world.work.fill / "refusals.parquet").to_pylist() == [
        {"value": 1, "column": "count", "value_": "1.5", "reason": "it is not a whole number"}
    ]


def test_overwrite_replaces_from_a_file_whose_nulls_never_blank(orders):
    values = saved("v.csv", "order_id,note,channel\n1,Anne,\n2,,\n3,Cy,\n4,Di,web\n")
    receipt, channels = filled(orders, values=values, overwrite="note")
    assert (orders.column("note"), channels[3]) == (["Anne", "Bob", "Cy", "Di"], "store")
    assert (receipt.cells_by_column, receipt.replaced_by_column) == ({"note": 1}, {"note": 1})


@pytest.mark.parametrize("key", ["order_id", None])
@pytest.mark.system
def test_an_expression_overwrites_and_blanks_and_is_undone(orders, key):
    before = orders.rows()
    assignments = ["Channel = lower(NOTE) || '=' -- a remark", "note = nullif(upper(note), 'BOB');"]
    receipt, channels = filled(orders, key=key, set=assignments, overwrite="note", on_null="blank")
    assert (channels, orders.column("note")) == (["ann=", "bob=", None, "store"], ["ANN", None, None, "DI"])
    assert (receipt.replaced_by_column, [verdict.passed for verdict in orders.audit()]) == ({"note": 3}, [True])
    orders.compact()
    orders.undo(0)
    assert orders.rows() == before


def test_an_expression_reads_only_its_columns_and_a_scope_only_its_files(orders):
    orders.table.update_spec().add_field("country", IdentityTransform()).commit()
    orders.add_file(pa.table({"order_id": [5], "country": ["US"]}), ["US"])
    for path in list(orders.catalog.load().data_files)[1:]:  # One is ruled out by its bounds, one by its partition.
        os.remove(path)
    with patch.object(StoredFile, "rows", autospec=True, side_effect=StoredFile.rows) as reads:
        receipt = orders.prepare(
            key="order_id", set="channel = order_id * 2", where=["country=DE", "order_id=2", "order_id=3"]
        )
    assert (receipt.catalog_rows, receipt.rows_to_fill) == (1, 1)
    assert {name for call in reads.call_args_list for name in call.args[2]} == {"order_id", "country", "channel"}


def test_a_small_file_is_looked_up_by_a_key_that_many_rows_share(orders):
    receipt, channels = filled(orders, key="country", values=saved("v.csv", "country,channel\nDE,de\nFR,fr\n"))
    assert (channels, receipt.duplicate_ids) == (["de", "de", "fr", "store"], 2)


@pytest.mark.system
def test_each_bad_input_gets_one_message_before_anything_is_written(orders):
    saved("mixed/a.csv", CLEAN)
    saved("secret.txt", "kept")
    for words, flags in [
        (
            "no column chanel. The nearest names are channel. Correct that header.*--add-columns",
            {"values": saved("1.csv", "order_id,chanel\n1,a")},
        ),
        ("no column orderid. The nearest names are order_id", {"values": saved("2.csv", CLEAN), "key": "orderid"}),
        ("no identifier fields", {"values": "2.csv", "key": None}),
        ("no column named note", {"values": "2.csv", "columns": "note"}),
        ("no column named order_id", {"values": saved("3.csv", "id,channel\n1,a")}),
        ("'A1' at 4.csv, line 3 cannot take", {"values": saved("4.csv", "order_id,channel\n1,a\nA1,b")}),
        ("holds no row", {"values": saved("5.csv", "")}),
        ("holds no row", {"values": saved("6.csv", "order_id,channel\n")}),
        ("not a readable Parquet", {"values": saved("7.parquet", "")}),
        ("CSV and JSON Lines files", {"values": saved("mixed/b.jsonl", "{}")}),
        ("not a .parquet", {"values": saved("8.xls", "PK")}),
        ("not a readable workbook", {"values": saved("8.xlsx", "PK")}),
        ("not a whole gzip", {"values": saved("8.csv.gz", gzip.compress(CLEAN.encode())[:-9])}),
        ("Line 3 .* has a NUL byte", {"values": saved("8.csv", "order_id,channel\n1,a\n2,\0")}),
        ("not UTF-8", {"values": saved("9.csv", CLEAN.encode("cp1252"))}),
        ("Line 2 .* has 3 cells", {"values": saved("10.csv", "order_id,channel\n1,a,b")}),
        ("Check its quotes", {"values": saved("11.csv", 'order_id,channel\n1,"a\n2,b')}),
        ("two columns named channel", {"values": saved("12.csv", "order_id,channel,Channel\n1,a,b")}),
        ("Line 2 .* not a JSON object", {"values": saved("13.json", '{"order_id": 1}\n[1]')}),
        ("Item 1 .* not a JSON object", {"values": saved("14.json", "[1]")}),
        ("no file or folder", {"values": "absent.csv"}),
        ("Download any other", {"values": "http://127.0.0.1:1/v.csv"}),
        ("one source", {"values": "2.csv", "from_table": "default.orders"}),
        ("not being filled", {"values": "2.csv", "overwrite": "note"}),
        ("cannot hold 'x'", {"values": "2.csv", "where": "order_id=x"}),
        ("COLUMN=VALUE", {"values": "2.csv", "where": "DE"}),
        ("matches no row", {"values": "2.csv", "where": "country=de"}),
        ("no assignment", {"set": "lower(note)"}),
        ("not one expression", {"set": "channel = lower(note"}),
        ("not one expression", {"set": "channel = 1); COPY (SELECT 1) TO 'out.csv'; SELECT (1"}),
        ("no file, URL", {"set": "channel = (SELECT content FROM read_text('secret.txt'))"}),
        ("no file, URL", {"set": "channel = (FROM 'http://127.0.0.1:1/x.csv')"}),
        ("no file, URL", {"set": "channel = note FROM 'secret.txt'"}),
        ("give --query", {"set": "channel = row_number() OVER ()"}),
        ("give --query", {"set": "channel = max(note)"}),
        ("cannot be worked out for a row", {"set": "channel = unnest(['a', 'b'])"}),
        ("no column notes. The nearest names are note", {"set": "channel = notes"}),
        ("no column size.*--add-columns", {"set": "size = length(note)"}),
        ("channel is given twice", {"set": ["channel = 'a'", "CHANNEL = 'b'"]}),
        ("identifies the rows", {"set": "order_id = 1"}),
        ("fails on a row", {"set": "channel = note::INT"}),
        ("not the comments table", {"key": None}),
    ]:
        with pytest.raises(FillError, match=words):
            orders.prepare(**{"key": "order_id", **flags})
    assert (set(os.listdir(orders.work.fill)), os.path.exists("out.csv")) == ({"last-asked.json"}, False)
