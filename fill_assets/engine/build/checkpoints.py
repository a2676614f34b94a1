"""Remembers each file that is built and verified, so that neither a kill nor a new prepare builds it again."""

import posixpath
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import ClassVar

import pyarrow as pa

from fill_assets.engine.build.file_changes import FileChanges
from fill_assets.engine.cells import same, single
from fill_assets.engine.digest import json_digest
from fill_assets.engine.prepare.fill_file import FillFile, existing_values
from fill_assets.iceberg.entry_format import first_row_id
from fill_assets.iceberg.positions import to_text
from fill_assets.iceberg.table_state import TableState
from fill_assets.state.build import PREIMAGE, RECORD, Edit, preimage_hash
from fill_assets.state.journal import Journal, all_batches
from fill_assets.state.spec import POSITION
from fill_assets.storage.files import encode_record, read_record
from fill_assets.storage.formats import Damaged, Format

_FOLDER = "checkpoints"


@dataclass(frozen=True)
class Checkpoint:
    FORMAT: ClassVar[Format] = Format(1, "Delete it.", sealed=True)

    edit: Edit
    build: str
    """The token of the build whose folder has the edit's pre-image."""
    conditions: str
    """A digest of all that the new files depend on, but for the changes themselves."""


class Checkpoints:
    """Those of one prepare, which may take over an earlier one's. A lost or damaged one costs only its file's build."""

    def __init__(self, journal: Journal, state: TableState) -> None:
        self._journal, self._state = journal, state
        self._folder = journal.build_folder(_FOLDER)
        others = (Journal(journal.work, path.parent.name) for path in journal.work.preimages.glob(f"*/{_FOLDER}"))
        trusted = filter(_is_trusted, [*others, journal])
        self._earlier = {path.name: path for each in trusted for path in each.build_folder(_FOLDER).glob("*.json")}

    def save(self, changes: FileChanges, edit: Edit, token: str) -> None:
        self._folder.mkdir(exist_ok=True)
        record = encode_record(Checkpoint(edit, token, _conditions(changes)))
        (self._folder / _name(changes.path)).write_bytes(record)

    def reusable(self, changes: FileChanges, digest: str) -> Edit | None:
        """Take an earlier edit that made these very changes, whose pre-image has this digest now."""
        if not ((path := self._earlier.get(_name(changes.path))) and (found := _read(path))):
            return None
        edit = found.edit
        preimage = path.parents[1] / found.build / edit.preimage
        is_usable = (
            found.conditions == _conditions(changes)
            and (edit.preimage_hash == digest or _has_same_changes(preimage, edit, changes))
            and self._is_free_and_intact(edit)
        )
        path.unlink()
        if not preimage.with_name(RECORD).exists():
            preimage.unlink(missing_ok=True)
        return edit if is_usable else None

    def _is_free_and_intact(self, edit: Edit) -> bool:
        if any(posixpath.basename(file.path) in self._names_taken for file in edit.outputs):
            return False
        return all(file.tag and file.tag == self._state.store.tag(file.path, like=file.tag) for file in edit.outputs)

    @cached_property
    def _names_taken(self) -> set[str]:
        """Of the files that a snapshot has, had or may get. Its expiry could delete them, whoever shares them."""
        batches = [batch for _, batch in all_batches(self._journal.work)]
        pending = (batch.reserved_files for batch in batches if batch.pending)
        committed = (batch.commit.new_files for batch in batches if batch.commit)
        return set(map(posixpath.basename, chain(self._state.referenced(), *pending, *committed)))


def _is_trusted(journal: Journal) -> bool:
    """Whatever let one batch of a prepare be committed wrongly may have built its other files too."""
    return all(batch.state == "verified" for batch in journal.batches().values() if batch.commit)


def release(journal: Journal, originals: Iterable[str]) -> list[str]:
    """Delete the checkpoints of these data files, and return the new files that they held."""
    folder = journal.build_folder(_FOLDER)
    records = [folder / _name(original) for original in originals]
    held = _files_of(records)
    for record in records:
        record.unlink(missing_ok=True)
    return sorted(held)


def files_held(journal: Journal) -> set[str]:
    return _files_of(journal.build_folder(_FOLDER).glob("*.json"))


def _files_of(records: Iterable[Path]) -> set[str]:
    return {file.path for found in map(_read, records) if found for file in found.edit.outputs}


def _read(path: Path) -> Checkpoint | None:
    with suppress(Damaged, FileNotFoundError):
        return read_record(path, Checkpoint)
    return None


def _name(original: str) -> str:
    return f"{json_digest([original])}.json"


def _conditions(changes: FileChanges) -> str:
    state, path = changes.state, changes.path
    table = (state.uuid, state.schema.schema_id, state.table.format_version, first_row_id(changes.file))
    original = (changes.file.file_size_in_bytes, state.sequence_number(path), to_text(state.live(path)))
    way = (changes.copy_on_write, changes.copy_in_store, changes.erases)
    return json_digest([table, original, way, changes.spec.identity, changes.spec.columns])


def _has_same_changes(preimage: Path, edit: Edit, changes: FileChanges) -> bool:
    """Two prepares may cut the same changes into other row groups, so their cells are compared."""
    if not preimage.exists() or preimage_hash(preimage) != edit.preimage_hash:
        return False
    if edit.planned_positions() != changes.positions:
        return False
    names = [*changes.spec.identity, *changes.spec.columns]
    types = {name: changes.state.arrow_schema.field(name).type for name in names}
    earlier = FillFile(preimage, PREIMAGE).changes(changes.path, types)
    for one, other in _side_by_side(earlier, changes.tables(names)):
        pairs = [(single(one[name]), single(other[name])) for name in (POSITION, *names)]
        pairs += [(existing_values(one, name), existing_values(other, name)) for name in changes.spec.columns]
        if not all(same(*pair).all() for pair in pairs):
            return False
    return True


def _side_by_side(ones: Iterator[pa.Table], others: Iterator[pa.Table]) -> Iterator[tuple[pa.Table, pa.Table]]:
    """Two streams of as many rows, in slices of equal length."""
    other = next(others)
    for one in ones:
        while one.num_rows:
            if not other.num_rows:
                other = next(others)
            count = min(one.num_rows, other.num_rows)
            yield one[:count], other[:count]
            one, other = one[count:], other[count:]
