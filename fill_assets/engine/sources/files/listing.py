"""The files that a path or a bucket's URL stands for, all of one kind, with their Hive partitions."""

import re
from collections.abc import Collection, Generator, Iterable, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass, field
from pathlib import Path, PurePath, PurePosixPath
from urllib.parse import unquote

from fill_assets.advice import Advice, Option
from fill_assets.errors import Refused, UsageError
from fill_assets.executor import in_order, threads
from fill_assets.storage.buckets import CloudBucket

PARQUET, CSV, JSON_LINES, WORKBOOK = "Parquet", "CSV", "JSON Lines", "Excel"
_TEXT = {**dict.fromkeys((".csv", ".tsv", ".txt"), CSV), **dict.fromkeys((".jsonl", ".ndjson", ".json"), JSON_LINES)}
_COMPRESSIONS = {".gz": "gzip", ".zst": "zstd", ".bz2": "bz2"}
_KINDS = {
    **_TEXT,
    **{suffix + outer: kind for suffix, kind in _TEXT.items() for outer in _COMPRESSIONS},
    **dict.fromkeys((".parquet", ".pq"), PARQUET),
    ".xlsx": WORKBOOK,
}
_URL = re.compile(r"(s3|gs|az)://([\w.-]+)(?:/([^?]*))?")
_NO_VALUE = ("__HIVE_DEFAULT_PARTITION__", "NULL", "")
_TABLE_FOLDERS = ("_delta_log", ".hoodie", "metadata")
_TABLE_FILES = {
    "a Delta": re.compile(r"(^|/)_delta_log/"),
    "a Hudi": re.compile(r"(^|/)\.hoodie/"),
    "an Iceberg": re.compile(r"(^|/)metadata/[^/]*\.metadata\.json(\.gz)?$"),
}
_DOWNLOADS = 8
_CHECK = Advice("Check {}.", Option("from"))


@dataclass(frozen=True)
class SourceFile:
    path: Path
    """Where it can be read on this machine."""
    place: str
    """Its path or its URL, as a person knows it."""
    name: str
    """Within its folder."""
    partitions: Mapping[str, str | None] = field(default_factory=dict)

    @classmethod
    def at(cls, path: Path) -> "SourceFile":
        return cls(path, str(path), path.name)

    @property
    def compression(self) -> str | None:
        return _COMPRESSIONS.get(PurePosixPath(self.name).suffix.lower())

    def __str__(self) -> str:
        return self.place


def files_at(place: str, scratch: Path) -> tuple[str, Generator[SourceFile]]:
    """List the files and tell their kind. A bucket's are fetched into `scratch`, a few ahead of the one in use."""
    if url := _URL.fullmatch(place):
        files, fetched = _in_bucket(CloudBucket(url[1], url[2]), (url[3] or "").strip("/"), scratch)
    elif "://" in place:  # The message does not repeat the URL, which may hold a secret.
        raise UsageError(
            Advice("{} takes a path, or s3://, gs:// or az:// with a bucket and a key.", Option("from")),
            "Download any other address first.",
        )
    else:
        files = _on_disk(Path(place))
        fetched = (file for file in files)
    kind = _kind(place, files)
    return kind, _without_markers(kind, fetched)


def _on_disk(path: Path) -> list[SourceFile]:
    if not path.exists():
        raise Refused(f"There is no file or folder {path}.", _CHECK)
    if not path.is_dir():
        return [SourceFile.at(path)]
    names = [file.relative_to(path).as_posix() for file in path.rglob("*") if file.is_file()]
    _require_no_table(str(path), names)
    for folder in _table_folders_above(path.resolve()):
        _require_no_table(str(path), [file.as_posix() for file in Path(folder).glob("*")])
    return [SourceFile(path / name, str(path / name), name, _partitions(name)) for name in _of_values(names)]


