import os
import sys

import pytest


@pytest.fixture
def own_modules(world, tmp_path, monkeypatch):
    """A test of functions needs no lock, and the modules that it writes are forgotten after it."""
    del os.environ["SPICY_REGS_CATALOG_LOCK"]
    monkeypatch.setattr(sys, "path", list(sys.path))
    before = set(sys.modules)
    yield
    for name in sys.modules.keys() - before:
        if str(tmp_path) in repr(getattr(sys.modules[name], "__spec__", None)):
            del sys.modules[name]
