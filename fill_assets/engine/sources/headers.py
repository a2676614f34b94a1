"""Which of a source's columns stands for which of the table's. No I/O."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

from fill_assets.advice import Advice, Option
from fill_assets.engine.spec import Request, identity_of, matching_name, nearest, require_unambiguous, table_names
from fill_assets.errors import Refused
from fill_assets.lake.catalog.state import TableState


@dataclass(frozen=True)
class Naming:
    own: list[str]
    """The table's columns."""
    key: tuple[str, ...]
    version: tuple[str, ...]
    pairs: Mapping[str, str]
    """For a column of the key or the version, the source's name for it, where that differs."""

    @classmethod
    def of(cls, state: TableState, request: Request) -> "Naming":
        own = state.arrow_schema.names
        pairs = {table_names(state, [name])[0]: header for name, header in request.headers.items()}
        differing = {name: header for name, header in pairs.items() if matching_name(header, own) != name}
        return cls(own, *identity_of(state, request), differing)

    @property
    def key_headers(self) -> list[str]:
        return [self.pairs.get(name, name) for name in self.key]

    def offered(self, source: object, headers: Iterable[str]) -> dict[str, str]:
        """Each header, by the table's name for it if there is one.

        If a pairing has taken that name, a space is added, which `source.NAME` overlooks.
        """
        found: dict[str, str] = {}
        for header in headers:
            name = matching_name(header, self.own) or header
            if (free := f"{name} " if name in self.pairs else name) in found:
                raise Refused(f"{source} has two columns named {name}. Remove or rename one.")
            found[free] = header
        return found

    def paired(self, offered: Mapping[str, str]) -> dict[str, str]:
        """The same, with the columns that are paired with one of these headers."""
        found, headers = dict(offered), list(offered.values())
        for name, stated in self.pairs.items():
            require_unambiguous(stated, headers)
            if header := matching_name(stated, headers):
                found[name] = header
        return found

    def incidental(self, offered: Mapping[str, str]) -> set[str]:
        """What a pairing uses or hides is not filled by default."""
        used = {header for name, header in self.paired(offered).items() if name in self.pairs}
        return {name for name, header in offered.items() if header in used or name.strip() in self.pairs}

    def require(self, source: object, headers: Mapping[str, str], needed: Collection[str]) -> None:
        for name in needed:
            if name not in headers:
                stated, flag = self.pairs.get(name, name), "key" if name in self.key else "version"
                raise Refused(
                    f"{source} has no column named {stated}. {nearest(stated, headers.values())}",
                    "Correct its header.",
                    Advice("If it calls that column something else, give {}.", Option(flag, f"{name}=ITS_NAME")),
                )
