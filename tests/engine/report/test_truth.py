"""Every view tells the truth about one fill, whatever happened around it."""

import os
import threading
from unittest.mock import patch

import pytest
from pyiceberg.catalog.sql import SqlCatalog
from pyiceberg.types import StringType

from fill_assets import backfill
from fill_assets.engine.commit.batch_writer import BatchWriter
from fill_assets.errors import Refused
from fill_assets.reporter import counted, counted_are
from fill_assets.request import UndoOptions
from fill_assets.state.receipt import LastAsked
from tests.support.world import ORDERS

WEB = {"set": "channel = 'web'", "key": "order_id"}


@pytest.fixture
def orders(world):
    return world.orders([(n, "DE") for n in range(50)], [(n, "FR") for n in range(50, 100)])


def page(world):
    return world.service().report().read_text()


def test_a_count_agrees_with_its_noun_and_its_verb():
    assert [counted(n, "row") for n in (0, 1, 1200)] == ["0 rows", "1 row", "1,200 rows"]
    assert [counted_are(n, "batch") for n in (1, 2)] == ["1 batch is", "2 batches are"]


@pytest.mark.system
def test_the_undo_of_another_fill_is_no_loss_of_this_one(orders):
    for name, rows in {"first": "< 20", "second": "BETWEEN 20 AND 97", "last": "> 97"}.items():
        orders.prepare(name=name, key="order_id", set=f"channel = if(order_id {rows}, 'web', NULL)")
        orders.write(accept_drift=True)
    orders.service().undo(UndoOptions(fill="second"))
    assert '"98.0% before, 100.0% after"' in page(orders)
    orders.service().undo(UndoOptions(fill="last"))
    assert '"20.0% before, 20.0% after"' in page(orders)


def test_the_rows_that_an_undo_skipped_are_named(orders):
    orders.prepare(name="web", **WEB)
    orders.write()
    orders.prepare(set="channel = 'shop'", overwrite="channel", key="order_id", where="order_id=77")
    orders.write()
    orders.service().undo(UndoOptions(fill="web", skip_changed=True))
    shown = orders.service().report("web").read_text()
    assert "with 99 rows. The undo skipped 1 row of default.orders (the whole table): 77." in shown
    assert ("Rows that an undo skipped" in shown, "0 of 100" in shown) == (True, False)


def test_every_review_names_a_new_column_and_its_type(orders, capsys):
    orders.prepare(set="chanel = 'web'", add_columns=True)
    assert "chanel string" in " ".join(capsys.readouterr().out.partition("New columns")[2].split())
    service = orders.service()
    for view in (str(service.status()), service.result().summary, page(orders)):
        assert "It adds the column chanel, as string." in view


def test_status_during_a_write_tells_its_progress(orders):
    orders.prepare(**WEB)
    seen, commit = [], BatchWriter.commit

    def watched(writer, plan):
        seen.append(orders.service().status())
        commit(writer, plan)

    with patch.object(BatchWriter, "commit", watched):
        orders.write()
    assert [(found.outcome, found.step.name) for found in seen] == [("running", "status")] * 2
    assert "So far 50 of 100 rows" in seen[1].summary
    assert orders.service().status().outcome == "written"


def test_a_look_at_the_mutex_never_keeps_a_writer_out(world):
    work, over = world.work, threading.Event()

    def look():
        while not over.wait(0.001):
            work.is_busy()

    looker = threading.Thread(target=look)
    looker.start()
    try:
        for _ in range(100):
            with work.exclusive(work.fill):
                assert work.is_busy()
    finally:
        over.set()
        looker.join()
    assert not work.is_busy()


def test_a_prepare_that_did_not_end_is_interrupted_and_no_older_one_is_advised(orders):
    orders.prepare(name="older", **WEB)
    with pytest.raises(Refused):
        orders.prepare(set="channel = misspelled")
    found = orders.service().status()
    assert (found.outcome, found.step.name) == ("interrupted", "prepare")
    assert orders.service().status("older").outcome == "forecast"

    orders.write(fill="older")
    assert orders.service().status().outcome == "written"
    (orders.work.fill / "work").mkdir()  # With the next line, what a killed prepare leaves.
    LastAsked(ended=False).save(orders.work)
    assert orders.service().status().outcome == "interrupted"
    orders.prepare(**WEB)
    assert orders.service().status().outcome == "nothing to fill"


@pytest.mark.system
def test_a_scope_of_many_keys_takes_a_line(orders):
    result = backfill(orders.table, set={"channel": "'web'"}, where={"order_id": range(5000)}, workdir=orders.work.root)
    assert ("or 4,995 more" in repr(result), len(repr(result)) < 500) == (True, True)
    result.undo()
    found = orders.service().status()
    assert (len(str(found)) < 1000, found.next.count("--where")) == (True, 5000)


def test_a_refused_first_prepare_of_another_table_is_not_answered_with_the_archive(tmp_path, cli):
    catalog = SqlCatalog("shop", uri=f"sqlite:///{tmp_path}/catalog.db", warehouse=str(tmp_path))
    catalog.create_namespace("shop")
    catalog.create_table("shop.orders", ORDERS)
    os.environ |= {"PYICEBERG_CATALOG__SHOP__URI": catalog.properties["uri"], "FILL_WORKDIR": str(tmp_path / "work")}
    assert "Next: fill-comment-fields plan" in cli("status")[1]
    assert cli("prepare", "--catalog", "shop", "--table", "shop.orders", "--set", "channel = misspelled")[0] != 0
    assert "Next: fill-comment-fields prepare" in cli("status")[1]


def test_status_says_that_a_filled_column_was_dropped_though_its_name_is_back(orders):
    orders.prepare(**WEB)
    orders.write()
    orders.table.update_schema().rename_column("channel", "way").commit()
    assert "dropped" not in orders.service().status().summary
    orders.table.update_schema().delete_column("way").commit()
    orders.table.update_schema().add_column("channel", StringType()).commit()
    assert "The column channel has been dropped since" in orders.service().status().summary


def test_explain_tells_a_row_that_an_undo_skipped_from_one_that_it_took_back(world, cli):
    world.orders([(1, "DE"), (2, "FR")]).prepare(**WEB)
    world.write()
    world.delete(2, key="order_id")
    world.append([{"order_id": 2, "country": "FR", "channel": "phone"}])
    world.undo(0, skip_changed=True)
    told = [cli("explain", "--workdir", world.work.root, key)[1] for key in ("1", "2")]
    assert [("undone" in text, "skipped" in text) for text in told] == [(True, False), (False, True)]
