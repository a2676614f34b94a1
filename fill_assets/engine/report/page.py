"""W/report.html: one self-contained page on which a person can review a fill."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import jinja2
import polars as pl

from fill_assets.engine.build.file_changes import is_copy_on_write
from fill_assets.engine.prepare import checks, summary
from fill_assets.engine.prepare.batches import batches_left, originals_of
from fill_assets.engine.prepare.fill_file import FillFile
from fill_assets.engine.report.coverage import ROWS, Grouping, coverage
from fill_assets.engine.report.status import FillProgress, skipped_rows, standing
from fill_assets.engine.sections import Section
from fill_assets.engine.sources.sql.predicate import Predicate
from fill_assets.iceberg.table_state import TableState
from fill_assets.reporter import counted
from fill_assets.request import BATCH_BYTES
from fill_assets.scope import Scope
from fill_assets.state import fills, receipt
from fill_assets.state.build import COPIED, IN_STORE
from fill_assets.state.fills import Fill
from fill_assets.state.journal import Journal
from fill_assets.state.workdir import WorkDir
from fill_assets.storage.files import now, write_bytes

_MOST_GROUPS, _MOST_LISTED, _MOST_EVENTS = 30, 50, 300
"""These keep the page small at any size of table."""


_PROOFS = {COPIED: "chunks hashed", IN_STORE: "parts copied by the store and probed"}


@dataclass(frozen=True)
class Group:
    """Some rows, or all in scope: each column's share of them with a value, before and after."""

    name: str
    rows: int
    shares: dict[str, tuple[float, float]]


def write_report(
    work: WorkDir,
    state: TableState,
    groupings: Sequence[Grouping] = (),
    more: Sequence[Section] = (),
    name: str | None = None,
) -> Path:
    fill = fills.named(work, name)
    prepared = fills.with_files(fill)
    last = prepared.receipt
    checks.digest_matches(prepared).require()
    to_come = []
    if FillProgress(work, fill, state).judgement().outcome in ("forecast", "partly written"):
        to_come = batches_left(originals_of(prepared), Journal(work, last.prepare_id).batches(), BATCH_BYTES)
    start, end = _span(work, fill, state)
    if to_come:
        end = state

    columns = last.view(state).arrow_schema.names
    groupings = [group for group in groupings if group.column in columns and group.column not in last.erased]
    conditions = tuple(condition for condition in last.spec.where if condition[0] in columns)
    # A filter that reads a filled column would choose other rows after the fill than before it.
    filter_reads = Predicate(last.view(start), last.filter).reads if last.filter else ()
    predicate = None if set(filter_reads) & set(last.spec.whole.columns) else last.filter
    scope = Scope(conditions, predicate)
    unwritten = dict.fromkeys((path for plan in to_come for path in plan.paths), FillFile(prepared.file(receipt.FILL)))
    before = coverage(last.view(start), last.columns, scope, groupings)
    after = coverage(last.view(end), last.columns, scope, groupings, unwritten)

    skipped = ({"row": row} for row in islice(skipped_rows(work, fill, state), _MOST_LISTED))
    if_any = [summary.new_columns(last), Section.of(f"Rows that an undo skipped (first {_MOST_LISTED})", skipped)]
    unmatched = summary.unmatched(prepared, _MOST_LISTED)
    loader = jinja2.PackageLoader("fill_assets.engine.report", ".")
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    page = environment.get_template("report.html").render(
        receipt=last,
        standing=standing(work, state, name),
        extent=last.shown(Scope(Scope.from_key(last.scope).conditions, predicate)),
        forecast=bool(to_come),
        before_snapshot=start.snapshot_id,
        after_snapshot=end.snapshot_id,
        made_at=now(),
        counted=counted,
        total=_group("All rows", before, after, last.columns),
        charts={g.title: _groups(f"g{n}", before, after, last.columns) for n, g in enumerate(groupings)},
        sections=[
            *(section for section in if_any if section.rows),
            summary.rows(last),
            summary.cells(last),
            summary.changes(prepared, state),
            summary.conflicts(prepared, _MOST_LISTED),
            summary.refusals(prepared, _MOST_LISTED),
            *([unmatched] if unmatched.rows else []),
            *more,
            _timeline(work, fill),
            summary.batches(prepared, to_come[:_MOST_EVENTS], is_copy_on_write(state, None, last)),
        ],
    )
    write_bytes(work.report, page.encode())
    return work.report


def _span(work: WorkDir, fill: Fill, state: TableState) -> tuple[TableState, TableState]:
    """The table just before the fill's first commit and just after its last, as far as those snapshots are kept.

    What others did earlier or later is so left out. A fill with no cell in the table spans nothing.
    """
    batches = [batch for _, batch in fill.batches(work, state) if batch.commit and batch.rolled_back != "commit"]
    if not any(map(fills.leaves_cells, batches)):
        return state, state
    commits = [batch.commit for batch in sorted(batches, key=lambda batch: batch.sequence) if batch.commit]
    starts = (state.at(commit.snapshot_before) for commit in commits)
    newest = max((batch.last for batch in batches), key=lambda line: line.sequence_after or 0)
    end = state.at(newest.snapshot_after) or state
    return next(filter(None, starts), end), end


def _group(name: str, before: pl.DataFrame, after: pl.DataFrame, columns: list[str]) -> Group:
    def share(counts: pl.DataFrame, index: int) -> float:
        return 100 * int(counts[f"c{index}"].sum()) / max(1, int(counts[ROWS].sum()))

    return Group(name, int(after[ROWS].sum()), {c: (share(before, n), share(after, n)) for n, c in enumerate(columns)})


def _groups(by: str, before: pl.DataFrame, after: pl.DataFrame, columns: list[str]) -> list[Group]:
    """The largest groups by name, then the rest as one."""
    names = after.group_by(by).agg(pl.col(ROWS).sum()).sort(ROWS, by, descending=[True, False])[by].to_list()
    chosen = {name: pl.col(by) == name for name in sorted(names[:_MOST_GROUPS])}
    if rest := len(names) - len(chosen):
        chosen[f"other ({rest})"] = ~pl.col(by).is_in(names[:_MOST_GROUPS])
    return [_group(name, before.filter(rows), after.filter(rows), columns) for name, rows in chosen.items()]


def _timeline(work: WorkDir, fill: Fill) -> Section:
    events = [
        {
            "time": line.at,
            "prepare": journal.prepare_id,
            "batch": line.batch,
            "state": f"undo {line.state}" if line.undo and line.state != "undone" else line.state,
            "rows changed": 0 if line.undo else line.rows_changed or 0,
            "rows taken back": (line.rows_changed or 0) if line.undo else 0,
            "proof": ", ".join(sorted({_PROOFS.get(way, "rows decoded") for way in line.ways.values()}))
            if line.state == "built"
            else "",
            "snapshot": str(line.snapshot_after or ""),
            "reason": line.reason or "",
        }
        for journal in (Journal(work, prepare_id) for prepare_id in fill.prepare_ids)
        for line in journal.lines()
    ]
    return Section.of("Batch timeline", sorted(events, key=lambda event: str(event["time"]))[-_MOST_EVENTS:])
