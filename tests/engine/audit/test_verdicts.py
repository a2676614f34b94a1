"""No command reports a success, or a failure, that the table does not bear out."""

import os
from decimal import Decimal
from unittest.mock import patch

import duckdb
import pyarrow as pa
import pytest
from pyiceberg.io.pyarrow import PyArrowFile

from fill_assets.errors import Refused
from fill_assets.iceberg.catalog import Catalog
from tests.support import faults
from tests.support.world import TABLE


@pytest.mark.parametrize("expired", [False, True])
@pytest.mark.system
def test_every_command_says_that_a_fill_was_rolled_back(world, cli, expired):
    start = world.standard(files=1).snapshot_id
    world.prepare()
    world.write()
    world.roll_back(start)
    if expired:
        world.expire()
    for command in (["write"], ["undo", "--batch", 0, "--expected-snapshot", start], ["audit"], ["status"]):
        code, output = cli(*command, "--workdir", world.work.root)
        assert ("rolled back" in output, code) == (True, int(command != ["status"])), output
    assert " prepare " in output
    world.prepare()
    world.write()
    assert world.rows() == world.after()


def test_an_undo_that_was_rolled_back_can_be_made_again(world, cli):
    world.standard(files=1).prepare()
    world.write()
    written = world.snapshot_id
    world.undo(0)
    world.roll_back(written)
    assert "undo rolled back" in cli("status", "--workdir", world.work.root)[1]
    world.undo(0)
    assert world.rows() == world.before


@pytest.mark.system
def test_an_audit_that_cannot_read_does_not_condemn_the_batch(world, cli):
    world.standard(files=1).prepare()
    world.write()
    os.remove(world.journal.batches()[0].last.files[0])
    code, output = cli("audit", "--workdir", world.work.root)
    assert (code, "could not be" in output, "Undo" in output) == (1, True, False), output


def test_an_error_of_duckdbs_is_no_verdict_on_the_batch(world):
    world.standard(files=1).prepare()
    world.write()
    with patch("fill_assets.engine.duck_rows.scan", side_effect=duckdb.OutOfMemoryException("no room")):
        [verdict] = world.audit()
    assert (verdict.passed, verdict.conclusive, "Undo" in str(verdict)) == (False, False, False)


@pytest.mark.system
def test_an_audit_of_nothing_or_of_another_table_says_that_it_proved_nothing(world, cli):
    world.standard(files=1).prepare()
    code, output = cli("audit", "--workdir", world.work.root)
    assert (code, "proved nothing" in output) == (1, True), output
    world.write()
    world.owner.drop_table(TABLE)
    world.create(world.before)
    code, output = cli("audit", "--workdir", world.work.root)
    assert (code, "proved nothing" in output) == (1, True), output


def test_a_404_just_after_a_sound_commit_is_asked_again(world):
    world.standard(files=1).prepare()
    commit, open_file, missing = Catalog.commit, PyArrowFile.open, []

    def commit_then_lose_a_file(*arguments, **named):
        answer = commit(*arguments, **named)
        missing.append(FileNotFoundError())
        return answer

    def open_or_miss(file, *arguments, **options):
        if missing and file.location.endswith(".avro"):
            raise missing.pop()
        return open_file(file, *arguments, **options)

    with patch.object(Catalog, "commit", commit_then_lose_a_file), patch.object(PyArrowFile, "open", open_or_miss):
        world.write()
    assert (world.states(), missing) == (["verified"], [])


def test_committed_damage_beside_a_harmless_failure_is_cleared_only_when_named(world):
    world.standard(files=2).prepare("PILOT")
    with faults.sabotaged("drops-a-row"), pytest.raises(Refused):
        world.write()
    harmless = world.journal
    world.prepare()
    with faults.sabotaged("alters-an-untouched-column"), faults.unverified():
        faults.crashed(faults.crash_after_landing, world.write)
    with pytest.raises(Refused, match="committed and failed"):
        world.write()

    for _ in range(2):
        with pytest.raises(Refused, match="committed and failed"):
            world.write(clear_failure=True)
    assert (harmless.batches()[0].state, world.states()) == ("cleared", ["failed"])
    world.write(clear_failure=True, batch=0)
    assert world.states() == ["cleared", "verified"]


@pytest.mark.parametrize(
    ("kind", "held", "written"),
    [
        (pa.string(), "ORDER-00-ITEM-00", "ORDER-09-ITEM-05"),
        (pa.decimal128(38, 2), Decimal("-0.01"), Decimal("0.00")),
    ],
    ids=["text", "decimal"],
)
def test_an_audit_tells_apart_values_to_which_duckdb_gives_one_hash(world, kind, held, written):
    schema = pa.schema({"order_id": pa.int64(), "carried": kind, "channel": pa.string()})
    world.orders([(1, held)], schema=schema).prepare(key="order_id", set="channel = 'web'")
    with (
        patch.dict(faults.SABOTAGES, alters=lambda batch: faults._with_cell(batch, "carried", written)),
        faults.sabotaged("alters"),
        faults.unverified(),
    ):
        world.write()
    assert world.column("carried") == [written]
    assert [(verdict.passed, verdict.conclusive) for verdict in world.audit()] == [(False, True)]
