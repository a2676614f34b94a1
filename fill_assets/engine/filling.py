"""What a whole fill adds to its steps, for the CLI, the UI and Python alike: settling, and going again."""

from collections.abc import Callable

from tenacity import Retrying, retry_if_exception, stop_after_attempt

from fill_assets.engine.journal import recovery
from fill_assets.engine.verdict import CheckFailed
from fill_assets.engine.write.hold import Stale
from resources.catalog.client import Catalog
from resources.reporter import Reporter
from resources.workdir import WorkDir

_MOST_PREPARES = 3


def attempts(say: Callable[[str], None]) -> Retrying:
    """Run a block that prepares and writes again, a few times, while other writers replace its files."""

    def overtaken(error: BaseException) -> bool:
        return isinstance(error, Stale) or (isinstance(error, CheckFailed) and error.verdict.name == "snapshot_usable")

    return Retrying(
        retry=retry_if_exception(overtaken),
        stop=stop_after_attempt(_MOST_PREPARES),
        before_sleep=lambda _: say("Other writers changed the table's files. Preparing again."),
        reraise=True,
    )


def settle(work: WorkDir, catalog: Catalog, reporter: Reporter, clear: recovery.Clear | None) -> recovery.Verdicts:
    """Journal what the table's history shows of every open batch. Nothing is committed."""
    with work.exclusive(work.fill):
        return recovery.settle_all(work, catalog.load(), reporter, clear=clear)
