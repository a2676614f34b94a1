"""A file of the table on this machine's disk: the file itself, or a sparse copy of the ranges that are needed.

Object storage is slow to answer and quick to send, so ranges are asked for ahead of need, large, and several at once.
"""

import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from fill_assets.errors import Outage, StorageError, first_line, is_disk_full, is_out_of_descriptors
from fill_assets.executor import in_order, threads

_BLOCK = 256 << 10
_BLOCKS_IN_A_REQUEST = 32
_REQUESTS_AT_ONCE = 4
_SMALL_FILE = 4 << 20


class RangeCache:
    def __init__(self, path: Path, size: int, read: Callable[[int, int], bytes] | None) -> None:
        self.path, self.size, self._read = path, size, read
        self._blocks: set[int] = set()

    def fetch_footer(self) -> None:
        if self._read:
            self.fetch([range(0 if self.size <= _SMALL_FILE else self.size - _BLOCK, self.size)])
            with self.path.open("rb") as file:
                file.seek(max(0, self.size - 8))
                self.fetch([range(max(0, self.size - 8 - int.from_bytes(file.read(4), "little")), self.size)])

    def read(self, span: range) -> bytes:
        """A few bytes are asked for alone, and not kept. Several threads may call it at once."""
        if self._read and not self._blocks.issuperset(range(span.start // _BLOCK, -(-span.stop // _BLOCK))):
            if len(span) < _BLOCK:
                return self._read(span.start, len(span))
            self.fetch([span])
        with self.path.open("rb", buffering=0) as file:
            return os.pread(file.fileno(), len(span), span.start)

    def fetch(self, spans: Iterable[range]) -> None:
        if not (read := self._read):
            return
        wanted = {b for span in spans for b in range(span.start // _BLOCK, -(-min(span.stop, self.size) // _BLOCK))}
        requests: list[range] = []
        for block in sorted(wanted - self._blocks):
            joins = requests and requests[-1].stop == block and len(requests[-1]) < _BLOCKS_IN_A_REQUEST
            requests.append(range(requests.pop().start if joins else block, block + 1))

        def get(blocks: range) -> None:
            start = blocks.start * _BLOCK
            content = read(start, min(blocks.stop * _BLOCK, self.size) - start)
            with local_disk(), self.path.open("r+b") as file:
                file.seek(start)
                file.write(content)

        with threads(_REQUESTS_AT_ONCE) as pool:
            list(in_order(get, requests, pool))
        self._blocks |= wanted


@contextmanager
def local_disk(folder: Path | None = None) -> Iterator[None]:
    """For a block that writes to a folder of this machine, by default the temporary one."""
    try:
        yield
    except OSError as error:
        if is_out_of_descriptors(error):
            raise
        failed = f"Cannot write to {folder or tempfile.gettempdir()} ({first_line(error)})."
        elsewhere = "" if folder else ", or set TMPDIR"
        if is_disk_full(error):
            raise Outage(failed, f"Check its free space{elsewhere}, then run the same command again.") from None
        raise StorageError(failed, f"Check that folder{elsewhere}.") from None
