"""The table's files in storage, with retries and with vended credentials renewed along the way."""

import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.fs
import xxhash
from pyiceberg.io import FileIO
from pyiceberg.io.pyarrow import PyArrowFileIO

from fill_assets.errors import Outage, Refused, StorageError, as_fill_error, first_line, is_disk_full, is_undecodable
from fill_assets.iceberg.drivers import RangeReader, driver_of, how_to_install, is_storage_error
from fill_assets.iceberg.encryption import require_encryption_as_asked
from fill_assets.iceberg.range_cache import RangeCache, local_disk
from fill_assets.storage import retry

T = TypeVar("T")

_LOOKS_FOR_A_FILE = 3
"""Storage has been known to answer 404 for a file that it has."""
_HASHED_BYTES = 1 << 20
_PIECE_BYTES, _QUEUED_PIECES = 4 << 20, 12
"""pyarrow uploads in the background, and behind a slow link it would queue the whole file in memory."""
_BY_HASH = "xxh3:"


class MissingFile(StorageError):
    """Storage answered, and the file is not there."""


class DamagedFile(Refused):
    """A file is not the Parquet file that the table says it is."""


UNREADABLE = (MissingFile, DamagedFile)
"""The errors that no retry mends."""


class Store:
    def __init__(self, file_io: FileIO, renew: Callable[[], FileIO], endpoint: retry.Endpoint | None = None) -> None:
        self.io = file_io
        self._renew = renew
        self._endpoint = endpoint or retry.Endpoint()

    def retrying(self, action: Callable[[], T], what: str) -> T:
        """Run `action`, with fresh credentials after each failure, since an expired one looks like any other."""

        def renew() -> None:
            self.io = self._renew()

        try:
            return self._endpoint.ask(what, action, _may_pass, _other_retries, renew)
        except FileNotFoundError:
            raise MissingFile(f"Cannot {what}: it is not there. Check the table's storage.") from None
        except ModuleNotFoundError as error:
            raise StorageError(f"Cannot {what} ({first_line(error)}). {how_to_install(error)}.") from None
        except Exception as error:
            if not is_storage_error(error):
                raise
            if is_disk_full(error):
                raise Outage(f"Cannot {what}:", as_fill_error(error).advice) from None
            denied = retry.is_denied(error)
            remedy = "The token is read-only or lacks storage rights" if denied else "Check the storage's settings"
            raise StorageError(f"Cannot {what} ({first_line(error)}). {remedy}.") from None

    @contextmanager
    def decoding(self, path: str, size: int) -> Iterator[tuple[RangeCache, pa.NativeFile]]:
        """A Parquet file with its footer fetched, for a block whose errors mean that it is damaged."""
        with self.range_cache(path, size) as cache:
            cache.fetch_footer()
            with blamed_on(path), self.retrying(lambda: pa.OSFile(str(cache.path)), f"read {path}") as content:
                yield cache, content

    @contextmanager
    def creating(self, path: str) -> Iterator[IO[bytes]]:
        """A file to write, which is at `path` once the block ends. A local table's is written in place."""
        here = self.on_disk(path)
        with local_disk(here and here.parent):
            if here:
                here.parent.mkdir(parents=True, exist_ok=True)
            with here.open("wb") if here else tempfile.TemporaryFile() as file:
                yield file
                if not here:
                    self.upload(file, path)

    def upload(self, content: IO[bytes], path: str) -> None:
        """Send a whole file again on failure: R2 now and then loses one part of a multipart upload."""

        def send() -> None:
            require_encryption_as_asked(self.io)
            content.seek(0)
            with driver_of(self.io).create(path) as target:
                for count, piece in enumerate(iter(lambda: content.read(_PIECE_BYTES), b""), 1):
                    target.write(piece)
                    if count % _QUEUED_PIECES == 0:
                        target.flush()

        self.retrying(send, f"write {path}")

    def size(self, path: str) -> int | None:
        try:
            return self.retrying(lambda: len(self.io.new_input(path)), f"look up {path}")
        except MissingFile:
            return None

    def tag(self, path: str, like: str = "") -> str | None:
        """What changes whenever a file's bytes do: its ETag in a bucket, else a hash of them. None if it is gone.

        It is a hash too if the earlier tag that it is to be `like` was one.
        """

        def look() -> str:
            if not like.startswith(_BY_HASH) and (etag := driver_of(self.io).etag(path)):
                return f"etag:{etag}"
            with self.io.new_input(path).open() as file:
                return _BY_HASH + hash_of(file)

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
        scheme, _, place = PyArrowFileIO.parse_location(path)
        return Path(place) if scheme == "file" else None

    @contextmanager
    def range_cache(self, path: str, size: int) -> Iterator[RangeCache]:
        if here := self.on_disk(path):
            self.retrying(here.stat, f"read {path}")
            yield RangeCache(here, size, None)
            return
        readers: dict[FileIO, RangeReader] = {}

        def read(start: int, length: int) -> bytes:
            def attempt() -> bytes:
                if (io := self.io) not in readers:
                    readers[io] = driver_of(io).range_reader(path)
                return readers[io](start, length)

            return self.retrying(attempt, f"read {path}")

        with local_disk():
            copy = tempfile.NamedTemporaryFile(prefix="fill-", suffix=".parquet")  # noqa: SIM115
            copy.truncate(size)
        with copy:
            yield RangeCache(Path(copy.name), size, read)

    @contextmanager
    def local(self, path: str, size: int) -> Iterator[Path]:
        """The whole file on this machine's disk."""
        with self.range_cache(path, size) as cache:
            cache.fetch([range(size)])
            yield cache.path

    def listing(self, folder: str) -> dict[str, pyarrow.fs.FileInfo]:
        """Every file under `folder`, by its location."""
        folder = folder.rstrip("/")
        return self.retrying(lambda: driver_of(self.io).listing(folder), f"list {folder}")


def _may_pass(error: Exception) -> bool:
    return is_storage_error(error) and not is_disk_full(error) and retry.may_pass(error)


def _other_retries(error: Exception) -> int:
    if isinstance(error, FileNotFoundError):
        return _LOOKS_FOR_A_FILE - 1
    return retry.FEW if is_storage_error(error) and not is_disk_full(error) else 0


@contextmanager
def blamed_on(path: str) -> Iterator[None]:
    """Report a decoding error in the block as damage to this file."""
    try:
        yield
    except Exception as error:
        if not is_undecodable(error):
            raise
        raise DamagedFile(f"Cannot decode {path} ({first_line(error)}). Repair that file first.") from None


def hash_of(file: Any, length: int = sys.maxsize) -> str:
    """XXH3-128 of the next `length` bytes of a file, or of all that is left."""
    found, buffer = xxhash.xxh3_128(), memoryview(np.empty(min(length, _HASHED_BYTES), np.uint8).data)
    while length and (count := file.readinto(buffer[:length])):
        found.update(buffer[:count])
        length -= count
    return found.hexdigest()
