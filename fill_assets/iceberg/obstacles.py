"""Why a table cannot be read, or cannot safely be written. Each reason ends with the next step."""

from collections.abc import Collection

from pyiceberg.manifest import FileFormat
from pyiceberg.schema import Schema, index_by_id
from pyiceberg.table import Table
from pyiceberg.transforms import VoidTransform

from fill_assets.iceberg.delete_index import is_deletion_vector, why_unsupported
from fill_assets.iceberg.file_index import FileIndex


def to_reading(table: Table, files: FileIndex) -> str | None:
    for file in (file for listing in files.listings for file in listing.unusual):
        if reason := why_unsupported(file):
            return reason
        is_vector = is_deletion_vector(file) and table.format_version > 2
        if file.file_format != FileFormat.PARQUET and not is_vector:
            return f"{file.file_path} is {file.file_format.name}, expected Parquet. Rewrite it as Parquet first"
        if (file.file_size_in_bytes or 0) <= 0:
            return f"the size of {file.file_path} is unknown. Compact the table first"
    return None


def to_writing(table: Table, files: FileIndex, schema: Schema, changed_columns: Collection[str]) -> str | None:
    if table.format_version != 2:
        return f"it is Iceberg format v{table.format_version}, expected v2. Use a v2 table"
    if reason := to_reading(table, files):
        return reason
    if files.lists_a_file_twice:
        return "its manifests list a file twice. Rebuild the table first"
    specs = table.specs()
    changed = {i: f.name for f in schema.fields if f.name in changed_columns for i in index_by_id(Schema(f))}
    used = {manifest.partition_spec_id for manifest, listing in files.by_manifest() if listing.entries}
    for spec_id in {table.metadata.default_spec_id, *used}:
        for partition in specs[spec_id].fields:
            if partition.source_id in changed and not isinstance(partition.transform, VoidTransform):
                column = changed[partition.source_id]
                return f"it is partitioned on {column}, a fill column. Leave that column out of the fill"
    return None
