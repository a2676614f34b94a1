"""The record of a built batch, kept in `fill/preimage/<prepare>/<build>/` beside its pre-images."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field, replace
from enum import IntEnum
from pathlib import Path
from typing import ClassVar

import msgspec
from pyroaring import BitMap

from fill_assets.advice import Advice, Command
from fill_assets.iceberg.new_file import NewFile
from fill_assets.iceberg.positions import from_text, to_text
from fill_assets.iceberg.store import hash_of
from fill_assets.parquet import stored
from fill_assets.request import Mode
from fill_assets.state import migrations
from fill_assets.state.journal import Journal
from fill_assets.state.receipt import all_prepared
from fill_assets.state.spec import FillSpec
from fill_assets.storage.files import read_record
from fill_assets.storage.formats import Damaged, Format

RECORD = "build.json"
COPIED, IN_STORE = "copied", "copied in the store"
"""The two ways of copying chunks, which have different proofs."""
_FETCH = Advice("Pull it with {}, or copy fill/preimage/ from the run's artifact.", Command("journals"))
PREIMAGE = Format(2, _FETCH)


KeptElsewhere = Callable[[Path, str], bool]
"""Says whether a pre-image that is not on this machine is stored elsewhere, with this hash."""


class DigestKind(IntEnum):
    """How rows were digested. It is stored beside the digests, which cannot be converted without their rows."""

    CELLS_AS_TEXT = 1
    CURRENT = 2


class PreimageAbsent(Damaged):
    """A build's files have not been brought to this work directory."""


@dataclass(frozen=True)
class KeptLineage:
    """The row lineage that an edit carried into its new files."""

    first_row_id: int | None
    """The original's at the build. An upgraded table may not have assigned one yet."""
    changed_row_ids: str
    """Of the changed rows, in order, as the new files store them."""
    digest: str
    """Of the two columns of the new files."""


@dataclass(frozen=True)
class Edit:
    """What a build does to one data file."""

    original: str
    whole: bool
    """The file is replaced. Otherwise only its changed rows are deleted and written anew."""
    written: str
    """The original positions of the rows in `outputs`, which keep their order."""
    planned: str
    outputs: list[NewFile]
    fingerprint: int
    """Of the rows that `outputs` must hold, worked out from the original and the changes. Only of their `encoded`
    columns, where the others are copied."""
    preimage: str = ""
    preimage_hash: str | None = None
    """XXH3-128 of that file. Without one, the file is checked by reading it."""
    way: str = ""
    encoded: list[int] = field(default_factory=list)
    """The field ids of the columns that were not copied whole."""
    copied_hash: str | None = None
    """Of the original's chunks of all other columns."""
    not_in_store: str | None = None
    """Why the store did not copy, though it was asked to."""
    sharing: str | None = None
    """The planned positions with duplicate keys in the prepare's scope. None if that is not known."""
    erases: bool = False
    """Its fill blanks values, which no manifest of the commit may then hold."""
    lineage: KeptLineage | None = None
    """None if it was built for format v2."""

    def written_positions(self) -> BitMap:
        return from_text(self.written)

    def planned_positions(self) -> BitMap:
        return from_text(self.planned)

    def duplicate_key_positions(self) -> BitMap:
        """The planned positions whose key was, or may have been, on another row in scope."""
        return from_text(self.planned if self.sharing is None else self.sharing)

    def outputs_with_positions(self) -> Iterator[tuple[NewFile, BitMap]]:
        """Each new file, with the original positions of its rows."""
        written, start = self.written_positions(), 0
        for output in self.outputs:
            yield output, written[start : start + output.rows]
            start += output.rows


class Build(msgspec.Struct, frozen=True):
    FORMAT: ClassVar[Format] = Format(4, _FETCH, sealed=True, upgrade=migrations.build)

    token: str
    snapshot: int
    field_ids: list[int]
    """Of the columns to fill."""
    edits: list[Edit]
    spec: FillSpec
    """The names that its pre-images use."""
    identity_ids: list[int] = []
    schema_id: int | None = None
    mode: Mode | None = None
    """The mode that was asked for, if one was."""
    digest_kind: DigestKind = msgspec.field(name="version", default=DigestKind.CURRENT)
    undo_by_rows: bool = False
    """Its pre-images hold digests of whole rows and no cells, so it cannot be undone by cells."""
    replaced_field_id: int | None = None
    """The column that `replaced` is of, in such a pre-image."""

    @property
    def new_files(self) -> list[NewFile]:
        return [output for edit in self.edits for output in edit.outputs]

    def facts(self, files: list[str]) -> dict[str, object]:
        """What the journal keeps of this build of a batch with these files."""
        ways = {edit.original: edit.way for edit in self.edits}
        dropped = [path for path in files if path not in ways]
        return {"new_files": [file.path for file in self.new_files], "ways": ways, "dropped": dropped}


def load_build(journal: Journal, token: str | None, dropped: Collection[str] | None = None) -> Build:
    """The build, less its edits of the dropped files. By default, those are the ones that the journal names."""
    path = journal.work.fetch(journal.build_folder(str(token)) / RECORD)
    if not path.exists():
        raise PreimageAbsent(f"The batch's pre-image {path.parent} is not here.", _FETCH)
    build = read_record(path, Build)
    left_out = set(journal.ledger().dropped.get(token, ()) if dropped is None else dropped)
    build = msgspec.structs.replace(build, edits=[edit for edit in build.edits if edit.original not in left_out])
    if all(edit.sharing is not None for edit in build.edits):
        return build
    # The prepare did not list its duplicate keys, so any key may be one, unless its receipt counts none.
    prepared = all_prepared(journal.work).get(journal.prepare_id)
    if prepared is None or prepared.receipt.duplicate_ids:
        return build
    return msgspec.structs.replace(build, edits=[replace(edit, sharing=to_text(BitMap())) for edit in build.edits])


def preimage_path(journal: Journal, build: Build, edit: Edit) -> Path:
    """A pre-image that is here, and whole."""
    path = journal.work.fetch(journal.build_folder(build.token) / edit.preimage)
    if not path.exists():
        raise PreimageAbsent(f"The batch's pre-image {path} is not here.", _FETCH)
    if edit.preimage_hash is None:
        stored.read(path, PREIMAGE)
    elif preimage_hash(path) != edit.preimage_hash:
        raise PREIMAGE.damaged(path, "it does not match its checksum")
    return path


def preimage_hash(path: Path) -> str:
    with path.open("rb") as file:
        return hash_of(file)


def require_preimages(journal: Journal, build: Build, kept_elsewhere: KeptElsewhere | None = None) -> None:
    """Without its pre-images whole, a batch could not be undone."""
    for edit in build.edits:
        path = journal.build_folder(build.token) / edit.preimage
        if path.exists() or not (kept_elsewhere and kept_elsewhere(path, str(edit.preimage_hash))):
            preimage_path(journal, build, edit)
