"""What the Python interface returns. Its classes are public."""

from dataclasses import dataclass, field
from html import escape
from pathlib import Path
from typing import Any

import msgspec
from pyiceberg.table import Table
from tabulate import tabulate

from fill_assets import budget
from fill_assets.api.in_python import Logged, worded_for_python
from fill_assets.app.site import Site
from fill_assets.engine import filling
from fill_assets.engine.audit.auditor import audit
from fill_assets.engine.commit import previewer
from fill_assets.engine.commit.branches import Preview, previews
from fill_assets.engine.commit.fill_writer import Options, write
from fill_assets.engine.prepare import summary
from fill_assets.engine.report.status import Judge
from fill_assets.engine.retention import forget
from fill_assets.engine.sections import Section
from fill_assets.engine.sources.function.formula import Forecast
from fill_assets.engine.undo import unproven
from fill_assets.engine.undo.batch_undo import How
from fill_assets.engine.undo.fill_undo import undo_fill
from fill_assets.errors import Refused
from fill_assets.iceberg.catalog import Catalog
from fill_assets.state import fills, receipt
from fill_assets.state.journal import Journal
from fill_assets.state.states import Line
from fill_assets.state.workdir import WorkDir


@dataclass(frozen=True)
class Commit:
    prepare_id: str
    batch: int
    snapshot_id: int
    rows_changed: int


@dataclass(frozen=True)
class Audit:
    commits: list[Commit]
    """Those that were proved."""
    findings: list[str]


@dataclass(frozen=True)
class Undo:
    commits: list[Commit]
    """The new commits, in which `rows_changed` counts the rows taken back."""
    rows_restored: int
    rows_skipped: int
    skipped_files: list[Path]


