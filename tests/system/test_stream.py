"""A fill that a stream overtakes again and again, judged by what each attempt asks of the store."""

from collections import Counter

import pytest
from pyiceberg.manifest import DataFileContent

from fill_assets.request import RunOptions, request_and
from tests.support import readers
from tests.support.minio import behind
from tests.support.other_writer import live_entries, upsert

ID = ["order_id"]


@pytest.mark.parametrize("version", ["2", "3"])
def test_a_later_attempt_reads_only_what_the_stream_has_added(lake, version):
    lake.orders(
        *([(n,) for n in range(first, first + 20)] for first in (0, 20)), properties={"format-version": version}
    )
    own, attempts = {"note": "own"}, []

    def paths(content):
        return {e.path for e in live_entries(lake.table, lake.table.current_snapshot()) if e.content == content}

    def commit_after(keys):
        def commit(apply):
            attempts.append(Counter(f"s3:/{request.path}" for request in proxy.requests if request.method == "GET"))
            proxy.requests.clear()
            if keys:
                upsert(lake.table, [{"order_id": key} | own for key in keys], ID)
            return apply()

        return commit

    originals = paths(DataFileContent.DATA)
    upsert(lake.table, [{"order_id": key} | own for key in (0, 20)], ID)
    lake.front.on_commits = [*(commit_after([key, key + 20]) for key in range(1, 7)), commit_after([])]
    with behind(lake) as proxy:
        lake.service().run(*request_and(RunOptions, {"key": "order_id", "set": "note = 'n'"}))

    notes = {key: row["note"] for key, row in readers.duckdb_by_key(lake).items()}
    assert notes == {key: "own" if key % 20 < 7 else "n" for key in range(40)}
    deletes = paths(DataFileContent.EQUALITY_DELETES)
    read_deletes = [deletes & set(reads) for reads in attempts]
    assert ([len(read) for read in read_deletes], set().union(*read_deletes)) == ([1] * 7, deletes)
    # The second attempt shows that a stream is writing, and from then on the keys of the data files are kept.
    assert [originals & set(reads) for reads in attempts] == [originals] * 2 + [set()] * 5
