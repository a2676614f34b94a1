"""What a command has done, as data. Python returns it, and `--json` prints it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from typing import Any

import msgspec

from fill_assets.engine.commit.branches import Preview, previews
from fill_assets.engine.prepare import summary
from fill_assets.engine.report.status import FillProgress
from fill_assets.engine.sections import Section
from fill_assets.engine.sources.function.formula import Forecast
from fill_assets.iceberg.table_state import TableState
from fill_assets.state import receipt
from fill_assets.state.fills import Fill
from fill_assets.state.journal import Journal
from fill_assets.state.receipt import Prepared, Receipt
from fill_assets.state.states import Line
from fill_assets.state.workdir import WorkDir
from fill_assets.storage.files import as_builtins


@dataclass(frozen=True)
class Commit:
    prepare_id: str
    batch: int
    snapshot_id: int
    rows_changed: int

    @classmethod
    def of(cls, journal: Journal, line: Line) -> "Commit":
        return cls(journal.prepare_id, line.batch, line.snapshot_after or 0, line.rows_changed or 0)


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


@dataclass(frozen=True, kw_only=True)
class FillResult:
    workdir: Path | str
    """A folder, or a URL."""
    name: str
    outcome: str
    summary: str
    """The outcome as a sentence."""
    rows_to_fill: int = 0
    cells_left: int = 0
    """For conflicts and refusals."""
    counts: dict[str, Any] = field(default_factory=dict)
    """All that prepare.json holds, such as `cells_by_column`, `unread` and `values_unmatched`."""
    commits: list[Commit] = field(default_factory=list)
    """Oldest first. A dry run has none."""
    forecasts: tuple[Forecast, ...] = ()
    """Of a dry run, one for each function."""
    preview: Preview | None = None
    """The branch that shows the fill before it is published, with its `snapshot_id` and its `queries`."""
    sections: Callable[[], list[Section]] = field(default=list, compare=False)
    """Reads its tables: the cells per column, and then samples of the changes and of what is left."""

    @property
    def sample(self) -> list[dict[str, str | int]]:
        """Some of the changes, each with its row, its column, and the cell before and after."""
        sections = self.sections()
        return sections[1].rows if sections[1:] else []


def result_of(work: WorkDir, fill: Fill, state: TableState, counted: Receipt | None = None) -> FillResult:
    """The counts are those of the prepare `counted`, by default of the fill's first that was written."""
    batches = sorted(fill.batches(work, None), key=lambda pair: pair[1].sequence)
    commits = [Commit.of(journal, batch.commit) for journal, batch in batches if batch.commit]
    if counted is None:
        first_written = commits[0].prepare_id if commits else fill.last.receipt.prepare_id
        counted = fill.prepares[fill.prepare_ids.index(first_written)].receipt
    judgement = FillProgress(work, fill, state).judgement()
    return FillResult(
        workdir=place_of(work),
        name=fill.name,
        outcome=judgement.outcome,
        summary=judgement.summary,
        rows_to_fill=counted.rows_to_fill,
        cells_left=fill.last.receipt.conflicts + fill.last.receipt.refusals,
        counts=as_builtins(counted),
        commits=commits,
        preview=next(iter(previews(state, fill.last.receipt.prepare_id)), None),
        sections=cache(partial(_sections, counted, fill.last)),
    )


def _sections(counted: Receipt, last: Prepared) -> list[Section]:
    if not last.has(receipt.FILL):
        return [summary.cells(counted)]
    samples = (summary.changes, summary.conflicts, summary.refusals, summary.unmatched)
    return [summary.cells(counted), *(sample(last) for sample in samples), summary.new_columns(counted)]


def place_of(work: WorkDir) -> Path | str:
    return work.location if work.cache else work.root


def as_data(result: FillResult | Audit | Undo) -> dict[str, Any]:
    """The result as plain data, for JSON."""
    fields = {name: value for name, value in vars(result).items() if name != "sections" and not name.startswith("_")}
    if isinstance(result, FillResult):
        fields["sample"] = result.sample
        fields["preview"] = result.preview and vars(result.preview) | {"queries": result.preview.queries}
    data: dict[str, Any] = msgspec.json.decode(msgspec.json.encode(fields, enc_hook=str))
    return data
