"""A prepare as a person reviews it: counts, samples and the batches to come."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

import pyarrow as pa

from fill_assets.engine.cells import row_names, spelled
from fill_assets.engine.prepare import receipt as files
from fill_assets.engine.prepare.batches import BatchPlan
from fill_assets.engine.prepare.fill_file import held_values, is_changed
from fill_assets.engine.prepare.receipt import Prepared, Receipt
from fill_assets.engine.sections import SAMPLE_ROWS, Section, differing_parts
from fill_assets.lake.formats import Format
from fill_assets.lake.parquet import stored

_LOOKED_AT = 2_000


def rows(receipt: Receipt) -> Section:
    counts = {
        "in the table": receipt.table_rows,
        f"in scope ({receipt.extent})": receipt.catalog_rows,
        "to fill": receipt.rows_to_fill,
        "left: the source has no copy": receipt.unread,
        f"left: copies only of another {', '.join(receipt.version)}": receipt.other_version_only
        if receipt.version
        else None,
        "with a NULL key": receipt.null_keys or None,
        "keys held by several rows": receipt.duplicate_ids,
        "copies that match no row in scope": receipt.values_unmatched or None,
    }
    return Section.of("Rows", ({"rows": name, "count": count} for name, count in counts.items() if count is not None))


def cells(receipt: Receipt) -> Section:
    return Section.of(
        "Cells per column",
        (
            {
                "column": name,
                "fill": receipt.cells_by_column.get(name, 0),
                "replace": receipt.replaced_by_column.get(name, 0),
                "conflicts": receipt.conflicted_versions_by_column.get(name, 0),
                "refused": receipt.refused_not_additive_by_column.get(name, 0)
                + receipt.refused_wrong_type_by_column.get(name, 0),
                "drift": receipt.held_mismatches_by_column.get(name, 0),
            }
            for name in receipt.columns
        ),
    )


def changes(prepared: Prepared) -> Section:
    """The first change to each column, and the first replacement."""
    spec, sample = prepared.receipt.spec, []
    for batch in _first_rows(prepared, files.FILL, files.FILL_FORMAT, _LOOKED_AT):
        for name in spec.columns:
            changed, held = is_changed(batch, name), held_values(batch, name)
            for wanted in (changed & held.is_null().to_numpy(False), held.is_valid().to_numpy(False)):
                for at in wanted.nonzero()[0][:1]:
                    before, after = differing_parts(
                        *(spelled(side[at : at + 1])[0].as_py() for side in (held, batch[name]))
                    )
                    [row] = row_names(batch[at : at + 1], spec.key)
                    sample.append({"row": row, "column": name, "before": before, "after": after})
    return Section.of("Sample of changes", sample)


def conflicts(prepared: Prepared, most: int = SAMPLE_ROWS) -> Section:
    return Section.of(
        f"Conflicts, left as they are (first {most})",
        (
            {"row": row["row"], "column": row["column"], "value": value, "origin": origin}
            for row in _listed(prepared, files.CONFLICTS, files.CONFLICTS_FORMAT, most, "column", "keys", "values")
            for origin, value in islice(zip(row["keys"], row["values"], strict=True), SAMPLE_ROWS)
        ),
    )


def refusals(prepared: Prepared, most: int = SAMPLE_ROWS) -> Section:
    listed = _listed(prepared, files.REFUSALS, files.REFUSALS_FORMAT, most, "column", "value", "reason")
    return Section.of(f"Refusals, left as they are (first {most})", listed)


def batches(plans: list[BatchPlan], copy_on_write: bool) -> Section:
    return Section.of(
        "Batches to come",
        (
            {
                "batch": p.number,
                "files": len(p.files),
                "rows to change": p.changes,
                "bytes to write (about)": p.bytes_to_write(copy_on_write),
            }
            for p in plans
        ),
    )


def _first_rows(prepared: Prepared, name: str, kind: Format, count: int) -> list[pa.RecordBatch]:
    with stored.opened(prepared.file(name), kind) as file:
        return list(islice(file.iter_batches(count), 1))


def _listed(prepared: Prepared, name: str, kind: Format, count: int, *own: str) -> Iterator[dict[str, Any]]:
    """The first rows of a listing: the key as `row`, and those of the `own` columns that its version has."""
    spec = prepared.receipt.spec
    for batch in _first_rows(prepared, name, kind, count):
        cells = {
            column: batch[spec.own(column)].to_pylist() for column in own if spec.own(column) in batch.column_names
        }
        for index, row in enumerate(row_names(batch, spec.key)):
            yield {"row": row, **{column: values[index] for column, values in cells.items()}}
