"""Loads a build for its commit, making sure that it is still whole."""

from dataclasses import replace

import msgspec
from pyiceberg.schema import index_by_id
from pyiceberg.types import IntegerType

from fill_assets.engine.build.second_reader import require_carried
from fill_assets.engine.reconcile.confirm import holds_its_rows
from fill_assets.engine.verdict import NOTHING_COMMITTED, CheckFailed, Verdict
from fill_assets.iceberg.new_file import NewFile
from fill_assets.iceberg.ordered import FLOATS
from fill_assets.iceberg.store import UNREADABLE
from fill_assets.iceberg.table_state import TableState
from fill_assets.state.build import Build, Edit, KeptElsewhere, PreimageAbsent, load_build, require_preimages
from fill_assets.state.journal import Journal
from fill_assets.storage.formats import Damaged


def checked_build(
    state: TableState, journal: Journal, token: str | None, kept_elsewhere: KeptElsewhere | None
) -> Build:
    """Drop unsafe bounds. If a file has no tag to show that it is the one that was verified, verify all again."""
    build = load_build(journal, token)
    require_preimages(journal, build, kept_elsewhere)
    edits = [replace(edit, outputs=[_with_safe_bounds(state, file) for file in edit.outputs]) for edit in build.edits]
    if any(file.tag is None for file in build.new_files):
        edits = [_verified(state, build, edit) for edit in edits]
    return msgspec.structs.replace(build, edits=edits)


def is_whole(state: TableState, journal: Journal, token: str | None, kept_elsewhere: KeptElsewhere | None) -> bool:
    try:
        checked_build(state, journal, token, kept_elsewhere)
    except PreimageAbsent:
        raise
    except (Damaged, CheckFailed, *UNREADABLE):
        return False
    return True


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


def _verified(state: TableState, build: Build, edit: Edit) -> Edit:
    outputs = [replace(output, tag=state.store.tag(output.path)) for output in edit.outputs]
    expected = f"the rows of {edit.original} as they were built"
    Verdict("digest", holds_its_rows(state, build, edit), expected, "other rows", NOTHING_COMMITTED).require()
    names = [field.name for field in state.schema.fields if field.field_id in build.field_ids]
    filled = dict.fromkeys(names, edit.planned_positions())
    require_carried(state, state.data_files[edit.original], edit.written_positions(), outputs, filled)
    return replace(edit, outputs=outputs)
