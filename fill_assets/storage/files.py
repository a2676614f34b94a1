"""Local files that are whole or absent, and JSON records that carry their format version."""

import hashlib
import io
import json
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, ClassVar, Protocol, TypeVar

import msgspec

from fill_assets.errors import Refused
from fill_assets.storage.formats import VERSION_KEY, Format

_MOST_TYPED_BYTES = 1 << 20
_TYPED_ENCODINGS = ["utf_8", "utf_16", "cp1252"]
_SEAL = "checksum"


class Record(Protocol):
    """A dataclass or struct that is stored as JSON. A field that a later version added has a default."""

    FORMAT: ClassVar[Format]


T = TypeVar("T", bound=Record)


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


def delete(path: Path) -> None:
    """A file or a folder, if it is there."""
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def as_builtins(record: object) -> Any:
    """A record as plain data. It may hold a pydantic model."""
    return msgspec.to_builtins(record, str_keys=True, enc_hook=lambda model: model.model_dump(mode="json"))


def encode_record(record: Record, indented: bool = False) -> bytes:
    fields = {VERSION_KEY: record.FORMAT.version, **as_builtins(record)}
    content = msgspec.json.encode({**fields, _SEAL: _seal(fields)} if record.FORMAT.sealed else fields)
    return msgspec.json.format(content) + b"\n" if indented else content


def decode_record(content: bytes, kind: type[T], place: object) -> T:
    try:
        fields = msgspec.json.decode(content, type=dict[str, Any])
        if VERSION_KEY not in fields:
            raise kind.FORMAT.damaged(place, "it states no format version")
        number = kind.FORMAT.require_readable(fields[VERSION_KEY], place)
        if _SEAL in fields and fields.pop(_SEAL) != _seal(fields):
            raise kind.FORMAT.damaged(place, "it does not match its checksum")
        if kind.FORMAT.upgrade and number < kind.FORMAT.version:
            fields = kind.FORMAT.upgrade(fields, number)
        return msgspec.convert(fields, kind, str_keys=True, dec_hook=lambda model, value: model.model_validate(value))
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise kind.FORMAT.damaged(place, str(error)) from None


def _seal(fields: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()[:16]


def write_record(path: Path, record: Record) -> None:
    write_bytes(path, encode_record(record, indented=True))


def read_record(path: Path, kind: type[T]) -> T:
    return decode_record(path.read_bytes(), kind, path)


def read_typed_text(path: Path) -> str:
    """A small file that a person wrote, such as a profile."""
    import charset_normalizer  # Most commands read no such file, and need not wait for it.

    if not path.is_file():
        raise Refused(f"There is no file {path}. Check the path.")
    if path.stat().st_size > _MOST_TYPED_BYTES:
        raise Refused(f"{path} is over the limit of 1 MiB. Check the path.")
    if (text := charset_normalizer.from_path(path, cp_isolation=_TYPED_ENCODINGS).best()) is None:
        raise Refused(f"{path} is not text. Save it as UTF-8.")
    return io.StringIO(str(text), newline=None).read()


_sha256_by_stamp: dict[tuple[int, ...], str] = {}


def sha256_of(path: Path, recall: bool = False) -> str:
    """With `recall`, a file whose size and time are as when it was last hashed is not read. No gate may rely on it."""
    with path.open("rb") as file:
        found = os.fstat(file.fileno())
        stamp = found.st_dev, found.st_ino, found.st_size, found.st_mtime_ns
        if not (recall and stamp in _sha256_by_stamp):
            _sha256_by_stamp[stamp] = hashlib.file_digest(file, "sha256").hexdigest()
        return _sha256_by_stamp[stamp]


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")
