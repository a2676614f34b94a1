"""Ties a function's results to the one fill that they were computed for."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from fill_assets.engine.options import Results
from fill_assets.engine.sources.values import Values
from fill_assets.lake.workdir import WorkDir


@dataclass(frozen=True)
class Owner:
    table_uuid: str
    request: str
    fill: str
    write_begun: bool


@contextmanager
def used(work: WorkDir, values: Values, owner: Owner, choice: Results | None) -> Iterator[None]:
    """A prepare computes its values within this block."""
    yield


def discard(work: WorkDir, table_uuid: str, request: str | None, columns: Sequence[str]) -> None:
    """Delete the results of a fill that has finished, is undone or is forgotten."""
