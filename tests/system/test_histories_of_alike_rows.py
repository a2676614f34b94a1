"""Random histories of tables with no key or with repeated keys, against a model that knows which row is which.

HISTORIES=250 runs that many of each table. A failure prints the steps that led to it.
"""

import os
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from random import Random

import pyarrow as pa
import pytest
from pyiceberg.types import StringType

from fill_assets import FillError, backfill
from fill_assets.errors import Refused
from fill_assets.request import Mode, ReconcileOptions
from fill_assets.state.journal import Journal
from fill_assets.state.outcome import BATCH_PROPERTY, PREPARE_PROPERTY
from tests.support import faults, other_writer, readers
from tests.support.identities import Model, Row

HISTORIES = int(os.environ.get("HISTORIES", "2"))
FIRST = int(os.environ.get("SEED", "0"))
STEPS = 12
SCHEMA = pa.schema({"k": pa.int64(), "part": pa.string(), "a": pa.string(), "x": pa.int64(), "note": pa.string()})
NOT_FOUND = "changed or deleted|skip-changed"
MODES = [None, Mode.COPY_ON_WRITE, Mode.MERGE_ON_READ, Mode.MERGE_ON_READ]


@dataclass(frozen=True)
class Request:
    expressions: dict
    overwrite: list
    values: Callable = field(repr=False)
    repeatable: bool = True


REQUESTS = [
    Request({"a": "'new'"}, [], lambda cells: {"a": "new"}),
    Request({"a": "'new'"}, ["a"], lambda cells: {"a": "new"}),
    Request({"a": "'newer'", "x": "1"}, ["a"], lambda cells: {"a": "newer", "x": 1}),
    *[Request({"x": "x * 100"}, ["x"], lambda cells: {"x": cells["x"] and cells["x"] * 100}, repeatable=False)] * 2,
    Request({"tier": "'silver'"}, ["tier"], lambda cells: {"tier": "silver"}),
    Request({"tier": "'silver'"}, [], lambda cells: {"tier": "silver"}),
]


@dataclass
class Fill:
    """One command, which is run again until it ends."""

    request: Request
    where: dict
    mode: Mode | None
    start: dict = field(repr=False)
    """The rows when it began."""
    changed: set = field(default_factory=set, repr=False)
    disturbed: bool = False
    """Its files, its schema or its batches have changed, so it may be unable to go on."""
    lost_a_row: bool = False
    """Another writer has deleted a row since it began, and may have written that row anew."""

    def changes(self, cells):
        if any(cells[name] != value for name, value in self.where.items()):
            return {}
        offered = {name: new for name, new in self.request.values(cells).items() if new not in (None, cells[name])}
        return {name: new for name, new in offered.items() if cells[name] is None or name in self.request.overwrite}


