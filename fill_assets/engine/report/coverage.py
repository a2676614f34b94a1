"""How many rows of a scope have a value in each column, in all and by group."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl
import pyarrow as pa

from fill_assets.engine.build.apply import Aligned, align
from fill_assets.engine.cells import not_null, spelled
from fill_assets.engine.prepare.fill_file import FillFile, is_changed
from fill_assets.engine.prepare.table_rows import TableRows
from fill_assets.executor import in_order
from fill_assets.iceberg.table_state import TableState
from fill_assets.scope import Scope
from fill_assets.state.spec import POSITION

ROWS = "rows"


@dataclass(frozen=True)
class Grouping:
    title: str
    column: str
    characters: int = 40
    """Rows are grouped by this much of the column's text."""


def coverage(
    state: TableState,
    columns: Sequence[str],
    scope: Scope,
    groupings: Sequence[Grouping] = (),
    unwritten: Mapping[str, FillFile] | None = None,
) -> pl.DataFrame:
    """A row for each combination of groups `g0`, `g1`..., with its `rows` and the values in columns `c0`, `c1`...

    The `unwritten` files are counted as they will be once their changes are applied to them.
    """
    table = TableRows(state, scope.conditions, scope.filter)
    present = {field.name: field.type for field in state.arrow_schema if field.name in columns}
    groups = ["all", *(f"g{n}" for n in range(len(groupings)))]
    counted = [ROWS, *(f"c{n}" for n in range(len(columns)))]
    empty = pl.DataFrame(schema=dict.fromkeys(groups, pl.String) | dict.fromkeys(counted, pl.Int64))

    def total(frames: list[pl.DataFrame]) -> pl.DataFrame:
        return pl.concat([empty, *frames]).group_by(groups).sum()

    def count(aligned: Aligned, full: set[str], changing: list[str]) -> pl.DataFrame:
        batch, size = aligned.rows.batch, aligned.rows.batch.num_rows
        valued = {n: not_null(batch[n]) if n in batch.column_names else np.full(size, n in full) for n in columns}
        for name in changing:
            changed = is_changed(aligned.changes, name)
            valued[name][aligned.at[changed]] = not_null(aligned.changes[name])[changed]
        texts = [pl.Series(spelled(batch[g.column])).str.head(g.characters).fill_null("none") for g in groupings]
        cells = [pl.repeat("", size, eager=True), *texts, np.ones(size, bool), *valued.values()]
        frame = pl.DataFrame(dict(zip([*groups, *counted], cells, strict=True)))
        return frame.group_by(groups).agg(pl.all().sum().cast(pl.Int64))

    def count_file(index: int) -> pl.DataFrame:
        frames, path = [], table.files[index].file_path
        changing, changes = [], iter([pa.table({POSITION: pa.array([], pa.int64())})])
        if unwritten and (forecast := unwritten.get(path)):
            changing = forecast.changed_columns(path, list(present))
            changes = forecast.changes(path, {name: present[name] for name in changing})
        for stored, positions in table.in_scope(index):
            full = stored.never_null() - set(changing)
            stream = stored.rows(positions, {*(g.column for g in groupings), *(present.keys() - full)})
            frames += [count(aligned, full, changing) for aligned in align(stream, changes)]
        return total(frames)

    return total(list(in_order(count_file, table.in_reach)))


def nulls(state: TableState, columns: Sequence[str]) -> dict[str, int]:
    counts = coverage(state, columns, Scope())
    return {name: int(counts[ROWS].sum()) - int(counts[f"c{n}"].sum()) for n, name in enumerate(columns)}
