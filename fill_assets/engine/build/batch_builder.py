"""Builds a batch file by file: streams each through the fill into new files, and reads them back. It needs no lock."""

import secrets
import shutil
import threading
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace

from fill_assets.engine.build import checkpoints
from fill_assets.engine.build.checkpoints import Checkpoints
from fill_assets.engine.build.file_changes import FileChanges
from fill_assets.engine.build.file_editor import edit_file
from fill_assets.engine.build.sink import Sink, Writers
from fill_assets.engine.build.staleness import files_to_drop, require_uncommitted, why_gone
from fill_assets.engine.prepare.batches import BatchPlan
from fill_assets.engine.prepare.checks import require_table_takes
from fill_assets.engine.prepare.fill_file import FillFile
from fill_assets.engine.verdict import NOTHING_COMMITTED, Verdict
from fill_assets.errors import FillError, is_passing, plain_os_errors
from fill_assets.iceberg.catalog import Catalog
from fill_assets.iceberg.table_state import TableState
from fill_assets.request import Mode
from fill_assets.state.build import PREIMAGE, RECORD, Build, Edit, preimage_hash
from fill_assets.state.journal import Journal
from fill_assets.state.receipt import Receipt
from fill_assets.storage.files import sync, write_record

Editor = Callable[[FileChanges, FillFile], Edit]
"""Runs `build_file`, here or on a worker. It is also given a fill that has the changes of that one file alone."""


@dataclass(frozen=True)
class Job:
    plan: BatchPlan
    copy_on_write: bool
    mode: Mode | None
    """The mode that was asked for, if one was. The build remembers it for its commit."""
    copy_in_store: bool
    needs_all: bool
    """The batch cannot go on without any one of its files."""


def build_file(changes: FileChanges, writers: int | Writers) -> Edit:
    with plain_os_errors(), Sink(changes.state, writers) as sink:
        edit, changed = edit_file(sink, changes)
        counted = "{:,} rows changed or superseded".format
        Verdict.compare("count", counted(len(changes.positions)), counted(changed), NOTHING_COMMITTED).require()
    return edit


class Site:
    """What all the builds of one write share."""

    def __init__(self, catalog: Catalog, receipt: Receipt, journal: Journal, fill: FillFile) -> None:
        self.catalog, self.receipt, self.journal, self.fill = catalog, receipt, journal, fill
        self._checked: TableState | None = None
        self._mutex = threading.Lock()
        self.checkpoints = Checkpoints(journal, self.table())

    def table(self) -> TableState:
        """The table as it was a moment ago, if it can still take the fill."""
        with self._mutex:
            if (state := self.catalog.recent()) is not self._checked:
                require_table_takes(self.receipt, state)
                self._checked = state
            return state


class BatchBuilder:
    """Call `begin`, then `build` for each file on any threads, and then `finish`."""

    def __init__(self, site: Site, job: Job) -> None:
        self.site, self.job = site, job
        self.token = secrets.token_hex(8)
        self.made: list[Edit] = []
        """The edits whose files this builder wrote. Any other is from a checkpoint."""
        self._folder = site.journal.build_folder(self.token)

    def begin(self) -> None:
        self._table_if_sound()
        with plain_os_errors():
            self._folder.mkdir(parents=True)

    def _table_if_sound(self, dropped: Collection[str] = ()) -> TableState:
        state = self.site.table()
        require_uncommitted(state, self.site.receipt.prepare_id, self.job.plan.number)
        files_to_drop(state, self.job.plan, self.job.needs_all, dropped)
        return state

    def build(self, index: int, editor: Editor) -> Edit | None:
        """Build one file against the table as it is now. None if the file has left the table."""
        site, job, original = self.site, self.job, self.job.plan.files[index]
        if why_gone(state := site.table(), original):
            return None
        spec, erases = site.receipt.spec.whole, bool(site.receipt.erased)
        changes = FileChanges(state, spec, site.fill, original.path, job.copy_on_write, job.copy_in_store, erases)
        preimage = self._folder / f"{index}.parquet"
        with plain_os_errors():
            with preimage.open("wb") as out:
                site.fill.extract([original.path], out, PREIMAGE)
            sync(preimage)
            digest = preimage_hash(preimage)
            if (edit := site.checkpoints.reusable(changes, digest)) is None:
                try:
                    self.made.append(edit := editor(changes, FillFile(preimage, PREIMAGE)))
                except FillError as error:  # A compacted file may be deleted while it is read.
                    if is_passing(error) or not why_gone(site.catalog.load(), original):
                        raise
                    preimage.unlink()
                    return None
            edit = replace(edit, sharing=original.sharing, preimage=preimage.name, preimage_hash=digest)
            site.checkpoints.save(changes, edit, self.token)
        return edit

    def finish(self, edits: list[Edit]) -> Build:
        """Leave the build's record beside its pre-images."""
        plan, spec = self.job.plan, self.site.receipt.spec.whole
        built = {edit.original for edit in edits}
        state = self.site.table()
        if len(built) < len(plan.files):
            state = self._table_if_sound(set(plan.paths) - built)
        planned = sum(file.changes for file in plan.files if file.path in built)
        found = sum(len(edit.planned_positions()) for edit in edits)
        Verdict.compare("count", f"{planned:,} rows planned", f"{found:,} rows planned", NOTHING_COMMITTED).require()
        ids = {field.name: field.field_id for field in state.schema.fields}
        result = Build(
            token=self.token,
            snapshot=state.snapshot_id or 0,
            field_ids=[ids[name] for name in spec.columns],
            edits=edits,
            spec=spec,
            identity_ids=[ids[name] for name in spec.identity],
            schema_id=state.schema.schema_id,
            mode=self.job.mode,
        )
        with plain_os_errors():
            write_record(self._folder / RECORD, result)
            for parent in self._folder.parents[:2]:
                sync(parent)
        return result

    def discard(self) -> list[str]:
        """Forget a build that no journal names. Return the files that it wrote, which are to be deleted."""
        checkpoints.release(self.site.journal, (edit.original for edit in self.made))
        shutil.rmtree(self._folder, ignore_errors=True)
        return [file.path for edit in self.made for file in edit.outputs]
