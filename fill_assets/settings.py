"""Where settings come from: flags, then the environment and `.env`, then defaults."""

from dataclasses import dataclass
from pathlib import Path

from fill_assets.advice import Advice, Option
from fill_assets.environment import variable
from fill_assets.errors import UsageError
from fill_assets.state.workdir import Sandbox, WorkDir

DEFAULT_ARCHIVE = "s3://mirrulations"
ARCHIVE_ROOT = "raw-data"
HOLDER_VARIABLE = "SPICY_REGS_CATALOG_LOCK"
R2 = "R2_CATALOG_URI"
"""In place of a catalog's name: the catalog that the R2_CATALOG_ variables describe."""


def default_table() -> str:
    return f"{variable('R2_CATALOG_NAMESPACE') or 'default'}.comments"


@dataclass(frozen=True)
class Settings:
    """What the caller gave. Whatever is None falls to the sandbox, the environment or the default, when used."""

    workdir: str | Path | None = None
    archive: str | None = None
    catalog: str | None = None
    table: str | None = None

    def work(self) -> WorkDir:
        return WorkDir.at(self._location())

    def work_as_named(self) -> WorkDir:
        """No bucket is asked, so fill/ may be out of date."""
        return WorkDir.named(self._location())

    def sandbox(self) -> Sandbox | None:
        return self.work_as_named().sandbox()

    def _location(self) -> str | Path:
        root = self.workdir or variable("FILL_WORKDIR")
        if root is None:
            raise UsageError("No work directory is named.", Advice("Pass {} or set FILL_WORKDIR.", Option("workdir")))
        return root

    def archive_location(self) -> str:
        sandbox = self.sandbox()
        location = self.archive or (sandbox.archive if sandbox else variable("FILL_ARCHIVE") or DEFAULT_ARCHIVE)
        return location if location.startswith("s3://") else str(Path(location).expanduser().resolve())

    def catalog_name(self) -> str | None:
        """The catalog's name in pyiceberg's configuration; None means the sandbox's, or else R2."""
        if not self.sandbox():
            return None if self.catalog == R2 else self.catalog or variable("FILL_CATALOG")
        if self.catalog:
            raise UsageError(
                f"{self.work().root} holds a sandbox, which has its own catalog.",
                Advice("Use another work directory for {} {}.", Option("catalog"), self.catalog),
            )
        return None

    def table_name(self) -> str:
        if sandbox := self.sandbox():
            return self.table or sandbox.table
        return self.table or variable("FILL_TABLE") or default_table()
