"""The seam between a source and the engine: source rows, formulas, and at most one rule for each column."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, Protocol, TypeVar

import pyarrow as pa

from fill_assets.engine.sources.lossless import Typed, optional_fields, typed
from fill_assets.iceberg.positions import Indices
from fill_assets.iceberg.table_state import TableState
from fill_assets.request import Mode, OnNull, Request
from fill_assets.state.spec import FillSpec

T = TypeVar("T")
Typing = Callable[[pa.Array, pa.DataType], Typed]

UNIT_ROWS, UNIT_BYTES = 1 << 18, 64 << 20
"""About the size of a unit."""

SOURCE_PREFIX = "\x1fcopy "
"""Before a name: that column of the matching source row, among the cells that a formula is given."""
NOT_EVALUATED = "\x1fnot evaluated"
"""In place of a reason: a dry run has skipped this row, which is neither filled nor refused."""


@dataclass(frozen=True)
class Unit:
    """A run of source rows that is small enough to hold in memory."""

    rows: int
    load: Callable[[Sequence[str]], pa.Table]
    """The named columns, by their names in the table, in whatever types the source has them."""
    origins: Callable[[Indices], pa.Array]
    """Where the rows at these indices came from."""
    bounds: tuple[Any, Any] | None = None
    """The least and the greatest value of the key's first column, if they are known."""
    typing: Typing = typed
    """Gives its cells their column's type, knowing how its file spells them."""


def unit_runs(parts: Iterable[T], rows_and_bytes: Callable[[T], tuple[int, int]]) -> Iterator[list[T]]:
    """Put small row groups together, until they are at least half the size of a unit."""
    run, rows, size = [], 0, 0
    for part in parts:
        run.append(part)
        more_rows, more_bytes = rows_and_bytes(part)
        rows += more_rows
        size += more_bytes
        if rows and (2 * rows >= UNIT_ROWS or 2 * size >= UNIT_BYTES):
            yield run
            run, rows, size = [], 0, 0
    if rows:
        yield run


class DeferredUnits(Sequence[Unit]):
    """Units that are costly to make. A request that is refused or resumed never asks for them."""

    def __init__(self, make: Callable[[], Sequence[Unit]]) -> None:
        self._units = cache(make)

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)

    def __len__(self) -> int:
        return len(self._units())

    def __getitem__(self, index: Any) -> Any:
        return self._units()[index]


@dataclass(frozen=True)
class SourceRows:
    """What a file or a table offers, before it is known which of its columns are wanted."""

    name: str
    units: Sequence[Unit]
    types: Mapping[str, pa.DataType]
    """Every column, by the name that `Unit.load` takes. It also takes those of the key and the version."""
    sha256: str | None = None
    """It changes whenever the rows do."""
    incidental: Sequence[str] = ()
    """Columns that are filled only if they are named, such as a pandas index."""
    snapshot: int | None = None
    known_as: str | None = None
    """In place of `sha256` in a request: a table is the same source from one snapshot to the next."""
    is_own: bool = False
    """They are rows of the table that is being filled."""
    untyped: Collection[str] = ()
    """The columns that are text only because their file has no types."""
    snapshots: Mapping[str, int | None] = field(default_factory=dict)
    """Of each table that a query reads."""
    own_reads: frozenset[str] = frozenset()
    """The columns that a query reads of the table that is being filled."""
    mixes_own_rows: bool = False
    """In a query, one row of that table can bear on the result for another."""


class Formula(Protocol):
    """Works out a column from a row, and from its source row if there is one. Several may share a function."""

    @property
    def reads(self) -> Sequence[str]:
        """The row's columns that it is given."""

    @property
    def source_reads(self) -> Sequence[str]: ...

    @property
    def canonical(self) -> str:
        """What it is, in a spelling that is the same however it was typed."""

    @property
    def is_costly(self) -> bool:
        """It is then evaluated only for cells that could change, and only by a prepare."""

    def result_type(self, column: str, sample: Callable[[], pa.RecordBatch]) -> pa.DataType:
        """Find the type of a column that is to be added. `sample` reads a few rows in scope."""

    def evaluate(self, rows: pa.RecordBatch, kind: pa.DataType, again: bool = False) -> Typed:
        """Give each row a result, or the reason why it has none. Only a costly formula gives the type `kind`.

        With `again`, it is evaluated as a later fill would, for which the time is another.
        """


