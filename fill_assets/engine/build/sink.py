"""The one door through which files reach the table's storage. docs/concepts/how-it-works.md bounds its memory."""

import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, wait
from types import TracebackType
from typing import IO, Any, TypeVar

import pyarrow as pa
from pyiceberg.manifest import DataFile
from pyiceberg.schema import Schema

from fill_assets.engine.build.fragment import Fragment, row_groups
from fill_assets.errors import FillError, Outage, StorageError
from fill_assets.executor import busy_threads, thread_pool
from fill_assets.iceberg import multipart
from fill_assets.iceberg.new_file import DELETE_SCHEMA, NewFile, new_location
from fill_assets.iceberg.table_state import TableState
from fill_assets.iceberg.v3_types import as_stored
from fill_assets.parquet.segments import Reader, Segments
from fill_assets.request import WRITERS

A = TypeVar("A")
B = TypeVar("B")

MOST_FILE_ROWS = 1 << 20
ROW_GROUP_BYTES = 32 << 20
_DEFAULT_TARGET_BYTES = 512 << 20
_OF_STORAGE = (StorageError, Outage)


class Writers:
    """The bounded threads on which files are written. Several sinks may share them, to queue files across batches."""

    def __init__(self, count: int = WRITERS) -> None:
        self.stop = threading.Event()
        self.pool = thread_pool(count, "writer", self.stop)
        self.decoding = threading.Semaphore(min(count, busy_threads()))
        """Held while a row group's columns are in memory. The other writers hash, or wait for storage."""


class Stopped(Exception):
    """Another writer's input was refused, or the run was interrupted."""


def results_of(tasks: list[Future[B]]) -> list[B]:
    """Wait for every task. An input's verdict is raised ahead of a storage error."""
    wait(tasks)
    errors = [error for task in tasks if (error := task.exception())]
    if errors:
        raise min(errors, key=lambda error: (isinstance(error, Stopped), isinstance(error, _OF_STORAGE)))
    return [task.result() for task in tasks]


class Sink:
    """A block that either finishes with all its files written, or deletes every one of them.

    Its names are fresh and the block ends before they are journaled, so no snapshot can reference what it deletes.
    """

    def __init__(self, state: TableState, writers: int | Writers = WRITERS) -> None:
        self._state = state
        properties = state.table.properties
        self._file_bytes = int(properties.get("write.target-file-size-bytes", _DEFAULT_TARGET_BYTES))
        self._shared = isinstance(writers, Writers)
        self._writers = writers if isinstance(writers, Writers) else Writers(writers)
        self.decoding = self._writers.decoding
        self._tasks: list[Future[Any]] = []
        self._locations: list[str] = []
        self.tags: dict[str, str | None] = {}
        self._stop = threading.Event()
        self._storage_error: StorageError | None = None

    def __enter__(self) -> "Sink":
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None) -> None:
        self._stop.set()
        if not self._shared:
            self._writers.stop.set()
        while error is not None:
            try:
                wait(self._tasks)
                while self._locations:
                    self._state.store.delete(self._locations[-1])
                    self._locations.pop()
                break
            except FillError:
                break  # Storage is out of reach; `sweep` finds these files by their names.
            except BaseException as second:
                if isinstance(second, Exception):
                    raise
        if not self._shared:
            self._writers.pool.shutdown(wait=False)

    def each(self, task: Callable[[A], B], items: Iterable[A]) -> list[B]:
        """Run one task per item on the bounded writers."""

        def run(item: A) -> B:
            try:
                if self._stop.is_set() or self._writers.stop.is_set():
                    raise Stopped
                return task(item)
            except StorageError:
                raise
            except BaseException:
                self._stop.set()
                raise

        first = len(self._tasks)
        for item in items:
            self._tasks.append(self._writers.pool.submit(run, item))
        return results_of(self._tasks[first:])

    def reserve(self, suffix: str, beside: DataFile | None = None) -> str:
        """A location for a file that is to be deleted with the others."""
        location = new_location(self._state, suffix, beside)
        self._locations.append(location)
        return location

    def adopt(self, locations: Iterable[str]) -> None:
        """Take over the files that a worker's sink wrote, to be deleted with the others."""
        self._locations.extend(locations)

    def write(self, batches: Iterable[pa.RecordBatch], schema: Schema, beside: DataFile | None = None) -> list[NewFile]:
        """From within a task: write one stream, in order, storing each file as soon as it is full."""
        stream = self.watched(map(as_stored, batches))
        try:
            return self._write(stream, schema, beside)
        except StorageError as error:
            self._storage_error = error
            for _ in stream:  # The input may yet be refused, and that is the verdict to report.
                pass
            raise

    def put(
        self, write: Callable[[IO[bytes]], object], beside: DataFile | None = None, suffix: str = ".parquet"
    ) -> tuple[str, int]:
        """From within a task: store the one file that `write` makes, and return its location and size."""
        location = self.reserve(suffix, beside)
        with self._state.store.creating(location) as file:
            write(file)
            return location, file.tell()

    def assemble(self, original: DataFile, segments: Segments, old: Reader, new: Reader) -> tuple[str, list[range]]:
        """From within a task: have the store make one file, and return its location and the ranges that it copied."""
        location = self.reserve(".parquet", original)
        return location, multipart.assemble(self._state.store, location, original.file_path, segments, old, new)

    def watched(self, items: Iterable[A]) -> Iterator[A]:
        """Pass items on until the sink is told to stop."""
        for item in items:
            if self._stop.is_set() or self._writers.stop.is_set():
                raise Stopped
            yield item

    def _write(self, stream: Iterator[pa.RecordBatch], schema: Schema, beside: DataFile | None) -> list[NewFile]:
        files: list[NewFile] = []
        fragment: Fragment | None = None
        try:
            for group in row_groups(stream, MOST_FILE_ROWS, min(ROW_GROUP_BYTES, self._file_bytes // 4)):
                if self._storage_error:
                    raise self._storage_error
                while group.num_rows:
                    if fragment and fragment.size_with(group) > self._file_bytes:
                        files.append(self._store(fragment, schema, beside))
                        fragment = None
                    fragment = fragment or Fragment(group, self._state.table.properties)
                    room = MOST_FILE_ROWS - fragment.rows
                    fragment.append(group[:room])
                    group = group[room:]
                    if fragment.rows == MOST_FILE_ROWS:
                        files.append(self._store(fragment, schema, beside))
                        fragment = None
            return [*files, self._store(fragment, schema, beside)] if fragment else files
        finally:
            if fragment:
                fragment.discard()

    def _store(self, fragment: Fragment, schema: Schema, beside: DataFile | None) -> NewFile:
        footer = fragment.finish()
        location = self.reserve("-deletes.parquet" if schema is DELETE_SCHEMA else ".parquet", beside)
        size = fragment.size
        self._state.store.upload(fragment.file, location)
        fragment.discard()
        tag = self.tags[location] = self._state.store.tag(location)
        return NewFile.describe(self._state, location, size, tag, footer, fragment.nans, schema)
