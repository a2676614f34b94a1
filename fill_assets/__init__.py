"""Fills columns of an Iceberg table. The names in `__all__` and `fill_assets.definitions` are public."""

from typing import TYPE_CHECKING, Any

from fill_assets.errors import FillError

if TYPE_CHECKING:
    from fill_assets.app.library import Commit, Result, backfill

__all__ = ["Commit", "FillError", "Result", "backfill"]


def __getattr__(name: str) -> Any:
    """The engine takes a second to import, which `--help` should not wait for."""
    if name not in __all__:
        raise AttributeError(name)
    from fill_assets.app import library

    return getattr(library, name)
