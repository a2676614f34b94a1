"""A manifest entry is data too: each of its statements is true or absent."""

import math
import os
import struct
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from random import Random
from unittest.mock import patch
from uuid import UUID

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyiceberg import manifest
from pyiceberg.conversions import from_bytes
from pyiceberg.manifest import DataFile
from pyiceberg.table.sorting import NullOrder
from pyiceberg.transforms import BucketTransform, DayTransform, IdentityTransform, TruncateTransform, VoidTransform
from pyiceberg.typedef import Record

from fill_assets.engine.build import batch_builder, verify
from fill_assets.engine.commit import proposal
from fill_assets.engine.verdict import CheckFailed
from fill_assets.errors import Refused
from fill_assets.iceberg import manifests
from fill_assets.iceberg.column_bounds import may_hold_one_of
from fill_assets.iceberg.new_file import NewFile
from tests.support import faults, readers
from tests.support.any_type import KEY_TYPES, PRIMITIVES, random_value

MERGE_ON_READ = {"write.update.mode": "merge-on-read"}
SCORES = pa.schema({"order_id": pa.int64(), "country": pa.string(), "score": pa.float64(), "weight": pa.float64()})


def data_files(world):
    return [task.file for task in world.table.scan().plan_files()]


def fill(world, assignment, **flags):
    world.prepare(key="order_id", set=assignment, **flags)
    world.write(by_file=False)


def audits(world):
    return [verdict.passed if verdict.conclusive else str(verdict) for verdict in world.audit()]


def plain(values):
    """Cells in the form that pyiceberg gives to bounds."""
    values = values.combine_chunks() if isinstance(values, pa.ChunkedArray) else values
    if pa.types.is_temporal(values.type):
        values = values.view(pa.int32() if values.type.bit_width == 32 else pa.int64())
    return [cell.bytes if isinstance(cell, UUID) else cell for cell in values.to_pylist()]


def assert_true_of_its_values(file, schema):
    """Return the names of the columns that have bounds."""
    rows, bounded = pq.ParquetFile(file.file_path).read().flatten(), set()
    assert (file.record_count, file.file_size_in_bytes) == (rows.num_rows, os.path.getsize(file.file_path))
    for name in rows.column_names:
        field, cells = schema.find_field(name), plain(rows[name])
        key, numbers = field.field_id, [cell for cell in cells if cell is not None and cell == cell]
        nans = len(cells) - cells.count(None) - len(numbers)
        assert file.value_counts.get(key, len(cells)) == len(cells), name
        assert file.null_value_counts.get(key, cells.count(None)) == cells.count(None), name
        assert file.nan_value_counts.get(key, nans) == nans, name
        for bounds, end in ((file.lower_bounds, min), (file.upper_bounds, max)):
            if key in (bounds or {}):
                bound = from_bytes(field.field_type, bounds[key])
                assert end([bound, *numbers]) == bound, name
                assert key in file.null_value_counts, name
                assert key in file.nan_value_counts or not pa.types.is_floating(rows[name].type), name
                bounded.add(name)
    return bounded


@pytest.mark.seeded
@pytest.mark.parametrize("seed", range(int(os.environ.get("CASES", "3"))))
@pytest.mark.system
def test_every_new_entry_is_true_of_its_file_for_every_primitive_type(world, tmp_path, seed):
    """The pilot writes rows, the next fill encodes every column, and the last one copies them."""
    random, count = Random(seed), 16
    kinds = {f"x{n}": kind for n, kind in enumerate(PRIMITIVES)}

    def rows(nulls):
        cells = {n: pa.array([random_value(random, k, nulls) for _ in range(count)], k) for n, k in kinds.items()}
        return pa.table({"order_id": range(count), **cells})

    inner = pa.struct({"f": pa.float32(), "s": pa.string()})
    held = rows(0.6).append_column("inner", pa.array([random_value(random, inner) for _ in range(count)], inner))
    schema = held.schema.append(pa.field("channel", pa.string()))
    world.orders(schema=schema, properties=MERGE_ON_READ).add_file(held, row_group_size=random.randint(3, count))
    pq.write_table(rows(0.3), tmp_path / "values.parquet")
    [original], bounded = data_files(world), set()
    for flags in (
        {"set": "channel = 'pilot'", "where": ["order_id=1", "order_id=2"]},
        {"values": tmp_path / "values.parquet"},
        {"set": "channel = 'all'"},
    ):
        world.prepare(key="order_id", **flags)
        world.write(by_file=False)
        for file in set(data_files(world)) - {original}:
            bounded |= assert_true_of_its_values(file, world.table.schema())
    assert len(bounded & set(kinds)) >= len(kinds) - 1
    assert audits(world) == [True] * 3