def _keys(bucket: CloudBucket, prefix: str, place: str) -> dict[str, str]:
    """Find the key of each file, by its name within the folder."""
    folder = f"{prefix}/" if prefix else ""
    itself = {prefix.rpartition("/")[2]: prefix}
    if _kind_of(prefix) and bucket.checksum(prefix) is not None:
        return itself
    listed = {key.removeprefix(folder): key for key in bucket.listing(prefix) if key.startswith(folder)}
    if not listed:
        return itself if prefix and bucket.checksum(prefix) is not None else {}
    _require_no_table(place, listed)
    above: list[str] = []
    for other in _table_folders_above(PurePosixPath(prefix)):
        with suppress(Refused):  # Credentials may reach no further than the folder.
            above += bucket.listing(other)
    _require_no_table(place, above)
    markers = {str(parent) for name in listed for parent in PurePosixPath(name).parents}
    names = _of_values(listed.keys() - markers)
    # The marker of an empty folder is listed without its slash, and no object has that name.
    return {name: listed[name] for name in names if _kind_of(name) or bucket.checksum(listed[name]) is not None}


def _in_bucket(bucket: CloudBucket, prefix: str, scratch: Path) -> tuple[list[SourceFile], Generator[SourceFile]]:
    root = f"{bucket.scheme}://{bucket.name}/"
    if not (keys := _keys(bucket, prefix, root + prefix)):
        raise Refused(f"There is no file or folder of values at {root}{prefix}.", _CHECK)
    files = [
        SourceFile(scratch / f"fetched-{number}", root + key, name, _partitions(name))
        for number, (name, key) in enumerate(keys.items())
    ]

    def fetch(file: SourceFile) -> SourceFile:
        bucket.download(keys[file.name], file.path)
        return file

    def fetched() -> Generator[SourceFile]:
        with threads(_DOWNLOADS) as pool:
            yield from in_order(fetch, files, pool)

    return files, fetched()


def _table_folders_above(folder: PurePath) -> list[str]:
    """List where a table would keep its log, if this were a folder of its data files."""
    return [(parent / name).as_posix() for parent in folder.parents for name in _TABLE_FOLDERS]


def _require_no_table(place: str, names: Collection[str]) -> None:
    for table, pattern in _TABLE_FILES.items():
        if any(map(pattern.search, names)):
            raise Refused(
                f"{place} holds files of {table} table, which keep rows that were deleted or replaced.",
                Advice("Export its current rows, or name a table of this catalog with {}.", Option("from-table")),
            )


def _without_markers(kind: str, files: Generator[SourceFile]) -> Generator[SourceFile]:
    """Skip empty files that have no extension. Any other without one must be Parquet, as Athena writes it."""
    with closing(files):
        for file in files:
            if _kind_of(file.name):
                yield file
            elif file.path.stat().st_size:
                with file.path.open("rb") as content:
                    if kind != PARQUET or content.read(4) != b"PAR1":
                        raise _of_no_kind(file)
                yield file


def _of_values(names: Iterable[str]) -> list[str]:
    """Leave out a writer's own files, such as Spark's _SUCCESS, Redshift's manifest and an open workbook's ~$ file."""

    def is_writers(part: str) -> bool:
        return part.startswith((".", "~$")) or (part.startswith("_") and "=" not in part) or part.endswith("_$folder$")

    kept = (name for name in names if not name.endswith("manifest") and not any(map(is_writers, name.split("/"))))
    return sorted(kept, key=PurePosixPath)


def _partitions(name: str) -> dict[str, str | None]:
    pairs = (folder.partition("=") for folder in name.split("/")[:-1])
    return {unquote(n): None if value in _NO_VALUE else unquote(value) for n, equals, value in pairs if n and equals}


def _kind_of(name: str) -> str | None:
    return next((kind for suffix, kind in _KINDS.items() if name.lower().endswith(suffix)), None)


def _of_no_kind(file: SourceFile) -> Refused:
    return Refused(f"{file} is not a .parquet, .csv, .tsv, .jsonl or .xlsx file. Save the values as one of those.")


def _kind(place: str, files: list[SourceFile]) -> str:
    if odd := [file for file in files if PurePosixPath(file.name).suffix and not _kind_of(file.name)]:
        raise _of_no_kind(odd[0])
    kinds = sorted({kind for file in files if (kind := _kind_of(file.name))})
    if len(kinds) > 1 or not files:
        raise Refused(f"{place} holds {' and '.join(kinds) or 'no'} files. Give a folder of one kind, or one file.")
    return kinds[0] if kinds else PARQUET
