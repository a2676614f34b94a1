"""The rules of a fill, applied to the candidates of one range of rows. No I/O but through `held`."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

from fill_assets.comments.record.columns import ATTACHMENTS, DATE, ID
from fill_assets.comments.record.profile import Profile
from fill_assets.comments.record.shapes import may_replace, shape_of
from fill_assets.comments.typed import as_column
from fill_assets.engine.prepare.fill_file import HELD
from fill_assets.engine.prepare.gather import OTHER_LIST, pick
from fill_assets.engine.prepare.matching import SAMPLED, SEVERAL_COPIES, column_bit, is_stated
from resources.catalog.positions import Indices

Mask = npt.NDArray[np.bool_]
Held = Callable[[Indices, Sequence[str]], pa.Table]

REFUSALS_SCHEMA = pa.schema([(ID, pa.string()), (DATE, pa.string()), ("column", pa.string())])
CONFLICTS_SCHEMA = REFUSALS_SCHEMA.append(pa.field("keys", pa.list_(pa.string()))).append(
    pa.field("values", pa.list_(pa.string()))
)
DRIFT_SCHEMA = pa.schema((name, pa.string()) for name in ("column", "row", "held", "read", "hint"))


@dataclass
class Decision:
    rows: Indices = field(default_factory=lambda: np.empty(0, np.int64))
    changes: dict[str, pa.Array] = field(default_factory=dict)
    conflicts: list[dict[str, object]] = field(default_factory=list)
    drift: dict[str, dict[str, object]] = field(default_factory=dict)
    refusals: list[pa.Table] = field(default_factory=list)
    counts: Counter[tuple[str, str]] = field(default_factory=Counter)
    """By the receipt's field, and column."""


def decide(candidates: pa.Table, profile: Profile, types: pa.Schema, held: Held) -> Decision:
    return _Range(candidates, profile, types, held).decide()


