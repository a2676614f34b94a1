"""A model of a table's rows with their row ids and sequence numbers, and of which rows an undo can prove."""

from collections import defaultdict
from dataclasses import dataclass, field, replace
from itertools import dropwhile

from tests.support.other_writer import LAST_UPDATED, ROW_ID


@dataclass(frozen=True)
class Row:
    """What is None is learned from the next reading. All else is held against it."""

    who: int
    cells: dict
    place: tuple | None = None
    row_id: int | None = None
    sequence: int | None = None

    def changed(self, cells):
        return replace(self, cells=self.cells | cells, place=None, sequence=None)


@dataclass
class Batch:
    fill: str
    column: str
    has_ids: bool
    before: dict = field(repr=False)
    """The earlier value of each row, by `who`."""
    written: dict = field(default_factory=dict, repr=False)
    """Each row as the batch left it, by `who`."""
    is_confused: bool = False
    """One of its rows had no id, and cannot be told from a twin with another past."""


class Model:
    def __init__(self, key):
        self.key, self.rows, self.batches, self.ids_given = key, [], {}, set()

    def judge(self, rows, reading, sequence):
        """Hold a reading, of stored cells by place, against these rows. Return them with what it adds.

        `sequence` is that of the last commit on v3, which each new or changed row must have. None is for a table
        whose rows have no ids.
        """
        if sequence is not None:
            rows = [replace(row, sequence=row.sequence or sequence) for row in rows]
            ids = [stored[ROW_ID] for stored in reading.values()]
            assert None not in ids
            assert len(set(ids)) == len(ids), "a row id is used twice"
        judged = []
        for row, place in self._paired(rows, reading):
            cells = dict(reading[place])
            row_id, updated = cells.pop(ROW_ID, None), cells.pop(LAST_UPDATED, None)
            assert cells == {name: row.cells.get(name) for name in cells}, row
            assert row.sequence in (None, updated), f"{row} has the sequence number {updated}"
            assert row.row_id is not None or row_id not in self.ids_given, f"{row} has the old id {row_id}"
            judged.append(Row(row.who, cells, place, row_id, updated))
        return judged

    def follow(self, reading, sequence):
        self.rows = self.judge(self.rows, reading, sequence)
        self.ids_given |= {row.row_id for row in self.rows} - {None}

    def _paired(self, rows, reading):
        """Each row with its place: by its id, or where it has stayed, or else by its cells."""
        by_id = {stored.get(ROW_ID): place for place, stored in reading.items()}
        names = [name for name in next(iter(reading.values()), ()) if name not in (ROW_ID, LAST_UPDATED)]
        places, twins = {}, defaultdict(list)
        for row in rows:
            if row.row_id is not None:
                assert row.row_id in by_id, f"{row} is lost, or has lost its id"
                places[row.who] = by_id[row.row_id]
            elif row.place in reading:
                places[row.who] = row.place
            else:
                twins[*map(row.cells.get, names), row.sequence].append(row)
        for place in [place for place in reading if place not in places.values()]:
            stored = reading[place]
            alike = twins[*map(stored.get, names), stored.get(LAST_UPDATED)]
            assert alike, f"{stored} is none of {[row for row in rows if row.who not in places]}"
            self._note_confusion(alike)
            places[alike.pop(0).who] = place
        assert [row for row in rows if row.who not in places] == [], "rows are lost"
        return [(row, places[row.who]) for row in rows]

    def _note_confusion(self, twins):
        for batch in self.batches.values():
            batch.is_confused |= len({batch.before.get(row.who, "not its row") for row in twins}) > 1

    def proven(self, batch):
        """The earlier value of each present row that an undo must restore, by `who`.

        A cell that a later batch has written is that batch's, even if it got the same value again.
        """
        later = list(dropwhile(lambda each: each is not batch, self.batches.values()))[1:]
        theirs = {who for each in later if each.column == batch.column for who in self._as_written(each)}
        return {who: before for who, before in self._as_written(batch).items() if who not in theirs}

    def _as_written(self, batch):
        found = {}
        for who, written in batch.written.items():
            for row in self.rows:
                is_as_written = row.cells[batch.column] == written.cells[batch.column]
                if is_as_written and self._is_same(batch, row, written):
                    found[row.who] = batch.before[who]
        return found

    def _is_same(self, batch, row, written):
        if batch.has_ids:
            return row.row_id == written.row_id
        return row.cells[self.key] == written.cells[self.key] if self.key else row.place == written.place

    def can_judge_undo(self, batch, unfilled):
        """With neither ids nor a key, a row may be proven by its likeness in the `unfilled` columns.

        The histories of alike rows have the model for that.
        """
        if batch.is_confused or not batch.written:
            return False
        if batch.has_ids or self.key:
            return True
        own, present = {row.place for row in batch.written.values()}, {row.place for row in self.rows}
        missing = [[row.cells[name] for name in unfilled] for row in batch.written.values() if row.place not in present]
        return not any([row.cells[name] for name in unfilled] in missing for row in self.rows if row.place not in own)
