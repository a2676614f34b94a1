"""The rest of a fill that is not idempotent: its planned changes, as a source for the rows that have moved.

Nothing is computed again. A row gets its planned value only if it still has the value that the plan saw, so no cell
can be changed twice.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyroaring import BitMap

from fill_assets.engine.cells import decoded, merged, not_null, row_names, same
from fill_assets.engine.prepare import checks
from fill_assets.engine.prepare.batches import Original, batches_left, files_seen, originals_of
from fill_assets.engine.prepare.fill_file import FillFile, existing_values
from fill_assets.engine.sources.lossless import Typed
from fill_assets.engine.sources.values import SOURCE_PREFIX, Unit, Values
from fill_assets.errors import Refused
from fill_assets.iceberg.positions import Indices, every, from_indices, from_text, to_indices
from fill_assets.iceberg.table_state import TableState
from fill_assets.parquet import stored
from fill_assets.request import OnNull
from fill_assets.state import fills
from fill_assets.state import receipt as files
from fill_assets.state.receipt import FILL, START_ANEW, Prepared, Receipt
from fill_assets.state.spec import EXISTING, POSITION, FillSpec
from fill_assets.state.states import Batch

_CHANGED = "another writer has changed this cell since the fill was planned"


def can_be_written(prepared: Prepared, state: TableState) -> bool:
    """A write of this prepare would get further, or has nothing left to do but finish."""
    batches = {batch.number: batch for batch in fills.batches_of(prepared.work, state, prepared.receipt)}
    if any(batch.pending for batch in batches.values()) or not fills.rows_left(prepared.receipt, batches.values()):
        return True
    if any(batch.rolled_back for batch in batches.values()):
        return False
    has_work = bool(batches_left(originals_of(prepared), batches, None))
    return has_work and checks.snapshot_usable(prepared, batches, state).passed


def positions_left(prepared: Prepared, batches: Iterable[Batch]) -> dict[str, BitMap]:
    """By data file, the planned rows that no commit has changed and that may still be in the table."""
    fill, left = FillFile(prepared.file(FILL)), dict[str, BitMap]()
    unwritten = set(fill.rows_by_file())
    for batch in batches:
        if batch.commit and batch.can_be_undone:
            unwritten -= set(batch.commit.files_kept)
            left |= batch.commit.left_positions
    return left | {path: fill.positions(path) for path in unwritten}


def files_without_any(prepared: Prepared, state: TableState) -> frozenset[str]:
    """The data files that can hold no row that is left: those that the prepare had done with, and its batches' own."""
    if prepared.receipt.snapshot not in state.ancestors:  # A rollback may have revived rows in any file.
        return frozenset()
    batches = fills.batches_of(prepared.work, state, prepared.receipt)
    commits = [batch.commit for batch in batches if batch.commit and batch.can_be_undone]
    written = {path for commit in commits for path in commit.files_kept}
    done_with = {
        file.path
        for file in files_seen(prepared, state)
        if (file.path in written or not file.changes) and file.is_in(state)
    }
    return frozenset(done_with.union(*(commit.new_files for commit in commits)))


def keys_moved(prepared: Prepared, batches: Iterable[Batch]) -> Iterator[str]:
    """The keys of the rows that were left by batches in the table."""
    fill, key = FillFile(prepared.file(FILL)), prepared.receipt.key
    types = {name: fill.schema.field(name).type for name in key}
    for commit in (batch.commit for batch in batches if batch.commit and batch.can_be_undone):
        dropped = {path: fill.positions(path) for path in commit.dropped}
        for path, positions in (commit.left_positions | dropped).items():
            for changes in fill.changes(path, types):
                yield from row_names(_at(changes, positions), key)


def _at(changes: pa.Table, positions: BitMap) -> pa.Table:
    return changes.filter(np.isin(changes[POSITION].to_numpy(), to_indices(positions)))


def shared_keys(prepared: Prepared) -> dict[str, BitMap]:
    """By data file, the planned rows whose key another row in scope had too. Up to format 2, that may be any."""
    in_doubt = every if prepared.receipt.duplicate_ids else lambda _: BitMap()
    return {f.path: from_text(f.sharing) if f.sharing else in_doubt(f.rows) for f in originals_of(prepared)}


def files_not_found_again(prepared: Prepared) -> list[Original]:
    """The data files whose planned rows no later prepare could go on with, once another writer has moved them."""
    receipt = prepared.receipt
    if receipt.is_idempotent:
        return []
    shared = shared_keys(prepared)
    return [file for file in originals_of(prepared) if shared[file.path] or receipt.null_keys or not receipt.key]


