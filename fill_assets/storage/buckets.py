"""Objects in a bucket of S3, Google Cloud Storage or Azure, with conditional writes."""

import functools
import os
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path
from typing import Any, Protocol, TypeVar

from obstore.exceptions import AlreadyExistsError, BaseError, GenericError, PreconditionError
from obstore.store import AzureStore, GCSStore, S3Store

from fill_assets.errors import Refused, first_line
from fill_assets.storage import retry

T = TypeVar("T")
_Store = S3Store | GCSStore | AzureStore

PART_BYTES = 16 << 20
"""R2 needs every part but the last to be the same size."""
_SETTINGS = {
    "s3": "AWS_PROFILE or the AWS keys, AWS_REGION and AWS_ENDPOINT_URL",
    "gs": "GOOGLE_APPLICATION_CREDENTIALS or gcloud's login",
    "az": "AZURE_STORAGE_ACCOUNT_NAME and the Azure credentials",
}
_AZURE_SECRETS = ("_KEY", "_TOKEN", "_EMULATOR")
_GOOGLE_KEYS = ("_ACCOUNT", "_KEY", "_PATH")
_GOOGLE_SCOPE = "https://www.googleapis.com/auth/cloud-platform"
_HAS_FOLDERS = re.compile(r"DirectoryIsNotEmpty|non-empty directory")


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


@dataclass(unsafe_hash=True)
class CloudBucket:
    """A bucket that is reached with the credentials that its cloud's SDK finds."""

    scheme: str
    name: str
    _endpoint: retry.Endpoint = field(default_factory=retry.Endpoint, init=False, repr=False, compare=False)

    def listing(self, prefix: str) -> dict[str, str]:
        entries = self._ask(f"list {prefix}", lambda store: store.list(prefix).collect())
        return {entry["path"]: str(entry["e_tag"]) for entry in entries}

    def get(self, key: str) -> Stored | None:
        def read(store: _Store) -> Stored | None:
            with suppress(FileNotFoundError):
                answer = store.get(key)
                meta = answer.meta
                return Stored(bytes(answer.bytes()), str(meta["e_tag"]), meta["version"])
            return None

        return self._ask(f"read {key}", read)

    def put(self, key: str, content: bytes, replacing: Stored | None = None) -> None:
        """A write whose answer was lost is sent again. If it had landed, that raises Raced."""
        mode: Any = "create"
        if replacing:
            mode = {"e_tag": replacing.etag} | ({"version": replacing.generation} if replacing.generation else {})
        self._ask(f"write {key}", lambda store: store.put(key, content, mode=mode, use_multipart=False))

    def upload(self, path: Path, key: str, checksum: str = "") -> None:
        noted = {"checksum": checksum} if checksum else None
        self._ask(
            f"write {key}",
            lambda store: store.put(key, path, attributes=noted, chunk_size=PART_BYTES, max_concurrency=4),
        )

    def checksum(self, key: str) -> str | None:
        def look(store: _Store) -> str | None:
            with suppress(FileNotFoundError):
                return store.get(key, options={"head": True}).attributes.get("checksum", "")
            return None

        return self._ask(f"look up {key}", look)

    def download(self, key: str, path: Path) -> None:
        def read(store: _Store) -> None:
            with path.open("wb") as file:
                file.writelines(store.get(key).stream())

        self._ask(f"read {key}", read)

    def delete(self, key: str) -> None:
        """ADLS Gen2 has real folders, which no listing shows. One that still has such folders in it is left."""

        def remove(store: _Store) -> None:
            try:
                store.delete(key)
            except FileNotFoundError:
                pass
            except BaseError as error:
                if not _HAS_FOLDERS.search(str(error)):
                    raise

        self._ask(f"delete {key}", remove)

    def _ask(self, action: str, request: Callable[[_Store], T]) -> T:
        def send() -> T:
            return request(_connect(self.scheme, self.name, os.getpid(), _environment()))

        def may_pass(error: Exception) -> bool:
            return isinstance(error, GenericError) and retry.may_pass(error)

        what = f"{action} in {self.scheme}://{self.name}"
        try:
            return self._endpoint.ask(what, send, may_pass)
        except (AlreadyExistsError, PreconditionError):
            raise Raced(
                f"Cannot {what}: someone else wrote it meanwhile, and nothing was overwritten. Rerun."
            ) from None
        except (BaseError, FileNotFoundError, ValueError) as error:
            remedy = f"Check the bucket's name, {_SETTINGS[self.scheme]}."
            raise Refused(f"Cannot {what} ({first_line(error)}).", remedy) from None


def _environment() -> frozenset[tuple[str, str]]:
    """A connection is used again for as long as these stay the same."""
    return frozenset(pair for pair in os.environ.items() if pair[0].startswith(("AWS_", "GOOGLE_", "AZURE_")))


@functools.lru_cache(8)
def _connect(scheme: str, bucket: str, *_process_and_environment: object) -> _Store:
    options: dict[str, Any] = {
        "retry_config": {"max_retries": retry.QUICK},
        "client_options": {"allow_http": True, "timeout": timedelta(minutes=30)},
    }
    if scheme == "s3":
        return S3Store(bucket, **options, **_as_boto_finds())
    if scheme == "gs":
        return GCSStore(bucket, **options, **_as_google_finds())
    if not any(name.startswith("AZURE_STORAGE_") and name.endswith(_AZURE_SECRETS) for name in os.environ):
        with suppress(ImportError):
            from obstore.auth.azure import AzureCredentialProvider

            options["credential_provider"] = AzureCredentialProvider()
    return AzureStore(bucket, **options)


def _as_google_finds() -> dict[str, Any]:
    """obstore alone knows neither federation nor impersonation. A service account in its own variables comes first."""
    if any(name.startswith("GOOGLE_SERVICE_ACCOUNT") and name.endswith(_GOOGLE_KEYS) for name in os.environ):
        return {}
    import google.auth
    from google.auth.credentials import with_scopes_if_required
    from google.auth.exceptions import GoogleAuthError
    from obstore.auth.google import GoogleCredentialProvider

    try:
        credentials, _ = google.auth.default()
    except GoogleAuthError as error:
        raise ValueError(str(error)) from None
    return {"credential_provider": GoogleCredentialProvider(with_scopes_if_required(credentials, [_GOOGLE_SCOPE]))}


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
