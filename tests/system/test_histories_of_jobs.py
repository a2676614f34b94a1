"""Random histories of a named fill and other writers. Each run must leave the table as a full run would.

HISTORIES=1000 runs that many.
"""

import os
import random
from collections import Counter
from contextlib import suppress

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from fill_assets.errors import Refused
from fill_assets.request import Mode, RunOptions, UndoOptions, request_and
from tests.support import other_writer
from tests.support.world import World

HISTORIES = int(os.environ.get("HISTORIES", "20"))
SEED = int(os.environ.get("SEED", "0"))
SCHEMA = pa.schema({"id": pa.int64(), "amount": pa.int64(), "half": pa.int64()})
AMOUNTS = range(10)
RUNS = 3


class History:
    """The job fills `half`, from an expression or a lookup. An odd amount's value is refused."""

    def __init__(self, root, seed):
        self.random, self.ids, self.events = random.Random(seed), iter(range(1000)), []
        pick = self.random.choice
        self.world = World(root).orders(schema=SCHEMA)
        self.overwrites, self.least = pick([False, True]), pick([0, 0, 3])
        self.amounts = pick([AMOUNTS, AMOUNTS[::2]])
        self.halves, self.source = {amount: amount / 2 for amount in AMOUNTS}, pick([None, root / "halves.parquet"])
        self.flags = {"name": "job", "key": "id", "set": "half = amount / 2", "mode": pick([None, *Mode])}
        if self.source:
            self.flags |= {"key": "amount", "set": None, "from": self.source, "accept_drift": True}
            self.save_source()
        self.flags |= {"overwrite": "half" if self.overwrites else None}
        self.flags |= {"filter": f"amount >= {self.least}" if self.least else None}
        self.world.append([{"id": next(self.ids), "amount": 4}, *self.new_rows(5)])
        self.was_undone = False

    def new_rows(self, count):
        pick = self.random.choice
        return [{"id": next(self.ids), "amount": pick(self.amounts), "half": pick([None, 2, 2])} for _ in range(count)]

    def rows(self):
        return sorted(self.world.table.scan().to_arrow().to_pylist(), key=lambda row: row["id"])

    def save_source(self):
        pq.write_table(pa.table({"amount": list(self.halves), "half": list(self.halves.values())}), self.source)

    def run(self):
        """Return how it went about it."""
        expected, refused = self.rows(), 0
        for row in expected:
            if row["amount"] >= self.least and (row["half"] is None or self.overwrites):
                half = self.halves[row["amount"]]
                refused += half % 1 > 0
                row["half"] = row["half"] if half % 1 else int(half)
        result = self.world.service().run(*request_and(RunOptions, self.flags | {"again": self.was_undone}))
        assert (self.rows(), result.cells_left) == (expected, refused)
        self.was_undone = False
        if not result.counts:
            return "idle"
        return "incremental" if result.counts["since"] and result.counts["rows_not_read"] else "full"

    def append(self):
        self.world.append(self.new_rows(2))

    def delete(self):
        table = self.world.table
        places = other_writer.rows_by_place(table)
        if len(places) > 1:
            other_writer.delete_places(
                table, [place := self.random.choice(sorted(places, key=lambda p: places[p]["id"]))]
            )
            return places[place]
        return None

    def update(self):
        if row := self.delete():
            self.world.append(
                [row | self.random.choice([{"amount": self.random.choice(self.amounts)}, {"half": None}])]
            )

    def compact(self, as_replace=False):
        paths = [task.file.file_path for task in self.world.table.scan().plan_files()]
        self.world.compact(self.random.sample(paths, self.random.randint(1, len(paths))), as_replace)

    def replace(self):
        self.compact(as_replace=True)

    def expire(self):
        self.world.expire()

    def roll_back(self):
        table = self.world.table
        ancestors = [table.current_snapshot()]
        while parent := table.snapshot_by_id(ancestors[-1].parent_snapshot_id):
            ancestors.append(parent)
        if ancestors[1:]:
            self.world.roll_back(self.random.choice(ancestors[1:4]).snapshot_id)

    def undo(self):
        self.was_undone = True
        with suppress(Refused):  # Its rows may be past finding, which other histories test.
            self.world.service().undo(UndoOptions(fill="job", skip_changed=True))

    def edit_source(self):
        if self.source:
            self.halves[self.random.choice(AMOUNTS)] += 1
            self.save_source()

    def play(self):
        events = [self.append, self.update, self.replace, self.roll_back] * 2
        events += [self.delete, self.compact, self.expire, self.undo, self.edit_source]
        if self.random.random() < 0.3:  # So that a rollback can revive a row that no run has seen.
            self.delete()
        yield self.run()
        for _ in range(RUNS - 1):
            for event in self.random.choices(events, k=self.random.randint(0, 3)):
                self.events.append(event.__name__)
                event()
            self.events.append("run")
            yield self.run()


@pytest.mark.seeded
def test_a_job_that_is_run_again_equals_a_full_run(tmp_path):
    ways = Counter()
    for seed in range(SEED, SEED + HISTORIES):
        history = History(tmp_path / str(seed), seed)
        try:
            ways.update(history.play())
        except Exception as error:
            error.add_note(f"SEED={seed}: {history.flags}, {history.events}")
            raise
    print(dict(ways))
    assert min(ways["incremental"], ways["idle"]) >= HISTORIES // 10
