"""A prepare as a person reviews it: counts, samples and the batches to come."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

from fill_assets.comments.record.columns import ATTACHMENTS, DATE, ID
from fill_assets.engine.prepare.batches import BatchPlan
from fill_assets.engine.prepare.fill_file import HELD
from fill_assets.engine.prepare.receipt import CONFLICTS, FILL, FILL_FORMAT, REFUSALS, Prepared, Receipt
from fill_assets.engine.sections import SAMPLE_ROWS, Section
from resources.parquet import stored


def rows(receipt: Receipt) -> Section:
    counts = {
        "in the table": receipt.table_rows,
        f"in scope ({receipt.scope})": receipt.catalog_rows,
        "to fill": receipt.rows_to_fill,
        "left: no copy was read": receipt.unread,
        "left: read only at another modify_date": receipt.other_version_only,
        "ids held by several rows": receipt.duplicate_ids,
    }
    return Section.of("Rows", ({"rows": name, "count": count} for name, count in counts.items()))


def cells(receipt: Receipt) -> Section:
    return Section.of(
        "Cells per column",
        (
            {
                "column": name,
                "to fill": receipt.cells_by_column.get(name, 0),
                "to replace": receipt.replaced_by_column.get(name, 0),
                "conflicts": receipt.conflicted_versions_by_column.get(name, 0),
                "refused": receipt.refused_not_additive_by_column.get(name, 0)
                + receipt.refused_wrong_type_by_column.get(name, 0),
                "held values unlike the read (sample)": receipt.held_mismatches_by_column.get(name, 0),
            }
            for name in receipt.columns
        ),
    )


def changes(prepared: Prepared) -> Section:
    """The first change to each column, and the first replacement."""
    sample: dict[tuple[str, bool], dict[str, object]] = {}
    for row in _first_rows(prepared, FILL, 2_000):
        for name in prepared.receipt.columns:
            if row[name] is not None:
                before = row[HELD] if name == ATTACHMENTS else None
                change = {ID: row[ID], "column": name, "before": before, "after": str(row[name])}
                sample.setdefault((name, before is None), change)
    return Section.of("Sample of changes", sample.values())


def conflicts(prepared: Prepared, most: int = SAMPLE_ROWS) -> Section:
    return Section.of(
        f"Conflicts, left as they are (first {most})",
        (
            {ID: row[ID], "column": row["column"], "value": value, "key": key}
            for row in _first_rows(prepared, CONFLICTS, most)
            for key, value in islice(zip(row["keys"], row["values"], strict=True), SAMPLE_ROWS)
        ),
    )


def refusals(prepared: Prepared, most: int = SAMPLE_ROWS) -> Section:
    def why(column: str) -> str:
        return "the held list differs in more than withheld files" if column == ATTACHMENTS else "wrong JSON type"

    return Section.of(
        f"Refusals, left as they are (first {most})",
        (
            {ID: row[ID], DATE: row[DATE], "column": row["column"], "why": why(row["column"])}
            for row in _first_rows(prepared, REFUSALS, most)
        ),
    )


def batches(plans: list[BatchPlan]) -> Section:
    return Section.of(
        "Batches to come",
        (
            {
                "batch": p.number,
                "files": len(p.files),
                "rows to change": p.changes,
                "bytes to write (about)": p.bytes_to_write,
            }
            for p in plans
        ),
    )


def _first_rows(prepared: Prepared, name: str, count: int) -> Iterator[dict[str, Any]]:
    with stored.opened(prepared.folder / name, FILL_FORMAT) as file:
        yield from islice((row for batch in file.iter_batches(count) for row in batch.to_pylist()), count)
