"""What each step of .github/workflows/fill-comment-fields.yml does. Its settings come from the environment."""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress

from fill_assets.assets.resources import data_bucket
from fill_assets.cli.launch import Launcher
from fill_assets.cli.runner_inputs import is_undo, read_inputs, staging_prefix
from fill_assets.comments.stage import transfer
from fill_assets.engine.build.staleness import Stale
from fill_assets.engine.commit.fill_writer import MoreBatches
from fill_assets.engine.prepare import summary
from fill_assets.engine.sections import Section, as_text
from fill_assets.environment import required, variable
from fill_assets.errors import FillError
from fill_assets.reporter import Reporter, printable
from fill_assets.service import Service
from fill_assets.settings import Settings
from fill_assets.state import journal_sync, receipt
from fill_assets.state.journal import Journal, all_batches
from fill_assets.storage.files import decode_record, encode_record
from resources.compaction import Compaction, Setting
from resources.github import GitHub, require_writers

_THIS_WORKFLOW = "fill-comment-fields.yml"
_SAVED_COMPACTION = "staging/comment-fields-fill-compaction/{}.json"
"""It is in the bucket since a runner can vanish, and outside any staging prefix so that any next run restores it."""
_settings, _say = Settings(), Reporter().say


def fetch() -> None:
    inputs, work = read_inputs(), _settings.work()
    required("R2_CATALOG_URI", "the workflow")
    if inputs.operation != "undo":
        transfer.fetch(data_bucket(), work, inputs.prefix, inputs.reads_sha256)
    pull()


def pull() -> None:
    _say(f"Pulled {journal_sync.pull(data_bucket(), _settings.work(), staging_prefix(), is_undo())} journals.")


def push() -> None:
    _say(f"Pushed {journal_sync.push(data_bucket(), _settings.work(), staging_prefix())} journals.")


def pause_compaction() -> None:
    """A setting that is already saved is a crashed run's, and is the one to go back to."""
    bucket, table = data_bucket(), _settings.table_name()
    compaction, key = Compaction(table), _SAVED_COMPACTION.format(table)
    if bucket.get(key) is None:
        bucket.put(key, encode_record(compaction.setting()))
    compaction.turn_off(_say)
    _say(f"Compaction of {table} is off.")


def restore_compaction() -> None:
    bucket, table = data_bucket(), _settings.table_name()
    key = _SAVED_COMPACTION.format(table)
    if (stored := bucket.get(key)) is None:
        _say(f"Compaction of {table} was not changed.")
        return
    saved = decode_record(stored.content, Setting, key)
    Compaction(table).restore(saved)
    bucket.delete(key)
    _say(f"Compaction of {table} is {saved.state} again.")


def build() -> None:
    inputs, work = read_inputs(), _settings.work()
    if inputs.operation == "undo":
        return
    with _summarized("Prepare and build") as launch:
        if inputs.clear_failure:
            launch.command("settle", {"clear_failure": True, "batch": inputs.clear_failure.batch})
        source = {"reads": work.fetched_reads, "profile": inputs.profile, "columns": inputs.columns}
        launch.command("prepare", source | {"docket": inputs.docket})
        prepared = receipt.require_current(work)
        add_to_summary("Counts", [summary.rows(prepared.receipt), summary.cells(prepared.receipt)])
        if inputs.operation != "prepare":
            with suppress(MoreBatches, Stale):  # The other batches are still committed, and that step tells of these.
                options = {"max_batches": inputs.max_batches, "accept_drift": inputs.accept_drift}
                launch.command("write", options | {"build_only": True})


def wait() -> None:
    """Joining the group evicts a run that waits in it, so wait until none does."""
    github = GitHub()
    others = [workflow for workflow in github.writers() if workflow.name != _THIS_WORKFLOW]
    require_writers(others, github.repository)
    github.wait_until_idle(others, _say)


def commit() -> None:
    inputs, work = read_inputs(), _settings.work()
    prepared = receipt.current(work)
    prepare_id = prepared.receipt.prepare_id if prepared else None
    with _summarized("Commit") as launch:
        if inputs.operation == "undo":
            named = {"batch": inputs.undo_batch, "prepare": prepare_id}
            launch.command("undo", named | {"expected_snapshot": inputs.expected_snapshot})
            return
        built = sum(batch.has_work for batch in Journal(work, str(prepare_id)).batches().values())
        try:
            options = {"max_batches": built or None, "accept_drift": inputs.accept_drift}
            launch.command("write", options, staging_prefix=inputs.prefix)
        except MoreBatches as more:
            add_to_summary("Work left", [Section.of("Dispatch `fill` again", [{"note": more}])])


def review() -> None:
    work = _settings.work()
    lines = [
        {
            "prepare": journal.prepare_id,
            "batch": batch.number,
            "state": batch.state,
            "snapshot": str(batch.last.snapshot_after or ""),
        }
        for journal, batch in all_batches(work)
    ]
    add_to_summary("Journals", [Section.of("Batches", lines)])
    if (prepared := receipt.current(work)) and prepared.has(receipt.FILL):
        try:
            if any(batch.can_be_undone for batch in Journal(work, prepared.receipt.prepare_id).batches().values()):
                with _summarized("Audit") as launch:
                    launch.command("audit", {"prepare": prepared.receipt.prepare_id})
        finally:
            _say(f"Wrote {Service(_settings).report()}")


@contextmanager
def _summarized(title: str) -> Iterator[Launcher]:
    """Put the checks of the block's Dagster jobs, and the error that ended it, in the job's summary."""
    with Launcher(_settings) as launch:
        try:
            yield launch
        except FillError as error:
            add_to_summary(f"{title} stopped", [Section("Why", [{"error": str(error)}])])
            raise
        finally:
            add_to_summary(title, [Section.of("Checks", launch.check_results())])


def add_to_summary(title: str, sections: Iterable[Section]) -> None:
    """Add to the job's page on GitHub. In a fence longer than any run of backticks in it, a comment stays text."""
    text = printable(as_text(sections)).strip()
    if text and (path := variable("GITHUB_STEP_SUMMARY")):
        fence = "```" + max(re.findall("`+", text), key=len, default="")
        with open(path, "a", encoding="utf-8") as page:
            page.write(f"## {title}\n\n{fence}text\n{text}\n{fence}\n\n")


STEPS: dict[str, Callable[[], None]] = {
    step.__name__.replace("_", "-"): step
    for step in (fetch, pull, push, pause_compaction, restore_compaction, build, wait, commit, review)
}
