"""A data file as DuckDB reads it: SQL for each column, in a form that can be compared whichever way it is stored.

This is the second reader, which judges what pyarrow decoded and wrote. So it works out for itself which stored field
is which of the table's, and what a field that the file lacks holds.
"""

import json
import os
import shutil
import tempfile
import weakref
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field, replace
from decimal import Decimal
from pathlib import Path
from typing import Any
from uuid import UUID

from duckdb import DuckDBPyConnection
from pyiceberg import types
from pyiceberg.manifest import DataFile
from pyiceberg.schema import index_by_id
from pyiceberg.transforms import IdentityTransform

from fill_assets import duck
from fill_assets.iceberg.ordered import NANOSECONDS
from fill_assets.iceberg.range_cache import RangeCache, local_disk
from fill_assets.iceberg.table_state import TableState
from fill_assets.parquet.footer import ending_without_zones

_PRIMITIVES: dict[type, str] = {
    types.BooleanType: "{}::BOOLEAN",
    types.IntegerType: "{}::BIGINT",
    types.LongType: "{}::BIGINT",
    types.FloatType: "{}::FLOAT::DOUBLE::VARCHAR",
    types.DoubleType: "{}::DOUBLE::VARCHAR",
    types.DateType: "({}::DATE - DATE '1970-01-01')::BIGINT",
    types.TimeType: "epoch_us({}::TIME)",
    types.TimestampType: "epoch_us({})",
    types.TimestamptzType: "epoch_us({})",
    types.TimestampNanoType: "epoch_ns({})",
    types.TimestamptzNanoType: "epoch_ns({})",
    types.UUIDType: "{}::UUID",
}
"""Floats are compared as text, which tells -0.0 from 0.0."""
_TIMES = (types.DateType, types.TimeType, types.TimestampType, types.TimestamptzType, *NANOSECONDS)


@dataclass(frozen=True)
class StoredColumn:
    """A field of a file. `inner` has a struct's fields, a list's element, or a map's key and value."""

    name: str
    field_id: int | None
    duckdb_type: str | None = None
    inner: list["StoredColumn"] = field(default_factory=list)
    is_struct: bool = False


@dataclass(frozen=True)
class Scan:
    sql: str
    """Selects each row's position as `pos`. The column of field id n is `c<n>`, in which a nested value is text, and
    `v<n>`, in which a struct has its field of id m as `f<m>`."""
    parameters: dict[str, object]
    stored_ids: frozenset[int | None]
    """Of the fields that the file has, nested ones too."""


def scan(db: DuckDBPyConnection, state: TableState, file: DataFile, local: Path) -> Scan:
    if any(isinstance(column.field_type, types.TimestamptzNanoType) for column in index_by_id(state.schema).values()):
        local = _without_zones(db, local)
    columns = stored_columns(db, local)
    if all(column.field_id is None for column in columns):
        if (mapping := state.table.properties.get("schema.name-mapping.default")) is None:
            raise ValueError(f"{file.file_path} has no field ids, and the table has no name mapping")
        columns = [_mapped(column, column.name, json.loads(mapping)) for column in columns]
    speller, cells = _Speller(_constants(state, file)), []
    for column in state.schema.fields:
        value = speller.member(column, columns, [f"s{place}" for place in range(len(columns))], 0)
        cells += [f"{_flat(value, column)} AS c{column.field_id}", f"{value} AS v{column.field_id}"]
    return Scan(
        f"SELECT n - 1 AS pos, {', '.join(cells)} FROM {by_place('$file', len(columns), numbered=True)}",
        {"file": duck.literally([local]), **speller.parameters},
        frozenset(_ids(columns)),
    )


def _without_zones(db: DuckDBPyConnection, local: Path) -> Path:
    """A copy of the file, which lasts as long as `db`. DuckDB keeps nanoseconds only where they have no time zone."""
    with local_disk(), local.open("rb") as original, tempfile.NamedTemporaryFile(delete=False) as copy:
        weakref.finalize(db, os.unlink, copy.name)
        shutil.copyfileobj(original, copy)
        copy.write(ending_without_zones(original))
    return Path(copy.name)


def by_place(parameter: str, columns: int, numbered: bool = False) -> str:
    """SQL for a file whose columns are `s0`, `s1` and so on, and whose rows may be numbered from 1 in `n`.

    A file's own names may clash with DuckDB's, or differ only in case.
    """
    names = ", ".join(f"s{place}" for place in range(columns))
    return duck.parquet(parameter) + (f" WITH ORDINALITY stored({names}, n)" if numbered else f" stored({names})")


