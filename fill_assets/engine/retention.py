"""Deletes what is no longer wanted: the cell values of a fill that is forgotten, and files that a crash orphaned."""

from collections.abc import Callable
from datetime import UTC, datetime, timedelta

from fill_assets.advice import Advice, Command
from fill_assets.engine.build import checkpoints
from fill_assets.engine.commit import branches, previewer
from fill_assets.engine.commit.committer import delete_unreferenced
from fill_assets.engine.context import Context
from fill_assets.engine.report.history import line_of
from fill_assets.engine.sources.function import checkpoint
from fill_assets.engine.undo import unproven
from fill_assets.errors import Refused
from fill_assets.iceberg import multipart
from fill_assets.iceberg.catalog import Catalog
from fill_assets.iceberg.new_file import is_ours, other_than
from fill_assets.iceberg.store import Store
from fill_assets.iceberg.table_state import why_hidden
from fill_assets.reporter import Reporter
from fill_assets.request import FromFile, FromQuery
from fill_assets.scope import EVERYTHING
from fill_assets.state import coverage, fills, receipt
from fill_assets.state.fills import Fill, Forgotten
from fill_assets.state.journal import Journal, all_batches
from fill_assets.state.workdir import WorkDir
from fill_assets.storage.files import encode_record


def forget(work: WorkDir, name: str, open_table: Callable[[], Context], reporter: Reporter) -> None:
    """Delete the fill's files. The receipts go last, so a `forget` that is cut short can be run again.

    Even a journal holds values, in its reasons and in the folders of its files. So do an expression and a scope.
    """
    with work.exclusive(work.fill):
        begun = any(forgotten.name == name for forgotten in fills.all_forgotten(work))
        if begun and not any(fill.name == name for fill in fills.all_fills(work)):
            return
        fill = fills.named(work, name)
        _require_over(work, fill)
        _drop_previews(work, fill, open_table)
        work.remove(coverage.path_of(work, name))
        if not begun:
            work.write((kept := _outline(work, fill)).path(work), encode_record(kept))
        views = [path for path in work.dagster_home.glob("*") if path.name != "dagster.yaml"]
        if work.cache:  # What other machines have in these folders cannot be listed from here.
            views = [work.dagster_home, work.saved_values]
        work.remove(*views, work.report, work.fill / "work", work.root / "audit")
        for prepared in fill.prepares:
            last = prepared.receipt
            own = filter(None, [receipt.saved_source(work, last.request)])
            named_after = set(work.fill.glob(f"*-{last.prepare_id}[.-]*")) - set(work.fill.glob("forgotten-*"))
            named_after |= {unproven.list_path(journal, batch.number) for journal, batch in fill.batches(work, None)}
            work.remove(Journal(work, last.prepare_id).path)  # Without its marker, the fill would look half written.
            checkpoint.discard(work, last.table_uuid, last.request_digest)
            work.remove(*own, work.preimages / last.prepare_id, *named_after)
            if prepared.is_current:
                work.remove(*(work.fill / file for file in (*receipt.ALL_OUTPUTS, receipt.RECEIPT)))
            work.remove(work.prepares / last.prepare_id)
        _name_other_holders(work, fill, reporter)


def _drop_previews(work: WorkDir, fill: Fill, open_table: Callable[[], Context]) -> None:
    """A preview shows batches that are built and not committed, so without any the catalog is not needed."""
    if all(batch.commit for _, batch in fill.batches(work, None)):
        return
    context = open_table()
    for preview in branches.previews(context.catalog.load()):
        if preview.prepare_id in fill.prepare_ids:
            previewer.drop(context, preview.branch)


def _name_other_holders(work: WorkDir, forgotten: Fill, reporter: Reporter) -> None:
    """Warn of other fills that keep the same values.

    A fill keeps its key and the columns that it fills, and of a struct every field.
    An erased value may be anywhere else too: in a saved source, a scope, a refusal or a function's input.
    """
    last = forgotten.last.receipt
    is_erasure = any(prepared.receipt.erased for prepared in forgotten.prepares)
    for fill in fills.all_fills(work):
        of_the_table = [prepared for prepared in fill.prepares if prepared.receipt.table_uuid == last.table_uuid]
        specs = [prepared.receipt.spec.whole for prepared in of_the_table if _keeps_values(prepared)]
        kept = {name for spec in specs for name in (*spec.identity, *spec.columns)}
        shared = ", ".join(name for name in last.spec.whole.columns if name in kept)
        if shared or (is_erasure and of_the_table):
            what = f"keeps values of {shared} too" if shared else "may keep the erased values too"
            to_forget = Command.of("forget", fill=fill.name)
            reporter.warn(Advice("The fill {} {}. To delete those, run {}.", fill.name, what, to_forget))
    if is_erasure and work.fetch_folder(work.results):
        reporter.warn(f"A function's checkpoint may keep the erased values too. Delete {work.location}/results.")


