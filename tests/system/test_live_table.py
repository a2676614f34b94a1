"""A fill beside a writer that appends every second and a compactor of its small files, each on a thread."""

import itertools
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from unittest.mock import patch

import pyarrow as pa
import pytest
from pyiceberg.exceptions import CommitFailedException, ValidationException

from fill_assets import backfill
from fill_assets.engine.commit.batch_writer import BatchWriter
from tests.support import readers

SCHEMA = pa.schema({"id": pa.int64(), "price": pa.int64(), "cents": pa.int64()})
LARGE, SMALL = 2_000, 10
LOST_A_RACE = (CommitFailedException, ValidationException)


class Rivals:
    def __init__(self, world):
        self.world, self.rows, self.compactions = world, 0, 0
        self.stop = threading.Event()
        self.turn = threading.Lock()
        """They race the fill, and not each other. On a busy machine the compactor would lose every time."""

    def append(self, count=SMALL):
        self.world.append([{"id": n, "price": n + 1} for n in range(self.rows, self.rows + count)])
        self.rows += count

    def compact(self):
        files = (task.file for task in self.world.table.scan().plan_files())
        if len(small := [file.file_path for file in files if file.record_count < LARGE]) > 1:
            self.world.compact(small)
            self.compactions += 1

    def every(self, seconds, step):
        while not self.stop.wait(seconds):
            with self.turn, suppress(*LOST_A_RACE):
                step()


@pytest.mark.parametrize("column", ["cents", "price"], ids=["idempotent", "compounding"])
def test_a_fill_ends_right_beside_a_streaming_writer_and_a_compactor(world, column):
    rivals = Rivals(world.orders(schema=SCHEMA, properties={"commit.retry.num-retries": "0"}))
    for count in [LARGE] * 4 + [SMALL] * 3:
        rivals.append(count)
    at_the_start, commit, commits = rivals.rows, BatchWriter.commit, itertools.count()

    def first_after_a_compaction(*arguments):
        """A real fill takes longer than a compactor waits."""
        if next(commits) == 0:
            while not rivals.compactions:
                assert not compactor.done(), compactor.exception()
                time.sleep(0.05)
        commit(*arguments)

    request = {"set": {column: "price * 100"}, "overwrite": ["price"] * (column == "price"), "key": ["id"]}
    with ThreadPoolExecutor(2) as pool, patch.object(BatchWriter, "commit", first_after_a_compaction):
        writer, compactor = pool.submit(rivals.every, 1, rivals.append), pool.submit(rivals.every, 5.5, rivals.compact)
        try:
            result = backfill(world.table, workdir=world.work.root, **request)
        finally:
            rivals.stop.set()
    assert (writer.result(), compactor.result()) == (None, None)

    rows = world.table.scan().to_arrow().sort_by("id")
    assert rows["id"].to_pylist() == list(range(rivals.rows))
    filled = [value == (n + 1) * 100 for n, value in enumerate(rows[column].to_pylist())]
    as_written = [row == {"id": n, "price": n + 1, "cents": None} for n, row in enumerate(rows.to_pylist())]
    assert filled[:at_the_start] == [True] * at_the_start
    assert as_written == [not is_filled for is_filled in filled]
    assert sum(commit.rows_changed for commit in result.commits) == sum(filled)
    assert len({prepare_id for prepare_id, _, _ in world.commits()}) > 1
    assert {verdict.passed for verdict in world.audit()} == {True}
    assert readers.duckdb_rows(world.table) == readers.duckdb_spelling(rows)
