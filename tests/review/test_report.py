import html
import re

import pytest

from resources.errors import Unfinished
from tests.support.comments import key, row, source

HOSTILE = "</td><script>alert(1)</script>"


def report(world, cli):
    code, output = cli("report", "--workdir", world.work.root)
    assert code == 0, output
    return (world.work.root / "report.html").read_text()


def coverage_of(page, column):
    return re.search(rf"<th>{column}</th>.*?title=\"([\d.]+)% before, ([\d.]+)% after", page).groups()


def test_the_forecast_comes_true_and_survives_a_later_prepare(world, cli):
    world.standard().prepare("PILOT")
    forecast = report(world, cli)
    assert ("This is a forecast" in forecast, coverage_of(forecast, "subtype")) == (True, ("0.0", "16.7"))

    with pytest.raises(Unfinished):
        world.write(max_batches=1)
    assert coverage_of(report(world, cli), "subtype") == ("0.0", "16.7")
    world.write()
    world.prepare("PILOT")
    written = report(world, cli)
    assert ("This is a forecast" in written, coverage_of(written, "subtype")) == (False, ("0.0", "16.7"))
    assert written.count("<td>verified</td>") == 3

    world.expire()
    assert coverage_of(report(world, cli), "subtype") == ("16.7", "16.7")


def test_the_page_is_self_contained_small_and_keeps_text_as_text(world, cli):
    rows = [row(f"c{n}", agency_code=f"{HOSTILE}{n}", posted_date=f"{1000 + n}-01-01") for n in range(400)]
    objects = {
        key(f"c{n}({m})"): source(f"c{n}", subtype=f"{HOSTILE}{m}", title=HOSTILE) for n in range(400) for m in (1, 2)
    }
    world.create(rows).publish(objects | {key("e"): b"", key("t"): b"{"}).read().prepare()

    page = report(world, cli)

    assert ("<script" in page, html.escape(HOSTILE) in page) == (False, True)
    assert not re.search(r"\b(src|href)=|url\(", page)
    assert len(page) < 300_000
    assert page.count("other (370)") == 2
    assert all(f"<td>{reason}</td>" in page for reason in ("empty", "not JSON"))
