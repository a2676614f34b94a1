"""Fills columns of an Iceberg table. The names in `__all__` and `fill_assets.definitions` are public."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from fill_assets.errors import FillError, FillWarning

if TYPE_CHECKING:
    from fill_assets.app.library import backfill, history, open_fill
    from fill_assets.app.results import Audit, Commit, Result, Undo
    from fill_assets.engine.review.history import PastFill

__all__ = [
    "Audit",
    "Commit",
    "FillError",
    "FillWarning",
    "PastFill",
    "Result",
    "Undo",
    "backfill",
    "history",
    "open_fill",
]

_HOMES = {
    **dict.fromkeys(("backfill", "history", "open_fill"), "app.library"),
    **dict.fromkeys(("Audit", "Commit", "Result", "Undo"), "app.results"),
    "PastFill": "engine.review.history",
}


def __getattr__(name: str) -> Any:
    """The engine takes a second to import, which `--help` should not wait for."""
    if name not in _HOMES:
        raise AttributeError(name)
    return getattr(import_module(f"fill_assets.{_HOMES[name]}"), name)
