"""`explain` and `report` for any source: the engine's own, with what only the source can add."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

from fill_assets.app.stated import Stated
from fill_assets.comments import review
from fill_assets.comments.record.columns import AGENCY
from fill_assets.engine.report import page
from fill_assets.engine.report.coverage import Grouping
from fill_assets.engine.report.explain import explain
from fill_assets.engine.sections import as_text
from fill_assets.engine.sources.function.formula import Functions
from fill_assets.errors import FillError
from fill_assets.iceberg.table_state import TableState
from fill_assets.state import fills
from fill_assets.state.workdir import WorkDir

_OF_COMMENTS = (Grouping("By agency", AGENCY), Grouping("By posted year", "posted_date", 4))


def write_report(work: WorkDir, state: TableState, name: str | None = None) -> Path:
    if Stated(fills.named(work, name).last.receipt.stated_flags).is_archive:
        return page.write_report(work, state, _OF_COMMENTS, [review.unreadable_objects(work)], name)
    return page.write_report(work, state, name=name)


def explained(work: WorkDir, state: TableState, words: Sequence[str], name: str | None = None) -> str:
    """`words` holds one key, or several one after another."""
    prepared, told = fills.with_files(fills.named(work, name)), []
    last, stated = prepared.receipt, Stated(prepared.receipt.stated_flags)
    with tempfile.TemporaryDirectory(prefix=".explain-", dir=work.root) as scratch:
        try:
            source = stated.source(work, last.reads_snapshot, Functions(unused=True))
            planned = state.in_schema(last.schema_id).as_planned(last.planned_schema)
            values = source.open(planned, stated.request(), Path(scratch))
        except FillError as error:
            values = None
            told.append(f"The source cannot be read, so its copies are not shown. {error}")
        if values and (values.sha256, values.shape or last.shape) != (last.reads_sha256, last.shape or values.shape):
            values = None
            told.append(f"{last.reads} has changed since the prepare, so its copies are not shown.")
        width = len(last.key) or len(words)
        for key in (words[start : start + width] for start in range(0, len(words), width)):
            unreadable = review.unreadable_for(work, key[0]) if stated.is_archive else []
            found = explain(work, state, prepared, values, key, unreadable)
            named = ", ".join(f"{column} {value}" for column, value in zip(last.key, key, strict=True))
            heading = f"{named}, in the fill {last.fill_name}"
            told.append(heading if found.rows else f"{heading}: the table has no such row.")
            told.append(as_text([found.copies, *found.rows]))
    return "\n".join(told).rstrip()
