"""Undoing a sound batch by its cells: its changes turned round, each addressed to where its row is now.

Whatever other jobs have since written to a row's other columns is kept.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyroaring import BitMap

from fill_assets.engine.cells import single
from fill_assets.engine.digest import MODULUS, plain_sum
from fill_assets.engine.journal.build import PREIMAGE, Build, Edit, preimage_path
from fill_assets.engine.journal.journal import Journal
from fill_assets.engine.journal.states import Line
from fill_assets.engine.prepare.fill_file import FillFile, held_values, is_changed
from fill_assets.engine.prepare.outputs import ROW_GROUP_ROWS, fill_schema, in_file
from fill_assets.engine.prepare.receipt import FILL_FORMAT
from fill_assets.engine.spec import FILE, HELD, POSITION, FillSpec
from fill_assets.engine.write.moved import find_moved
from fill_assets.engine.write.verify import gains
from resources.catalog.positions import from_text, to_indices
from resources.catalog.state import TableState
from resources.parquet import stored


@dataclass(frozen=True)
class Unfill:
    spec: FillSpec
    fill: FillFile
    gain: int
    """What the plain sum of the rows' digests gains by it."""


def names_now(state: TableState, build: Build) -> tuple[FillSpec, dict[str, str]]:
    """The build's spec under the table's present names, less the columns since dropped, and each name's old one."""
    assert build.spec is not None
    spec, names = build.spec, {field.field_id: field.name for field in state.schema.fields}
    ids = zip((*spec.identity, *spec.columns), (*build.identity_ids, *build.field_ids), strict=True)
    now = {old: names[field_id] for old, field_id in ids if field_id in names}
    key, version, columns = (tuple(now[n] for n in part if n in now) for part in (spec.key, spec.version, spec.columns))
    return replace(spec, key=key, version=version, columns=columns), {new: old for old, new in now.items()}


def unfill(state: TableState, journal: Journal, commit: Line, build: Build, path: Path) -> Unfill:
    """Write the changes that take a batch back to `path`, as a fill file."""
    spec, old_names = names_now(state, build)
    state.require_writable(spec.columns)
    schema, moved, gain = fill_schema(state.arrow_schema, spec, spec.columns), [], 0
    with stored.writer(path, schema, FILL_FORMAT) as out:

        def address(rows: pa.Table, data_file: str) -> None:
            nonlocal gain
            out.write_table(in_file({n: rows[n] for n in rows.column_names}, data_file, schema), ROW_GROUP_ROWS)
            gain += sum(plain_sum(gains(batch, spec.columns, state.arrow_schema)) for batch in rows.to_batches())

        for edit in build.edits:
            preimage = FillFile(preimage_path(journal, build, edit), PREIMAGE)
            superseded = from_text(text) if (text := commit.superseded_positions.get(edit.source)) else BitMap()
            for output, rows in _as_written(edit, _turned(state, preimage, edit, spec, old_names), superseded):
                stays = np.isin(rows[POSITION].to_numpy(), to_indices(state.live(output)), kind="table")
                if stays.any():
                    address(rows.filter(stays), output)
                if not stays.all():
                    gone = rows.filter(~stays)
                    moved.append(gone.append_column(FILE, pa.repeat(output, gone.num_rows).dictionary_encode()))
        if moved:
            for data_file, rows in find_moved(state, commit, spec, pa.concat_tables(moved)):
                address(rows, data_file)
    return Unfill(spec, FillFile(path), gain % MODULUS)


def _turned(
    state: TableState, preimage: FillFile, edit: Edit, spec: FillSpec, old_names: dict[str, str]
) -> Iterator[pa.Table]:
    """The new values become the held ones, and the held ones the new."""
    types = {old: state.arrow_schema.field(name).type for name, old in old_names.items()}
    for changes in preimage.changes(edit.source, types):
        cells = {name: single(changes[old_names[name]]) for name in spec.identity}
        changed = np.zeros(changes.num_rows, bool)
        for name in spec.columns:
            cells |= {name: held_values(changes, old_names[name]), HELD + name: changes[old_names[name]]}
            changed |= is_changed(changes, old_names[name])
        yield pa.table({POSITION: changes[POSITION], **cells}).filter(changed)


def _as_written(edit: Edit, turned: Iterator[pa.Table], superseded: BitMap) -> Iterator[tuple[str, pa.Table]]:
    """The rows that the commit changed, by their file and position in it."""
    outputs = [(output.path, to_indices(sources)) for output, sources in edit.sources_of_outputs()]
    kept = to_indices(edit.written_positions() - superseded)
    for rows in turned:
        rows = rows.filter(np.isin(rows[POSITION].to_numpy(), kept, kind="table"))
        positions = rows[POSITION].to_numpy()
        for path, sources in outputs:
            low, high = np.searchsorted(positions, (sources[0], sources[-1] + 1))
            if low < high:
                yield (
                    path,
                    rows[low:high].set_column(0, POSITION, pa.array(np.searchsorted(sources, positions[low:high]))),
                )
