"""For one key: its rows, its source rows, and what the fill does to each cell or the rule that leaves it."""

import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fill_assets.advice import Advice, Command
from fill_assets.engine.cells import decoded, spelled
from fill_assets.engine.prepare.matcher import identities, may_have
from fill_assets.engine.prepare.table_rows import TableRows
from fill_assets.engine.sections import Section, as_text, differing_parts
from fill_assets.engine.sources.values import Source, Unit, Values
from fill_assets.engine.undo import unproven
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
from fill_assets.state.states import Batch
from fill_assets.state.workdir import WorkDir
from fill_assets.storage.formats import Damaged, Format

Cells = dict[str, Any]
"""A row with every cell spelled as text."""

_ORIGIN, _IN_SCOPE = "\x1forigin", "\x1fin scope"
_MOST_SHOWN = 20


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
            values = replace(values, source_rows=list(values.source_rows or ()))  # A query runs, or fails, here.
        except FillError as error:
            values = None
            told.append(f"The source cannot be read, so its rows are not shown. {error}")
        if values and (values.sha256, values.shape or last.shape) != (last.reads_sha256, last.shape or values.shape):
            values = None
            told.append(f"{last.reads} has changed since the prepare, so its rows are not shown.")
        width = len(last.key) or len(words)
        for key in (words[start : start + width] for start in range(0, len(words), width)):
            explainer = _KeyExplainer(prepared, now, values, key, unreadable(work, key[0]))
            rows = explainer.table_rows()
            named = ", ".join(f"{column} {value}" for column, value in zip(last.key, key, strict=True))
            heading = f"{named}, in the fill {last.fill_name}"
            told.append(heading if rows else f"{heading}: the table has no such row.")
            told.append(as_text([explainer.source_section(), *rows]))
    return "\n".join(told).rstrip()


def _spelled(cells: pa.Table | pa.RecordBatch) -> list[Cells]:
    return list(pa.table({name: spelled(cells[name]) for name in cells.column_names}).to_pylist())


def _having(cells: Any, wanted: dict[str, pa.Array]) -> Any:
    fits = (pc.is_in(plain(decoded(cells[name])), plain(values)) for name, values in wanted.items())
    return np.flatnonzero(np.logical_and.reduce(list(map(np.asarray, fits))))


def _rows(table: TableRows, index: int, spec: FillSpec) -> list[Cells]:
    found = []
    for file, positions in table.in_scope(index):
        scoped = TableRows(table.state, spec.where, spec.filter).in_scope(index)
        in_scope = {position for _, at in scoped for position in np.intersect1d(at, positions).tolist()}
        for at, batch in file.rows(positions, {*spec.identity, *spec.columns}):
            for position, row in zip(at.tolist(), _spelled(batch), strict=True):
                place = {FILE: table.files[index].file_path, POSITION: str(position), _IN_SCOPE: position in in_scope}
                found.append(row | place)
    return found


def _source_rows(table: TableRows, values: Values, units: Sequence[Unit]) -> list[Cells]:
    spec, schema = values.spec, table.state.arrow_schema

    def of_unit(unit: Unit) -> list[Cells]:
        keys = identities(unit, unit.load(spec.identity), spec, schema)
        if not len(at := _having(keys, table.predicate.values)):
            return []
        cells = {name: keys[name].take(at) for name in keys}
        if read := [name for name in values.source_types if name not in cells]:
            cells |= dict(zip(read, unit.load(read).take(at).columns, strict=True))
        return _spelled(pa.table({_ORIGIN: unit.origins(at), **cells}))

    first = table.predicate.values[spec.key[0]].to_pylist()
    return [row for found in in_order(of_unit, (unit for unit in units if may_have(unit, first))) for row in found]


def _listed(path: Path, kind: Format, wanted: dict[str, pa.Array]) -> list[Cells]:
    """The rows of one of the prepare's files that have the key."""
    footer = stored.footer(path, kind)

    def of_group(index: int) -> list[Cells]:
        with stored.opened(path, kind, metadata=footer, binary_type=pa.large_binary()) as file:
            at = _having(file.read_row_group(index, list(wanted), use_threads=False), wanted)
            return _spelled(file.read_row_group(index).take(at)) if len(at) else []

    return [row for found in in_order(of_group, range(footer.num_row_groups)) for row in found]


