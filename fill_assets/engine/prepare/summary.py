"""A prepare as a person reviews it: counts, samples and the batches to come."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyiceberg.schema import Schema
from pyroaring import BitMap

from fill_assets.engine.cells import not_null, row_names, single, spelled
from fill_assets.engine.prepare.batches import BatchPlan
from fill_assets.engine.prepare.fill_file import FillFile, existing_values, is_blanked, is_changed
from fill_assets.engine.sections import SAMPLE_ROWS, Section, visibly_different
from fill_assets.iceberg.rows import read_rows
from fill_assets.iceberg.table_state import TableState
from fill_assets.parquet import stored
from fill_assets.state import receipt as files
from fill_assets.state.receipt import Prepared, Receipt
from fill_assets.state.spec import POSITION
from fill_assets.storage.formats import Format

T = TypeVar("T")

_MOST_SAMPLED, _FILES_LOOKED_AT = 40, 5
_PLACE = "\x1fplace"
_HIDDEN = "(hidden)"


def rows(receipt: Receipt) -> Section:
    version = ", ".join(receipt.version)
    counts = {
        "in the table": receipt.table_rows,
        f"in scope ({receipt.extent})": receipt.catalog_rows,
        "not read: known to need nothing": receipt.rows_not_read or None,
        "to fill": receipt.rows_to_fill,
        "left: the source has no such row": receipt.unread,
        f"left: source rows only of another {version}": receipt.other_version_only if version else None,
        "with a NULL key": receipt.null_keys or None,
        "keys that several rows share": receipt.duplicate_ids,
        "source rows that match no row in scope": receipt.values_unmatched or None,
    }
    return Section.of("Rows", ({"rows": name, "count": count} for name, count in counts.items() if count is not None))


def cells(receipt: Receipt) -> Section:
    refused = Counter(receipt.refused_not_additive_by_column) + Counter(receipt.refused_wrong_type_by_column)
    counts = {
        "fill": receipt.cells_by_column,
        "replace": receipt.replaced_by_column,
        "conflicts": receipt.conflicted_versions_by_column,
        "refused": refused,
        "drift": receipt.held_mismatches_by_column,
    }
    lines = ({"column": name} | {kind: counts[kind].get(name, 0) for kind in counts} for name in receipt.columns)
    return Section.of("Cells per column", lines)


def new_column_types(receipt: Receipt) -> dict[str, str]:
    """The columns that the fill adds to the table."""
    names = [".".join(path) for path in receipt.added]
    return {name: str(Schema.model_validate_json(receipt.planned_schema or "").find_type(name)) for name in names}


def new_columns(receipt: Receipt) -> Section:
    lines = ({"column": name, "type": kind} for name, kind in new_column_types(receipt).items())
    return Section.of("New columns, which even a preview adds to the table for good", lines)


def changes(prepared: Prepared, state: TableState | None = None) -> Section:
    """Some changes of each kind to each column, spread over the table.

    Given the table, it also shows the cells that a formula read. A value that is blanked is never shown.
    """
    receipt, fill, sample = prepared.receipt, FillFile(prepared.file(files.FILL)), []
    most = max(2, min(SAMPLE_ROWS, _MOST_SAMPLED // len(receipt.columns)))
    types = {name: fill.schema.field(name).type for name in (*receipt.key, *receipt.columns)}
    for name in receipt.columns:
        paths = [path for path in fill.rows_by_file() if fill.changed_columns(path, [name])]
        wanted = {column: types[column] for column in (*receipt.key, name)}
        found: dict[str, list[dict[str, Any]]] = defaultdict(list)
        for path in _spread(paths, _FILES_LOOKED_AT):
            rows = next(t for t in fill.changes(path, wanted) if is_changed(t, name).any())
            old, new = not_null(existing_values(rows, name)), not_null(rows[name])
            for kind, chosen in {"fills": ~old & new, "replaces": old & new, "blanks": old & ~new}.items():
                if at := _spread(np.flatnonzero(chosen).tolist(), most):
                    found[kind] += _lines(rows.take(at), path, name, receipt.key)
        sample += [line for lines in found.values() for line in _spread(lines, most)]
    inputs = _inputs(receipt, state, sample) if state and receipt.formula_reads else {}
    for line in sample:
        place = line.pop(_PLACE)
        if inputs:
            reads, cells = receipt.formula_reads.get(line["column"], ()), inputs.get(place, {})
            line["from"] = ", ".join(f"{read} = {cells.get(read, '?')}" for read in reads)
    return Section.of("Sample of changes", sample)


def _spread(items: list[T], most: int) -> list[T]:
    return items if len(items) <= most else [items[at * (len(items) - 1) // (most - 1)] for at in range(most)]


def _lines(rows: pa.Table, path: str, name: str, key: Sequence[str]) -> list[dict[str, Any]]:
    """A line for each change. A row with no key is named by where it is stored."""
    positions, old, new = rows[POSITION].to_pylist(), existing_values(rows, name), single(rows[name])
    sides = pc.if_else(is_blanked(new, old), _HIDDEN, spelled(old)), spelled(new)
    file = path.removesuffix(".parquet")[-8:]
    names = row_names(rows, key) if key else [f"row {at + 1:,} of ...{file}" for at in positions]
    shown = (visibly_different(*pair) for pair in zip(*(side.to_pylist() for side in sides), strict=True))
    return [
        {"row": row, "column": name, "before": before, "after": after, _PLACE: (path, at)}
        for row, at, (before, after) in zip(names, positions, shown, strict=True)
    ]


def _inputs(receipt: Receipt, state: TableState, sample: list[dict[str, Any]]) -> dict[tuple[str, int], dict[str, str]]:
    """The cells that formulas read in each sampled row, if the table still keeps the row's file."""
    then = receipt.view(state.at(receipt.snapshot) or state)
    names = {name for read in receipt.formula_reads.values() for name in read}
    places: dict[str, BitMap] = defaultdict(BitMap)
    for path, position in (line[_PLACE] for line in sample):
        places[path].add(position)
    found, erased = {}, set(map(receipt.spec.root_of, receipt.erased))
    for path in places.keys() & then.data_files.keys():
        for positions, batch in read_rows(then, then.data_files[path], places[path], names):
            cells = {name: spelled(batch[name]).to_pylist() for name in batch.column_names}
            cells |= {name: [_HIDDEN] * len(positions) for name in cells if name in erased}
            for index, position in enumerate(positions.tolist()):
                found[path, position] = {name: visibly_different(cells[name][index], None, 40)[0] for name in cells}
    return found


