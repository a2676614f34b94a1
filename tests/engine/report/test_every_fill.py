"""Status, the report and the sample are true of each fill, and not only of a work directory's first."""

import re
from pathlib import Path

import pytest

from fill_assets.cli.main import main
from fill_assets.engine.prepare import summary
from fill_assets.state.receipt import require_current


@pytest.fixture
def said(world, cli):
    def run(*arguments, code=0):
        found, output = cli(*arguments, "--workdir", world.work.root)
        assert found == code, output
        return output

    world.orders([(n, "DE") for n in range(50)], [(n, "FR") for n in range(50, 100)])
    return run


def test_the_report_of_a_correction_starts_where_the_first_fill_ended(world, said):
    world.prepare(set="channel = if(order_id < 90, 'web', NULL)")
    world.write()
    world.prepare(set="channel = if(order_id < 94, 'app', NULL)")
    said("report")
    assert '"90.0% before, 94.0% after"' in world.work.report.read_text()


@pytest.mark.parametrize(("lines", "why"), [("1,a\n1,b\n", "1 conflict"), ("1,NULL\n2,\\N\n", "2 refused values")])
def test_a_file_that_can_fill_nothing_says_why(said, lines, why):
    Path("values.csv").write_text(f"order_id,channel\n{lines}")
    said("run", "--from", "values.csv", "--key", "order_id")
    output = said("status")
    assert (f"can be filled, because of {why}. Correct the source" in output, "complete" in output) == (True, False)


@pytest.mark.system
def test_the_timeline_counts_the_rows_that_an_undo_took_back(world, said):
    said("run", "--set", "channel = 'web'", "--name", "web")
    said("undo", "--fill", "web")
    said("report")
    page = world.work.report.read_text()
    assert ("taken back, with 100 rows" in page, 'data-name="rows taken back">100<' in page) == (True, True)


def test_a_changed_fill_file_calls_for_a_new_prepare(world, said):
    world.prepare(set="channel = 'web'")
    with (world.work.fill / "fill.parquet").open("ab") as file:
        file.write(b"x")
    said("write", code=1)
    assert "Next: fill-comment-fields prepare" in said("status")


@pytest.mark.system
def test_a_run_forecasts_its_own_batches_and_the_bytes_of_wide_values(world, said):
    before = world.stored()
    wide = "channel = array_to_string(list_transform(range(100), lambda n: sha256(n || '-' || order_id)), '')"
    output = said("run", "--set", wide, "--batch-bytes", "1KB").partition("Batches to come")[2]
    forecast = [int(size.replace(",", "")) for size in re.findall(r"(?m)^ +\d +1 +50 +([\d,]+)$", output)]
    written = sum(Path(path).stat().st_size for path in world.stored() - before if path.endswith(".parquet"))
    assert (len(forecast), len(world.commits())) == (2, 2)
    assert 0.8 < sum(forecast) / written < 1.25


def test_an_overwrite_says_that_existing_values_are_replaced(world, said):
    world.prepare(set="country = lower(country)", overwrite="country")
    assert "would be changed, replacing 100 existing values" in said("status")
    world.write()
    assert "are changed, replacing 100 existing values" in said("status")


def test_the_sample_has_each_kind_of_change_from_all_over_the_table_with_what_was_read(world, said):
    world.append([{"order_id": n, "country": " DE\t", "channel": "old"} for n in range(100, 130)])
    world.prepare(set=["channel = if(order_id >= 115, NULL, lower(country))"], overwrite="channel", on_null="blank")
    sample = summary.changes(require_current(world.work), world.catalog.load()).rows
    fills = [row for row in sample if row["before"] == "NULL"]
    assert (len(sample), len(fills), sum(row["after"] == "NULL" for row in sample)) == (30, 10, 10)
    assert ({row["after"] for row in fills}, len({row["row"] for row in sample})) == ({"de", "fr"}, 30)
    assert fills[0]["from"] == "order_id = 0, country = DE"
    assert ('"old"', '"·de\\t"') in {(row["before"], row["after"]) for row in sample}


@pytest.mark.system
def test_the_demo_leads_with_its_result_and_fits_a_screen(capsys, tmp_path):
    assert main(["demo", "--workdir", str(tmp_path / "demo"), "--example", "orders"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert (lines[0].startswith("Written: 1,000 of 1,000"), len(lines) < 25) == (True, True)