@dataclass(frozen=True, repr=False)
class Result:
    workdir: Path | str
    """A folder, or a URL."""
    rows_to_fill: int
    counts: dict[str, Any]
    """All that prepare.json holds, such as `cells_by_column`, `unread` and `values_unmatched`."""
    commits: list[Commit]
    """Oldest first. A dry run has none."""
    _table: Table = field(compare=False)
    name: str = ""
    outcome: str = ""
    summary: str = ""
    """The outcome as a sentence."""
    _sections: tuple[Section, ...] = field(default=(), compare=False)
    forecasts: tuple[Forecast, ...] = ()
    """Of a dry run, one for each function."""
    preview: Preview | None = None
    """The branch that shows the fill before it is published, with its `snapshot_id` and its `queries`."""

    @property
    def sample(self) -> list[dict[str, str | int]]:
        """Some of the changes, each with its row, its column, and the cell before and after."""
        return self._sections[1].rows if self._sections[1:] else []

    def __repr__(self) -> str:
        lines = [f"Fill {self.name}", self.summary, *map(str, self.forecasts)]
        if self.commits:
            lines.append(f"Commits: {len(self.commits)}, the last as snapshot {self.commits[-1].snapshot_id}.")
        if self.preview:
            lines += [f"{engine}: {query}" for engine, query in self.preview.queries.items()]
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        tables = (
            f"<h4>{escape(s.title)}</h4>{tabulate(s.rows, 'keys', 'html', disable_numparse=True)}"
            for s in self._sections
            if s.rows
        )
        return "".join([*(f"<p>{escape(line)}</p>" for line in repr(self).splitlines()), *tables])

    def write(self, memory: int | str | None = None, scheduler: str | None = None) -> "Result":
        """Publish the very files that were previewed, whatever other writers have done since."""
        with worded_for_python(), budget.within(memory):
            work, catalog = self._work(), Catalog.of(self._table)
            if self.preview is None:
                raise Refused("This fill has no preview to publish. To write it, call backfill.")
            if receipt.require_current(work).receipt.prepare_id != self.preview.prepare_id:
                raise Refused(f"{work.location} has been prepared again since the preview. Preview the fill again.")
            options = Options(scheduler=scheduler, accept_drift=True, request=self.counts["request"])
            try:
                write(work, catalog, Site(work, catalog), options, Logged())
            finally:
                self._table.refresh()
            filling.finish(work, Logged())
            return result_of(work, self._table, self.name)

    def drop_preview(self) -> None:
        """Remove the branch, and publish nothing."""
        with worded_for_python():
            if self.preview:
                work, catalog = self._work(), Catalog.of(self._table)
                previewer.drop(work, catalog, Site(work, catalog), self.preview.branch, Logged())
                self._table.refresh()

    def audit(self, memory: int | str | None = None, scheduler: str | None = None) -> Audit:
        """Prove each commit from the table's history with DuckDB, or raise FillError."""
        with worded_for_python(), budget.within(memory):
            if not self.commits:
                raise Refused("The audit proved nothing: this fill made no commit.")
            ours = {(commit.prepare_id, commit.batch) for commit in self.commits}
            audited = audit(self._work(), Catalog.of(self._table).load(), ours, scheduler=scheduler)
            verdicts = [verdict for _, _, verdict in audited]
            for verdict in verdicts:
                verdict.require()
            if len(verdicts) < len(ours):
                raise Refused(f"The audit proved only {len(verdicts)} of {len(ours)} commits: the others were undone.")
        return Audit(self.commits, [verdict.found for verdict in verdicts])

    def undo(
        self, skip_changed: bool = False, expected_snapshot: int | None = None, memory: int | str | None = None
    ) -> Undo:
        """Take every commit back, newest first, each as a new commit."""
        if not self.commits:
            return Undo([], 0, 0, [])
        with worded_for_python(), budget.within(memory):
            work, catalog = self._work(), Catalog.of(self._table)
            site, how = Site(work, catalog), How(skip_changed)
            if expected_snapshot is None and site.needs_lock(self.counts["needs_lock"]):
                expected_snapshot = catalog.load().snapshot_id
            try:
                undone = list(undo_fill(work, catalog, site, self.name, expected_snapshot, Logged(), how))
            finally:
                self._table.refresh()
        commits = [_commit(journal, batch.last) for journal, batch in undone]
        return Undo(
            commits,
            sum(commit.rows_changed for commit in commits),
            sum(batch.last.skipped or 0 for _, batch in undone),
            [unproven.list_path(journal, batch.number) for journal, batch in undone if batch.last.skipped],
        )

    def forget(self) -> None:
        """Delete every cell value that the work directory holds of this fill. It can then not be undone."""
        with worded_for_python():
            forget(self._work(), self.name, lambda: Catalog.of(self._table), Logged())

    def _work(self) -> WorkDir:
        work = WorkDir.at(self.workdir)
        fills.named(work, self.name or None)
        return work


def result_of(work: WorkDir, table: Table, name: str | None, first: str | None = None) -> Result:
    """The counts are those of the prepare `first`, by default of the fill's own first that was written."""
    fill, state = fills.named(work, name), Catalog.of(table).load()
    if fill.last.receipt.table != state.name:
        raise Refused(f"The fill {fill.name} is of {fill.last.receipt.table}, not {state.name}. Give that table.")
    commits = [
        _commit(j, b.commit) for j, b in sorted(fill.batches(work, None), key=lambda pair: pair[1].sequence) if b.commit
    ]
    first = first or (commits[0].prepare_id if commits else fill.last.receipt.prepare_id)
    counted = next(prepared for prepared in fill.prepares if prepared.receipt.prepare_id == first)
    sections = [summary.cells(counted.receipt)]
    if fill.last.has(receipt.FILL):
        sections += [summary.changes(fill.last), summary.conflicts(fill.last), summary.refusals(fill.last)]
        sections.append(summary.unmatched(fill.last))
    outcome, sentence, _ = Judge(work, fill, state).judgement()
    counts = msgspec.to_builtins(counted.receipt)
    rows = counted.receipt.rows_to_fill
    shown = next(iter(previews(state, fill.last.receipt.prepare_id)), None)
    return Result(
        place_of(work), rows, counts, commits, table, fill.name, outcome, sentence, tuple(sections), (), shown
    )


def place_of(work: WorkDir) -> Path | str:
    return work.location if work.cache else work.root


def _commit(journal: Journal, line: Line) -> Commit:
    return Commit(journal.prepare_id, line.batch, line.snapshot_after or 0, line.rows_changed or 0)
