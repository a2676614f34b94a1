"""A small table, in v2 or v3, that the other writer changes at random, with a model that follows each commit."""

import itertools
from random import Random

from pyiceberg.partitioning import PartitionField, PartitionSpec
from pyiceberg.schema import Schema
from pyiceberg.transforms import IdentityTransform
from pyiceberg.types import LongType, NestedField, StringType

from tests.support import other_writer, readers
from tests.support.lineage import Model, Row

COLUMNS = dict.fromkeys(["id", "n", "twice"], LongType()) | dict.fromkeys(["part", "zone", "note", "a"], StringType())
SCHEMA = Schema(*(NestedField(number, name, kind) for number, (name, kind) in enumerate(COLUMNS.items(), 1)))
BY_PART = PartitionSpec(PartitionField(SCHEMA.find_field("part").field_id, 1000, IdentityTransform(), "part"))


class RandomTable:
    def __init__(self, world, seed):
        self.world, self.random, self.numbers = world, Random(seed), itertools.count(100)
        self.choose = self.random.choice
        self.model = Model(key=self.choose(["id", None]))
        self.past = {}
        """The rows of each snapshot that has been judged."""
        self.successors = {}
        """For each row that a stream has replaced, the new one, by `who`."""
        self.seen = set()
        """What has occurred, in words."""
        start = self.choose(["v2", "to upgrade", "to upgrade", "v3", "v3"])
        self.may_upgrade, self.is_partitioned = start == "to upgrade", self.chance(0.4)
        self.streams = start == "v2" or self.chance(0.6)
        """It gets equality deletes."""
        self.misleads_duckdb = self.streams and self.chance(0.35)
        """Those meet NULLs, and may lack the partition's column."""
        self.nothing = [None] if self.misleads_duckdb or not self.streams else []
        print(f"{start}, key {self.model.key}, {self.is_partitioned=}")
        self.seen |= {start, "keyed" if self.model.key else "keyless"}

        layout = {"partition_spec": BY_PART} if self.is_partitioned else {}
        version = {"format-version": "3" if start == "v3" else "2"}
        self.table = world.orders(schema=SCHEMA, properties=version, **layout).table
        for count in [12] if self.is_partitioned else [6, 6]:
            self.append(count)
        self.choose([self.upsert, self.delete_equal] if self.streams and self.chance(0.6) else [self.delete])()
        self.maybe_upgrade("before the first prepare", 0.2)

    def is_in_use(self, column):
        ids = [field.field_id for field in self.table.schema().fields if field.name == column]
        return not self.equality_columns(self.table.current_snapshot()).isdisjoint(ids)

    def equality_columns(self, snapshot):
        entries = other_writer.live_entries(self.table, snapshot)
        return {column for entry in entries for column in entry.file["equality_ids"] or ()}

    def observe(self):
        snapshot = self.table.current_snapshot()
        self.model.follow(self.read(snapshot), self.sequence(snapshot))
        self.past[snapshot.snapshot_id] = self.model.rows

    def sequence(self, snapshot):
        return None if snapshot.first_row_id is None else snapshot.sequence_number

    def read(self, snapshot):
        if self.misleads_duckdb and self.equality_columns(snapshot):
            self.note("not judged by DuckDB")
            has_lineage = self.table.format_version == 3
            return other_writer.rows_by_place(self.table, snapshot_id=snapshot.snapshot_id, lineage=has_lineage)
        return readers.duckdb_places(self.table, snapshot.snapshot_id)

    def step(self, when):
        """One step that leaves the schema alone."""
        steps = [self.append, self.delete, self.delete, self.update, self.update, self.compact, self.branch]
        steps += [self.upsert] * 4 + [self.delete_equal, self.compact_beside_a_stream] if self.streams else []
        if not self.maybe_upgrade(when, 0.25):
            self.choose(steps)()

    def maybe_upgrade(self, when, chance):
        if not (self.may_upgrade and self.chance(chance)):
            return False
        print("upgrade")
        self.note(f"upgrade {when}")
        self.may_upgrade = False
        other_writer.upgrade(self.table)
        self.observe()
        return True

    def append(self, count=2):
        rows = [self.drawn() for _ in range(count)]
        if not self.model.key:
            rows[-1] = self.choose([row.cells for row in self.model.rows] + rows[:1])
        print(f"append {rows}")
        other_writer.append(self.table, rows)
        self.add(rows)

    def branch(self):
        """It takes a sequence number and row ids, and breaks no requirement of a commit to main."""
        print("append to a branch")
        snapshot = other_writer.append(self.table, [self.drawn()], branch="side")
        self.past[snapshot.snapshot_id] = None
        if snapshot.first_row_id is not None:
            self.model.ids_given.update(range(snapshot.first_row_id, self.table.metadata.next_row_id))
        self.note("commit to a branch")

    def delete(self):
        rows = self.some_rows(3)
        print(f"delete {[row.who for row in rows]}")
        if len(self.model.rows) > 6:
            other_writer.delete_places(self.table, [row.place for row in rows], shared=self.chance(0.5))
            self.model.rows = [row for row in self.model.rows if row not in rows]
            self.observe()

    def update(self):
        edits = [{"note": f"note {next(self.numbers)}"}] * 3 + [{"n": 7}, {"a": "theirs"}]
        changes, rewrite = {row.place: self.choose(edits) for row in self.some_rows(2)}, self.chance(0.3)
        print(f"update {[(row.who, changes[row.place]) for row in self.model.rows if row.place in changes]} {rewrite=}")
        other_writer.update(self.table, changes, rewrite)
        self.model.rows = [row.changed(changes[row.place]) if row.place in changes else row for row in self.model.rows]
        self.observe()

    def upsert(self):
        """A stream replaces whole rows. It may know nothing of the filled columns."""
        old = self.some_rows(2)
        edits = [{}, {"note": "upserted"}, {"a": None, "twice": None, "extra": None}]
        rows = [row.cells | self.choose(edits) for row in old]
        on, everywhere = self.shaped(["id"])
        print(f"upsert {rows} on {on} {everywhere=}")
        other_writer.upsert(self.table, rows, on, everywhere, bounds=self.chance(0.7))
        self.remove_equal(rows, on, everywhere)
        self.add(rows)
        self.successors |= {was.who: now.who for was, now in zip(old, self.model.rows[-len(rows) :], strict=True)}

    def delete_equal(self, columns=None):
        known = [name for name in ("zone", "tag") if name in self.table.schema().column_names]
        with_nulls = [["id", "a"], ["n", "note"]] if self.misleads_duckdb else []
        columns = columns or self.choose([["id"], ["id", "n"], ["n", *known], *with_nulls])
        rows, (on, everywhere) = [row.cells for row in self.some_rows(2)], self.shaped(columns)
        if sum(not self.equals(row.cells, rows, on) for row in self.model.rows) < 4:
            return
        print(f"delete {[[row[name] for name in on] for row in rows]} on {on} {everywhere=}")
        other_writer.delete_equal(self.table, rows, on, everywhere, bounds=self.chance(0.7))
        self.remove_equal(rows, on, everywhere)
        self.observe()

    def shaped(self, columns):
        """The columns of an equality delete, and whether it is global."""
        if not self.is_partitioned or self.chance(0.4):
            self.note("global delete in a partitioned table", self.is_partitioned)
            return columns, self.is_partitioned
        self.note("delete of a partition")
        return (columns if self.misleads_duckdb else [*columns, "part"]), False

    def remove_equal(self, rows, on, everywhere):
        self.note("delete on several columns", len(on) > 1)
        self.note("delete on a NULL", any(row[name] is None for row in rows for name in on))
        scope = [*on, "part"] if self.is_partitioned and not everywhere else on
        self.model.rows = [row for row in self.model.rows if not self.equals(row.cells, rows, scope)]

    def equals(self, cells, rows, on):
        return any(all(cells.get(name) == row.get(name) for name in on) for row in rows)

    def compact(self):
        paths = self.choose([None, [self.choose(self.model.rows).place[0]]])
        print(f"compact {paths or 'everything'}")
        other_writer.compact(self.table, paths, as_replace=self.chance(0.8))
        self.note("compaction")
        self.observe()

    def compact_beside_a_stream(self):
        """The new files keep the starting sequence number, so an upsert that came meanwhile applies to them."""
        start = self.table.current_snapshot()
        has_no_ids_yet = self.table.format_version == 3 and start.first_row_id is None
        self.upsert()
        if not has_no_ids_yet:
            print("compact from before that")
            other_writer.compact(self.table, start=start.snapshot_id)
            self.note("compaction with an old sequence number")
            self.observe()

    def use_a_column_and_drop_it(self):
        if self.streams and "zone" in self.table.schema().column_names:
            self.delete_equal(["n", "zone"])
            print("drop zone")
            self.note("delete on a dropped column", self.is_in_use("zone"))
            self.table.update_schema().delete_column("zone").commit()
            self.observe()

    def use_a_new_column(self):
        if self.streams and "tag" not in self.table.schema().column_names:
            print("add tag")
            self.table.update_schema().add_column("tag", StringType()).commit()
            self.observe()
            self.delete_equal(["id", "tag"])
            self.note("delete on a column that files lack", self.is_in_use("tag"))

    def expire(self):
        print("expire")
        self.note("expiry")
        other_writer.expire(self.table)

    def add(self, rows):
        self.model.rows = [*self.model.rows, *(Row(next(self.numbers), cells) for cells in rows)]
        self.observe()

    def drawn(self):
        return {
            "id": next(self.numbers) if self.model.key else self.choose([*self.nothing, *range(1, 8)]),
            "n": self.choose([1, 2, 3, 4, 5]),
            "twice": self.choose([None, None, 4]),
            "part": self.choose(["p", *(self.nothing or ["q"])]),
            "zone": self.choose([*self.nothing, "east", "west"]),
            "note": None,
            "a": self.choose([None, None, None, "new", "old"]),
        }

    def some_rows(self, most):
        return self.random.sample(self.model.rows, self.random.randint(1, min(most, len(self.model.rows))))

    def chance(self, share):
        return self.random.random() < share

    def note(self, feature, has_occurred=True):
        if has_occurred:
            self.seen.add(feature)
