"""Another engine, which does to a table what pyiceberg cannot, with none of the product's code.

Each function takes a pyiceberg table of format v2 or v3, on disk or in a bucket. One that writes refreshes the table,
makes one commit to main, and leaves the table up to date. v3 needs a REST catalog, or `RestFront.catalog`:

    table = rest.orders(properties={"format-version": "3"}).table   # or upgrade(table), at any time
    append(table, [{"order_id": 1}, {"order_id": 2}])               # dicts, or an Arrow table of any size
    upsert(table, [{"order_id": 1, "note": "new"}], ["order_id"])   # an equality delete and a data file, as Flink does
    delete_equal(table, [{"country": None}], ["country"])
    first, second = rows_by_place(table)                            # a place is a pair of a file and a position
    update(table, {first: {"note": "x"}})                           # on v3 the row keeps its id
    delete_places(table, [second])                                  # a position-delete file on v2, a vector on v3
    compact(table)
    expire(table)

`live_entries(table, snapshot)` lists what a snapshot holds. `readers.duckdb_lineage(table)` judges the result.
"""

import json
import struct
import zlib
from collections import defaultdict
from dataclasses import replace

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from pyiceberg.expressions import AlwaysTrue
from pyiceberg.io.pyarrow import (
    ArrowScan,
    _determine_partitions,
    compute_statistics_plan,
    data_file_statistics_from_parquet_metadata,
    parquet_path_to_id_mapping,
)
from pyiceberg.manifest import DataFile, DataFileContent, FileFormat
from pyiceberg.partitioning import PartitionSpec
from pyiceberg.schema import Schema
from pyiceberg.table import FileScanTask
from pyiceberg.table.snapshots import Operation, Summary
from pyiceberg.table.update import (
    AddPartitionSpecUpdate,
    AddSnapshotUpdate,
    RemoveSnapshotsUpdate,
    UpgradeFormatVersionUpdate,
)
from pyiceberg.typedef import Record
from pyiceberg.types import LongType, NestedField, StringType
from pyroaring import BitMap64

from tests.support.other_manifests import Entry, commit, live_entries, manifests_of, new_file, send

ROW_ID, LAST_UPDATED = "_row_id", "_last_updated_sequence_number"
LINEAGE = (NestedField(2147483540, ROW_ID, LongType()), NestedField(2147483539, LAST_UPDATED, LongType()))
POSITIONS = Schema(
    NestedField(2147483546, "file_path", StringType(), required=True),
    NestedField(2147483545, "pos", LongType(), required=True),
)
PUFFIN_MAGIC, VECTOR_MAGIC = b"PFA1", b"\xd1\xd3\x39\x64"


def append(table, rows, branch="main", **parquet):
    """Add one file for each partition. It lacks the columns that an Arrow table lacks. `parquet` goes to pyarrow."""
    table.refresh()
    return commit(table, Operation.APPEND, _data_files(table, _as_arrow(table, rows), **parquet), branch=branch)


def upsert(table, rows, on, everywhere=False, bounds=True):
    """Add the rows, and delete the older ones that equal them in the columns `on`. See `delete_equal`."""
    rows = _as_arrow(table.refresh(), rows)
    deletes = _equality_files(table, rows, on, everywhere, bounds)
    return commit(table, Operation.OVERWRITE, [*_data_files(table, rows), *deletes])


def delete_equal(table, rows, on, everywhere=False, bounds=True):
    """Delete the rows that equal one of these in the columns `on`, where NULL equals NULL.

    In a partitioned table a row acts only on the partition in which it would lie, unless `everywhere` asks for a
    global delete. Without `bounds`, the entry states no bounds and no counts of values.
    """
    rows = _as_arrow(table.refresh(), rows)
    return commit(table, Operation.DELETE, _equality_files(table, rows, on, everywhere, bounds))


def delete_places(table, places, shared=False):
    """Delete by position. On v2 each data file gets a delete file, or with `shared` each partition does.

    On v3 each gets a vector, which absorbs its earlier deletes. The vectors of one commit share a Puffin file.
    """
    entries = live_entries(table.refresh(), table.current_snapshot())
    return commit(table, Operation.DELETE, *_position_deletes(table, entries, places, shared))


