"""Writes a prepare's Parquet files from its decisions, and states their columns."""

import sqlite3
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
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
from fill_assets.engine.prepare.candidates import ROW
from fill_assets.engine.prepare.fill_file import FillFile
from fill_assets.engine.prepare.hidden_rows import files_hiding
from fill_assets.engine.prepare.rules import Decision
from fill_assets.engine.prepare.table_rows import TableRows
from fill_assets.engine.sources.values import Values
from fill_assets.errors import Refused
from fill_assets.iceberg.positions import from_indices, from_numbers, to_text
from fill_assets.parquet import stored
from fill_assets.state import receipt
from fill_assets.state.spec import EXISTING, FILE, POSITION, FillSpec

ROW_GROUP_ROWS = 1 << 17
_TEXT = pa.large_string()
FILES_SCHEMA = pa.schema(
    [
        ("path", _TEXT),
        *((name, pa.int64()) for name in ("rows", "bytes", "sequence", "changes")),
        ("sharing", _TEXT),
        ("hides_blanked", pa.bool_()),
    ]
)
DRIFT_SCHEMA = pa.schema((name, _TEXT) for name in ("column", "row", "held", "read", "hint"))


def fill_schema(table: pa.Schema, spec: FillSpec, replaceable: Sequence[str]) -> pa.Schema:
    """Values have the type of their column in the table."""
    structs = dict.fromkeys(path[0] for path in spec.fields)
    new = [pa.field(name, table.field(name).type) for name in (*spec.columns, *structs)]
    held = [pa.field(EXISTING + name, table.field(name).type) for name in (*replaceable, *structs)]
    return pa.schema(
        [*_identity(table, spec), (FILE, pa.dictionary(pa.int32(), _TEXT)), (POSITION, pa.int64()), *new, *held]
    )


def conflicts_schema(table: pa.Schema, spec: FillSpec) -> pa.Schema:
    return _listing(table, spec, keys=pa.large_list(_TEXT), values=pa.large_list(_TEXT))


def refusals_schema(table: pa.Schema, spec: FillSpec) -> pa.Schema:
    return _listing(table, spec, value=_TEXT, reason=_TEXT)


def unmatched_schema(table: pa.Schema, spec: FillSpec) -> pa.Schema:
    return pa.schema([*_identity(table, spec), *((spec.own(name), _TEXT) for name in ("side", "origin"))])


def _identity(table: pa.Schema, spec: FillSpec) -> list[pa.Field]:
    return [pa.field(name, table.field(name).type) for name in spec.identity]


def _listing(table: pa.Schema, spec: FillSpec, **own: pa.DataType) -> pa.Schema:
    return pa.schema([*_identity(table, spec), *((spec.own(n), kind) for n, kind in {"column": _TEXT, **own}.items())])


def write_outputs(
    decisions: Iterable[Decision], table: TableRows, values: Values, sharing: BitMap64, out: Path
) -> Counter[tuple[str, str]]:
    """Return the counts. The rows of fill.parquet are in table order, and no row group spans two data files."""
    types, spec = table.state.arrow_schema, values.spec
    schema, counts = fill_schema(types, spec, values.replaceable), Counter[tuple[str, str]]()
    changes, drift = Counter[int](), dict[str, dict[str, str | None]]()
    sharing_by_file = defaultdict[int, BitMap](BitMap)
    with (
        stored.writer(out / receipt.FILL, schema, receipt.FILL_FORMAT, **_encodings(schema, spec)) as fill,
        stored.writer(out / receipt.CONFLICTS, conflicts_schema(types, spec), receipt.CONFLICTS_FORMAT) as conflicts,
        stored.writer(out / receipt.REFUSALS, refusals_schema(types, spec), receipt.REFUSALS_FORMAT) as refusals,
        closing(sqlite3.connect("")) as listed,
    ):
        listed.execute("CREATE TABLE listed (name, version, PRIMARY KEY (name, version)) WITHOUT ROWID")
        for decision in decisions:
            for index, rows in _by_file(decision, table, schema):
                fill.write_table(rows, -(-rows.num_rows // max(1, round(rows.num_rows / ROW_GROUP_ROWS))))
                changes[index] += rows.num_rows
                if sharing:
                    start = int(table.starts[index])
                    shared = sharing & from_numbers(rows[POSITION].to_numpy() + start)
                    sharing_by_file[index] |= from_indices(np.array(shared.to_array(), np.int64) - start)
            for name, versions in decision.conflicts.items():
                conflicts.write_table(new := _unlisted(name, versions, spec, listed).cast(conflicts.schema))
                counts["conflicted_versions_by_column", name] += new.num_rows
            for refused in decision.refusals:
                refusals.write_table(refused.cast(refusals.schema))
            drift = decision.drift | drift
            counts += decision.counts
    hiding = set[str]()
    for name in spec.overwrite:
        if blanked := counts["blanked_by_column", name] + counts["partly_blanked_by_column", name]:
            _require_meant(values, name, blanked)
            hiding |= files_hiding(table.state, FillFile(out / receipt.FILL), spec.key, name)
    sequences = table.state.sequence_numbers
    files = [
        (
            file.file_path,
            file.record_count,
            file.file_size_in_bytes,
            sequences[file.file_path],
            changes[index],
            to_text(sharing_by_file[index]),
            file.file_path in hiding,
        )
        for index, file in enumerate(table.files)
    ]
    stored.write(out / receipt.FILES, pa.table(list(zip(*files, strict=True)), FILES_SCHEMA), receipt.FILES_FORMAT)
    stored.write(out / receipt.DRIFT, pa.Table.from_pylist(list(drift.values()), DRIFT_SCHEMA), receipt.DRIFT_FORMAT)
    return counts


def _require_meant(values: Values, name: str, blanked: int) -> None:
    """A NULL from an expression or a function could mean that there is no answer, or that the value is to go."""
    if values.null_rule(name) is None:
        raise Refused(
            f"The results for {name} would replace existing values with NULL, in {blanked:,} of its cells.",
            Advice(
                "Give {} to leave those values as they are, or {} to erase them.",
                Option("on-null", "keep"),
                Option("on-null", "blank"),
            ),
        )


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
    """Several rows may hold one version, whose conflict is listed once. `listed` is a temporary file."""
    digests = digest_together([single(versions[column]) for column in spec.identity], versions.num_rows).view(np.int64)
    new = [
        index
        for digest, index in zip(*np.unique(digests, return_index=True), strict=True)
        if listed.execute("INSERT OR IGNORE INTO listed VALUES (?, ?)", (name, int(digest))).rowcount
    ]
    return versions.take(pa.array(sorted(new), pa.int64()))
