"""Why a table cannot be read, or cannot be written safely. Each reason ends with the next step. No I/O."""

from collections.abc import Collection, Iterator, Mapping

import pyarrow as pa
from pyiceberg.catalog import MetastoreCatalog
from pyiceberg.manifest import FileFormat
from pyiceberg.schema import Schema, index_by_id
from pyiceberg.transforms import UnknownTransform, VoidTransform
from pyiceberg.types import GeographyType, GeometryType, StructType

from fill_assets.iceberg.entry_format import is_deletion_vector
from fill_assets.iceberg.file_index import FileIndex
from fill_assets.iceberg.table_view import LAST_UPDATED_NAME, ROW_ID_NAME, TableView
from fill_assets.iceberg.v3_types import holds_unknown, stored_type

REWRITE_ALL = "as Spark's rewrite_data_files does with the options rewrite-all and remove-dangling-deletes"
ANOTHER_ENGINE = "Use an engine that supports that"


def to_reading(view: TableView, files: FileIndex) -> Iterator[str]:
    if view.table.properties.get("encryption.key-id"):  # Its manifests are encrypted too, so this comes first.
        yield f"it is encrypted (encryption.key-id), and pyiceberg cannot decrypt it. {ANOTHER_ENGINE}"
    for field_id, field in index_by_id(view.schema).items():
        if isinstance(kind := field.field_type, GeometryType | GeographyType):
            name = view.schema.find_column_name(field_id)
            yield f"its column {name} has the type {kind}, which this tool cannot carry. {ANOTHER_ENGINE}"
    for manifest in (manifest for manifest in files.manifests if manifest.key_metadata):
        yield f"{manifest.manifest_path} is encrypted, and pyiceberg cannot decrypt it. {ANOTHER_ENGINE}"
    for file in (file for listing in files.listings for file in listing.unusual):
        if file.key_metadata:
            yield f"{file.file_path} is encrypted, and pyiceberg cannot decrypt it. {ANOTHER_ENGINE}"
        if file.file_format != FileFormat.PARQUET and not (is_deletion_vector(file) and view.is_v3):
            yield f"{file.file_path} is {file.file_format.name}, expected Parquet. Rewrite it as Parquet first"
        if (file.file_size_in_bytes or 0) <= 0:
            yield f"the size of {file.file_path} is unknown. Compact the table first"
    for field_ids in files.equality_ids:
        if not (field_ids and _comparable_fields(view.newest_schema_with(field_ids).as_struct()) >= field_ids):
            yield (
                f"it has equality deletes on the field ids {sorted(field_ids)}, which no schema of it has as "
                "primitive fields outside a list or a map. Compact the table first"
            )


def _comparable_fields(struct: StructType) -> set[int]:
    own = {field.field_id for field in struct.fields if field.field_type.is_primitive}
    inner = (field.field_type for field in struct.fields if isinstance(field.field_type, StructType))
    return own.union(*map(_comparable_fields, inner))


def to_writing(view: TableView, files: FileIndex, changed_columns: Collection[str]) -> Iterator[str]:
    yield from _of_the_format(view, changed_columns)
    yield from to_reading(view, files)
    if files.lists_a_file_twice:
        yield "its manifests list a file twice. Rebuild the table first"
    changed = {i: f.name for f in view.schema.fields if f.name in changed_columns for i in index_by_id(Schema(f))}
    yield from _of_the_partitions(view, files, changed)
    for field_id in sorted(changed.keys() & set[int]().union(*files.equality_ids)):
        yield (
            f"its equality deletes find rows by {changed[field_id]}, a fill column, so the writer of those deletes "
            "would no longer find a changed row. Leave that column out of the fill, or change it at that writer's "
            "source. For an undo, first compact the table until those deletes are gone"
        )


def _of_the_format(view: TableView, changed_columns: Collection[str]) -> Iterator[str]:
    if view.table.format_version < 2:
        yield (
            "it is Iceberg format v1, expected v2 or v3. Upgrade it, which rewrites no file and is permanent. "
            f"In Spark that is ALTER TABLE {view.name} SET TBLPROPERTIES ('format-version' = '2')"
        )
    if not view.is_v3:
        return
    if isinstance(catalog := view.table.catalog, MetastoreCatalog):
        yield (
            f"it is Iceberg format v3, which pyiceberg cannot commit through a {type(catalog).__name__}. "
            "Reach the table through a REST catalog"
        )
    if view.next_row_id is None:
        yield "its catalog states no next-row-id, so it does not support format v3. Upgrade the catalog"
    for name in sorted({*view.arrow_schema.names, *changed_columns} & {ROW_ID_NAME, LAST_UPDATED_NAME}):
        yield f"format v3 keeps the name {name} for row lineage. Give that column another name"
    for field in view.arrow_schema:
        if pa.types.is_nested(field.type) and holds_unknown(stored_type(field.type)):
            yield (
                f"its column {field.name} has a list, a map or a struct of nothing but the type unknown, which "
                "Parquet cannot store. Give that part a type, or drop the column"
            )


def _of_the_partitions(view: TableView, files: FileIndex, changed: Mapping[int, str]) -> Iterator[str]:
    """A dropped partition field counts for as long as a data file lies in its spec."""
    current = view.table.metadata.default_spec_id
    earlier = {manifest.partition_spec_id for manifest, listing in files.by_manifest() if listing.data} - {current}
    for spec_id in (current, *sorted(earlier)):
        for partition in view.specs[spec_id].fields:
            drop = f"drop the partition field {partition.name} and then " if spec_id == current else ""
            subject = "it is" if spec_id == current else "its older data files are still"
            way = f"{drop}rewrite every data file, {REWRITE_ALL}"
            if isinstance(partition.transform, UnknownTransform):
                yield f"{subject} partitioned by {partition.name}, whose transform pyiceberg does not know. First {way}"
            if partition.source_id in changed and not isinstance(partition.transform, VoidTransform):
                yield (
                    f"{subject} partitioned on {changed[partition.source_id]}, a fill column, and a fill moves no row "
                    "to another partition. Fill another column, or set this one with an engine's UPDATE. "
                    f"To fill it here, first {way}"
                )
