"""A fill's name and history, its undo as a whole, and forgetting it."""

import json
import logging
import os
import re
import tempfile
from contextlib import suppress
from functools import partial
from pathlib import Path

import dagster as dg
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from fill_assets import FillError, FillWarning, backfill, history, open_fill
from fill_assets.advice import Option
from fill_assets.definitions import Settings, build_definitions
from fill_assets.state.outcome import FILL_PROPERTY
from tests.support import faults

SECRET = "ann.secret@example.org"


@pytest.fixture
def orders(world):
    del os.environ["SPICY_REGS_CATALOG_LOCK"]
    return world.orders([(1, "DE", None, SECRET)], [(2, "FR")], [(3, "FR")])


def fill(world, name=None, values=None, **arguments):
    return backfill(world.table, values, name=name, workdir=world.work.root, batch_bytes=1, **arguments)


@pytest.mark.system
def test_three_fills_are_listed_and_the_middle_one_is_audited_and_undone(orders, cli):
    work = ("--workdir", orders.work.root)
    del os.environ["FILL_TABLE"], os.environ["FILL_CATALOG"]
    first = ("--catalog", "local", "--table", orders.name, "--where", "country=DE")
    assert cli("run", *work, "--name", "monday", "--set", "channel = 'a'", *first)[0] == 0
    code, output = cli("run", *work, "--name", "tuesday", "--set", "channel = 'b'", "--batch-bytes", 1)
    assert (code, "Finished tuesday." in output) == (0, True), output
    fill(orders, set="note = 'c'")

    lines = json.loads(cli("history", *work, "--json")[1])
    assert [line["name"] for line in lines[1:]] == ["tuesday", "monday"]
    assert lines[0]["name"].startswith(f"note-{lines[0]['started_at'][:10]}")
    assert [(line["scope"], line["rows_changed"], line["outcome"]) for line in lines[1:]] == [
        ("the whole table", 2, "written"),
        ("country=DE", 1, "written"),
    ]
    assert "Audited 2 committed" in cli("audit", *work, "--fill", "tuesday")[1]
    assert "Written and audited: 2 of 2" in cli("status", *work, "--fill", "tuesday")[1]
    assert cli("diff", *work, "--fill", "monday")[1].count("\ta\n") == 1
    assert cli("report", *work, "--fill", "monday")[0] == 0
    assert "the fill monday" in orders.work.report.read_text()

    assert cli("undo", *work, "--fill", "tuesday")[0] == 0
    assert (orders.column("channel"), orders.column("note")) == (["a", None, None], [SECRET, "c", "c"])
    assert [s.summary[FILL_PROPERTY] for s in orders.table.snapshots()[3:]].count("tuesday") == 4
    assert "nothing to undo" in cli("undo", *work, "--fill", "tuesday")[1]
    [line] = [line for line in cli("history", *work)[1].splitlines() if "tuesday" in line]
    assert line.split()[-2:] == ["0", "undone"]
    code, output = cli("undo", *work, "--fill", "teusday")
    assert (code, "nearest names are tuesday" in output) == (1, True), output


def test_a_finished_fill_that_is_not_idempotent_does_nothing_under_its_own_name(orders):
    request = {"set": {"order_id": "order_id * 100"}, "overwrite": "order_id"}
    first = fill(orders, "once", **request)
    orders.append([{"order_id": 9}])
    rows = orders.column("order_id")
    assert (fill(orders, "once", **request).commits, orders.column("order_id")) == (first.commits, rows)
    with pytest.raises(FillError, match="had other values"):
        fill(orders, "once", set="channel = 'web'")
    first.forget()
    assert (fill(orders, "once", **request).commits, orders.column("order_id")) == ([], rows)


def test_an_undo_of_a_fill_resumes_wherever_it_was_cut_short(orders):
    fill(orders, "web", set="channel = 'web'")
    reviewed = orders.snapshot_id
    for boundary in range(0, 60, 3):
        with suppress(faults.Crash), faults.at_boundary(boundary, faults.crash):
            open_fill(orders.table, "web", orders.work.root).undo(expected_snapshot=reviewed)
    assert orders.column("channel") == [None] * 3
    assert [(batch, undone) for _, batch, undone in orders.commits()][3:] == [(2, True), (1, True), (0, True)]


def test_an_expected_snapshot_stops_the_undo_of_a_fill_at_a_foreign_commit(orders):
    result = fill(orders, set="channel = 'web'")
    reviewed = orders.snapshot_id
    orders.append([{"order_id": 4}])
    with pytest.raises(FillError, match="The batch was not undone"):
        result.undo(expected_snapshot=reviewed)
    undone = result.undo()
    assert (undone.rows_restored, undone.rows_skipped, undone.commits[-1].snapshot_id) == (3, 0, orders.snapshot_id)


def holders(folder, value):
    """The files that hold a value, plainly or within Parquet."""

    def holds(path):
        text = str(pq.read_table(path).to_pylist()) if path.suffix == ".parquet" else ""
        return value in text or value in str(path) or value.encode() in path.read_bytes()

    return {path.relative_to(folder).parts[0] for path in folder.rglob("*") if path.is_file() and holds(path)}


