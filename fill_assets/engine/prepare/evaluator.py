"""Candidates whose values come from formulas, and whether computing them again would change their rows again."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np
import pyarrow as pa

from fill_assets.engine.cells import merged, not_null, pick
from fill_assets.engine.prepare import candidates as c
from fill_assets.engine.prepare.rules import decide
from fill_assets.engine.sources.lossless import Typed
from fill_assets.engine.sources.values import NOT_EVALUATED, Typing, Values
from fill_assets.errors import Refused
from fill_assets.iceberg.positions import Indices
from fill_assets.iceberg.rows import SLICE_BYTES
from fill_assets.reporter import Reporter
from fill_assets.state.spec import EXISTING

DOUBT = "\x1fdoubt "
"""Before the name of a copy's column: why that cell of its file could mean two things."""
RENAMED = "\x1frenamed "
"""Before the name of a candidate's column: its cells come from the source row as they are, typed by their own file."""
_FIRST_PIECE_ROWS, _MOST_PIECE_ROWS = 256, 1 << 18


def may_feed_on_itself(values: Values) -> bool:
    return bool(values.formulas) and bool(values.replaceable or values.reads & set(values.spec.whole.columns))


@runtime_checkable
class Running(Protocol):
    """A formula that is evaluated only within a block. Leaving it stops every thread that is still at it."""

    def running(self, reporter: Reporter) -> AbstractContextManager[None]: ...


class Piece(NamedTuple):
    candidates: pa.Table
    changes_twice: bool
    """Of these rows or earlier ones: a second fill would change some again."""