class _Range:
    """Every array here has one element per row of the table; `copy` points at that row's first candidate."""

    def __init__(self, candidates: pa.Table, profile: Profile, types: pa.Schema, held: Held) -> None:
        self.candidates, self.profile, self.types, self.held = candidates, profile, types, held
        numbers = candidates["_row"].to_numpy()
        self.order = np.argsort(numbers, kind="stable")
        self.starts = np.flatnonzero(np.diff(numbers[self.order], prepend=-1))
        self.copy = self.order[self.starts]
        self.row, self.bits = numbers[self.copy], candidates["_bits"].to_numpy()[self.copy]
        self.decision = Decision()

    def decide(self) -> Decision:
        agreed = self._agreement()
        written: dict[str, Mask] = {}
        for index, name in enumerate(self.profile.columns):
            is_null = self.bits & column_bit(index) != 0
            written[name] = is_null & agreed[name] & is_stated(self.candidates[name])[self.copy]
        replaced, held_lists = self._replacements(agreed.get(ATTACHMENTS))
        self._compare_sample(agreed, replaced)
        if ATTACHMENTS in written:
            written[ATTACHMENTS] = written[ATTACHMENTS] | replaced

        changed = np.flatnonzero(np.logical_or.reduce(list(written.values())))
        changes = {name: self.candidates[name].take(self.copy[changed]) for name in (ID, DATE)}
        keep = np.zeros(len(changed), bool)
        for name in self.profile.columns:
            changes[name] = self._typed(name, changed, written[name][changed])
            usable = is_stated(changes[name])
            keep |= usable
            self._refuse("refused_wrong_type_by_column", name, changed[written[name][changed] & ~usable])
            self.decision.counts["cells_by_column", name] = int(usable.sum())
        if ATTACHMENTS in written:
            changes[HELD] = pick(held_lists, np.cumsum(replaced[changed]) - 1, replaced[changed])
            self.decision.counts["cells_by_column", ATTACHMENTS] -= len(held_lists)
            self.decision.counts["replaced_by_column", ATTACHMENTS] = len(held_lists)
        self.decision.rows = self.row[changed[keep]]
        self.decision.changes = changes if keep.all() else {name: v.filter(keep) for name, v in changes.items()}
        return self.decision

    def _agreement(self) -> dict[str, Mask]:
        """Where all copies of a row's version agree on each column, NULL counting as a value."""
        agreed = {name: np.ones(len(self.row), bool) for name in self.profile.columns}
        several = np.flatnonzero(self.bits & SEVERAL_COPIES)
        sizes = np.diff(self.starts, append=len(self.order))
        members = self.order[np.repeat(self.bits & SEVERAL_COPIES != 0, sizes)]
        copies = self.candidates.take(members)
        firsts = np.cumsum(sizes[several]) - sizes[several]
        owner = np.repeat(np.arange(len(several)), sizes[several])
        for name in self.profile.columns:
            for at in np.unique(owner[_differ(copies[name], copies[name].take(firsts[owner]))]):
                agreed[name][several[at]] = False
                rivals = copies.slice(firsts[at], sizes[several[at]]).select(["key", ID, DATE, name]).sort_by("key")
                self.decision.conflicts.append(
                    {
                        ID: rivals[ID][0].as_py(),
                        DATE: rivals[DATE][0].as_py(),
                        "column": name,
                        "keys": rivals["key"].to_pylist(),
                        "values": rivals[name].cast(pa.string()).to_pylist(),
                    }
                )
        return agreed

    def _replacements(self, agreed: Mask | None) -> tuple[Mask, pa.Array]:
        """The rows whose list of attachments is replaced, and the lists they hold."""
        replaced = np.zeros(len(self.row), bool)
        if agreed is None:
            return replaced, pa.array([], pa.string())
        differing = np.flatnonzero(agreed & (self.bits & OTHER_LIST != 0))
        held = self.held(self.row[differing], [ATTACHMENTS])[ATTACHMENTS].cast(pa.string())
        read = self.candidates[ATTACHMENTS].take(self.copy[differing])
        additive = np.fromiter(map(may_replace, read.to_pylist(), held.to_pylist()), bool)
        replaced[differing[additive]] = True
        self._refuse("refused_not_additive_by_column", ATTACHMENTS, differing[~additive])
        return replaced, held.filter(additive)

    def _compare_sample(self, agreed: dict[str, Mask], replaced: Mask) -> None:
        sample = np.flatnonzero(self.bits & SAMPLED)
        held = self.held(self.row[sample], self.profile.columns)
        self.decision.counts["held_rows_sampled", ""] = len(sample)
        for name in self.profile.columns:
            compared = agreed[name][sample] & is_stated(held[name]) & ~(replaced[sample] & (name == ATTACHMENTS))
            read = self._typed(name, sample, compared)
            mismatches = compared & _differ(held[name].cast(read.type), read)
            self.decision.counts["held_mismatches_by_column", name] = int(mismatches.sum())
            self.decision.counts["held_compared_by_column", name] = int(compared.sum())
            if mismatches.any():
                at = int(np.argmax(mismatches))
                was, now = (values[at].cast(pa.string()).as_py() for values in (held[name], read))
                shape = name == ATTACHMENTS and shape_of(was)
                hint = f"The held values fit the shape {shape}: plan and read with --shape {shape}." if shape else None
                row = self.candidates[ID][self.copy[sample[at]]].as_py()
                self.decision.drift[name] = {"column": name, "row": row, "held": was, "read": now, "hint": hint}

    def _typed(self, name: str, rows: Indices, wanted: Mask) -> pa.Array:
        values = pick(self.candidates[name], self.copy[rows], wanted)
        return as_column(values, name, self.profile, self.types.field(name).type)

    def _refuse(self, count: str, name: str, rows: Indices) -> None:
        if len(rows):
            versions = self.candidates.select([ID, DATE]).take(self.copy[rows])
            self.decision.refusals.append(versions.append_column("column", pa.repeat(name, len(rows))))
            self.decision.counts[count, name] = len(rows)


def _differ(left: pa.Array, right: pa.Array) -> Mask:
    return np.where(is_stated(left), np.asarray(pc.not_equal(left, right).fill_null(True), bool), is_stated(right))
