"""The first moments of a command, in which nothing has been done that an interrupt would have to clean up."""

import gc
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def importing() -> Iterator[None]:
    """Ctrl-C ends the process at once here: inside an import, it would surface as some library's traceback."""

    def stop(number: int, frame: object) -> None:
        os.write(2, b"Stopped: Interrupted before anything was done.\n")
        os._exit(3)

    previous = {number: signal.signal(number, stop) for number in (signal.SIGINT, signal.SIGTERM)}
    modules = len(sys.modules)
    gc.disable()  # Collecting among the objects of an import frees nothing, and takes a third of its time.
    try:
        yield
    finally:
        if len(sys.modules) > modules:
            gc.freeze()
        gc.enable()
        for number, handler in previous.items():
            signal.signal(number, handler)