def scores(world):
    rows = [(n, "DE", {0: math.nan, 1: 1.0}.get(n), math.nan if n == 2 else 2.0) for n in range(8)]
    world.orders(schema=SCORES).table.update_spec().add_identity("country").commit()
    world.append([dict(zip(SCORES.names, row, strict=True)) for row in rows])
    world.prepare(key="order_id", set="score = 5")
    return world


def test_a_delete_by_bounds_keeps_the_row_with_a_nan(world):
    scores(world).write()
    [file] = data_files(world)
    assert (dict(file.nan_value_counts), sorted(file.lower_bounds)) == ({3: 1}, [1, 2, 3])
    world.table.delete("score < 10")
    assert world.column("order_id") == [0]


def test_a_stored_build_with_bounds_and_no_nan_count_is_committed_without_them(world):
    honest = batch_builder.edit_file

    def as_format_2(sink, changes):
        edit, changed = honest(sink, changes)
        return replace(edit, outputs=[replace(file, nan_value_counts={}) for file in edit.outputs]), changed

    with patch.object(batch_builder, "edit_file", as_format_2):
        scores(world).write(build_only=True)
    world.write()
    assert [sorted(file.upper_bounds) for file in data_files(world)] == [[1, 2]]


def misstating(place, value):
    honest = NewFile.entry

    def entry(*arguments, **options):
        file = honest(*arguments, **options)
        file[place] = {**(file[place] or {}), **value} if isinstance(value, dict) else value
        return file

    return patch.object(NewFile, "entry", entry)


WRONG = {
    "partition value of country": (3, Record("FR")),
    "value count of country": (7, {2: 3}),
    "NULL count of country": (8, {2: 8}),
    "lower bound of order_id": (10, {1: struct.pack("<q", 1)}),
    "upper bound of score": (11, {3: struct.pack("<d", 4)}),
    "missing NaN count of weight": (11, {4: struct.pack("<d", 2)}),
}


@pytest.mark.parametrize("claim", WRONG)
def test_a_false_entry_is_refused_or_else_found_by_the_audit(world, claim):
    snapshot = scores(world).snapshot_id
    with misstating(*WRONG[claim]):
        with pytest.raises(CheckFailed, match=claim):
            world.write()
        assert world.snapshot_id == snapshot
        with patch.object(proposal, "Verdict"):
            world.write(clear_failure=True)
    [verdict] = world.audit()
    assert (verdict.passed, verdict.conclusive, claim in verdict.found) == (False, True, True)


@pytest.mark.parametrize("writer", ["chunk_copier", "fragment"])
def test_a_false_nan_count_is_refused_or_else_found_by_the_audit(world, writer):
    scores(world)
    with (
        patch(f"fill_assets.engine.build.{writer}.count_nans", return_value={3: 0}),
        faults.row_writer() if writer == "fragment" else nullcontext(),
    ):
        with pytest.raises(CheckFailed, match="NaN"):
            world.write()
        with patch.object(verify, "Verdict"):
            world.write(clear_failure=True)
    assert "NaN count of score" in world.audit()[0].found


def test_a_false_summary_of_partitions_is_refused(world):
    scores(world)
    wrong = [manifest.PartitionFieldSummary(False, False, b"FR", b"FR")]
    with (
        patch.object(manifest, "construct_partition_summaries", return_value=wrong),
        pytest.raises(CheckFailed, match="range of country"),
    ):
        world.write()


def test_a_neighbours_entry_that_is_rewritten_wrongly_is_refused(world):
    world.orders().table.update_spec().add_identity("country").commit()
    world.append([{"order_id": 1, "country": "DE"}, {"order_id": 2, "country": "FR"}])
    honest = manifest.ManifestWriter.existing

    def renumbered(writer, entry):
        return honest(writer, manifest.ManifestEntry(entry.status, entry.snapshot_id, 9, 9, entry.data_file))

    with patch.object(manifest.ManifestWriter, "existing", renumbered), pytest.raises(CheckFailed, match="has changed"):
        fill(world, "channel = 'new'", where="country=DE")


