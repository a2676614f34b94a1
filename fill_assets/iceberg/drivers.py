"""What pyiceberg's FileIO has no method for, in the terms of each library that it may choose."""

from collections.abc import Callable
from typing import Any
from urllib.parse import urlparse

import pyarrow.fs
from pyiceberg.exceptions import SignError
from pyiceberg.io import FileIO
from pyiceberg.io.fsspec import FsspecFileIO
from pyiceberg.io.pyarrow import PyArrowFileIO

from fill_assets.errors import FillError, Refused, is_out_of_descriptors

RangeReader = Callable[[int, int], bytes]
"""Takes a start and a length. Several threads call it at once."""

_ETAG_NAMES = ("ETag", "etag")
_TIME_NAMES = ("LastModified", "last_modified", "mtime")
_LIBRARIES = {"aiobotocore", "aiohttp", "azure", "botocore", "gcsfs"}
_EXTRAS = {"adlfs": "azure", "gcsfs": "gcsfs", "psycopg2": "postgres", "s3fs": "s3fs"}


class Driver:
    """Any FileIO, through its own interface alone."""

    def __init__(self, io: FileIO) -> None:
        self.io = io

    def range_reader(self, path: str) -> RangeReader:
        def read(start: int, length: int) -> bytes:
            with self.io.new_input(path).open() as file:
                file.seek(start)
                return file.read(length)

        return read

    def create(self, path: str) -> Any:
        """A file to write, whose `flush` waits for any upload that runs in the background."""
        return self.io.new_output(path).create(overwrite=True)

    def etag(self, path: str) -> str | None:
        return None

    def listing(self, folder: str) -> dict[str, pyarrow.fs.FileInfo]:
        raise Refused(f"{type(self.io).__name__} cannot list {folder}. Name one of pyiceberg's own as py-io-impl.")


class _Arrow(Driver):
    io: PyArrowFileIO

    def range_reader(self, path: str) -> RangeReader:
        file: Any = self.io.new_input(path).open()
        return lambda start, length: file.read_at(length, start)

    def create(self, path: str) -> Any:
        file = super().create(path)
        return file.detach() if isinstance(file, pyarrow.BufferedOutputStream) else file

    def etag(self, path: str) -> str | None:
        file: Any
        with self.io.new_input(path).open() as file:
            facts = file.metadata()
        return next((facts[name].decode() for name in _ETAG_NAMES if facts.get(name)), None)

    def listing(self, folder: str) -> dict[str, pyarrow.fs.FileInfo]:
        scheme, host, path = self.io.parse_location(folder)
        selector = pyarrow.fs.FileSelector(path, recursive=True, allow_not_found=True)
        found = self.io.fs_by_scheme(scheme, host).get_file_info(selector)
        return {folder + info.path.removeprefix(path): info for info in found if info.is_file}


class _Fsspec(Driver):
    io: FsspecFileIO

    def range_reader(self, path: str) -> RangeReader:
        return lambda start, length: self._system(path).cat_file(path, start=start, end=start + length)

    def etag(self, path: str) -> str | None:
        facts = self._system(path).info(path)
        return next((facts[name] for name in _ETAG_NAMES if facts.get(name)), None)

    def listing(self, folder: str) -> dict[str, pyarrow.fs.FileInfo]:
        system = self._system(folder)
        found, root = system.find(folder, detail=True), system._strip_protocol(folder)
        system.invalidate_cache()
        return {
            folder + path.removeprefix(root): pyarrow.fs.FileInfo(
                path, size=facts["size"], mtime=next(facts[name] for name in _TIME_NAMES if name in facts)
            )
            for path, facts in found.items()
        }

    def _system(self, path: str) -> Any:
        """fsspec would answer from the listings that it remembers, which say nothing of a file as it is now."""
        system = self.io._get_fs_from_uri(urlparse(path), path)
        system.invalidate_cache()
        return system


def driver_of(io: FileIO) -> Driver:
    if isinstance(io, PyArrowFileIO):
        return _Arrow(io)
    return _Fsspec(io) if isinstance(io, FsspecFileIO) else Driver(io)


def is_storage_error(error: BaseException | None) -> bool:
    """pyarrow raises OSError for whatever a store does. The libraries under fsspec let their own errors through."""
    if error is None or isinstance(error, FillError) or is_out_of_descriptors(error):
        return False
    if isinstance(error, OSError | SignError):
        return True
    return type(error).__module__.partition(".")[0] in _LIBRARIES or is_storage_error(error.__cause__)


def how_to_install(error: ModuleNotFoundError) -> str:
    if extra := _EXTRAS.get(str(error.name)):
        return f"Install fill-comment-fields[{extra}]"
    return f"Install the package that provides {error.name}"
