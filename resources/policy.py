"""What the site demands of a fill: the writers' lock, and a table that its ETL lets others change."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

from fill_assets.advice import Advice, Command
from fill_assets.engine.context import Policy
from fill_assets.environment import variable
from fill_assets.errors import Refused
from fill_assets.iceberg.catalog import Catalog
from fill_assets.settings import HOLDER_VARIABLE
from fill_assets.state.workdir import WorkDir
from fill_assets.storage.files import read_record
from fill_assets.storage.formats import Format

WORKSTATION = "workstation-"
_ROW_DIGESTS = "etl_receipts"


@dataclass
class Taken:
    """The part of a workstation's lock record that the commit path reads."""

    FORMAT: ClassVar[Format] = Format(1, "Enable the writers' workflows and compaction by hand, then delete it.")

    holder: str
    state: str
    """acquiring, held, releasing or released."""


class SitePolicy(Policy):
    def __init__(self, work: WorkDir, catalog: Catalog, variables: Mapping[str, str | None]) -> None:
        self._work, self._catalog, self._holder = work, catalog, variables.get(HOLDER_VARIABLE)
        self.needs_lock = work.sandbox() is None

    def require_lock(self) -> None:
        if self.needs_lock:
            holder(self._work, self._holder)

    def require_allowed(self) -> None:
        catalog = self._catalog
        namespace, _, name = catalog.table.rpartition(".")
        if catalog.has(twin := f"{namespace}_native.{name}"):
            raise Refused(
                f"{catalog.table} has a twin {twin}, which its ETL now writes instead, so nobody would read this "
                "fill. Fill the twin through its own ETL."
            )
        if name != _ROW_DIGESTS and catalog.has(sibling := f"{namespace}.{_ROW_DIGESTS}"):
            raise Refused(
                f"{catalog.table} has a sibling table {sibling}, so its ETL would refuse every row that a fill "
                "changes. Fill this table through its own ETL."
            )


def holder(work: WorkDir, given: str | None = None) -> str:
    found = (given or "").strip() or variable(HOLDER_VARIABLE)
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
