"""Which rows a prepare need not read: those that its fill has covered, and those of files that have no NULL to fill."""

import hashlib
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import takewhile

from pyiceberg.manifest import DataFile
from pyiceberg.table.snapshots import Operation
from pyroaring import BitMap

from fill_assets.engine.prepare.batches import files_seen
from fill_assets.engine.prepare.fill_file import FillFile
from fill_assets.engine.prepare.table_rows import TableRows
from fill_assets.engine.sources.values import Values
from fill_assets.iceberg.positions import every, from_text, ranks, to_text
from fill_assets.iceberg.projection import field_id
from fill_assets.iceberg.table_state import TableState
from fill_assets.state import receipt as files
from fill_assets.state.build import load_build
from fill_assets.state.coverage import Coverage, file_id
from fill_assets.state.journal import Journal
from fill_assets.state.receipt import Prepared
from fill_assets.storage.files import sha256_of

Positions = dict[str, BitMap]


def rows_to_read(state: TableState, coverage: Coverage) -> Positions:
    """For each data file that is covered, its live rows that are not."""
    known = dict(coverage.files)
    since = list(takewhile(lambda snapshot: snapshot.snapshot_id != coverage.snapshot, state.history()))
    for snapshot in reversed(since):
        is_replace = snapshot.summary is not None and snapshot.summary.operation == Operation.REPLACE
        if is_replace and (before := state.at(snapshot.parent_snapshot_id)):
            known |= _replaced(before, replace(state, snapshot=snapshot), known)
    found = {path: _not_covered(state, path, known) for path in state.data_files.unordered}
    return {path: positions for path, positions in found.items() if positions is not None}


def _replaced(before: TableState, after: TableState, known: Mapping[str, str]) -> dict[str, str]:
    """The files of a `replace` snapshot, if it made them of covered rows alone."""
    touched = before.touched(after)
    inputs, outputs = (side.data_files.among(touched) for side in (before, after))
    is_covered = all(_not_covered(before, path, known) == BitMap() for path in inputs)
    if not is_covered or sum(len(before.live(p)) for p in inputs) != sum(len(after.live(p)) for p in outputs):
        return {}
    return {
        _id(after, path): _as_text(every(after.data_files[path].record_count) - after.live(path)) for path in outputs
    }


def _not_covered(state: TableState, path: str, known: Mapping[str, str]) -> BitMap | None:
    if (text := known.get(_id(state, path))) is None:
        return None
    return from_text(text) & state.live(path) if text else BitMap()


def _id(state: TableState, path: str) -> str:
    file = state.data_files[path]
    return file_id(path, file.record_count, file.file_size_in_bytes, state.sequence_number(path))


def _as_text(positions: BitMap) -> str:
    return to_text(positions) if positions else ""


def without_nulls(table: TableRows, values: Values, samples_drift: bool) -> Positions:
    """The files in reach whose manifest entries show that the fill has nothing to do in them.

    Beside a source there are none, since each key counts in telling which source rows match. The check for drift
    needs existing values, so the largest such file is still read for its sample.
    """
    schema, spec = table.state.arrow_schema, values.spec
    columns = [table.state.schema.find_field(field_id(schema.field(name)) or 0) for name in spec.columns]
    is_counted = not spec.fields and all(column.field_type.is_primitive for column in columns)
    if values.replaceable or values.source_rows is not None or not is_counted:
        return {}

    def is_full(file: DataFile) -> bool:
        return all((file.null_value_counts or {}).get(column.field_id) == 0 for column in columns)

    full = [index for index in table.in_reach if is_full(table.files[index])]
    if samples_drift and not all(formula.is_costly for formula in values.formulas.values()):
        largest_first = sorted(full, key=lambda index: -table.files[index].record_count)
        if (sampled := next(filter(table.has_rows_in, largest_first), None)) is not None:
            full.remove(sampled)
    return {table.files[index].file_path: BitMap() for index in full}


def coverage_after(prepared: Prepared, in_the_same_run: bool = False) -> Coverage:
    """What is covered once the prepare's verified batches are in the table, and whatever becomes of them later."""
    receipt = prepared.receipt
    is_of_use = in_the_same_run or receipt.basis is not None
    return Coverage(
        receipt.table,
        receipt.catalog,
        receipt.basis,
        receipt.snapshot,
        {key: _as_text(positions) for key, positions in _files_after(prepared)} if is_of_use else {},
        cells_left=receipt.conflicts + receipt.refusals,
        listings=listings_digest(prepared),
    )


def _files_after(prepared: Prepared) -> Iterator[tuple[str, BitMap]]:
    fill, journal = FillFile(prepared.file(files.FILL)), Journal(prepared.work, prepared.receipt.prepare_id)
    not_covered: Positions = {}
    for file in files_seen(prepared):
        not_covered[file.path] = from_text(file.not_covered) if file.not_covered else BitMap()
        planned = fill.positions(file.path) if file.changes else BitMap()
        yield file_id(file.path, file.rows, file.bytes, file.sequence), not_covered[file.path] | planned
    for batch in journal.batches().values():
        for edit in load_build(journal, batch.last.build).edits if batch.state == "verified" else ():
            for output, origins in edit.outputs_with_positions():
                carried = ranks(origins, origins & not_covered[edit.original])
                yield file_id(output.path, output.rows, output.size, batch.sequence), carried


def listings_digest(prepared: Prepared) -> str:
    receipt = prepared.receipt
    listed = {files.CONFLICTS: receipt.conflicts, files.REFUSALS: receipt.refusals}
    listed[files.UNMATCHED] = bool(receipt.values_unmatched) and prepared.has(files.UNMATCHED)
    digests = "".join(sha256_of(prepared.file(name)) for name, count in listed.items() if count)
    return digests and hashlib.sha256(digests.encode()).hexdigest()[:32]


def quiet_at(prepared: Prepared, state: TableState) -> int | None:
    """The table's snapshot, if only this finished prepare's commits have led to it and no row is to be tried again."""
    receipt = prepared.receipt
    if receipt.basis is None or receipt.tries_again:
        return None
    batches = Journal(prepared.work, receipt.prepare_id).batches().values()
    parents = {batch.last.snapshot_after: batch.last.snapshot_before for batch in batches if batch.state == "verified"}
    at = state.snapshot_id
    while at in parents:
        at = parents.pop(at)
    return state.snapshot_id if at == receipt.snapshot and not parents else None