def as_source(prepared: Prepared, state: TableState, spec: FillSpec) -> Values:
    """`spec` is that of the same request, held against the table as it is now."""
    receipt = prepared.receipt
    spec = replace(spec, key=receipt.key, version=receipt.version)
    schema = spec.view(state).arrow_schema
    checks.digest_matches(prepared).require()
    left = positions_left(prepared, fills.batches_of(prepared.work, state, receipt))
    shared = shared_keys(prepared)
    if not spec.key or receipt.null_keys or any(left[path] & shared[path] for path in left):
        raise without_a_unique_key(receipt.fill_name)
    types = {name: schema.field(name).type for name in (*spec.identity, *spec.columns)}
    fill = FillFile(prepared.file(FILL), defaults=state.defaults)
    return Values(
        spec,
        [unit for path, positions in left.items() for unit in _units(fill, path, positions, types)],
        receipt.reads,
        receipt.reads_sha256,
        formulas={name: _Planned(name) for name in spec.columns},
        source_types={side + name: types[name] for name in spec.columns for side in ("", EXISTING)},
        on_null=OnNull.BLANK,
        snapshot=receipt.reads_snapshot,
        snapshots=receipt.reads_snapshots,
    )


def continuing(earlier: Prepared, result: Receipt, folder: Path) -> Receipt:
    """Make `result` the sequel of a prepare. The cells which that one left are still left, so it lists them too."""
    for name, kind in ((files.CONFLICTS, files.CONFLICTS_FORMAT), (files.REFUSALS, files.REFUSALS_FORMAT)):
        own = stored.read(folder / name, kind)
        inherited = stored.read(earlier.file(name), kind).cast(own.schema)
        stored.write(folder / name, pa.concat_tables([inherited, own]), kind)
    before = earlier.receipt
    refused = Counter(before.refused_wrong_type_by_column) + Counter(result.refused_wrong_type_by_column)
    return replace(
        result,
        continues=before.prepare_id,
        repeatable=False,
        again=before.again,
        refused_wrong_type_by_column=dict(refused),
        conflicted_versions_by_column=before.conflicted_versions_by_column,
    )


def without_a_unique_key(fill: str) -> Refused:
    return Refused(f"Other writers have moved rows of {fill}, which only a unique key can find again.", START_ANEW)


def _units(fill: FillFile, path: str, left: BitMap, types: dict[str, pa.DataType]) -> Iterator[Unit]:
    """One for each row group of the plan that has rows left."""
    for group, planned in zip(fill.row_groups(path), fill.changes(path, {}), strict=True):
        if positions := left & from_indices(planned[POSITION].to_numpy()):
            yield Unit(len(positions), partial(_load, fill, group, positions, types), _origins)


def _load(
    fill: FillFile, group: int, positions: BitMap, types: dict[str, pa.DataType], names: Sequence[str]
) -> pa.Table:
    columns = {name: name.removeprefix(EXISTING) for name in names}
    [planned] = fill.changes_in([group], {column: types[column] for column in columns.values()})
    changes = _at(planned, positions)
    return pa.table(
        {n: changes[n] if n == column else existing_values(changes, column) for n, column in columns.items()}
    )


def _origins(indices: Indices) -> pa.Array:
    return pa.array(["the fill's plan"] * len(indices), pa.large_string())


class _Planned:
    """A formula that gives a cell its planned value, and leaves a cell that had no planned change as it is."""

    is_costly = False

    def __init__(self, column: str) -> None:
        self.column = self.canonical = column
        self.reads, self.source_reads = [column], [column, EXISTING + column]

    def result_type(self, column: str, sample: Callable[[], pa.RecordBatch]) -> pa.DataType:
        raise AssertionError("The fill has added its columns already.")

    def evaluate(self, rows: pa.RecordBatch, kind: pa.DataType, again: bool = False) -> Typed:
        sides = ("", SOURCE_PREFIX, SOURCE_PREFIX + EXISTING)
        now, planned, before = (decoded(rows[side + self.column]) for side in sides)
        has_change = not_null(planned) | not_null(before)
        as_planned = has_change & same(now, before)
        overtaken = has_change & ~as_planned & ~same(now, planned)
        results = merged(now, np.arange(len(now)), planned, as_planned)
        return Typed(results, dict.fromkeys(np.flatnonzero(overtaken).tolist(), _CHANGED))