@dataclass
class Computing:
    values: Values
    schema: pa.Schema
    typing: Typing | None = None
    """That of the copies, if there are any."""
    changes_twice: bool = False
    _piece_rows: int = _FIRST_PIECE_ROWS

    @classmethod
    def of(cls, values: Values, schema: pa.Schema) -> "Computing":
        """It leaves the copies out, so that it is small enough to send to a worker."""
        return cls(replace(values, copies=None), schema, values.copies[0].typing if values.copies else None)

    @property
    def calls_a_function(self) -> bool:
        """It then stays here, where the results are kept, and only the calls go to a cluster."""
        return any(formula.is_costly for formula in self.values.formulas.values())

    @property
    def is_repeatable(self) -> bool:
        """As far as the rows so far show. A function is never tried on its own results, so what it reads decides."""
        spec = self.values.spec
        overwritten = {spec.root_of(name) for name in spec.overwrite}
        costly = (formula for formula in self.values.formulas.values() if formula.is_costly)
        return not (self.changes_twice or any(overwritten.intersection(formula.reads) for formula in costly))

    @property
    def names(self) -> set[str]:
        """The columns of a row that `candidates` needs."""
        spec = self.values.spec
        return {*spec.identity, *spec.columns, *self.values.reads, *map(spec.root_of, spec.columns)}

    def with_replaceable(self, bits: c.Bits, rows: pa.RecordBatch) -> c.Bits:
        for name in self.values.replaceable:
            bits = bits | not_null(rows[name]) * c.MAY_DIFFER
        return bits

    @contextmanager
    def running(self, reporter: Reporter) -> Iterator[None]:
        with ExitStack() as stack:
            for formula in self.values.formulas.values():
                if isinstance(formula, Running):
                    stack.enter_context(formula.running(reporter))
            yield

    def pieces(self, numbers: Indices, rows: pa.RecordBatch, bits: c.Bits) -> Iterator[Piece]:
        """The candidates of rows with these ascending numbers. Those of one row stay together.

        Values may be far wider than what they come from, so each piece is sized by the bytes of the one before.
        """
        start = 0
        while start < len(numbers):
            end = int(np.searchsorted(numbers, numbers[start : start + self._piece_rows][-1], side="right"))
            origins = {c.ORIGIN: rows[c.ORIGIN][start:end]} if c.ORIGIN in rows.column_names else {}
            piece = pa.table(
                {c.ROW: numbers[start:end], **origins, **self._candidates(rows[start:end], bits[start:end])}
            )
            fitting = max(1, SLICE_BYTES * piece.num_rows // piece.nbytes)
            self._piece_rows, start = min(fitting, 16 * self._piece_rows, _MOST_PIECE_ROWS), end
            yield Piece(piece, self.changes_twice)

    def _candidates(self, rows: pa.RecordBatch, bits: c.Bits) -> dict[str, pa.Array]:
        columns = self._computed(rows, bits)
        if may_feed_on_itself(self.values) and self.is_repeatable and self._changes_twice(rows, columns):
            self.changes_twice = True
        return columns

    def _computed(self, rows: pa.RecordBatch, bits: c.Bits, again: bool = False) -> dict[str, pa.Array]:
        values = self.values
        columns = {c.BITS: pa.array(bits), **{name: rows[name] for name in values.spec.identity}}
        columns |= {name.removeprefix(RENAMED): rows[name] for name in rows.column_names if name.startswith(RENAMED)}
        for name, formula in values.formulas.items():
            if name in values.renames:
                continue
            wanted = c.could_change(values, name, bits) if formula.is_costly else c.looked_at(values, name, bits)
            if wanted.any() and not (again and formula.is_costly):
                found = self._evaluated(name, rows if wanted.all() else rows.filter(wanted), again)
                at = np.cumsum(wanted) - 1
                columns |= found if wanted.all() else {n: pick(cells, at, wanted) for n, cells in found.items()}
        return columns

    def _evaluated(self, name: str, rows: pa.RecordBatch, again: bool) -> dict[str, pa.Array]:
        formula, kind = self.values.formulas[name], self.schema.field(name).type
        results, failures = formula.evaluate(rows, kind, again)
        for doubts in (rows[DOUBT + read] for read in formula.source_reads if DOUBT + read in rows.column_names):
            failures = failures | {int(at): doubts[at].as_py() for at in np.flatnonzero(not_null(doubts))}
        if formula.is_costly:
            result = Typed(results, {})
            if spared := [at for at, reason in failures.items() if reason == NOT_EVALUATED]:
                failures = {at: reason for at, reason in failures.items() if reason != NOT_EVALUATED}
                if name in self.values.replaceable:  # A NULL would blank the cell.
                    at = np.array(sorted(spared))
                    result = Typed(merged(results, at, rows[name].take(at), np.ones(len(at), bool)), {})
        elif self.typing and formula.source_reads and results.type in (pa.string(), pa.large_string()):
            result = self.typing(results.cast(pa.large_string()), kind)  # It may still be as its file spells it.
        else:
            result = self.values.typed(name, results, kind)
        return c.columns_of(name, results, result, failures)

    def _changes_twice(self, rows: pa.RecordBatch, columns: dict[str, pa.Array]) -> bool:
        """Whether a second fill would change any of these rows, once they are filled from their candidates."""
        if not len((changes := self._changes(rows, columns))[c.ROW]):
            return False
        filled = self._applied(rows, changes)
        bits = self.with_replaceable(c.null_bits(filled, self.values.spec.columns), filled)
        try:
            return len(self._changes(filled, self._computed(filled, bits, again=True), again=True)[c.ROW]) > 0
        except Refused:  # The expressions cannot take their own results, as when a number overflows.
            return True

    def _changes(self, rows: pa.RecordBatch, columns: dict[str, pa.Array], again: bool = False) -> dict[str, pa.Array]:
        """What the rules make of the candidates, each taken for a row of its own and numbered by its index."""

        def held(at: Indices, names: Sequence[str]) -> pa.Table:
            return pa.table(rows.select(names).take(at))

        bits = columns[c.BITS].to_numpy() & ~(c.SEVERAL_SOURCE_ROWS | c.SAMPLED)
        unasked = {name: rows[name] for name, formula in self.values.formulas.items() if again and formula.is_costly}
        candidates = pa.table({c.ROW: np.arange(rows.num_rows), **columns, **unasked, c.BITS: bits})
        return {c.ROW: pa.array([], pa.int64())} | decide(candidates, self.values, self.schema, held).changes

    def _applied(self, rows: pa.RecordBatch, changes: dict[str, pa.Array]) -> pa.RecordBatch:
        at, cells, spec = changes[c.ROW].to_numpy(), {name: rows[name] for name in rows.column_names}, self.values.spec
        for name in {*spec.columns, *spec.whole.columns}:
            new, old = (changes.get(column, pa.nulls(len(at), rows[name].type)) for column in (name, EXISTING + name))
            cells[name] = merged(rows[name], at, new, not_null(new) | not_null(old))
        return pa.record_batch(cells)
