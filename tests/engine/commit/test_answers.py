"""R2's documented answers to a commit."""

import time
from unittest.mock import patch

import pytest
from pyiceberg.catalog.rest import RestCatalog

from fill_assets.errors import Refused
from tests.support import faults
from tests.support.comments import in_order, row
from tests.support.java import ON_JAVA_TOO
from tests.support.rest_catalog import error


@pytest.fixture
def prepared(rest):
    rest.standard(files=1).prepare()
    return rest


def test_a_429_is_waited_out_for_as_long_as_it_asks(prepared):
    prepared.front.on_commits = [lambda apply: (*error(429), {"Retry-After": "60"})]
    with patch.object(time, "sleep") as sleep:
        prepared.write()
    sleep.assert_any_call(60)
    assert prepared.rows() == prepared.after()


def test_a_400_concurrent_update_is_a_lost_race(prepared):
    def lose(apply):
        prepared.append([row("new")])
        return error(400, "lost", "ConcurrentUpdateError")

    prepared.front.on_commits = [lose]
    prepared.write()
    assert prepared.rows() == in_order([*prepared.after(), row("new")])


@pytest.mark.parametrize("status", [400, 404, 413, 422])
def test_a_rejection_names_its_cause_and_leaves_the_batch_built(prepared, status):
    prepared.front.on_commits = [lambda apply: error(status, "the catalog's own words")] * 9
    with pytest.raises(Refused, match=f"HTTP {status}.*own words"):
        prepared.write()
    assert (prepared.states(), len(prepared.front.on_commits)) == (["built"], 8)


def test_a_fault_of_our_own_is_named_and_the_batch_can_still_land(prepared):
    with (
        patch.object(RestCatalog, "commit_table", side_effect=KeyError("ours")),
        pytest.raises(Refused, match="KeyError"),
    ):
        prepared.write()
    prepared.write()
    assert prepared.rows() == prepared.after()


@ON_JAVA_TOO
def test_a_pending_snapshot_is_not_refused_for_its_age(prepared):
    faults.crashed(faults.crash_before_sending, prepared.write)
    journal = prepared.journal
    stamp = journal.batches()[0].last.attempt.snapshot["timestamp-ms"]
    journal.path.write_text(journal.path.read_text().replace(f":{stamp}", f":{stamp - 3_600_000}"))
    prepared.write()
    assert (prepared.states(), len(prepared.commits()), prepared.rows()) == (["verified"], 1, prepared.after())


@ON_JAVA_TOO
def test_a_pending_batch_whose_file_has_changed_is_shut_out_and_built_again(prepared):
    delayed = []
    prepared.front.on_commits = [lambda apply: (delayed.append(apply), error(504))[1]] * 3
    with pytest.raises(Exception, match="may yet land"):
        prepared.write()
    faults.flip(prepared.journal.batches()[0].last.new_files[0].removeprefix("file:"))
    with pytest.raises(Refused, match="has changed"):
        prepared.write()
    assert (delayed[0]()[0], prepared.rows()) == (409, prepared.before)
    prepared.write(clear_failure=True)
    assert prepared.rows() == prepared.after()


@ON_JAVA_TOO
def test_a_400_for_a_stale_sequence_number_is_a_lost_race(prepared, on_java):
    answers = []

    def lose_to_a_branch(apply):
        table = prepared.table
        table.append(table.scan().to_arrow(), branch="theirs")
        answers.append(apply())
        in_javas_words = error(400, "Cannot add snapshot with sequence number 2 older than last sequence number 2")
        return answers[0] if on_java else in_javas_words

    prepared.table.manage_snapshots().create_branch(prepared.snapshot_id, "theirs").commit()
    prepared.front.on_commits = [lose_to_a_branch]
    prepared.write()
    assert (answers[0][0] in (400, 409), prepared.rows(), len(prepared.commits())) == (True, prepared.after(), 1)
