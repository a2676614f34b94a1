"""Which rows of a data file are live, whatever kinds of delete file the table has."""

from collections.abc import Collection
from functools import cached_property
from typing import TYPE_CHECKING

from pyroaring import BitMap

from fill_assets.iceberg.entry_format import is_equality_delete
from fill_assets.iceberg.file_index import FileIndex
from fill_assets.iceberg.metadata_cache import MetadataCache
from fill_assets.iceberg.position_deletes import PositionDeletes
from fill_assets.iceberg.positions import every
from fill_assets.iceberg.table_view import TableView

if TYPE_CHECKING:
    from fill_assets.iceberg.equality_deletes import EqualityDeletes


class DeleteIndex:
    """The delete files of one snapshot, each by its `entry_key`."""

    def __init__(self, view: TableView, files: FileIndex, cache: MetadataCache) -> None:
        self._view, self._files, self._cache = view, files, cache
        self.by_position = PositionDeletes(files, view.store, cache.deletes)

    @cached_property
    def _by_equality(self) -> "EqualityDeletes":
        from fill_assets.iceberg.equality_deletes import EqualityDeletes  # `status` need not wait for polars.

        return EqualityDeletes(self._view, self._files, self._cache.matches)

    @property
    def is_empty(self) -> bool:
        return not any(listing.deletes for listing in self._files.listings)

    @property
    def has_upserts(self) -> bool:
        """Whether a stream replaces whole rows by their key, without reading what they hold."""
        return bool(self._files.equality_ids)

    def live(self, path: str) -> BitMap:
        if (file := self._files.data.get(path)) is None:
            return BitMap()
        return every(file.record_count) - self.by_position.deleted(path) - self.deleted_by_value(self._files, path)

    def deleted_by_value(self, files: FileIndex, path: str) -> BitMap:
        """The rows of one of these `files` that this snapshot's equality deletes remove, or would if it had it."""
        return self._by_equality.deleted(files.entries[path]) if self._files.equality_ids else BitMap()

    def in_reach_of(self, key: str) -> Collection[str]:
        """The data files of which a delete file may delete rows."""
        file = self._files.entries[key].data_file
        return self._by_equality.in_reach_of(file) if is_equality_delete(file) else self.by_position.referenced_by(key)
