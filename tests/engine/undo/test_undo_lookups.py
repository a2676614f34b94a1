"""The rows of a fill whose key repeats are found by the table's identifier fields, where those are unique."""

from pathlib import Path

import pyarrow as pa
import pytest

from fill_assets.errors import Refused
from tests.support.world import ORDERS

pytestmark = pytest.mark.system
SCHEMA = pa.schema(field.with_nullable(field.name not in ("order_id", "country")) for field in ORDERS)


def looked_up(world, *files, identifier=("order_id",), **options):
    world.orders(*files, schema=SCHEMA)
    with world.table.update_schema() as change:
        change.set_identifier_fields(*identifier)
    Path("v.csv").write_text("country,channel\nDE,web\nFR,shop\n")
    world.prepare(values="v.csv", key="country", overwrite="channel")
    world.write(by_file=False, **options)


def rewrite(world, change):
    """Another writer replaces every row, in another order."""
    table = world.table
    rows = change(sorted(table.scan().to_arrow().to_pylist(), key=lambda row: row["order_id"], reverse=True))
    table.overwrite(pa.Table.from_pylist(rows, table.schema().as_arrow()))


def noted(rows):
    return [row | {"note": "updated"} for row in rows]


def require_refused(world):
    before = world.table.scan().to_arrow()
    with pytest.raises(Refused, match="cannot be told from other rows"):
        world.undo(0)
    assert world.table.scan().to_arrow() == before


@pytest.mark.parametrize("mode", ["copy-on-write", "merge-on-read"])
@pytest.mark.parametrize("identifier", [("order_id",), ("country", "order_id")], ids="+".join)
def test_a_lookup_is_undone_after_its_rows_were_updated(world, mode, identifier):
    files = [(1, "DE", "a"), (2, "DE", "web"), (3, "FR", "c")], [(4, "DE", "d"), (5, "DE"), (6, "IT", "f")]
    looked_up(world, *files, identifier=identifier, mode=mode)
    rewrite(world, noted)
    with world.table.update_schema() as change:
        change.rename_column("order_id", "id")
    world.undo(0)
    assert (world.column("channel"), world.column("note")) == (["a", "web", "c", "d", None, "f"], ["updated"] * 6)


def test_an_identifier_that_was_on_two_rows_proves_nothing(world):
    looked_up(world, [(1, "DE", None, "ours"), (1, "DE", "web", "theirs")])
    rewrite(world, lambda rows: noted(row for row in rows if row["note"] == "theirs"))
    require_refused(world)


@pytest.mark.parametrize(
    "change",
    [
        lambda rows: [*rows, rows[0]],
        lambda rows: [rows[0] | {"channel": "phone"}, rows[1]],
        lambda rows: [rows[0] | {"country": "FR"}, rows[1]],
    ],
    ids=["on-two-rows-now", "cell-changed", "key-changed"],
)
def test_a_row_that_is_in_doubt_is_left_and_the_others_can_be_undone(world, change):
    looked_up(world, [(1, "DE"), (2, "DE")])
    rewrite(world, lambda rows: noted(change(rows)))
    require_refused(world)
    theirs = world.column("channel")[1:]
    assert world.undo(0, skip_changed=True).rows_skipped == 1
    assert world.column("channel") == [None, *theirs]


def test_an_identifier_that_a_later_fill_renumbered_proves_nothing(world):
    looked_up(world, [(1, "DE"), (2, "DE", "web")])
    first = world.journal.prepare_id
    world.prepare(key="country", set="order_id = 3 - order_id", overwrite="order_id")
    world.write()
    rewrite(world, noted)
    with pytest.raises(Refused, match="cannot be told from other rows"):
        world.undo(0, first)
    assert world.column("channel") == ["web", "web"]


def test_an_identifier_that_was_declared_later_proves_nothing(world):
    looked_up(world, [(1, "DE"), (2, "DE")], identifier=())
    rewrite(world, noted)
    with world.table.update_schema() as change:
        change.set_identifier_fields("order_id")
    require_refused(world)


def test_without_the_fills_snapshot_the_identifier_is_unknown(world):
    looked_up(world, [(1, "DE"), (2, "DE")])
    rewrite(world, noted)
    world.expire()
    require_refused(world)
