"""Reads the missing chunks on every core, or on a cluster, and stops cleanly at a limit."""

import zlib
from collections import deque
from collections.abc import Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass
from typing import TYPE_CHECKING

from fill_assets import executor
from fill_assets.advice import Advice, Command, Option, Text
from fill_assets.comments.read.chunks import CHUNK_KEYS, Chunk, chunks_of
from fill_assets.comments.read.part import Made, make_part, order_for
from fill_assets.engine.verdict import Verdict
from fill_assets.errors import TransportError, Unfinished, UsageError
from fill_assets.reporter import Reporter, counted
from fill_assets.state.workdir import WorkDir

if TYPE_CHECKING:
    from resources.archive import Archive

_MOST_FAILURES_IN_A_ROW = 10
"""After this many chunks fail one after another the archive is down, and trying the rest would take hours."""


@dataclass(frozen=True)
class Limits:
    max_rss_mb: int
    min_free_gb: float

    def reached(self, work: WorkDir) -> Advice | None:
        if (rss := executor.largest_rss() >> 20) > self.max_rss_mb:
            return Advice("A process holds {} MB of memory, past {}", rss, Option("max-rss-mb", self.max_rss_mb))
        if (free := work.free_bytes() / 2**30) < self.min_free_gb:
            least = Option("min-free-gb", self.min_free_gb)
            return Advice("The disk has {} GB free, less than {}", f"{free:.1f}", least)
        return None


def shard_of(chunks: list[Chunk], shard: int, shards: int) -> list[Chunk]:
    """A chunk's shard depends on the chunk alone, so machines agree even if one has planned more."""
    if not 0 <= shard < shards:
        raise UsageError(
            Advice("{} {} is out of range for {} {}.", Option("shard"), shard, Option("shards"), shards),
            "Shards are numbered from 0.",
        )
    return [chunk for chunk in chunks if (zlib.crc32(chunk.agency.encode()) + chunk.number) % shards == shard]


def read(
    work: WorkDir, archive: "Archive", chunks: list[Chunk], limits: Limits, reporter: Reporter
) -> Iterator[tuple[Chunk, int]]:
    """Yield each chunk that had no part, with the number of objects fetched for it, then say how far the read is."""
    fetched = 0
    for chunk, made in read_missing(work, archive, chunks, limits, reporter):
        fetched += made.fetched
        yield chunk, made.fetched
    shapes = {chunk.shape for chunk in chunks}
    planned = [chunk for chunk in chunks_of(work) if chunk.shape in shapes]
    done = sum(chunk.part.exists() for chunk in planned)
    told = f"Fetched {counted(fetched, 'object')}; {done:,} of {len(planned):,} chunks are read."
    if unreadable := sum(len(chunk.unreadable()) for chunk in planned):
        told += f" {unreadable:,} objects are unreadable: see {work.unreadable}."
    reporter.say(told)


def read_missing(
    work: WorkDir, archive: "Archive", chunks: list[Chunk], limits: Limits, reporter: Reporter
) -> Iterator[tuple[Chunk, Made]]:
    """Yield each chunk once its part is stored; raise Unfinished at the end if any is left."""
    waiting = deque(chunk for chunk in chunks if not chunk.part.exists())
    if not waiting:
        return
    keys, left = sum(chunk.size for chunk in waiting), len(waiting)
    planned = chunks_of(work)
    running: dict[Future[Made], Chunk] = {}
    stop: Text | None = None
    failure = None
    failures_in_a_row = 0
    with (
        executor.current().workers(is_large=keys > CHUNK_KEYS) as pool,
        reporter.progress("read", keys, "keys") as advance,
    ):
        while True:
            while waiting and len(running) <= pool.width and not (stop := stop or limits.reached(work)):
                chunk = waiting.popleft()
                others = [other for other in planned if other.agency == chunk.agency and other.shape != chunk.shape]
                running[pool.submit(make_part, archive, order_for(chunk, others))] = chunk
            if not running:
                break
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                chunk = running.pop(future)
                try:
                    made = future.result()
                except TransportError as error:
                    failure, failures_in_a_row = str(error), failures_in_a_row + 1
                    if failures_in_a_row >= _MOST_FAILURES_IN_A_ROW:
                        stop = f"{failures_in_a_row} chunks in a row failed. {failure}"
                    continue
                chunk.store(made.part, made.unreadable)
                left, failures_in_a_row = left - 1, 0
                advance(chunk.size)
                yield chunk, made
    if left:
        raise Unfinished(
            Advice("{}.", stop or failure), Advice("{} chunks are left; run {} again.", left, Command("read"))
        )


def keys_accounted(chunks: list[Chunk]) -> Verdict:
    """Every key of a read chunk is either a row of its part or listed as unreadable."""
    read = [chunk for chunk in chunks if chunk.part.exists()]
    wrong = [chunk for chunk in read if chunk.rows() + len(chunk.unreadable()) != chunk.size]
    return Verdict(
        "keys_accounted",
        not wrong,
        "rows + unreadable = keys in every part",
        f"{len(wrong)} of {len(read)} parts that differ" + (f", such as {wrong[0].part}" if wrong else ""),
        Advice("Delete those parts and run {} again.", Command("read")),
    )
