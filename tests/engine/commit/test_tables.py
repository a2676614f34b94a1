"""The write is right on tables as their history has left them."""

import datetime
import decimal
from contextlib import nullcontext

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyiceberg.expressions import EqualTo
from pyiceberg.transforms import IdentityTransform
from pyiceberg.types import LongType

from fill_assets.engine.build import sink
from fill_assets.errors import Unfinished
from fill_assets.examples.comments.sandbox import ADDED_LATER, SCHEMA
from fill_assets.iceberg.position_deletes import read_deletes
from tests.support import faults
from tests.support.comments import filled, in_order, standard_row
from tests.support.java import ON_JAVA_TOO
from tests.support.world import BOTH_WAYS

ROWS = [standard_row(0, number) for number in range(12)]


def fill_audit_and_undo(world, docket, expected):
    before = world.rows()
    world.prepare(docket)
    world.write(by_file=False)
    assert world.rows() == in_order(expected)
    assert [str(verdict) for verdict in world.audit() if not verdict.passed] == []
    assert world.prepare(docket).rows_to_fill == 0
    world.expire()
    world.undo(0)
    assert world.rows() == before


@BOTH_WAYS
@pytest.mark.system
def test_files_that_predate_a_column_and_columns_that_swapped_names(rest, docket):
    old = pa.schema(field for field in SCHEMA if field.name not in ADDED_LATER)
    swapped = [r | {"title": r["category"], "category": r["title"]} for r in ROWS]
    rest.read_for(ROWS).create(swapped, schema=old)
    rest.table.update_schema().union_by_name(SCHEMA).commit()
    for name, new in (("title", "was_title"), ("category", "title"), ("was_title", "category")):
        rest.table.update_schema().rename_column(name, new).commit()
    fill_audit_and_undo(rest, docket, rest.after(docket, ROWS))


@BOTH_WAYS
@pytest.mark.parametrize("kind", ["string", "promoted to long"])
def test_duplicate_comments_of_another_type(world, docket, kind):
    index = SCHEMA.get_field_index("duplicate_comments")
    if kind == "string":
        world.read_for(ROWS).create(ROWS, schema=SCHEMA.set(index, pa.field("duplicate_comments", pa.string())))
    else:
        world.read_for(ROWS).create(ROWS).table.update_schema().update_column("duplicate_comments", LongType()).commit()
    zero = "0" if kind == "string" else 0
    expected = [r | {"duplicate_comments": zero} if r["subtype"] else r for r in world.after(docket, ROWS)]
    fill_audit_and_undo(world, docket, expected)


@BOTH_WAYS
@ON_JAVA_TOO
def test_rows_stay_in_their_partitions_across_two_specs(rest, docket):
    rows = [standard_row(file, n) | {"agency_code": agency} for file, agency in enumerate("AB") for n in range(12)]
    later = [standard_row(2, n) | {"agency_code": None} for n in range(12)]
    rest.read_for(rows + later).create(rows[:12])
    rest.table.update_spec().add_field("agency_code", IdentityTransform()).commit()
    rest.append(rows[12:] + later)
    rest.prepare(docket)
    rest.write()

    assert rest.rows() == rest.after(docket, rows + later)
    assert in_order(rest.table.scan(EqualTo("agency_code", "B")).to_arrow().to_pylist()) == rest.after(
        docket, rows[12:]
    )
    assert {(file.spec_id, *file.partition._data) for file in rest.catalog.load().data_files.values()} == {
        (0,),
        (1, "B"),
        (1, None),
    }


@BOTH_WAYS
@ON_JAVA_TOO
def test_existing_deletes_are_applied_and_dropped_only_when_no_file_needs_them(rest, docket):
    rest.standard(files=2).delete("c0-02", "c0-05", "c1-05")
    left = [r for r in rest.before if r["comment_id"] not in ("c0-02", "c0-05", "c1-05")]
    rest.prepare(docket)
    rest.write()
    assert rest.rows() == rest.after(docket, left)
    state = rest.catalog.load()
    files = [file for listing in state.files.listings for file in listing.deletes.values()]
    deletes = [read_deletes(state.store, f) for f in files]
    assert len(deletes) == (4 if docket else 2)
    assert {path for named in deletes for path in named} <= state.data_files.keys()
    assert rest.sql("SELECT count(*) AS n FROM TABLE") == [{"n": 21}]


@BOTH_WAYS
def test_columns_of_any_other_type_are_carried_untouched(world, docket):
    extras = {
        "score": (pa.float32(), -0.5),
        "flag": (pa.bool_(), False),
        "price": (pa.decimal128(9, 2), decimal.Decimal("1.50")),
        "day": (pa.date32(), datetime.date(2024, 1, 2)),
        "seen": (pa.timestamp("us", "UTC"), datetime.datetime(2024, 1, 2, tzinfo=datetime.UTC)),
        "blob": (pa.binary(), b"\xff\x00"),
        "tags": (pa.list_(pa.string()), ["a", None]),
        "place": (pa.struct([("x", pa.int64())]), {"x": 1}),
    }
    schema = pa.schema([*SCHEMA, *((name, kind) for name, (kind, _) in extras.items())])
    rows = [r | {name: value if n % 2 else None for name, (_, value) in extras.items()} for n, r in enumerate(ROWS)]
    world.read_for(ROWS).create(rows, schema=schema)
    fill_audit_and_undo(world, docket, world.after(docket, rows))


def test_an_imported_file_without_field_ids_is_read_by_the_name_mapping(world):
    pq.write_table(pa.Table.from_pylist(ROWS, SCHEMA), world.root / "imported.parquet")
    world.read_for(ROWS).create().table.add_files([str(world.root / "imported.parquet")])
    fill_audit_and_undo(world, None, world.after(None, ROWS))


def test_a_very_long_value_is_not_hidden_by_the_new_files_bounds(world, monkeypatch):
    monkeypatch.setattr(sink, "ROW_GROUP_BYTES", 2000)
    long = ROWS[-1] | {"comment": "z" * 20_000}
    world.read_for(ROWS).create([*ROWS[:-1], long]).prepare()
    with faults.row_writer():
        world.write()
    assert world.table.scan(EqualTo("comment", long["comment"])).to_arrow().to_pylist() == [filled(long)]


@pytest.mark.parametrize("way", [nullcontext, faults.row_writer])
def test_rows_keep_their_order_and_the_table_its_settings(world, monkeypatch, way):
    monkeypatch.setattr(sink, "MOST_FILE_ROWS", 5)
    world.standard(files=1).prepare()
    before = world.table.metadata
    with way():
        world.write(build_only=True)
    world.delete("c0-06", "c0-10")
    world.write()

    paths = world.journal.batches()[0].last.new_files
    assert [i for p in paths for i in pq.read_table(p)["comment_id"].to_pylist()] == [r["comment_id"] for r in ROWS]
    assert world.rows() == [r for r in world.after() if r["comment_id"] not in ("c0-06", "c0-10")]
    after = world.table.metadata
    assert (after.schemas, after.properties, after.sort_orders) == (
        before.schemas,
        before.properties,
        before.sort_orders,
    )


def test_a_changed_budget_redoes_nothing(world):
    world.standard(files=5).prepare()
    with pytest.raises(Unfinished, match="4 batches are left"):
        world.write(max_batches=1)
    with pytest.raises(Unfinished):
        world.write(build_only=True, max_batches=1)
    world.write(batch_bytes=1 << 30)
    assert [len(batch.last.files) for batch in world.journal.batches().values()] == [1, 1, 3]
    assert [line.state for line in world.journal.lines()].count("built") == 3
    assert world.rows() == world.after()
