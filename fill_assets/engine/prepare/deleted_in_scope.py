"""Tries a fill that erases on the deleted rows too, to find values that no live row leads to."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from fill_assets.advice import Text
from fill_assets.engine.prepare import rules
from fill_assets.engine.prepare.candidates import ROW
from fill_assets.engine.prepare.gather import gather
from fill_assets.engine.prepare.table_rows import TableRows
from fill_assets.engine.sources.values import Values
from fill_assets.engine.spool import Scratch
from fill_assets.errors import Refused
from fill_assets.iceberg.erasure import require_erasable
from fill_assets.iceberg.obstacles import REWRITE_ALL
from fill_assets.iceberg.positions import every
from fill_assets.iceberg.table_state import TableState
from fill_assets.reporter import Reporter, counted


class _Silent(Reporter):
    def say(self, text: Text) -> None:
        """The same source has been reported on for the live rows."""


def files_hiding(table: TableRows, values: Values, scratch: Path) -> set[str]:
    """The files with a deleted row in which a literal NULL would blank a value, were the row live.

    No live row need lead to them: another writer may have deleted the row, or replaced it by one without the value.
    """
    names = tuple(name for name in values.spec.overwrite if name in values.null_literals)
    if not names:
        return set()
    require_erasable(table.state, names)
    deleted = {file.file_path: every(file.record_count) - table.state.live(file.file_path) for file in table.files}
    if not (rows := table.reading(deleted)).in_reach:
        return set()
    erasing = replace(
        values,
        spec=replace(values.spec, columns=names, overwrite=names),
        formulas={name: values.formulas[name] for name in names},
        source_types={},
        renames={},
        is_meant_to_match=False,
        may_match_nothing=True,
    )
    found = set[str]()
    for load in gather(rows, erasing, Scratch(scratch), _Silent()).ranges:
        if changes := rules.decide(load(), erasing, rows.state.arrow_schema, rows.existing).changes:
            indices, _ = rows.locate(changes[ROW].to_numpy())
            found.update(rows.files[index].file_path for index in np.unique(indices))
    return found


def out_of_reach(state: TableState, paths: set[str]) -> Refused:
    return Refused(
        f"No live row has a value to erase, but deleted rows in {counted(len(paths), 'data file')} still hold some, "
        f"as in {min(paths)}.",
        f"To remove those, compact {state.name}, {REWRITE_ALL}.",
    )
