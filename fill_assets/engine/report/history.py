"""One line for each fill of a work directory."""

from dataclasses import dataclass

from fill_assets.engine.report.status import FillProgress
from fill_assets.engine.sections import Section
from fill_assets.iceberg.table_state import TableState
from fill_assets.state import fills
from fill_assets.state.fills import Fill
from fill_assets.state.workdir import WorkDir


@dataclass(frozen=True)
class PastFill:
    name: str
    started_at: str
    table: str
    columns: list[str]
    source: str
    scope: str
    rows_changed: int
    """Those that stand in the table."""
    outcome: str
    forgotten: bool = False


def line_of(work: WorkDir, fill: Fill, state: TableState | None) -> PastFill:
    """The fill's line of history. `state` is ignored if it is of another table."""
    last = fill.last.receipt
    progress = FillProgress(work, fill, state if state and state.name == last.table else None)
    outcome = "failed" if progress.has_a_wrong_batch else progress.judgement().outcome
    return PastFill(
        fill.name, fill.started_at, last.table, last.columns, last.reads, last.extent, progress.rows_changed, outcome
    )


def history(work: WorkDir, state: TableState | None = None) -> list[PastFill]:
    """Every fill, forgotten ones too, newest first."""
    lines = {
        f.name: PastFill(f.name, f.started_at, f.table, f.columns, f.source, f.scope, f.rows_changed, f.outcome, True)
        for f in fills.all_forgotten(work)
    }
    kept = [line_of(work, fill, state) for fill in fills.all_fills(work) if fill.name not in lines]
    return sorted([*kept, *lines.values()], key=lambda line: line.started_at, reverse=True)


def as_section(lines: list[PastFill]) -> Section:
    rows = (
        {
            "name": line.name,
            "started_at": f"{line.started_at[:19]}Z",
            "columns": ", ".join(line.columns),
            "source": line.source,
            "scope": line.scope,
            "rows_changed": line.rows_changed,
            "outcome": f"{line.outcome}, forgotten" if line.forgotten else line.outcome,
        }
        for line in lines
    )
    return Section.of("Fills, newest first", rows)
