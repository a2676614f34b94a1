"""Source rows that match no table row: refuses a source that has no others, and else lists and warns of them."""

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyroaring import BitMap64

from fill_assets.advice import Advice, Option
from fill_assets.engine.cells import decoded, row_names
from fill_assets.engine.prepare.matcher import Matches, Unmatched, identities, match
from fill_assets.engine.prepare.outputs import ROW_GROUP_ROWS, unmatched_schema
from fill_assets.engine.prepare.spill import Scratch
from fill_assets.engine.prepare.table_rows import TableRows
from fill_assets.engine.sources.values import Unit, Values
from fill_assets.errors import Refused
from fill_assets.parquet import stored
from fill_assets.reporter import Reporter
from fill_assets.state import receipt


def checked_match(
    table: TableRows, values: Values, units: Sequence[Unit], scratch: Scratch, reporter: Reporter
) -> Matches:
    """Match the source with the rows in scope, and account for the source rows that are left over."""
    matches = match(table, values, units, scratch, reporter)
    if not values.is_meant_to_match or not matches.counts["catalog_rows"]:
        return matches
    if not _any_key_matches(matches.counts) and not _is_for_other_rows(table, values, units, scratch, reporter):
        raise _none_matches(table, values, units)
    if values.spec.added and matches.counts["values_unmatched"] == sum(unit.rows for unit in units):
        raise _none_matches(table, values, units)
    if matches.unmatched:
        _write_list(table, values, units, matches.unmatched, scratch.folder / receipt.UNMATCHED)
        reporter.warn(
            f"{matches.counts['values_unmatched']:,} of the source's {sum(unit.rows for unit in units):,} rows match "
            f"no row of {table.state.name} by {', '.join(values.spec.identity)}, so they fill nothing. "
            f"The prepare's {receipt.UNMATCHED} lists the unmatched keys of both sides."
        )
    return matches


def _any_key_matches(counts: Counter[str]) -> bool:
    return counts["unread"] < counts["catalog_rows"]


def _is_for_other_rows(
    table: TableRows, values: Values, units: Sequence[Unit], scratch: Scratch, reporter: Reporter
) -> bool:
    """Whether some key matches outside the scope, as when a filter for NULLs is run again once they are filled."""
    whole = TableRows(table.state)
    return table != whole and _any_key_matches(match(whole, values, units, scratch, reporter).counts)


def _none_matches(table: TableRows, values: Values, units: Sequence[Unit]) -> Refused:
    spec, schema = values.spec, table.state.arrow_schema
    first = pa.table(identities(units[0], units[0].load(spec.identity), spec, schema)).slice(0, 3)
    rows = "row in scope" if spec.where or spec.filter else "row"
    return Refused(
        f"No row of the source matches a {rows} of {table.state.name} by {', '.join(spec.identity)}. "
        f"The source begins with {', '.join(map(repr, row_names(first, spec.identity)))}.",
        Advice("Check {}, and that both sides spell the keys alike.", Option("key")),
    )


def _write_list(table: TableRows, values: Values, units: Sequence[Unit], unmatched: Unmatched, path: Path) -> None:
    """No row group spans the two sides."""
    schema = unmatched_schema(table.state.arrow_schema, values.spec)
    with stored.writer(path, schema, receipt.UNMATCHED_FORMAT) as out:
        for keys, origins in _of_source(table, values, units, unmatched.source_rows):
            out.write_table(pa.table([*keys, pa.repeat("source", len(origins)), origins], schema.names).cast(schema))
        numbers = unmatched.table_rows
        for start in range(0, len(numbers), ROW_GROUP_ROWS):
            rows = table.held(numbers[start : start + ROW_GROUP_ROWS], values.spec.identity)
            columns = [*rows.columns, pa.repeat("table", rows.num_rows), pa.nulls(rows.num_rows)]
            out.write_table(pa.table(columns, schema.names).cast(schema))


def _of_source(
    table: TableRows, values: Values, units: Sequence[Unit], numbers: BitMap64
) -> Iterator[tuple[list[pa.Array], pa.Array]]:
    """The keys and the origins of the source rows with these numbers, a unit at a time."""
    end = 0
    for unit in units:
        start, end = end, end + unit.rows
        if here := numbers & BitMap64(range(start, end)):
            at = np.array(here.to_array(), np.int64) - start
            keys = identities(unit, unit.load(values.spec.identity), values.spec, table.state.arrow_schema)
            yield [decoded(key.take(at)) for key in keys.values()], unit.origins(at)