def with_bounds(lower, upper):
    honest = DataFile.from_args
    return patch.object(
        DataFile, "from_args", lambda **fields: honest(**fields, lower_bounds=lower, upper_bounds=upper)
    )


def test_bounds_of_eight_bytes_on_an_int(world):
    rows = pa.table({"order_id": pa.array([1, 2], pa.int32()), "channel": pa.nulls(2, pa.string())})
    with with_bounds({1: struct.pack("<q", 1)}, {1: struct.pack("<q", 2)}):
        world.orders(schema=rows.schema).add_file(rows)
    fill(world, "channel = 'new'", where="order_id=2")
    assert (world.column("channel"), world.table.scan("order_id = 2").to_arrow().num_rows) == ([None, "new"], 1)


@pytest.mark.parametrize("later", [False, True])
@pytest.mark.parametrize("transform", [IdentityTransform(), BucketTransform(4)], ids=str)
def test_a_scope_on_a_uuid_partition(world, transform, later):
    tenants = [UUID(int=1), UUID(int=2**128 - 1)]
    world.orders(schema=pa.schema({"order_id": pa.int64(), "tenant": pa.uuid(), "channel": pa.string()}))

    def add(number, tenant, *partition):
        world.add_file(pa.table({"order_id": [number], "tenant": pa.array([tenant.bytes], pa.uuid())}), partition)

    if later:
        add(9, tenants[1])
    world.table.update_spec().add_field("tenant", transform, "part").commit()
    for number, tenant in enumerate(tenants):
        add(number, tenant, transform.transform(world.table.schema().find_type("tenant"))(tenant.bytes))
    fill(world, "channel = 'new'", where=f"tenant={tenants[1]}")
    assert (world.column("channel"), audits(world)) == ([None, "new", "new"] if later else [None, "new"], [True])


@pytest.mark.system
def test_pruning_never_drops_a_row_and_does_drop_files(world):
    kinds = {f"x{n}": kind for n, kind in enumerate(KEY_TYPES)}
    world.orders(schema=pa.schema({"order_id": pa.int64(), **kinds, "channel": pa.string()}))
    for transform in (IdentityTransform(), BucketTransform(64), TruncateTransform(2), DayTransform()):
        fields = [f for f in world.table.schema().fields if f.name in kinds and transform.can_transform(f.field_type)]
        with world.table.update_spec() as update:
            for old in world.table.spec().fields:
                update.remove_field(old.name)
            for field in fields:
                update.add_field(field.name, transform, f"{field.name}_{type(transform).__name__}")
        for pick in (0, -1):
            rows = pa.table({"order_id": [pick], **{n: pa.array([PRIMITIVES[k][pick]], k) for n, k in kinds.items()}})
            world.add_file(rows, [transform.transform(f.field_type)(*plain(rows[f.name])) for f in fields])
    for step in ("with partitions alone", "with our bounds too"):
        state = world.catalog.load()
        stored = {file: pq.ParquetFile(path).read() for path, file in state.data_files.items()}
        for name in kinds:
            wanted = next(iter(stored.values()))[name].combine_chunks()
            kept = set(filter(may_hold_one_of(state, state.schema.find_field(name), wanted), stored))
            assert {f for f, rows in stored.items() if plain(rows[name]) == plain(wanted)} <= kept, (step, name)
            assert len(kept) < len(stored), (step, name)
        if not world.commits():
            world.prepare(set="channel = 'new'")
            with faults.row_writer():
                world.write(by_file=False)
    assert audits(world) == [True]


def references(world):
    """As DuckDB reads the delete manifests: for each live delete file, the data file that it refers to."""
    paths = [m.manifest_path for m in world.table.current_snapshot().manifests(world.table.io) if m.content == 1]
    query = "SELECT data_file.file_path, data_file.referenced_data_file FROM read_avro(?) WHERE status < 2"
    return dict(pair for path in paths for pair in readers.duckdb().execute(query, [path]).fetchall())


def test_each_delete_file_refers_to_its_data_file_even_after_its_manifest_is_rewritten(world):
    world.orders(*([(10 * file + n, f"c{file}") for n in range(10)] for file in range(3)), properties=MERGE_ON_READ)
    fill(world, "channel = CASE WHEN order_id % 10 = 0 THEN 'few' END")
    first = references(world)
    assert list(first.values()) == [pq.read_table(path)["file_path"][0].as_py() for path in first]
    fill(world, "channel = 'all'", where="country=c0")
    assert (len(first), len(first.items() & references(world).items()), audits(world)) == (3, 2, [True, True])


