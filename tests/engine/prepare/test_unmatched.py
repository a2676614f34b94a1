"""Source rows that match no row of the table."""

import warnings
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from fill_assets import FillError, FillWarning, backfill
from fill_assets.engine.prepare import matcher


@pytest.fixture
def orders(world):
    return world.orders([(1, "DE"), (2, "DE"), (3, "FR")], [(4, "FR"), (5, "FR")])


def fill(world, ids, column="channel", **arguments):
    Path("values.csv").write_text(f"order_id,{column}\n" + "".join(f"{n},web\n" for n in ids))
    return backfill(world.table, "values.csv", key="order_id", workdir=world.work.root, **arguments)


def lists(world):
    """The current prepare's has a second name, in fill/ itself."""
    return list({path.stat().st_ino: path for path in world.work.root.rglob("unmatched.parquet")}.values())


@pytest.mark.parametrize(
    ("ids", "request_"),
    [
        ([7, 8], {}),
        ([7, 8], {"where": {"country": "DE"}}),
        ([7, 8], {"column": "new", "add_columns": True}),
        ([4, 5], {"column": "new", "add_columns": True, "where": {"country": "DE"}}),
    ],
)
def test_a_source_that_matches_nothing_is_refused_before_a_column_is_added(orders, ids, request_):
    before = orders.table.metadata_location
    with pytest.raises(FillError, match=f"No row of the source matches .* begins with '{ids[0]}', '{ids[1]}'"):
        fill(orders, ids, **request_)
    assert orders.table.metadata_location == before


def test_unmatched_keys_of_both_sides_are_warned_of_listed_and_forgotten(orders, monkeypatch, cli):
    monkeypatch.setattr(matcher, "BUCKET_ROWS", 1)
    with pytest.warns(FillWarning, match="3 of the source's 6 rows match no row"):
        result = fill(orders, [1, 20, 3, "", 5, 40])
    assert orders.column("channel") == ["web", None, "web", None, "web"]
    [path] = lists(orders)
    assert [tuple(row.values()) for row in pq.read_table(path).to_pylist()] == [
        (20, "source", "values.csv, line 3"),
        (None, "source", "values.csv, line 5"),
        (40, "source", "values.csv, line 7"),
        (2, "table", None),
        (4, "table", None),
    ]
    assert cli("report", "--workdir", orders.work.root)[0] == 0
    assert all("values.csv, line 7" in page for page in (orders.work.report.read_text(), result._repr_html_()))

    later = fill(orders, [2])
    assert ("Unmatched" in later._repr_html_(), len(lists(orders))) == (False, 1)
    with pytest.warns(FillWarning, match="keeps values of channel"):
        result.forget()
    assert lists(orders) == []


def test_rows_that_a_scope_leaves_out_are_no_cause_for_a_warning_or_a_refusal(orders):
    with warnings.catch_warnings():
        warnings.simplefilter("error", FillWarning)
        assert fill(orders, [1, 4], where={"country": "DE"}).rows_to_fill == 1
        assert fill(orders, [1, 4], filter="channel IS NULL").rows_to_fill == 1
    assert fill(orders, [1, 4], filter="channel IS NULL").rows_to_fill == 0
    assert lists(orders) == []


def test_the_archives_other_comments_are_counted_and_not_listed(world):
    world.standard(files=1, rows=3).delete(world.before[0]["comment_id"])
    assert (world.prepare().values_unmatched, lists(world)) == (1, [])


def test_a_huge_tables_side_of_the_list_is_cut_short(orders, monkeypatch):
    monkeypatch.setattr(matcher, "MOST_UNMATCHED_TABLE_ROWS", 2)
    with pytest.warns(FillWarning):
        backfill(
            orders.table, pa.table({"order_id": [1, 9], "note": ["a", "b"]}), key="order_id", workdir=orders.work.root
        )
    assert pq.read_table(lists(orders)[0])["order_id"].to_pylist() == [9, 2, 3]
