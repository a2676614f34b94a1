"""Random histories of tables with equality deletes or in format v3, against a model that tracks row ids.

HISTORIES=1000 runs that many, from SEED on. A failure prints the steps that led to it.

DuckDB judges each commit. It misreads some equality deletes (see `readers.duckdb_lineage`), so only a third of the
streams write those, and while theirs are live the other writer's reader judges. iceberg-rust judges the last state.
"""

import os
import re
from collections.abc import Callable
from contextlib import contextmanager
from dataclasses import dataclass, field

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyiceberg.manifest import DataFileContent

from fill_assets.errors import Refused, Unfinished
from fill_assets.request import (
    Mode,
    PrepareOptions,
    PreviewOptions,
    RunOptions,
    UndoOptions,
    WriteOptions,
    request_and,
)
from fill_assets.state.journal import Journal
from fill_assets.state.outcome import BATCH_PROPERTY, PREPARE_PROPERTY, UNDO_PROPERTY
from tests.support import faults, other_writer, readers
from tests.support.comments import in_order
from tests.support.lineage import Batch
from tests.support.random_table import RandomTable
from tests.support.rest_catalog import TOKEN, RestFront
from tests.support.world import LakeWorld

HISTORIES = int(os.environ.get("HISTORIES", "12"))
SEED = int(os.environ.get("SEED", "0"))
STEPS = 4
NEVER_FILLED = ("id", "n", "part", "note")
MODES = [None, *Mode]
ONE_BATCH = 1 << 30
IN_USE = "equality delete"


@dataclass(frozen=True)
class Request:
    column: str
    flags: dict
    value: Callable = field(repr=False)
    """What it offers a row, or None."""

    def changes(self, cells):
        offered, existing = self.value(cells), cells.get(self.column)
        is_open = existing is None or "overwrite" in self.flags
        return {self.column: offered} if is_open and offered not in (None, existing) else {}


JOB = Request("twice", {"name": "job", "set": "twice = n * 2", "overwrite": "twice"}, lambda cells: cells["n"] * 2)
REQUESTS = [
    JOB,
    JOB,
    Request("a", {"set": "a = 'new'"}, lambda cells: "new"),
    Request("a", {"set": "a = CASE n WHEN 1 THEN 'few' END"}, lambda cells: "few" if cells["n"] == 1 else None),
    Request("a", {"set": "a = 'newer'", "overwrite": "a"}, lambda cells: "newer"),
    Request("extra", {"set": "extra = n + 1", "add_columns": True}, lambda cells: cells["n"] + 1),
]
LOOKUP = Request("a", {"from": "values.parquet", "key": "id"}, lambda cells: f"of {cells['id']}")


class PlainRestWorld(LakeWorld):
    """Its catalog is not the site's, so nothing needs the lock and an undo may be raced."""

    def connect(self):
        settings = {"URI": self.front.url, "TOKEN": TOKEN}
        os.environ |= {f"PYICEBERG_CATALOG__STREAMS__{name}": value for name, value in settings.items()}
        os.environ["FILL_CATALOG"] = "streams"
        return self.front.catalog


