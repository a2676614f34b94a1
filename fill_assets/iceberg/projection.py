"""Turns what a file stores into what the table's schema says, by field id, keeping every NULL where it is. No I/O.

pyiceberg's own projection is not used: it reads a NULL list of structs as an empty one.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING
from uuid import UUID

import pyarrow as pa

if TYPE_CHECKING:
    from pyiceberg.table.name_mapping import MappedField

FIELD_ID = b"PARQUET:field_id"


def field_id(field: pa.Field) -> int | None:
    raw = (field.metadata or {}).get(FIELD_ID)
    return None if raw is None or int(raw) < 0 else int(raw)


def by_id(fields: Iterable[pa.Field]) -> dict[int | None, int]:
    """The index of each field that has an id."""
    return {field_id(field): index for index, field in enumerate(fields) if field_id(field) is not None}


def is_list(kind: pa.DataType) -> bool:
    return bool(pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind))


def children(kind: pa.DataType) -> list[pa.Field]:
    if pa.types.is_map(kind):
        return [kind.key_field, kind.item_field]
    return [kind.value_field] if is_list(kind) else list(kind) if pa.types.is_struct(kind) else []


def every_id(field: pa.Field) -> list[int | None]:
    """The ids of a field and of all the fields inside it, depth first."""
    return [field_id(field), *(inner for child in children(field.type) for inner in every_id(child))]


def with_ids(stored: pa.Schema, mapping: Sequence["MappedField"] | None) -> pa.Schema:
    """A file's schema, with ids from the table's name mapping if it has none of its own."""
    if by_id(stored):
        return stored
    if mapping is None:
        raise ValueError("it has no field ids, and the table has no name mapping")
    return pa.schema(_mapped(field, field.name, mapping) for field in stored)


def _mapped(field: pa.Field, name: str, mapping: Sequence["MappedField"]) -> pa.Field:
    found = next((entry for entry in mapping if name in entry.names and entry.field_id is not None), None)
    if found is None:
        return field
    kind = field.type
    if pa.types.is_map(kind):
        kind = pa.map_(_mapped(kind.key_field, "key", found.fields), _mapped(kind.item_field, "value", found.fields))
    elif is_list(kind):
        kind = pa.large_list(_mapped(kind.value_field, "element", found.fields))
    elif pa.types.is_struct(kind):
        kind = pa.struct(_mapped(child, child.name, found.fields) for child in kind)
    return field.with_type(kind).with_metadata({FIELD_ID: str(found.field_id)})


def conform(
    values: pa.Array, stored: pa.DataType, wanted: pa.DataType, absent: Mapping[int | None, object] = {}
) -> pa.Array:
    """`values`, whose fields have the ids in `stored`, as the type `wanted`. Raise ValueError if any is lost.

    A field that `stored` lacks has its value in `absent`, or else is NULL.
    """
    if pa.types.is_null(values.type):
        return pa.nulls(len(values), wanted)
    if pa.types.is_dictionary(values.type):
        return conform(values.dictionary, stored, wanted, absent).take(values.indices)
    if pa.types.is_nested(wanted) != pa.types.is_nested(values.type):
        raise ValueError(f"a column is stored as {values.type}, expected {wanted}")
    if not pa.types.is_nested(wanted):
        return _primitive(values, wanted)
    mask = values.is_null() if values.null_count else None
    if pa.types.is_struct(wanted):
        places = by_id(stored)
        fields = [
            constant(absent.get(field_id(field)), field.type, len(values))
            if (index := places.get(field_id(field))) is None
            else conform(values.field(index), stored.field(index).type, field.type, absent)
            for field in wanted
        ]
        return pa.StructArray.from_arrays(fields, fields=list(wanted), mask=mask)
    offsets, members = parts(values)
    sides = zip(members, children(stored), children(wanted), strict=True)
    inner = [conform(member, was.type, now.type, absent) for member, was, now in sides]
    return assemble(wanted, offsets, inner, mask)


def constant(value: object, kind: pa.DataType, rows: int) -> pa.Array:
    if value is None:
        return pa.nulls(rows, kind)
    if isinstance(kind, pa.UuidType):
        content = value.bytes if isinstance(value, UUID) else value
        return pa.ExtensionArray.from_storage(kind, constant(content, kind.storage_type, rows))
    return pa.repeat(pa.scalar(value, kind), rows)


def parts(values: pa.Array) -> tuple[pa.Array, list[pa.Array]]:
    """Of a list or map: its offsets from 0, and its elements, or its keys and its values."""
    if pa.types.is_fixed_size_list(values.type):
        values = values.cast(pa.large_list(values.type.value_field))
    offsets = values.offsets.to_numpy()
    members = values.values[offsets[0] : offsets[-1]]
    inner = [members.field(0), members.field(1)] if pa.types.is_map(values.type) else [members]
    return pa.array(offsets - offsets[0], pa.int64()), inner


def assemble(kind: pa.DataType, offsets: pa.Array, inner: list[pa.Array], nulls: pa.Array | None) -> pa.Array:
    """The list or map that `parts` would take apart."""
    if pa.types.is_map(kind):
        return pa.MapArray.from_arrays(offsets.cast(pa.int32()), *inner, type=kind, mask=nulls)
    return pa.LargeListArray.from_arrays(offsets, *inner, type=kind, mask=nulls)


def plain(values: pa.Array) -> pa.Array:
    """A UUID as its 16 bytes, since few of Arrow's functions take an extension type."""
    return values.storage if isinstance(values, pa.ExtensionArray) else values


def _primitive(values: pa.Array, wanted: pa.DataType) -> pa.Array:
    if values.type == wanted:
        return values
    if isinstance(wanted, pa.BaseExtensionType):
        return pa.ExtensionArray.from_storage(wanted, plain(values).cast(wanted.storage_type))
    return plain(values).cast(wanted)
