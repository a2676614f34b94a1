"""Whether a module's file still holds the code that this process runs. Python imports a module only once."""

import importlib
import os
import sys
import time
from contextlib import suppress
from functools import cache
from types import ModuleType
from weakref import WeakKeyDictionary

import psutil

_loaded_after: WeakKeyDictionary[ModuleType, float] = WeakKeyDictionary()


def import_module(name: str) -> ModuleType:
    """Import it, and note the time for each module that this loads."""
    before, started = set(sys.modules), time.time()
    module = importlib.import_module(name)
    for new in map(sys.modules.get, set(sys.modules) - before):
        if isinstance(new, ModuleType):
            _loaded_after.setdefault(new, started)
    return module


def may_be_outdated(module: ModuleType | None) -> bool:
    """Its file has changed since the earliest time at which it can have been loaded."""
    path = getattr(module, "__file__", None)
    if module is None or path is None or not os.path.isfile(path):
        return False
    file = os.stat(path)
    changed_at = max(file.st_mtime, file.st_ctime)  # A copy may keep the mtime of its original.
    return changed_at > (_loaded_after.get(module) or _process_start())


@cache
def _process_start() -> float:
    """A forked process has its parent's command line, and its modules."""
    process = psutil.Process()
    with suppress(psutil.Error):
        while (parent := process.parent()) and parent.cmdline() == process.cmdline():
            process = parent
    return process.create_time()
