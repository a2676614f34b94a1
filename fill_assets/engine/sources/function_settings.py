"""The `function` decorator, and the name by which a function's results are kept. It imports nothing heavy."""

import functools
import hashlib
import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import date, time, timedelta
from enum import Enum
from numbers import Number
from pathlib import PurePath
from types import CodeType, MemberDescriptorType
from typing import Any, Literal, ParamSpec, TypeVar, overload

from fill_assets.errors import UsageError

P = ParamSpec("P")
R = TypeVar("R")
AnyFunction = Callable[..., Any]
_ATTRIBUTE = "_fill_settings"
_CONSTANT = str | bytes | Number | date | time | timedelta | Enum | PurePath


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
    seen = (*_closed_over(called), *(called.__globals__.get(word) for word in called.__code__.co_names))
    return _marked(name, [_outline(called.__code__), called.__defaults__, _constant(seen)])


def bound_values(called: AnyFunction) -> str:
    """A digest of the constants that a closure or an object holds: two of one name may give different results."""
    return _marked("", list(_held(called, [])))


def _held(called: Any, visited: list[object]) -> Iterator[object]:
    """Also through decorators and the plain functions that it holds. An object that it only uses is left out."""
    if any(called is other for other in visited):
        return
    visited.append(called)
    if isinstance(called, functools.partial):
        yield from _held(called.func, visited)
        return
    if inspect.ismethod(called):
        yield _constant(_attributes(called.__self__))
        yield from _held(called.__func__, visited)
        return
    if inspect.isfunction(called):
        values = (*_closed_over(called), *(called.__defaults__ or ()), *(called.__kwdefaults__ or {}).values())
    else:
        values = _attributes(called)
    for value in values:
        yield _constant(value)
        if inspect.isroutine(value):
            yield name_of(value)
        if inspect.isfunction(value):
            yield from _held(value, visited)
    if hasattr(called, "__wrapped__"):
        yield from _held(called.__wrapped__, visited)


def _closed_over(called: Any) -> Iterator[object]:
    for cell in called.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:  # The variable is not yet set.
            yield None


def _attributes(owner: object) -> tuple[object, ...]:
    members = (member for kind in type(owner).__mro__ for member in vars(kind).items())
    slots = (name for name, member in members if isinstance(member, MemberDescriptorType) and name[:2] != "__")
    own = (value for name, value in getattr(owner, "__dict__", {}).items() if name[:2] != "__")
    return (*own, *(getattr(owner, name, None) for name in slots))


def _constant(value: object) -> object:
    """None for a list or a dict, since a function may well change it as it runs."""
    if isinstance(value, tuple):
        return list(map(_constant, value))
    return value if isinstance(value, _CONSTANT) else None


def _outline(code: CodeType) -> list[object]:
    return [code.co_code, code.co_names, *(_outline(c) if isinstance(c, CodeType) else c for c in code.co_consts)]


def _marked(name: str, parts: object) -> str:
    return f"{name}#{hashlib.sha256(ascii(parts).encode()).hexdigest()[:16]}"
