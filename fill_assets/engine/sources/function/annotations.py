"""What a function's annotation, or its `returns`, tells of the type and the fields of its results."""

import dataclasses
import inspect
import types
import typing
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import date
from typing import Any
from uuid import UUID

import pyarrow as pa
from pydantic import BaseModel

from fill_assets.engine.sources.function.outputs import Outputs
from fill_assets.engine.sources.function.settings import AnyFunction, settings_of
from fill_assets.errors import Refused, UsageError
from fill_assets.iceberg.projection import is_list
from fill_assets.names import matching_name

_OF_PYTHON = {
    str: pa.string(),
    int: pa.int64(),
    float: pa.float64(),
    bool: pa.bool_(),
    bytes: pa.binary(),
    date: pa.date32(),
    UUID: pa.uuid(),
}


def type_for_one(name: str, called: AnyFunction, existing: pa.DataType | None) -> pa.DataType | None:
    """Read the type of the results for one column. Refuse fields for which an existing column has no place."""
    declared = _declared_by(called)
    fields = _fields_of(declared)
    if fields and existing is not None and not (pa.types.is_map(existing) or is_list(existing)):
        places = existing.names if pa.types.is_struct(existing) else []
        if extra := [field for field in fields if not matching_name(field, places)]:
            raise Refused(
                f"{name} returns the fields {', '.join(fields)}, but its column has no field {extra[0]}.",
                "Correct the result, or name a column for each field.",
            )
    kind = _type_of(declared)
    _require_understood(name, called, [kind])
    return kind


def types_for_several(outputs: Outputs, called: AnyFunction) -> dict[str, pa.DataType | None]:
    """Read the type of the results for each column. Refuse fields other than the columns."""
    declared = _declared_by(called)
    origin, arguments = typing.get_origin(declared), typing.get_args(declared)
    if (fields := _fields_of(declared)) is not None:
        parts = outputs.by_name(list(fields), list(fields.values()))
    elif origin is tuple and ... not in arguments:
        parts = outputs.by_position(arguments)
    elif origin is tuple:
        parts = dict.fromkeys(outputs.names, arguments[0])
    elif origin in (dict, Mapping):
        parts = dict.fromkeys(outputs.names, arguments[-1] if arguments else None)
    elif (kind := _type_of(declared)) is not None:
        raise outputs.mismatch(f"one value of the type {kind}")
    else:
        parts = dict.fromkeys(outputs.names)
    kinds = {column: _type_of(part) for column, part in parts.items()}
    _require_understood(outputs.function, called, list(kinds.values()))
    return kinds


def _require_understood(name: str, called: AnyFunction, kinds: list[pa.DataType | None]) -> None:
    returns = settings_of(called).returns
    if returns is not None and any(kind is None for kind in kinds):
        raise UsageError(f"{name} has returns={returns!r}. Give a pyarrow type, or one like list[float].")


def _declared_by(called: AnyFunction) -> Any:
    """Read `returns`, or else the annotation, which for a batch is that of a list of results or a tuple of lists."""
    settings = settings_of(called)
    if settings.returns is not None:
        return _bare(settings.returns)
    declared = None
    with suppress(Exception):  # An annotation may name what only a type checker imports.
        declared = _bare(inspect.signature(called, eval_str=True).return_annotation)
    if not settings.batch:
        return declared
    if typing.get_origin(declared) is tuple and ... not in (columns := typing.get_args(declared)):
        return types.GenericAlias(tuple, tuple(map(_member_of, columns)))
    return _member_of(declared)


def _bare(declared: Any) -> Any:
    """Strip `Annotated` and `| None`."""
    origin = typing.get_origin(declared)
    inner = [part for part in typing.get_args(declared) if part is not type(None)]
    is_wrapped = origin is typing.Annotated or (origin in (typing.Union, types.UnionType) and len(inner) == 1)
    return _bare(inner[0]) if is_wrapped else declared


def _member_of(declared: Any) -> Any:
    if isinstance(declared, pa.DataType):
        return declared.value_type if is_list(declared) else None
    members = typing.get_args(declared)
    return _bare(members[0]) if typing.get_origin(declared) in (list, Sequence) and len(members) == 1 else None


def _fields_of(declared: Any) -> dict[str, Any] | None:
    """List the fields of a struct type or a class of records, each with its annotation if that can be read."""
    if isinstance(declared, pa.StructType):
        return {field.name: field.type for field in declared}
    if not isinstance(declared, type):
        return None
    if issubclass(declared, BaseModel):
        return {name: field.annotation for name, field in declared.model_fields.items()}
    if dataclasses.is_dataclass(declared):
        names = [field.name for field in dataclasses.fields(declared)]
    elif issubclass(declared, tuple) and hasattr(declared, "_fields"):
        names = list(declared._fields)
    elif typing.is_typeddict(declared):
        names = list(declared.__annotations__)
    else:
        return None
    hints = {}
    with suppress(Exception):
        hints = typing.get_type_hints(declared)
    return {name: hints.get(name) for name in names}


def _type_of(declared: Any, within: tuple[Any, ...] = ()) -> pa.DataType | None:
    """Translate a Python type, or return None where it is ambiguous, as `datetime` is about the zone."""
    declared = _bare(declared)
    if isinstance(declared, pa.DataType):
        return declared
    if declared in within:  # No column's type contains itself.
        return None
    fields, origin = _fields_of(declared), typing.get_origin(declared)
    inner = [_type_of(part, (*within, declared)) for part in (fields.values() if fields else typing.get_args(declared))]
    if any(kind is None for kind in inner):
        return None
    if fields:
        return pa.struct(zip(fields, inner, strict=True))
    if origin in (list, Sequence) and len(inner) == 1:
        return pa.list_(inner[0])
    if origin in (dict, Mapping) and len(inner) == 2:
        return pa.map_(*inner)
    return _OF_PYTHON.get(declared) if isinstance(declared, type) else None
