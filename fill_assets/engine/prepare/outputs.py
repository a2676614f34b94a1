"""Writes a prepare's Parquet files from its decisions, and defines their columns."""

import math
import sqlite3
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence, Set
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pyroaring import BitMap, BitMap64

from fill_assets.advice import Advice, Option
from fill_assets.engine.cells import single
from fill_assets.engine.digest import digest_together
from fill_assets.engine.prepare import hidden_values, unread_keys
from fill_assets.engine.prepare.candidates import ROW
from fill_assets.engine.prepare.fill_file import FillFile
from fill_assets.engine.prepare.rules import Decision
from fill_assets.engine.prepare.table_rows import TableRows
from fill_assets.engine.sources.values import Values
from fill_assets.errors import Refused
from fill_assets.executor import in_order, reader_threads
from fill_assets.iceberg.erasure import require_erasable
from fill_assets.iceberg.positions import every, from_indices, from_numbers, to_text
from fill_assets.parquet import stored
from fill_assets.state import receipt
from fill_assets.state.spec import EXISTING, FILE, POSITION, FillSpec

ROW_GROUP_ROWS = 1 << 17
_TEXT = pa.large_string()
_NUMBERS = dict.fromkeys(("rows", "bytes", "sequence", "changes"), pa.int64())
FILES_SCHEMA = pa.schema(
    {"path": _TEXT, **_NUMBERS, "sharing": _TEXT, "hides_blanked": pa.bool_(), "not_covered": _TEXT}
)
DRIFT_SCHEMA = pa.schema((name, _TEXT) for name in ("column", "row", "held", "read", "hint"))
_LISTINGS = {
    receipt.CONFLICTS: {"column": _TEXT, "keys": pa.large_list(_TEXT), "values": pa.large_list(_TEXT)},
    receipt.REFUSALS: {"column": _TEXT, "value": _TEXT, "reason": _TEXT},
    receipt.UNMATCHED: {"side": _TEXT, "origin": _TEXT},
}


def fill_schema(table: pa.Schema, spec: FillSpec, replaceable: Sequence[str]) -> pa.Schema:
    """Values have the type of their column in the table."""
    structs = dict.fromkeys(path[0] for path in spec.fields)
    identity = [(name, table.field(name).type) for name in spec.identity]
    new = [(name, table.field(name).type) for name in (*spec.columns, *structs)]
    existing = [(EXISTING + name, table.field(name).type) for name in (*replaceable, *structs)]
    return pa.schema([*identity, (FILE, pa.dictionary(pa.int32(), _TEXT)), (POSITION, pa.int64()), *new, *existing])


def listing_schema(table: pa.Schema, spec: FillSpec, file: str) -> pa.Schema:
    """A list of conflicts, refusals or unmatched rows has the key and the version, then its own columns."""
    identity = [(name, table.field(name).type) for name in spec.identity]
    return pa.schema([*identity, *((spec.own(name), kind) for name, kind in _LISTINGS[file].items())])


