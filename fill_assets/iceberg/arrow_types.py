"""The Arrow types that a source's values may have, at any depth. No other is taken for its storage. No I/O."""

import pyarrow as pa

from fill_assets.iceberg.projection import is_list

EXTENSION_NAME = b"ARROW:extension:name"
"""Where Arrow leaves the name of an extension type that no imported library has registered."""

_TAKEN_AS_THEY_ARE = (
    pa.types.is_null,
    pa.types.is_boolean,
    pa.types.is_integer,
    pa.types.is_floating,
    pa.types.is_decimal,
    pa.types.is_temporal,
    pa.types.is_string,
    pa.types.is_large_string,
    pa.types.is_binary,
    pa.types.is_large_binary,
    pa.types.is_fixed_size_binary,
)


class UnknownType(TypeError):
    def __init__(self, name: object) -> None:
        super().__init__(f"the type {name} is not supported")


def known_type(kind: pa.DataType) -> pa.DataType:
    """The ordinary type that holds the same values. Raise UnknownType if there is none."""
    if isinstance(kind, pa.UuidType) or any(is_kind(kind) for is_kind in _TAKEN_AS_THEY_ARE):
        return kind
    if pa.types.is_string_view(kind) or isinstance(kind, pa.JsonType):
        return pa.large_string()
    if pa.types.is_binary_view(kind):
        return pa.large_binary()
    if isinstance(kind, pa.Bool8Type):
        return pa.bool_()
    if isinstance(kind, pa.FixedShapeTensorType):
        return _tensor_as_lists(kind)
    if pa.types.is_dictionary(kind):
        return pa.dictionary(kind.index_type, known_type(kind.value_type), kind.ordered)
    if pa.types.is_struct(kind):
        return pa.struct(map(known_field, kind))
    if pa.types.is_map(kind):
        return pa.map_(known_field(kind.key_field), known_field(kind.item_field), kind.keys_sorted)
    if is_list(kind):
        element = known_field(kind.value_field)
        return kind if element.type == kind.value_type else pa.large_list(element)
    raise UnknownType(getattr(kind, "extension_name", kind))


def known_field(field: pa.Field) -> pa.Field:
    if name := (field.metadata or {}).get(EXTENSION_NAME):
        raise UnknownType(name.decode())
    return field.with_type(known_type(field.type))


def known_values(values: pa.Array) -> pa.Array:
    """The same values, with their `known_type`."""
    kind = known_type(values.type)
    if kind == values.type:
        return values
    if isinstance(values.type, pa.FixedShapeTensorType):
        return _tensors_as_lists(values).cast(kind)
    try:
        return values.cast(kind)
    except pa.ArrowNotImplementedError:
        raise UnknownType(values.type) from None


def _tensor_as_lists(tensor: pa.FixedShapeTensorType) -> pa.DataType:
    if tensor.permutation and tensor.permutation != sorted(tensor.permutation):
        raise UnknownType("tensor with permuted dimensions")
    kind = known_type(tensor.value_type)
    for _ in tensor.shape:
        kind = pa.large_list(kind)
    return kind


def _tensors_as_lists(tensors: pa.Array) -> pa.Array:
    flat = tensors.storage
    size = flat.type.list_size
    members = flat.values.slice(flat.offset * size, len(flat) * size)
    for length in reversed(tensors.type.shape[1:]):
        members = pa.FixedSizeListArray.from_arrays(members, length)
    return pa.FixedSizeListArray.from_arrays(members, tensors.type.shape[0], mask=flat.is_null())