def conflicts(prepared: Prepared, most: int = SAMPLE_ROWS) -> Section:
    lines = (
        {"row": row["row"], "column": row["column"], "value": value, "origin": origin}
        for row in _listed(prepared, files.CONFLICTS, files.CONFLICTS_FORMAT, most, "column", "keys", "values")
        for origin, value in islice(zip(row["keys"], row["values"], strict=True), SAMPLE_ROWS)
    )
    return Section.of(f"Conflicts, left as they are (first {most})", lines)


def refusals(prepared: Prepared, most: int = SAMPLE_ROWS) -> Section:
    listed = _listed(prepared, files.REFUSALS, files.REFUSALS_FORMAT, most, "column", "value", "reason")
    return Section.of(f"Refusals, left as they are (first {most})", listed)


def unmatched(prepared: Prepared, most: int = SAMPLE_ROWS) -> Section:
    """The first keys of each side. There is a list only where the prepare warned of it."""
    spec, listed = prepared.receipt.spec, dict[str, list[dict[str, str]]]()
    side, origin = spec.own("side"), spec.own("origin")
    if prepared.has(files.UNMATCHED):
        with stored.opened(prepared.file(files.UNMATCHED), files.UNMATCHED_FORMAT) as file:
            for group in range(file.num_row_groups):
                first = next(file.iter_batches(most, [group]))
                names, sides = row_names(first, spec.identity), first[side].to_pylist()
                for row, own, place in zip(names, sides, first[origin].to_pylist(), strict=True):
                    line = {"row": visibly_different(row, None)[0], "only in the": own, "origin": place or ""}
                    listed.setdefault(sides[0], []).append(line)
    lines = (line for of_side in listed.values() for line in of_side[:most])
    return Section.of(f"Unmatched keys (first {most} of each side)", lines)


def batches(prepared: Prepared, plans: list[BatchPlan], copy_on_write: bool) -> Section:
    fill, columns = FillFile(prepared.file(files.FILL)), prepared.receipt.columns
    lines = []
    for plan in plans:
        size = plan.bytes_to_write(copy_on_write) + sum(fill.value_bytes(path, columns) for path in plan.paths)
        counts = {"files": len(plan.files), "rows to change": plan.changes, "bytes to write (about)": size}
        lines.append({"batch": plan.number, **counts})
    return Section.of("Batches to come", lines)


def _listed(prepared: Prepared, name: str, kind: Format, count: int, *own: str) -> Iterator[dict[str, Any]]:
    """The first rows of a listing: the key as `row`, and those of the `own` columns that its version has."""
    spec = prepared.receipt.spec
    with stored.opened(prepared.file(name), kind) as file:
        first = list(islice(file.iter_batches(count), 1))
    for batch in first:
        present = [column for column in own if spec.own(column) in batch.column_names]
        cells = {column: batch[spec.own(column)].to_pylist() for column in present}
        for index, row in enumerate(row_names(batch, spec.key)):
            yield {"row": row, **{column: values[index] for column, values in cells.items()}}
