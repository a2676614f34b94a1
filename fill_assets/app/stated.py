"""What to fill, as a person states it in flags, in the launchpad or in Python, and the source that this means."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from fill_assets.advice import Advice, Option
from fill_assets.comments import defaults
from fill_assets.comments.record.profile import load_profile
from fill_assets.comments.record.scope import SCOPE_COLUMNS
from fill_assets.comments.record.scope import Scope as ArchiveScope
from fill_assets.comments.source import ArchiveSource
from fill_assets.comments.stage.copies import PARTS
from fill_assets.engine.options import OnNull, Results
from fill_assets.engine.prepare.composite_source import Binder, StatedSource
from fill_assets.engine.sources.files.listing import is_url
from fill_assets.engine.sources.files.source import FileSource
from fill_assets.engine.sources.files.text_files import PLAIN, TextOptions
from fill_assets.engine.sources.function.formula import Functions
from fill_assets.engine.sources.sql.expression import bind_expressions
from fill_assets.engine.sources.table import TableSource
from fill_assets.engine.sources.values import Source, Supply
from fill_assets.errors import UsageError
from fill_assets.secrecy import require_none
from fill_assets.state.spec import Conditions, Request, Scope
from fill_assets.state.workdir import WorkDir

Choice = TypeVar("Choice", bound=StrEnum)
_SOURCES = ("from", "from-table", "set", "call")
_SCOPE = ("where", "filter", "docket", "agency")
_OTHERS = ("add-columns", "on-null", "results", "name")
_PAIRED = ("key", "version")
_LISTS = (*_PAIRED, "columns", "overwrite")


@dataclass(frozen=True)
class Stated:
    flags: Conditions
    """Each by the name of its flag. One that may be repeated is here once for each value."""
    source_is_the_table: bool = False

    @classmethod
    def of(cls, settings: Mapping[str, Any]) -> "Stated":
        """Paths become absolute, so that the flags can be suggested from any folder."""
        flags = []
        for name in (*_SOURCES, "reads", "profile", "null", "encoding", *_LISTS, *_SCOPE, *_OTHERS):
            stated = settings.get(name.replace("-", "_"))
            stated = "true" if stated is True else stated
            if isinstance(stated, Mapping) and name in _PAIRED:
                stated = [f"{column}={header}" for column, header in stated.items()]
            for value in [stated] if isinstance(stated, str | Path) else stated or ():
                path = Path(value).expanduser() if name in ("from", "reads", "profile") else Path()
                is_path = (
                    (name == "from" and not is_url(value))
                    or (name == "reads" and value != PARTS)
                    or (name == "profile" and path.is_file())
                )
                flags.append((name, str(path.resolve() if is_path else value)))
        require_none(value for _, value in flags)
        return cls(tuple(flag for flag in flags if flag != ("reads", PARTS)))

    def all(self, name: str) -> list[str]:
        return [value for flag, value in self.flags if flag == name]

    def one(self, name: str) -> str | None:
        return next(iter(self.all(name)), None)

    def but(self, **flags: str) -> "Stated":
        return replace(self, flags=(*(flag for flag in self.flags if flag[0] not in flags), *flags.items()))

    @property
    def is_archive(self) -> bool:
        return not any(map(self.all, _SOURCES))

    @property
    def archive_scope(self) -> ArchiveScope:
        return ArchiveScope.of(self.one("docket"), self.one("agency"))

    @property
    def scope(self) -> Scope:
        return Scope((*self.archive_scope.conditions, *Scope.of(self.all("where")).conditions), self.one("filter"))

    def within(self, scope: Scope) -> "Stated":
        """The same, for the scope of a partition."""
        if scope == self.scope:
            return self
        if self.scope.is_narrowed:
            raise UsageError(
                f"The partition is of {scope}, but the config states {self.scope}. Leave the config's out."
            )
        narrowed = replace(
            self, flags=(*self.flags, *(("where", f"{name}={value}") for name, value in scope.conditions))
        )
        return narrowed if scope.filter is None else narrowed.but(filter=scope.filter)

    def request(self) -> Request:
        key, version, columns, overwrite = (_names(self.all(name)) for name in _LISTS)
        return Request(
            [_pair(name)[0] for name in key],
            [_pair(name)[0] for name in version],
            columns,
            overwrite,
            self.scope,
            SCOPE_COLUMNS,
            self.one("name"),
            self.flags,
            bool(self.one("add-columns")),
            dict(_pair(name) for name in (*key, *version) if "=" in name),
            self._choice("on-null", OnNull),
            self._choice("results", Results),
            self.source_is_the_table,
        )

    def _choice(self, name: str, choices: type[Choice]) -> Choice | None:
        if (given := self.one(name)) is None:
            return None
        if given not in list(choices):
            raise UsageError(Advice("{} is {}. Give {}.", Option(name), repr(given), " or ".join(choices)))
        return choices(given)

    def source(self, work: WorkDir, snapshot: int | None = None, functions: Functions | None = None) -> Source:
        """A source that is a table is read at `snapshot`, or else as it is now."""
        path, reads = self.one("from"), self.one("reads")
        given = [name for name in (*_SOURCES, "reads") if self.all(name)]
        for pair in (("from", "from-table"), *((name, "reads") for name in _SOURCES)):
            if set(pair) <= set(given):
                raise UsageError(
                    Advice("Both {} and {} are given.", *map(Option, pair)), "A prepare has one source; give one."
                )
        options = TextOptions(tuple(self.all("null")), self.one("encoding"))
        if options != PLAIN and not path:
            raise UsageError(
                Advice("{} and {} are for a text file.", Option("null"), Option("encoding")),
                Advice("Name it with {}, or leave them out.", Option("from")),
            )
        if self.is_archive:
            profile = load_profile(self.one("profile") or defaults.PROFILE, work.profiles)
            return ArchiveSource(work, Path(reads) if reads else None, profile)
        if self.one("profile"):
            raise UsageError(
                Advice("{} is for the archive.", Option("profile")),
                Advice("With {}, choose the columns with {}.", Option(given[0]), Option("columns")),
            )
        binders: list[Binder] = [partial(bind_expressions, self.all("set"))] if self.all("set") else []
        if self.all("call"):
            binders.append(partial((functions or Functions()).bind, self.all("call")))
        return StatedSource(self._supply(options, snapshot), binders, [*self.all("set"), *self.all("call")])

    def _supply(self, options: TextOptions, snapshot: int | None) -> Supply | None:
        if place := self.one("from"):
            return FileSource(place, options)
        if table := self.one("from-table"):
            return TableSource(table.strip(), snapshot)
        if any("=" in name for flag in _PAIRED for name in self.all(flag)):
            raise UsageError(
                Advice("COLUMN=SOURCE_NAME needs {} or {}.", Option("from"), Option("from-table")),
                "Give one, or name the column alone.",
            )
        return None


def _pair(stated: str) -> tuple[str, str]:
    """A column, and the source's name for it."""
    column, equals, header = map(str.strip, stated.partition("="))
    if equals and not (column and header):
        raise UsageError(f"{stated!r} is no pairing. Write it as COLUMN=SOURCE_NAME.")
    return column, header


def _names(stated: Sequence[str]) -> list[str]:
    return [name.strip() for names in stated for name in names.split(",") if name.strip()]
