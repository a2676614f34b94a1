"""A table in one schema, with its storage: all that is needed to read one of its files, whichever snapshot has it."""

from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass
from functools import cached_property, reduce

import pyarrow as pa
from pyiceberg.partitioning import PartitionSpec
from pyiceberg.schema import Schema, index_by_id
from pyiceberg.table import Table
from pyiceberg.table.metadata import TableMetadataV3
from pyiceberg.table.name_mapping import MappedField

from fill_assets.iceberg.store import Store

FieldPaths = tuple[tuple[str, ...], ...]

ROW_ID_NAME, LAST_UPDATED_NAME = "_row_id", "_last_updated_sequence_number"
"""The columns that a data file of format v3 has beside the table's own."""


@dataclass(frozen=True)
class TableView:
    """Rows are read in the table's current schema, unless another is given."""

    table: Table
    store: Store
    _: KW_ONLY
    schema_id: int | None = None
    planned: Schema | None = None
    """A schema that the table does not have yet."""
    shown_fields: FieldPaths = ()
    """Fields of structs that can be read as columns of their own, by their names with dots."""

    @property
    def name(self) -> str:
        return ".".join(self.table.name())

    @property
    def uuid(self) -> str:
        return str(self.table.metadata.table_uuid)

    @property
    def is_v3(self) -> bool:
        """Whether the table's format has row lineage and deletion vectors."""
        return self.table.format_version >= 3

    @property
    def next_row_id(self) -> int | None:
        metadata = self.table.metadata
        return metadata.next_row_id if isinstance(metadata, TableMetadataV3) else None

    @cached_property
    def schema(self) -> Schema:
        if self.planned is not None:
            return self.planned
        return self.table.schemas().get(self.schema_id, self.table.schema())  # type: ignore[arg-type]

    @cached_property
    def arrow_schema(self) -> pa.Schema:
        """Each field, nested ones too, carries its id."""
        schema = self.schema.as_arrow()
        for path in self.shown_fields:
            inner = reduce(lambda outer, name: outer.type.field(name), path[1:], schema.field(path[0]))
            schema = schema.append(inner.with_name(".".join(path)))
        return schema

    @cached_property
    def name_mapping(self) -> list[MappedField] | None:
        mapping = self.table.name_mapping()
        return mapping.root if mapping else None

    @cached_property
    def specs(self) -> dict[int, PartitionSpec]:
        return self.table.specs()

    @cached_property
    def defaults(self) -> dict[int | None, object]:
        """By field id, nested ones too, what the rows hold that were written before the field was added."""
        fields = index_by_id(self.schema).items()
        return {key: column.initial_default for key, column in fields if column.initial_default is not None}

    def schema_for_spec(self, spec_id: int) -> Schema:
        return self.newest_schema_with(partition.source_id for partition in self.specs[spec_id].fields)

    def newest_schema_with(self, field_ids: Iterable[int]) -> Schema:
        """The newest schema that has all these fields, of which one may have been dropped. Failing that, our own."""
        wanted = set(field_ids)
        older = sorted(self.table.schemas().values(), key=lambda schema: -schema.schema_id)
        schemas = (self.schema, self.table.schema(), *older)
        return next((schema for schema in schemas if wanted <= index_by_id(schema).keys()), self.schema)
