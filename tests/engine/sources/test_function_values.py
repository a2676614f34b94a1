"""A function gets the columns that its author meant, and its results reach their own rows exactly, or not at all."""

import os
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from functools import partial

import numpy as np
import polars as pl
import pyarrow as pa
import pytest

from fill_assets import FillError, FillWarning, backfill, function

NOON = datetime(2024, 1, 1, 12)
ZONED = NOON.replace(tzinfo=timezone(timedelta(hours=2)))
DAY = NOON.date()
TIMESTAMP, TIMESTAMPTZ = pa.timestamp("us"), pa.timestamp("us", "UTC")
PLACE = pa.struct({"city": pa.string(), "size": pa.float32()})


@pytest.fixture(autouse=True)
def no_lock(world):
    del os.environ["SPICY_REGS_CATALOG_LOCK"]


@pytest.fixture
def pd():
    return pytest.importorskip("pandas")


def fill(world, values=None, **arguments):
    return backfill(world.table, values, workdir=world.work.root, key="id", **arguments)


def numbered(world, rows, **kinds):
    return world.orders([(n,) for n in range(rows)], schema=pa.schema({"id": pa.int64(), **kinds}))


def cells_from(world, kind, called, rows=3):
    fill(numbered(world, rows, cell=kind), set={"cell": called})
    return world.column("cell")


def batch_of(returned):
    return function(batch=100)(lambda id: returned)


def translate(id, lang):
    return lang


@pytest.mark.parametrize("called", [partial(translate, lang="en"), function(retries=1)(partial(translate, lang="en"))])
def test_a_bound_argument_stays_bound(world, called):
    world.orders([(1, "de")], schema=pa.schema({"id": pa.int64(), "lang": pa.string(), "cell": pa.string()}))
    fill(world, set={"cell": called})
    assert world.column("cell") == ["en"]


def cents(price) -> int:
    return 100 * price


PRICES = pa.table({"id": [0], "price": [3], "cost": [2]})


@pytest.mark.parametrize(
    ("formulas", "message"),
    [
        ({"cell": lambda id, cost=1: cost}, "default for cost, which is also a column"),
        ({"cell": lambda id, price=1: price}, "default for price, which is also a column"),
        ({"cell": lambda cost: cost}, "source_cost.*table_cost"),
        ({"cell": lambda source_id: source_id}, "could mean two columns"),
        ({"price": cents}, "is to get a column.*source_price"),
        ({"cell": cents, "price": "source.price"}, "is to get a column.*source_price"),
        ({"a, b": cents}, "one value of the type int64, but is to fill a, b"),
    ],
)
def test_a_name_with_two_readings_is_refused_before_any_column_is_added(world, formulas, message):
    before = numbered(world, 1, cost=pa.int64(), source_id=pa.int64(), cell=pa.int64()).table.metadata
    with pytest.raises(FillError, match=message):
        fill(world, PRICES, set=formulas, add_columns=True)
    assert world.table.metadata == before


def test_a_prefix_names_the_same_side_on_each_run(world):
    world.orders([(0, 7)], schema=pa.schema({"id": pa.int64(), "cost": pa.int64()}))

    def price(id, source_price, table_cost) -> int:
        return 100 * source_price + table_cost

    for _ in range(2):
        fill(world, PRICES, set={"price": price}, add_columns=True, overwrite="price")
        assert world.column("price") == [307]


def test_a_container_that_is_used_again_gives_each_row_its_own(world):
    members, numbers = [], np.zeros(1, np.int64)

    def listed(id):
        members[:] = [id]
        return members

    @function(batch=1)
    def viewed(id):
        numbers[0] = id[0].as_py()
        return pa.array(numbers)

    formulas = {
        "listed": listed,
        "nested": lambda id: {"inner": listed(id)},
        "yielded": function(batch=3)(lambda id: map(listed, id.to_pylist())),
        "viewed": viewed,
    }
    longs = pa.list_(pa.int64())
    numbered(world, 3, listed=longs, nested=pa.struct({"inner": longs}), yielded=longs, viewed=pa.int64())
    fill(world, set=formulas)
    own = [[0], [1], [2]]
    assert [world.column(name) for name in formulas] == [own, [{"inner": one} for one in own], own, [0, 1, 2]]


@pytest.mark.parametrize(
    ("kind", "results", "expected"),
    [
        (pa.struct({"at": TIMESTAMP}), [{"at": DAY}, {"at": NOON}], [{"at": NOON.replace(hour=0)}, {"at": NOON}]),
        (pa.struct({"at": pa.date32()}), [{"at": DAY}, {"at": NOON}], [{"at": DAY}, None]),
        (pa.struct({"at": TIMESTAMPTZ}), [{"at": ZONED}, {"at": NOON}], [{"at": ZONED}, None]),
        (pa.struct({"at": TIMESTAMP}), [{"at": NOON}, {"at": ZONED}], [{"at": NOON}, None]),
        (pa.list_(TIMESTAMP), [[NOON], [DAY, NOON], [NOON, ZONED]], [[NOON], None, None]),
        (
            pa.list_(TIMESTAMPTZ),
            [[ZONED, NOON.replace(tzinfo=UTC)], [ZONED, NOON]],
            [[ZONED, NOON.replace(tzinfo=UTC)], None],
        ),
        (pa.time64("us"), [time(12), time(12, tzinfo=UTC)], [time(12), None]),
    ],
)
def test_no_time_is_bent_to_its_neighbours_type(world, recwarn, kind, results, expected):
    assert cells_from(world, kind, lambda id: results[id], len(results)) == expected
    assert any(warning.category is FillWarning for warning in recwarn) == (None in expected)