@pytest.mark.system
def test_after_forget_no_value_is_anywhere_in_the_work_directory(orders, cli):
    work, kept = ("--workdir", orders.work.root), fill(orders, "kept", set="channel = 'web'")
    erase = ("--set", "note = 'erased.secret'", "--overwrite", "note", "--where", f"note={SECRET}", "--key", "order_id")
    for command in (("run", "--name", "erase", *erase), ("audit",), ("report",)):
        assert cli(*command, *work)[0] == 0
    fill(orders, "python", pa.table({"order_id": [2], "note": ["other.secret"]}), key="order_id")
    with pytest.raises(FillError):
        fill(orders, None, pa.table({"order_id": [2], "nite": ["refused.secret"]}), key="order_id")
    assert holders(orders.work.root, ".secret") == {"fill", "dagster", "report.html", "values"}

    for name in ("erase", "python", "python"):
        assert cli("forget", *work, "--fill", name)[0] == 0
    assert holders(orders.work.root, ".secret") == set()
    line = history(workdir=orders.work.root)[1]
    assert (line.name, line.rows_changed, line.outcome, line.forgotten) == ("erase", 1, "written and audited", True)
    code, output = cli("undo", *work, "--fill", "erase")
    assert (code, "has been forgotten" in output) == (1, True)
    assert kept.undo().rows_restored == 3


@pytest.mark.system
def test_a_half_written_fill_is_not_forgotten(orders, cli):
    work = ("--workdir", orders.work.root)
    assert cli("run", *work, "--name", "half", "--set", "channel = 'a'", "--batch-bytes", 1, "--max-batches", 1)[0] == 3
    code, output = cli("forget", *work, "--fill", "half")
    assert (code, "has not finished" in output) == (1, True)
    assert cli("write", *work)[0] == 0


def test_python_logs_warns_and_prints_briefly(orders, caplog):
    values = pa.table({"order_id": [1, 1, 2], "channel": ["web", "app", "<b>"]})
    with caplog.at_level(logging.INFO, "fill_assets"), pytest.warns(FillWarning, match="leaves 1 conflict"):
        result = fill(orders, "web", values, key="order_id")
    assert "Finished web." in caplog.messages
    assert (len(repr(result).splitlines()), len(repr(result)) < 300) == (3, True)
    assert ("&lt;b&gt;" in result._repr_html_(), "<b>" in result._repr_html_()) == (True, False)
    assert result.audit().findings == ["1 row changed as planned, and no other"]
    with pytest.warns(FillWarning, match="0 rows of .* can be filled, because of 1 refused value"):
        fill(orders, None, pa.table({"country": ["DE"], "order_id": [1.5]}), key="country", overwrite="order_id")


def test_a_dry_run_leaves_nothing_behind(orders, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(scratch := tmp_path / "scratch"))
    scratch.mkdir()
    result = backfill(orders.table, pa.table({"order_id": [1], "channel": ["web"]}), key="order_id", dry_run=True)
    assert [(row["row"], row["after"]) for row in result.sample] == [("1", "web")]
    assert (list(scratch.iterdir()), Path("fill-work").exists()) == ([], False)


def test_each_front_end_words_the_same_next_step(orders, cli, instance):
    Path("values.csv").write_text("order_id,channel\n1,web\n")
    with pytest.raises(FillError, match="identify a row with `key`") as refusal:
        fill(orders, None, "values.csv")
    assert (refusal.value.next_steps, type(refusal.value).__module__) == ([Option("key")], "fill_assets.errors")
    assert "identify a row with --key." in cli("prepare", "--workdir", orders.work.root, "--from", "values.csv")[1]
    job = build_definitions(Settings(orders.work.root)).resolve_job_def("prepare_for_review")
    config = {"ops": {"prepare_fill": {"config": {"from": "values.csv"}}}}
    with pytest.raises(dg.Failure, match="identify a row with the config field `key`"):
        job.execute_in_process(config, instance)


def test_no_message_about_another_table_mentions_the_site(orders, cli):
    work = ("--workdir", orders.work.root)
    outputs = [cli("status", *work)[1], cli("run", *work)[1], cli("doctor", *work)[1]]
    del os.environ["FILL_CATALOG"]
    outputs.append(cli("run", *work, "--set", "channel = 'web'")[1])
    assert ("Give --from" in outputs[1], "No catalog is configured" in outputs[3]) == (True, True), outputs
    assert [word for word in ("R2", "archive", "lock", " plan") if word in "".join(outputs)] == []


def test_run_takes_every_flag_of_prepare_and_write_and_shows_any_table_first(cli):
    os.environ["COLUMNS"] = "200"
    run, prepare, write = (
        set(re.findall(r"--[a-z-]+", cli(name, "--help")[1])) for name in ("run", "prepare", "write")
    )
    assert (prepare | write) - run == {"--fill"}
    overview = cli("--help")[1]
    assert overview.index("Fill any table") < overview.index("Review") < overview.index("regulations.gov")


def test_a_fill_is_undone_after_the_undos_of_two_of_its_batches_were_left_pending(orders):
    fill(orders, "monday", set="channel = 'a'")
    for number in (0, 1):
        faults.crashed(faults.crash_before_sending, partial(orders.undo, number))
    open_fill(orders.table, "monday", workdir=orders.work.root).undo()
    assert orders.column("channel") == [None] * 3
