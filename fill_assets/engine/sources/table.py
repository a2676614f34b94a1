"""Values from a table of the same catalog, at one snapshot. Its live rows are the source rows."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, pairwise
from typing import Any

import numpy as np
import pyarrow as pa
from pyroaring import BitMap

from fill_assets import executor
from fill_assets.advice import Advice, Option
from fill_assets.engine.sources.headers import Naming
from fill_assets.engine.sources.values import UNIT_BYTES, UNIT_ROWS, SourceRows, Unit, unit_runs
from fill_assets.errors import Refused
from fill_assets.executor import in_order, threads
from fill_assets.iceberg.catalog import Catalog
from fill_assets.iceberg.positions import Indices, to_indices
from fill_assets.iceberg.rows import opened
from fill_assets.iceberg.table_state import TableState, cells_at
from fill_assets.parquet import stored
from fill_assets.request import Request

_FOOTER_READERS = 8


@dataclass(frozen=True)
class _Span:
    """A row group, or a part of one that is too large to hold."""

    path: str
    live: BitMap
    """The positions that the snapshot shows."""
    size: int
    bounds: tuple[Any, Any] | None


def open_table(state: TableState, name: str, snapshot: int | None, request: Request) -> SourceRows:
    """Read the table of this name at a snapshot, by default its current one."""
    source = state_of(state, name, snapshot, Option("from-table"))
    naming = Naming.of(state, request)
    source.require_readable()
    offered = naming.offered(source.name, source.arrow_schema.names)
    headers = naming.paired(offered)
    naming.require(source.name, headers, (*naming.key, *naming.version))
    if not source.row_count:
        raise Refused(f"{source.name} holds no row of values.", Advice("Check {}.", Option("from-table")))
    return SourceRows(
        source.name,
        units_of(source, headers, naming.key[0]),
        {name: source.arrow_schema.field(header).type for name, header in offered.items()},
        hashlib.sha256(f"{source.uuid} {source.snapshot_id} {source.schema.schema_id}".encode()).hexdigest(),
        sorted(naming.incidental(offered)),
        source.snapshot_id,
        known_as=source.uuid,
        is_own=source.uuid == state.uuid,
    )


def units_of(source: TableState, headers: Mapping[str, str], bounded: str) -> list[Unit]:
    """A table's live rows. `headers` gives its column for each name, and the units have the bounds of `bounded`."""
    first_key = source.schema.fields[source.arrow_schema.names.index(headers[bounded])].field_id
    with threads(_FOOTER_READERS) as pool:
        of_files = in_order(partial(_spans, source, first_key), source.data_files, pool)
        runs = unit_runs(chain.from_iterable(of_files), lambda span: (len(span.live), span.size))
        return [_unit(source, run, headers) for run in runs]


def state_of(filled: TableState, name: str, snapshot: int | None, named_by: Option) -> TableState:
    now = filled
    if name != filled.name:
        now = (filled.catalog or Catalog.of(filled.table)).beside(name, named_by).load()
    if snapshot is None:
        return now
    if (then := now.at(snapshot)) is None:
        raise Refused(f"{name} no longer keeps its snapshot {snapshot}.")
    return then


@executor.task
def _spans(source: TableState, first_key: int, path: str) -> list[_Span]:
    live = source.live(path)
    spans, start = [], 0
    with opened(source, source.data_files[path]) as file:
        name = file.schema.names[file.places[first_key]] if first_key in file.places else None
        for index, group in enumerate(file.groups):
            parts = 1 + max(group.num_rows // (4 * UNIT_ROWS + 1), group.total_byte_size // (2 * UNIT_BYTES))
            edges = [start + group.num_rows * part // parts for part in range(parts + 1)]
            bounds = stored.bounds(file.footer, [index], name)
            for low, high in pairwise(edges):
                if kept := live & BitMap(range(low, high)):
                    kept.run_optimize()
                    spans.append(_Span(path, kept, group.total_byte_size // parts, bounds))
            start += group.num_rows
    return spans


def _unit(source: TableState, run: list[_Span], headers: Mapping[str, str]) -> Unit:
    files: dict[str, BitMap] = {}
    for span in run:
        files.setdefault(span.path, BitMap()).update(span.live)
    starts = np.cumsum([0, *map(len, files.values())])

    def load(names: Sequence[str]) -> pa.Table:
        wanted = {headers[name] for name in names}
        cells = pa.Table.from_batches(cells_at(source, files, wanted))
        return pa.table({name: cells[headers[name]] for name in names})

    def origins(indices: Indices) -> pa.Array:
        names = [path.rpartition("/")[2] for path in files]
        owners = np.searchsorted(starts, indices, "right") - 1
        positions = np.concatenate([to_indices(live) for live in files.values()])[indices]
        places = zip(owners.tolist(), positions.tolist(), strict=True)
        return pa.array([f"{names[owner]}, row {position + 1}" for owner, position in places], pa.large_string())

    return Unit(int(starts[-1]), load, origins, _bounds(run))


def _bounds(run: list[_Span]) -> tuple[Any, Any] | None:
    known = [span.bounds for span in run if span.bounds]
    if len(known) < len(run) or len({type(least) for least, _ in known}) > 1:
        return None
    return min(least for least, _ in known), max(greatest for _, greatest in known)