class _KeyExplainer:
    """Reads what the prepare's files record of one key. Only a cell that they do not list needs its rule found."""

    def __init__(
        self, prepared: Prepared, now: TableState, values: Values | None, key: Sequence[str], unreadable: Sequence[str]
    ) -> None:
        """`values` is None where the source is no longer as prepare read it."""
        self.prepared = prepared
        self.now = now
        self.values = values
        self.unreadable = unreadable
        self.last = prepared.receipt
        self.spec = self.last.spec
        if not self.spec.key:
            raise UsageError(
                "This fill has no key by which to name a row.", Advice("{} lists its changes.", Command("diff"))
            )
        if len(key) != len(self.spec.key):
            columns = ", ".join(self.spec.key)
            raise UsageError(f"The prepare's key is {columns}. Give one value for each of its columns.")
        then = self.last.view(now.at(self.last.snapshot) or now)
        self.table = TableRows(then, tuple(zip(self.spec.key, key, strict=True)))
        self.source_rows = _source_rows(self.table, values, values.source_rows) if values and values.source_rows else []
        wanted = self.table.predicate.values
        self.planned = _listed(prepared.file(receipt.FILL), receipt.FILL_FORMAT, wanted)
        self.conflicts = _listed(prepared.file(receipt.CONFLICTS), receipt.CONFLICTS_FORMAT, wanted)
        self.refusals = _listed(prepared.file(receipt.REFUSALS), receipt.REFUSALS_FORMAT, wanted)

    def source_section(self) -> Section:
        names = (*self.spec.version, *(self.values.source_types if self.values else ()))
        shown = self.source_rows[:_MOST_SHOWN]
        lines = ({"origin": row[_ORIGIN]} | {name: row[name] for name in names} for row in shown)
        return Section.of(f"Source rows ({len(self.source_rows):,})", lines)

    def table_rows(self) -> list[Section]:
        """For each row of the key, a line for each column: its existing value, the verdict, and the detail."""
        by_file = in_order(lambda index: _rows(self.table, index, self.spec), self.table.in_reach)
        rows = [row for of_file in by_file for row in of_file]
        sections = []
        for number, row in enumerate(rows[:_MOST_SHOWN], 1):
            version = "".join(f", {name} {row[name] or 'NULL'}" for name in self.spec.version)
            title = f"Row {number} of {len(rows):,}, as of snapshot {self.table.state.snapshot_id}{version}"
            sections.append(Section.of(title, (self._line(row, name) for name in self.spec.columns)))
        return sections

    def _line(self, row: Cells, name: str) -> Cells:
        verdict, detail = self._recorded(row, name) or self._why_left(row, name)
        existing = differing_parts(row[name], None, 40)[0]
        return {"column": name, "existing": existing, "verdict": verdict, "detail": detail}

    def _of_version(self, listed: list[Cells], row: Cells) -> list[Cells]:
        return [other for other in listed if all(other[column] == row[column] for column in self.spec.version)]

    def _recorded(self, row: Cells, name: str) -> tuple[str, str] | None:
        """The change, refusal or conflict that the prepare lists for the cell."""
        own = self.spec.own
        positions_hold = self.table.state.snapshot_id == self.last.snapshot
        for change in self._of_version(self.planned, row):
            is_this_row = not positions_hold or (change[FILE], change[POSITION]) == (row[FILE], row[POSITION])
            if is_this_row and (change[name] is not None or change.get(EXISTING + name) is not None):
                return self._change(change, name)
        if not row[_IN_SCOPE]:
            return "out of scope", f"the prepare covers {self.last.extent}"
        is_open = row[name] is None or name in self.spec.overwrite
        may_be_replaced = name in self.last.refused_not_additive_by_column
        for refusal in self._of_version(self.refusals, row):
            if refusal[own("column")] == name and (is_open or may_be_replaced):
                told = refusal.get(own("reason"), "see refusals.parquet"), refusal.get(own("value"))
                return "refused", ": ".join(filter(None, told))
        for conflict in self._of_version(self.conflicts, row):
            if conflict[own("column")] == name and is_open:
                return "conflict", f"the source rows give {conflict[own('values')]}"
        return None

    def _why_left(self, row: Cells, name: str) -> tuple[str, str]:
        if row[name] is not None and name not in self.spec.overwrite:
            return "existing", "the cell has a value, which a fill keeps"
        has_a_source = self.last.request.source is not None
        if has_a_source and self.values is None:
            return "left", "the source is no longer as prepare read it, so it cannot tell why"
        if has_a_source and not self._of_version(self.source_rows, row):
            if self.unreadable:
                return "unreadable object", "; ".join(self.unreadable)
            if self.source_rows:
                return "other version", f"no source row has this row's {', '.join(self.spec.version)}"
            return "no source row", "the source has no row with this key"
        if row[name] is None:
            return "no value given", "the source gives NULL"
        return "existing", "the source gives no other value"

    def _change(self, change: Cells, name: str) -> tuple[str, str]:
        before, after = differing_parts(change.get(EXISTING + name), change[name])
        does, did = ("fills", "filled") if change.get(EXISTING + name) is None else ("replaces", "replaced")
        detail = f"with {after}" if does == "fills" else f"{before} with {after}"
        journal = Journal(self.prepared.work, self.last.prepare_id)
        for journaled in journal.batches().values():
            batch = as_of(self.now, journaled)
            if change[FILE] not in batch.last.files or not (batch.commit or batch.state == "stale"):
                continue
            if batch.commit and change[FILE] in batch.commit.dropped:
                return "stale", f"its file left the table before batch {batch.number}, which {does} it {detail}"
            gone = batch.commit.superseded_positions.get(change[FILE]) if batch.commit else None
            if gone and int(change[POSITION]) in from_text(gone):
                return "superseded", "another writer deleted or replaced the row before the commit"
            if batch.standing == "verified":
                return did, f"{detail}, in batch {batch.number}"
            if batch.standing == "undone" and self._was_skipped(journal, batch):
                return "skipped", f"the undo of batch {batch.number}, which {did} it {detail}, left a row of this key"
            return batch.standing, f"batch {batch.number}, which {does} it {detail}"
        return does, detail

    def _was_skipped(self, journal: Journal, batch: Batch) -> bool:
        path = unproven.list_path(journal, batch.number)
        if not (batch.last.skipped and journal.work.holds(path)):
            return False
        with suppress(Damaged):  # The list names the key's columns as they were called at the undo.
            return bool(_listed(journal.work.fetch(path), unproven.SKIPPED, self.table.predicate.values))
        return False
