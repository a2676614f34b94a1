"""A model of a table that knows which row is which, even among rows that look the same. No I/O.

It holds what an undo may do and what it must do. The only stranger that an undo may take for the batch's own row is one
that came after the prepare and that nothing stored tells from it: its successor under a unique key, or its exact copy.
"""

from collections import Counter
from dataclasses import dataclass, field
from itertools import product


@dataclass(eq=False)
class Row:
    """The object is the identity."""

    cells: dict
    place: tuple | None = None


@dataclass
class Batch:
    before: dict
    """For each row that it changed, the cells that it replaced."""
    prepared: dict
    written: dict
    """Every row of the table with its cells, at the prepare and just after the commit."""
    places: dict
    columns: set
    refilled: set = field(default_factory=set)
    """The columns of later fills and undos."""
    expired: bool = False


def counted(rows):
    return Counter(tuple(sorted(cells.items())) for cells in rows)


class Model:
    def __init__(self, key):
        self.key, self.rows, self.batches, self.defaults = key, [], {}, {}

    def cells(self):
        return {row: row.cells for row in self.rows}

    def locate(self, stored):
        """Require that the table holds exactly these rows, and learn where. Equal rows that moved keep their order."""
        assert counted(stored.values()) == counted(row.cells for row in self.rows)
        moved = [row for row in self.rows if stored.get(row.place) != row.cells]
        taken = {row.place for row in self.rows if row not in moved}
        free = sorted(stored.keys() - taken)
        for row in sorted(moved, key=lambda row: row.place or ()):
            row.place = next(place for place in free if stored[place] == row.cells)
            free.remove(row.place)

    def add_column(self, name, default):
        self.defaults[name] = default
        for row in self.rows:
            row.cells = row.cells | {name: default}

    def commit(self, name, changes, columns, prepared, stored):
        before = {row: {column: row.cells[column] for column in cells} for row, cells in changes.items()}
        self._change(changes, columns, stored)
        self.batches[name] = Batch(before, prepared, self.cells(), {row: row.place for row in changes}, columns)

    def undo(self, name, stored, skip_changed):
        """Require that the table is as an honest undo leaves it. Return how many rows were restored."""
        batch, proven = self.batches[name], self.proven(name)
        choices = [self._stand_ins(batch, row) + [None] * (skip_changed and row not in proven) for row in batch.before]
        for chosen in product(*choices):
            changes = {row: cells for row, cells in zip(chosen, batch.before.values(), strict=True) if row}
            outcome = counted(row.cells | changes.get(row, {}) for row in self.rows)
            if len(changes) == len(chosen) - chosen.count(None) and outcome == counted(stored.values()):
                del self.batches[name]
                self._change(changes, batch.columns, stored)
                return len(changes)
        was, now = counted(self.cells().values()), counted(stored.values())
        raise AssertionError(f"The undo turned {was - now} into {now - was}. It could choose from {choices}.")

    def proven(self, name):
        """The batch's rows that are unchanged, and that one of the three proofs plainly covers."""
        batch = self.batches[name]
        return [
            row
            for row in batch.before
            if row in self.rows
            and self._as_written(batch, row, row)
            and not self._writers_since(batch, row, row)
            and (row.place == batch.places[row] or self._by_key(batch, row) or self._by_likeness(batch, row))
        ]

    def _change(self, changes, columns, stored):
        for row, cells in changes.items():
            row.cells = row.cells | cells
        for earlier in self.batches.values():
            earlier.refilled |= columns
        self.locate(stored)

    def _by_key(self, batch, row):
        return all(self._holders(batch, row, rows) == [row] for rows in (batch.prepared, batch.written, self.cells()))

    def _by_likeness(self, batch, row):
        then, now = (self._alike(batch, row, rows) for rows in (batch.written, self.cells()))
        return not batch.expired and set(then) <= set(now) and all(other.cells == row.cells for other in now)

    def _stand_ins(self, batch, row):
        if row in self.rows and row.place == batch.places[row]:
            return [row]
        now = self.cells()
        was_unique = [row] in (self._holders(batch, row, rows) for rows in (batch.prepared, batch.written))
        successors = self._holders(batch, row, now)
        strangers = self._alike(batch, row, now) + (successors if was_unique and len(successors) == 1 else [])
        found = [row] * (row in now) + [other for other in strangers if other not in batch.prepared]
        found = [other for other in found if self._as_written(batch, row, other)]
        return [other for other in found if not self._is_plainly_anothers(batch, row, other)]

    def _writers_since(self, batch, row, other):
        """The later batches that stand, and that wrote in `other` a cell which this batch wrote in `row`."""
        batches = list(self.batches.values())
        later = batches[[each is batch for each in batches].index(True) + 1 :]
        return [each for each in later if each.before.get(other, {}).keys() & batch.before[row].keys()]

    def _is_plainly_anothers(self, batch, row, other):
        has_a_twin = sum(each.cells == other.cells for each in self.rows) > 1
        return not has_a_twin and any(
            other.place == later.places[other] or (self._by_key(later, other) and self._as_written(later, other, other))
            for later in self._writers_since(batch, row, other)
        )

    def _as_written(self, batch, row, other):
        return all(other.cells[column] == batch.written[row][column] for column in batch.before[row])

    def _holders(self, batch, row, rows):
        key = batch.written[row].get(self.key)
        return [other for other, cells in rows.items() if key is not None and cells[self.key] == key]

    def _alike(self, batch, row, rows):
        def likeness(cells):
            return {name: cell for name, cell in (self.defaults | cells).items() if name not in batch.refilled}

        return [other for other, cells in rows.items() if likeness(cells) == likeness(batch.written[row])]
