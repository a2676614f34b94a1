"""Journals and pre-images to and from the bucket. A journal is only replaced by a longer one that begins with it."""

import re
from pathlib import Path

from fill_assets.engine.journal.build import RECORD, KeptElsewhere, preimage_hash
from fill_assets.engine.journal.journal import PREFIX, SUFFIX, journals, whole_lines
from fill_assets.errors import Refused
from fill_assets.lake.files import whole_file, write_bytes
from fill_assets.lake.workdir import WorkDir
from resources.bucket import Bucket

_JOURNAL_NAME = re.compile(rf"{PREFIX}[\w-]+{SUFFIX}")
_PREIMAGE_NAME = re.compile(r"[\w-]+/\w+/\w+\.(parquet|json)")


def pull(bucket: Bucket, work: WorkDir, prefix: str, preimages: bool = True) -> int:
    """Return how many journals grew. The builds' records always come; only an undo needs their pre-images."""
    with work.exclusive(work.fill):
        for name in _names(bucket, f"{prefix}/preimage/", _PREIMAGE_NAME):
            if (preimages or name.endswith(RECORD)) and not (work.preimages / name).exists():
                with whole_file(work.preimages / name) as scratch:
                    bucket.download(f"{prefix}/preimage/{name}", scratch)
        grown, diverged = 0, []
        for name in _names(bucket, f"{prefix}/journals/", _JOURNAL_NAME):
            path, stored = work.fill / name, bucket.get(f"{prefix}/journals/{name}")
            ours, theirs = path.read_bytes() if path.exists() else b"", stored.content if stored else b""
            if longer := _extended(ours, theirs):
                write_bytes(path, longer)
                grown += 1
            elif _diverged(ours, theirs):
                diverged.append(name)
    _require_none(diverged, prefix)
    return grown


def push(bucket: Bucket, work: WorkDir, prefix: str) -> int:
    """Return how many journals grew. Pre-images go first, so that no stored line names one that is missing."""
    with work.exclusive(work.fill):
        there = set(_names(bucket, f"{prefix}/preimage/", _PREIMAGE_NAME))
        for journal in journals(work):
            for token in {line.build for line in journal.lines() if line.build}:
                for path in sorted(work.preimages.glob(f"{journal.prepare_id}/{token}/*")):
                    name = path.relative_to(work.preimages).as_posix()
                    if _PREIMAGE_NAME.fullmatch(name) and name not in there:
                        bucket.upload(path, f"{prefix}/preimage/{name}", preimage_hash(path))
        grown, diverged = 0, []
        for journal in journals(work):
            key = f"{prefix}/journals/{journal.path.name}"
            stored = bucket.get(key)
            ours, theirs = journal.path.read_bytes(), stored.content if stored else b""
            if longer := _extended(theirs, ours):
                bucket.put(key, longer, replacing=stored)
                grown += 1
            elif _diverged(ours, theirs):
                diverged.append(journal.path.name)
    _require_none(diverged, prefix)
    return grown


def kept_in(bucket: Bucket, work: WorkDir, prefix: str) -> KeptElsewhere:
    """Lets a commit confirm a pre-image without downloading it.

    One whose hash the bucket does not bear out is fetched.
    """
    there = set(_names(bucket, f"{prefix}/preimage/", _PREIMAGE_NAME))

    def kept(path: Path, checksum: str) -> bool:
        if (name := path.relative_to(work.preimages).as_posix()) not in there:
            return False
        if bucket.checksum(f"{prefix}/preimage/{name}") == checksum:
            return True
        with whole_file(path) as scratch:
            bucket.download(f"{prefix}/preimage/{name}", scratch)
        return False

    return kept


def _names(bucket: Bucket, folder: str, pattern: re.Pattern[str]) -> list[str]:
    """Only names of our own making are used, since they become local paths."""
    return [name for key in bucket.keys(folder) if pattern.fullmatch(name := key.removeprefix(folder))]


def _diverged(one: bytes, other: bytes) -> bool:
    return any(a != b for a, b in zip(whole_lines(one), whole_lines(other), strict=False))


def _extended(held: bytes, offered: bytes) -> bytes | None:
    """The offered journal's whole lines, if they are the held ones and more."""
    lines = whole_lines(offered)
    grows = len(lines) > len(whole_lines(held)) and not _diverged(held, offered)
    return b"".join(line + b"\n" for line in lines) if grows else None


def _require_none(diverged: list[str], prefix: str) -> None:
    if diverged:
        raise Refused(
            f"The journal {diverged[0]} has diverged: the copy here and the one under {prefix}/journals/ each have "
            "lines that the other lacks. Neither was changed. Move one aside; the next prepare settles the other "
            "from the table's history."
        )
