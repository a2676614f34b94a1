"""The rules of a fill, applied to the candidates of one range of rows. No I/O but through `held`.

A cell is filled if `same_version`, `wants_value` and `source_rows_agree` all hold. Every mask and array here has one
element for each row of `Matched.rows`.
"""

from collections import Counter
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fill_assets.engine.cells import Mask, completed, decoded, not_null, only, pick, row_names, same, single, spelled
from fill_assets.engine.prepare import candidates as c
from fill_assets.engine.prepare.fill_file import is_blanked
from fill_assets.engine.prepare.struct_fields import ReadExisting, cannot_be_made, whole_structs
from fill_assets.engine.sources.lossless import Typed, optional_fields, refusing, typed
from fill_assets.engine.sources.values import Values
from fill_assets.request import OnNull
from fill_assets.state.spec import EXISTING


@dataclass(frozen=True)
class Matched:
    """Table rows in order, each with the first copy of its version."""

    rows: pa.Table
    rivals: pa.Table
    """Every copy of the rows that have several, in the same order."""
    schema: pa.Schema

    def flagged(self, bit: np.uint64) -> Mask:
        return np.asarray(self.rows[c.BITS].to_numpy() & bit != 0)

    def column(self, name: str, of: pa.Table | None = None) -> pa.Array:
        table = self.rows if of is None else of
        if name in table.column_names:
            return single(table[name])
        return pa.nulls(
            table.num_rows, self.schema.field(name).type if name in self.schema.names else pa.large_string()
        )


@dataclass
class Decision:
    changes: dict[str, pa.Array] = field(default_factory=dict)
    """The columns of fill.parquet, and the number of each row in the table."""
    conflicts: dict[str, pa.Table] = field(default_factory=dict)
    refusals: list[pa.Table] = field(default_factory=list)
    drift: dict[str, dict[str, str | None]] = field(default_factory=dict)
    counts: Counter[tuple[str, str]] = field(default_factory=Counter)
    """By the receipt's field, and column."""


def same_version(candidates: pa.Table, schema: pa.Schema) -> Matched:
    """A copy's version equals the row's. The join has seen to that, and this brings each row's copies together."""
    numbers = candidates[c.ROW].to_numpy()
    rivals = candidates.filter(candidates[c.BITS].to_numpy() & c.SEVERAL_SOURCE_ROWS != 0)
    if rivals.num_rows:
        rivals = rivals.sort_by([(c.ROW, "ascending"), (c.ORIGIN, "ascending")])
    if not (np.diff(numbers) > 0).all():
        order = np.argsort(numbers, kind="stable")
        candidates = candidates.take(order[np.diff(numbers[order], prepend=-1) != 0])
    return Matched(candidates, rivals, schema)


def wants_value(matched: Matched, name: str, index: int) -> Mask:
    """The cell is NULL, and the copies state a value."""
    stated = not_null(matched.column(name)) | not_null(matched.column(c.UNFIT + name))
    return matched.flagged(c.column_bit(index)) & stated


def source_rows_agree(matched: Matched, name: str) -> Mask:
    """All copies of the version agree on the column, NULL counting as a value."""
    agree, rivals = np.ones(matched.rows.num_rows, bool), matched.rivals
    if rivals.num_rows:
        owners = np.searchsorted(matched.rows[c.ROW].to_numpy(), rivals[c.ROW].to_numpy())
        for column in (name, c.UNFIT + name):
            agree[owners[~same(matched.column(column, rivals), matched.column(column).take(owners))]] = False
    return agree


