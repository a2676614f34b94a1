"""Random histories of the fill and the other writers, against a model. HISTORIES=1000 runs that many."""

import os
import shutil
from contextlib import suppress

import pyarrow.parquet as pq
import pytest
from hypothesis import HealthCheck, event, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule, run_state_machine_as_test

from fill_assets.engine.journal.journal import Journal
from fill_assets.engine.write.hold import Stale
from resources.errors import Refused, Unfinished
from tests.support import comments, faults
from tests.support.rest_catalog import RestFront
from tests.support.world import TABLE, LakeWorld, World

HISTORIES = int(os.environ.get("HISTORIES", "6"))
SEED = int(os.environ.get("HISTORIES_SEED", "0"))
IDS = [f"c{file}-{number:02d}" for file in range(2) for number in range(10)]
some_id = st.sampled_from([*IDS, "c0-02", "c0-07", "c1-02", "c1-07"])
some_crash = st.none() | st.integers(0, 24)


class Histories(RuleBasedStateMachine):
    """The model is a dict of rows. It learns from the table only which batches landed, never what they did."""

    template = None
    """A world whose read, catalog and DuckDB connection every history uses."""

    def __init__(self):
        super().__init__()
        self.world = self.template.elsewhere("history")
        self.world.owner.drop_table(TABLE)
        shutil.rmtree(self.world.front.warehouse)
        self.world.create(self.template.before[:10], self.template.before[10:])
        self.rows = {row["comment_id"]: row for row in self.template.before}
        self.planned, self.changed, self.seen = {}, {}, []

    @initialize(docket=st.sampled_from([None, "PILOT"]))
    def begin(self, docket):
        self.prepare(docket)

    @rule(docket=st.sampled_from([None, "PILOT"]))
    def prepare(self, docket):
        try:
            receipt = self.world.prepare(docket)
        except Refused:
            assert not any(docket in (None, row["docket_id"]) for row in self.rows.values())
            return
        due = {i for i, row in self.rows.items() if self.fillable(row) and docket in (None, row["docket_id"])}
        plan = pq.read_table(self.world.work.fill / "fill.parquet").to_pylist()
        assert {change["comment_id"] for change in plan} == due
        self.planned[receipt.prepare_id] = [(c["_file"], self.rows[c["comment_id"]]) for c in plan]

    @rule(crash=some_crash)
    def build(self, crash):
        self.attempt(crash, lambda: self.world.write(build_only=True))

    @rule(crash=some_crash, most=st.sampled_from([1, None]))
    def commit(self, crash, most):
        self.attempt(crash, lambda: self.world.write(max_batches=most))

    @rule(crash=st.sampled_from([faults.crash_before_sending, faults.crash_after_landing]))
    def crash_around_the_commit(self, crash):
        with crash():
            self.attempt(None, self.world.write)

    @precondition(lambda self: self.changed)
    @rule(data=st.data(), crash=some_crash)
    def undo(self, data, crash):
        prepare_id, batch = list(self.changed)[data.draw(st.integers(0, 9)) % len(self.changed)]
        intact = all(self.rows.get(r["comment_id"]) == comments.filled(r) for r in self.changed[prepare_id, batch])
        if not intact:
            event("undo refused")
            with pytest.raises(Refused, match="changed or deleted since"):
                self.world.undo(batch, prepare_id)
        else:
            self.attempt(crash, lambda: self.world.undo(batch, prepare_id))
            assert crash is not None or (prepare_id, batch) not in self.changed

    @rule(comment_id=some_id, newer=st.booleans())
    def etl_upserts(self, comment_id, newer):
        row = comments.standard_row(int(comment_id[1]), int(comment_id[3:])) | {"comment": f"{self.world.snapshot_id}"}
        self.rows[comment_id] = row | {"modify_date": "2025"} if newer else row
        self.world.merge(self.rows[comment_id])

    @rule(comment_id=some_id)
    def etl_deletes(self, comment_id):
        self.world.delete(comment_id)
        self.rows.pop(comment_id, None)

    @rule()
    def etl_appends(self):
        row = comments.row(f"new-{self.world.snapshot_id}", modify_date="2025")
        self.rows[row["comment_id"]] = row
        self.world.append([row])

    @rule(everything=st.booleans())
    def compaction(self, everything):
        self.world.compact(None if everything else list(self.world.catalog.load().data_files)[:1])

    @rule()
    def sweep(self):
        self.world.sweep(delete=True)

    def teardown(self):
        try:
            self.etl_appends()  # Ends any attempt that is still pending.
            self.prepare(None)
            self.world.write(batch_bytes=None)
            self.catch_up()
            assert not any(map(self.fillable, self.rows.values()))
            assert self.world.rows() == comments.in_order(self.rows.values())
        finally:
            shutil.rmtree(self.world.work.root)

    @staticmethod
    def fillable(row):
        return row["modify_date"] == comments.DATE and row["subtype"] is None

    def attempt(self, crash, command):
        try:
            with faults.at_boundary(crash, faults.crash), suppress(Unfinished):
                try:
                    command()
                except Stale:
                    event("stale")
        except faults.Crash:
            event("crashed")
        except Refused as refusal:
            if not any(words in str(refusal) for words in ("spends this prepare", "same `undo` again")):
                raise
        before = len(self.seen)
        self.catch_up()
        if len(self.seen) > before:
            self.compare()

    def catch_up(self):
        for commit in self.world.commits()[len(self.seen) :]:
            assert commit not in self.seen, "committed twice"
            self.seen.append(commit)
            prepare_id, batch, is_undo = commit
            if is_undo:
                event("undone")
                self.rows |= {row["comment_id"]: dict(row) for row in self.changed.pop((prepare_id, batch))}
                continue
            files = Journal(self.world.work, prepare_id).batches()[batch].last.files
            planned = [row for path, row in self.planned[prepare_id] if path in files]
            untouched = [row for row in planned if self.rows.get(row["comment_id"]) is row]
            if len(untouched) < len(planned):
                event("superseded")
            self.changed[prepare_id, batch] = untouched
            self.rows |= {row["comment_id"]: comments.filled(row) for row in untouched}

    def compare(self):
        assert World.rows(self.world) == comments.in_order(self.rows.values())


def test_no_history_loses_doubles_or_revives_a_row(tmp_path):
    limits = settings(
        max_examples=HISTORIES,
        stateful_step_count=10,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    with RestFront(tmp_path, str(tmp_path / "warehouse"), {}) as front:
        Histories.template = LakeWorld(tmp_path, front).standard(files=2, rows=10)
        assert Histories.template.rows() == Histories.template.before
        run_state_machine_as_test(seed(SEED)(Histories), settings=limits)
