"""A blanked value is left in no live file and no view, and `forget` leaves none unmentioned."""

import io
from unittest.mock import patch

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyiceberg.io.pyarrow import _dataframe_to_data_files

from fill_assets import FillError, FillWarning, backfill
from fill_assets.engine.build import batch_builder
from fill_assets.errors import Outage
from tests.support import other_writer

SECRET = "ann@x.org"
"""Short enough to be a whole bound, and the least value of its file."""
PEOPLE = pa.schema({"id": pa.int64(), "email": pa.string(), "city": pa.string()})
ROWS = [(1, SECRET, "Ulm"), *((n, f"z{n}@x.org", "Ulm") for n in range(2, 10))]
ERASE = {"set": "email = NULL", "overwrite": "email", "where": {"id": 1}}


def fill(world, **arguments):
    return backfill(world.table, workdir=world.work.root, batch_bytes=1, **{"key": "id", **arguments})


def live_holders(world):
    """The current snapshot's manifests and files that hold the secret anywhere, in a deleted row or entry too."""
    table, found = world.table, []

    def content(path):
        with table.io.new_input(path).open() as stream:
            return io.BytesIO(stream.read())

    for manifest in table.current_snapshot().manifests(table.io):
        files = [entry.data_file for entry in manifest.fetch_manifest_entry(table.io, discard_deleted=False)]
        if any(SECRET in str([dict(file.lower_bounds or {}), dict(file.upper_bounds or {})]) for file in files):
            found.append(manifest.manifest_path)
        for entry in manifest.fetch_manifest_entry(table.io):
            stored = content(entry.data_file.file_path)
            if SECRET.encode() in stored.getvalue() or SECRET in str(pq.read_table(stored).to_pylist()):
                found.append(entry.data_file.file_path)
    return found


def update(world, city):
    """As an engine that merges on read does it."""
    world.delete(1, key="id")
    world.append([{"id": 1, "email": SECRET, "city": city}])


def paths(world):
    return {task.file.file_path for task in world.table.scan().plan_files()}


def test_a_value_that_duckdb_once_updated_is_gone_and_can_be_put_back(lake):
    lake.orders(ROWS, schema=PEOPLE)
    lake.sql("UPDATE TABLE SET city = 'Bonn' WHERE id = 1")
    before = lake.sql("SELECT * FROM TABLE ORDER BY id")
    result = fill(lake, **ERASE)
    assert lake.sql("SELECT * FROM TABLE ORDER BY id") == [before[0] | {"email": None}, *before[1:]]
    assert live_holders(lake) == []
    assert result.audit().findings == ["1 row changed as planned, and no other"]
    assert result.undo().rows_restored == 1
    assert lake.sql("SELECT * FROM TABLE ORDER BY id") == before


@pytest.mark.parametrize("key", ["id", ()], ids=["key", "no key"])
def test_every_file_that_hides_the_value_is_rewritten_and_no_other(world, key):
    world.orders([(20, "other@x.org"), (21, "other@x.org")], schema=PEOPLE).delete(20, key="id")
    unrelated = paths(world)
    world.append([dict(zip(PEOPLE.names, row, strict=True)) for row in ROWS])
    update(world, "Bonn")
    update(world, "Kiel")
    before = world.column("email")
    result = fill(world, key=key, **ERASE)
    assert (world.column("email"), live_holders(world)) == ([None, *before[1:]], [])
    assert (unrelated <= paths(world), [commit.rows_changed for commit in result.commits]) == (True, [1])
    result.audit()
    world.expire()
    result.undo()
    assert world.column("email") == before


def test_the_entry_of_a_file_that_another_writer_removed_goes_too(world):
    world.orders(schema=PEOPLE)
    with world.table.transaction() as change, change.update_snapshot().fast_append() as snapshot:
        for rows in (ROWS[:2], ROWS[2:]):
            cells = pa.table(list(zip(*rows, strict=True)), world.table.schema().as_arrow())
            for file in _dataframe_to_data_files(world.table.metadata, cells, world.table.io):
                snapshot.append_data_file(file)
    world.table.delete("id = 2")
    fill(world, **ERASE)
    assert (world.column("email")[:2], live_holders(world)) == ([None, "z3@x.org"], [])


