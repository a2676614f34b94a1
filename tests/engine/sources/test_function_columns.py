"""One call fills several columns, or a struct, and each field reaches the column of its name."""

import os
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import NamedTuple, TypedDict

import numpy as np
import polars as pl
import pyarrow as pa
import pytest
from pydantic import BaseModel

from fill_assets import FillError, FillWarning, backfill, function

DOUBLE = pa.float64()
POINT = pa.struct({"lat": DOUBLE, "lon": DOUBLE})


class Named(NamedTuple):
    lon: float
    lat: float


@dataclass(slots=True)
class Data:
    lon: float
    lat: float | None


class Model(BaseModel):
    lon: float
    lat: float


class Keys(TypedDict):
    lon: float
    lat: float


@pytest.fixture(autouse=True)
def no_lock(world):
    del os.environ["SPICY_REGS_CATALOG_LOCK"]


def table_of(world, *rows, **kinds):
    return world.orders(rows or [(0,), (1,)], schema=pa.schema({"id": pa.int64(), **kinds}))


def fill(world, left, called, **arguments):
    return backfill(world.table, set={left: called}, workdir=world.work.root, key="id", **arguments)


def points(world):
    return list(zip(world.column("lat"), world.column("lon"), strict=True))


def annotated(declared, body, **settings):
    def lookup(id) -> declared:
        return body(id)

    return function(**settings)(lookup)


def test_each_kind_of_result_fills_columns_and_a_struct(world):
    results = [(1, 2), Named(2, 1), Data(2, 1), Model(lon=2, lat=1), {"LON": 2, "lat": 1}, None]
    table_of(world, *((n,) for n in range(6)), lat=DOUBLE, lon=DOUBLE, point=POINT, inner=POINT)
    formulas = dict.fromkeys(["lat, lon", "point", ("inner.lat", "inner.lon")], lambda id: results[id])
    backfill(world.table, set=formulas, workdir=world.work.root)
    assert points(world) == [(1, 2)] * 5 + [(None, None)]
    assert world.column("point") == world.column("inner") == [{"lat": 1, "lon": 2}] * 5 + [None]


def test_a_row_is_called_for_once_and_keeps_the_values_that_it_has(world):
    table_of(world, (0,), (1, 7.0), (2, None, 8.0), (3, 7.0, 8.0), (4, 7.0), lat=DOUBLE, lon=DOUBLE)
    calls = []

    def lookup(id):
        calls.append(id)
        return id, "east" if len(calls) == 4 else -id

    with pytest.warns(FillWarning):
        result = fill(world, "lat, lon", lookup)
    assert (calls, points(world)) == ([0, 1, 2, 4], [(0, 0), (7, -1), (2, 8), (7, 8), (7, None)])
    assert result.counts["refused_wrong_type_by_column"] == {"lon": 1}
    fill(world, "lat, lon", lookup)
    assert (calls[4:], points(world)[4]) == ([4], (7, -4))
    fill(world, "lat, lon", lookup, overwrite="lat")
    assert points(world) == [(0, 0), (1, -1), (2, 8), (3, 8), (4, -4)]


def test_columns_chooses_among_them(world):
    table_of(world, (0,), (1, 8.0), lon=DOUBLE)
    calls = []
    fill(world, "lat, lon", lambda id: calls.append(id) or (object(), 2), columns="lon")
    assert (calls, world.column("lon"), world.table.schema().column_names) == ([0], [2, 8], ["id", "lon"])


def test_new_columns_take_the_declared_types_and_a_dry_run_adds_none(world):
    whole_numbers = {"lat": 1, "lon": 2}
    declarations = [Named, Data | None, Keys, dict[str, float], tuple[float, float]]
    functions = [annotated(declared, lambda id: whole_numbers) for declared in declarations]
    functions += [annotated(list[Model], lambda id: [whole_numbers] * len(id), batch=2)]
    functions += [annotated(None, lambda id: whole_numbers, returns=POINT)]
    structs = {f"s{n}": pa.struct({"other": DOUBLE}) for n in range(len(functions))}
    formulas = {f"{s}.lat, {s}.lon": called for s, called in zip(structs, functions, strict=True)}
    arguments = {"set": formulas, "workdir": world.work.root, "add_columns": True}
    before = table_of(world, **structs).table.metadata
    forecasts = backfill(world.table, dry_run=True, **arguments).forecasts
    assert ({f.column: f.rows for f in forecasts}, world.table.metadata) == (dict.fromkeys(formulas, 2), before)
    backfill(world.table, **arguments)
    assert {str(world.table.schema().find_type(f"{s}.{name}")) for s in structs for name in whole_numbers} == {"double"}
    assert [world.column(s)[1] for s in structs] == [{"other": None, "lat": 1, "lon": 2}] * len(structs)