def test_numpys_nanoseconds_are_times_and_not_integers(world):
    times = np.array(["2024-01-01T12", "NaT", "2024-01-01T12:00:00.000000001"], "datetime64[ns]")
    numbered(world, 3, batch=TIMESTAMP, row=TIMESTAMP, day=pa.date32(), number=pa.int64())
    with pytest.warns(FillWarning):
        fill(world, set={"batch": batch_of(times), "row": lambda id: times[id], "day": batch_of(times.astype("M8[D]"))})
    assert [world.column(name) for name in ("batch", "row", "day")] == [[NOON, None, None]] * 2 + [[DAY, None, DAY]]
    with pytest.raises(FillError, match="No result"):
        fill(world, set={"number": batch_of(times)})


@pytest.mark.parametrize(
    ("first", "later"), [(0, "008"), (0, 0.5), ([0], ["008"]), ({"a": 0}, {"a": 0, "b": 1}), (DAY, NOON)]
)
def test_a_new_column_holds_every_result_or_is_not_added(world, first, later):
    before = numbered(world, 12).table.metadata
    with pytest.raises(FillError, match=r"does not hold them all.*returns="):
        fill(world, set={"cell": lambda id: first if id < 11 else later}, add_columns=True)
    assert world.table.metadata == before


def test_the_calls_that_tell_a_new_columns_type_are_not_made_again(world):
    calls = []

    def cell(id):
        calls.append(id)
        return Decimal("1.5") * 10**id

    fill(numbered(world, 12), set={"cell": cell}, add_columns=True)
    assert (sorted(calls), world.column("cell")) == (list(range(12)), [Decimal("1.5") * 10**n for n in range(12)])


@pytest.mark.parametrize("library", ["pyarrow", "polars", "pandas"])
def test_a_data_frame_gives_structs_lists_or_its_one_column(world, library):
    frame = (
        pytest.importorskip("pandas").DataFrame
        if library == "pandas"
        else {"pyarrow": pa.table, "polars": pl.DataFrame}[library]
    )
    sizes = np.array([0.1, 2], np.float32)
    formulas = {
        "place": batch_of(frame({"size": sizes, "city": ["Ulm", None]})),
        "pair": batch_of(frame({"x": [1, 2], "y": [3, 4]})),
        "city": batch_of(frame({"any": ["Ulm", "Kiel"]})),
    }
    fill(numbered(world, 2, place=PLACE, pair=pa.list_(pa.int64()), city=pa.string()), set=formulas)
    assert [world.column(name) for name in formulas] == [
        [{"city": "Ulm", "size": float(sizes[0])}, {"city": None, "size": 2}],
        [[1, 3], [2, 4]],
        ["Ulm", "Kiel"],
    ]


@pytest.mark.parametrize("is_frame", [False, True])
def test_results_that_pandas_has_sorted_are_refused(world, pd, is_frame):
    series = pd.Series([30, 10, 20]).sort_values()
    with pytest.raises(FillError, match=r"index is not 0, 1, 2.*sort_index"):
        cells_from(world, pa.int64(), batch_of(series.to_frame() if is_frame else series))
    fill(world, set={"cell": batch_of(series.sort_index())})
    assert world.column("cell") == [30, 10, 20]


def test_what_pandas_has_for_no_value_is_null(world, pd):
    formulas = {
        "row": lambda id: [1, pd.NA][id],
        "listed": batch_of([1, pd.NA]),
        "series": batch_of(pd.Series([1, np.nan])),
        "at": lambda id: [pd.Timestamp(NOON), pd.NaT][id],
        "place": lambda id: {"city": pd.NA, "size": id},
    }
    numbered(world, 2, row=pa.int64(), listed=pa.int64(), series=pa.int64(), at=TIMESTAMP, place=PLACE)
    assert fill(world, set=formulas).counts["refused_wrong_type_by_column"] == {}
    places = [{"city": None, "size": 0}, {"city": None, "size": 1}]
    assert [world.column(name) for name in formulas] == [[1, None]] * 3 + [[NOON, None], places]


def test_a_period_is_refused_and_not_taken_for_its_number(world, pd):
    period = pd.Period(date(2024, 3, 1), "M")
    numbered(world, 1, cell=pa.string())
    for called in (lambda id: period, batch_of(pd.Series([period])), batch_of(pa.array(pd.Series([period])))):
        with pytest.raises(FillError, match=r"(?i)No result.*period"):
            fill(world, set={"cell": called})
