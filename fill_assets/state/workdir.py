"""The work directory: the place of every stored file, and the mutex over `fill/`."""

import os
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

from filelock import BaseFileLock, FileLock, Timeout

from fill_assets.errors import Refused
from fill_assets.storage.files import delete, read_record, write_bytes
from fill_assets.storage.formats import Format

if TYPE_CHECKING:
    from fill_assets.state.cache import Cache

_SCHEME = re.compile(r"[a-zA-Z][a-zA-Z0-9+.-]+:/")
"""With one slash, since that is what a Path makes of a URL."""


@dataclass(frozen=True)
class Sandbox:
    """A local catalog and archive. The paths are absolute, as are those in an Iceberg table."""

    FORMAT: ClassVar[Format] = Format(2, "Build a new sandbox in another work directory.")

    root: str
    archive: str
    table: str = "default.comments"


def _below_root(name: str) -> cached_property[Path]:
    return cached_property(lambda work: work.root / name)


@dataclass(frozen=True)
class WorkDir:
    root: Path
    cache: "Cache | None" = None
    """Set when the work directory is a URL. `root` is then only its cache."""

    plans = _below_root("plan")
    parts = _below_root("parts")
    unreadable = _below_root("read/unreadable")
    profiles = _below_root("profiles")
    fetched_reads = _below_root("reads.parquet")
    fetched_record = _below_root("fetched.json")
    lock_record = _below_root("lock/lock.json")
    fill = _below_root("fill")
    prepares = _below_root("fill/prepares")
    preimages = _below_root("fill/preimage")
    results = _below_root("results")
    """A function's results. Store each with `keep`, and bring them back with `fetch_folder`."""
    saved_values = _below_root("values")
    report = _below_root("report.html")
    dagster_home = _below_root("dagster")
    sandbox_record = _below_root("sandbox/sandbox.json")
    manifest = _below_root("manifest.parquet")

    @classmethod
    def at(cls, location: str | Path) -> "WorkDir":
        """The work directory in a folder or at a URL, as it is now."""
        work = cls.named(location)
        if work.root.is_file():
            raise Refused(f"{work.root} is a file. Name a folder as the work directory.")
        if work.cache:
            # While a command on this machine is at work, the cache is as new as that command's view.
            with work._refreshing(), suppress(Timeout), work._mutex(work.fill):
                work.cache.refresh()
        return work

    @classmethod
    def named(cls, location: str | Path) -> "WorkDir":
        """As `at`, but no bucket is asked, so fill/ may be out of date."""
        if not _SCHEME.match(stated := str(location).strip()):
            return cls(Path(location).expanduser().resolve())
        from fill_assets.state.cache import Cache  # A folder's commands need not wait for the clouds' libraries.

        cache = Cache.of(stated)
        return cls(cache.remote.root, cache)

    @property
    def location(self) -> str:
        """What names it in a command."""
        return self.cache.url if self.cache else str(self.root)

    def create(self) -> None:
        """It will hold cell values, so a new one is for its owner alone."""
        self.root.mkdir(0o700, parents=True, exist_ok=True)

    def keep(self, path: Path) -> None:
        """Store a file that will never change. It is in the bucket when this returns."""
        if self.cache:
            self.cache.remote.keep(path)

    def take_turn(self) -> None:
        """Stop if another machine has written since this one entered `exclusive`. Otherwise stop any other."""
        if self.cache:
            self.cache.take_turn()

    def write(self, path: Path, content: bytes) -> None:
        """Write a small file of fill/ whole, within `exclusive`."""
        if self.cache:
            self.cache.take_turn()
            self.cache.replace(path, content)
        else:
            write_bytes(path, content)

    def update(self, path: Path, change: Callable[[bytes], bytes]) -> None:
        """Change a small file of fill/ without stopping another machine. One that is absent counts as empty."""
        if self.cache:
            write_bytes(path, self.cache.remote.update(path, change) or b"")
        else:
            write_bytes(path, change(path.read_bytes() if path.exists() else b""))

    def holds(self, path: Path) -> bool:
        return path.exists() or bool(self.cache and self.cache.remote.holds(path))

    def fetch(self, path: Path) -> Path:
        """Bring a kept file to this machine, if there is such a file."""
        if self.cache and not path.exists() and self.cache.remote.holds(path):
            self.cache.remote.fetch(path)
        return path

    def fetch_folder(self, folder: Path) -> list[Path]:
        """Bring every kept file of a folder to this machine, and list the folder's files."""
        if self.cache:
            for path in self.cache.remote.listing(folder):
                if not path.exists():
                    self.cache.remote.fetch(path)
        return sorted(path for path in folder.rglob("[!.]*") if path.is_file())

    def remove(self, *paths: Path) -> None:
        """Delete these files or folders for good: here, in the bucket, and in each other cache on its next use."""
        if self.cache and paths:
            self.cache.remove(paths)
        for path in paths:
            delete(path)

    def staged(self, profile: str) -> Path:
        return self.root / "staged" / profile

    def sandbox(self) -> Sandbox | None:
        return read_record(self.sandbox_record, Sandbox) if self.sandbox_record.is_file() else None

    @contextmanager
    def new_sandbox(self) -> Iterator[Path]:
        """The folder of a sandbox that the block builds. It is removed if the block fails."""
        root = self.sandbox_record.parent
        if self.cache:
            raise Refused(f"A sandbox is local, and {self.location} is not. Name a folder as the work directory.")
        if self.sandbox():
            raise Refused(f"{self.root} already holds a sandbox. Use it as it is, or name another work directory.")
        if taken := [path for path in (self.plans, self.fill, self.manifest, root) if path.exists()]:
            raise Refused(f"{taken[0]} exists, and a sandbox would take over its work. Name another work directory.")
        if "#" in str(root) or "?" in str(root):
            raise Refused(
                f"A local Iceberg table cannot have # or ? in its path ({root}). Name another work directory."
            )
        self.create()
        root.mkdir()
        try:
            yield root
        except BaseException:
            shutil.rmtree(root, ignore_errors=True)
            self.manifest.unlink(missing_ok=True)
            raise

    def free_bytes(self) -> int:
        return shutil.disk_usage(next(path for path in (self.root, *self.root.parents) if path.exists())).free

    @contextmanager
    def exclusive(self, folder: Path) -> Iterator[None]:
        """Keep other processes out of `folder`. The kernel lets go when the holder dies."""
        self.create()
        folder.mkdir(parents=True, exist_ok=True)
        with ExitStack() as held:
            with self._refreshing():
                try:
                    held.enter_context(self._mutex(folder))
                except Timeout:
                    raise Refused(f"Another command is at work in {folder}. Wait for it to end, then rerun.") from None
                if self.cache and folder == self.fill:
                    self.cache.refresh(may_write=True)
            yield

    def is_busy(self) -> bool:
        """Whether a command on this machine is at work in fill/. One that starts meanwhile waits for this look."""
        if not os.access(self.fill, os.W_OK):
            return False
        with self._refreshing(), suppress(Timeout), self._mutex(self.fill):
            return False
        return True

    def _mutex(self, folder: Path) -> BaseFileLock:
        return FileLock(self.root / f".{folder.name}.lock", blocking=False)

    def _refreshing(self) -> BaseFileLock:
        """Whoever takes a mutex waits for this first, and so is never refused because of a mere reader."""
        self.create()
        return FileLock(self.root / ".refresh.lock")


@contextmanager
def scratch_folder(path: Path) -> Iterator[Path]:
    """An empty folder for the length of the block. What a killed run left in it is cleared first."""
    shutil.rmtree(path, ignore_errors=True)
    path.mkdir(parents=True)
    try:
        yield path
    finally:
        shutil.rmtree(path, ignore_errors=True)