def write_outputs(
    decisions: Iterable[Decision],
    table: TableRows,
    values: Values,
    duplicate_keys: BitMap64,
    hiding: Set[str],
    out: Path,
) -> Counter[tuple[str, str]]:
    """Return the counts. The rows of fill.parquet are in table order, and no row group spans two data files.

    `hiding` are files that are already known to hold an erased value in a deleted row.
    """
    types, spec = table.state.arrow_schema, values.spec
    schema = fill_schema(types, spec, values.replaceable)
    of_conflicts, of_refusals = (listing_schema(types, spec, file) for file in (receipt.CONFLICTS, receipt.REFUSALS))
    counts, changes = Counter[tuple[str, str]](), Counter[int]()
    drift: dict[str, dict[str, str | None]] = {}
    duplicates_by_file, left = defaultdict[int, BitMap](BitMap), defaultdict[int, BitMap](BitMap)
    with (
        stored.writer(out / receipt.FILL, schema, receipt.FILL_FORMAT, **_encodings(schema, spec)) as fill,
        stored.writer(out / receipt.CONFLICTS, of_conflicts, receipt.CONFLICTS_FORMAT) as conflicts,
        stored.writer(out / receipt.REFUSALS, of_refusals, receipt.REFUSALS_FORMAT) as refusals,
        closing(sqlite3.connect("")) as listed,
    ):
        listed.execute("CREATE TABLE listed (name, version, PRIMARY KEY (name, version)) WITHOUT ROWID")
        for decision in decisions:
            for index, rows in _by_file(decision, table, schema):
                groups = max(1, round(rows.num_rows / ROW_GROUP_ROWS))
                fill.write_table(rows, math.ceil(rows.num_rows / groups))
                changes[index] += rows.num_rows
                if duplicate_keys:
                    start = int(table.starts[index])
                    numbers = duplicate_keys & from_numbers(rows[POSITION].to_numpy() + start)
                    duplicates_by_file[index] |= from_indices(np.array(numbers.to_array(), np.int64) - start)
            for name, versions in decision.conflicts.items():
                conflicts.write_table(new := _unlisted(name, versions, spec, listed).cast(conflicts.schema))
                counts["conflicted_versions_by_column", name] += new.num_rows
            for refused in decision.refusals:
                refusals.write_table(refused.cast(refusals.schema))
            for left_rows in decision.left:
                indices, positions = table.locate(left_rows)
                for index in np.unique(indices).tolist():
                    left[index] |= from_indices(positions[indices == index])
            drift = decision.drift | drift
            counts += decision.counts
    planned = FillFile(out / receipt.FILL)
    in_doubt = {index: count for index, count in changes.items() if len(duplicates_by_file[index]) < count}
    for index, shared, keys in unread_keys.shared(table, planned, spec.key, in_doubt):
        counts["duplicate_ids", ""] += min(keys, len(shared - duplicates_by_file[index]))
        duplicates_by_file[index] |= shared
    for index in changes if values.calls_on_own_results else ():
        left[index] |= planned.positions(table.files[index].file_path)
    hiding = set(hiding)
    for name in spec.overwrite:
        if blanked := counts["blanked_by_column", name] + counts["partly_blanked_by_column", name]:
            if values.null_rule(name) is None:  # A formula's NULL could mean "no answer", or "erase".
                keep, blank = Option("on-null", "keep"), Option("on-null", "blank")
                raise Refused(
                    f"The results for {name} would replace existing values with NULL, in {blanked:,} of its cells.",
                    Advice("Give {} to leave those values as they are, or {} to erase them.", keep, blank),
                )
            require_erasable(table.state, [name])
            hiding |= hidden_values.files_hiding(table.state, planned, spec.key, name)
    with reader_threads() as pool:
        not_covered = list(in_order(lambda n: _not_covered(table, n, left[n]), range(len(table.files)), pool))
    files = {
        "path": [file.file_path for file in table.files],
        "rows": [file.record_count for file in table.files],
        "bytes": [file.file_size_in_bytes for file in table.files],
        "sequence": [table.state.sequence_numbers[file.file_path] for file in table.files],
        "changes": [changes[index] for index in range(len(table.files))],
        "sharing": [to_text(duplicates_by_file[index]) for index in range(len(table.files))],
        "hides_blanked": [file.file_path in hiding for file in table.files],
        "not_covered": not_covered,
    }
    stored.write(out / receipt.FILES, pa.table(files, FILES_SCHEMA), receipt.FILES_FORMAT)
    stored.write(out / receipt.DRIFT, pa.Table.from_pylist(list(drift.values()), DRIFT_SCHEMA), receipt.DRIFT_FORMAT)
    return counts


def _not_covered(table: TableRows, index: int, left: BitMap) -> str | None:
    """A deleted row counts, since a rollback can revive it."""
    file = table.files[index]
    positions = left | (every(file.record_count) - table.state.live(file.file_path))
    return to_text(positions) if positions else None


def _encodings(schema: pa.Schema, spec: FillSpec) -> dict[str, Any]:
    """Lists of floats, such as embeddings, hardly compress. Only a flat column's statistics are ever read."""
    footers: list[pq.FileMetaData] = []
    pq.ParquetWriter(pa.BufferOutputStream(), schema, metadata_collector=footers).close()
    leaves = [footers[0].schema.column(index) for index in range(footers[0].num_columns)]
    return {
        "compression": {
            leaf.path: "none" if leaf.max_repetition_level and leaf.physical_type in ("FLOAT", "DOUBLE") else "zstd"
            for leaf in leaves
        },
        "write_statistics": [leaf.path for leaf in leaves if not leaf.max_repetition_level],
        "use_dictionary": [name for name in schema.names if name not in (POSITION, *spec.key)],
        "column_encoding": {POSITION: "DELTA_BINARY_PACKED"},
    }


def _by_file(decision: Decision, table: TableRows, schema: pa.Schema) -> Iterable[tuple[int, pa.Table]]:
    indices, positions = table.locate(decision.changes[ROW].to_numpy())
    starts = np.flatnonzero(np.diff(indices, prepend=-1)).tolist()
    for start, end in zip(starts, [*starts[1:], len(indices)], strict=False):
        cells = {name: column[start:end] for name, column in decision.changes.items()}
        cells[POSITION] = pa.array(positions[start:end])
        yield int(indices[start]), in_file(cells, table.files[indices[start]].file_path, schema)


def in_file(cells: dict[str, pa.Array], data_file: str, schema: pa.Schema) -> pa.Table:
    """Changes to one data file as rows of a fill file. A column that `cells` lacks is NULL."""
    count = len(cells[POSITION])
    cells = {**cells, FILE: pa.DictionaryArray.from_arrays(np.zeros(count, np.int32), pa.array([data_file], _TEXT))}
    return pa.table([cells[f.name] if f.name in cells else pa.nulls(count, f.type) for f in schema], schema)


def _unlisted(name: str, versions: pa.Table, spec: FillSpec, listed: sqlite3.Connection) -> pa.Table:
    """Drop the conflicts that another row of the same version has listed. `listed` is a set in a temporary file."""
    digests = digest_together([single(versions[column]) for column in spec.identity], versions.num_rows).view(np.int64)
    new = [
        index
        for digest, index in zip(*np.unique(digests, return_index=True), strict=True)
        if listed.execute("INSERT OR IGNORE INTO listed VALUES (?, ?)", (name, int(digest))).rowcount
    ]
    return versions.take(pa.array(sorted(new), pa.int64()))
