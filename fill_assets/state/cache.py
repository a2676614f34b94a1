"""The local disk as a cache of a work directory that is a URL. Every change reaches the bucket first.

No machine holds a lock, so one that dies blocks nobody. Each change begins by replacing the object `turn`, on the
condition that it is as this machine last saw it. Of two machines at work, the one that has missed a change stops.
"""

import hashlib
import re
import secrets
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import msgspec
from platformdirs import user_cache_path

from fill_assets.advice import SEE_STATUS
from fill_assets.errors import Refused, UsageError
from fill_assets.executor import in_order, threads
from fill_assets.state import pack
from fill_assets.storage.buckets import CloudBucket, Objects, Raced
from fill_assets.storage.files import decode_record, delete, encode_record, read_record, whole_file, write_bytes
from fill_assets.storage.formats import Format

_NAME = re.compile(r"\w[\w.=-]*(/\w[\w.=-]*)*")
_MOVED = {"fill/write-journal-": "journals/write-journal-", "fill/preimage/": "preimage/"}
"""The first release stored these two kinds of file, under these keys. Any other file's key is its own path."""
_MOST_RACES = 10


def is_plain(name: str) -> bool:
    """A name from a bucket becomes a local path only if it could be of our own making."""
    return bool(_NAME.fullmatch(name))


@dataclass(frozen=True)
class Remote:
    """The lasting files under a prefix of a bucket: the key of each, and the ways there and back.

    Every method takes the path that a file has, or would have, below `root`.
    """

    objects: Objects
    prefix: str
    root: Path

    def listing(self, folder: Path) -> dict[Path, str]:
        """The ETags of the files in a folder, at any depth. Journals and pre-images are not among those of fill/."""
        return self._listed(self._key(folder / "_").removesuffix("_"))

    def journals(self) -> dict[Path, str]:
        listed = self._listed(self._prefixed("journals/"))
        return {path: etag for path, etag in listed.items() if path.match("fill/write-journal-*.jsonl")}

    def read(self, path: Path) -> bytes | None:
        stored = self.objects.get(self._key(path))
        return stored.content if stored else None

    def update(self, path: Path, change: Callable[[bytes], bytes | None]) -> bytes | None:
        """Replace a small file by what `change` makes of it, unless that is None. No other writer's change is lost."""
        key, sent, races = self._key(path), None, 0
        while True:
            stored = self.objects.get(key)
            if stored and stored.content == sent:  # The write had landed, and only its answer was lost.
                return sent
            if (sent := change(stored.content if stored else b"")) is None:
                return None
            try:
                self.objects.put(key, sent, stored)
            except Raced:
                if (races := races + 1) == _MOST_RACES:
                    raise
            else:
                return sent

    def keep(self, path: Path, checksum: str = "") -> None:
        self.objects.upload(path, self._key(path), checksum)

    def checksum(self, path: Path) -> str | None:
        return self.objects.checksum(self._key(path))

    def holds(self, path: Path) -> bool:
        return self.checksum(path) is not None

    def fetch(self, path: Path) -> None:
        with whole_file(path) as scratch:
            self.objects.download(self._key(path), scratch)

    def delete(self, path: Path) -> None:
        """A file, or a folder with all that is in it."""
        for each in (*self.listing(path), path):
            self.objects.delete(self._key(each))

    def _prefixed(self, name: str) -> str:
        return f"{self.prefix}/{name}" if self.prefix else name

    def _key(self, path: Path) -> str:
        return self._prefixed(_renamed(path.relative_to(self.root).as_posix(), _MOVED))

    def _listed(self, folder: str) -> dict[Path, str]:
        back = {key: name for name, key in _MOVED.items()}
        names = {key.removeprefix(self._prefixed("")): etag for key, etag in self.objects.listing(folder).items()}
        return {self.root / _renamed(name, back): etag for name, etag in names.items() if is_plain(name)}


def _renamed(name: str, starts: dict[str, str]) -> str:
    return next((new + name.removeprefix(old) for old, new in starts.items() if name.startswith(old)), name)


_URL = re.compile(r"(s3|gs|az)://([a-z0-9][\w.-]*)((?:/[\w=+-][\w.=+-]*)*)/*", re.ASCII)
_TURN, _REMOVALS = "turn", "fill/removed"
_PACK_IS_DUE = ".pack-is-due"


class Overtaken(Refused):
    """Another machine has changed the work directory since this one read it."""


@dataclass(frozen=True)
class Removal:
    """Tells each cache, once, to drop these files and folders."""

    FORMAT: ClassVar[Format] = Format(1, "Delete it from the bucket.")

    paths: list[str]


