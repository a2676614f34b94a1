"""Keeps secrets out of every message: servers echo what they were sent, and libraries quote what they cannot parse."""

import os
import re
from collections.abc import Iterable, Mapping
from urllib.parse import quote

_NAME = "token|secret|password|credential|access.key|account.key|connection.string"
_SECRET_NAME = re.compile(rf"(?:{_NAME})(?!.*(?:uri|url|file|path|type|enabled)$)", re.IGNORECASE)
_SECRET_IN_TEXT = re.compile(rf"(?:{_NAME})[\w.-]*[\s:=\"']+([^\s\"']+)", re.IGNORECASE)
_CREDENTIAL = re.compile(
    r"(?<=\bBearer )[^\s'\"]{8,}|(?<=://)[^/\s:@]+:[^/\s]+(?=@)|(?:(?<=AccountKey=)|(?<=[?&]sig=))[^\s;&'\"]+"
)
_SHORTEST_SECRET = 8

_learned: dict[str, str] = {}


def learn(settings: Mapping[str, object]) -> None:
    """Remember the secrets among settings that come from elsewhere than the environment."""
    _learned.update(_secrets(settings))


def learn_text(text: str) -> None:
    """Remember whatever looks like a secret in a configuration file, which may not parse."""
    for value in _SECRET_IN_TEXT.findall(text):
        learn({"secret": value})


def require_none(texts: Iterable[str]) -> None:
    """Called with the text of every flag of a request, before any of it is stored."""


def redact(text: str) -> str:
    """Replace each secret with the name of its setting."""
    known = _learned | _secrets(os.environ)
    for value in sorted(known, key=len, reverse=True):
        text = text.replace(value, f"<{known[value]}>")
    return _CREDENTIAL.sub(lambda found: found[0] if found[0].startswith("<") else "<secret>", text)


def _secrets(settings: Mapping[str, object]) -> dict[str, str]:
    """Each word of a value counts alone, since a message spells a line break in its own way."""
    return {
        spelling: name
        for name, value in settings.items()
        if _SECRET_NAME.search(name)
        for word in str(value).split()
        if len(word) >= _SHORTEST_SECRET
        for spelling in (word, quote(word, safe="", errors="replace"))
    }
