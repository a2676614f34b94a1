"""The spellings that typed attributes are read from and written in."""

import json
import re
from datetime import datetime

_INSTANT = re.compile(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\dZ", re.ASCII)

compact_json = json.JSONEncoder(separators=(",", ":"), sort_keys=True).encode
"""Compact, key-sorted ASCII JSON."""


def fitting(value: int, bits: int = 32) -> int:
    if not -(1 << bits - 1) <= value < 1 << bits - 1:
        raise ValueError(f"expected a {bits}-bit integer")
    return value


def to_instant(text: str) -> datetime:
    """A UTC timestamp, from the one spelling that the source uses."""
    if not _INSTANT.fullmatch(text):
        raise ValueError("expected YYYY-MM-DDTHH:MM:SSZ")
    return datetime.fromisoformat(text)