def update(table, changes, rewrite=False):
    """Give the row at each place the values of its dict. On v3 it keeps its id, and takes a new sequence number.

    The old rows are deleted by position, or with `rewrite` their files are replaced (copy-on-write).
    """
    entries = live_entries(table.refresh(), table.current_snapshot())
    touched = _data_entries(entries, {path for path, _ in changes})
    rows = _by_place(table, entries, touched, _stored_schema(table))
    changed = {place: rows[place] | values | {LAST_UPDATED: None} for place, values in changes.items()}
    if rewrite:
        written, added, removed = rows | changed, [], [*touched, *_vectors_of(entries, touched)]
    else:
        written, (added, removed) = changed, _position_deletes(table, entries, changes, shared=False)
    files = _data_files(table, pa.Table.from_pylist(list(written.values()), _stored_schema(table).as_arrow()))
    return commit(table, Operation.OVERWRITE, [*files, *added], removed)


def compact(table, paths=None, as_replace=True, start=None):
    """Rewrite data files (all, by default) as one for each partition, with their live rows backwards and their lineage.

    With `start`, a snapshot's id, the rows are that snapshot's and the new files keep its sequence number, as Spark's
    do, so later equality deletes still apply. Equality deletes that are older than every data file go.
    """
    entries = live_entries(table.refresh(), table.current_snapshot())
    begun = table.snapshot_by_id(start) if start else None
    read = live_entries(table, begun) if begun else entries
    old, schema = _data_entries(read, paths), _stored_schema(table)
    rows = pa.concat_tables(
        [schema.as_arrow().empty_table(), *(_live_rows(table, read, entry, schema)[1] for entry in old)],
        promote_options="permissive",
    )
    backwards = rows.take(pa.array(range(rows.num_rows - 1, -1, -1), pa.int64()))
    new = [replace(entry, sequence=begun and begun.sequence_number) for entry in _data_files(table, backwards)]
    gone = {entry.path for entry in old}
    staying = [entry.sequence for entry in [*_data_entries(entries), *new] if entry.path not in gone and entry.sequence]
    spent = [
        entry
        for entry in entries
        if entry.content == DataFileContent.EQUALITY_DELETES and all(entry.sequence <= each for each in staying)
    ]
    operation = Operation.REPLACE if as_replace else Operation.OVERWRITE
    return commit(table, operation, new, [*old, *_vectors_of(entries, old), *spent])


def upgrade(table):
    """To format v3. Rows have no ids until the next commit."""
    send(table.refresh(), UpgradeFormatVersionUpdate(format_version=3))


def expire(table):
    """Keep only the heads of branches and tags, and delete the files that only the other snapshots used, as R2 does."""
    needed_before, heads = files_in_use(table.refresh()), {ref.snapshot_id for ref in table.refs().values()}
    if old := [snapshot.snapshot_id for snapshot in table.snapshots() if snapshot.snapshot_id not in heads]:
        send(table, RemoveSnapshotsUpdate(snapshot_ids=old))
    for path in needed_before - files_in_use(table):
        table.io.delete(path)


def commit_as_replace(table, overwrite):
    """Commit an overwrite of pyiceberg's as Spark and Trino label a compaction."""
    (added, *others), requirements = overwrite._commit()
    summary = Summary(Operation.REPLACE, **added.snapshot.summary.additional_properties)
    snapshot = added.snapshot.model_copy(update={"summary": summary})
    table.catalog.commit_table(table, requirements, (AddSnapshotUpdate(snapshot=snapshot), *others))


def rows_by_place(table, *columns, snapshot_id=None, lineage=False):
    """Each live row by its file and position, in the current schema, and with `lineage` in v3's two columns too."""
    schema = table.schema().select(*columns) if columns else table.schema()
    entries = live_entries(table, table.snapshot_by_id(snapshot_id) if snapshot_id else table.current_snapshot())
    return _by_place(table, entries, _data_entries(entries), Schema(*schema.fields, *(LINEAGE if lineage else ())))


def delete_files(table, snapshot):
    return {entry.path for entry in live_entries(table, snapshot) if entry.content != DataFileContent.DATA}


def files_in_use(table):
    """The manifest lists, manifests, data files and delete files of every snapshot."""
    paths = set()
    for snapshot in table.snapshots():
        paths |= {snapshot.manifest_list, *(manifest["manifest_path"] for manifest in manifests_of(table, snapshot))}
        paths |= {entry.path for entry in live_entries(table, snapshot)}
    return paths


def _data_entries(entries, paths=None):
    return [e for e in entries if e.content == DataFileContent.DATA and (paths is None or e.path in paths)]


