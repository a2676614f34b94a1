"""Finds, and on request deletes, the files that a crash orphaned."""

from datetime import UTC, datetime, timedelta

from fill_assets.engine.commit.committer import delete_unreferenced
from fill_assets.errors import Refused
from fill_assets.iceberg import multipart
from fill_assets.iceberg.catalog import Catalog
from fill_assets.iceberg.history import why_hidden
from fill_assets.iceberg.new_file import is_ours, other_than
from fill_assets.state.journal import all_batches
from fill_assets.state.workdir import WorkDir


def sweep(work: WorkDir, catalog: Catalog, older_than_days: float, delete: bool) -> dict[str, int]:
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
            for path, upload_id, begun in multipart.open_uploads(state.store, folder)
            if is_ours(state, path) and (not age or now - begun >= age)
        ]
        for path, upload_id in uploads if delete else ():
            multipart.abort(state.store, path, upload_id)
        return {path: old[path] for path in orphans} | {f"{path} (an unfinished upload)": 0 for path, _ in uploads}
