"""A table whose ETL has moved on."""

import json

import pyarrow as pa
import pytest

from fill_assets.errors import Refused
from fill_assets.examples.comments.sandbox import SCHEMA
from tests.support.comments import LETTER, LETTER_JSON, key, row, source

IN_S4 = LETTER_JSON[:-2] + ', "attachment_id": "0900"}]'


def with_id(comment_id):
    stated = json.loads(source(comment_id, [LETTER], subtype="Kind"))
    stated["included"][0]["id"] = "0900"
    return json.dumps(stated).encode()


@pytest.fixture
def moved_on(world):
    rows = [*(row(f"c{n}", attachments_json=IN_S4) for n in range(20)), row("old", attachments_json=LETTER_JSON)]
    return world.create(rows).publish({key(r["comment_id"]): with_id(r["comment_id"]) for r in rows})


@pytest.mark.system
def test_a_fill_in_an_older_shape_is_refused_until_the_drift_is_accepted(moved_on, cli):
    work, snapshot = ("--workdir", moved_on.read().work.root), moved_on.snapshot_id
    assert "no_drift failed" in cli("prepare", *work)[1]
    code, output = cli("write", *work)
    assert (code, moved_on.snapshot_id) == (1, snapshot)
    assert all(words in output for words in ("20 of 21", "attachment_id", "--shape s4", "--accept-drift")), output
    assert cli("write", *work, "--accept-drift")[0] == 0
    assert {row["subtype"] for row in moved_on.rows()} == {"Kind"}


def test_the_check_fails_in_dagster(moved_on, materialize):
    moved_on.read()
    assert (
        materialize(["fill", "fill_files", "fill_conflicts", "fill_refusals"], "all", "scopes")[1]["no_drift"] is False
    )


@pytest.mark.system
def test_a_fill_in_s4_brings_older_lists_up_to_it_and_records_its_shape(moved_on, cli):
    assert cli("stage", "--workdir", moved_on.read("s4").work.root, "--out", "D")[0] == 0
    receipt = moved_on.read("s3").prepare(reads=moved_on.root / "D" / "reads.parquet")
    moved_on.write()
    assert (receipt.shape, {row["attachments_json"] for row in moved_on.rows()}) == ("s4", {IN_S4})


def test_a_table_with_row_digests_beside_it_is_refused(world):
    world.standard(files=1).prepare()
    world.owner.create_table("default.etl_receipts", SCHEMA)
    for command in (world.write, world.prepare):
        with pytest.raises(Refused, match="etl_receipts"):
            command()


def test_drift_from_a_refused_value_names_that_value(world):
    schema = pa.schema({"order_id": pa.int64(), "count": pa.int32()})
    world.orders([*((n, n) for n in range(30)), (30,)], schema=schema)
    world.prepare(set="count = if(order_id < 30, 'many', '1')", key="order_id")
    with pytest.raises(Refused, match=r"the source gives many\. That value was refused \(\w"):
        world.write()