@dataclass(frozen=True)
class Cache:
    url: str
    remote: Remote

    @classmethod
    def of(cls, stated: str) -> "Cache":
        if not (parts := _URL.fullmatch(stated)):
            raise UsageError(
                f"{stated.partition('?')[0]} cannot be a work directory. Give a folder, or s3://, gs:// or az:// with "
                "a bucket and a prefix of letters, digits and the signs . _ = + - /."
            )
        scheme, bucket, path = parts.groups()
        url = f"{scheme}://{bucket}{path}"
        root = user_cache_path("fill-comment-fields").resolve() / hashlib.sha256(url.encode()).hexdigest()[:24]
        return cls(url, Remote(CloudBucket(scheme, bucket), path.lstrip("/"), root))

    def refresh(self, may_write: bool = False) -> None:
        """Make fill/ what the bucket has. A prepare's tables and the builds are fetched only when they are needed."""
        root = self.remote.root
        fill, index = root / "fill", root / ".fetched.json"
        turn = self.remote.read(root / _TURN)
        listed = self.remote.listing(fill) | self.remote.journals()
        known: dict[str, str] = {}
        with suppress(FileNotFoundError, msgspec.DecodeError):
            known = msgspec.json.decode(index.read_bytes(), type=dict[str, str])

        def stamp(path: Path) -> str:
            return f"{listed[path]} {path.stat().st_size} {path.stat().st_mtime_ns}" if path.exists() else ""

        small = [path for path in listed if not path.match("prepares/*/*.parquet")]
        changed = [path for path in small if not path.exists() or known.get(str(path)) != stamp(path)]
        fetched = self._fetched({path: listed[path] for path in changed})
        for path, content in fetched.items():
            if content and path.parent == root / _REMOVALS and not path.exists():
                for name in filter(is_plain, decode_record(content, Removal, f"{self.url}/{path.name}").paths):
                    delete(root / name)
        for path, content in fetched.items():
            if content is not None:
                write_bytes(path, content)
        for top in fill.glob("*"):
            for path in () if top.name == "preimage" else (top, *top.rglob("*")):
                if path.is_file() and path not in listed:
                    path.unlink(missing_ok=True)
        if changed:
            write_bytes(index, msgspec.json.encode({str(path): stamp(path) for path in small}))
        write_bytes(root / _TURN, turn or b"")
        if may_write and (root / _PACK_IS_DUE).exists():
            self._write_pack(listed)

    def _fetched(self, etags: dict[Path, str]) -> dict[Path, bytes | None]:
        root = self.remote.root
        copies = pack.decode(self.remote.read(root / pack.NAME)) if len(etags) > pack.FEWEST_FILES else {}
        found: dict[Path, bytes | None] = {
            root / name: content for name, (etag, content) in copies.items() if etags.get(root / name) == etag
        }
        others = [path for path in etags if path not in found]
        if sum(map(pack.may_hold, others)) > pack.FEWEST_FILES:
            write_bytes(root / _PACK_IS_DUE, b"")
        with threads(16) as pool:
            return found | dict(zip(others, in_order(self.remote.read, others, pool), strict=True))

    def _write_pack(self, listed: dict[Path, str]) -> None:
        """A removal is announced before it deletes the pack. So a later one either deletes it or is seen here."""
        root = self.remote.root
        removals = {path for path in listed if path.parent == root / _REMOVALS and path.exists()}
        removed = {root / name for path in removals for name in read_record(path, Removal).paths}
        kept = (path for path in listed if pack.may_hold(path) and removed.isdisjoint((path, *path.parents)))
        copies = {
            path.relative_to(root).as_posix(): (listed[path], path.read_bytes()) for path in kept if path.exists()
        }
        self.remote.update(root / pack.NAME, lambda _: pack.encode(copies))
        if self.remote.listing(root / _REMOVALS).keys() - removals:
            self.remote.delete(root / pack.NAME)
        (root / _PACK_IS_DUE).unlink(missing_ok=True)

    def take_turn(self) -> None:
        self.replace(self.remote.root / _TURN, secrets.token_hex(16).encode())

    def replace(self, path: Path, content: bytes) -> None:
        """Write a small file, if the bucket's is still the one that is here."""
        seen = path.read_bytes() if path.exists() else b""
        if self.remote.update(path, lambda stored: content if stored == seen else None) is None:
            raise Overtaken(
                f"Another machine is at work in {self.url}, so this one has stopped. Nothing is lost.", SEE_STATUS
            )
        write_bytes(path, content)

    def remove(self, paths: tuple[Path, ...]) -> None:
        record = self.remote.root / _REMOVALS / f"{secrets.token_hex(8)}.json"
        content = encode_record(Removal([path.relative_to(self.remote.root).as_posix() for path in paths]))
        self.remote.update(record, lambda _: content)
        if any(pack.may_hold(path) or pack.may_hold(path / "prepare.json") for path in paths):
            self.remote.delete(self.remote.root / pack.NAME)
        for path in paths:
            self.remote.delete(path)
            delete(path)
        write_bytes(record, content)
