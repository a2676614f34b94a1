"""Holds the encryption that a catalog asks for against what its FileIO will send. No I/O."""

import re

from pyiceberg.io import FileIO
from pyiceberg.io.fsspec import FsspecFileIO

from fill_assets.errors import Refused

_ALGORITHM, _KEY = "s3.server-side-encryption", "s3.sse-kms-key-id"
"""The only two that pyiceberg sends, and only through fsspec."""
_SETTING = re.compile(r"(s3|s3a|fs|hadoop|gcs|adls|client)\.(.*[.-])?(sse|kms|encryption)([.-].*)?|encryption\.key-id")
_TYPE = "s3.sse.type"
_ALGORITHM_OF_TYPE = {"s3": "AES256", "kms": "aws:kms", "dsse-kms": "aws:kms:dsse"}
_KEY_SPELLINGS = (_KEY, "s3.sse.key", "s3.sse.kms-key-id")


def encryption_settings(io: FileIO) -> dict[str, str]:
    """Those that ask for encryption, in the spelling of any engine."""
    settings = {name: str(value).strip() for name, value in io.properties.items() if _SETTING.fullmatch(name.lower())}
    return {name: value for name, value in settings.items() if value.lower() not in ("", "none", "false")}


def require_encryption_as_asked(io: FileIO) -> None:
    """Values are never quoted, since a customer's key is a secret."""
    asked = encryption_settings(io)
    sent = {name: asked.get(name) for name in (_ALGORITHM, _KEY)} if isinstance(io, FsspecFileIO) else {}
    needed = {name: _in_pyicebergs_terms(name, value) for name, value in asked.items()}
    if unknown := [name for name, setting in needed.items() if setting is None]:
        raise Refused(
            f"The catalog asks for encryption with {', '.join(unknown)}, which pyiceberg cannot apply to a new file. "
            "Fill this table with an engine that can."
        )
    if ignored := {name: setting for name, setting in needed.items() if setting and sent.get(setting[0]) != setting[1]}:
        also = "".join(
            f", and {own} to {value if name == _TYPE else f'the value of {name}'}"
            for name, (own, value) in ignored.items()
            if own != name
        )
        raise Refused(
            f"The catalog asks for encryption with {', '.join(ignored)}, which its FileIO would ignore. Install "
            f"fill-comment-fields[s3fs], and set the catalog's py-io-impl to pyiceberg.io.fsspec.FsspecFileIO{also}."
        )


def _in_pyicebergs_terms(name: str, value: str) -> tuple[str, str] | None:
    if name == _TYPE and value.lower() in _ALGORITHM_OF_TYPE:
        return _ALGORITHM, _ALGORITHM_OF_TYPE[value.lower()]
    if name in _KEY_SPELLINGS:
        return _KEY, value
    return (name, value) if name == _ALGORITHM else None
