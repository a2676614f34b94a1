"""A delete file may store whole rows beside what it deletes by, and a fill rewrites no such file."""

from collections.abc import Collection

from pyiceberg.manifest import DataFile

from fill_assets.errors import Refused
from fill_assets.executor import in_order, threads
from fill_assets.iceberg.entry_format import is_deletion_vector
from fill_assets.iceberg.file_index import READERS
from fill_assets.iceberg.obstacles import REWRITE_ALL
from fill_assets.iceberg.projection import every_id
from fill_assets.iceberg.rows import opened
from fill_assets.iceberg.table_state import TableState


def require_erasable(state: TableState, columns: Collection[str]) -> None:
    """Refuse to blank columns that a live delete file stores, or of which its entry has bounds."""
    if not columns:
        return
    deletes = (file for listing in state.files.listings for file in listing.deletes.values())
    files = [file for file in deletes if not is_deletion_vector(file)]

    def fields_of(file: DataFile) -> set[int | None]:
        if (in_file := state.cache.stored_ids.get(file.file_path)) is None:
            with opened(state, file) as stored:
                in_file = {field_id for field in stored.schema for field_id in every_id(field)}
            state.cache.stored_ids[file.file_path] = in_file
        return in_file.union(file.lower_bounds or (), file.upper_bounds or ())

    with threads(READERS) as pool:
        for file, field_ids in zip(files, in_order(fields_of, files, pool), strict=True):
            for name in sorted(columns):
                if field_ids.intersection(every_id(state.arrow_schema.field(name))):
                    raise Refused(
                        f"The delete file {file.file_path} stores {name}, so it may keep a value that is to go. "
                        f"Compact {state.name} until its delete files are gone, {REWRITE_ALL}, and then fill it."
                    )
