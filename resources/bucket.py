"""The data bucket on R2."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from boto3.exceptions import Boto3Error
from boto3.s3.transfer import TransferConfig
from botocore.exceptions import BotoCoreError, ClientError

from fill_assets.advice import Advice, Command
from fill_assets.errors import Refused, first_line
from fill_assets.storage import retry
from fill_assets.storage.buckets import PART_BYTES, Raced, Stored

T = TypeVar("T")

_REMEDIES = {
    "AccessDenied": "The bucket's key is read-only or not for this bucket; use one that may write",
    "InvalidAccessKeyId": "R2_ACCESS_KEY_ID is wrong or has expired; set a new one",
    "Unauthorized": "R2_ACCESS_KEY_ID is wrong or has expired; set a new one",
    "SignatureDoesNotMatch": "R2_SECRET_ACCESS_KEY is wrong; correct it",
    "NoSuchBucket": "Correct R2_BUCKET_NAME",
    "PreconditionFailed": "Someone else wrote it meanwhile, and nothing was overwritten; rerun",
}


@dataclass(frozen=True)
class Bucket:
    name: str
    connect: Callable[[], Any]
    """Gives a boto3 client."""
    _endpoint: retry.Endpoint = field(default_factory=retry.Endpoint, init=False, repr=False, compare=False)

    @cached_property
    def _client(self) -> Any:
        return self.connect()

    def keys(self, prefix: str) -> list[str]:
        return list(self.listing(prefix))

    def listing(self, prefix: str) -> dict[str, str]:
        def listed() -> dict[str, str]:
            pages = self._client.get_paginator("list_objects_v2").paginate(Bucket=self.name, Prefix=prefix)
            return {entry["Key"]: entry["ETag"] for page in pages for entry in page.get("Contents", ())}

        return self._ask(f"list {prefix}", listed)

    def get(self, key: str) -> Stored | None:
        def read() -> Stored | None:
            try:
                answer = self._client.get_object(Bucket=self.name, Key=key)
            except self._client.exceptions.NoSuchKey:
                return None
            return Stored(answer["Body"].read(), answer["ETag"])

        return self._ask(f"read {key}", read)

    def put(self, key: str, content: bytes, replacing: Stored | None = None) -> None:
        """Write only if the key is free, or still holds what was read as `replacing`."""
        condition = {"IfMatch": replacing.etag} if replacing else {"IfNoneMatch": "*"}
        request = {"Bucket": self.name, "Key": key, "Body": content, **condition}
        try:
            self._ask(f"write {key}", lambda: self._client.put_object(**request))
        except Raced:
            stored = self.get(key)
            if not stored or stored.content != content:  # Else it had landed, and only its answer was lost.
                raise

    def upload(self, path: Path, key: str, checksum: str = "") -> None:
        """R2 now and then loses one part of an upload, which only sending the whole file again mends."""
        parts = TransferConfig(multipart_threshold=PART_BYTES, multipart_chunksize=PART_BYTES)
        noted = {"Metadata": {"checksum": checksum}} if checksum else None
        self._ask(f"write {key}", lambda: self._client.upload_file(str(path), self.name, key, noted, Config=parts))

    def checksum(self, key: str) -> str | None:
        """What `upload` was told of an object. Whatever replaces the object drops it."""

        def look() -> str | None:
            try:
                return str(self._client.head_object(Bucket=self.name, Key=key)["Metadata"].get("checksum", ""))
            except ClientError as error:
                if error.response["Error"]["Code"] == "404":
                    return None
                raise

        return self._ask(f"look up {key}", look)

    def download(self, key: str, path: Path) -> None:
        if key not in self.keys(key):
            raise Refused(
                f"The bucket {self.name} has no {key}.",
                Advice("Give the key that {} printed.", Command("upload-staged")),
            )
        self._ask(f"read {key}", lambda: self._client.download_file(self.name, key, str(path)))

    def delete(self, key: str) -> None:
        self._ask(f"delete {key}", lambda: self._client.delete_object(Bucket=self.name, Key=key))

    def _ask(self, action: str, request: Callable[[], T]) -> T:
        what = f"{action} in the bucket {self.name}"
        try:
            return self._endpoint.ask(what, request, _may_pass)
        except (BotoCoreError, ClientError, Boto3Error, ValueError) as error:
            remedy = _remedy(error) or "Check R2_ENDPOINT and rerun"
            kind = Raced if "(PreconditionFailed)" in str(error) else Refused
            raise kind(f"Cannot {what} ({first_line(error)}). {remedy}.") from None


def _may_pass(error: Exception) -> bool:
    return isinstance(error, BotoCoreError | ClientError | Boto3Error) and not _remedy(error) and retry.may_pass(error)


def _remedy(error: BaseException) -> str | None:
    return next((remedy for code, remedy in _REMEDIES.items() if f"({code})" in str(error)), None)
