"""Row lineage and deletion vectors, as DuckDB reads them after a fill and an undo."""

from collections import Counter
from unittest.mock import patch

import pytest
from pyroaring import BitMap

from fill_assets.errors import Refused
from fill_assets.iceberg import puffin
from fill_assets.iceberg.lineage import Lineage
from tests.support import faults, other_writer, readers
from tests.support.other_writer import LAST_UPDATED, ROW_ID, live_entries

V3 = {"format-version": "3"}
WAYS = {
    "copied": {},
    "few": {"mode": "merge-on-read"},
    "rewritten": {"mode": "copy-on-write"},
}


def orders(first, count):
    return [{"order_id": n, "country": "DE"} for n in range(first, first + count)]


def by_id(world):
    rows = readers.duckdb_lineage(world.table)
    assert len({row[ROW_ID] for row in rows}) == len(rows)
    return {row[ROW_ID]: row for row in rows}


def changed(rows, world, chosen, **cells):
    """The rows once the table's last commit has given these cells to the chosen ones."""
    moved = cells | {LAST_UPDATED: world.table.current_snapshot().sequence_number}
    return {key: row | moved if chosen(row) else row for key, row in rows.items()}


def place_of(world, row_id):
    [place] = [at for at, row in readers.duckdb_places(world.table).items() if row[ROW_ID] == row_id]
    return place


def vectors(world):
    entries = live_entries(world.table, world.table.current_snapshot())
    assert all(entry.is_vector for entry in entries if entry.content)
    return Counter(entry.file["referenced_data_file"] for entry in entries if entry.content)


@pytest.mark.parametrize("way", WAYS)
def test_rows_keep_their_ids_and_only_changed_ones_move(rest, way):
    rest.orders(orders(0, 10), orders(10, 10), properties=dict(V3))
    other_writer.delete_places(rest.table, [place_of(rest, 0), place_of(rest, 10)])
    before, below = by_id(rest), 2 if way == "few" else 7
    rest.prepare(key="order_id", set="note = 'n'", filter=f"order_id < {below}")
    rest.write(**WAYS[way])
    assert by_id(rest) == changed(before, rest, lambda row: row["order_id"] < below, note="n")
    assert rest.journal.batch(0).last.ways.popitem()[1].startswith("copied" if way == "copied" else "rows")
    assert sorted(vectors(rest).values()) == ([1] if way == "rewritten" else [1, 1])
    assert len(rest.rows()) == 18  # pyiceberg reads the same.
    rest.undo(0)
    assert by_id(rest) == changed(before, rest, lambda row: row["order_id"] < below)


