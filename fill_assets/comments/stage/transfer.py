"""Moves the staged read through the data bucket, by digest."""

import re
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

from fill_assets.advice import Advice, Command
from fill_assets.comments.stage.copies import digest_file, digest_matches
from fill_assets.comments.stage.staging import READS, require_public
from fill_assets.errors import Refused, UsageError
from fill_assets.state.workdir import WorkDir
from fill_assets.storage.files import read_record, sha256_of, whole_file, write_record
from fill_assets.storage.formats import Format

if TYPE_CHECKING:
    from resources.bucket import Bucket


@dataclass(frozen=True)
class Staged:
    FORMAT: ClassVar[Format] = Format(1, Advice("Run {} again.", Command("fetch")))

    key: str
    sha256: str


def prefix_of(given: str) -> str:
    """A staging prefix, from itself or from a key or folder under it, as someone might paste either."""
    prefix = re.sub(rf"/({READS}|journals)$", "", given.strip().strip("/"))
    if not prefix:
        raise UsageError("The staging key is empty.", Advice("Give the key that {} printed.", Command("upload-staged")))
    return prefix


def digest_of(given: str) -> str:
    """A digest as pasted: in either case, with spaces around it, or as a whole line of sha256sum."""
    if not (found := re.fullmatch(r"([0-9a-f]{64})(\s+\S+)?", given.strip().lower())):
        raise UsageError(
            f"{given!r} is not a SHA-256.", Advice("Give the 64 hex digits that {} printed.", Command("upload-staged"))
        )
    return found[1]


def upload_staged(bucket: "Bucket", out: Path) -> Staged:
    path = out / READS
    if not (path.is_file() and digest_file(path).is_file()):
        raise Refused(
            f"{out} holds no staged read with its digest.", Advice("Run {} first.", Command.of("stage", out=True))
        )
    sha256 = sha256_of(path)
    digest_matches(path, sha256).require()
    require_public(path)
    prefix = f"staging/comment-fields-fill-{sha256[:12]}/"
    if held := bucket.keys(prefix):
        raise Refused(f"The prefix {prefix} is occupied ({held[0]}). Use what is there, or delete the prefix first.")
    key = prefix + READS
    bucket.upload(path, key)
    try:
        with tempfile.TemporaryDirectory(dir=out) as scratch:
            _download(bucket, Staged(key, sha256), Path(scratch, READS))
        bucket.put(prefix + digest_file(path).name, digest_file(path).read_bytes())
    except BaseException:
        bucket.delete(key)
        raise
    return Staged(key, sha256)


def fetch(bucket: "Bucket", work: WorkDir, key: str, sha256: str) -> Path:
    staged = Staged(f"{prefix_of(key)}/{READS}", digest_of(sha256))
    work.create()
    _download(bucket, staged, work.fetched_reads)
    write_record(work.fetched_record, staged)
    return work.fetched_reads


def fetched_prefix(work: WorkDir) -> str | None:
    return prefix_of(read_record(work.fetched_record, Staged).key) if work.fetched_record.exists() else None


def _download(bucket: "Bucket", staged: Staged, path: Path) -> None:
    with whole_file(path) as scratch:
        bucket.download(staged.key, scratch)
        if (found := sha256_of(scratch)) != staged.sha256:
            raise Refused(
                f"{staged.key} has the digest {found}, expected {staged.sha256}. No file was kept. "
                "Check the key and the digest, or upload again."
            )
