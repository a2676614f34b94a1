"""What each step of a fill works with."""

from dataclasses import dataclass, field

from fill_assets.iceberg.catalog import Catalog
from fill_assets.reporter import Reporter
from fill_assets.state.workdir import WorkDir


class Policy:
    """What a table's site demands of a fill. This one demands nothing, and a plug-in gives its own."""

    needs_lock = False

    def require_lock(self) -> None:
        """Refuse to commit, unless no lock is needed or it is held."""

    def require_allowed(self) -> None:
        """Refuse a table that may not be filled."""


@dataclass(frozen=True)
class Context:
    work: WorkDir
    catalog: Catalog
    reporter: Reporter
    policy: Policy = field(default_factory=Policy)
