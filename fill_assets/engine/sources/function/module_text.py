"""A function's module: importing it, and telling whether its text has changed."""

import hashlib
import importlib
import inspect
import os
import sys
from contextlib import suppress

from fill_assets.advice import Advice, Option
from fill_assets.engine.sources.function.calls import Failure
from fill_assets.engine.sources.function.settings import AnyFunction, definition_of
from fill_assets.errors import Refused, UsageError
from fill_assets.names import nearest


def imported(name: str) -> AnyFunction:
    """The current folder comes first for this import, and last for those that the function may make later."""
    module, _, path = name.partition(":")
    if not all(word.isidentifier() for word in (*module.split("."), *path.split("."))):
        raise UsageError(
            Advice("{} names {}, which cannot be imported.", Option("call"), repr(name)),
            "Write it as MODULE:FUNCTION, such as mylib.urls:host.",
        )
    sys.path.insert(0, here := os.getcwd())
    importlib.invalidate_caches()
    try:
        called: object = importlib.import_module(module)
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and f"{module}.".startswith(f"{error.name}."):
            raise Refused(
                f"There is no module {module}, in {here} or installed. Correct its name, without .py, or run from "
                "its folder."
            ) from None
        raise Refused(f"The module {module} does not import:{Failure.of(error)}Correct it.") from None
    finally:
        sys.path.remove(here)
        if here not in sys.path:
            sys.path.append(here)
    names = dir(called)
    for word in path.split("."):
        called = getattr(called, word, None)
    if not callable(called):
        raise Refused(f"The module {module} has no function {path}. {nearest(path, names)} Correct its name.")
    return called


def text_digest(name: str, called: AnyFunction) -> str | None:
    """Digest the modules that name and define a function, or return None if its text cannot be found.

    A notebook's module has no text, so there the function's own stands in.
    """
    definition, texts = definition_of(called), []
    for part in (sys.modules.get(name.partition(":")[0]), inspect.getmodule(definition), definition):
        with suppress(OSError, TypeError):
            texts.append(inspect.getsource(part) if part else "")
    return hashlib.sha256(ascii(texts).encode()).hexdigest() if any(texts) else None
