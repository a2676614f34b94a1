"""Undoing a sound batch by its cells: its changes turned round, each addressed to where its row is now.

Whatever other jobs have since written to a row's other columns is kept.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import polars as pl
import pyarrow as pa
from pyroaring import BitMap

from fill_assets.engine.build.verify import gains
from fill_assets.engine.cells import not_null, single
from fill_assets.engine.digest import MODULUS, plain_sum
from fill_assets.engine.prepare.fill_file import FillFile, existing_values, is_changed
from fill_assets.engine.prepare.outputs import ROW_GROUP_ROWS, fill_schema, in_file
from fill_assets.engine.reconcile.older.builds import perhaps_sharing
from fill_assets.engine.undo.moved import UNIQUE, Refilled, Search, by_position, not_found
from fill_assets.engine.undo.on_disk import on_disk, taken
from fill_assets.errors import Refused
from fill_assets.iceberg.positions import from_text, to_indices
from fill_assets.iceberg.table_state import TableState
from fill_assets.parquet import stored
from fill_assets.state.build import PREIMAGE, Build, Edit, preimage_path
from fill_assets.state.journal import Journal
from fill_assets.state.outcome import (
    BATCH_PROPERTY,
    COLUMNS_PROPERTY,
    PREPARE_PROPERTY,
    SKIPPED_PROPERTY,
    UNDO_PROPERTY,
    summary_property,
)
from fill_assets.state.receipt import FILL_FORMAT, all_prepared
from fill_assets.state.spec import EXISTING, FILE, POSITION, FillSpec
from fill_assets.state.states import Line

_TAKEN_BYTES = 64 << 20


@dataclass(frozen=True)
class Unfill:
    spec: FillSpec
    fill: FillFile
    gain: int
    """What the plain sum of the rows' digests gains by it."""
    unproven: pa.Table | None
    """The changes turned round whose rows were not found, at the places that the commit gave them."""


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
    schema, gain, unproven = fill_schema(state.arrow_schema, spec, spec.columns), 0, None

    with stored.writer(path, schema, FILL_FORMAT) as out:

        def address(rows: pa.Table, data_file: str) -> None:
            nonlocal gain
            _require_optional(state, rows, spec)
            out.write_table(in_file({n: rows[n] for n in rows.column_names}, data_file, schema), ROW_GROUP_ROWS)
            gain += sum(plain_sum(gains(batch, spec.columns, state.arrow_schema)) for batch in rows.to_batches())

        def moved() -> Iterator[pa.Table]:
            """The rows that have stayed are addressed on the way."""
            for edit in build.edits:
                superseded = from_text(text) if (text := commit.superseded_positions.get(edit.original)) else BitMap()
                turned = _turned(state, journal, commit, build, edit, spec, old_names)
                for output, rows in _as_written(edit, turned, superseded):
                    stays = by_position(state, output, rows[POSITION].to_numpy())
                    if stays.any():
                        address(rows.filter(stays), output)
                    if not stays.all():
                        gone = rows.filter(~stays)
                        yield gone.append_column(FILE, pa.repeat(output, gone.num_rows).dictionary_encode())

        if (sought := on_disk(moved(), path.with_name("moved.arrow"))) is not None:
            refilled = _refilled(state, journal, commit, sought)
            found = Search(state, journal.prepare_id, commit, spec, sought, refilled).run().sort("pos")
            at_once = 1 + _TAKEN_BYTES * sought.num_rows // sought.nbytes
            for (data_file,), here in found.group_by("file"):
                for some in here.iter_slices(at_once):
                    rows = taken(sought.drop_columns(FILE), some["row"].to_numpy())
                    address(rows.set_column(0, POSITION, pa.array(some["pos"].to_numpy())), str(data_file))
            if found.height < sought.num_rows:
                unproven = not_found(sought, found)
    return Unfill(spec, FillFile(path), gain % MODULUS, unproven)


def _require_optional(state: TableState, rows: pa.Table, spec: FillSpec) -> None:
    for name in spec.columns:
        if not state.arrow_schema.field(name).nullable and (is_changed(rows, name) & ~not_null(rows[name])).any():
            raise now_required(name)


def now_required(name: str) -> Refused:
    return Refused(
        f"The column {name} has been made required since the fill, so its NULLs cannot be put back. "
        "Nothing was undone. Make the column optional again, then undo."
    )


