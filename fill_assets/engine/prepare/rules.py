"""The rules of a fill, applied to the candidates of one range of rows. No I/O but through `ReadExisting`.

A cell is filled if it is NULL, and the source rows of its version agree on a value that fits its column.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fill_assets.engine.cells import Mask, decoded, merged, not_null, only, pick, row_names, same, single, spelled
from fill_assets.engine.prepare import candidates as c
from fill_assets.engine.prepare.fill_file import is_blanked
from fill_assets.engine.sources.lossless import Typed, optional_fields, refusing, typed
from fill_assets.engine.sources.values import Values
from fill_assets.iceberg.new_columns import FieldPath
from fill_assets.iceberg.positions import Indices
from fill_assets.request import OnNull
from fill_assets.state.spec import EXISTING

ReadExisting = Callable[[Indices, Sequence[str]], pa.Table]
"""Reads these columns of the rows with these numbers."""


@dataclass
class Decision:
    changes: dict[str, pa.Array] = field(default_factory=dict)
    """The columns of fill.parquet, and the number of each row in the table."""
    conflicts: dict[str, pa.Table] = field(default_factory=dict)
    refusals: list[pa.Table] = field(default_factory=list)
    left: list[Indices] = field(default_factory=list)
    """The numbers of the rows with a conflict or a refusal."""
    drift: dict[str, dict[str, str | None]] = field(default_factory=dict)
    counts: Counter[tuple[str, str]] = field(default_factory=Counter)
    """By the receipt's field, and column."""


def decide(candidates: pa.Table, values: Values, schema: pa.Schema, existing: ReadExisting) -> Decision:
    return _Decider(candidates, values, schema, existing).decide()


