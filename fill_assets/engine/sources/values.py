"""The seam between a source and the engine. It is data, and at most one rule for each column."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import pyarrow as pa

from fill_assets.advice import Text
from fill_assets.engine.sources.lossless import Typed, optional_fields, typed
from fill_assets.engine.spec import FillSpec, Request
from fill_assets.lake.catalog.positions import Indices
from fill_assets.lake.catalog.state import TableState

Typing = Callable[[pa.Array, pa.DataType], Typed]


@dataclass(frozen=True)
class Unit:
    """A run of copies that is small enough to hold in memory."""

    rows: int
    load: Callable[[Sequence[str]], pa.Table]
    """The named columns, by their names in the table, in whatever types the source has them."""
    origins: Callable[[Indices], pa.Array]
    """Where the copies at these indices came from."""
    bounds: tuple[Any, Any] | None = None
    """The least and the greatest value of the key's first column, if they are known."""
    typing: Typing = typed
    """Gives its cells their column's type, knowing how its file spells them."""


@dataclass(frozen=True)
class Computed:
    """Values that follow from the row itself, and so need no join. Only their NULLs can blank a cell."""

    reads: Sequence[str]
    evaluate: Callable[[pa.RecordBatch], pa.Table]
    evaluate_again: Callable[[pa.RecordBatch], pa.Table]
    """As a later fill would, for which the time is another."""
    canonical: Mapping[str, str]
    """For each column, what computes it, in a spelling that is the same however it was typed."""


@dataclass(frozen=True)
class Rule:
    """The one case in which a value of the source may replace a different one that a text column holds."""

    may_replace: Callable[[str, str], bool]
    """Takes the source's value, then the held one."""
    refusal: str
    hint: Callable[[str], str | None]
    """What a held value that differs says about the source's settings."""


@dataclass(frozen=True)
class Values:
    spec: FillSpec
    copies: Sequence[Unit] | Computed
    name: str
    sha256: str | None = None
    complete: bool = True
    """A NULL says that there is no value. In a file it says nothing, so it is no drift and blanks no field."""
    rules: Mapping[str, Rule] = field(default_factory=dict)
    converters: Mapping[str, Callable[[pa.Array], Typed]] = field(default_factory=dict)
    """For columns that take their type in a way of their own."""
    profile: str = ""
    shape: str | None = None
    needs_lock: bool = False
    warnings: Sequence[Text] = ()
    """What a person should know of the source before writing, each as a sentence."""

    @property
    def replaceable(self) -> list[str]:
        return [name for name in self.spec.columns if name in self.spec.overwrite or name in self.rules]

    def states_in_part(self, name: str, kind: pa.DataType) -> bool:
        """The column is a struct whose held fields are kept wherever the source states none."""
        return not self.complete and name in self.spec.overwrite and pa.types.is_struct(kind)

    def typed(self, name: str, values: pa.Array, kind: pa.DataType, typing: Typing = typed) -> Typed:
        if name in self.converters:
            return self.converters[name](values)
        return typing(values, optional_fields(kind) if self.states_in_part(name, kind) else kind)


class Source(Protocol):
    def open(self, state: TableState, request: Request, scratch: Path) -> Values:
        """Refuse bad input here, before anything is written. `scratch` lasts for as long as the values are used."""
        ...
