"""Loads a build for its commit, making sure that it is still whole."""

from dataclasses import replace

from fill_assets.engine.build.second_reader import require_carried
from fill_assets.engine.journal import confirm
from fill_assets.engine.journal.build import Build, Edit, KeptElsewhere, PreimageAbsent, load_build, require_preimages
from fill_assets.engine.journal.journal import Journal
from fill_assets.engine.verdict import NOTHING_COMMITTED, CheckFailed, Verdict
from fill_assets.lake.catalog.state import TableState
from fill_assets.lake.catalog.store import UNREADABLE
from fill_assets.lake.formats import Damaged


def checked_build(
    state: TableState, journal: Journal, token: str | None, kept_elsewhere: KeptElsewhere | None
) -> Build:
    build = load_build(journal, token)
    require_preimages(journal, build, kept_elsewhere)
    build = replace(build, edits=[_with_safe_bounds(state, edit) for edit in build.edits])
    return build if build.version > 1 else replace(build, edits=[_verified(state, build, e) for e in build.edits])


def is_whole(state: TableState, journal: Journal, token: str | None, kept_elsewhere: KeptElsewhere | None) -> bool:
    try:
        checked_build(state, journal, token, kept_elsewhere)
    except PreimageAbsent:
        raise
    except (Damaged, CheckFailed, *UNREADABLE):
        return False
    return True


def _with_safe_bounds(state: TableState, edit: Edit) -> Edit:
    return replace(edit, outputs=[output.without_unsafe_bounds(state.schema) for output in edit.outputs])


def _verified(state: TableState, build: Build, edit: Edit) -> Edit:
    """Version 1 recorded no tags and asked no second reader, so its files are verified again."""
    outputs = [replace(output, tag=state.store.tag(output.path)) for output in edit.outputs]
    expected = f"the rows of {edit.original} as they were built"
    Verdict("digest", confirm.holds_its_rows(state, build, edit), expected, "other rows", NOTHING_COMMITTED).require()
    filled = {
        field.name: edit.planned_positions() for field in state.schema.fields if field.field_id in build.field_ids
    }
    require_carried(state, state.data_files[edit.original], edit.written_positions(), outputs, filled)
    return replace(edit, outputs=outputs)
