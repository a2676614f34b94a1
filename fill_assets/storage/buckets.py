"""Objects in a bucket of S3, Google Cloud Storage or Azure, with conditional writes."""

import functools
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any, Protocol

from obstore.exceptions import AlreadyExistsError, BaseError, PreconditionError
from obstore.store import AzureStore, GCSStore, S3Store

from fill_assets.errors import Refused, first_line

PART_BYTES = 16 << 20
"""R2 needs every part but the last to be the same size."""
_SETTINGS = {
    "s3": "AWS_PROFILE or the AWS keys, AWS_REGION and AWS_ENDPOINT_URL",
    "gs": "GOOGLE_APPLICATION_CREDENTIALS or gcloud's login",
    "az": "AZURE_STORAGE_ACCOUNT_NAME and the Azure credentials",
}
_AZURE_SECRETS = ("_KEY", "_TOKEN", "_EMULATOR")
_RETRIES = 6


class Raced(Refused):
    """A conditional write found that someone else had written first."""


@dataclass(frozen=True)
class Stored:
    content: bytes
    etag: str
    generation: str | None = None
    """Google's conditions name this, and not the ETag."""


class Objects(Protocol):
    def listing(self, prefix: str) -> dict[str, str]:
        """The ETag of each key in a folder."""

    def get(self, key: str) -> Stored | None: ...

    def put(self, key: str, content: bytes, replacing: Stored | None = None) -> None:
        """Write only if the key is free, or still holds what was read as `replacing`. Otherwise raise Raced."""

    def upload(self, path: Path, key: str, checksum: str = "") -> None: ...

    def checksum(self, key: str) -> str | None:
        """What `upload` was told of an object, or None if there is no such object."""

    def download(self, key: str, path: Path) -> None: ...

    def delete(self, key: str) -> None: ...


@dataclass(frozen=True)
class CloudBucket:
    """A bucket that is reached with the credentials that its cloud's SDK finds."""

    scheme: str
    name: str

    def listing(self, prefix: str) -> dict[str, str]:
        with self._store(f"list {prefix}") as store:
            return {entry["path"]: str(entry["e_tag"]) for entry in store.list(prefix).collect()}

    def get(self, key: str) -> Stored | None:
        with self._store(f"read {key}") as store, suppress(FileNotFoundError):
            answer = store.get(key)
            meta = answer.meta
            return Stored(bytes(answer.bytes()), str(meta["e_tag"]), meta["version"])
        return None

    def put(self, key: str, content: bytes, replacing: Stored | None = None) -> None:
        mode: Any = "create"
        if replacing:
            mode = {"e_tag": replacing.etag} | ({"version": replacing.generation} if replacing.generation else {})
        with self._store(f"write {key}") as store:
            store.put(key, content, mode=mode, use_multipart=False)

    def upload(self, path: Path, key: str, checksum: str = "") -> None:
        noted = {"checksum": checksum} if checksum else None
        with self._store(f"write {key}") as store:
            store.put(key, path, attributes=noted, chunk_size=PART_BYTES, max_concurrency=4)

    def checksum(self, key: str) -> str | None:
        with self._store(f"look up {key}") as store, suppress(FileNotFoundError):
            return store.get(key, options={"head": True}).attributes.get("checksum", "")
        return None

    def download(self, key: str, path: Path) -> None:
        with path.open("wb") as file, self._store(f"read {key}") as store:
            file.writelines(store.get(key).stream())

    def delete(self, key: str) -> None:
        with self._store(f"delete {key}") as store, suppress(FileNotFoundError):
            store.delete(key)

    @contextmanager
    def _store(self, action: str) -> Iterator[S3Store | GCSStore | AzureStore]:
        failed = f"Cannot {action} in {self.scheme}://{self.name}"
        try:
            yield _connect(self.scheme, self.name, os.getpid(), _environment())
        except (AlreadyExistsError, PreconditionError):
            raise Raced(f"{failed}: someone else wrote it meanwhile, and nothing was overwritten. Rerun.") from None
        except (BaseError, FileNotFoundError, ValueError) as error:
            raise Refused(
                f"{failed} ({first_line(error)}). Check the bucket's name, {_SETTINGS[self.scheme]}."
            ) from None


def _environment() -> frozenset[tuple[str, str]]:
    """A connection is used again for as long as these stay the same."""
    return frozenset(pair for pair in os.environ.items() if pair[0].startswith(("AWS_", "GOOGLE_", "AZURE_")))


@functools.lru_cache(8)
def _connect(scheme: str, bucket: str, *_process_and_environment: object) -> S3Store | GCSStore | AzureStore:
    options: dict[str, Any] = {
        "retry_config": {"max_retries": _RETRIES},
        "client_options": {"allow_http": True, "timeout": timedelta(minutes=30)},
    }
    if scheme == "s3":
        return S3Store(bucket, **options, **_as_boto_finds())
    if scheme == "gs":
        return GCSStore(bucket, **options)
    if not any(name.startswith("AZURE_") and name.endswith(_AZURE_SECRETS) for name in os.environ):
        with suppress(ImportError):
            from obstore.auth.azure import AzureCredentialProvider

            options["credential_provider"] = AzureCredentialProvider()
    return AzureStore(bucket, **options)


def _as_boto_finds() -> dict[str, Any]:
    """obstore alone reads no profile."""
    import boto3
    from botocore.exceptions import BotoCoreError
    from obstore.auth.boto3 import Boto3CredentialProvider

    try:
        session = boto3.Session(region_name=os.environ.get("AWS_REGION") or None)
        if session.get_credentials() is None:
            raise ValueError("no AWS credentials were found")
        endpoint = session.client("s3").meta.endpoint_url
    except BotoCoreError as error:
        raise ValueError(str(error)) from None
    provider = Boto3CredentialProvider(session, ttl=timedelta(minutes=10))
    return {"credential_provider": provider} | ({} if endpoint.endswith(".amazonaws.com") else {"endpoint": endpoint})
