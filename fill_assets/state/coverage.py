"""What a named fill has covered: the rows that it would not change if it ran again.

Data files never change, so the record stays true through any rollback, expiry or undo. Losing it costs one full run.
"""

import hashlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar

from fill_assets.state.workdir import WorkDir
from fill_assets.storage.files import decode_record, encode_record
from fill_assets.storage.formats import Damaged, Format


@dataclass(frozen=True)
class Coverage:
    FORMAT: ClassVar[Format] = Format(1, "Delete it, and the next run is a full one.", sealed=True)

    table: str
    catalog: str | None
    basis: str | None
    """The digest of all that decides a row's values, apart from the row. None if no digest can tell."""
    snapshot: int
    """The one that the prepare read."""
    files: dict[str, str] = field(default_factory=dict)
    """By `file_id`, the positions that are not covered: those that were deleted, left, or yet to be changed."""
    quiet_at: int | None = None
    """A snapshot at which a run has nothing to do."""
    audited: bool = False
    cells_left: int = 0
    listings: str = ""
    """The digest of the lists of conflicts, refusals and unmatched keys, if they have any."""

    @classmethod
    def load(cls, work: WorkDir, name: str) -> "Coverage | None":
        """It takes one request, and none of the work directory's other files."""
        path = path_of(work, name)
        try:
            content = work.cache.remote.read(path) if work.cache else path.read_bytes()
            return decode_record(content, cls, path) if content else None
        except (FileNotFoundError, NotADirectoryError, Damaged):
            return None

    def save(self, work: WorkDir, name: str) -> None:
        work.update(path_of(work, name), lambda _: encode_record(self))


def path_of(work: WorkDir, name: str) -> Path:
    return work.fill / f"covered-{_short_digest(name)}.json"


def file_id(path: str, rows: int, size: int, sequence: int | None) -> str:
    """Another file may be imported under the same path, so the path alone does not tell."""
    return _short_digest(f"{path} {rows} {size} {sequence}")


def _short_digest(text: str) -> str:
    return hashlib.sha256(ascii(text).encode()).hexdigest()[:24]
