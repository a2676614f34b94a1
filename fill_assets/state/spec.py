"""A request once it is held against the table: its key, its columns and its scope, by their names there."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from fill_assets.errors import Refused
from fill_assets.names import matching_name, nearest, require_unambiguous
from fill_assets.request import SCOPE_COLUMNS, Request, Rows
from fill_assets.scope import Conditions

if TYPE_CHECKING:
    from fill_assets.iceberg.table_state import TableState

FILE, POSITION, EXISTING = "_file", "_pos", "_held_"
"""The names that fill.parquet adds to the table's own."""
MOST_COLUMNS = 60
"""A row's NULLs are held as the bits of one 64-bit integer."""


@dataclass(frozen=True)
class FillSpec:
    """Names are as the table spelled them at prepare."""

    key: tuple[str, ...]
    version: tuple[str, ...]
    columns: tuple[str, ...]
    overwrite: tuple[str, ...] = ()
    where: Conditions = ()
    filter: str | None = None
    fields: tuple[tuple[str, ...], ...] = ()
    """The way to each column that is a field of a struct. Its name is that way, with dots."""
    added: tuple[tuple[str, ...], ...] = ()
    """The way to each column that the table lacked."""
    planned_schema: str | None = None
    """With those columns, as Iceberg's JSON."""

    def root_of(self, name: str) -> str:
        return next((path[0] for path in self.fields if ".".join(path) == name), name)

    @property
    def whole(self) -> "FillSpec":
        """As a write, an audit and an undo see it: with each field's struct in the field's place."""
        columns = tuple(dict.fromkeys(map(self.root_of, self.columns)))
        overwrite = tuple(dict.fromkeys(map(self.root_of, self.overwrite)))
        return FillSpec(self.key, self.version, columns, overwrite, self.where, self.filter)

    def view(self, state: "TableState") -> "TableState":
        """The table with its planned columns, and with each field to fill as a column of its own."""
        return state.as_planned(self.planned_schema, self.fields)

    @property
    def identity(self) -> tuple[str, ...]:
        return (*self.key, *self.version)

    def own(self, name: str) -> str:
        """The name of a column that a listing adds beside the key's, which may have taken it."""
        return self.own(f"{name}_") if name in self.identity else name


def identity_of(state: "TableState", request: Request) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The key and the version."""
    identifiers = [field.name for field in state.schema.fields if field.field_id in state.schema.identifier_field_ids]
    key = table_names(state, request.key_columns or identifiers)
    version = table_names(state, request.version_columns)
    for name in (*key, *version):
        kind = state.schema.find_type(name)
        if not kind.is_primitive or str(kind) == "unknown" or (name in key and str(kind) in ("float", "double")):
            raise Refused(f"The column {name} is {kind}, which cannot identify a row. Choose another.")
    return key, tuple(name for name in version if name not in key)


def where_of(state: "TableState", request: Rows) -> Conditions:
    own = [field.name for field in state.schema.fields]
    return tuple(
        (table_names(state, [name if name in own else SCOPE_COLUMNS.get(name, name)])[0], value)
        for name, value in request.scope.conditions
    )


def table_names(state: "TableState", names: Iterable[str]) -> tuple[str, ...]:
    own, found = [field.name for field in state.schema.fields], []
    for name in names:
        require_unambiguous(name, own)
        if (match := matching_name(name, own)) is None:
            raise Refused(f"{state.name} has no column {name}. {nearest(name, own)}")
        found.append(match)
    return tuple(dict.fromkeys(found))