def _vectors_of(entries, targets):
    paths = {target.path for target in targets}
    return [entry for entry in entries if entry.is_vector and entry.file["referenced_data_file"] in paths]


def _stored_schema(table):
    """The columns of a file in which rows live on."""
    return Schema(*table.schema().fields, *(LINEAGE if table.format_version >= 3 else ()))


def _as_arrow(table, rows):
    return rows if isinstance(rows, pa.Table) else pa.Table.from_pylist(list(rows), table.schema().as_arrow())


def _by_place(table, entries, targets, schema):
    found = {}
    for target in targets:
        positions, rows = _live_rows(table, entries, target, schema)
        places = ((target.path, position) for position in positions.to_pylist())
        found |= zip(places, rows.to_pylist(), strict=True)
    return found


def _read(table, entry, schema):
    file = DataFile.from_args(**entry.file | {"file_format": FileFormat.PARQUET})
    file.spec_id = entry.spec_id
    return ArrowScan(table.metadata, table.io, schema, AlwaysTrue()).to_table([FileScanTask(file)])


def _live_rows(table, entries, target, schema):
    """The positions of a data file's live rows, and those rows, with the lineage that they inherit."""
    rows = _read(table, target, schema)
    positions = pa.arange(0, rows.num_rows)
    if ROW_ID in rows.column_names:
        first = pa.scalar(target.file["first_row_id"], pa.int64())
        inherited = {ROW_ID: pc.add(positions, first), LAST_UPDATED: pa.scalar(target.sequence, pa.int64())}
        for name, values in inherited.items():
            rows = rows.set_column(rows.column_names.index(name), name, pc.coalesce(rows[name], values))
    dead = _deleted_by_position(table, entries, target) | _deleted_by_equality(table, entries, target)
    live = pc.invert(pc.is_in(positions, pa.array(dead, pa.int64())))
    return positions.filter(live), rows.filter(live) if dead else rows


def _named_positions(table, entry):
    """The positions that a position-delete file or a vector names, by data file."""
    with table.io.new_input(entry.path).open() as stream:
        if entry.is_vector:
            stream.seek(entry.file["content_offset"])
            blob = stream.read(entry.file["content_size_in_bytes"])
            return {entry.file["referenced_data_file"]: set(BitMap64.deserialize(blob[8:-4]))}
        named = defaultdict(set)
        for delete in pq.ParquetFile(stream).read().to_pylist():
            named[delete["file_path"]].add(delete["pos"])
        return named


def _position_files(entries, target):
    """Those that may apply to a data file. A vector stands for all the others."""
    files = (entry for entry in entries if entry.content == DataFileContent.POSITION_DELETES and not entry.is_vector)
    near = [entry for entry in files if entry.partition == target.partition and entry.sequence >= target.sequence]
    return _vectors_of(entries, [target]) or near


def _deleted_by_position(table, entries, target):
    named = (_named_positions(table, entry).get(target.path, ()) for entry in _position_files(entries, target))
    return set().union(*named)


def _deleted_by_equality(table, entries, target):
    keys = defaultdict(list)
    for entry in entries:
        covers = entry.partition == target.partition or table.specs()[entry.spec_id].is_unpartitioned()
        if entry.content == DataFileContent.EQUALITY_DELETES and entry.sequence > target.sequence and covers:
            keys[tuple(entry.file["equality_ids"])].append(entry)
    dead, ever = set(), {field.field_id: field for schema in table.metadata.schemas for field in schema.fields}
    for ids, files in keys.items():
        schema = Schema(*(ever[each].model_copy(update={"name": f"c{each}"}) for each in ids))
        deleted = {tuple(row.values()) for file in files for row in _read(table, file, schema).to_pylist()}
        rows = _read(table, target, schema).to_pylist()
        dead |= {position for position, row in enumerate(rows) if tuple(row.values()) in deleted}
    return dead


def _partitioned(table, rows):
    """Pairs of a partition and its rows."""
    if table.spec().is_unpartitioned():
        return [((table.spec().spec_id, Record()), rows)] if rows.num_rows else []
    parts = _determine_partitions(table.spec(), table.schema(), rows)
    return [((table.spec().spec_id, part.partition_key.partition), part.arrow_table_partition) for part in parts]


