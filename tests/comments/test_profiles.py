"""The next column costs no code and no re-read."""

import datetime
import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from fill_assets.comments.record.profile import load_profile
from fill_assets.errors import Refused
from tests.support.comments import in_order, key, row, source


def profile(text, name="next.toml"):
    Path(name).write_bytes(text.encode() if isinstance(text, str) else text)
    return name


def add_columns(world, **types):
    world.table.update_schema().union_by_name(pa.schema(types.items())).commit()


@pytest.mark.system
def test_two_new_columns_of_a_filled_table_are_filled_and_undone_with_the_archive_gone(lake, cli):
    stated = {"a": {"trackingNbr": 'é"\x1f', "pageCount": 0}, "b": {"pageCount": 3}, "c": {}}
    lake.create([row(i) for i in stated]).publish({key(i): source(i, **more) for i, more in stated.items()}).read()
    lake.prepare()
    lake.write()
    shutil.rmtree(lake.archive.location)
    add_columns(lake, tracking_nbr=pa.string(), page_count=pa.int32())
    before = lake.rows()
    toml = profile("\ufeff# Two more\r\n[columns]\r\ntracking_nbr = \"trackingNbr\"\r\npage_count = 'pageCount'\r\n")

    for command in (
        ["stage", "--out", "D", "--profile", toml],
        ["prepare", "--reads", "D/reads.parquet", "--profile", toml],
        ["write"],
        ["audit"],
    ):
        code, output = cli(*command, "--workdir", lake.work.root)
        assert code == 0, output

    new = {"a": {"tracking_nbr": 'é"\x1f', "page_count": 0}, "b": {"page_count": 3}, "c": {}}
    assert lake.rows() == in_order(r | new[r["comment_id"]] for r in before)
    assert pq.read_schema("D/reads.parquet").names == ["key", "comment_id", "modify_date", "tracking_nbr", "page_count"]
    lake.expire()
    lake.undo(0, lake.journal.prepare_id)
    assert lake.rows() == before


def test_a_value_takes_its_columns_type_and_is_never_coerced(world, cli):
    columns = {
        "pages": (pa.int64(), "pageCount", 2, 2, "2"),
        "pages_text": (pa.string(), "pageCount", 2, "2", "2"),
        "zip": (pa.string(), "zip", "01", "01", 1),
        "withdrawn": (pa.bool_(), "withdrawn", False, False, 0),
        "postmark": (
            pa.timestamp("us", "UTC"),
            "postmarkDate",
            "2024-01-02T00:00:00Z",
            datetime.datetime(2024, 1, 2, tzinfo=datetime.UTC),
            "2024",
        ),
        "display_json": (pa.string(), "displayProperties", [{"b": "é", "a": 1}], '[{"a":1,"b":"\\u00e9"}]', "[]"),
        "invented": (pa.string(), "nextYearsAttribute", "new", "new", []),
    }
    good, bad = ({spec[1]: spec[index] for spec in columns.values()} for index in (2, 4))
    world.create([row("good"), row("bad")]).publish(
        {key(1): source("good", title="T", **good), key(2): source("bad", **bad)}
    ).read()
    add_columns(world, heading=pa.string(), **{name: spec[0] for name, spec in columns.items()})
    toml = profile(
        '[columns]\nheading = "title"\n' + "".join(f'{name} = "{spec[1]}"\n' for name, spec in columns.items())
    )

    assert cli("stage", "--workdir", world.work.root, "--out", "D", "--profile", toml)[0] == 0
    receipt = world.prepare(profile=toml)
    world.write()

    found = {r["comment_id"]: [r[name] for name in ("heading", *columns)] for r in world.rows()}
    assert found == {"good": ["T", *(spec[3] for spec in columns.values())], "bad": [None] * 8}
    assert (receipt.rows_to_fill, receipt.refused_wrong_type_by_column) == (1, dict.fromkeys(columns, 1))
    assert [verdict.passed for verdict in world.audit()] == [True]


@pytest.mark.system
def test_a_misspelt_attribute_and_an_unfit_column_are_refused(world, cli):
    add_columns(world.standard(files=1), tracking_nbr=pa.int32())
    for command in (["stage", "--out", "D"], ["prepare"]):
        code, output = cli(
            *command, "--workdir", world.work.root, "--profile", profile('[columns]\ntracking_nbr = "trackingNumber"')
        )
        assert (code, "nearest names are trackingNbr" in output) == (1, True), output
    with pytest.raises(Refused, match=r"tracking_nbr .* is int, which cannot hold"):
        world.prepare(profile=profile('[columns]\ntracking_nbr = "trackingNbr"'))


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ('[columns]\nmail = "email"', "contact attribute"),
        ('[columns]\nstreet = "Address1"', "contact attribute"),
        ('[columns]\ntext_content = "docAbstract"', "never filled"),
        ('[columns]\nsubtype = "category"', "built in"),
        ('[columns]\nbody = "comment"', "digest of the body"),
        ('[columns]\n"a\\" b" = "zip"', "cannot be a fill column"),
        ("[columns]\nzip = 1", "in quotes"),
        ("[columns]\nzip = zip", "not valid TOML"),
        ('zip = "zip"', r"\[columns\]"),
        (b"PK\x03\x04\x81\x8d\x90\xff", "Save it as UTF-8"),
        pytest.param("#" * 2**21, "limit of 1 MiB", id="huge"),
    ],
)
def test_a_bad_profile_is_refused_with_its_cause(text, reason):
    with pytest.raises(Refused, match=reason):
        load_profile(profile(text))
