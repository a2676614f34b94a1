"""The files that a path or a bucket's URL stands for, all of one kind, with their Hive partitions."""

import re
from collections.abc import Generator, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from urllib.parse import unquote

from fill_assets.advice import Advice, Option
from fill_assets.errors import Refused, UsageError
from fill_assets.lake.objects import CloudBucket
from fill_assets.lake.workers import in_order, threads

PARQUET, CSV, JSON_LINES, WORKBOOK = "Parquet", "CSV", "JSON Lines", "Excel"
_TEXT = {
    **dict.fromkeys((".csv", ".tsv", ".txt"), CSV),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), JSON_LINES),
}
_KINDS = {
    **_TEXT,
    **{f"{suffix}.gz": kind for suffix, kind in _TEXT.items()},
    **dict.fromkeys((".parquet", ".pq"), PARQUET),
    ".xlsx": WORKBOOK,
}
_URL = re.compile(r"(s3|gs|az)://([\w.-]+)(?:/([^?]*))?")
_NO_VALUE = ("__HIVE_DEFAULT_PARTITION__", "NULL", "")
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

    def __str__(self) -> str:
        return self.place


def is_url(stated: object) -> bool:
    """Refuse any URL but a bucket's without repeating it, since it may hold a secret."""
    if "://" in str(stated) and not _URL.fullmatch(str(stated)):
        raise UsageError(
            Advice("{} takes a path, or s3://, gs:// or az:// with a bucket and a key.", Option("from")),
            "Download any other address first.",
        )
    return "://" in str(stated)


def files_at(place: str, scratch: Path) -> tuple[str, Generator[SourceFile]]:
    """Their kind, and the files. Those of a bucket are fetched into `scratch`, a few ahead of the one in use."""
    if url := _URL.fullmatch(place):
        return _in_bucket(CloudBucket(url[1], url[2]), (url[3] or "").strip("/"), scratch)
    if not (path := Path(place)).exists():
        raise Refused(f"There is no file or folder {path}.", _CHECK)
    if path.is_dir():
        names = _of_values(file.relative_to(path).as_posix() for file in path.rglob("*") if file.is_file())
        files = [SourceFile(path / name, str(path / name), name, _partitions(name)) for name in names]
    else:
        files = [SourceFile.at(path)]
    return _kind(place, files), (file for file in files)


def _in_bucket(bucket: CloudBucket, prefix: str, scratch: Path) -> tuple[str, Generator[SourceFile]]:
    root, folder = f"{bucket.scheme}://{bucket.name}/", f"{prefix}/" if prefix else ""
    if _kind_of(prefix) and bucket.checksum(prefix) is not None:
        keys = {prefix.rpartition("/")[2]: prefix}
    else:
        listed = {key.removeprefix(folder): key for key in bucket.listing(prefix) if key.startswith(folder)}
        markers = {str(parent) for name in listed for parent in PurePosixPath(name).parents}
        keys = {name: listed[name] for name in _of_values(listed.keys() - markers)}
    if not keys:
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

    return _kind(root + prefix, files), fetched()


def _of_values(names: Iterable[str]) -> list[str]:
    """Without a writer's own files, such as Spark's _SUCCESS and the ~$ file of a workbook that is open."""

    def is_writers(part: str) -> bool:
        return part.startswith((".", "~$")) or (part.startswith("_") and "=" not in part) or part.endswith("_$folder$")

    return sorted((name for name in names if not any(map(is_writers, name.split("/")))), key=PurePosixPath)


def _partitions(name: str) -> dict[str, str | None]:
    pairs = (folder.partition("=") for folder in name.split("/")[:-1])
    return {unquote(n): None if value in _NO_VALUE else unquote(value) for n, equals, value in pairs if n and equals}


def _kind_of(name: str) -> str | None:
    return next((kind for suffix, kind in _KINDS.items() if name.lower().endswith(suffix)), None)


def _kind(place: str, files: list[SourceFile]) -> str:
    if odd := [file for file in files if not _kind_of(file.name)]:
        raise Refused(f"{odd[0]} is not a .parquet, .csv, .tsv, .jsonl or .xlsx file. Save the values as one of those.")
    kinds = sorted({str(_kind_of(file.name)) for file in files})
    if len(kinds) != 1:
        raise Refused(f"{place} holds {' and '.join(kinds) or 'no'} files. Give a folder of one kind, or one file.")
    return kinds[0]
