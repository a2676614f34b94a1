"""Has S3 or R2 assemble a file from ranges of another, with the table's own credentials."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import datetime
from functools import lru_cache
from typing import Any
from urllib.parse import urlparse

from pyiceberg.io import FileIO

from fill_assets.errors import FillError, StorageError, first_line
from fill_assets.executor import in_order, threads
from fill_assets.iceberg.encryption import encryption_settings
from fill_assets.iceberg.store import Store
from fill_assets.parquet.segments import Reader, Segments

PART_BYTES = 5 << 20
"""The least that S3 allows. The smaller a part, the fewer bytes go along with each changed chunk."""
_MOST_PARTS, _PARTS_AT_ONCE = 10_000, 4
_SCHEMES = ("s3", "s3a", "s3n")
_NOT_PASSED_ON = ("s3.signer", "s3.role-arn", "client.role-arn", "s3.proxy-uri")
_NOT_OFFERED = {"NotImplemented", "MethodNotAllowed", "AccessDenied", "InvalidRequest", "501", "405"}


class CannotCopy(Exception):
    """The store or its settings do not allow it. Nothing is left stored."""


class CannotList(Exception):
    """The store or its settings do not show which uploads are open."""


def why_not(store: Store, path: str) -> str | None:
    """All that can be told before trying."""
    if urlparse(path).scheme not in _SCHEMES:
        return "the table is not on S3 or R2"
    names = (*_NOT_PASSED_ON, *encryption_settings(store.io))
    return next((f"the catalog sets {name}" for name in names if store.io.properties.get(name)), None)


def part_size(size: int) -> int:
    return max(PART_BYTES, -(-size // _MOST_PARTS))


def assemble(store: Store, path: str, original: str, segments: Segments, old: Reader, new: Reader) -> list[range]:
    """Return the ranges of the new file that the store copied. However this ends, no upload is left open."""
    if reason := why_not(store, path) or why_not(store, original):
        raise CannotCopy(reason)
    parts, target = segments.parts(part_size(segments.size)), _named(path)
    begun = _ask(store, f"begin {path}", lambda s3: s3.create_multipart_upload(**target))
    upload = target | {"UploadId": begun["UploadId"]}

    def send(numbered: tuple[int, range]) -> dict[str, object]:
        number, part = numbered
        if kept := segments.kept_range(part):
            copy = {"CopySource": _named(original), "CopySourceRange": f"bytes={kept.start}-{kept.stop - 1}"}
            answer = _ask(
                store, f"copy {original}", lambda s3: s3.upload_part_copy(**upload, PartNumber=number, **copy)
            )
            return {"PartNumber": number, "ETag": answer["CopyPartResult"]["ETag"]}
        content = segments.read(part, old, new)
        answer = _ask(store, f"write {path}", lambda s3: s3.upload_part(**upload, PartNumber=number, Body=content))
        return {"PartNumber": number, "ETag": answer["ETag"]}

    sent: list[dict[str, object]] = []

    def complete(s3: Any) -> None:
        """If an answer was lost, the upload is gone and the file is there. Its checks then tell whether it is whole."""
        if not sent:
            with threads(_PARTS_AT_ONCE) as pool:
                sent[:] = list(in_order(send, enumerate(parts, 1), pool))
        try:
            s3.complete_multipart_upload(**upload, MultipartUpload={"Parts": sent})
        except s3.exceptions.NoSuchUpload:
            s3.head_object(**target)
        except s3.exceptions.ClientError as error:
            if error.response["Error"].get("Code") == "InvalidPart":  # The store has lost one, and does not say which.
                sent.clear()
            raise

    try:
        _ask(store, f"write {path}", complete)
    except BaseException:
        with suppress(FillError, CannotCopy):  # `sweep` then finds it.
            abort(store, path, begun["UploadId"])
        raise
    return [part for part in parts if segments.kept_range(part)]


def abort(store: Store, path: str, upload_id: str) -> None:
    def send(s3: Any) -> None:
        with suppress(s3.exceptions.NoSuchUpload):
            s3.abort_multipart_upload(**_named(path), UploadId=upload_id)

    _ask(store, f"abort the upload of {path}", send)


def open_uploads(store: Store, folder: str) -> Iterator[tuple[str, str, datetime]]:
    """Each one's path, id and start. MinIO lists none by a folder, and vended credentials may list nothing else."""
    if urlparse(folder).scheme not in _SCHEMES:
        return
    if reason := why_not(store, folder):
        raise CannotList(reason)
    place, found, refusals = _named(folder.rstrip("/") + "/"), dict[str, dict[str, Any]](), list[str]()
    prefixes = (place["Key"], "")
    for prefix in prefixes:

        def listed(s3: Any, prefix: str = prefix) -> list[dict[str, Any]]:
            pages = s3.get_paginator("list_multipart_uploads").paginate(Bucket=place["Bucket"], Prefix=prefix)
            return [upload for page in pages for upload in page.get("Uploads", ())]

        try:
            found |= {upload["UploadId"]: upload for upload in _ask(store, f"list {folder}", listed)}
        except (CannotCopy, StorageError) as refusal:
            refusals.append(first_line(refusal))
    if len(refusals) == len(prefixes):
        raise CannotList(refusals[0])
    for upload_id, upload in found.items():
        if upload["Key"].startswith(place["Key"]):
            yield f"{folder.rstrip('/')}/{upload['Key'].removeprefix(place['Key'])}", upload_id, upload["Initiated"]


def _named(path: str) -> dict[str, str]:
    bucket, _, key = path.partition("://")[2].partition("/")
    return {"Bucket": bucket, "Key": key}


def _ask(store: Store, what: str, request: Callable[[Any], Any]) -> Any:
    """An expired credential is refused too, so a refusal counts only once the credentials have been renewed."""
    refusals = 0

    def attempt() -> Any:
        nonlocal refusals
        s3 = _client(store.io)
        try:
            return request(s3)
        except s3.exceptions.ClientError as error:
            if (code := error.response["Error"].get("Code")) in _NOT_OFFERED and (refusals := refusals + 1) > 1:
                raise CannotCopy(f"the store answered {code}") from None
            raise

    return store.retrying(attempt, what)


@lru_cache(4)
def _client(io: FileIO) -> Any:
    import boto3  # Only this flag needs it.
    from botocore.config import Config

    def setting(name: str) -> str | None:
        return io.properties.get(f"s3.{name}") or io.properties.get(f"client.{name}")

    virtual = str(setting("force-virtual-addressing")).lower() == "true"
    session = boto3.Session(
        setting("access-key-id"),
        setting("secret-access-key"),
        setting("session-token"),
        setting("region"),
        profile_name=setting("profile-name"),
    )
    config = Config(
        retries={"total_max_attempts": 1},
        max_pool_connections=64,
        s3={"addressing_style": "virtual" if virtual else "auto"},
        request_checksum_calculation="when_required",  # R2 has failed on the default checksums.
        response_checksum_validation="when_required",
    )
    if (endpoint := setting("endpoint")) and "://" not in endpoint:
        endpoint = f"https://{endpoint}"  # As pyarrow takes it.
    return session.client("s3", endpoint_url=endpoint, config=config)
