"""The `function` decorator, and what a callable declares of itself. It imports nothing heavy."""

import functools
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal, ParamSpec, TypeVar, overload

from fill_assets.errors import UsageError

P = ParamSpec("P")
R = TypeVar("R")
AnyFunction = Callable[..., Any]
_ATTRIBUTE = "_fill_settings"
_RATE = re.compile(r"\s*(\d+(?:\.\d+)?)\s*/\s*([a-z]+)\s*")
_SECONDS = {"s": 1, "sec": 1, "second": 1, "m": 60, "min": 60, "minute": 60, "h": 3_600, "hour": 3_600}


@dataclass(frozen=True)
class FunctionSettings:
    batch: int | None = None
    returns: object = None
    retries: int = 0
    on_error: str = "fail"
    concurrency: int = 1
    version: str | int | None = None
    pure: bool = False
    rate: str | None = None

    def __post_init__(self) -> None:
        for name, least in (("batch", 1), ("retries", 0), ("concurrency", 1)):
            value = getattr(self, name)
            if (name, value) != ("batch", None) and not (type(value) is int and value >= least):
                raise UsageError(f"{name} is {value!r}. Give a whole number of at least {least}.")
        if self.on_error not in ("skip", "fail"):
            raise UsageError(f'on_error is {self.on_error!r}. Give "skip" or "fail".')
        if not isinstance(self.pure, bool):
            raise UsageError(f"pure is {self.pure!r}. Give True or False.")
        if self.rate is not None and not self.interval:
            raise UsageError(
                f'rate is {self.rate!r}. Give the most calls in a time, as in "50/s", "600/min" or "90/h".'
            )

    @property
    def interval(self) -> float:
        """The seconds from one call to the next at the rate, or 0 without one."""
        parts = _RATE.fullmatch(str(self.rate))
        return _SECONDS.get(parts[2], 0) / float(parts[1]) if parts and float(parts[1]) else 0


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
    rate: str | None = None,
    version: str | int | None = None,
    pure: bool = False,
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
    rate: str | None = None,
    version: str | int | None = None,
    pure: bool = False,
) -> AnyFunction:
    """Say how a fill calls a function, whose parameters name the columns that it is given.

    With `batch`, it takes Arrow arrays of at most that many rows, and returns as many results. `returns` is the type
    of a column that is to be added. A call that raises is made `retries` more times, and then stops the fill or, with
    `on_error="skip"`, leaves its row. At most `concurrency` calls run at once, and they begin no faster than `rate`,
    such as "50/s". A new `version` discards the checkpoint of an unfinished fill. With `pure`, rows that have equal
    inputs may share a call. The function may be async.
    """
    settings = FunctionSettings(batch, returns, retries, on_error, concurrency, version, pure, rate)

    def decorated(inner: AnyFunction) -> AnyFunction:
        if not callable(inner):
            raise UsageError(f"{inner!r} is not a function. Give each setting by its name, as in batch=256.")

        @functools.wraps(inner)
        def outer(*arguments: Any, **named: Any) -> Any:
            return inner(*arguments, **named)

        setattr(outer, _ATTRIBUTE, settings)
        return outer

    return decorated if plain is None else decorated(plain)


def settings_of(called: AnyFunction) -> FunctionSettings:
    own = getattr(called, _ATTRIBUTE, None)
    if isinstance(own, FunctionSettings):
        return own
    return settings_of(called.func) if isinstance(called, functools.partial) else FunctionSettings()


def name_of(called: AnyFunction) -> str:
    """Spell it as MODULE:FUNCTION. That is only a label: any number of functions may have the same."""
    named = definition_of(called)
    return f"{getattr(named, '__module__', None) or 'builtins'}:{named.__qualname__}"


def definition_of(called: AnyFunction) -> AnyFunction:
    """Find the function or the class that was written, inside any partials and decorators."""
    *_, innermost = _layers(called)
    return innermost if hasattr(innermost, "__qualname__") else type(innermost)


def bound_names(called: AnyFunction) -> set[str]:
    """Name the parameters that a partial has given a value by name."""
    return {name for layer in _layers(called) if isinstance(layer, functools.partial) for name in layer.keywords}


def _layers(called: AnyFunction) -> Iterator[AnyFunction]:
    yield called
    if isinstance(called, functools.partial):
        yield from _layers(called.func)
    elif hasattr(called, "__wrapped__"):
        yield from _layers(called.__wrapped__)