class History(RandomTable):
    """The model learns from the product only which batches landed, and of which files. Never what they did."""

    def __init__(self, world, seed):
        super().__init__(world, seed)
        self.request = self.name = self.flags = self.options = self.prepared_files = None
        self.owed = {}
        """The rows that the open fill has yet to fill, by `who`, with their places when it began."""
        self.is_disturbed = False
        """Another writer has moved or deleted one of them, so a write may stop short."""
        self.rivals = []
        """For each of the next commits, whether another writer gets in first."""
        self.failures, self.job_runs = [], 0
        self.is_job_undone = self.may_skip = False
        world.front.on_commits[:] = [self.on_commit] * 1000

    def play(self):
        self.fill()
        theirs = [self.interlude] * 2 + [self.expire, self.use_a_column_and_drop_it, self.use_a_new_column]
        for _ in range(STEPS):
            self.choose([self.fill, self.undo, self.undo, *theirs])()
        self.audit()
        self.undo()
        names = self.table.schema().column_names
        if "zone" in names and "tag" not in names:  # It cannot read a delete on a dropped column or a new one.
            assert readers.rust_rows(self.table) == in_order(row.cells for row in self.model.rows)

    def interlude(self, when="between fills"):
        """The other writer takes a step. What a stream upserts in place of an unfilled row is owed its value too."""
        unfilled = {row.who for row in self.unfilled()}
        self.step(when)
        for who in unfilled & self.successors.keys():
            self.owed[self.successors[who]] = None
            self.note("planned row upserted")
        places = {row.who: row.place for row in self.model.rows}
        self.is_disturbed |= any(places.get(who) != self.owed[who] for who in unfilled)

    # The product's steps.

    def fill(self):
        self.carry_out(self.choose([*REQUESTS, *([LOOKUP] if self.model.key else [])]))
        if self.request is JOB and self.chance(0.7):
            self.interlude()
            self.choose([self.append, self.update])()
            self.carry_out(JOB)

    def carry_out(self, request):
        self.request = request
        self.name = request.flags.get("name", f"fill-{next(self.numbers)}")
        self.flags = {"name": self.name, "key": self.model.key} | request.flags
        self.options = {"mode": self.choose(MODES), "batch_bytes": self.choose([1, ONE_BATCH]), "accept_drift": True}
        if request is JOB:
            self.job_runs += 1
            self.flags["again"], self.is_job_undone = self.is_job_undone, False
        if request is LOOKUP:
            ids = range(next(self.numbers) + 50)
            pq.write_table(pa.table({"id": ids, "a": [f"of {each}" for each in ids]}), "values.parquet")
        if self.misleads_duckdb and request.column == "a" and self.chance(0.25):
            self.delete_equal(["id", "a"])
        self.owed = {row.who: row.place for row in self.model.rows if request.changes(row.cells)}
        self.is_disturbed, at = False, self.table.metadata.current_snapshot_id
        must_refuse = bool(self.owed) and self.is_in_use(request.column)
        print(f"fill {self.flags} {self.options}: {len(self.owed)} rows")
        try:
            if not (self.owed and self.chance(0.5) and self.in_stages()):
                self.to_the_end(lambda: self.world.service().run(*request_and(RunOptions, self.flags | self.options)))
        except Refused as refusal:
            print(f"  refused: {refusal}")
            if not (IN_USE in str(refusal) and self.is_in_use(request.column)):
                raise
            assert not must_refuse or self.table.metadata.current_snapshot_id == at
            self.note("column refused")
            self.is_job_undone |= self.flags.get("again", False)
        else:
            assert not must_refuse
            assert self.unfilled() == []
        self.owed = {}

    def in_stages(self):
        """Prepare, build, preview and write, with other writers in between. Return whether that ended the fill."""
        service, options = self.world.service(), self.options | {"fill": self.name}
        service.prepare(*request_and(PrepareOptions, self.flags))
        self.prepared_files = {row.place[0] for row in self.model.rows}
        stages = {
            "build": lambda: service.write(WriteOptions.of(options | {"build_only": True})),
            "preview": lambda: service.preview(PreviewOptions.of(options)),
            "write": lambda: service.write(WriteOptions.of(options)),
        }
        for stage in [*self.choose([[], ["build"], ["build"], ["preview"], ["build", "preview"]]), "write"]:
            self.maybe_upgrade(f"before {stage}", 0.3)
            if self.chance(0.6):
                self.note(f"rival before {stage}")
                self.interlude(f"before {stage}")
            print(f" {stage}")
            lineage = self.lineage()
            try:
                self.to_the_end(stages[stage])
            except Unfinished as stop:
                print(f"  stopped: {stop}")
                has_new_lineage = stage == "preview" and self.lineage() != lineage
                if not (self.is_disturbed or has_new_lineage):
                    raise
                self.note("rows left")
                return False
        return True

    def lineage(self):
        return self.table.format_version, self.model.rows[0].row_id is not None

    def to_the_end(self, command):
        """Run a command with rivals at its commits. After a crash, other writers go on and it is run again."""
        self.rivals = self.choose([[], [], [True], [True], [False, True], [True, True]])
        try:
            try:
                with self.mishap():
                    command()
            except faults.Crash:
                print("  crashed")
                self.note("crash")
                self.rivals = self.rivals[:1]
                if self.chance(0.5):
                    self.interlude("after a crash")
                command()
        finally:
            self.rivals = []
            self.raise_failures()

    def raise_failures(self):
        if self.failures:
            raise self.failures[0]

    @contextmanager
    def mishap(self):
        crashes = [
            faults.crash_before_sending(),
            faults.crash_after_landing(),
            faults.at_boundary(self.random.randrange(16), faults.crash),
        ]
        with self.choose(crashes) if self.chance(0.25) else faults.at_boundary(None, None):
            yield

    def undo(self):
        clear = {name for name, batch in self.model.batches.items() if self.model.can_judge_undo(batch, NEVER_FILLED)}
        if not clear:
            return
        if self.chance(0.4):
            self.interlude()
        prepare_id, number = name = self.choose([name for name in self.model.batches if name in clear])
        fill = self.model.batches[name].fill
        names = [each for each, batch in self.model.batches.items() if batch.fill == fill]
        is_sure = all(self.model.batches[each].has_ids or self.model.key for each in names)
        options = {"skip_changed": self.chance(0.5), "mode": self.choose(MODES)}
        if is_sure and self.chance(0.5):
            options["fill"] = fill
        else:
            names = [name]
            options |= {"batch": number, "prepare": prepare_id, "expected_snapshot": self.world.snapshot_id}
        if not all(self.model.can_judge_undo(self.model.batches[each], NEVER_FILLED) for each in names):
            return
        print(f"undo {options}")
        self.may_skip = options["skip_changed"]
        self.is_job_undone |= fill == "job"
        self.try_to_undo(names, UndoOptions.of(options))

    def try_to_undo(self, names, options):
        def command():
            self.world.service().undo(options)

        try:
            if options.fill:
                self.to_the_end(command)
            else:
                command()
        except Refused as refusal:
            print(f"  refused: {refusal}")
            standing = [self.model.batches[name] for name in names if name in self.model.batches]
            counts = [(len(self.model.proven(batch)), len(batch.written)) for batch in standing]
            if IN_USE in str(refusal) and self.is_in_use(standing[0].column):
                self.note("undo of a column refused")
                return
            if not re.search("changed or deleted|skip-changed", str(refusal)):
                raise
            assert any(proven < (1 if options.skip_changed else rows) for proven, rows in counts), counts
            self.note("undo refused")
        else:
            for name in [name for name in names if name in self.model.batches]:  # No commit took it back.
                assert options.skip_changed
                assert self.model.proven(self.model.batches[name]) == {}
                del self.model.batches[name]
        finally:
            self.raise_failures()

    def audit(self):
        verdicts = self.world.audit()
        assert [str(verdict) for verdict in verdicts if verdict.conclusive and not verdict.passed] == []
        if "expiry" not in self.seen:
            assert [str(verdict) for verdict in verdicts if not verdict.passed] == []
            assert len(verdicts) >= len(self.model.batches)
            self.note("audit", verdicts)

    # What the model makes of the product's commits.

    def on_commit(self, apply):
        """In the catalog's thread: a rival may get in first, and what lands is judged at once."""
        with self.reporting():
            if self.rivals and self.rivals.pop(0):
                self.note("race" if self.owed else "race of an undo")
                self.interlude("in a race")
        status, answer = apply()
        print(f"  commit: {status}")
        with self.reporting():
            self.table.refresh()
            for snapshot in self.table.snapshots():
                if snapshot.snapshot_id not in self.past:
                    self.judge_commit(snapshot)
        return status, answer

    @contextmanager
    def reporting(self):
        try:
            yield
        except Exception as failure:
            self.failures.append(failure)

    def judge_commit(self, snapshot):
        if snapshot.snapshot_id != self.table.metadata.current_snapshot_id:
            rows = self.filled(self.past[snapshot.parent_snapshot_id], self.prepared_files)
            self.past[snapshot.snapshot_id] = self.model.judge(rows, self.read(snapshot), self.sequence(snapshot))
            self.note("preview")
            return
        name = snapshot.summary[PREPARE_PROPERTY], int(snapshot.summary[BATCH_PROPERTY])
        if snapshot.summary[UNDO_PROPERTY]:
            self.judge_undo(self.model.batches[name])
            del self.model.batches[name]
        else:
            self.judge_batch(name, snapshot)

    def judge_batch(self, name, snapshot):
        assert name not in self.model.batches, "committed twice"
        files, column = Journal(self.world.work, name[0]).batches()[name[1]].last.files, self.request.column
        old, self.model.rows = self.model.rows, self.filled(self.model.rows, files)
        before = {was.who: was.cells.get(column) for was, now in zip(old, self.model.rows, strict=True) if was != now}
        print(f"  batch {name} changes {list(before)}")
        self.owed = {who: place for who, place in self.owed.items() if who not in before}
        is_repeat = self.request is JOB and self.job_runs > 1
        batch = self.model.batches[name] = Batch(self.name, column, self.table.format_version == 3, before)
        self.judge_deletes(snapshot)
        self.note("first commit after the upgrade", batch.has_ids and old[0].row_id is None)
        self.note("job run again", is_repeat)
        self.note("several batches", name[1] > 0)
        self.observe()
        batch.written = {row.who: row for row in self.model.rows if row.who in before}

    def judge_undo(self, batch):
        proven = self.model.proven(batch)
        print(f"  undo of {batch} restores {proven}")
        assert self.may_skip or len(proven) == len(batch.written), "it guessed"
        places = {row.place for row in batch.written.values()}
        moved = [row for row in self.model.rows if row.who in proven and row.place not in places]
        how = "by id" if batch.has_ids else "by key" if self.model.key else "by position"
        self.note(f"undo {how}")
        self.note(f"undo {how} of a moved row", moved)
        self.note("undo skips", len(proven) < len(batch.written))
        self.note(f"undo {how} after expiry", "expiry" in self.seen)
        self.model.rows = [
            row.changed({batch.column: proven[row.who]}) if row.who in proven else row for row in self.model.rows
        ]
        self.observe()

    def judge_deletes(self, snapshot):
        """Note the kinds of delete that a batch has met, and judge those that it has made."""
        met = other_writer.live_entries(self.table, self.table.snapshot_by_id(snapshot.parent_snapshot_id))
        deletes = [entry for entry in met if entry.content == DataFileContent.POSITION_DELETES]
        is_v3 = self.table.format_version == 3
        self.note("batch over a shared Puffin file", len({entry.path for entry in deletes}) < len(deletes))
        self.note("batch over v2 deletes in v3", is_v3 and not all(entry.is_vector for entry in deletes))
        self.note("batch over equality deletes", any(entry.file["equality_ids"] for entry in met))
        new = [e for e in other_writer.live_entries(self.table, snapshot) if e.snapshot_id == snapshot.snapshot_id]
        made = [entry for entry in new if entry.content != DataFileContent.DATA]
        assert all(entry.is_vector == is_v3 for entry in made)
        assert not (made and self.options["mode"] == Mode.COPY_ON_WRITE)
        self.note("batch with deletes" if made else "batch without deletes")

    def filled(self, rows, files):
        changes = [self.request.changes(row.cells) if row.place[0] in files else {} for row in rows]
        return [row.changed(cells) if cells else row for row, cells in zip(rows, changes, strict=True)]

    def unfilled(self):
        return [row for row in self.model.rows if row.who in self.owed and self.request.changes(row.cells)]


@pytest.mark.seeded
@pytest.mark.parametrize("seed", range(SEED, SEED + HISTORIES))
def test_no_history_revives_a_row_or_loses_its_lineage(tmp_path, seed):
    with RestFront(tmp_path, f"file://{tmp_path}/warehouse", {}) as front:
        history = History(PlainRestWorld(tmp_path, front), seed)
        history.play()
    print("features:", ", ".join(sorted(history.seen)))
