"""W/report.html: one self-contained page on which a person can review a fill."""

from collections.abc import Sequence
from dataclasses import dataclass
from operator import attrgetter
from pathlib import Path

import jinja2
import polars as pl

from fill_assets.engine.build.mode import is_copy_on_write
from fill_assets.engine.prepare import checks, summary
from fill_assets.engine.prepare.batches import batches_left, originals_of
from fill_assets.engine.prepare.fill_file import FillFile
from fill_assets.engine.report.coverage import ROWS, Grouping, coverage
from fill_assets.engine.report.status import standing
from fill_assets.engine.sections import Section
from fill_assets.engine.sources.sql.predicate import Predicate
from fill_assets.iceberg.table_state import TableState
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
    fill, found = fills.named(work, name), standing(work, state, name)
    prepared, result = fills.with_files(fill), fill.last.receipt
    journaled = Journal(work, result.prepare_id).batches()
    checks.digest_matches(prepared).require()
    earliest = next(filter(None, (state.at(earlier.receipt.snapshot) for earlier in fill.prepares)), state)
    commits = [batch.last for _, batch in fill.batches(work, state) if batch.commit]
    last = max(commits, key=lambda line: line.sequence_after or 0, default=None)
    latest = (last and not prepared.is_current and state.at(last.snapshot_after)) or state
    goes_on = found.outcome in ("forecast", "partly written")
    to_come = batches_left(originals_of(prepared), journaled, BATCH_BYTES) if goes_on else []

    own = result.view(state).arrow_schema.names
    groupings = [grouping for grouping in groupings if grouping.column in own and grouping.column not in result.erased]
    counted = (result.columns, tuple(pair for pair in result.spec.where if pair[0] in own), groupings)
    # A filter that reads a filled column would choose other rows after the fill than before it.
    reads = Predicate(result.view(earliest), result.filter).reads if result.filter else ()
    predicate = None if set(reads) & set(result.spec.whole.columns) else result.filter
    before = coverage(result.view(earliest), *counted, predicate=predicate)
    after = coverage(
        result.view(latest),
        *counted,
        FillFile(prepared.file(receipt.FILL)),
        {p for plan in to_come for p in plan.paths},
        predicate,
    )
    page = _template().render(
        receipt=result,
        standing=found,
        extent=result.shown(Scope(Scope.from_key(result.scope).conditions, predicate)),
        forecast=bool(to_come),
        before_snapshot=earliest.snapshot_id,
        after_snapshot=latest.snapshot_id,
        made_at=now(),
        total=_group("All rows", before, after, result.columns),
        charts={g.title: _groups(f"g{n}", before, after, result.columns) for n, g in enumerate(groupings)},
        sections=[
            summary.rows(result),
            summary.cells(result),
            summary.changes(prepared, state),
            summary.conflicts(prepared, _MOST_LISTED),
            summary.refusals(prepared, _MOST_LISTED),
            *filter(attrgetter("rows"), [summary.unmatched(prepared, _MOST_LISTED)]),
            *more,
            _timeline(work, fill),
            summary.batches(prepared, to_come[:_MOST_EVENTS], is_copy_on_write(state, None, result)),
        ],
    )
    write_bytes(work.report, page.encode())
    return work.report


def _template() -> jinja2.Template:
    loader = jinja2.PackageLoader("fill_assets.engine.report", ".")
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    return environment.get_template("report.html")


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
