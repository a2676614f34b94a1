from unittest.mock import patch

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyiceberg.manifest import DataFile, DataFileContent, FileFormat
from pyiceberg.transforms import IdentityTransform
from pyiceberg.typedef import Record

from fill_assets.engine.prepare.batches import Original, batches_left
from fill_assets.errors import Refused
from fill_assets.iceberg.manifests import write_snapshot
from fill_assets.iceberg.new_file import new_location
from fill_assets.iceberg.rows import StoredFile
from tests.support.comments import DATE, LETTER, LETTER_JSON, key, row, source


def stored(world, name):
    return pq.read_table(world.work.fill / name).to_pylist()


def test_the_outputs_name_each_change_conflict_and_refusal(world):
    other_list = LETTER_JSON.replace("Letter", "Other")
    world.create([row("a", title="Held"), row("b", attachments_json=other_list), row("a", title="Held")])
    world.publish(
        {
            key("a"): source("a", subtype="One", title="Read", category="C"),
            key("a(1)"): source("a", subtype="Two", title="Read", category="C"),
            key("b"): source("b", [LETTER]),
        }
    ).read()
    with patch.object(StoredFile, "rows", autospec=True, side_effect=StoredFile.rows) as reads:
        receipt = world.prepare()

    assert {"comment" in call.args[2] for call in reads.call_args_list} == {False}, "the body is never read"
    [file] = stored(world, "files.parquet")
    first = {name: value for name, value in stored(world, "fill.parquet")[0].items() if value is not None}
    assert first == {
        "comment_id": "a",
        "modify_date": DATE,
        "_file": file["path"],
        "_pos": 0,
        "comment_reference_values_json": "{}",
        "category": "C",
    }
    assert stored(world, "conflicts.parquet") == [
        {
            "comment_id": "a",
            "modify_date": DATE,
            "column": "subtype",
            "keys": [key("a(1)"), key("a")],
            "values": ["Two", "One"],
        }
    ]
    assert stored(world, "refusals.parquet") == [
        {
            "comment_id": "b",
            "modify_date": DATE,
            "column": "attachments_json",
            "value": LETTER_JSON,
            "reason": "the held list is not this one in an earlier shape",
        }
    ]
    assert receipt.held_mismatches_by_column == {"title": 2, "attachments_json": 1}
    assert (receipt.duplicate_ids, receipt.conflicted_versions_by_column) == (1, {"subtype": 1})
    assert receipt.prepare_id.startswith(f"{world.snapshot_id}-{receipt.fill_sha256[:12]}-")
    assert not (world.work.fill / "work").exists()


@pytest.mark.system
def test_the_attachments_profile_and_the_scopes_fill_only_their_part(world):
    world.standard(files=1).append([row("c0-02", agency_code="B'; --")])
    assert (world.prepare(agency="B'; --").catalog_rows, world.prepare("PILOT").catalog_rows) == (1, 2)
    with pytest.raises(Refused, match="matches no row"):
        world.prepare("pilot")
    receipt = world.prepare(profile="attachments")
    assert (receipt.cells_by_column, receipt.replaced_by_column) == ({"attachments_json": 1}, {"attachments_json": 1})
    world.write()
    assert {r["subtype"] for r in world.rows()} == {None}


def register(world, **fields):
    """Commit a file that only the table's metadata knows of."""
    state = world.catalog.load()
    plain = {"content": DataFileContent.DATA, "file_format": FileFormat.PARQUET, "file_size_in_bytes": 9}
    file = DataFile.from_args(file_path="/odd", partition=Record(), record_count=1, **(plain | fields))
    file.spec_id = 0
    world.catalog.commit(state, write_snapshot(state, [file], (), {}, lambda: new_location(state, ".avro")))


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (lambda w: register(w, content=DataFileContent.EQUALITY_DELETES, equality_ids=[99]), "field ids .99."),
        (lambda w: register(w, file_format=FileFormat.ORC), "expected Parquet"),
        (lambda w: register(w, file_size_in_bytes=0), "size of /odd is unknown"),
        (lambda w: w.table.update_spec().add_field("subtype", IdentityTransform()).commit(), "partitioned on subtype"),
        (lambda w: w.table.update_schema().delete_column("category").commit(), "no column category"),
    ],
)
def test_a_table_that_cannot_be_written_safely_is_refused(world, spoil, reason):
    spoil(world.standard(files=1))
    with pytest.raises(Refused, match=reason):
        world.prepare()
    assert [path.name for path in world.work.fill.iterdir()] == ["last-asked.json"]


def test_a_v1_table_and_a_column_of_the_wrong_type_are_refused(world):
    world.create([row("a")], properties={"format-version": "1"})
    with pytest.raises(Refused, match="format v1"):
        world.prepare()
    world.table.transaction().upgrade_table_version(2).commit_transaction()
    world.table.update_schema().delete_column("subtype").commit()
    world.table.update_schema().union_by_name(pa.schema([("subtype", pa.int64())])).commit()
    with pytest.raises(Refused, match=r"subtype .* is long"):
        world.prepare()


def test_batches_are_whole_files_up_to_the_budget_and_a_larger_file_is_alone():
    files = [Original(name, 1, size, 1) for name, size in zip("abcde", (4, 6, 30, 1, 1), strict=True)]
    assert [(plan.number, plan.paths) for plan in batches_left(files, {}, 10)] == [
        (0, ["a", "b"]),
        (1, ["c"]),
        (2, ["d", "e"]),
    ]
    assert [plan.paths for plan in batches_left(files, {}, None)] == [list("abcde")]
