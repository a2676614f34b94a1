"""The system's limit on the files and connections that this process has open."""

import os
import sys
from contextlib import ExitStack, suppress

from fill_assets.errors import is_out_of_descriptors

_SHARE = 4
"""Two threads may each hold a set of connections, while those of an earlier set are still closing."""
_FEW = 8


def connections_allowed(wanted: int) -> int:
    """How many of these connections may be open at once. The soft limit is raised for them, as far as it can be."""
    if sys.platform == "win32":
        return wanted
    import resource

    needed, limits = _SHARE * wanted, resource.getrlimit(resource.RLIMIT_NOFILE)
    soft, hard = (needed if limit == resource.RLIM_INFINITY else min(limit, needed) for limit in limits)
    if soft < hard:
        with suppress(ValueError, OSError):  # macOS has a lower ceiling than it states.
            resource.setrlimit(resource.RLIMIT_NOFILE, (hard, limits[1]))
            soft = hard
    return max(1, soft // _SHARE)


def are_used_up() -> bool:
    """For the error of a library, such as SQLite, that does not say why it cannot open a file."""
    try:
        with ExitStack() as opened:
            for _ in range(_FEW):
                opened.enter_context(open(os.devnull, "rb"))
    except OSError as error:
        return is_out_of_descriptors(error)
    return False
