"""For one key: its rows, its copies, and what the fill does to each cell or the rule that leaves it."""

import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fill_assets.engine.cells import decoded, spelled
from fill_assets.engine.prepare.fill_file import FillFile
from fill_assets.engine.prepare.matcher import identities, may_have
from fill_assets.engine.prepare.table_rows import TableRows
from fill_assets.engine.sections import Section, as_text, differing_parts
from fill_assets.engine.sources.values import Source, Unit, Values
from fill_assets.errors import FillError, UsageError
from fill_assets.executor import in_order
from fill_assets.iceberg.positions import from_text
from fill_assets.iceberg.projection import plain
from fill_assets.iceberg.table_state import TableState
from fill_assets.parquet import stored
from fill_assets.state import receipt
from fill_assets.state.journal import Journal
from fill_assets.state.outcome import as_of
from fill_assets.state.receipt import Prepared
from fill_assets.state.spec import EXISTING, FILE, POSITION, FillSpec
from fill_assets.state.workdir import WorkDir
from fill_assets.storage.formats import Format

Cells = dict[str, Any]
"""A row with every cell spelled as text."""

_ORIGIN, _IN_SCOPE = "\x1forigin", "\x1fin scope"
_MOST_SHOWN = 20


@dataclass(frozen=True)
class Explanation:
    copies: Section
    rows: list[Section]
    """For each row of the key, a line for each column: what it held, the `verdict`, and the detail."""


def as_told(
    prepared: Prepared,
    now: TableState,
    source: Source,
    words: Sequence[str],
    unreadable: Callable[[WorkDir, str], Sequence[str]],
) -> str:
    """The explanation of each key, as text. `words` holds one key, or several one after another."""
    work, last, told = prepared.work, prepared.receipt, []
    with tempfile.TemporaryDirectory(prefix=".explain-", dir=work.root) as scratch:
        try:
            planned = now.in_schema(last.schema_id).as_planned(last.planned_schema)
            values = source.open(planned, last.request, Path(scratch))
        except FillError as error:
            values = None
            told.append(f"The source cannot be read, so its copies are not shown. {error}")
        if values and (values.sha256, values.shape or last.shape) != (last.reads_sha256, last.shape or values.shape):
            values = None
            told.append(f"{last.reads} has changed since the prepare, so its copies are not shown.")
        width = len(last.key) or len(words)
        for key in (words[start : start + width] for start in range(0, len(words), width)):
            found = explain(work, now, prepared, values, key, unreadable(work, key[0]))
            named = ", ".join(f"{column} {value}" for column, value in zip(last.key, key, strict=True))
            heading = f"{named}, in the fill {last.fill_name}"
            told.append(heading if found.rows else f"{heading}: the table has no such row.")
            told.append(as_text([found.copies, *found.rows]))
    return "\n".join(told).rstrip()


def explain(
    work: WorkDir,
    now: TableState,
    prepared: Prepared,
    values: Values | None,
    key: Sequence[str],
    unreadable: Sequence[str] = (),
) -> Explanation:
    """`values` is None where the source is no longer as prepare read it."""
    last, spec = prepared.receipt, prepared.receipt.spec
    if not spec.key or len(key) != len(spec.key):
        raise UsageError(
            f"The prepare's key is {', '.join(spec.key) or 'empty'}. Give one value for each of its columns."
        )
    state = last.view(now.at(last.snapshot) or now)
    table = TableRows(state, tuple(zip(spec.key, key, strict=True)))
    rows = [row for found in in_order(lambda index: _rows(table, index, spec), table.in_reach) for row in found]
    copies = _copies(table, values, values.copies) if values and values.copies is not None else []
    is_computed = last.request.source is None
    planned, conflicts, refusals = [
        _listed(prepared.file(name), kind, table.wanted)
        for name, kind in (
            (receipt.FILL, receipt.FILL_FORMAT),
            (receipt.CONFLICTS, receipt.CONFLICTS_FORMAT),
            (receipt.REFUSALS, receipt.REFUSALS_FORMAT),
        )
    ]
    judge = _Judge(
        work, now, prepared, planned, conflicts, refusals, copies if values else None, is_computed, unreadable
    )
    versions = [
        {"origin": c[_ORIGIN], **{name: c[name] for name in (*spec.version, *(values.source_types if values else ()))}}
        for c in copies[:_MOST_SHOWN]
    ]
    return Explanation(
        Section.of(f"Copies ({len(copies):,})", versions),
        [judge.row(row, number, len(rows), state.snapshot_id) for number, row in enumerate(rows[:_MOST_SHOWN], 1)],
    )


def _spelled(cells: pa.Table | pa.RecordBatch) -> list[Cells]:
    return list(pa.table({name: spelled(cells[name]) for name in cells.column_names}).to_pylist())


def _having(cells: Any, wanted: dict[str, pa.Array]) -> Any:
    fits = (pc.is_in(plain(decoded(cells[name])), plain(values)) for name, values in wanted.items())
    return np.flatnonzero(np.logical_and.reduce(list(map(np.asarray, fits))))


def _rows(table: TableRows, index: int, spec: FillSpec) -> list[Cells]:
    found = []
    for file, positions in table.in_scope(index):
        in_scope = {
            p
            for _, at in TableRows(table.state, spec.where, spec.filter).in_scope(index)
            for p in np.intersect1d(at, positions).tolist()
        }
        for at, batch in file.rows(positions, {*spec.identity, *spec.columns}):
            for position, row in zip(at.tolist(), _spelled(batch), strict=True):
                found.append(
                    row | {FILE: table.files[index].file_path, POSITION: str(position), _IN_SCOPE: position in in_scope}
                )
    return found


