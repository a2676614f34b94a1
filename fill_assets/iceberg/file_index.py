"""The files that one snapshot's manifests list."""

from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from typing import TypeVar, cast

from pyiceberg.manifest import DataFile, ManifestEntry, ManifestFile
from pyiceberg.table.snapshots import Snapshot

from fill_assets.executor import in_order, threads
from fill_assets.iceberg.entry_format import read_live_entries
from fill_assets.iceberg.metadata_cache import Listing, MetadataCache
from fill_assets.iceberg.store import Store

T = TypeVar("T")

READERS = 8
"""How many small files are fetched at once."""


class DataFiles(Mapping[str, DataFile]):
    """Live data files by path, oldest first. They are put in order only for a caller that goes through them all."""

    def __init__(self, listings: list[Listing], entries: dict[str, ManifestEntry]) -> None:
        self._entries = entries
        self.unordered = _merged(listing.data for listing in listings)

    def __getitem__(self, path: str) -> DataFile:
        return self.unordered[path]

    def __len__(self) -> int:
        return len(self.unordered)

    def __iter__(self) -> Iterator[str]:
        return iter(self._oldest_first)

    @cached_property
    def _oldest_first(self) -> list[str]:
        return self.among(self.unordered)

    def among(self, paths: Iterable[str]) -> list[str]:
        """Those of the paths that are live data files, oldest first."""
        live = filter(self.unordered.__contains__, paths)
        return sorted(live, key=lambda path: (self._entries[path].sequence_number or 0, path))


def _merged(parts: Iterable[dict[str, T]]) -> dict[str, T]:
    whole: dict[str, T] = {}
    for part in parts:
        whole |= part
    return whole


class FileIndex:
    """Reads each manifest when it is first needed, unless the cache has it from another snapshot."""

    def __init__(self, snapshot: Snapshot | None, store: Store, cache: MetadataCache) -> None:
        self._snapshot = snapshot
        self._store = store
        self._cache = cache

    @cached_property
    def manifests(self) -> list[ManifestFile]:
        if (snapshot := self._snapshot) is None:
            return []
        return self._store.retrying(lambda: snapshot.manifests(self._store.io), f"read {snapshot.manifest_list}")

    def listing(self, manifest: ManifestFile) -> Listing:
        path = manifest.manifest_path
        if (listing := self._cache.listings.get(path)) is None:
            entries = self._store.retrying(lambda: read_live_entries(self._store.io, manifest), f"read {path}")
            listing = self._cache.listings[path] = Listing(entries)
        return listing

    @cached_property
    def listings(self) -> list[Listing]:
        """One for each of the `manifests`."""
        found = {m.manifest_path: self._cache.listings.get(m.manifest_path) for m in self.manifests}
        unread = [m for m in self.manifests if found[m.manifest_path] is None]
        with threads(READERS) as pool:
            for manifest, listing in zip(unread, in_order(self.listing, unread, pool), strict=True):
                found[manifest.manifest_path] = listing
        listings = [cast(Listing, found[m.manifest_path]) for m in self.manifests]
        self._cache.latest.append(listings)
        return listings

    def by_manifest(self) -> Iterator[tuple[ManifestFile, Listing]]:
        return zip(self.manifests, self.listings, strict=True)

    @cached_property
    def entries(self) -> dict[str, ManifestEntry]:
        """The live entries by path, of data files and delete files alike."""
        return _merged(listing.by_path for listing in self.listings)

    @cached_property
    def data(self) -> DataFiles:
        return DataFiles(self.listings, self.entries)

    def sequence_number(self, path: str) -> int:
        return self.entries[path].sequence_number or 0

    def has_any_from(self, snapshot_id: int) -> bool:
        """Whether that snapshot added a file that is still live."""
        return any(entry.snapshot_id == snapshot_id for listing in self.listings for entry in listing.entries)

    @property
    def lists_a_file_twice(self) -> bool:
        """Whether a path has two entries. Readers then show its rows twice, while `entries` holds it once."""
        return len(self.entries) != sum(len(listing.entries) for listing in self.listings)

    def relisted(self, other: "FileIndex") -> set[str]:
        """The files of the manifests that only one of two snapshots has. Any other has the same entry in both."""
        ours = {manifest.manifest_path: listing for manifest, listing in self.by_manifest()}
        theirs = {manifest.manifest_path: listing for manifest, listing in other.by_manifest()}
        return {path for name in ours.keys() ^ theirs.keys() for path in (ours.get(name) or theirs[name]).by_path}

    def not_in(self, other: "FileIndex") -> Iterator[str]:
        """The files that the other snapshot lacks, or lists with another sequence number or row count."""
        for path in self.relisted(other):
            if path in self.entries and self._version(path) != other._version(path):
                yield path

    def _version(self, path: str) -> tuple[int, int] | None:
        entry = self.entries.get(path)
        return None if entry is None else (self.sequence_number(path), entry.data_file.record_count)
