"""The files that one snapshot's manifests list."""

from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from typing import TypeVar, cast

from pyiceberg.manifest import DataFile, ManifestEntry, ManifestFile
from pyiceberg.table.snapshots import Snapshot

from fill_assets.executor import in_order, threads
from fill_assets.iceberg.entry_format import read_live_entries
from fill_assets.iceberg.manifest_list import first_row_id_of, read_manifest_list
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


def _name(manifest: ManifestFile) -> tuple[str, int | None]:
    """The entries of one manifest inherit other row ids in a snapshot that gives it another first one."""
    return manifest.manifest_path, first_row_id_of(manifest)


class FileIndex:
    """Reads each manifest when it is first needed, unless the cache has it from another snapshot."""

    def __init__(self, snapshot: Snapshot | None, store: Store, cache: MetadataCache) -> None:
        self._snapshot = snapshot
        self._store = store
        self._cache = cache

    @cached_property
    def manifests(self) -> list[ManifestFile]:
        if self._snapshot is None:
            return []
        path = self._snapshot.manifest_list
        return self._store.retrying(lambda: read_manifest_list(self._store.io, path), f"read {path}")

    def listing(self, manifest: ManifestFile) -> Listing:
        path = manifest.manifest_path
        if (listing := self._cache.listings.get(_name(manifest))) is None:
            entries = self._store.retrying(lambda: read_live_entries(self._store.io, manifest), f"read {path}")
            listing = self._cache.listings[_name(manifest)] = Listing(entries)
        return listing

    @cached_property
    def listings(self) -> list[Listing]:
        """One for each of the `manifests`."""
        found = {m.manifest_path: self._cache.listings.get(_name(m)) for m in self.manifests}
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
        """The live entries by `entry_key`, of data files and delete files alike."""
        return _merged(listing.by_key for listing in self.listings)

    @cached_property
    def data(self) -> DataFiles:
        return DataFiles(self.listings, self.entries)

    @cached_property
    def equality_ids(self) -> set[frozenset[int]]:
        """Each set of fields by which a live equality delete finds rows."""
        return set[frozenset[int]]().union(*(listing.equality_ids for listing in self.listings))

    def sequence_number(self, key: str) -> int:
        return self.entries[key].sequence_number or 0

    def has_any_from(self, snapshot_id: int) -> bool:
        """Whether that snapshot added a file that is still live."""
        return any(entry.snapshot_id == snapshot_id for listing in self.listings for entry in listing.entries)

    @property
    def lists_a_file_twice(self) -> bool:
        """Whether a path has two entries. Readers then show its rows twice, while `entries` holds it once."""
        return len(self.entries) != sum(len(listing.entries) for listing in self.listings)

    def relisted(self, other: "FileIndex") -> set[str]:
        """The files of the manifests that only one of two snapshots has. Any other has the same entry in both."""
        ours = {_name(manifest): listing for manifest, listing in self.by_manifest()}
        theirs = {_name(manifest): listing for manifest, listing in other.by_manifest()}
        return {key for name in ours.keys() ^ theirs.keys() for key in (ours.get(name) or theirs[name]).by_key}

    def not_in(self, other: "FileIndex") -> Iterator[str]:
        """The files that the other snapshot lacks, or lists with another sequence number or row count."""
        for path in self.relisted(other):
            if path in self.entries and self._version(path) != other._version(path):
                yield path

    def _version(self, path: str) -> tuple[int, int] | None:
        entry = self.entries.get(path)
        return None if entry is None else (self.sequence_number(path), entry.data_file.record_count)
