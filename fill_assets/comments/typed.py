"""Gives a read value the type of its column in the table."""

from collections.abc import Callable, Sequence
from typing import Any

import msgspec
import pyarrow as pa

from fill_assets.comments.record.columns import ATTACHMENTS, ATTRIBUTE_TYPES, DATE, DUPLICATES, ID
from fill_assets.comments.record.profile import Profile
from fill_assets.comments.record.scope import Scope
from fill_assets.comments.record.values import compact_json, fitting, to_instant
from fill_assets.engine.prepare.fill_file import FILE, HELD, POSITION
from resources.catalog.state import TableState
from resources.errors import Refused


def require_columns(state: TableState, profile: Profile, scope: Scope) -> None:
    types = {field.name: field.type for field in state.schema.as_arrow()}
    needed = [ID, DATE, *profile.columns, *filter(None, [scope.column])]
    if missing := [name for name in needed if name not in types]:
        raise Refused(
            f"{state.name} has no column {', '.join(missing)}. The ETL must add it first: a fill never changes "
            "the schema."
        )
    for name in needed:
        kind = types[name]
        if name in profile.attributes:
            fits = _converter(name, profile.attributes[name], kind) is not None
        else:
            fits = pa.types.is_large_string(kind) or (name == DUPLICATES and pa.types.is_integer(kind))
        if not fits:
            raise Refused(
                f"The column {name} of {state.name} is {state.schema.find_type(name)}, which cannot hold what the "
                "source states for it. Check the profile and the column's type."
            )


def fill_schema(table: pa.Schema, columns: Sequence[str]) -> pa.Schema:
    """New values have the type of their column in the table."""
    typed = [(name, pa.string() if pa.types.is_large_string(t := table.field(name).type) else t) for name in columns]
    held = [(HELD, pa.string())] if ATTACHMENTS in columns else []
    return pa.schema(
        [(ID, pa.string()), (DATE, pa.string()), (FILE, pa.string()), (POSITION, pa.int64()), *typed, *held]
    )


def as_column(values: pa.Array, name: str, profile: Profile, kind: pa.DataType) -> pa.Array:
    """Values in the column's type. One of the wrong JSON type becomes NULL: nothing is coerced."""
    if name not in profile.attributes:
        return values.cast(kind)
    convert = _converter(name, profile.attributes[name], kind)
    assert convert is not None

    def converted(text: str | None) -> object:
        try:
            return None if text is None else convert(text)
        except ValueError:
            return None

    return pa.array([converted(text) for text in values.to_pylist()], kind)


def _converter(name: str, attribute: str, kind: pa.DataType) -> Callable[[str], Any] | None:
    """A function from an attribute's JSON text to a cell, raising ValueError; None if the types can never fit."""
    stated = ATTRIBUTE_TYPES.get(attribute)

    def strictly(expected: Any) -> Callable[[str], Any]:
        return msgspec.json.Decoder(expected).decode

    text, integer = strictly(str), strictly(int)

    options: dict[type, Callable[[str], Any]] = {}
    if pa.types.is_string(kind) or pa.types.is_large_string(kind):
        arrays = strictly(list)
        options = {str: text, int: lambda json: str(integer(json))}
        if name.endswith("_json"):
            options = {list: lambda json: compact_json(arrays(json)), **options}
    elif pa.types.is_integer(kind):
        options = {int: lambda json: fitting(integer(json), kind.bit_width)}
    elif pa.types.is_boolean(kind):
        options = {bool: strictly(bool)}
    elif pa.types.is_float64(kind):
        options = dict.fromkeys((float, int), strictly(float))
    elif pa.types.is_timestamp(kind):
        options = {str: lambda json: to_instant(text(json))}
    return options.get(stated) if stated else next(iter(options.values()), None)
