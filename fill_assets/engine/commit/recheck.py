"""Loads a build for its commit, making sure that it is still whole."""

from fill_assets.engine.build.second_reader import require_carried
from fill_assets.engine.journal.build import Build, KeptElsewhere, PreimageAbsent, load_build, require_preimages
from fill_assets.engine.journal.journal import Journal
from fill_assets.engine.journal.older.builds import fit_to_commit
from fill_assets.engine.verdict import CheckFailed
from fill_assets.lake.catalog.state import TableState
from fill_assets.lake.catalog.store import UNREADABLE
from fill_assets.lake.formats import Damaged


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
