"""Fills columns of an Iceberg table. The names in `__all__` and `fill_assets.definitions` are public."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from fill_assets.errors import FillError, FillWarning

if TYPE_CHECKING:
    from fill_assets.app.library import backfill, history, open_fill
    from fill_assets.app.results import Audit, Commit, Result, Undo
    from fill_assets.engine.commit.branches import Preview
    from fill_assets.engine.review.history import PastFill
    from fill_assets.engine.sources.function import Forecast
    from fill_assets.engine.sources.function_settings import function

__all__ = [
    "Audit",
    "Commit",
    "FillError",
    "FillWarning",
    "Forecast",
    "PastFill",
    "Preview",
    "Result",
    "Undo",
    "backfill",
    "function",
    "history",
    "open_fill",
]

_HOMES = {
    **dict.fromkeys(("backfill", "history", "open_fill"), "app.library"),
    **dict.fromkeys(("Audit", "Commit", "Result", "Undo"), "app.results"),
    "PastFill": "engine.review.history",
    "Preview": "engine.commit.branches",
    "Forecast": "engine.sources.function",
    "function": "engine.sources.function_settings",
}


def __getattr__(name: str) -> Any:
    """The engine takes a second to import, which `--help` should not wait for."""
    if name not in _HOMES:
        raise AttributeError(name)
    return getattr(import_module(f"fill_assets.{_HOMES[name]}"), name)
