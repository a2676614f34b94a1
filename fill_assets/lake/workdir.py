"""The work directory: the place of every stored file, and the mutex over `fill/`."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from filelock import FileLock, Timeout

from fill_assets.errors import Refused
from fill_assets.lake.files import read_record
from fill_assets.lake.formats import Format


@dataclass(frozen=True)
class Sandbox:
    """A local catalog and archive. The paths are absolute, as are those in an Iceberg table."""

    FORMAT: ClassVar[Format] = Format(2, "Build a new sandbox in another work directory.")

    root: str
    archive: str
    table: str = "default.comments"


@dataclass(frozen=True)
class WorkDir:
    root: Path

    @classmethod
    def at(cls, location: str | Path) -> "WorkDir":
        return cls(Path(location).expanduser().resolve())

    @property
    def plans(self) -> Path:
        return self.root / "plan"

    @property
    def parts(self) -> Path:
        return self.root / "parts"

    @property
    def unreadable(self) -> Path:
        return self.root / "read" / "unreadable"

    @property
    def profiles(self) -> Path:
        return self.root / "profiles"

    @property
    def fetched_reads(self) -> Path:
        return self.root / "reads.parquet"

    @property
    def fetched_record(self) -> Path:
        return self.root / "fetched.json"

    @property
    def lock_record(self) -> Path:
        return self.root / "lock" / "lock.json"

    @property
    def fill(self) -> Path:
        return self.root / "fill"

    @property
    def preimages(self) -> Path:
        return self.fill / "preimage"

    @property
    def dagster_home(self) -> Path:
        return self.root / "dagster"

    @property
    def sandbox_record(self) -> Path:
        return self.root / "sandbox" / "sandbox.json"

    @property
    def manifest(self) -> Path:
        return self.root / "manifest.parquet"

    @property
    def location(self) -> str:
        """What names it in a command."""
        return str(self.root)

    def remove(self, *paths: Path) -> None:
        """Delete these files or folders for good."""
        for path in paths:
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink(missing_ok=True)

    def staged(self, profile: str) -> Path:
        return self.root / "staged" / profile

    def sandbox(self) -> Sandbox | None:
        return read_record(self.sandbox_record, Sandbox) if self.sandbox_record.is_file() else None

    @contextmanager
    def new_sandbox(self) -> Iterator[Path]:
        """The folder of a sandbox that the block builds. It is removed if the block fails."""
        root = self.sandbox_record.parent
        if self.sandbox():
            raise Refused(f"{self.root} already holds a sandbox. Use it as it is, or name another work directory.")
        if taken := [path for path in (self.plans, self.fill, self.manifest, root) if path.exists()]:
            raise Refused(f"{taken[0]} exists, and a sandbox would take over its work. Name another work directory.")
        if "#" in str(root) or "?" in str(root):
            raise Refused(
                f"A local Iceberg table cannot have # or ? in its path ({root}). Name another work directory."
            )
        root.mkdir(parents=True)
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
        folder.mkdir(parents=True, exist_ok=True)
        mutex = FileLock(self.root / f".{folder.name}.lock", blocking=False)
        try:
            mutex.acquire()
        except Timeout:
            raise Refused(f"Another command is at work in {folder}. Wait for it to end, then rerun.") from None
        try:
            yield
        finally:
            mutex.release()


@contextmanager
def scratch_folder(path: Path) -> Iterator[Path]:
    """An empty folder for the length of the block. What a killed run left in it is cleared first."""
    shutil.rmtree(path, ignore_errors=True)
    path.mkdir(parents=True)
    try:
        yield path
    finally:
        shutil.rmtree(path, ignore_errors=True)
