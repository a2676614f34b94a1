"""Which of a source's columns stands for which of the table's. No I/O."""

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

import pyarrow as pa

from fill_assets.advice import Advice, Option
from fill_assets.errors import Refused
from fill_assets.iceberg.projection import children
from fill_assets.iceberg.table_state import TableState
from fill_assets.names import matching_name, nearest, require_unambiguous
from fill_assets.request import Request
from fill_assets.state.spec import identity_of, table_names


def header_for(name: str, headers: Collection[str]) -> str | None:
    """Find the header that stands for a column: its name, or else the only one with the same words, such as Seen At."""
    same_words = [header for header in headers if _words(header) == _words(name)]
    return matching_name(name, headers) or (same_words[0] if len(same_words) == 1 else None)


def _has_a_zone(kind: pa.DataType) -> bool:
    return bool(getattr(kind, "tz", None)) or any(_has_a_zone(field.type) for field in children(kind))


def _words(name: str) -> list[str]:
    return re.split(r"(?<=[^\W_])[\s_-]+(?=[^\W_])", name.strip().casefold())


@dataclass(frozen=True)
class Naming:
    own: list[str]
    """The table's columns."""
    key: tuple[str, ...]
    version: tuple[str, ...]
    pairs: Mapping[str, str]
    """For a column of the key or the version, the source's name for it, where that differs."""
    zoned: list[str]
    """The table's columns that hold a timestamptz."""

    @classmethod
    def of(cls, state: TableState, request: Request) -> "Naming":
        own = state.arrow_schema.names
        pairs = {table_names(state, [name])[0]: header for name, header in request.source_names.items()}
        differing = {name: header for name, header in pairs.items() if matching_name(header, own) != name}
        zoned = [field.name for field in state.arrow_schema if _has_a_zone(field.type)]
        return cls(own, *identity_of(state, request), differing, zoned)

    def offered(self, source: object, headers: Iterable[str]) -> dict[str, str]:
        """Map each column that the source offers to its header, under the table's name for it if there is one.

        If a pairing has taken that name, a space is added, which `source.NAME` overlooks. A header that only has a
        column's words is offered under both names.
        """
        found: dict[str, str] = {}
        for header in headers:
            name = matching_name(header, self.own) or header
            if (free := f"{name} " if name in self.pairs else name) in found:
                raise Refused(f"{source} has two columns named {name}. Remove or rename one.")
            found[free] = header
        unknown = [header for header in found.values() if matching_name(header, self.own) is None]
        for header in unknown:
            column = header_for(header, self.own)
            if column and column not in (*found, *self.pairs) and header_for(column, unknown) == header:
                found[column] = header
        return found

    def paired(self, offered: Mapping[str, str]) -> dict[str, str]:
        """Add the columns of the key and the version that are paired with one of these headers."""
        found, headers = dict(offered), list(offered.values())
        for name, given in self.pairs.items():
            require_unambiguous(given, headers)
            if header := matching_name(given, headers):
                found[name] = header
        return found

    def incidental(self, offered: Mapping[str, str]) -> set[str]:
        """Find the columns that are not filled by default: those that a pairing uses or hides, and second names."""
        used = {header for name, header in self.paired(offered).items() if name in self.pairs}
        of_columns = {header for name, header in offered.items() if name in self.own}
        second_names = {name for name, header in offered.items() if header in of_columns and name not in self.own}
        return second_names | {name for name, header in offered.items() if header in used or name.strip() in self.pairs}

    def require(
        self, source: object, headers: Mapping[str, str], needed: Collection[str], remedy: str = "Correct its header."
    ) -> None:
        for name in needed:
            if name not in headers:
                given = self.pairs.get(name, name)
                flag = "key" if name in self.key else "version"
                raise Refused(
                    f"{source} has no column named {given}. {nearest(given, headers.values())}",
                    remedy,
                    Advice("If it calls that column something else, give {}.", Option(flag, f"{name}=ITS_NAME")),
                )