def comparable(cell: str, column: types.NestedField) -> str:
    """SQL for a cell that is stored just as the table declares its column."""
    return _flat(_Speller({}).value(cell, _as_declared(column), column.field_type, 0), column)


def hashed(cell: str, column: types.NestedField) -> str:
    """SQL for the hash of a comparable cell. That of a small number is sound as it is."""
    if isinstance(column.field_type, (types.BooleanType, types.IntegerType, types.LongType, *_TIMES)):
        return f"hash({cell})"
    is_blob = isinstance(column.field_type, (types.StringType, types.BinaryType, types.FixedType))
    return duck.hashed(cell, "BLOB" if is_blob else "VARCHAR")


def as_key(cell: str, column: types.NestedField) -> str:
    """SQL for a comparable primitive cell that has one type in every file, NULL or not. Every NaN is the same."""
    if isinstance(column.field_type, (types.BooleanType, types.IntegerType, types.LongType, *_TIMES)):
        return f"({cell})::BIGINT"
    if isinstance(column.field_type, (types.StringType, types.BinaryType, types.FixedType)):
        return f"({cell})::BLOB"
    return f"replace(({cell})::VARCHAR, '-nan', 'nan')"


def primitives(fields: Iterable[types.NestedField], prefix: str = "v") -> Iterator[tuple[types.NestedField, str]]:
    """The fields outside any list or map, each with its SQL over a `Scan`."""
    for column in fields:
        cell = f"{prefix}{column.field_id}"
        if isinstance(column.field_type, types.StructType):
            yield from primitives(column.field_type.fields, f"{cell}.f")
        elif column.field_type.is_primitive:
            yield column, cell


def fetch_columns(db: DuckDBPyConnection, cache: RangeCache, ids: Collection[int]) -> None:
    """Fetch the footer, and the chunks of these columns, or of all if the file has no field ids."""
    cache.fetch_footer()
    cache.fetch(_spans(db, cache.path, ids))


def _spans(db: DuckDBPyConnection, local: Path, ids: Collection[int]) -> Iterator[range]:
    names = tuple(f"{column.name}, " for column in stored_columns(db, local) if column.field_id in (None, *ids))
    chunks = db.execute(
        """SELECT path_in_schema, least(nullif(dictionary_page_offset, 0), data_page_offset), total_compressed_size
           FROM parquet_metadata(?)""",
        [duck.literally([local])],
    ).fetchall()
    yield from (range(start, start + size) for path, start, size in chunks if f"{path}, ".startswith(names))


def _ids(columns: list[StoredColumn]) -> Iterator[int | None]:
    for column in columns:
        yield column.field_id
        yield from _ids(column.inner)


def stored_columns(db: DuckDBPyConnection, local: Path) -> list[StoredColumn]:
    elements = db.execute(
        """SELECT name, field_id, duckdb_type, repetition_type, converted_type, num_children
           FROM parquet_schema(?) ORDER BY column_id""",
        [duck.literally([local])],
    ).fetchall()
    return [_field(column) for column in _Element.take(iter(elements)).children]


@dataclass(frozen=True)
class _Element:
    """A node of Parquet's own schema, in which a list or a map takes up to three levels."""

    plain: StoredColumn
    repeated: bool
    annotation: str | None
    children: list["_Element"]

    @classmethod
    def take(cls, elements: Iterator[tuple[Any, ...]]) -> "_Element":
        name, key, duckdb_type, repetition, annotation, count = next(elements)
        plain = StoredColumn(name, None if key is None or key < 0 else key, duckdb_type)
        return cls(plain, repetition == "REPEATED", annotation, [cls.take(elements) for _ in range(count or 0)])


def _field(element: _Element) -> StoredColumn:
    """By Parquet's rules for lists and maps, those for the older layouts included."""
    if element.repeated:
        return replace(element.plain, duckdb_type=None, inner=[_field(replace(element, repeated=False))])
    if element.annotation not in ("LIST", "MAP", "MAP_KEY_VALUE"):
        return replace(element.plain, inner=list(map(_field, element.children)), is_struct=bool(element.children))
    middle = element.children[0]
    is_wrapper = element.annotation != "LIST" or (
        len(middle.children) == 1
        and (middle.children[0].repeated or middle.plain.name not in ("array", f"{element.plain.name}_tuple"))
    )
    members = middle.children if is_wrapper else [replace(middle, repeated=False)]
    return replace(element.plain, inner=list(map(_field, members)))


