"""Loads a build for its commit, making sure that it is still whole."""

from fill_assets.engine.build.second_reader import require_carried
from fill_assets.engine.reconcile.reverify import fit_to_commit
from fill_assets.engine.verdict import CheckFailed
from fill_assets.iceberg.store import UNREADABLE
from fill_assets.iceberg.table_state import TableState
from fill_assets.state.build import Build, KeptElsewhere, PreimageAbsent, load_build, require_preimages
from fill_assets.state.journal import Journal
from fill_assets.storage.formats import Damaged


def checked_build(
    state: TableState, journal: Journal, token: str | None, kept_elsewhere: KeptElsewhere | None
) -> Build:
    build = load_build(journal, token)
    require_preimages(journal, build, kept_elsewhere)
    return fit_to_commit(state, build, require_carried)


def is_whole(state: TableState, journal: Journal, token: str | None, kept_elsewhere: KeptElsewhere | None) -> bool:
    try:
        checked_build(state, journal, token, kept_elsewhere)
    except PreimageAbsent:
        raise
    except (Damaged, CheckFailed, *UNREADABLE):
        return False
    return True
