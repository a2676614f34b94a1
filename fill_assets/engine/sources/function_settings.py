"""The `function` decorator, and the name by which a function's results are kept. It imports nothing heavy."""

import functools
import hashlib
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import PurePath
from types import CodeType
from typing import Any, Literal, ParamSpec, TypeVar, overload

from fill_assets.errors import UsageError

P = ParamSpec("P")
R = TypeVar("R")
AnyFunction = Callable[..., Any]
_ATTRIBUTE = "_fill_settings"


@dataclass(frozen=True)
class Settings:
    batch: int | None = None
    returns: object = None
    retries: int = 0
    on_error: str = "fail"
    concurrency: int = 1
    version: str | int | None = None

    def __post_init__(self) -> None:
        for name, least in (("batch", 1), ("retries", 0), ("concurrency", 1)):
            value = getattr(self, name)
            if (name, value) != ("batch", None) and not (type(value) is int and value >= least):
                raise UsageError(f"{name} is {value!r}. Give a whole number of at least {least}.")
        if self.on_error not in ("skip", "fail"):
            raise UsageError(f'on_error is {self.on_error!r}. Give "skip" or "fail".')


@overload
def function(plain: Callable[P, R], /) -> Callable[P, R]: ...


@overload
def function(
    *,
    batch: int | None = None,
    returns: object = None,
    retries: int = 0,
    on_error: Literal["skip", "fail"] = "fail",
    concurrency: int = 1,
    version: str | int | None = None,
) -> Callable[[Callable[P, R]], Callable[P, R]]: ...


def function(
    plain: AnyFunction | None = None,
    /,
    *,
    batch: int | None = None,
    returns: object = None,
    retries: int = 0,
    on_error: str = "fail",
    concurrency: int = 1,
    version: str | int | None = None,
) -> AnyFunction:
    """Say how a fill calls a function, whose parameters name the columns that it is given.

    With `batch`, it takes Arrow arrays of at most that many rows, and returns as many results. `returns` is the type
    of a column that is to be added. A call that raises is made `retries` more times, and then stops the fill or, with
    `on_error="skip"`, leaves its row. At most `concurrency` calls run at once. Results are kept by `version`, so
    change it to compute afresh.
    """
    settings = Settings(batch, returns, retries, on_error, concurrency, version)

    def decorated(inner: AnyFunction) -> AnyFunction:
        if not callable(inner):
            raise UsageError(f"{inner!r} is not a function. Give each setting by its name, as in batch=256.")

        @functools.wraps(inner)
        def outer(*arguments: Any, **named: Any) -> Any:
            return inner(*arguments, **named)

        setattr(outer, _ATTRIBUTE, settings)
        return outer

    return decorated if plain is None else decorated(plain)


def settings_of(called: AnyFunction) -> Settings:
    own = getattr(called, _ATTRIBUTE, None)
    if isinstance(own, Settings):
        return own
    return settings_of(called.func) if isinstance(called, functools.partial) else Settings()


def name_of(called: AnyFunction) -> str:
    """MODULE:FUNCTION. A lambda or a partial has no name of its own, so what it is made of tells it from others."""
    if hasattr(called, _ATTRIBUTE) and hasattr(called, "__wrapped__") and not hasattr(called, "__self__"):
        return name_of(called.__wrapped__)
    if isinstance(called, functools.partial):
        return _marked(name_of(called.func), [called.args, called.keywords])
    named = called if hasattr(called, "__qualname__") else type(called)
    name = f"{getattr(named, '__module__', None) or 'builtins'}:{named.__qualname__}"
    if not name.endswith("<lambda>"):
        return name
    seen = [cell.cell_contents for cell in called.__closure__ or ()]
    seen += [called.__globals__.get(word) for word in called.__code__.co_names]
    return _marked(name, [_outline(called.__code__), called.__defaults__, _constants(seen)])


def bound_values(called: AnyFunction) -> str:
    """A digest of the constants that a closure or an object holds: two of one name may give different results."""
    called = inspect.unwrap(called.func if isinstance(called, functools.partial) else called)
    owner = getattr(called, "__self__", None if inspect.isroutine(called) else called)
    held = [cell.cell_contents for cell in getattr(called, "__closure__", None) or ()]
    held += [getattr(called, "__defaults__", None), *getattr(owner, "__dict__", {}).values()]
    return _marked("", _constants(held))


def _constants(values: list[object]) -> list[object]:
    """A list or a dict is left out, since a function may well change it as it runs."""
    return [
        _constants(list(value)) if isinstance(value, tuple) else value
        for value in values
        if isinstance(value, str | bytes | int | float | tuple | PurePath)
    ]


def _outline(code: CodeType) -> list[object]:
    return [code.co_code, code.co_names, *(_outline(c) if isinstance(c, CodeType) else c for c in code.co_consts)]


def _marked(name: str, parts: object) -> str:
    return f"{name}#{hashlib.sha256(ascii(parts).encode()).hexdigest()[:16]}"
