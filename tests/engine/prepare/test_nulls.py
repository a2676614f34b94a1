"""What a NULL from each kind of source does to a value that is overwritten."""

from pathlib import Path

import pyarrow as pa
import pytest

from fill_assets import FillError, backfill

PEOPLE = pa.schema({"id": pa.int64(), "phone": pa.string(), "raw": pa.string()})
ADDRESS = pa.struct({"city": pa.string(), "zip": pa.string()})


def from_raw(raw):
    return raw


@pytest.fixture
def people(world):
    Path("phones.csv").write_text("id,phone\n1,999\n2,\n")
    Path("tel.csv").write_text("id,Tel\n1,999\n2,\n")
    return world.orders([(1, "111", "999"), (2, "222", None)], schema=PEOPLE)


def fill(world, values=None, **arguments):
    return backfill(world.table, values, key="id", workdir=world.work.root, **arguments)


SOURCES = {
    "file": {"values": "phones.csv"},
    "rename": {"values": "tel.csv", "set": "phone = source.Tel"},
    "expression": {"set": "phone = try(raw::INTEGER)::VARCHAR"},
    "expression beside a file": {"values": "tel.csv", "set": "phone = trim(source.Tel)"},
    "function": {"set": {"phone": from_raw}},
}


@pytest.mark.parametrize("source", SOURCES)
def test_a_null_keeps_or_blanks_as_told_and_otherwise_only_a_files_null_has_a_meaning(people, source):
    request = {"overwrite": "phone", **SOURCES[source]}
    if source in ("file", "rename"):
        fill(people, **request)
    else:
        with pytest.raises(FillError, match=r"in 1 of its cells.*on_null.*keep.*on_null.*blank"):
            fill(people, **request)
        assert people.column("phone") == ["111", "222"]
        fill(people, on_null="keep", **request)
    assert people.column("phone") == ["999", "222"]
    assert fill(people, on_null="blank", **request).counts["blanked_by_column"] == {"phone": 1}
    assert people.column("phone") == ["999", None]


def test_a_literal_null_blanks_unless_told_to_keep(people):
    fill(people, set="phone = NULL", overwrite="phone", on_null="keep")
    assert people.column("phone") == ["111", "222"]
    fill(people, set=["phone = (NULL)", "raw = NULL::VARCHAR"], overwrite=["phone", "raw"])
    assert (people.column("phone"), people.column("raw")) == ([None, None], [None, None])


def test_the_advice_for_a_failing_expression_leaves_those_rows_as_they_are(people):
    people.append([{"id": 3, "phone": "333", "raw": "none"}])
    with pytest.raises(FillError, match=r"try\(\.\.\.\) and give .on_null.*keep"):
        fill(people, set="phone = raw::INTEGER::VARCHAR", overwrite="phone")
    fill(people, set="phone = try(raw::INTEGER::VARCHAR)", overwrite="phone", on_null="keep")
    assert people.column("phone") == ["999", "222", "333"]


@pytest.mark.system
def test_a_planned_null_follows_a_row_that_another_writer_moves(people):
    request = {"set": "phone = phone || raw", "overwrite": "phone", "on_null": "blank"}
    people.append([{"id": 3, "phone": "333"}])
    people.prepare(key="id", **request)
    with pytest.raises(FillError, match="1 batch is left"):
        people.write(max_batches=1)
    people.compact()
    fill(people, **request)
    assert people.column("phone") == ["111999", None, None]


def test_a_rename_beside_another_expression_is_no_drift_and_keeps_the_fields_that_it_lacks(world):
    schema = pa.schema({"id": pa.int64(), "address": ADDRESS, "phone": pa.string(), "twice": pa.int64()})
    world.orders([(n, {"city": "Ulm", "zip": "1"}, "111") for n in range(30)], schema=schema)
    places = pa.array([{"city": "Bonn", "zip": None}] * 30, ADDRESS)
    values = pa.table({"id": range(30), "place": places, "tel": pa.nulls(30, pa.string())})
    fill(world, values, set=["address = source.place", "phone = source.tel", "twice = 2 * id"], overwrite="address")
    assert world.column("address") == [{"city": "Bonn", "zip": "1"}] * 30
    assert (world.column("phone"), world.column("twice")) == (["111"] * 30, list(range(0, 60, 2)))


@pytest.mark.system
def test_a_null_field_in_a_computed_struct_is_a_null_too(world):
    world.orders([(1, {"city": "Ulm", "zip": "1"})], schema=pa.schema({"id": pa.int64(), "address": ADDRESS}))
    request = {"set": "address = {'city': 'Bonn', 'zip': NULL::VARCHAR}", "overwrite": "address"}
    with pytest.raises(FillError, match="in 1 of its cells"):
        fill(world, **request)
    fill(world, on_null="keep", **request)
    assert world.column("address") == [{"city": "Bonn", "zip": "1"}]
    assert fill(world, on_null="blank", **request).sample[0]["before"] == "(hidden)"
    assert world.column("address") == [{"city": "Bonn", "zip": None}]


def test_a_function_keeps_a_nested_struct_that_has_a_required_field(world):
    point = pa.struct([pa.field("x", pa.int64(), nullable=False), ("y", pa.int64())])
    schema = pa.schema({"id": pa.int64(), "place": pa.struct({"name": pa.string(), "at": point})})
    held = [{"name": "a", "at": {"x": 1, "y": 2}}, {"name": "b", "at": None}, None]
    world.orders(list(enumerate(held)), schema=schema)
    fill(world, set={"place": lambda id: {"name": "new", "at": None}}, overwrite="place", on_null="keep")
    assert world.column("place") == [{"name": "new", "at": at} for at in ({"x": 1, "y": 2}, None, None)]
