"""The columns to fill, held against the table: whole columns, fields of structs, and those that are yet to be added."""

from collections.abc import Callable, Mapping, Sequence

import pyarrow as pa
from pyiceberg import types as iceberg

from fill_assets.advice import Advice, Option
from fill_assets.errors import Refused
from fill_assets.iceberg.new_columns import FieldPath, column_type, is_mapped, with_columns
from fill_assets.iceberg.table_state import TableState
from fill_assets.iceberg.v3_types import holds_nanoseconds, holds_unknown
from fill_assets.names import matching_name, nearest, require_unambiguous
from fill_assets.request import Request
from fill_assets.state.spec import EXISTING, FILE, MOST_COLUMNS, POSITION, FillSpec, identity_of, where_of


def locate(state: TableState, name: str) -> tuple[FieldPath, bool]:
    """The way to a column or a field, in the table's spelling, and whether it is there yet.

    A name with a dot is a column of its own, unless the part before the dot is a struct.
    """
    path: list[str] = []
    fields = state.schema.fields
    while True:
        own = {field.name: field.field_type for field in fields}
        require_unambiguous(name, own)
        if match := matching_name(name, own):
            return (*path, match), True
        first, dot, rest = name.partition(".")
        require_unambiguous(first, own)
        struct = matching_name(first, own) if dot else None
        if struct is None or not isinstance(kind := own[struct], iceberg.StructType):
            return (*path, name.strip()), False
        path.append(struct)
        name, fields = rest, kind.fields


def fill_name(state: TableState, name: str) -> str:
    return ".".join(locate(state, name)[0])


def resolve(
    state: TableState,
    request: Request,
    columns: Sequence[str],
    types: Mapping[str, Callable[[], pa.DataType]],
    of_headers: bool = False,
) -> FillSpec:
    """The request in the table's own names, to fill `columns`. `types` tells the type of any that is to be added."""
    key, version = identity_of(state, request)
    located = {name: locate(state, name) for name in columns}
    paths = {".".join(path): path for path, _ in located.values()}
    missing = {name: path for name, (path, present) in located.items() if not present}
    for name in missing:
        if not request.add_columns or name not in types or not missing[name][-1]:
            raise _no_such_column(state, name, name in types, of_headers)
        if is_mapped(state, missing[name]):
            raise Refused(
                f"{state.name} once had a column {name}, whose old values a new one of that name would show, through "
                "the table's name mapping. Choose another name."
            )
    filled, overwrite = tuple(paths), tuple(dict.fromkeys(fill_name(state, name) for name in request.overwrite))
    _require_fillable(paths, (*key, *version), overwrite)
    state.require_writable({path[0] for path in paths.values()})
    _require_no_key_of_a_stream(state, paths)
    _require_types_that_can_be_filled(state, paths)
    where = where_of(state, request)
    added = {path: _type_of(name, types[name]()) for name, path in missing.items()}
    return FillSpec(
        key,
        version,
        filled,
        overwrite,
        where,
        request.scope.filter,
        fields=tuple(path for path in paths.values() if len(path) > 1),
        added=tuple(added),
        planned_schema=with_columns(state.table, added).model_dump_json() if added else None,
    )


def _require_fillable(paths: Mapping[str, FieldPath], identity: Sequence[str], overwrite: Sequence[str]) -> None:
    if not 0 < len(paths) <= MOST_COLUMNS:
        raise Refused(
            f"There are {len(paths)} columns to fill, expected 1 to {MOST_COLUMNS}.",
            Advice("Name them with {}.", Option("columns")),
        )
    if both := [name for name in paths if name in identity]:
        raise Refused(f"{both[0]} identifies the rows, so it cannot be filled. Leave it out of the fill or of the key.")
    if idle := [name for name in overwrite if name not in paths]:
        raise Refused(
            Advice("{} names {}, which is not being filled ({} are).", Option("overwrite"), idle[0], ", ".join(paths)),
            "Correct it.",
        )
    if taken := [name for name in (*identity, *paths) if name in (FILE, POSITION) or name.startswith(EXISTING)]:
        raise Refused(f"The name {taken[0]} is one that fill.parquet needs for itself. Rename that column first.")
    for name, path in paths.items():
        if outer := [other for other, start in paths.items() if len(start) < len(path) and path[: len(start)] == start]:
            raise Refused(f"{name} is a part of {outer[0]}, and both are to be filled. Choose one of them.")


def _require_no_key_of_a_stream(state: TableState, paths: Mapping[str, FieldPath]) -> None:
    identifiers = sorted(paths.keys() & state.schema.identifier_field_names())
    if identifiers and state.has_had_upserts:
        raise Refused(
            f"{identifiers[0]} is an identifier field of {state.name}, into which a stream has upserted, so the stream "
            "would no longer find a filled row.",
            "Change it at the stream's source. If the stream is gone, expire the snapshots that have its deletes.",
        )


def _require_types_that_can_be_filled(state: TableState, paths: Mapping[str, FieldPath]) -> None:
    """A struct is written as a whole, so all its fields count."""
    roots = {path[0] for path in paths.values()}
    for column in (column for column in state.arrow_schema if column.name in roots):
        if holds_unknown(column.type):
            raise Refused(f"{column.name} holds the type unknown, which is always NULL. Give it a type first.")
        if holds_nanoseconds(column.type):
            raise Refused(
                f"{column.name} holds timestamps in nanoseconds, which a fill carries but does not write. "
                "Fill a column of microseconds, or set this one with an engine's UPDATE."
            )


def _no_such_column(state: TableState, name: str, can_be_added: bool, is_header: bool) -> Refused:
    """A misspelling is the likeliest cause, so adding the column is offered last."""
    own = state.schema.column_names
    first = (
        Advice("Correct that header in the source, or choose the columns with {}.", Option("columns"))
        if is_header
        else "Correct that name."
    )
    last = Advice("If it is a new column, give {}.", Option("add-columns", True)) if can_be_added else ""
    return Refused(f"{state.name} has no column {name}. {nearest(name, own)}", first, last)


def _type_of(name: str, kind: pa.DataType) -> iceberg.IcebergType:
    try:
        return column_type(kind)
    except TypeError as error:
        raise Refused(
            f"The column {name} cannot be added: {error}. Give the values a type, as in CAST(... AS VARCHAR), "
            "or add the column yourself."
        ) from None
