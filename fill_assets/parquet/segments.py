"""A new file as a list of segments: ranges of its original, and ranges of new bytes.

Writing it to a disk, uploading it and having the store copy it are three ways to realise this one value.
"""

import os
from bisect import bisect_right
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import IO, NamedTuple

_BUFFER_BYTES = 1 << 20

Reader = Callable[[range], bytes]


class Segment(NamedTuple):
    is_kept: bool
    """`span` is then of the original. Otherwise it is of the new bytes."""
    span: range


@dataclass
class Segments:
    size: int = 0
    _segments: list[Segment] = field(default_factory=list)
    _starts: list[int] = field(default_factory=list)

    def add(self, is_kept: bool, span: range) -> None:
        """One that goes on from the last is joined to it."""
        last = self._segments[-1] if self._segments else None
        if last and last.is_kept == is_kept and last.span.stop == span.start:
            self._segments[-1] = Segment(is_kept, range(last.span.start, span.stop))
        elif span:
            self._segments.append(Segment(is_kept, span))
            self._starts.append(self.size)
        self.size += len(span)

    def within(self, wanted: range) -> Iterator[Segment]:
        """What makes up this range of the new file."""
        for index in range(bisect_right(self._starts, wanted.start) - 1, bisect_right(self._starts, wanted.stop - 1)):
            (is_kept, span), start = self._segments[index], self._starts[index]
            yield Segment(is_kept, span[max(0, wanted.start - start) : wanted.stop - start])

    def kept_range(self, wanted: range) -> range | None:
        """The range of the original that this range of the new file is, if it lies wholly in one."""
        first, *others = self.within(wanted)
        return first.span if first.is_kept and not others else None

    def read(self, wanted: range, original: Reader, new: Reader) -> bytes:
        content = b"".join((original if is_kept else new)(span) for is_kept, span in self.within(wanted))
        if len(content) != len(wanted):
            raise OSError("A chunk could not be copied whole")
        return content

    def parts(self, size: int) -> list[range]:
        """All but the last are equal in size, as R2 demands."""
        return [range(start, min(start + size, self.size)) for start in range(0, self.size, size)]

    def write(self, out: IO[bytes], original: Reader, new: Reader) -> None:
        for part in self.parts(_BUFFER_BYTES):
            out.write(self.read(part, original, new))


def reader_of(file: IO[bytes]) -> Reader:
    """Several threads may call it at once."""
    file.flush()
    return lambda span: os.pread(file.fileno(), len(span), span.start)
