"""One object with copies of past fills' small files, so that an empty cache need not fetch them one by one.

A copy is used only while the bucket lists its file with the same ETag. A removal of such a file deletes the pack.
"""

from pathlib import Path

import msgspec

NAME = "pack"
FEWEST_FILES = 12
"""No more are fetched one by one before the pack is written anew."""
_NEVER_AS_BEFORE = ("prepares/*/prepare.json", "write-journal-*", "finished-*", "forgotten-*", "audit-*", "removed/*")
Copies = dict[str, tuple[str, bytes]]
"""The ETag and the content of each file, by its path in the work directory."""


def may_hold(path: Path) -> bool:
    return any(path.match(f"fill/{pattern}") for pattern in _NEVER_AS_BEFORE)


def encode(copies: Copies) -> bytes:
    return msgspec.msgpack.encode(copies)


def decode(content: bytes | None) -> Copies:
    try:
        return msgspec.msgpack.decode(content or b"", type=Copies)
    except msgspec.DecodeError:
        return {}
