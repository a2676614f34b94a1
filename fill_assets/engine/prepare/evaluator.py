"""Evaluates formulas into candidates, and finds out whether a second fill would change their rows again."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from fill_assets.engine.cells import Mask, merged, not_null, pick
from fill_assets.engine.prepare import candidates as c
from fill_assets.engine.prepare.rules import decide
from fill_assets.engine.sources.function.formula import Function, functions_of
from fill_assets.engine.sources.lossless import Typed, is_text
from fill_assets.engine.sources.values import NOT_EVALUATED, Values
from fill_assets.errors import Refused
from fill_assets.iceberg.positions import Indices
from fill_assets.iceberg.rows import SLICE_BYTES
from fill_assets.reporter import Reporter
from fill_assets.state.spec import EXISTING

_FIRST_PIECE_ROWS, _MOST_PIECE_ROWS = 256, 1 << 18


class Piece(NamedTuple):
    candidates: pa.Table
    is_idempotent: bool


class Evaluator:
    def __init__(self, values: Values, schema: pa.Schema) -> None:
        spec = values.spec
        self.values = replace(values, source_rows=None)  # So it is small enough to send to a worker.
        self.schema = schema
        self.reads = {*spec.identity, *spec.columns, *values.reads, *map(spec.root_of, spec.columns)}
        self.may_feed_on_itself = bool(values.replaceable or values.reads & set(spec.whole.columns))
        self.functions = functions_of(values)
        """With any, it stays in this process, where their results are kept. Only the calls go to a cluster."""
        overwritten = {spec.root_of(name) for name in spec.overwrite}
        self.is_idempotent = not any(overwritten.intersection(function.reads) for function in self.functions)
        """As far as the rows so far show. A function is never tried on its own results, so what it reads decides."""
        self._source_typing = values.source_rows[0].typing if values.source_rows else None
        self._piece_rows = _FIRST_PIECE_ROWS

    def with_replaceable(self, bits: c.Bits, rows: pa.RecordBatch) -> c.Bits:
        for name in self.values.replaceable:
            bits = bits | not_null(rows[name]) * c.MAY_DIFFER
        return bits

    @contextmanager
    def running(self, reporter: Reporter) -> Iterator[None]:
        """Functions can be called only within this block. Leaving it stops every thread that is still in one."""
        with ExitStack() as stack:
            for function in self.functions:
                stack.enter_context(function.running(reporter))
            yield

    def pieces(self, numbers: Indices, rows: pa.RecordBatch, bits: c.Bits) -> Iterator[Piece]:
        """The candidates of rows with these ascending numbers. Those of one row stay together.

        Values may be far wider than what they come from, so each piece is sized by the bytes of the one before.
        """
        start = 0
        while start < len(numbers):
            end = int(np.searchsorted(numbers, numbers[start : start + self._piece_rows][-1], side="right"))
            some = rows[start:end]
            columns = self._computed(some, bits[start:end])
            if self.may_feed_on_itself and self.is_idempotent and self._changes_twice(some, columns):
                self.is_idempotent = False
            origins = {c.ORIGIN: some[c.ORIGIN]} if c.ORIGIN in some.column_names else {}
            piece = pa.table({c.ROW: numbers[start:end], **origins, **columns})
            fitting = max(1, SLICE_BYTES * piece.num_rows // piece.nbytes)
            self._piece_rows = min(fitting, 16 * self._piece_rows, _MOST_PIECE_ROWS)
            start = end
            yield Piece(piece, self.is_idempotent)

    def _computed(self, rows: pa.RecordBatch, bits: c.Bits, again: bool = False) -> dict[str, pa.Array]:
        values = self.values
        columns = {c.BITS: pa.array(bits), **{name: rows[name] for name in values.spec.identity}}
        columns |= {n.removeprefix(c.RENAMED): rows[n] for n in rows.column_names if n.startswith(c.RENAMED)}
        called: dict[str, Typed] = {}
        for name, formula in values.formulas.items():
            if name in values.renames or (again and formula.is_costly):
                continue
            wanted = self._could_change(name, bits) if formula.is_costly else c.looked_at(values, name, bits)
            if not wanted.any():
                continue
            some = rows if wanted.all() else rows.filter(wanted)
            if isinstance(formula, Function) and name not in called:
                called |= self._called(formula, rows, bits)
            results = called.get(name) or formula.evaluate(some, self.schema.field(name).type, again)
            found = self._candidates(name, some, results)
            at = np.cumsum(wanted) - 1
            columns |= found if wanted.all() else {n: pick(cells, at, wanted) for n, cells in found.items()}
        return columns

    def _could_change(self, name: str, bits: c.Bits) -> Mask:
        is_null = bits & c.column_bit(self.values.spec.columns.index(name)) != 0
        return np.asarray(is_null | (name in self.values.replaceable))

    def _called(self, function: Function, rows: pa.RecordBatch, bits: c.Bits) -> dict[str, Typed]:
        """Call once for each row with a cell that could change, and give each column the results for its such cells."""
        wanted = {name: self._could_change(name, bits) for name in function.columns}
        due = np.logical_or.reduce(list(wanted.values()))
        results, reasons = function.evaluate(rows if due.all() else rows.filter(due), function.type_in(self.schema))
        return {name: _filtered(function.part_for(name, results), reasons, own[due]) for name, own in wanted.items()}

    def _candidates(self, name: str, rows: pa.RecordBatch, evaluated: Typed) -> dict[str, pa.Array]:
        formula, kind = self.values.formulas[name], self.schema.field(name).type
        results, failures = evaluated
        for doubts in (rows[c.DOUBT + read] for read in formula.source_reads if c.DOUBT + read in rows.column_names):
            failures = failures | {int(at): doubts[at].as_py() for at in np.flatnonzero(not_null(doubts))}
        if formula.is_costly:
            result = Typed(results, {})
            if skipped := [at for at, reason in failures.items() if reason == NOT_EVALUATED]:
                failures = {at: reason for at, reason in failures.items() if reason != NOT_EVALUATED}
                if name in self.values.replaceable:  # A NULL would blank the cell.
                    at = np.array(sorted(skipped))
                    result = Typed(merged(results, at, rows[name].take(at), np.ones(len(at), bool)), {})
        elif self._source_typing and formula.source_reads and is_text(results.type):  # Its file may have spelled it.
            result = self._source_typing(results.cast(pa.large_string()), kind)
        else:
            result = self.values.typed(name, results, kind)
        return c.columns_of(name, results, result, failures)

    def _changes_twice(self, rows: pa.RecordBatch, columns: dict[str, pa.Array]) -> bool:
        """Whether a second fill would change any of these rows, once they are filled from their candidates."""
        changes = self._changes(rows, columns)
        if not len(changes[c.ROW]):
            return False
        filled = self._applied(rows, changes)
        bits = self.with_replaceable(c.null_bits(filled, self.values.spec.columns), filled)
        try:
            return len(self._changes(filled, self._computed(filled, bits, again=True), again=True)[c.ROW]) > 0
        except Refused:  # The expressions cannot take their own results, as when a number overflows.
            return True

    def _changes(self, rows: pa.RecordBatch, columns: dict[str, pa.Array], again: bool = False) -> dict[str, pa.Array]:
        """What the rules make of the candidates, each taken for a row of its own and numbered by its index."""

        def existing(at: Indices, names: Sequence[str]) -> pa.Table:
            return pa.table(rows.select(names).take(at))

        bits = columns[c.BITS].to_numpy() & ~(c.SEVERAL_SOURCE_ROWS | c.SAMPLED)
        uncalled = {name: rows[name] for name, formula in self.values.formulas.items() if again and formula.is_costly}
        candidates = pa.table({c.ROW: np.arange(rows.num_rows), **columns, **uncalled, c.BITS: bits})
        return {c.ROW: pa.array([], pa.int64())} | decide(candidates, self.values, self.schema, existing).changes

    def _applied(self, rows: pa.RecordBatch, changes: dict[str, pa.Array]) -> pa.RecordBatch:
        at, spec = changes[c.ROW].to_numpy(), self.values.spec
        cells = {name: rows[name] for name in rows.column_names}
        for name in {*spec.columns, *spec.whole.columns}:
            new, old = (changes.get(column, pa.nulls(len(at), rows[name].type)) for column in (name, EXISTING + name))
            cells[name] = merged(rows[name], at, new, not_null(new) | not_null(old))
        return pa.record_batch(cells)


def _filtered(results: pa.Array, reasons: dict[int, str], kept: Mask) -> Typed:
    if kept.all():
        return Typed(results, reasons)
    places = np.cumsum(kept) - 1
    return Typed(results.filter(kept), {int(places[at]): reason for at, reason in reasons.items() if kept[at]})
