"""The rows that a fill covers, and their key as a Dagster partition."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from urllib.parse import quote, unquote

from fill_assets.advice import Advice, Option
from fill_assets.errors import UsageError

EVERYTHING = "all"
_COMPARISON = re.compile(r"\s*([^=<>!]+?)\s*(>=|<=|!=|<>|<|>)\s*(.*?)\s*")
_FILTER = "filter:"
_VALUES_SHOWN = 5
_UNFIT_FOR_A_KEY = re.compile(r"[&|\x00-\x1f]|%(?=[0-9A-Fa-f]{2})|\.(?=\.\.)")
"""What `from_key` would misread, or Dagster refuse."""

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

    @property
    def partition_key(self) -> str:
        """As `key`, with the filter left readable. `from_key` reads both."""
        if self.filter is None:
            return self.key
        predicate = _UNFIT_FOR_A_KEY.sub(lambda found: f"%{ord(found[0]):02X}", self.filter)
        return self.key.removesuffix(as_segment(self.filter)) + predicate

    def __str__(self) -> str:
        names = dict.fromkeys(name for name, _ in self.conditions)
        each = []
        for name in names:
            values = [f"{name}={value}" for other, value in self.conditions if other == name]
            if len(values) > _VALUES_SHOWN:
                values[_VALUES_SHOWN:] = [f"{len(values) - _VALUES_SHOWN:,} more"]
            each.append(" or ".join(values))
        return ", ".join(each if self.filter is None else [*each, self.filter]) or "the whole table"
