"""Where a fill stands, from the work directory and the table. It does not import Dagster, to stay quick."""

import shlex
from dataclasses import dataclass
from typing import TYPE_CHECKING

from fill_assets.comments.read.chunks import chunks_of, last_shape
from fill_assets.engine.journal.journal import all_batches
from fill_assets.engine.journal.states import Batch
from fill_assets.engine.prepare import receipt
from fill_assets.engine.prepare.batches import source_files
from resources.workdir import WorkDir

if TYPE_CHECKING:
    from resources.catalog.state import TableState


@dataclass(frozen=True)
class BatchStatus:
    prepare_id: str
    batch: int
    state: str
    committed: bool
    snapshot_after: int | None
    reason: str | None


@dataclass(frozen=True)
class Status:
    workdir: str
    sandbox: bool
    shape: str | None
    keys: int
    chunks: int
    chunks_read: int
    prepare_id: str | None
    rows_to_fill: int | None
    files_left: int | None
    batches: list[BatchStatus]
    next: str | None
    """The command to run next, or None when the fill is complete."""

    def __str__(self) -> str:
        lines = [f"Work directory: {self.workdir}{' (a sandbox)' * self.sandbox}"]
        if self.shape:
            lines.append(f"Read: {self.chunks_read:,} of {self.chunks:,} chunks ({self.keys:,} keys, {self.shape})")
        if self.prepare_id:
            lines.append(f"Prepare {self.prepare_id}: {self.rows_to_fill:,} rows to fill, {self.files_left} files left")
        for batch in self.batches:
            of = "" if batch.prepare_id == self.prepare_id else f" of {batch.prepare_id}"
            snapshot = f", snapshot {batch.snapshot_after}" if batch.snapshot_after else ""
            lines.append(f"Batch {batch.batch}{of}: {batch.state}{snapshot}. {batch.reason or ''}".rstrip())
        return "\n".join([*lines, f"Next: {self.next}" if self.next else "The fill is complete."])


def status(work: WorkDir, state: "TableState | None" = None) -> Status:
    shape, prepared, journaled = last_shape(work), receipt.current(work), all_batches(work)
    if state:
        from fill_assets.engine.journal.outcome import as_of

        journaled = [(j, as_of(state, b) if b.last.table_uuid == state.uuid else b) for j, b in journaled]
    chunks = chunks_of(work, shape) if shape else []
    parts = [chunk.part for chunk in chunks if chunk.part.exists()]
    prepare_id = prepared.receipt.prepare_id if prepared else None
    own = [batch for journal, batch in journaled if journal.prepare_id == prepare_id]
    done = {path for batch in own if batch.commit for path in batch.last.files}
    files_left = sum(file.path not in done for file in source_files(prepared)) if prepared else None
    of_table = [
        (j.prepare_id, b) for j, b in journaled if not prepared or b.last.table_uuid == prepared.receipt.table_uuid
    ]

    step = _repair(of_table, own)
    if step is None and len(parts) < len(chunks):
        step = "read"
    elif step is None and prepared is None:
        fetched = f"prepare --reads {shlex.quote(str(work.fetched_reads))}" if work.fetched_reads.exists() else "plan"
        step = "prepare" if chunks else fetched
    elif step is None:
        prepared_at = (work.fill / receipt.RECEIPT).stat().st_mtime
        step = "write" if files_left else "prepare" if any(p.stat().st_mtime > prepared_at for p in parts) else None
    return Status(
        workdir=str(work.root),
        sandbox=work.sandbox() is not None,
        shape=shape,
        keys=sum(chunk.size for chunk in chunks),
        chunks=len(chunks),
        chunks_read=len(parts),
        prepare_id=prepare_id,
        rows_to_fill=prepared.receipt.rows_to_fill if prepared else None,
        files_left=files_left,
        batches=[
            BatchStatus(j.prepare_id, b.number, b.standing, b.commit is not None, b.last.snapshot_after, b.last.reason)
            for j, b in journaled
        ],
        next=step and f"fill-comment-fields {step} --workdir {shlex.quote(str(work.root))}",
    )


def _repair(of_table: list[tuple[str, Batch]], own: list[Batch]) -> str | None:
    """The command that the journals call for before any other."""
    for prepare_id, batch in of_table:
        if batch.pending_undo or batch.blocks_everything:
            snapshot = batch.pending_undo.snapshot_before if batch.pending_undo else batch.last.snapshot_after
            return f"undo --batch {batch.number} --prepare {prepare_id} --expected-snapshot {snapshot}"
    states = {batch.state for batch in own}
    if "undone" in states or any(batch.rolled_back for batch in own):
        return "prepare"
    if "failed" in states:
        return "write --clear-failure"
    if any(batch.unsettled for _, batch in of_table):
        return "write"
    closed_unchecked = any(batch.state == "cleared" and batch.commit for batch in own)
    return "prepare" if "stale" in states or closed_unchecked else None
