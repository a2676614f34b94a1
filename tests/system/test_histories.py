"""Random histories of the fill, other writers and mishaps, against a model.

HISTORIES=500 runs that many of each table.
"""

import os
import re
import shutil
from contextlib import suppress

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import HealthCheck, Phase, event, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from pyiceberg.types import StringType

from fill_assets.errors import Refused, Unfinished
from fill_assets.request import Mode, ReconcileOptions
from fill_assets.state.journal import Journal, all_batches
from fill_assets.state.outcome import BATCH_PROPERTY, PREPARE_PROPERTY
from fill_assets.state.receipt import require_current
from tests.support import comments, faults
from tests.support.rest_catalog import RestFront
from tests.support.world import LakeWorld, World

HISTORIES = int(os.environ.get("HISTORIES", "5"))
SEED = int(os.environ.get("SEED", "0"))
ONE_BATCH = 1 << 30
EXPECTED = "spends this prepare|undo` again first|rolled back|changed schema|no preview shows it"
OF_DAMAGE = "damaged|has changed|failed before its commit"

some_row = st.sampled_from([*range(20), 2, 7, 12, 17])
some_mode = st.sampled_from([None, *Mode])
some_size = st.sampled_from([1, ONE_BATCH])
some_crash = st.none() | st.integers(0, 24)


class Comments:
    key, version, other = "comment_id", "modify_date", "text_content"

    def __init__(self, world):
        self.rows = world.standard(files=2, rows=10).before
        self.prepare = lambda world, pilot: world.prepare("PILOT" if pilot else None)

    def in_pilot(self, row):
        return row["docket_id"] == "PILOT"

    def filled(self, row):
        return comments.filled(row) if row["modify_date"] == comments.DATE and row["subtype"] is None else row

    def stranger(self, number):
        return comments.row(f"new-{number}", modify_date="2025")


class Orders:
    """Rows 2 and 7 of each file are in the pilot's country, and every third row holds a channel that is overwritten."""

    key, version, other = "order_id", "revision", "note"

    def __init__(self, world):
        self.rows = [self.stranger(n) | {"revision": "1", "country": "FR" if n % 5 == 2 else "DE"} for n in range(20)]
        self.rows = [row | {"channel": None if row["order_id"] % 3 else "old"} for row in self.rows]
        texts = dict.fromkeys(("revision", "country", "channel", "note"), pa.string())
        world.orders(schema=pa.schema({"order_id": pa.int64(), **texts, "tags": pa.list_(pa.int64())}))
        values = pa.Table.from_pylist(list(map(self.filled, self.rows))).drop_columns(["country", "note"])
        pq.write_table(values, "values.parquet")

    def prepare(self, world, pilot):
        flags = {
            "key": self.key,
            "version": self.version,
            "overwrite": "channel",
            "where": "country=FR" if pilot else None,
        }
        return world.prepare(values="values.parquet", **flags)

    def in_pilot(self, row):
        return row["country"] == "FR"

    def filled(self, row):
        return row | {"channel": f"new {row['order_id']}", "tags": [row["order_id"]]} if row["revision"] == "1" else row

    def stranger(self, number):
        return {"order_id": number, "revision": "2", "country": "US", "channel": None, "note": None, "tags": None}


