import datetime
import hashlib
import json
import re
from pathlib import Path
from unittest.mock import patch

import pyarrow.parquet as pq
import pytest

from fill_assets.comments.attributes import table
from fill_assets.comments.read.plan import plan
from fill_assets.comments.record.scope import PlanScope
from fill_assets.errors import Refused
from fill_assets.reporter import Reporter
from resources.archive import Archive
from tests.support.comments import key, source
from tests.support.world import sample

COLUMNS = re.findall(
    r"\w+",
    """address1 address2 city country display_properties_json doc_abstract fax file_formats_json gov_agency
    gov_agency_type legacy_id object_id page_count postmark_date reason_withdrawn restrict_reason restrict_reason_type
    state_province_region submitter_rep tracking_nbr withdrawn zip""",
)


def canonical(value):
    return json.dumps(value, sort_keys=True, separators=(",", ":"))


def written(world):
    rows = pq.read_table(world.work.root / "comment_attributes.parquet").to_pylist()
    assert len({row["comment_id"] for row in rows}) == len(rows)
    return {row.pop("comment_id"): row for row in rows}


def plainly(folder):
    """The expected rows, straight from the objects."""
    copies = []
    for path in folder.glob("raw-data/**/comments/*.json"):
        if not path.stem.endswith(("wrong-type", "empty-object", "truncated", "error-body")):
            copies.append((hashlib.md5(path.read_bytes()).hexdigest(), json.loads(path.read_bytes())["data"]))
    copies.sort(key=lambda copy: copy[0], reverse=True)
    copies.sort(key=lambda copy: copy[1]["attributes"].get("modifyDate") or "")

    def cell(attributes, column):
        first, *rest = column.removesuffix("_json").split("_")
        value = attributes.get(first + "".join(map(str.title, rest)))
        if value is not None and column.endswith("_json"):
            return canonical(value)
        return datetime.datetime.fromisoformat(value) if value and column == "postmark_date" else value

    return {data["id"]: {column: cell(data["attributes"], column) for column in COLUMNS} for _, data in copies}


@pytest.mark.parametrize("name", ["real", "edge"])
@pytest.mark.system
def test_the_samples(world, cli, name, monkeypatch):
    monkeypatch.setattr(table, "CHUNK_KEYS", 100)  # So that the larger sample goes through worker processes.
    world.archive = Archive(str(sample(name)))
    assert cli("attributes", "--workdir", world.read().work.root)[0] == 0
    assert written(world) == plainly(sample(name))
    assert pq.read_schema(world.work.root / "comment_attributes.parquet").names == ["comment_id", *COLUMNS]


def test_the_newest_copy_wins_then_the_smallest_etag(world, materialize):
    tied = [source("tied", city=city) for city in "ABC"]
    dated = [source("dated", city=str(date), modifyDate=date) for date in ("2023", "2024", None)]
    world.publish({key(n, "AB"[n % 2]): body for n, body in enumerate(tied + dated)}).read()
    assert materialize(["comment_attributes"], "s3")[1] == {"one_row_per_comment": True, "no_refusals": True}
    smallest = json.loads(min(tied, key=lambda body: hashlib.md5(body).hexdigest()))["data"]["attributes"]["city"]
    assert {i: row["city"] for i, row in written(world).items()} == {"tied": smallest, "dated": "2024"}


def test_a_wrong_type_refuses_the_row_and_fails_its_check(world, materialize):
    wrong = [{"pageCount": "1"}, {"pageCount": True}, {"pageCount": 2**40}, {"withdrawn": 0}, {"zip": 20001}]
    wrong += [{"fileFormats": {}}, {"postmarkDate": "2024-01-02"}, {"postmarkDate": "2024-13-02T00:00:00Z"}]
    good = source("good", displayProperties=[{"b": "é", "a": 1}], email="x@example.org")
    world.publish({key(n): source(f"w{n}", **stated) for n, stated in enumerate(wrong)} | {key("good"): good}).read()

    result, checks = materialize(["comment_attributes"], "s3")

    assert (result.success, checks) == (True, {"one_row_per_comment": True, "no_refusals": False})
    assert {i: row["display_properties_json"] for i, row in written(world).items()} == {
        "good": '[{"a":1,"b":"\\u00e9"}]'
    }
    refused = json.loads((world.work.root / "attribute_refusals.json").read_text())["refused"]
    assert [(r["key"], r["id"], next(iter(wrong[n])) in r["reason"]) for n, r in enumerate(refused)] == [
        (key(n), f"w{n}", True) for n in range(len(wrong))
    ]


def test_one_row_per_comment_fails_when_two_copies_get_through(world, materialize):
    world.publish({key(1): source("c"), key(2): source("c")}).read()
    honest = table._passed_over
    with patch.object(table, "_passed_over", lambda *arguments: honest(*arguments)[:0]):
        assert materialize(["comment_attributes"], "s3")[1] == {"one_row_per_comment": False}
    assert not (world.work.root / "comment_attributes.parquet").exists()


@pytest.mark.system
def test_an_exclusion_holds_only_while_its_comment_is_unchanged(world, cli):
    listed = source("listed", city="é", pageCount="wrong")
    world.publish({key(1): listed, key(2): source("kept")}).read()
    digest = hashlib.sha256(canonical(json.loads(listed)).encode()).hexdigest()
    entries = [{"comment_id": "listed", "canonical_sha256": f" {digest.upper()}", "reason": "a test", "by": "review"}]
    Path("reviewed.json").write_bytes(("\ufeff" + json.dumps(entries, indent=1).replace("\n", "\r\n")).encode())
    command = ("attributes", "--workdir", world.work.root, "--exclusions", "reviewed.json")
    assert (cli(*command)[0], list(written(world))) == (0, ["kept"])

    world.publish({key(1): source("listed", city="changed")})
    code, output = cli(*command)
    assert (code, "listed has changed since its review" in output, list(written(world))) == (1, True, ["kept"])
    Path("reviewed.json").write_text("{}")
    assert "no list of exclusions" in cli(*command)[1]


def test_the_etls_two_exclusions_are_the_default(world, cli):
    world.publish({key(1): source("CFTC-2026-0595-0003")}).read()
    code, output = cli("attributes", "--workdir", world.work.root)
    assert (code, "93af6b5e3be69acc" in output) == (1, True)


def test_a_plan_of_one_agency_is_refused_until_everything_is_planned(world):
    def write():
        return table.write_attributes(world.work, world.archive, "s3", {}, Reporter())

    world.publish({key(1): source("1"), key(2, "B"): source("2")})
    plan(world.work, world.archive, None, "s3", PlanScope("agency", "B"))
    world.read_planned()
    with pytest.raises(Refused, match="take the file for all comments"):
        write()
    assert not (world.work.root / "comment_attributes.parquet").exists()
    world.read()
    write()
    assert set(written(world)) == {"1", "2"}
