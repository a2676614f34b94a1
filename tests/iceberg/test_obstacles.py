"""Each table that is refused is told why, before any work, and the step that it is offered works."""

import json
import re
from dataclasses import replace
from pathlib import Path

import pyarrow as pa
import pytest
from pyiceberg.manifest import DataFileContent
from pyiceberg.table.snapshots import Operation

from fill_assets.errors import Refused
from tests.support import other_manifests, other_writer, readers
from tests.support.rest_catalog import as_json

V3 = {"format-version": "3"}
ROWS = [(1, "DE", "web"), (2, "FR", "app")]
VARIANTS = {"type": "list", "element-id": 11, "element": "variant", "element-required": False}
ZORDER = {"source-ids": [1, 2], "field-id": 1000, "name": "z", "transform": "zorder"}


def edit_metadata(world, change):
    """As an engine that knows more than pyiceberg would leave it."""
    metadata = as_json((table := world.table).metadata)
    change(metadata)
    Path(table.metadata_location.removeprefix("file://")).write_text(json.dumps(metadata))
    return metadata


def column(kind, name="doc", **more):
    return {"id": 10 if name == "doc" else 12, "name": name, "type": kind, "required": False} | more


def with_column(*arguments, **more):
    return lambda metadata: metadata["schemas"][0]["fields"].append(column(*arguments, **more))


def refusal(world, **flags):
    with pytest.raises(Refused) as refused:
        world.prepare(**{"key": "order_id", "set": "note = 'n'"} | flags)
    assert not (world.work.fill / "prepares").exists()
    return str(refused.value)


def filled(world, name="note", **flags):
    world.prepare(**{"key": "order_id", "set": f"{name} = 'n'"} | flags)
    world.write()
    return [row[name] for row in readers.duckdb_lineage(world.table)]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (with_column("variant"), "its column doc has the type variant,"),
        (
            with_column({"type": "struct", "fields": [column(VARIANTS, "parts")]}),
            "its column doc.parts.element has the type variant,",
        ),
        (with_column("geometry(srid:4326)"), "its column doc has the type geometry(srid:4326),"),
        (
            with_column("timestamp_ns", **{"initial-default": "2020-01-01T00:00:00.000000001"}),
            "its column doc has a default of the type timestamp_ns,",
        ),
        (
            lambda m: m["schemas"].insert(0, {"type": "struct", "schema-id": 7, "fields": [column("variant")]}),
            "its column doc has the type variant in an earlier schema,",
        ),
        (lambda m: m["partition-specs"][0]["fields"].append(ZORDER), "the transform zorder of several columns"),
        (lambda m: m.update({"format-version": 4}), "it is Iceberg format v4,"),
    ],
)
def test_what_pyiceberg_cannot_load_is_named(world, change, cause):
    edit_metadata(world.orders(), change)
    assert cause in refusal(world)


def test_a_variant_is_named_through_rest_too(rest):
    metadata = edit_metadata(rest.orders(properties=dict(V3)), with_column("variant"))
    rest.front.on_loads = [(200, {"metadata": metadata})]
    assert refusal(rest) == (
        "Cannot load default.orders: its column doc has the type variant, which pyiceberg does not support. "
        "Use an engine that supports that."
    )


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (with_column("geometry"), "its column doc has the type geometry"),
        (with_column(VARIANTS | {"element": "geography"}), "its column doc.element has the type geography"),
        (with_column(VARIANTS | {"element": "unknown"}), "its column doc has a list, a map or a struct of nothing but"),
        (lambda m: m["properties"].update({"encryption.key-id": "k"}), "it is encrypted (encryption.key-id)"),
        (
            lambda m: m["partition-specs"][0]["fields"].append(ZORDER | {"source-ids": [1]}),
            "partitioned by z, whose transform pyiceberg does not know",
        ),
    ],
)
def test_what_cannot_be_carried_is_named(rest, change, cause):
    edit_metadata(rest.orders(properties=dict(V3)), change)
    assert cause in refusal(rest)


def test_an_encrypted_file_is_named(world):
    [entry] = other_writer.live_entries(table := world.orders(ROWS).table, table.current_snapshot())
    encrypted = replace(entry, file=entry.file | {"key_metadata": b"wrapped"})
    other_manifests.commit(table, Operation.OVERWRITE, [encrypted], [entry])
    assert f"{entry.path} is encrypted" in refusal(world)


def test_format_v3_needs_a_rest_catalog(world):
    edit_metadata(world.orders(ROWS), lambda m: m.update({"format-version": 3, "next-row-id": 0}))
    assert "v3, which pyiceberg cannot commit through a SqlCatalog. Reach the table through a REST" in refusal(world)


