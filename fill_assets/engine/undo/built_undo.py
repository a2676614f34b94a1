"""An undo by cells whose files are written. It can follow other writers' commits, so a stream does not starve it."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from pyroaring import BitMap

from fill_assets.engine.build.staleness import Stale
from fill_assets.engine.build.verify import gains
from fill_assets.engine.commit.proposal import Change, rebased
from fill_assets.engine.digest import MODULUS, plain_sum
from fill_assets.engine.reconcile.difference import only_in
from fill_assets.engine.undo import unproven
from fill_assets.engine.undo.by_cells import InverseFill, Inverter
from fill_assets.engine.undo.proofs.moved import UNIQUE, MovedRows
from fill_assets.iceberg.positions import to_indices
from fill_assets.iceberg.table_state import TableState
from fill_assets.state import outcome
from fill_assets.state.build import Edit
from fill_assets.state.spec import FILE, POSITION

Summary = dict[str, str]
"""The summary properties of a snapshot."""


@dataclass(frozen=True)
class BuiltUndo:
    inverter: Inverter
    inverse: InverseFill
    edits: list[Edit]
    skips_changed: bool
    copy_on_write: bool

    def on(self, state: TableState) -> tuple[Change, Summary]:
        """What to commit on this snapshot. Raise Stale if the rows must be looked for anew."""
        self._require_its_files(state)
        change = rebased(state, self.edits)
        if change.deleted_rows and self.copy_on_write:
            raise Stale("it would need a delete file")
        inverse, gain = self.inverse, self.inverse.gain
        taken_back = sum(inverse.fill.rows_by_file().values())
        skipped = [] if inverse.unproven is None else [inverse.unproven]
        if (deleted := self._deleted_since(state)) is not None:
            self._require_changed_for_good(state, deleted)
            gain -= sum(plain_sum(gains(b, inverse.spec.columns, state.arrow_schema)) for b in deleted.to_batches())
            taken_back -= deleted.num_rows
            skipped.append(deleted)
        field_ids = [field.field_id for field in state.schema.fields if field.name in inverse.spec.columns]
        summary = {
            outcome.CELLS_PROPERTY: str(gain % MODULUS),
            outcome.COLUMNS_PROPERTY: ",".join(map(str, field_ids)),
            outcome.TAKEN_BACK_PROPERTY: str(taken_back),
        }
        return change, summary | self._listed(skipped)

    def _require_its_files(self, state: TableState) -> None:
        built_on = self.inverter.state
        if built_on.snapshot_id not in state.ancestors or built_on.schema.schema_id != state.schema.schema_id:
            raise Stale("the table was rolled back, or its schema has changed")
        state.require_writable(self.inverse.spec.columns)
        if not set(built_on.files.not_in(state.files)).isdisjoint(edit.original for edit in self.edits):
            raise Stale("one of its files has left the table")

    def _deleted_since(self, state: TableState) -> pa.Table | None:
        """The inverse changes of the rows that other writers have deleted from their places since the build."""
        spec = self.inverse.spec
        types = {name: state.arrow_schema.field(name).type for name in (*spec.identity, *spec.columns)}

        def of_file(path: str, positions: BitMap) -> pa.Table:
            tables = self.inverse.fill.changes(path, types)
            wanted = to_indices(positions)
            rows = pa.concat_tables(t.filter(np.isin(t[POSITION].to_numpy(), wanted, kind="table")) for t in tables)
            rows = rows.append_column(UNIQUE, pa.repeat(False, rows.num_rows))
            return rows.append_column(FILE, pa.repeat(path, rows.num_rows).dictionary_encode())

        deleted = {edit.original: edit.planned_positions() - state.live(edit.original) for edit in self.edits}
        tables = [of_file(path, positions) for path, positions in deleted.items() if positions]
        return pa.concat_tables(tables) if tables else None

    def _require_changed_for_good(self, state: TableState, deleted: pa.Table) -> None:
        """No proof could find a row again unless one that came since has its key, its version and a filled cell."""
        inverter, spec = self.inverter, self.inverse.spec
        moved = MovedRows(state, inverter.journal.prepare_id, inverter.commit, spec, deleted)
        new = moved.candidates(state, only_in(state, inverter.state), moved.written)
        for n in range(len(spec.columns)):
            if moved.written.filter(f"changed{n}").join(new, on=["identity", f"cell{n}"], how="semi").height:
                raise Stale("another writer may have moved some of its rows")

    def _listed(self, skipped: list[pa.Table]) -> Summary:
        """Write the list of skipped rows, if rows may be skipped."""
        journal, number = self.inverter.journal, self.inverter.commit.batch
        unproven.list_path(journal, number).unlink(missing_ok=True)
        if not skipped:
            return {}
        rows = pa.concat_tables(skipped, promote_options="permissive")
        unproven.require_skippable(number, rows, self.inverse.spec.key, self.skips_changed)
        unproven.save(journal, number, rows)
        return {outcome.SKIPPED_PROPERTY: str(rows.num_rows)}
