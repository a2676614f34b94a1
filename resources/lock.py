"""The writers' lock, as the commit path sees it: who holds it, or a refusal."""

from dataclasses import dataclass
from typing import ClassVar

from fill_assets.advice import Advice, Command
from fill_assets.errors import Refused
from fill_assets.settings import HOLDER_VARIABLE, variable
from fill_assets.state.workdir import WorkDir
from fill_assets.storage.files import read_record
from fill_assets.storage.formats import Format

WORKSTATION = "workstation-"


@dataclass
class Taken:
    """The part of a workstation's lock record that the commit path reads."""

    FORMAT: ClassVar[Format] = Format(1, "Enable the writers' workflows and compaction by hand, then delete it.")

    holder: str
    state: str
    """acquiring, held, releasing or released."""


def holder(work: WorkDir, stated: str | None = None) -> str:
    found = (stated or "").strip() or variable(HOLDER_VARIABLE)
    if found is None:
        raise Refused(
            f"{HOLDER_VARIABLE} is not set, and a commit needs the writers' lock.",
            Advice("Run {} and export what it prints, or use the GitHub workflow.", Command("lock acquire")),
        )
    if work.lock_record.exists():
        taken = read_record(work.lock_record, Taken)
        if taken.state != "held" and found.startswith(WORKSTATION):
            raise Refused(
                f"{HOLDER_VARIABLE} is set, but the lock here is {taken.state}.",
                Advice("Run {}.", Command("lock acquire")),
            )
    return found
