"""Builds a batch: streams its files through the fill into new files, and reads them back. It needs no lock."""

import secrets
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa

from fill_assets.comments.record.columns import ATTACHMENTS
from fill_assets.engine.digest import fingerprint
from fill_assets.engine.journal.build import PREIMAGE, PREIMAGE_SCHEMA, RECORD, Build, Edit, preimage_hash
from fill_assets.engine.prepare.batches import BatchPlan, is_replaced_whole
from fill_assets.engine.prepare.checks import same_table
from fill_assets.engine.prepare.fill_file import FillFile
from fill_assets.engine.prepare.receipt import Receipt
from fill_assets.engine.verdict import NOTHING_COMMITTED, Verdict
from fill_assets.engine.write import apply, second_reader, verify
from fill_assets.engine.write.hold import require_present, require_uncommitted
from fill_assets.engine.write.sink import Sink
from resources.catalog.client import Catalog
from resources.catalog.positions import to_text
from resources.catalog.rows import read_rows
from resources.catalog.state import TableState
from resources.errors import plain_os_errors
from resources.files import sync, write_record
from resources.parquet import stored
from resources.reporter import Advance


@dataclass(frozen=True)
class Job:
    """All that building one batch needs but the plan's rows; it can be sent to a worker."""

    catalog: Catalog
    receipt: Receipt
    plan: BatchPlan
    writers: int


def build(job: Job, fill: FillFile, preimages: Path, advance: Advance = int) -> Build:
    """Build against the table as it is now, leaving the record and the pre-images in a new folder of `preimages`."""
    state = job.catalog.load()
    same_table(job.receipt, state).require()
    state.require_writable(job.receipt.columns)
    require_uncommitted(state, job.receipt.prepare_id, job.plan.number)
    require_present(state, job.plan.files)
    token = secrets.token_hex(8)
    folder = preimages / token
    try:
        with plain_os_errors(), Sink(state, job.writers) as sink:
            folder.mkdir(parents=True)

            def edit(index: int) -> tuple[Edit, int]:
                preimage = folder / f"{index}.parquet"
                return _edit(sink, state, job.plan.paths[index], fill, job.receipt.columns, preimage, advance)

            edits, changed = zip(*sink.each(edit, range(len(job.plan.files))), strict=True)
            superseded = sum(len(edit.planned_positions() - state.live(edit.source)) for edit in edits)
            Verdict.compare(
                "count",
                f"{job.plan.changes:,} rows changed or superseded",
                f"{sum(changed) + superseded:,} rows changed or superseded",
                NOTHING_COMMITTED,
            ).require()
            ids = {name: state.schema.find_field(name).field_id for name in job.receipt.columns}
            result = Build(
                token, state.snapshot_id or 0, list(ids.values()), ids.get(ATTACHMENTS), list(edits), PREIMAGE.version
            )
            write_record(folder / RECORD, result)
            for parent in (preimages, preimages.parent):
                sync(parent)
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise
    return result


def build_elsewhere(job: Job, fill: bytes) -> tuple[Build, dict[str, bytes]]:
    """`build` on a worker with no work directory: the plan's rows come with the call, and the pre-images go back."""
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "fill.parquet")
        path.write_bytes(fill)
        result = build(job, FillFile(path), Path(scratch))
        return result, {file.name: file.read_bytes() for file in Path(scratch, result.token).iterdir()}


def _edit(
    sink: Sink, state: TableState, path: str, fill: FillFile, columns: list[str], preimage: Path, advance: Advance
) -> tuple[Edit, int]:
    live, planned = state.live(path), fill.positions(path)
    whole = is_replaced_whole(len(planned & live), len(live))
    written = live if whole else planned & live
    expectation = verify.Expectation(columns)

    def filled_rows() -> Iterator[pa.RecordBatch]:
        with stored.writer(
            preimage, PREIMAGE_SCHEMA, PREIMAGE, use_dictionary=["filled"], write_statistics=False
        ) as out:
            for aligned in apply.align(read_rows(state, state.data_files[path], written), fill.changes(path)):
                before = expectation.add(aligned)
                if before.num_rows:
                    out.write_batch(before)
                yield apply.apply(aligned, columns)
                advance(before.num_rows)
        sync(preimage)

    outputs = sink.write(filled_rows(), state.schema)
    digests = expectation.digests
    Verdict.compare("count", f"{len(written):,} rows read", f"{len(digests):,} rows read", NOTHING_COMMITTED).require()
    verify.require_read_back(sink, state, outputs, digests, expectation.nulls)
    second_reader.require_carried(state, state.data_files[path], written, outputs, dict.fromkeys(columns, planned))
    edit = Edit(
        path,
        whole,
        to_text(written),
        to_text(planned),
        outputs,
        fingerprint(digests),
        preimage.name,
        preimage_hash(preimage),
    )
    return edit, expectation.changed
