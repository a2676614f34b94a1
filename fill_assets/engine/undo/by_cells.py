"""Undoes a sound batch by its cells: inverts each change, and addresses it to where its row is now.

Whatever other jobs have since written to a row's other columns is kept.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import polars as pl
import pyarrow as pa
from pyroaring import BitMap

from fill_assets.engine.build.verify import gains
from fill_assets.engine.cells import not_null, single
from fill_assets.engine.digest import MODULUS, Digests, digest_together, joined, plain_sum
from fill_assets.engine.prepare.fill_file import FillFile, existing_values, is_changed
from fill_assets.engine.prepare.outputs import ROW_GROUP_ROWS, fill_schema, in_file
from fill_assets.engine.reconcile.recovery import batches_now
from fill_assets.engine.spool import on_disk, taken
from fill_assets.engine.undo.proofs import identifier, likeness, position, row_id, unique_key
from fill_assets.engine.undo.proofs.later_commits import later_changes
from fill_assets.engine.undo.proofs.moved import UNIQUE, Cells, MovedRows, places_of
from fill_assets.engine.undo.unproven import now_required
from fill_assets.iceberg.positions import from_indices, to_indices
from fill_assets.iceberg.store import UNREADABLE
from fill_assets.iceberg.table_state import TableState, cells_at
from fill_assets.parquet import stored
from fill_assets.state.build import PREIMAGE, Build, Edit, load_build, preimage_path
from fill_assets.state.journal import Journal
from fill_assets.state.receipt import FILL_FORMAT
from fill_assets.state.spec import EXISTING, FILE, POSITION, FillSpec
from fill_assets.state.states import Line
from fill_assets.storage.formats import Damaged

_TAKEN_BYTES = 64 << 20

Write = Callable[[str, pa.Table], None]
"""Takes the path of a data file, and inverse changes at their present positions in it."""


@dataclass(frozen=True)
class InverseFill:
    spec: FillSpec
    fill: FillFile
    gain: int
    """What it adds to the plain sum of the rows' digests."""
    unproven: pa.Table | None
    """The inverse changes whose rows no proof covers, at the places that the commit gave them."""