def test_a_file_whose_planned_row_was_deleted_meanwhile_is_rewritten_all_the_same(world):
    world.orders(ROWS, schema=PEOPLE).prepare(key="id", set="email = NULL", overwrite="email", where="id=1")
    world.delete(1, key="id")
    world.write()
    assert (world.column("id"), live_holders(world)) == (list(range(2, 10)), [])


def test_a_table_that_asks_for_deletes_gets_none_unless_the_fill_is_told_so(world):
    world.orders(ROWS, schema=PEOPLE, properties={"write.update.mode": "merge-on-read"})
    fill(world, **ERASE).undo()
    assert other_writer.delete_files(world.table, world.table.current_snapshot()) == set()
    update(world, "Bonn")
    result = fill(world, mode="merge-on-read", **ERASE)
    assert other_writer.delete_files(world.table, world.table.current_snapshot())
    result.audit()
    assert (world.column("email")[0], result.undo().rows_restored, world.column("email")[0]) == (None, 1, SECRET)


@pytest.mark.system
def test_a_blanked_value_is_shown_only_by_diff_and_explain(world, cli):
    world.orders([(1, SECRET), (2, "bob@x.org")], schema=PEOPLE)
    work, sets = ("--workdir", world.work.root), ["email = NULL", "city = md5(email)"]
    forecast = backfill(world.table, set=sets, overwrite="email", where={"email": SECRET}, dry_run=True)
    assert (len(forecast.sample), SECRET in str(forecast.sample) + forecast._repr_html_()) == (2, False)
    code, output = cli("run", *work, "--key", "id", "--set", sets[0], "--set", sets[1], "--overwrite", "email")
    assert (code, "(hidden)" in output, SECRET in output) == (0, True, False), output
    assert cli("report", *work)[0] == 0
    views = [world.work.report, *filter(lambda path: path.is_file(), world.work.dagster_home.rglob("*"))]
    assert [path for path in views if SECRET.encode() in path.read_bytes()] == []
    assert (SECRET in cli("diff", *work)[1], SECRET in cli("explain", *work, "1")[1]) == (True, True)


def test_the_report_does_not_quote_a_blanked_value_from_the_scope(world, cli):
    fill(world.orders(ROWS, schema=PEOPLE), **ERASE | {"where": {"email": SECRET}})
    assert cli("report", "--workdir", world.work.root)[0] == 0
    page = world.work.report.read_text()
    assert (SECRET in page, "some rows, by email" in page) == (False, True)


def test_forget_names_the_fill_of_a_sibling_field_that_keeps_the_value(world):
    contact = pa.struct({"email": pa.string(), "city": pa.string()})
    schema = pa.schema({"id": pa.int64(), "contact": contact, "note": pa.string()})
    world.orders([(1, {"email": SECRET})], schema=schema)
    fill(world, set="note = 'a'", name="unrelated")
    sibling = fill(world, set="contact.city = 'Ulm'", name="sibling")
    with pytest.warns(FillWarning, match="The fill sibling keeps values of contact") as warned:
        fill(world, set="contact.email = NULL", overwrite="contact.email").forget()
    assert (sum("keeps values" in str(w.message) for w in warned), live_holders(world)) == (1, [])
    sibling.forget()
    assert [path for path in world.work.root.rglob("*.parquet") if SECRET in str(pq.read_table(path).to_pylist())] == []


def test_forget_names_a_fill_that_was_stopped_before_its_first_batch(world):
    world.orders(ROWS, schema=PEOPLE)
    world.prepare(key="id", set="email = 'a'", overwrite="email", name="stopped")
    with patch.object(batch_builder, "edit_file", side_effect=Outage("The store is down.")), pytest.raises(Outage):
        world.write()
    with pytest.warns(FillWarning, match="The fill stopped keeps values of email"):
        fill(world, set="email = 'b'", overwrite="email").forget()
    world.service().forget("stopped")
    assert [path for path in world.work.root.rglob("*.parquet") if SECRET in str(pq.read_table(path).to_pylist())] == []