def _keeps_values(prepared: receipt.Prepared) -> bool:
    """A write that was stopped before its first batch leaves pre-images, which outlast the prepare's own files."""
    preimages = prepared.work.preimages / prepared.receipt.prepare_id
    return prepared.has(receipt.FILL) or any(path.is_file() for path in preimages.rglob("*"))


def _require_over(work: WorkDir, fill: Fill) -> None:
    """Refuse an unfinished fill, unless it is idempotent and another has followed it."""
    batches = [batch for _, batch in fill.batches(work, None)]
    open_ended = fill.last.is_current or not fill.last.receipt.is_idempotent
    half_done = not fill.finished and open_ended and any(batch.can_be_undone for batch in batches)
    if half_done or any(batch.pending or batch.blocks_everything for batch in batches):
        raise Refused(
            f"The fill {fill.name} has not finished, and could then be neither resumed nor undone.",
            Advice("Finish it with {}, or take it back with {}.", Command("write"), Command.of("undo", fill=fill.name)),
        )


def _outline(work: WorkDir, fill: Fill) -> Forgotten:
    line, last = line_of(work, fill, None), fill.last.receipt
    narrowed, source = ", ".join(dict(last.spec.where)), last.reads
    if isinstance(last.request.source, FromQuery):
        source = "a query"
    elif last.request.set:
        source = last.request.source.path if isinstance(last.request.source, FromFile) else "an expression"
    return Forgotten(
        name=fill.name,
        started_at=fill.started_at,
        table=last.table,
        catalog=last.catalog,
        columns=last.columns,
        source=source,
        scope=last.extent if last.scope == EVERYTHING else f"some rows{narrowed and ', by '}{narrowed}",
        rows_changed=line.rows_changed,
        outcome=line.outcome,
        request=fill.request,
        prepare_ids=fill.prepare_ids,
    )


def sweep(work: WorkDir, catalog: Catalog, older_than_days: float, delete: bool, reporter: Reporter) -> dict[str, int]:
    """The sizes of this tool's files that no snapshot references and no journal here holds.

    Another work directory's built files look the same as orphans. Only their age protects them.
    """
    with work.exclusive(work.fill):
        state = catalog.load()
        if setting := why_hidden(state):
            raise Refused(
                f"With {setting}, the catalog may hide snapshots of {state.name}, so a file that looks orphaned may be "
                "in use. Nothing was deleted. Leave orphans to the catalog's own garbage collection."
            )
        provider, root = state.table.location_provider(), state.table.location()
        folders = {root, *(f for f in (provider.data_path, provider.metadata_path) if not f.startswith(f"{root}/"))}
        age = timedelta(days=older_than_days)
        now = datetime.now(UTC)
        reserved = {path for _, batch in all_batches(work) for path in batch.reserved_files}
        if current := receipt.whole_current(work):
            reserved |= checkpoints.files_held(Journal(work, current.receipt.prepare_id))
        old = {
            path: info.size
            for folder in folders
            for path, info in state.store.listing(folder).items()
            if is_ours(state, path) and (not age or now - info.mtime >= age)
        }
        loose = other_than(old, reserved)
        orphans = delete_unreferenced(catalog, loose) if delete else other_than(loose, catalog.load().referenced())
        uploads = [
            (path, upload_id)
            for folder in folders
            for path, upload_id, begun in _open_uploads(state.store, folder, reporter)
            if is_ours(state, path) and (not age or now - begun >= age)
        ]
        for path, upload_id in uploads if delete else ():
            multipart.abort(state.store, path, upload_id)
        return {path: old[path] for path in orphans} | {f"{path} (an unfinished upload)": 0 for path, _ in uploads}


def _open_uploads(store: Store, folder: str, reporter: Reporter) -> list[tuple[str, str, datetime]]:
    try:
        return list(multipart.open_uploads(store, folder))
    except multipart.CannotList as refusal:
        reporter.warn(
            f"Unfinished uploads in {folder} cannot be listed ({refusal}), so they are not counted. "
            "Give the bucket a lifecycle rule that aborts them."
        )
        return []
