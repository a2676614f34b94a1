import csv
import os
import re

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support.comments import LETTER, LETTER_JSON, WITHHELD, key, row, source


@pytest.mark.system
def test_diff_lists_exactly_the_cells_that_write_then_changes(world, cli):
    world.standard().prepare()
    work, kept = ("--workdir", world.work.root), {p: p.read_bytes() for p in world.work.fill.glob("*.*")}
    assert cli("diff", *work, "--out", "all.parquet") == (0, "Wrote 111 changes to all.parquet.\n")
    narrowed = cli("diff", *work, "--docket", "PILOT", "--column", "Subtype")[1].splitlines()
    assert narrowed[:2] == ["comment_id\tcolumn\tbefore\tafter", "c0-02\tsubtype\tNULL\tSubtype c0-02"]
    assert (len(narrowed), kept) == (7, {p: p.read_bytes() for p in world.work.fill.glob("*.*")})

    world.write()
    after = {r["comment_id"]: r for r in world.rows()}
    changed = {
        (old["comment_id"], name, old[name], str(new))
        for old in world.before
        for name, new in after[old["comment_id"]].items()
        if new != old[name]
    }
    assert sorted((tuple(line.values()) for line in pq.read_table("all.parquet").to_pylist()), key=str) == sorted(
        changed, key=str
    )
    assert "nearest names are subtype" in cli("diff", *work, "--column", "subtyp")[1]


def test_in_a_csv_a_formula_stays_text_and_a_blank_differs_from_an_empty_string(world, cli):
    world.orders([(-1, "=1+1", "x"), (2, "@a\n", None), (3, "", None), (4, None, "+x")])
    world.prepare(key="order_id", set="channel = country", overwrite="channel", on_null="blank")
    assert cli("diff", "--workdir", world.work.root, "--out", "changes.csv")[0] == 0
    with open("changes.csv", newline="") as file:
        assert [line[::3] for line in csv.reader(file)][1:3] == [["-1", "'=1+1"], ["2", "'@a\n"]]
        file.seek(0)
        assert file.read().splitlines()[-2:] == ['"3","channel",,""', '"4","channel","\'+x",']


@pytest.fixture
def explained(world, cli):
    def verdicts(*words):
        os.environ["COLUMNS"] = "400"
        code, output = cli("explain", "--workdir", world.work.root, *words)
        assert code == 0, output
        cells = (re.split(r"\s{2,}", line) for line in output.splitlines())
        return output, {line[0]: line[2] for line in cells if len(line) == 4}

    return verdicts


@pytest.mark.system
def test_explain_gives_each_reason_for_leaving_a_comments_cell(world, explained):
    rows = [row(name) for name in ("none", "broken")] + [row("old", modify_date="2001"), row("far", docket_id="B-2")]
    rows.append(row("a", title="Held", attachments_json=LETTER_JSON.replace("Letter", "Other")))
    objects = {key(name): source(name, subtype="Kind") for name in ("old", "far")} | {key("broken(1)"): b"{"}
    objects |= {
        key(f"a({n})"): source("a", [LETTER, WITHHELD], subtype=f"Kind {n}", title="Read", category="C") for n in (1, 2)
    }
    world.create(rows).publish(objects).read().prepare("A-1")

    reasons = {name: explained(name)[1]["subtype"] for name in ("none", "broken", "old", "far")}
    assert reasons == {
        "none": "no source row",
        "broken": "unreadable object",
        "old": "other version",
        "far": "out of scope",
    }
    output, of_a = explained("a")
    expected = {
        "title": "existing",
        "subtype": "conflict",
        "first_name": "no value given",
        "attachments_json": "refused",
        "category": "fills",
    }
    assert {name: of_a[name] for name in expected} == expected
    assert all(words in output for words in (key("a(2)"), "2024-03-01", '["Kind 1", "Kind 2"]'))
    assert "has no such row" in explained("nobody")[0]

    world.write()
    assert explained("a")[1]["category"] == "filled"
    world.undo(0)
    assert explained("a")[1]["category"] == "undone"


def shouted(country):
    return country and country.upper()


@pytest.mark.parametrize(
    "source",
    [
        {"values": "v.csv"},
        {"from_table": "default.channels"},
        {"from_table": "default.channels", "set": "channel = source.channel"},
        {"set": "channel = upper(country)"},
        {"call": f"channel = {__name__}:shouted"},
    ],
    ids="+".join,
)
def test_diff_and_explain_serve_each_source(world, explained, cli, source):
    world.orders([(1, "de"), (2,)])
    (world.root / "v.csv").write_text("order_id,channel\n1,DE\n")
    channels = pa.table({"order_id": [1], "channel": ["DE"]})
    world.owner.create_table("default.channels", channels.schema).append(channels)
    world.prepare(key="order_id", **source)
    assert cli("diff", "--workdir", world.work.root)[1].splitlines()[1:] == ["1\tchannel\tNULL\tDE"]
    output, found = explained(1)
    assert (found["channel"], "DE" in output) == ("fills", True)


def test_explain_serves_a_file_with_a_composite_key_and_an_expression(world, explained, cli):
    world.orders(
        [(1, "DE", "old", None, None), (1, "FR")],
        schema=pa.schema(
            {
                "order_id": pa.int64(),
                "country": pa.string(),
                "channel": pa.string(),
                "count": pa.int32(),
                "note": pa.string(),
            }
        ),
    )
    (world.root / "v.csv").write_text("order_id,country,channel,count\n1,DE,new,1.5\n")
    world.prepare(values="v.csv", key="order_id,country", overwrite="channel")
    output, found = explained(1, "DE")
    assert (found["channel"], found["count"], "v.csv, line 2" in output) == ("replaces", "refused", True)
    assert cli("explain", "--workdir", world.work.root, 1)[0] == 2
    os.remove("v.csv")
    assert explained(1, "FR")[1]["channel"] == "left"

    world.prepare(key="country", set="note = channel")
    assert [explained(country)[1]["note"] for country in ("DE", "FR")] == ["fills", "no value given"]
