"""Makes up for what an earlier release left out of a build or an attempt."""

from collections.abc import Callable
from dataclasses import replace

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
    """Format 1, which has no spec, recorded no tags and asked no second reader, so its files are verified again."""
    edits = [replace(edit, outputs=[_with_safe_bounds(state, file) for file in edit.outputs]) for edit in build.edits]
    if build.spec is None:
        edits = [_verified(state, build, edit, require_carried) for edit in edits]
    return replace(build, edits=edits)


def _with_safe_bounds(state: TableState, file: NewFile) -> NewFile:
    """Formats 1 and 2 have bounds of floats with no NaN count, and their original's bounds as they came."""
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
    """An attempt in format 1 has no tags, so only the size of its files is known."""
    if (size := state.store.size(path)) is None:
        return f"that {path} is gone"
    return None if attempt.sizes[path] in (-1, size) else f"that {path} has another size"


def perhaps_sharing(edit: Edit, repeated_keys: int | None) -> BitMap:
    """Format 2 does not tell which rows share their key. Its receipt, if that is here, counts the repeated keys."""
    return BitMap() if repeated_keys == 0 else edit.planned_positions()