def decide(candidates: pa.Table, values: Values, schema: pa.Schema, held: ReadExisting) -> Decision:
    matched = same_version(candidates, schema)
    judge, numbers = _ColumnRules(matched, values, held), matched.rows[c.ROW].to_numpy()
    changes = {c.ROW: pa.array(numbers), **{name: matched.column(name) for name in values.spec.identity}}
    changed = np.zeros(len(numbers), bool)
    for index, name in enumerate(values.spec.columns):
        agree = source_rows_agree(matched, name)
        judge.list_conflicts(name, ~agree)
        judge.keep_unstated_fields(name)
        judge.require_its_struct(name)
        filled = judge.fitting(name, wants_value(judge.matched, name, index) & agree)
        replaced, old = judge.replacements(name, agree)
        judge.compare_sample(name, agree & ~replaced)
        judge.count("cells_by_column", name, filled)
        changes |= {name: only(judge.matched.column(name), filled | replaced), EXISTING + name: old}
        changed |= filled | replaced
    kept = {name: cells for name, cells in changes.items() if cells is not None and cells.null_count < len(cells)}
    judge.decision.changes = kept if changed.all() else {name: cells.filter(changed) for name, cells in kept.items()}
    if values.spec.fields and changed.any():
        judge.decision.changes |= whole_structs(judge.decision.changes, values.spec, held)
    judge.count("rows_to_fill", "", changed)
    return judge.decision


