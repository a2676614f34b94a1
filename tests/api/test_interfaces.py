"""The same fill from Python and from the CLI, whose later commands remember what prepare was told."""

import os
import shlex
from pathlib import Path

import duckdb
import polars as pl
import pyarrow as pa
import pytest

import fill_assets
from fill_assets import FillError, backfill
from fill_assets.state.receipt import require_current
from tests.support.comments import key, row, source

ROWS = [(1, "DE"), (2, "FR", "store"), (3, "FR")]
VALUES = pa.table({"order_id": [1, 2, 3], "channel": ["web", "app", "app"]})


@pytest.fixture
def orders(world):
    del os.environ["SPICY_REGS_CATALOG_LOCK"]
    return world.orders(ROWS)


@pytest.mark.parametrize("kind", [lambda t: t, pl.from_arrow, duckdb.from_arrow], ids=["pyarrow", "polars", "duckdb"])
def test_one_call_forecasts_fills_audits_and_undoes(orders, kind, capsys):
    table, start = orders.table, orders.snapshot_id
    dry = backfill(table, kind(VALUES), key="order_id", dry_run=True)
    assert (dry.rows_to_fill, dry.counts["cells_by_column"], dry.commits, orders.snapshot_id) == (
        2,
        {"channel": 2},
        [],
        start,
    )

    result = backfill(table, kind(VALUES), key="order_id")
    assert [(c.batch, c.snapshot_id, c.rows_changed) for c in result.commits] == [(0, orders.snapshot_id, 2)]
    assert table.scan().to_arrow()["channel"].to_pylist() == ["web", "store", "app"]
    result.audit()
    result.undo()
    assert (orders.column("channel"), capsys.readouterr().out) == ([None, "store", None], "")
    with pytest.raises(FillError, match="undone"):
        result.audit()


@pytest.mark.system
def test_a_call_with_expressions_leaves_a_work_directory_for_the_cli(orders, cli):
    result = backfill(orders.table, set={"channel": "lower(country)"}, where={"country": ["FR"]}, overwrite="channel")
    assert orders.column("channel") == [None, "fr", "fr"]
    del os.environ["FILL_TABLE"]
    code, output = cli("audit", "--workdir", result.workdir)
    assert code == 0, output
    for arguments in ({}, {"values": [1]}, {"values": VALUES, "key": "nothing"}):
        with pytest.raises(FillError):
            backfill(orders.table, **arguments)
    assert {"Commit", "FillError", "Result", "backfill"} < set(fill_assets.__all__)
    assert all(getattr(fill_assets, name) for name in fill_assets.__all__)


@pytest.mark.system
def test_later_commands_need_only_the_work_directory_and_refuse_a_flag_that_contradicts_it(orders, cli):
    work = ("--workdir", orders.work.root)
    del os.environ["FILL_TABLE"], os.environ["FILL_CATALOG"]
    code, output = cli("prepare", *work, "--catalog", "local", "--table", "default.order", "--set", "channel = 'web'")
    assert (code, "nearest names are default.orders" in output) == (1, True), output
    assert cli("prepare", *work, "--catalog", "local", "--table", "default.orders", "--set", "channel = 'web'")[0] == 0
    for command, flag, kept in (("write", "--table", "default.orders"), ("audit", "--catalog", "local")):
        code, output = cli(command, *work, flag, "an.other")
        assert (code, f"{flag} is an.other" in output, f"made for {kept}" in output) == (1, True, True), output

    for command in (["write", "--batch-bytes", "60MB"], ["audit"], ["report"], ["status"], ["sweep"]):
        code, output = cli(*command, *work)
        assert code == 0, output
    assert cli("undo", *work, "--batch", 0, "--expected-snapshot", orders.snapshot_id)[0] == 0
    suggested = cli("status", *work)[1].rpartition("Next: ")[2]
    assert cli(*shlex.split(suggested)[1:])[0] == 0
    assert cli("write", *work)[0] == 0
    assert orders.column("channel") == ["web", "store", "web"]


def test_any_fill_through_r2_needs_the_lock(rest):
    rest.orders(ROWS).prepare(set="channel = 'web'")
    del os.environ["SPICY_REGS_CATALOG_LOCK"]
    for fill in (rest.write, lambda: backfill(rest.catalog.load().table, set="channel = 'web'")):
        with pytest.raises(FillError, match="needs the writers' lock"):
            fill()


def test_columns_narrows_a_profile_to_what_a_table_has(world):
    world.standard(files=1).table.update_schema().delete_column("category").commit()
    assert world.prepare(columns="subtype, Duplicate_Comments").cells_by_column == {
        "subtype": 12,
        "duplicate_comments": 12,
    }


@pytest.mark.parametrize(("name", "text"), [("m.csv", "size,Key\r\n1,{}\r\n"), ("m.txt", "\ufeff{} \n\n")])
def test_a_manifest_as_csv_or_one_key_a_line(world, cli, name, text):
    world.create([row("a")]).publish({key("a"): source("a", subtype="Kind")})
    Path(name).write_text(text.format(key("a")))
    assert "Planned 1 new key;" in cli("plan", "--workdir", world.work.root, "--manifest", name)[1]
    assert world.read_planned().prepare().cells_by_column["subtype"] == 1


def test_the_program_tells_its_version(cli):
    assert cli("--version") == (0, "fill-comment-fields 0.4.0\n")


def test_the_engine_knows_no_comments():
    engine = Path(fill_assets.__file__).with_name("engine")
    files = [path for path in engine.rglob("*.*") if path.suffix in (".py", ".html")]
    texts = {path.name: path.read_text().lower().replace("fill-comment-fields", "") for path in files}
    assert [name for name, text in texts.items() if any(w in text for w in ("comment", "docket", "attachment"))] == []


@pytest.mark.system
def test_the_commands_take_a_text_files_null_and_encoding_and_refuse_na(orders, cli):
    Path("values.csv").write_bytes('order_id,note\n1,café\n2,NA\n3,""\n'.encode("cp1252"))
    flags = ("--workdir", orders.work.root, "--from", "values.csv", "--key", "order_id", "--encoding", "windows-1252")
    code, output = cli("prepare", *flags)
    assert (code, "name it with --null" in output) == (0, True), output
    code, output = cli("run", *flags, "--null", "NA", "--null", "")
    assert (code, "name it with --null" in output, orders.column("note")) == (0, False, ["café", None, None]), output
    assert require_current(orders.work).receipt.request.source.null == ("NA", "")
