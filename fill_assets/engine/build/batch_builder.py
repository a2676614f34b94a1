"""Builds a batch: streams its files through the fill into new files, and reads them back. It needs no lock."""

import secrets
import shutil
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

from fill_assets.engine.build.file_changes import FileChanges
from fill_assets.engine.build.file_editor import edit_file
from fill_assets.engine.build.sink import Sink, Writers
from fill_assets.engine.build.staleness import files_to_drop, require_uncommitted, why_gone
from fill_assets.engine.prepare.batches import BatchPlan
from fill_assets.engine.prepare.checks import same_table
from fill_assets.engine.prepare.fill_file import FillFile
from fill_assets.engine.verdict import NOTHING_COMMITTED, Verdict
from fill_assets.errors import FillError, plain_os_errors
from fill_assets.iceberg.catalog import Catalog
from fill_assets.iceberg.store import UNREADABLE
from fill_assets.reporter import Advance
from fill_assets.request import Mode
from fill_assets.state.build import PREIMAGE, RECORD, Build, Edit, preimage_hash
from fill_assets.state.receipt import Receipt
from fill_assets.storage.files import sync, write_record


@dataclass(frozen=True)
class Job:
    """All that building one batch needs but the changes themselves; it can be sent to a worker."""

    catalog: Catalog
    receipt: Receipt
    plan: BatchPlan
    copy_on_write: bool
    mode: Mode | None
    """The mode that was asked for, if one was. The build remembers it for its commit."""
    copy_in_store: bool = False
    essential: frozenset[str] = frozenset()
    """The files that the batch cannot go on without."""


def build(job: Job, fill: FillFile, preimages: Path, writers: int | Writers, advance: Advance = int) -> Build:
    """Build against the table as it is now, leaving the record and the pre-images in a new folder of `preimages`."""
    state = job.catalog.recent()
    spec = job.receipt.spec.whole
    token = secrets.token_hex(8)
    same_table(job.receipt, state).require()
    state.require_writable(spec.columns)
    require_uncommitted(state, job.receipt.prepare_id, job.plan.number)
    dropped = files_to_drop(state, job.plan, job.essential)
    folder = preimages / token
    try:
        with plain_os_errors(), Sink(state, writers) as sink:
            folder.mkdir(parents=True)

            def edit(index: int) -> tuple[Edit, int] | None:
                original, preimage = job.plan.files[index], folder / f"{index}.parquet"
                erases = bool(job.receipt.erased)
                changes = FileChanges(state, spec, fill, original.path, job.copy_on_write, job.copy_in_store, erases)
                try:
                    made, changed = edit_file(sink, changes)
                except (FillError, *UNREADABLE):  # A compacted file may be deleted while it is read.
                    if why_gone(job.catalog.load(), original):
                        return None
                    raise
                with preimage.open("wb") as out:
                    fill.extract([original.path], out, PREIMAGE)
                sync(preimage)
                advance(original.changes)
                digest = preimage_hash(preimage)
                return replace(made, sharing=original.sharing, preimage=preimage.name, preimage_hash=digest), changed

            indices = [index for index, file in enumerate(job.plan.files) if file.path not in dropped]
            edited = list(filter(None, sink.each(edit, indices)))
            edits = {made.original: made for made, _ in edited}
            if len(edits) < len(indices):
                files_to_drop(state, job.plan, job.essential, set(job.plan.paths) - edits.keys())
            planned = sum(file.changes for file in job.plan.files if file.path in edits)
            changed = sum(count for _, count in edited)
            counted = "{:,} rows changed or superseded".format
            Verdict.compare("count", counted(planned), counted(changed), NOTHING_COMMITTED).require()
            ids = {field.name: field.field_id for field in state.schema.fields}
            result = Build(
                token=token,
                snapshot=state.snapshot_id or 0,
                field_ids=[ids[name] for name in spec.columns],
                edits=list(edits.values()),
                spec=spec,
                identity_ids=[ids[name] for name in spec.identity],
                schema_id=state.schema.schema_id,
                mode=job.mode,
            )
            write_record(folder / RECORD, result)
            for parent in (preimages, preimages.parent):
                sync(parent)
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise
    return result


def build_on_worker(job: Job, fill: bytes, writers: int) -> tuple[Build, dict[str, bytes]]:
    """`build` on a worker with no work directory: the changes come with the call, and the pre-images go back."""
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "fill.parquet")
        path.write_bytes(fill)
        result = build(job, FillFile(path), Path(scratch), writers)
        return result, {file.name: file.read_bytes() for file in Path(scratch, result.token).iterdir()}
