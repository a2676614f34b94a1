"""An undo changes a row only if it can prove that row to be the batch's, and trusts the audit over the writer."""

from contextlib import contextmanager
from unittest.mock import patch

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from pyiceberg.manifest import DataFileContent

from fill_assets.errors import Refused
from fill_assets.iceberg.rows import StoredFile
from tests.support import faults

AGEING = pytest.mark.parametrize("since", [(), ("compact",), ("expire",), ("compact", "expire")], ids="+".join)


def age(world, since):
    for step in since:
        getattr(world, step)()


def delete_files(world):
    manifests = world.table.current_snapshot().manifests(world.table.io)
    entries = (entry for manifest in manifests for entry in manifest.fetch_manifest_entry(world.table.io))
    return [entry for entry in entries if entry.data_file.content != DataFileContent.DATA]


@AGEING
def test_another_writers_row_with_the_filled_value_is_not_taken_for_a_deleted_one(world, since):
    world.orders([(1, "de"), (2, "Germany")]).prepare(set="country = 'DE'", overwrite="country")
    world.write()
    world.delete(2, key="order_id")
    world.append([{"order_id": 99, "country": "DE"}])
    age(world, since)
    before = world.rows()

    with pytest.raises(Refused, match=r"position (0, )?1 of .*\.parquet\. .*--skip-changed"):
        world.undo(0)

    assert world.rows() == before
    world.undo(0, skip_changed=True)
    assert world.column("country") == ["DE" if len(since) == 2 else "de", "DE"]


@pytest.mark.parametrize("scope", [{}, {"where": "note=ours"}], ids=["all", "scoped"])
@AGEING
def test_a_row_of_the_same_key_that_held_the_value_keeps_it(world, since, scope):
    world.orders([(1, "DE", None, "ours"), (1, "DE", "a", "theirs")])
    world.prepare(key="order_id", set="channel = 'a'", **scope)
    world.write()
    world.delete("ours", key="note")
    age(world, since)
    with pytest.raises(Refused, match=r"other rows: 1\."):
        world.undo(0)
    assert world.column("channel") == ["a"]


@pytest.mark.parametrize("source", ["file", "expression"])
@pytest.mark.system
def test_skip_changed_restores_the_rows_with_a_unique_key_and_lists_the_others(world, cli, source, tmp_path):
    world.orders([(1, "DE"), (2, "DE"), (3, "DE")], [(4, "DE", None, "one"), (4, "DE", None, "two"), (5, "DE")])
    pq.write_table(pa.table({"order_id": range(6), "channel": ["web"] * 6}), values := tmp_path / "values.parquet")
    world.prepare(key="order_id", **({"values": values} if source == "file" else {"set": "channel = 'web'"}))
    world.write(by_file=False)
    world.delete(2, key="order_id")
    age(world, ("compact", "expire"))

    code, output = cli(
        "undo", "--workdir", world.work.root, "--batch", 0, "--expected-snapshot", world.snapshot_id, "--skip-changed"
    )

    [listing] = world.work.fill.glob("skipped-*.parquet")
    assert (code, "It took back 3 rows. It skipped 3 rows" in output, listing.name in output) == (0, True, True), output
    assert world.column("channel") == [None, None, "web", "web", None]
    assert sorted(pq.read_table(listing)["order_id"].to_pylist()) == [2, 4, 4]
    assert world.states() == ["undone"]


def test_rows_with_no_key_are_found_by_their_likeness_even_after_a_later_fill(world):
    world.orders([(1, "de"), (2, "Germany"), (3, "DE")]).prepare(set="country = 'DE'", overwrite="country")
    world.write()
    first = world.journal.prepare_id
    world.prepare(set="note = 'later'")
    world.write()
    world.compact()
    world.undo(0, first)
    assert (world.column("country"), world.column("note")) == (["de", "Germany", "DE"], ["later"] * 3)


def test_rows_that_the_fill_made_identical_are_refused_once_one_of_them_is_gone(world):
    world.orders([(1, "de")], [(1, "DE")]).prepare(set="country = 'DE'", overwrite="country")
    world.write()
    world.delete(1, key="order_id")
    world.append([{"order_id": 1, "country": "DE"}])
    with pytest.raises(Refused, match="cannot be told from other rows"):
        world.undo(0)


@pytest.mark.parametrize(
    ("flags", "warning"), [((), "has no key"), (("--key", "country"), "repeated"), (("--key", "order_id"), None)]
)
def test_a_prepare_with_no_unique_key_says_how_that_limits_undo(world, cli, flags, warning):
    world.orders([(1, "DE"), (2, "DE")])
    _, output = cli("prepare", "--workdir", world.work.root, "--set", "channel = 'web'", *flags)
    assert ("an undo cannot find" in output, (warning or "") in output) == (bool(warning), True), output


@contextmanager
def misreading():
    """A decoder's fault, which the writer and its checks share."""
    honest = StoredFile.rows

    def rows(*args, **kwargs):
        for read in honest(*args, **kwargs):
            if (index := read.batch.schema.get_field_index("note")) >= 0:
                altered = pc.replace_substring(read.batch["note"], "ß", "ss")
                read = read._replace(batch=read.batch.set_column(index, read.batch.schema.field(index), altered))
            yield read

    with patch.object(StoredFile, "rows", rows):
        yield


def damaged_unseen(world, **options):
    world.orders([(1, "DE", None, "Straße"), (2, "DE", "shop", "Maße"), *((n, "FR", "shop") for n in range(3, 9))])
    before = world.rows()
    world.prepare(key="order_id", set="channel = 'web'")
    with misreading(), faults.row_writer():
        world.write(**options)
    assert (world.states(), [verdict.passed for verdict in world.audit()]) == (["verified"], [False])
    return before


@pytest.mark.parametrize("mode", ["copy-on-write", "merge-on-read"])
def test_a_batch_that_only_the_audit_found_wrong_is_restored_whole_by_the_same_faulty_reader(world, mode):
    before = damaged_unseen(world, mode=mode)
    with misreading():
        world.undo(0)
    assert (world.rows(), world.states(), delete_files(world)) == (before, ["undone"], [])


def test_a_damaged_batch_whose_rows_moved_is_restored_only_by_a_reader_that_is_right(world):
    before = damaged_unseen(world)
    world.compact()
    with misreading(), pytest.raises(Refused, match="DuckDB reads"):
        world.undo(0)
    world.undo(0)
    assert world.rows() == before


def test_a_batch_that_the_audit_found_wrong_is_not_called_undone_once_its_snapshots_are_gone(world):
    damaged_unseen(world)
    world.expire()
    with pytest.raises(Refused, match="is damaged"):
        world.undo(0)


@pytest.mark.parametrize("damaged", [False, True])
def test_a_column_made_required_is_named_and_no_file_is_blamed(world, damaged):
    if damaged:
        damaged_unseen(world)
    else:
        world.orders([(1, "DE")]).prepare(key="order_id", set="channel = 'web'")
        world.write()
    world.table.update_schema(allow_incompatible_changes=True).update_column("channel", required=True).commit()
    with pytest.raises(Refused, match="channel has been made required"):
        world.undo(0)


@pytest.mark.parametrize(("mode", "deletes"), [(None, 0), ("merge-on-read", 1)])
def test_an_undo_follows_the_mode(world, mode, deletes):
    before = world.orders([(1, "DE"), *((n, "DE", "shop") for n in range(2, 20))]).rows()
    world.prepare(key="order_id", set="channel = 'web'")
    world.write()
    world.undo(0, mode=mode)
    assert (world.rows(), len(delete_files(world))) == (before, deletes)
