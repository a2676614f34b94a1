"""The rows that an undo cannot take back: refusals that name them, or a list of them in a file."""

from collections.abc import Sequence
from pathlib import Path

import pyarrow as pa

from fill_assets.advice import Advice, Option, Text
from fill_assets.engine.cells import row_names
from fill_assets.engine.undo.proofs.moved import UNIQUE
from fill_assets.errors import Refused
from fill_assets.parquet import stored
from fill_assets.reporter import counted
from fill_assets.state.journal import Journal
from fill_assets.state.spec import FILE, POSITION
from fill_assets.storage.files import whole_file
from fill_assets.storage.formats import Format

SKIPPED = Format(1, "It only lists the rows that an undo skipped, so delete it.")
SKIP_THEM = Advice("To undo the other rows and have these listed in a file, add {}.", Option("skip-changed"))
REPAIR_THEM = "This batch is undone by whole rows, of which none can be skipped, so otherwise repair it by hand."
_ROWS_NAMED = 10


def refusal(batch: int, rows: pa.Table, key: Sequence[str], way_on: Text) -> Refused:
    return Refused(
        f"Batch {batch} has {counted(rows.num_rows, 'row')} that others have changed or deleted since, or that "
        "cannot be told from other rows: "
        f"{_named(rows[:_ROWS_NAMED], key)}{', ...' if rows.num_rows > _ROWS_NAMED else ''}. The batch "
        "was not undone. If a later batch changed them, undo that one first.",
        way_on,
    )


def require_skippable(batch: int, rows: pa.Table | None, key: Sequence[str], skips_changed: bool) -> None:
    if rows is not None and not skips_changed:
        raise refusal(batch, rows, key, SKIP_THEM)


def now_required(name: str) -> Refused:
    return Refused(
        f"The column {name} has been made required since the fill, so its NULLs cannot be put back. "
        "The batch was not undone. Make the column optional again, then undo."
    )


def _named(rows: pa.Table, key: Sequence[str]) -> str:
    if key:
        return ", ".join(row_names(rows, key))
    positions: dict[str, list[str]] = {}
    for row in rows.select([FILE, POSITION]).to_pylist():
        positions.setdefault(row[FILE], []).append(str(row[POSITION]))
    return "; ".join(f"position {', '.join(at)} of {path}" for path, at in positions.items())


def list_path(journal: Journal, batch: int) -> Path:
    return journal.work.fill / f"skipped-{journal.prepare_id}-{batch}.parquet"


def save(journal: Journal, batch: int, rows: pa.Table) -> None:
    with whole_file(list_path(journal, batch)) as scratch:
        stored.write(scratch, rows.select([name for name in rows.column_names if name != UNIQUE]), SKIPPED)
    journal.work.keep(list_path(journal, batch))