class _ColumnRules:
    """What becomes of the cells that are not simply filled: replaced, refused, in conflict, or compared for drift."""

    def __init__(self, matched: Matched, values: Values, held: ReadExisting) -> None:
        self.matched, self.values, self.spec, self.decision = matched, values, values.spec, Decision()
        self.sampled, self.may_differ = matched.flagged(c.SAMPLED), matched.flagged(c.MAY_DIFFER)
        self.held, numbers = held, matched.rows[c.ROW].to_numpy()
        self.sample = held(numbers[self.sampled], self.spec.columns)
        self.replaceable = held(numbers[self.may_differ], values.replaceable)
        self.count("held_rows_sampled", "", self.sampled)

    def count(self, name: str, column: str, cells: Mask) -> None:
        self.decision.counts[name, column] += int(cells.sum())

    def keep_unstated_fields(self, name: str) -> None:
        """Complete each struct from the held one. Only then can a required field be found missing."""
        kind = self.matched.schema.field(name).type
        if not self.values.states_in_part(name, kind):
            return
        whole = completed(self.matched.column(name).cast(optional_fields(kind)), self._held(name))
        self._restate(name, c.columns_of(name, whole, typed(whole, kind)))

    def require_its_struct(self, name: str) -> None:
        for path in (path for path in self.spec.fields if ".".join(path) == name):
            new, numbers = self.matched.column(name), self.matched.rows[c.ROW].to_numpy()
            stuck = not_null(new) & cannot_be_made(path, numbers, self.matched.schema, self.held)
            reason = "its struct is NULL, and has another field that is required"
            self._restate(name, c.columns_of(name, new, refusing(Typed(new, {}), stuck, reason)))

    def _restate(self, name: str, restated: dict[str, pa.Array]) -> None:
        columns = dict(zip(self.matched.rows.column_names, self.matched.rows.columns, strict=True))
        for column, cells in restated.items():
            columns[column] = cells if column == name else pc.coalesce(self.matched.column(column), cells)
        self.matched = replace(self.matched, rows=pa.table(columns))

    def fitting(self, name: str, wanted: Mask) -> Mask:
        """The wanted cells, less those whose value cannot take the column's type, which are refused."""
        unfit = wanted & not_null(text := self.matched.column(c.UNFIT + name))
        self._refuse("refused_wrong_type_by_column", name, unfit, text, self.matched.column(c.REASON + name))
        return wanted & ~unfit

    def replacements(self, name: str, agree: Mask) -> tuple[Mask, pa.Array | None]:
        """The cells whose held value is replaced, and those values."""
        if name not in self.values.replaceable:
            return np.zeros(len(agree), bool), None
        held, new = self._held(name), self.matched.column(name)
        differs = self.fitting(name, agree & not_null(held) & ~same(held, new))
        if name in self.spec.overwrite:
            blanks = differs & ~not_null(new) & (self.values.null_rule(name) != OnNull.KEEP)
            replaced, reason = differs & not_null(new), "the column is required, so it cannot be blanked"
            self.count("partly_blanked_by_column", name, replaced & is_blanked(new, held))
            if self.matched.schema.field(name).nullable:
                self.count("blanked_by_column", name, blanks)
                replaced |= blanks
            else:
                self._refuse("refused_wrong_type_by_column", name, blanks, new, pa.repeat(reason, len(new)))
        else:
            rule, differs = self.values.rules[name], differs & not_null(new)
            replaced = differs.copy()
            replaced[differs] = list(map(rule.may_replace, *(side.filter(differs).to_pylist() for side in (new, held))))
            self._refuse(
                "refused_not_additive_by_column", name, differs & ~replaced, new, pa.repeat(rule.refusal, len(new))
            )
        self.count("replaced_by_column", name, replaced)
        return replaced, only(held, replaced)

    def list_conflicts(self, name: str, disagree: Mask) -> None:
        if not disagree.any():
            return
        rows, rivals = self.matched.rows.filter(disagree), self.matched.rivals
        rivals = rivals.filter(np.isin(rivals[c.ROW].to_numpy(), rows[c.ROW].to_numpy()))
        starts = pa.array(np.append(np.searchsorted(rivals[c.ROW].to_numpy(), rows[c.ROW].to_numpy()), rivals.num_rows))
        stated = pc.coalesce(*(spelled(self.matched.column(n, rivals)) for n in (name, c.UNFIT + name)))
        lists = [pa.LargeListArray.from_arrays(starts, cells) for cells in (single(rivals[c.ORIGIN]), stated)]
        self.decision.conflicts[name] = self._listing(name, disagree, dict(zip(("keys", "values"), lists, strict=True)))

    def compare_sample(self, name: str, comparable: Mask) -> None:
        """Held values that differ from the source's show that it has drifted from whatever wrote them."""
        costly = name in self.values.formulas and self.values.formulas[name].is_costly
        if costly or name in self.spec.overwrite or not self.sampled.any():
            return
        held, new = single(self.sample[name]), decoded(self.matched.column(name).filter(self.sampled))
        complete = self.values.complete and name not in self.values.renames
        compared = comparable[self.sampled] & not_null(held) & (not_null(new) | complete)
        differing = compared & ~same(held, new)
        self.count("held_compared_by_column", name, compared)
        self.count("held_mismatches_by_column", name, differing)
        for at in np.flatnonzero(differing)[:1]:
            was, now = (spelled(side[at : at + 1])[0].as_py() for side in (held, new))
            [row] = row_names(self.matched.rows.slice(np.flatnonzero(self.sampled)[at], 1), self.spec.key)
            hint = self.values.rules[name].hint(was) if name in self.values.rules else None
            in_rows = np.flatnonzero(self.sampled)[at]
            if (refused := self.matched.column(c.UNFIT + name)[in_rows].as_py()) is not None:
                reason = self.matched.column(c.REASON + name)[in_rows].as_py()
                now, hint = refused, f"That value was refused ({reason}), so check the source."
            self.decision.drift[name] = {"column": name, "row": row, "held": was, "read": now, "hint": hint}

    def _held(self, name: str) -> pa.Array:
        return pick(self.replaceable[name], np.cumsum(self.may_differ) - 1, self.may_differ)

    def _refuse(self, count: str, name: str, refused: Mask, stated: pa.Array, reasons: pa.Array) -> None:
        if refused.any():
            cells = {"value": spelled(stated.filter(refused)), "reason": reasons.filter(refused)}
            self.decision.refusals.append(self._listing(name, refused, cells))
            self.count(count, name, refused)

    def _listing(self, name: str, rows: Mask, cells: dict[str, pa.Array]) -> pa.Table:
        identity = {column: decoded(self.matched.column(column).filter(rows)) for column in self.spec.identity}
        own = {"column": pa.repeat(name, int(rows.sum())), **cells}
        return pa.table(identity | {self.spec.own(column): cells for column, cells in own.items()})
