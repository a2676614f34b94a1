"""The branches on which a prepare is previewed, as the table's own refs show them.

A preview's snapshot has none of the summary properties of a batch, so nothing can take it for a commit on main.
"""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, replace

from fill_assets.advice import Advice, Command
from fill_assets.errors import Refused
from fill_assets.iceberg.catalog import Catalog
from fill_assets.iceberg.table_state import TableState
from fill_assets.state.outcome import PREVIEW_PROPERTY, summary_property
from fill_assets.state.receipt import LastAsked, Prepared, Receipt, all_prepared
from fill_assets.state.workdir import WorkDir


@dataclass(frozen=True)
class Preview:
    table: str
    branch: str
    snapshot_id: int
    prepare_id: str

    @property
    def queries(self) -> dict[str, str]:
        """A query for each engine. Spark and Trino look for the table in the session's catalog."""
        parts = self.table.split(".")
        namespace, _, name = self.table.rpartition(".")
        in_duckdb = "lake." + _quoted([namespace, name])
        return {
            "Spark": f"SELECT * FROM {_quoted(parts, '`')} VERSION AS OF '{self.branch}'",
            "Trino": f"SELECT * FROM {_quoted(parts)} FOR VERSION AS OF '{self.branch}'",
            "DuckDB": f"SELECT * FROM {in_duckdb} AT (VERSION => {self.snapshot_id}) /* catalog attached as lake */",
        }


def _quoted(parts: list[str], quote: str = '"') -> str:
    return ".".join(quote + part.replace(quote, 2 * quote) + quote for part in parts)


def previews(state: TableState, prepare_id: str | None = None) -> list[Preview]:
    """The table's previews, or one prepare's. A branch to which anyone else has committed is no longer one."""
    found = []
    for name, ref in state.table.refs().items():
        is_side_branch = name != "main" and ref.snapshot_ref_type == "branch"
        head = state.table.snapshot_by_id(ref.snapshot_id) if is_side_branch else None
        if head and (of := summary_property(head, PREVIEW_PROPERTY)) and prepare_id in (None, of):
            found.append(Preview(state.name, name, head.snapshot_id, of))
    return found


def drop(catalog: Catalog, preview: Preview) -> None:
    """Remove the branch, and its snapshot too unless another ref needs it.

    Left to be expired, it would count as one that was rolled back, whose files Java's incremental clean-up deletes.
    If the catalog will not remove a snapshot it stays, and `is_in_a_preview` keeps its files out of main.
    """
    state = catalog.load()
    others = (ref.snapshot_id for name, ref in state.table.refs().items() if name != preview.branch)
    needed = {key for head in map(state.at, others) if head for key in head.ancestors}
    if preview.snapshot_id not in needed:
        with suppress(Refused):
            return catalog.drop_branch(state, preview.branch, preview.snapshot_id, with_snapshot=True)
    return catalog.drop_branch(state, preview.branch, preview.snapshot_id, with_snapshot=False)


def is_in_a_preview(state: TableState, prepare_id: str, paths: Collection[str]) -> bool:
    """Whether a kept snapshot of a preview has any of the files. It may have outlived its branch."""
    kept = (replace(state, snapshot=snapshot) for snapshot in state.with_property(PREVIEW_PROPERTY, prepare_id))
    return any(path in preview.data_files for preview in kept for path in paths)


def require_unpublished(state: TableState, receipt: Receipt) -> None:
    """Refuse if another engine has moved main to the preview. The fill is then in the table, but in no journal."""
    for snapshot in state.with_property(PREVIEW_PROPERTY, receipt.prepare_id):
        if snapshot.snapshot_id in state.ancestors:
            remedy = "It cannot be audited or undone, unless you roll main back to snapshot {} and run {}."
            raise Refused(
                f"This fill is already in the table, since main was moved to its preview ({snapshot.snapshot_id}).",
                Advice(remedy, str(snapshot.parent_snapshot_id), Command("write")),
            )


def doubt_about(work: WorkDir, state: TableState, current: Prepared) -> str | None:
    """Why a write that names no fill may be meant for another prepare than the current one."""
    receipt = current.receipt
    if not LastAsked.load(work).ended:
        return f"The last prepare that was asked for did not end, so the current one is still of {receipt.fill_name}."
    prepares = all_prepared(work)
    for preview in () if previews(state, receipt.prepare_id) else previews(state):
        if (other := prepares.get(preview.prepare_id)) is None:
            continue
        if (other.receipt.fill_name, other.receipt.fingerprint) != (receipt.fill_name, receipt.fingerprint):
            return (
                f"The branch {preview.branch} previews {other.receipt.fill_name}, "
                f"but {receipt.fill_name} has been prepared since, and no preview shows it."
            )
    return None