class Inverter:
    """Makes the fill that takes one commit back. Columns go by their present names, and dropped ones are left out."""

    def __init__(self, state: TableState, journal: Journal, commit: Line, build: Build) -> None:
        self.state, self.journal, self.commit, self.build = state, journal, commit, build
        names_by_id = {field.field_id: field.name for field in state.schema.fields}
        ids = zip((*build.spec.identity, *build.spec.columns), (*build.identity_ids, *build.field_ids), strict=True)
        new_names = {old: names_by_id[field_id] for old, field_id in ids if field_id in names_by_id}
        self._old_names = {new: old for old, new in new_names.items()}

        def renamed(names: tuple[str, ...]) -> tuple[str, ...]:
            return tuple(new_names[name] for name in names if name in new_names)

        spec = build.spec
        self.spec = replace(spec, key=renamed(spec.key), version=renamed(spec.version), columns=renamed(spec.columns))

    def write(self, path: Path) -> InverseFill:
        """Write the inverse changes of all proven rows to `path`, as a fill file."""
        state, spec = self.state, self.spec
        state.require_writable(spec.columns)
        schema = fill_schema(state.arrow_schema, spec, spec.columns)
        gain = 0
        with stored.writer(path, schema, FILL_FORMAT) as out:

            def write(data_file: str, rows: pa.Table) -> None:
                nonlocal gain
                self._require_nulls_allowed(rows)
                out.write_table(in_file({n: rows[n] for n in rows.column_names}, data_file, schema), ROW_GROUP_ROWS)
                gain += sum(plain_sum(gains(batch, spec.columns, state.arrow_schema)) for batch in rows.to_batches())

            moved = on_disk(self._write_rows_in_place(write), path.with_name("moved.arrow"))
            unproven = None if moved is None else self._write_moved_rows(write, moved, path.with_name("later.arrow"))
        return InverseFill(spec, FillFile(path), gain % MODULUS, unproven)

    def _write_rows_in_place(self, write: Write) -> Iterator[pa.Table]:
        """Write the changes whose rows are proven by position, and yield the others."""
        for edit in self.build.edits:
            for path, rows in position.where_written(self.commit, edit, self._inverse_changes(edit)):
                in_place = position.is_in_place(self.state, path, rows[POSITION].to_numpy())
                if in_place.any():
                    write(path, rows.filter(in_place))
                if not in_place.all():
                    moved = rows.filter(~in_place)
                    yield moved.append_column(FILE, pa.repeat(path, moved.num_rows).dictionary_encode())

    def _write_moved_rows(self, write: Write, rows: pa.Table, spill: Path) -> pa.Table | None:
        """Write the changes whose rows a proof finds, and return any others."""
        moved = MovedRows(self.state, self.journal.prepare_id, self.commit, self.spec, rows)
        found = self._not_written_again(moved, self._found(moved), spill).sort("pos")

        rows_at_once = 1 + _TAKEN_BYTES * rows.num_rows // rows.nbytes
        for (path,), of_file in found.group_by("file"):
            for some in of_file.iter_slices(rows_at_once):
                changes = taken(rows.drop_columns(FILE), some["row"].to_numpy())
                write(str(path), changes.set_column(0, POSITION, pa.array(some["pos"].to_numpy())))
        return moved.other_than(found) if found.height < rows.num_rows else None

    def _found(self, moved: MovedRows) -> pl.DataFrame:
        if row_id.is_possible(self.build):
            return row_id.find(moved, self.build)
        moved = replace(moved, later=later_changes(self.state, self.journal, self.commit, moved.rows))
        by_key = unique_key.find(moved)
        by_key = pl.concat([by_key, identifier.find(moved, by_key)])
        return pl.concat([by_key, likeness.find(moved, by_key)], how="diagonal")

    def _not_written_again(self, moved: MovedRows, found: pl.DataFrame, spill: Path) -> pl.DataFrame:
        """A cell that a later batch wrote is that batch's, even if it got our value. It had another in between."""
        for later in self._later_batches() if found.height else ():
            with suppress(Damaged, *UNREADABLE):  # Its pre-image may be elsewhere, and its old files gone.
                found = moved.outside(found, later._cells_among(places_of(found), self.spec.columns, spill))
        return found

    def _later_batches(self) -> Iterator["Inverter"]:
        """Those of other prepares that stand in the same columns, as far as this work directory has their builds."""
        for journal, batch in batches_now(self.journal.work, self.state):
            is_later = journal != self.journal and batch.sequence > (self.commit.sequence_after or 0)
            if is_later and batch.commit and batch.can_be_undone:
                with suppress(Damaged):
                    build = load_build(journal, batch.commit.build)
                    if not build.undo_by_rows and set(build.field_ids) & set(self.build.field_ids):
                        yield Inverter(self.state, journal, batch.commit, build)

    def _cells_among(self, places: Mapping[str, BitMap], columns: Collection[str], spill: Path) -> Cells:
        """Where the cells that the commit changed in these columns are now. Any outside `places` may be left out."""
        shared = [name for name in self.spec.columns if name in columns]
        cells = defaultdict[tuple[str, str], BitMap](BitMap)

        def note(path: str, changes: pa.Table) -> None:
            for name in shared:
                cells[name, path] |= from_indices(changes[POSITION].to_numpy()[is_changed(changes, name)])

        # A proof reads the whole table's keys, so it is tried only for the rows that may be at those places.
        keys = joined(map(self._key_digests, cells_at(self.state, places, self.spec.key)))
        near = (rows.filter(np.isin(self._key_digests(rows), keys)) for rows in self._write_rows_in_place(note))
        if (rows := on_disk((rows for rows in near if rows.num_rows), spill)) is None:
            return cells
        for name in shared:  # Each by itself, since the row's other cells may have changed again.
            if (changes := rows.filter(is_changed(rows, name))).num_rows:
                spec = replace(self.spec, columns=(name,))
                found = self._found(MovedRows(self.state, self.journal.prepare_id, self.commit, spec, changes))
                for path, positions in places_of(found).items():
                    cells[name, path] |= positions
        return cells

    def _key_digests(self, rows: pa.Table | pa.RecordBatch) -> Digests:
        return digest_together([single(rows[name]) for name in self.spec.key], rows.num_rows)

    def _inverse_changes(self, edit: Edit) -> Iterator[pa.Table]:
        """The changes of a pre-image, with each new value and the one that it replaced exchanged."""
        preimage = FillFile(preimage_path(self.journal, self.build, edit), PREIMAGE, self.state.defaults)
        types = {old: self.state.arrow_schema.field(name).type for name, old in self._old_names.items()}
        duplicate_keys = to_indices(self._perhaps_duplicate_keys(edit))
        for changes in preimage.changes(edit.original, types):
            cells = {name: single(changes[self._old_names[name]]) for name in self.spec.identity}
            changed = np.zeros(changes.num_rows, bool)
            for name in self.spec.columns:
                old_name = self._old_names[name]
                cells[name] = existing_values(changes, old_name)
                cells[EXISTING + name] = changes[old_name]
                changed |= is_changed(changes, old_name)
            cells[UNIQUE] = pa.array(~np.isin(changes[POSITION].to_numpy(), duplicate_keys, kind="table"))
            yield pa.table({POSITION: changes[POSITION], **cells}).filter(changed)

    def _perhaps_duplicate_keys(self, edit: Edit) -> BitMap:
        """The planned positions whose key was on another row at the prepare or at the commit, or may have been."""
        at_commit = self.commit.duplicate_keys_in(edit.original)
        if at_commit is None or not self._has_same_key_and_scope():
            return edit.planned_positions()
        return edit.duplicate_key_positions() | at_commit

    def _has_same_key_and_scope(self) -> bool:
        """What prepare found of a key says nothing once a column of the key or of the scope is gone or replaced."""
        ids_then = {field.name: field.field_id for field in self.state.in_schema(self.build.schema_id).schema.fields}
        ids_now = {field.name: field.field_id for field in self.state.schema.fields}
        scope_columns = list(ids_then) if self.spec.filter else [name for name, _ in self.spec.where]
        same_scope = all(name in ids_then and ids_now.get(name) == ids_then[name] for name in scope_columns)
        return same_scope and len(self.spec.key) == len(self.build.spec.key)

    def _require_nulls_allowed(self, rows: pa.Table) -> None:
        for name in self.spec.columns:
            is_required = not self.state.arrow_schema.field(name).nullable
            if is_required and (is_changed(rows, name) & ~not_null(rows[name])).any():
                raise now_required(name)
