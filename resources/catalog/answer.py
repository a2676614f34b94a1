"""What the catalog's answer to a commit means. Statuses become outcomes here and nowhere else. No I/O."""

from dataclasses import dataclass
from enum import Enum

import requests
from pyiceberg.exceptions import CommitFailedException, CommitStateUnknownException
from urllib3.exceptions import InvalidHeader
from urllib3.util import Retry

from resources.errors import first_line

_LONGEST_WAIT = 300
_REMEDIES = {
    401: "The catalog token is wrong or has expired; set a new one",
    419: "The catalog token is wrong or has expired; set a new one",
    403: "The catalog token is read-only or not for this catalog; use one that may write",
    404: "Check that the table is still there, and the catalog's settings",
    413: "The request is too large for the catalog; raise its limit",
}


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


def answer_to(error: Exception) -> Answer:
    response = _response(error)
    cause = f"{type(error).__name__ if response is None else f'HTTP {response.status_code}'}: {first_line(error)}"
    if response is None:
        if isinstance(error, CommitFailedException):
            return Answer(Kind.CONFLICT, cause)
        return Answer(Kind.UNSURE if isinstance(error, OSError | CommitStateUnknownException) else Kind.FAULT, cause)
    status = response.status_code
    if status == 409 or (status == 400 and "ConcurrentUpdateError" in response.text):
        return Answer(Kind.CONFLICT, cause)
    if status == 429:
        return Answer(Kind.THROTTLED, cause, wait=_retry_after(response))
    if status >= 500 or status == 408:
        return Answer(Kind.UNSURE, cause, wait=_retry_after(response))
    return Answer(Kind.REJECTED, cause, remedy_for(error))


def remedy_for(error: Exception) -> str:
    response = _response(error)
    status = 0 if response is None else response.status_code
    return _REMEDIES.get(status, "Check the catalog's settings and that it is up, then rerun")


def _response(error: Exception) -> requests.Response | None:
    """pyiceberg folds several statuses into one class, and keeps the response only as the error's cause."""
    return error.__cause__.response if isinstance(error.__cause__, requests.HTTPError) else None


def _retry_after(response: requests.Response) -> float:
    try:
        return min(_LONGEST_WAIT, Retry().parse_retry_after(response.headers.get("Retry-After", "0")))
    except InvalidHeader:
        return 0
