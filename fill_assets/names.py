"""Matches the names that people type with those that a table or a file has."""

import difflib
from collections.abc import Collection, Iterable

from fill_assets.errors import Refused


def alike(name: str, names: Iterable[str]) -> list[str]:
    """Those of `names` that are `name`, whatever their letter case and surrounding spaces."""
    return [other for other in names if other.strip().casefold() == name.strip().casefold()]


def matching_name(name: str, names: Collection[str]) -> str | None:
    """The one of `names` that `name` stands for: that of the same spelling, or else the only one that is alike."""
    if exact := [spelling for spelling in (name, name.strip()) if spelling in names]:
        return exact[0]
    return found[0] if len(found := alike(name, names)) == 1 else None


def require_unambiguous(name: str, names: Collection[str]) -> None:
    if matching_name(name, names) is None and (found := alike(name, names)):
        raise Refused(f"The name {name} could be {' or '.join(found)}. Spell it exactly as one of them.")


def nearest(name: str, names: Iterable[str]) -> str:
    """A sentence that offers other names."""
    known = {other.casefold(): other for other in names}
    close = difflib.get_close_matches(name.casefold(), known, n=3, cutoff=0.5)
    if close:
        return f"The nearest names are {', '.join(known[other] for other in close)}."
    return f"It has {', '.join(list(known.values())[:12]) or 'none'}{', ...' if len(known) > 12 else ''}."