def _refilled(state: TableState, journal: Journal, commit: Line, sought: pa.Table) -> Refilled:
    """A commit of the same prepare has not changed these rows, and nor has one that left them all in their places."""
    anywhere, here, standing, in_place = set[str](), set[str](), set[str](), False
    prepares, whole_undos = all_prepared(journal.work), dict[tuple[str, str | None], set[str]]()
    places = pl.DataFrame(sought.select([FILE, POSITION])).partition_by(FILE)
    for snapshot in state.history():
        if (snapshot.sequence_number or 0) <= (commit.sequence_after or 0):
            break
        if (prepare_id := summary_property(snapshot, PREPARE_PROPERTY)) is None:
            continue
        if (ids := summary_property(snapshot, COLUMNS_PROPERTY)) is not None:
            names = {field.name for field in state.schema.fields if str(field.field_id) in ids.split(",")}
        else:  # Earlier releases named them only in the receipt.
            names = set(prepares[prepare_id].receipt.columns if prepare_id in prepares else ())
        anywhere |= names
        batch = prepare_id, summary_property(snapshot, BATCH_PROPERTY)
        if summary_property(snapshot, UNDO_PROPERTY) and not summary_property(snapshot, SKIPPED_PROPERTY):
            whole_undos[batch] = names
        elif whole_undos.pop(batch, None) is None:
            standing |= names
        if prepare_id != journal.prepare_id and not in_place:
            then = replace(state, snapshot=snapshot)
            in_place = all(by_position(then, rows[FILE][0], rows[POSITION].to_numpy()).all() for rows in places)
            here |= set() if in_place else names
    return Refilled(anywhere, here, standing.union(*whole_undos.values()))


def _turned(
    state: TableState,
    journal: Journal,
    commit: Line,
    build: Build,
    edit: Edit,
    spec: FillSpec,
    old_names: dict[str, str],
) -> Iterator[pa.Table]:
    """The new values become the held ones, and the held ones the new."""
    assert build.spec is not None
    preimage = FillFile(preimage_path(journal, build, edit), PREIMAGE)
    types = {old: state.arrow_schema.field(name).type for name, old in old_names.items()}
    # What prepare found of a key says nothing once a column of the key or of the scope is gone.
    scope = state.in_schema(build.schema_id).arrow_schema.names if spec.filter else [*dict(spec.where)]
    still_applies = len(spec.key) == len(build.spec.key) and _names_the_same(state, build, scope)
    sharing = to_indices(_sharing(journal, commit, edit) if still_applies else edit.planned_positions())

    for changes in preimage.changes(edit.original, types):
        cells = {name: single(changes[old_names[name]]) for name in spec.identity}
        changed = np.zeros(changes.num_rows, bool)
        for name in spec.columns:
            cells |= {name: existing_values(changes, old_names[name]), EXISTING + name: changes[old_names[name]]}
            changed |= is_changed(changes, old_names[name])
        cells[UNIQUE] = pa.array(~np.isin(changes[POSITION].to_numpy(), sharing, kind="table"))
        yield pa.table({POSITION: changes[POSITION], **cells}).filter(changed)


def _names_the_same(state: TableState, build: Build, names: list[str]) -> bool:
    """Each of the names is still that of the column which had it at the build."""
    then = state.in_schema(build.schema_id).schema
    now = {field.name: field.field_id for field in state.schema.fields}
    return all(now.get(name) == {f.name: f.field_id for f in then.fields}.get(name, -1) for name in names)


def _sharing(journal: Journal, commit: Line, edit: Edit) -> BitMap:
    """The rows whose key may not have been unique."""
    if edit.sharing is not None:
        if commit.sharing is None:
            return edit.planned_positions()
        return BitMap().union(*map(from_text, filter(None, [edit.sharing, commit.sharing.get(edit.original)])))
    prepared = all_prepared(journal.work).get(journal.prepare_id)
    return perhaps_sharing(edit, prepared.receipt.duplicate_ids if prepared else None)


def _as_written(edit: Edit, turned: Iterator[pa.Table], superseded: BitMap) -> Iterator[tuple[str, pa.Table]]:
    """The rows that the commit changed, by their file and position in it."""
    outputs = [(output.path, to_indices(came_from)) for output, came_from in edit.outputs_with_positions()]
    kept = to_indices(edit.written_positions() - superseded)
    for rows in turned:
        rows = rows.filter(np.isin(rows[POSITION].to_numpy(), kept, kind="table"))
        positions = rows[POSITION].to_numpy()
        for path, came_from in outputs:
            low, high = np.searchsorted(positions, (came_from[0], came_from[-1] + 1))
            if low < high:
                placed = pa.array(np.searchsorted(came_from, positions[low:high]))
                yield path, rows[low:high].set_column(0, POSITION, placed)
