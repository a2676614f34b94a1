"""Keeps secrets out of every message: servers echo what they were sent, and libraries quote what they cannot parse."""

import os
import re
from collections.abc import Mapping
from functools import lru_cache
from urllib.parse import quote, quote_plus, unquote, unquote_to_bytes

_SHORTEST_SECRET = 8
_HIDDEN = "<secret>"

_NAME = (
    "token(?!iz)|secret|passw(?:or)?d|passphrase|credential|connection.?string"
    "|(?:api|access|account|app|license|private|subscription).?key"
)
_WORD = "keys?|pass|(?<=.)pwd|pat|auth|authorization|bearer|jwt|cookie|sig|signature|salt|pepper|webhook"
_SECRET_NAME = re.compile(rf"{_NAME}|(?<![a-z])(?:{_WORD})(?![a-z])", re.IGNORECASE)
_HARMLESS_NAME = re.compile(
    "(?<!webhook.)ur[il]$|(?:file|path|type|enabled)$|[_.-](?:dir|sock|name|user|username|method|mode|columns?)$"
    "|(?<![a-z])(?:sort|partition|join|merge|foreign|unique|row|object|cache|public).keys?$|^primary.key$",
    re.IGNORECASE,
)
"""It says where a secret is or how it is used, or it is of a key that opens nothing."""

_SECRET_IN_TEXT = re.compile(rf"(?:{_NAME})[\w.-]*[\s:=\"']+([^\s\"']+)", re.IGNORECASE)
_CREDENTIAL = re.compile(
    r"(?<=\bBearer )[^\s'\"<\[][^\s'\"]{7,}"
    r"|(?<=://)[^/\s:@<\[]*:[^/\s]+(?=@)"
    r"|(?:(?<=AccountKey=)|(?<=[?&]sig=))[\w%+/][^\s;&'\"]*"
)
_URL_PASSWORD = re.compile(r"://[^/\s:@]*:([^/\s]+)@")
_VALUE = rf"(?P<value>[\w%.~+/=:@!-]{{{_SHORTEST_SECRET},}})"
_QUERY_PARAMETER = re.compile(rf"(?P<start>[?&](?:amp;)?(?P<name>[\w.-]+)=){_VALUE}")
_QUOTED_SETTING = re.compile(rf"(?P<start>(?<![\w.-])(?P<name>[\w.-]+)[\"']?\s*[:=]\s*b?[\"'](?:\w+ )?){_VALUE}")

_learned: dict[str, str] = {}
_with_passwords: dict[str, str] = {}
"""Each database's URL as it was given, by the URL that is stored and shown. Only this process ever holds it."""


def without_password(url: str) -> str:
    """Set a URL's password aside for `with_password`. Raise ValueError if it is not clear where the password ends."""
    scheme, _, rest = url.partition("://")
    login, at, place = rest.rpartition("@")
    if re.search("[/?]", login):
        raise ValueError
    user, _, password = login.partition(":")
    place, _, query = place.partition("?")
    parameters = [parameter.partition("=")[::2] for parameter in query.split("&") if parameter]
    parameters += [("password", password)] if password else []

    def joined(chosen: list[tuple[str, str]]) -> str:
        query = "&".join(f"{name}={quote(unquote_to_bytes(value), safe='/')}" for name, value in chosen)
        return f"{scheme}://{user.replace('@', '%40')}{at}{place}{'?' * bool(query)}{query}"

    public = joined([(name, value) for name, value in parameters if not _is_secret(unquote(name))])
    if (whole := joined(parameters)) != public:
        _with_passwords[public] = whole
    return public


def with_password(url: str) -> str:
    return _with_passwords.get(url, url)


def learn(settings: Mapping[str, object]) -> None:
    """Remember the secrets among settings that come from elsewhere than the environment."""
    _learned.update(_secrets(settings))


def learn_text(text: str) -> None:
    """Remember whatever looks like a secret in a configuration file, which may not parse."""
    for value in _SECRET_IN_TEXT.findall(text):
        learn({"secret": value})


def redact(text: str) -> str:
    """Replace each secret with the name of its setting."""
    known = _learned | _secrets(os.environ)
    for value in sorted(known, key=len, reverse=True):
        text = text.replace(value, f"<{known[value]}>")
    return _QUERY_PARAMETER.sub(_hidden_if_secret, _CREDENTIAL.sub(_HIDDEN, text))


def redact_foreign(text: str) -> str:
    """Redact what a user's own code said, whose secrets may be in no setting, and under any name in a URL's query."""
    text = _QUERY_PARAMETER.sub(rf"\g<start>{_HIDDEN}", redact(text))
    return _QUOTED_SETTING.sub(_hidden_if_secret, text)


def _hidden_if_secret(found: re.Match[str]) -> str:
    return found["start"] + _HIDDEN if _is_secret(found["name"]) else found[0]


def _is_secret(name: str) -> bool:
    return bool(_SECRET_NAME.search(name)) and not _HARMLESS_NAME.search(name)


def _secrets(settings: Mapping[str, object]) -> dict[str, str]:
    return {spelling: name for name, value in settings.items() for spelling in _spellings(name, str(value))}


@lru_cache(1_024)
def _spellings(name: str, value: str) -> frozenset[str]:
    """The ways in which a text may hold a setting's secrets. A URL may have some whatever its setting is called.

    Each word of a value counts alone too, since a message spells a line break in its own way.
    """
    in_url = _URL_PASSWORD.findall(value)
    in_url += [found["value"] for found in _QUERY_PARAMETER.finditer(value) if _is_secret(found["name"])]
    whole = [value.strip(), *value.split()] if _is_secret(name) else []
    secrets = {secret for secret in (*whole, *in_url, *map(unquote, in_url)) if len(secret) >= _SHORTEST_SECRET}
    return frozenset(
        spelling
        for secret in secrets
        for spelling in (
            secret,
            repr(secret)[1:-1],
            secret.replace("'", "''"),
            quote(secret, errors="replace"),
            quote(secret, safe="", errors="replace"),
            quote_plus(secret, errors="replace"),
        )
    )