class _Decider:
    """Every mask and array here has one element for each of `rows`."""

    def __init__(self, candidates: pa.Table, values: Values, schema: pa.Schema, existing: ReadExisting) -> None:
        self.values, self.spec, self.schema, self.read_existing = values, values.spec, schema, existing
        self.decision = Decision()
        self.rivals = candidates.filter(candidates[c.BITS].to_numpy() & c.SEVERAL_SOURCE_ROWS != 0)
        """Every candidate of the rows that have several, in table order."""
        if self.rivals.num_rows:
            self.rivals = self.rivals.sort_by([(c.ROW, "ascending"), (c.ORIGIN, "ascending")])
        self.rows = candidates
        """The first candidate of each row, in table order."""
        numbers = candidates[c.ROW].to_numpy()
        if not (np.diff(numbers) > 0).all():
            order = np.argsort(numbers, kind="stable")
            self.rows = candidates.take(order[np.diff(numbers[order], prepend=-1) != 0])
        self.numbers, self.bits = self.rows[c.ROW].to_numpy(), self.rows[c.BITS].to_numpy()
        self.sampled, self.may_differ = self.bits & c.SAMPLED != 0, self.bits & c.MAY_DIFFER != 0
        self.sample = existing(self.numbers[self.sampled], self.spec.columns)
        self.replaceable = existing(self.numbers[self.may_differ], values.replaceable)

    def decide(self) -> Decision:
        changes = {c.ROW: pa.array(self.numbers), **{name: self._column(name) for name in self.spec.identity}}
        changed: dict[str, Mask] = {}
        for index, name in enumerate(self.spec.columns):
            agree = self._source_rows_agree(name)
            self._list_conflicts(name, ~agree)
            self._complete_structs(name)
            self._require_struct(name)
            is_null = self.bits & c.column_bit(index) != 0
            is_given = not_null(self._column(name)) | not_null(self._column(c.UNFIT + name))
            filled = self._fitting(name, is_null & is_given & agree)
            replaced, old = self._replacements(name, agree)
            self._compare_sample(name, agree & ~replaced)
            self._count("cells_by_column", name, filled)
            changed[name] = filled | replaced
            changes |= {name: only(self._column(name), changed[name]), EXISTING + name: old}
        rows = np.logical_or.reduce([np.zeros(len(self.numbers), bool), *changed.values()])
        kept = {name: cells for name, cells in changes.items() if cells is not None and cells.null_count < len(cells)}
        self.decision.changes = kept if rows.all() else {name: cells.filter(rows) for name, cells in kept.items()}
        for root in dict.fromkeys(path[0] for path in self.spec.fields):
            of_root = {path: changed[".".join(path)][rows] for path in self.spec.fields if path[0] == root}
            self._add_whole_struct(of_root, root)
        self._count("held_rows_sampled", "", self.sampled)
        self._count("rows_to_fill", "", rows)
        return self.decision

    def _column(self, name: str, of: pa.Table | None = None) -> pa.Array:
        table = self.rows if of is None else of
        if name in table.column_names:
            return single(table[name])
        kind = self.schema.field(name).type if name in self.schema.names else pa.large_string()
        return pa.nulls(table.num_rows, kind)

    def _count(self, name: str, column: str, cells: Mask) -> None:
        self.decision.counts[name, column] += int(cells.sum())

    def _source_rows_agree(self, name: str) -> Mask:
        """All source rows of the version agree on the column, NULL counting as a value."""
        agree = np.ones(len(self.numbers), bool)
        if self.rivals.num_rows:
            owners = np.searchsorted(self.numbers, self.rivals[c.ROW].to_numpy())
            for column in (name, c.UNFIT + name):
                agree[owners[~same(self._column(column, self.rivals), self._column(column).take(owners))]] = False
        return agree

    def _complete_structs(self, name: str) -> None:
        """Complete each struct from the existing one. Only then can a required field be found missing."""
        kind = self.schema.field(name).type
        if self.values.gives_in_part(name, kind):
            whole = _completed(self._column(name).cast(optional_fields(kind)), self._existing(name))
            self._revise(name, whole, typed(whole, kind))

    def _require_struct(self, name: str) -> None:
        for path in (path for path in self.spec.fields if ".".join(path) == name):
            new = self._column(name)
            stuck = not_null(new) & self._cannot_be_made(path)
            reason = "its struct is NULL, and has another field that is required"
            self._revise(name, new, refusing(Typed(new, {}), stuck, reason))

    def _cannot_be_made(self, path: FieldPath) -> Mask:
        """Where a struct on the way to the field is NULL, and has another field that is required."""
        kind, demanding = self.schema.field(path[0]).type, []
        for name in path[1:]:
            demanding.append(any(not sibling.nullable and sibling.name != name for sibling in kind))
            kind = kind.field(name).type
        stuck = np.zeros(len(self.numbers), bool)
        if any(demanding):
            cells = single(self.read_existing(self.numbers, path[:1])[0])
            for name, demands in zip(path[1:], demanding, strict=True):
                stuck |= ~not_null(cells) & demands
                cells = cells.flatten()[cells.type.get_field_index(name)]
        return stuck

    def _revise(self, name: str, given: pa.Array, result: Typed) -> None:
        """Replace a column's values. A cell that was refused before keeps its first reason."""
        columns = dict(zip(self.rows.column_names, self.rows.columns, strict=True))
        for column, cells in c.columns_of(name, given, result).items():
            columns[column] = cells if column == name else pc.coalesce(self._column(column), cells)
        self.rows = pa.table(columns)

    def _add_whole_struct(self, changed: dict[FieldPath, Mask], root: str) -> None:
        """Add a struct as it will be and as it is, since a write or an undo sees no single field."""
        changes = self.decision.changes
        if not (rows := np.logical_or.reduce(list(changed.values()))).any():
            return
        new = old = single(self.read_existing(changes[c.ROW].to_numpy()[rows], [root])[root])
        for path, mask in changed.items():
            cells = changes.get(".".join(path))
            new = _with_field(new, path[1:], None if cells is None else cells.filter(rows), mask[rows])
        changes |= {name: pick(side, np.cumsum(rows) - 1, rows) for name, side in ((root, new), (EXISTING + root, old))}

    def _fitting(self, name: str, wanted: Mask) -> Mask:
        """The wanted cells, less those whose value cannot take the column's type, which are refused."""
        text = self._column(c.UNFIT + name)
        unfit = wanted & not_null(text)
        self._refuse("refused_wrong_type_by_column", name, unfit, text, self._column(c.REASON + name))
        return wanted & ~unfit

    def _replacements(self, name: str, agree: Mask) -> tuple[Mask, pa.Array | None]:
        """The cells whose existing value is replaced, and those values."""
        if name not in self.values.replaceable:
            return np.zeros(len(agree), bool), None
        existing, new = self._existing(name), self._column(name)
        differs = self._fitting(name, agree & not_null(existing) & ~same(existing, new))
        if name in self.spec.overwrite:
            blanks = differs & ~not_null(new) & (self.values.null_rule(name) != OnNull.KEEP)
            replaced, reason = differs & not_null(new), "the column is required, so it cannot be blanked"
            self._count("partly_blanked_by_column", name, replaced & is_blanked(new, existing))
            if self.schema.field(name).nullable:
                self._count("blanked_by_column", name, blanks)
                replaced |= blanks
            else:
                self._refuse("refused_wrong_type_by_column", name, blanks, new, pa.repeat(reason, len(new)))
        else:
            rule, differs = self.values.rules[name], differs & not_null(new)
            replaced = differs.copy()
            sides = (side.filter(differs).to_pylist() for side in (new, existing))
            replaced[differs] = list(map(rule.may_replace, *sides))
            reasons = pa.repeat(rule.refusal, len(new))
            self._refuse("refused_not_additive_by_column", name, differs & ~replaced, new, reasons)
        self._count("replaced_by_column", name, replaced)
        return replaced, only(existing, replaced)

    def _list_conflicts(self, name: str, disagree: Mask) -> None:
        if not disagree.any():
            return
        numbers = self.numbers[disagree]
        rivals = self.rivals.filter(np.isin(self.rivals[c.ROW].to_numpy(), numbers))
        starts = pa.array(np.append(np.searchsorted(rivals[c.ROW].to_numpy(), numbers), rivals.num_rows))
        given = pc.coalesce(*(spelled(self._column(n, rivals)) for n in (name, c.UNFIT + name)))
        origins, values = (pa.LargeListArray.from_arrays(starts, cells) for cells in (single(rivals[c.ORIGIN]), given))
        self.decision.conflicts[name] = self._listing(name, disagree, {"keys": origins, "values": values})

    def _compare_sample(self, name: str, comparable: Mask) -> None:
        """Existing values that differ from the source's show that it has drifted from whatever wrote them."""
        costly = name in self.values.formulas and self.values.formulas[name].is_costly
        if costly or name in self.spec.overwrite or not self.sampled.any():
            return
        existing, new = single(self.sample[name]), decoded(self._column(name).filter(self.sampled))
        complete = self.values.complete and name not in self.values.renames
        compared = comparable[self.sampled] & not_null(existing) & (not_null(new) | complete)
        differing = compared & ~same(existing, new)
        self._count("held_compared_by_column", name, compared)
        self._count("held_mismatches_by_column", name, differing)
        for at in np.flatnonzero(differing)[:1]:
            was, now = (spelled(side[at : at + 1])[0].as_py() for side in (existing, new))
            index = np.flatnonzero(self.sampled)[at]
            [row] = row_names(self.rows.slice(index, 1), self.spec.key)
            hint = self.values.rules[name].hint(was) if name in self.values.rules else None
            if (refused := self._column(c.UNFIT + name)[index].as_py()) is not None:
                reason = self._column(c.REASON + name)[index].as_py()
                now, hint = refused, f"That value was refused ({reason}), so check the source."
            self.decision.drift[name] = {"column": name, "row": row, "held": was, "read": now, "hint": hint}

    def _existing(self, name: str) -> pa.Array:
        return pick(self.replaceable[name], np.cumsum(self.may_differ) - 1, self.may_differ)

    def _refuse(self, count: str, name: str, refused: Mask, given: pa.Array, reasons: pa.Array) -> None:
        if refused.any():
            cells = {"value": spelled(given.filter(refused)), "reason": reasons.filter(refused)}
            self.decision.refusals.append(self._listing(name, refused, cells))
            self._count(count, name, refused)

    def _listing(self, name: str, rows: Mask, cells: dict[str, pa.Array]) -> pa.Table:
        self.decision.left.append(self.numbers[rows])
        identity = {column: decoded(self._column(column).filter(rows)) for column in self.spec.identity}
        own = {"column": pa.repeat(name, int(rows.sum())), **cells}
        return pa.table(identity | {self.spec.own(column): cells for column, cells in own.items()})


def _completed(new: pa.Array, existing: pa.Array) -> pa.Array:
    """Each struct of `new`, with what `existing` has in the fields that it leaves NULL, at any depth."""
    if not pa.types.is_struct(new.type):
        return new
    fields = [
        merged(kept.cast(given.type), np.arange(len(new)), _completed(given, kept), not_null(given))
        for given, kept in zip(new.flatten(), existing.flatten(), strict=True)
    ]
    return pa.StructArray.from_arrays(fields, fields=list(new.type), mask=new.is_null())


def _with_field(struct: pa.Array, path: FieldPath, new: pa.Array | None, changed: Mask) -> pa.Array:
    """Put new values in one field. A struct that was NULL is made, with its other fields NULL."""
    fields, place = struct.flatten(), struct.type.get_field_index(path[0])
    if len(path) > 1:
        fields[place] = _with_field(fields[place], path[1:], new, changed)
    else:
        cells = pa.nulls(len(struct), fields[place].type) if new is None else new
        fields[place] = merged(fields[place], np.arange(len(struct)), cells, changed)
    return pa.StructArray.from_arrays(fields, fields=list(struct.type), mask=pa.array(~(not_null(struct) | changed)))