def _mapped(stored: StoredColumn, name: str, mapping: list[dict[str, Any]]) -> StoredColumn:
    for entry in mapping:
        if name in entry["names"] and entry.get("field-id") is not None:
            roles = ["element"] if len(stored.inner) == 1 else ["key", "value"]
            inner = [
                _mapped(child, child.name if stored.is_struct else roles[place], entry.get("fields") or [])
                for place, child in enumerate(stored.inner)
            ]
            return replace(stored, field_id=entry["field-id"], inner=inner)
    return stored


def _as_declared(column: types.NestedField) -> StoredColumn:
    kind, inner = column.field_type, []
    if isinstance(kind, types.StructType):
        inner = list(kind.fields)
    elif isinstance(kind, types.ListType):
        inner = [kind.element_field]
    elif isinstance(kind, types.MapType):
        inner = [kind.key_field, kind.value_field]
    text = "VARCHAR" if isinstance(kind, types.StringType) else None
    return StoredColumn(column.name, column.field_id, text, list(map(_as_declared, inner)))


def _constants(state: TableState, file: DataFile) -> dict[int, Any]:
    """What a field holds if the file lacks it: its identity partition's value, or else its initial default."""
    constants = {key: column.initial_default for key, column in index_by_id(state.schema).items()}
    for place, partition in enumerate(state.table.specs()[file.spec_id].fields):
        if isinstance(partition.transform, IdentityTransform):
            constants[partition.source_id] = file.partition[place]
    return constants


def _flat(value: str, column: types.NestedField) -> str:
    return value if column.field_type.is_primitive else f"({value})::VARCHAR"


def _null(kind: types.IcebergType) -> str:
    """A NULL struct still has its fields, so that they can be named."""
    if not isinstance(kind, types.StructType):
        return "NULL"
    fields = ", ".join(f"f{inner.field_id} := {_null(inner.field_type)}" for inner in kind.fields)
    return f"CASE WHEN false THEN struct_pack({fields}) END"


class _Speller:
    """Writes the SQL of values, and keeps the parameters that it names."""

    def __init__(self, constants: dict[int, Any]) -> None:
        self._constants = constants
        self.parameters: dict[str, object] = {}

    def member(self, wanted: types.NestedField, stored: list[StoredColumn], cells: list[str], depth: int) -> str:
        """One field of a row or a struct, whose stored fields are in `cells`."""
        for candidate, cell in zip(stored, cells, strict=True):
            if candidate.field_id == wanted.field_id:
                return self.value(cell, candidate, wanted.field_type, depth)
        return self._constant(wanted)

    def value(self, cell: str, stored: StoredColumn, kind: types.IcebergType, depth: int) -> str:
        if stored.duckdb_type == '"NULL"':
            return _null(kind)
        if kind.is_primitive == bool(stored.inner):
            raise ValueError(f"{stored.name} is not stored as a {kind}")
        member = f"m{depth}"
        if isinstance(kind, types.StructType):
            cells = [f"struct_extract_at({cell}, {place + 1})" for place in range(len(stored.inner))]
            fields = (f"f{f.field_id} := {self.member(f, stored.inner, cells, depth)}" for f in kind.fields)
            return f"CASE WHEN {cell} IS NOT NULL THEN struct_pack({', '.join(fields)}) END"
        if isinstance(kind, types.ListType):
            element = self.value(member, stored.inner[0], kind.element_type, depth + 1)
            return f"list_transform({cell}, lambda {member}: {element})"
        if isinstance(kind, types.MapType):
            key = self.value(f"struct_extract_at({member}, 1)", stored.inner[0], kind.key_type, depth + 1)
            value = self.value(f"struct_extract_at({member}, 2)", stored.inner[1], kind.value_type, depth + 1)
            return f"list_transform(map_entries({cell}), lambda {member}: struct_pack(k := {key}, v := {value}))"
        if isinstance(kind, types.DecimalType):
            return f"{cell}::DECIMAL({kind.precision}, {kind.scale})"
        if type(kind) in _PRIMITIVES:
            return _PRIMITIVES[type(kind)].format(cell)
        return f"encode({cell}::VARCHAR)" if stored.duckdb_type in ("VARCHAR", "JSON") else f"{cell}::BLOB"

    def _constant(self, wanted: types.NestedField) -> str:
        kind, name, value = wanted.field_type, f"p{wanted.field_id}", self._constants.get(wanted.field_id)
        if value is None:
            return _null(kind)
        if isinstance(kind, types.UUIDType) and isinstance(value, bytes):
            value = UUID(bytes=value)
        self.parameters[name] = str(value) if isinstance(value, float | Decimal) else value  # A NaN would be NULL.
        if isinstance(kind, _TIMES) and isinstance(value, int):
            return f"${name}::BIGINT"
        return self.value(f"${name}", _as_declared(wanted), kind, 0)
