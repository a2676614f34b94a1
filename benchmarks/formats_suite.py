"""One new column on the same data files as a v2 table, as a v3 table and under equality deletes."""

import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import pyarrow as pa
from pyiceberg.table.snapshots import Operation

from benchmarks.dataset import NEW_COLUMN
from benchmarks.fill_suite import Suite
from benchmarks.measure import PRODUCT, module
from fill_assets.state.build import COPIED
from fill_assets.state.journal import Journal
from fill_assets.state.receipt import require_current
from fill_assets.state.workdir import WorkDir
from tests.support import etl, other_manifests, other_writer

RUN, MERGE = "column run", "DuckDB MERGE"
V2, V3, EQUALITY = ", v2", ", v3", ", equality deletes"
_TABLE = "default.formats"
_DELETE_FILES, _FEWEST_KEYS_A_FILE, _DELETED_SHARE = 200, 20, 0.02
_PATIENCE, _SHORTEST_LIMIT = 5, 60
"""MERGE is stopped once it has taken this many times as long as `run`, and this many seconds."""


def run(suite: Suite) -> None:
    _fill(suite, V2)
    for label in (V3, EQUALITY):
        seconds = _fill(suite, label)
        _merge(suite, label, max(_SHORTEST_LIMIT, _PATIENCE * seconds))


def _fill(suite: Suite, label: str) -> float:
    """Each run has a new work directory, so that all pay alike for its start."""
    with _case(suite, label) as case:
        work = WorkDir(case.scratch)
        command = [*PRODUCT, "run", "--workdir", work.root, "--table", _TABLE, "--key", "comment_id"]
        command += ["--from", suite.values]
        environment = {**suite.front.environment(), "SPICY_REGS_CATALOG_LOCK": "benchmark"}
        measured = suite.measure(RUN + label, command, environment, spill=work.fill / "work", output=case.folder)
        batches = Journal(work, require_current(work).receipt.prepare_id).batches().values()
        ways = [way for batch in batches for way in batch.last.ways.values()]
        print(f"-- chunks were copied in {ways.count(COPIED)} of {len(suite.files)} files", flush=True)
        case.require_filled()
    return measured.seconds


def _merge(suite: Suite, label: str, limit: float) -> None:
    with _case(suite, label) as case:
        command = [*module("merge_duckdb"), suite.front.url, _TABLE, suite.values, case.scratch]
        if not suite.measure(MERGE + label, command, spill=case.scratch, output=case.folder, limit=limit).was_stopped:
            case.require_filled()


class _Case:
    """A table of one kind over the shared files, and what DuckDB must read in it once it is filled."""

    def __init__(self, suite: Suite, label: str) -> None:
        self._suite = suite
        self.folder, self.scratch = suite.with_new_column(_TABLE), suite.root / "formats"
        self.scratch.mkdir()
        table = suite.front.catalog.load_table(_TABLE)
        if label == V3:
            other_writer.upgrade(table)
            other_manifests.commit(table, Operation.APPEND)  # The first commit gives every row its id.
        deleted = suite.dataset.scattered_keys(int(suite.dataset.rows * _DELETED_SHARE) if label == EQUALITY else 0)
        self._kept = "modify_date, _row_id" if label == V3 else "modify_date"
        self._expected = [
            self._digest(f"lake.{_TABLE}", self._kept, without=deleted),
            self._digest(f"'{suite.values}'", NEW_COLUMN, without=deleted),
        ]
        keys_a_file = max(_FEWEST_KEYS_A_FILE, -(-deleted.num_rows // _DELETE_FILES))
        for first in range(0, deleted.num_rows, keys_a_file):
            other_writer.delete_equal(table, deleted.slice(first, keys_a_file), ["comment_id"])

    def require_filled(self) -> None:
        """Each live key has its new value, one of its old ones and, on v3, its row id."""
        found = [self._digest(f"lake.{_TABLE}", columns) for columns in (self._kept, NEW_COLUMN)]
        if found != self._expected:
            sys.exit(f"The table is {found}, and should be {self._expected}.")
        print(f"-- all {found[0][0]:,} rows are right in {NEW_COLUMN}, {self._kept}", flush=True)

    def _digest(self, rows: str, columns: str, without: pa.Table | None = None) -> tuple[int, int]:
        with etl.connect(self._suite.front.url) as db:
            if without:
                db.register("deleted", without)
                rows += " ANTI JOIN deleted USING (comment_id)"
            [(count, digest)] = db.execute(f"SELECT count(*), sum(hash(comment_id, {columns})) FROM {rows}").fetchall()
        return count, digest


@contextmanager
def _case(suite: Suite, label: str) -> Iterator[_Case]:
    case = _Case(suite, label)
    os.sync()  # Or the first command would share the disk with the writing of the data files.
    yield case
    suite.front.catalog.drop_table(_TABLE)
    for folder in (case.folder, case.scratch):
        shutil.rmtree(folder)
