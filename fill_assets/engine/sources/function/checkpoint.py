"""A function's results as the checkpoint of one fill: when they may be used, and when they go.

A table has at most one checkpoint for each column and scope, so that a renamed function still finds the results.
"""

import hashlib
import json
import re
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import ClassVar

from fill_assets.advice import Advice, Option
from fill_assets.engine.sources.function.definition import text_digest
from fill_assets.engine.sources.function.formula import Function, functions_of
from fill_assets.engine.sources.function.result_store import ResultStore, sample_of, whole_files
from fill_assets.engine.sources.values import Values
from fill_assets.errors import Refused
from fill_assets.request import Results
from fill_assets.state.spec import FillSpec
from fill_assets.state.workdir import WorkDir
from fill_assets.storage.files import decode_record, encode_record
from fill_assets.storage.formats import Damaged, Format

_RECORD = "checkpoint.json"
_FILES_TRIED = 2
_OF_A_TABLE = "table-"
_OF_NO_TABLE = re.compile("[0-9a-f]{32}")
"""The folders of results in format 1. They do not say which table they are of, so they are only ever deleted."""
_KEEP, _DISCARD = Option("results", Results.KEEP.value), Option("results", Results.DISCARD.value)


@dataclass(frozen=True)
class Owner:
    table_uuid: str
    request: str
    write_begun: bool


@dataclass(frozen=True)
class CheckpointRecord:
    """Whose results a folder holds, as of the last prepare that used it."""

    FORMAT: ClassVar[Format] = Format(1, "Delete its folder, and the results are computed again.")

    request: str
    function: str
    version: str
    text: str | None
    found_by: list[str]
    """The columns whose digest a result is stored under."""
    completed: bool = False


@contextmanager
def used(work: WorkDir, values: Values, owner: Owner, choice: Results | None) -> Iterator[None]:
    """Give each function its checkpoint. A block that raises or is killed leaves results to carry on from."""
    functions = functions_of(values)
    for function in functions:
        function.parameters.require_unambiguous(function.caller.name, values.spec)
        function.key = values.spec.key
    checkpoints = [_Checkpoint(work, owner, function, values.spec) for function in functions if not function.dry_run]
    usable = [checkpoint.usable_files(choice) for checkpoint in checkpoints]
    with ExitStack() as stack:
        for checkpoint, files in zip(checkpoints, usable, strict=True):
            checkpoint.function.store = stack.enter_context(closing(checkpoint.opened(files)))
        yield
    for checkpoint in checkpoints:
        checkpoint.save(replace(checkpoint.record, completed=True))


def discard(work: WorkDir, table_uuid: str, request: str | None) -> None:
    """Delete the results of a fill that has finished, is undone or is forgotten, and all that nothing can use."""
    paths = {path.relative_to(work.results).parts[:2] for path in _stored(work, work.results)}
    doomed = {work.results / top for top, *_ in paths if _OF_NO_TABLE.fullmatch(top)}
    for folder in (work.results.joinpath(*parts) for parts in paths if parts[0] == _OF_A_TABLE + table_uuid):
        record = _record_in(work, folder)
        if record is None or record.request == request:
            doomed.add(folder)
    work.remove(*doomed)


class _Checkpoint:
    def __init__(self, work: WorkDir, owner: Owner, function: Function, spec: FillSpec) -> None:
        self.work, self.owner, self.function = work, owner, function
        place = json.dumps([function.label, sorted(set(spec.where)), spec.filter, *function.assigned])
        self.folder = work.results / (_OF_A_TABLE + owner.table_uuid) / hashlib.sha256(place.encode()).hexdigest()[:32]
        caller = function.caller
        inputs = [f"{column.name} {column.type}" for column in function.inputs]
        self.record = CheckpointRecord(
            request=owner.request,
            function=caller.name,
            version=str(caller.settings.version),
            text=text_digest(caller.name, caller.called),
            found_by=inputs if caller.settings.pure else [*function.key, *inputs],
        )

    def usable_files(self, choice: Results | None) -> list[Path]:
        """List the results to carry on from. Refuse if the function is not evidently the one that gave them."""
        earlier = _record_in(self.work, self.folder)
        if earlier is None or choice == Results.DISCARD or earlier.version != self.record.version:
            return []
        resumes = not earlier.completed or (self.owner.write_begun and earlier.request == self.owner.request)
        if choice is None and not resumes:
            return []
        if not (files := whole_files(self.work, self.folder)):
            return []
        found = f"The work directory has results of {earlier.function} for {self.function.label}, but"
        if earlier.found_by != self.record.found_by:
            raise Refused(f"{found} they are for other inputs or another key.", Advice("Give {}.", _DISCARD))
        if choice is None and (doubt := self._doubt(earlier, files)):
            raise Refused(
                f"{found} {doubt}.",
                Advice("Give {} if they are still right, or {} to compute them again.", _KEEP, _DISCARD),
            )
        return files

    def opened(self, files: list[Path]) -> ResultStore:
        if not files and _stored(self.work, self.folder):
            self.work.remove(self.folder)
        self.save(self.record)
        return ResultStore(self.work, self.folder, files, shared=self.function.caller.settings.pure)

    def save(self, record: CheckpointRecord) -> None:
        self.work.update(self.folder / _RECORD, lambda _: encode_record(record))

    def _doubt(self, earlier: CheckpointRecord, files: list[Path]) -> str | None:
        if earlier.function != self.record.function:
            return f"the function is now {self.record.function}"
        if self.record.text is None:
            return "its text cannot be found, so it may have changed"
        if earlier.text != self.record.text:
            return "the text of its module has changed"
        if not all(self.function.repeats(sample_of(path)) for path in files[:_FILES_TRIED]):
            return "it now gives other results for the same inputs"
        return None


def _stored(work: WorkDir, folder: Path) -> list[Path]:
    """List a folder's files, here and in the bucket, without fetching any."""
    in_bucket = work.cache.remote.listing(folder) if work.cache else {}
    return [*in_bucket, *filter(Path.is_file, folder.rglob("*"))]


def _record_in(work: WorkDir, folder: Path) -> CheckpointRecord | None:
    """Read a folder's record. It changes, so a local copy of the bucket's is never trusted."""
    path = folder / _RECORD
    try:
        content = work.cache.remote.read(path) if work.cache else path.read_bytes()
        return decode_record(content, CheckpointRecord, path) if content else None
    except (FileNotFoundError, NotADirectoryError, Damaged):
        return None
