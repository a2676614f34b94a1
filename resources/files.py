"""Local files that are whole or absent, and JSON records that carry their format version."""

import hashlib
import io
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import TypeVar

import charset_normalizer
import msgspec

from resources.errors import Refused, require_version

FORMAT_VERSION = 1
"""The version of every stored format; docs/formats.md lists them."""

_MOST_TYPED_BYTES = 1 << 20
_TYPED_ENCODINGS = ["utf_8", "utf_16", "cp1252"]

T = TypeVar("T")


class _Versioned(msgspec.Struct):
    format_version: int | None = None


def sync(path: Path) -> None:
    """Flush a file, or a directory's entries, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def whole_file(path: Path) -> Iterator[Path]:
    """Yield a scratch path that becomes `path`, durably, only if the block finishes."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{secrets.token_hex(6)}.partial")
    try:
        yield scratch
        sync(scratch)
        scratch.replace(path)
        sync(path.parent)
    finally:
        scratch.unlink(missing_ok=True)


def write_bytes(path: Path, content: bytes) -> None:
    with whole_file(path) as scratch:
        scratch.write_bytes(content)


def encode_record(record: object) -> bytes:
    return msgspec.json.encode({"format_version": FORMAT_VERSION, **msgspec.to_builtins(record)})


def decode_record(content: bytes, kind: type[T], source: object) -> T:
    try:
        require_version(msgspec.json.decode(content, type=_Versioned).format_version, FORMAT_VERSION, source)
        return msgspec.json.decode(content, type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise Refused(f"{source} is damaged ({error}). Restore it from a copy, or redo the step.") from None


def write_record(path: Path, record: object) -> None:
    write_bytes(path, msgspec.json.format(encode_record(record)) + b"\n")


def read_record(path: Path, kind: type[T]) -> T:
    return decode_record(path.read_bytes(), kind, path)


def read_typed_text(path: Path) -> str:
    """A small file that a person wrote, such as a profile."""
    if not path.is_file():
        raise Refused(f"There is no file {path}. Check the path.")
    if path.stat().st_size > _MOST_TYPED_BYTES:
        raise Refused(f"{path} is over the limit of 1 MiB. Check the path.")
    if (text := charset_normalizer.from_path(path, cp_isolation=_TYPED_ENCODINGS).best()) is None:
        raise Refused(f"{path} is not text. Save it as UTF-8.")
    return io.StringIO(str(text), newline=None).read()


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")
