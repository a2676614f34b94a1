"""The source archive: a folder or a public S3 bucket, read with many requests in flight."""

import asyncio
import hashlib
import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

from obstore.exceptions import BaseError, GenericError, PermissionDeniedError
from obstore.store import LocalStore, S3Store

from fill_assets.advice import Advice, Option
from fill_assets.environment import number, variable
from fill_assets.errors import Refused, TransportError, first_line, is_out_of_descriptors, out_of_descriptors
from fill_assets.settings import ARCHIVE_ROOT, Settings
from fill_assets.storage.descriptors import are_used_up, connections_allowed
from fill_assets.storage.http import retries

if sys.platform == "win32":
    from asyncio import run
else:
    from uvloop import run

MAX_OBJECT_BYTES = 16 << 20
_WITH_THE_HEADERS = 12 << 10
"""A body this small fits the packets that follow its headers at once. Awaiting it would cost a fifth of a key's CPU."""
_SMALL_BYTES, _LARGE_AT_ONCE = 256 << 10, 4
"""Only so many larger bodies are taken in at once, which bounds the bytes in flight to 128 MiB by default."""
_AMBIENT_ENDPOINTS = ("AWS_ENDPOINT", "AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3")
_ENVIRONMENT = threading.Lock()

OnObject = Callable[[str, str, bytes], None]
"""Receives a key, its ETag and its bytes."""
OnAbsent = Callable[[str, str], None]
"""Receives a key and the reason why it has no bytes to give."""


@dataclass(frozen=True)
class Archive:
    location: str
    endpoint: str | None = None
    in_flight: int = 256
    retries: int = 6

    @classmethod
    def from_settings(cls, settings: Settings) -> "Archive":
        in_flight = max(1, int(number("FILL_ARCHIVE_IN_FLIGHT", cls.in_flight)))
        return cls(settings.archive_location(), variable("FILL_ARCHIVE_ENDPOINT"), in_flight, retries())

    def keys(self, prefix: str) -> Iterator[list[str]]:
        """List the keys under `prefix`, a page at a time."""
        with self._listing():
            for page in self._store().list(prefix, chunk_size=10_000):
                yield [entry["path"] for entry in page]

    def folders(self, prefix: str) -> list[str]:
        with self._listing():
            return list(self._store().list_with_delimiter(prefix)["common_prefixes"])

    @contextmanager
    def _listing(self) -> Iterator[None]:
        try:
            yield
        except (BaseError, OSError, ValueError) as error:
            raise Refused(
                f"Cannot list {self.location} ({first_line(error)}).",
                Advice("Check the archive, or pass {}.", Option("manifest")),
            ) from None

    def fetch(self, keys: Iterable[str], on_object: OnObject, on_absent: OnAbsent) -> None:
        """GET every key, calling back in the order of the answers."""
        store, remaining = self._store(), iter(keys)
        local = isinstance(store, LocalStore)

        large, forbidden, answered = asyncio.Semaphore(_LARGE_AT_ONCE), [], False

        async def get_in_turn() -> None:
            nonlocal answered
            for key in remaining:
                try:
                    answer = await store.get_async(key)
                    meta, answered = answer.meta, True
                    if meta["size"] > MAX_OBJECT_BYTES:
                        on_absent(key, f"too large: {meta['size']:,} bytes, and the limit is 16 MiB")
                        continue
                    if meta["size"] <= _WITH_THE_HEADERS:
                        body = bytes(answer.bytes())
                    elif meta["size"] <= _SMALL_BYTES:
                        body = bytes(await answer.bytes_async())
                    else:
                        async with large:
                            body = bytes(await answer.bytes_async())
                except (PermissionDeniedError, PermissionError):
                    forbidden.append(key)
                except FileNotFoundError as error:
                    if "NoSuchBucket" in str(error):
                        raise Refused(
                            f"There is no bucket {self.location}.", Advice("Correct {}.", Option("archive"))
                        ) from None
                    on_absent(key, "missing: the archive has no such object")
                except ValueError:
                    on_absent(key, "missing: no object can have this key")
                except (BaseError, OSError) as error:
                    if is_out_of_descriptors(error):
                        raise out_of_descriptors() from None
                    raise TransportError(f"GET {key} failed: {first_line(error)}") from None
                else:
                    on_object(key, _s3_etag(body) if local else meta["e_tag"] or "", body)
                    del body  # It would otherwise stay in memory for as long as the next request waits.

        async def get_all() -> None:
            await asyncio.gather(*(get_in_turn() for _ in range(connections_allowed(self.in_flight))))

        run(get_all())
        if forbidden and not answered:
            self._require_access(forbidden[0])
        for key in forbidden:
            on_absent(key, "forbidden: the archive does not let this object be read")

    def _require_access(self, key: str) -> None:
        """A 403 is one object's own only if the archive answers other requests."""
        try:
            self.folders(ARCHIVE_ROOT)
        except Refused:
            raise TransportError(f"GET {key} is forbidden, as is listing {self.location}") from None

    def _store(self) -> LocalStore | S3Store:
        if not self.location.startswith("s3://"):
            if not Path(self.location, ARCHIVE_ROOT).is_dir():
                raise Refused(
                    f"{self.location} has no {ARCHIVE_ROOT}/ folder. Name the folder that holds it, or s3://bucket."
                )
            return LocalStore(self.location)
        try:
            with _no_ambient_endpoint():
                return self._bucket()
        except GenericError as error:  # It could not read the certificates, and does not say why.
            if are_used_up():
                raise out_of_descriptors() from None
            raise Refused(
                f"Cannot set up a connection to {self.location} ({first_line(error)}).",
                "Check the system's certificates, and its limit on open files with `ulimit -n`.",
            ) from None

    def _bucket(self) -> S3Store:
        return S3Store.from_url(
            self.location,
            config={"region": "us-east-1", "skip_signature": True},
            client_options={"allow_http": True, "timeout": timedelta(seconds=60)},
            retry_config={
                "max_retries": self.retries,
                "retry_timeout": timedelta(minutes=3),
                "backoff": {"init_backoff": timedelta(seconds=0.2), "base": 3, "max_backoff": timedelta(seconds=15)},
            },
            **({"endpoint": self.endpoint} if self.endpoint else {}),  # type: ignore[arg-type]
        )


@contextmanager
def _no_ambient_endpoint() -> Iterator[None]:
    """These variables are meant for the user's own storage, and obstore would let them override the archive's."""
    with _ENVIRONMENT:
        hidden = {name: os.environ.pop(name) for name in _AMBIENT_ENDPOINTS if name in os.environ}
        try:
            yield
        finally:
            os.environ.update(hidden)


def _s3_etag(body: bytes) -> str:
    """The ETag that S3 would give, so that a folder and a bucket yield the same parts."""
    return f'"{hashlib.md5(body, usedforsecurity=False).hexdigest()}"'
