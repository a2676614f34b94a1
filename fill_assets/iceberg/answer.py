"""What the catalog's answer to a commit means. Statuses become outcomes here and nowhere else. No I/O."""

import re
from dataclasses import dataclass
from enum import Enum

import requests
from botocore import exceptions as aws
from pyiceberg.exceptions import CommitFailedException, CommitStateUnknownException
from sqlalchemy.exc import OperationalError
from thrift.Thrift import TException

from fill_assets.errors import first_line
from fill_assets.iceberg.drivers import how_to_install
from fill_assets.storage import retry

_REMEDIES = {
    401: "The catalog token is wrong or has expired; set a new one",
    419: "The catalog token is wrong or has expired; set a new one",
    403: "The catalog token is read-only or not for this catalog; use one that may write",
    404: "Check that the table is still there, and the catalog's settings",
    413: "The request is too large for the catalog; raise its limit",
}
_AWS_STATUSES = {
    "AccessDeniedException": 403,
    "ConcurrentModificationException": 409,
    "EntityNotFoundException": 404,
    "ExpiredTokenException": 401,
    "OperationTimeoutException": 408,
    "ThrottlingException": 429,
    "UnrecognizedClientException": 401,
}
"""Glue answers 400 to all of these, and tells them apart by name."""
_STALE_SEQUENCE = re.compile(
    r"sequence number \d+ older than last sequence number"
    r"|first-row-id is (behind|null)|without first row id|first row id smaller"
)
"""A commit to another branch, or an upgrade to v3, breaks no requirement. So catalogs call ours invalid, not late."""
_UNANSWERED = (OSError, CommitStateUnknownException, TException, aws.ConnectionError, aws.HTTPClientError)


class Kind(Enum):
    ACCEPTED = "accepted"
    CONFLICT = "another commit came first"
    THROTTLED = "the catalog takes no more commits for now"
    REJECTED = "the catalog turned it down"
    UNSURE = "the catalog gave no clear answer"
    FAULT = "the request failed on this machine"


@dataclass(frozen=True)
class Answer:
    """Whatever its kind, only the table's history tells whether the commit landed."""

    kind: Kind
    cause: str = ""
    remedy: str = ""
    wait: float = 0
    """The seconds that the catalog asked us to wait."""

    @property
    def may_land(self) -> bool:
        """The request may have been applied, or may still be."""
        return self.kind not in (Kind.CONFLICT, Kind.THROTTLED, Kind.REJECTED)


@dataclass(frozen=True)
class _Reply:
    status: int
    name: str
    wait: float = 0
    resent: bool = False
    """The library had sent the request before, and this reply says nothing of that time."""


def answer_to(error: Exception) -> Answer:
    reply = _reply(error)
    cause = f"{reply.name if reply else type(error).__name__}: {first_line(error)}"
    if reply is None:
        if isinstance(error, CommitFailedException) or _STALE_SEQUENCE.search(str(error)):
            return Answer(Kind.CONFLICT, cause)
        return Answer(Kind.UNSURE if isinstance(error, _UNANSWERED) else Kind.FAULT, cause)
    if (reply.status >= 500 and reply.status != 501) or reply.status == 408 or reply.resent:
        return Answer(Kind.UNSURE, cause, wait=reply.wait)
    if reply.status == 409 or _STALE_SEQUENCE.search(str(error)):
        return Answer(Kind.CONFLICT, cause)
    if reply.status == 429:
        return Answer(Kind.THROTTLED, cause, wait=reply.wait)
    return Answer(Kind.REJECTED, cause, remedy_for(error))


def may_pass(error: Exception) -> bool:
    """Whether time may mend the error of a request that only reads. Some catalogs read the table's storage."""
    if isinstance(error, OSError) and not isinstance(error, requests.RequestException):
        return retry.may_pass(error)
    return isinstance(error, OperationalError) or answer_to(error).kind in (Kind.UNSURE, Kind.THROTTLED)


def is_forbidden(error: Exception) -> bool:
    reply = _reply(error)
    return reply is not None and reply.status == 403


def remedy_for(error: Exception) -> str:
    if isinstance(error, ModuleNotFoundError):
        return how_to_install(error)
    reply = _reply(error)
    return _REMEDIES.get(reply.status if reply else 0, "Check the catalog's settings and that it is up, then rerun")


def _reply(error: Exception) -> _Reply | None:
    """pyiceberg folds several statuses into one class, and keeps the response only as the error's cause."""
    for raised in (error, error.__cause__):
        if isinstance(raised, aws.ClientError):
            name, facts = raised.response["Error"]["Code"], raised.response["ResponseMetadata"]
            return _Reply(_AWS_STATUSES.get(name, facts["HTTPStatusCode"]), name, resent=facts["RetryAttempts"] > 0)
    if isinstance(error.__cause__, requests.HTTPError) and (response := error.__cause__.response) is not None:
        lost = response.status_code == 400 and "ConcurrentUpdateError" in response.text
        return _Reply(409 if lost else response.status_code, f"HTTP {response.status_code}", retry.retry_after(error))
    return None