def _parquet_file(table, content, partition, schema, rows, bounds=True, **parquet):
    output, footers = new_file(table, "data", "parquet"), []
    options = {"compression": "zstd", "store_schema": False, "store_decimal_as_integer": True} | parquet
    with output.create() as stream:
        typed = rows.select([field.name for field in schema.fields]).cast(schema.as_arrow())
        pq.write_table(typed, stream, metadata_collector=footers, **options)
    file = {"content": int(content), "file_path": output.location, "file_format": "PARQUET", "partition": partition[1]}
    file |= {"record_count": rows.num_rows, "file_size_in_bytes": len(output)}
    if bounds:
        plan, ids = compute_statistics_plan(schema, table.properties), parquet_path_to_id_mapping(schema)
        file |= data_file_statistics_from_parquet_metadata(footers[0], plan, ids).to_serialized_dict()
    return Entry(file, partition[0])


def _data_files(table, rows, **parquet):
    schema = Schema(*(field for field in _stored_schema(table).fields if field.name in rows.column_names))
    return [
        _parquet_file(table, DataFileContent.DATA, partition, schema, part, **parquet)
        for partition, part in _partitioned(table, rows)
    ]


def _unpartitioned_spec(table):
    """The id of a spec with no fields, which is added, but not made the default, if the table has none."""
    if not any(spec.is_unpartitioned() for spec in table.specs().values()):
        send(table, AddPartitionSpecUpdate(spec=PartitionSpec(spec_id=max(table.specs()) + 1)))
    return next(spec.spec_id for spec in table.specs().values() if spec.is_unpartitioned())


def _equality_files(table, rows, on, everywhere, bounds):
    schema = Schema(*(field for field in table.schema().fields if field.name in on))
    parts = [((_unpartitioned_spec(table), Record()), rows)] if everywhere else _partitioned(table, rows)
    files = [_parquet_file(table, DataFileContent.EQUALITY_DELETES, at, schema, part, bounds) for at, part in parts]
    ids = [table.schema().find_field(name).field_id for name in on]
    return [replace(entry, file=entry.file | {"equality_ids": ids}) for entry in files]


def _position_deletes(table, entries, places, shared):
    """The entries to add and the entries to remove, for these places to be deleted."""
    targets, positions = {entry.path: entry for entry in _data_entries(entries)}, defaultdict(set)
    for path, position in sorted(places):
        positions[path].add(position)
    if table.format_version >= 3:
        absorbed = []
        for path in positions:
            for entry in _position_files(entries, targets[path]):
                named = _named_positions(table, entry)
                positions[path] |= named.get(path, set())
                absorbed += [entry] if set(named) == {path} else []
        return _vectors(table, [(targets[path], positions[path]) for path in positions]), absorbed
    groups = defaultdict(list)
    for path in positions:
        group = groups[targets[path].partition, None if shared else path]
        group += [{"file_path": path, "pos": position} for position in sorted(positions[path])]
    files = [
        _parquet_file(table, DataFileContent.POSITION_DELETES, at, POSITIONS, pa.Table.from_pylist(rows), bounds=False)
        for (at, _), rows in groups.items()
    ]
    return files, []


def _vectors(table, deletes):
    """Write one Puffin file, with a vector for each pair of a data file's entry and its positions."""
    stored, blobs = PUFFIN_MAGIC, []
    for target, positions in deletes:
        body = VECTOR_MAGIC + BitMap64(positions).serialize()
        blob = struct.pack(">i", len(body)) + body + struct.pack(">I", zlib.crc32(body))
        described = {"type": "deletion-vector-v1", "fields": [2147483645], "snapshot-id": -1, "sequence-number": -1}
        properties = {"referenced-data-file": target.path, "cardinality": str(len(positions))}
        blobs.append(described | {"offset": len(stored), "length": len(blob), "properties": properties})
        stored += blob
    footer = json.dumps({"blobs": blobs}).encode()
    stored += PUFFIN_MAGIC + footer + struct.pack("<ii", len(footer), 0) + PUFFIN_MAGIC
    output = new_file(table, "data", "puffin")
    with output.create() as stream:
        stream.write(stored)
    puffin = {"content": int(DataFileContent.POSITION_DELETES), "file_path": output.location, "file_format": "PUFFIN"}
    entries = []
    for (target, positions), blob in zip(deletes, blobs, strict=True):
        file = puffin | {"partition": target.file["partition"], "referenced_data_file": target.path}
        file |= {"record_count": len(positions), "file_size_in_bytes": len(stored)}
        file |= {"content_offset": blob["offset"], "content_size_in_bytes": blob["length"]}
        entries.append(Entry(file, target.spec_id))
    return entries
