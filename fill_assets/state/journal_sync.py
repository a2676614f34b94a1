"""A work directory's journals and builds, to and from a bucket that is not its own, as a runner needs them.

Either side may be ahead, so a journal is only replaced by a longer one that begins with it.
"""

from functools import partial
from pathlib import Path

from fill_assets.errors import Refused
from fill_assets.state.build import RECORD, KeptElsewhere, preimage_hash
from fill_assets.state.cache import Remote
from fill_assets.state.journal import journals, whole_lines
from fill_assets.state.workdir import WorkDir
from fill_assets.storage.buckets import Objects


def pull(bucket: Objects, work: WorkDir, prefix: str, preimages: bool = True) -> int:
    """Return how many journals grew. The builds' records always come; only an undo needs their pre-images."""
    remote = Remote(bucket, prefix, work.root)
    grown = 0
    diverged: list[Path] = []
    with work.exclusive(work.fill):
        for path in remote.listing(work.preimages):
            if path.match("preimage/*/*/*") and (preimages or path.name == RECORD) and not work.holds(path):
                remote.fetch(path)
                work.keep(path)
        for path in remote.journals():
            ours = path.read_bytes() if path.exists() else b""
            if longer := _extended(path, diverged, remote.read(path) or b"", ours):
                work.write(path, longer)
                grown += 1
    _require_none(diverged, prefix)
    return grown


def push(bucket: Objects, work: WorkDir, prefix: str) -> int:
    """Return how many journals grew. Pre-images go first, so that no stored line names one that is missing."""
    remote = Remote(bucket, prefix, work.root)
    grown = 0
    diverged: list[Path] = []
    with work.exclusive(work.fill):
        there = remote.listing(work.preimages)
        for journal in journals(work):
            for token in {line.build for line in journal.lines() if line.build}:
                for path in work.fetch_folder(journal.build_folder(token)):
                    if path not in there:
                        remote.keep(path, preimage_hash(path))
            if remote.update(journal.path, partial(_extended, journal.path, diverged, journal.path.read_bytes())):
                grown += 1
    _require_none(diverged, prefix)
    return grown


def kept_in(bucket: Objects, work: WorkDir, prefix: str) -> KeptElsewhere:
    """Lets a commit confirm a pre-image without downloading it. One with another hash in the bucket is fetched."""
    remote = Remote(bucket, prefix, work.root)

    def kept(path: Path, checksum: str) -> bool:
        if (stored := remote.checksum(path)) not in (None, checksum):
            remote.fetch(path)
        return stored == checksum

    return kept


def _extended(path: Path, diverged: list[Path], offered: bytes, existing: bytes) -> bytes | None:
    """The offered journal's whole lines, if they are the existing ones and more."""
    lines, kept = whole_lines(offered), whole_lines(existing)
    if any(a != b for a, b in zip(lines, kept, strict=False)):
        diverged.append(path)
        return None
    return b"".join(line + b"\n" for line in lines) if len(lines) > len(kept) else None


def _require_none(diverged: list[Path], prefix: str) -> None:
    if diverged:
        raise Refused(
            f"The journal {diverged[0].name} has diverged: the one here and the one under {prefix}/journals/ each have "
            "lines that the other lacks. Neither was changed. Move one aside; the next prepare reconciles the other "
            "with the table's history."
        )
