"""W/report.html: one self-contained page on which a person can review a fill."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import jinja2
import polars as pl

from fill_assets.comments.read.chunks import chunks_of, last_shape
from fill_assets.engine import options
from fill_assets.engine.journal.journal import Journal, journals
from fill_assets.engine.prepare import checks, receipt, summary
from fill_assets.engine.prepare.batches import batches_left, source_files
from fill_assets.engine.prepare.fill_file import FillFile
from fill_assets.engine.review.coverage import GROUPS, ROWS, coverage
from fill_assets.engine.sections import Section
from resources.catalog.state import TableState
from resources.files import now, write_bytes
from resources.workdir import WorkDir

_MOST_GROUPS, _MOST_LISTED, _MOST_EVENTS = 30, 50, 300
"""These keep the page small at any size of table."""


@dataclass(frozen=True)
class Group:
    """An agency, a year or the whole table: each column's share of rows with a value, before and after."""

    name: str
    rows: int
    shares: dict[str, tuple[float, float]]


def write_report(work: WorkDir, state: TableState) -> Path:
    prepared = receipt.require_current(work)
    result, journaled = prepared.receipt, Journal(work, prepared.receipt.prepare_id).batches()
    checks.digest_matches(prepared).require()
    ours = [p.receipt for p in receipt.all_prepared(work).values() if p.receipt.table_uuid == state.uuid]
    earliest = next(filter(None, (state.at(earlier.snapshot) for earlier in ours)), state)
    spent = result not in ours or any(batch.state == "undone" for batch in journaled.values())
    to_come = [] if spent else batches_left(source_files(prepared), journaled, options.BATCH_BYTES)

    before = coverage(earliest, result.columns)
    unwritten = {path for plan in to_come for path in plan.paths}
    after = coverage(state, result.columns, FillFile(prepared.folder / receipt.FILL), unwritten)
    agency, year = GROUPS
    page = _template().render(
        receipt=result,
        forecast=bool(to_come),
        before_snapshot=earliest.snapshot_id,
        after_snapshot=state.snapshot_id,
        made_at=now(),
        total=_group("All rows", before, after, result.columns),
        charts={
            "By agency": _groups(agency, before, after, result.columns),
            "By posted year": sorted(_groups(year, before, after, result.columns), key=lambda group: group.name),
        },
        sections=[
            summary.rows(result),
            summary.cells(result),
            summary.changes(prepared),
            summary.conflicts(prepared, _MOST_LISTED),
            summary.refusals(prepared, _MOST_LISTED),
            _unreadable(work),
            _timeline(work),
            summary.batches(to_come[:_MOST_EVENTS]),
        ],
    )
    path = work.root / "report.html"
    write_bytes(path, page.encode())
    return path


def _template() -> jinja2.Template:
    loader = jinja2.PackageLoader("fill_assets.engine.review", ".")
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    return environment.get_template("report.html")


def _group(name: str, before: pl.DataFrame, after: pl.DataFrame, columns: list[str]) -> Group:
    def share(counts: pl.DataFrame, column: str) -> float:
        return 100 * int(counts[column].sum()) / max(1, int(counts[ROWS].sum()))

    return Group(
        name, int(after[ROWS].sum()), {column: (share(before, column), share(after, column)) for column in columns}
    )


def _groups(by: str, before: pl.DataFrame, after: pl.DataFrame, columns: list[str]) -> list[Group]:
    """The largest groups, then the rest as one."""
    names = after.group_by(by).agg(pl.col(ROWS).sum()).sort(ROWS, by, descending=[True, False])[by].to_list()
    chosen = {name[:40]: pl.col(by) == name for name in names[:_MOST_GROUPS]}
    if rest := len(names) - len(chosen):
        chosen[f"other ({rest})"] = ~pl.col(by).is_in(names[:_MOST_GROUPS])
    return [_group(name, before.filter(rows), after.filter(rows), columns) for name, rows in chosen.items()]


def _unreadable(work: WorkDir) -> Section:
    if (shape := last_shape(work)) is None:
        return Section.of("Unreadable objects", [{"note": "They are listed in the work directory that did the read."}])
    counts, examples = Counter[str](), {}
    for chunk in chunks_of(work, shape):
        for entry in chunk.unreadable():
            counts[kind := entry.reason.partition(":")[0]] += 1
            examples[kind] = entry
    return Section.of(
        "Unreadable objects",
        (
            {"reason": kind, "objects": count, "such as": examples[kind].key, "detail": examples[kind].reason}
            for kind, count in counts.most_common()
        ),
    )


def _timeline(work: WorkDir) -> Section:
    events = [
        {
            "time": line.at,
            "prepare": journal.prepare_id,
            "batch": line.batch,
            "state": f"undo {line.state}" if line.undo and line.state != "undone" else line.state,
            "rows changed": line.rows_changed or 0,
            "snapshot": str(line.snapshot_after or ""),
            "reason": line.reason or "",
        }
        for journal in journals(work)
        for line in journal.lines()
    ]
    return Section.of("Batch timeline", sorted(events, key=lambda event: str(event["time"]))[-_MOST_EVENTS:])