def test_forget_drops_the_fills_preview_and_no_other(world, cli):
    world.orders(ROWS, schema=PEOPLE)
    for name in ("first", "second"):
        world.prepare(key="id", set=f"city = '{name}'", overwrite="city", name=name)
        world.preview(name, fill=name)
    assert cli("forget", "--workdir", world.work.root, "--fill", "first")[0] == 0
    assert set(world.table.refs()) == {"main", "second"}


def test_a_compaction_in_the_middle_of_an_erasure_leaves_no_hidden_value(world):
    world.orders(ROWS, schema=PEOPLE).delete(1, key="id")
    world.append([{"id": 10, "email": "z10@x.org"}])
    world.append([{"id": 1, "email": SECRET}])
    request = ERASE | {"where": {"id": [1, 10]}, "key": "id"}
    world.prepare(**request)
    world.compact([list(world.catalog.load().data_files)[1]])
    with pytest.raises(FillError, match="stale"):
        world.write()
    fill(world, **request)
    assert live_holders(world) == []


def test_null_for_a_column_that_is_not_overwritten_is_refused(world):
    world.orders(ROWS, schema=PEOPLE)
    with pytest.raises(FillError, match="city to NULL changes nothing"):
        fill(world, **ERASE | {"set": ["email = NULL", "city = NULL"]})


def test_forgetting_an_erasure_names_every_other_fill_of_the_table(world):
    world.orders(ROWS, schema=PEOPLE)
    fill(world, set="city = 'Bonn'", overwrite="city", where={"email": SECRET}, name="moved")
    with pytest.warns(FillWarning, match="The fill moved may keep the erased values"):
        fill(world, **ERASE).forget()


def with_the_secret_hidden(world, way):
    """Row 1 is in a file of its own with row 2, and another writer has taken the value out of sight."""
    table = world.orders(ROWS[:2], ROWS[2:], schema=PEOPLE).table
    if way == "scrubbed":
        other_writer.upsert(table, [{"id": 1, "city": "Ulm"}], ["id"])
    else:
        other_writer.delete_places(
            table, [at for at, row in other_writer.rows_by_place(table).items() if row["id"] == 1]
        )


def files_with_the_secret(world):
    entries = other_writer.live_entries(world.table, world.table.current_snapshot())
    return [entry.path for entry in entries if SECRET in str(pq.read_table(entry.path).to_pylist())]


@pytest.mark.system
@pytest.mark.filterwarnings("ignore:.*match no row")
@pytest.mark.parametrize("way", ["scrubbed", "deleted"])
@pytest.mark.parametrize("rows", [{"where": {"id": [1, 5]}}, {"values": pa.table({"id": [1, 5]})}], ids=str)
def test_a_value_that_only_a_deleted_row_holds_goes_with_the_others(world, way, rows):
    with_the_secret_hidden(world, way)
    assert len(files_with_the_secret(world)) == 1
    fill(world, set="email = NULL", overwrite="email", **rows).audit()
    assert files_with_the_secret(world) == []
    emails = {row["id"]: row["email"] for row in other_writer.rows_by_place(world.table).values()}
    assert (emails.get(1), emails[2], emails[5]) == (None, "z2@x.org", None)


@pytest.mark.system
@pytest.mark.parametrize("way", ["scrubbed", "deleted"])
def test_an_erasure_with_no_live_value_does_not_end_well_until_the_hidden_one_is_gone(world, way):
    with_the_secret_hidden(world, way)
    with pytest.raises(FillError, match=r"deleted rows in 1 data file still hold some.* compact"):
        fill(world, name="erase", **ERASE)
    other_writer.compact(world.table)
    assert files_with_the_secret(world) == []
    if way == "scrubbed":
        assert fill(world, name="erase", **ERASE).commits == []
