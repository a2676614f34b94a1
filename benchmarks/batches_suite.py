"""How the bookkeeping grows with the number of batches: tiny files, one a batch, timed in this process.

A catalog's metadata lists every snapshot, so its commits and loads grow whoever makes them. The floor is that share:
as many commits and loads, of snapshots with the same summaries, and no fill.

The undo would double that list, and take three times the floor. So the snapshots are expired after each tenth of it.
"""

import shutil
from collections import Counter
from collections.abc import Iterable
from datetime import UTC, datetime
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from pyiceberg.table.snapshots import Snapshot

from benchmarks.measure import Bench
from fill_assets.api.in_python import Logged
from fill_assets.engine.audit.auditor import audit
from fill_assets.engine.context import Context
from fill_assets.engine.report.history import history
from fill_assets.engine.report.status import standing
from fill_assets.engine.undo.fill_undo import undo_fill
from fill_assets.iceberg.catalog import Catalog
from fill_assets.request import PrepareOptions, Request, UndoOptions, WriteOptions
from fill_assets.service import Service
from fill_assets.settings import Settings
from fill_assets.state.workdir import WorkDir

FEW, MANY = "few batches", "many batches"
_ROWS, _FILL = 10, "lower"
_SCHEMA = pa.schema({"id": pa.int64(), "name": pa.string(), "lower_name": pa.string()})


def run(bench: Bench, root: Path, fewest: int) -> None:
    for label, count in ((FEW, fewest), (MANY, 10 * fewest)):
        measure(bench, root, label, count)


def measure(bench: Bench, root: Path, label: str, count: int) -> None:
    work, catalog, quiet = WorkDir(root / "work"), _table(root, count), Logged()
    service = Service(Settings(work.root), quiet, catalog)
    service.prepare(Request.of({"key": "id", "set": "lower_name = lower(name)", "name": _FILL}), PrepareOptions())
    with bench.here(f"{label}: write"):
        service.write(WriteOptions(batch_bytes=1))
    snapshots = catalog.load().table.snapshots()
    with bench.here(f"{label}: floor"):
        _commit_again(catalog, snapshots)
    with bench.here(f"{label}: status"):
        standing(work, catalog.load())
    with bench.here(f"{label}: history"):
        history(work, catalog.load())
    with bench.here(f"{label}: audit"):
        verdicts = _verdicts(work, catalog)
    _require("the verdicts", verdicts, {(True, f"{_ROWS} rows changed as planned, and no other"): count})
    with bench.here(f"{label}: undo"):
        undone = _undo(Context(work, catalog, quiet), max(1, count // 10))
    _require("the undone batches", undone, count)
    _require("the verdicts after the undo", _verdicts(work, catalog), {})  # An audit covers the batches that stand.
    rows = catalog.load().table.scan().to_arrow().sort_by("id")
    _require("the rows being as before", rows.to_pylist() == _rows(range(count * _ROWS)), True)
    shutil.rmtree(root)


def _verdicts(work: WorkDir, catalog: Catalog) -> Counter[tuple[bool, str]]:
    return Counter((verdict.passed, verdict.found) for _, _, verdict in audit(work, catalog.load()))


def _undo(context: Context, between_expiries: int) -> int:
    undone = 0
    for _ in undo_fill(context, _FILL, UndoOptions()):
        undone += 1
        if undone % between_expiries == 0:
            context.catalog.load().table.maintenance.expire_snapshots().older_than(datetime.now(UTC)).commit()
            context.catalog.load()
    return undone


def _require(what: str, found: object, expected: object) -> None:
    if found != expected:
        raise SystemExit(f"For {what}, expected {expected} and found {found}.")


def _rows(ids: range) -> list[dict[str, object]]:
    return [{"id": n, "name": f"Row {n}", "lower_name": None} for n in ids]


def _table(root: Path, files: int) -> Catalog:
    root.mkdir()
    catalog, paths = Catalog("default.tiny", sandbox_root=str(root)), [f"{root}/{n}.parquet" for n in range(files)]
    for number, path in enumerate(paths):
        rows = _rows(range(number * _ROWS, (number + 1) * _ROWS))
        pq.write_table(pa.Table.from_pylist(rows, _SCHEMA), path)
    catalog.client().create_namespace("default")
    catalog.client().create_table(catalog.table, _SCHEMA).add_files(paths)
    return catalog


def _commit_again(catalog: Catalog, snapshots: Iterable[Snapshot]) -> None:
    """To another table, loading it after each commit to learn the outcome."""
    catalog.client().create_table("default.floor", _SCHEMA)
    floor = Catalog("default.floor", sandbox_root=catalog.sandbox_root)
    state = floor.load()
    for snapshot in snapshots:
        floor.commit(state, snapshot)
        if (state := floor.load()).snapshot_id != snapshot.snapshot_id:
            raise SystemExit("The catalog refused a commit of the floor.")
