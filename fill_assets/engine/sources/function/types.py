"""The type of a column that a function adds: as it is declared, or as its first results suggest. No I/O."""

import inspect
import types
import typing
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from datetime import date
from uuid import UUID

import pyarrow as pa

from fill_assets.engine.sources.function.settings import AnyFunction, Settings
from fill_assets.iceberg.projection import is_list

_OF_PYTHON = {
    str: pa.string(),
    int: pa.int64(),
    float: pa.float64(),
    bool: pa.bool_(),
    bytes: pa.binary(),
    date: pa.date32(),
    UUID: pa.uuid(),
}
_MOST_DIGITS = 38


def declared_type(declared: object) -> pa.DataType | None:
    """None where it does not settle the type, as `datetime` leaves the zone open."""
    if isinstance(declared, pa.DataType):
        return declared
    origin = typing.get_origin(declared)
    inner = [declared_type(part) for part in typing.get_args(declared) if part is not type(None)]
    if any(kind is None for kind in inner):
        return None
    if origin in (typing.Union, types.UnionType) and len(inner) == 1:
        return inner[0]
    if origin in (list, Sequence) and len(inner) == 1:
        return pa.list_(inner[0])
    if origin in (dict, Mapping) and len(inner) == 2:
        return pa.map_(*inner)
    return _OF_PYTHON.get(declared) if isinstance(declared, type) else None


def declared_by(called: AnyFunction, settings: Settings) -> pa.DataType | None:
    """From `returns`, or else from the annotation, which for a batch is that of a list of results."""
    if settings.returns is not None:
        return declared_type(settings.returns)
    kind = None
    with suppress(Exception):  # An annotation may name what only a type checker imports.
        kind = declared_type(inspect.signature(called, eval_str=True).return_annotation)
    if settings.batch and kind is not None:
        return kind.value_type if is_list(kind) else None
    return kind


def common_type(kinds: Iterable[pa.DataType]) -> pa.DataType | None:
    """A type for values of all these types, or None if they are of different families, as text and numbers are."""
    schemas = [pa.schema({"result": kind}) for kind in (pa.null(), *kinds)]
    try:
        [kind] = pa.unify_schemas(schemas, promote_options="permissive").types
    except pa.ArrowException:
        return None
    if pa.types.is_decimal128(kind):
        return pa.decimal128(_MOST_DIGITS, kind.scale)
    return None if pa.types.is_null(kind) else kind
