"""A work directory's lasting files under a prefix of a bucket: the key of each, and the ways there and back."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from fill_assets.storage.buckets import Objects, Raced
from fill_assets.storage.files import whole_file

_NAME = re.compile(r"\w[\w.=-]*(/\w[\w.=-]*)*")
_MOVED = {"fill/write-journal-": "journals/write-journal-", "fill/preimage/": "preimage/"}
"""The first release stored these two kinds of file, under these keys. Any other file's key is its own path."""
_MOST_RACES = 10


def is_plain(name: str) -> bool:
    """A name from a bucket becomes a local path only if it could be of our own making."""
    return bool(_NAME.fullmatch(name))


@dataclass(frozen=True)
class Remote:
    """Every method takes the path that a file has, or would have, below `root`."""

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
