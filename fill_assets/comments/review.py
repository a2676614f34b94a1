"""What a review of a fill from the archive adds to the engine's: the read, and the objects that it could not use."""

import posixpath
import re
from collections import Counter
from dataclasses import dataclass

from fill_assets.comments.read.chunks import UnreadableKey, chunks_of, last_shape
from fill_assets.engine.report.status import Standing, command, prepare_again
from fill_assets.engine.sections import Section
from fill_assets.settings import default_table
from fill_assets.state import receipt
from fill_assets.state.workdir import WorkDir


@dataclass(frozen=True, kw_only=True)
class Status(Standing):
    shape: str | None
    keys: int
    chunks: int
    chunks_read: int

    def progress(self) -> list[str]:
        read = f"Read: {self.chunks_read:,} of {self.chunks:,} chunks ({self.keys:,} keys, {self.shape})"
        return [read, *super().progress()] if self.shape else super().progress()


def status(work: WorkDir, found: Standing, fill: str | None = None) -> Status:
    """Add how far the read is, and the step of the archive that comes next, if one does."""
    shape, prepared = last_shape(work), receipt.current(work)
    chunks = chunks_of(work, shape) if shape else []
    parts, step = [chunk.part for chunk in chunks if chunk.part.exists()], found.step
    if (prepared is None or prepared.receipt.profile) and not (found.needs_repair or fill):
        if len(parts) < len(chunks):
            step = command(work, "read")
        elif prepared is None and (chunks or work.fetched_reads.exists()):
            step = command(work, "prepare") if chunks else command(work, "prepare", reads=str(work.fetched_reads))
        elif prepared is None:
            step = command(work, "plan") if _is_meant_for_the_archive(work) else step
        elif step is None and any(p.stat().st_mtime > (work.fill / receipt.RECEIPT).stat().st_mtime for p in parts):
            step = prepare_again(work, prepared.receipt, without="reads")
    counts = {"keys": sum(chunk.size for chunk in chunks), "chunks": len(chunks), "chunks_read": len(parts)}
    return Status(**{**vars(found), "step": step, "shape": shape, **counts})


def _is_meant_for_the_archive(work: WorkDir) -> bool:
    """Of a work directory that has no plan and no prepare."""
    if sandbox := work.sandbox():
        return bool(sandbox.archive)
    return receipt.LastAsked.load(work).table in (None, default_table())


def unreadable_objects(work: WorkDir) -> Section:
    if last_shape(work) is None:
        return Section.of("Unreadable objects", [{"note": "They are listed in the work directory that did the read."}])
    counts, examples = Counter[str](), {}
    for entry in _unreadable(work):
        counts[kind := entry.reason.partition(":")[0]] += 1
        examples[kind] = entry
    rows = (
        {"reason": kind, "objects": count, "such as": examples[kind].key, "detail": examples[kind].reason}
        for kind, count in counts.most_common()
    )
    return Section.of("Unreadable objects", rows)


def unreadable_for(work: WorkDir, comment_id: str) -> list[str]:
    """The objects that are named after a comment and could not be read. Only their names can tell whose they are."""
    name = re.compile(rf"{re.escape(comment_id)}(\(\d+\))?\.json")
    return [f"{e.key} ({e.reason})" for e in _unreadable(work) if name.fullmatch(posixpath.basename(e.key))]


def _unreadable(work: WorkDir) -> list[UnreadableKey]:
    shape = last_shape(work)
    return [entry for chunk in (chunks_of(work, shape) if shape else ()) for entry in chunk.unreadable()]
