"""Fills columns of an Iceberg table. The names in `__all__` and `fill_assets.definitions` are public."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from fill_assets.errors import FillError, FillWarning

if TYPE_CHECKING:
    from fill_assets.api.library import backfill, history, open_fill
    from fill_assets.api.results import Result
    from fill_assets.engine.commit.branches import Preview
    from fill_assets.engine.report.history import PastFill
    from fill_assets.engine.report.result import Audit, Commit, Undo
    from fill_assets.engine.sources.function.formula import Forecast
    from fill_assets.engine.sources.function.settings import function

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
    **dict.fromkeys(("backfill", "history", "open_fill"), "api.library"),
    **dict.fromkeys(("Audit", "Commit", "Undo"), "engine.report.result"),
    "Result": "api.results",
    "PastFill": "engine.report.history",
    "Preview": "engine.commit.branches",
    "Forecast": "engine.sources.function.formula",
    "function": "engine.sources.function.settings",
}


def __getattr__(name: str) -> Any:
    """The engine takes a second to import, which `--help` should not wait for."""
    if name not in _HOMES:
        raise AttributeError(name)
    return getattr(import_module(f"fill_assets.{_HOMES[name]}"), name)