def test_the_codec_lz4_is_not_written_as_lz4_raw(world):
    world.orders(properties={"write.parquet.compression-codec": "lz4"}).add_file(pa.table({"order_id": [1]}))
    fill(world, "channel = 'new'")
    [file] = data_files(world)
    assert pq.read_metadata(file.file_path).row_group(0).column(1).compression == "SNAPPY"


@pytest.mark.parametrize(("column", "kept"), [("channel", 1), ("note", None)])
def test_a_sort_order_is_kept_while_it_is_true(world, column, kept):
    with world.orders().table.update_sort_order() as order:
        order.asc("note", IdentityTransform(), NullOrder.NULLS_LAST)
    honest = DataFile.from_args
    with patch.object(DataFile, "from_args", lambda **fields: honest(**fields, sort_order_id=1)):
        world.add_file(pa.table({"order_id": [1, 2]}))
    fill(world, f"{column} = (9 - order_id)::VARCHAR")
    assert [file.sort_order_id for file in data_files(world)] == [kept]


@pytest.mark.parametrize(
    ("country", "folder"),
    [("DE", "country=DE"), ("../../a b%", "country=..%2F..%2Fa+b%25"), (None, "country=null"), ("é" * 99, "")],
    ids=["plain", "odd", "null", "too long"],
)
def test_new_files_are_in_their_partitions_folder_where_sweep_finds_them(world, country, folder):
    world.orders(properties=MERGE_ON_READ).table.update_spec().add_identity("country").commit()
    world.add_file(pa.table({"order_id": range(10), "country": pa.array([country] * 10, pa.string())}), [country])
    before = world.stored()
    fill(world, "channel = 'few'", where="order_id=1")
    world.prepare(key="order_id", set="channel = 'all'")
    world.write(build_only=True)
    new = [Path(path) for path in world.stored() - before if path.endswith(".parquet")]
    assert [path.parent for path in new] == [Path(world.table.location(), "data", folder)] * 3
    assert [row["channel"] for row in readers.duckdb_rows(world.table)].count("few") == 1
    assert len(world.elsewhere(with_fill=False).sweep()) == 1


def test_a_void_partition_field_on_the_fill_column(world):
    world.orders().table.update_spec().add_field("channel", VoidTransform(), "gone").commit()
    world.add_file(pa.table({"order_id": [1]}), [None])
    fill(world, "channel = 'new'")
    assert (world.column("channel"), audits(world)) == (["new"], [True])


def test_a_file_that_is_listed_twice_passes_no_check(world):
    world.orders([(1, "DE")]).prepare(key="order_id", set="channel = 'web'")
    pieces = manifests._pieces
    with patch.object(manifests, "_pieces", lambda *arguments: pieces(*arguments) * 2):
        with pytest.raises(CheckFailed, match="listed twice"):
            world.write()
        world.prepare(key="order_id", set="channel = 'shop'")
        with faults.with_wrong_manifests(proposal.write_snapshot), pytest.raises(Refused, match="listed twice"):
            world.write()
    assert (world.column("order_id"), audits(world)) == ([1, 1], [False])


@pytest.mark.parametrize("most", [1, 8], ids=["split", "merged"])
@pytest.mark.system
def test_manifests_that_are_split_or_merged_keep_every_row_and_every_delete(world, monkeypatch, most):
    monkeypatch.setattr(manifests, "FEWEST_ENTRIES", most)
    world.orders(*([(n, "DE") for n in range(start, start + 10)] for start in (0, 10, 20)), properties=MERGE_ON_READ)
    world.delete(1, 11, 21, key="order_id")
    left = [n for n in range(30) if n % 10 != 1]
    world.prepare(key="order_id", set="channel = 'web'", filter="order_id % 10 = 0 OR order_id > 20")
    world.write()
    filled = ["web" if n % 10 == 0 or n > 20 else None for n in left]
    assert (world.column("order_id"), world.column("channel"), audits(world)) == (left, filled, [True] * 3)
    for number in range(3):
        world.undo(number)
    assert (world.column("order_id"), set(world.column("channel"))) == (left, {None})
