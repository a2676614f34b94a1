"""What another engine does to a table and pyiceberg cannot, with none of the product's code."""

import secrets
from collections import defaultdict

import pyarrow as pa
import pyarrow.parquet as pq
from pyiceberg.expressions import AlwaysTrue
from pyiceberg.io.pyarrow import ArrowScan
from pyiceberg.manifest import (
    DataFile,
    DataFileContent,
    FileFormat,
    ManifestContent,
    ManifestEntry,
    ManifestEntryStatus,
    ManifestWriterV2,
    write_manifest_list,
)
from pyiceberg.table import FileScanTask
from pyiceberg.table.snapshots import Operation, Snapshot, Summary
from pyiceberg.table.update import AddSnapshotUpdate, AssertRefSnapshotId, SetSnapshotRefUpdate

DELETES = pa.schema(
    [
        pa.field("file_path", pa.string(), False, {"PARQUET:field_id": "2147483546"}),
        pa.field("pos", pa.int64(), False, {"PARQUET:field_id": "2147483545"}),
    ]
)


class DeleteManifestWriter(ManifestWriterV2):
    def content(self):
        return ManifestContent.DELETES

    @property
    def _meta(self):
        return super()._meta | {"content": "deletes"}


def rows_by_place(table, *columns, snapshot_id=None):
    """Each live row by its file and position, in the current schema."""
    schema, found = table.schema().select(*columns) if columns else table.schema(), {}
    for task in table.scan(snapshot_id=snapshot_id).plan_files():
        stored = ArrowScan(table.metadata, table.io, schema, AlwaysTrue()).to_table([FileScanTask(task.file)])
        rows = {(task.file.file_path, position): row for position, row in enumerate(stored.to_pylist())}
        for file in task.delete_files:
            with table.io.new_input(file.file_path).open() as stream:
                for delete in pq.read_table(stream).to_pylist():
                    rows.pop((delete["file_path"], delete["pos"]), None)
        found |= rows
    return found


def delete_places(table, places):
    """Commit position deletes for these pairs of a file and a position."""
    parent, snapshot_id = table.current_snapshot(), table.metadata.new_snapshot_id()
    sequence, manifests, positions = (
        table.metadata.next_sequence_number(),
        parent.manifests(table.io),
        defaultdict(list),
    )
    for path, position in sorted(places):
        positions[path].append(position)
    targets = {entry.data_file.file_path: entry.data_file for entry in _live_entries(table, parent)}
    for path in positions:
        file = _delete_file(table, targets[path], positions[path])
        spec, output = table.specs()[targets[path].spec_id], _new_file(table, "metadata", "avro")
        with DeleteManifestWriter(spec, table.schema(), output, snapshot_id, "deflate") as writer:
            writer.add(ManifestEntry.from_args(status=ManifestEntryStatus.ADDED, data_file=file))
        manifests = [writer.to_manifest_file(), *manifests]
    listing = _new_file(table, "metadata", "avro")
    with write_manifest_list(2, listing, snapshot_id, parent.snapshot_id, sequence, "deflate") as writer:
        writer.add_manifests(manifests)
    snapshot = Snapshot(
        snapshot_id=snapshot_id,
        parent_snapshot_id=parent.snapshot_id,
        sequence_number=sequence,
        manifest_list=listing.location,
        summary=Summary(Operation.DELETE),
        schema_id=table.metadata.current_schema_id,
    )
    table.catalog.commit_table(
        table,
        (AssertRefSnapshotId(ref="main", snapshot_id=parent.snapshot_id),),
        (
            AddSnapshotUpdate(snapshot=snapshot),
            SetSnapshotRefUpdate(ref_name="main", type="branch", snapshot_id=snapshot_id),
        ),
    )


def commit_as_replace(table, overwrite):
    """Commit an overwrite as Spark and Trino label a compaction."""
    (added, *others), requirements = overwrite._commit()
    summary = Summary(Operation.REPLACE, **added.snapshot.summary.additional_properties)
    snapshot = added.snapshot.model_copy(update={"summary": summary})
    table.catalog.commit_table(table, requirements, (AddSnapshotUpdate(snapshot=snapshot), *others))


def delete_files(table, snapshot):
    files = (entry.data_file for entry in _live_entries(table, snapshot))
    return {file.file_path for file in files if file.content != DataFileContent.DATA}


def files_in_use(table):
    """The manifest lists, manifests, data files and delete files of every snapshot."""
    paths = set()
    for snapshot in table.snapshots():
        paths |= {snapshot.manifest_list, *(manifest.manifest_path for manifest in snapshot.manifests(table.io))}
        paths |= {entry.data_file.file_path for entry in _live_entries(table, snapshot)}
    return paths


def _live_entries(table, snapshot):
    return [entry for manifest in snapshot.manifests(table.io) for entry in manifest.fetch_manifest_entry(table.io)]


def _new_file(table, folder, suffix):
    return table.io.new_output(f"{table.location()}/{folder}/other-{secrets.token_hex(8)}.{suffix}")


def _delete_file(table, target, positions):
    output = _new_file(table, "data", "parquet")
    with output.create() as stream:
        pq.write_table(pa.table([[target.file_path] * len(positions), positions], DELETES), stream)
    return DataFile.from_args(
        content=DataFileContent.POSITION_DELETES,
        file_path=output.location,
        file_format=FileFormat.PARQUET,
        partition=target.partition,
        record_count=len(positions),
        file_size_in_bytes=len(output),
    )
