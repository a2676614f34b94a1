"""The other writer's manifests, manifest lists and commits, in format v2 and v3, on pyiceberg's Avro classes."""

import json
import secrets
from collections import defaultdict
from dataclasses import dataclass, replace
from functools import lru_cache

from pyiceberg.avro.file import AvroFile, AvroOutputFile
from pyiceberg.manifest import (
    DATA_FILE_TYPE,
    MANIFEST_ENTRY_SCHEMAS,
    MANIFEST_LIST_FILE_SCHEMAS,
    DataFileContent,
    ManifestContent,
    ManifestEntryStatus,
    construct_partition_summaries,
    data_file_with_partition,
    manifest_entry_schema_with_data_file,
)
from pyiceberg.table.snapshots import Snapshot, Summary
from pyiceberg.table.update import AddSnapshotUpdate, AssertRefSnapshotId, SetSnapshotRefUpdate
from pyiceberg.typedef import Record
from pyiceberg.types import IntegerType, ListType, NestedField, StructType

EQUALITY_IDS = NestedField(135, "equality_ids", ListType(136, IntegerType(), element_required=True), required=False)
"""As the specification types them. pyiceberg has longs."""


@dataclass(frozen=True)
class Entry:
    """A data file, a delete file or a deletion vector. `file` has the fields of `data_file`, by name."""

    file: dict
    spec_id: int
    sequence: int | None = None
    file_sequence: int | None = None
    snapshot_id: int | None = None
    status: int = ManifestEntryStatus.ADDED

    @property
    def path(self):
        return self.file["file_path"]

    @property
    def content(self):
        return DataFileContent(self.file["content"])

    @property
    def is_vector(self):
        return self.file["file_format"].upper() == "PUFFIN"

    @property
    def partition(self):
        return self.spec_id, self.file["partition"]

    @property
    def identity(self):
        """One Puffin file holds many vectors."""
        return self.path, self.file.get("content_offset")


def new_file(table, folder, suffix):
    return table.io.new_output(f"{table.location()}/{folder}/other-{secrets.token_hex(8)}.{suffix}")


def manifests_of(table, snapshot):
    if snapshot is None:
        return []
    schema = MANIFEST_LIST_FILE_SCHEMAS[3]
    with AvroFile(table.io.new_input(snapshot.manifest_list), schema) as records:
        return [_named(schema, record) for record in records]


def live_entries(table, snapshot):
    """With the sequence numbers and the first row ids that they inherit."""
    return [entry for manifest in manifests_of(table, snapshot) for entry in _live_in(table, manifest)]


def commit(table, operation, added=(), removed=(), branch="main"):
    """Commit a child of main's head to a branch, and bring `table` up to it."""
    parent, snapshot_id = table.current_snapshot(), table.metadata.new_snapshot_id()
    sequence, gone = table.metadata.next_sequence_number(), {entry.identity for entry in removed}
    groups = defaultdict(list)
    for entry in added:
        groups[entry.spec_id, entry.content == DataFileContent.DATA].append(replace(entry, snapshot_id=snapshot_id))
    manifests = [_write_manifest(table, entries, snapshot_id, sequence) for entries in groups.values()]
    live = list(added)
    for manifest in manifests_of(table, parent):
        entries = _live_in(table, manifest)
        live += [entry for entry in entries if entry.identity not in gone]
        if any(entry.identity in gone for entry in entries):
            carried = [
                replace(entry, status=ManifestEntryStatus.DELETED, snapshot_id=snapshot_id)
                if entry.identity in gone
                else replace(entry, status=ManifestEntryStatus.EXISTING)
                for entry in entries
            ]
            manifests.append(_write_manifest(table, carried, snapshot_id, sequence))
        elif entries:
            manifests.append(manifest)
    lineage = _assign_row_ids(manifests, table.metadata.next_row_id) if table.format_version >= 3 else {}
    parent_id = parent.snapshot_id if parent else None
    header = {"snapshot-id": snapshot_id, "parent-snapshot-id": parent_id or "null", "sequence-number": sequence}
    header |= {"first-row-id": lineage["first_row_id"]} if lineage else {}
    schema = MANIFEST_LIST_FILE_SCHEMAS[table.format_version]
    listing = _write_avro(table, schema, "manifest_file", header, [_record(schema, each) for each in manifests])
    snapshot = Snapshot(
        snapshot_id=snapshot_id,
        parent_snapshot_id=parent_id,
        sequence_number=sequence,
        manifest_list=listing.location,
        summary=Summary(operation, **_totals(live)),
        schema_id=table.metadata.current_schema_id,
        **lineage,
    )
    head = SetSnapshotRefUpdate(ref_name=branch, type="branch", snapshot_id=snapshot_id)
    unmoved = AssertRefSnapshotId(ref="main", snapshot_id=parent_id)
    send(table, AddSnapshotUpdate(snapshot=snapshot), head, requirements=(unmoved,))
    return snapshot