def _copies(table: TableRows, values: Values, units: Sequence[Unit]) -> list[Cells]:
    spec, schema = values.spec, table.state.arrow_schema

    def of_unit(unit: Unit) -> list[Cells]:
        keys = identities(unit, unit.load(spec.identity), spec, schema)
        if not len(at := _having(keys, table.wanted)):
            return []
        cells = {name: keys[name].take(at) for name in keys}
        if read := [name for name in values.source_types if name not in cells]:
            cells |= dict(zip(read, unit.load(read).take(at).columns, strict=True))
        return _spelled(pa.table({_ORIGIN: unit.origins(at), **cells}))

    first = table.wanted[spec.key[0]].to_pylist()
    return [copy for found in in_order(of_unit, (unit for unit in units if may_have(unit, first))) for copy in found]


def _listed(path: Path, kind: Format, wanted: dict[str, pa.Array]) -> list[Cells]:
    """The rows of one of the prepare's files that have the key."""
    footer = stored.footer(path, kind)

    def of_group(index: int) -> list[Cells]:
        with stored.opened(path, kind, metadata=footer, binary_type=pa.large_binary()) as file:
            at = _having(file.read_row_group(index, list(wanted), use_threads=False), wanted)
            return _spelled(file.read_row_group(index).take(at)) if len(at) else []

    return [row for found in in_order(of_group, range(footer.num_row_groups)) for row in found]


@dataclass(frozen=True)
class _Judge:
    work: WorkDir
    now: TableState
    prepared: Prepared
    planned: list[Cells]
    conflicts: list[Cells]
    refusals: list[Cells]
    copies: list[Cells] | None
    is_computed: bool
    """Each row is its own one copy."""
    unreadable: Sequence[str]

    def row(self, row: Cells, number: int, count: int, snapshot: int | None) -> Section:
        spec = self.prepared.receipt.spec
        version = "".join(f", {name} {row[name] or 'NULL'}" for name in spec.version)
        lines = []
        for name in spec.columns:
            verdict, detail = self._cell(row, name, snapshot == self.prepared.receipt.snapshot)
            lines.append(
                {"column": name, "held": differing_parts(row[name], None, 40)[0], "verdict": verdict, "detail": detail}
            )
        return Section.of(f"Row {number} of {count:,}, as of snapshot {snapshot}{version}", lines)

    def _cell(self, row: Cells, name: str, in_place: bool) -> tuple[str, str]:
        spec = self.prepared.receipt.spec

        def of_version(listed: list[Cells]) -> list[Cells]:
            return [other for other in listed if all(other[column] == row[column] for column in spec.version)]

        for change in of_version(self.planned):
            here = not in_place or (change[FILE], change[POSITION]) == (row[FILE], row[POSITION])
            if here and (change[name] is not None or change.get(EXISTING + name) is not None):
                return self._change(change, name)
        if not row[_IN_SCOPE]:
            return "out of scope", f"the prepare covers {self.prepared.receipt.extent}"
        copies = [row] if self.is_computed else of_version(self.copies or [])
        refusal = next((r for r in of_version(self.refusals) if r[spec.own("column")] == name), None)
        if refusal and (row[name] is None or name in spec.overwrite or EXISTING + name in self._fill_names):
            told = refusal.get(spec.own("reason"), "see refusals.parquet"), refusal.get(spec.own("value"))
            return "refused", ": ".join(filter(None, told))
        if row[name] is not None and name not in spec.overwrite:
            return "held", "the cell has a value, which a fill keeps"
        if conflict := next((c for c in of_version(self.conflicts) if c[spec.own("column")] == name), None):
            return "conflict", f"the copies state {conflict[spec.own('values')]}"
        if self.copies is None and not self.is_computed:
            return "left", "the source is no longer as prepare read it, so it cannot tell why"
        if not copies and self.unreadable:
            return "unreadable object", "; ".join(self.unreadable)
        if not copies:
            return (
                ("other version", f"no copy has this row's {', '.join(spec.version)}")
                if self.copies
                else ("no copy", "the source has no row with this key")
            )
        return (
            ("no value stated", "the source gives NULL")
            if row[name] is None
            else ("held", "the source states no other value")
        )

    @property
    def _fill_names(self) -> list[str]:
        return FillFile(self.prepared.file(receipt.FILL)).names

    def _change(self, change: Cells, name: str) -> tuple[str, str]:
        before, after = differing_parts(change.get(EXISTING + name), change[name])
        verb = ("fills", "filled") if change.get(EXISTING + name) is None else ("replaces", "replaced")
        detail = f"with {after}" if verb[0] == "fills" else f"{before} with {after}"
        for journaled in Journal(self.work, self.prepared.receipt.prepare_id).batches().values():
            batch = as_of(self.now, journaled)
            if change[FILE] not in batch.last.files or not (batch.commit or batch.state == "stale"):
                continue
            gone = batch.commit.superseded_positions.get(change[FILE]) if batch.commit else None
            if gone and int(change[POSITION]) in from_text(gone):
                return "superseded", "another writer deleted or replaced the row before the commit"
            if batch.standing == "verified":
                return verb[1], f"{detail}, in batch {batch.number}"
            return batch.standing, f"batch {batch.number}, which {verb[0]} it {detail}"
        return verb[0], detail
