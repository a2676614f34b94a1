"""A writer that gets lineage or an equality delete wrong is refused before the commit, and is wrong in the audit."""

from contextlib import contextmanager
from unittest.mock import patch

import numpy as np
import pytest
from pyiceberg.manifest import ManifestWriter
from pyroaring import BitMap

from fill_assets.engine.verdict import CheckFailed
from fill_assets.iceberg import manifests
from fill_assets.iceberg.equality_deletes import EqualityDeletes
from fill_assets.iceberg.lineage import INHERITED, Lineage
from fill_assets.iceberg.manifest_list import with_row_ids
from tests.support import faults, other_writer, readers
from tests.support.other_writer import LAST_UPDATED

pytestmark = pytest.mark.system


def with_lineage(wrong):
    honest = Lineage.with_changes_at
    return patch.object(Lineage, "with_changes_at", lambda old, changed: wrong(old, honest(old, changed)))


def new_row_ids():
    return with_lineage(lambda old, new: Lineage(np.full_like(new.row_ids, INHERITED), new.last_updated))


def exchanged_row_ids():
    return with_lineage(lambda old, new: Lineage(new.row_ids[::-1].copy(), new.last_updated))


def changed_rows_keep_their_number():
    return with_lineage(lambda old, new: old)


def carried_rows_take_a_new_number():
    return with_lineage(lambda old, new: Lineage(new.row_ids, np.full_like(new.last_updated, INHERITED)))


def new_files_keep_the_old_number():
    honest = ManifestWriter.add

    def add(writer, entry):
        entry.sequence_number = 1
        return honest(writer, entry)

    return patch.object(ManifestWriter, "add", add)


def row_ids_are_given_twice():
    def from_zero(listed, first):
        return with_row_ids(listed, 0)[0], with_row_ids(listed, first)[1]

    return patch.object(manifests, "with_row_ids", from_zero)


def a_delete_is_missed():
    honest = EqualityDeletes.deleted
    return patch.object(EqualityDeletes, "deleted", lambda *arguments: honest(*arguments) - BitMap([3]))


def a_live_row_is_taken_for_deleted():
    honest = EqualityDeletes.deleted
    return patch.object(EqualityDeletes, "deleted", lambda *arguments: honest(*arguments) | BitMap([9]))


FAULTS = [
    (3, new_row_ids, "another _row_id", "rows with another _row_id"),
    (3, exchanged_row_ids, "another _row_id", "rows with another _row_id"),
    (3, changed_rows_keep_their_number, f"another {LAST_UPDATED}", f"rows with a wrong {LAST_UPDATED}"),
    (3, carried_rows_take_a_new_number, f"another {LAST_UPDATED}", f"rows with a wrong {LAST_UPDATED}"),
    (3, row_ids_are_given_twice, "misstates the first row id", "such as the first row id"),
    (2, new_files_keep_the_old_number, "misstates the sequence number", "such as the sequence number"),
    (3, new_files_keep_the_old_number, "misstates the sequence number", "such as the sequence number"),
    (2, a_delete_is_missed, "disagree on whether 1 row", "rows that no plan accounts for: 1"),
    (3, a_delete_is_missed, "disagree on whether 1 row", "rows that no plan accounts for: 1"),
    (2, a_live_row_is_taken_for_deleted, "disagree on whether 1 row", "rows lost or altered: 1"),
]
WAYS = pytest.mark.parametrize("mode", ["merge-on-read", "copy-on-write"])
"""Chunks are copied under the first. Under the second the file has a deleted row, so its rows are written."""


@contextmanager
def prepared_with(fault, world, version):
    """Yield the rows from before."""
    world.orders([(n,) for n in range(10)], properties={"format-version": str(version)})
    other_writer.delete_equal(world.table, [{"order_id": 3}], ["order_id"])
    with fault():
        world.prepare(key="order_id", set="note = 'n'", filter="order_id < 6")
        yield readers.duckdb_lineage(world.table)


def apart_from_last_updated(rows):
    return sorted(({name: row[name] for name in row if name != LAST_UPDATED} for row in rows), key=str)


@WAYS
@pytest.mark.parametrize(("version", "fault", "refusal", "finding"), FAULTS)
def test_it_is_refused_before_the_commit(rest, mode, version, fault, refusal, finding):
    with prepared_with(fault, rest, version) as before, pytest.raises(CheckFailed, match=refusal):
        rest.write(mode=mode)
    assert (rest.commits(), readers.duckdb_lineage(rest.table)) == ([], before)


@WAYS
@pytest.mark.parametrize(("version", "fault", "refusal", "finding"), FAULTS)
def test_it_is_wrong_in_the_audit_and_can_be_undone(rest, mode, version, fault, refusal, finding):
    with prepared_with(fault, rest, version) as before, faults.unverified():
        rest.write(mode=mode)
    [verdict] = rest.audit()
    assert (verdict.passed, verdict.conclusive) == (False, True)
    assert finding in str(verdict)
    rest.undo(0)
    assert apart_from_last_updated(readers.duckdb_lineage(rest.table)) == apart_from_last_updated(before)


@WAYS
@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("is_upserted", [False, True])
def test_a_lost_row_that_the_stream_has_since_deleted_does_not_come_back(rest, mode, version, is_upserted):
    with prepared_with(a_live_row_is_taken_for_deleted, rest, version), faults.unverified():
        rest.write(mode=mode)
    assert [verdict.passed for verdict in rest.audit()] == [False]
    stream = other_writer.upsert if is_upserted else other_writer.delete_equal
    stream(rest.table, [{"order_id": 9, "note": "own"}], ["order_id"])
    rest.undo(0)
    rows = sorted((row["order_id"], row["note"]) for row in readers.duckdb_lineage(rest.table))
    assert rows == [(n, None) for n in range(9) if n != 3] + [(9, "own")] * is_upserted
