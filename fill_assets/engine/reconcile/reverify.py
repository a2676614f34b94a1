"""Judges new files just before their commit, where a bound is unsafe or no tag vouches for the bytes."""

from collections.abc import Callable
from dataclasses import replace

import msgspec
from pyiceberg.manifest import DataFile
from pyiceberg.schema import index_by_id
from pyiceberg.types import IntegerType
from pyroaring import BitMap

from fill_assets.engine.reconcile.confirm import holds_its_rows
from fill_assets.engine.verdict import NOTHING_COMMITTED, Verdict
from fill_assets.iceberg.new_file import NewFile
from fill_assets.iceberg.ordered import FLOATS
from fill_assets.iceberg.table_state import TableState
from fill_assets.state.build import Build, Edit
from fill_assets.state.states import Attempt

SecondReader = Callable[[TableState, DataFile, BitMap, list[NewFile], dict[str, BitMap]], None]


def fit_to_commit(state: TableState, build: Build, require_carried: SecondReader) -> Build:
    """Drop unsafe bounds. If a file has no tag to show that it is the one that was verified, verify all again."""
    edits = [replace(edit, outputs=[_with_safe_bounds(state, file) for file in edit.outputs]) for edit in build.edits]
    if any(file.tag is None for file in build.new_files):
        edits = [_verified(state, build, edit, require_carried) for edit in edits]
    return msgspec.structs.replace(build, edits=edits)


def _with_safe_bounds(state: TableState, file: NewFile) -> NewFile:
    """A bound needs a NULL count, that of a float a NaN count too, and that of an int must be four bytes long."""
    kinds = {key: column.field_type for key, column in index_by_id(state.schema).items()}

    def safe(bounds: dict[int, bytes]) -> dict[int, bytes]:
        return {
            key: bound
            for key, bound in bounds.items()
            if key in file.null_value_counts
            if key in file.nan_value_counts or not isinstance(kinds.get(key), FLOATS)
            if len(bound) == 4 or not isinstance(kinds.get(key), IntegerType)
        }

    return replace(file, lower_bounds=safe(file.lower_bounds), upper_bounds=safe(file.upper_bounds))


def _verified(state: TableState, build: Build, edit: Edit, require_carried: SecondReader) -> Edit:
    outputs = [replace(output, tag=state.store.tag(output.path)) for output in edit.outputs]
    expected = f"the rows of {edit.original} as they were built"
    Verdict("digest", holds_its_rows(state, build, edit), expected, "other rows", NOTHING_COMMITTED).require()
    filled = {
        field.name: edit.planned_positions() for field in state.schema.fields if field.field_id in build.field_ids
    }
    require_carried(state, state.data_files[edit.original], edit.written_positions(), outputs, filled)
    return replace(edit, outputs=outputs)


def fault_by_size(state: TableState, attempt: Attempt, path: str) -> str | None:
    """A file without a tag is known only by its size."""
    if (size := state.store.size(path)) is None:
        return f"that {path} is gone"
    return None if attempt.sizes[path] in (-1, size) else f"that {path} has another size"
