import html
import re

import pytest

from fill_assets.errors import Unfinished
from tests.support.comments import LETTER, LETTER_JSON, WITHHELD, key, row, source

HOSTILE = "</td><script>alert(1)</script>"


def report(world, cli):
    code, output = cli("report", "--workdir", world.work.root)
    assert code == 0, output
    return (world.work.root / "report.html").read_text()


def coverage_of(page, column):
    return re.search(rf"<th>{column}</th>.*?title=\"([\d.]+)% before, ([\d.]+)% after", page).groups()


def outcome_of(page):
    return html.unescape(re.search(r'<p class="outcome[^>]*>(.*?)</p>', page)[1])


@pytest.mark.system
def test_the_forecast_comes_true_within_its_scope_and_a_later_fill_starts_from_there(world, cli):
    def reported():
        page = report(world, cli)
        assert "6 rows (docket=PILOT)" in page
        return outcome_of(page).partition(":")[0], *coverage_of(page, "subtype")

    world.standard().prepare("PILOT")
    assert reported() == ("Forecast", "0.0", "100.0")
    with pytest.raises(Unfinished):
        world.write(max_batches=1)
    assert reported() == ("Partly written", "0.0", "100.0")
    world.write()
    assert reported() == ("Written", "0.0", "100.0")
    world.audit()
    assert reported() == ("Written and audited", "0.0", "100.0")
    assert report(world, cli).count(">verified</td>") == 3
    world.prepare("PILOT")
    assert reported() == ("Nothing to fill", "100.0", "100.0")


def test_an_undone_or_stale_prepare_forecasts_nothing(world, cli):
    world.standard(files=2).prepare()
    world.write()
    world.undo(0)
    page = report(world, cli)
    assert (outcome_of(page)[:6], coverage_of(page, "subtype")) == ("Undone", ("0.0", "50.0"))
    world.prepare()
    world.compact()
    page = report(world, cli)
    assert (outcome_of(page)[:5], coverage_of(page, "subtype")) == ("Stale", ("50.0", "50.0")), "it is a new fill"


def test_a_replaced_list_shows_the_part_that_differs(world, cli):
    long = LETTER | {"title": "x" * 300}
    world.create([row("a", attachments_json=LETTER_JSON.replace("Letter", "x" * 300))])
    world.publish({key("a"): source("a", [long, WITHHELD])}).read().prepare(profile="attachments")
    before, after = re.findall(r'data-name="(?:before|after)">(.*?)<', report(world, cli))
    assert ("Study" in before, "Study" in after) == (False, True)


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
    assert all(f">{reason}</td>" in page for reason in ("empty", "not JSON"))
