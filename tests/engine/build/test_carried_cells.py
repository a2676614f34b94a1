"""A cell that the fill only carries reads afterwards as it did before, in readers that are not the product's."""

import datetime as dt
import os
from random import Random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyiceberg.expressions import EqualTo
from pyiceberg.transforms import IdentityTransform
from pyiceberg.types import DoubleType, StringType

from fill_assets.errors import Refused
from fill_assets.examples.comments.sandbox import SCHEMA
from tests.support import readers
from tests.support.any_type import PRIMITIVES, random_type, random_value
from tests.support.comments import filled, standard_row
from tests.support.world import BOTH_WAYS

ROWS = [standard_row(0, number) for number in range(12)]


def with_columns(**columns):
    rows = pa.Table.from_pylist(ROWS, SCHEMA)
    for name, values in columns.items():
        rows = rows.append_column(name, values)
    return rows


def carried(world):
    return [
        {name: cell for name, cell in row.items() if name == "comment_id" or name not in SCHEMA.names}
        for row in sorted(readers.duckdb_rows(world.table), key=lambda row: row["comment_id"])
    ]


def fill_and_undo(world, *dockets):
    """Fill each scope in turn, then undo them, looking at the carried cells after every commit."""
    before, whole, prepares = carried(world), readers.duckdb_rows(world.table), []
    for docket in dockets:
        prepares.append(world.prepare(docket).prepare_id)
        world.write(by_file=False)
        assert carried(world) == before
    assert [str(verdict) for verdict in world.audit() if not verdict.passed] == []
    assert readers.duckdb_rows(world.table) != whole
    for prepare_id in reversed(prepares):
        world.undo(0, prepare_id)
        assert carried(world) == before
    assert readers.duckdb_rows(world.table) == whole


@pytest.mark.seeded
@pytest.mark.parametrize("seed", range(int(os.environ.get("CASES", "3"))))
@pytest.mark.system
def test_columns_of_every_type_survive_a_pilot_a_fill_and_their_undo(world, seed):
    random = Random(seed)
    kinds = [*PRIMITIVES, *(random_type(random) for _ in range(10))]
    rows = with_columns(
        **{f"x{n}": pa.array([random_value(random, kind) for _ in ROWS], kind) for n, kind in enumerate(kinds)}
    )
    world.read_for(ROWS).create(schema=rows.schema).add_file(rows, row_group_size=5)
    fill_and_undo(world, "PILOT", None)


@BOTH_WAYS
def test_a_null_list_of_structs_stays_null(world, docket):
    pages = pa.array([None, [], None, [{"n": 1}], [None], None] * 2, pa.list_(pa.struct([("n", pa.int32())])))
    rows = with_columns(pages=pages)
    world.read_for(ROWS).create(schema=rows.schema).add_file(rows)
    assert [row["pages"] for row in carried(world)][1:3] == ["[]", None]
    fill_and_undo(world, docket)


@BOTH_WAYS
@pytest.mark.parametrize("zone", [None, "UTC"])
def test_an_int96_date_past_2262_is_kept(world, docket, zone):
    rows = with_columns(valid_to=pa.array([dt.datetime(9999, 12, 31)] * 12, pa.timestamp("us", zone)))
    world.read_for(ROWS).create(schema=rows.schema).add_file(rows, use_deprecated_int96_timestamps=True)
    assert carried(world)[2]["valid_to"].startswith("9999-12-31")
    fill_and_undo(world, docket)


@BOTH_WAYS
def test_a_widened_float_a_grown_struct_and_a_name_of_duckdbs_pass_the_audit(world, docket):
    rows = with_columns(
        score=pa.array([0.1] * 12, pa.float32()),
        place=pa.array([{"x": 1}, None] * 6),
        file_row_number=pa.array([7] * 12),
    )
    world.read_for(ROWS).create(schema=rows.schema).add_file(rows)
    with world.table.update_schema() as update:
        update.update_column("score", DoubleType()).add_column(("place", "name"), StringType())
    world.prepare(docket)
    world.write()
    assert [str(verdict) for verdict in world.audit() if not verdict.passed] == []
    assert [row["place"] for row in world.table.scan().to_arrow().to_pylist()].count(None) == 6


def test_a_value_that_cannot_be_carried_refuses_the_batch(world):
    rows = with_columns(seen=pa.array([1] * 12, pa.timestamp("ns")))
    pq.write_table(rows, world.root / "imported.parquet")
    world.read_for(ROWS).create(schema=with_columns(seen=pa.nulls(12, pa.timestamp("us"))).schema)
    with world.table.transaction() as change:
        change.set_properties({"schema.name-mapping.default": world.table.schema().name_mapping.model_dump_json()})
    snapshot = world.register(world.root / "imported.parquet").snapshot_id
    world.prepare("PILOT")
    with pytest.raises(Refused, match="seen"):
        world.write()
    assert world.snapshot_id == snapshot


@BOTH_WAYS
def test_iceberg_rust_reads_our_data_files_and_deletes(world, docket):
    world.standard(files=2, location=f"file://{world.root}/table").prepare(docket)
    world.write(build_only=True)
    world.delete("c0-07")
    world.write()
    assert readers.rust_rows(world.table) == [row for row in world.after(docket) if row["comment_id"] != "c0-07"]


def test_our_deletes_carry_no_bounds_which_duckdb_1_4_would_prune_them_by(world):
    world.standard(files=1).prepare("PILOT")
    world.write()
    task = next(task for task in world.table.scan().plan_files() if task.delete_files)
    assert [(file.lower_bounds or None, file.null_value_counts or None) for file in task.delete_files] == [(None, None)]


@BOTH_WAYS
def test_a_bound_that_would_round_up_to_a_surrogate(world, docket):
    rows = [row | {"category": "z" * 15 + "\ud7ff and more"} for row in ROWS]
    world.read_for(ROWS).create().add_file(pa.Table.from_pylist(rows, SCHEMA)).prepare(docket)
    world.write()
    assert world.table.scan(EqualTo("category", rows[0]["category"])).to_arrow().num_rows == 12


def test_a_codec_in_capitals(world):
    with world.standard(files=1).table.transaction() as change:
        change.set_properties({"write.parquet.compression-codec": "UNCOMPRESSED"})
    world.prepare()
    world.write()
    assert world.rows() == world.after()


def test_an_old_partition_spec_whose_source_column_was_dropped(world):
    world.read_for(ROWS).create(schema=SCHEMA.append(pa.field("shard", pa.string())))
    world.table.update_spec().add_field("shard", IdentityTransform()).commit()
    world.append([row | {"shard": "a"} for row in ROWS])
    world.table.update_spec().remove_field("shard").commit()
    world.table.update_schema().delete_column("shard").commit()
    world.prepare()
    world.write()
    [file] = world.catalog.load().data_files.values()
    assert (pq.ParquetFile(file.file_path).read().to_pylist(), file.partition[0]) == (list(map(filled, ROWS)), "a")