def send(table, *updates, requirements=()):
    answer = table.catalog.commit_table(table, requirements, updates)
    table.metadata, table.metadata_location = answer.metadata, answer.metadata_location


def _named(struct, record):
    return {each.name: record[place] for place, each in enumerate(struct.fields)}


def _record(struct, values):
    return Record(*(values.get(each.name) for each in struct.fields))


@lru_cache(maxsize=2048)
def _parsed(path):
    """A place for a manifest's records, since the file never changes."""
    return []


def _live_in(table, manifest):
    if not (records := _parsed(manifest["manifest_path"])):
        with AvroFile(table.io.new_input(manifest["manifest_path"]), MANIFEST_ENTRY_SCHEMAS[3]) as stored:
            records[:] = [_named(MANIFEST_ENTRY_SCHEMAS[3], record) for record in stored]
    entries, next_row_id = [], manifest["first_row_id"]
    for record in records:
        if record["status"] == ManifestEntryStatus.DELETED:
            continue
        file = _named(DATA_FILE_TYPE[3], record["data_file"])
        if next_row_id is not None and file["first_row_id"] is None:
            file["first_row_id"] = next_row_id
            next_row_id += file["record_count"]
        sequence, file_sequence = (
            manifest["sequence_number"] if record[name] is None else record[name]
            for name in ("sequence_number", "file_sequence_number")
        )
        added_by = record["snapshot_id"] or manifest["added_snapshot_id"]
        entries.append(Entry(file, manifest["partition_spec_id"], sequence, file_sequence, added_by))
    return entries


def _write_avro(table, schema, name, header, records):
    output = new_file(table, "metadata", "avro")
    header = {key: str(value) for key, value in header.items()} | {"format-version": str(table.format_version)}
    with AvroOutputFile(output, schema, name, metadata=header) as writer:
        if records:
            writer.write_block(records)
    return output


def _write_manifest(table, entries, snapshot_id, sequence):
    """Write entries of one spec and one content. Return the manifest's line in the list."""
    spec, version = table.specs()[entries[0].spec_id], table.format_version
    content = ManifestContent.DATA if entries[0].content == DataFileContent.DATA else ManifestContent.DELETES
    fields = data_file_with_partition(spec.partition_type(table.schema()), version).fields
    file_type = StructType(*(EQUALITY_IDS if each.name == EQUALITY_IDS.name else each for each in fields))
    header = {
        "schema": table.schema().model_dump_json(),
        "partition-spec": json.dumps(json.loads(spec.model_dump_json())["fields"]),
        "partition-spec-id": spec.spec_id,
        "content": content.name.lower(),
    }
    records = [
        Record(int(each.status), each.snapshot_id, each.sequence, each.file_sequence, _record(file_type, each.file))
        for each in entries
    ]
    schema = manifest_entry_schema_with_data_file(version, file_type)
    output = _write_avro(table, schema, "manifest_entry", header, records)
    stated = [each.sequence for each in entries if each.status != ManifestEntryStatus.DELETED]
    line = {
        "manifest_path": output.location,
        "manifest_length": len(output),
        "partition_spec_id": spec.spec_id,
        "content": int(content),
        "sequence_number": sequence,
        "min_sequence_number": min((number for number in stated if number is not None), default=sequence),
        "added_snapshot_id": snapshot_id,
        "partitions": construct_partition_summaries(spec, table.schema(), [e.file["partition"] for e in entries]),
        "first_row_id": None,
    }
    for status in ManifestEntryStatus:
        counts = [entry.file["record_count"] for entry in entries if entry.status == status]
        line |= {f"{status.name.lower()}_files_count": len(counts), f"{status.name.lower()}_rows_count": sum(counts)}
    return line


def _assign_row_ids(manifests, first):
    """Give each data manifest that lacks one its first row id. Return what the snapshot says of it."""
    following = first
    for manifest in manifests:
        if manifest["content"] == ManifestContent.DATA and manifest["first_row_id"] is None:
            manifest["first_row_id"] = following
            following += manifest["added_rows_count"] + manifest["existing_rows_count"]
    return {"first_row_id": first, "added_rows": following - first}


def _totals(live):
    data, positions, equalities = (
        [entry.file["record_count"] for entry in live if entry.content == content] for content in DataFileContent
    )
    sizes = (entry.file.get("content_size_in_bytes") or entry.file["file_size_in_bytes"] for entry in live)
    totals = {
        "total-data-files": len(data),
        "total-delete-files": len(positions) + len(equalities),
        "total-records": sum(data),
        "total-files-size": sum(sizes),
        "total-position-deletes": sum(positions),
        "total-equality-deletes": sum(equalities),
    }
    return {name: str(total) for name, total in totals.items()}
