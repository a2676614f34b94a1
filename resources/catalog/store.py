"""The table's files in storage, with retries and with vended credentials renewed along the way."""

import io
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, TypeVar

import pyarrow as pa
import pyarrow.fs
import xxhash
from pyiceberg.io.pyarrow import PyArrowFileIO
from tenacity import RetryCallState, Retrying, stop_after_attempt, wait_exponential

from resources.errors import Refused, StorageError, first_line
from resources.http import retries
from resources.workers import in_order, threads

T = TypeVar("T")

_LOOKS_FOR_A_FILE = 3
"""Storage has been known to answer 404 for a file that it has."""
_RANGE_BYTES = 16 << 20
_RANGES_AHEAD = 4
_HASHED_BYTES = 1 << 20


class MissingFile(StorageError):
    """Storage answered, and the file is not there."""


class DamagedFile(Refused):
    """A file is not the Parquet file that the table says it is."""


UNREADABLE = (MissingFile, DamagedFile)
"""What no retry mends."""


class Store:
    def __init__(self, file_io: PyArrowFileIO, renew: Callable[[], PyArrowFileIO]) -> None:
        self.io = file_io
        self._renew = renew

    def retrying(self, action: Callable[[], T], what: str) -> T:
        """Run `action`, with fresh credentials after each failure, since an expired one looks like any other."""

        def pause_and_renew(seconds: float) -> None:
            time.sleep(seconds)
            self.io = self._renew()

        def again(attempt: RetryCallState) -> bool:
            error = attempt.outcome and attempt.outcome.exception()
            if isinstance(error, FileNotFoundError):
                return attempt.attempt_number < _LOOKS_FOR_A_FILE
            return isinstance(error, OSError)

        try:
            return Retrying(
                retry=again,
                stop=stop_after_attempt(1 + retries()),
                wait=wait_exponential(0.1),
                sleep=pause_and_renew,
                reraise=True,
            )(action)
        except FileNotFoundError:
            raise MissingFile(f"Cannot {what}: it is not there. Check the table's storage.") from None
        except OSError as error:
            denied = isinstance(error, PermissionError) or "ACCESS_DENIED" in str(error)
            remedy = "The token is read-only or lacks storage rights" if denied else "Check storage and free space"
            raise StorageError(f"Cannot {what} ({first_line(error)}). {remedy}.") from None

    def open(self, path: str, size: int) -> "_RenewingFile":
        return _RenewingFile(self, path, size)

    @contextmanager
    def decoding(self, path: str, size: int, local: Path | None = None) -> Iterator[Any]:
        """A file, or its `local` copy, open for a block whose errors mean that it is damaged."""
        local = local or self.on_disk(path)
        try:
            with (
                self.retrying(lambda: pa.OSFile(str(local)), f"read {path}")
                if local
                else self.open(path, size) as source
            ):
                yield source
        except (ValueError, OSError, pa.ArrowException) as error:
            raise DamagedFile(f"Cannot decode {path} ({first_line(error)}). Repair that file first.") from None

    def upload(self, source: IO[bytes], path: str) -> None:
        """Send a whole file again on failure: R2 now and then loses one part of a multipart upload."""

        def send() -> None:
            source.seek(0)
            with self.io.new_output(path).create(overwrite=True) as target:
                shutil.copyfileobj(source, target, 4 << 20)

        self.retrying(send, f"write {path}")

    def size(self, path: str) -> int | None:
        try:
            return self.retrying(lambda: len(self.io.new_input(path)), f"look up {path}")
        except MissingFile:
            return None

    def tag(self, path: str) -> str | None:
        """What changes whenever a file's bytes do: its ETag in a bucket, else a hash of them. None if it is gone."""

        def look() -> str:
            with self.io.new_input(path).open() as file:
                if etag := file.metadata().get("ETag"):  # type: ignore[attr-defined]
                    return f"etag:{etag.decode()}"
                return f"xxh3:{hash_of(file)}"

        try:
            return self.retrying(look, f"look up {path}")
        except MissingFile:
            return None

    def delete(self, path: str) -> None:
        def remove() -> None:
            with suppress(FileNotFoundError):
                self.io.delete(path)

        self.retrying(remove, f"delete {path}")

    def on_disk(self, path: str) -> Path | None:
        """Where a file of a local table is."""
        scheme, _, place = self.io.parse_location(path)
        return Path(place) if scheme == "file" else None

    @contextmanager
    def local(self, path: str, size: int) -> Iterator[Path]:
        """The whole file on this machine's disk: itself, or a copy fetched in large ranges, several at a time."""
        if here := self.on_disk(path):
            self.retrying(here.stat, f"read {path}")
            yield here
            return
        with tempfile.NamedTemporaryFile(prefix="fill-", suffix=".parquet") as copy:

            def fetch(start: int) -> None:
                with self.open(path, size) as source:
                    source.seek(start)
                    content = source.read(min(_RANGE_BYTES, size - start))
                with local_disk():
                    if os.pwrite(copy.fileno(), content, start) != len(content):
                        raise OSError("No space left on device")

            with threads(_RANGES_AHEAD) as pool:
                list(in_order(fetch, range(0, size, _RANGE_BYTES), pool))
            yield Path(copy.name)

    def listing(self, folder: str) -> dict[str, pyarrow.fs.FileInfo]:
        """Every file under `folder`, by its location."""
        folder = folder.rstrip("/")
        scheme, host, path = self.io.parse_location(folder)
        selector = pyarrow.fs.FileSelector(path, recursive=True, allow_not_found=True)
        found = self.retrying(lambda: self.io.fs_by_scheme(scheme, host).get_file_info(selector), f"list {folder}")
        return {folder + info.path.removeprefix(path): info for info in found if info.is_file}


def hash_of(file: Any) -> str:
    """XXH3-128 of what is left to read of a file."""
    found, buffer = xxhash.xxh3_128(), memoryview(bytearray(_HASHED_BYTES))
    while count := file.readinto(buffer):
        found.update(buffer[:count])
    return found.hexdigest()


@contextmanager
def local_disk() -> Iterator[None]:
    """For a block that writes to the temporary folder."""
    try:
        yield
    except OSError as error:
        raise StorageError(
            f"Cannot write to {tempfile.gettempdir()} ({first_line(error)}). Free space there, or set TMPDIR."
        ) from None


class _RenewingFile(io.RawIOBase):
    """A file open for reading that outlives the credentials it was opened with."""

    def __init__(self, store: Store, path: str, size: int) -> None:
        self._store, self._path, self._size = store, path, size
        self._position = 0
        self._handle: Any = None

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._size}[whence]
        return self._position

    def read(self, size: int = -1) -> bytes:
        def read_range() -> bytes:
            handle, self._handle = self._handle or self._store.io.new_input(self._path).open(), None
            content: bytes = handle.read_at(self._size - self._position if size < 0 else size, self._position)  # type: ignore[union-attr]
            self._handle = handle
            return content

        content = self._store.retrying(read_range, f"read {self._path}")
        self._position += len(content)
        return content

    def close(self) -> None:
        self._handle = None
        super().close()
