"""The writers' lock, as the commit path sees it: who holds it, or a refusal."""

from dataclasses import dataclass, replace
from typing import ClassVar

from fill_assets.advice import Advice, Command
from fill_assets.errors import Refused
from fill_assets.lake.files import read_record
from fill_assets.lake.formats import Format
from fill_assets.lake.settings import variable
from fill_assets.lake.workdir import WorkDir

HOLDER_VARIABLE = "SPICY_REGS_CATALOG_LOCK"
WORKSTATION = "workstation-"


@dataclass
class Taken:
    """The part of a workstation's lock record that the commit path reads."""

    FORMAT: ClassVar[Format] = Format(1, "Enable the writers' workflows and compaction by hand, then delete it.")

    holder: str
    state: str
    """acquiring, held, releasing or released."""


@dataclass(frozen=True)
class Lock:
    work: WorkDir
    needed: bool = True
    stated: str | None = None
    """The holder, where a Dagster resource has resolved it."""

    def needed_if(self, needed: bool) -> "Lock":
        return replace(self, needed=needed)

    def holder(self) -> str:
        if self.work.sandbox() or not self.needed:
            return "nobody, since none is needed"
        holder = (self.stated or "").strip() or variable(HOLDER_VARIABLE)
        if holder is None:
            raise Refused(
                f"{HOLDER_VARIABLE} is not set, and a commit needs the writers' lock.",
                Advice("Run {} and export what it prints, or use the GitHub workflow.", Command("lock acquire")),
            )
        if self.work.lock_record.exists():
            taken = read_record(self.work.lock_record, Taken)
            if taken.state != "held" and holder.startswith(WORKSTATION):
                raise Refused(
                    f"{HOLDER_VARIABLE} is set, but the lock here is {taken.state}.",
                    Advice("Run {}.", Command("lock acquire")),
                )
        return holder
