"""What a fill is asked to do, and the frozen form that the request takes once it is held against the table."""

import difflib
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING
from urllib.parse import quote, unquote

from fill_assets.advice import Advice, Option
from fill_assets.engine.options import OnNull, Results
from fill_assets.errors import Refused, UsageError

if TYPE_CHECKING:
    from fill_assets.iceberg.table_state import TableState

FILE, POSITION, EXISTING = "_file", "_pos", "_held_"
"""The names that fill.parquet adds to the table's own."""
MOST_COLUMNS = 60
"""A row's NULLs are held as the bits of one 64-bit integer."""
EVERYTHING = "all"
_COMPARISON = re.compile(r"\s*([^=<>!]+?)\s*(>=|<=|!=|<>|<|>)\s*(.*?)\s*")
_FILTER = "filter:"

Conditions = tuple[tuple[str, str], ...]


def as_segment(text: str) -> str:
    """Any text as a file name, or a part of a Dagster partition key (where `...` means a range)."""
    return quote(text, safe="").replace(".", "%2E")


@dataclass(frozen=True)
class Scope:
    """The rows in which each named column has one of the values given for it, and for which the filter holds."""

    conditions: Conditions = ()
    filter: str | None = None
    """A DuckDB predicate."""

    @classmethod
    def of(cls, where: Iterable[str], predicate: str | None = None) -> "Scope":
        conditions = []
        for condition in where:
            name, equals, value = condition.partition("=")
            if compared := _COMPARISON.fullmatch(condition):
                column, operator, value = compared.groups()
                is_sql = re.fullmatch(r"-?\d+(\.\d+)?|'.*'", value)
                sql = f"{column} {operator} " + (value if is_sql else "'" + value.replace("'", "''") + "'")
                raise UsageError(
                    Advice("{} only takes COLUMN=VALUE. For this, give {}.", Option("where"), Option("filter", sql))
                )
            if not (name.strip() and equals):
                raise UsageError(f"{condition!r} is no condition. Write it as COLUMN=VALUE.")
            is_spaced = name != name.rstrip()  # COLUMN = VALUE. In COLUMN=VALUE, every character counts.
            conditions.append((name.strip(), value.strip() if is_spaced else value))
        return cls(tuple(conditions), predicate)

    @classmethod
    def from_key(cls, key: str) -> "Scope":
        parts = [] if key == EVERYTHING else key.split("&")
        predicate = unquote(parts.pop().removeprefix(_FILTER)) if parts and parts[-1].startswith(_FILTER) else None
        return cls(tuple((unquote(name), unquote(value)) for name, value in cls.of(parts).conditions), predicate)

    @property
    def is_narrowed(self) -> bool:
        return bool(self.conditions) or self.filter is not None

    @property
    def key(self) -> str:
        parts = [f"{as_segment(name)}={as_segment(value)}" for name, value in self.conditions]
        if self.filter is not None:
            parts.append(_FILTER + as_segment(self.filter))
        return "&".join(parts) or EVERYTHING

    def __str__(self) -> str:
        names = dict.fromkeys(name for name, _ in self.conditions)
        each = [" or ".join(f"{name}={value}" for other, value in self.conditions if other == name) for name in names]
        return ", ".join(each if self.filter is None else [*each, self.filter]) or "the whole table"


@dataclass(frozen=True)
class Request:
    """Names are as a person typed them. What is left empty takes its default from the table or the source."""

    key: Sequence[str] = ()
    version: Sequence[str] = ()
    columns: Sequence[str] = ()
    overwrite: Sequence[str] = ()
    scope: Scope = field(default_factory=Scope)
    aliases: Mapping[str, str] = field(default_factory=dict)
    """Short names that the scope may use for columns."""
    name: str | None = None
    flags: Conditions = ()
    """The flags that would ask for this again, source included. They are stored, to be suggested."""
    add_columns: bool = False
    headers: Mapping[str, str] = field(default_factory=dict)
    """For a column of the key or the version, the source's name for it, where that differs."""
    on_null: OnNull | None = None
    results: Results | None = None
    source_is_the_table: bool = False
    """The source was saved from a scan of the table that is being filled."""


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
    key, version = (table_names(state, names) for names in (request.key or identifiers, request.version))
    for name in (*key, *version):
        kind = state.schema.find_type(name)
        if not kind.is_primitive or (name in key and str(kind) in ("float", "double")):
            raise Refused(f"The column {name} is {kind}, which cannot identify a row. Choose another.")
    return key, tuple(name for name in version if name not in key)


def where_of(state: "TableState", request: Request) -> Conditions:
    own = [field.name for field in state.schema.fields]
    return tuple(
        (table_names(state, [name if name in own else request.aliases.get(name, name)])[0], value)
        for name, value in request.scope.conditions
    )


def alike(name: str, names: Iterable[str]) -> list[str]:
    """Those of `names` that are `name`, whatever their letter case and surrounding spaces."""
    return [other for other in names if other.strip().casefold() == name.strip().casefold()]


def matching_name(name: str, names: Collection[str]) -> str | None:
    """The one of `names` that `name` stands for: that of the same spelling, or else the only one that is alike."""
    if exact := [spelling for spelling in (name, name.strip()) if spelling in names]:
        return exact[0]
    return found[0] if len(found := alike(name, names)) == 1 else None


def require_unambiguous(name: str, names: Collection[str]) -> None:
    if matching_name(name, names) is None and (found := alike(name, names)):
        raise Refused(f"The name {name} could be {' or '.join(found)}. Spell it exactly as one of them.")


def nearest(name: str, names: Iterable[str]) -> str:
    """A sentence that offers other names."""
    known = {other.casefold(): other for other in names}
    close = difflib.get_close_matches(name.casefold(), known, n=3, cutoff=0.5)
    if close:
        return f"The nearest names are {', '.join(known[other] for other in close)}."
    return f"It has {', '.join(list(known.values())[:12]) or 'none'}{', ...' if len(known) > 12 else ''}."


def table_names(state: "TableState", names: Iterable[str]) -> tuple[str, ...]:
    own, found = [field.name for field in state.schema.fields], []
    for name in names:
        require_unambiguous(name, own)
        if (match := matching_name(name, own)) is None:
            raise Refused(f"{state.name} has no column {name}. {nearest(name, own)}")
        found.append(match)
    return tuple(dict.fromkeys(found))