def test_a_class_gives_the_types_and_a_sample_those_that_it_leaves_open(world):
    @dataclass
    class Visit:
        where: Model
        at: datetime
        tags: dict[str, int]
        day: str

    calls, noon = [], datetime(2024, 1, 1, 12, tzinfo=UTC)

    def visit(id) -> Visit:
        calls.append(id)
        return Visit(Model(lat=1, lon=2), noon, {"a": id}, "2024-01-01")

    fill(table_of(world, day=pa.date32()), "at, where, tags, day", visit, add_columns=True)
    assert [str(world.table.schema().find_type(name)) for name in ("at", "where.lat", "tags")] == [
        "timestamptz",
        "double",
        "map<string, long>",
    ]
    last = {"id": 1, "day": noon.date(), "at": noon, "where": {"lon": 2, "lat": 1}, "tags": [("a", 1)]}
    assert (calls, world.table.scan().to_arrow().to_pylist()[1]) == ([0, 1], last)


@pytest.mark.system
def test_a_batch_may_return_rows_or_columns(world):
    pd = pytest.importorskip("pandas")
    lat, lon = [1.0, 2.0], [3.0, 4.0]
    by_name = {"lon": lon, "lat": lat}
    forms = [
        [(1, 3), Named(4, 2)],
        (np.array(lat), pa.array(lon)),
        (np.array(lat), lon),
        np.array([lat, lon]).T,
        by_name,
        pa.table(by_name).to_struct_array(),
        pl.DataFrame(by_name),
        pd.DataFrame(by_name),
    ]
    table_of(world, *((n,) for n in range(2 * len(forms))), lat=DOUBLE, lon=DOUBLE)
    fill(world, "lat, lon", function(batch=2)(lambda id: forms[id[0].as_py() // 2]))
    assert points(world) == [(1, 3), (2, 4)] * len(forms)


def test_wrong_fields_are_refused_before_any_call_or_at_the_first_result(world):
    before = table_of(world, *((n,) for n in range(9)), lat=DOUBLE, lon=DOUBLE, point=POINT).table.metadata
    calls = []
    for columns, declared, message in [
        ("lat, lng", Data, r"returns the fields \['lon', 'lat'\], but is to fill lat, lng"),
        ("lat, lon", tuple[float, float, str], "a tuple of 3 values"),
        ("lat, lon", float, "one value of the type double"),
        ("lat", Model, "its column has no field lon"),
        ("point", NamedTuple("Other", [("lat", float), ("lng", float)]), "its column has no field lng"),
        ("lat, lat", None, "lat is given twice"),
    ]:
        with pytest.raises(FillError, match=message):
            fill(world, columns, annotated(declared, calls.append), add_columns=True)
    assert calls == []
    for batch, result, message in [
        (None, {"lat": 1}, r"the fields \['lat'\]"),
        (None, {"lat": 1, "lon": 2, "city": ""}, "Name each field on the left"),
        (None, (1, 2, 3), "a tuple of 3 values"),
        (None, "12", "returns '12'"),
        (2, [[1, 2], [3, 4]], r"returns \[1, 2\]"),
        (2, ((1, 2), (3, 4)), "a tuple for a batch"),
    ]:
        called = function(batch=batch, retries=2)(lambda id, result=result: calls.append(id) or result)
        with pytest.raises(FillError, match=message):
            fill(world, "lat, lon", called)
    assert (len(calls), world.table.metadata) == (6, before)
    with pytest.raises(FillError, match="Only a function can fill several columns"):
        fill(world, ("lat", "lon"), "1")


def test_a_column_may_have_a_comma_in_its_name(world):
    table_of(world, **dict.fromkeys(["city, state", "a, b", "a"], pa.int64()))
    with pytest.raises(FillError, match=r"could be one column .* or several"):
        fill(world, "a, b", lambda id: id)
    formulas = {"city, state": lambda id: 1, ("a, b", "a"): lambda id: (2, 3)}
    backfill(world.table, set=formulas, workdir=world.work.root)
    assert world.table.scan().to_arrow().to_pylist()[0] == {"id": 0, "city, state": 1, "a, b": 2, "a": 3}


@pytest.mark.parametrize(("columns", "expected"), [("lat, lon", (5, -5)), ("lon, lat", (-5, 5))])
def test_a_checkpoint_serves_only_the_same_columns_in_the_same_order(world, columns, expected):
    table_of(world, *((n,) for n in range(30)), lat=DOUBLE, lon=DOUBLE)
    calls, broken = [], {20}

    def lookup(id):
        calls.append(id)
        assert id not in broken
        return id, -id

    with pytest.raises(FillError, match="id=20"):
        fill(world, "lat, lon", lookup)
    broken.clear()
    fill(world, columns, lookup)
    assert (points(world)[5], calls.count(10)) == (expected, 1 if columns == "lat, lon" else 2)
