"""A table that Spark writes and reads, beside a model of its rows and their lineage."""

from tests.support import other_writer, readers
from tests.support.other_writer import LAST_UPDATED, ROW_ID

COUNTRIES = ("DE", "FR", "US")


def spark(lake, statement):
    """Run a statement, in which LAKE is the catalog and ORDERS is the table."""
    session = lake.front.spark
    return session.sql(statement.replace("ORDERS", f"LAKE.{lake.name}").replace("LAKE", session.catalog))


def compact_and_expire(lake):
    """Rewrite every data file, keep one snapshot, and delete the files of the others."""
    spark(lake, "CALL LAKE.system.rewrite_data_files(table => 'ORDERS', options => map('rewrite-all', 'true'))")
    spark(lake, "CALL LAKE.system.expire_snapshots('ORDERS', TIMESTAMP '2999-01-01 00:00:00')")
    assert [snapshot.summary.operation.value for snapshot in lake.table.snapshots()] == ["replace"]


class SparkOrders:
    """The ids 0 to 59, in three partitions by id % 3, each with one file below 30 and one from 30 on."""

    def __init__(self, lake, version):
        self.lake, self.columns = lake, ["id", "country", "channel", "note"]
        self.rows, self.last_updated, self.row_ids = {}, {}, {}
        lake.name = "default.orders"
        spark(
            lake,
            f"""CREATE TABLE ORDERS (id bigint, country string, channel string, note string)
                USING iceberg PARTITIONED BY (country) TBLPROPERTIES (
                    'format-version' = {version}, 'write.delete.granularity' = 'partition',
                    'write.delete.mode' = 'merge-on-read', 'write.update.mode' = 'merge-on-read')""",
        )
        self.insert(range(30))
        self.insert(range(30, 60))

    def insert(self, ids):
        self.rows |= {n: dict.fromkeys(self.columns) | {"id": n, "country": COUNTRIES[n % 3]} for n in ids}
        values = ", ".join(f"({n}, '{COUNTRIES[n % 3]}'{', NULL' * (len(self.columns) - 2)})" for n in ids)
        spark(self.lake, f"INSERT INTO ORDERS VALUES {values}")
        self._changed(ids, {})

    def update(self, ids, note):
        spark(self.lake, f"UPDATE ORDERS SET note = '{note}' WHERE id IN ({', '.join(map(str, ids))})")
        self._changed(ids, {"note": note})

    def delete(self, ids):
        spark(self.lake, f"DELETE FROM ORDERS WHERE id IN ({', '.join(map(str, ids))})")
        for n in ids:
            del self.rows[n]

    def upsert(self, ids, note):
        """As a stream does, which gives each row a new id."""
        other_writer.upsert(self.lake.table, [self.rows[n] | {"note": note} for n in ids], ["id"])
        self._changed(ids, {"note": note})
        self.row_ids = {n: row_id for n, row_id in self.row_ids.items() if n not in ids}

    def delete_by_equality(self, ids):
        other_writer.delete_equal(self.lake.table, [self.rows.pop(n) for n in ids], ["id"])

    def add_column(self, name):
        """To the model alone."""
        self.columns.append(name)
        self.rows = {n: row | {name: None} for n, row in self.rows.items()}

    def check_change(self, ids, **cells):
        """The latest commit gave these cells to those of the rows that exist, and changed nothing else."""
        self._changed(self.rows.keys() & set(ids), cells)
        self.check()

    def check(self):
        """Spark and iceberg-rust read the model's rows. A row's id is its own, and is the one that it first showed."""
        table, expected = self.lake.table, [row for _, row in sorted(self.rows.items())]
        assert readers.rust_table(table).sort_by("id").to_pylist() == expected
        if table.current_snapshot().first_row_id is None:
            assert spark(self.lake, "SELECT * FROM ORDERS ORDER BY id") == expected
            return
        found = spark(self.lake, f"SELECT *, {ROW_ID}, {LAST_UPDATED} FROM ORDERS ORDER BY id")
        self.row_ids = {row["id"]: row[ROW_ID] for row in found} | self.row_ids
        lineage = {n: {ROW_ID: self.row_ids.get(n), LAST_UPDATED: self.last_updated[n]} for n in self.rows}
        assert found == [row | lineage[row["id"]] for row in expected]
        assert len(set(self.row_ids.values()) - {None}) == len(self.row_ids)

    def _changed(self, ids, cells):
        sequence = self.lake.table.current_snapshot().sequence_number
        for n in ids:
            self.rows[n] |= cells
            self.last_updated[n] = sequence