@pytest.mark.parametrize("name", [other_writer.ROW_ID, other_writer.LAST_UPDATED])
def test_the_names_of_row_lineage_are_taken(rest, name):
    rest.orders(ROWS).table.update_schema().rename_column("channel", name).commit()
    other_writer.upgrade(rest.table)
    assert f"keeps the name {name} for row lineage" in refusal(rest)
    rest.table.update_schema().rename_column(name, "channel").commit()
    assert f"keeps the name {name} for row lineage" in refusal(rest, set=f"{name} = 1", add_columns=True)


@pytest.mark.system
def test_doctor_tells_the_format(rest, cli):
    rest.orders(ROWS, properties=dict(V3))
    assert "Iceberg v3, 2 rows" in cli("doctor")[1]


def test_a_partitions_source_can_be_filled_once_no_file_lies_in_its_spec(world):
    world.orders().table.update_spec().add_identity("note").commit()
    world.append([{"order_id": 1}, {"order_id": 2}])
    other_writer.delete_equal(world.table, [{"order_id": 2}], ["order_id"])
    assert "an engine's UPDATE. To fill it here, first drop the partition field note and then rewrite" in refusal(world)
    world.table.update_spec().remove_field("note").commit()
    assert re.search("older data files are still partitioned on note.* first rewrite every data file", refusal(world))
    other_writer.compact(world.table)
    assert filled(world) == ["n"]


def delete_with_the_whole_row(world, row, bounds=True):
    """As Flink does outside its upsert mode."""
    table, rows = world.table, pa.Table.from_pylist([row], world.table.schema().as_arrow())
    [(partition, _)] = other_writer._partitioned(table, rows)
    entry = other_writer._parquet_file(table, DataFileContent.EQUALITY_DELETES, partition, table.schema(), rows, bounds)
    other_manifests.commit(table, Operation.DELETE, [replace(entry, file=entry.file | {"equality_ids": [1]})])


ERASE = {"set": "channel = NULL", "overwrite": "channel"}


def test_no_value_is_erased_while_a_delete_file_stores_its_column(world):
    delete_with_the_whole_row(world.orders(ROWS), {"order_id": 2, "channel": "app"}, bounds=False)
    assert re.search("stores channel, so it may keep a value.* Compact default.orders", refusal(world, **ERASE))
    assert filled(world, "channel", overwrite="channel") == ["n"]
    other_writer.compact(world.table)
    other_writer.upsert(world.table, [{"order_id": 1, "channel": "shop"}], ["order_id"])
    assert filled(world, "channel", **ERASE) == [None]


def test_such_a_delete_file_is_also_refused_if_it_comes_after_the_build(world):
    world.orders(ROWS).prepare(key="order_id", **ERASE)
    world.write(build_only=True)
    delete_with_the_whole_row(world, {"order_id": 2, "channel": "app"})
    with pytest.raises(Refused, match="stores channel"):
        world.write()
    assert world.commits() == []


@pytest.mark.system
def test_sparks_steps_lift_the_refusals(java_lake):
    spark = java_lake.front.spark
    table = f"{spark.catalog}.{java_lake.orders(properties={'format-version': '1'}).name}"
    java_lake.table.update_spec().add_identity("note").commit()
    java_lake.append([{"order_id": 1, "channel": "web"}, {"order_id": 2, "channel": "app"}])
    [upgrade] = re.findall(r"ALTER TABLE .*\)", refusal(java_lake))
    spark.sql(upgrade.replace(java_lake.name, table))
    delete_with_the_whole_row(java_lake, {"order_id": 2, "channel": "app"})
    assert "stores channel" in refusal(java_lake, **ERASE)
    assert "drop the partition field note" in refusal(java_lake)
    java_lake.table.update_spec().remove_field("note").commit()
    options = "map('rewrite-all', 'true', 'remove-dangling-deletes', 'true')"
    spark.sql(f"CALL {spark.catalog}.system.rewrite_data_files(table => '{java_lake.name}', options => {options})")
    assert filled(java_lake) == ["n"]
    assert filled(java_lake, "channel", **ERASE) == [None]


@pytest.mark.system
def test_a_streams_key_is_not_filled_between_its_compaction_and_its_next_upsert(world):
    schema = pa.schema([pa.field("order_id", pa.int64()), pa.field("email", pa.string(), nullable=False)])
    table = world.orders([(1, "A@X")], schema=schema).table
    with table.update_schema() as change:
        change.set_identifier_fields("email")
    other_writer.upsert(table, [{"order_id": 1, "email": "A@X"}], ["email"])
    other_writer.compact(table)
    lower = {"set": "email = lower(email)", "overwrite": "email"}
    assert "email is an identifier field of default.orders, into which a stream" in refusal(world, **lower)
    other_writer.expire(table)
    assert filled(world, "email", **lower) == ["a@x"]
