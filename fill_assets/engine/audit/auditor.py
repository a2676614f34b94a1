"""Proves each committed batch from the table's own history, here or on a cluster."""

import io
import tempfile
import threading
from collections.abc import Collection, Iterator
from pathlib import Path

import duckdb

from fill_assets import duck, executor
from fill_assets.advice import Text
from fill_assets.engine.audit.duck_commit import AuditedCommit, Comparison
from fill_assets.engine.duck_deletes import EqualityReading, PositionReading, readings_of
from fill_assets.engine.prepare.checks import digest_matches
from fill_assets.engine.prepare.fill_file import FillFile
from fill_assets.engine.reconcile.recovery import batches_now
from fill_assets.engine.verdict import Verdict
from fill_assets.errors import FillError, first_line, is_passing
from fill_assets.iceberg.table_state import TableState
from fill_assets.reporter import counted
from fill_assets.state import audits
from fill_assets.state.journal import Journal
from fill_assets.state.receipt import FILL, PREPARE_AGAIN, Receipt, all_prepared
from fill_assets.state.states import Batch
from fill_assets.state.workdir import WorkDir, scratch_folder

_EXPECTED = "the planned cells changed, and nothing else"


def audit(
    work: WorkDir, state: TableState, only: Collection[tuple[str, int]] | None = None, opener: duck.Opener = duck.plain
) -> Iterator[tuple[Journal, Batch, Verdict]]:
    """A verdict for each batch that was committed and is not undone."""
    chosen = [
        (journal, batch)
        for journal, batch in batches_now(work, state)
        if batch.commit and batch.standing != "undone" and (only is None or (journal.prepare_id, batch.number) in only)
    ]
    if not chosen:
        return
    folder = work.root / "audit"
    with work.exclusive(folder), scratch_folder(folder) as scratch:
        auditor = _Auditor(work, state, {journal.prepare_id for journal, _ in chosen}, scratch, opener)
        for (journal, batch), verdict in zip(chosen, executor.current().map(auditor.verdict, chosen), strict=True):
            if verdict.conclusive and batch.commit:
                audits.record(work, journal.prepare_id, batch.commit.snapshot_after or 0, verdict.passed)
            yield journal, batch, verdict


def unproven(why: str, remedy: Text) -> Verdict:
    return Verdict("audit", False, _EXPECTED, why, remedy, conclusive=False)


class _Auditor:
    def __init__(
        self, work: WorkDir, state: TableState, prepare_ids: set[str], scratch: Path, opener: duck.Opener
    ) -> None:
        self._state, self._scratch, self._opener = state, scratch, opener
        self._by_position, self._by_equality, self._turn = PositionReading(), EqualityReading(), threading.Lock()
        self._prepares: dict[str, tuple[Receipt, FillFile]] = {
            key: (prepared.receipt, FillFile(prepared.file(FILL)))
            for key, prepared in all_prepared(work).items()
            if key in prepare_ids and digest_matches(prepared).passed
        }

    def verdict(self, chosen: tuple[Journal, Batch]) -> Verdict:
        journal, batch = chosen
        assert batch.commit is not None
        if batch.rolled_back == "commit":
            return unproven("the batch was rolled back out of the table's history", PREPARE_AGAIN)
        if journal.prepare_id not in self._prepares:
            remedy = "Audit in a work directory that has the prepare's fill/ folder."
            return unproven("the prepare's fill.parquet or prepare.json is missing or changed", remedy)
        receipt, fill = self._prepares[journal.prepare_id]
        state = receipt.view(self._state)
        before, after = state.at(batch.commit.snapshot_before), state.at(batch.commit.snapshot_after)
        if not (before and after):
            missing = batch.commit.snapshot_before if after else batch.commit.snapshot_after
            return unproven(
                f"the catalog does not show snapshot {missing}, "
                "so the rows before and after the commit cannot be compared",
                "That does not show the batch to be wrong. Snapshots expire, so audit soon after a write. "
                "In a catalog that shows no history, such as Nessie, only the checks of the write itself apply.",
            )
        try:
            changed, faults = self._compared(before, after, batch.commit.files_kept, receipt, fill)
        except (duckdb.Error, FillError, OSError, ValueError) as error:
            if is_passing(error):
                raise
            remedy = "That does not show the batch to be wrong. Mend the cause, and audit again."
            return unproven(f"a file could not be read ({first_line(error)})", remedy)
        found = "; ".join(faults) or f"{counted(changed, 'row')} changed as planned, and no other"
        found += ", but its undo was rolled back" if batch.rolled_back else ""
        return Verdict("audit", not faults, _EXPECTED, found, "Undo the batch.")

    def _compared(
        self, before: TableState, after: TableState, originals: list[str], receipt: Receipt, fill: FillFile
    ) -> tuple[int, list[str]]:
        with self._turn, duck.connect(self._scratch, self._opener) as db:
            commit = AuditedCommit.read(db, self._by_position, before, after, originals, receipt.spec.whole.columns)
            if not executor.current().is_remote:
                return Comparison(db, commit, fill, self._scratch, self._by_equality).run()
        fill.extract(originals, changes := io.BytesIO())
        return _compare_on_worker(commit, changes.getvalue())


@executor.task
def _compare_on_worker(commit: AuditedCommit, changes: bytes) -> tuple[int, list[str]]:
    with tempfile.TemporaryDirectory() as scratch, duck.connect(Path(scratch)) as db:
        (path := Path(scratch, "changes.parquet")).write_bytes(changes)
        return Comparison(db, commit, FillFile(path), Path(scratch), readings_of(commit.after).by_equality).run()
