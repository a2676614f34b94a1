"""What a whole fill adds to its steps, for the CLI, the UI and Python alike: settling, retrying, finishing."""

from collections.abc import Callable

from tenacity import Retrying, retry_if_exception, stop_after_attempt

from fill_assets.engine.build.staleness import Stale
from fill_assets.engine.reconcile import recovery
from fill_assets.engine.sources.function import checkpoint
from fill_assets.engine.verdict import CheckFailed
from fill_assets.iceberg.catalog import Catalog
from fill_assets.reporter import Reporter
from fill_assets.state import fills
from fill_assets.state.journal import Journal
from fill_assets.state.receipt import require_current
from fill_assets.state.workdir import WorkDir

_MOST_PREPARES = 3


def attempts(say: Callable[[str], None]) -> Retrying:
    """Run a block that prepares and writes again, a few times, while other writers move its rows."""

    def overtaken(error: BaseException) -> bool:
        return isinstance(error, Stale) or (isinstance(error, CheckFailed) and error.verdict.name == "snapshot_usable")

    return Retrying(
        retry=retry_if_exception(overtaken),
        stop=stop_after_attempt(_MOST_PREPARES),
        before_sleep=lambda _: say("Other writers changed the table's files. Preparing again."),
        reraise=True,
    )


def finish(work: WorkDir, reporter: Reporter) -> None:
    """If the current prepare is wholly written, say so and mark it: from then on, the same command is a new fill.

    Call it last, so that a command that is cut short anywhere before is resumed.
    """
    last = require_current(work).receipt
    if not (fills.has_finished(work, last) or fills.rows_left(last, Journal(work, last.prepare_id).batches().values())):
        reporter.say(f"Finished {last.fill_name}.")
        fills.mark_finished(work, last)
        checkpoint.discard(work, last.table_uuid, last.request, last.columns)


def settle(work: WorkDir, catalog: Catalog, reporter: Reporter, clear: recovery.Clear | None) -> recovery.Verdicts:
    """Journal what the table's history shows of every open batch. Nothing is committed."""
    with work.exclusive(work.fill):
        return recovery.reconcile_all(work, catalog.load(), reporter, clear=clear)