def test_an_upgraded_table_gets_its_ids_and_each_batch_is_built_once(rest):
    rest.orders(orders(0, 10), orders(10, 10), orders(20, 10))
    places = [at for at, row in other_writer.rows_by_place(rest.table).items() if row["order_id"] % 10 == 9]
    other_writer.delete_places(rest.table, places, shared=True)
    other_writer.upgrade(rest.table)
    rest.prepare(key="order_id", set="note = 'n'", filter="order_id % 10 < 5 AND order_id < 21")
    rest.write()
    assert [line.state for line in rest.journal.lines()].count("built") == 3
    rows = {row["order_id"]: (row["note"], row[LAST_UPDATED]) for row in by_id(rest).values()}
    filled = {n: ("n", 5 + n // 10) for n in range(21) if n % 10 < 5}
    assert rows == {n: (None, 1 + n // 10) for n in range(30) if n % 10 != 9} | filled

    other_writer.compact(rest.table)
    rest.expire()
    before = by_id(rest)
    rest.undo(0)
    assert by_id(rest) == changed(before, rest, lambda row: row["order_id"] < 5, note=None)


@pytest.mark.parametrize("at_the_commit", [False, True])
def test_a_batch_built_before_the_ids_is_built_again(rest, at_the_commit):
    rest.orders(orders(0, 4))
    rest.prepare(key="order_id", set="note = 'n'", filter="order_id < 2")
    rest.write(build_only=True)
    before = {}

    def upgrade():
        other_writer.upgrade(rest.table)
        if not at_the_commit:
            rest.append(orders(4, 1))
            before.update(by_id(rest))

    if at_the_commit:
        rest.front.on_commits = [lambda apply: (upgrade(), apply())[1]]
    else:
        upgrade()
    rest.write()
    if before:
        assert by_id(rest) == changed(before, rest, lambda row: row["order_id"] < 2, note="n")
    else:
        assert sorted(row[LAST_UPDATED] for row in by_id(rest).values()) == [1, 1, 2, 2]


@pytest.mark.system
def test_a_preview_from_before_the_ids_is_built_again(rest):
    other_writer.upgrade(rest.orders(orders(0, 4), orders(4, 4)).table)
    rest.prepare(key="order_id", set="note = 'n'")
    rest.preview()
    rest.append(orders(8, 1))
    before = by_id(rest)
    shown = rest.preview().snapshot_id
    previewed = readers.duckdb_places(rest.table, shown).values()
    notes = {key: "n" if row["order_id"] < 8 else None for key, row in before.items()}
    assert {row[ROW_ID]: row["note"] for row in previewed} == notes
    rest.write()
    assert {key: row["note"] for key, row in by_id(rest).items()} == notes


def test_undo_follows_the_row_id_with_no_key_and_no_snapshot(rest):
    rest.orders([(1, "DE"), (1, "DE", None, "n"), (1, "DE")], properties=dict(V3))
    rest.prepare(set="note = 'n'")
    rest.write()
    other_writer.update(rest.table, {place_of(rest, 0): {"country": "FR"}})
    other_writer.compact(rest.table)
    rest.expire()
    before = by_id(rest)
    rest.undo(0)
    assert by_id(rest) == changed(before, rest, lambda row: row[ROW_ID] != 1, note=None)


def test_a_row_with_another_id_is_another_row(rest):
    rest.orders(orders(0, 3), properties=dict(V3))
    rest.prepare(key="order_id", set="note = 'n'")
    rest.write()
    other_writer.upsert(rest.table, [{"order_id": 1, "country": "DE", "note": "n"}], ["order_id"])
    before = by_id(rest)
    with pytest.raises(Refused, match="1 row that others have changed or deleted"):
        rest.undo(0)
    rest.undo(0, skip_changed=True)
    assert by_id(rest) == changed(before, rest, lambda row: row["order_id"] != 1, note=None)


@pytest.mark.parametrize("compacted", [False, True])
def test_the_undo_of_a_damaged_commit_restores_the_ids(rest, compacted):
    rest.orders([(1, "DE"), (1, "DE"), (2, "DE"), (2, "DE"), (3, "DE")], properties=dict(V3))
    before, honest = by_id(rest), Lineage.inheriting

    def with_two_swapped(*arguments):
        lineage = honest(*arguments)
        return Lineage(lineage.row_ids[[0, 1, 2, 4, 3]], lineage.last_updated)

    rest.prepare(set="note = 'n'", where="order_id=1")
    with (
        patch.object(Lineage, "inheriting", with_two_swapped),
        faults.unverified(),
    ):
        rest.write()
    assert by_id(rest)[3]["order_id"] == 3
    if compacted:
        other_writer.compact(rest.table)
    rest.undo(0)
    assert by_id(rest) == changed(before, rest, lambda row: row[ROW_ID] != 2)


def test_a_damaged_vector_is_refused():
    content, span = puffin.encode_file("a.parquet", BitMap([1, 70_000]))
    blob = content[span.start : span.stop]
    assert puffin.decode_vector(blob) == BitMap([1, 70_000])
    with pytest.raises(ValueError, match="checksum"):
        puffin.decode_vector(blob[:-5] + b"\x7f" + blob[-4:])
    with pytest.raises(ValueError, match="no deletion vector"):
        puffin.decode_vector(content[: len(span)])