class Histories(RuleBasedStateMachine):
    """The model is a dict of rows. It learns from the table only which batches landed, never what they did."""

    template = kind = None
    """A world whose source, catalog and DuckDB connection every history uses, and what its table holds."""

    def __init__(self):
        super().__init__()
        self.world = self.template.elsewhere("history")
        schema = next(iter(self.world.table.schemas().values()))
        self.world.owner.drop_table(self.world.name)
        shutil.rmtree(self.world.front.warehouse)
        self.world.create(self.kind.rows[:10], self.kind.rows[10:], schema=schema)
        self.rows = {row[self.kind.key]: row for row in self.kind.rows}
        self.planned, self.changed, self.seen, self.past, self.damaged = {}, {}, [], {}, False

    @initialize(pilot=st.booleans())
    def begin(self, pilot):
        self.prepare(pilot)

    @invariant()
    def remember(self):
        self.past.setdefault(self.world.snapshot_id, (dict(self.rows), dict(self.changed)))

    @rule(pilot=st.booleans())
    def prepare(self, pilot):
        in_scope = {key: row for key, row in self.rows.items() if not pilot or self.kind.in_pilot(row)}
        if not in_scope:
            return
        receipt = self.past_the_unknown(lambda: self.kind.prepare(self.world, pilot))
        plan = pq.read_table(self.world.work.fill / "fill.parquet").to_pylist()
        assert {c[self.kind.key] for c in plan} == {
            key for key, row in in_scope.items() if self.kind.filled(row) != row
        }
        self.planned[receipt.prepare_id] = [(c["_file"], self.rows[c[self.kind.key]]) for c in plan]

    @rule(crash=some_crash, mode=some_mode, size=some_size)
    def build(self, crash, mode, size):
        self.attempt(crash, lambda: self.world.write(build_only=True, mode=mode, batch_bytes=size))

    @rule(boundary=st.integers(0, 14), choice=st.integers(0, 9), mode=some_mode, by_file=st.booleans())
    def commit_beside_a_compactor(self, boundary, choice, mode, by_file):
        """A file is compacted between any two steps of the write."""
        if not (paths := sorted(self.world.catalog.load().data_files)):
            return
        options = {"batch_bytes": ONE_BATCH, "by_file": by_file, "mode": mode, "clear_failure": self.damaged}
        with faults.at_boundary(boundary, lambda: self.world.compact([paths[choice % len(paths)]])):
            self.attempt(None, lambda: self.world.write(**options))

    @rule(crash=some_crash)
    def preview(self, crash):
        self.attempt(crash, self.world.preview, expected=f"{EXPECTED}|nothing to preview|is pending")

    @rule(crash=some_crash, most=st.sampled_from([1, None]), mode=some_mode, size=some_size)
    def commit(self, crash, most, mode, size):
        options = {"max_batches": most, "clear_failure": self.damaged, "mode": mode, "batch_bytes": size}
        self.attempt(crash, lambda: self.world.write(**options))

    @rule(crash=st.sampled_from([faults.crash_before_sending, faults.crash_after_landing]))
    def crash_around_the_commit(self, crash):
        with crash():
            self.attempt(None, self.world.write)

    @precondition(lambda self: self.changed)
    @rule(choice=st.integers(0, 9), crash=some_crash)
    def undo(self, choice, crash):
        prepare_id, batch = list(self.changed)[choice % len(self.changed)]
        if all(self.as_written(row) for row in self.changed[prepare_id, batch]):
            self.attempt(crash, lambda: self.world.undo(batch, prepare_id), expected="$^")
            assert crash is not None or (prepare_id, batch) not in self.changed
        else:
            event("undo refused")
            with pytest.raises(Refused, match="changed or deleted since"):
                self.past_the_unknown(lambda: self.world.undo(batch, prepare_id))

    @rule(number=some_row, how=st.sampled_from(["as at first", "a newer version", "another column"]))
    def etl_upserts(self, number, how):
        self.let_duckdb_write()
        row = self.kind.rows[number]
        row = self.rows.get(row[self.kind.key], row) if how == "another column" else row
        row = (
            row
            | {self.kind.other: str(self.world.snapshot_id)}
            | ({self.kind.version: "2025"} if "newer" in how else {})
        )
        self.rows[row[self.kind.key]] = row
        self.world.merge(row, key=self.kind.key)

    @rule(number=some_row)
    def etl_deletes(self, number):
        self.let_duckdb_write()
        self.world.delete(key := self.kind.rows[number][self.kind.key], key=self.kind.key)
        self.rows.pop(key, None)

    @rule()
    def etl_appends(self):
        row = self.kind.stranger(self.world.snapshot_id)
        self.rows[row[self.kind.key]] = row
        self.world.append([row])

    @rule(everything=st.booleans())
    def compaction(self, everything):
        self.world.compact(None if everything else list(self.world.catalog.load().data_files)[:1])

    @rule()
    def sweep(self):
        self.world.sweep(delete=True)

    @rule(back=st.integers(1, 3))
    def roll_back(self, back):
        earlier = [s.snapshot_id for s in self.world.catalog.load().history() if s.snapshot_id in self.past][1:]
        if earlier:
            event("rolled back")
            self.world.roll_back(target := earlier[:back][-1])
            self.rows, self.changed = map(dict, self.past[target])

    @rule()
    def evolve_the_schema(self):
        with self.world.table.update_schema() as update:
            if "extra" in self.world.table.schema().column_names:
                update.delete_column("extra")
            else:
                update.add_column("extra", StringType())

    @rule(choice=st.integers(0, 99))
    def damage(self, choice):
        """One of our files that no commit needs yet."""
        fill, landed = self.world.work.fill, {commit[:2] for commit in self.seen}
        paths = [fill / "fill.parquet", fill / "prepare.json"]
        for journal, batch in all_batches(self.world.work):
            if batch.state in ("built", "pending") and (journal.prepare_id, batch.number) not in landed:
                paths += [*batch.last.new_files, *sorted(self.world.work.preimages.glob(f"*/{batch.last.build}/*"))] * 3
        event("damaged")
        self.damaged = True
        with open(paths[choice % len(paths)], "r+b") as file:
            file.seek(30)
            file.write(b"\x00\xff\x00\xff")

    def teardown(self):
        try:
            self.etl_appends()  # Ends any attempt that is still pending.
            self.prepare(False)
            self.world.write(by_file=False, fill=require_current(self.world.work).receipt.fill_name)
            self.catch_up()
            assert all(self.kind.filled(row) == row for row in self.rows.values())
            self.compare(self.world.rows())
        finally:
            shutil.rmtree(self.world.work.root)

    def let_duckdb_write(self):
        """After a rollback, DuckDB goes by the newest snapshot until another writer has committed."""
        if self.world.snapshot_id != max(self.world.table.snapshots(), key=lambda s: s.sequence_number).snapshot_id:
            self.etl_appends()

    def filled_cells(self, before):
        return [name for name, cell in self.kind.filled(before).items() if cell != before[name]]

    def as_written(self, before):
        now, written = self.rows.get(before[self.kind.key]), self.kind.filled(before)
        return now and all(now[name] == written[name] for name in (self.kind.version, *self.filled_cells(before)))

    def past_the_unknown(self, command):
        """A commit that was rolled back before its outcome was journaled is closed as the message says."""
        for _ in range(5):
            try:
                return command()
            except Refused as refusal:
                if not (named := re.search(r"no longer shows.*--batch (\d+) --prepare ([\w-]+)", str(refusal))):
                    raise
                event("closed by hand")
                try:
                    self.world.service().reconcile(
                        ReconcileOptions(clear_failure=True, batch=named[1], prepare=named[2])
                    )
                except Refused as another:
                    if "no longer shows" not in str(another):
                        raise
        raise AssertionError("closing the batch did not help")

    def attempt(self, crash, command, expected=EXPECTED):
        try:
            with faults.at_boundary(crash, faults.crash), suppress(Unfinished):
                self.past_the_unknown(command)
        except faults.Crash:
            event("crashed")
        except Refused as refusal:
            if not re.search(
                f"{expected}|{OF_DAMAGE}" if self.damaged and EXPECTED in expected else expected, str(refusal)
            ):
                raise
        before = len(self.seen)
        self.catch_up()
        if len(self.seen) > before:
            self.compare(World.rows(self.world))

    def catch_up(self):
        for commit in self.world.commits()[len(self.seen) :]:
            prepare_id, batch, is_undo = commit
            assert is_undo or commit not in self.seen, "committed twice"
            self.seen.append(commit)
            if is_undo:
                event("undone")
                for row in self.changed.pop((prepare_id, batch)):
                    key = row[self.kind.key]
                    self.rows[key] = self.rows[key] | {name: row[name] for name in self.filled_cells(row)}
                continue
            files = Journal(self.world.work, prepare_id).batches()[batch].last.files
            if gone := set(files) - set(self.files_before(commit)):
                event("committed in part")
            planned = [row for path, row in self.planned[prepare_id] if path in files and path not in gone]
            untouched = [row for row in planned if self.rows.get(row[self.kind.key]) is row]
            if len(untouched) < len(planned):
                event("superseded")
            self.changed[prepare_id, batch] = untouched
            self.rows |= {row[self.kind.key]: self.kind.filled(row) for row in untouched}

    def files_before(self, commit):
        """A batch can change only those of its files that the table still had."""
        table, (prepare_id, batch, _) = self.world.table, commit
        names = {PREPARE_PROPERTY: prepare_id, BATCH_PROPERTY: str(batch)}
        ours = (s for s in table.snapshots() if names.items() <= s.summary.additional_properties.items())
        parent = min(ours, key=lambda snapshot: snapshot.sequence_number).parent_snapshot_id
        return [task.file.file_path for task in table.scan(snapshot_id=parent).plan_files()]

    def compare(self, rows):
        assert {row.pop("extra", None) for row in rows} <= {None}
        assert comments.in_order(rows) == comments.in_order(self.rows.values())


@pytest.mark.seeded
@pytest.mark.parametrize("kind", [Comments, Orders])
def test_no_history_loses_doubles_or_revives_a_row(tmp_path, kind):
    limits = settings(
        max_examples=HISTORIES,
        stateful_step_count=10,
        deadline=None,
        database=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    with RestFront(tmp_path, str(tmp_path / "warehouse"), {}) as front:
        Histories.template = LakeWorld(tmp_path, front)
        Histories.kind = kind(Histories.template)
        Histories.template.rows()
        run_state_machine_as_test(seed(SEED)(Histories), settings=limits)
