"""Catalogs that show only the newest snapshot."""

import pytest

from fill_assets.engine.commit.committer import delete_unreferenced
from fill_assets.errors import Refused
from tests.support.rest_catalog import TOKEN, error


@pytest.fixture(params=["gc.enabled=false", "snapshot-loading-mode: refs"])
def hidden(request, rest, configured, tmp_path):
    """The test's own client sees the whole history."""
    rest.work.root.rmdir()
    rest.front.like_nessie = request.param == "gc.enabled=false"
    mode = {} if rest.front.like_nessie else {"snapshot-loading-mode": "refs"}
    world = configured({"uri": rest.front.url, "token": TOKEN, **mode}, rest.owner)
    world.front, world.setting = rest.front, request.param
    return world.ready()


def append_twice(world):
    for number in (8, 9):
        world.append([{"order_id": number}])


def test_a_race_that_is_lost_to_two_commits_is_tried_again(hidden):
    hidden.front.on_commits = [lambda apply: (append_twice(hidden), apply())[1]]
    hidden.write()
    assert (hidden.states(), hidden.column("channel")) == (["verified"], ["web", "web", None, None])


def test_a_commit_is_held_against_the_parent_that_the_catalog_no_longer_shows(hidden):
    [verdicts] = hidden.write().values()
    assert [(verdict.name, verdict.passed) for verdict in verdicts] == [
        (name, True) for name in ("snapshot", "count", "digest")
    ]
    hidden.undo(0)
    assert (hidden.states(), hidden.column("channel")) == (["undone"], [None, None])


@pytest.mark.parametrize("answer", [None, error(504)], ids=["accepted", "unanswered"])
def test_a_commit_that_others_follow_at_once_is_confirmed(hidden, answer):
    def commit(apply):
        applied = apply()
        append_twice(hidden)
        return answer or applied

    hidden.front.on_commits = [commit]
    hidden.write()
    assert (hidden.states(), len(hidden.commits())) == (["verified"], 1)
    assert hidden.column("channel") == ["web", "web", None, None]


def test_an_unanswered_commit_that_left_no_trace_is_not_guessed_at(hidden):
    hidden.front.on_commits = [lambda apply: (append_twice(hidden), error(504))[1]]
    with pytest.raises(Refused, match="no longer shows"):
        hidden.write()
    assert hidden.states() == ["pending"]


def test_no_file_of_a_hidden_snapshot_is_deleted(hidden):
    hidden.write()
    filled, ours = hidden.snapshot_id, hidden.journal.batches()[0].last.new_files
    hidden.compact()
    with pytest.raises(Refused, match=f"With {hidden.setting},.*Nothing was deleted"):
        hidden.sweep(delete=True)
    assert delete_unreferenced(hidden.catalog, ours) == []
    assert hidden.table.scan(snapshot_id=filled).to_arrow()["channel"].to_pylist() == ["web", "web"]