class History:
    """The model learns from the product only which batches landed, and of which file. Never what they did."""

    def __init__(self, world, key, seed):
        self.world, self.random, self.model = world.orders(schema=SCHEMA), Random(f"{key} {seed}"), Model(key)
        self.open, self.given_up, self.past, self.had_deletes = None, False, {}, False
        self.has_undone, self.modes, self.multiplied = False, {}, []
        for _ in range(2):
            self.append([self.drawn("pilot"), *(self.drawn("rest") for _ in range(4))])

    def run(self):
        ours = [self.fill] * 3 + [self.undo] * 3
        theirs = [self.insert_a_look_alike, self.replace_by_a_look_alike, self.delete, self.edit, self.compact] * 2
        self.fill()
        for _ in range(STEPS):
            self.random.choice([*ours, *theirs, self.compact, self.expire, self.add_a_default])()
        while self.open:
            self.fill(may_crash=False)
        assert [str(verdict) for verdict in self.world.audit() if verdict.conclusive and not verdict.passed] == []
        for _ in range(min(3, len(self.model.batches))):
            self.undo()
        expected = pa.Table.from_pylist([row.cells for row in self.model.rows], self.world.table.schema().as_arrow())
        assert readers.duckdb_rows(self.world.table) == readers.duckdb_spelling(expected)

    def fill(self, may_crash=True):
        choose, again, finished = self.random.choice, False, False
        if not self.open:
            names = self.world.table.schema().column_names
            request = choose([request for request in REQUESTS if set(request.expressions) <= set(names)])
            parts = sorted({row.cells["part"] for row in self.model.rows})
            where = choose([{}, {"part": choose(parts)}])
            self.open, again = Fill(request, where, choose(MODES), self.model.cells()), self.given_up
        fill, crash = self.open, choose([None, self.random.randrange(40)]) if may_crash else None
        print(f"{fill}, crashing at {crash}")
        try:
            with faults.at_boundary(crash, faults.crash):
                self.command(fill, again)
        except faults.Crash:
            print("  crashed")
        except FillError as refusal:
            print(message := str(refusal))
            would_add_up = any(other is not fill for other in self.multiplied) and "adds up" in message
            needs_a_key = fill.lost_a_row and "only a unique key" in message
            assert fill.disturbed or would_add_up or needs_a_key or (self.has_undone and "is partly undone" in message)
            assert not fill.request.repeatable or (self.has_no_row(fill.where) and "matches no row" in message)
            self.open, self.given_up = None, True
        else:
            self.open, finished = None, True
        self.catch_up(fill)
        if finished:
            self.require_complete(fill)

    def command(self, fill, again):
        backfill(
            self.world.table,
            set=fill.request.expressions,
            overwrite=fill.request.overwrite,
            key=self.model.key or (),
            where=fill.where,
            mode=fill.mode,
            batch_bytes=1,  # In a commit of several files, the model could not tell where equal rows went.
            accept_drift=True,
            workdir=self.world.work.root,
            **({"again": True} if again else {}),
        )

    def has_no_row(self, where):
        return not any(where.items() <= row.cells.items() for row in self.model.rows)

    def require_complete(self, fill):
        left = [row for row in self.model.rows if fill.changes(row.cells)]
        if not fill.request.repeatable:
            left = [row for row in left if row not in fill.changed and fill.start.get(row) == row.cells]
        assert left == []

    def catch_up(self, fill):
        table = self.world.table
        for snapshot in sorted(table.snapshots(), key=lambda snapshot: snapshot.sequence_number):
            if snapshot.snapshot_id in self.past:
                continue
            prepare_id, number = name = snapshot.summary[PREPARE_PROPERTY], int(snapshot.summary[BATCH_PROPERTY])
            files = Journal(self.world.work, prepare_id).batches()[number].last.files
            changes = {row: fill.changes(row.cells) for row in self.model.rows if row.place[0] in files}
            changes = {row: cells for row, cells in changes.items() if cells}
            print(f"  batch {name} changes {[(row.cells, cells) for row, cells in changes.items()]}")
            assert fill.request.repeatable or fill.changed.isdisjoint(changes), "changed twice"
            fill.changed |= changes.keys()
            if not fill.request.repeatable:
                self.multiplied.append(fill)
            prepared = self.past[int(prepare_id.partition("-")[0])]
            stored = other_writer.rows_by_place(table, snapshot_id=snapshot.snapshot_id)
            self.model.commit(name, changes, set(fill.request.expressions), prepared, stored)
            self.past[snapshot.snapshot_id] = self.model.cells()
            self.modes[name] = fill.mode
            self.require_mode(snapshot, fill.mode)

    def require_mode(self, snapshot, mode):
        table = self.world.table
        before = other_writer.delete_files(table, table.snapshot_by_id(snapshot.parent_snapshot_id))
        self.had_deletes |= bool(before)
        if mode == Mode.COPY_ON_WRITE or not (mode or self.had_deletes):
            assert other_writer.delete_files(table, snapshot) <= before

    def undo(self):
        if not self.model.batches:
            return
        prepare_id, number = name = self.random.choice(list(self.model.batches))
        skip, mode, at = self.random.random() < 0.4, self.random.choice(MODES), self.world.snapshot_id
        proven, rows = len(self.model.proven(name)), len(self.model.batches[name].before)
        crash = self.random.choice([None, None, self.random.randrange(12)])
        print(f"undo {name}, {skip=}, {mode=}, crashing at {crash}: {proven} of {rows} rows are proven")
        try:
            with suppress(faults.Crash), faults.at_boundary(crash, faults.crash):
                self.world.undo(number, prepare_id, at, skip_changed=skip, mode=mode)
            self.world.undo(number, prepare_id, at, skip_changed=skip, mode=mode)
        except Refused as refusal:
            print(f"  refused: {(message := str(refusal))}")
            assert self.world.snapshot_id == at
            assert proven < rows
            assert not (skip and proven)
            assert re.search(NOT_FOUND, message)
            return
        own = set(self.model.batches[name].before)
        print(f"  restored {(restored := self.model.undo(name, other_writer.rows_by_place(self.world.table), skip))}")
        if self.open and restored == rows:
            self.open.changed -= own
        self.past[self.world.snapshot_id] = self.model.cells()
        if self.world.snapshot_id != at:
            self.require_mode(self.world.table.current_snapshot(), mode or self.modes[name])
        self.has_undone = True
        self.disturb()

    def insert_a_look_alike(self, of=None):
        cells = (of or self.some_row()).cells
        differences = [{}, {"note": self.fresh()}, {"note": self.fresh()}, {"k": 99}, {"a": "other"}]
        self.append([cells | self.random.choice(differences)])

    def replace_by_a_look_alike(self):
        self.insert_a_look_alike(of=self.delete())

    def delete(self):
        if len(self.model.rows) < 4:
            return None
        print(f"delete {(row := self.some_row()).cells}")
        other_writer.delete_places(self.world.table, [row.place])
        self.model.rows.remove(row)
        if self.open:
            self.open.lost_a_row = True
        self.observe()
        return row

    def edit(self):
        if row := self.delete():
            row.cells = row.cells | self.random.choice([{"note": self.fresh()}] * 2 + [{"a": self.fresh()}])
            self.insert([row])

    def compact(self):
        paths = self.random.choice([None, [self.some_row().place[0]]])
        print(f"compact {paths or 'everything'}")
        self.world.compact(paths)
        self.observe()
        self.disturb()

    def expire(self):
        print("expire")
        self.world.service().reconcile(ReconcileOptions())
        self.world.expire()
        for batch in self.model.batches.values():
            batch.expired = True

    def add_a_default(self):
        if not self.model.defaults:
            print("add a column with a default")
            self.world.table.update_schema().add_column("tier", StringType(), default_value="gold").commit()
            self.model.add_column("tier", "gold")
            self.disturb()

    def append(self, rows):
        self.insert([Row(cells) for cells in rows])

    def insert(self, rows):
        print(f"insert {[row.cells for row in rows]}")
        self.world.append([row.cells for row in rows])
        self.model.rows += rows
        self.observe()

    def observe(self):
        self.model.locate(other_writer.rows_by_place(self.world.table))
        self.past[self.world.snapshot_id] = self.model.cells()

    def disturb(self):
        if self.open:
            self.open.disturbed = True

    def some_row(self):
        """Mostly one that a batch has changed."""
        changed = [row for batch in self.model.batches.values() for row in batch.before if row in self.model.rows]
        return self.random.choice(self.model.rows + changed * 2)

    def drawn(self, part):
        choose = self.random.choice
        key = choose([None, 1, 1, 1, 2, 2, *(self.random.randrange(100, 10**6) for _ in range(4))])
        return {
            "k": key,
            "part": part,
            "a": choose([None, None, "new", "old"]),
            "x": choose([None, 1, 1, 100]),
            "note": None,
        }

    def fresh(self):
        return f"text {self.random.randrange(10**9)}"


@pytest.mark.seeded
@pytest.mark.parametrize("seed", range(FIRST, FIRST + HISTORIES))
@pytest.mark.parametrize("key", [None, "k"], ids=["no-key", "repeated-keys"])
def test_no_history_changes_a_cell_twice_or_undoes_a_strangers_row(world, key, seed):
    History(world, key, seed).run()
