"""Expressions beside a file, fields of structs, and columns that the table does not have yet."""

import os
from pathlib import Path

import pyarrow as pa
import pytest
from pyiceberg.types import StringType

from fill_assets import FillError, FillWarning, backfill, open_fill
from fill_assets.iceberg.catalog import Catalog
from tests.support import readers
from tests.support.java import ON_JAVA_TOO

ADDRESS = pa.struct({"street": pa.string(), "state": pa.string(), "geo": pa.struct({"x": pa.int64(), "y": pa.int64()})})
USERS = pa.schema({"id": pa.int64(), "address": ADDRESS, "price": pa.int64()})
ROWS = [
    (1, {"street": "Elm", "state": None, "geo": None}, 10),
    (2, None, 20),
    (3, {"street": "Oak", "state": "TX"}, 30),
]


@pytest.fixture
def users(world):
    del os.environ["SPICY_REGS_CATALOG_LOCK"]
    return world.orders(ROWS, schema=USERS)


def fill(world, values=None, **arguments):
    return backfill(world.table, values, workdir=world.work.root, **arguments)


def test_a_field_is_filled_and_its_siblings_are_carried(users, cli):
    before, values = readers.duckdb_rows(users.table), pa.table({"id": [1, 2, 3], "State": ["NY", "CA", "WA"]})
    result = fill(users, values, key="id", set={"address.state": "source.state", "address.geo.x": "id * 2"})
    assert users.column("address") == [
        {"street": "Elm", "state": "NY", "geo": {"x": 2, "y": None}},
        {"street": None, "state": "CA", "geo": {"x": 4, "y": None}},
        {"street": "Oak", "state": "TX", "geo": {"x": 6, "y": None}},
    ]
    assert (result.counts["cells_by_column"], result.counts["replaced_by_column"]) == (
        {"address.state": 2, "address.geo.x": 3},
        {},
    )
    work = ("--workdir", users.work.root)
    assert "2\taddress.state\tNULL\tCA" in cli("diff", *work)[1]
    explained = cli("explain", *work, 3)[1]
    assert ("which a fill keeps" in explained, "WA" in explained) == (True, True), explained
    assert cli("report", *work)[0] == 0
    result.audit()
    result.undo()
    assert readers.duckdb_rows(users.table) == before


def test_a_header_names_a_field_and_a_null_from_an_expression_blanks_one(users):
    Path("values.csv").write_text("id,Address.State\n1,NY\n")
    fill(users, "values.csv", key="id")
    fill(users, set={"address.street": "NULL"}, overwrite="address.street", where={"id": 3}).audit()
    assert [cell and (cell["street"], cell["state"]) for cell in users.column("address")] == [
        ("Elm", "NY"),
        None,
        (None, "TX"),
    ]
    with pytest.raises(FillError, match="is a part of address"):
        fill(users, set={"address": "NULL", "address.state": "'NY'"})


def test_a_struct_with_a_required_sibling_is_not_made(world):
    kind = pa.struct([pa.field("street", pa.string(), nullable=False), ("state", pa.string())])
    world.orders([(1, {"street": "Elm"}), (2, None)], schema=pa.schema({"id": pa.int64(), "address": kind}))
    with pytest.warns(FillWarning, match="1 refused value"):
        fill(world, set={"address.state": "'NY'"})
    assert world.column("address") == [{"street": "Elm", "state": "NY"}, None]


def test_only_matched_rows_are_filled_and_copies_conflict_only_by_their_results(users):
    values = pa.table({"id": [1, 1, 2, 2], "name": ["a", "A", "b", "c"], "unused": [1, 2, 3, 4]})
    with pytest.warns(FillWarning, match="1 conflict"):
        fill(users, values, key="id", set={"name": "upper(source.name) || price"}, add_columns=True).audit()
    assert (users.column("name"), users.table.schema().column_names.count("unused")) == (["A10", None, None], 0)


def test_a_doubtful_cell_of_a_text_file_is_refused_through_an_expression_too(users):
    Path("values.csv").write_text("id;n\n1;\\N\n2;1.000\n3;7\n")
    with pytest.warns(FillWarning):
        result = fill(users, "values.csv", key="id", set={"price": "source.n"}, overwrite="price")
    assert (users.column("price"), result.counts["refused_wrong_type_by_column"]) == ([10, 20, 7], {"price": 2})


def test_a_join_that_feeds_on_itself_is_not_repeatable(users):
    values = pa.table({"id": [1], "factor": [3]})
    for expression, repeatable in (("price * source.factor", False), ("source.factor", True)):
        result = fill(users, values, key="id", set={"price": expression}, overwrite="price", dry_run=True)
        assert result.counts["repeatable"] is repeatable


@pytest.mark.system
@ON_JAVA_TOO
def test_prepare_adds_nothing_write_adds_the_columns_and_undo_leaves_them(users, cli):
    users.table.update_schema().add_column("dropped", StringType()).commit()
    users.append([{"id": 4, "dropped": "old"}])
    users.table.update_schema().delete_column("dropped").commit()
    work, schema = ("--workdir", users.work.root), users.table.schema()
    sets = (
        "--set",
        "label = 'n' || id",
        "--set",
        "address.zip = id::INT",
        "--set",
        "pair = {'a': [id]}",
        "--key",
        "id",
    )
    code, output = cli("prepare", *work, *sets)
    assert (code, "give --add-columns" in output) == (1, True), output
    assert cli("prepare", *work, *sets, "--add-columns", "--name", "new")[0] == 0
    for command in (["status"], ["diff"], ["explain", 1], ["report"]):
        assert cli(*command, *work)[0] == 0
    assert users.table.schema() == schema
    assert cli("write", *work, "--batch-bytes", 1, "--max-batches", 1)[0] == 3
    assert cli("write", *work)[0] == 0
    assert (users.column("label"), users.column("pair")[0]) == (["n1", "n2", "n3", "n4"], {"a": [1]})
    assert str(users.table.schema().find_field("address.zip")).endswith("optional int")
    assert cli("audit", *work)[0] == 0
    open_fill(users.table, "new", users.work.root).undo()
    assert (users.column("label"), users.column("address")[1]) == ([None] * 4, None)


@pytest.mark.parametrize("dropped", [False, True], ids=["another-column", "its-id-is-taken"])
def test_a_planned_column_is_added_only_as_it_was_planned(users, dropped):
    users.prepare(set="pair = {'a': id}", add_columns=True)
    users.table.update_schema().add_column("other", StringType()).commit()
    if dropped:
        users.table.update_schema().delete_column("other").commit()
    with pytest.raises(FillError, match=r"changed schema|added and dropped"):
        users.write()
    assert "pair" not in users.table.schema().column_names


@ON_JAVA_TOO
def test_a_column_that_came_and_went_just_before_the_commit_stays_dropped(users, monkeypatch):
    users.prepare(set="tag = 'web'", add_columns=True)
    before, add_columns = users.table.schema(), Catalog.add_columns

    def overtaken(*args):
        users.table.update_schema().add_column("other", StringType()).commit()
        users.table.update_schema().delete_column("other").commit()
        add_columns(*args)

    monkeypatch.setattr(Catalog, "add_columns", overtaken)
    with pytest.raises(FillError, match="Cannot add a column"):
        users.write()
    assert users.table.schema() == before


def test_a_column_of_no_type_is_not_added(users):
    with pytest.raises(FillError, match="all NULL"):
        fill(users, pa.table({"id": [1], "new": pa.nulls(1)}), key="id", add_columns=True)
