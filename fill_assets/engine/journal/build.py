"""The record of a built batch, kept in `fill/preimage/<prepare>/<build>/` beside its pre-images."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import pyarrow as pa
from pyroaring import BitMap

from fill_assets.comments.record.columns import DATE, ID
from fill_assets.engine.journal.journal import Journal
from resources.catalog.new_file import NewFile
from resources.catalog.positions import from_text
from resources.catalog.store import hash_of
from resources.files import read_record
from resources.formats import Damaged, Format
from resources.parquet import stored

RECORD = "build.json"
PREIMAGE_SCHEMA = pa.schema(
    [
        (ID, pa.large_string()),
        (DATE, pa.large_string()),
        ("_pos", pa.int64()),
        ("digest_before", pa.uint64()),
        ("digest_after", pa.uint64()),
        ("filled", pa.uint64()),
        ("replaced", pa.large_string()),
    ]
)
"""One row per changed row. Bit n of `filled` says that the build's nth column got a value."""
_FETCH = "Pull it with `fill-comment-fields journals`, or copy fill/preimage/ from the run's artifact."
PREIMAGE = Format(2, _FETCH)


class PreimageAbsent(Damaged):
    """A build's files have not been brought to this work directory."""


@dataclass(frozen=True)
class Edit:
    """What a build does to one data file."""

    source: str
    whole: bool
    """The file is replaced. Otherwise only its changed rows are deleted and written anew."""
    written: str
    """The source positions of the rows in `outputs`, which keep their order."""
    planned: str
    outputs: list[NewFile]
    fingerprint: int
    """Of the rows that `outputs` must hold, worked out from the source and the plan."""
    preimage: str
    preimage_hash: str | None = None
    """XXH3-128 of that file. Builds of version 1 have none."""

    def written_positions(self) -> BitMap:
        return from_text(self.written)

    def planned_positions(self) -> BitMap:
        return from_text(self.planned)

    def sources_of_outputs(self) -> Iterator[tuple[NewFile, BitMap]]:
        """Each new file, with the source positions of its rows."""
        written, start = self.written_positions(), 0
        for output in self.outputs:
            yield output, written[start : start + output.rows]
            start += output.rows


@dataclass(frozen=True)
class Build:
    FORMAT: ClassVar[Format] = Format(2, _FETCH, sealed=True)

    token: str
    snapshot: int
    field_ids: list[int]
    """The profile's columns, in the order of the bits of `filled`."""
    replaced_field_id: int | None
    """The column that `replaced` is of."""
    edits: list[Edit]
    version: int = 1
    """Of its pre-images and digests."""

    @property
    def new_files(self) -> list[NewFile]:
        return [output for edit in self.edits for output in edit.outputs]


def build_folder(journal: Journal, token: str) -> Path:
    return journal.work.preimages / journal.prepare_id / token


def load_build(journal: Journal, token: str | None) -> Build:
    path = build_folder(journal, str(token)) / RECORD
    if not path.exists():
        raise PreimageAbsent(f"The batch's pre-image {path.parent} is not here. {_FETCH}")
    return read_record(path, Build)


def read_preimage(journal: Journal, build: Build, edit: Edit, columns: list[str] | None = None) -> pa.Table:
    return stored.read(build_folder(journal, build.token) / edit.preimage, PREIMAGE, columns)


def preimage_hash(path: Path) -> str:
    with path.open("rb") as file:
        return hash_of(file)


def require_preimages(journal: Journal, build: Build) -> None:
    """Without its pre-images whole, a batch could be neither checked nor undone."""
    for edit in build.edits:
        path = build_folder(journal, build.token) / edit.preimage
        if not path.exists():
            raise PreimageAbsent(f"The batch's pre-image {path} is not here. {_FETCH}")
        if edit.preimage_hash is None:
            read_preimage(journal, build, edit)
        elif preimage_hash(path) != edit.preimage_hash:
            raise PREIMAGE.damaged(path, "it does not match its checksum")