@dataclass(frozen=True)
class Rule:
    """The one case in which a value of the source may replace a different one that a text column holds."""

    may_replace: Callable[[str, str], bool]
    """Takes the source's value, then the existing one."""
    refusal: str
    hint: Callable[[str], str | None]
    """What an existing value that differs says about the source's settings."""


@dataclass(frozen=True)
class Values:
    spec: FillSpec
    source_rows: Sequence[Unit] | None
    """None where the values are computed from the table's rows alone."""
    name: str
    sha256: str | None = None
    formulas: Mapping[str, Formula] = field(default_factory=dict)
    """One for each column, or none: the source rows then give the values themselves."""
    source_types: Mapping[str, pa.DataType] = field(default_factory=dict)
    """Of the source's columns that the formulas read."""
    renames: Mapping[str, str] = field(default_factory=dict)
    """For each column whose formula is a bare source.NAME, that name. The rules for a file hold for it."""
    null_literals: Collection[str] = ()
    """The columns whose formula is a literal NULL."""
    on_null: OnNull | None = None
    is_meant_to_match: bool = False
    """Each source row should find a table row, unlike those of an archive, which always holds more."""
    may_match_nothing: bool = False
    """An earlier run of the fill has shown that the key is right."""
    complete: bool = True
    """A NULL says that there is no value. In a file it says nothing, so it is no drift."""
    rules: Mapping[str, Rule] = field(default_factory=dict)
    converters: Mapping[str, Callable[[pa.Array], Typed]] = field(default_factory=dict)
    """For columns that take their type in a way of their own."""
    profile: str = ""
    shape: str | None = None
    snapshot: int | None = None
    """Of a source that is a table."""
    known_as: str | None = None
    is_own: bool = False
    snapshots: Mapping[str, int | None] = field(default_factory=dict)
    own_reads: frozenset[str] = frozenset()
    mixes_own_rows: bool = False
    default_mode: Mode | None = None

    @property
    def replaceable(self) -> list[str]:
        return [name for name in self.spec.columns if name in self.spec.overwrite or name in self.rules]

    @property
    def reads(self) -> set[str]:
        return {name for formula in self.formulas.values() for name in formula.reads}

    @property
    def calls_on_own_results(self) -> bool:
        """A function reads a column that is being filled, so it may give a changed row more in the next run."""
        filled = set(self.spec.whole.columns)
        return any(filled.intersection(formula.reads) for formula in self.formulas.values() if formula.is_costly)

    def null_rule(self, name: str) -> OnNull | None:
        """What a NULL does to an existing value of an overwritten column. None where the request could mean either."""
        if self.on_null:
            return self.on_null
        if name in self.null_literals:
            return OnNull.BLANK
        return None if name in self.formulas and name not in self.renames else OnNull.KEEP

    def gives_in_part(self, name: str, kind: pa.DataType) -> bool:
        """Tell whether the column is a struct whose existing fields are kept wherever the source gives none."""
        return name in self.spec.overwrite and self.null_rule(name) == OnNull.KEEP and pa.types.is_struct(kind)

    def typed(self, name: str, values: pa.Array, kind: pa.DataType, typing: Typing = typed) -> Typed:
        if name in self.converters:
            return self.converters[name](values)
        return typing(values, optional_fields(kind) if self.gives_in_part(name, kind) else kind)


class Source(Protocol):
    def open(self, state: TableState, request: Request, scratch: Path) -> Values:
        """Refuse bad input here, before anything is written. `scratch` lasts for as long as the values are used."""
