"""The data bucket on R2."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from boto3.exceptions import Boto3Error, S3UploadFailedError
from boto3.s3.transfer import TransferConfig
from botocore.exceptions import BotoCoreError, ClientError
from tenacity import Retrying, retry_if_exception, stop_after_attempt, wait_exponential

from fill_assets.advice import Advice, Command
from fill_assets.errors import Refused, first_line
from fill_assets.storage.buckets import PART_BYTES, Raced, Stored
from fill_assets.storage.http import retries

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

    @cached_property
    def _client(self) -> Any:
        return self.connect()

    def keys(self, prefix: str) -> list[str]:
        return list(self.listing(prefix))

    def listing(self, prefix: str) -> dict[str, str]:
        with self._explained(f"list {prefix}"):
            pages = self._client.get_paginator("list_objects_v2").paginate(Bucket=self.name, Prefix=prefix)
            return {entry["Key"]: entry["ETag"] for page in pages for entry in page.get("Contents", ())}

    def get(self, key: str) -> Stored | None:
        with self._explained(f"read {key}"):
            try:
                answer = self._client.get_object(Bucket=self.name, Key=key)
            except self._client.exceptions.NoSuchKey:
                return None
            return Stored(answer["Body"].read(), answer["ETag"])

    def put(self, key: str, content: bytes, replacing: Stored | None = None) -> None:
        """Write only if the key is free, or still holds what was read as `replacing`."""
        condition = {"IfMatch": replacing.etag} if replacing else {"IfNoneMatch": "*"}
        with self._explained(f"write {key}"):
            self._client.put_object(Bucket=self.name, Key=key, Body=content, **condition)

    def upload(self, path: Path, key: str, checksum: str = "") -> None:
        """R2 now and then loses one part of an upload, which only sending the whole file again mends."""
        parts = TransferConfig(multipart_threshold=PART_BYTES, multipart_chunksize=PART_BYTES)
        noted = {"Metadata": {"checksum": checksum}} if checksum else None
        self._whole(lambda: self._client.upload_file(str(path), self.name, key, noted, Config=parts), f"write {key}")

    def checksum(self, key: str) -> str | None:
        """What `upload` was told of an object. Whatever replaces the object drops it."""
        with self._explained(f"look up {key}"):
            try:
                return str(self._client.head_object(Bucket=self.name, Key=key)["Metadata"].get("checksum", ""))
            except ClientError as error:
                if error.response["Error"]["Code"] == "404":
                    return None
                raise

    def download(self, key: str, path: Path) -> None:
        if key not in self.keys(key):
            raise Refused(
                f"The bucket {self.name} has no {key}.",
                Advice("Give the key that {} printed.", Command("upload-staged")),
            )
        self._whole(lambda: self._client.download_file(self.name, key, str(path)), f"read {key}")

    def delete(self, key: str) -> None:
        with self._explained(f"delete {key}"):
            self._client.delete_object(Bucket=self.name, Key=key)

    def _whole(self, transfer: Callable[[], None], action: str) -> None:
        def may_pass(error: BaseException) -> bool:
            return isinstance(error, S3UploadFailedError | BotoCoreError) and not _remedy(error)

        attempts, wait = stop_after_attempt(1 + retries()), wait_exponential(0.25)
        with self._explained(action):
            Retrying(retry=retry_if_exception(may_pass), stop=attempts, wait=wait, reraise=True)(transfer)

    @contextmanager
    def _explained(self, action: str) -> Iterator[None]:
        try:
            yield
        except (BotoCoreError, ClientError, Boto3Error, ValueError) as error:
            remedy = _remedy(error) or "Check R2_ENDPOINT and rerun"
            kind = Raced if "(PreconditionFailed)" in str(error) else Refused
            raise kind(f"Cannot {action} in the bucket {self.name} ({first_line(error)}). {remedy}.") from None


def _remedy(error: BaseException) -> str | None:
    return next((remedy for code, remedy in _REMEDIES.items() if f"({code})" in str(error)), None)
